"""examples/gpt2.py on a tiny random checkpoint, against a GPT-2 written in NumPy."""

import json
import runpy
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from runtime.programs import MPIEXEC, launch
from safetensors.numpy import save_file

import distir

SCRIPT = Path(__file__).parents[2] / "examples/gpt2.py"
gpt2 = SimpleNamespace(**runpy.run_path(str(SCRIPT)))
WIDTH, HEADS, WORDS, PLACES = 48, 4, 101, 16
CONFIG = {
    "n_layer": 2,
    "n_embd": WIDTH,
    "n_head": HEADS,
    "vocab_size": WORDS,
    "n_positions": PLACES,
    "layer_norm_epsilon": 1e-5,
}
PROMPT = [100, 3, 57, 0, 26]
needs_tokenizers = pytest.mark.skipif(not find_spec("tokenizers"), reason="needs distir[gpt2]")


def random_weights():
    matrices = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
    shapes = {"wte.weight": (WORDS, WIDTH), "wpe.weight": (PLACES, WIDTH)}
    norms = ["ln_f"]
    for layer in range(CONFIG["n_layer"]):
        norms += [f"h.{layer}.ln_1", f"h.{layer}.ln_2"]
        for name, (rows, columns) in matrices.items():
            shapes[f"h.{layer}.{name}.weight"] = (rows * WIDTH, columns * WIDTH)
            shapes[f"h.{layer}.{name}.bias"] = (columns * WIDTH,)
    shapes |= {f"{norm}.{role}": (WIDTH,) for norm in norms for role in ("weight", "bias")}
    rng = np.random.default_rng(0)
    return {
        name: rng.standard_normal(shape, np.float32)
        * (1.0 if name.endswith("weight") and "ln_" in name else 0.2)
        for name, shape in shapes.items()
    }


WEIGHTS = random_weights()


def reference(ids):
    """All positions' logits at once, in float64 and with no cache."""

    def linear(name, x):
        return x @ WEIGHTS[f"{name}.weight"] + WEIGHTS[f"{name}.bias"]

    def norm(name, x):
        unit = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return unit * WEIGHTS[f"{name}.weight"] + WEIGHTS[f"{name}.bias"]

    x = (WEIGHTS["wte.weight"][ids] + WEIGHTS["wpe.weight"][: len(ids)]).astype(np.float64)
    for h in (f"h.{layer}" for layer in range(CONFIG["n_layer"])):
        fused = linear(f"{h}.attn.c_attn", norm(f"{h}.ln_1", x))
        q, k, v = fused.reshape(len(ids), 3, HEADS, -1).transpose(1, 2, 0, 3)
        powers = np.tril(np.exp(q @ k.mT / np.sqrt(WIDTH / HEADS)))
        x = x + linear(f"{h}.attn.c_proj", np.hstack(powers / powers.sum(-1, keepdims=True) @ v))
        u = linear(f"{h}.mlp.c_fc", norm(f"{h}.ln_2", x))
        x = x + linear(f"{h}.mlp.c_proj", u / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (u + 0.044715 * u**3))))
    return norm("ln_f", x) @ WEIGHTS["wte.weight"].T


def continued(ids, count):
    for _ in range(count):
        ids = [*ids, int(reference(ids)[-1].argmax())]
    return ids


def spelled(ids):
    return " ".join(f"w{word}" for word in ids)


@pytest.fixture
def folder(tmp_path):
    """As published, with tensors that are no weights."""
    stored = WEIGHTS | {"h.0.attn.bias": np.tri(PLACES, dtype=np.float32)[None, None]}
    save_file(
        {f"transformer.{name}": array for name, array in stored.items()}, tmp_path / "model.safetensors"
    )
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    words = {"type": "WordLevel", "vocab": {f"w{word}": word for word in range(WORDS)}, "unk_token": "w0"}
    (tmp_path / "tokenizer.json").write_text(
        json.dumps({"model": words, "pre_tokenizer": {"type": "Whitespace"}})
    )
    return tmp_path


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
def test_tokens_and_logits_match_numpy(folder, ranks):
    plan = gpt2.partitioned(CONFIG, ranks)
    with distir.Session(plan, gpt2.load_weights(folder / "model.safetensors", plan)) as session:
        tokens, logits = gpt2.generate(session, PROMPT, 6, keep_logits=True)
    assert PROMPT + tokens == continued(PROMPT, 6) and len(set(tokens)) > 2
    np.testing.assert_allclose(logits, reference(PROMPT + tokens[:-1]), atol=1e-4)


def test_at_its_real_size_no_weight_cache_or_logit_travels():
    config = CONFIG | {"n_embd": 768, "n_head": 12, "vocab_size": 50257, "n_positions": 1024}
    plan = gpt2.partitioned(config, 4)
    moves = [node for node in plan.graph(0).walk() if node.name.startswith("comm.")]
    assert {node.name for node in moves} == {"comm.all_reduce"} and not plan.report.fallbacks
    # The lookup, two for each layer, and then the greatest logit and its index.
    assert [node.results[0].shape for node in moves] == [(1, -1, 768)] * 5 + [(1, -1, 1), (1, -1)]


@needs_tokenizers
@pytest.mark.skipif(not (MPIEXEC and find_spec("mpi4py")), reason="needs mpi4py and mpiexec")
def test_two_processes_write_the_text_once(folder):
    done = launch(
        2, sys.executable, SCRIPT, "--mpi", "--model", folder, "--prompt", spelled(PROMPT), "--tokens", 8
    )
    assert done.returncode == 0, done.stderr
    text, figures = done.stdout.splitlines()
    assert text == spelled(continued(PROMPT, 8)) and figures.startswith("ranks: 2;")


@needs_tokenizers
def test_text_past_the_last_position_is_refused(folder):
    command = [sys.executable, SCRIPT, "--model", folder, "--prompt", spelled(PROMPT), "--tokens", "12"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr == "gpt2: error: give a prompt and --tokens that total at most 16 tokens\n"
