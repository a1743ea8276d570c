"""Whole-program plans beside XLA's and DTensor's, as modelled times of one step on 8 ranks.

    python benchmarks/plans.py [--count 24] [--first-seed 0] [--patience 5] [--kinds forward coarse fine]

Needs jax with the packages that `peers.xla_devices` names, but no GPU. The models are the named ones of
models.py and `--count` randomly annotated MLPs and GPT blocks. Each is compiled as a forward pass, and as
the coarse and the fine training step of training.py, which are first run at a small size to check that
distir and JAX compute the same. XLA's plan is the HLO that Shardy and the GPU pipeline compile.

DTensor is compared on the forward passes, if torch is installed. Its plan is what it dispatches on rank 0,
with flattened meshes and the better of its two planners. On three mesh axes they can search for many
minutes, so each is stopped after `--patience` seconds of CPU time; the table marks those models.

The default cost model prices all three: work, bytes received and collectives, on the busiest rank. Work
is that of the matrix products, at 2 flops a multiply-add. Other ops count for nobody, as each compiler
cuts and fuses them differently. Nothing runs on a device.
The exit status is 1 if a peer's plan is faster than distir's anywhere.
"""

import argparse
import contextlib
import importlib.util
import json
import math
import re
import signal
import statistics
import sys
from typing import NamedTuple

import peers
from distir.passes.box import steps_of
from models import NAMED, RANKS, JaxOps, TorchOps, drawn, module_of
from training import GRAINS, check_agreement, inputs_of, jax_step, outputs_of, step_module

import distir
from distir.graph.nodes import STEP, leaves

KINDS = ("forward", *GRAINS)
TIE = 1.001
"""distir also weighs the work that is not counted here, so times this close are equal."""


class Figures(NamedTuple):
    flops: int
    received: int
    """In float32 elements."""
    collectives: int
    steps: list

    @property
    def seconds(self):
        return self.flops / distir.CostModel.flops + peers.seconds(self._asdict())

    def __str__(self):
        return (
            f"{self.seconds * 1e3:.4f} ms: {self.flops:,} flops, {self.received:,} elements received, "
            f"{self.collectives} collectives" + "".join(f"\n      {step}" for step in self.steps)
        )


def from_tally(flops, tally):
    steps = [f"{kind} of {size:,} elements in a group of {n}" for kind, n, size in tally["steps"]]
    return Figures(flops, tally["received"], tally["collectives"], steps)


def product_flops(program):
    """The work of the matrix products in a rank's graph. A gradient op has one for each of its results."""
    flops = 0
    for node in program.walk():
        if node.name in ("pd_op.matmul", "pd_op.matmul_grad"):
            product = node.results[0] if node.name == "pd_op.matmul" else node.operands[2]
            depth = node.operands[0].shape[-2 if node.attrs.get("transpose_x") else -1]
            flops += 2 * product.tensor.size * depth * len(leaves(node.results))
    return flops


def distir_figures(model, kind):
    plan = distir.partition(module_of(model) if kind == "forward" else step_module(model, kind))
    steps = [
        "; ".join(
            f"{step.kind} of {tensor} from {step.source} to {step.target}" for step, tensor in steps_of(node)
        )
        for node in plan.boxed.walk()
        if node.name == STEP
    ]
    each = (
        Figures(product_flops(plan.graph(rank)), load.received_bytes // 4, load.collectives, steps)
        for rank, load in plan.loads.items()
    )
    return max(each, key=lambda figures: figures.seconds)


def hlo_flops(hlo):
    """The work of the dots and the cuBLAS calls in compiled HLO."""
    shapes, flops = {}, 0
    for name, dims, rest in re.findall(r"^\s*(?:ROOT )?(%\S+) = \(?\w+\[([\d,]*)\](.*)", hlo, re.MULTILINE):
        shapes[name] = json.loads(f"[{dims}]")
        if contracted := re.search(r'lhs_contracting_(?:dims=\{|dimensions":\[)([\d,"]*)', rest):
            left = shapes[re.search(r" (?:dot|custom-call)\((%[\w.-]+)", rest)[1]]
            depth = math.prod(left[int(dim)] for dim in re.findall(r"\d+", contracted[1]))
            flops += 2 * math.prod(shapes[name]) * depth
    return flops


def xla_figures(model, kind, devices):
    import jax

    def sharding(words, shape):
        return peers.xla_sharding(devices, model.mesh, words.split(), len(shape))

    def step(arrays):
        if kind == "forward":
            return {"y": model.forward(JaxOps(), **arrays)}
        return jax_step(model, kind, **arrays)

    given, wanted = (
        (model.inputs, {"y": model.output}) if kind == "forward" else (inputs_of(model), outputs_of(model))
    )
    inputs = {
        name: jax.ShapeDtypeStruct(model.shape(name), "float32", sharding=sharding(words, model.shape(name)))
        for name, words in given.items()
    }
    outputs = {name: sharding(wanted[name], x.shape) for name, x in jax.eval_shape(step, inputs).items()}
    hlo = jax.jit(step, out_shardings=outputs).lower(inputs).compile().as_text()
    return from_tally(hlo_flops(hlo), peers.xla_tally(hlo, RANKS))


def dtensor_run(model, mesh):
    from torch._subclasses import FakeTensor
    from torch.distributed.tensor import DTensor
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils.flop_counter import flop_registry

    flops = []

    class LocalWork(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if DTensor in types:
                return NotImplemented  # see the local calls that it turns into
            result = func(*args, **(kwargs or {}))
            # DTensor infers shapes by running the global op on fake tensors.
            if func.overloadpacket in flop_registry and not isinstance(args[0], FakeTensor):
                flops.append(flop_registry[func.overloadpacket](*args, **(kwargs or {}), out_val=result))
            return result

    inputs = {
        name: peers.dtensor_input(mesh, model.shape(name), words.split())
        for name, words in model.inputs.items()
    }

    def step():
        with LocalWork():
            model.forward(TorchOps(), **inputs).redistribute(
                mesh, peers.dtensor_placements(model.output.split())
            )

    tally = peers.dtensor_tally(step)
    return from_tally(sum(flops), tally)


@contextlib.contextmanager
def cpu_limit(seconds):
    """Raises TimeoutError, whatever DTensor's dispatcher has made of the interruption."""
    signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    try:
        yield
    finally:
        left, _ = signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        if not left:
            raise TimeoutError


def dtensor_plan(model, min_cost, patience):
    """One planner's figures, or why it has none. It refuses some layouts only on flattened meshes."""
    for flatten in (True, False):
        try:
            with peers.dtensor_mesh(model.mesh, flatten, min_cost) as mesh, cpu_limit(patience):
                return dtensor_run(model, mesh)
        except TimeoutError:
            return "was stopped"
        except (RuntimeError, AssertionError):
            continue
    return "refuses"


def dtensor_figures(model, patience):
    """The better plan of DTensor's two planners, if either has one, and a note on any that has none."""
    if not importlib.util.find_spec("torch"):
        return None, "torch is not installed"
    plans = {name: dtensor_plan(model, name == "min-cost", patience) for name in ("greedy", "min-cost")}
    found = [plan for plan in plans.values() if isinstance(plan, Figures)]
    notes = [f"{name} {plan}" for name, plan in plans.items() if isinstance(plan, str)]
    return min(found, key=lambda figures: figures.seconds, default=None), ", ".join(notes)


def compare(model, kind, devices, patience):
    """Print a row of the table. Returns distir's figures, and those of each peer that has a plan."""
    ours, theirs, note = distir_figures(model, kind), {"XLA": xla_figures(model, kind, devices)}, ""
    if kind == "forward":
        theirs["DTensor"], note = dtensor_figures(model, patience)
    cells = [
        f"{peer.seconds / ours.seconds:9.2f} {peer.flops / ours.flops:5.2f}" if peer else f"{'-':>9} {'-':>5}"
        for peer in theirs.values()
    ]
    mesh, tokens = "x".join(map(str, model.mesh)), math.prod(model.tokens)
    row = f"{model.name:22} {kind:7} {mesh:>5} {tokens:7} {ours.seconds * 1e3:10.3f}"
    print(row, *cells, note, flush=True)
    return ours, {name: peer for name, peer in theirs.items() if peer}


def summarize(title, results):
    for peer in ("XLA", "DTensor"):
        if ratios := [theirs[peer].seconds / ours.seconds for ours, theirs in results if peer in theirs]:
            faster, slower = sum(r > TIE for r in ratios), sum(r * TIE < 1 for r in ratios)
            print(
                f"{title}: {statistics.geometric_mean(ratios):.2f}x {peer} in the geometric mean, "
                f"{statistics.median(ratios):.2f}x in the median; "
                f"faster on {faster}, level on {len(ratios) - faster - slower}, slower on {slower}"
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--count", type=int, default=24, help="how many random models")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--patience", type=float, default=5, help="CPU seconds for each DTensor planner")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS, help="which programs to compare")
    args = parser.parse_args()
    devices = peers.xla_devices("gpu", RANKS)
    if set(args.kinds) & set(GRAINS):
        for model in {model.forward: model for model in NAMED}.values():
            check_agreement(model)
    models = [*NAMED, *map(drawn, range(args.first_seed, args.first_seed + args.count))]
    print("The peers' time and work are multiples of distir's.\n")
    print(f"{'model':30} {'mesh':>5} {'tokens':>7} {'distir ms':>10} {'XLA':>9}  work {'DTensor':>9}  work")
    results = {
        kind: [compare(model, kind, devices, args.patience) for model in models] for kind in args.kinds
    }
    print()
    for kind, rows in results.items():
        summarize(f"{kind}, named", rows[: len(NAMED)])
        summarize(f"{kind}, random", rows[len(NAMED) :])
    losses = [
        f"\n{kind} {model}\n  distir: {ours}\n  {name}: {peer}"
        for kind, rows in results.items()
        for model, (ours, theirs) in zip(models, rows)
        for name, peer in theirs.items()
        if ours.seconds > peer.seconds * TIE
    ]
    print(*losses, sep="\n")
    return bool(losses)


if __name__ == "__main__":
    sys.exit(main())
