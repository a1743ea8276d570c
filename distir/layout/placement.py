"""What one mesh axis does to a tensor."""

from dataclasses import dataclass

from distir.arguments import as_integer
from distir.errors import LayoutError

REDUCTIONS = ("sum", "max", "min", "prod", "avg", "any", "all")
"""In the order of Paddle's numbering."""
IDENTITIES = {"sum": 0, "prod": 1}
"""Other reductions give back a value that every rank holds."""


@dataclass(frozen=True)
class Shard:
    """The placement in which each rank along a mesh axis holds one chunk of the dimension `dim`."""

    dim: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "dim", as_integer(self.dim, "the dimension to split", LayoutError))

    def __str__(self) -> str:
        return f"S[{self.dim}]"


@dataclass(frozen=True)
class Replicate:
    """The placement in which all ranks along a mesh axis hold the same data."""

    def __str__(self) -> str:
        return "R"


@dataclass(frozen=True)
class Partial:
    """The placement in which each rank along a mesh axis holds one term of a pending reduction."""

    reduction: str = "sum"

    def __post_init__(self) -> None:
        if not isinstance(self.reduction, str) or self.reduction not in REDUCTIONS:
            raise LayoutError(f"unknown reduction {self.reduction!r}: use one of {', '.join(REDUCTIONS)}")

    def __str__(self) -> str:
        return "P" if self.reduction == "sum" else f"P({self.reduction})"


Placement = Shard | Replicate | Partial
