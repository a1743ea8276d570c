"""Seconds for a training step of a Llama: `distir.paddle.parallelize` against eager Paddle on one device.

OMP_NUM_THREADS=1 python benchmarks/paddle_step.py
OMP_NUM_THREADS=1 mpiexec -n 2 python benchmarks/paddle_step.py --ranks 2
"""

import argparse
import statistics
import sys
import time
from pathlib import Path

import paddle

import distir.paddle

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from paddle_llama import Llama, batch

SHARDS = {
    "dp": {"ids": "S[0]", "labels": "S[0]"},
    "tp": {
        "*.[qkv].weight": "S[1]",
        "*.gate.weight": "S[1]",
        "*.up.weight": "S[1]",
        "*.out.weight": "S[0]",
        "*.down.weight": "S[0]",
    },
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--split", choices=SHARDS, default="tp")
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--length", type=int, default=64)
    parser.add_argument("--steps", type=int, default=9)
    args = parser.parse_args()
    sizes = {"vocabulary": 2000, "length": args.length}
    model, data = Llama(args.width, 8, 4, **sizes), batch(0, 4, **sizes)
    optimizer = paddle.optimizer.AdamW(
        1e-3, parameters=model.parameters(), grad_clip=paddle.nn.ClipGradByGlobalNorm(1.0)
    )
    loss = paddle.nn.functional.cross_entropy
    step = distir.paddle.parallelize(
        model, loss, optimizer, [*range(args.ranks)], batch=data, shard=SHARDS[args.split]
    )

    def eager():
        loss(model(paddle.to_tensor(data["ids"])), paddle.to_tensor(data["labels"])).backward()
        optimizer.step()
        optimizer.clear_grad()

    for name, run in ("distir", lambda: step(**data)), ("Paddle, one device", eager):
        if step.leads or name == "distir":
            times = []
            for _ in range(args.steps + 1):
                start = time.perf_counter(), time.process_time()
                run()
                times.append((time.perf_counter() - start[0], time.process_time() - start[1]))
            wall, cpu = map(statistics.median, zip(*times[1:]))
            if step.leads:
                print(f"{name}: {wall:.3f} s a step, {cpu:.3f} s of CPU in this process")


if __name__ == "__main__":
    main()
