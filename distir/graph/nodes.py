"""Values, nodes and blocks: a module with lists flattened, constants known and no mutation."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from operator import attrgetter
from typing import Any, TypeVar

from distir.errors import Location
from distir.layout import Layout, Mesh, Tensor

T = TypeVar("T")

_operands_of, _results_of, _blocks_of = map(attrgetter, ("operands", "results", "blocks"))

DATA, PARAMETER, KEYWORD = "pd_op.data", "builtin.parameter", "pir.keyword"
FETCH, SHADOW_OUTPUT, SET_PARAMETER = "pd_op.fetch", "builtin.shadow_output", "builtin.set_parameter"
IF, WHILE, PYLAYER = "pd_op.if", "pd_op.while", "pd_op.pylayer"
SCF_IF, SCF_FOR = "scf.if", "scf.for"
UPSTREAM_DIALECTS = ("arith.", "linalg.", "math.", "scf.", "tensor.")
SHARD_TENSOR, RESHARD, STEP = "dist_op.shard_tensor", "dist_op.reshard", "dist_op.step"
FROM_LOCAL, TO_LOCAL = "dist_op.dtensor_from_local", "dist_op.dtensor_to_local"
DIST_RESHAPE = "dist_op.dist_reshape"
REINTERPRETING = frozenset({DIST_RESHAPE, "dist_op.moe_sub_mesh_tensors", "dist_op.moe_global_mesh_tensor"})
"""Ops that give the ranks' shards a new global meaning, and so depend on their operands' exact layouts."""
VIEWING = REINTERPRETING | {TO_LOCAL}
"""Every op that sees its operands' shards."""
MICRO_BATCHES, TASK = "prim.micro_batches", "prim.task"
"""The loop over micro-batches, and the marker that begins each task of its body."""
CONTROL_FLOW = frozenset({IF, WHILE, PYLAYER, SCF_IF, SCF_FOR, MICRO_BATCHES})
MICRO_BATCH, ACCUMULATE, COLLECT = "prim.micro_batch", "prim.accumulate", "prim.collect"
"""The ops by which values enter that loop and leave it."""
WAIT, ASYNC = "comm.wait", "async"
"""The op that ends steps or collectives in flight, and the attribute with which they were started."""
RECOMPUTE_MARK = "fwd_recompute_id"
"""The attribute by which Paddle numbers the ops of each region that is to be recomputed."""
MERGED = "prim.merged."
"""What stands before an op's name where it takes and gives its merged dimensions parted."""
INPUT_NAMES = {DATA: "name", PARAMETER: "parameter_name", KEYWORD: "name"}
OUTPUT_NAMES = {FETCH: "name", SHADOW_OUTPUT: "output_name", SET_PARAMETER: "parameter_name"}
"""For each op that is an input or an output, the attribute that names it."""


class Word(str):
    """An attribute that pir prints without quotes: `float32`, `Place(cpu)`."""

    __slots__ = ()


class Rounded(float):
    """A number that Paddle printed with an exponent, so that digits may be missing."""

    __slots__ = ()


@dataclass(eq=False, slots=True)
class Value:
    """A tensor. `opaque` holds the xDSL type of anything else, such as a tensor array.

    `source` is the value of the previous stage that this one is a version or a shard of, and `name` its
    name in MLIR text. One that `is_scalar` has a type such as `f32` there, and here no dimensions.
    """

    tensor: Tensor
    layout: Layout | None = None
    opaque: Any = None
    source: "Value | None" = None
    name: str | None = None
    is_scalar: bool = False

    @property
    def type(self) -> Tensor:
        """The shape and the dtype, without a constant's elements."""
        tensor = self.tensor
        return tensor if tensor.value is None else Tensor(tensor.shape, tensor.dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tensor.shape

    @property
    def dtype(self) -> str:
        return self.tensor.dtype

    @property
    def ndim(self) -> int:
        return len(self.tensor.shape)


Slot = Value | list[Value] | None
"""An operand or result: a tensor, a `vec` of them, or an omitted one."""


def leaves(slots: Iterable[T | list[T] | None]) -> list[T]:
    """The tensors among some operands or results: each `vec` flattened, and omitted ones left out."""
    found: list[T] = []
    for slot in slots:
        if type(slot) is list:
            found += slot
        elif slot is not None:
            found.append(slot)  # type: ignore[arg-type]
    return found


def regroup(like: Sequence[object], items: list[T]) -> list[T | list[T] | None]:
    """The inverse of `leaves`: `items` in the shape of the slots `like`."""
    for slot in like:
        if slot is None or type(slot) is list:
            break
    else:
        return items  # type: ignore[return-value]
    rest = iter(items)
    return [
        None if slot is None else [next(rest) for _ in slot] if isinstance(slot, list) else next(rest)
        for slot in like
    ]


@dataclass(eq=False, slots=True)
class Node:
    """An op under its pir name. `attrs` holds Python values and is shared, so never change it in place.

    `mesh` is where the op runs, and `origin` the xDSL op that it stems from. Only control flow has `blocks`.
    """

    name: str
    operands: Sequence[Slot]
    results: Sequence[Slot]
    attrs: Mapping[str, Any]
    mesh: Mesh | None = None
    origin: Any = None
    location: Location | None = None
    blocks: Sequence["Block"] = ()

    def on(self, operands: list[Value], results: list[Value], mesh: Mesh | None) -> "Node":
        """This op on other tensors, given as `leaves` gives them."""
        takes, gives = regroup(self.operands, operands), regroup(self.results, results)
        return Node(self.name, takes, gives, self.attrs, mesh, self.origin, self.location)

    def copy(self) -> "Node":
        """As `dataclasses.replace` with no changes, which takes ten times as long."""
        slots = self.operands, self.results
        return Node(self.name, *slots, self.attrs, self.mesh, self.origin, self.location, self.blocks)


@dataclass(eq=False, slots=True)
class Block:
    """A program, or the body of a node.

    A program's `mesh` is where ops run that nothing else places, and its `settings` are what earlier passes
    decided for later ones. `module` and `function` are the xDSL ops that it was read from, if any.
    """

    nodes: list[Node] = field(default_factory=list)
    args: list[Value] = field(default_factory=list)
    yields: list[Value] = field(default_factory=list)
    mesh: Mesh | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    module: Any = None
    function: Any = None

    def walk(self) -> Iterator[Node]:
        """Every node at any depth, each before those within it."""
        # Most programs are straight code, and a list's own iterator is several times quicker.
        return self._walk_nested() if any(map(_blocks_of, self.nodes)) else iter(self.nodes)

    def _walk_nested(self) -> Iterator[Node]:
        for node in self.nodes:
            yield node
            for block in node.blocks:
                yield from block.walk()

    def op_names(self) -> set[str]:
        """The names of the ops that occur at any depth."""
        names = {node.name for node in self.nodes}
        return names if names.isdisjoint(CONTROL_FLOW) else {node.name for node in self.walk()}

    def inputs(self) -> dict[str, Node]:
        return {node.attrs[INPUT_NAMES[node.name]]: node for node in self.nodes if node.name in INPUT_NAMES}

    def outputs(self) -> dict[str, Node]:
        ends = (node for node in self.nodes if node.name in OUTPUT_NAMES and "state" not in node.attrs)
        return {node.attrs[OUTPUT_NAMES[node.name]]: node for node in ends}

    def state(self) -> dict[str, Node]:
        """The outputs that hold the final values of overwritten inputs, under those inputs' names."""
        ends = (node for node in self.nodes if node.name == SHADOW_OUTPUT and "state" in node.attrs)
        return {node.attrs["output_name"]: node for node in ends}


def port(node: Node) -> Value:
    """The tensor that an input gives or an output takes."""
    return (node.results if node.name in INPUT_NAMES else node.operands)[0]  # type: ignore[return-value]


def uses(node: Node) -> list[Value]:
    """Every value that a node reads, inside its blocks too."""
    found = leaves(node.operands)
    for block in node.blocks:
        found += block.yields
        for inner in block.nodes:
            found += uses(inner)
    return found


def read_by(nodes: Iterable[Node]) -> list[Value]:
    """The `uses` of all of some nodes, in no set order."""
    nodes = list(nodes)
    found: list[Value] = leaves(chain.from_iterable(map(_operands_of, nodes)))
    for node in filter(_blocks_of, nodes):
        found += uses(node)
    return found


def made_by(nodes: Iterable[Node]) -> list[Value]:
    """The result tensors of some nodes, in order."""
    return leaves(chain.from_iterable(map(_results_of, nodes)))


def pruned(nodes: Sequence[Node], wanted: Iterable[Value], removable: Callable[[Node], bool]) -> list[Node]:
    """`nodes` without the removable ones that nothing needs."""
    candidates = list(filter(removable, nodes))
    idle = set(candidates)
    kept = [node for node in nodes if node not in idle]
    for node in filter(_blocks_of, kept):
        _prune_within(node, removable)
    live = {*wanted, *read_by(kept)}
    for node in reversed(candidates):
        if not live.isdisjoint(leaves(node.results)):
            _prune_within(node, removable)
            live.update(uses(node))
            idle.discard(node)
    return [node for node in nodes if node not in idle]


def _prune_within(node: Node, removable: Callable[[Node], bool]) -> None:
    for block in node.blocks:
        block.nodes = pruned(block.nodes, block.yields, removable)


def ancestors(nodes: Sequence[Node], wanted: Iterable[Value]) -> set[Node]:
    """Those of `nodes` that some values are made from."""
    live, found = set(wanted), set()
    for node in reversed(nodes):
        if not live.isdisjoint(leaves(node.results)):
            live.update(uses(node))
            found.add(node)
    return found


def is_constant(node: Node) -> bool:
    """Whether a node makes a small constant, which each mesh that needs it makes for itself."""
    if (
        len(node.results) != 1
        or not isinstance(result := node.results[0], Value)
        or result.tensor.value is None
    ):
        return False
    return not node.operands or all(value.tensor.value is not None for value in leaves(node.operands))


def typed_mesh(node: Node) -> Mesh | None:
    """The mesh that a node's types put it on: that of its results, or of the tensor that it only takes."""
    takes_only = node.name == TO_LOCAL or (node.name in OUTPUT_NAMES and not node.results)
    for value in leaves(node.operands if takes_only else node.results):
        if value.layout and not value.opaque:  # an opaque type cannot hold its layout
            return value.layout.mesh
    return None


def substitute(block: Block, replacements: Mapping[Value, Value]) -> None:
    """Make every use of the keys of `replacements`, at any depth of a block, a use of their values."""
    block.yields = [replacements.get(value, value) for value in block.yields]
    for node in block.nodes:
        if node.operands:
            node.operands = _replaced(node.operands, replacements)
        for inner in node.blocks:
            substitute(inner, replacements)


def _replaced(slots: Sequence[Slot], replacements: Mapping[Value, Value]) -> Sequence[Slot]:
    if replacements.keys().isdisjoint(values := leaves(slots)):
        return slots
    return regroup(slots, [replacements.get(value, value) for value in values])


def renamed(node: Node, replacements: Mapping[Value, Value]) -> Node:
    """A node with its operands replaced: a copy, unless none of them is."""
    if not replacements or (operands := _replaced(node.operands, replacements)) is node.operands:
        return node
    made = node.copy()
    made.operands = operands
    return made


def operand_mesh(node: Node) -> Mesh | None:
    """The mesh of a node's first operand that has a layout."""
    return next((value.layout.mesh for value in leaves(node.operands) if value.layout), None)


def lineage(value: Value | None) -> Iterator[Value]:
    """A value, and those of earlier stages that it is a version or a shard of."""
    while value is not None:
        yield value
        value = value.source


def name_of_value(value: Value | None) -> str | None:
    """A value's name in MLIR text, or else that of the nearest value that it stems from."""
    while value is not None:
        if value.name:
            return value.name
        value = value.source
    return None
