"""How MLIR syntax spells a mesh: `[dp=2, tp=4]`, with `of [3, 2, ...]` unless its ranks count from 0."""

import json
import re
from functools import lru_cache

from distir.errors import FormatError
from distir.layout import Mesh
from distir.limits import CACHE_SIZE

_AXIS = r'(?:(\w++|"(?:[^"\\]|\\.)*+")\s*+=\s*+)?(\d{1,9})'
MESH = rf"\[\s*+(?P<axes>{_AXIS}(?:\s*+,\s*+{_AXIS})*+)\s*+\](?:\s*+of\s*+\[(?P<ids>[^\]]*+)\])?"
"""The pattern whose match `read_mesh` takes."""


def read_mesh(match: re.Match[str]) -> Mesh:
    """The mesh that a match of `MESH` spells."""
    axes = re.findall(_AXIS, match["axes"])
    try:
        names = [json.loads(name) if name[0] == '"' else name for name, _ in axes if name]
        ids = None if match["ids"] is None else list(map(int, match["ids"].split(",")))
    except ValueError:
        raise FormatError(f"{match[0]:.80} is not a mesh") from None
    return Mesh.from_shape([int(size) for _, size in axes], ids, names or None)


def spell_mesh(mesh: Mesh) -> str:
    """A mesh with its axis names, if it has any."""
    return _spell_mesh(mesh, mesh.names)


@lru_cache(CACHE_SIZE)
def _spell_mesh(mesh: Mesh, names: tuple[str, ...] | None) -> str:
    labels = [f"{name if name.isidentifier() else json.dumps(name)}=" for name in names or ()]
    axes = ", ".join(f"{label}{size}" for label, size in zip(labels or [""] * mesh.ndim, mesh.shape))
    return f"[{axes}]" if mesh.ids == tuple(range(mesh.size)) else f"[{axes}] of {list(mesh.ids)}"
