"""Convolutions of any number of dimensions, plain or transposed.

The expansion exchanges halos. It also takes the bias out, since a rank may hold none of the channels.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from distir.graph.nodes import Value, leaves
from distir.layout import Shape
from distir.ops.aten.entries import Like, borrowed, define_op, kept, masked
from distir.ops.builder import NodeBuilder
from distir.ops.entry import Changes
from distir.ops.halos import Halos, cast, transposed_blocks, window_blocks
from distir.ops.paddle.windows import windows_of
from distir.ops.prim.blockwise import blockwise
from distir.ops.rule import Call, Rule
from distir.ops.tracing import Term, Traced, along
from distir.planning.pending import SHORT_RANGE, WIDE

_FORWARD, _BACKWARD = "aten.convolution", "aten.convolution_backward"
_GEOMETRY = ("stride", "padding", "dilation", "output_padding")
_ATTRS = (*_GEOMETRY, "transposed", "groups")


def _geometry(x: Term, attrs: Mapping[str, Any]) -> list[Shape]:
    """A single number stands for every spatial dimension."""
    return [attrs[key] * (x.ndim - 2) if len(attrs[key]) == 1 else attrs[key] for key in _GEOMETRY]


def _like(attrs: Mapping[str, Any], x: Term, weight: Term, *grad: Term) -> Like:
    name = ("conv3d_transpose" if attrs["transposed"] else "conv3d") + ("_grad" if grad else "")
    spelled = dict(zip(("strides", "paddings", "dilations", "output_padding"), _geometry(x, attrs)))
    return Like(name, x, weight, *grad, groups=attrs["groups"], **spelled)


def _biased(out: Term, bias: Term) -> Term:
    return out if bias is None else out + along(bias, 1, out.ndim)


def _bias_grad(grad: Term) -> Term:
    return grad.sum((0, *range(2, grad.ndim)))


def _convolution(x: Term, weight: Term, bias: Term, **attrs: Any) -> Term:
    return _biased(_like(attrs, x, weight).result(), bias)


def _convolution_backward(grad: Term, x: Term, weight: Term, **attrs: Any) -> tuple[Term, ...]:
    return *_like(attrs, x, weight, grad).result(), _bias_grad(grad)


def _rule(call: Call) -> Rule:
    rule = borrowed(lambda x, weight, _: _like(call.attrs, x, weight))(call)
    if call.operands[2] is None:
        return rule
    return replace(
        rule,
        operands=[*rule.operands[:2], leaves(rule.results)[0][1:2]],
        linear=[(kind, {*group, 2}) for kind, group in rule.linear],
        addends={2},
        expanded=[*rule.expanded, "in"],
    )


def _backward_rule(call: Call) -> Rule:
    rule = borrowed(lambda grad, x, weight: _like(call.attrs, x, weight, grad))(call)
    assert rule.flops is not None
    *products, has_bias = call.attrs["output_mask"]
    return replace(
        rule,
        results=[*rule.results, leaves(rule.operands)[0][1:2]],
        reductions={"in": None},
        expanded=[*rule.expanded, "in"] if has_bias else rule.expanded,
        dtypes=[*rule.dtypes, call.tensor(2).dtype],
        flops=rule.flops * sum(products) // 2 or None,
    )


def _in_blocks(
    b: NodeBuilder, x: Value, weight: Value, counts: Shape, attrs: Mapping[str, Any]
) -> tuple[Halos, Any]:
    """The halos of a convolution whose result has these `counts`, and its attributes on a block."""
    stride, padding, dilation, extra = _geometry(x, attrs)
    windows = windows_of(x.shape[2:], weight.shape[2:], stride, padding, "EXPLICIT", dilation)
    blocks_of = transposed_blocks if attrs["transposed"] else window_blocks
    blocks = {
        dim: blocks_of(window, x.shape[dim], counts[dim], cuts)
        for dim, window in enumerate(windows, 2)
        if (cuts := b.cuts(x, dim))
    }

    def unless_split(sizes: Shape) -> Shape:
        return tuple(0 if dim in blocks else n for dim, n in enumerate(sizes, 2))

    return Halos(b, blocks), {
        **attrs,
        "padding": unless_split(padding),
        "output_padding": unless_split(extra),
    }


def _expand(x: Traced, weight: Traced, bias: Traced | None, **attrs: Any) -> Term:
    b = x.builder
    counts = NodeBuilder().op(_FORWARD, x.value, weight.value, None, **attrs).shape
    halos, own = _in_blocks(b, x.value, weight.value, counts, attrs)
    operands = [halos.operand_blocks(x.value), weight.value, None]
    (out,) = blockwise(b, _FORWARD, operands, own, halos.counts, shared=(1, 2))
    return _biased(Traced(b, halos.result(out)), bias)


def _expand_backward(grad: Traced, x: Traced, weight: Traced, **attrs: Any) -> tuple[Term, ...]:
    b, dtype = x.builder, x.value.dtype
    wanted = [is_wanted and at not in b.unused for at, is_wanted in enumerate(attrs["output_mask"])]
    halos, own = _in_blocks(b, x.value, weight.value, grad.shape, attrs)
    # A row's terms from several blocks are rounded just once.
    working = WIDE if dtype in SHORT_RANGE and halos.overlap else dtype
    operands = [
        halos.result_blocks(grad.value),
        halos.operand_blocks(x.value, is_read=wanted[1]),
        weight.value,
    ]
    own["output_mask"] = mask = (*wanted[:2], False)
    made = blockwise(
        b,
        _BACKWARD,
        [cast(b, each, working) for each in operands],
        own,
        halos.counts,
        shared=(2,),
        summed=(1, 2) if wanted[0] else (0, 1, 2),
    )
    dx = Traced(b, halos.operand_gradient(made[0])) if mask[0] else None
    return kept((dx, Traced(b, made[-1]) if mask[1] else None, _bias_grad(grad)), wanted)


def _local_groups(weight: int) -> Any:
    def localize(whole: Call, local: Call) -> Changes:
        groups = whole.attrs["groups"]
        own, filters = local.tensor(weight).shape[0], whole.tensor(weight).shape[0]
        changes: dict[str | int, Any] = {} if groups == 1 else {"groups": groups * own // filters}
        return changes | ({"bias_sizes": local.tensor(0).shape[1:2]} if "bias_sizes" in whole.attrs else {})

    return localize


define_op("convolution", _convolution, _rule, _expand, extra_attrs=_ATTRS, localize=_local_groups(1))
define_op(
    "convolution_backward",
    _convolution_backward,
    masked(_backward_rule),
    _expand_backward,
    extra_attrs=(*_ATTRS, "bias_sizes", "output_mask"),
    localize=_local_groups(2),
    gradient=True,
)
