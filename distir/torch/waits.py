"""Starts small collectives that follow one another before it waits for any, so that their latencies overlap.

`dist-fuse` joins only collectives of one kind within one mesh. It leaves a message for each weight that goes
to a pipeline's stage, and for each gradient that comes back.
"""

from typing import Any

import torch
from torch import fx

from distir.torch import internals

aten: Any = torch.ops.aten

MOST_BYTES = 4 << 20
"""How much may be in flight. The plan's peak does not count it, and larger messages gain nothing."""
_MOVES = {
    aten.cat.default,
    aten.contiguous.default,
    aten.empty.memory_format,
    aten.reshape.default,
    aten.slice.Tensor,
}
"""The ops that pack and unpack messages. None overwrites a tensor, so they may change places."""


def defer_waits(graph: fx.Graph) -> None:
    """Move each wait, with the unpacking after it, behind the next collectives of the same group.

    The collectives start in the order that they had, so no rank can come to wait for another in a cycle.
    """
    deferred: dict[fx.Node, None] = {}
    group, size = None, 0
    for node in list(graph.nodes):
        is_waiting = any(each in deferred for each in node.all_input_nodes)
        if node.target is internals.collectives.wait_tensor.default or (is_waiting and node.target in _MOVES):
            deferred[node] = None
        elif node.op != "get_attr" and node.target not in _MOVES:
            own_group, own_size = _message(node)
            if is_waiting or own_group is None or own_group != group or size + own_size > MOST_BYTES:
                for each in deferred:
                    node.prepend(each)
                deferred, size = {}, 0
            group, size = own_group, size + own_size


def _message(node: Any) -> tuple[str | None, int]:
    """The group of a collective, and the bytes of its operand or result. Any other node has no group."""
    if not internals.is_collective(node.target):
        return None, 0
    return node.args[-1], max(each.meta["val"].nbytes for each in (node, node.args[0]))
