"""A cluster of like machines, in a few figures."""

import math
from dataclasses import dataclass
from typing import Any

from distir.errors import LayoutError
from distir.limits import MAX_RANKS
from distir.planning.cost import CostModel

_MAY_BE_ZERO = ("intra_latency", "inter_latency", "op_seconds")


@dataclass(frozen=True)
class Machines:
    """So many machines of so many devices each. A figure that is None is left to the cost model.

    The other figures are one device's. `intra` and `inter` are its bytes a second within its machine and
    to other machines. With `overlap`, it can work while its traffic is under way.
    """

    machines: int = 1
    devices: int = 1
    flops: float | None = None
    memory: float | None = None
    memory_bandwidth: float | None = None
    intra: float | None = None
    inter: float | None = None
    intra_latency: float | None = None
    inter_latency: float | None = None
    op_seconds: float | None = None
    overlap: bool = True

    def __post_init__(self) -> None:
        for name, figure in vars(self).items():
            if figure is None or name == "overlap" or (figure == 0 and name in _MAY_BE_ZERO):
                continue
            if not 0 < figure < math.inf:
                least = "zero or more" if name in _MAY_BE_ZERO else "above zero"
                raise LayoutError(f"{name} must be a finite number, {least}, not {figure!r:.40}")
        if self.size > MAX_RANKS:
            raise LayoutError(f"a cluster has at most {MAX_RANKS} devices, not {self.size!r:.40}")

    @property
    def size(self) -> int:
        return self.machines * self.devices

    def flat(self) -> CostModel:
        """These figures as a model in which every link is like the slowest, and no memory is bounded."""
        is_one = self.machines == 1
        figures = {
            "latency": self.intra_latency if is_one else self.inter_latency,
            "bandwidth": self.intra if is_one else self.inter,
            "flops": self.flops,
            "memory_bandwidth": self.memory_bandwidth,
            "op_seconds": self.op_seconds,
        }
        stated: dict[str, Any] = {name: figure for name, figure in figures.items() if figure is not None}
        return CostModel(**stated, overlap=self.overlap)
