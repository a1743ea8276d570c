"""What each tensor is to its model: its name, and whether it belongs to the forward pass or a gradient."""

from collections.abc import Sequence
from enum import Enum

from distir.graph.nodes import (
    INPUT_NAMES,
    MICRO_BATCH,
    OUTPUT_NAMES,
    PARAMETER,
    RESHARD,
    Block,
    Node,
    Value,
    leaves,
    made_by,
    name_of_value,
    port,
    uses,
)
from distir.graph.phases import opened
from distir.ops.registry import lookup

from ..flow import Flow
from .causes import Site


class Part(Enum):
    """The parts of a step. A program that does not train is all `FORWARD`."""

    FORWARD = "forward"
    RECOMPUTED = "recomputed"
    BACKWARD = "backward"
    UPDATE = "update"


_KINDS: dict[Part | None, str] = {Part.FORWARD: "activation", Part.BACKWARD: "activation gradient"}


class Roles:
    """Names the values of a propagated program. A name is a `Site`, such as ("gradient of", "w")."""

    def __init__(self, program: Block) -> None:
        phases = opened(program)
        nodes = [node for phase in phases for node in phase.nodes()]
        self._flow = flow = Flow(nodes)
        self._inputs = {port(node): name for name, node in program.inputs().items()}
        self._outputs = {port(node): node for node in nodes if node.name in OUTPUT_NAMES}
        for node in reversed(nodes):
            if node.name == RESHARD and (output := self._outputs.get(leaves(node.results)[0])):
                self._outputs[uses(node)[0]] = output
        self.is_training = flow.is_training
        self.parts: dict[Value, Part] = {}
        """The part of each value that depends on the data."""
        self._set_parts({node for phase in phases if phase.trips for node in phase.nodes()})
        self._names: dict[Value, Site] = {}
        self._set_names(nodes, self._updated_weights() if flow.is_training else {})

    def name(self, value: Value) -> Site:
        """What a value is called."""
        return self._names.get(value, Site("tensor"))

    def _set_parts(self, looped: set[Node]) -> None:
        flow = self._flow
        forward = {*flow.forward, *(self._loss() if flow.is_training else flow.later)}
        for node in flow.forward + flow.later:
            part = Part.FORWARD if node in forward else Part.BACKWARD
            if node in flow.update and node not in forward and node not in looped:
                is_reduction = node.name == RESHARD and self.parts.get(uses(node)[0]) is Part.BACKWARD
                part = Part.BACKWARD if is_reduction else Part.UPDATE
            self.parts.update(dict.fromkeys(_made(node), part))

    def _loss(self) -> list[Node]:
        """The nodes of the loss: those after the last weight that reach an output and read no gradient."""
        flow, plain, backward = self._flow, list[Node](), set[Value]()
        for node in flow.later:
            entry = lookup(node.name)
            if (entry and entry.gradient) or any(v in backward or v in flow.weight_of for v in uses(node)):
                backward.update(leaves(node.results))
            else:
                plain.append(node)
        found, wanted = list[Node](), set[Value]()
        for node in reversed(plain):
            is_shown = node.name in OUTPUT_NAMES and "state" not in node.attrs
            if is_shown or not wanted.isdisjoint(leaves(node.results)):
                found.append(node)
                wanted.update(uses(node))
        return found

    def _updated_weights(self) -> dict[Value, str]:
        """For each gradient, and each value of an update, the weight that it is for."""
        flow, found = self._flow, dict[Value, str]()
        for node in reversed(flow.later):
            values = [*uses(node), *leaves(node.results)]
            if node not in flow.update:
                continue
            names = [(v, self._inputs[flow.weight_of[v]]) for v in values if v in flow.weight_of]
            names += [(v, node.attrs["output_name"]) for v in values if "state" in node.attrs]
            names += [(v, found[v]) for v in leaves(node.results) if v in found]
            for known, name in names[:1]:
                found.update((v, name) for v in values if v.tensor.size == known.tensor.size)
        return found

    def _set_names(self, nodes: Sequence[Node], updated: dict[Value, str]) -> None:
        flow, names = self._flow, self._names
        near: dict[Value, tuple[int, str]] = {}
        """The weight that was met last on the way to each value."""
        renewed: set[Value] = set()
        for at, node in enumerate(nodes):
            read = uses(node)
            met = [(at, self._inputs[flow.weight_of[v]]) for v in read if v in flow.weight_of]
            latest = max(met[:1] or [near[v] for v in read if v in near], default=(0, ""))
            if node in flow.update and (met or any(v in renewed or v in flow.state for v in read)):
                renewed.update(leaves(node.results))
            for value in _made(node):
                near[value], part = latest, self.parts.get(value)
                if node.name in INPUT_NAMES:
                    names[value] = Site(self._kind_of_input(node), self._inputs[value])
                elif node.name in (RESHARD, MICRO_BATCH):
                    names[value] = self.name(read[0])
                elif value in flow.weight_of:
                    names[value] = Site("computed from", latest[1])
                elif value in updated:
                    names[value] = Site("update of" if value in renewed else "gradient of", updated[value])
                else:
                    names[value] = self._intermediate(value, part, latest[1])

    def _kind_of_input(self, node: Node) -> str:
        flow, value = self._flow, port(node)
        if value in flow.state and value not in flow.weights:
            return "state"
        is_weight = node.name == PARAMETER or (flow.is_training and value in flow.weights)
        return "weight" if is_weight else "input"

    def _intermediate(self, value: Value, part: Part | None, weight: str) -> Site:
        if output := self._outputs.get(value):
            return Site("output", output.attrs[OUTPUT_NAMES[output.name]])
        kind = _KINDS.get(part, "tensor")
        if name := name_of_value(value):
            return Site(kind, f"%{name}")
        return Site(f"{kind} near", weight) if weight else Site(kind)


def _made(node: Node) -> list[Value]:
    """The results of a node, and of all nodes within it."""
    return made_by(Block([node]).walk())
