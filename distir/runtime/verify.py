"""Checks across ranks, without running anything, that collectives match and cannot deadlock."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from distir.errors import Location
from distir.graph.nodes import IF, Block, Node, leaves
from distir.runtime.collectives import group_of
from distir.runtime.rendezvous import mismatch, run_together

PAIRWISE = "comm.send/recv"
_SHARED_ATTRS = (
    "reduce", "root", "parts", "gather_dims", "dims", "picks", "shape", "dtype", "source_mesh", "source_ids",
    "source_dims", "target_mesh", "target_ids", "target_dims", "pending", "target_pending",
)  # fmt: skip


class Meeting(NamedTuple):
    """A comm op as one rank sees it. `terms` says everything that the members must agree on."""

    group: tuple[int, ...]
    terms: str
    location: Location | None


def _terms(node: Node) -> str:
    operands, results = leaves(node.operands), leaves(node.results)
    name = PAIRWISE if node.name in ("comm.send", "comm.recv") else node.name
    if name == "comm.all_to_all":  # its shapes differ from rank to rank
        tensors = [value.dtype for value in operands]
    elif name == "comm.exchange":  # its attributes say it all
        tensors = []
    else:
        tensors = [
            str(value.tensor)
            for value in (operands if name == "comm.reduce_scatter" else results or operands)
        ]
    attrs = [f"{key}={node.attrs[key]}" for key in _SHARED_ATTRS if key in node.attrs]
    return f"{name}({', '.join([*tensors, *attrs])})"


def meetings(block: Block, rank: int, within: str = "") -> Iterator[Meeting]:
    """A rank's comm ops in order.

    All ranks take the same branch and loop equally often, so each body counts once, and an op matches
    only one that is nested in the same way.
    """
    for node in block.nodes:
        if node.name.startswith("comm."):
            yield Meeting(group_of(node, rank), _terms(node) + within, node.location)
        for index, inner in enumerate(node.blocks):
            part = ("the then-branch", "the else-branch")[index] if node.name == IF else "the body"
            yield from meetings(inner, rank, f" in {part} of {node.name}{within}")


def _describe(meeting: Meeting) -> tuple[str, Location | None]:
    return f"{meeting.terms} over {list(meeting.group)}", meeting.location


def _meet(members: list[Meeting]) -> list[None]:
    first = members[0]
    for rank, other in zip(first.group, members):
        if other.terms != first.terms:
            raise mismatch((first.group[0], rank), (_describe(first), _describe(other)))
    return [None] * len(members)


def verify_meetings(ranks: Mapping[int, Sequence[Meeting]]) -> None:
    """Raise a `RunError` unless the ranks' collectives match, even when every send blocks."""
    run_together({rank: (meeting for meeting in own) for rank, own in ranks.items()}, _meet, _describe)
