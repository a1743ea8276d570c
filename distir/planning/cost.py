"""The one model that prices work and traffic."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple, Protocol

from distir.errors import CompileError
from distir.layout import Mesh

FIGURES = ("latency", "bandwidth", "flops", "memory_bandwidth", "op_seconds")
"""The numbers of a `CostModel`."""


class Channel(NamedTuple):
    """The speed of the links that a collective uses: a latency in seconds, and bytes a second."""

    latency: float
    bandwidth: float

    def seconds(self, collectives: Any, received: Any) -> Any:
        """The time of so many collectives that bring a rank so many bytes. Both may be arrays."""
        return collectives * self.latency + received / self.bandwidth


def ring_bytes(members: Any, size: Any) -> Any:
    """The bytes that each member receives, and sends, in a ring all-reduce of `size` bytes."""
    return -(-2 * (members - 1) * size // members)


class Network(Protocol):
    """What the cost model asks of a cluster. It must be hashable."""

    def link(self, mesh: Mesh, axes: tuple[int, ...], /) -> Channel: ...

    def between(self, source: Mesh, target: Mesh, paired: bool = False, /) -> Channel: ...

    def flops(self, mesh: Mesh, /) -> float: ...

    def memory(self, mesh: Mesh, /) -> float | None: ...

    def refine(self, mesh: Mesh, /) -> tuple[Mesh, tuple[tuple[int, ...], ...]] | None: ...


@dataclass(frozen=True)
class CostModel:
    """seconds = work / flops + bytes received / bandwidth + collectives * latency, on the busiest rank.

    A `topology` replaces the three flat figures by those of its links and devices. With a
    `memory_bandwidth`, an op takes at least the time to read its operands and write its results. With
    `overlap`, a rank can work while its traffic is under way. Every op takes `op_seconds` besides.
    """

    latency: float = 5e-6
    bandwidth: float = 100e9
    flops: float = 100e12
    topology: Network | None = None
    memory_bandwidth: float | None = None
    overlap: bool = False
    op_seconds: float = 0.0

    def __post_init__(self) -> None:
        for name in FIGURES:
            figure, may_be_zero = getattr(self, name), name in ("latency", "op_seconds")
            if figure is None and name == "memory_bandwidth":
                continue
            is_number = isinstance(figure, Real) and math.isfinite(figure)
            if not is_number or figure < 0 or (figure == 0 and not may_be_zero):
                least = "zero or more" if may_be_zero else "above zero"
                raise CompileError(f"{name} must be a finite number, {least}, not {figure!r}")

    def link(self, mesh: Mesh, axes: Sequence[int]) -> Channel:
        """The link of the slowest group along `axes`."""
        if self.topology is None:
            return Channel(self.latency, self.bandwidth)
        return self.topology.link(mesh, tuple(axes))

    def between(self, source: Mesh, target: Mesh, paired: bool = False) -> Channel:
        """The slowest link from one mesh to another; if `paired`, from a rank to the one in its position."""
        if self.topology is None:
            return Channel(self.latency, self.bandwidth)
        return self.topology.between(source, target, paired)

    def rate(self, mesh: Mesh) -> float:
        """The flops of the slowest device."""
        return self.flops if self.topology is None else self.topology.flops(mesh)

    def work_seconds(self, rate: float, flops: float, touched: float) -> float:
        """The time of an op on a device that does `rate` flops, if it reads and writes `touched` bytes."""
        busy = max(flops / rate, touched / self.memory_bandwidth if self.memory_bandwidth else 0.0)
        return busy + self.op_seconds if flops or touched else 0.0
