"""The attributes of xDSL ops as Python values."""

from collections.abc import Mapping
from typing import Any

from xdsl.ir import Operation

from distir.convert.cut_numbers import has_cut_numbers
from distir.convert.upstream.attributes import derived_attributes
from distir.dialects.attributes import DEFAULT_MESH, OP_MESH, REPLICATED_ON, SHARDING_RULE, value_of
from distir.dialects.naming import locate
from distir.errors import CompileError
from distir.graph.nodes import Block
from distir.layout import Mesh
from distir.ops.entry import UNMODELLED

_NOT_THE_OPS_OWN = frozenset(
    {"op_name__", "op_dist_attr", SHARDING_RULE, DEFAULT_MESH, OP_MESH, REPLICATED_ON}
)


def as_mesh_attribute(value: Any, name: str, op: Operation | None = None) -> Mesh | None:
    """The value of an attribute that must be a mesh, if it is there."""
    if value is not None and not isinstance(value, Mesh):
        raise CompileError(f"the attribute {name} must be a mesh", locate(op) if op else None)
    return value


class OpAttributes:
    """Converts the attributes of a program's ops. Ops that have the same share one mapping, by whose
    identity the passes recognize them."""

    def __init__(self, program: Block) -> None:
        self._program = program
        self._converted: dict[tuple[Any, ...], tuple[Mapping[str, Any], Mesh | None]] = {}
        self._derived: dict[tuple[Any, ...], Mapping[str, Any]] = {}
        self.any_rounded = False
        """Whether any number so far may have lost digits in pir text."""

    def of(self, op: Operation) -> tuple[Mapping[str, Any], Mesh | None]:
        """An op's attributes and its mesh."""
        raw = op.attributes | op.properties if op.properties else op.attributes
        known = self._converted.get(key := (*raw, *map(id, raw.values())))
        if known is None:
            attrs, mesh = dict(zip(raw, map(value_of, raw.values()))), None
            if not _NOT_THE_OPS_OWN.isdisjoint(attrs):
                mesh = self._take_mesh(attrs, op)
            self.any_rounded = self.any_rounded or any(map(has_cut_numbers, raw.values()))
            known = self._converted[key] = attrs, mesh
        return known

    def _take_mesh(self, attrs: dict[str, Any], op: Operation) -> Mesh | None:
        """Remove the attributes that say where an op runs or how it is spelled, and give its mesh."""
        notes = {name: attrs.pop(name) for name in _NOT_THE_OPS_OWN if name in attrs}
        # Format version 1 has the default mesh on an op.
        self._program.mesh = as_mesh_attribute(notes.get(DEFAULT_MESH, self._program.mesh), DEFAULT_MESH, op)
        placed = notes.get("op_dist_attr")
        if (chunk := getattr(placed, "chunk_id", -1)) != -1:
            attrs["chunk_id"] = chunk
        mesh = notes.get(OP_MESH, notes.get(REPLICATED_ON, getattr(placed, "mesh", None)))
        return as_mesh_attribute(mesh, OP_MESH, op)

    def with_derived(self, attrs: Mapping[str, Any], op: Operation) -> Mapping[str, Any]:
        """An upstream op's attributes, with what it says in its types and regions."""
        derived = derived_attributes(op)
        if derived is None:
            derived = {UNMODELLED: True}
        return self._derived.setdefault((id(attrs), *derived.items()), {**attrs, **derived})
