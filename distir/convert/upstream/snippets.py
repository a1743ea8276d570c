"""Small functions of upstream ops, written as MLIR text and read as nodes."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, lru_cache
from typing import NamedTuple

from xdsl.context import Context
from xdsl.dialects.builtin import FloatAttr

from distir.convert.from_xdsl import read
from distir.dialects.syntax.mlir_parser import MlirSource, new_context
from distir.dialects.types import element_type, tensor_type
from distir.graph.nodes import INPUT_NAMES, OUTPUT_NAMES, Block, Node, leaves, port
from distir.layout import DYNAMIC, Tensor
from distir.limits import CACHE_SIZE

Index = int | str
"""A size or an offset: a number, or the name of an `index` value."""


class Operand(NamedTuple):
    """A tensor in a snippet: its name, and its type."""

    name: str
    tensor: Tensor

    def __str__(self) -> str:
        return f"{self.name} : {spelled(self.tensor)}"


def spelled(tensor: Tensor) -> str:
    """A tensor's type in MLIR syntax."""
    return str(tensor_type(tensor.shape, tensor.dtype))


def _static(sizes: Sequence[Index]) -> tuple[int, ...]:
    return tuple(DYNAMIC if isinstance(size, str) else size for size in sizes)


def _listed(items: Sequence[object]) -> str:
    return ", ".join(map(str, items))


class Snippet:
    """The body of a function of some tensors, which are its `operands`. Each method appends ops to it."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.operands = [
            Operand(f"%{at}", Tensor(tensor.shape, tensor.dtype)) for at, tensor in enumerate(tensors)
        ]
        self.lines: list[str] = []

    def op(self, text: str) -> str:
        """Append an op with one result, and give that result's name."""
        name = f"%{len(self.operands) + len(self.lines)}"
        self.lines.append(f"{name} = {text}")
        return name

    def scalar(self, value: float, dtype: str) -> str:
        return self.op(f"arith.constant {literal(value, dtype)}")

    def index(self, size: Index) -> str:
        return size if isinstance(size, str) else self.scalar(size, "index")

    def arith(self, name: str, left: Index, right: Index) -> str:
        return self.op(f"arith.{name} {self.index(left)}, {self.index(right)} : index")

    def size(self, x: Operand, dim: int) -> Index:
        n = x.tensor.shape[dim]
        return self.op(f"tensor.dim {x.name}, {self.index(dim)} : {spelled(x.tensor)}") if n == DYNAMIC else n

    def sizes(self, x: Operand) -> list[Index]:
        return [self.size(x, dim) for dim in range(x.tensor.ndim)]

    def empty(self, sizes: Sequence[Index], dtype: str) -> Operand:
        tensor, dynamic = Tensor(_static(sizes), dtype), [size for size in sizes if isinstance(size, str)]
        return Operand(self.op(f"tensor.empty({_listed(dynamic)}) : {spelled(tensor)}"), tensor)

    def full(self, sizes: Sequence[Index], value: float, dtype: str) -> Operand:
        scalar, out = self.scalar(value, dtype), self.empty(sizes, dtype)
        text = f"linalg.fill ins({scalar} : {element_type(dtype)}) outs({out}) -> {spelled(out.tensor)}"
        return Operand(self.op(text), out.tensor)

    def extract(self, x: Operand, starts: Sequence[Index], sizes: Sequence[Index]) -> Operand:
        """The box of `x` with these sizes at these offsets."""
        if 0 in sizes:  # MLIR refuses an offset at the very end
            return self.empty(sizes, x.tensor.dtype)
        part = Tensor(_static(sizes), x.tensor.dtype)
        text = f"tensor.extract_slice {x.name}{_box(starts, sizes)} : {spelled(x.tensor)} to {spelled(part)}"
        return Operand(self.op(text), part)

    def insert(self, part: Operand, x: Operand, starts: Sequence[Index]) -> Operand:
        """`x` with `part` at these offsets."""
        types = f"{spelled(part.tensor)} into {spelled(x.tensor)}"
        text = f"tensor.insert_slice {part.name} into {x.name}{_box(starts, self.sizes(part))} : {types}"
        return Operand(self.op(text), x.tensor)

    def generic(
        self,
        ins: Sequence[Operand],
        out: Operand,
        maps: Sequence[Sequence[str]],
        loops: int,
        body: Sequence[str],
    ) -> Operand:
        """A `linalg.generic` over the loops d0, d1... Its body takes %a, %b..., then %out, and defines
        %result."""
        every = [f"d{loop}" for loop in range(loops)]
        indexing = _listed([f"affine_map<({_listed(every)}) -> ({_listed(results)})>" for results in maps])
        iterators = _listed(['"parallel"' if loop in maps[-1] else '"reduction"' for loop in every])
        arguments = [
            f"%{name}: {element_type(x.tensor.dtype)}"
            for name, x in zip([*"abc"[: len(ins)], "out"], [*ins, out])
        ]
        given = (
            f"ins({_listed([x.name for x in ins])} : {_listed([spelled(x.tensor) for x in ins])})"
            if ins
            else ""
        )
        yielded = f"linalg.yield {'%result' if body else '%a'} : {element_type(out.tensor.dtype)}"
        head = f"linalg.generic {{indexing_maps = [{indexing}], iterator_types = [{iterators}]}}"
        region = "\n".join([f"^bb0({_listed(arguments)}):", *body, yielded])
        return Operand(
            self.op(f"{head} {given} outs({out}) {{\n{region}\n}} -> {spelled(out.tensor)}"), out.tensor
        )

    def nodes(self, node: Node, results: Sequence[Operand]) -> list[Node]:
        """The snippet on a node's operands, with the node's results for `results`."""
        names, types = _listed([x.name for x in results]), _listed([spelled(x.tensor) for x in results])
        head = f"func.func @snippet({_listed(self.operands)}) -> ({types}) {{"
        function = _read(
            "\n".join(
                [head, *self.lines, f"func.return {names} : {types}" if results else "func.return", "}"]
            )
        )
        values = dict(zip(map(port, function.inputs().values()), leaves(node.operands)))
        values.update(zip(map(port, function.outputs().values()), leaves(node.results)))
        made = []
        for inner in function.nodes:
            if inner.name not in INPUT_NAMES | OUTPUT_NAMES:
                own = [values.setdefault(value, replace(value, name=None)) for value in leaves(inner.results)]
                made.append(inner.on([values[value] for value in leaves(inner.operands)], own, None))
                made[-1].location = node.location
        return made


def literal(value: float, dtype: str) -> str:
    """A number with its type, as `arith.constant` takes it."""
    type = element_type(dtype)
    if dtype == "bool":
        return "true" if value else "false"
    return str(FloatAttr(float(value), type)) if Tensor((), dtype).is_float else f"{int(value)} : {type}"  # type: ignore[call-overload]


def _box(starts: Sequence[Index], sizes: Sequence[Index]) -> str:
    return f"[{_listed(starts)}] [{_listed(sizes)}] [{_listed([1] * len(sizes))}]"


_context: Callable[[], Context] = cache(new_context)


@lru_cache(CACHE_SIZE)
def _read(text: str) -> Block:
    with MlirSource(text, "<snippet>").parser(_context()) as parser:
        return read(parser.parse_module())
