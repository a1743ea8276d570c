"""A program with dynamic sizes, at the sizes that its inputs usually have. It serves for pricing alone."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from distir.arguments import unexpected
from distir.errors import CompileError, DistirError
from distir.graph.control_flow import ControlFlow
from distir.graph.nodes import (
    COLLECT,
    INPUT_NAMES,
    MICRO_BATCH,
    OUTPUT_NAMES,
    RESHARD,
    SHARD_TENSOR,
    STEP,
    WAIT,
    Block,
    Node,
    Value,
    leaves,
    port,
)
from distir.layout import DYNAMIC, Shape, Tensor
from distir.layout.tensor import as_shape, parse_shape, shapes_agree
from distir.ops.analysis import call_of, fold, implied_shapes

from .names import match_names
from .options import SizesLike, stored_shapes


def usual_shapes(program: Block, given: SizesLike) -> dict[str, Shape]:
    """The shape of each input that `given` names, exactly or by a glob."""
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise unexpected("sizes by name, such as {'ids': (16, 1)}", given, CompileError)
    if not given:
        return {}
    inputs, shapes = program.inputs(), {}
    for name, spelled in match_names(given, inputs, "input").items():
        shape = parse_shape(spelled) if isinstance(spelled, str) else as_shape(spelled, CompileError)
        if not shapes_agree(shape, (tensor := port(inputs[name]).tensor).shape):
            raise CompileError(f"the input {name!r} is {tensor}, so its size cannot be {list(shape)}")
        shapes[name] = as_shape(shape, CompileError)
    return shapes


def at_usual_sizes(program: Block, shapes: Mapping[str, Shape]) -> Block:
    """A copy of a program, node for node, with every size that follows from the shapes of some inputs."""
    return _Resizer(shapes).block(program, [])


def as_priced(program: Block) -> Block:
    """A planned program at the sizes that it was planned for."""
    shapes = usual_shapes(program, stored_shapes(program))
    return at_usual_sizes(program, shapes) if shapes else program


class _Resizer:
    def __init__(self, shapes: Mapping[str, Shape]) -> None:
        self.shapes = shapes
        self.values: dict[Value, Value] = {}
        self.batch = DYNAMIC
        """The size of the dynamic batch that was last cut into micro-batches."""

    def block(self, block: Block, shapes: Sequence[Shape | None]) -> Block:
        """`shapes` are those of the block's last arguments."""
        args = self.define(block.args, [*[None] * (len(block.args) - len(shapes)), *shapes])
        nodes = list(map(self.node, block.nodes))
        return replace(block, args=args, nodes=nodes, yields=[self.values[value] for value in block.yields])

    def define(self, values: Sequence[Value], shapes: Sequence[Shape | None]) -> list[Value]:
        for value, shape in zip(values, [*shapes, *[None] * len(values)]):
            tensor = value.tensor
            if shape and len(shape) == value.ndim:
                sizes = tuple(usual if n == DYNAMIC else n for n, usual in zip(value.shape, shape))
                tensor = tensor._replace(shape=sizes)
            self.values[value] = Value(tensor, value.layout, value.opaque)
        return [self.values[value] for value in values]

    def node(self, node: Node) -> Node:
        operands, results = [self.values[value] for value in leaves(node.operands)], leaves(node.results)
        made = node.on(operands, results, node.mesh)
        shapes: Sequence[Shape | None] = []
        if node.blocks:
            initial = [self.values[value].shape for value in ControlFlow(node).initial]
            made.blocks = [self.block(inner, initial if inner.args else []) for inner in node.blocks]
            shapes = [value.shape for value in ControlFlow(node).yielded(made.blocks[0])]
        elif node.name in INPUT_NAMES:
            shapes = [self.shapes.get(node.attrs[INPUT_NAMES[node.name]])]
        elif node.name in (STEP, WAIT, RESHARD, SHARD_TENSOR) or node.name in OUTPUT_NAMES:
            shapes = [value.shape for value in operands]
        elif node.name == COLLECT and node.attrs["rows"] == DYNAMIC:
            shape, dim = operands[0].shape, node.attrs["dim"]
            shapes = [(*shape[:dim], self.batch, *shape[dim + 1 :])]
        elif any(DYNAMIC in value.shape for value in leaves([*node.operands, *results])):
            try:
                shapes = implied_shapes(call_of(made))
            except DistirError as error:
                raise CompileError(f"at the sizes given, {error.cause}", node.location) from None
        if node.name == MICRO_BATCH and node.attrs["rows"] == DYNAMIC:
            self.batch = operands[0].shape[node.attrs["dim"]]
        resized = node.on(operands, self.define(results, shapes), node.mesh)
        resized.blocks = made.blocks
        if operands and results and results[0].tensor.value is None and not node.blocks:
            _fold_into(resized)
        return resized


def _fold_into(node: Node) -> None:
    """A size that is now known may spell the shape of a later result."""
    first = leaves(node.results)[0]
    if DYNAMIC not in first.shape and (first.layout is None or first.layout.is_replicated):
        first.tensor = Tensor(first.shape, first.dtype, fold(call_of(node)))
