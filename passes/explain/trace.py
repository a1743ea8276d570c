"""A plan's history in Chrome's trace event format, which Perfetto opens."""

import json
from collections import Counter
from collections.abc import Iterator
from functools import cache
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from distir.graph.nodes import STEP, Node, leaves

from . import words
from .causes import op_name
from .explanation import Explanation
from .history import PARTS, Run, Track
from .reasons import Sites

MOST_TRACKS = 64
MOST_OPS = 20_000
"""How many ops are given one by one. The first micro-batch has all; later ones may show only tasks."""

_Event = dict[str, Any]


class _Span(NamedTuple):
    """Something that lasts from `start` to `end`, in seconds."""

    start: float
    end: float
    name: str
    args: dict[str, Any]


def trace(explanation: Explanation) -> str:
    """A process for each set of like ranks, with its work, its transfers in flight and its memory."""
    tracks = explanation.tracks(MOST_TRACKS)
    sizes = Counter[int]()
    for run in (run for track in tracks for run in track.runs):
        sizes[run.trip or 0] += int((run.course.ends > run.course.begins).sum())
    detailed = max(1, int((np.cumsum([sizes[trip] for trip in sorted(sizes)]) <= MOST_OPS).sum()))
    writer = _Writer(explanation, detailed)
    # Perfetto takes the thread whose id is its process's for the main one, and puts it first.
    events = [
        {**event, "pid": pid, "tid": pid}
        for pid, track in enumerate(tracks, 1)
        for event in writer.events(track, pid)
    ]
    return json.dumps({"displayTimeUnit": "ns", "traceEvents": events}, separators=(",", ":"))


class _Writer:
    """Makes the events of tracks. Only the first `detailed` micro-batches show their ops."""

    def __init__(self, explanation: Explanation, detailed: int) -> None:
        self._explanation, self._detailed, self._home = explanation, detailed, words.source_file(explanation)
        self._entries = {
            node: (number, words.heading(collective))
            for number, collective in enumerate(explanation.collectives, 1)
            for node in collective.nodes
        }
        self._label, self._flight_ids = cache(self._labelled), count(1)

    def events(self, track: Track, place: int) -> Iterator[_Event]:
        yield _metadata("process_name", name=f"ranks {words.ranks(track.ranks)}")
        yield _metadata("process_sort_index", sort_index=place)
        yield _metadata("thread_name", name="work")
        flights = [_Span(start, end, *self._label(nodes[0])) for nodes, start, end, _ in track.arrivals]
        for run in track.runs:
            is_detailed = (run.trip or 0) < self._detailed
            spans = [] if run.trip is None else [_task(run)]
            if is_detailed:
                spans += self._ops(run)
                for node, (start, end) in zip(run.course.transfers, run.course.flights):
                    flights.append(_Span(run.start + start, run.start + end, *self._label(node)))
            yield from _slices(spans)
            yield from _memory(run, is_detailed)
        # Transfers overlap without nesting, which only async events may.
        for start, end, name, args in flights:
            flight = {"name": name, "cat": "traffic", "id2": {"local": hex(next(self._flight_ids))}}
            yield {**flight, "ph": "b", "ts": _nanoseconds(start) / 1000, "args": args}
            yield {**flight, "ph": "e", "ts": _nanoseconds(end) / 1000}

    def _ops(self, run: Run) -> Iterator[_Span]:
        course, start = run.course, run.start
        for at in np.flatnonzero(course.ends > course.begins):
            name, args = self._label(course.subjects[at])
            yield _Span(start + course.begins[at], start + course.worked[at], name, args)
            yield _Span(start + course.joined[at], start + course.ends[at], f"wait for {name}", args)

    def _labelled(self, node: Node) -> tuple[str, dict[str, Any]]:
        explanation, results = self._explanation, leaves(node.results)
        site = Sites.of([explanation.causes.site(node)])
        names = [words.subject(Sites.of([explanation.sightings.name(value)])) for value in results[:3]]
        args: dict[str, Any] = {"part": explanation.sightings.parts[node].value}
        args |= {"tensor": ", ".join(dict.fromkeys(names)), "source": words.place(site, self._home)}
        if node in self._entries:
            number, name = self._entries[node]
            return name, {**args, "entry": number}
        return words.printable(node.attrs["kind"] if node.name == STEP else op_name(node)), args


def _task(run: Run) -> _Span:
    """A task's span, named after the parts of the step that it works on, such as "forward 3"."""
    course = run.course
    parts = np.unique(course.parts[course.worked > course.begins])
    name = " and ".join(PARTS[at].value for at in parts) or "task"
    return _Span(run.start, run.end, f"{name} {run.trip}", {"micro-batch": run.trip})


def _slices(spans: list[_Span]) -> Iterator[_Event]:
    """Spans that round to no time are left out, since Perfetto would nest them in their neighbours."""
    for span in spans:
        start, end = _nanoseconds(span.start), _nanoseconds(span.end)
        if end > start:
            times = {"ts": start / 1000, "dur": (end - start) / 1000}
            yield {"ph": "X", "name": span.name, **times, "args": span.args}


def _memory(run: Run, is_detailed: bool) -> Iterator[_Event]:
    """A sample for each change of the bytes held or, without the ops, one for the task's highest."""
    course = run.course
    # Nodes that take no time share their moment with the next.
    firsts = np.unique(course.begins, return_index=True)[1] if is_detailed else np.zeros(1, int)
    sizes = np.maximum.reduceat(course.held, firsts) + run.extra
    for at in np.flatnonzero(np.diff(sizes, prepend=-1)):
        moment = _nanoseconds(run.start + course.begins[firsts[at]]) / 1000
        yield {"ph": "C", "name": "memory", "ts": moment, "args": {"bytes": int(sizes[at])}}


def _nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)


def _metadata(kind: str, **args: object) -> _Event:
    return {"ph": "M", "name": kind, "args": args}
