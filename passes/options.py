"""Options that several passes and commands share."""

import re
from abc import ABC
from dataclasses import dataclass

from xdsl.passes import ModulePass

from distir.errors import FormatError
from distir.planning.cost import CostModel

_DEFAULT = CostModel()


@dataclass(frozen=True)
class CostedPass(ModulePass, ABC):
    latency: float | int | str = _DEFAULT.latency
    bandwidth: float | int | str = _DEFAULT.bandwidth
    flops: float | int | str = _DEFAULT.flops

    def cost(self) -> CostModel:
        try:  # xDSL takes `1e9` for a string
            return CostModel(float(self.latency), float(self.bandwidth), float(self.flops))
        except ValueError as error:
            raise FormatError(f"{self.name} needs numbers for its costs: {error}") from None


def parse_bytes(size: str | float) -> int:
    """`300MB` is 300e6 bytes and `300MiB` is 300 * 2**20."""
    found = re.fullmatch(r"\s*(\d+\.?\d*(?:e\+?\d{1,2})?)\s*(?:([kmgt])(i?))?b?\s*", str(size), re.IGNORECASE)
    if not found:
        raise FormatError(f"{size!r} is not a size such as 300MB or 16GiB")
    power = " kmgt".index((found[2] or " ").lower())
    return round(float(found[1]) * float((1024 if found[3] else 1000) ** power))
