"""How both commands end."""

import gc
import os
import signal
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from io import TextIOWrapper

from distir.errors import DistirError, printable
from distir.support import handling, naming, paused_gc

from .terminal import STDOUT


def guarded(program: str, work: Callable[[], int]) -> int:
    """Run a command. A user's fault gets one message; Ctrl-C and a closed pipe get none."""
    for name, mode in ("stdin", "r"), ("stdout", "w"):
        if getattr(sys, name) is None:  # started with it closed
            setattr(sys, name, open(os.devnull, mode, encoding="utf-8"))  # noqa: SIM115
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as on stderr: a name may not fit the locale
    try:
        status = work()
        with naming(STDOUT):
            sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        _drop_stdout()
        return 128 + signal.SIGPIPE
    except DistirError as error:
        message = str(error)
    except OSError as error:
        if error.filename == STDOUT:
            _drop_stdout()
        message = printable(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except MemoryError:
        message = "out of memory"
    print(f"{program}: error: {message}", file=sys.stderr)
    return 1


def _drop_stdout() -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes again at exit


def unwinding() -> AbstractContextManager[None]:
    """A block that SIGTERM ends by an exception, so that its scratch files are removed."""
    return handling([signal.SIGTERM], lambda number, _: sys.exit(128 + number))


def running(program: str, work: Callable[[], int], is_process: bool) -> int:
    """As `guarded`, for a command that runs kernels. `is_process` says that the process ends with it."""
    if is_process:
        gc.callbacks.append(_freeze_after_pause)
    status = guarded(program, work)
    if is_process:
        gc.freeze()
    return status


def _freeze_after_pause(phase: str, _: object) -> None:
    """Programs are built with collections paused, and live to the end. So the first one after skips them."""
    if phase == "start" and gc.get_count()[0] > 10 * gc.get_threshold()[0]:
        gc.freeze()


def compiling(program: str, work: Callable[[], int], is_process: bool) -> int:
    """As `guarded`, for a command that runs no kernel. `is_process` says that the process ends with it."""
    if is_process:
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the passes need no pool, and it is slow to start
    with paused_gc(), unwinding():
        status = guarded(program, work)
        if is_process:
            gc.freeze()  # the last collection would take a tenth of the run
    return status
