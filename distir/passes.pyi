from passes import *  # noqa: F403
