"""Attention as one op and its gradient as another, whichever kernels a rank will choose for them."""

import math
from typing import Any

import torch
from torch import Tensor

from distir.errors import CompileError

FORWARD, BACKWARD = "aten.scaled_dot_product_attention", "aten.scaled_dot_product_attention_backward"
NODE_NAMES = {"distir.attention": FORWARD, "distir.attention_backward": BACKWARD}
"""The names of the nodes of the two ops, which exist only on fake tensors."""

_SETTINGS = "float dropout_p, bool is_causal, float? scale, bool enable_gqa"
torch.library.define(
    "distir::attention",
    f"(Tensor query, Tensor key, Tensor value, Tensor? attn_mask, {_SETTINGS}) -> (Tensor, Tensor)",
)
torch.library.define(
    "distir::attention_backward",
    "(Tensor grad_out, Tensor query, Tensor key, Tensor value, Tensor out, Tensor logsumexp, "
    f"Tensor? attn_mask, {_SETTINGS}, bool mask_grad) -> (Tensor, Tensor, Tensor, Tensor?)",
)


@torch.library.register_fake("distir::attention")
def _results(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    batch, heads, length, _width = query.shape
    # Models take a view of the result with its heads second, which the fused kernels' strides allow.
    order = (0, 2, 1, 3) if query.stride(1) < query.stride(2) else (0, 1, 2, 3)
    shape = batch, heads, length, value.shape[3]
    out = query.new_empty([shape[dim] for dim in order]).permute(order)
    return out, query.new_empty(shape[:3], dtype=torch.promote_types(query.dtype, torch.float32))


@torch.library.register_fake("distir::attention_backward")
def _gradients(*args: Any) -> tuple[Tensor | None, ...]:
    return *map(torch.empty_like, args[1:4]), args[6].new_empty(args[6].shape) if args[-1] else None


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *rest: Any) -> Any:
        out, logsumexp = torch.ops.distir.attention(query, key, value, mask, *rest)
        ctx.save_for_backward(query, key, value, out, logsumexp, mask)
        ctx.settings = rest
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        given = *grads, *ctx.saved_tensors, *ctx.settings, ctx.needs_input_grad[3]
        return *torch.ops.distir.attention_backward(*given), *[None] * len(ctx.settings)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`scaled_dot_product_attention`, on tensors of four dimensions and with a mask that is added."""
    if not query.dtype == key.dtype == value.dtype:
        raise CompileError(f"attention needs one dtype, not {query.dtype}, {key.dtype} and {value.dtype}")
    if query.shape[-1] != key.shape[-1] or key.shape[-2] != value.shape[-2]:
        shapes = ", ".join(str(list(x.shape)) for x in (query, key, value))
        raise CompileError(f"the query, key and value of an attention cannot have the shapes {shapes}")
    own = 3 if enable_gqa else 2
    lead = torch.broadcast_shapes(*(x.shape[:-own] for x in (query, key, value)))
    query, key, value = (x.expand(*lead, *x.shape[-own:]) for x in (query, key, value))
    shape = query.shape[:-1]
    if attn_mask is not None:
        torch.broadcast_shapes(attn_mask.shape, (*shape, key.shape[-2]))
        if attn_mask.dtype == torch.bool:
            zero, least = (torch.scalar_tensor(each, dtype=query.dtype) for each in (0.0, -math.inf))
            attn_mask = torch.where(attn_mask, zero, least)
        if attn_mask.ndim > 3 and query.ndim > 4:
            attn_mask = attn_mask.expand(*shape[:-2], *attn_mask.shape[-3:])
        attn_mask = _four_dimensional(attn_mask)
    tensors = map(_four_dimensional, (query, key, value))
    out: Tensor = _Attention.apply(*tensors, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    return out.reshape(*shape, value.shape[-1])


def _four_dimensional(x: Tensor) -> Tensor:
    return x.flatten(0, -4) if x.ndim >= 4 else x.reshape(*[1] * (4 - x.ndim), *x.shape)
