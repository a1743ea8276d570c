"""Where in the user's code, and in which of the user's modules, an op was called."""

import linecache
import os
from collections.abc import Iterable
from functools import cache
from types import FrameType
from typing import NamedTuple

import torch
from torch import nn

from distir import errors
from distir.errors import Location

_LIBRARIES = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(errors.__file__) + os.sep,
    os.path.dirname(os.__file__) + os.sep + "contextlib",
)


class Place(NamedTuple):
    """A line of the user's, and a module as `model.norm (RMSNorm)`."""

    location: Location | None
    module: str


class Places:
    """Finds places within one root module."""

    def __init__(self, root: nn.Module) -> None:
        self._root = type(root).__name__
        self._names = {
            id(module): f"{name} ({type(module).__name__})" if name else self._root
            for name, module in root.named_modules()
        }

    def of(self, frames: Iterable[tuple[FrameType, int]]) -> Place:
        """The innermost place in a stack, whose frames come from the inside out with their lines."""
        location, module = None, None
        for frame, line in frames:
            code = frame.f_code
            if location is None and not code.co_filename.startswith(_LIBRARIES):
                location = _location(code.co_filename, line)
            if module is None and code.co_name == "forward" and code.co_argcount:
                module = self._names.get(id(frame.f_locals.get(code.co_varnames[0])))
            if location and module:
                break
        return Place(location, module or self._root)


@cache
def _location(file: str, line: int) -> Location:
    text = linecache.getline(file, line).rstrip()
    return Location(file, line, len(text) - len(text.lstrip()) + 1, text)
