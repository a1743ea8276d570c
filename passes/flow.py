"""The parts of a training step, told from its data flow: weights, the forward pass, gradients and updates."""

from collections.abc import Sequence
from functools import cached_property

from distir.graph.nodes import (
    INPUT_NAMES,
    MICRO_BATCH,
    OUTPUT_NAMES,
    PARAMETER,
    Node,
    Value,
    ancestors,
    leaves,
    made_by,
    port,
    read_by,
    uses,
)
from distir.layout import DYNAMIC
from distir.ops.analysis import replacements
from distir.ops.registry import lookup


def may_train(nodes: Sequence[Node]) -> bool:
    """Whether some nodes have a gradient op, or leave state for a next step."""
    names = {node.name for node in nodes}
    return any("state" in node.attrs for node in nodes) or any(
        entry.gradient for entry in filter(None, map(lookup, names))
    )


class Flow:
    """Says what each node and value of straight code is. Only the speed of a plan depends on the answers.

    The *forward pass* ends where the data meets the last weight for the first time. After it come the loss
    and the backward pass, and then the *update*: all that works on the weights' gradients alone.
    """

    def __init__(self, nodes: Sequence[Node]) -> None:
        inputs = [node for node in nodes if node.name in INPUT_NAMES]
        named = {node.attrs["output_name"] for node in nodes if "state" in node.attrs}
        self.state = {port(node) for node in inputs if node.attrs[INPUT_NAMES[node.name]] in named}
        """The inputs that the step overwrites."""
        self.weights = {port(node) for node in inputs if node.name == PARAMETER}
        others = [
            v for v in map(port, inputs) if v not in self.weights and v not in self.state and _is_large(v)
        ]
        self.data = others if self.weights else [v for v in others if v.shape[0] == others[0].shape[0]]
        self.weights = self.weights or {v for v in map(port, inputs) if _is_large(v)}.difference(self.data)
        self.weight_of = {value: value for value in self.weights}
        """For each value that is made of weights and of no data, the first of those weights."""
        self.varying = set(self.data)
        """The values that depend on the data."""
        self.forward: list[Node] = []
        self.later: list[Node] = []
        """The nodes that depend on the data, within the forward pass and after it."""
        self.starts = [0]
        """Where in `forward` each loop over micro-batches begins. An uneven batch has two."""
        self._follow_data(nodes)
        # An optimizer's state may be declared as parameters too, but the forward pass does not read it.
        self.weights = self._weights_read_by(self.forward) or self.weights
        self._nodes = nodes

    @cached_property
    def is_training(self) -> bool:
        return may_train(self._nodes) or len(self._weights_read_by(self.later)) > 1

    @property
    def gradients(self) -> set[Value]:
        """The weights' gradients, and all that the update makes of them."""
        return self._update[0]

    @property
    def update(self) -> set[Node]:
        return self._update[1]

    def _weights_read_by(self, nodes: Sequence[Node]) -> set[Value]:
        return {self.weight_of[value] for value in read_by(nodes) if value in self.weight_of}

    def up_to_losses(self) -> set[Node]:
        """The forward pass, with what follows it on the way to a scalar output that no gradient enters."""
        shapes, of_gradients = {_sizes(value) for value in self.weights if _is_large(value)}, set[Value]()
        for node in self.later:
            is_made = not of_gradients.isdisjoint(uses(node))
            results = leaves(node.results)
            of_gradients.update(
                v for v in results if is_made or (v in self.gradients and _sizes(v) in shapes)
            )
        ends = (value for node in self.later if node.name in OUTPUT_NAMES for value in uses(node))
        losses = [value for value in ends if not _is_large(value) and value not in of_gradients]
        return {*self.forward, *ancestors(self.later, losses)}

    def _follow_data(self, nodes: Sequence[Node]) -> None:
        met, undecided, first = set[Value](), list[Node](), 0
        for node in nodes:
            read = uses(node)
            weights = list(filter(None, map(self.weight_of.get, read)))
            if self.varying.isdisjoint(read):
                if weights:
                    self.weight_of.update(dict.fromkeys(leaves(node.results), weights[0]))
                continue
            if node.name == MICRO_BATCH and node.attrs["first"] > first:
                self.later += undecided
                self.starts.append(len(self.forward))
                met, undecided, first = set(), [], node.attrs["first"]
            self.varying.update(leaves(node.results))
            undecided.append(node)
            if not met.issuperset(weights) and _meets(node, set(weights) - met):
                met.update(weights)
                self.forward += undecided
                undecided = []
        self.later += undecided

    @cached_property
    def _update(self) -> tuple[set[Value], set[Node]]:
        shapes = {_sizes(value) for value in self.weights}
        activations = {*self.data, *made_by(self.forward)}
        wanted, gradients, update = set[Value](), set[Value](), set[Node]()
        for node in reversed(self.later):
            results, read = leaves(node.results), uses(node)
            gradients.update(
                value
                for value in results
                if value not in wanted
                and (_sizes(value) in shapes or value.tensor.size <= len(shapes) + len(self.weights))
            )
            is_end = node.name in OUTPUT_NAMES and all(_sizes(v) in shapes or not _is_large(v) for v in read)
            if is_end or (results and gradients.issuperset(results) and activations.isdisjoint(read)):
                update.add(node)
            else:
                wanted.update(read)
        # An op that reduces an activation's gradient to a weight's shape is still of the backward pass.
        for node in self.later:
            if node in update and any(v in self.varying and v not in gradients for v in uses(node)):
                update.remove(node)
        return gradients, update


def _meets(node: Node, weights: set[Value]) -> bool:
    """Whether a node applies one of these weights. An update only overwrites them, using scalars."""
    overwritten = {old for old, _ in replacements(node)}
    return not overwritten or any(map(_is_large, weights - overwritten))


def _is_large(value: Value) -> bool:
    return DYNAMIC in value.shape or value.tensor.size > 1


def _sizes(value: Value) -> tuple[int, ...]:
    return tuple(sorted(n for n in value.shape if n != 1))
