"""Ops that trade an image's channels for its pixels, or for each other."""

from collections.abc import Callable

import numpy as np

from distir.dtypes import Array
from distir.layout import DYNAMIC
from distir.ops.paddle.windows import image_dims
from distir.ops.registry import define
from distir.ops.rule import Call, Dim, Rule
from distir.ops.rule_helpers import channel_of, moving

Shuffle = Callable[[Array, int], Array]
"""Works on batch x channels x height x width."""


def _to_pixels(x: Array, r: int) -> Array:
    n, c, h, w = x.shape
    return x.reshape(n, c // r**2, r, r, h, w).transpose(0, 1, 4, 2, 5, 3).reshape(n, c // r**2, h * r, w * r)


def _to_channels(x: Array, r: int) -> Array:
    n, c, h, w = x.shape
    return (
        x.reshape(n, c, h // r, r, w // r, r).transpose(0, 1, 3, 5, 2, 4).reshape(n, c * r**2, h // r, w // r)
    )


def _interleaved(x: Array, groups: int) -> Array:
    n, c, h, w = x.shape
    return x.reshape(n, groups, c // groups, h, w).swapaxes(1, 2).reshape(x.shape)


def _define(name: str, attribute: str, shuffle: Shuffle, growth: int) -> None:
    """Height and width grow by the attribute to the power `growth`."""

    def kernel(x: Array, *, data_format: str = "NCHW", **attrs: int) -> Array:
        channel = channel_of(data_format, x.ndim)
        return np.moveaxis(shuffle(np.moveaxis(x, channel, 1), attrs[attribute]), 1, channel)

    def rule(call: Call) -> Rule:
        x, r, data_format = call.tensor(0), call.attrs[attribute], call.attrs.get("data_format", "NCHW")
        channel = channel_of(data_format, x.ndim)
        c, (_, h, w) = x.shape[channel], (n for dim, n in enumerate(x.shape) if dim != channel)

        def scaled(factor: str, n: int, power: int) -> tuple[Dim, Dim]:
            if n == DYNAMIC and power:
                return None, DYNAMIC
            if power < 0 and n % r**-power:
                raise ValueError(f"a dimension of {n} is no multiple of {r**-power}")
            return factor, (factor, n * r**power if power >= 0 else n // r**-power)

        channels = scaled("c", c, -2 * growth) if growth else (None, c)
        sides = zip(channels, scaled("h", h, growth), scaled("w", w, growth))
        before, after = (image_dims("n", depth, spatial, data_format) for depth, *spatial in sides)
        return Rule([before], [after], linear=moving(x))

    define(name, kernel, rule, extra_attrs=(attribute,))


_define("pixel_shuffle", "upscale_factor", _to_pixels, 1)
_define("pixel_shuffle_grad", "upscale_factor", _to_channels, -1)
_define("pixel_unshuffle", "downscale_factor", _to_channels, -1)
_define("pixel_unshuffle_grad", "downscale_factor", _to_pixels, 1)
_define("channel_shuffle", "groups", _interleaved, 0)
_define("channel_shuffle_grad", "groups", lambda x, groups: _interleaved(x, x.shape[1] // groups), 0)
