"""A move in two levels, in which the slow links carry only each device's share.

The cuts that a move undoes along fast links are undone last, so that the ranks of a machine fetch
different parts from other machines and then pass them round. A gather undoes only the innermost cuts of
a dimension. So fast cuts that lie inside slow ones first step aside, to another dimension; where none
divides, the slow leg is an exchange.
"""

import numpy as np

from distir.layout import Mesh, Shape
from distir.planning import cuts as bits
from distir.planning.cost import CostModel
from distir.planning.cuts import Bits
from distir.planning.moves import fast_axes


def waypoints(shape: Shape, mesh: Mesh, source: Bits, target: Bits, cost: CostModel) -> list[Bits]:
    """The cuts before and after the slow leg of each move. Empty if no move has two levels."""
    travel = bits.travel(source, target)
    fast = bits.look_up(fast_axes(cost, mesh), travel)
    last = fast & ~bits.used(target)
    if not last.any():
        return []
    aside = _aside(shape, mesh, source, last, travel & ~fast)
    return [aside, bits.join(target, bits.among(aside, last))]


def _aside(shape: Shape, mesh: Mesh, cuts: Bits, fast: Bits, slow: Bits) -> Bits:
    """`cuts` with the `fast` ones that lie inside `slow` ones moved to the first dimension with room."""
    inside = cuts & ~bits.up_to(cuts, slow)
    blocked = bits.used(inside) & fast
    extents = np.array(shape).reshape(-1, 1, 1)
    parts = bits.parts(mesh, cuts) * bits.parts(mesh, blocked)
    has_room = (inside == 0) & (extents > 0) & (extents % parts == 0)
    chosen = has_room & (has_room.cumsum(axis=0) == 1)
    is_freed = bits.used(inside) & ~slow == blocked  # or the slow leg is an exchange in any case
    blocked = blocked * (chosen.any(axis=0) & is_freed)
    moved = np.zeros_like(blocked)
    for each in bits.among(cuts, blocked):
        moved = bits.join(moved, each)
    return bits.join(bits.among(cuts, ~blocked), moved * chosen)
