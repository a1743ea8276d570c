"""Small models for the tests of the passes, and a comparison of all ranks with one device."""

import numpy as np

import distir
from distir.convert.from_xdsl import read
from distir.graph.nodes import port

SPLIT_ALL = distir.CostModel(latency=0.0, flops=1.0)
"""Slow devices, on which every op that can be split is."""


def matmul(b, x, w, transpose_y=False):
    return b.op("matmul", x, w, transpose_x=False, transpose_y=transpose_y)


def mlp(b, x, hidden, name=""):
    h = b.op("gelu", matmul(b, x, b.input(f"{name}w1", [x.shape[-1], hidden])), approximate=False)
    return matmul(b, h, b.input(f"{name}w2", [hidden, x.shape[-1]]))


def mlp_module(tokens, width, hidden, layers=1):
    b = distir.Builder()
    x = b.input("x", [tokens, width])
    for layer in range(layers):
        x = mlp(b, x, hidden, f"l{layer}_" if layers > 1 else "")
    b.output("y", x)
    return b.module()


def random_inputs(module, seed=0):
    random = np.random.default_rng(seed)
    values = {name: port(node) for name, node in read(module).inputs().items()}
    return {name: (random.standard_normal(v.shape) / 2).astype(v.dtype) for name, v in values.items()}


def assert_matches_one_device(module, plan, inputs=None):
    inputs = inputs or random_inputs(module)
    want, got = distir.run(module, inputs, state=True), distir.run(plan, inputs, state=True)
    assert want and got.keys() == want.keys()
    for name in want:
        np.testing.assert_allclose(got[name], want[name], rtol=1e-4, atol=1e-4, err_msg=name, strict=True)


def collectives(plan, rank=0):
    """The kinds of a rank's collectives, in order."""
    return [
        node.name.removeprefix("comm.") for node in plan.graph(rank).walk() if node.name.startswith("comm.")
    ]


def input_layouts(plan):
    return {name: str(each.layout) for name, each in plan.manifest.inputs.items()}
