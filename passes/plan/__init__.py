"""A partitioned program: every rank's part, made on demand and once for all ranks that are alike."""

import uuid
from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from distir.arguments import as_integer
from distir.convert.legalize import PADDLE, default_target, legalize
from distir.convert.to_xdsl import write
from distir.errors import CompileError
from distir.formats.pir import format_attribute, to_pir
from distir.graph.nodes import UPSTREAM_DIALECTS, Block, Node, Word, leaves, port
from distir.layout import Mesh, Tensor
from distir.planning.cost import CostModel
from distir.runtime.manifest import Manifest, Port
from distir.support import paused_gc

from ..box import box, layout_of
from ..fuse import fuse
from ..lower.rank import Lowering, meshes_of, ranks_of
from ..lower.work import Work
from .report import Load, Report, traffic_of


class _Template:
    """The program of ranks that differ only in groups and offsets."""

    def __init__(self, boxed: Block, rank: int) -> None:
        self.lowering = Lowering(boxed, rank)

    def _with(self, block: Block, attrs: Mapping[Node, Mapping[str, Any]]) -> Block:
        nodes = [
            replace(node, blocks=[self._with(inner, attrs) for inner in node.blocks])
            if node.blocks
            else replace(node, attrs=attrs[node])
            if node in attrs
            else node
            for node in block.nodes
        ]
        return replace(block, nodes=nodes)

    def graph(self, rank: int) -> Block:
        by_rank = self.lowering.by_rank
        each = {find: find(rank) for find in set(by_rank.values())}
        return self._with(self.lowering.program, {node: each[find] for node, find in by_rank.items()})

    @cached_property
    def _pieces(self) -> tuple[list[str], list[tuple[Any, str]]]:
        """The text, cut at each attribute that depends on the rank: odd pieces number the gaps."""
        mark, gaps, blanks = uuid.uuid4().hex, list[tuple[Any, str]](), dict[Any, Mapping[str, Any]]()
        for node, find in self.lowering.by_rank.items():
            if find not in blanks:
                blanks[find] = {
                    key: Word(f"{mark}{at}{mark}") for at, key in enumerate(node.attrs, len(gaps))
                }
                gaps += [(find, key) for key in node.attrs]
        block = self._with(
            self.lowering.program, {node: blanks[find] for node, find in self.lowering.by_rank.items()}
        )
        return to_pir(write(legalize(Block(block.nodes), PADDLE), names_values=False)).split(mark), gaps

    def text(self, rank: int) -> str:
        pieces, gaps = self._pieces
        each = {find: find(rank) for find in {find for find, _ in gaps}}
        filled = [format_attribute(each[find][key]) for find, key in gaps]
        return "".join([filled[int(piece)] if at % 2 else piece for at, piece in enumerate(pieces)])

    @cached_property
    def work(self) -> Work:
        return Work(self.lowering.program, self.lowering.by_rank)


class Plan:
    """A partitioned program. `source` is its canonical form, and `propagated` and `boxed` its stages."""

    def __init__(
        self,
        source: Block,
        propagated: Block,
        cost: CostModel,
        fallbacks: Mapping[str, Node],
        *,
        keep: bool = False,
    ) -> None:
        self.source, self.propagated, self.cost, self.fallbacks = source, propagated, cost, fallbacks
        self.keep = keep
        self._templates: dict[tuple[Hashable, ...], _Template] = {}

    @cached_property
    def boxed(self) -> Block:
        with paused_gc():
            return fuse(box(self.propagated, self.cost))

    @cached_property
    def _meshes(self) -> list[Mesh]:
        return meshes_of(self.boxed)

    @cached_property
    def _traits(self) -> list[Mapping[int, Hashable]]:
        """What tells ranks apart: the meshes that they are on, and their uneven shards."""
        traits: list[Mapping[int, Hashable]] = [dict.fromkeys(mesh.ids, True) for mesh in self._meshes]
        values = {(v.tensor.shape, v.layout) for node in self.boxed.walk() for v in leaves(node.results)}
        for shape, layout in values:
            if layout and not layout.is_even(shape):
                starts, stops = layout.boxes(tuple(max(n, 0) for n in shape))
                traits.append(dict(zip(layout.mesh.ids, map(tuple, (stops - starts).tolist()))))
        return traits

    @cached_property
    def ranks(self) -> tuple[int, ...]:
        return ranks_of(self._meshes)

    def _template(self, rank: int) -> _Template:
        key = tuple([trait.get(rank) for trait in self._traits])
        if key not in self._templates:
            if not any(rank in trait for trait in self._traits):
                raise CompileError(f"rank {rank} is on none of the program's meshes")
            self._templates[key] = _Template(self.boxed, rank)
        return self._templates[key]

    @cached_property
    def _target(self) -> str:
        return default_target(self.boxed)

    @cached_property
    def syntax(self) -> str:
        """The syntax of `text`: "mlir" for a function of upstream ops, which pir cannot hold, or else
        "pir"."""
        is_upstream = any(node.name.startswith(UPSTREAM_DIALECTS) for node in self.source.walk())
        return "mlir" if self.source.function and is_upstream else "pir"

    def graph(self, rank: int, target: str | None = None) -> Block:
        """One rank's program, as the runtime takes it."""
        rank = as_integer(rank, "a rank", CompileError)
        with paused_gc():
            return legalize(self._template(rank).graph(rank), self._target if target is None else target)

    def program(self, rank: int, target: str | None = None) -> ModuleOp:
        """A new module that holds one rank's program. `target` is as for `dist-lower`."""
        return write(self.graph(rank, target))

    def text(self, rank: int) -> str:
        """One rank's program as text."""
        rank = as_integer(rank, "a rank", CompileError)
        if self.syntax == "mlir":
            from distir.formats.mlir import to_mlir

            return to_mlir(self.program(rank))
        with paused_gc():
            return self._template(rank).text(rank)

    @cached_property
    def loads(self) -> dict[int, Load]:
        """Each rank's work, traffic and peak memory."""
        loads = {}
        with paused_gc():
            rates: dict[int, float] = {}
            for mesh in self._meshes:
                rates |= dict.fromkeys(mesh.ids, self.cost.rate(mesh))
            traffic = traffic_of(self.boxed, self.ranks, self.cost)
            for rank, (count, received, sent, seconds) in zip(self.ranks, traffic):
                work = self._template(rank).work
                seconds += work.seconds(self.cost, rates[rank])
                loads[rank] = Load(count, received, sent, work.flops, work.peak_bytes, seconds)
        return loads

    @cached_property
    def report(self) -> Report:
        return Report.of(self.loads, list(self.fallbacks))

    @cached_property
    def manifest(self) -> Manifest:
        def ports(nodes: Mapping[str, Node]) -> dict[str, Port]:
            values = {name: (port(node), node) for name, node in nodes.items()}
            return {
                name: Port(Tensor(v.shape, v.dtype), layout_of(v, node)) for name, (v, node) in values.items()
            }

        program = self.propagated
        return Manifest(self.ranks, ports(program.inputs()), ports(program.outputs()), ports(program.state()))
