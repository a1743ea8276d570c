"""The one family of exceptions that distir raises."""

from typing import NamedTuple


def printable(text: str) -> str:
    """Text with Python's escapes for its control characters, so that no name can drive a terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def plural(count: int, noun: str) -> str:
    """A count with its noun, such as "2 ranks"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


class Location(NamedTuple):
    """A place in a source file. `text` is the line, where it is known."""

    file: str
    line: int
    column: int = 1
    text: str = ""

    def __str__(self) -> str:
        return f"{self.file}:{self.line}:{self.column}"


class DistirError(Exception):
    """A fault in what the user gave, with its cause and, where there is one, its place."""

    def __init__(self, cause: str, location: Location | None = None) -> None:
        super().__init__(cause, location)
        self.cause = cause
        self.location = location

    def __str__(self) -> str:
        if self.location is None:
            return printable(self.cause)
        heading = printable(f"{self.location}: {self.cause}")
        text, at = self.location.text.replace("\t", " "), self.location.column - 1
        if not text:
            return heading
        start = max(0, at - 60)  # pir lines run to thousands of characters
        margin = len(printable(text[start:at].ljust(at - start)))
        return f"{heading}\n  {printable(text[start : start + 140])}\n  {' ' * margin}^"


class FormatError(DistirError):
    """A file or string cannot be read."""


class LayoutError(DistirError):
    """A mesh, placement or layout is invalid."""


class CompileError(DistirError):
    """A program cannot be partitioned as asked."""


class RunError(DistirError):
    """A program cannot be run, or its ranks disagree."""
