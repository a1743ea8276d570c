"""Plans full-size Llama training steps from a cluster alone, and compares each with a perfect split.

    python benchmarks/scale.py [NAME ...]

The steps are those of examples/training_step.py. The floor is one device's modelled time, with no bound on
memory, over the number of devices. The plans' times are modelled; the compiler's CPU time is measured.
"""

import sys
import time
from pathlib import Path

import distir

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
from training_step import Step, llama

SMALL = {"layers": 32, "width": 4096, "hidden": 14336, "heads": 32}
MEDIUM = {"layers": 80, "width": 8192, "hidden": 28672, "heads": 64}
LARGE = {"layers": 126, "width": 16384, "hidden": 53248, "heads": 128}
CASES = {
    "8B on 8": (SMALL | {"batch": 16}, "h100"),
    "8B on 8, 131,072 tokens": (SMALL | {"batch": 2, "tokens": 131072}, "h100"),
    "70B on 256": (MEDIUM | {"batch": 512}, "h100,machines=32"),
    "70B on 256, slow network": (MEDIUM | {"batch": 512}, "h100,machines=32,inter=5e9"),
    "405B on 512": (LARGE | {"batch": 256}, "h100,machines=64"),
}


def report(name, shape, line):
    module, figures = llama(Step("bfloat16"), **shape), distir.load_cluster(line).uniform
    device = distir.CostModel(flops=figures.flops, memory_bandwidth=figures.memory_bandwidth)
    floor = distir.partition(distir.annotate(module, "1"), device).report.seconds / figures.size
    start = time.process_time()
    plan = distir.partition(module, auto=True, cluster=line)
    ratio, seconds = plan.report.seconds / floor, time.process_time() - start
    chosen = " ".join(f"{key}={value}" for key, value in plan.choice.options().items())
    peak = plan.report.peak_bytes / 1e9
    print(f"{name}: {ratio:.2f}x the floor, {peak:.0f} GB, {seconds:.0f} CPU s; {chosen}", flush=True)


if __name__ == "__main__":
    for name in sys.argv[1:] or CASES:
        report(name, *CASES[name])
