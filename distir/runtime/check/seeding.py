"""Seeded inputs for a program, each within the domain of the ops that read it."""

import math
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from distir.dtypes import Array, dtype_named
from distir.graph.nodes import FROM_LOCAL, PARAMETER, RESHARD, SHARD_TENSOR, Block, Node, Value, leaves, port
from distir.layout import DYNAMIC, Shape
from distir.ops.analysis import call_of, rule_of
from distir.ops.domains import Domain
from distir.ops.registry import lookup

Use = tuple[Node, int]
"""A node, and which of its operands a value is."""


def _domain(node: Node) -> Domain:
    if node.name in (RESHARD, SHARD_TENSOR, FROM_LOCAL):
        return Domain(passes_on=True)
    entry = lookup(node.name)
    return entry.domain if entry else Domain()


def seeded_inputs(block: Block, names: Iterable[str], seed: int, extent: int) -> dict[str, Array]:
    """An input's values depend only on the seed and its name. Free dynamic dimensions get `extent`."""
    users: dict[Value, list[Use]] = defaultdict(list)
    for node in block.walk():
        for index, slot in enumerate(node.operands):
            for value in leaves([slot]):
                users[value].append((node, index))

    def readers(value: Value) -> Iterator[Use]:
        reached = [value]
        for each in reached:
            for node, index in users[each]:
                if index == 0 and _domain(node).passes_on:
                    reached += leaves(node.results[:1])
                else:
                    yield node, index

    inputs, made = block.inputs(), {}
    for name in names:
        value, rng = port(inputs[name]), np.random.default_rng([seed % 2**64, zlib.crc32(name.encode())])
        shape = _shape(value, users[value], extent)
        array = _draw(rng, shape, value, list(readers(value)), extent)
        if inputs[name].name == PARAMETER and value.tensor.is_float and len(shape) > 1:
            # As a network is initialised, so that activations stay near 1 however deep it is.
            array /= math.sqrt(max(1, shape[0] if len(shape) == 2 else math.prod(shape[1:])))
        made[name] = np.asarray(array, dtype_named(value.dtype))
    return made


def _shape(value: Value, uses: list[Use], extent: int) -> Shape:
    """A dynamic dimension that shares a factor with a static one must equal it."""
    shape = list(value.shape)
    if DYNAMIC in shape:
        for node, index in uses:
            rule = rule_of(call_of(node))
            pairs = zip(node.operands, rule.operands if rule else ())
            rows = {
                at: list(zip(dims, v.shape))
                for at, (v, dims) in enumerate(pairs)
                if isinstance(v, Value) and dims
            }
            static = {
                factor: n for row in rows.values() for factor, n in row if isinstance(factor, str) and n > 1
            }
            for dim, (factor, _) in enumerate(rows.get(index, ())):
                if shape[dim] == DYNAMIC and isinstance(factor, str):
                    shape[dim] = static.get(factor, DYNAMIC)
    return tuple(extent if n == DYNAMIC else n for n in shape)


def _draw(rng: np.random.Generator, shape: Shape, value: Value, uses: list[Use], extent: int) -> Any:
    if value.dtype == "bool":
        is_flag = any(index == _domain(node).skip_flag for node, index in uses)
        return rng.random(shape) < (0 if is_flag else 0.5)
    if not value.tensor.is_float:
        bounds = [extent if n == DYNAMIC else n for use in uses if (n := _index_bound(*use)) is not None]
        most = np.iinfo(dtype_named(value.dtype)).max
        return rng.integers(0, max(1, min(*bounds, most)), shape) if bounds else rng.integers(1, 8, shape)
    for node, index in uses:
        if span := _domain(node).ranges.get(index):
            return np.asarray(rng.uniform(*span, shape))
    real: Array = np.asarray(
        rng.standard_normal(shape, np.float64 if value.dtype == "float64" else np.float32)
    )
    return real + 1j * rng.standard_normal(shape) if "complex" in value.dtype else real


def _index_bound(node: Node, index: int) -> int | None:
    """What an integer operand must stay below, if it looks like an index."""
    if (index_bound := _domain(node).index_bound) and (
        bound := index_bound(call_of(node), index)
    ) is not None:
        return bound
    other = node.operands[1 if index == 0 else 0 :][:1]
    if not other or not isinstance(table := other[0], Value):
        return None
    # Integers beside floats, in an op that states no bound: below every extent is safe.
    return min(table.shape, default=None) if table.tensor.is_float and table.tensor.value is None else None
