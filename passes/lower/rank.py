"""Builds one rank's program from a boxed one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

from distir.errors import CompileError
from distir.graph.nodes import (
    ASYNC,
    DATA,
    DIST_RESHAPE,
    FROM_LOCAL,
    MICRO_BATCHES,
    REINTERPRETING,
    STEP,
    TASK,
    TO_LOCAL,
    WAIT,
    Block,
    Node,
    Value,
    is_constant,
    leaves,
    made_by,
    pruned,
)
from distir.graph.phases import tasks_of
from distir.layout import DYNAMIC, Layout, Mesh, Tensor
from distir.layout.tensor import shapes_agree
from distir.ops.analysis import call_of, infer, rule_of
from distir.ops.merging import is_part
from distir.ops.registry import lookup
from distir.planning.step import Step

from ..box import steps_of
from ..dynamic_shapes import DynamicSizes, Size
from ..signatures import Localizer
from ..splices import SplitSplice, split_splice
from ..verify import mesh_of
from .steps import LocalStep, local_step

StepAttrs = Callable[[int], Mapping[str, Any]]

_NOT_COMPUTED = REINTERPRETING | {STEP, WAIT, TO_LOCAL, FROM_LOCAL}
"""The ops without blocks that move or show shards, and so have lowerings of their own."""


class Lowering:
    """One rank's `program`, in `prim` and `comm` ops besides the source's own.

    Ranks with the same meshes and local shapes share it, but for the attributes of the nodes in `by_rank`.
    For each of those it has the function that gives any such rank's attributes.
    """

    def __init__(self, boxed: Block, rank: int) -> None:
        self.rank = rank
        self.by_rank: dict[Node, StepAttrs] = {}
        self._values: dict[Value, Value] = {}
        self._tensors: dict[tuple[Tensor, Layout | None], Tensor] = {}
        self._localizer = Localizer()
        self._steps: dict[tuple[Any, ...], tuple[LocalStep | None, StepAttrs]] = {}
        self._splices: dict[tuple[SplitSplice, float], StepAttrs] = {}
        self._superseded: set[Value] = set()
        self._in_flight: set[Value] = set()
        self._sizes = DynamicSizes()
        self._any_dynamic = False
        nodes = self._block(boxed).nodes
        if self._superseded:
            nodes = pruned(nodes, (), self._is_superseded)
        self.program = Block(nodes, module=boxed.module, function=boxed.function)

    def _is_superseded(self, node: Node) -> bool:
        return not node.operands and is_constant(node) and node.results[0] in self._superseded

    def _is_here(self, value: Value) -> bool:
        return value.layout is None or self.rank in value.layout.mesh

    def _define(self, value: Value) -> Value:
        tensor = self._tensors.get(key := (value.tensor, value.layout))
        if tensor is None:
            shape = value.layout.local_shape(value.shape, self.rank) if value.layout else value.shape
            tensor = self._tensors[key] = value.tensor._replace(shape=shape)
            self._any_dynamic = self._any_dynamic or DYNAMIC in shape
        local = self._values[value] = Value(tensor, None, value.opaque, value)
        return local

    def _here(self, values: Sequence[Value]) -> list[Value]:
        return [self._values[value] for value in values if self._is_here(value)]

    def _block(self, block: Block) -> Block:
        args = [self._define(arg) for arg in block.args if self._is_here(arg)]
        nodes: list[Node] = []
        guarded: set[frozenset[Size]] = set()
        for node in block.nodes:
            if self._any_dynamic:
                self._guard(node, guarded, nodes)
            if node.name not in _NOT_COMPUTED and not node.blocks:
                if self.rank in (node.mesh or mesh_of(node)):
                    self._compute(node, nodes)
            elif node.name == STEP:
                self._step(node, nodes)
            elif node.name == WAIT:
                self._wait(node, nodes)
            elif node.name == MICRO_BATCHES:
                self._loop(node, nodes)
            elif node.name in REINTERPRETING or node.name in (TO_LOCAL, FROM_LOCAL):
                self._reinterpret(node, nodes)
            elif self.rank in (node.mesh or mesh_of(node)):
                operands, blocks = self._here(leaves(node.operands)), list(map(self._block, node.blocks))
                results = [self._define(value) for value in leaves(node.results) if self._is_here(value)]
                nodes.append(
                    Node(node.name, operands, results, node.attrs, None, node.origin, node.location, blocks)
                )
        return Block(nodes, args, self._here(block.yields))

    def _loop(self, node: Node, nodes: list[Node]) -> None:
        """The loop over micro-batches, with just those tasks in which the rank has something to do."""
        (body,), attrs = node.blocks, dict(node.attrs)
        lowered = (self._block(Block(task)).nodes for task in tasks_of(body))
        tasks = {at: task for at, task in enumerate(lowered) if task}
        if not tasks:
            return
        if (order := attrs.pop("order", ())) and len(tasks) > 1:
            numbers = {old: new for new, old in enumerate(tasks)}
            attrs["order"] = tuple(numbers[task] for task in order if task in numbers)
        local = Block(yields=self._here(body.yields))
        for task in tasks.values():
            local.nodes += [Node(TASK, [], [], {}), *task] if "order" in attrs else task
        results = [self._define(value) for value in leaves(node.results) if self._is_here(value)]
        nodes.append(Node(node.name, [], results, attrs, None, None, node.location, [local]))

    def _wait(self, node: Node, nodes: list[Node]) -> None:
        """A rank waits only for what it receives."""
        pairs = [pair for pair in zip(leaves(node.operands), leaves(node.results)) if self._is_here(pair[1])]
        self._values.update((new, self._values[old]) for old, new in pairs)
        if pairs := [(old, new) for old, new in pairs if old in self._in_flight]:
            operands = [self._values[old] for old, _ in pairs]
            results = [self._define(new) for _, new in pairs]
            nodes.append(Node(WAIT, operands, results, {}, location=node.location))

    def _guard(self, node: Node, guarded: set[frozenset[Size]], nodes: list[Node]) -> None:
        """A dynamic size may turn out to be 1, and shards of it would then broadcast wrongly."""
        for places in self._sizes.follow(node):
            sizes, (first, dim) = frozenset(map(self._sizes.size, places)), places[0]
            matters = (first.layout and first.layout.dims[dim]) or is_part(node, first, dim)
            if matters and sizes not in guarded and all(self._is_here(value) for value, _ in places):
                guarded.add(sizes)
                shards, dims = zip(*((self._values[value], dim) for value, dim in places))
                nodes.append(Node("prim.same_size", shards, [], {"dims": dims}, location=node.location))

    def _compute(self, node: Node, nodes: list[Node]) -> None:
        given, made = leaves(node.operands), leaves(node.results)
        try:
            operands, results = list(map(self._values.__getitem__, given)), list(map(self._define, made))
        except KeyError:
            raise CompileError(
                f"{node.name} has an operand on another mesh: run dist-propagate first", node.location
            ) from None
        local = node.on(operands, results, None)
        if node.name == DATA:
            if node.attrs.get("shape") != results[0].shape:
                local.attrs = {**node.attrs, "shape": results[0].shape}
        elif made and made[0].layout is None:
            if any(a.shape != b.shape for a, b in zip(given, operands)):
                _follow_short_shards(local)
        elif entry := lookup(node.name):
            if entry.localize and any(map(_is_split, given + made)):
                self._localize(node, local, nodes)
            if entry.local_op and (other := entry.local_op(call_of(local))):
                (local.name, local.attrs), local.origin = other, None
            if entry.splices and (spliced := split_splice(node)):
                self._splice(spliced, local)
        nodes.append(local)

    def _splice(self, spliced: SplitSplice, local: Node) -> None:
        """Make a rank's splice an exchange or, where no rank lacks a row, a splice of its own rows."""
        key = spliced, local.attrs.get("fill", 0.0)
        if key not in self._splices:
            self._splices[key] = partial(spliced.local_attrs, key[1])
        if spliced.communicates:
            local.name, local.operands, local.origin = "comm.splice", leaves(local.operands), None
        self.by_rank[local] = self._splices[key]
        local.attrs = self.by_rank[local](self.rank)

    def _localize(self, node: Node, local: Node, nodes: list[Node]) -> None:
        operands = local.operands
        nodes += self._localizer.localize(node, local)
        self._superseded.update(leaves(old for old, new in zip(operands, local.operands) if old != new))

    def _step(self, node: Node, nodes: list[Node]) -> None:
        pairs, operands, results = steps_of(node), leaves(node.operands), leaves(node.results)
        known = self._steps.get(key := (*pairs, is_async := bool(node.attrs.get(ASYNC))))
        if known is None:
            find = partial(_action, [step for step, _ in pairs], [tensor for _, tensor in pairs], is_async)
            known = self._steps[key] = find(self.rank), partial(_step_attrs, find)
        action, attrs = known
        if action is None or not action.gives:
            self._values.update(
                (new, self._values[old]) for old, new in zip(operands, results) if old in self._values
            )
        if action is None:
            return
        if action.takes and not all(map(self._values.__contains__, operands)):
            raise CompileError("an operand is on another mesh: run dist-propagate first", node.location)
        taken = [self._values[value] for value in operands] if action.takes else []
        given = list(map(self._define, results)) if action.gives else []
        nodes.append(Node(action.name, taken, given, action.attrs, None, None, node.location))
        self.by_rank[nodes[-1]] = attrs
        if ASYNC in action.attrs:
            self._in_flight.update(results)

    def _reinterpret(self, node: Node, nodes: list[Node]) -> None:
        """The rank's shard stays as it is, but for the shape that a `dist_reshape` gives it."""
        meshes = [value.layout.mesh for value in leaves([*node.operands, *node.results]) if value.layout]
        if not any(self.rank in mesh for mesh in meshes):
            return
        shards = [self._values[v] for v in leaves(node.operands) if self._is_here(v) and v in self._values]
        results = [value for value in leaves(node.results) if self._is_here(value)]
        if len(shards) != 1 or len(results) != 1:
            raise CompileError(f"{node.name} does not give rank {self.rank} one shard for one", node.location)
        (shard,), (result,) = shards, results
        wanted = self._define(result)
        if result.layout is None or shapes_agree(shard.shape, wanted.shape):
            self._values[result] = shard
        elif node.name == DIST_RESHAPE and (
            DYNAMIC in shard.shape or shard.tensor.size == wanted.tensor.size
        ):
            nodes.append(
                Node("prim.reshape", [shard], [wanted], {"shape": wanted.shape}, location=node.location)
            )
        else:
            raise CompileError(
                f"{node.name}: rank {self.rank} holds {shard.tensor}, but needs {wanted.tensor}",
                node.location,
            )


def _action(steps: Sequence[Step], tensors: Sequence[Tensor], is_async: bool, rank: int) -> LocalStep | None:
    action = local_step(steps, tensors, rank)
    if is_async and action and action.name.startswith("comm."):
        return action._replace(attrs=action.attrs | {ASYNC: True})
    return action


def _step_attrs(find: Callable[[int], LocalStep | None], rank: int) -> Mapping[str, Any]:
    action = find(rank)
    assert action is not None  # ranks on the same meshes run the same op
    return action.attrs


def _is_split(value: Value) -> bool:
    return value.layout is not None and any(value.layout.dims)


def _follow_short_shards(node: Node) -> None:
    """An op on a rank's own tensors is typed for the largest shard; a short one needs its true types."""
    call = call_of(node)
    if rule := rule_of(replace(call, results=None)):
        for slot, implied in zip(node.results, infer(call, rule)):
            for value, tensor in zip(leaves([slot]), leaves([implied])):
                value.tensor = Tensor(tensor.shape, value.dtype)


def ranks_of(meshes: Sequence[Mesh]) -> tuple[int, ...]:
    """All ranks of some meshes, in order."""
    return tuple(sorted({rank for mesh in meshes for rank in mesh.ids}))


def meshes_of(boxed: Block) -> list[Mesh]:
    """The meshes that a program uses, in the order in which it meets them."""
    meshes = [value.layout.mesh for value in made_by(boxed.walk()) if value.layout]
    meshes += [node.mesh for node in boxed.walk() if node.mesh]
    return list(dict.fromkeys(mesh for mesh, _ in groupby(meshes)))  # a run is hashed once
