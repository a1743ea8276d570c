"""Times the compiler on a 96-layer transformer beside Paddle's, then every feature on small and large inputs.

    python benchmarks/compile_time.py [--paddle PYTHON] [--only paddle|scaling|features]

Each figure is the least wall time of three runs, each in a fresh process. For the passes alone, Paddle and
distir take turns five times, so that a slow spell of the machine hits both. PYTHON has paddlepaddle.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import distir
from distir.convert.from_xdsl import read
from distir.graph.nodes import port
from distir.support import paused_gc

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent / "examples"))

import transformer  # noqa: E402

BIN, RUNS, TURNS = Path(sys.executable).parent, 3, 5
GRID = distir.Mesh.from_shape([4, 8])
PASSES = "dist-propagate,dist-box,dist-fuse,dist-lower"


def once(words):
    start = time.perf_counter()
    process = subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, words
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def afresh(work, argument, runs=RUNS):
    """Each run in a small new process: caches are cold, and a command inherits no large peak of memory."""
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        return list(pool.map(work, [argument] * runs))


def show(label, *words):
    seconds, megabytes = min(afresh(once, [BIN / words[0], *map(str, words[1:])]))
    print(f"  {label:58} {seconds:6.2f} s {megabytes:6.0f} MB", flush=True)
    return seconds


def partition(label, *words):
    return show(label, "distir", "partition", *words, "-o", "out")


def stages(path):
    """The seconds of each call of the Python API, with the imports done and the caches cold."""
    distir.partition(distir.annotate(distir.load(HERE.parent / "examples/mlp.pir"), distir.Mesh([0])))
    seconds = {}

    def timed(name, work):
        start = time.perf_counter()
        result = work()
        seconds[name] = time.perf_counter() - start
        return result

    with paused_gc():
        module = timed("parse", lambda: distir.load(path))
        plan = timed("partition", lambda: distir.partition(module))
        program = timed("lower", lambda: plan.program(0))
        timed("print", lambda: distir.to_pir(program))
    return seconds


def in_memory(path, runs):
    seconds = {name: min(run[name] for run in runs) for name in runs[0]}
    passes = sum(spent for name, spent in seconds.items() if name not in ("parse", "print"))
    print("   ", ", ".join(f"{name} {spent:.3f}" for name, spent in seconds.items()))
    print(f"    passes {passes:.2f} s, {len(path.read_text().splitlines()) / passes:,.0f} ops a second")
    return passes


def from_paddle(args, layers, *flags):
    path = Path(f"paddle{layers}{''.join(flags)}.pir").resolve()
    words = [args.paddle, HERE / "paddle_transformer.py", str(layers), path, *flags]
    return path, json.loads(subprocess.run(words, capture_output=True, check=True).stdout.splitlines()[-1])


def saved(name, module):
    path = Path(name).resolve()
    path.write_text(str(module) if name.endswith(".mlir") else distir.to_pir(module), encoding="utf-8")
    return path


def beside_paddle(args):
    theirs, ours = [], []
    for _ in range(TURNS):
        path, seconds = from_paddle(args, 96)
        theirs.append(seconds)
        ours += afresh(stages, path, runs=1)
    build, passes = (min(run[key] for run in theirs) for key in ("build", "passes"))
    print(f"Paddle, one rank: build {build:.2f} s, passes {passes:.2f} s")
    for label, options in (("one rank", ["--rank", 0]), ("all 32 ranks", [])):
        seconds = partition(f"distir, file to file, {label}", path, *options)
        print(f"    {seconds / (build + passes):.2f} of Paddle's time for one rank")
    print(f"    {in_memory(path, ours) / passes:.2f} of Paddle's passes")


def unrepeated(layers):
    """Every layer has a width of its own."""
    b = distir.Builder()
    x = b.input("x", [32, 2048, 512])
    for index in range(layers):
        width = 256 * (index + 3)
        x = transformer.layer(b, f"l{index}", transformer.linear(b, f"l{index}_in", x, width), 32, 4 * width)
    b.output("y", x)
    return b.module()


def randomly_sharded(module, shape):
    graph, draw = read(module), random.Random(0)
    placements = {
        name: ",".join(draw.choice(["R", *(f"S[{dim}]" for dim in range(ndim) if ndim > 1)]) for _ in shape)
        for name, node in (graph.inputs() | graph.outputs()).items()
        for ndim in [port(node).ndim]
    }
    return distir.annotate(module, distir.Mesh.from_shape(shape), placements)


def gpt(layers, batch=32, tokens=2048):
    return transformer.transformer(layers, batch, tokens, 4096, 32)


def scaling(_):
    print("Growth, one rank, file to file")
    models = {
        "128 identical layers": gpt(128),
        "1,280 identical layers": gpt(1280),
        "128 layers of different widths": unrepeated(128),
    }
    for label, module in models.items():
        path = saved("model.pir", distir.annotate(module, GRID, transformer.MEGATRON))
        ops = len(path.read_text().splitlines()) - 2
        partition(f"{label}, {ops:,} ops", path, "--rank", 0)
        in_memory(path, afresh(stages, path))
    for shape in ([2, 4], [2, 2, 4], [2, 2, 2, 4], [2, 2, 2, 2, 2], [4, 8, 4, 8, 4]):
        path = saved("model.pir", randomly_sharded(gpt(1, batch=64), shape))
        partition(f"a randomly sharded block on mesh {shape}", path, "--rank", 0)


def cluster(machines, devices):
    def machine(index):
        ids = range(index, machines * devices, machines)
        return {
            "hostname": f"node{index}",
            "devices": [{"global_id": n, "local_id": at, "type": "GPU"} for at, n in enumerate(ids)],
            "links": [
                {"source_global_id": a, "target_global_id": b, "type": "NVL", "bandwidth": 300}
                for a in ids
                for b in ids
                if a != b
            ],
        }

    Path("cluster.json").write_text(json.dumps({"machines": list(map(machine, range(machines)))}))
    return "cluster.json"


def features(args):
    print("Start-up")
    mlp, small = HERE.parent / "examples/mlp.pir", saved("small.mlir", transformer.transformer())
    Path("bare.mlir").write_text("builtin.module {}")
    show("distir --help", "distir", "--help")
    show("xdsl-opt, an empty module", "xdsl-opt", "bare.mlir")
    show("distir-opt, a small file", "distir-opt", mlp)
    plan = ["distir", "plan", "--shape", "4096x4096", "--from", "S[0],P", "--to", "S[1],S[0]", "--mesh"]
    for mesh in ("2x4", "64x64"):
        show(f"plan on a {mesh} mesh", *plan, mesh)
    megatron = [f"--shard={name}={layout}" for name, layout in transformer.MEGATRON.items()]
    for layers in (1, 96):
        print(f"Layers: {layers}")
        dense = saved("dense.pir", gpt(layers))
        module = distir.annotate(gpt(layers), GRID, transformer.MEGATRON)
        path = saved("model.pir", module)
        partition("partition", path)
        partition("partition from MLIR text", saved("model.mlir", module))
        partition("partition with --shard", dense, "--mesh=4x8", *megatron)
        partition("partition with --auto", dense, "--mesh=4x8", "--auto")
        partition(
            "partition with --auto --memory", dense, "--mesh=4x8", "--auto", f"--memory={3 + layers / 8}GB"
        )
        partition("partition with --cluster", path, "--cluster", cluster(4, 8))
        partition(
            "partition, uneven on 64 ranks", saved("odd.pir", gpt(layers, 30, 1000)), "--mesh=8x8", *megatron
        )
        step = from_paddle(args, layers, "--train")[0]
        partition("partition an AdamW step", step)
        partition("the step with --memory", step, f"--memory={4 + 3 * layers / 8}GB")
        partition("the step with --micro-batches", step, "--micro-batches=8")
        show("the step in distir-opt", "distir-opt", step, "-p", PASSES)
        show("explain the step", "distir", "explain", step)
        show("distir-opt, every pass", "distir-opt", path, "-p", PASSES)
        show("explain", "distir", "explain", path)
        show("explain --html", "distir", "explain", path, "--html", "page.html")
        narrow = saved("narrow.pir", transformer.transformer(layers, 8, 32, 128, 8)) if layers > 1 else small
        show("check on 8 ranks, a narrow model", "distir", "check", narrow, "--mesh=2x4", *megatron)


def main():
    parts = {"paddle": beside_paddle, "scaling": scaling, "features": features}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--paddle", default=sys.executable, type=os.path.abspath)
    parser.add_argument("--only", choices=parts)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        for name in [args.only] if args.only else parts:
            parts[name](args)


if __name__ == "__main__":
    main()
