"""The table from `prim` ops to those of `linalg`, `tensor`, `arith` and `math`.

Each entry takes a snippet, the op's operands in it, the type of the result and the op's attributes. It gives
the result, or None for a use that upstream ops cannot express, which then stays as it is.
"""

from collections.abc import Callable, Sequence
from typing import Any

from distir.convert.upstream.snippets import Index, Operand, Snippet, literal, spelled
from distir.dialects.types import element_type
from distir.graph.nodes import UPSTREAM_DIALECTS, Node, Value, leaves
from distir.layout import DYNAMIC, Shape, Tensor, chunk
from distir.layout.tensor import ITEM_SIZES
from distir.ops.analysis import call_of, rule_of
from distir.ops.kernel_helpers import limits_of, working_dtype
from distir.ops.registry import defined, lookup
from distir.ops.rule_helpers import axes_of

Entry = Callable[..., Operand | None]


def _is_arithmetic(dtype: str) -> bool:
    """Whether `arith` computes in a dtype."""
    return not dtype.startswith(("complex", "uint"))


def _loops(ndim: int) -> list[str]:
    return [f"d{dim}" for dim in range(ndim)]


def _map(s: Snippet, ins: Sequence[Operand], result: Tensor, body: Sequence[str]) -> Operand:
    """An elementwise op, whose operands broadcast as NumPy's do."""
    sizes: list[Index] = list(result.shape)
    maps = []
    for x in ins:
        offset, results = result.ndim - x.tensor.ndim, []
        for dim, n in enumerate(x.tensor.shape):
            results.append("0" if n == 1 != result.shape[offset + dim] else f"d{offset + dim}")
            if sizes[offset + dim] == DYNAMIC == n:
                sizes[offset + dim] = s.size(x, dim)
        maps.append(results)
    return s.generic(ins, s.empty(sizes, result.dtype), [*maps, _loops(result.ndim)], result.ndim, body)


def _elementwise(on_floats: str, on_integers: str = "") -> Entry:
    """The entry of an op that is one scalar op, spelled up to its operands."""

    def entry(s: Snippet, *ins: Operand, result: Tensor) -> Operand | None:
        tensor = ins[-1].tensor
        head, names = (
            on_floats if tensor.is_float else on_integers,
            ", ".join(f"%{name}" for name in "abc"[: len(ins)]),
        )
        body = [f"%result = {head} {names} : {element_type(tensor.dtype)}"]
        return _map(s, ins, result, body) if head and _is_arithmetic(tensor.dtype) else None

    return entry


def _cast(s: Snippet, x: Operand, *, result: Tensor, dtype: str) -> Operand | None:
    old, new = x.tensor, result
    if old.dtype == dtype:
        return x
    if not (_is_arithmetic(old.dtype) and _is_arithmetic(dtype)) or dtype == "bool":
        return None
    growth = ITEM_SIZES[dtype] - ITEM_SIZES[old.dtype]
    if old.is_float and new.is_float:
        name = "extf" if growth > 0 else "truncf" if growth < 0 else ""
    elif "index" in (old.dtype, dtype):
        name = "" if old.is_float or new.is_float else "index_cast"
    elif old.dtype == "bool":
        name = "uitofp" if new.is_float else "extui"
    else:
        name = "fptosi" if old.is_float else "sitofp" if new.is_float else "extsi" if growth > 0 else "trunci"
    body = [f"%result = arith.{name} %a : {element_type(old.dtype)} to {element_type(dtype)}"]
    return _map(s, [x], result, body) if name else None


def _reduction(on_floats: str, on_integers: str, identity: Callable[[str], Any]) -> Entry:
    def entry(s: Snippet, x: Operand, *, result: Tensor, axes: Shape, keepdims: bool) -> Operand | None:
        if result.dtype != x.tensor.dtype or result.dtype == "bool" or not _is_arithmetic(result.dtype):
            return None
        gone = axes_of(axes, x.tensor.ndim)
        dims = [dim for dim in range(x.tensor.ndim) if keepdims or dim not in gone]
        sizes = [1 if dim in gone else s.size(x, dim) for dim in dims]
        out = s.full(sizes, identity(working_dtype(result.dtype)), result.dtype)
        maps = [_loops(x.tensor.ndim), ["0" if dim in gone else f"d{dim}" for dim in dims]]
        name = on_floats if result.is_float else on_integers
        combine = f"%result = arith.{name} %a, %out : {element_type(result.dtype)}"
        return s.generic([x], out, maps, x.tensor.ndim, [combine])

    return entry


def _full(s: Snippet, *, result: Tensor, shape: Shape, value: Any, dtype: str) -> Operand | None:
    return s.full(shape, value, dtype) if _is_arithmetic(dtype) else None


def _zeros_like(s: Snippet, x: Operand, *, result: Tensor, dtype: str) -> Operand | None:
    return s.full(s.sizes(x), 0, dtype) if _is_arithmetic(dtype) else None


def _constant(
    s: Snippet, *, result: Tensor, shape: Shape, values: Sequence[Any], dtype: str
) -> Operand | None:
    if not (_is_arithmetic(dtype) and values):
        return None
    elements = ", ".join(s.scalar(value, dtype) for value in values)
    return Operand(s.op(f"tensor.from_elements {elements} : {spelled(result)}"), result)


def _iota(s: Snippet, size: Operand, *, result: Tensor) -> Operand:
    length: Index = result.shape[0]
    if length == DYNAMIC:
        element = s.op(f"tensor.extract {size.name}[] : {spelled(size.tensor)}")
        length = s.op(f"arith.index_cast {element} : i64 to index")
    body = ["%position = linalg.index 0 : index", "%result = arith.index_cast %position : index to i64"]
    return s.generic([], s.empty([length], "int64"), [["d0"]], 1, body)


def _extent(s: Snippet, x: Operand, *, result: Tensor, dim: int) -> Operand:
    size = s.op(f"arith.index_cast {s.index(s.size(x, dim))} : index to i64")
    return Operand(s.op(f"tensor.from_elements {size} : {spelled(result)}"), result)


def _reshaped(s: Snippet, x: Operand, result: Tensor, sizes: Sequence[Index]) -> Operand | None:
    if DYNAMIC in x.tensor.shape + result.shape or not sizes:
        return None
    shape = Tensor((len(sizes),), "index")
    listed = s.op(f"tensor.from_elements {', '.join(map(s.index, sizes))} : {spelled(shape)}")
    types = f"({spelled(x.tensor)}, {spelled(shape)}) -> {spelled(result)}"
    return Operand(s.op(f"tensor.reshape {x.name}({listed}) : {types}"), result)


def _reshape(s: Snippet, x: Operand, *, result: Tensor, **_: Any) -> Operand | None:
    return _reshaped(s, x, result, result.shape)


def _rearranged(s: Snippet, x: Operand, origins: Sequence[int | None]) -> Operand:
    """A copy of `x` whose dimensions are these of its own. None is a new one of size 1, and any left out are
    1."""
    sizes = [1 if dim is None else s.size(x, dim) for dim in origins]
    taken = [f"d{origins.index(dim)}" if dim in origins else "0" for dim in range(x.tensor.ndim)]
    return s.generic([x], s.empty(sizes, x.tensor.dtype), [taken, _loops(len(origins))], len(origins), [])


def _expand_dims(s: Snippet, x: Operand, *, result: Tensor, axes: Shape) -> Operand:
    added, dims = axes_of(axes, result.ndim), iter(range(x.tensor.ndim))
    return _rearranged(s, x, [None if dim in added else next(dims) for dim in range(result.ndim)])


def _squeeze(s: Snippet, x: Operand, *, result: Tensor, axes: Shape) -> Operand:
    return _rearranged(s, x, [dim for dim in range(x.tensor.ndim) if dim not in axes_of(axes, x.tensor.ndim)])


def _chunk(
    s: Snippet, x: Operand, *, result: Tensor, parts: Shape = (), dims: Shape = (), picks: Shape = ()
) -> Operand:
    if not parts:
        return x
    starts: list[Index] = [0] * x.tensor.ndim
    sizes = s.sizes(x)
    for count, dim, pick in zip(parts, dims, picks):
        start, size = starts[dim], sizes[dim]
        if isinstance(start, int) and isinstance(size, int):
            first, stop = chunk(start, start + size, count, pick)
            starts[dim], sizes[dim] = first, stop - first
        else:
            step = s.arith("ceildivsi", size, count)
            skipped = s.arith("minsi", s.arith("muli", step, pick), size)
            starts[dim] = s.arith("addi", start, skipped)
            sizes[dim] = s.arith("minsi", step, s.arith("subi", size, skipped))
    return s.extract(x, starts, sizes)


def _window(
    s: Snippet, x: Operand, *, result: Tensor, starts: Shape, shape: Shape, **cuts: Shape
) -> Operand | None:
    x = _chunk(s, x, result=result, **cuts)
    firsts, sizes, inside = [], list[Index](), list[Index]()
    for start, n, have in zip(starts, shape, s.sizes(x)):
        is_whole = isinstance(have, str)
        firsts.append(0 if isinstance(have, str) else min(max(start, 0), have))
        sizes.append(have if is_whole else n)
        inside.append(have if isinstance(have, str) else min(max(start + n, 0), have) - firsts[-1])
    part = s.extract(x, firsts, inside)
    if inside == sizes:
        return part
    if not _is_arithmetic(result.dtype):
        return None
    zeros = s.full(sizes, -0.0, result.dtype)
    return zeros if 0 in inside else s.insert(part, zeros, [max(-start, 0) for start in starts])


def _term(
    s: Snippet, x: Operand, *, result: Tensor,
    keep: bool, identity: int, scale: Shape = (1, 1), starts: Shape = (), shape: Shape = (),
) -> Operand | None:  # fmt: skip
    if not _is_arithmetic(result.dtype) and not (keep and scale[0] == scale[1]):
        return None
    if not keep:
        return s.full(shape or s.sizes(x), identity or -0.0, result.dtype)
    if scale[0] != scale[1]:
        type = element_type(result.dtype)
        x = _map(s, [x], x.tensor, [
            f"%above = arith.constant {literal(scale[0], result.dtype)}",
            f"%below = arith.constant {literal(scale[1], result.dtype)}",
            f"%product = arith.mulf %a, %above : {type}",
            f"%result = arith.divf %product, %below : {type}",
        ])  # fmt: skip
    return _window(s, x, result=result, starts=starts, shape=shape) if shape else x


def _same_size(s: Snippet, *shards: Operand, dims: Shape) -> None:
    first, *others = (s.index(s.size(x, dim)) for x, dim in zip(shards, dims))
    for other in others:
        equal = s.op(f"arith.cmpi eq, {first}, {other} : index")
        s.lines.append(f'cf.assert {equal}, "dynamic dimensions that are split alike differ in size"')


_MATH = ("exp", "log", "log1p", "sqrt", "sin", "cos", "tanh", "floor", "trunc")
_COMPARISONS = {
    "equal": ("oeq", "eq"), "not_equal": ("une", "ne"), "less": ("olt", "slt"), "less_equal": ("ole", "sle"),
    "greater": ("ogt", "sgt"), "greater_equal": ("oge", "sge"),
}  # fmt: skip
UPSTREAM_SPELLINGS: dict[str, Entry] = {
    "add": _elementwise("arith.addf", "arith.addi"),
    "subtract": _elementwise("arith.subf", "arith.subi"),
    "multiply": _elementwise("arith.mulf", "arith.muli"),
    "divide": _elementwise("arith.divf"),
    "floor_divide": _elementwise("", "arith.floordivsi"),
    "power": _elementwise("math.powf", "math.ipowi"),
    "maximum": _elementwise("arith.maximumf", "arith.maxsi"),
    "minimum": _elementwise("arith.minimumf", "arith.minsi"),
    "absolute": _elementwise("math.absf", "math.absi"),
    "logical_and": _elementwise("", "arith.andi"),
    "select": _elementwise("arith.select", "arith.select"),
    **{name: _elementwise(f"math.{name}") for name in _MATH},
    **{name: _elementwise(f"arith.cmpf {a},", f"arith.cmpi {b},") for name, (a, b) in _COMPARISONS.items()},
    "cast": _cast,
    "sum": _reduction("addf", "addi", lambda _: -0.0),
    "max": _reduction("maximumf", "maxsi", lambda dtype: limits_of(dtype)[0]),
    "min": _reduction("minimumf", "minsi", lambda dtype: limits_of(dtype)[1]),
    "full": _full,
    "zeros_like": _zeros_like,
    "empty": lambda s, *, result, shape, dtype: s.empty(shape, dtype),
    "constant": _constant,
    "iota": _iota,
    "extent": _extent,
    "copy": lambda s, x, *, result: x,
    "whole_along": lambda s, x, *, result: x,
    "reshape": _reshape,
    "transpose": lambda s, x, *, result, perm: _rearranged(s, x, [dim % result.ndim for dim in perm]),
    "expand_dims": _expand_dims,
    "squeeze": _squeeze,
    "chunk": _chunk,
    "window": _window,
    "term": _term,
}
"""By the `prim` op's name without its dialect."""


def _without_empty_slice(node: Node) -> Sequence[Node]:
    """MLIR refuses a slice of an empty tensor, which a rank's shard may be."""
    shape = node.attrs.get("shape", ())
    if "static_offsets" not in node.attrs or 0 not in shape or DYNAMIC in shape:
        return [node]
    snippet = Snippet([])
    return snippet.nodes(node, [snippet.empty(shape, node.attrs["dtype"])])


def to_upstream(node: Node) -> Sequence[Node] | Value:
    """The upstream nodes for a `prim` node, or its operand if it changes nothing."""
    if not node.name.startswith("prim."):
        return _without_empty_slice(node)
    operands, name = leaves(node.operands), node.name.removeprefix("prim.")
    snippet = Snippet([value.tensor for value in operands])
    attrs = (
        {key: node.attrs[key] for key in node.attrs.keys() & defined(node.name).kernel_attrs}
        if lookup(node.name)
        else {}
    )
    if name == "same_size":
        _same_size(snippet, *snippet.operands, **attrs)
        return snippet.nodes(node, [])
    if name not in UPSTREAM_SPELLINGS:
        return [node]
    (result,) = (value.type for value in leaves(node.results))
    made = UPSTREAM_SPELLINGS[name](snippet, *snippet.operands, result=result, **attrs)
    if made is None:
        return [node]
    if made.tensor != result:  # one of the two knows a size that the other leaves dynamic
        made = Operand(snippet.op(f"tensor.cast {made} to {spelled(result)}"), result)
    return operands[snippet.operands.index(made)] if made in snippet.operands else snippet.nodes(node, [made])


def is_removable(node: Node) -> bool:
    """Whether a node may go if nothing uses it, as the fill does that a rank replaces by zeros."""
    return node.name.startswith(UPSTREAM_DIALECTS) and not node.blocks and rule_of(call_of(node)) is not None
