"""What goes into and comes out of a partitioned program, and how it lies on the ranks."""

from dataclasses import dataclass, field
from typing import NamedTuple

from distir.layout import Layout, Tensor


class Port(NamedTuple):
    """An input or an output: its global type, and its layout, which may be partial."""

    tensor: Tensor
    layout: Layout


@dataclass(frozen=True)
class Manifest:
    """A program's ranks, inputs and outputs.

    `state` holds the final value of each input that the program overwrites, under the input's name.
    """

    ranks: tuple[int, ...]
    inputs: dict[str, Port]
    outputs: dict[str, Port]
    state: dict[str, Port] = field(default_factory=dict)
