"""Checks of the Python arguments that users give. Meshes, layouts and tensors have theirs in `layout`."""

import operator
import os
import re
from collections.abc import Mapping, Set
from typing import Any

from distir.errors import CompileError, DistirError, FormatError


def unexpected(wanted: str, given: object, kind: type[DistirError] = DistirError) -> DistirError:
    """The error for an argument of the wrong kind."""
    is_plain = given is None or isinstance(given, int | float | str | list | tuple | dict)
    shown = f"{given!r:.60}" if is_plain else f"a {type(given).__name__}"
    return kind(f"expected {wanted}, not {shown}")


def as_integer(given: Any, wanted: str, kind: type[DistirError] = DistirError) -> int:
    """A Python or NumPy integer."""
    try:
        return operator.index(given)
    except TypeError:
        raise unexpected(wanted, given, kind) from None


def as_flag(given: Any, name: str) -> bool:
    """A truth value, NumPy's too. Text is refused, since "False" is true."""
    if given is None or isinstance(given, int) or (getattr(given, "shape", None) == () and given in (0, 1)):
        return bool(given)
    raise unexpected(f"True or False for {name}", given, CompileError)


def as_name(given: Any, wanted: str, kind: type[DistirError] = DistirError) -> str:
    """A string that a file can hold, which one with half a surrogate pair is not."""
    if not isinstance(given, str) or given.encode(errors="replace").decode() != given:
        raise unexpected(wanted, given, kind)
    return str.__str__(given)


def as_tuple(given: Any, wanted: str, kind: type[DistirError] = DistirError) -> tuple[Any, ...]:
    """The items of a list, an array, or anything else that has them in order and is not text."""
    if isinstance(given, str | bytes | Mapping | Set):
        raise unexpected(wanted, given, kind)
    try:
        return tuple(given)
    except TypeError:
        raise unexpected(wanted, given, kind) from None


def as_integers(given: Any, wanted: str, kind: type[DistirError] = DistirError) -> tuple[int, ...]:
    """A list of Python or NumPy integers."""
    try:
        return tuple(map(operator.index, as_tuple(given, wanted, kind)))
    except TypeError:
        raise unexpected(wanted, given, kind) from None


def as_path(given: Any, wanted: str = "the path of a file", kind: type[DistirError] = DistirError) -> str:
    """A path as text. An empty one, as an unset shell variable gives, does not mean the working folder."""
    try:
        if (name := os.fsencode(given)) and b"\0" not in name:
            return os.fsdecode(name)
    except (TypeError, UnicodeError):
        pass
    raise unexpected(wanted, given, kind)


def parse_bytes(size: str | float) -> int:
    """`300MB` is 300e6 bytes and `300MiB` is 300 * 2**20."""
    found = re.fullmatch(r"\s*(\d+\.?\d*(?:e\+?\d{1,2})?)\s*(?:([kmgt])(i?))?b?\s*", str(size), re.IGNORECASE)
    if not found:
        raise FormatError(f"{size!r} is not a size such as 300MB or 16GiB")
    power = " kmgt".index((found[2] or " ").lower())
    return round(float(found[1]) * float((1024 if found[3] else 1000) ** power))
