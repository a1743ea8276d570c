"""The ways in which Paddle declares a result's shape wrongly, each as an entry's `corrected`.

Paddle's kernels work their shapes out again at run time, so its programs run despite these types.
"""

from collections.abc import Callable

from distir.graph.nodes import leaves
from distir.layout import DYNAMIC, Shape
from distir.ops.analysis import implied_shapes
from distir.ops.rule import Call


def _merged(call: Call, choose: Callable[[int, int], int]) -> list[Shape | None]:
    pairs = zip(leaves(call.results or ()), implied_shapes(call))
    return [implied and tuple(map(choose, tensor.shape, implied)) for tensor, implied in pairs]


def unbroadcast_ones(call: Call) -> list[Shape | None]:
    """For an op that may declare a size of 1 although it broadcasts against another."""
    if not any(1 in tensor.shape for tensor in leaves((call.results or ())[:1])):
        return []
    return _merged(call, lambda declared, implied: implied if declared == 1 else declared)


def computed_from_minus_one(call: Call) -> list[Shape | None]:
    """For an op that computes with a dynamic size as -1, so that a flattened `[-1, -1]` has the size 1."""
    if not any(DYNAMIC in tensor.shape for tensor in leaves(call.operands[:1])):
        return []
    return _merged(call, lambda declared, implied: implied if implied == DYNAMIC else declared)


def dynamic_inverse(call: Call) -> list[Shape | None]:
    """For `unique`, whose third result has as many elements as the operand."""
    inverse = leaves((call.results or ())[2:3])
    if not inverse or not any(DYNAMIC in tensor.shape for tensor in leaves(call.operands)):
        return []
    return [*(None for _ in leaves((call.results or ())[:2])), (DYNAMIC,) * inverse[0].ndim]
