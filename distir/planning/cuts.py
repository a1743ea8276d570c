"""Ordered lists of mesh axes as integers, so that NumPy compares thousands of layouts at once.

A set of axes is a bit mask. A list of axes, the *cuts* of one dimension, has a byte for each of its
axes, outermost lowest, in which only that axis's bit is set. So one list is a prefix of another
exactly when its bits are among the other's. Arrays of cuts have the tensor's dimensions first.
"""

from collections.abc import Iterable
from functools import lru_cache
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from distir.layout import Layout, Mesh, Shape

T = TypeVar("T", bound=np.generic)
Bits = NDArray[np.uint64]
Flags = NDArray[np.bool_]
Floats = NDArray[np.float64]

_EVERY_BYTE = np.uint64(0x0101010101010101)


def mask_of(axes: Iterable[int]) -> int:
    """A set of mesh axes as a bit mask."""
    return sum(1 << axis for axis in axes)


def axes_of(mask: int) -> tuple[int, ...]:
    """The mesh axes in a bit mask, in order."""
    return tuple(axis for axis in range(8) if mask >> axis & 1)


def encode(axes: Iterable[int]) -> int:
    """A list of mesh axes as one integer."""
    return sum(1 << 8 * depth + axis for depth, axis in enumerate(axes))


def decode(cuts: int) -> tuple[int, ...]:
    """The inverse of `encode`."""
    return tuple(byte.bit_length() - 1 for byte in cuts.to_bytes(8, "little") if byte)


_IN_MESH_ORDER = np.array([encode(axes_of(mask)) for mask in range(256)], np.uint64)


@lru_cache(maxsize=1 << 16)
def cuts_of(layout: Layout) -> tuple[int, ...]:
    """The encoded axes of each dimension of a layout."""
    return tuple(map(encode, layout.essential.dims))


def look_up(table: NDArray[T], masks: Bits) -> NDArray[T]:
    """A table's entry for each of many sets of axes."""
    return table.take(masks.view(np.int64))  # a view spares NumPy a conversion


def in_mesh_order(masks: Bits) -> Bits:
    """Each set of axes as a list, in mesh order."""
    return look_up(_IN_MESH_ORDER, masks)


def members(cuts: Bits) -> Bits:
    """The set of axes in each list: the product sums all bytes into the highest."""
    return cuts * _EVERY_BYTE >> np.uint64(56)


def used(cuts: Bits) -> Bits:
    """The set of axes that split any dimension."""
    return members(np.bitwise_or.reduce(cuts, axis=0))


def is_prefix(short: Bits, long: Bits) -> Flags:
    """Whether each list of `short` is the start of that of `long`."""
    prefixes: Flags = short & long == short
    return prefixes


def before(cuts: Bits, stops: Bits) -> Bits:
    """Each list up to the first of its bits that is in `stops`."""
    stops = cuts & stops
    return cuts & ~stops & (stops - np.uint64(1))


def up_to(cuts: Bits, axes: Bits) -> Bits:
    """Each list up to the first of its axes that is in the set `axes`."""
    return before(cuts, axes * _EVERY_BYTE)


def among(cuts: Bits, axes: Bits) -> Bits:
    """Each list without the axes that are not in the set `axes`."""
    byte = axes & np.uint64(0xFF)
    kept = cuts & byte
    for depth in range(1, int(np.bitwise_count(cuts).max())):
        kept = join(kept, cuts >> np.uint64(8 * depth) & byte)
    return kept


def join(outer: Bits, inner: Bits) -> Bits:
    """Each list of `outer` followed by that of `inner`."""
    return outer | inner << (np.bitwise_count(outer) << 3).astype(np.uint64)


def follow(cuts: Bits, guide: Bits, free: Bits) -> Bits:
    """Extend each list that is a prefix of `guide` along it, for as long as its axes are `free`."""
    return cuts | before(guide, ~(cuts | free * _EVERY_BYTE)) * is_prefix(cuts, guide)


def travel(source: Bits, target: Bits) -> Bits:
    """The axes along which data moves: past the common prefix, in dimensions that are not just sliced."""
    beyond = ~before(source, ~target)
    moving: Bits = (members(source & beyond) | members(target & beyond)) * ~is_prefix(source, target)
    axes: Bits = np.bitwise_or.reduce(moving, axis=0)
    return axes


@lru_cache(maxsize=256)
def group_sizes(mesh_shape: Shape) -> Floats:
    """For each set of axes, how many ranks a group along it has."""
    sizes = np.ones(1)
    for n in mesh_shape:
        sizes = np.concatenate([sizes, sizes * n])
    return sizes


def parts(mesh: Mesh, cuts: Bits) -> Floats:
    """Into how many chunks each list cuts a dimension."""
    return look_up(group_sizes(mesh.shape), members(cuts))
