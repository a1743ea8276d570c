"""A partitioned folder: a pir file for each rank, `manifest.json`, and the model's weights if it has any."""

import errno
import fcntl
import filecmp
import hashlib
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from distir.errors import CompileError, DistirError, FormatError
from distir.graph.nodes import Block
from distir.runtime.manifest_json import Contents, format_manifest, read_manifest
from distir.runtime.paddle_kinds import dump_kinds, learn_kinds, read_kinds
from distir.runtime.program import Compiled, Program, parameter_names
from distir.support import read_bytes

MANIFEST, WEIGHTS, KINDS = "manifest.json", "weights.pdiparams", "kinds.json"


def _rank_file(rank: int) -> str:
    return f"rank{rank}.pir"


def _digest(data: bytes) -> str:
    """Survives a change of line endings, which version control may make."""
    return hashlib.sha256(data.replace(b"\r\n", b"\n") if b"\r" in data else data).hexdigest()[:32]


def write_folder(
    plan: Compiled,
    path: str | os.PathLike[str],
    ranks: Iterable[int] | None = None,
    *,
    weights: Path | None = None,
    extra: Mapping[str, bytes] = {},
    after_rank: Callable[[], object] = lambda: None,
) -> None:
    """Write the programs of `ranks`, by default all, with a copy of the .pdiparams file `weights`.

    Rank files already in the folder stay if this plan gives the same ones, so ranks can be written one
    at a time. What else an earlier compilation wrote is removed; other files are never touched.
    """
    if not os.fspath(path):  # an unset shell variable must not mean the working folder
        raise DistirError("the name of the folder to write is empty")
    manifest, folder = plan.manifest, Path(path).resolve()
    chosen = manifest.ranks if ranks is None else tuple(ranks)
    if absent := set(chosen).difference(manifest.ranks):
        raise CompileError(f"the program has no rank {min(absent)}")
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), str(path))
    if kinds := learn_kinds(plan.source):
        extra = {**extra, KINDS: dump_kinds(kinds)}
    with _staging(folder, path) as stage:
        files: dict[str, str | None] = dict.fromkeys(extra)
        for name, data in extra.items():
            (stage / name).write_bytes(data)
        for rank in chosen:
            data = plan.text(rank).encode()
            (stage / _rank_file(rank)).write_bytes(data)
            files[_rank_file(rank)] = _digest(data)
            after_rank()
        parameters = parameter_names(plan.source) if weights else []
        if weights:
            _read_weights(weights, parameters)  # a file that does not fit is refused now, not at each run
            shutil.copyfile(weights, stage / WEIGHTS)
            files[WEIGHTS] = None
        contents = Contents(manifest, files, parameters)
        if not (stage.parent == folder.parent and _become(stage, folder, contents)):
            with _locked(folder):
                _update(folder, stage, contents, plan)


@contextmanager
def _staging(folder: Path, shown: str | os.PathLike[str]) -> Iterator[Path]:
    """A scratch folder on the same file system."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    stage = (folder if folder.exists() else folder.parent) / f".distir.{os.urandom(6).hex()}.tmp"
    try:
        stage.mkdir()
        yield stage
    except OSError as error:
        if error.filename is None or str(error.filename).startswith(str(stage)):
            error.filename = str(shown)
        raise
    finally:
        shutil.rmtree(stage, ignore_errors=True)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Processes that each write their own rank take turns at the manifest."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _become(stage: Path, folder: Path, contents: Contents) -> bool:
    """Make the folder in one step, unless another process has made it meanwhile."""
    (stage / MANIFEST).write_text(format_manifest(contents), "utf-8")
    try:
        stage.rename(folder)
    except OSError as error:
        if error.errno in (errno.ENOTEMPTY, errno.EEXIST):
            return False
        raise
    return True


def _update(folder: Path, stage: Path, contents: Contents, plan: Compiled) -> None:
    try:
        old = read_manifest(folder / MANIFEST).files if os.path.lexists(folder / MANIFEST) else {}
    except FormatError as error:
        raise FormatError(f"{error.cause}. Remove it, or choose another folder", error.location) from None
    for name in contents.files:
        target = folder / name
        if target.is_dir() or (
            name not in old and target.exists() and not filecmp.cmp(target, stage / name, False)
        ):
            raise DistirError(f"{target} is in the way, and no manifest says that distir wrote it")
    files = dict(contents.files)
    for rank in contents.manifest.ranks:
        name = _rank_file(rank)
        present = name in old and name not in files and (folder / name).is_file()
        if present and old[name] == _digest((folder / name).read_bytes()) == _digest(
            plan.text(rank).encode()
        ):
            files[name] = old[name]
    (stage / MANIFEST).write_text(format_manifest(contents._replace(files=files)), "utf-8")
    # Should this be cut short, the digests tell a reader that the files do not belong together.
    for name in old.keys() - files.keys():
        (folder / name).unlink(missing_ok=True)
    for name in (*contents.files, MANIFEST):
        (stage / name).replace(folder / name)


def _read_weights(path: Path, names: list[str]) -> Mapping[str, Any]:
    from distir.formats.pdiparams import read_parameters

    return read_parameters(path, names)


def read_folder(folder: Path) -> Program:
    """A rank's file is read only when its graph is asked for."""
    if not (folder / MANIFEST).is_file():
        raise FormatError(f"{folder} is not a partitioned folder: it has no {MANIFEST}")
    manifest, files, parameters = read_manifest(folder / MANIFEST)

    def graph(rank: int) -> Block:
        from distir.formats.pir import parse
        from distir.graph.reader import read

        file = folder / _rank_file(rank)
        if not file.is_file():
            raise FormatError(f"{file} is missing: write it with `distir partition --rank {rank}`")
        data = read_bytes(file)
        if _digest(data) != files.get(file.name):
            raise FormatError(
                f"{file} does not match {MANIFEST}: it is from a different compilation, "
                "or was changed since; partition the model again"
            )
        return read(parse(data.decode(), str(file)))

    return Program(
        manifest,
        graph,
        lambda: _read_weights(folder / WEIGHTS, parameters) if WEIGHTS in files else {},
        lambda: read_kinds(folder / KINDS) if KINDS in files else None,
    )
