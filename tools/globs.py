"""Says with a few globs what a table says of many names."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase

from distir.passes.explain.folding import glob, stem  # type: ignore[import-not-found, unused-ignore]

_PLAIN = re.compile(r"[\w./:@+-]+", re.ASCII)
"""A name that means itself as part of a glob, and prints as it is in any locale."""


def folded(given: Mapping[str, str], others: Collection[str]) -> dict[str, str]:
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
