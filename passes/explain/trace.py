"""A plan's history in Chrome's trace event format, which Perfetto opens."""

import heapq
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

import numpy as np

from distir.graph.nodes import STEP, WAIT, Node, leaves

from . import words as words
from .explanation import Explanation
from .history import PARTS, Run, Track
from .reasons import Sites

MOST_TRACKS = 64
MOST_OPS = 20_000
"""How many ops are given one by one. Later micro-batches show just their tasks, but the first is whole."""
_WORK = 1
"""The thread of the work. Those of the traffic follow."""

_Event = dict[str, Any]
_Span = tuple[float, float, str, dict[str, Any]]


def trace(explanation: Explanation) -> str:
    """A process for each set of like ranks, with threads for its work and its traffic, and its memory."""
    tracks = explanation.tracks(MOST_TRACKS)
    sizes = Counter[int]()
    for run in (run for track in tracks for run in track.runs):
        sizes[run.trip or 0] += int((run.course.ends > run.course.begins).sum())
    detailed = max(1, int((np.cumsum([sizes[trip] for trip in sorted(sizes)]) <= MOST_OPS).sum()))
    writer = _Writer(explanation, detailed)
    events = [
        {**event, "pid": pid} for pid, track in enumerate(tracks, 1) for event in writer.events(track, pid)
    ]
    return json.dumps({"displayTimeUnit": "ns", "traceEvents": events}, separators=(",", ":"))


class _Writer:
    """The events of tracks. Only the first `detailed` micro-batches show their ops."""

    def __init__(self, explanation: Explanation, detailed: int) -> None:
        self._explanation, self._detailed, self._home = explanation, detailed, words.source_file(explanation)
        self._entries = {
            node: (number, words.heading(collective))
            for number, collective in enumerate(explanation.collectives, 1)
            for node in collective.nodes
        }
        self._started = {leaves(node.results)[0]: node for node in self._entries}
        self._label = cache(self._labelled)

    def events(self, track: Track, place: int) -> Iterator[_Event]:
        yield _naming("process_name", _WORK, name=f"ranks {words.ranks(track.ranks)}")
        yield _naming("process_sort_index", _WORK, sort_index=place)
        yield _naming("thread_name", _WORK, name="work")
        flights = [(start, end, *self._label(nodes[0])) for nodes, start, end, _ in track.arrivals]
        for run in track.runs:
            course, is_detailed = run.course, (run.trip or 0) < self._detailed
            yield from (_slice(span, _WORK) for span in self._work(run, is_detailed))
            for node, (start, end) in zip(course.transfers, course.flights) if is_detailed else ():
                flights.append((run.start + start, run.start + end, *self._label(node)))
            # Nodes that take no time share their moment with the next.
            firsts = np.unique(course.begins, return_index=True)[1] if is_detailed else np.zeros(1, int)
            sizes = np.maximum.reduceat(course.held, firsts) + run.extra
            for at in np.flatnonzero(np.diff(sizes, prepend=-1)):
                moment = _nanoseconds(run.start + course.begins[firsts[at]]) / 1000
                yield {"ph": "C", "name": "memory", "ts": moment, "args": {"bytes": int(sizes[at])}}
        for tid, spans in enumerate(_rows(flights), _WORK + 1):
            yield _naming("thread_name", tid, name="traffic")
            yield from (_slice(span, tid) for span in spans)

    def _work(self, run: Run, is_detailed: bool) -> Iterator[_Span]:
        course, start = run.course, run.start
        if run.trip is not None:
            parts = np.unique(course.parts[course.worked > course.begins])
            name = " and ".join(PARTS[at].value for at in parts) or "task"
            yield start, run.end, f"{name} {run.trip}", {"micro-batch": run.trip}
        for at in np.flatnonzero(course.ends > course.begins) if is_detailed else ():
            node = course.nodes[at]
            begin, worked, joined, end = (
                each[at] for each in (course.begins, course.worked, course.joined, course.ends)
            )
            name, args = self._label(
                self._started.get(leaves(node.operands)[0], node) if node.name == WAIT else node
            )
            if worked > begin:
                yield start + begin, start + worked, name, args
            if end > joined:
                yield start + joined, start + end, f"wait for {name}", args

    def _labelled(self, node: Node) -> tuple[str, dict[str, Any]]:
        explanation, results = self._explanation, leaves(node.results)
        site = Sites.of([explanation.causes.site(node)])
        names = [words.subject(Sites.of([explanation.sightings.name(value)])) for value in results[:3]]
        args: dict[str, Any] = {"part": explanation.sightings.parts[node].value}
        args |= {"tensor": ", ".join(dict.fromkeys(names)), "source": words.place(site, self._home)}
        if node in self._entries:
            number, name = self._entries[node]
            return name, {**args, "entry": number}
        return words.printable(node.attrs["kind"] if node.name == STEP else node.name), args


def _rows(spans: Iterable[_Span]) -> list[list[_Span]]:
    """The spans in as few rows as hold them without overlap, since the slices of one thread must nest."""
    rows, free, busy = list[list[_Span]](), list[int](), list[tuple[int, int]]()
    for span in sorted(spans, key=lambda each: each[:2]):
        while busy and busy[0][0] <= _nanoseconds(span[0]):
            heapq.heappush(free, heapq.heappop(busy)[1])
        row = heapq.heappop(free) if free else len(rows)
        if row == len(rows):
            rows.append([])
        rows[row].append(span)
        heapq.heappush(busy, (_nanoseconds(span[1]), row))
    return rows


def _nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)


def _slice(span: _Span, tid: int) -> _Event:
    start, end = map(_nanoseconds, span[:2])
    return {
        "ph": "X",
        "name": span[2],
        "tid": tid,
        "ts": start / 1000,
        "dur": (end - start) / 1000,
        "args": span[3],
    }


def _naming(kind: str, tid: int, **args: object) -> _Event:
    return {"ph": "M", "name": kind, "tid": tid, "args": args}
