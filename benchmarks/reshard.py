"""Random reshards: distir beside XLA and DTensor, and how long distir takes to plan.

    python benchmarks/reshard.py [--cases 100] [--seed 0] [--xla gpu|cpu] [--no-peers]

The cases are float32 tensors of 2 to 4 dimensions on meshes of 8 to 32 ranks; a quarter start with a
pending sum. XLA's traffic is read from the program that it compiles for H100s (see `peers.xla_devices`
for the packages; no GPU is needed). DTensor's is recorded on a fake process group, with flattened
meshes, as the better of its greedy and its least-cost planner. distir's is counted from its steps. All
are priced by the default cost model, so the ratios are of modelled times. Only planning times are
measured. The exit status is 1 if a peer is ever cheaper, or the lower bound is ever missed.
"""

import argparse
import math
import random
import statistics
import sys
import time
from typing import NamedTuple

import peers

from distir import Layout, Mesh, Tensor, parse_layout, plan_reshard
from distir.planning.reshard import reshard_seconds
from distir.planning.traffic import least_received, total_traffic

MESHES = [(8,), (2, 4), (4, 4), (2, 2, 2), (2, 4, 4)]
EXTENTS = {2: (1024, 2048, 3072, 4096), 3: (64, 128, 192, 256, 512), 4: (32, 64, 96, 128)}


class Case(NamedTuple):
    shape: tuple[int, ...]
    mesh: tuple[int, ...]
    source: list[str]
    target: list[str]


def draw_case(rng, number):
    mesh, ndim = MESHES[number % len(MESHES)], rng.choice(list(EXTENTS))
    words = ["R", *(f"S{dim}" for dim in range(ndim))]
    source = target = []
    while source == target:
        source, target = rng.choices(words, k=len(mesh)), rng.choices(words, k=len(mesh))
    if number % 4 == 3:
        source = [rng.choice([word, word, "P"]) for word in source]
        source[rng.randrange(len(mesh))] = "P"
    return Case(tuple(rng.choices(EXTENTS[ndim], k=ndim)), mesh, source, target)


def distir_figures(case):
    tensor, mesh = Tensor(case.shape), Mesh.from_shape(case.mesh)
    source, target = (parse_layout(",".join(end), mesh, tensor.ndim) for end in (case.source, case.target))
    plan = plan_reshard(tensor, source, target)
    received, bound = total_traffic(plan.steps, tensor).received.max(), least_received(tensor, source, target)
    return {"received": received / 4, "collectives": plan.collectives, "at_bound": bound in (None, received)}


def xla_figures(case, devices):
    import jax

    pending = "P" in case.source  # only explicit meshes can say so
    source, target = (
        peers.xla_sharding(devices, case.mesh, end, len(case.shape), pending)
        for end in (case.source, case.target)
    )
    function = jax.jit(lambda x: jax.reshard(x, target) if pending else x, out_shardings=target)
    compiled = function.lower(jax.ShapeDtypeStruct(case.shape, "float32", sharding=source)).compile()
    return peers.xla_tally(compiled.as_text(), math.prod(case.mesh))


def dtensor_figures(case):
    def planned(min_cost):
        with peers.dtensor_mesh(case.mesh, flatten=True, min_cost=min_cost) as mesh:
            x = peers.dtensor_input(mesh, case.shape, case.source)
            return peers.dtensor_tally(lambda: x.redistribute(mesh, peers.dtensor_placements(case.target)))

    return min(planned(False), planned(True), key=peers.seconds)


def compare(cases, backend):
    """Print the ratios, and return whether distir met its targets."""
    devices = peers.xla_devices(backend, max(map(math.prod, MESHES)))
    ratios, faults = {}, 0
    for case in cases:
        ours = distir_figures(case)
        theirs = {"XLA": xla_figures(case, devices), "DTensor": dtensor_figures(case)}
        if not ours["at_bound"] or peers.seconds(ours) > 1.001 * min(map(peers.seconds, theirs.values())):
            print("short:", case, ours, theirs)
            faults += 1
        for peer, figures in theirs.items() if ours["collectives"] else ():
            for kind in ("all", "with P" if "P" in case.source else "without P"):
                ratios.setdefault((peer, kind), []).append(peers.seconds(figures) / peers.seconds(ours))
    print(f"{len(cases) - faults}/{len(cases)} at the bound and no dearer than either peer")
    print("peer's modelled time over distir's, where data moves:")
    for (peer, kind), found in sorted(ratios.items()):
        mean = statistics.geometric_mean(found)
        print(f"  {peer:8}{kind:10}{len(found):4} cases  mean {mean:.2f}x  most {max(found):.1f}x")
    return not faults


def draw_layout(rng, mesh, ndim, pending):
    dims, sums = [()] * ndim, []
    for turn, axis in enumerate(rng.sample(range(mesh.ndim), mesh.ndim)):
        if pending and (turn == 0 or rng.random() < 0.2):
            sums.append((axis, "sum"))
        elif rng.random() < 0.7:
            dims[rng.randrange(ndim)] += (axis,)
    return Layout(mesh, tuple(dims), tuple(sums))


def milliseconds(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return 1e3 * (time.perf_counter() - start)


def time_planning(rng):
    print("milliseconds for one new plan (median), and for the prices of n x n new pairs:")
    for mesh_shape, shape, n in [
        ((2, 4), (8, 1024, 1024), 30),
        ((2, 4), (7, 1024, 1024), 30),
        ((2, 4, 4), (64, 32, 1024, 128), 220),
        ((2, 4, 4), (7, 32, 1024, 128), 220),
        ((8, 8, 4, 4, 4), (4096, 4096, 4096), 40),
        ((8, 8, 4, 4, 4), (64, 32, 1024, 128), 40),
        ((8, 8, 4, 4, 4), (7, 1, 1024), 40),
    ]:
        tensor, mesh = Tensor(shape), Mesh.from_shape(mesh_shape)
        sources, targets = (
            [draw_layout(rng, mesh, len(shape), rng.random() < share) for _ in range(n)]
            for share in (0.5, 0.2)
        )
        one = statistics.median(milliseconds(plan_reshard, tensor, *pair) for pair in zip(sources, targets))
        matrix = milliseconds(reshard_seconds, tensor, sources, targets)
        print(f"  mesh {mesh_shape!s:16} {tensor!s:24} plan {one:5.2f}   {n:3} x {n:<3} {matrix:6.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cases", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--xla", choices=("gpu", "cpu"), default="gpu")
    parser.add_argument("--no-peers", action="store_true", help="only time the planner")
    args = parser.parse_args()
    time_planning(random.Random(args.seed))
    rng = random.Random(args.seed)
    return not (args.no_peers or compare([draw_case(rng, number) for number in range(args.cases)], args.xla))


if __name__ == "__main__":
    sys.exit(main())
