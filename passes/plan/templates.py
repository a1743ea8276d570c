"""The ranks' programs, each made once for all ranks that are alike."""

import re
import uuid
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from distir.convert.legalize import PADDLE, legalize
from distir.convert.to_xdsl import write
from distir.errors import CompileError
from distir.formats.pir import format_attribute, to_pir
from distir.graph.nodes import Block, Word, leaves
from distir.layout import DYNAMIC, Mesh

from ..lower.rank import Lowering, StepAttrs, meshes_of
from ..timeline import traits_of

_NAMING_RANKS = ("group", "peer", "root")
"""The attributes of `comm` ops that list ranks. No target's spelling of an op depends on them."""
_MOST_STENCILS = 64

_Attrs = Mapping[StepAttrs, Mapping[str, Any]]
"""Attributes for the nodes that depend on the rank, under the function that gives each node's."""


class _Stencil:
    """A text with gaps. The odd `pieces` number the `gaps`, each of which is an attribute of some nodes."""

    def __init__(
        self, pieces: list[str], gaps: list[tuple[StepAttrs, str]], spell: Callable[[Any], str]
    ) -> None:
        self._pieces, self._order, self._gaps, self._spell = pieces, list(map(int, pieces[1::2])), gaps, spell

    def filled(self, attrs: _Attrs) -> str:
        texts, pieces = [self._spell(attrs[find][key]) for find, key in self._gaps], self._pieces.copy()
        pieces[1::2] = map(texts.__getitem__, self._order)
        return "".join(pieces)


class Template:
    """The program of ranks that differ only in groups and offsets."""

    def __init__(self, boxed: Block, rank: int) -> None:
        self._lowering = Lowering(boxed, rank)
        self._finders = list(dict.fromkeys(self._lowering.by_rank.values()))
        self._mlir_stencils: dict[Hashable, _Stencil] = {}

    def graph(self, rank: int) -> Block:
        return self._with(self._lowering.program, self._attrs(rank))

    def pir_text(self, rank: int) -> str:
        return self._pir_stencil.filled(self._attrs(rank))

    def mlir_text(self, rank: int, target: str) -> str:
        """A slice's offsets shape its upstream ops, so only ranks that agree in those share a text."""
        attrs = self._attrs(rank)
        key = tuple(
            value for each in attrs.values() for name, value in each.items() if name not in _NAMING_RANKS
        )
        if (stencil := self._mlir_stencils.get(key)) is None:
            stencil = self._mlir_stencil(attrs, target)
            if len(self._mlir_stencils) < _MOST_STENCILS:
                self._mlir_stencils[key] = stencil
        return stencil.filled(attrs)

    def _attrs(self, rank: int) -> _Attrs:
        return {find: find(rank) for find in self._finders}

    def _with(self, block: Block, attrs: _Attrs) -> Block:
        by_rank, nodes = self._lowering.by_rank, list(block.nodes)
        for at, node in enumerate(nodes):
            if node.blocks:
                nodes[at] = replace(node, blocks=[self._with(inner, attrs) for inner in node.blocks])
            elif node in by_rank:
                nodes[at] = node.copy()
                nodes[at].attrs = attrs[by_rank[node]]
        return replace(block, nodes=nodes)

    @cached_property
    def _pir_stencil(self) -> _Stencil:
        mark, blanks = uuid.uuid4().hex, {find: dict[str, Word]() for find in self._finders}
        gaps = [(find, key) for find, each in self._attrs(self._lowering.rank).items() for key in each]
        for at, (find, key) in enumerate(gaps):
            blanks[find][key] = Word(f"{mark}{at}{mark}")
        program = legalize(Block(self._with(self._lowering.program, blanks).nodes), PADDLE)
        return _Stencil(to_pir(write(program, names_values=False)).split(mark), gaps, format_attribute)

    def _mlir_stencil(self, attrs: _Attrs, target: str) -> _Stencil:
        from distir.formats.mlir import to_mlir

        # These attributes must be integers, so a gap is marked by a long number that ends in its own.
        mark, blanks = 10**11 + uuid.uuid4().int % 10**11, {find: dict(each) for find, each in attrs.items()}
        gaps = [(find, key) for find, each in attrs.items() for key in _NAMING_RANKS if key in each]
        for at, (find, key) in enumerate(gaps):
            number = int(f"{mark}{at:07}")
            blanks[find][key] = (number,) if isinstance(attrs[find][key], tuple) else number
        text = to_mlir(write(legalize(self._with(self._lowering.program, blanks), target)))
        return _Stencil(re.split(rf"{mark}(\d{{7}})", text), gaps, _listed)


def _listed(ranks: int | tuple[int, ...]) -> str:
    return ", ".join(map(str, ranks)) if isinstance(ranks, tuple) else str(ranks)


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
