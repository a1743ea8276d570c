"""A cluster in one line: `machines=32,devices=8,flops=600e12`, or a preset, as in `h100,machines=32`."""

import re
from collections.abc import Callable, Mapping
from dataclasses import fields, replace

from distir.arguments import parse_bytes
from distir.errors import FormatError, LayoutError
from distir.planning.machines import Machines

PRESETS: Mapping[str, Machines] = {
    "a100": Machines(devices=8, flops=277e12, memory=80e9, memory_bandwidth=1.08e12, intra=230e9, inter=22e9),
    "h100": Machines(devices=8, flops=600e12, memory=80e9, memory_bandwidth=3e12, intra=370e9, inter=45e9),
}
"""One machine of each kind, at the rates that it sustains."""
LOCAL = "local"
"""The preset that is measured. Only the runtime can do that, so it hands in a `Measure`."""
Measure = Callable[[], Machines]

_FIELDS = [field.name for field in fields(Machines)]
_LATENCIES = ("intra_latency", "inter_latency")
_IN_BYTES = ("memory", "memory_bandwidth", "intra", "inter")
_WANTED = {
    "machines": "a whole number",
    "devices": "a whole number",
    "memory": "a size such as 80GB",
    "overlap": "0 or 1",
}
_FLAGS = {"0": False, "false": False, "1": True, "true": True}


def is_line(text: str) -> bool:
    """Whether text looks like a line rather than a path."""
    return bool(re.match(r"\s*\w+\s*(=|,|$)", text))


def is_local(text: str) -> bool:
    """Whether a line starts with the preset that is measured."""
    return text.partition(",")[0].strip().lower() == LOCAL


def parse_line(text: str, measure: Measure | None = None) -> Machines:
    """The machines that a line describes."""
    words = [word.strip() for word in text.lower().split(",")]
    try:
        preset = None if "=" in words[0] else _preset(words.pop(0), measure)
        given: dict[str, float] = {}
        for name, _, value in (map(str.strip, word.partition("=")) for word in words):
            if name in given:
                raise LayoutError(f"{name} is given twice")
            given[name] = _figure(name, value)
        if "latency" in given:
            given = dict.fromkeys(_LATENCIES, given.pop("latency")) | given
        if preset is None and "devices" not in given:
            raise LayoutError("it needs devices=N, the number in each machine, or a preset first")
        return replace(preset or Machines(), **given)  # type: ignore[arg-type]
    except LayoutError as error:
        raise FormatError(f"in the cluster {text!r:.200}: {error}") from None


def spell_line(machines: Machines) -> str:
    """The inverse of `parse_line`."""
    figures = {name: getattr(machines, name) for name in _FIELDS}
    return ",".join(f"{name}={_spelled(figure)}" for name, figure in figures.items() if figure is not None)


def _spelled(figure: float) -> str:
    short = f"{figure:g}".replace("e+", "e")
    return short if float(short) == figure else repr(float(figure))


def _preset(name: str, measure: Measure | None) -> Machines:
    if name == LOCAL and measure:
        return measure()
    if name not in PRESETS:
        known = [*PRESETS, LOCAL] if measure else PRESETS
        raise LayoutError(f"{name!r:.40} is not a file, NAME=VALUE or a preset ({', '.join(known)})")
    return PRESETS[name]


def _figure(name: str, value: str) -> float:
    if name not in (*_FIELDS, "latency"):
        raise LayoutError(f"{name!r:.40} is not one of the fields {', '.join(_FIELDS)} and latency")
    try:
        if name == "overlap":
            return _FLAGS[value]
        if name in ("machines", "devices"):
            return int(value)
        return parse_bytes(value) if name in _IN_BYTES and value.endswith(tuple("bkmgti")) else float(value)
    except (KeyError, ValueError, FormatError):
        raise LayoutError(f"{name} must be {_WANTED.get(name, 'a number')}, not {value!r:.40}") from None
