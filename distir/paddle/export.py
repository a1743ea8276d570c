"""`distir.to_paddle`, and the folder that `distir partition --format paddle` writes."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

from distir.arguments import as_integer, unexpected
from distir.convert.comm_legalize import COMM_TARGETS, legalize_comm
from distir.convert.legalize import PRIM
from distir.errors import CompileError
from distir.formats.paddle.rank_programs import GROUPS, Groups, format_groups, ring_of, to_ring_op
from distir.graph.nodes import DATA, FETCH, Block, Node, Value, Word, leaves, port
from distir.graph.phases import unrolled
from distir.paddle.blocking import blocking
from distir.paddle.json_writer import to_json
from distir.paddle.launcher import require_one_group, shard_name, startup_file
from distir.paddle.spellings import spelt
from distir.passes import Plan
from distir.runtime.folder.files import write_folder
from distir.runtime.paddle.executor import load_program, verify
from distir.runtime.program import parameter_names
from distir.runtime.verify import comm_sites, verify_comm_sites
from distir.support import paused_gc

DEVICES = {"gpu": "paddle-nccl", "cpu": "paddle-gloo"}
"""The target of `comm-legalize` for each device."""
FIRST_RING = 1000
"""Paddle numbers its own groups from 0."""
_LAUNCHER = b'''"""Runs this folder. Start it with `python -m paddle.distributed.launch`."""

from pathlib import Path

from distir.paddle.launcher import main

main(Path(__file__).parent)
'''


@dataclass(frozen=True)
class RankProgram:
    """One rank's part for Paddle. Feed `startup` the rank's shard of each parameter once, then run `main`."""

    main_json: str
    startup_json: str
    groups: Groups
    """The ascending ranks of every `ring_id` of the plan."""

    @cached_property
    def main(self) -> Any:
        return load_program(self.main_json)

    @cached_property
    def startup(self) -> Any:
        return load_program(self.startup_json)


class PaddlePlan:
    """A plan as Paddle's programs, in the form in which `write_folder` takes one."""

    syntax = "json"

    def __init__(self, plan: Plan, device: str) -> None:
        if not isinstance(plan, Plan):
            raise CompileError(f"expected a plan, as distir.partition gives, not a {type(plan).__name__}")
        if not isinstance(device, str) or device not in DEVICES:
            raise unexpected(f"one of {', '.join(DEVICES)} for the device", device, CompileError)
        self.manifest, self.source = plan.manifest, plan.source
        self._persistent = {*parameter_names(plan.source), *plan.manifest.state}
        with paused_gc():
            graphs = blocking({rank: unrolled(plan.graph(rank, PRIM)) for rank in plan.ranks})
            target = COMM_TARGETS[DEVICES[device]]
            self._graphs = {rank: legalize_comm(graph, rank, target) for rank, graph in graphs.items()}
        verify_comm_sites({rank: list(comm_sites(graph, rank)) for rank, graph in self._graphs.items()})
        rings = {rank: _rings(graph, rank) for rank, graph in self._graphs.items()}
        self.groups = dict(enumerate(sorted(set().union(*rings.values())), FIRST_RING))
        if device == "cpu":
            require_one_group(self.groups)
        self._ring_ids = {ranks: ring_id for ring_id, ranks in self.groups.items()}

    def graph(self, rank: int) -> Block:
        """One rank's program in Paddle's ops."""
        if rank not in self._graphs:
            raise CompileError(f"rank {rank} is on none of the program's meshes")
        return spelt(self._with_rings(self._graphs[rank], rank))

    def text(self, rank: int) -> str:
        """The JSON of a rank's main program, which Paddle has verified."""
        with paused_gc():
            text = to_json(self.graph(rank), self._persistent)
        try:
            verify(text)
        except ValueError as error:
            raise CompileError(f"the program of rank {rank} is not valid: {error}") from None
        return text

    def startup(self, rank: int) -> str:
        """The JSON of the program that makes parameters of the shards that it is fed."""
        nodes = []
        for name, node in self._graphs[rank].inputs().items():
            if name in self._persistent:
                fed, held = Value(port(node).tensor), Value(port(node).tensor)
                nodes.append(Node(DATA, [], [fed], {"name": shard_name(name)}))
                nodes += [Node("pd_op.assign", [fed], [held], {}), Node(FETCH, [held], [], {"name": name})]
        return to_json(Block(nodes), (), sets_parameters=True)

    def _with_rings(self, block: Block, rank: int) -> Block:
        nodes = []
        for node in block.nodes:
            if node.name == "comm.broadcast" and not node.operands:
                tensor = leaves(node.results)[0].tensor
                attrs = {"shape": tensor.shape, "value": 0, "dtype": Word(tensor.dtype)}
                nodes.append(Node("prim.full", [], [room := Value(tensor._replace(value=None))], attrs))
                node = replace(node, operands=[room])
            if node.name.startswith("comm."):
                node = to_ring_op(node, self._ring_ids[ranks := ring_of(node, rank)], ranks)
            nodes.append(replace(node, blocks=[self._with_rings(inner, rank) for inner in node.blocks]))
        return replace(block, nodes=nodes)


def _rings(graph: Block, rank: int) -> set[tuple[int, ...]]:
    return {ring_of(node, rank) for node in graph.walk() if node.name.startswith("comm.")}


_PREPARED = WeakKeyDictionary[Plan, dict[str, PaddlePlan]]()


def to_paddle(plan: Plan, rank: int, *, device: str = "gpu") -> RankProgram:
    """One rank's programs, of Paddle's own ops and collectives.

    For the device "cpu" they keep to the few collectives that Paddle has on gloo.
    """
    rank = as_integer(rank, "a rank", CompileError)
    if not isinstance(plan, Plan) or not isinstance(device, str) or device not in _PREPARED.get(plan, ()):
        made = PaddlePlan(plan, device)
        _PREPARED.setdefault(plan, {})[device] = made
    prepared = _PREPARED[plan][device]
    return RankProgram(prepared.text(rank), prepared.startup(rank), prepared.groups)


def write_paddle_folder(
    plan: Plan,
    path: str | os.PathLike[str],
    ranks: Iterable[int] | None = None,
    *,
    device: str = "gpu",
    extra: Mapping[str, bytes] = {},
    **options: Any,
) -> None:
    """As `write_folder`, but with Paddle's programs, the table of groups and the launcher."""
    prepared = PaddlePlan(plan, device)
    files = {startup_file(rank): prepared.startup(rank).encode() for rank in plan.ranks}
    files |= {GROUPS: format_groups(prepared.groups, device).encode(), "launch.py": _LAUNCHER}
    write_folder(prepared, path, ranks, extra={**extra, **files}, **options)
