"""Builds a GPT of width 4096 on a 4x8 mesh in Paddle, lowers it for rank 0, and prints each stage's seconds.

    python benchmarks/paddle_transformer.py LAYERS OUT.pir [--train]

No weight is allocated and no communicator is made. With --train the program is an AdamW step, and is only
written out.
"""

import json
import logging
import os
import sys
import time
import warnings
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1", GLOG_minloglevel="2", PADDLE_TRAINER_ID="0")
warnings.filterwarnings("ignore")

import numpy as np  # noqa: E402
import paddle  # noqa: E402
import paddle.distributed as dist  # noqa: E402
from paddle.distributed.auto_parallel.static import mix_to_dist_pass, pir_pass  # noqa: E402
from paddle.nn import functional  # noqa: E402

WIDTH, HEADS = 4096, 32
R, S = dist.Replicate(), dist.Shard


def build(layers):
    mesh = dist.ProcessMesh(np.arange(32).reshape(4, 8), dim_names=["dp", "mp"])

    def weight(name, shape, placement):
        attr = paddle.ParamAttr(name, paddle.nn.initializer.Constant(0.0))
        return dist.shard_tensor(paddle.create_parameter(shape, "float32", attr=attr), mesh, [R, placement])

    def linear(name, x, width, by_column):
        y = paddle.matmul(x, weight(f"{name}_w", [x.shape[-1], width], S(1) if by_column else S(0)))
        return y + weight(f"{name}_b", [width], S(0) if by_column else R)

    def norm(name, x):
        return functional.layer_norm(x, [WIDTH], *(weight(f"{name}_{role}", [WIDTH], R) for role in "gb"))

    x = dist.shard_tensor(paddle.static.data("x", [32, 2048, WIDTH], "float32"), mesh, [S(0), R])
    for name in (f"l{layer}" for layer in range(layers)):
        h = norm(f"{name}_ln1", x)
        q, k, v = (
            linear(f"{name}_{role}", h, WIDTH, True)
            .reshape([0, 0, HEADS, WIDTH // HEADS])
            .transpose([0, 2, 1, 3])
            for role in "qkv"
        )
        scores = functional.softmax(paddle.matmul(q, k, transpose_y=True) * (WIDTH // HEADS) ** -0.5)
        mixed = paddle.matmul(scores, v).transpose([0, 2, 1, 3]).reshape([0, 0, WIDTH])
        x = x + linear(f"{name}_o", mixed, WIDTH, False)
        h = functional.gelu(linear(f"{name}_up", norm(f"{name}_ln2", x), 4 * WIDTH, True))
        x = x + linear(f"{name}_down", h, WIDTH, False)
    paddle._pir_ops.set_persistable_value(x, "y")
    return x


def main():
    logging.disable(logging.WARNING)
    paddle.enable_static()
    program, startup, seconds = paddle.static.Program(), paddle.static.Program(), {}
    with paddle.static.program_guard(program, startup):
        start = time.perf_counter()
        y = build(int(sys.argv[1]))
        seconds["build"] = time.perf_counter() - start
        if train := "--train" in sys.argv:
            loss = paddle.square(y).mean()
            mix_to_dist_pass.apply_mix2dist_pass(program)
            pairs = paddle.autograd.ir_backward.append_backward(loss)
            paddle.optimizer.AdamW(0.1)._apply_optimize(loss, startup, params_grads=pairs)
    Path(sys.argv[2]).write_text(str(program), encoding="utf-8")
    if not train:
        start = time.perf_counter()
        mix_to_dist_pass.apply_mix2dist_pass(program)
        pir_pass.apply_partition_pass(program)
        pir_pass.ReshardPasses.apply_reshard_pass(program, [])
        pir_pass.RemovePasses.apply_all(program, startup, [])
        paddle.base.core.pir.apply_dist2dense_pass(program)
        pir_pass.remove_unuseful_comm_op_pass(program)
        seconds["passes"] = time.perf_counter() - start
    print(json.dumps(seconds))


if __name__ == "__main__":
    main()
