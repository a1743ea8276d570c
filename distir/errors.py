"""The one family of exceptions that distir raises."""

from typing import NamedTuple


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
            return self.cause
        text, at = self.location.text, self.location.column - 1
        if not text:
            return f"{self.location}: {self.cause}"
        start = max(0, at - 60)  # pir lines run to thousands of characters
        excerpt = text[start : start + 140].replace("\t", " ")
        return f"{self.location}: {self.cause}\n  {excerpt}\n  {' ' * (at - start)}^"


class FormatError(DistirError):
    """A file or string cannot be read."""


class LayoutError(DistirError):
    """A mesh, placement or layout is invalid."""


class CompileError(DistirError):
    """A program cannot be partitioned as asked."""


class RunError(DistirError):
    """A program cannot be run, or its ranks disagree."""
