"""`distir run`: a model or a partitioned folder, on the simulator or under MPI."""

import argparse
import os
import re
from collections.abc import Collection
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from distir.errors import RunError
from distir.planning.cost import CostModel
from distir.support import check_target, is_same_file, protect, uninterrupted

from . import arrays, costs, model
from .exits import unwinding

if TYPE_CHECKING:
    from distir.runtime.backend import Backend
    from distir.runtime.manifest import Manifest
    from distir.runtime.program import Program

_SHARD_NOTE = "one rank's shards, from distir run --shards"
"""Tells the files that a later run may remove from the user's own."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options of `distir run`."""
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
        "--shards", action="store_true", help="do not gather: write each rank's shards to OUT.rank<N>.npz"
    )


def run(args: argparse.Namespace) -> int:
    """Do what the options of `distir run` ask."""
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

    cost = None
    if args.backend == "mpi" and not os.path.isdir(args.model):
        # The layouts of shard files must be the same in every run, which measured figures are not.
        cost = costs.measure_job(args, by_default=not args.shards)
    with backend.together():
        if backend.leads or args.shards:
            check_target(args.outputs)
        program, inputs = _program(args, cost), arrays.given_inputs(args)
        if backend.leads:
            _check_outputs(args, program.manifest)
    target, session = Path(args.outputs), Session(program, backend=backend, kernels=args.kernels)
    shards = session.run_shards(session.scatter(session.select(inputs)), state=args.state, seed=args.seed)
    if args.shards:
        files = {_shard_file(target, rank): own for rank, own in shards.items()}
    else:
        outputs = session.gather(shards, state=args.state, copy=False)
        files = {target: outputs} if backend.leads else {}
    stoppable = unwinding() if args.backend == "sim" else nullcontext()  # MPI's waits handle no signal
    # No file appears until every process has written its own.
    with stoppable, backend.together(), ExitStack() as committing, ExitStack() as staged:
        with backend.together():
            for path, contents in files.items():
                staged.enter_context(staged_arrays(path, contents, _SHARD_NOTE if args.shards else ""))
        if args.shards:
            committing.enter_context(uninterrupted())
            staged.close()
            if backend.leads:
                _remove_other_shards(args, program.manifest.ranks)


def _shard_file(target: Path, rank: int) -> Path:
    return target.with_suffix(f".rank{rank}{target.suffix}")


def _is_shard(path: Path) -> bool:
    from distir.formats.arrays import note_of

    return path.is_file() and note_of(path) == _SHARD_NOTE


def _model_files(args: argparse.Namespace) -> list[str | Path]:
    from distir.runtime.folder.files import files_of

    return [*files_of(Path(args.model))] if os.path.isdir(args.model) else model.given_files(args)


def _input_files(args: argparse.Namespace) -> list[Path]:
    from distir.formats.arrays import array_files

    return [file for path in args.inputs for file in array_files(path)]


def _check_outputs(args: argparse.Namespace, manifest: "Manifest") -> None:
    """Refuse, before the run, outputs that cannot be written or that would replace a file of the user's."""
    from distir.formats.arrays import check_writable, list_arrays

    names = {*manifest.outputs, *(manifest.state if args.state else ())}
    check_writable(target := Path(args.outputs), names)
    sources, inputs = _model_files(args), _input_files(args)
    if not args.shards:
        # A training step may go on from the last one's outputs, every one of which it writes anew.
        is_input = any(is_same_file(target, file) for file in inputs)
        goes_on = args.state and is_input and list_arrays(target).keys() == names
        return protect(sources if goes_on else [*sources, *inputs], target)
    for path in (_shard_file(target, rank) for rank in manifest.ranks):
        if os.path.lexists(path):
            protect([*sources, *inputs], path)
            if not _is_shard(path):
                raise RunError(f"{path} is in the way, and --shards did not write it")


def _remove_other_shards(args: argparse.Namespace, ranks: Collection[int]) -> None:
    """Remove the files that an earlier run wrote for other ranks, unless this one read them."""
    target, inputs, current = Path(args.outputs), _input_files(args), set(ranks)
    pattern = rf"{re.escape(target.stem)}\.rank(0|[1-9][0-9]*){re.escape(target.suffix)}"
    for path in target.parent.iterdir():
        found = re.fullmatch(pattern, path.name)
        is_stale = found and int(found[1]) not in current and not path.is_symlink() and _is_shard(path)
        if is_stale and not any(is_same_file(path, file) for file in inputs):
            path.unlink()


def _program(args: argparse.Namespace, cost: CostModel | None) -> "Program":
    from distir.convert.from_xdsl import read
    from distir.runtime.program import parameter_names, program_of

    if os.path.isdir(args.model):
        if model.asks_for_sharding(args) or args.strict or args.size:
            raise RunError(f"{args.model} is already partitioned, so it takes no sharding options")
        return program_of(args.model)
    if args.model == "-" and args.backend == "mpi":
        raise RunError("under MPI only one process gets stdin, so the model must be a file")
    module = model.load_model(args)
    if model.is_sharded(args, module):
        plan = model.compile_model(args, module, cost)
        program, source = program_of(plan), plan.source
    else:
        program = program_of(source := read(module))
    return program._replace(weights=lambda: arrays.saved_weights(args.model, parameter_names(source)))
