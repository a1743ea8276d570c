"""Checks across ranks, without running anything, that collectives match and cannot deadlock."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from distir.dialects.comm import attribute_names
from distir.errors import Location
from distir.graph.nodes import Block, Node, leaves
from distir.runtime.collectives import group_of
from distir.runtime.rendezvous import mismatch, run_together

PAIRWISE = "comm.send/recv"


class CommSite(NamedTuple):
    """A comm op as one rank sees it. `terms` says everything that the members must agree on."""

    group: tuple[int, ...]
    terms: str
    location: Location | None


def _terms(node: Node) -> str:
    operands, results = leaves(node.operands), leaves(node.results)
    name = PAIRWISE if node.name in ("comm.send", "comm.recv") else node.name
    if name == "comm.all_to_all":  # its shapes differ from rank to rank
        tensors = [value.dtype for value in operands]
    elif name == "comm.splice":  # only the number of rows does
        dim = node.attrs.get("dim")
        tensors = [f"{v.dtype}{[n for at, n in enumerate(v.shape) if at != dim]}" for v in results]
    elif name == "comm.exchange":  # its attributes say it all
        tensors = []
    else:
        tensors = [
            str(value.tensor)
            for value in (operands if name == "comm.reduce_scatter" else results or operands)
        ]
    shared = (key for key in attribute_names(node.name) if key not in ("group", "peer") and key in node.attrs)
    attrs = [f"{key}={node.attrs[key]}" for key in shared]
    return f"{name}({', '.join([*tensors, *attrs])})"


def comm_sites(block: Block, rank: int, within: str = "") -> Iterator[CommSite]:
    """A rank's comm ops in order.

    All ranks take the same branch and loop equally often, so each body counts once, and an op matches
    only one that is nested in the same way.
    """
    for node in block.nodes:
        if node.name.startswith("comm."):
            yield CommSite(group_of(node, rank), _terms(node) + within, node.location)
        for index, inner in enumerate(node.blocks):
            part = ("the then-branch", "the else-branch")[index] if len(node.blocks) == 2 else "the body"
            yield from comm_sites(inner, rank, f" in {part} of {node.name}{within}")


def _describe(site: CommSite) -> tuple[str, Location | None]:
    return f"{site.terms} over {list(site.group)}", site.location


def _match(members: list[CommSite]) -> list[None]:
    first = members[0]
    for rank, other in zip(first.group, members):
        if other.terms != first.terms:
            raise mismatch((first.group[0], rank), (_describe(first), _describe(other)))
    return [None] * len(members)


def verify_comm_sites(ranks: Mapping[int, Sequence[CommSite]]) -> None:
    """Raise a `RunError` unless the ranks' collectives match, even when every send blocks."""
    run_together({rank: (site for site in own) for rank, own in ranks.items()}, _match, _describe)
