"""A partitioned folder: a program for each rank, `manifest.json`, and the model's weights if it has any."""

import filecmp
import hashlib
import os
import shutil
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from distir.errors import CompileError, DistirError, FormatError
from distir.formats.paddle.rank_programs import GROUPS, read_back, read_groups
from distir.graph.nodes import Block
from distir.runtime.folder.manifest_json import Contents, format_manifest, read_manifest
from distir.runtime.folder.transaction import committed, transaction
from distir.runtime.paddle.attribute_kinds import dump_kinds, learn_kinds, read_kinds
from distir.runtime.program import Compiled, Program, parameter_names
from distir.support import naming, protect, read_bytes

MANIFEST, WEIGHTS, KINDS = "manifest.json", "weights.pdiparams", "kinds.json"


def _rank_file(rank: int, syntax: str) -> str:
    return f"rank{rank}.{syntax}"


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
    given: Collection[str | os.PathLike[str]] = (),
    after_rank: Callable[[], object] = lambda: None,
) -> None:
    """Write the programs of `ranks`, by default all, with a copy of the .pdiparams file `weights`.

    Rank files already in the folder stay if this plan gives the same ones, so ranks can be written one
    at a time. What else an earlier compilation wrote is removed. Other files, and those that the user
    has `given` as inputs, are never touched.
    """
    if not os.fspath(path):  # an unset shell variable must not mean the working folder
        raise DistirError("the name of the folder to write is empty")
    with suppress(FileNotFoundError):
        os.scandir(path).close()  # refuses what is not a folder, under the name that the user gave
    folder, manifest = Path(path), plan.manifest
    chosen = manifest.ranks if ranks is None else tuple(ranks)
    if absent := set(chosen).difference(manifest.ranks):
        raise CompileError(f"the program has no rank {min(absent)}")
    if GROUPS not in extra and (kinds := learn_kinds(plan.source)):  # Paddle's JSON has its own
        extra = {**extra, KINDS: dump_kinds(kinds)}
    parameters = parameter_names(plan.source) if weights else []
    if weights:
        _read_weights(weights, parameters)  # a file that does not fit is refused now, not at each run
    with naming(path), transaction(Path(os.path.realpath(folder))) as (stage, removals):
        old = _written(folder)
        files: dict[str, str | None] = dict.fromkeys(extra)
        for name, data in extra.items():
            (stage / name).write_bytes(data)
        for rank in chosen:
            data = plan.text(rank).encode()
            (stage / _rank_file(rank, plan.syntax)).write_bytes(data)
            files[_rank_file(rank, plan.syntax)] = _digest(data)
            after_rank()
        if weights:
            shutil.copyfile(weights, stage / WEIGHTS)
            files[WEIGHTS] = None
        if folder.exists():
            removals.update(_reconcile(folder, stage, old, files, plan))
            for name in (*removals, *os.listdir(stage), MANIFEST):
                protect(given, folder / name)
        (stage / MANIFEST).write_text(format_manifest(Contents(manifest, files, parameters)), "utf-8")


def _written(folder: Path) -> dict[str, str | None]:
    """The files that an earlier compilation wrote, with their digests."""
    try:
        return read_manifest(folder / MANIFEST).files if os.path.lexists(folder / MANIFEST) else {}
    except FormatError as error:
        raise FormatError(f"{error.cause}. Remove it, or choose another folder", error.location) from None


def _reconcile(
    folder: Path, stage: Path, old: Mapping[str, str | None], files: dict[str, str | None], plan: Compiled
) -> Iterable[str]:
    """Unstage what the folder has, add to `files` the rank files that stay, and return those that go."""
    for name in list(files):
        target = folder / name
        if target.is_file() and filecmp.cmp(target, stage / name, shallow=False):
            (stage / name).unlink()
            if name not in old and name != KINDS and files[name] is None:
                del files[name]  # the user's own weights or mapper, which no later run may remove
        elif target.is_dir() or (name not in old and os.path.lexists(target)):
            raise DistirError(f"{target} is in the way, and no manifest says that distir wrote it")
    ranks, stale = {_rank_file(rank, plan.syntax): rank for rank in plan.manifest.ranks}, []
    for name in sorted(old.keys() - files.keys()):
        if (folder / name).is_file():
            is_intact = old[name] is None or old[name] == _digest(read_bytes(folder / name))
            if is_intact and name in ranks and old[name] == _digest(plan.text(ranks[name]).encode()):
                files[name] = old[name]
            elif is_intact or name in ranks:  # an edited file that is in nobody's way is the user's now
                stale.append(name)
    return stale


def _read_weights(path: Path, names: list[str]) -> Mapping[str, Any]:
    from distir.formats.paddle.pdiparams import read_parameters

    return read_parameters(path, names)


def _contents(folder: Path) -> Contents:
    if not committed(folder, MANIFEST).is_file():
        raise FormatError(f"{folder} is not a partitioned folder: it has no {MANIFEST}")
    return read_manifest(committed(folder, MANIFEST))


def files_of(folder: Path) -> list[Path]:
    """The files that make up a partitioned folder."""
    return [committed(folder, name) for name in (MANIFEST, WEIGHTS, *_contents(folder).files)]


def rank_text(folder: Path, rank: int, files: Mapping[str, str | None] | None = None) -> str:
    """A rank's file, once it is known to have its digest among `files`, which are the manifest's."""
    files = _contents(folder).files if files is None else files
    file = committed(folder, _rank_file(rank, _syntax(files)))
    if not file.is_file():
        raise FormatError(f"{file} is missing: write it with `distir partition --rank {rank}`")
    data = read_bytes(file)
    if _digest(data) != files.get(file.name):
        raise FormatError(
            f"{file} does not match {MANIFEST}: it is from a different compilation, "
            "or was changed since; partition the model again"
        )
    return data.decode()


def _syntax(files: Collection[str]) -> str:
    return "json" if GROUPS in files else "mlir" if any(name.endswith(".mlir") for name in files) else "pir"


def read_folder(folder: Path) -> Program:
    """The program in a partitioned folder. A rank's file is read only when its graph is asked for."""
    manifest, files, parameters = _contents(folder)
    syntax = _syntax(files)

    graphs: dict[str | None, Block] = {}
    """By digest: ranks often have the very same text."""

    def graph(rank: int) -> Block:
        from distir.convert.from_xdsl import read
        from distir.formats.loading import parser_for

        name, text = _rank_file(rank, syntax), rank_text(folder, rank, files)
        if files[name] not in graphs:
            block = read(parser_for(syntax)(text, str(committed(folder, name))))
            if GROUPS in files:
                block = read_back(block, read_groups(committed(folder, GROUPS))[0])
            graphs[files[name]] = block
        return graphs[files[name]]

    return Program(
        manifest,
        graph,
        lambda: _read_weights(committed(folder, WEIGHTS), parameters) if parameters else {},
        lambda: read_kinds(committed(folder, KINDS)) if KINDS in files else None,
    )
