"""Functions of one element: mathematics and activations, each with its derivative."""

import math
from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np

from distir.dtypes import Array
from distir.graph.nodes import leaves
from distir.ops.domains import FRACTION, Domain
from distir.ops.kernel_helpers import conjugate, in_batches, real_dtype, sigmoid, special
from distir.ops.registry import amend, define
from distir.ops.rule import Call
from distir.ops.rule_helpers import RuleOf, elementwise, retyped

Kernel = Callable[..., Any]


def _fractional(call: Call) -> list[str]:
    return [x.dtype if x.is_float else "float32" for x in leaves(call.operands)]


_SAME = elementwise(1)
_FLOAT = retyped(_SAME, lambda call: _fractional(call)[0])
_REAL = retyped(_SAME, lambda call: real_dtype(call.tensor(0).dtype))
_exact_ndtr = special("ndtr")


def _define(
    name: str,
    kernel: Kernel,
    slope: Kernel | None = None,
    reads: str = "x",
    rule: RuleOf = _FLOAT,
    gentle: bool = False,
    **parts: Any,
) -> None:
    """An op and its gradient op, whose operands are those in `reads` (x, the result y) and then dy.

    `slope` is the derivative as a function of the former. A pending sum passes only one that is
    `gentle`, that is never infinite, since that would turn terms of opposite sign into NaN.
    """
    # Paddle declares integers for the exp or the log of integers, and then gives float32.
    define(name, kernel, rule, dtypes=_fractional if rule is _FLOAT else None, operand_count=1, **parts)
    if slope is None:
        return

    @in_batches
    @wraps(slope)
    def gradient(*operands: Array, **attrs: Any) -> Any:
        return operands[-1] * conjugate(slope(*operands[:-1], **attrs))

    # The slope of a bounded function is bounded only for the results that the function can give.
    multipliers = {0} if parts.pop("bounded", False) and reads == "y" else ()
    backward = elementwise(linear=[{len(reads)}] if gentle else [], multipliers=multipliers)
    define(f"{name}_grad", gradient, backward, operand_count=len(reads) + 1, **parts)


def _activation(name: str, kernel: Kernel, slope: Kernel, reads: str = "x", **parts: Any) -> None:
    _define(name, in_batches(kernel), slope, reads, _SAME, gentle=True, **parts)


def _step(name: str, kernel: Kernel) -> None:
    """A function that rounds, and so leaves integers alone."""

    @wraps(kernel)
    def rounded(x: Array, **attrs: Any) -> Any:
        return kernel(x, **attrs) if x.dtype.kind in "fc" else x

    _define(name, rounded, lambda: 0, "", _SAME)


def _logit(x: Array, *, eps: float) -> Any:
    inside = np.maximum(np.minimum(x, 1 - eps), eps) if eps else x
    return np.log(inside / (1 - inside))


def _logit_slope(x: Array, *, eps: float) -> Any:
    return np.where((x < eps) | (x > 1 - eps), 0 if eps else np.nan, 1 / (x * (1 - x)))


def _power(x: Array, *, y: float) -> Any:
    if x.dtype.kind not in "fc":
        return integer_power(x, x.dtype.type(y) if y >= 0 else np.int64(y))
    return x * x * x if y == 3 else x ** float(y)


def integer_power(x: Array, y: Any) -> Any:
    """NumPy refuses negative exponents; the quotient that they stand for is truncated."""
    return np.where((y < 0) & (np.abs(x) != 1), 0, x ** np.abs(y)).astype(x.dtype)


_define("abs", np.abs, lambda x: conjugate(np.sign(x)), rule=_REAL, gentle=True)
_define("acos", np.arccos, lambda x: -1 / np.sqrt(1 - x * x), bounded=True)
_define("acosh", np.arccosh, lambda x: 1 / np.sqrt(x * x - 1))
_define("angle", lambda x: np.angle(x if np.iscomplexobj(x) else x + 0), rule=_REAL)  # that of -0 is 0
_define("asin", np.arcsin, lambda x: 1 / np.sqrt(1 - x * x), bounded=True)
_define("asinh", np.arcsinh, lambda x: 1 / np.sqrt(x * x + 1))
_define("atan", np.arctan, lambda x: 1 / (1 + x * x), bounded=True)
_define("atanh", np.arctanh, lambda x: 1 / (1 - x * x))
_define("conj", conjugate, rule=elementwise(linear=[{0}]))
_define("cos", np.cos, lambda x: -np.sin(x), gentle=True, bounded=True)
_define("cosh", np.cosh, np.sinh)
_define("digamma", special("digamma"), lambda x: special("polygamma")(1, x))
_define("erf", special("erf"), lambda x: 2 / math.sqrt(math.pi) * np.exp(-x * x), gentle=True, bounded=True)
_define("erfinv", special("erfinv"), lambda y: math.sqrt(math.pi) / 2 * np.exp(y * y), "y")
_define("exp", np.exp, lambda y: y, "y")
_define("expm1", np.expm1, lambda y: y + 1, "y")
_define("i0", special("i0"), special("i1"))
_define("i0e", special("i0e"))
_define("i1", special("i1"))
_define("i1e", special("i1e"))
_define("imag", np.imag, rule=_REAL)
_define("lgamma", special("gammaln"), special("digamma"))
_define("log", np.log, lambda x: 1 / x)
_define("log10", np.log10, lambda x: 1 / (x * math.log(10)))
_define("log1p", np.log1p, lambda x: 1 / (1 + x))
_define("log2", np.log2, lambda x: 1 / (x * math.log(2)))
_define("logit", _logit, _logit_slope)
_define("pow", _power, lambda x, *, y: y * _power(x, y=y - 1) if y else 0, rule=_SAME)
_define("real", np.real, rule=_REAL)
_define("reciprocal", lambda x: 1 / x, lambda y: -y * y, "y")
_define("rsqrt", lambda x: 1 / np.sqrt(x), lambda y: -0.5 * y * y * y, "y")
_define("sign", np.sign, rule=_SAME, bounded=True)
_define("sin", np.sin, np.cos, gentle=True, bounded=True)
_define("sinh", np.sinh, np.cosh)
_define("sqrt", np.sqrt, lambda y: 0.5 / y, "y")
_define("square", np.square, lambda x: 2 * x, rule=_SAME)
_define("tan", np.tan, lambda x: 1 / np.cos(x) ** 2)
_define("tanh", np.tanh, lambda y: 1 - y * y, "y", gentle=True, bounded=True)
_define("bitwise_not", np.invert, rule=_SAME)
for _name in ("isfinite", "isinf", "isnan", "logical_not"):
    _define(_name, getattr(np, _name), rule=elementwise(dtype="bool"))
_step("ceil", lambda x: np.ceil(x))
_step("floor", lambda x: np.floor(x))
_step("rint", lambda x: np.rint(x))
_step("round", lambda x, *, decimals=0: np.round(x, decimals))
_step("trunc", lambda x: np.trunc(x))

_GELU_SCALE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


def _gelu_tanh(x: Array) -> Any:
    inner = x * x
    inner *= _GELU_SCALE * _GELU_CUBIC
    inner += _GELU_SCALE
    inner *= x
    return np.tanh(inner)


_NDTR_FIT = (
    1.80936494e-9,
    -1.33647043e-7,
    3.9731173e-6,
    -5.5277977e-5,
    -3.29546495e-5,
    0.0363339113,
    0.797884493,
)
"""A minimax fit of artanh(2 Φ(x) - 1) / x as a polynomial in x², good to float32's rounding up to x² = 30."""


def _ndtr(x: Array) -> Any:
    """The normal distribution function. In float32 this is several times quicker than SciPy's."""
    if x.dtype != np.float32:
        return _exact_ndtr(x)
    return _fitted_ndtr(x)


@in_batches
def _fitted_ndtr(x: Array) -> Array:
    square, total = np.minimum(x * x, 30), np.full_like(x, _NDTR_FIT[0])
    for coefficient in _NDTR_FIT[1:]:
        total *= square
        total += coefficient
    total *= x
    np.tanh(total, out=total)
    total *= 0.5
    total += 0.5
    return total


def _gelu(x: Array, *, approximate: bool = False) -> Any:
    if not approximate:
        return x * _ndtr(x)
    y = _gelu_tanh(x)
    y += 1
    y *= x
    y *= 0.5
    return y


def _gelu_slope(x: Array, *, approximate: bool = False) -> Any:
    if not approximate:
        return _ndtr(x) + x * np.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)
    tanh, slope = _gelu_tanh(x), x * x
    slope *= 1.5 * _GELU_SCALE * _GELU_CUBIC
    slope += 0.5 * _GELU_SCALE
    slope *= x
    slope *= 1 - tanh
    slope += 0.5
    slope *= 1 + tanh
    return slope


def _silu(x: Array) -> Any:
    return x / (1 + np.exp(-x))


def _silu_slope(x: Array, *_: Array) -> Any:
    gate = sigmoid(x)
    return gate * (1 + x * (1 - gate))


def _softplus(x: Array, *, beta: float = 1.0, threshold: float = 20.0) -> Any:
    return np.where(beta * x > threshold, x, np.log1p(np.exp(beta * x)) / beta)


def _softplus_slope(x: Array, *, beta: float = 1.0, threshold: float = 20.0) -> Any:
    return np.where(beta * x > threshold, 1, sigmoid(beta * x))


def _mish(x: Array, **attrs: float) -> Any:
    return x * np.tanh(_softplus(x, threshold=attrs["lambda"]))


def _mish_slope(x: Array, **attrs: float) -> Any:
    softplus = _softplus(x, threshold=attrs["lambda"])
    tanh = np.tanh(softplus)
    return tanh - x * (1 - tanh * tanh) * np.expm1(-softplus)


def leaky(x: Array, slope: Any) -> Any:
    """Several times as fast as `np.where`, whose branches cannot be predicted."""
    return np.maximum(x, 0) + slope * np.minimum(x, 0)


def _elu(x: Array, *, alpha: float) -> Any:
    return np.maximum(x, 0) + alpha * np.expm1(np.minimum(x, 0))


def _either(condition: Array, if_true: float, if_false: float, like: Array) -> Any:
    """Choose between two numbers without passing through float64."""
    return np.where(condition, like.dtype.type(if_true), like.dtype.type(if_false))


_activation(
    "celu",
    lambda x, *, alpha: np.maximum(x, 0) + alpha * np.expm1(np.minimum(x, 0) / alpha),
    lambda x, *, alpha: np.where(x > 0, 1, np.exp(x / alpha)),
)
_activation("elu", _elu, lambda x, y, *, alpha: np.where(x > 0, 1, y + alpha), "xy")
_activation("gelu", _gelu, _gelu_slope)
_activation(
    "hardshrink",
    lambda x, *, threshold: np.where(np.abs(x) < threshold, 0, x),
    lambda x, *, threshold: np.abs(x) >= threshold,
)
_activation(
    "hardsigmoid",
    lambda x, *, slope, offset: np.clip(x * slope + offset, 0, 1),
    lambda y, *, slope: _either((y > 0) & (y < 1), slope, 0, y),
    "y",
    bounded=True,
)
_activation(
    "hardswish",
    lambda x: x * np.clip(x + 3, 0, 6) / 6,
    lambda x: np.where(x >= 3, 1, np.where(x > -3, x / 3 + 0.5, 0)),
)
_activation(
    "hardtanh",
    lambda x, *, t_min, t_max: np.clip(x, t_min, t_max),
    lambda x, *, t_min, t_max: (x > t_min) & (x < t_max),
)
_activation(
    "leaky_relu",
    lambda x, *, negative_slope: leaky(x, negative_slope),
    lambda x, *, negative_slope: _either(x >= 0, 1, negative_slope, x),
)
_activation("logsigmoid", lambda x: -np.logaddexp(0, -x), lambda x: sigmoid(-x))
_activation("mish", _mish, _mish_slope, extra_attrs=("lambda",))
_activation("relu", lambda x: np.fmax(x, 0), lambda y: y > 0, "y")  # Paddle's takes NaN to 0
_activation("relu6", lambda x: np.clip(x, 0, 6), lambda y: (y > 0) & (y < 6), "y", bounded=True)
_activation(
    "selu",
    lambda x, *, scale, alpha: scale * _elu(x, alpha=alpha),
    lambda y, *, scale, alpha: np.where(y > 0, scale, np.maximum(y + scale * alpha, 0)),
    "y",
)
_activation("sigmoid", sigmoid, lambda y: y * (1 - y), "y", bounded=True)
_activation("silu", _silu, _silu_slope, "xy")
_activation("softplus", _softplus, _softplus_slope)
_activation(
    "softshrink",
    lambda x, *, threshold: x - np.clip(x, -threshold, threshold),
    lambda x, *, threshold: np.abs(x) > threshold,
)
_activation("softsign", lambda x: x / (1 + np.abs(x)), lambda x: 1 / (1 + np.abs(x)) ** 2, bounded=True)
_activation(
    "stanh",
    lambda x, *, scale_a, scale_b: scale_b * np.tanh(scale_a * x),
    lambda x, *, scale_a, scale_b: scale_a * scale_b * (1 - np.tanh(scale_a * x) ** 2),
)
_activation("swish", _silu, _silu_slope)
_activation("tanh_shrink", lambda x: x - np.tanh(x), lambda x: np.tanh(x) ** 2)
_activation(
    "thresholded_relu",
    lambda x, *, threshold, value=0.0: np.where(x > threshold, x, value),
    lambda x, *, threshold: x > threshold,
)

amend(
    "acos asin atanh digamma erfinv lgamma log log10 log1p log2 logit pow reciprocal rsqrt sqrt",
    domain=Domain({0: FRACTION}),
)
amend("acosh", domain=Domain({0: (1.1, 3.0)}))
