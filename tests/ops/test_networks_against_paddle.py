"""The examples of the neural-network ops and their gradients, as Paddle's CPU kernels compute them."""

import re
from inspect import unwrap
from pathlib import Path

import numpy as np
import pytest
from ops import test_convolution, test_fused, test_indexing, test_norms, test_optimizers, test_softmax
from ops.harness import each, run

from distir.ops.registry import lookup

paddle = pytest.importorskip("paddle")

API = Path(paddle.sysconfig.get_include(), "paddle/phi/api/include/api.h").read_text()
UNUSED = {"lazy_mode": False, "min_row_size_to_use_multithread": 1000, "sparse": False, "vocab_size": -1}
UNUSED |= {"numeric_stable_mode": True, "sorted": True, "stable": True, "rescale_grad": 1.0}
# The CPU kernel of fused_rms_norm_quant needs AVX-512.
NO_CPU_KERNEL = re.compile(r"c_softmax|flash|moe|rms_norm|fused_|depthwise_conv2d_transpose")
FAMILIES = (test_convolution, test_fused, test_indexing, test_norms, test_optimizers, test_softmax)


def runs_in_paddle(case):
    narrow = any("float16" in str(getattr(x, "dtype", "")) for x in case.operands)
    return not narrow and not NO_CPU_KERNEL.match(case.name)


def has_true_gradient(case):
    """Paddle's disagrees with central differences for unscaled group norms and small aligned boxes."""
    unscaled = case.name == "group_norm" and case.operands[1] is None
    return runs_in_paddle(case) and not unscaled and not case.attrs.get("aligned")


def tensor(operand):
    if isinstance(operand, list):
        return list(map(tensor, operand))
    if isinstance(operand, np.ndarray):
        return paddle.to_tensor(operand, stop_gradient=operand.dtype.kind != "f")
    return list(operand) if isinstance(operand, tuple) else operand


def in_paddle(case):
    """The operands and the results. Paddle's header gives the order of the arguments."""
    name = re.sub("(sync_)?batch_norm_", "batch_norm", case.name)  # the synchronised one needs a GPU
    parameters = re.search(rf"PADDLE_API .* {name}\((.*)\);", API)[1]
    names = re.findall(r"(\w+)(?: = [^,{]*(?:\{.*?\})?)?(?:,|$)", parameters)
    kernel = lookup(f"pd_op.{name}").kernel
    attrs = {**UNUSED, **(kernel.__kwdefaults__ or {}), **(unwrap(kernel).__kwdefaults__ or {}), **case.attrs}
    operands = list(map(tensor, case.operands))
    constants = sum(not isinstance(x, np.ndarray | list | None) for x in case.operands)
    tensors, rest = operands[: len(operands) - constants], operands[len(operands) - constants :]
    if name.endswith("_"):
        for operand in filter(paddle.is_tensor, tensors):
            operand.stop_gradient = True
    # Sizes are operands of some ops and attributes of others.
    given = [
        rest.pop(0) if n not in attrs or (rest and n.endswith("_size")) else tensor(attrs[n])
        for n in names[len(tensors) :]
        if n != "predefined_out"
    ]
    results = getattr(paddle._C_ops, name)(*tensors, *given)
    return operands, results if isinstance(results, list | tuple) else [results]


def compare(ours, theirs):
    assert ours.dtype == theirs.numpy().dtype
    np.testing.assert_allclose(ours, theirs.numpy(), rtol=1e-4, atol=1e-5, strict=True)


@each([case for family in FAMILIES for case in family.EXAMPLES if runs_in_paddle(case)])
def test_results(case):
    _, results = in_paddle(case)
    if case.attrs.get("is_test") or case.attrs.get("use_global_stats"):
        results = results[:1]  # Paddle leaves the statistics uninitialised
    for ours, theirs in zip(run(case.name, *case.operands, **case.attrs), results):
        if ours is not None:
            compare(ours, theirs)


@each(
    [
        case
        for family in FAMILIES
        for case in getattr(family, "GRADIENTS", ())
        if has_true_gradient(case.forward)
    ]
)
def test_gradients(case):
    operands, results = in_paddle(case.forward)
    paddle.autograd.backward(
        [results[n] for n in case.seeds], list(map(paddle.to_tensor, case.seeds.values()))
    )
    for ours, at in zip(run(case.backward.name, *case.backward.operands, **case.backward.attrs), case.wanted):
        if operands[at] is not None:
            compare(ours, operands[at].grad)
