"""Finishes the `torch.fx` graph of a rank's whole step, and cuts it into a forward and a backward graph."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from distir.torch import internals, peepholes
from distir.torch.products import use_onednn
from distir.torch.waits import defer_waits

aten: Any = torch.ops.aten

CUT = "cut"
"""The target of the node that takes the outputs. The backward pass comes after it."""


@dataclass
class Graphs:
    """The two graphs of a rank.

    `forward` takes the shards of `inputs`, and gives those of the outputs and then what it saves.
    `backward` takes one list, of what was saved and the tangents. It empties that, so that each tensor is
    freed after its last use.
    """

    inputs: list[str]
    forward: fx.GraphModule
    backward: fx.GraphModule


def parted(
    graph: fx.Graph, constants: Mapping[str, Tensor], tangents: Sequence[str], device: torch.device
) -> Graphs:
    """The two halves of a graph whose placeholders have their names in `meta`."""
    peepholes.simplify(graph)
    (cut,), end = graph.find_nodes(op="call_method", target=CUT), graph.output_node()
    seen: dict[fx.Node, list[_Memory]] = {}
    outputs, grads = _owned(cut, seen, dense=False), _owned(end, seen, dense=True)
    nodes = _live(graph, [*outputs, cut, *grads])
    first, rest = (
        [node for node in half if node.op == "call_function"]
        for half in (nodes[: nodes.index(cut)], nodes[nodes.index(cut) :])
    )
    named = {node.meta["name"]: node for node in graph.find_nodes(op="placeholder")}
    inputs = [node for node in nodes if node.op == "placeholder" and node.meta["name"] not in tangents]
    read = dict.fromkeys([*(each for node in rest for each in node.all_input_nodes), *grads])
    saved = list(filter({*first, *inputs}.__contains__, read))

    forward, backward = fx.Graph(), fx.Graph()
    given = {node: forward.placeholder(node.name) for node in inputs}
    box = backward.placeholder("saved")
    unboxed = {
        node: backward.call_function(operator.getitem, (box, at))
        for at, node in enumerate([*saved, *map(named.__getitem__, tangents)])
    }
    backward.call_method("clear", (box,))
    return Graphs(
        [node.meta["name"] for node in inputs],
        _module(forward, given, first, outputs + saved, constants, device),
        _module(backward, unboxed, rest, grads, constants, device),
    )


def _live(graph: fx.Graph, results: Iterable[fx.Node]) -> list[fx.Node]:
    """The nodes that the results need, that other ranks do, or that check something."""
    live = set(results)
    for node in reversed(graph.nodes):
        if node in live or node.target is aten._assert_async.msg or internals.is_collective(node.target):
            live.update([node, *node.all_input_nodes])
    return list(filter(live.__contains__, graph.nodes))


def _module(
    graph: fx.Graph, copies: dict[fx.Node, fx.Node], nodes: Sequence[fx.Node], results: Sequence[fx.Node],
    constants: Mapping[str, Tensor], device: torch.device,
) -> fx.GraphModule:  # fmt: skip
    """A module of these nodes, after those that `copies` already has in `graph`."""

    def copy_of(node: fx.Node) -> fx.Node:
        if node not in copies:
            copies[node] = graph.node_copy(node, copy_of)
        return copies[node]

    for node, copy in copies.items():
        copy.meta = node.meta
    for node in nodes:
        copy_of(node)
    graph.output(tuple(map(copy_of, results)))
    defer_waits(graph)
    peepholes.fuse_and_overwrite(graph)
    use_onednn(graph, device)
    for node in graph.nodes:
        node.meta = {}
    used = (str(node.target) for node in graph.find_nodes(op="get_attr"))
    return fx.GraphModule({name: constants[name] for name in used}, graph)


class _Memory(NamedTuple):
    """Where a tensor may lie: in what `root` made and, if that is known, in some rows of it."""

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


def _owned(end: Any, seen: dict[fx.Node, list[_Memory]], dense: bool) -> list[fx.Node]:
    """What `end` takes, for the caller to overwrite: no two share memory, and none is an input's."""
    nodes = []
    for node in end.args[-1]:
        memory, like = _Memory.of(node), node.meta["val"]
        others = seen.setdefault(memory.root, [])
        # A loss is often scaled in place, which autograd would take for a change of all that it came with.
        is_own = (
            memory.root.op == "call_function" and (dense or like.ndim) and not any(map(memory.meets, others))
        )
        with end.graph.inserting_before(end):
            if not is_own:
                node = end.graph.call_function(
                    aten.clone.default, (node,), {"memory_format": torch.contiguous_format}
                )
            elif dense and not peepholes.is_contiguous(node):
                node = end.graph.call_function(aten.contiguous.default, (node,))
        others += [memory] if is_own else []
        node.meta["val"] = like
        nodes.append(node)
    return nodes
