"""Compares all ranks against one device, and finds the first value that differs."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from distir.errors import RunError
from distir.graph.nodes import Value, leaves
from distir.runtime.elements import TOLERANCES, Array, differing, name_of, widened
from distir.runtime.interpreter import quietly
from distir.runtime.memory import machine_memory, size_of
from distir.runtime.pieces import assemble
from distir.runtime.program import Compiled
from distir.runtime.seeding import seeded_inputs
from distir.runtime.session import Session

_TURNS_KEPT = 32
"""Inside a loop, the search for the first difference covers this many turns."""


class Agreement(NamedTuple):
    """An output, or a final state, on which the ranks agree with one device."""

    name: str
    array: Array
    error: float
    """The largest absolute difference."""


def check(
    plan: Compiled,
    inputs: Mapping[str, Any] = {},
    *,
    seed: int = 0,
    tolerance: float | None = None,
    kernels: str = "numpy",
) -> list[Agreement]:
    """Raise a `RunError` unless the ranks compute what one device does. Inputs not given are seeded."""
    if not plan.manifest.outputs and not plan.manifest.state:
        raise RunError("the program has no outputs to compare: add a fetch or a shadow_output")
    alone, ranks = Session(plan.source), Session(plan, kernels=kernels)
    extent = _extent(plan, inputs)
    alone.reserve(extent)
    ranks.reserve(extent)
    absent = [name for name in plan.manifest.inputs if name not in inputs]
    inputs = {**seeded_inputs(plan.source, absent, seed, extent), **inputs}
    try:
        wanted = alone(inputs, state=True, seed=seed)
    except RunError as error:
        hint = "; if the seeded inputs are to blame, give real ones" if absent and error.location else ""
        raise RunError(error.cause + hint, error.location) from error
    if tolerance is None:  # the coarsest type on the way decides, not the output's
        dtypes = {
            value.dtype
            for node in plan.source.walk()
            for value in leaves(node.results)
            if not value.tensor.value
        }
        tolerance = max((TOLERANCES.get(dtype, 0.0) for dtype in dtypes), default=0.0)
    try:
        got = ranks(inputs, state=True, seed=seed)
        with quietly():
            return [_compare(name, got[name], want, tolerance) for name, want in wanted.items()]
    except RunError as error:
        if (culprit := _Trace(plan, tolerance).first_difference(inputs, seed, extent)) is None:
            raise
        raise RunError(f"{culprit.cause}; in the end, {error.cause}", culprit.location) from error


def _extent(plan: Compiled, inputs: Mapping[str, Any]) -> int:
    """A size for dynamic dimensions: that of the given inputs, or else one that splits unevenly."""
    for name, (tensor, _) in plan.manifest.inputs.items():
        for n, declared in zip(np.shape(inputs[name]) if name in inputs else (), tensor.shape):
            if declared < 0:
                return int(n)
    return 2 * min(len(plan.manifest.ranks), 16) + 1


def _difference(got: Array, want: Array, tolerance: float) -> str | None:
    if got.shape != want.shape:
        return f"has shape {list(got.shape)} on the ranks, but {list(want.shape)} on one device"
    wrong = differing(got, want, tolerance)
    if not wrong.any():
        return None
    at = tuple(int(n) for n in np.unravel_index(wrong.argmax(), wrong.shape))
    return (
        f"differs in {wrong.sum()} of {wrong.size} elements: at {list(at)} the ranks give "
        f"{widened(got)[at]!s} and one device {widened(want)[at]!s}"
    )


def _compare(name: str, got: Array, want: Array, tolerance: float) -> Agreement:
    if difference := _difference(got, want, tolerance):
        raise RunError(f"the output {name!r} {difference}")
    if name_of(want.dtype) not in TOLERANCES:
        return Agreement(name, want, 0.0)
    errors = np.asarray(np.abs(widened(got) - widened(want)))
    return Agreement(name, want, float(errors[np.isfinite(errors)].max(initial=0.0)))


class _Trace:
    """Runs both ways again, and compares each value as soon as all its ranks have computed it."""

    def __init__(self, plan: Compiled, tolerance: float) -> None:
        self.plan, self.tolerance = plan, tolerance
        self.wanted: dict[Value, list[Any]] = defaultdict(list)
        self.clock: dict[tuple[Value, int], int] = {}
        """When one device computed each turn of each value."""
        self.turns: Counter[tuple[Value, int]] = Counter()
        self.pieces: dict[tuple[Value, int], dict[int, Array]] = defaultdict(dict)
        self.faults: dict[tuple[Value, int], str] = {}

    def first_difference(self, inputs: Mapping[str, Any], seed: int, extent: int) -> RunError | None:
        source = self.plan.source
        makers = {value: node for node in source.walk() for value in leaves(node.results)}
        if sum(size_of(value.tensor, extent) for value in makers) > machine_memory() // 2:
            return None
        with suppress(RunError):  # what differed before the failure may be its cause
            Session(source, watch=self._record)(inputs, seed=seed)
            Session(self.plan, watch=self._observe)(inputs, seed=seed)
        if not self.faults:
            return None
        # The ranks take turns, so the first fault seen need not be the first in the program.
        value, turn = min(self.faults, key=self.clock.__getitem__)
        node = makers[value]
        return RunError(
            f"the first value that differs is result {leaves(node.results).index(value)} of {node.name}"
            f"{f', in turn {turn + 1} of its loop' if turn else ''}: {self.faults[value, turn]}",
            node.location,
        )

    def _record(self, _: int, value: Value, array: Any) -> None:
        if isinstance(array, np.ndarray) and len(self.wanted[value]) < _TURNS_KEPT:
            self.clock[value, len(self.wanted[value])] = len(self.clock)
            self.wanted[value].append(array)

    def _observe(self, rank: int, value: Value, piece: Any) -> None:
        version = value.source
        if version is None or version.layout is None or version.source is None:
            return
        original, turn = version.source, self.turns[value, rank]
        self.turns[value, rank] += 1
        if turn >= len(self.wanted[original]) or rank not in version.layout.mesh:
            return
        pieces = self.pieces[version, turn]
        pieces[rank] = piece
        if len(pieces) < version.layout.mesh.size:
            return
        del self.pieces[version, turn]
        try:
            whole = assemble(pieces, version.layout, "it")
        except RunError as error:
            self.faults.setdefault((original, turn), error.cause)
            return
        if difference := _difference(whole, self.wanted[original][turn], self.tolerance):
            self.faults.setdefault((original, turn), f"laid out as [{version.layout}], it {difference}")
