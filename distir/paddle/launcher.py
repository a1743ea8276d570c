"""Runs a folder of Paddle's rank programs on its Executor, under `paddle.distributed.launch`."""

import argparse
import os
import sys
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from distir.dtypes import Array, dtype_named
from distir.errors import DistirError, RunError
from distir.formats.arrays import list_arrays, staged_arrays
from distir.formats.paddle.library import import_paddle
from distir.formats.paddle.rank_programs import GROUPS, KEY_PREFIX, Groups, read_groups
from distir.graph.nodes import DATA, FETCH, PARAMETER
from distir.ops.prim.random import random_key
from distir.runtime.feeding import checked, cut, listed
from distir.runtime.folder.files import rank_text, read_folder
from distir.runtime.paddle.executor import load_program
from distir.runtime.session import next_seed
from distir.runtime.shards import assemble
from distir.support import read_bytes


def startup_file(rank: int) -> str:
    """The name of a rank's startup program in a folder."""
    return f"rank{rank}.startup.json"


def shard_name(parameter: str) -> str:
    """The input of a startup program that takes the rank's shard of a parameter."""
    return f"{parameter}.shard"


def require_one_group(groups: Groups) -> None:
    """Paddle's static collectives on gloo all run in the first group that a process used, without a word."""
    for rank, count in Counter(rank for ranks in groups.values() for rank in ranks).items():
        if count > 1:
            raise RunError(
                f"rank {rank} is in {count} groups, and on the CPU Paddle gives wrong results for all "
                "but its first: use a mesh of one axis, or run with `distir run --backend mpi`"
            )


_MADE: dict[int, tuple[int, ...]] = {}
"""The rings of this process's job. Paddle keeps the first communicator that is made under a number."""


def make_groups(groups: Groups, rank: int) -> Any:
    """Make a rank's communicators, in the table's order as all ranks do, and give its place."""
    paddle = import_paddle()
    core, manager = paddle.base.core, paddle.base.core.CommContextManager
    if taken := [ring_id for ring_id, ranks in groups.items() if _MADE.get(ring_id, ranks) != ranks]:
        raise RunError(f"the ring {taken[0]} has other ranks in a program that this process has run")
    if paddle.is_compiled_with_cuda():
        manager.set_device_id(device := paddle.distributed.ParallelEnv().device_id)
        place, create = paddle.CUDAPlace(device), manager.create_nccl_comm_context
    else:
        require_one_group({**_MADE, **groups})
        place, create = paddle.CPUPlace(), manager.create_gloo_comm_context
    for ring_id, ranks in groups.items():
        if rank in ranks and ring_id not in _MADE:
            create(core.create_or_get_global_tcp_store(), str(ring_id), ranks.index(rank), len(ranks))
        _MADE[ring_id] = ranks
    return place


class Rank:
    """This process's part of a folder. Process i runs the i-th rank, and its state stays in `scope`.

    `weights` are global arrays for the parameters, besides those that the folder has.
    """

    def __init__(
        self, folder: str | os.PathLike[str], weights: Mapping[str, Any] = {}, seed: int = 0
    ) -> None:
        paddle, folder = import_paddle(), Path(folder)
        program, count = read_folder(folder), paddle.distributed.get_world_size()
        groups, device = read_groups(folder / GROUPS)
        self.manifest, self._seed = program.manifest, seed
        if count != len(self.manifest.ranks):
            raise RunError(f"the program has {len(self.manifest.ranks)} ranks, but {count} processes run it")
        if (device == "gpu") != paddle.is_compiled_with_cuda():
            other = "cpu" if device == "gpu" else "gpu"
            raise RunError(
                f"{folder} is for the {device}, but this Paddle is not: partition with --device {other}"
            )
        self.rank = self.manifest.ranks[paddle.distributed.get_rank()]
        self.main = load_program(rank_text(folder, self.rank))
        ops = [(op.name(), op) for op in self.main.global_block().ops]
        self._fed = [op.attrs()["name"] for name, op in ops if name == DATA]
        self._fetched = {op.attrs()["name"]: op.operand_source(0) for name, op in ops if name == FETCH}
        held = [op.attrs()["parameter_name"] for name, op in ops if name == PARAMETER]
        shards = self._cut(held, {**program.weights(), **weights})
        paddle.enable_static()
        self._executor = paddle.static.Executor(make_groups(groups, self.rank))
        self.scope = paddle.static.Scope()
        startup = load_program(read_bytes(folder / startup_file(self.rank)).decode())
        self._executor.run(
            startup, {shard_name(name): each for name, each in shards.items()}, scope=self.scope
        )

    def __call__(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        """The rank's shards of the outputs, from global inputs. Each call draws new random numbers."""
        keys = {
            name: random_key(None, salt=int(name.removeprefix(KEY_PREFIX)), run_seed=self._seed)
            for name in self._fed
            if name.startswith(KEY_PREFIX)
        }
        feeds = self._cut([name for name in self._fed if name not in keys], inputs) | keys
        arrays = self._executor.run(self.main, feeds, list(self._fetched.values()), scope=self.scope)
        self._seed = next_seed(self._seed)
        ports = self.manifest.outputs
        return {name: _viewed(array, ports[name].tensor.dtype) for name, array in zip(self._fetched, arrays)}

    def state(self) -> dict[str, Array]:
        """The rank's shards of the inputs that the program overwrites."""
        return {
            name: _viewed(np.array(self.scope.find_var(name).get_tensor()), port.tensor.dtype)
            for name, port in self.manifest.state.items()
            if self.rank in port.layout.mesh
        }

    def _cut(self, names: list[str], arrays: Mapping[str, Any]) -> dict[str, Array]:
        if missing := [name for name in names if name not in arrays]:
            raise RunError(f"missing input{'s' * (len(missing) > 1)}: {listed(missing)}")
        shards = {}
        for name in names:
            port = self.manifest.inputs[name]
            shard = np.array(
                cut(name, checked(name, arrays[name], port.tensor), port, [self.rank])[self.rank]
            )
            shards[name] = shard.view(np.uint16) if port.tensor.dtype == "bfloat16" else shard
        return shards


def _viewed(array: Array, dtype: str) -> Array:
    """Paddle gives NumPy the bits of the floats that it lacks."""
    return array.view(dtype_named(dtype))


def _run(folder: Path, args: argparse.Namespace) -> None:
    inputs = {name: array for path in args.inputs for name, array in list_arrays(path).items()}
    own, target = Rank(folder, inputs, args.seed), Path(args.outputs)
    files = {rank: target.with_suffix(f".rank{rank}{target.suffix}") for rank in own.manifest.ranks}
    with staged_arrays(files[own.rank], own(inputs) | (own.state() if args.state else {})):
        pass
    if len(files) > 1:
        _wait_for_all(own.rank, own.manifest.ranks)
    if args.shards or own.rank != own.manifest.ranks[0]:
        return
    shards = {rank: list_arrays(path) for rank, path in files.items()}
    ports = own.manifest.outputs | (own.manifest.state if args.state else {})
    wholes = {
        name: assemble(
            {rank: shards[rank][name].load() for rank in port.layout.mesh.ids}, port.layout, repr(name)
        )
        for name, port in ports.items()
    }
    with staged_arrays(target, wholes):
        pass
    for path in files.values():
        path.unlink()


def _wait_for_all(rank: int, ranks: tuple[int, ...]) -> None:
    """Through the store, since another group would be one too many on the CPU. The first rank serves it."""
    store = import_paddle().base.core.create_or_get_global_tcp_store()
    store.set(f"distir/done/{rank}", "1")
    for other in ranks if rank == ranks[0] else ():
        store.wait(f"distir/done/{other}")


def main(folder: Path) -> None:
    """The command line of a folder's `launch.py`."""
    parser = argparse.ArgumentParser(description="Runs the rank programs beside this file once.")
    parser.add_argument(
        "--inputs", action="append", default=[], metavar="FILE", help="global arrays; repeatable"
    )
    parser.add_argument(
        "--outputs", required=True, metavar="FILE", help="an .npz or .safetensors file to write"
    )
    parser.add_argument(
        "--state", action="store_true", help="also write the inputs that the program overwrote"
    )
    parser.add_argument("--shards", action="store_true", help="leave each rank's shards in OUT.rank<N>.npz")
    parser.add_argument("--seed", type=int, default=0, help="for random ops (default: 0)")
    try:
        _run(folder, parser.parse_args())
    except (DistirError, OSError) as error:
        sys.exit(f"{parser.prog}: error: {error}")
