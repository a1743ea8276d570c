"""Says what takes a plan's memory at its peak."""

from collections import Counter

from distir.graph.nodes import INPUT_NAMES

from ..flow import Flow
from ..timeline import Timeline


def spell_bytes(size: float) -> str:
    """A size to three digits, such as `1.25 GB`."""
    power = sum(size >= 999.5 * 1000**at for at in range(4))
    return f"{size / 1000**power:.3g} {('bytes', 'kB', 'MB', 'GB', 'TB')[power]}"


def what_takes_memory(timeline: Timeline) -> str:
    """The kinds of tensor that the fullest rank holds at its peak, and the largest of them."""
    holdings = max(map(timeline.holdings, timeline.lanes), key=lambda each: each.peak)
    flow = Flow([node for phase in timeline.phases for node in phase.nodes()])
    live, kinds = holdings.live_at_peak(), Counter[str]()
    for value, maker, size, _, _ in live:
        if maker.name in INPUT_NAMES:
            kinds["weights" if value in flow.weights else "state" if value in flow.state else "inputs"] += (
                size
            )
        elif value in flow.weight_of:
            kinds["copies of weights"] += size
        elif value in flow.gradients and flow.is_training:
            kinds["gradients"] += size
    kinds["activations"] = holdings.peak - kinds.total()  # of all micro-batches in flight
    text = ", ".join(f"{spell_bytes(size)} of {kind}" for kind, size in kinds.most_common() if size > 0)
    if not live:
        return text
    value, maker, size, _, _ = max(live, key=lambda buffer: buffer.size)
    origin = repr(maker.attrs[INPUT_NAMES[maker.name]]) if maker.name in INPUT_NAMES else f"from {maker.name}"
    return f"{text}; the largest is {value.tensor} {origin}, {spell_bytes(size)} as [{value.layout}]"
