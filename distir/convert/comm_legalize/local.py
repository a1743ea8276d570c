"""The local ops that pack and unpack messages. None is emitted where it would change nothing."""

import math
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any

from distir.dtypes import NARROW
from distir.errors import Location
from distir.graph.nodes import Node, Slot, Value, Word, leaves
from distir.layout import DYNAMIC, Box, Shape, Tensor
from distir.ops.prim.splice import joined_runs, replaced
from distir.planning.splice import Run


class Local:
    """Appends `prim` ops to `nodes`. Unlike an expansion's, their types are given and not inferred."""

    def __init__(self, location: Location | None) -> None:
        self.nodes: list[Node] = []
        self.location = location
        self._reshaped: dict[Value, Value] = {}

    def emit(self, name: str, operands: Sequence[Slot], tensor: Tensor, /, **attrs: Any) -> Value:
        self.nodes.append(Node(name, operands, [result := Value(tensor)], attrs, location=self.location))
        return result

    def op(self, name: str, operands: Sequence[Slot], shape: Shape, /, **attrs: Any) -> Value:
        """A `prim` op whose result has its first operand's dtype."""
        return self.emit(f"prim.{name}", operands, Tensor(shape, leaves(operands)[0].dtype), **attrs)

    def full(self, shape: Shape, value: int, dtype: str) -> Value:
        return self.emit("prim.full", [], Tensor(shape, dtype), shape=shape, value=value, dtype=Word(dtype))

    def cast(self, x: Value, dtype: str) -> Value:
        return (
            x if x.dtype == dtype else self.emit("prim.cast", [x], Tensor(x.shape, dtype), dtype=Word(dtype))
        )

    def reshape(self, x: Value, shape: Shape) -> Value:
        """Dynamic dimensions must keep their places."""
        x = x if x.shape == shape else self._reshaped.get(x, x)
        if x.shape == shape:
            return x
        kept = tuple(dim for dim, n in enumerate(shape) if n == DYNAMIC)
        self._reshaped[result := self.op("reshape", [x], shape, shape=shape, kept=kept)] = x
        return result

    def transpose(self, x: Value, perm: Sequence[int]) -> Value:
        shape, moved = tuple(x.shape[dim] for dim in perm), [dim for dim in perm if x.shape[dim] != 1]
        is_view = moved == sorted(moved) and 0 not in shape and DYNAMIC not in shape
        if is_view or list(perm) == sorted(perm):
            return self.reshape(x, shape)
        return self.op("transpose", [x], shape, perm=tuple(perm))

    def move(self, x: Value, dim: int, to: int) -> Value:
        """`x` with one dimension at another place."""
        perm = [at for at in range(x.ndim) if at != dim]
        return self.transpose(x, [*perm[:to], dim, *perm[to:]])

    def window(self, x: Value, shape: Shape, starts: Sequence[int] | None = None) -> Value:
        starts = tuple(starts or [0] * x.ndim)
        return (
            x
            if shape == x.shape and not any(starts)
            else self.op("window", [x], shape, starts=starts, shape=shape)
        )

    def rows(self, x: Value, dim: int, start: int, count: int) -> Value:
        """A range along one dimension, with zeros where it lies outside `x`."""
        return self.window(x, replaced(x.shape, dim, count), replaced([0] * x.ndim, dim, start))

    def row(self, x: Value, index: int) -> Value:
        return self.op("row", [x], x.shape[1:], index=index)

    def concat(self, parts: Sequence[Value], dim: int) -> Value:
        sizes = [part.shape[dim] for part in parts]
        shape = replaced(parts[0].shape, dim, DYNAMIC if DYNAMIC in sizes else sum(sizes))
        return parts[0] if len(parts) == 1 else self.op("concat", [list(parts)], shape, axis=dim)

    def splice(
        self, parts: Sequence[Value], dim: int, size: int, runs: Iterable[Run], fill: float = 0.0
    ) -> Value:
        fields = joined_runs(tuple(runs))
        if len(fields) == 1:
            run = Run(*fields[0])
            if (run.rows, run.source_step, run.target_step) == (size, 1, 1):
                return self.rows(parts[run.operand], dim, run.source, size)
        shape = replaced(parts[0].shape, dim, size)
        return self.op("splice", [list(parts)], shape, dim=dim, size=size, runs=fields, fill=fill)

    def assemble(self, pieces: Sequence[tuple[Box, Value]], dim: int = 0) -> Value:
        """The tensor that some boxes make up. They must form a grid."""
        if len(pieces) == 1:
            return pieces[0][1]
        ordered = sorted(pieces, key=lambda piece: piece[0])
        slabs = groupby(ordered, key=lambda piece: piece[0][dim])
        return self.concat([self.assemble(list(slab), dim + 1) for _, slab in slabs], dim)

    def reduce(self, terms: Value, reduction: str) -> Value:
        """The reduction along dimension 0, which is kept, rounded as `dtypes.combined` rounds it."""
        dtype, count, shape = terms.dtype, terms.shape[0], (1, *terms.shape[1:])

        def over(name: str, x: Value) -> Value:
            return self.op(name, [x], shape, axes=(0,), keepdims=True)

        if reduction in ("any", "all") or dtype == "bool":
            name = "min" if reduction in ("all", "min", "prod") else "max"
            return self.cast(over(name, self.cast(self.cast(terms, "bool"), "int32")), dtype)
        wide = self.cast(terms, _working_dtype(terms.tensor, reduction))
        if reduction == "prod":
            total = self.rows(wide, 0, 0, 1)
            for member in range(1, count):
                total = self.op("multiply", [total, self.rows(wide, 0, member, 1)], shape)
        elif reduction != "avg":
            total = over(reduction, wide)
        elif terms.tensor.is_float:
            total = self.op("divide", [over("sum", wide), self.full((), count, wide.dtype)], shape)
        else:  # the sum of the terms need not fit in their type
            n = self.full((), count, wide.dtype)
            whole, left = (
                over("sum", self.op(op, [wide, n], wide.shape)) for op in ("floor_divide", "remainder")
            )
            total = self.op("add", [whole, self.op("floor_divide", [left, n], shape)], shape)
        return self.cast(total, dtype)


def _working_dtype(terms: Tensor, reduction: str) -> str:
    if not terms.is_float:
        return "int64"
    if reduction == "avg":
        return "complex128" if "complex" in terms.dtype else "float64"
    return "float32" if terms.dtype in NARROW else terms.dtype


def static_size(shape: Shape) -> int:
    """The elements of a tensor for each index of its dynamic dimensions."""
    return math.prod(n for n in shape if n != DYNAMIC)
