"""Which uses of ops Paddle itself has made, and the kinds of their attributes.

Paddle crashes on an attribute of the wrong kind, and pir text does not tell an int32 from an int64 or a
float. So kinds are learnt from ops that came from Paddle's JSON or from a live program.
"""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from xdsl.ir import Attribute

from distir.dialects.attributes import ARRAY, BOOL, STRING, PirAttr, kind_of, value_of
from distir.dialects.naming import pir_name
from distir.dialects.types import NullType, VecType, describe
from distir.errors import FormatError
from distir.formats.json_text import read_json
from distir.formats.paddle.values import DTYPE, PLACE
from distir.graph.nodes import Block, Node, Slot, Value, Word
from distir.layout.tensor import ITEM_SIZES
from distir.support import read_bytes

AttributeKinds = Mapping[str, Mapping[str, str]]
"""For the signature of a use, such as `pd_op.scale(float32,float32)->float32`, each attribute's kind."""


def _signature(name: str, operands: Iterable[str], results: Iterable[str]) -> str:
    return f"{name}({','.join(operands)})->{','.join(results)}"


def signature(node: Node) -> str:
    """The key under which a node's attribute kinds are kept: its name and its dtypes."""

    def spell(slot: Slot) -> str:
        if isinstance(slot, Value):
            return slot.dtype
        return "" if slot is None else f"[{','.join(map(spell, slot))}]"

    return _signature(node.name, map(spell, node.operands), map(spell, node.results))


def _spell_type(type_: Attribute) -> str:
    if isinstance(type_, VecType):
        return f"[{','.join(map(_spell_type, type_.elements))}]"
    described = describe(type_)
    return described[0].dtype if described else "" if isinstance(type_, NullType) else "opaque"


def learn_kinds(block: Block) -> AttributeKinds:
    """From the ops that the nodes stem from. An attribute that is seen with two kinds has none."""
    kinds: dict[str, dict[str, str]] = {}
    # Nodes share their attributes where their ops do, so most ops need no look of their own.
    samples = {id(node.attrs): node.origin for node in block.walk() if node.origin is not None}
    kinded = {
        key
        for key, op in samples.items()
        if any(isinstance(a, PirAttr) and a.kind for a in op.attributes.values())
    }
    if kinded:
        for node in block.walk():
            if id(node.attrs) in kinded and (op := node.origin) is not None:
                types = (map(_spell_type, side) for side in (op.operand_types, op.result_types))
                known = kinds.setdefault(_signature(pir_name(op), *types), {})
                for name, attr in op.attributes.items():
                    kind = evident_kind(value_of(attr)) or kind_of(attr) or ""
                    # An empty array's kind lacks that of its elements.
                    shorter, longer = sorted((kind, known.get(name, kind)))
                    known[name] = longer if shorter in (longer, ARRAY) else ""
    return kinds


def evident_kind(value: Any) -> str | None:
    """The kind of a value that can have only one."""
    if isinstance(value, Word):
        return PLACE if value.startswith("Place(") else DTYPE if value in (*ITEM_SIZES, "Undefined") else None
    if isinstance(value, tuple):
        return f"{ARRAY} {STRING}" if value and all(type(item) is str for item in value) else None
    return {bool: BOOL, str: STRING}.get(type(value))


def dump_kinds(kinds: AttributeKinds) -> bytes:
    """The contents of `kinds.json`."""
    return json.dumps(kinds, indent=1, sort_keys=True).encode()


def read_kinds(path: Path) -> AttributeKinds:
    """The inverse of `dump_kinds`, from a file."""
    kinds = read_json(read_bytes(path).decode(errors="replace"), str(path))
    if not isinstance(kinds, dict) or not all(
        isinstance(entry, dict) and all(isinstance(kind, str) for kind in entry.values())
        for entry in kinds.values()
    ):
        raise FormatError(f"{path}: this is not a table of attribute kinds")
    return kinds
