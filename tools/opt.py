"""The `distir-opt` command."""

import gc
import os
from collections.abc import Sequence

from distir.support import paused_gc

from .exits import guarded


def main(argv: Sequence[str] | None = None) -> int:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the passes need no pool, and it is slow to start
    with paused_gc():
        status = guarded("distir-opt", lambda: _convert(argv))
        if argv is None:
            gc.freeze()  # the process is ending, and its last collection would take a tenth of the run
    return status


def _convert(argv: Sequence[str] | None) -> int:
    from .opt_driver import convert  # late, so that xDSL too loads under the guard and without collections

    return convert(argv)
