"""How both commands end."""

import os
import signal
import sys
from collections.abc import Callable

from distir.errors import DistirError


def guarded(program: str, work: Callable[[], int]) -> int:
    """Run a command. A user's fault gets one message; Ctrl-C and a closed pipe get none."""
    try:
        status = work()
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes again at exit
        return 128 + signal.SIGPIPE
    except DistirError as error:
        message = str(error)
    except OSError as error:
        message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    except MemoryError:
        message = "out of memory"
    print(f"{program}: error: {message}", file=sys.stderr)
    return 1
