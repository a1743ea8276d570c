"""The RMS norm on a rank. Torch has its fused kernels on CUDA alone."""

from typing import Any

from torch import Tensor

from distir.layout import Shape
from distir.torch.kernels.prim import aten, widened
from distir.torch.kernels.table import Site, kernel


@kernel("aten._fused_rms_norm")
def _rms_norm(x: Tensor, weight: Tensor | None, *, normalized_shape: Shape, eps: float, site: Site) -> Any:
    if site.device.type == "cuda":
        return aten._fused_rms_norm(x, normalized_shape, weight, eps)
    wide = widened(x)
    rstd = ((wide * wide).mean(tuple(range(-len(normalized_shape), 0)), keepdim=True) + eps).rsqrt()
    return (wide * rstd if weight is None else wide * rstd * weight).to(x.dtype), rstd


@kernel("aten._fused_rms_norm_backward")
def _rms_norm_backward(
    grad: Tensor, x: Tensor, rstd: Tensor, weight: Tensor | None,
    *, normalized_shape: Shape, output_mask: tuple[bool, ...], site: Site,
) -> Any:  # fmt: skip
    if site.device.type == "cuda":
        return aten._fused_rms_norm_backward(
            grad, x, normalized_shape, aten.contiguous(rstd), weight, output_mask
        )
    normed, grad = x * rstd, grad.to(rstd.dtype)
    through = grad if weight is None else grad * weight
    slope = (through * normed).mean(tuple(range(-len(normalized_shape), 0)), keepdim=True)
    x_grad, weight_grad = (through - normed * slope) * rstd, (grad * normed).sum_to_size(normalized_shape)
    return x_grad.to(x.dtype), weight_grad.to(x.dtype)
