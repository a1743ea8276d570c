"""What the commands print. Names from a model or a file system reach the terminal only as text."""

import argparse
import sys
from typing import NoReturn

from distir.errors import printable
from distir.support import naming

STDOUT = "<stdout>"


def show(*lines: object) -> None:
    """Print lines, with escapes for the control characters in them."""
    with naming(STDOUT):
        print(*(printable(str(line)) for line in lines), sep="\n", flush=True)


def show_text(text: str) -> None:
    """Print text of several lines, as `show` does."""
    show(*text.split("\n"))


def emit(program: str) -> None:
    """Print a program: as its exact bytes, unless a terminal would act on them."""
    if sys.stdout.isatty():
        return show_text(program.removesuffix("\n"))
    with naming(STDOUT):
        sys.stdout.flush()
        sys.stdout.buffer.write(program.encode())
        sys.stdout.buffer.flush()


class Parser(argparse.ArgumentParser):
    """A parser whose errors repeat the arguments as text."""

    def error(self, message: str) -> NoReturn:
        super().error(printable(message))
