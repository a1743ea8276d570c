"""One rank's forward and backward `torch.fx` graphs, from a scheduled program."""

import operator
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from distir.convert.comm_legalize import GLOO, NCCL, legalize_comm
from distir.convert.legalize import PRIM, legalize
from distir.graph.nodes import (
    INPUT_NAMES,
    MICRO_BATCHES,
    SHADOW_OUTPUT,
    STEP,
    WAIT,
    Block,
    Node,
    Value,
    leaves,
    port,
)
from distir.graph.phases import unrolled
from distir.passes.lower.rank import Lowering  # type: ignore[import-not-found, unused-ignore]
from distir.torch import internals, schemas
from distir.torch.emitter import Emitter

aten: Any = torch.ops.aten


class Ends(NamedTuple):
    """The names of what the forward pass gives, and of what the backward pass takes and gives."""

    outputs: Sequence[str]
    tangents: Sequence[str]
    gradients: Sequence[str]


@dataclass
class Graphs:
    """`forward` takes the shards of `inputs`, and gives those of the outputs and then what it saves.

    `backward` takes one list, of what was saved and the tangents. It empties that, so that each tensor is
    freed after its last use.
    """

    inputs: list[str]
    forward: fx.GraphModule
    backward: fx.GraphModule


class RankProgram:
    """A rank's nodes for the forward pass and for the backward pass.

    With micro-batches, the gradients are made in the same loop as the outputs. So the forward pass makes them
    for a scalar's tangent of 1, and they are then `scaled`. For other outputs the backward pass starts anew.
    """

    def __init__(self, scheduled: Block, ends: Ends, rank: int, device: torch.device) -> None:
        self.ends, self.device, self._rank = ends, device, rank
        has_loop, scheduled = any(node.name == MICRO_BATCHES for node in scheduled.nodes), unrolled(scheduled)
        inputs = scheduled.inputs()
        self.scaled = has_loop and [port(inputs[name]).ndim for name in ends.tangents] == [0]
        first, rest = _halves(scheduled.nodes, ends)
        if self.scaled or not ends.tangents:
            self.forward, self.backward = self._lowered(scheduled, scheduled.nodes), []
        elif has_loop:
            self.forward, self.backward = (
                self._lowered(scheduled, first),
                self._lowered(scheduled, scheduled.nodes),
            )
        else:
            nodes = self._lowered(scheduled, first + rest)
            cut = next(at for at, node in enumerate(nodes) if _input_name(node) in ends.tangents)
            self.forward, self.backward = nodes[:cut], nodes[cut:]

    def _lowered(self, scheduled: Block, nodes: list[Node]) -> list[Node]:
        program = legalize(Lowering(replace(scheduled, nodes=nodes), self._rank).program, PRIM)
        target = replace(GLOO if self.device.type == "cpu" else NCCL, sorts_groups=True)
        return legalize_comm(program, self._rank, target).nodes

    def groups(self) -> set[tuple[int, ...]]:
        """The groups of ranks that this one meets in."""
        nodes = self.forward + self.backward
        return {
            node.attrs["group"] for node in nodes if node.name.startswith("comm.") and "group" in node.attrs
        }

    def graphs(self, group_name: Callable[[Sequence[int]], str]) -> Graphs:
        """The graphs, with the process groups that `group_name` gives."""
        # In inference mode a dispatch mode sees `reshape` itself, and not what it is for the strides at hand.
        with internals.without_modes(), internals.without_autocast(), torch.inference_mode():
            emitter, ends, found = Emitter(self.device, group_name), self.ends, dict[str, Tensor]()
            self._emit(emitter, self.forward, found)
            outputs = _owned(emitter, [found[name] for name in ends.outputs])
            early = set(emitter.graph.nodes)
            self._emit(emitter, self.backward, found)
            grads = [found[name] for name in ends.gradients]
            if self.scaled:
                tangent = emitter.input(ends.tangents[0], found[ends.tangents[0]])
                with emitter:
                    grads = [aten.mul.Tensor(grad, tangent).to(grad.dtype) for grad in grads]
            return _parted(
                emitter, early, outputs, _owned(emitter, grads, dense=True, taken=outputs), ends.tangents
            )

    def _emit(self, emitter: Emitter, nodes: Sequence[Node], found: dict[str, Tensor]) -> None:
        for node in nodes:
            if (name := _input_name(node)) is not None:
                like = schemas.placeholder(port(node).tensor)
                if self.scaled and name in self.ends.tangents:
                    found[name], emitter.tensors[port(node)] = like, torch.ones_like(like, device=self.device)
                else:
                    emitter.tensors[port(node)] = emitter.input(name, like)
            elif node.name == SHADOW_OUTPUT:
                found[node.attrs["output_name"]] = emitter.tensors[port(node)]
            else:
                emitter.emit([node])
        emitter.finish_sends()


def _input_name(node: Node) -> str | None:
    return node.attrs[INPUT_NAMES[node.name]] if node.name in INPUT_NAMES else None


def _halves(nodes: Sequence[Node], ends: Ends) -> tuple[list[Node], list[Node]]:
    """What the outputs need, and the rest, which starts with the tangents.

    So what is recomputed or gathered again for the gradients is not in the first. A fused step may be in both.
    """
    first, rest, tangents, needed = list[Node](), list[Node](), list[Node](), set[Value]()
    for node in reversed(nodes):
        operands, results = leaves(node.operands), leaves(node.results)
        if name := _input_name(node):
            (tangents if name in ends.tangents else first).append(node)
        elif node.name in (STEP, WAIT) and len(results) > 1:
            for half in first, rest:
                pairs = [pair for pair in zip(operands, results) if (pair[1] in needed) == (half is first)]
                if pairs:
                    half.append(
                        replace(node, operands=[old for old, _ in pairs], results=[new for _, new in pairs])
                    )
            needed.update(old for old, new in zip(operands, results) if new in needed)
        elif needed.intersection(results) or node.attrs.get("output_name") in ends.outputs:
            first.append(node)
            needed.update(operands)
        else:
            rest.append(node)
    return first[::-1], tangents + rest[::-1]


class _Memory(NamedTuple):
    """Where a tensor may lie: in what `root` made, and there within some rows of a dimension if that is known."""

    root: fx.Node
    dim: int | None = None
    rows: range = range(0)

    @classmethod
    def of(cls, node: Any) -> "_Memory":
        part: tuple[Any, ...] = ()
        while node.op == "call_function" and _may_alias(node):
            if (
                node.target is aten.slice.Tensor
                and len(node.args) > 3
                and None not in node.args
                and min(node.args[1:4]) >= 0
            ):
                part = node.args[1], range(*node.args[2:4])
            else:
                part = ()
            node = node.args[0]
        return cls(node, *part)

    def meets(self, other: "_Memory") -> bool:
        are_apart = self.rows.stop <= other.rows.start or other.rows.stop <= self.rows.start
        return self.dim is None or self.dim != other.dim or not are_apart


def _may_alias(node: Any) -> bool:
    if node.target is operator.getitem:
        return _may_alias(node.args[0])
    return any(each.alias_info for each in internals.schema_of(node.target).returns)


def _owned(
    emitter: Emitter, tensors: Sequence[Tensor], dense: bool = False, taken: Sequence[fx.Node] = ()
) -> list[fx.Node]:
    """Nodes for some results that the caller may overwrite: no two share memory, and none is an input's."""
    seen: dict[fx.Node, list[_Memory]] = {}
    for memory in map(_Memory.of, taken):
        seen.setdefault(memory.root, []).append(memory)
    nodes = []
    for tensor in tensors:
        memory = _Memory.of(node := emitter.node_of(tensor))
        others = seen.setdefault(memory.root, [])
        # A scalar is often scaled in place, which autograd would take for a change of all that travelled with it.
        if memory.root.op != "call_function" or any(map(memory.meets, others)) or not (dense or tensor.ndim):
            node = emitter.graph.call_function(
                aten.clone.default, (node,), {"memory_format": torch.contiguous_format}
            )
        else:
            others.append(memory)
            node = emitter.graph.call_function(aten.contiguous.default, (node,)) if dense else node
        nodes.append(node)
    return nodes


def _parted(
    emitter: Emitter,
    early: Collection[fx.Node],
    outputs: list[fx.Node],
    grads: list[fx.Node],
    tangents: Sequence[str],
) -> Graphs:
    """Cut the emitter's graph in two: the `early` nodes, and the others."""
    nodes = dict.fromkeys(_live(emitter.graph, outputs + grads))
    named = {node.meta["name"]: node for node in emitter.graph.nodes if node.op == "placeholder"}
    inputs = {name: node for name, node in named.items() if name not in tangents and node in nodes}
    calls = [node for node in nodes if node.op == "call_function"]
    first, rest = [node for node in calls if node in early], [node for node in calls if node not in early]
    read = dict.fromkeys([*(each for node in rest for each in node.all_input_nodes), *grads])
    given = {*first, *inputs.values()}
    saved = [node for node in read if node in given]

    forward = fx.Graph()
    copies = {node: forward.placeholder(node.name) for node in inputs.values()}
    backward = fx.Graph()
    box = backward.placeholder("saved")
    unscheduled = {
        node: backward.call_function(operator.getitem, (box, at))
        for at, node in enumerate([*saved, *map(named.__getitem__, tangents)])
    }
    backward.call_method("clear", (box,))
    return Graphs(
        list(inputs),
        _module(forward, copies, first, outputs + saved, emitter.constants),
        _module(backward, unscheduled, rest, grads, emitter.constants),
    )


def _live(graph: fx.Graph, results: Sequence[fx.Node]) -> Iterator[fx.Node]:
    """The nodes that the results need, that other ranks do, or that check something."""
    live = set(results)
    for node in reversed(graph.nodes):
        is_op = isinstance(node.target, internals.OpOverload)
        if node in live or (
            is_op and (node.target is aten._assert_async.msg or internals.is_collective(node.target))
        ):
            live.update([node, *node.all_input_nodes])
    return filter(live.__contains__, graph.nodes)


def _module(
    graph: fx.Graph, copies: dict[fx.Node, fx.Node], nodes: Sequence[fx.Node], results: Sequence[fx.Node],
    constants: Mapping[str, Tensor],
) -> fx.GraphModule:  # fmt: skip
    def copy_of(node: fx.Node) -> fx.Node:
        if node not in copies:
            copies[node] = graph.node_copy(node, copy_of)
            copies[node].meta.clear()
        return copies[node]

    for node in nodes:
        copy_of(node)
    graph.output(tuple(map(copy_of, results)))
    used = (str(node.target) for node in graph.nodes if node.op == "get_attr")
    return fx.GraphModule({name: constants[name] for name in used}, graph)
