"""What a `linalg` op computes, in plain Python: its indexing maps, and the scalar ops of its body."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from distir.ops.registry import lookup
from distir.ops.upstream.scalars import ADDITIVE, COMBINERS, LOGICAL_COMBINERS, PRODUCTS

INDEX = "linalg.index"


class Constant(NamedTuple):
    """A constant in an indexing map."""

    value: int


class Binary(NamedTuple):
    """An operation in an indexing map, by its token: `+`, `*`, `mod`, `floordiv` or `ceildiv`."""

    token: str
    left: "Expression"
    right: "Expression"


Expression = int | Constant | Binary
"""One result of an indexing map. A plain integer is the loop of that number."""


def loops_in(expression: Expression) -> set[int]:
    """The loops that an expression depends on."""
    if isinstance(expression, Binary):
        return loops_in(expression.left) | loops_in(expression.right)
    return set() if isinstance(expression, Constant) else {expression}


class ScalarOp(NamedTuple):
    """An op of a body. Its operands are numbered: the body's arguments first, then each op's result."""

    name: str
    operands: tuple[int, ...]
    attrs: tuple[tuple[str, Any], ...]


class Body(NamedTuple):
    """A region that computes scalars. Its `arguments` are its block's, and then the outer values that it
    uses."""

    arguments: int
    ops: tuple[ScalarOp, ...]
    yields: tuple[int, ...]

    def op(self, value: int) -> ScalarOp | None:
        """The op that computes a value, unless that is an argument."""
        return self.ops[value - self.arguments] if value >= self.arguments else None

    def needed_by(self, values: Sequence[int]) -> set[int]:
        """Some values, and all from which they are computed."""
        needed = set(values)
        for value in reversed(range(self.arguments, self.arguments + len(self.ops))):
            if value in needed:
                needed.update(self.ops[value - self.arguments].operands)
        return needed

    def evaluate(
        self, wanted: Sequence[int], arguments: Sequence[Any], indices: Sequence[Any] = ()
    ) -> list[Any]:
        """Some values, for arrays of arguments and of loop indices that broadcast against each other."""
        values, needed = list(arguments), self.needed_by(wanted)
        for name, operands, attrs in self.ops:
            if len(values) not in needed:
                values.append(None)
            elif name == INDEX:
                values.append(indices[dict(attrs)["dim"]])
            elif (entry := lookup(name)) and entry.kernel:
                given = {key: value for key, value in attrs if key in entry.kernel_attrs}
                values.append(entry.kernel(*(np.asarray(values[at]) for at in operands), **given))
            else:
                raise ValueError(f"{name} has no kernel")
        return [values[at] for at in wanted]


class Accumulation(NamedTuple):
    """How a result is reduced: by this kind of reduction, over this value of the body."""

    kind: str
    term: int


class Structure(NamedTuple):
    """A `linalg` op. It has a map for each of its inputs and then each of its outputs."""

    loops: int
    maps: tuple[tuple[Expression, ...], ...]
    inputs: int
    body: Body

    @property
    def outputs(self) -> range:
        """The operands that give the results their shapes and their initial values."""
        return range(self.inputs, len(self.maps))

    def reduced_loops(self) -> list[int]:
        """The loops along which some result is written more than once."""
        return [loop for loop in range(self.loops) if any(loop not in self.maps[at] for at in self.outputs)]

    def accumulations(self, dtypes: Sequence[str]) -> list[Accumulation] | None:
        """For results of these dtypes, how each is reduced; None unless each only combines itself with a
        term."""
        found = []
        for output, value, dtype in zip(self.outputs, self.body.yields, dtypes):
            op, combiners = self.body.op(value), LOGICAL_COMBINERS if dtype == "bool" else COMBINERS
            if op is None or op.name not in combiners or op.operands.count(output) != 1:
                return None
            (term,) = (operand for operand in op.operands if operand != output)
            if not self.body.needed_by([term]).isdisjoint(self.outputs):
                return None
            found.append(Accumulation(combiners[op.name], term))
        return found

    def contracted(self, dtypes: Sequence[str]) -> tuple[int, ...] | None:
        """The values whose product is summed, if the op has one result and computes it so."""
        accumulations = self.accumulations(dtypes) or []
        if [kind for kind, _ in accumulations] != ["sum"] or (
            op := self.body.op(accumulations[0].term)
        ) is None:
            return None
        return op.operands if op.name in PRODUCTS else None

    def summed(self) -> set[int] | None:
        """The operands of which the one result is a sum, with signs, if that is all that it is."""
        needed = self.body.needed_by(self.body.yields)
        operands = {value for value in needed if self.body.op(value) is None}
        is_additive = all(op.name in ADDITIVE for value in needed if (op := self.body.op(value)))
        return operands if is_additive and len(self.outputs) == 1 and max(operands) < len(self.maps) else None
