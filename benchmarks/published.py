"""Prices published training runs in their own configurations, and compares the timeline with their times.

python benchmarks/published.py [fit | megatron | torchtitan]

`fit` finds two rates of the `a100` preset from the 22B and 175B runs alone, by least squares on the relative
errors. It plans each run once, and times its schedule under each guess. `megatron` compiles all eight with
the preset as it stands, and checks in the ranks' programs that the plans are Megatron's. `torchtitan` does
the runs of Llama 3.1 8B without float8. With no argument, all three run.

The times are from Korthikanti et al., arXiv 2205.05198, Table 5, and from torchtitan's benchmarks of
December 2024.
"""

import itertools
import resource
import sys
import time
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from distir.passes.timeline import Timeline
from distir.passes.timeline.meter import Meter
from megatron import Gpt
from scipy.optimize import brentq, least_squares
from training_step import Step, llama

import distir
from distir.graph.nodes import MICRO_BATCHES
from distir.planning.topology import PartialTopology

PEAKS = {"flops": 312e12, "memory_bandwidth": 2e12}
"""The rates that are fitted, as shares of these."""


class Run(NamedTuple):
    """A GPT on `stages` machines of eight A100s, each with `chunks` parts of it, and its seconds a step."""

    name: str
    layers: int
    width: int
    heads: int
    stages: int
    chunks: int
    batch: int
    micro_batch: int
    full: float
    selective: float

    @property
    def cluster(self):
        """Nothing bounds the memory, so that the planner changes nothing."""
        return f"a100,machines={self.stages},overlap=0,memory=1TB"


FITTED = [
    Run("22B", 48, 6144, 64, 1, 1, 4, 4, 1.42, 1.10),
    Run("175B", 96, 12288, 96, 8, 3, 64, 1, 18.13, 13.75),
]
HELD_OUT = [
    Run("530B", 105, 20480, 128, 35, 3, 280, 1, 49.05, 37.83),
    Run("1T", 128, 25600, 160, 64, 1, 512, 1, 94.42, 71.49),
]
MODES = ("full", "selective")
TORCHTITAN = {8: ((6667, 77.0), (5762, 82.4)), 128: ((6514, 62.0), (5605, 67.0))}
"""By the number of GPUs, each one's tokens a second and GiB: compiled, and then eager."""


def megatron_plan(run, mode):
    mesh = distir.Mesh(f"pp={run.stages},tp=8")
    module = Gpt(mesh, mode == "selective").module(run.layers, run.width, run.heads, run.batch)
    chunk = run.layers // (run.stages * run.chunks)
    return distir.partition(
        module,
        cluster=run.cluster,
        stages=["emb", *(f"l{index}.*" for index in range(chunk, run.layers, chunk))],
        micro_batches=run.batch // run.micro_batch,
        schedule=f"interleaved:{run.chunks}" if run.chunks > 1 else "1f1b",
        recompute="marked",
    )


def check_is_megatrons(plan, run, mode):
    """Each stage's program must have its share of the layers, and Megatron's ops and collectives for each."""
    wanted = {"softmax_grad": 1, "softmax": 2}
    if mode == "full":
        wanted |= {"linear_v2": 8, "all_reduce": 6, "reduce_scatter": 0}
    else:
        wanted |= {"linear_v2": 4, "all_reduce": 0, "reduce_scatter": 4, "all_gather": 4}
    for stage in range(run.stages):
        nodes = plan.graph(8 * stage).nodes
        body = next((node.blocks[0].nodes for node in nodes if node.name == MICRO_BATCHES), nodes)
        counts = Counter(node.name.partition(".")[2] for node in body)
        for name, each in wanted.items():
            is_at_end = stage in (0, run.stages - 1)
            spare = (
                6 if is_at_end and name.startswith(("all_", "reduce_")) else 0
            )  # the embedding and the loss
            extra = counts[name] - each * run.layers // run.stages
            assert 0 <= extra <= spare, f"{run.name} {mode}: stage {stage} has {extra} more of {name}"


def retimed(plan, line):
    """The seconds of a plan's schedule on another cluster of the same shape."""
    cluster = distir.load_cluster(line)
    flat = cluster.cost(distir.CostModel())
    cost = replace(flat, topology=PartialTopology(cluster, plan.cost.topology.devices, flat))
    timeline = Timeline(plan.timeline.phases, Meter(plan.scheduled, cost))
    return max(lane.seconds for lane in timeline.timed_lanes)


def fit():
    plans = [(run, mode, megatron_plan(run, mode)) for run in FITTED for mode in MODES]

    def errors(shares):
        rates = ",".join(f"{name}={share * peak}" for (name, peak), share in zip(PEAKS.items(), shares))
        return [retimed(plan, f"{run.cluster},{rates}") / getattr(run, mode) - 1 for run, mode, plan in plans]

    found = least_squares(errors, [0.75] * len(PEAKS), bounds=(0.1, 1), diff_step=0.01, xtol=1e-3)
    for (name, peak), share in zip(PEAKS.items(), found.x):
        print(f"{name}={share * peak:.3g}: {share:.0%} of the peak")
    print("errors:", *(f"{error:+.1%}" for error in found.fun))


def megatron():
    print("run, recomputed, published s, modelled s, error, peak GB; CPU s to build and plan, most MB so far")
    errors = []
    for run, mode in itertools.product(FITTED + HELD_OUT, MODES):
        start = time.process_time()
        report = (plan := megatron_plan(run, mode)).report
        spent, held = time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
        check_is_megatrons(plan, run, mode)
        errors.append(report.seconds / getattr(run, mode) - 1)
        print(
            f"{run.name:5} {mode:10} {getattr(run, mode):6.2f} {report.seconds:6.2f} {errors[-1]:+6.1%} "
            f"{report.peak_bytes / 1e9:5.1f}; {spent:5.1f} {held:5.0f}",
            flush=True,
        )
        del plan
    for name, sizes in ("all eight", np.abs(errors)), ("held out", np.abs(errors[2 * len(FITTED) :])):
        print(f"{name}: mean {sizes.mean():.2%}, worst {sizes.max():.2%}")


class Selective(Step):
    """torchtitan's selective recomputation keeps the results of attention and of every other product.
    Each of those is a region of its own, within that of its layer."""

    def linear(self, name, x, width):
        is_kept = name.endswith((".q", ".v", ".gate", ".down"))
        with self.recomputed(-len(self.tape) if is_kept else None):
            return super().linear(name, x, width)

    def flash_attention(self, q, k, v):
        with self.recomputed(-len(self.tape)):
            return super().flash_attention(q, k, v)


def torchtitan_plan(gpus, tokens):
    step = Selective("bfloat16")
    module = llama(step, 32, 4096, 14336, 32, 2 * gpus, tokens, recompute=True)
    module = distir.annotate(module, f"dp={gpus}", dict.fromkeys(["ids", "labels", *step.weights], "S[0]"))
    line = f"h100,machines={gpus // 8},memory=96GB,memory_bandwidth=2.4e12"
    return distir.partition(module, cluster=line, micro_batches=1, recompute="marked"), line


def torchtitan(tokens=8192):
    plans = {gpus: torchtitan_plan(gpus, tokens) for gpus in TORCHTITAN}

    def speed(gpus, flops):
        plan, line = plans[gpus]
        return 2 * tokens / retimed(plan, f"{line},flops={flops}")

    flops = brentq(lambda flops: speed(8, flops) - TORCHTITAN[8][0][0], 1e14, 1e15, rtol=1e-3)
    for gpus, (plan, _) in plans.items():
        modelled, peak = 2 * tokens / plan.report.seconds, plan.report.peak_bytes / 2**30
        print(f"{gpus} GPUs: {modelled:.0f} tokens/s, {peak:.1f} GiB")
        for kernels, (published, held) in zip(("compiled", "eager"), TORCHTITAN[gpus]):
            print(f"  {kernels}: time {published / modelled - 1:+.1%}, memory {peak / held - 1:+.1%}")
        print(f"  with flops={flops:.3g}, fitted to the compiled run on 8: {speed(gpus, flops):.0f} tokens/s")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (fit, megatron, torchtitan)}
    if not parts.keys() >= set(sys.argv[1:]):
        sys.exit(__doc__)
    for name in sys.argv[1:] or parts:
        parts[name]()
