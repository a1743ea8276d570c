"""Holds ATen entries to torch's own kernels: whole, and on the shards of every split of their rules."""

import contextlib
import os
from dataclasses import replace
from itertools import compress, repeat
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from ops import harness
from torch.utils._python_dispatch import TorchDispatchMode

import distir
from distir.graph.nodes import leaves
from distir.ops import registry
from distir.torch import schemas

ATTENTION = "aten.scaled_dot_product_attention"
_SAMPLE = None if os.environ.get("DISTIR_ALL_SPLITS") else 6
_ATTENTION_ATTRS = ("dropout_p", "is_causal", "scale", "enable_gqa")


class Called(NamedTuple):
    """A call as a node has it, on arrays."""

    name: str
    operands: list
    attrs: dict

    @property
    def key(self):
        types = [(x.shape, x.dtype) for x in leaves(self.operands)]
        return self.name, *types, *self.attrs.items()


def _each(convert, slots):
    return [_each(convert, x) if isinstance(x, list) else None if x is None else convert(x) for x in slots]


def _array(tensor):
    return tensor.detach().resolve_conj().numpy().copy()


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if registry.lookup(name := schemas.name_of(op)):
            operands, attrs = schemas.bound(op, args, kwargs or {}, lambda x: x)
            self.calls.append((name, _each(torch.clone, operands), attrs))
        return op(*args, **(kwargs or {}))


def calls_of(function, *operands):
    """The calls of a function of tensors, and of its backward pass, that have entries."""
    tensors = [torch.tensor(x, requires_grad=x.dtype.kind == "f") for x in operands]
    with _Recorder() as forward:
        made = function(*tensors)
    outputs = [y for y in (made if isinstance(made, tuple | list) else [made]) if y.requires_grad]
    seeds = [torch.tensor(harness.floats(*y.shape)).to(y.dtype) for y in outputs]
    with _Recorder() as backward:
        torch.autograd.backward(outputs, seeds)
    return [
        Called(name, _each(_array, given), attrs) for name, given, attrs in forward.calls + backward.calls
    ]


def _attention(q, k, v, mask, **attrs):
    keys = k.repeat_interleave(q.shape[1] // k.shape[1], 1)
    scores = q @ keys.mT * attrs.get("scale", q.shape[3] ** -0.5)
    if attrs.get("is_causal"):
        scores = scores.masked_fill(torch.ones(scores.shape[2:], dtype=torch.bool).triu(1), -torch.inf)
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    log_sums = scores.logsumexp(3).nan_to_num(neginf=0)
    return F.scaled_dot_product_attention(q, k, v, mask, **attrs), log_sums


def _attention_backward(grad, q, k, v, out, log_sums, mask, **attrs):
    wanted = [x.requires_grad_() for x in (q, k, v, mask) if x is not None and x.is_floating_point()]
    grads = torch.autograd.grad(F.scaled_dot_product_attention(q, k, v, mask, **attrs), wanted, grad)
    return (*grads, None)[:4]


def by_torch(name, operands, attrs):
    """The results of a call by torch's kernel, a slot each."""
    tensors = _each(lambda x: torch.tensor(np.ascontiguousarray(x).reshape(x.shape)), operands)
    if name.startswith(ATTENTION):
        made = (_attention if name == ATTENTION else _attention_backward)(*tensors, **attrs)
    else:
        args, kwargs = schemas.unbound(op := schemas.op_named(name), tensors, attrs, torch.device("cpu"))
        made = op(*args, **kwargs)
    if "empty" in name:
        made.zero_()
    results = _each(_array, made if isinstance(made, tuple) else [made])
    if "output_mask" in attrs and "grid_sampler" not in name:  # torch may give a gradient unasked
        return [x if is_wanted else None for x, is_wanted in zip(results, attrs["output_mask"])]
    return results


def _on_torch(entry):
    """An entry whose kernel is torch's. As on a rank, zeros may stand in where a shard is empty."""

    def kernel(*operands, **attrs):
        if any(not x.size for x in leaves(operands)):
            own = entry.kernel(*operands, **{key: attrs[key] for key in entry.kernel_attrs & attrs.keys()})
            asked = compress(own if isinstance(own, tuple) else [own], attrs.get("output_mask", repeat(True)))
            if not any(map(np.any, leaves(asked))):
                return own
        made = by_torch(entry.name, operands, attrs)
        return tuple(np.zeros(()) if x is None else x for x in made)

    if entry.name.startswith(ATTENTION):
        names = _ATTENTION_ATTRS
    else:
        names = [each.name for each in schemas.op_named(entry.name)._schema.arguments]
    swapped = replace(entry, kernel=kernel, extra_attrs=(*names, "indices_present"))
    swapped.__dict__["expand_attrs"] = entry.expand_attrs
    return swapped


def entries():
    registry.load_aten()
    return {name: entry for name, entry in registry.all_ops().items() if name.startswith("aten.")}


_swapped = {}


@contextlib.contextmanager
def torch_kernels():
    """Every ATen op that does not draw runs on torch's kernel."""
    if not _swapped:
        _swapped.update(
            {name: _on_torch(e) for name, e in entries().items() if e.always_expanded is not True}
        )
    with mock.patch.dict(registry._OPS, _swapped):
        yield


def check_whole(call):
    """The rule gives torch's types and the kernel its values, without reading what is `shape_only`."""
    expected = by_torch(*call)
    unread = registry.lookup(call.name).shape_only
    blanked = [harness.blank(x) if at in unread else x for at, x in enumerate(call.operands)]
    got = harness.run(call.name, *blanked, **call.attrs)
    assert [type(x) for x in got] == [type(x) for x in expected]
    for ours, theirs in zip(leaves(got), leaves(expected), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


def check_splits(call):
    """On every split, torch's kernel on the shards gives what it gives on the whole."""
    harness.check_infinities(harness.Example(call.name, tuple(call.operands), call.attrs))
    with torch_kernels():
        return distir.check_op(call.name, *call.operands, sample=_SAMPLE, **call.attrs)
