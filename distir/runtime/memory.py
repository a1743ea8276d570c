"""Estimates the memory that a run needs, so that one that cannot fit is refused before it allocates."""

import math
import os
import resource
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

from distir.errors import RunError
from distir.graph.nodes import Block, made_by, port
from distir.layout import DYNAMIC, Tensor
from distir.layout.tensor import ITEM_SIZES
from distir.limits import CACHE_SIZE
from distir.runtime.interpreter import Routine

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class Need(NamedTuple):
    """One rank's live tensors, in bytes."""

    peak: int
    waiting: int
    """The most that it holds while other ranks run: in a collective, or at its end."""
    inputs: int
    """Its shards of the inputs, which the other two leave out."""


@lru_cache(CACHE_SIZE)
def size_of(tensor: Tensor, extent: int) -> int:
    """The bytes of a tensor. One dynamic dimension counts as `extent` and any others as 1, to err low."""
    static = abs(math.prod(tensor.shape)) * ITEM_SIZES[tensor.dtype]
    return static * extent if DYNAMIC in tensor.shape else static


def all_bytes(block: Block, extent: int) -> int:
    """The bytes of all a block's tensors together, which no run of it exceeds."""
    return sum(size_of(value.tensor, extent) for value in made_by(block.walk()))


def need_of(routine: Routine, extent: int) -> Need:
    """What one rank's run needs, with dynamic dimensions of the size `extent`."""
    peak = waiting = live = 0
    for node, during, after in routine.footprints(lambda value: size_of(value.tensor, extent)):
        if node.name.startswith("comm."):
            waiting = max(waiting, live)
        inner = (value for block in node.blocks for value in made_by(block.walk()))
        peak = max(peak, during + max((size_of(value.tensor, extent) for value in inner), default=0))
        live = after
    inputs = sum(size_of(port(node).tensor, extent) for node in routine.block.inputs().values())
    return Need(peak, max(waiting, live), inputs)


@cache
def machine_memory() -> int:
    """All the memory of this machine, or of the container."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):  # absent, or "max"
            limits.append(int(Path(path).read_text()))
    return min(limits)


def require_memory(needed: int, sharers: int = 1) -> None:
    """Refuse unless this process can have `needed` bytes, while `sharers` like it are on the machine."""
    own_limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    if own_limit != resource.RLIM_INFINITY and needed > own_limit:
        limit = own_limit
    else:
        needed, limit = needed * sharers, machine_memory()
    if needed > limit:
        raise RunError(
            f"this run needs about {needed / 2**30:,.1f} GiB of memory, "
            f"but there is only {limit / 2**30:,.1f} GiB"
        )
