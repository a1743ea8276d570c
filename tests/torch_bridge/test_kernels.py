"""What a rank emits for each node gives what distir's own kernel does, on uneven and empty shards too."""

import importlib
from unittest import mock

import pytest

pytest.importorskip("torch")

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from ops.aten.examples import USES
from ops.aten.torch_calls import ATTENTION, by_torch, calls_of
from ops.harness import bools, floats, run
from torch._subclasses import FakeTensorMode

import distir
from distir.graph.nodes import Node, Value, leaves, regroup
from distir.layout import Tensor
from distir.ops.registry import lookup
from distir.runtime import interpreter
from distir.torch import schemas
from distir.torch.emitter import Emitter
from distir.torch.kernels.table import KERNELS, Site

check_op = importlib.import_module("distir.passes.driver.check_op")


def emitted(node, device="cpu"):
    """A node as an fx graph of its operands."""
    emitter = Emitter(torch.device(device), None)
    with torch.inference_mode():
        for at, value in enumerate(leaves(node.operands)):
            emitter.tensors[value] = emitter.input(str(at), schemas.placeholder(value.tensor))
        emitter.emit([node])
    emitter.graph.output([emitter.node_of(emitter.tensors[value]) for value in leaves(node.results)])
    return torch.fx.GraphModule(emitter.constants, emitter.graph)


def strided(array):
    """A tensor that is neither dense nor at the start of its memory."""
    return torch.tensor(np.stack([array, array], -1))[..., 1]


def on_torch(node, kept, *_, **__):
    def instruction(env):
        made = emitted(node)(*(strided(env[value]) for value in leaves(node.operands)))
        env.update(
            (value, x.resolve_conj().numpy()) for value, x in zip(leaves(node.results), made) if value in kept
        )

    return instruction


def check(name, *operands, **attrs):
    """Every rank of every split runs on torch, and one device on NumPy."""
    compare = check_op._compare
    with (
        mock.patch.object(interpreter, "kernel_instruction", on_torch),
        mock.patch.object(distir.Plan, "_target", "prim"),
        mock.patch.object(check_op, "_compare", lambda *given, is_exact: compare(*given, False)),
    ):
        distir.check_op(name, *operands, meshes=[distir.Mesh([0, 1, 2])], sample=0, **attrs)


@pytest.mark.parametrize("use", USES, ids=lambda use: use[0][0])
def test_the_splits_of_an_aten_op(use):
    names, function, operands = use
    for call in {call.name: call for call in calls_of(function, *operands) if call.name in names}.values():
        if "salt" not in lookup(call.name).kernel_attrs:
            check(call.name, *call.operands, **call.attrs)


ATTENTIONS = [
    (2, 2, None, 8, {"is_causal": True}),
    (4, 2, None, 16, {"is_causal": False, "enable_gqa": True, "scale": 0.3}),
    (4, 2, floats(1, 4, 5, 3), 8, {"is_causal": False, "enable_gqa": True}),
    (2, 2, bools(2, 1, 5, 3) & (np.arange(5) > 0)[:, None], 8, {"is_causal": False}),
]


@pytest.mark.parametrize(("heads", "shared", "mask", "width", "attrs"), ATTENTIONS)
def test_attention(heads, shared, mask, width, attrs):
    q, k, v = floats(2, heads, 5, 8), floats(2, shared, 3, 8), floats(2, shared, 3, width)
    out, sums = by_torch(ATTENTION, [q, k, v, mask], attrs)
    check(ATTENTION, q, k, v, mask, **attrs)
    check(f"{ATTENTION}_backward", floats(*out.shape), q, k, v, out, sums, mask, **attrs)


@pytest.mark.parametrize(
    ("dtype", "masked", "kernel"), [("bfloat16", False, "flash"), ("float32", True, "efficient")]
)
def test_cudas_attention_gives_the_planned_types(dtype, masked, kernel):
    q, k, mask = (Value(Tensor(shape, dtype)) for shape in [(2, 4, 37, 8), (2, 2, 37, 8), (2, 1, 37, 37)])
    out, sums, mask = Value(q.tensor), Value(Tensor((2, 4, 37))), mask if masked else None
    v, grad, grads = Value(k.tensor), Value(q.tensor), [Value(x.tensor) for x in (q, k, k)]
    for node in (
        Node(ATTENTION, [q, k, v, mask], [out, sums], {"is_causal": not masked}),
        Node(
            f"{ATTENTION}_backward",
            [grad, q, k, v, out, sums, mask],
            [*grads, None],
            {"is_causal": not masked},
        ),
    ):
        graph = emitted(node, "cuda")
        assert f"{kernel}_attention" in graph.code
        with FakeTensorMode():
            given = [
                torch.empty(x.shape, dtype=getattr(torch, x.dtype), device="cuda")
                for x in leaves(node.operands)
            ]
            assert [schemas.type_of(x) for x in graph(*given)] == [x.tensor for x in leaves(node.results)]


def test_the_rms_norm():
    x, weight, attrs = floats(2, 5, 3), floats(3), {"normalized_shape": (3,)}
    check("aten._fused_rms_norm", x, weight, eps=0.1, **attrs)
    _, rstd = run("aten._fused_rms_norm", x, weight, eps=0.1, **attrs)
    check(
        "aten._fused_rms_norm_backward", floats(2, 5, 3), x, rstd, weight, output_mask=(True, True), **attrs
    )


def assert_as_numpy(name, operands, **attrs):
    wanted = lookup(name).kernel(*operands, **attrs)
    values = regroup(operands, [Value(Tensor(x.shape, x.dtype.name)) for x in leaves(operands)])
    node = Node(name, values, [Value(Tensor(wanted.shape, wanted.dtype.name))], attrs)
    np.testing.assert_allclose(emitted(node)(*map(strided, leaves(operands)))[0], wanted, atol=1e-6)


@pytest.mark.parametrize("token", [-1, 9])
def test_a_token_that_no_rank_holds_is_refused(token):
    operands = [floats(3, 2), np.array([0, token]), [np.arange(3, 6)], [np.array(9)]]
    values = regroup(operands, [Value(Tensor(x.shape, x.dtype.name)) for x in leaves(operands)])
    attrs = {"mode": "select", "axis": 0, "ignored": (), "from_end": False}
    with pytest.raises(RuntimeError, match="out of range"):
        emitted(Node("prim.take", values, [Value(Tensor((2, 2)))], attrs))(*map(strided, leaves(operands)))


_SIZES, _STARTS = st.integers(0, 4), st.integers(-5, 5)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.tuples(_SIZES, _SIZES), st.tuples(_STARTS, _STARTS), st.tuples(_SIZES, _SIZES))
def test_a_window(old, starts, shape):
    assert_as_numpy("prim.window", [floats(*old)], starts=starts, shape=shape)


@st.composite
def runs(draw):
    rows = draw(st.integers(1, 3))
    steps = [draw(st.sampled_from([1, 1, 2, -1])) for _ in "st"]
    firsts = [draw(st.integers(0, 6 - (rows - 1) * abs(n))) + (rows - 1) * (n < 0) for n in steps]
    return draw(st.integers(0, 1)), *firsts, rows, *steps


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(runs(), max_size=3), st.sampled_from([0.0, -2.0]))
def test_a_splice(runs, fill):
    assert_as_numpy(
        "prim.splice", [[floats(2, 7), -floats(2, 7)]], dim=1, size=7, runs=tuple(runs), fill=fill
    )


@pytest.mark.parametrize("distribution", ["uniform", "normal"])
def test_draws_are_uncorrelated_along_every_dimension_and_between_keys(distribution):
    shape = (16, 16, 16, 16)
    site = Site(torch.device("cpu"), [Tensor(shape, "float32")], str, lambda: torch.tensor(7))

    def drawn(salt):
        key, places = KERNELS["prim.random_key"](None, salt=salt, site=site), list(map(torch.arange, shape))
        x = KERNELS["prim.random"](key, places, None, distribution=distribution, dtype="float32", site=site)
        return (x - 0.5) * 12**0.5 if distribution == "uniform" else x

    x = drawn(0)
    others = [drawn(1), *(x.transpose(dim, 0).roll(1, 0) for dim in range(4)), x.roll(1, 3), x.mT.flip(0)]
    for product in [x, x * x - 1, *(x * other for other in others)]:
        assert product.mean().abs() < 5 * product.std() / 256
    for dim in range(4):  # any two slices, of 4096 elements each
        correlations = torch.corrcoef(x.transpose(dim, 0).reshape(16, -1)) - torch.eye(16)
        assert correlations.abs().max() < 5 / 64
