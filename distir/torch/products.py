"""Gives a CPU's large float32 matrix products to oneDNN.

torch gives them to MKL, which leaves AVX-512 unused on some processors that have it, and then takes twice as
long. The choice follows from the sizes alone, so that replicas round alike.
"""

import math
from typing import Any

import torch
from torch import fx
from torch.utils.flop_counter import register_flop_formula

from distir.torch.internals import onednn_linear

aten: Any = torch.ops.aten

_LEAST_SIDE, _LEAST_TERMS = 32, 1 << 22
"""Below these, oneDNN takes longer to set up than it saves."""


def suits_onednn(x: torch.Tensor, y: torch.Tensor, device: torch.device) -> bool:
    """Whether oneDNN is to multiply two matrices of these types."""
    sides = (*x.shape, y.shape[1])
    is_large = min(sides) >= _LEAST_SIDE and math.prod(sides) >= _LEAST_TERMS
    is_usable = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    is_wide = device.type == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return bool(is_large and is_usable and is_wide and x.dtype == y.dtype == torch.float32)


@torch.library.custom_op("distir::product", mutates_args=())
def _onednn_product(x: torch.Tensor, y: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """An op of its own, since Inductor takes oneDNN's only with a constant weight."""
    made: torch.Tensor = onednn_linear(x, y.t(), bias if bias is None else bias.contiguous(), "none", [], "")
    return made


_onednn_product.register_fake(lambda x, y, bias: x.new_empty((x.shape[0], y.shape[1])))
register_flop_formula(torch.ops.distir.product)(lambda x, y, *_, **__: 2 * math.prod(x) * y[1])


def product(x: torch.Tensor, y: torch.Tensor) -> Any:
    """`x @ y`, as a rank's graph makes it."""
    return _onednn_product(x, y, None) if suits_onednn(x, y, x.device) else aten.mm(x, y)


def use_onednn(graph: fx.Graph, device: torch.device) -> None:
    """Rewrite in place the products of a graph whose nodes have their types in `meta`."""
    for node in list(graph.nodes):
        if node.target not in (aten.mm.default, aten.addmm.default) or node.kwargs:
            continue
        args: Any = node.args
        *biases, x, y = args
        types = [each.meta.get("val") for each in args]
        if any(each is None for each in types) or not suits_onednn(types[-2], types[-1], device):
            continue
        if all(bias.shape == types[-1].shape[1:] for bias in types[:-2]):
            node.target, node.args = torch.ops.distir.product.default, (x, y, *(biases or [None]))
