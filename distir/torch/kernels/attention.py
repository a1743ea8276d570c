"""Attention on a rank: the device's fused kernel where one fits, and else the whole matrix of scores."""

import math
from typing import Any

import torch
from torch import Tensor

from distir.torch.capture.attention import BACKWARD, FORWARD
from distir.torch.kernels.prim import aten, widened
from distir.torch.kernels.table import Site, kernel
from distir.torch.schemas import torch_dtype

_ALIGNMENT, _ROWS = 16, 32
"""CUDA's efficient kernel needs a mask's rows padded to the first, and pads its sums to the second."""


def _backend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, site: Site) -> str:
    """The kernel to run. All give the logarithms of the sums, so the backward pass may use another."""
    if not (q.numel() and k.numel() and v.numel()):  # which kills the process in the CPU's kernel
        return "plain"
    if site.device.type == "cpu":
        return "cpu" if q.shape[3] == v.shape[3] and not (causal and mask is not None) else "plain"
    if site.device.type != "cuda" or q.dtype == torch.float64 or q.shape[3] % 8 or v.shape[3] % 8:
        return "plain"
    is_recent = not torch.cuda.is_available() or torch.cuda.get_device_capability(site.device) >= (8, 0)
    if q.dtype == torch.bfloat16 and not is_recent:
        return "plain"
    # Flash attention aligns a causal mask with the last key, and not with the first.
    is_square = not causal or q.shape[2] == k.shape[2]
    if (
        is_recent
        and q.dtype != torch.float32
        and mask is None
        and is_square
        and q.shape[3] == v.shape[3] <= 256
    ):
        return "flash"
    return "efficient"


def _dense(*tensors: Tensor) -> list[Tensor]:
    """Fused kernels need a last stride of 1. Heads that lie within positions, as usual, are not copied."""
    return [aten.contiguous(x.transpose(1, 2)).transpose(1, 2) for x in tensors]


def _repeated(x: Tensor, heads: int) -> Tensor:
    if x.shape[1] == heads or not x.shape[1]:
        return x
    return x.unsqueeze(2).expand(-1, -1, heads // x.shape[1], -1, -1).reshape(len(x), heads, *x.shape[2:])


def _unrepeated(grad: Tensor, x: Tensor) -> Tensor:
    if grad.shape == x.shape:
        return grad
    return grad.reshape(*x.shape[:2], grad.shape[1] // x.shape[1], *x.shape[2:]).sum(2)


def _aligned(mask: Tensor | None, q: Tensor, k: Tensor) -> Tensor | None:
    if mask is None:
        return None
    keys = k.shape[2]
    padded = torch.constant_pad_nd(mask.to(q.dtype).expand(*mask.shape[:-1], keys), (0, -keys % _ALIGNMENT))
    dense: Tensor = aten.contiguous(padded)
    return dense[..., :keys].expand(*q.shape[:3], keys)


def _additive(mask: Tensor | None, q: Tensor) -> Tensor | None:
    if mask is not None and mask.dtype == torch.bool:
        mask = mask.new_zeros(mask.shape, dtype=q.dtype).masked_fill(~mask, -math.inf)
    return None if mask is None else mask.reshape(*[1] * (4 - mask.ndim), *mask.shape)


def _scores(q: Tensor, k: Tensor, mask: Tensor | None, causal: bool, scale: float, site: Site) -> Tensor:
    scores = (widened(q) * scale) @ _repeated(widened(k), q.shape[1]).transpose(2, 3)
    if causal:
        later = torch.ones(scores.shape[2:], dtype=torch.bool, device=site.device).triu(1)
        scores = scores.masked_fill(later, -math.inf)
    return scores if mask is None else scores + mask


@kernel(FORWARD)
def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    *,
    is_causal: bool,
    scale: float | None = None,
    site: Site,
) -> Any:
    mask, scale = _additive(mask, q), _scale(q, scale)
    match _backend(q, k, v, mask, is_causal, site):
        case "cpu":
            run = aten._scaled_dot_product_flash_attention_for_cpu
            return run(*_dense(q, k, v), 0.0, is_causal, attn_mask=mask, scale=scale)
        case "flash":
            return aten._scaled_dot_product_flash_attention(*_dense(q, k, v), 0.0, is_causal, scale=scale)[:2]
        case "efficient":
            given = *_dense(q, *(_repeated(x, q.shape[1]) for x in (k, v))), _aligned(mask, q, k)
            out, sums, *_ = aten._scaled_dot_product_efficient_attention(
                *given, True, 0.0, is_causal, scale=scale
            )
            return out, sums[..., : q.shape[2]]
    scores = _scores(q, k, mask, is_causal, scale, site)
    sums = scores.logsumexp(3)
    sums = sums.masked_fill(sums == -math.inf, 0)  # a query that sees no key attends to none
    return ((scores - sums.unsqueeze(3)).exp() @ _repeated(widened(v), q.shape[1])).to(q.dtype), sums


@kernel(BACKWARD)
def _backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, sums: Tensor, mask: Tensor | None,
    *, is_causal: bool, scale: float | None = None, site: Site,
) -> Any:  # fmt: skip
    mask, scale, learned, heads = _additive(mask, q), _scale(q, scale), site.results[3], q.shape[1]
    match "plain" if learned else _backend(q, k, v, mask, is_causal, site):
        case "cpu":
            run = aten._scaled_dot_product_flash_attention_for_cpu_backward
            return run(*_dense(grad, q, k, v, out), sums, 0.0, is_causal, attn_mask=mask, scale=scale)
        case "flash":
            state = [q.new_zeros(shape, dtype=torch.uint64) for shape in ((2,), ())]
            return aten._scaled_dot_product_flash_attention_backward(
                *_dense(grad, q, k, v, out), aten.contiguous(sums), None, None, q.shape[2], k.shape[2],
                0.0, is_causal, *state, scale=scale,
            )  # fmt: skip
        case "efficient":
            state = [q.new_zeros((), dtype=torch.int64)] * 2
            sums = torch.constant_pad_nd(sums, (0, -q.shape[2] % _ROWS), math.inf)
            dq, dk, dv, _ = aten._scaled_dot_product_efficient_attention_backward(
                *_dense(grad, q, _repeated(k, heads), _repeated(v, heads)), _aligned(mask, q, k),
                *_dense(out), aten.contiguous(sums), *state, 0.0, [True, True, True, False], is_causal,
                scale=scale,
            )  # fmt: skip
            return dq, _unrepeated(dk, k), _unrepeated(dv, v)
    # A mask of the lowest finite number swallows the sums, so the weights are worked out anew.
    weights, grad = aten._safe_softmax(_scores(q, k, mask, is_causal, scale, site), 3), widened(grad)
    through = grad @ _repeated(widened(v), heads).transpose(2, 3)
    slopes = weights * (through - (weights * through).sum(3, keepdim=True))
    grads = [
        (slopes @ _repeated(widened(k), heads)) * scale,
        _unrepeated(slopes.transpose(2, 3) @ widened(q), k) * scale,
        _unrepeated(weights.transpose(2, 3) @ grad, v),
    ]
    mask_grad = slopes.sum_to_size(learned.shape).to(torch_dtype(learned.dtype)) if learned else None
    return *(each.to(q.dtype) for each in grads), mask_grad


def _scale(q: Tensor, scale: float | None) -> float:
    return 1 / math.sqrt(q.shape[3] or 1) if scale is None else scale
