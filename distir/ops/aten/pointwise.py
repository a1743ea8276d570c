"""Arithmetic, comparisons and functions of one element.

Each is a function of its arguments by their schema names, which serves every overload: an argument may be a
tensor in one and a number in another.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from distir.graph.nodes import leaves
from distir.ops.aten.entries import define_op
from distir.ops.aten.promotion import fractional, result_dtype
from distir.ops.domains import FRACTION, SCALE, Domain
from distir.ops.kernel_helpers import converted, real_dtype, special
from distir.ops.registry import defined
from distir.ops.rule import Call, Rule
from distir.ops.rule_helpers import HUGE, broadcast, summing

Function = Callable[..., Any]
_PROMOTING = ("self", "other", "exponent", "min", "max")
"""The arguments that bear on the result's dtype even as numbers."""
_BINARY = {"Tensor": "self other", "Scalar": "self"}
_REVERSIBLE = _BINARY | {"Scalar_Tensor": "other"}


def kernel_of(name: str) -> Function:
    """The kernel of an op of Paddle's."""
    kernel = defined(name).kernel
    assert kernel is not None
    return kernel


def promoted(call: Call) -> str:
    """The common dtype of a call's arguments."""
    return result_dtype(leaves(call.operands), [call.attrs[key] for key in _PROMOTING if key in call.attrs])


def first(call: Call) -> str:
    """The dtype that a call names, or else that of its first operand."""
    return str(call.attrs.get("dtype") or call.tensor(0).dtype)


def _fractional(call: Call) -> str:
    return fractional(promoted(call))


def _bool(_: Call) -> str:
    return "bool"


def define_pointwise(
    name: str,
    function: Function,
    tensors: str | Mapping[str, str] = "self",
    dtype: Callable[[Call], str] = promoted,
    linear: str | Callable[[Call], str] = "",
    multipliers: str = "",
    **facts: Any,
) -> None:
    """Enter an op whose `tensors` broadcast; or its overloads, each with its own.

    `linear` has the groups of arguments that it is linear in, between bars. One that is a number must be 0.
    """
    if not isinstance(tensors, str):
        for overload, own in tensors.items():
            full = f"{name}.{overload}" if overload else name
            define_pointwise(full, function, own, dtype, linear, multipliers, **facts)
        return
    names = tensors.split()

    def kernel(*operands: Any, **attrs: Any) -> Any:
        arrays = {key: x for key, x in zip(names, operands) if x is not None}
        shape = np.broadcast_shapes(*(x.shape for x in arrays.values()))
        if dtype is _fractional:
            arrays = {key: converted(x, fractional(x.dtype.name)) for key, x in arrays.items()}
        result = function(**attrs | arrays)
        return result if np.shape(result) == shape else np.broadcast_to(result, shape)

    def rule(call: Call) -> Rule:
        given = {key: at for at, key in enumerate(names) if call.operands[at] is not None}
        dims, result = broadcast(*(call.tensor(at).shape for at in given.values()))
        entries, made = dict(zip(given.values(), dims)), dtype(call)
        is_finite = all(abs(n) < HUGE for n in call.attrs.values() if isinstance(n, float))
        passed = []
        for group in map(str.split, (linear if isinstance(linear, str) else linear(call)).split("|")):
            terms = {given[key] for key in group if key in given}
            is_plain = all(
                call.tensor(given[k]).dtype == made if k in given else not call.attrs.get(k) for k in group
            )
            if terms and is_plain and is_finite:
                passed += summing(call.tensor(min(terms)), terms)
        return Rule(
            [entries.get(at) for at in range(len(names))],
            [result],
            linear=passed,
            multipliers={given[key] for key in multipliers.split() if key in given},
            dtypes=[made],
        )

    attrs = tuple(inspect.signature(function).parameters)
    define_op(name, kernel, rule, extra_attrs=attrs, operand_count=len(names), **facts)


def _unary(function: Function) -> Function:
    return lambda self: function(self)


def _binary(function: Function) -> Function:
    return lambda self, other: function(np.asarray(self), np.asarray(other))


def _define_unary(names: str, dtype: Callable[[Call], str]) -> None:
    """Enter ops that Paddle has too, under the same name or under the one after a colon."""
    for pair in names.split():
        name, _, other = pair.partition(":")
        like = defined(other or name)
        define_pointwise(
            name, _unary(kernel_of(like.name)), dtype=dtype, bounded=like.bounded, domain=like.domain
        )


_define_unary(
    """
    acos acosh asin asinh atan atanh cos cosh digamma erf erfinv exp expm1 i0 lgamma log log10 log1p log2
    reciprocal rsqrt sigmoid sin sinh sqrt tan tanh
    """,
    _fractional,
)
_define_unary("bitwise_not ceil floor round sign sgn:sign trunc", promoted)
_define_unary("isinf isnan logical_not", _bool)
for _name in ("isneginf", "isposinf", "signbit"):
    define_pointwise(_name, _unary(getattr(np, _name)), dtype=_bool)
define_pointwise("frac", lambda self: self - np.trunc(self), bounded=True)
define_pointwise("sinc", _unary(np.sinc), dtype=_fractional, bounded=True)
define_pointwise("round.decimals", lambda self, decimals=0: np.round(self, decimals))
define_pointwise("abs", _unary(np.abs), dtype=lambda call: real_dtype(promoted(call)))
define_pointwise("neg", _unary(np.negative), linear="self")
define_pointwise("exp2", _unary(np.exp2), dtype=_fractional)
define_pointwise("erfc", _unary(special("erfc")), dtype=_fractional, bounded=True)
define_pointwise(
    "nan_to_num", lambda self, nan=0, posinf=None, neginf=None: np.nan_to_num(self, True, nan, posinf, neginf)
)
define_pointwise(
    "logit",
    lambda self, eps=0: kernel_of("logit")(self, eps=eps),
    dtype=_fractional,
    domain=Domain({0: FRACTION}),
)


def _scaled(x: Any, alpha: Any) -> Any:
    return x if alpha == 1 else x * alpha


def _divide(self: Any, other: Any, rounding_mode: str | None = None) -> Any:
    like = {None: "divide", "floor": "floor_divide", "trunc": "trunc_divide"}[rounding_mode]
    return _binary(kernel_of(like))(self, other)


def _by_number(call: Call) -> str:
    """A quotient is linear if its divisor is a number that cannot make it infinite."""
    return "self" if abs(call.attrs.get("other", 0)) * HUGE > 1 else ""


def _power(self: Any, exponent: Any) -> Any:
    is_float = np.result_type(self, exponent).kind in "fc"
    return (
        self**exponent if is_float else kernel_of("elementwise_pow")(np.asarray(self), np.asarray(exponent))
    )


def _clamp(self: Any, min: Any = None, max: Any = None) -> Any:
    raised = self if min is None else np.maximum(self, min)
    return raised if max is None else np.minimum(raised, max)


_DIVISOR = Domain({1: SCALE})
define_pointwise(
    "add", lambda self, other, alpha=1: self + _scaled(other, alpha), _BINARY, linear="self other"
)
define_pointwise(
    "sub", lambda self, other, alpha=1: self - _scaled(other, alpha), _BINARY, linear="self other"
)
define_pointwise(
    "rsub", lambda self, other, alpha=1: other - _scaled(self, alpha), _BINARY, linear="self other"
)
define_pointwise(
    "mul", lambda self, other: self * other, _BINARY, linear="self|other", multipliers="self other"
)
define_pointwise("div", _divide, _BINARY, _fractional, linear=_by_number, domain=_DIVISOR)
define_pointwise(
    "div",
    _divide,
    {f"{overload}_mode": tensors for overload, tensors in _BINARY.items()},
    lambda call: (promoted if "rounding_mode" in call.attrs else _fractional)(call),
    domain=_DIVISOR,
)
define_pointwise("floor_divide", _binary(kernel_of("floor_divide")), {"": "self other", "Scalar": "self"})
define_pointwise("remainder", _binary(kernel_of("remainder")), _REVERSIBLE)
define_pointwise("fmod", _binary(np.fmod), _BINARY)
define_pointwise(
    "pow",
    _power,
    {"Tensor_Tensor": "self exponent", "Tensor_Scalar": "self", "Scalar": "exponent"},
    domain=Domain({0: FRACTION}),
)
define_pointwise(
    "xlogy",
    _binary(special("xlogy")),
    {"Tensor": "self other", "Scalar_Other": "self", "Scalar_Self": "other"},
    _fractional,
)
for _name in ("maximum", "minimum", "fmax", "fmin"):
    define_pointwise(_name, _binary(kernel_of(_name)), "self other", bounded={0, 1})
for _name, _ufunc in (("atan2", np.arctan2), ("logaddexp", np.logaddexp), ("hypot", np.hypot)):
    define_pointwise(_name, _binary(_ufunc), "self other", _fractional)
define_pointwise("copysign", _binary(np.copysign), _BINARY, _fractional)
for _name in ("left_shift", "right_shift"):
    define_pointwise(
        f"bitwise_{_name}", _binary(getattr(np, _name)), {"Tensor": "self other", "Tensor_Scalar": "self"}
    )
for _name in ("and", "or", "xor"):
    define_pointwise(f"bitwise_{_name}", _binary(kernel_of(f"bitwise_{_name}")), _REVERSIBLE)
    define_pointwise(f"logical_{_name}", _binary(kernel_of(f"logical_{_name}")), "self other", _bool)
for _name, _function in {
    "eq": lambda self, other: self == other,
    "ne": lambda self, other: self != other,
    "lt": lambda self, other: self < other,
    "le": lambda self, other: self <= other,
    "gt": lambda self, other: self > other,
    "ge": lambda self, other: self >= other,
}.items():
    define_pointwise(_name, _function, _BINARY, _bool)

define_pointwise("clamp", _clamp, {"": "self", "Tensor": "self min max"})
define_pointwise("clamp_min", _clamp, {"": "self", "Tensor": "self min"})
define_pointwise("clamp_max", _clamp, {"": "self", "Tensor": "self max"})
define_pointwise(
    "where.self",
    lambda condition, self, other: np.where(condition, self, other),
    "condition self other",
    linear="self other",
    bounded={1, 2},
)
define_pointwise(
    "masked_fill",
    lambda self, mask, value: kernel_of("masked_fill")(self, mask, np.asarray(value)),
    {"Scalar": "self mask", "Tensor": "self mask value"},
    first,
    linear="self value",
)
define_pointwise(
    "lerp",
    lambda self, end, weight: kernel_of("lerp")(self, end, weight),
    {"Scalar": "self end", "Tensor": "self end weight"},
    linear="self end",
    multipliers="weight",
)
define_pointwise(
    "addcmul",
    lambda self, tensor1, tensor2, value=1: self + value * tensor1 * tensor2,
    "self tensor1 tensor2",
)
define_pointwise(
    "addcdiv",
    lambda self, tensor1, tensor2, value=1: self + value * tensor1 / tensor2,
    "self tensor1 tensor2",
)


def _complex(call: Call) -> str:
    return "complex128" if call.tensor(0).dtype == "float64" else "complex64"


define_pointwise("complex", lambda real, imag: kernel_of("complex")(real, imag), "real imag", _complex)
define_pointwise("polar", lambda abs, angle: abs * np.exp(1j * angle), "abs angle", _complex)
define_pointwise("_conj", _unary(np.conj), linear="self")
