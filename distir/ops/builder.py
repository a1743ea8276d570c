"""Builds nodes with inferred result types."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from distir.errors import CompileError
from distir.graph.nodes import Node, Slot, Value, Word, leaves, regroup
from distir.layout import DYNAMIC
from distir.ops.analysis import fold, infer, rule_of, tensors_of
from distir.ops.paddle.from_prim import CPU
from distir.ops.registry import full_name
from distir.ops.rule import Call

Argument = Value | Sequence[Value] | Sequence[int] | float | None
"""An operand. A number, or a sequence of integers, stands for a constant."""


class NodeBuilder:
    """Appends ops to `nodes`. `b.op("sum", x, (1,), keepdim=True)` gives the result of a `pd_op.sum`.

    For an expansion, `cuts` says how the op's operands are split, and `unused` lists its idle results.
    """

    def __init__(
        self, cuts: Mapping[tuple[Value, int], tuple[int, ...]] | None = None, unused: Collection[int] = ()
    ) -> None:
        self.nodes: list[Node] = []
        self.unused = unused
        self.depends_on_cuts = False
        self._cuts = cuts or {}

    def cuts(self, operand: Value, dim: int) -> tuple[int, ...]:
        """The sizes of the mesh axes, outermost first, that split an expanded dimension of an operand.

        An expansion that asks is built once for each answer.
        """
        self.depends_on_cuts = True
        return self._cuts.get((operand, dim), ())

    def op(self, name: str, /, *operands: Argument, **attrs: Any) -> Value:
        """Append an op, and return its first result."""
        return leaves(self.multi(name, *operands, **attrs))[0]

    def multi(self, name: str, /, *operands: Argument, **attrs: Any) -> list[Slot]:
        """Append an op, and return all its results."""
        name = full_name(name)
        slots = [self.slot(operand) for operand in operands]
        attrs = {key: tuple(value) if isinstance(value, list) else value for key, value in attrs.items()}
        if "dtype" in attrs:
            attrs["dtype"] = Word(attrs["dtype"])
        call = Call(name, tensors_of(slots), attrs)
        rule = rule_of(call)
        if rule is None:
            raise CompileError(f"cannot infer the result of {name}: no rule covers this use of it")
        types, known = infer(call, rule), fold(call)
        results = regroup(types, [Value(tensor._replace(value=known)) for tensor in leaves(types)])
        self.nodes.append(Node(name, slots, results, attrs))
        return results

    def slot(self, operand: Argument) -> Slot:
        if operand is None or isinstance(operand, Value):
            return operand
        if isinstance(operand, int | float):
            dtype = "int64" if isinstance(operand, int) else "float64"
            return self.op("full", shape=(1,), value=operand, dtype=dtype, place=CPU)
        if values := [item for item in operand if isinstance(item, Value)]:
            return values
        return self.op("full_int_array", value=tuple(operand), dtype="int64", place=CPU)

    def full(self, shape: Sequence[int], value: complex, dtype: str) -> Value:
        """A constant, every element of which is `value`."""
        return self.op("prim.full", shape=tuple(shape), value=value, dtype=dtype)

    def extent(self, x: Value, dim: int) -> Value:
        """The global size of a dimension, as an int64 scalar."""
        if x.shape[dim] == DYNAMIC:
            return self.op("prim.extent", x, dim=dim % x.ndim)
        return self.full((), x.shape[dim], "int64")

    def positions(self, x: Value, dim: int) -> Value:
        """0, 1, 2... along a dimension. Split as `x` is, it tells a rank where its shard lies."""
        return self.op("prim.iota", self.extent(x, dim))
