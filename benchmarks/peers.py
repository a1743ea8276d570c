"""The ring cost model, and how the collectives of XLA and DTensor are read.

Placements are one string per mesh axis: "R", "P" or "S<dim>". Mesh axes on the
same tensor dimension nest in mesh-axis order. Ranks are numbered row-major.
"""

import contextlib
import itertools
import math
import os
import re

from distir import CostModel

# Elements a rank receives per element of its input, in a group of n ranks.
RING = {
    "all_gather": lambda n: n - 1,
    "reduce_scatter": lambda n: (n - 1) / n,
    "all_reduce": lambda n: 2 * (n - 1) / n,
    "all_to_all": lambda n: (n - 1) / n,
    "collective_permute": lambda n: 1,
}


def tally(steps):
    """Total a list of [kind, group size, input elements]."""
    received = sum(RING[kind](n) * size for kind, n, size in steps)
    return {"received": round(received), "collectives": len(steps), "steps": steps}


def local_shape(shape, mesh, placements):
    shape = list(shape)
    for n, p in zip(mesh, placements):
        if p[0] == "S":
            shape[int(p[1:])] //= n
    return shape


def seconds(figures, itemsize=4):
    """A tally, or a report in elements, under the default cost model."""
    return figures["received"] * itemsize / CostModel.bandwidth + figures["collectives"] * CostModel.latency


H100 = """gpu_device_info {
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 core_count: 132 fpus_per_core: 128
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  memory_bandwidth: 3352320000000 l2_cache_size: 52428800 clock_rate_ghz: 1.98
  device_memory_size: 84978434048 cuda_compute_capability { major: 9 }
  registers_per_core_limit: 65536 registers_per_block_limit: 65536 }
platform_name: "CUDA" dnn_version_info { major: 9 minor: 10 } device_description_str: "H100"
"""


def xla_devices(backend, count):
    """Devices to compile for. Call before importing jax.

    "gpu" compiles ahead of time for H100s and needs no GPU, only the packages
    jax-cuda12-pjrt, jax-cuda12-plugin and nvidia-cuda-nvcc-cu12. It is the fair
    figure: the CPU pipeline does not fuse all-reduce + slice into reduce-scatter.
    """
    os.environ["JAX_PLATFORMS"] = "cpu"
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # XLA warns of each tensor that it gathers whole
    os.environ["XLA_FLAGS"] = (
        f"--xla_force_host_platform_device_count={count} "
        "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false"
    )
    import jax
    from jax.experimental.topologies import get_topology_desc

    if backend == "cpu":
        return jax.devices()
    return get_topology_desc("h100", "cuda", target_config=H100, topology=f"1x1x{count}").devices


def xla_sharding(devices, mesh, placements, rank, explicit=False):
    import numpy as np
    from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

    names = "abc"[: len(mesh)]
    types = (AxisType.Explicit if explicit else AxisType.Auto,) * len(mesh)
    grid = Mesh(np.array(devices[: math.prod(mesh)]).reshape(mesh), tuple(names), axis_types=types)

    def axes(placement):
        return tuple(a for a, p in zip(names, placements) if p == placement)

    dims = [axes(f"S{d}") or None for d in range(rank)]
    return NamedSharding(grid, PartitionSpec(*dims, unreduced=set(axes("P"))))


def _group_size(line, ranks):
    text = line.split("replica_groups=")[1]
    if m := re.match(r"\{\{([\d,]+)\}", text):  # {{0,1},{2,3}}
        return m[1].count(",") + 1
    if m := re.match(r"\[\d+,(\d+)\]<=", text):  # [2,4]<=[8]
        return int(m[1])
    if m := re.match(r"mesh\[(.*?)\].*?\{(.*?)\}", text):  # mesh['a'=4,'b'=2] {'a':(2)2,'b'}
        sizes = dict(re.findall(r"'(\w+)'=(\d+)", m[1]))
        used = re.findall(r"'(\w+)'(?::\(\d+\)(\d+))?", m[2])
        return math.prod(int(sub or sizes[axis]) for axis, sub in used)
    assert text.startswith("{}"), line
    return ranks


def xla_tally(hlo, ranks):
    """Tally compiled HLO. A rank that a permute leaves in place receives nothing."""
    assert " while(" not in hlo, "loops would need trip counts"
    names = "|".join(kind.replace("_", "-") for kind in RING)
    sizes, steps, idle = {}, [], [0] * ranks
    for line in hlo.splitlines():
        if m := re.match(r"\s*(?:ROOT )?(%\S+) = \w+\[([\d,]*)\]", line):
            sizes[m[1]] = math.prod(int(d) for d in m[2].split(",") if d)
        if m := re.search(rf" ({names})(?:-start)?\((.*?)\)", line):
            kind = m[1].replace("-", "_")
            size = sum(sizes[v] for v in re.findall(r"%[\w.-]+", m[2]))
            if kind == "collective_permute":
                pairs = re.search(r"source_target_pairs=\{(.*?\})\}", line)[1]
                moved = {int(t) for s, t in re.findall(r"(\d+),(\d+)", pairs) if s != t}
                idle = [x + size * (r not in moved) for r, x in enumerate(idle)]
                steps.append([kind, ranks, size])
            else:
                steps.append([kind, _group_size(line, ranks), size])
    result = tally(steps)
    result["received"] -= min(idle)
    return result


@contextlib.contextmanager
def dtensor_mesh(shape, flatten=False, min_cost=False):
    """A mesh on the fake process group that issues the collectives a GPU mesh would.

    flatten: create every flattened sub-mesh, so that DTensor merges collectives.
    min_cost: use the graph-search redistribute planner instead of the greedy one.
    """
    import logging

    import torch
    import torch.distributed as dist
    from torch.distributed.device_mesh import _mesh_resources, init_device_mesh
    from torch.distributed.tensor import _redistribute, placement_types
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def all_to_all(x, gather_dim, shard_dim, mesh, axis):  # the non-CPU branch
        group = mesh.get_group(axis).group_name
        return torch.ops._dtensor.shard_dim_alltoall(x, gather_dim, shard_dim, group)

    logging.disable(logging.WARNING)
    placement_types.shard_dim_alltoall = all_to_all
    _mesh_resources.num_devices_per_host = lambda _: 1 << 20  # all links cost the same
    dtensor_clear_caches()
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=math.prod(shape))
    try:
        names = tuple("abc"[: len(shape)])
        mesh = init_device_mesh("cpu", tuple(shape), mesh_dim_names=names)
        for k in range(2, len(names) + 1) if flatten else ():
            for axes in itertools.combinations(names, k):
                mesh[axes]._flatten()
        with _redistribute.use_min_cost_redistribution_plan(min_cost):
            yield mesh
    finally:
        dist.destroy_process_group()


def dtensor_clear_caches():
    from torch.distributed.tensor import _redistribute, debug

    debug._clear_sharding_prop_cache()
    _redistribute._gen_transform_infos.cache_clear()
    _redistribute.clear_redistribute_planner_cache()


def dtensor_placements(placements):
    from torch.distributed.tensor import Partial, Replicate, Shard

    return [Shard(int(p[1:])) if p[0] == "S" else {"R": Replicate, "P": Partial}[p]() for p in placements]


def dtensor_input(mesh, shape, placements, dtype="float32"):
    import torch
    from torch.distributed.tensor import DTensor

    local = torch.empty(
        local_shape(shape, mesh.shape, placements), dtype=getattr(torch, dtype), device="meta"
    )
    return DTensor.from_local(local, mesh, dtensor_placements(placements), run_check=False)


def dtensor_tally(run):
    """Call run() and tally the collectives it issues."""
    from torch.distributed.distributed_c10d import _resolve_process_group
    from torch.distributed.tensor import DTensor
    from torch.utils._python_dispatch import TorchDispatchMode

    kinds = {
        "all_gather_into_tensor": "all_gather",
        "reduce_scatter_tensor": "reduce_scatter",
        "all_reduce": "all_reduce",
        "shard_dim_alltoall": "all_to_all",
    }
    steps = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if DTensor in types:
                return NotImplemented  # see the local calls that it turns into
            name = func._opname
            if ("c10d" in func.namespace or func.namespace == "_dtensor") and name not in (
                "wait_tensor",
                "_wrap_tensor_autograd",
            ):
                group = _resolve_process_group(args[-1]) if isinstance(args[-1], str) else args[-1]
                steps.append([kinds[name], group.size(), args[0].numel()])
            return func(*args, **(kwargs or {}))

    with Recorder():
        run()
    return tally(steps)
