"""The bridge back to Paddle: rank programs that it runs, and training a `paddle.nn.Layer` on a mesh."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from distir.paddle.launcher import Rank as Rank
    from distir.paddle.training import Step as Step
    from distir.paddle.training import parallelize as parallelize

_HOMES = {"Rank": "launcher", "Step": "training", "parallelize": "training"}
__all__ = sorted(_HOMES)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
