"""A track as outlines for SVG. Time is cut into columns, so a chart's size does not grow with the plan."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .history import PARTS, Floats, Track

COLUMNS, HEIGHT = 1000, 48
WAITING = "waiting"


class Chart(NamedTuple):
    """Paths in a box of `COLUMNS` by `HEIGHT`. Each of `activities` is to be drawn over the one before."""

    activities: list[tuple[str, str]]
    traffic: str
    memory: str


def chart(track: Track, seconds: float, most_bytes: int) -> Chart:
    """In each column, an activity is as high as its share of that time, and memory as the most held."""
    edges, runs = np.linspace(0, seconds or 1, COLUMNS + 1), track.runs
    begins, worked, joined, ends = (
        np.concatenate([run.start + getattr(run.course, name) for run in runs])
        for name in ("begins", "worked", "joined", "ends")
    )
    parts = np.concatenate([run.course.parts for run in runs])
    shares = {
        part.value: _cover(begins[parts == at], worked[parts == at], edges) for at, part in enumerate(PARTS)
    }
    shares[WAITING] = _cover(joined, ends, edges)
    tops = dict(zip(shares, np.cumsum(list(shares.values()), axis=0)))
    flights = [run.start + run.course.flights for run in runs]
    flights.append(np.array([(each.start, each.end) for each in track.arrivals]).reshape(-1, 2))
    starts, stops = np.concatenate(flights).T
    held = np.concatenate([run.course.held + run.extra for run in runs])
    return Chart(
        [(name, _path(tops[name])) for name in reversed(shares) if shares[name].any()],
        _path(_cover(starts, stops, edges)),
        _path(_highest(begins, held, edges) / (most_bytes or 1)),
    )


def _cover(starts: Floats, stops: Floats, edges: Floats) -> Floats:
    """The share of each column that some spans cover."""
    order = np.argsort(starts, kind="stable")
    stops = np.maximum.accumulate(stops[order])
    starts = np.maximum(starts[order], np.concatenate([[0.0], stops[:-1]])[: len(stops)])
    totals = np.cumsum(stops - starts)
    moments = np.concatenate([[0.0], np.column_stack([starts, stops]).ravel()])
    covered = np.concatenate([[0.0], np.column_stack([totals - (stops - starts), totals]).ravel()])
    shares: Floats = np.diff(np.interp(edges, moments, covered)) / np.diff(edges)
    return shares


def _highest(moments: Floats, sizes: NDArray[np.int64], edges: Floats) -> Floats:
    """The most in each column, of a size that changes at some moments."""
    highest = sizes[np.maximum(np.searchsorted(moments, edges[:-1], "right") - 1, 0)]
    np.maximum.at(highest, np.clip(np.searchsorted(edges, moments, "right") - 1, 0, COLUMNS - 1), sizes)
    return highest.astype(np.float64)


def _path(shares: Floats) -> str:
    """The outline of columns that rise to some shares of the height."""
    tops = HEIGHT - np.rint(np.clip(shares, 0, 1) * HEIGHT).astype(int)
    steps = "".join(f"H{at}V{tops[at]}" for at in np.flatnonzero(np.diff(tops, prepend=HEIGHT)))
    return f"M0 {HEIGHT}{steps}H{COLUMNS}V{HEIGHT}Z"
