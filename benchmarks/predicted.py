"""The timeline beside real training steps, on two MPI ranks of one thread each.

    mpiexec -launcher fork -iface lo -hosts 127.0.0.1 -n 2 python benchmarks/predicted.py [llama-384 ...]

The steps are those of examples/training_step.py in float32: cross entropy, gradients, clipping and AdamW.
Predictions are `plan.report` under the cluster `local`, which knows nothing of these steps. A time is the
median over rounds of the slower rank's, and each round runs every plan of a model once. A peak is the
higher rank's in the second step, as tracemalloc sees it, with the weights, their state and the batch.
"One rank" runs the whole batch on one core, while the other sleeps. All plans must give the same losses.
A step is timed again if other processes took over 3% of it, so on a busy machine the script waits.
"""

import re
import statistics
import sys
import time
import tracemalloc
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from mpi4py import MPI
from threadpoolctl import threadpool_limits

import distir
from distir.convert.from_xdsl import read
from distir.formats.cluster_line import spell_line
from distir.graph.nodes import port
from distir.runtime.local import this_machine
from distir.runtime.simulator import Simulator

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import training_step

WORLD = MPI.COMM_WORLD
ROUNDS, MICRO_BATCHES, CLASSES = 3, 8, 512
MOST_STOLEN = 0.03
DATA, ALONE = ("x", "ids", "labels"), "one rank"


def mlp(step, width, layers=8):
    x = step.b.input("x", [2**21 // width // 16 * 16, width])
    for layer in range(layers - 1):
        x = step.apply("gelu", step.linear(f"l{layer}", x, width), approximate=True)
    return step.finish(step.linear("head", x, width))


def llama(step, width, layers=4, batch=16, tokens=128):
    training_step.VOCABULARY = CLASSES
    return training_step.llama(step, layers, width, width * 11 // 4, heads=8, batch=batch, tokens=tokens)


MODELS = {"mlp": mlp, "llama": llama}


class OneRank(Simulator):
    """Updates the weights in place, as the ranks of a job do."""

    ends_on_fault = True


def plans_of(module, cluster):
    inputs = {name: port(node).tensor for name, node in read(module).inputs().items()}

    def plan(ranks, is_split, **options):
        layouts = {name: "S[0]" if is_split(name) else "R" for name in inputs}
        return distir.partition(
            distir.annotate(module, distir.Mesh(ranks), layouts), cluster=cluster, **options
        )

    plans = {
        ALONE: plan("1", lambda _: False),
        "data-parallel": plan("2", lambda name: name in DATA),
        "sharded": plan("2", lambda name: name in DATA or inputs[name].ndim == 2),
    }
    for schedule in "1f1b", "interleaved", "zero-bubble":
        plans[schedule] = plan("2", lambda _: False, stages=2, micro_batches=MICRO_BATCHES, schedule=schedule)
    return plans


def arrays_for(plan):
    rng = np.random.default_rng(0)

    def array(name, tensor):
        if not tensor.is_float:
            return rng.integers(CLASSES // 2, size=tensor.shape)
        for suffix, value in {"_pow": 0.9, "_rate": 1e-4, ".m1": 0, ".m2": 0}.items():
            if name.endswith(suffix):
                return np.full(tensor.shape, value, np.float32)
        return rng.standard_normal(tensor.shape, np.float32) * (
            1 if name in DATA else tensor.shape[0] ** -0.5
        )

    return {name: array(name, tensor) for name, (tensor, _) in plan.manifest.inputs.items()}


def highest(figure):
    """The most of any rank. A blocking call would spin, and slow a rank that works alone."""
    own, most = np.array(float(figure)), np.empty(())
    request = WORLD.Iallreduce(own, most, MPI.MAX)
    while not request.Test():
        time.sleep(0.002)
    return float(most)


def undisturbed(work):
    """The slower rank's time for some work, or None if another process took a rank's core meanwhile."""
    WORLD.Barrier()
    start, used = time.perf_counter(), time.thread_time()
    work()
    spent, used = time.perf_counter() - start, time.thread_time() - used
    seconds, stolen = highest(spent), highest(spent - used)
    return seconds if stolen < MOST_STOLEN * seconds else None


def spin(seconds=0.03):
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        pass


class Run:
    """A plan in training. Only the first process runs a plan of one rank."""

    def __init__(self, plan, arrays, stack):
        is_alone, self.losses, self.session = len(plan.manifest.ranks) == 1, [], None
        if not (is_alone and WORLD.rank):
            weights = {name: array for name, array in arrays.items() if name not in DATA}
            self.session = distir.Session(plan, weights, backend=OneRank() if is_alone else "mpi")
            self.batch = stack.enter_context(self.session).scatter(
                {n: arrays[n] for n in arrays.keys() - weights}
            )

    def step(self):
        outputs = self.session.run_shards(self.batch) if self.session else {}
        self.losses.append(float(outputs.get(WORLD.rank, {}).get("loss", 0)))

    def seconds(self):
        """On a busy machine, this waits until a step has had the cores to itself."""
        while not (undisturbed(spin) and (seconds := undisturbed(self.step))):
            time.sleep(0.5)
        return seconds

    def peak(self):
        """Memory that was taken before tracing began is not seen, so it is added."""
        self.step()  # the first step copies the caller's weights
        held = [self.session.held, self.batch] if self.session else []
        inputs = sum(array.nbytes for shards in held for array in shards[WORLD.rank].values())
        del held
        tracemalloc.start()
        self.step()
        _, taken = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return highest(inputs + taken)


def compare(model, cluster):
    kind, width = model.split("-")
    plans = plans_of(MODELS[kind](training_step.Step("float32"), int(width)), cluster)
    arrays = arrays_for(plans[ALONE])
    with ExitStack() as stack:
        runs = {name: Run(plan, arrays, stack) for name, plan in plans.items()}
        peaks = {name: run.peak() for name, run in runs.items()}
        rounds = [{name: run.seconds() for name, run in runs.items()} for _ in range(ROUNDS)]
    medians = {name: statistics.median(each[name] for each in rounds) for name in plans}
    losses = {name: [highest(loss) for loss in run.losses[:ROUNDS]] for name, run in runs.items()}
    for name, plan in plans.items():
        np.testing.assert_allclose(losses[name], losses[ALONE], rtol=1e-4)
        seconds, peak, report = medians[name], peaks[name], plan.report
        show(
            f"| {model} | {name} | {seconds * 1e3:.0f} | {report.seconds / seconds - 1:+.0%} "
            f"| {peak / 1e6:.0f} | {report.peak_bytes / peak - 1:+.0%} | {medians[ALONE] / seconds:.2f} |"
        )


def show(line):
    if WORLD.rank == 0:
        print(line, flush=True)


def main(models):
    if WORLD.size != 2 or not all(re.fullmatch(r"(mlp|llama)-\d+", model) for model in models):
        raise SystemExit(__doc__)
    with threadpool_limits(1):
        while not all(undisturbed(spin) for _ in range(5)):
            time.sleep(1)
        cluster = distir.load_cluster("local")
        show(f"{spell_line(this_machine())}\n")
        show(
            "| Model | Plan | ms | Predicted | Peak MB | Predicted | Speed-up |\n"
            "|---|---|--:|--:|--:|--:|--:|"
        )
        for model in models:
            compare(model, cluster)


if __name__ == "__main__":
    main(sys.argv[1:] or ["mlp-512", "mlp-1024", "llama-256", "llama-512"])
