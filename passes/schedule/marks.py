"""Recomputation that the user asks for: of the ops that Paddle's `recompute` marks, or of every layer."""

from collections.abc import Hashable, Iterator, Mapping, Sequence

from distir.graph.nodes import ASYNC, RECOMPUTE_MARK, Node, Value, leaves, uses
from distir.graph.phases import Phase

from ..flow import Flow
from ..layers import boundaries, forward_layers, narrowest
from ..timeline.meter import Meter
from .knapsack import Drops
from .moving import can_repeat

SLIGHT = 1 / 16
"""An op is not repeated for a statistic or a key that is under this share of its results that are kept."""


def marked_drops(phases: Sequence[Phase], meter: Meter, every_layer: bool) -> Drops:
    """The drops by which each region keeps only its inputs for the backward pass."""
    nodes = [node for phase in phases for node in phase.nodes()]
    if not every_layer and not any(RECOMPUTE_MARK in node.attrs for node in nodes):
        return {}
    flow, drops = Flow(nodes), Drops()
    if not flow.is_training:
        return drops
    regions: Mapping[Node, Hashable] = {
        n: n.attrs[RECOMPUTE_MARK] for n in nodes if RECOMPUTE_MARK in n.attrs
    }
    if every_layer:
        regions = forward_layers(flow, narrowest(boundaries(flow, meter.size)))
    forward = flow.up_to_losses()
    for phase in phases:
        users: dict[Value, list[Node]] = {}
        for node in phase.nodes():
            for value in uses(node):
                users.setdefault(value, []).append(node)
        for task in phase.tasks:
            spans: dict[Hashable, list[int]] = {}
            for at, node in enumerate(task):
                if node in regions:
                    spans.setdefault(regions[node], []).append(at)
            for region, places in spans.items():  # reshards carry no mark, but lie among the ops that do
                span = task[places[0] : places[-1] + 1]
                own = [node for node in span if regions.get(node, region) == region]
                drops |= dict.fromkeys(_dropped(own, set(span), users, forward, meter), span[-1])
    return drops


def _dropped(
    region: Sequence[Node],
    span: set[Node],
    users: Mapping[Value, list[Node]],
    forward: set[Node],
    meter: Meter,
) -> Iterator[Value]:
    """The values of a region that the forward pass does not need past its span."""

    def is_kept(value: Value) -> bool:
        outside = (user for user in users.get(value, ()) if user not in span)
        return any(user in forward or user.blocks or ASYNC in user.attrs for user in outside)

    for node in region:
        results = leaves(node.results) if can_repeat(node, meter) else []
        slight = SLIGHT * sum(meter.size(value) for value in results if is_kept(value))
        yield from (value for value in results if not is_kept(value) and meter.size(value) >= slight)
