"""The table from `prim` ops to Paddle's, by which a Paddle program is legalized."""

from typing import Any, NamedTuple

from distir.graph.nodes import Word
from distir.layout import Shape
from distir.ops.binding import Bind, Use

CPU = Word("Place(cpu)")


class Spelling(NamedTuple):
    """Paddle's op for a `prim` op, and how it takes the operands and attributes if it takes them
    otherwise."""

    name: str
    bind: Bind | None = None


def _reduction(**extra: Any) -> Bind:
    return lambda x, *, axes, keepdims: Use([x, axes], {"keepdim": keepdims, **extra})


def _reshape(x: Any, *, shape: Shape, kept: Shape = ()) -> Use:
    """Paddle's 0 copies a size. `shard` makes it do so even where the operand is empty."""
    sizes = tuple(0 if dim in kept else n for dim, n in enumerate(shape))
    return Use([x, sizes], {"shard": shape} if kept else {})


def _full(*, shape: Shape, value: Any, dtype: str) -> Use:
    return Use([], {"shape": shape, "value": value, "dtype": dtype, "place": CPU})


def _top_k(x: Any, *, k: int, axis: int, largest: bool) -> Use:
    return Use([x, k], {"axis": axis, "largest": largest, "sorted": True})


def _repeat(x: Any, *, repeats: int, axis: int) -> Use:
    return Use([x], {"repeats": repeats, "axis": axis, "output_size": -1})


def _broadcast_like(like: Any, x: Any, *, axes: Shape) -> Use:
    return Use([like, x, axes], {"keepdim": True, "reduce_all": False})


_SAME_NAME = """
    add subtract multiply divide floor_divide remainder maximum minimum exp log log1p sqrt sin cos tanh floor
    trunc sign equal not_equal less_equal greater_equal logical_and logical_not isnan isfinite
    cast transpose stack
"""
PADDLE_SPELLINGS = {
    f"prim.{name}": spelling
    for name, spelling in {
        **{name: Spelling(name) for name in _SAME_NAME.split()},
        "absolute": Spelling("abs"),
        "power": Spelling("elementwise_pow"),
        "less": Spelling("less_than"),
        "greater": Spelling("greater_than"),
        "select": Spelling("where"),
        "copy": Spelling("assign"),
        "constant": Spelling("assign_value"),
        "full": Spelling("full", _full),
        "empty": Spelling("empty", lambda *, shape, dtype: Use([shape], {"dtype": dtype, "place": CPU})),
        "zeros_like": Spelling("full_like", lambda x, *, dtype: Use([x, 0.0], {"dtype": dtype})),
        "iota": Spelling("arange", lambda size: Use([0, size, 1], {"dtype": Word("int64")})),
        "reshape": Spelling("reshape", _reshape),
        "expand_dims": Spelling("unsqueeze", lambda x, *, axes: Use([x, axes])),
        "squeeze": Spelling("squeeze", lambda x, *, axes: Use([x, axes])),
        "concat": Spelling("concat", lambda parts, *, axis: Use([parts, axis])),
        "repeat": Spelling("repeat_interleave", _repeat),
        "broadcast_like": Spelling("sum_grad", _broadcast_like),
        "stretch": Spelling("index_select", lambda x, ruler, *, dim: Use([x, ruler], {"axis": dim})),
        "sum": Spelling("sum", _reduction(dtype=Word("Undefined"))),
        "max": Spelling("max", _reduction()),
        "min": Spelling("min", _reduction()),
        "matmul": Spelling("matmul", lambda x, y: Use([x, y], {"transpose_x": False, "transpose_y": False})),
        "top_k": Spelling("topk", _top_k),
    }.items()
}
