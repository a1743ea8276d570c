"""Paddle's cluster JSON, as people type it: keys and words in any case, numbers with or without quotes."""

import math
from typing import Any

from distir.errors import FormatError, LayoutError
from distir.formats.json_text import read_json
from distir.layout import Mesh
from distir.planning.cluster import (
    NANOSECOND,
    Cluster,
    Device,
    DeviceCapability,
    DeviceMesh,
    Link,
    LinkCapability,
    Mapper,
    require_distinct,
)

GIGA, MILLISECOND, MICROSECOND = 1e9, 1e-3, 1e-6
_RING_MICROSECONDS = {"NVL": 3.4, "PHB": 5.7, "NET": 9.6}
"""The latencies that Paddle takes for the names of links in `alpha_latency`."""


class _Record:
    """A JSON object that knows its path, for messages."""

    def __init__(self, content: Any, path: str) -> None:
        if not isinstance(content, dict):
            raise LayoutError(f"{path or 'a cluster'} must be an object")
        self._items = {key.strip().lower(): item for key, item in content.items() if item not in (None, "")}
        self._prefix = f"{path}." if path else ""

    def __contains__(self, key: str) -> bool:
        return key in self._items

    def record(self, key: str) -> "_Record":
        return _Record(self._items.get(key, {}), self._prefix + key)

    def records(self, key: str) -> list["_Record"]:
        items = self._items.get(key, [])
        if not isinstance(items, list):
            raise LayoutError(f"{self._prefix}{key} must be a list")
        return [_Record(item, f"{self._prefix}{key}[{at}]") for at, item in enumerate(items)]

    def word(self, key: str) -> str:
        word = self._items.get(key, "")
        if not isinstance(word, str) or not word.strip().isprintable():
            raise LayoutError(f"{self._prefix}{key} must be a word, not {word!r:.40}")
        return word.strip().upper()

    def number(self, key: str, default: float | None = 0.0) -> float:
        item = self._items.get(key, default)
        if item is None:
            raise LayoutError(f"{self._prefix}{key} is missing")
        try:
            number = float(str(item))
        except ValueError:
            number = math.nan
        if not 0 <= number < 1 << 31:
            raise LayoutError(f"{self._prefix}{key} must be a number from 0 to 2**31, not {item!r:.40}")
        return number

    def integer(self, key: str, default: int | None = None) -> int:
        number = self.number(key, default)
        if number != int(number):
            raise LayoutError(f"{self._prefix}{key} must be a whole number, not {number}")
        return int(number)

    def ring(self, key: str, default: str) -> float:
        """A latency of `alpha_latency`: microseconds, or the name of a link."""
        entry = self.record(key)
        named = str(entry._items.get("ring", default)).strip().upper()
        return _RING_MICROSECONDS.get(named) or entry.number("ring")


def parse_cluster(text: str, filename: str) -> Cluster:
    """The cluster that the JSON text describes."""
    root = _Record(read_json(text, filename), "")
    machines = root.records("machines")
    devices = [
        _device(record, machine_id, at)
        for machine_id, machine in enumerate(machines)
        for at, record in enumerate(machine.records("devices"))
    ]
    if not devices:
        raise FormatError(f'{filename}: a cluster needs "machines", each with "devices"')
    require_distinct("global_id", (device.global_id for device in devices))
    machine_of = {device.global_id: device.machine_id for device in devices}
    within, between, switch = _alpha_latencies(root)

    def link(record: _Record) -> Link:
        ends = record.integer("source_global_id"), record.integer("target_global_id")
        if missing := [end for end in ends if end not in machine_of]:
            raise LayoutError(f"the link from {ends[0]} to {ends[1]} names no device: {missing[0]}")
        crosses = machine_of[ends[0]] != machine_of[ends[1]]
        assumed = between + record.integer("hop", 1) * switch if crosses else within
        seconds = record.number("latency") * MILLISECOND or assumed
        capability = LinkCapability(round(record.number("bandwidth") * GIGA), round(seconds / NANOSECOND))
        return Link(*ends, record.word("type"), capability)

    links = tuple(link(record) for machine in machines for record in machine.records("links"))
    mesh = DeviceMesh("cluster", Mesh(list(machine_of), ["device"]), tuple(devices), links)
    return Cluster(Mapper((mesh,), {}), (within, between + switch))


def _device(record: _Record, machine_id: int, position: int) -> Device:
    kind = record.word("type")
    capability = DeviceCapability(
        *(record.number(key) * GIGA for key in ("sp_gflops", "dp_gflops", "memory"))
    )
    # Paddle's own generator gives a network card the local id "NIC".
    local_id = 0 if kind == "NIC" else record.integer("local_id", position)
    return Device(record.integer("global_id"), local_id, machine_id, kind, capability)


def _alpha_latencies(root: _Record) -> tuple[float, float, float]:
    """The seconds of a ring step within a machine, between two, and at a switch. Defaults are Paddle's."""
    if "alpha_latency" not in root:
        return 0.0, 0.0, 0.0
    alpha = root.record("alpha_latency")
    base = alpha.record("base").number("ring", 8.4)
    within, between = base + alpha.ring("intra", "NVL"), base + alpha.ring("inter", "NET")
    return within * MICROSECOND, between * MICROSECOND, alpha.number("switch", 10.0) * MICROSECOND
