"""`distir run`: a model or a partitioned folder, on the simulator or under MPI."""

import argparse
import errno
import os
import re
from collections.abc import Collection
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from distir.errors import RunError

from . import arrays, model

if TYPE_CHECKING:
    from distir.runtime.program import Program
    from distir.runtime.session import Backend

_SHARD_NOTE = "one rank's pieces, from distir run --shards"
"""Tells the files that a later run may remove from the user's own."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "MODEL may also be a folder that `distir partition` wrote."
    model.add_arguments(parser)
    arrays.add_arguments(parser)
    parser.add_argument(
        "--outputs", required=True, metavar="FILE", help="an .npz or .safetensors file to write"
    )
    parser.add_argument(
        "--backend",
        choices=("sim", "mpi"),
        default="sim",
        help="all ranks in this process (the default), or one in each process of mpiexec",
    )
    parser.add_argument(
        "--state", action="store_true", help="also write the inputs that the program overwrote"
    )
    parser.add_argument(
        "--shards", action="store_true", help="do not gather: write each rank's pieces to OUT.rank<N>.npz"
    )


def run(args: argparse.Namespace) -> int:
    from distir.runtime.session import open_backend

    backend = open_backend(args.backend)
    try:
        _run(args, backend)
    except BaseException as error:
        backend.abandon(error)
        if backend.leads:  # every process has the same error, and one message is enough
            raise
        return 1
    return 0


def _run(args: argparse.Namespace, backend: "Backend") -> None:
    from distir.formats.arrays import staged_arrays
    from distir.runtime.session import Session

    target = Path(args.outputs)
    with backend.together():
        if backend.leads or args.shards:
            _check_target(target)
        program, inputs = _program(args), arrays.given_inputs(args)
    session = Session(program, backend=backend, kernels=args.kernels)
    shards = session.run_shards(session.scatter(inputs), state=args.state, seed=args.seed)
    if args.shards:
        files = {target.with_suffix(f".rank{rank}{target.suffix}"): own for rank, own in shards.items()}
    else:
        outputs = session.gather(shards, state=args.state)
        files = {target: outputs} if backend.leads else {}
    # No file appears until every process has written its own.
    with backend.together(), ExitStack() as staged, backend.together():
        for path, contents in files.items():
            staged.enter_context(staged_arrays(path, contents, _SHARD_NOTE if args.shards else ""))
    if args.shards and backend.leads:
        _remove_other_shards(target, session.manifest.ranks)


def _remove_other_shards(target: Path, ranks: Collection[int]) -> None:
    """An earlier run on other ranks may have left some."""
    from distir.formats.arrays import note_of

    pattern, current = rf"{re.escape(target.stem)}\.rank(\d+){re.escape(target.suffix)}", set(ranks)
    for path in target.parent.iterdir():
        found = re.fullmatch(pattern, path.name)
        if found and int(found[1]) not in current and note_of(path) == _SHARD_NOTE:
            path.unlink()


def _check_target(target: Path) -> None:
    """Better now than after the run."""
    if target.is_dir() or not target.parent.is_dir():
        code = errno.EISDIR if target.is_dir() else errno.ENOENT
        raise OSError(code, os.strerror(code), str(target))


def _program(args: argparse.Namespace) -> "Program":
    from distir.graph.reader import read
    from distir.runtime.program import parameter_names, program_of

    if Path(args.model).is_dir():
        if args.mesh or args.shard or args.auto or args.memory or args.strict or args.cluster:
            raise RunError(f"{args.model} is already partitioned, so it takes no sharding options")
        return program_of(args.model)
    if args.model == "-" and args.backend == "mpi":
        raise RunError("under MPI only one process gets stdin, so the model must be a file")
    module = model.load_model(args)
    if model.is_sharded(args, module):
        plan = model.compile_model(args, module)
        program, source = program_of(plan), plan.source
    else:
        program = program_of(source := read(module))
    return program._replace(weights=lambda: arrays.saved_weights(args.model, parameter_names(source)))
