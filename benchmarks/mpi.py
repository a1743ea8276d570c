"""Two MPI ranks beside PyTorch's DTensor on gloo, in the same two processes, with one thread each.

    mpiexec -launcher fork -iface lo -hosts 127.0.0.1 -n 2 python benchmarks/mpi.py

It needs `distir[mpi]`, an MPI library and torch. Each figure is the median over rounds of the slower
rank's time, and rounds alternate between the contenders. Both start and end with each rank's own piece,
and their results are compared. Predictions come from a `CostModel` whose latency, bandwidth and flops
are first measured with a bare all-gather and a bare matrix product.
"""

import os
import runpy
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed
import torch.nn.functional as F
from mpi4py import MPI
from threadpoolctl import threadpool_limits
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh

import distir

WORLD, MESH = MPI.COMM_WORLD, distir.Mesh([0, 1])
RANK = WORLD.rank
PLACEMENTS = {"R": Replicate(), "P": Partial(), "S[0]": Shard(0), "S[1]": Shard(1)}
RESHARDS = [("S[0]", "R"), ("S[1]", "R"), ("P", "R"), ("P", "S[0]"), ("P", "S[1]"), ("S[0]", "S[1]")]
BARE = {
    ("S[0]", "R"): WORLD.Allgather,
    ("P", "R"): WORLD.Allreduce,
    ("P", "S[0]"): WORLD.Reduce_scatter_block,
}
"""MPI's own call for a reshard, where one does it all."""
SIDES = {"4 KiB": (32, 50), "16 MiB": (2048, 3)}  # of a square of float32, and calls in a round
BATCH, TOKENS, WIDTH, HEADS = 2, 256, 1024, 16
TENSOR_PARALLEL = {
    "x": "R",
    "y": "R",
    "*_[qkv]_w": "S[1]",
    "*_up_w": "S[1]",
    "*_o_w": "S[0]",
    "*_down_w": "S[0]",
}
ROUNDS = 9


def show(line=""):
    if RANK == 0:
        print(line, flush=True)


def timed(*contenders, calls=1):
    """Seconds a call, for each."""
    rounds = [[] for _ in contenders]
    for _ in range(ROUNDS + 1):
        for work, seconds in zip(contenders, rounds):
            WORLD.Barrier()
            start = time.perf_counter()
            for _ in range(calls):
                work()
            spent, slowest = np.array(time.perf_counter() - start), np.empty(())
            request = WORLD.Iallreduce(spent, slowest, MPI.MAX)
            while not request.Test():  # a blocking call would spin, and slow a rank that works alone
                time.sleep(0.001)
            seconds.append(slowest / calls)
    return [float(statistics.median(seconds[1:])) for seconds in rounds]


def calibrated():
    def gathering(size, calls):
        own, whole = np.ones(size, np.uint8), np.empty(2 * size, np.uint8)
        return timed(lambda: WORLD.Allgather(own, whole), calls=calls)[0]

    square = np.ones((1024, 1024), np.float32)
    flops = 2 * 1024**3 / timed(lambda: square @ square)[0]
    return distir.CostModel(gathering(8, 50), 2**23 / gathering(2**23, 3), flops)


def time_reshard(source, target, side, calls, cost, devices):
    b = distir.Builder()
    b.output("y", b.input("x", (side, side)))
    plan = distir.partition(distir.annotate(b.module(), MESH, {"x": source, "y": target}), cost)
    with distir.Session(plan, backend="mpi") as session:
        shards = session.scatter({"x": np.random.default_rng(0).standard_normal((side, side), np.float32)})
        given = DTensor.from_local(torch.tensor(shards[RANK]["x"]), devices, [PLACEMENTS[source]])

        def ours():
            return session.run_shards(shards)[RANK]["y"]

        def theirs():
            return given.redistribute(devices, [PLACEMENTS[target]]).to_local()

        def bare():
            BARE[source, target](shards[RANK]["x"], np.empty(shape, np.float32))

        np.testing.assert_array_equal(ours(), theirs().numpy())
        shape = ours().shape
        distir_time, dtensor_time, *mpi_time = timed(
            ours, theirs, *([bare] if (source, target) in BARE else []), calls=calls
        )
        return distir_time, dtensor_time, min(mpi_time, default=None), plan.report.seconds


def reshards(cost, devices):
    show("| Reshard | Size | distir (µs) | DTensor (µs) | Ratio | Bare MPI (µs) | Predicted (µs) |")
    show("|---|---|--:|--:|--:|--:|--:|")
    ratios = {size: [] for size in SIDES}
    for size, (side, calls) in SIDES.items():
        for source, target in RESHARDS:
            ours, theirs, bare, predicted = time_reshard(source, target, side, calls, cost, devices)
            ratios[size].append(theirs / ours)
            show(
                f"| {source} to {target} | {size} | {ours * 1e6:,.0f} | {theirs * 1e6:,.0f} "
                f"| {theirs / ours:.1f} | {f'{bare * 1e6:,.0f}' if bare else ''} | {predicted * 1e6:,.0f} |"
            )
    ratios["all"] = [ratio for each in ratios.values() for ratio in each]
    means = (f"{size}: {statistics.geometric_mean(each):.1f}x" for size, each in ratios.items())
    show(f"\nGeometric mean of the ratios; {', '.join(means)}\n")


def torch_block(weights, devices):
    """The block of examples/transformer.py, with DTensor's column-wise and row-wise linear layers."""
    whole = {name.removeprefix("l0_"): torch.tensor(array) for name, array in weights.items()}
    cuts = {f"{name}_{part}": dim for name in ("q", "k", "v", "up") for part, dim in (("w", 1), ("b", 0))}
    cuts |= {"o_w": 0, "down_w": 0}
    split = {name: distribute_tensor(whole[name], devices, [Shard(dim)]) for name, dim in cuts.items()}

    def columns(name, x):
        return (
            DTensor.from_local(x, devices, [Replicate()]) @ split[f"{name}_w"] + split[f"{name}_b"]
        ).to_local()

    def rows(name, x):
        partial = DTensor.from_local(x, devices, [Shard(2)]) @ split[f"{name}_w"]
        return partial.redistribute(devices, [Replicate()]).to_local() + whole[f"{name}_b"]

    def norm(name, x):
        return F.layer_norm(x, (WIDTH,), whole[f"{name}_g"], whole[f"{name}_b"])

    def block():
        h, size = norm("ln1", whole["x"]), WIDTH // HEADS
        q, k, v = (columns(name, h).view(BATCH, TOKENS, -1, size).transpose(1, 2) for name in "qkv")
        mixed = torch.softmax(q @ k.transpose(2, 3) * size**-0.5, -1) @ v
        x = whole["x"] + rows("o", mixed.transpose(1, 2).reshape(BATCH, TOKENS, -1))
        return x + rows("down", F.gelu(columns("up", norm("ln2", x))))

    return block


def gpt_block(cost, devices):
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples/transformer.py"))
    module = example["transformer"](1, BATCH, TOKENS, WIDTH, HEADS)
    plan = distir.partition(distir.annotate(module, MESH, TENSOR_PARALLEL), cost)
    single = distir.partition(distir.annotate(module, distir.Mesh([0]), {}), cost)
    rng = np.random.default_rng(0)
    weights = {
        name: rng.standard_normal(tensor.shape, np.float32) * (WIDTH**-0.5 if tensor.ndim == 2 else 1)
        for name, (tensor, _) in plan.manifest.inputs.items()
    }
    alone, theirs = distir.Session(single, weights), torch_block(weights, devices)
    with distir.Session(plan, weights, backend="mpi") as session:
        for y in theirs().numpy(), alone({})["y"]:
            np.testing.assert_allclose(session.run_shards({})[RANK]["y"], y, rtol=1e-3, atol=1e-3)
        one, two, dtensor = timed(
            lambda: RANK or alone.run_shards({}), lambda: session.run_shards({}), theirs
        )
    show(f"| GPT block, {BATCH}x{TOKENS}x{WIDTH} | Measured (ms) | Predicted (ms) |\n|---|--:|--:|")
    show(f"| distir, one rank | {one * 1e3:.1f} | {single.report.seconds * 1e3:.1f} |")
    show(f"| distir, two ranks | {two * 1e3:.1f} | {plan.report.seconds * 1e3:.1f} |")
    show(f"| DTensor, two ranks | {dtensor * 1e3:.1f} | |")
    show(f"\nTwo ranks are {one / two:.2f}x one, and {dtensor / two:.2f}x DTensor's speed\n")


def overhead(ops=2000):
    b, x = distir.Builder(), np.ones(2, np.float32)
    value = first = b.input("x", x.shape)
    for _ in range(ops):
        value = b.op("add", value, first)
    b.output("y", value)
    plan = distir.partition(distir.annotate(b.module(), MESH, {"x": "R", "y": "R"}))

    def bare():
        value = x
        for _ in range(ops):
            value = np.add(value, x)

    with distir.Session(plan, {"x": x}, backend="mpi") as session:
        ours, numpy = timed(lambda: session.run_shards({}), bare)
    show(f"An add of two elements takes {ours / ops * 1e6:.2f} µs; NumPy alone, {numpy / ops * 1e6:.2f} µs")


def main():
    if WORLD.size != 2:
        raise SystemExit("start this with mpiexec -n 2")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch, threadpool_limits(1), torch.no_grad():
        store = WORLD.bcast(Path(scratch, "store").as_uri())
        torch.distributed.init_process_group("gloo", init_method=store, rank=RANK, world_size=2)
        devices, cost = init_device_mesh("cpu", (2,)), calibrated()
        show(
            f"Measured: latency {cost.latency * 1e6:.1f} µs, {cost.bandwidth / 1e9:.1f} GB/s, "
            f"{cost.flops / 1e9:.0f} GFLOP/s\n"
        )
        reshards(cost, devices)
        gpt_block(cost, devices)
        overhead()
        torch.distributed.destroy_process_group()
        WORLD.Barrier()


if __name__ == "__main__":
    main()
