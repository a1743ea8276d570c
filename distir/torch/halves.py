"""One rank's nodes for the forward pass and for the backward pass, from a scheduled program."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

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
from distir.torch.graphs import CUT, Graphs, parted


class Ends(NamedTuple):
    """The names of what the forward pass gives, and of what the backward pass takes and gives."""

    outputs: Sequence[str]
    tangents: Sequence[str]
    gradients: Sequence[str]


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
            self.forward = self._lowered(scheduled, first)
            self.backward = self._lowered(scheduled, scheduled.nodes)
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
            outputs = [emitter.node_of(found[name]) for name in ends.outputs]
            emitter.graph.create_node("call_method", CUT, (None, outputs))
            self._emit(emitter, self.backward, found)
            grads = [found[name] for name in ends.gradients]
            if self.scaled:
                tangent = emitter.input(ends.tangents[0], found[ends.tangents[0]])
                with emitter:
                    grads = [(grad * tangent).to(grad.dtype) for grad in grads]
            emitter.graph.output(list(map(emitter.node_of, grads)))
            return parted(emitter.graph, emitter.constants, ends.tangents, self.device)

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

    So what is recomputed or gathered again for the gradients is in the rest. A fused step may be in both.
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
