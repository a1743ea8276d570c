"""A process of its own for Paddle, whose kernels trust their programs and crash on a malformed one."""

import atexit
import os
import pickle
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from io import BufferedRWPair
from threading import Lock
from typing import Any, TypeVar

from distir.errors import DistirError, RunError
from distir.formats.paddle.library import import_paddle

T = TypeVar("T")
Host = Callable[..., Any]
"""Takes a function and its arguments, and calls it in some process."""


class Worker:
    """A `Host` whose process starts at the first call, and again after a crash. Only this process talks to
    it, so no pickle from elsewhere is ever read."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._running: tuple[subprocess.Popen[bytes], BufferedRWPair] | None = None
        atexit.register(self._stop)

    def __call__(self, function: Callable[..., T], *arguments: Any) -> T:
        with self._lock:
            process, stream = self._running = self._running or _started()
            try:
                _send(stream, (function, arguments))
                result, error = pickle.load(stream)
            except (EOFError, OSError, pickle.UnpicklingError):
                self._stop()
                status = process.returncode
                cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
                raise RunError(f"Paddle crashed ({cause}) on the ops that start here") from None
            except BaseException:  # an interrupted call would leave its answer for the next
                self._stop()
                raise
        if error:
            raise error
        return result  # type: ignore[no-any-return]

    def _stop(self) -> None:
        if self._running:
            (process, stream), self._running = self._running, None
            process.kill()
            process.wait()
            with suppress(OSError):  # closing would send what a crash left unsent
                stream.close()


def _started() -> tuple[subprocess.Popen[bytes], BufferedRWPair]:
    ours, theirs = socket.socketpair()
    with ours, theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        )
        return process, ours.makefile("rwb")


def _send(stream: BufferedRWPair, message: object) -> None:
    pickle.dump(message, stream, pickle.HIGHEST_PROTOCOL)
    stream.flush()


def _serve(stream: BufferedRWPair) -> None:
    with suppress(DistirError):  # the first call says that Paddle is missing
        import_paddle().disable_signal_handler()  # which would hang on a corrupt heap
    while stream.peek(1):
        function, arguments = pickle.load(stream)
        try:
            _send(stream, (function(*arguments), None))
        except Exception as error:
            _send(stream, (None, error))


if __name__ == "__main__":
    _serve(socket.socket(fileno=int(sys.argv[1])).makefile("rwb"))
