"""Resizing and resampling images, and trading their channels for pixels."""

from typing import Any

from distir.layout import Shape
from distir.ops.aten.entries import Filled, Like, define_as, dtype_of, local_size
from distir.ops.rule import NoRule
from distir.ops.tracing import Term


def _define_resizing(name: str, like: str, method: str) -> None:
    def use(suffix: str, x: Any, size: Shape, align_corners: bool, scales: Any, *grad: Term) -> Like:
        if method == "bicubic" and 1 in size:
            raise NoRule("Paddle takes a single row from the start, and torch from the middle")
        return Like(
            f"{like}_interp{suffix}", x, size, None, None, *grad,
            scale=tuple(scale or 0 for scale in scales[-len(size) :]), align_corners=align_corners,
            interp_method=method, align_mode=0, data_format="NCHW", out_d=-1, out_h=-1, out_w=-1,
        )  # fmt: skip

    def forward(
        x: Term, *, output_size: Shape, align_corners: bool = False,
        scales: float = 0, scales_d: float = 0, scales_h: float = 0, scales_w: float = 0,
    ) -> Like:  # fmt: skip
        return use("", x, output_size, align_corners, (scales_d, scales_h, scales_w or scales))

    def backward(
        grad: Term, *, output_size: Shape, input_size: Shape, align_corners: bool = False,
        scales: float = 0, scales_d: float = 0, scales_h: float = 0, scales_w: float = 0,
    ) -> Like:  # fmt: skip
        x = Filled(input_size, dtype_of(grad))
        return use("_grad", x, output_size, align_corners, (scales_d, scales_h, scales_w or scales), grad)

    define_as(f"upsample_{name}", forward)
    define_as(f"upsample_{name}_backward", backward, localize=local_size("input_size"), gradient=True)


for _rank, _prefix in enumerate(("", "bi", "tri"), 1):
    _define_resizing(f"nearest{_rank}d", "nearest", "nearest")
    _define_resizing(f"{_prefix}linear{_rank}d", "linear", "linear")
_define_resizing("bicubic2d", "bicubic", "bicubic")


def _shuffle(name: str, x: Term, **attrs: int) -> Like:
    if x.ndim != 4:
        raise NoRule("the images have no batch dimension, or several")
    return Like(name, x, **attrs)


define_as(
    "pixel_shuffle", lambda x, *, upscale_factor: _shuffle("pixel_shuffle", x, upscale_factor=upscale_factor)
)
define_as(
    "pixel_unshuffle",
    lambda x, *, downscale_factor: _shuffle("pixel_unshuffle", x, downscale_factor=downscale_factor),
)
define_as("channel_shuffle", lambda x, *, groups: _shuffle("channel_shuffle", x, groups=groups))


def _sampling(
    name: str, *tensors: Term, interpolation_mode: int, padding_mode: int, align_corners: bool
) -> Like:
    if interpolation_mode > 1:
        raise NoRule("the sampling is bicubic")
    mode = ("bilinear", "nearest")[interpolation_mode]
    padding = ("zeros", "border", "reflection")[padding_mode]
    return Like(name, *tensors, mode=mode, padding_mode=padding, align_corners=align_corners)


_SAMPLING = ("interpolation_mode", "padding_mode", "align_corners")
define_as(
    "grid_sampler_2d grid_sampler_3d",
    lambda x, grid, **attrs: _sampling("grid_sample", x, grid, **attrs),
    extra_attrs=_SAMPLING,
)
define_as(
    "grid_sampler_2d_backward grid_sampler_3d_backward",
    lambda grad, x, grid, **attrs: _sampling("grid_sample_grad", x, grid, grad, **attrs),
    extra_attrs=_SAMPLING,
    gradient=True,
)
