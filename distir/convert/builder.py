"""Makes modules from Python."""

import difflib
import inspect
import linecache
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, wraps
from numbers import Integral, Real
from types import UnionType
from typing import Any, Concatenate, ParamSpec, TypeVar, get_args, get_origin

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from distir.arguments import as_integer, as_name, unexpected
from distir.convert.to_xdsl import write
from distir.dialects.attributes import attribute_of
from distir.errors import CompileError, DistirError, Location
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
    regroup,
)
from distir.layout import Tensor
from distir.layout.mesh import MeshLike
from distir.layout.spelling import LayoutLike, parse_layout
from distir.layout.tensor import as_dtype, as_shape
from distir.ops.builder import Argument, NodeBuilder
from distir.ops.entry import OpDef
from distir.ops.paddle.from_prim import CPU
from distir.ops.registry import all_ops, full_name, lookup

UNDEFINED = "Undefined"
"""The `dtype` by which Paddle's ops mean that of their operand."""
_STANDS_FOR: dict[Any, type | UnionType] = {bool: int, int: int, float: int | float, str: str}
"""The values that an attribute of each type takes."""
_TYPE_OF_DEFAULT = {bool: bool, int: float, float: float, str: str}
"""The type of an attribute that has only a default. That of a number may well be 0 or 1."""

P = ParamSpec("P")
T = TypeVar("T")


@dataclass(eq=False, slots=True)
class _Built(Value):
    """A value that knows the builder that made it."""

    builder: "Builder | None" = field(default=None, repr=False)


def _located(method: Callable[Concatenate["Builder", P], T]) -> Callable[Concatenate["Builder", P], T]:
    """A method whose errors name the caller's line, and that leaves no trace when it is refused."""

    @wraps(method)
    def located(builder: "Builder", /, *args: P.args, **kwargs: P.kwargs) -> T:
        before = len(builder.nodes)
        try:
            return method(builder, *args, **kwargs)
        except DistirError as error:
            del builder.nodes[before:]
            error.location = _caller()
            raise

    return located


class Builder(NodeBuilder):
    """Declare inputs, apply ops with `op` and `multi`, name the outputs, and take the `module`.

    Each op remembers the line of Python that made it, for errors and for `explain`.
    """

    def __init__(self) -> None:
        super().__init__()
        self._names: set[tuple[str, str]] = set()

    @_located
    def input(self, name: str, shape: Sequence[int], dtype: str = "float32") -> Value:
        """An input; -1 in `shape` is a size known only at run time."""
        value = _Built(_tensor(shape, dtype), builder=self)
        attrs = {"shape": value.shape, "dtype": Word(dtype), "place": Word("Place(undefined:0)")}
        self._append(DATA, [], [value], {"name": self._claim("input", name), **attrs})
        return value

    @_located
    def parameter(self, name: str, shape: Sequence[int], dtype: str = "float32") -> Value:
        """A weight. It is fed and annotated by name, as an input is."""
        value = _Built(_tensor(shape, dtype), builder=self)
        self._append(PARAMETER, [], [value], {"parameter_name": self._claim("input", name)})
        return value

    @_located
    def multi(self, name: str, /, *operands: Argument, **attrs: Any) -> list[Slot]:
        """Append an op, and return all its results."""
        attrs = {key: _plain(value) for key, value in attrs.items()}
        _check_use(_entry(name), len(operands), attrs)
        results = super().multi(name, *operands, **attrs)
        results = regroup(results, [_Built(value.tensor, builder=self) for value in leaves(results)])
        self.nodes[-1].results, self.nodes[-1].location = results, _caller()
        return results

    @_located
    def full(self, shape: Sequence[int], value: complex, dtype: str) -> Value:
        """A constant, every element of which is `value`."""
        if not isinstance(_plain(value), int | float | complex):
            raise unexpected("a number", value, CompileError)
        return self.op("full", shape=as_shape(shape, CompileError), value=value, dtype=dtype, place=CPU)

    @_located
    def extent(self, x: Value, dim: int) -> Value:
        """The global size of a dimension, as an int64 scalar."""
        if not -self._own(x).ndim <= (dim := as_integer(dim, "a dimension", CompileError)) < x.ndim:
            raise CompileError(f"a {x.tensor} has no dimension {dim}")
        return super().extent(x, dim)

    def positions(self, x: Value, dim: int) -> Value:
        """0, 1, 2... along a dimension."""
        return self.op("arange", 0, self.extent(x, dim), 1, dtype="int64")

    def slot(self, operand: Argument) -> Slot:
        if operand is None:
            return None
        if isinstance(operand, Value):
            return self._own(operand)
        if isinstance(operand, Real):  # NumPy's scalars too
            return super().slot(int(operand) if isinstance(operand, Integral) else float(operand))
        if not isinstance(operand, list | tuple | range) or not all(
            isinstance(x, Value | Integral) for x in operand
        ):
            raise CompileError(
                "an operand is a value, a number, None, or a list of values and integers, "
                f"not {operand!r:.60}. Feed an array through an input or a parameter"
            )
        if any(isinstance(x, Value) for x in operand):
            return [self._own(x) if isinstance(x, Value) else self.full((), int(x), "int64") for x in operand]
        return super().slot([int(x) for x in operand if not isinstance(x, Value)])

    @_located
    def shard(self, x: Value, mesh: MeshLike, placements: LayoutLike) -> Value:
        """`x` in the given layout, which also spreads to the unannotated inputs that it reaches."""
        return self._lay_out(SHARD_TENSOR, x, mesh, placements)

    @_located
    def reshard(self, x: Value, mesh: MeshLike, placements: LayoutLike) -> Value:
        """`x` moved to the given layout."""
        return self._lay_out(RESHARD, x, mesh, placements)

    @_located
    def output(self, name: str, x: Value) -> None:
        """An output, left in the layout that it is annotated with or else in the cheapest."""
        self._append(SHADOW_OUTPUT, [self._own(x)], [], {"output_name": self._claim("output", name)})

    @_located
    def fetch(self, name: str, x: Value) -> None:
        """An output that every rank gets whole."""
        whole = Value(Tensor(self._own(x).shape, x.dtype))
        column = sum(node.name == FETCH for node in self.nodes)
        self._append(FETCH, [x], [whole], {"name": self._claim("output", name), "col": column})

    def module(self) -> ModuleOp:
        """A new module of all that has been built so far."""
        program, made = Block(self.nodes), set[Value]()
        for node in program.walk():
            if not made.issuperset(leaves(node.operands)):
                raise CompileError(f"{node.name} uses a value that no earlier op made", node.location)
            made.update(leaves(node.results), *(block.args for block in node.blocks))
        return write(program, state=program.inputs())

    def _own(self, x: Value) -> Value:
        if not isinstance(x, Value) or not isinstance(x.tensor, Tensor):
            raise unexpected("one of the builder's values", x, CompileError)
        if isinstance(x, _Built) and x.builder is not self:
            raise CompileError(f"this uses a {x.tensor} of another builder")
        return x

    def _lay_out(self, name: str, x: Value, mesh: MeshLike, placements: LayoutLike) -> Value:
        layout = parse_layout(placements, mesh, self._own(x).ndim)
        self._append(name, [x], [result := _Built(Tensor(x.shape, x.dtype), layout, builder=self)], {})
        return result

    def _append(self, name: str, operands: list[Value], results: list[Value], attrs: dict[str, Any]) -> None:
        self.nodes.append(Node(name, operands, results, attrs, location=_caller()))

    def _claim(self, role: str, name: str) -> str:
        name = as_name(name, f"a string to name the {role}", CompileError)
        if (role, name) in self._names:
            raise CompileError(f"two {role}s are named {name!r}")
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


def _tensor(shape: Sequence[int], dtype: str) -> Tensor:
    return Tensor(as_shape(shape, CompileError), as_dtype(dtype, CompileError))


def _plain(value: Any) -> Any:
    """An attribute with NumPy's numbers as Python's, and with tuples for its lists, ranges and arrays."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if type(value) is str:
        return as_name(value, "text", CompileError)
    return tuple(map(_plain, value)) if type(value) in (list, tuple, range) else value


def _entry(name: str) -> OpDef:
    name = as_name(name, "the name of an op", CompileError)
    entry = lookup(full_name(name))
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
        as_dtype(attrs["dtype"], CompileError)
    declared = _attribute_types(entry.kernel)
    for key, value in attrs.items():
        attribute_of(value)  # refuses what no attribute can hold
        if key in declared and not _is_of(value, declared[key]):
            wanted = inspect.formatannotation(declared[key]).removeprefix("collections.abc.")
            raise unexpected(f"{wanted} for the attribute {key!r} of {entry.name}", value, CompileError)
    entry.check_use(operands, attrs)


@cache
def _attribute_types(kernel: Callable[..., Any] | None) -> dict[str, Any]:
    """The type that a kernel declares for each attribute, or else that of its default."""
    parameters = inspect.signature(kernel).parameters.values() if inspect.isfunction(kernel) else ()
    return {
        p.name: p.annotation if p.annotation is not p.empty else _TYPE_OF_DEFAULT.get(type(p.default))
        for p in parameters
        if p.kind is p.KEYWORD_ONLY
    }


def _is_of(value: Any, declared: Any) -> bool:
    """Whether an attribute is of a type. One that is neither simple nor a list of such takes any value."""
    if get_origin(declared) in (tuple, Sequence):
        return isinstance(value, tuple) and all(_is_of(item, get_args(declared)[0]) for item in value)
    return isinstance(value, _STANDS_FOR.get(declared, object))
