"""Seeded inputs for a program, each within the domain of the ops that read it."""

import math
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from distir.graph.nodes import PARAMETER, Block, Node, Value, leaves, port
from distir.layout import DYNAMIC, Shape
from distir.ops.analysis import call_of, rule_of
from distir.runtime.elements import Array, dtype_named

_FRACTION, _RATE, _SCALE = (0.1, 0.9), (0.01, 0.02), (0.5, 2.0)
_ADAM = {2: _RATE, **dict.fromkeys((4, 5, 6, 7, 10, 11), _FRACTION), 12: _RATE}
_RANGES: dict[str, Mapping[int, tuple[float, float]]] = {
    **{name: {0: _FRACTION} for name in (
        "acos", "asin", "atanh", "bernoulli", "digamma", "erfinv", "lgamma", "log", "log10", "log1p", "log2",
        "logit", "pow", "reciprocal", "rsqrt", "sqrt",
    )},
    "acosh": {0: (1.1, 3.0)},
    "batch_norm": {2: _FRACTION},
    "sync_batch_norm": {2: _FRACTION},
    "bce_loss": {0: _FRACTION, 1: _FRACTION},
    "divide": {1: _SCALE},
    "elementwise_pow": {0: _FRACTION},
    "adadelta": {2: _FRACTION, 3: _FRACTION, 4: _RATE},
    "adagrad": {2: _FRACTION, 3: _RATE},
    "adam": _ADAM,
    "adamw": _ADAM,
    "adamax": {2: _RATE, 4: _FRACTION, 5: _FRACTION},
    "asgd": {2: _RATE, 5: _SCALE},
    "lamb": {2: _RATE, **dict.fromkeys((4, 5, 6), _FRACTION)},
    "momentum": {3: _RATE},
    "nadam": {2: _RATE, **dict.fromkeys((3, 4, 5, 7), _FRACTION)},
    "radam": {2: _RATE, 3: _FRACTION, 4: (0.5, 0.5), 5: (1.0, 1.0), 7: _FRACTION},  # Paddle reads one rho
    "rmsprop": {1: _SCALE, 4: _RATE, 5: (-0.5, 0.5)},  # the variance must stay positive
    "rprop": {3: _RATE},
    "sgd": {1: _RATE},
}  # fmt: skip
"""For an op, the operands that are rates, variances, probabilities or the like."""

_SKIP_FLAGS = {"adam": 9, "adamw": 9, "lamb": 8}
"""The operand that calls a step off, which would leave nothing to compare."""

_TABLE_AXES = {
    "embedding": 0, "gather": 0, "index_select": 0, "scatter": 0, "take_along_axis": 0,
    "cross_entropy_with_softmax": -1, "c_softmax_with_cross_entropy": -1, "index_sample": -1, "nll_loss": 1,
}  # fmt: skip
"""Ops whose integer operands index a dimension of another, and that dimension unless `axis` names it."""

_PASSING = frozenset({
    "assign", "cast", "dtensor_from_local", "expand", "flatten", "reshape", "reshard", "shard_tensor",
    "share_data", "slice", "squeeze", "tile", "transpose", "unsqueeze",
})  # fmt: skip
"""Ops whose result holds the elements of their first operand."""

Use = tuple[Node, int]


def _short(node: Node) -> str:
    """The key of an op in the tables above. Another dialect's op has none, whatever it is called."""
    dialect, _, name = node.name.partition(".")
    return name.removesuffix("_") if dialect in ("pd_op", "dist_op") else ""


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
                if index == 0 and _short(node) in _PASSING:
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
    for node, index in uses if DYNAMIC in shape else ():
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
        is_flag = any(index == _SKIP_FLAGS.get(_short(node)) for node, index in uses)
        return rng.random(shape) < (0 if is_flag else 0.5)
    if not value.tensor.is_float:
        bounds = [extent if n == DYNAMIC else n for use in uses if (n := _index_bound(*use)) is not None]
        most = np.iinfo(dtype_named(value.dtype)).max
        return rng.integers(0, max(1, min(*bounds, most)), shape) if bounds else rng.integers(1, 8, shape)
    for node, index in uses:
        if span := _RANGES.get(_short(node), {}).get(index):
            return np.asarray(rng.uniform(*span, shape))
    real: Array = np.asarray(
        rng.standard_normal(shape, np.float64 if value.dtype == "float64" else np.float32)
    )
    return real + 1j * rng.standard_normal(shape) if "complex" in value.dtype else real


def _index_bound(node: Node, index: int) -> int | None:
    """What an integer operand must stay below, if it looks like an index."""
    name, first = _short(node).removesuffix("_grad"), node.operands[1 if index == 0 else 0 :][:1]
    if not first or not isinstance(table := first[0], Value):
        return None
    if name == "gather_nd" and index:
        return min(table.shape, default=None)
    if name == "one_hot":
        return int(table.tensor.value[0]) if table.tensor.value else 1
    if name in _TABLE_AXES and table.ndim and (index == 0) == (name == "embedding"):
        last = (
            leaves(node.operands)[-1].tensor.value
            if name == "gather" and len(leaves(node.operands)) > 2
            else None
        )
        return table.shape[int(last[0]) if last else node.attrs.get("axis", _TABLE_AXES[name])]
    # Integers beside floats, in an op not listed: below every extent is safe.
    return min(table.shape, default=None) if table.tensor.is_float and table.tensor.value is None else None
