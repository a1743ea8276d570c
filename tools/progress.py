"""Shows what a command is doing, once it has kept somebody at a terminal waiting."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

PATIENCE = 0.5
"""Seconds of work before anything is shown."""
_FRAME = 0.1


class Progress:
    """The stage that the work is at. Setting it costs nothing: a display looks at it when it wants to."""

    def __init__(self) -> None:
        self.stage("starting")

    def stage(self, name: str, steps: int | None = None, done: int = 0) -> None:
        self.name, self.steps, self.done = name, steps, done

    def advance(self) -> None:
        self.done += 1


@contextmanager
def progress() -> Iterator[Progress]:
    """The display is on stderr, and is gone when the block ends, so print results after it."""
    state, finished = Progress(), threading.Event()
    if not sys.stderr.isatty():
        yield state
        return
    display = threading.Thread(target=_show, args=(state, finished), daemon=True)
    display.start()
    try:
        yield state
    finally:
        finished.set()
        display.join()


def _show(state: Progress, finished: threading.Event) -> None:
    start = time.monotonic()
    if finished.wait(PATIENCE):
        return
    from rich.console import Console
    from rich.live import Live
    from rich.progress_bar import ProgressBar
    from rich.table import Table

    console = Console(stderr=True)
    if not console.is_interactive:
        return
    with Live(
        console=console, auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False
    ) as live:
        while not finished.is_set():
            line, count = Table.grid(padding=(0, 1)), f"{state.done}/{state.steps} " if state.steps else ""
            bar = ProgressBar(state.steps, state.done, width=30)
            line.add_row(f"{state.name:<10}", bar, f"{count}{time.monotonic() - start:.1f} s")
            live.update(line, refresh=True)
            finished.wait(_FRAME)
