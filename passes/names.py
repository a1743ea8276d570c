"""Globs over the names of inputs and outputs: matching them, and making them."""

import difflib
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import TypeVar

from distir.errors import LayoutError, printable

T = TypeVar("T")

_NUMBER = re.compile(r"([0-9]+)")
_PLAIN = re.compile(r"[\w./:@+-]+", re.ASCII)
"""A name that means itself as part of a glob, and prints as it is in any locale."""


def match_names(patterns: Mapping[str, T], names: Collection[str], what: str) -> dict[str, T]:
    """What is given for each name. An exact name beats a glob, and a later glob an earlier one."""
    exact: dict[str, T] = {}
    globbed: dict[str, T] = {}
    escaped = {_escaped(name): name for name in names}
    for given, spelling in patterns.items():
        pattern = given.strip()
        readings = (given, escaped.get(_escaped(given)), pattern)
        if found := [name for name in readings if name is not None and name in names]:
            exact[found[0]] = spelling
        elif matches := [name for name in names if fnmatchcase(name, pattern)]:
            globbed |= dict.fromkeys(matches, spelling)
        else:
            near = difflib.get_close_matches(pattern, names, n=5, cutoff=0)
            raise LayoutError(f"no {what} matches {pattern!r}; the nearest are {', '.join(near) or 'none'}")
    return globbed | exact


def _escaped(name: str) -> bytes:
    """A name as it prints in any locale, which is how it comes back when it is pasted."""
    return printable(name).encode("ascii", "backslashreplace")


def stem(name: str) -> tuple[str, ...]:
    """A name without its numbers, which `l0_w` and `l95_w` share."""
    return tuple(_NUMBER.split(name)[::2])


def glob(names: Iterable[str]) -> str:
    """One pattern for names of one stem, with a star for each number that varies."""
    pieces = zip(*map(_NUMBER.split, set(names)))
    return "".join(piece[0] if len(set(piece)) == 1 else "*" for piece in pieces)


def as_globs(given: Mapping[str, str], others: Collection[str]) -> dict[str, str]:
    """Globs and then exact names, from which `match_names` makes `given` again, and nothing for `others`.

    Names that differ only in their numbers, and have the same value, share a glob.
    """
    groups = defaultdict(list)
    for name, value in given.items():
        if _PLAIN.fullmatch(name):
            groups[stem(name), value].append(name)
    values: dict[str, str] = {}
    for (_, value), names in sorted(groups.items(), key=lambda group: -len(group[1])):
        values.setdefault(glob(names), value)
    foreign = [name for name in others if name not in given]
    matches = {
        pattern: [name for name in given if fnmatchcase(name, pattern)]
        for pattern in values
        if pattern not in given and not any(fnmatchcase(name, pattern) for name in foreign)
    }
    globs, found = {}, dict[str, str]()
    for pattern in sorted(matches, key=lambda pattern: -len(matches[pattern])):  # a later glob wins
        names, value = matches[pattern], values[pattern]
        if sum((given[name] == value) - (given[name] == found.get(name)) for name in names) > 1:
            globs[pattern] = value
            found |= dict.fromkeys(names, value)
    return globs | {name: value for name, value in given.items() if found.get(name) != value}
