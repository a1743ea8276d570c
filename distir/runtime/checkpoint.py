"""Checkpoints: each rank's shards in a file of its own, and an index that says how they lie.

Each save names its files anew, and replacing the index commits them. So a folder holds the old checkpoint
or the new one, wherever a save is stopped.
"""

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from distir.arguments import as_path
from distir.dtypes import Array, dtype_named
from distir.errors import DistirError, FormatError, LayoutError, RunError
from distir.formats.arrays import Header, Stored, list_arrays, staged_arrays
from distir.formats.json_text import read_json
from distir.layout import Layout, Mesh
from distir.runtime.backend import Backend
from distir.runtime.manifest import Port
from distir.runtime.shards import assemble, extents, first_replicas, index_of, whole_shape, within
from distir.support import naming, read_bytes, whole_file

INDEX, FORMAT, VERSION = "checkpoint.json", "distir-checkpoint", 1
_SHARD_FILE = re.compile(r"save\d+\.rank\d+\.npz")


class Checkpoint(NamedTuple):
    """Global arrays, of which nothing is read until it is used; the seed of the next call; and the notes."""

    arrays: dict[str, Stored]
    seed: int
    notes: Any


def _shard_file(folder: Path, save: int, rank: int) -> Path:
    return folder / f"save{save}.rank{rank}.npz"


def _sync(path: Path) -> None:
    """Without this, a crash could keep the new index and lose what it names."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with naming(path):
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_checkpoint(
    path: str | os.PathLike[str],
    ports: Mapping[str, Port],
    shards: Mapping[int, Mapping[str, Array]],
    backend: Backend,
    seed: int,
    notes: Any,
) -> None:
    """Every process calls this with the shards of its ranks. Of replicas only one is written."""
    writers = {name: first_replicas(port.layout) for name, port in ports.items()}
    written: list[Path] = []
    try:
        with backend.together():
            folder = Path(as_path(path, "the folder of a checkpoint"))
            save = _index(folder)["save"] + 1 if os.path.lexists(folder / INDEX) else 0
            text = _format_index(ports, save, seed, notes)
            folder.mkdir(parents=True, exist_ok=True)
            for rank, own in shards.items():
                if arrays := {name: own[name] for name in ports if rank in writers[name]}:
                    written.append(_shard_file(folder, save, rank))
                    with staged_arrays(written[-1], arrays):
                        pass
                    _sync(written[-1])
    except (DistirError, OSError):
        for file in written:
            with suppress(OSError):
                file.unlink()
        raise
    with backend.together():
        if backend.leads:
            _commit(
                folder,
                text,
                {_shard_file(folder, save, rank) for ranks in writers.values() for rank in ranks},
            )


def _format_index(ports: Mapping[str, Port], save: int, seed: int, notes: Any) -> str:
    tensors = {
        name: {
            "dtype": tensor.dtype,
            "mesh": layout.mesh.shape,
            "ids": layout.mesh.ids,
            "dims": layout.dims,
            "pending": layout.pending,
        }
        for name, (tensor, layout) in ports.items()
    }
    about = {"format": FORMAT, "version": VERSION, "save": save, "seed": seed, "notes": notes}
    try:
        return json.dumps(about | {"tensors": tensors}) + "\n"
    except (TypeError, ValueError) as error:
        raise RunError(f"the notes of a checkpoint must fit in JSON: {error}") from None


def _commit(folder: Path, index: str, files: set[Path]) -> None:
    if unseen := sorted(file for file in files if not file.is_file()):
        raise RunError(f"{unseen[0]} cannot be seen from the first process: save to a folder that all share")
    with whole_file(folder / INDEX) as file:
        file.write(index.encode())
        file.flush()
        os.fsync(file.fileno())
        _sync(folder)
    _sync(folder)
    for old in folder.iterdir():
        if _SHARD_FILE.fullmatch(old.name) and old not in files:
            old.unlink()


def _index(folder: Path) -> dict[str, Any]:
    if not (path := folder / INDEX).is_file():
        raise FormatError(f"{folder} is not a checkpoint: it has no {INDEX}")
    index = read_json(read_bytes(path).decode(errors="replace"), str(path))
    if not isinstance(index, dict) or index.get("format") != FORMAT:
        raise FormatError(f"{path}: this is not the index of a checkpoint that distir wrote")
    if index.get("version") != VERSION:
        raise FormatError(f"{path}: this distir reads checkpoints of version {VERSION} only")
    if type(index.get("save")) is not int or type(index.get("seed")) is not int:
        raise FormatError(f"{path}: the index is corrupt")
    return index


def read_checkpoint(path: str | os.PathLike[str]) -> Checkpoint:
    """What `Session.save` wrote. Its arrays serve as the inputs or the weights of any program."""
    folder = Path(as_path(path, "the folder of a checkpoint"))
    index, files = _index(folder), dict[int, dict[str, Stored]]()

    def stored(name: str, entry: Any) -> Stored:
        layout = Layout(Mesh.from_shape(entry["mesh"], entry["ids"]), entry["dims"], entry["pending"])
        for rank in (ranks := first_replicas(layout)):
            if rank not in files:
                files[rank] = list_arrays(_shard_file(folder, index["save"], rank))
        shards = {rank: files[rank][name] for rank in ranks}
        return _Sharded(f"{name!r} of {folder}", layout, dtype_named(entry["dtype"]), shards)

    try:
        arrays = {name: stored(name, entry) for name, entry in index["tensors"].items()}
    except FileNotFoundError as error:
        raise FormatError(f"the checkpoint {folder} lacks its file {Path(error.filename).name}") from None
    except (LayoutError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise FormatError(f"{folder / INDEX}: the index does not fit the files: {error}") from None
    return Checkpoint(arrays, index["seed"], index.get("notes"))


class _Sharded(Stored):
    """A box of it is read from just the shards that hold a part of that box."""

    def __init__(self, what: str, layout: Layout, dtype: np.dtype[Any], shards: Mapping[int, Stored]) -> None:
        self._what, self._layout, self._shards = what, layout, shards
        shape = whole_shape(layout, {rank: shard.shape for rank, shard in shards.items()})
        if any(shard.shape != extents(layout.box(shape, rank)) for rank, shard in shards.items()):
            raise ValueError(f"the shards of {what} do not make a tensor")
        super().__init__(lambda: Header(shape, dtype, self._whole))

    def _whole(self) -> Array:
        shards = {rank: np.asarray(shard.load(), self.dtype) for rank, shard in self._shards.items()}
        return assemble(shards, self._layout, self._what)

    def __getitem__(self, index: Any) -> Array:
        spans = index[:-1] if isinstance(index, tuple) and index[-1:] == (...,) else ()
        is_box = len(spans) == len(self.shape) and all(type(s) is slice and s.step is None for s in spans)
        if self._layout.pending or not is_box:
            return super().__getitem__(index)
        box = tuple(span.indices(n)[:2] for span, n in zip(spans, self.shape))
        result = np.empty(extents(box), self.dtype)
        for rank, shard in self._shards.items():
            held = self._layout.box(self.shape, rank)
            if (source := within(box, held)) is not None and (target := within(held, box)) is not None:
                result[index_of(target)] = shard[index_of(source)]
        return result
