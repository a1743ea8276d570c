"""What torch's own kernels need of a shard: some fail on an empty one, and some on one that is not dense."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from distir.torch.kernels.prim import extreme, filled
from distir.torch.kernels.table import Site
from distir.torch.schemas import placeholder


def _names(text: str) -> set[str]:
    return {f"aten.{name}" for name in text.split()}


NEED_DENSE = _names("""
    native_group_norm native_group_norm_backward native_layer_norm_backward native_batch_norm_backward
    _weight_norm_interface _weight_norm_interface_backward view_as_complex view.dtype nll_loss2d_backward
    adaptive_max_pool3d_backward
""")
"""Ops with a rule whose operands must be contiguous. So must those of any op without one."""


def _zeros(*_: Any, site: Site) -> list[Tensor | None]:
    types = (each and placeholder(each) for each in site.results)
    return [None if x is None else torch.zeros(x.shape, dtype=x.dtype, device=site.device) for x in types]


def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *, site: Site) -> Tensor:
    zeros = _zeros(site=site)[0]
    assert zeros is not None
    return zeros if bias is None else zeros + bias.reshape(-1, *[1] * (x.ndim - 2))


def _convolution_backward(grad: Tensor, *_: Tensor, site: Site) -> list[Tensor | None]:
    *grads, bias = _zeros(site=site)
    return [*grads, None if bias is None else grad.sum([0, *range(2, grad.ndim)])]


def _nll_loss(*_: Any, reduction: int, site: Site) -> list[Tensor | None]:
    loss, total = _zeros(site=site)
    return [loss if loss is None or reduction != 1 else loss + math.nan, total]


ON_EMPTY: dict[str, Callable[..., Any]] = {
    "aten.convolution": _convolution,
    "aten.convolution_backward": _convolution_backward,
    "aten.constant_pad_nd": lambda x, *, value, site: filled(value, site),
    **dict.fromkeys(_names("amax max"), lambda x, *, site: extreme(x, True, site)),
    **dict.fromkeys(_names("amin min"), lambda x, *, site: extreme(x, False, site)),
    **dict.fromkeys(_names("nll_loss_forward nll_loss2d_forward"), _nll_loss),
    **dict.fromkeys(
        _names("""
            embedding embedding_dense_backward native_layer_norm_backward native_group_norm_backward
            native_batch_norm_backward _fused_rms_norm_backward _weight_norm_interface_backward
        """),
        _zeros,
    ),
}
"""The kernel of an op whose first or second operand is empty, where torch's is not right."""
