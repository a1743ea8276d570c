"""Which pending reductions a reshard may keep, must carry out, and may create."""

import math
from functools import lru_cache
from itertools import groupby, takewhile
from typing import NamedTuple

from distir.layout import Layout, Shape, Tensor
from distir.planning.cuts import mask_of

Pending = tuple[tuple[int, str], ...]

SHORT_RANGE = frozenset({"float16", "float8_e4m3fn", "float8_e5m2"})
"""The types in which a term can easily overflow although the sum does not."""
WIDE = "float32"
"""The type in which their terms are kept."""


def has_wide_terms(dtype: str, layout: Layout) -> bool:
    """Whether a tensor of this type and layout is held, and travels, as `WIDE`."""
    return dtype in SHORT_RANGE and any(
        kind in ("sum", "avg", "prod") for _, kind in layout.essential.pending
    )


class Terms(NamedTuple):
    """Sets of mesh axes, as bit masks."""

    source_kept: int
    target_kept: int
    """Axes that stay pending through the move, as each mesh numbers them."""
    padded: int
    """New sums, along which ranks may hold different parts and fill the rest with zeros."""
    reduced: tuple[int, ...]
    """The axes to reduce, in order: each set has one kind."""


def commute(kinds: set[str], dtype: str) -> bool:
    """Whether reductions of these kinds give one result in any order. Integer averages round."""
    if Tensor((), dtype).is_float:
        return len(kinds) <= 1 or kinds == {"sum", "avg"}
    return len(kinds) <= 1 and "avg" not in kinds


def refusal(source: Pending, target: Pending, dtype: str) -> str | None:
    """Why no plan exists."""
    made = {kind for _, kind in target} - {kind for _, kind in source}
    if dtype != "bool" and (logical := sorted(made & {"any", "all"})):
        return f"a pending {logical[0]!r} can hold only bool values, not {dtype}"
    return None


@lru_cache(maxsize=1 << 14)
def terms(
    source: Pending, target: Pending, source_mesh: Shape, target_mesh: Shape, dtype: str, may_pad: bool
) -> Terms:
    """What a reshard between meshes of these shapes does with the reductions that are pending."""
    old, new = dict(source), dict(target)
    any_order = commute({*old.values(), *new.values()}, dtype)
    if source_mesh != target_mesh:
        one_kind = any_order and len(set(old.values())) == 1
        as_many = math.prod(source_mesh[axis] for axis in old) == math.prod(target_mesh[axis] for axis in new)
        source_kept, target_kept = (set(old), set(new)) if one_kind and as_many else (set(), set())
    elif any_order:
        source_kept = target_kept = old.keys() & new.keys()
    else:  # only the reductions that come last, at both ends, can wait
        common = takewhile(lambda pair: pair[0] == pair[1], zip(source, target))
        source_kept = target_kept = {axis for (axis, _), _ in common}
    made = [axis for axis in new if axis not in target_kept]
    padded = [axis for axis in made if new[axis] == "sum" and may_pad and commute(set(new.values()), dtype)]
    runs = groupby((axis for axis in reversed(old) if axis not in source_kept), old.get)
    return Terms(
        mask_of(source_kept), mask_of(target_kept), mask_of(padded), tuple(mask_of(run) for _, run in runs)
    )
