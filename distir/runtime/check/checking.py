"""Compares all ranks against one device, and finds the first value that differs."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from distir.dtypes import Array, name_of, widened
from distir.errors import RunError
from distir.graph.nodes import Block, Value, leaves
from distir.layout import DYNAMIC
from distir.runtime.check.seeding import seeded_inputs
from distir.runtime.comparison import TOLERANCES, Key, Reference
from distir.runtime.interpreter import quietly
from distir.runtime.memory import all_bytes, machine_memory
from distir.runtime.program import Compiled
from distir.runtime.session import Session
from distir.runtime.shards import assemble

_TURNS_KEPT = 32
"""Inside a loop, the search for the first difference covers this many turns."""

Turn = tuple[Value, int]
"""A value, and how often it had been computed before."""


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
    given = {name: inputs[name] for name in plan.manifest.inputs if name in inputs}
    # The ranks' share of an input, on one device, is the whole of it in its declared type.
    (arrays,) = alone.scatter(seeded_inputs(plan.source, absent, seed, extent) | given).values()
    noisy = tolerance is None
    if tolerance is None:  # the coarsest type on the way decides, not the output's
        values = (value for node in plan.source.walk() for value in leaves(node.results))
        tolerance = max((TOLERANCES.get(v.dtype, 0.0) for v in values if not v.tensor.value), default=0.0)
    try:
        reference = Reference(partial(_results, alone, seed), arrays, tolerance, noisy)
    except RunError as error:
        hint = "; if the seeded inputs are to blame, give real ones" if absent and error.location else ""
        raise RunError(error.cause + hint, error.location) from error
    try:
        got = _results(ranks, seed, arrays)
        with quietly():
            return [_compare(name, got[name], reference) for name in reference.results]
    except RunError as error:
        if (culprit := _first_difference(plan, arrays, seed, extent, tolerance, noisy)) is None:
            raise
        raise RunError(f"{culprit.cause}; in the end, {error.cause}", culprit.location) from error


def _results(session: Session, seed: int, inputs: Mapping[str, Array]) -> dict[str, Array]:
    shards = session.run_shards(session.scatter(inputs), state=True, seed=seed)
    return session.gather(shards, state=True, copy=False)


def _extent(plan: Compiled, inputs: Mapping[str, Any]) -> int:
    """A size for dynamic dimensions: that of the given inputs, or else one that splits unevenly."""
    if not any(DYNAMIC in tensor.shape for tensor, _ in plan.manifest.inputs.values()):
        return 1
    for name, (tensor, _) in plan.manifest.inputs.items():
        for n, declared in zip(np.shape(inputs[name]) if name in inputs else (), tensor.shape):
            if declared < 0:
                return int(n)
    return 2 * min(len(plan.manifest.ranks), 16) + 1


def _difference(key: Key, got: Array, reference: Reference[Key]) -> str | None:
    want = reference.results[key]
    if got.shape != want.shape:
        return f"has shape {list(got.shape)} on the ranks, but {list(want.shape)} on one device"
    wrong = reference.differing(key, got)
    if not wrong.any():
        return None
    at = tuple(int(n) for n in np.unravel_index(wrong.argmax(), wrong.shape))
    return (
        f"differs in {wrong.sum()} of {wrong.size} elements: at {list(at)} the ranks give "
        f"{widened(got)[at]!s} and one device {widened(want)[at]!s}"
    )


def _compare(name: str, got: Array, reference: Reference[str]) -> Agreement:
    if difference := _difference(name, got, reference):
        raise RunError(f"the output {name!r} {difference}")
    want = reference.results[name]
    if name_of(want.dtype) not in TOLERANCES:
        return Agreement(name, want, 0.0)
    errors = np.asarray(np.abs(widened(got) - widened(want)))
    return Agreement(name, want, float(errors[np.isfinite(errors)].max(initial=0.0)))


def _first_difference(
    plan: Compiled, inputs: Mapping[str, Array], seed: int, extent: int, tolerance: float, noisy: bool
) -> RunError | None:
    """Runs both ways again, and names the first value of the program on which they disagree."""
    makers = {value: node for node in plan.source.walk() for value in leaves(node.results)}
    # A second run on one device may be in memory beside the first.
    if all_bytes(plan.source, extent) > machine_memory() // 4:
        return None
    trace = _Trace(Reference(partial(_all_values, plan.source, seed), inputs, tolerance, noisy))
    with suppress(RunError):  # what differed before the failure may be its cause
        Session(plan, watch=trace.observe)(inputs, seed=seed)
    # The ranks take turns, so the first fault seen need not be the first in the program.
    for value, turn in trace.reference.results:
        if fault := trace.faults.get((value, turn)):
            node = makers[value]
            return RunError(
                f"the first value that differs is result {leaves(node.results).index(value)} of {node.name}"
                f"{f', in turn {turn + 1} of its loop' if turn else ''}: {fault}",
                node.location,
            )
    return None


def _all_values(source: Block, seed: int, inputs: Mapping[str, Array]) -> dict[Turn, Array]:
    """Every tensor that one device computes, in the order in which it does."""
    arrays: dict[Turn, Array] = {}
    turns = Counter[Value]()

    def record(_: int, value: Value, array: Any) -> None:
        if isinstance(array, np.ndarray) and turns[value] < _TURNS_KEPT:
            arrays[value, turns[value]] = array
            turns[value] += 1

    Session(source, watch=record)(inputs, seed=seed)
    return arrays


class _Trace:
    """Compares each value with one device's as soon as all its ranks have computed it."""

    def __init__(self, reference: Reference[Turn]) -> None:
        self.reference = reference
        self.faults: dict[Turn, str] = {}
        self._turns: Counter[tuple[Value, int]] = Counter()
        self._pieces: dict[Turn, dict[int, Array]] = defaultdict(dict)

    def observe(self, rank: int, value: Value, piece: Any) -> None:
        version = value.source
        if version is None or version.layout is None or version.source is None:
            return
        original, turn = version.source, self._turns[value, rank]
        self._turns[value, rank] += 1
        if (original, turn) not in self.reference.results or rank not in version.layout.mesh:
            return
        pieces = self._pieces[version, turn]
        pieces[rank] = piece
        if len(pieces) < version.layout.mesh.size:
            return
        del self._pieces[version, turn]
        try:
            whole = assemble(pieces, version.layout, "it")
        except RunError as error:
            self.faults.setdefault((original, turn), error.cause)
            return
        if difference := _difference((original, turn), whole, self.reference):
            self.faults.setdefault((original, turn), f"laid out as [{version.layout}], it {difference}")
