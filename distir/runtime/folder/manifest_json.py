"""`manifest.json`: the manifest, the boxes that each rank holds, and the files that distir wrote."""

import json
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distir.errors import FormatError, LayoutError
from distir.formats.json_text import read_json
from distir.layout import DYNAMIC, Layout, Mesh, Partial, Tensor
from distir.layout.tensor import ITEM_SIZES
from distir.runtime.manifest import Manifest, Port
from distir.support import read_bytes

FORMAT, VERSION = "distir", 1
_SECTIONS = ("inputs", "outputs", "state")


class Contents(NamedTuple):
    """What a folder holds. `files` has the digest of each rank file, and None for any other."""

    manifest: Manifest
    files: dict[str, str | None]
    parameters: list[str]
    """The names of the tensors in the folder's weights, if it has any."""


def _boxes(port: Port) -> list[Any]:
    shape = port.tensor.shape
    boxes: NDArray[Any] = np.stack(port.layout.boxes(tuple(max(n, 0) for n in shape)), axis=-1)
    if DYNAMIC in shape:
        boxes = boxes.astype(object)
        boxes[:, [n == DYNAMIC for n in shape]] = None
    return list(boxes.tolist())


def format_manifest(contents: Contents) -> str:
    """Tensors that lie alike share an entry of `ports`, so the size does not grow with the layers."""
    meshes: dict[Any, int] = {}
    ports: dict[tuple[Port, int], int] = {}

    def number(port: Port) -> int:
        mesh = meshes.setdefault(port.layout.mesh.key, len(meshes))
        return ports.setdefault((Port(port.tensor._replace(value=None), port.layout), mesh), len(ports))

    named = {
        key: {name: number(p) for name, p in getattr(contents.manifest, key).items()} for key in _SECTIONS
    }
    document = {
        "format": FORMAT,
        "version": VERSION,
        "ranks": contents.manifest.ranks,
        **named,
        "meshes": [{"shape": mesh.shape, "ids": mesh.ids, "names": names} for mesh, names in meshes],
        "ports": [
            {
                "shape": port.tensor.shape,
                "dtype": port.tensor.dtype,
                "mesh": mesh,
                "dims": port.layout.dims,
                "pending": port.layout.pending,
                "boxes": _boxes(port),
            }
            for port, mesh in ports
        ],
        "parameters": contents.parameters,
        "files": dict(sorted(contents.files.items())),
    }
    return "{\n" + ",\n".join(f'  "{key}": {_lines(value)}' for key, value in document.items()) + "\n}\n"


_compact = json.JSONEncoder(separators=(",", ":")).encode


def _lines(value: Any) -> str:
    """A line for each member. `json.dumps(indent=)` would take one for each number."""
    if not value or not isinstance(value, dict | list):
        return _compact(value)
    if isinstance(value, list):
        return "[\n    " + ",\n    ".join(map(_compact, value)) + "\n  ]"
    return "{\n    " + ",\n    ".join(f"{_compact(k)}: {_compact(v)}" for k, v in value.items()) + "\n  }"


def read_manifest(path: Path) -> Contents:
    """The contents of a folder, as its `manifest.json` gives them."""
    document = read_json(read_bytes(path).decode("utf-8-sig", "replace"), str(path))
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise FormatError(f"{path}: this is not a manifest that distir wrote")
    if (version := document.get("version")) != VERSION:
        raise FormatError(
            f"{path}: the manifest has format version {version!r:.40}, "
            f"but this distir reads version {VERSION}; "
            "upgrade distir, or partition the model again into a new folder"
        )
    try:
        return _contents(document)
    except KeyError as error:
        raise FormatError(f"{path}: the manifest lacks {error}") from None
    except (LayoutError, AttributeError, IndexError, TypeError, ValueError) as error:
        raise FormatError(f"{path}: the manifest is corrupt: {error}") from None


def _integers(values: Any, least: int = 0) -> tuple[int, ...]:
    if not isinstance(values, list) or not all(type(n) is int and n >= least for n in values):
        raise ValueError(f"{values!r:.60} is not a list of integers from {least} up")
    return tuple(values)


def _contents(document: dict[str, Any]) -> Contents:
    ranks = Mesh(_integers(document["ranks"]))
    meshes = [
        Mesh.from_shape(_integers(m["shape"]), _integers(m["ids"]), m["names"]) for m in document["meshes"]
    ]
    if not all(rank in ranks for mesh in meshes for rank in mesh.ids):
        raise ValueError("a mesh has a rank that the program has not")

    @cache
    def port(number: int) -> Port:
        entry = document["ports"][number]
        shape, dims = _integers(entry["shape"], DYNAMIC), tuple(map(_integers, entry["dims"]))
        if entry["dtype"] not in ITEM_SIZES or len(dims) != len(shape):
            raise ValueError(f"port {number} has an unknown dtype, or not as many dims as its shape")
        pending = tuple((_integers([axis])[0], Partial(kind).reduction) for axis, kind in entry["pending"])
        return Port(Tensor(shape, entry["dtype"]), Layout(meshes[entry["mesh"]], dims, pending))

    files, parameters = dict(document["files"].items()), list(map(str, document["parameters"]))
    # These names are deleted when the folder is written again, so none may lead out of it.
    if outside := [name for name in files if name in ("", "..") or Path(name).name != name or "\0" in name]:
        raise ValueError(f"{outside[0]!r} is not the name of a file")
    sections = [{name: port(number) for name, number in document[key].items()} for key in _SECTIONS]
    return Contents(Manifest(ranks.ids, *sections), files, parameters)
