"""Makes modules from Python."""

import difflib
import linecache
import sys
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from distir.errors import CompileError, DistirError, Location
from distir.graph.builder import Argument, NodeBuilder
from distir.graph.nodes import (
    DATA,
    FETCH,
    PARAMETER,
    RESHARD,
    SHADOW_OUTPUT,
    SHARD_TENSOR,
    Block,
    Node,
    Slot,
    Value,
    Word,
    leaves,
)
from distir.graph.writer import write
from distir.layout import Mesh, Tensor
from distir.layout.spelling import parse_layout
from distir.layout.tensor import ITEM_SIZES, shape_fault
from distir.limits import MAX_TENSOR_DIMS
from distir.ops.registry import OpDef, all_ops, lookup

UNDEFINED = "Undefined"
"""The `dtype` by which Paddle's ops mean that of their operand."""


class Builder(NodeBuilder):
    """Declare inputs, apply ops with `op` and `multi`, name the outputs, and take the `module`.

    Each op remembers the line of Python that made it, for errors and for `explain`.
    """

    def __init__(self) -> None:
        super().__init__()
        self._names: set[tuple[str, str]] = set()

    def input(self, name: str, shape: Sequence[int], dtype: str = "float32") -> Value:
        """An input; -1 in `shape` is a size known only at run time."""
        value = Value(_tensor(shape, dtype))
        attrs = {"shape": value.shape, "dtype": Word(dtype), "place": Word("Place(undefined:0)")}
        self._append(DATA, [], [value], {"name": self._claim("input", name), **attrs})
        return value

    def parameter(self, name: str, shape: Sequence[int], dtype: str = "float32") -> Value:
        """A weight. It is fed and annotated by name, as an input is."""
        value = Value(_tensor(shape, dtype))
        self._append(PARAMETER, [], [value], {"parameter_name": self._claim("input", name)})
        return value

    def multi(self, name: str, /, *operands: Argument, **attrs: Any) -> list[Slot]:
        """Append an op, and return all its results. An op that is refused leaves no trace."""
        location, before = _caller(), len(self.nodes)
        try:
            _check_use(_entry(name), len(operands), attrs)
            results = super().multi(name, *operands, **attrs)
        except DistirError as error:
            del self.nodes[before:]
            error.location = location
            raise
        self.nodes[-1].location = location
        return results

    def slot(self, operand: Argument) -> Slot:
        if operand is None or isinstance(operand, Value):
            return operand
        if isinstance(operand, Real):  # NumPy's scalars too
            return super().slot(int(operand) if isinstance(operand, Integral) else float(operand))
        if not isinstance(operand, Sequence) or not all(isinstance(x, Value | Integral) for x in operand):
            raise CompileError(
                "an operand is a value, a number, None, or a list of values and integers, "
                f"not {operand!r:.60}. Feed an array through an input or a parameter"
            )
        if any(isinstance(x, Value) for x in operand):
            return [x if isinstance(x, Value) else self.full((), int(x), "int64") for x in operand]
        return super().slot([int(x) for x in operand if not isinstance(x, Value)])

    def shard(self, x: Value, mesh: Mesh, placements: str) -> Value:
        """`x` in the given layout, which also spreads to the unannotated inputs that it reaches."""
        return self._lay_out(SHARD_TENSOR, x, mesh, placements)

    def reshard(self, x: Value, mesh: Mesh, placements: str) -> Value:
        """`x` moved to the given layout."""
        return self._lay_out(RESHARD, x, mesh, placements)

    def output(self, name: str, x: Value) -> None:
        """An output, left in the layout that it is annotated with or else in the cheapest."""
        self._append(SHADOW_OUTPUT, [_value(x)], [], {"output_name": self._claim("output", name)})

    def fetch(self, name: str, x: Value) -> None:
        """An output that every rank gets whole."""
        whole = Value(Tensor(_value(x).shape, x.dtype))
        column = sum(node.name == FETCH for node in self.nodes)
        self._append(FETCH, [x], [whole], {"name": self._claim("output", name), "col": column})

    def module(self) -> ModuleOp:
        """A new module of all that has been built so far."""
        program, made = Block(self.nodes), set[Value]()
        for node in program.walk():
            if foreign := [x for x in leaves(node.operands) if x not in made]:
                raise CompileError(
                    f"{node.name} uses a {foreign[0].tensor} of another builder", node.location
                )
            made.update(leaves(node.results), *(block.args for block in node.blocks))
        return write(program, state=program.inputs())

    def _lay_out(self, name: str, x: Value, mesh: Mesh, placements: str) -> Value:
        result = Value(Tensor(_value(x).shape, x.dtype), parse_layout(placements, mesh, x.ndim))
        self._append(name, [x], [result], {})
        return result

    def _append(self, name: str, operands: list[Value], results: list[Value], attrs: dict[str, Any]) -> None:
        self.nodes.append(Node(name, operands, results, attrs, location=_caller()))

    def _claim(self, role: str, name: str) -> str:
        if not isinstance(name, str):
            raise CompileError(f"an {role} is named by a string, not {name!r:.60}", _caller())
        if (role, name) in self._names:
            raise CompileError(f"two {role}s are named {name!r}", _caller())
        self._names.add((role, name))
        return name


def _caller() -> Location:
    """The innermost line of Python outside distir."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("distir."):
        frame = frame.f_back
    file, line = frame.f_code.co_filename, frame.f_lineno
    text = linecache.getline(file, line).rstrip()
    return Location(file, line, len(text) - len(text.lstrip()) + 1, text)


def _value(x: Value) -> Value:
    if not isinstance(x, Value):
        raise CompileError(f"expected one of the builder's values, not {x!r:.60}", _caller())
    return x


def _check_dtype(dtype: object) -> None:
    if not isinstance(dtype, str) or dtype not in ITEM_SIZES:
        raise CompileError(f"a dtype is one of the names {', '.join(ITEM_SIZES)}, not {dtype!r}", _caller())


def _tensor(shape: Sequence[int], dtype: str) -> Tensor:
    _check_dtype(dtype)
    is_sizes = isinstance(shape, Sequence) and all(isinstance(n, Integral) and n >= -1 for n in shape)
    if not is_sizes or len(shape) > MAX_TENSOR_DIMS:
        raise CompileError(
            f"a shape lists up to {MAX_TENSOR_DIMS} sizes, with -1 for a dynamic one, not {shape!r:.60}",
            _caller(),
        )
    if fault := shape_fault(sizes := tuple(map(int, shape))):
        raise CompileError(fault, _caller())
    return Tensor(sizes, dtype)


def _entry(name: str) -> OpDef:
    entry = lookup(name if "." in name else f"pd_op.{name}")
    if entry is None:
        near = difflib.get_close_matches(
            name, [known.removeprefix("pd_op.") for known in all_ops()], cutoff=0
        )
        raise CompileError(f"there is no op {name!r}; the nearest are {', '.join(near)}")
    return entry


def _check_use(entry: OpDef, operands: int, attrs: Mapping[str, Any]) -> None:
    """Refuse what would fail only at run time, or be ignored there."""
    # Paddle's ops have attributes that no kernel reads, so only a near miss is taken for a mistake.
    for key in sorted(attrs.keys() - entry.kernel_attrs):
        for meant in difflib.get_close_matches(key, entry.kernel_attrs - attrs.keys(), n=1, cutoff=0.75):
            raise CompileError(f"{entry.name} has no attribute {key!r}; did you mean {meant!r}?")
    if attrs.get("dtype", UNDEFINED) != UNDEFINED:
        _check_dtype(attrs["dtype"])
    entry.check_use(operands, attrs)
