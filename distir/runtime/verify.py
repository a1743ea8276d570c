"""Checks across ranks, without running anything, that collectives match and cannot deadlock."""

from collections.abc import Generator, Mapping, Sequence
from typing import Any, NamedTuple

from distir.dialects.comm import attribute_names
from distir.errors import Location
from distir.graph.nodes import ASYNC, WAIT, Block, Node, Value, leaves
from distir.graph.phases import unrolled
from distir.runtime.collectives import group_of
from distir.runtime.rendezvous import Flight, Wait, mismatch, run_together, single

PAIRWISE = "comm.send/recv"


class CommSite(NamedTuple):
    """A comm op as one rank sees it. `terms` says everything that the members must agree on."""

    group: tuple[int, ...]
    terms: str
    location: Location | None
    is_async: bool = False
    waits_for: int | None = None
    """Where this is a wait, how many of the rank's sites back its start is."""


def _terms(node: Node) -> str:
    operands, results = leaves(node.operands), leaves(node.results)
    name = PAIRWISE if node.name in ("comm.send", "comm.recv") else node.name
    if name == "comm.all_to_all_v":  # each member has counts of its own
        return f"{name}(rows of {operands[0].dtype}{list(operands[0].shape[1:])})"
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
    # Only a send and its receive may differ in that.
    attrs += [ASYNC] if node.attrs.get(ASYNC) and name != PAIRWISE else []
    return f"{name}({', '.join([*tensors, *attrs])})"


def comm_sites(block: Block, rank: int, within: str = "") -> list[CommSite]:
    """A rank's comm ops in order, with those of a loop over micro-batches once for each trip.

    All ranks take the same branch and loop equally often, so any other body counts once, and an op matches
    only one that is nested in the same way.
    """
    sites, starts = list[CommSite](), dict[Value, int]()
    for node in unrolled(block).nodes:
        if node.name == WAIT:
            for at in dict.fromkeys(starts[value] for value in leaves(node.operands) if value in starts):
                sites.append(sites[at]._replace(waits_for=len(sites) - at))
        elif node.name.startswith("comm."):
            if is_async := bool(node.attrs.get(ASYNC)):
                starts.update(dict.fromkeys(leaves(node.results), len(sites)))
            sites.append(CommSite(group_of(node, rank), _terms(node) + within, node.location, is_async))
        for index, inner in enumerate(node.blocks):
            part = ("the then-branch", "the else-branch")[index] if len(node.blocks) == 2 else "the body"
            sites += comm_sites(inner, rank, f" in {part} of {node.name}{within}")
    return sites


def _describe(site: CommSite) -> tuple[str, Location | None]:
    return f"{site.terms} over {list(site.group)}", site.location


def _match(members: list[CommSite]) -> list[None]:
    first = members[0]
    for rank, other in zip(first.group, members):
        if other.terms != first.terms:
            raise mismatch((first.group[0], rank), (_describe(first), _describe(other)))
    return [None] * len(members)


def _talk(sites: Sequence[CommSite]) -> Generator[CommSite | Flight[CommSite] | Wait[CommSite], Any, None]:
    flights: dict[int, Flight[CommSite]] = {}
    for at, site in enumerate(sites):
        if site.waits_for is not None:
            yield Wait(flights[at - site.waits_for])
        else:
            yield flights.setdefault(at, Flight(single(site))) if site.is_async else site


def verify_comm_sites(ranks: Mapping[int, Sequence[CommSite]]) -> None:
    """Raise a `RunError` unless the ranks' collectives match and cannot deadlock.

    An async start never blocks. Its wait, like any other comm op, blocks until all members have started.
    """
    run_together({rank: _talk(own) for rank, own in ranks.items()}, _match, _describe)
