"""Every ATen entry against torch's own kernel."""

import pytest

pytest.importorskip("torch")

import numpy as np
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from ops.aten.examples import USES
from ops.aten.torch_calls import ATTENTION, Called, by_torch, calls_of, check_splits, check_whole, entries
from ops.harness import bools, check, example, floats, integers

from distir.layout import Tensor
from distir.ops.aten.promotion import result_dtype
from distir.torch import schemas

_NAMED = {name for names, _, _ in USES for name in names}
_OTHERS = [
    name
    for name, entry in entries().items()
    if name not in _NAMED and not entry.always_expanded and "_fused_rms_norm" not in name
]


@pytest.mark.parametrize("use", USES, ids=lambda use: use[0][0])
def test_a_use_and_its_backward_pass(use):
    names, function, operands = use
    calls = {call.key: call for call in calls_of(function, *operands) if call.name in names}
    assert {call.name for call in calls.values()} == set(names)
    for call in calls.values():
        check_whole(call)
        check_splits(call)


@pytest.mark.parametrize("name", _OTHERS)
def test_any_other_op_on_arguments_from_its_schema(name):
    op, is_integer = schemas.op_named(name), "bitwise" in name
    low, high = (1.1, 3) if "acosh" in name else (0.1, 0.9) if entries()[name].domain.ranges else (-2, 2)
    args = [
        torch.tensor(integers(5) if is_integer else floats(5, low=low, high=high))
        if "Tensor" in str(each.type)
        else 2
        for each in op._schema.arguments
        if "Tensor" in str(each.type) or not (each.has_default_value() or each.kwarg_only)
    ]
    operands, attrs = schemas.bound(op, args, {}, lambda x: x.numpy())
    check_whole(call := Called(name, operands, attrs))
    assert check_splits(call) > 2


@pytest.mark.parametrize(
    ("heads", "shared", "mask", "attrs"),
    [
        (3, 3, None, {"is_causal": True}),
        (6, 3, None, {"is_causal": True, "enable_gqa": True, "scale": 0.3}),
        (4, 2, floats(1, 4, 5, 3), {"enable_gqa": True}),
        (3, 1, floats(5, 3), {"enable_gqa": True}),
        (2, 2, bools(2, 1, 5, 3) & (np.arange(5) > 0)[:, None], {}),
    ],
)
def test_attention(heads, shared, mask, attrs):
    q, k, v = floats(2, heads, 5, 4), floats(2, shared, 3, 4), floats(2, shared, 3, 2)
    out, log_sums = by_torch(*(forward := Called(ATTENTION, [q, k, v, mask], attrs)))
    backward = Called(f"{ATTENTION}_backward", [floats(*out.shape), q, k, v, out, log_sums, mask], attrs)
    for call in forward, backward:
        check_whole(call)
        check_splits(call)


def test_the_fused_rms_norm_is_torchs_plain_one():
    """torch has the fused kernels on GPUs alone."""
    x, weight, grad, attrs = floats(2, 5, 3), floats(3), floats(2, 5, 3), {"normalized_shape": (3,)}
    tensors = [torch.tensor(each, requires_grad=True) for each in (x, weight)]
    out = torch.rms_norm(tensors[0], (3,), tensors[1], 0.1)
    grads = tuple(each.numpy() for each in torch.autograd.grad(out, tensors, torch.tensor(grad)))
    rstd = 1 / np.sqrt(np.square(x).mean(2, keepdims=True) + 0.1)
    check(example("aten._fused_rms_norm", x, weight, expect=(out.detach().numpy(), rstd), eps=0.1, **attrs))
    attrs["output_mask"] = (True, True)
    check(example("aten._fused_rms_norm_backward", grad, x, rstd, weight, expect=grads, **attrs))


_DTYPES = st.sampled_from(
    ["bool", "uint8", "int8", "int32", "int64", "float16", "bfloat16", "float32", "float64"]
)
_TYPES = st.tuples(st.sampled_from([(), (2,)]), _DTYPES).map(lambda fields: Tensor(*fields))


@settings(derandomize=True, deadline=None, max_examples=200)
@given(_TYPES, _TYPES | st.sampled_from([True, 2, 2.5, 1j]))
def test_dtypes_are_promoted_as_in_torch(x, y):
    is_tensor = isinstance(y, Tensor)
    expected = torch.result_type(schemas.placeholder(x), schemas.placeholder(y) if is_tensor else y)
    assume(expected != torch.complex32)
    assert (result_dtype([x, y]) if is_tensor else result_dtype([x], [y])) == schemas.dtype_name(expected)
