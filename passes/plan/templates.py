"""The ranks' programs, each made once for all ranks that are alike."""

import uuid
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from distir.convert.legalize import PADDLE, legalize
from distir.convert.to_xdsl import write
from distir.errors import CompileError
from distir.formats.pir import format_attribute, to_pir
from distir.graph.nodes import Block, Node, Word, leaves
from distir.layout import DYNAMIC, Mesh

from ..lower.rank import Lowering, meshes_of
from ..timeline import traits_of


class Template:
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
    def _pieces(self) -> tuple[list[str], list[int], list[tuple[Any, str]]]:
        """The text, cut at each attribute that depends on the rank; which gap each odd piece is; and what
        fills each gap."""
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
        pieces = to_pir(write(legalize(Block(block.nodes), PADDLE), names_values=False)).split(mark)
        return pieces, list(map(int, pieces[1::2])), gaps

    def text(self, rank: int) -> str:
        pieces, order, gaps = self._pieces
        each = {find: find(rank) for find in {find for find, _ in gaps}}
        filled = [format_attribute(each[find][key]) for find, key in gaps]
        pieces = pieces.copy()
        pieces[1::2] = map(filled.__getitem__, order)
        return "".join(pieces)


class Templates:
    """The template of each rank of a boxed program, made on demand."""

    def __init__(self, boxed: Block) -> None:
        self.boxed, self.meshes = boxed, meshes_of(boxed)
        self._made: dict[tuple[Hashable, ...], Template] = {}

    @cached_property
    def _traits(self) -> dict[int, tuple[Hashable, ...]]:
        return traits_of(self.boxed.walk(), self.meshes)

    @cached_property
    def _positions(self) -> dict[Mesh | None, list[int]]:
        """The nodes that each mesh has a part in. Those under None concern every rank."""
        positions: dict[Mesh | None, list[int]] = {}
        for at, node in enumerate(self.boxed.nodes):
            values = leaves([*node.operands, *node.results])
            meshes = {node.mesh, *(value.layout.mesh for value in values if value.layout)} - {None}
            # Lowering follows dynamic sizes through the other stages too.
            is_general = node.blocks or not meshes or any(DYNAMIC in value.shape for value in values)
            for mesh in {None} if is_general else meshes:
                positions.setdefault(mesh, []).append(at)
        return positions

    def of(self, rank: int) -> Template:
        if rank not in self._traits:
            raise CompileError(f"rank {rank} is on none of the program's meshes")
        if (key := self._traits[rank]) not in self._made:
            self._made[key] = Template(self._part([each for each in key if isinstance(each, Mesh)]), rank)
        return self._made[key]

    def _part(self, meshes: Sequence[Mesh]) -> Block:
        """The program less other stages' nodes, with which all stages together would take quadratic time."""
        if len(meshes) == len(self.meshes):
            return self.boxed
        positions = sorted({at for mesh in (None, *meshes) for at in self._positions.get(mesh, ())})
        return replace(self.boxed, nodes=[self.boxed.nodes[at] for at in positions])
