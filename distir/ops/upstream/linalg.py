"""The one entry of all `linalg` ops: each loop is a factor, and the body says which reduction it leaves.

The reader gives each op the attribute `structure`. Its operands are its inputs, its outputs, and then the
outer values that its body uses.
"""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from distir.dtypes import REDUCERS, Array, name_of
from distir.graph.nodes import leaves
from distir.layout import DYNAMIC, Shape
from distir.layout.tensor import nominal
from distir.ops.registry import define
from distir.ops.rule import Call, Dims, NoRule, Rule
from distir.ops.rule_helpers import Linear, moving, summing
from distir.ops.upstream.structure import INDEX, Binary, Constant, Expression, Structure, loops_in
from distir.planning.pending import SHORT_RANGE

_TOKENS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add, "*": operator.mul, "mod": operator.mod, "floordiv": operator.floordiv,
    "ceildiv": lambda x, y: -(-x // y),
}  # fmt: skip
_MOST_TERMS = 1 << 24
"""Up to this many terms of a reduction are computed at once, or as many as the largest operand has."""


def _loop_sizes(structure: Structure, shapes: Sequence[Shape]) -> list[int]:
    sizes = [DYNAMIC] * structure.loops
    for expressions, shape in zip(structure.maps, shapes):
        for loop, n in zip(expressions, shape, strict=True):
            if isinstance(loop, int) and n != DYNAMIC:
                if sizes[loop] not in (DYNAMIC, n):
                    raise ValueError(f"loop {loop} has both the sizes {sizes[loop]} and {n}")
                sizes[loop] = n
    return sizes


def _structure(call: Call) -> Structure:
    if not isinstance(structure := call.attrs.get("structure"), Structure):
        raise NoRule("the op is not on tensors, or its body may have effects")
    return structure


def _linear(call: Call, structure: Structure, dtypes: Sequence[str]) -> Linear:
    """The pending reductions that pass. The output carries them too, since MLIR gives it the result's
    type."""
    body, (output, *_) = structure.body, structure.outputs
    if any(call.tensor(at).dtype != dtypes[0] for at in range(len(structure.maps))):
        return []
    if len(body.yields) == 1 and body.yields[0] < structure.inputs and call.tensor(body.yields[0]).ndim:
        return moving(call.tensor(output), {body.yields[0], output})
    if (operands := structure.summed()) and all(call.tensor(at).ndim for at in operands):
        return summing(call.tensor(output), {*operands, output})
    factors = structure.contracted(dtypes) or ()
    if structure.reduced_loops() and len(set(factors)) == 2 and max(factors) < structure.inputs:
        return summing(call.tensor(output), *({at, output} for at in factors if call.tensor(at).ndim))
    return []


def _rule(call: Call) -> Rule:
    structure = _structure(call)
    body, tensors = structure.body, [call.tensor(at) for at in range(len(structure.maps))]
    dtypes, reduced = [tensors[at].dtype for at in structure.outputs], structure.reduced_loops()
    sizes = _loop_sizes(structure, [tensor.shape for tensor in tensors])

    # A rank's loops count from 0, so those whose indices the body or a window reads stay whole.
    whole = {dict(op.attrs)["dim"] for op in body.ops if op.name == INDEX}
    whole.update(
        *(loops_in(each) for results in structure.maps for each in results if isinstance(each, Binary))
    )
    kinds = {kind for kind, _ in structure.accumulations(dtypes) or ()}
    # Narrow terms are computed in float32, by a body that is retyped, as casts and constants cannot be.
    is_retypable = all(dict(op.attrs).get("dtype") in dtypes and op.operands for op in body.ops)
    is_retypable &= all(tensor.dtype in dtypes for tensor in leaves(call.operands))
    can_finish = len(kinds) == 1 and len({structure.maps[at] for at in structure.outputs}) == 1
    if not can_finish or not (is_retypable or SHORT_RANGE.isdisjoint(dtypes)):
        whole.update(reduced)

    dims: list[Dims] = [
        tuple(
            (f"d{loop}", n) if isinstance(loop, int) and loop not in whole else n
            for loop, n in zip(results, tensor.shape)
        )
        for results, tensor in zip(structure.maps, tensors)
    ]
    return Rule(
        dims,
        dims[structure.inputs :],
        reductions={f"d{loop}": kind for loop in reduced for kind in kinds},
        linear=_linear(call, structure, dtypes),
        addends=structure.outputs,
        dtypes=dtypes,
        flops=math.prod(nominal(tuple(sizes))) * len(body.ops),
    )


def _overwritten_outputs(call: Call) -> list[int]:
    """The outputs of which every element is written and none is read."""
    if not isinstance(structure := call.attrs.get("structure"), Structure) or structure.reduced_loops():
        return []
    read = structure.body.needed_by(structure.body.yields)
    return [at for at in structure.outputs if at not in read and len(structure.maps[at]) == structure.loops]


def _is_fill(call: Call) -> bool:
    structure = call.attrs.get("structure")
    has_scalars_only = isinstance(structure, Structure) and not any(structure.maps[: structure.inputs])
    return has_scalars_only and not _structure(call).body.ops and len(_overwritten_outputs(call)) == 1


def _position(expression: Expression, indices: Sequence[Any]) -> Any:
    if isinstance(expression, Binary):
        return _TOKENS[expression.token](
            _position(expression.left, indices), _position(expression.right, indices)
        )
    return expression.value if isinstance(expression, Constant) else indices[expression]


def _is_projection(results: Sequence[Expression]) -> bool:
    loops = [each for each in results if isinstance(each, int)]
    return len(set(loops)) == len(loops) and not any(isinstance(each, Binary) for each in results)


def _over_loops(array: Array, results: Sequence[Expression], indices: Sequence[Any]) -> Any:
    """An operand with a dimension for each loop, of size 1 where it is constant. A projection gives a
    view."""
    if not _is_projection(results):
        return array[tuple(_position(each, indices) for each in results)]
    loops = [each for each in results if isinstance(each, int)]
    picked = array[(*(each.value if isinstance(each, Constant) else slice(None) for each in results), ...)]
    return np.expand_dims(
        picked.transpose(np.argsort(loops)), [n for n in range(len(indices)) if n not in loops]
    )


def _contract(factors: Sequence[Any], sizes: Sequence[int], reduced: Sequence[int]) -> Any:
    """The sum along `reduced` of the product of two arrays over the loops."""
    left, right = (np.reshape(x, np.shape(x) or (1,) * len(sizes)) for x in factors)
    # A loop on which neither depends still repeats the terms.
    left = np.broadcast_to(
        left, [n if right.shape[at] == 1 and at in reduced else left.shape[at] for at, n in enumerate(sizes)]
    )
    loops = [[at for at, n in enumerate(x.shape) if n != 1] for x in (left, right)]
    kept = sorted({*loops[0], *loops[1]}.difference(reduced))
    total = np.einsum(left.squeeze(), loops[0], right.squeeze(), loops[1], kept, optimize=True)
    return np.expand_dims(total, [at for at in range(len(sizes)) if at not in kept])


def _kernel(*operands: Array, structure: Structure | None = None) -> tuple[Array, ...]:
    if structure is None or not all(_is_projection(structure.maps[at]) for at in structure.outputs):
        raise ValueError("distir cannot run this body or these indexing maps")
    body, reduced = structure.body, structure.reduced_loops()
    sizes = _loop_sizes(structure, [array.shape for array in operands])
    results = [np.array(operands[at]) for at in structure.outputs]
    if 0 in sizes:
        return tuple(results)
    indices = np.indices(sizes, sparse=True)
    arrays = [*operands[: structure.inputs], *results]
    arguments = [_over_loops(array, each, indices) for array, each in zip(arrays, structure.maps)]
    targets, outer = arguments[structure.inputs :], operands[len(arrays) :]
    dtypes = [name_of(result.dtype) for result in results]
    is_uniform = len({structure.maps[at] for at in structure.outputs}) == 1
    accumulations = structure.accumulations(dtypes) if reduced and is_uniform else None

    if accumulations and (factors := structure.contracted(dtypes)):
        targets[0] += _contract(body.evaluate(factors, [*arguments, *outer], indices), sizes, reduced)
    elif accumulations and math.prod(sizes) <= max(_MOST_TERMS, *(array.size for array in operands)):
        terms = body.evaluate([term for _, term in accumulations], [*arguments, *outer], indices)
        for target, (kind, _), term in zip(targets, accumulations, terms):
            reducer, every = REDUCERS[kind], np.broadcast_to(term, sizes)
            reducer(target, reducer.reduce(every, tuple(reduced), target.dtype, keepdims=True), out=target)
    else:  # the reduced loops run in order, and the others all at once
        for point in itertools.product(*(range(sizes[loop]) for loop in reduced)):
            here = dict(zip(reduced, point))
            given = [_at(array, here) for array in arguments]
            values = body.evaluate(body.yields, [*given, *outer], [_at(index, here) for index in indices])
            for target, value in zip(given[structure.inputs :], [np.array(value) for value in values]):
                target[...] = value
    return tuple(results)


def _at(array: Any, point: dict[int, int]) -> Any:
    """The view of an array over the loops at some of their indices."""
    spans = (
        slice(point[at], point[at] + 1) if at in point and n > 1 else slice(None)
        for at, n in enumerate(np.shape(array))
    )
    return np.asarray(array)[(*spans, ...)]


define("linalg.*", _kernel, _rule, shape_only=_overwritten_outputs, rematerialized=_is_fill)
