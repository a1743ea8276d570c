"""The RMS norm as one op and its gradient as another. On a CPU, torch would take it apart."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

NODE_NAMES = {
    "distir.rms_norm": "aten._fused_rms_norm",
    "distir.rms_norm_backward": "aten._fused_rms_norm_backward",
}
"""The names of the nodes of the two ops, which exist only on fake tensors."""

torch.library.define(
    "distir::rms_norm",
    "(Tensor input, int[] normalized_shape, Tensor? weight, float eps) -> (Tensor, Tensor)",
)
torch.library.define(
    "distir::rms_norm_backward",
    "(Tensor grad_out, Tensor input, int[] normalized_shape, Tensor rstd, Tensor? weight, bool[] output_mask)"
    " -> (Tensor?, Tensor?)",
)


@torch.library.register_fake("distir::rms_norm")
def _results(x: Tensor, shape: Sequence[int], weight: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
    rows = *x.shape[: x.ndim - len(shape)], *[1] * len(shape)
    return x.new_empty(x.shape), x.new_empty(rows, dtype=torch.promote_types(x.dtype, torch.float32))


@torch.library.register_fake("distir::rms_norm_backward")
def _gradients(grad: Tensor, x: Tensor, shape: Any, rstd: Tensor, weight: Any, wanted: Sequence[bool]) -> Any:
    return tuple(
        like.new_empty(like.shape) if is_wanted else None for like, is_wanted in zip((x, weight), wanted)
    )


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, shape: Sequence[int], eps: float) -> Any:
        out, rstd = torch.ops.distir.rms_norm(x, shape, weight, eps)
        ctx.save_for_backward(x, rstd, weight)
        ctx.shape = shape
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        (x, rstd, weight), wanted = ctx.saved_tensors, ctx.needs_input_grad[:2]
        return *torch.ops.distir.rms_norm_backward(*grads, x, ctx.shape, rstd, weight, wanted), None, None


def rms_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """`torch.rms_norm`. The fused op takes a weight of the input's dtype alone."""
    if x.shape[x.ndim - len(shape) :] != tuple(shape) or (
        weight is not None and weight.shape != tuple(shape)
    ):
        raise ValueError(f"the input {list(x.shape)} and the weight must end in {list(shape)}")
    wide = torch.promote_types(x.dtype, torch.float32)
    dtype = x.dtype if weight is None or weight.dtype == x.dtype else torch.promote_types(wide, weight.dtype)
    given = x.to(dtype), None if weight is None else weight.to(dtype)
    out: Tensor = _RmsNorm.apply(*given, list(shape), torch.finfo(wide).eps if eps is None else eps)
    return out.to(x.dtype)
