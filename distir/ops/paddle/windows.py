"""Where the windows of a convolution or a pooling lie."""

from collections.abc import Sequence
from typing import NamedTuple

from distir.layout import DYNAMIC, Shape
from distir.ops.rule import Dim, Dims
from distir.ops.rule_helpers import channel_of


class Window(NamedTuple):
    """Along one dimension: the taps of a window, its step, the gap between taps, and the padding."""

    size: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def reach(self) -> int:
        return self.dilation * (self.size - 1) + 1

    def count(self, n: int, ceil: bool = False) -> int:
        """How many windows fit in `n` elements."""
        room = n + self.before + self.after - self.reach + (self.stride - 1 if ceil else 0)
        # Paddle divides towards zero, so a first window counts if it overhangs by less than a stride.
        steps = room // self.stride if room >= 0 else -(-room // self.stride)
        return DYNAMIC if DYNAMIC in (n, self.size) else max(steps + 1, 0)

    def tiles(self, n: int) -> bool:
        """Whether the windows cover `n` elements once each, so that a rank needs none of its neighbour's."""
        exact = self.reach == self.size == self.stride and not self.before and not self.after
        return exact and (self.size == 1 or (n != DYNAMIC and n % self.size == 0))


def windows_of(
    sizes: Shape, kernel: Shape, strides: Shape, paddings: Shape, algorithm: str, dilations: Shape = ()
) -> list[Window]:
    """The window along each spatial dimension, from Paddle's attributes."""
    if not len(sizes) == len(kernel) == len(strides) or len(paddings) not in (len(sizes), 2 * len(sizes)):
        raise ValueError(f"the window, strides and paddings must each cover {len(sizes)} dimensions")
    windows = []
    for at, (n, size, stride) in enumerate(zip(sizes, kernel, strides)):
        dilation = dilations[at] if dilations else 1
        before, after = paddings[2 * at : 2 * at + 2] if len(paddings) > len(sizes) else (paddings[at],) * 2
        if algorithm == "SAME":
            total = max((-(-n // stride) - 1) * stride + size - n, 0)
            before, after, dilation = total // 2, total - total // 2, 1
        elif algorithm == "VALID":
            before = after = 0
        windows.append(Window(size, stride, dilation, before, after))
    return windows


def spatial_of(ndim: int, data_format: str) -> range:
    """The spatial dimensions of an image in a format such as "NCHW"."""
    return range(2, ndim) if channel_of(data_format, ndim) == 1 else range(1, ndim - 1)


def image_dims(batch: Dim, channels: Dim, spatial: Sequence[Dim], data_format: str) -> Dims:
    """An image's dimensions in the order of its format."""
    first = channel_of(data_format, len(spatial) + 2) == 1
    return (batch, channels, *spatial) if first else (batch, *spatial, channels)
