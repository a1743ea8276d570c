"""Small rewrites of a rank's graph, which spare eager execution calls, passes over memory and allocations.

Each node's `meta["val"]` is a tensor with its shape and dtype, if it gives one.
"""

import math
from typing import Any

import torch
from torch import fx

from distir.torch.internals import collectives
from distir.torch.schemas import op_named

aten: Any = torch.ops.aten

_ADD, _MUL, _EXPAND = aten.add.Tensor, aten.mul.Tensor, aten.expand.default
_SCALINGS = (_MUL, aten.mul.Scalar, aten.div.Tensor, aten.div.Scalar)
_WITH_IN_PLACE_FORMS = """
    add.Tensor sub.Tensor mul.Tensor mul.Scalar div.Tensor div.Scalar addcmul.default neg.default exp.default
    rsqrt.default relu.default tanh.default masked_fill.Scalar
"""
_IN_PLACE = {
    op_named(f"aten.{name}"): op_named(f"aten.{name.replace('.', '_.')}")
    for name in _WITH_IN_PLACE_FORMS.split()
}
_FRESH = {*_IN_PLACE, *_IN_PLACE.values(), aten.mm.default, aten.addmm.default, aten.bmm.default}
_FRESH |= {aten.cat.default, aten.mean.dim, aten.sum.dim_IntList, aten.pow.Tensor_Scalar}
_FRESH.add(collectives.all_reduce.default)
"""Ops whose result is dense, and has memory that only its users can reach."""
_DENSE_VIEWS = {aten.reshape.default, aten.transpose.int, aten.t.default, collectives.wait_tensor.default}
_CONTIGUOUS = {aten.mm.default, aten.addmm.default, aten.contiguous.default}
_NEAR = 8
"""A product joins a sum only from so few nodes before it, or its operands would be held for long."""


def simplify(graph: fx.Graph) -> None:
    """Rewrite a graph in place. It then has nodes that nothing needs."""
    for node in list(graph.nodes):
        if node.op == "call_function" and "val" in node.meta and not node.kwargs:
            with graph.inserting_before(node):
                if simpler := _simpler(node):
                    node.replace_all_uses_with(simpler)
                    graph.erase_node(node)


def _like(node: Any, other: Any) -> bool:
    """Whether two arguments are tensors of one type."""
    x, y = (each.meta.get("val") if isinstance(each, fx.Node) else None for each in (node, other))
    return x is not None and y is not None and x.shape == y.shape and x.dtype == y.dtype


def _is(node: Any, *ops: Any) -> bool:
    return isinstance(node, fx.Node) and node.target in ops and not node.kwargs


def _scale(node: Any) -> float | None:
    """The number by which a node multiplies or divides a tensor of its own type."""
    is_scaling = _is(node, *_SCALINGS) and type(node.args[1]) in (int, float) and _like(node, node.args[0])
    return node.args[1] if is_scaling else None


def _new(op: Any, like: fx.Node, *args: Any) -> fx.Node:
    node = like.graph.call_function(op, args)
    node.meta["val"] = like.meta["val"]
    return node


def _simpler(node: Any) -> Any:
    op = node.target
    x: Any = node.args[0] if node.args else None
    if op in (aten.alias.default, aten.detach.default) or (op is _EXPAND and _like(node, x)):
        return x
    if _scale(node) == 1 or (op is aten.pow.Tensor_Scalar and node.args[1] == 1 and _like(node, x)):
        return x
    if op in (aten.transpose.int, aten.t.default) and _is(x, op) and x.args[1:] == node.args[1:]:
        return x.args[0]
    if op is aten.contiguous.default and is_contiguous(x):
        return x
    if _scale(node) is not None and _is(x, _EXPAND):
        return _new(_EXPAND, node, _new(op, x.args[0], x.args[0], node.args[1]), list(node.meta["val"].shape))
    if op is _MUL:
        return _product(node, *node.args) or _product(node, *node.args[::-1])
    return _joined(node, *node.args) if op is _ADD else None


def is_contiguous(node: Any) -> bool:
    """Whether a node is sure to give a contiguous tensor."""
    return _is(node, *_CONTIGUOUS) or (_is(node, aten.reshape.default) and is_contiguous(node.args[0]))


def _product(node: Any, small: Any, large: Any) -> fx.Node | None:
    """Broadcasting needs no `expand`, and a power of two may as well scale the smaller factor."""
    if not (_is(small, _EXPAND) and _like(node, small) and _like(node, large)):
        return None
    small = small.args[0]
    if (scale := _scale(large)) and math.frexp(scale)[0] == 0.5 and node.meta["val"].dtype != torch.float16:
        small, large = _new(large.target, small, small, scale), large.args[0]
    return _new(_MUL, node, large, small)


def _joined(node: Any, first: Any, second: Any) -> fx.Node | None:
    """The sum of the gradients of a tensor's two parts is those side by side."""
    if not (_is(first, aten.slice_backward.default) and _is(second, aten.slice_backward.default)):
        return None
    (_, shape, dim, *_), parts = first.args, [each.args[0] for each in (first, second)]
    if second.args[1:3] != (shape, dim) or not _like(first, second):
        return None
    rows = [range(shape[dim])[slice(*each.args[3:])] for each in (first, second)]
    for order in slice(None), slice(None, None, -1):
        if [row for each in rows[order] for row in each] == list(range(shape[dim])):
            return _new(aten.cat.default, node, parts[order], dim)
    return None


def fuse_and_overwrite(graph: fx.Graph) -> None:
    """Join products to their sums, and let ops overwrite what only they read. No node may be dead."""
    places = {node: at for at, node in enumerate(graph.nodes)}
    for node in places:
        if _is(node, _ADD) and node.meta["val"].is_floating_point():
            for product, other in node.args[::-1], node.args:
                if (
                    _is_fusable(product, node)
                    and _like(other, node)
                    and places[node] - places[product] <= _NEAR
                ):
                    node.target, node.args = aten.addcmul.default, (other, *product.args)
                    graph.erase_node(product)
                    break
    for node in graph.nodes:
        if _is(node, _ADD, _MUL) and not _is_spare(node.args[0], node) and _is_spare(node.args[1], node):
            node.args = node.args[::-1]
        if _is(node, *_IN_PLACE) and _is_spare(node.args[0], node):
            node.target = _IN_PLACE[node.target]


def _is_fusable(product: Any, total: fx.Node) -> bool:
    if not (_is(product, _MUL) and _like(product, total) and _has_one_use(product)):
        return False
    dtypes = [each.meta["val"].dtype if isinstance(each, fx.Node) else None for each in product.args]
    return dtypes == [total.meta["val"].dtype] * 2


def _has_one_use(node: fx.Node) -> bool:
    return len(node.users) == 1 and sum(each is node for each in next(iter(node.users)).args) == 1


def _is_spare(x: Any, user: fx.Node) -> bool:
    """Whether a node may put its result where `x` is."""
    if not _like(x, user):
        return False
    while _is(x, *_DENSE_VIEWS) and _has_one_use(x):
        x = x.args[0]
    return _is(x, *_FRESH) and _has_one_use(x)
