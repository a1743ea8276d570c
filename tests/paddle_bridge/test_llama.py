"""A small Llama that Paddle built trains on four MPI ranks, on NumPy's kernels, with Paddle's losses."""

import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from runtime.programs import MPIEXEC, launch

from distir.runtime.folder.files import write_folder

paddle = pytest.importorskip("paddle")

from paddle_training import Oracle, normal, parameter, partitioned  # noqa: E402

pytestmark = pytest.mark.skipif(not (MPIEXEC and find_spec("mpi4py")), reason="needs mpi4py and mpiexec")
functional = paddle.nn.functional
BATCH, LENGTH, VOCABULARY, WIDTH, HEADS, HIDDEN, LAYERS, STEPS = 4, 8, 31, 32, 4, 44, 2, 30
HEAD = WIDTH // HEADS
OPTIMIZERS = {
    "AdamW": {"learning_rate": 3e-3, "weight_decay": 0.1, "grad_clip": paddle.nn.ClipGradByGlobalNorm(1.0)},
    "RMSProp": {"learning_rate": 2e-3, "momentum": 0.5, "centered": True},
    "Lamb": {"learning_rate": 2e-2},
}
PLACEMENTS = {
    **dict.fromkeys(["ids", "labels"], "S[0], R"),
    **dict.fromkeys(["*.query", "*.key", "*.value", "*.gate", "*.up", "head"], "R, S[1]"),
    **dict.fromkeys(["*.out", "*.down", "embedding"], "R, S[0]"),
}


def linear(x, name, width):
    rows = x.shape[-1]
    return x @ parameter(name, normal(rows, width, seed=sum(name.encode())) / np.float32(rows**0.5))


def rms_norm(x, name):
    gain = parameter(name, 1 + normal(WIDTH, seed=sum(name.encode())) / 10)
    return x * paddle.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * gain


def rotated(x):
    angles = np.outer(np.arange(LENGTH), np.tile(1e4 ** -(np.arange(0, HEAD, 2) / HEAD), 2)).astype("float32")
    turned = paddle.concat([-x[..., HEAD // 2 :], x[..., : HEAD // 2]], -1)
    return x * paddle.to_tensor(np.cos(angles)) + turned * paddle.to_tensor(np.sin(angles))


def attention(x, layer):
    query, key, value = (
        linear(x, f"{layer}.{name}", WIDTH).reshape([BATCH, LENGTH, HEADS, HEAD]).transpose([0, 2, 1, 3])
        for name in ("query", "key", "value")
    )
    scores = paddle.matmul(rotated(query), rotated(key), transpose_y=True) * HEAD**-0.5
    weights = functional.softmax(scores + paddle.triu(paddle.full([LENGTH, LENGTH], -np.inf), 1))
    return linear((weights @ value).transpose([0, 2, 1, 3]).reshape(x.shape), f"{layer}.out", WIDTH)


def llama(optimizer):
    ids, labels = (paddle.static.data(name, [BATCH, LENGTH], "int64") for name in ("ids", "labels"))
    x = functional.embedding(ids, parameter("embedding", normal(VOCABULARY, WIDTH)))
    for layer in (f"layer{at}" for at in range(LAYERS)):
        x = x + attention(rms_norm(x, f"{layer}.norm1"), layer)
        h = rms_norm(x, f"{layer}.norm2")
        h = functional.swiglu(linear(h, f"{layer}.gate", HIDDEN), linear(h, f"{layer}.up", HIDDEN))
        x = x + linear(h, f"{layer}.down", WIDTH)
    loss = functional.cross_entropy(linear(rms_norm(x, "norm"), "head", VOCABULARY), labels)
    getattr(paddle.optimizer, optimizer)(**OPTIMIZERS[optimizer]).minimize(loss)
    return {"loss": loss}


def test_a_llama_trains_on_four_ranks_with_paddles_losses(tmp_path):
    # Each token follows from the one before, so there is something to learn.
    tokens = (
        np.random.default_rng(0).integers(0, VOCABULARY, (STEPS, BATCH, 1)) + 3 * np.arange(LENGTH + 1)
    ) % VOCABULARY
    wanted = {}
    for name in OPTIMIZERS:
        oracle, folder = Oracle(lambda name=name: llama(name)), tmp_path / name
        plan = partitioned(oracle.module, [[0, 1], [2, 3]], PLACEMENTS)
        assert not plan.report.fallbacks
        products = [node for node in plan.propagated.nodes if node.name.startswith("pd_op.matmul")]
        assert not any(node.results[0].layout.is_replicated for node in products)
        for state, (tensor, layout) in plan.manifest.state.items():
            weight = plan.manifest.inputs[state.partition("_")[0]]
            assert layout == weight.layout or tensor.shape == (1,), state
        write_folder(plan, folder)
        np.save(f"{folder}.tokens.npy", tokens)
        np.savez(f"{folder}.start.npz", **oracle.state())
        losses = [oracle.step({"ids": each[:, :-1], "labels": each[:, 1:]})["loss"] for each in tokens]
        wanted[folder] = losses, oracle.state()
    done = launch(4, sys.executable, "-m", "mpi4py", Path(__file__).with_name("llama_job.py"), *wanted)
    assert done.returncode == 0, done.stderr
    for folder, (losses, state) in wanted.items():
        got = np.load(f"{folder}.end.npz")
        print(folder.name, "largest difference in loss:", abs(got["losses"] - losses).max())
        assert losses[-1] < losses[0] / 2
        np.testing.assert_allclose(got["losses"], losses, rtol=0, atol=1e-5)
        for name in state.keys() - {"learning_rate_0"}:
            np.testing.assert_allclose(got[name], state[name], rtol=1e-3, atol=1e-4, err_msg=name)
