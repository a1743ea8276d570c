"""The figures of the machine at hand, from a few timings of a runtime's own kernels and links."""

import time
from collections.abc import Callable
from typing import Protocol

from distir.planning.cost import ring_bytes
from distir.planning.machines import Machines
from distir.runtime.memory import machine_memory

Trial = Callable[[], object]
"""Work to be timed. It returns when the work is done."""

_ITEM = 4
_SIDE = 512
_ELEMENTS = 1 << 22
"""A sum of two such vectors touches 48 MiB, which is more than a core's share of the cache."""
_SMALL_OPS, _SMALL_COLLECTIVES = 32, 8
_TRIALS = 7
"""A fixed number, so that all ranks take part in the same collectives."""


class Probes(Protocol):
    """What a runtime offers to be timed. Tensors are float32, and each op makes a new one."""

    def products(self, side: int, count: int, /) -> Trial:
        """So many products of two square matrices."""

    def sums(self, elements: int, count: int, /) -> Trial:
        """So many sums of two vectors."""

    def all_reduces(self, elements: int, count: int, /) -> Trial:
        """So many all-reduces of a vector over all ranks, one after another."""

    def agreed(self, figures: list[float], /) -> list[float]:
        """The first rank's figures, on every rank."""


def measure(probes: Probes, ranks: int, neighbours: int | None = None) -> Machines:
    """The figures of one of `ranks` ranks, of which `neighbours` share a machine, by default all.

    Every process must call this at the same point, and all get the same answer. Since they work at once,
    each finds its share of the cores and of the memory's bandwidth.
    """
    trials = [
        probes.all_reduces(_ELEMENTS, 1),
        probes.all_reduces(1, _SMALL_COLLECTIVES),
        probes.sums(_ELEMENTS, 1),
        probes.products(_SIDE, 1),
        probes.sums(1, _SMALL_OPS),
    ]
    # Taking turns, the trials leave each other cold caches, and a busy moment spoils only one of each.
    rounds = [list(map(_seconds, trials)) for _ in range(_TRIALS)]
    transfer, latency, summing, product, overhead = map(min, zip(*rounds))
    latency, overhead, neighbours = latency / _SMALL_COLLECTIVES, overhead / _SMALL_OPS, neighbours or ranks
    figures = [
        overhead,
        _rate(3 * _ITEM * _ELEMENTS, summing, overhead),
        _rate(2 * _SIDE**3, product, overhead),
        latency,
        _rate(ring_bytes(max(ranks, 2), _ITEM * _ELEMENTS), transfer, latency),
        machine_memory() / neighbours,
        neighbours if ranks % neighbours == 0 else ranks,
    ]
    *rates, memory, devices = probes.agreed(figures)
    op_seconds, memory_bandwidth, flops, latency, bandwidth = (float(f"{rate:.3g}") for rate in rates)
    return Machines(
        ranks // round(devices),
        round(devices),
        flops,
        int(memory),
        memory_bandwidth,
        intra=bandwidth,
        inter=bandwidth,
        intra_latency=latency,
        inter_latency=latency,
        op_seconds=op_seconds,
        overlap=False,
    )


def _rate(amount: float, seconds: float, fixed: float) -> float:
    """On a busy machine, the `fixed` part may have seemed longer than the whole."""
    return amount / max(seconds - fixed, seconds / 2)


def _seconds(trial: Trial) -> float:
    start = time.perf_counter()
    trial()
    return time.perf_counter() - start
