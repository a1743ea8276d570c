"""Random ops. torch's kernels would give replicas other numbers, so these always draw from `prim.random`."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from distir.graph.nodes import leaves
from distir.ops.aten.entries import define_op, dtype_of
from distir.ops.aten.promotion import DEFAULT_FLOAT
from distir.ops.builder import NodeBuilder
from distir.ops.domains import FRACTION, Domain
from distir.ops.kernel_helpers import working_dtype
from distir.ops.prim.random import key_for
from distir.ops.rule import Call, Rule
from distir.ops.rule_helpers import broadcast, dims_of, factors_in
from distir.ops.tracing import Term, Traced, apply, positions

SEEDS = ("salt", "run_seed", "call_index")
"""The attributes from which an op's key is made."""
_BELOW_ONE = {"bfloat16": 1 - 2.0**-8, "float16": 1 - 2.0**-11}
"""The greatest uniform draw in the dtypes that would round a larger one to 1."""


def draw(like: Term, attrs: Mapping[str, Any], distribution: str = "uniform", dtype: Any = "float32") -> Term:
    """A random number for each element of `like`, of which only the shape is read."""
    key = key_for(like, None, 0, *(attrs.get(name, 0) for name in SEEDS))
    places = [positions(like, dim) for dim in range(like.ndim)]
    return apply("prim.random", key, places or None, None, distribution=distribution, dtype=str(dtype))


def _like_rule(call: Call) -> Rule:
    operands, result = broadcast(*(x.shape for x in leaves(call.operands)))
    return Rule(operands, [result], expanded=factors_in(result))


def _define(
    names: str, formula: Callable[..., Any], attrs: str = "", rule: Any = _like_rule, **facts: Any
) -> None:
    """Enter ops that draw for each element of their first operand."""
    define_op(
        names, formula, rule, formula, extra_attrs=(*attrs.split(), *SEEDS), always_expanded=True, **facts
    )


def _define_sized(
    names: str, formula: Callable[..., Any], attrs: str = "", dtype: str = DEFAULT_FLOAT
) -> None:
    """Enter ops that draw a tensor of a `size`, as `formula` does for one of that shape."""

    def kernel(*, size: Any, dtype: str = dtype, **attrs: Any) -> Any:
        return formula(np.broadcast_to(np.zeros((), working_dtype(dtype)), size), **attrs)

    def expand(b: NodeBuilder, *, size: Any, dtype: str = dtype, **attrs: Any) -> Any:
        return (formula(Traced(b, b.op("prim.empty", shape=size, dtype=dtype)), **attrs).cast(dtype),)

    def rule(call: Call) -> Rule:
        dims = dims_of(call.attrs["size"])
        return Rule([], [dims], expanded=factors_in(dims), dtypes=[call.attrs.get("dtype", dtype)])

    define_op(names, kernel, rule, expand=expand, extra_attrs=(*attrs.split(), *SEEDS), always_expanded=True)


def _real(x: Term, attrs: Mapping[str, Any]) -> str:
    return "float64" if attrs.get("dtype", x.dtype) == "float64" else "float32"


def _uniform(x: Term, **attrs: Any) -> Term:
    low, high, share = attrs.get("from", 0), attrs.get("to", 1), draw(x, attrs, dtype=_real(x, attrs))
    if highest := _BELOW_ONE.get(attrs.get("dtype", dtype_of(x))):
        share = np.minimum(share, highest)
    return share if (low, high) == (0, 1) else share * float(high - low) + float(low)


def _normal(x: Term, **attrs: Any) -> Term:
    mean, std, standard = attrs.get("mean", 0), attrs.get("std", 1), draw(x, attrs, "normal", _real(x, attrs))
    return standard if (mean, std) == (0, 1) else standard * float(std) + float(mean)


def _randint(x: Term, **attrs: Any) -> Term:
    low, high = attrs.get("low", 0), attrs["high"]
    return (
        np.minimum((draw(x, attrs, dtype="float64") * float(high - low)).astype(np.int64), high - low - 1)
        + low
    )


def dropout_factors(x: Term, rate: float, attrs: Mapping[str, Any]) -> tuple[Term, Term]:
    """What dropout multiplies each element by, and which it keeps. A select would take far longer."""
    kept = draw(x, attrs) >= rate
    return kept.astype(x.dtype) * (1 / (1 - rate or 1)), kept


def _dropout(x: Term, **attrs: Any) -> tuple[Term, Term]:
    factors, kept = dropout_factors(x, attrs["p"] if attrs.get("train", True) else 0, attrs)
    return x * factors, kept


def _dropout_rule(call: Call) -> Rule:
    dims = dims_of(call.tensor(0).shape)
    return Rule([dims], [dims, dims], expanded=factors_in(dims), dtypes=[call.tensor(0).dtype, "bool"])


def _normal_around(mean: Term, *deviations: Term, **attrs: Any) -> Term:
    std = deviations[0] if deviations else attrs.get("std", 1.0)
    return draw(mean + std, attrs, "normal", _real(mean, attrs)) * std + mean


def _exponential(x: Term, **attrs: Any) -> Term:
    """Never 0, since callers take its logarithm."""
    share = draw(x, attrs, dtype=_real(x, attrs))
    return np.log1p(-np.maximum(share, float(np.finfo(share.dtype).epsneg))) / -attrs.get("lambd", 1.0)


_define_sized("rand", _uniform)
_define_sized("randn normal.float_float", _normal, "mean std")
_define_sized("randint randint.low", _randint, "low high", "int64")
_define("rand_like uniform", _uniform, "from to dtype", shape_only=(0,), bounded=True)
_define("randn_like normal_functional", _normal, "mean std dtype", shape_only=(0,), bounded=True)
_define("randint_like randint_like.low_dtype", _randint, "low high dtype", shape_only=(0,), bounded=True)
_define("bernoulli.p", lambda x, **attrs: draw(x, attrs) < attrs["p"], "p", shape_only=(0,), bounded=True)
_define("bernoulli", lambda x, **attrs: draw(x, attrs) < x, bounded=True, domain=Domain({0: FRACTION}))
_define("bernoulli.Tensor", lambda x, p, **attrs: draw(x, attrs) < p, shape_only=(0,), bounded=True)
_define("normal.Tensor_float normal.Tensor_Tensor", _normal_around, "std")
_define("exponential", _exponential, "lambd", shape_only=(0,))
_define("native_dropout", _dropout, "p train", _dropout_rule)
