"""How pir text spells Python values."""

import json
import math
from functools import lru_cache
from typing import Any, NamedTuple

from xdsl.dialects.builtin import StringAttr
from xdsl.ir import Attribute

from distir.errors import FormatError
from distir.graph.nodes import Rounded, Word
from distir.layout import REDUCTIONS, Layout, Mesh, Partial, Placement, Replicate, Shard
from distir.limits import CACHE_SIZE

PADDLE_REDUCTIONS = dict(zip(REDUCTIONS, ("SUM", "MAX", "MIN", "PRODUCT", "AVG", "ANY", "ALL")))
NULL = "<#AttrNull>"
_NO_LAYOUT = "mesh_shape:[],process_ids:[],dims_mappings:[]"

Entry = Layout | tuple["Entry", ...] | None


class OpDist(NamedTuple):
    """An `op_dist_attr`: where an op runs, and the layouts that it wants and gives."""

    mesh: Mesh
    operands: tuple[Entry, ...] = ()
    results: tuple[Entry, ...] = ()
    chunk_id: int = -1


def spell(value: Any, names: bool = False) -> str:
    """A value as pir has it. Paddle prints no axis names; `names` adds them."""
    match value:
        case Word():
            return str(value)
        case str() if "\r\n" in value:  # which would be read as the end of a line in Windows' style
            return spell(StringAttr(value))
        case str():
            return '"' + value.replace('"', '\\"') + '"'
        case bool():
            return "true" if value else "false"
        case int():
            return str(value)
        case float():
            return _spell_float(value)
        case OpDist():
            return _spell_op_dist(value, names)
        case tuple() | list():
            comma = ", " if value and isinstance(value[0], Placement) else ","
            return f"[{comma.join([spell(item, names) for item in value])}]"
        case Layout():
            return _spell_layout(value, value.mesh.names if names else None)
        case Mesh():
            return f"{{{_spell_mesh(value, value.names if names else None)}}}"
        case None:
            return NULL
        case complex():
            return f"real:{_spell_float(value.real)} imag:{_spell_float(value.imag)}"
        case Shard():
            return f"Shard(dim={value.dim})"
        case Replicate():
            return "Replicate()"
        case Partial():
            return f"Partial(reduce_type={PADDLE_REDUCTIONS[value.reduction]})"
        case Attribute():
            return f"mlir{json.dumps(str(value))}"
        case _ if hasattr(value, "tolist"):
            return spell(value.tolist(), names)
    raise FormatError(f"an attribute cannot hold {value!r:.80}")


def _spell_float(number: float) -> str:
    """Paddle's six digits where they are exact. A short exponent form is left to mean `Rounded`."""
    if math.isnan(number):
        return "-nan" if math.copysign(1, number) < 0 else "nan"
    short = f"{number:g}"
    if float(short) == number and ("e+" not in short or isinstance(number, Rounded)):
        return short
    if abs(number) >= 1 << 63:
        return f"{number:.6e}" if float(short) == number else repr(float(number))
    return str(int(number)) if number.is_integer() else repr(float(number))


@lru_cache(CACHE_SIZE)
def _spell_mesh(mesh: Mesh, names: tuple[str, ...] | None) -> str:
    named = f",dim_names:{json.dumps(names, separators=(',', ':'))}" if names else ""
    return f"shape:{spell(mesh.shape)},process_ids:[{','.join(map(str, mesh.ids))}]{named}"


@lru_cache(CACHE_SIZE)
def _spell_layout(layout: Layout, names: tuple[str, ...] | None) -> str:
    placements = [spell(placement) for placement in layout.placements]
    for dim, axes in enumerate(layout.dims):
        if list(axes) != sorted(axes):
            for turn, axis in enumerate(axes):
                placements[axis] = f"Shard(dim={dim}, shard_order={turn})"
    mapping = spell([max(axes, default=-1) for axes in layout.dims])  # Paddle keeps only the last axis
    pending = ",".join(f"partial({axis},{PADDLE_REDUCTIONS[kind]})" for axis, kind in layout.pending)
    return (
        f"mesh_{_spell_mesh(layout.mesh, names)},dims_mappings:{mapping}"
        f"{pending and ', '}{pending}, placements:[{', '.join(placements)}]"
    )


def _spell_op_dist(dist: OpDist, names: bool) -> str:
    entries = "".join(
        f"{side}({index}):{{{_NO_LAYOUT if entry is None else spell(entry, names)}}},"
        for side, layouts in (("operand", dist.operands), ("result", dist.results))
        for index, entry in enumerate(layouts)
    )
    return f"{{mesh:{spell(dist.mesh, names)},{entries}chunk_id:{dist.chunk_id}}}"
