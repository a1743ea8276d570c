"""The ops of `arith` and `math`, which work on scalars, and on tensors element by element.

Each has the attribute `dtype` of its result, which the reader adds. MLIR's integers have no sign, so each op
says how it reads them. An `i1` is a bool, and -1 where it is read as signed.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from distir.dtypes import Array, dtype_named, name_of, widened
from distir.errors import RunError
from distir.layout import Shape
from distir.layout.tensor import ITEM_SIZES
from distir.ops.kernel_helpers import converted, special
from distir.ops.registry import define
from distir.ops.rule import Call, NoRule, Rule
from distir.ops.rule_helpers import FOLD_LIMIT, RuleOf, declared_shape, dims_of, elementwise, fold_integers


def _signed(x: Array) -> Any:
    return -x.astype(np.int8) if x.dtype == bool else x


def _unsigned(x: Array) -> Any:
    return x.astype(f"u{x.dtype.itemsize}")


def _stored(result: Any, dtype: str) -> Array:
    """A result in its type. Integers wrap around, and narrow floats are left in float32, as kernels leave
    them."""
    array = np.asarray(result)
    if dtype == "bool" and array.dtype != bool:
        array = array.astype(np.int64) & 1
    return converted(array, dtype)


def _truncating_divide(x: Any, y: Any) -> Any:
    return (x - np.fmod(x, y)) // y


def _ceiling_divide(x: Any, y: Any) -> Any:
    return x // y + (x % y != 0)


def _round_half_away(x: Any) -> Any:
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def _integer_power(x: Any, y: Any) -> Any:
    """A negative power is 0 unless the base is 1 or -1."""
    return np.where((y >= 0) | (np.abs(x) == 1), x ** np.abs(y), 0)


def _leading_zeros(x: Any) -> Any:
    width = 8 * x.dtype.itemsize
    return sum((x >> shift == 0).astype(np.int64) for shift in range(width))


def _same(x: Any) -> Any:
    return x


_AS_IN_NUMPY = """
    acos acosh asin asinh atan atan2 atanh cbrt ceil copysign cos cosh exp exp2 expm1 floor log log10 log1p
    log2 sin sinh sqrt tan tanh trunc
"""
_FLOAT: dict[str, Callable[..., Any]] = {
    "arith.addf": np.add, "arith.subf": np.subtract, "arith.mulf": np.multiply, "arith.divf": np.divide,
    "arith.remf": np.fmod, "arith.negf": np.negative, "arith.maximumf": np.maximum,
    "arith.minimumf": np.minimum, "arith.maxnumf": np.fmax, "arith.minnumf": np.fmin, "arith.extf": _same,
    "arith.fptosi": _same, "arith.fptoui": lambda x: x.astype(np.uint64), "arith.select": np.where,
    "math.absf": np.abs, "math.powf": np.power, "math.fpowi": np.power, "math.erf": special("erf"),
    "math.rsqrt": lambda x: 1 / np.sqrt(x), "math.round": _round_half_away, "math.roundeven": np.rint,
    "math.fma": lambda x, y, z: x.astype(np.float64) * y + z,
    **{f"math.{name}": getattr(np, name) for name in _AS_IN_NUMPY.split()},
}  # fmt: skip
_SIGNED: dict[str, Callable[..., Any]] = {
    "arith.addi": np.add, "arith.subi": np.subtract, "arith.muli": np.multiply,
    "arith.divsi": _truncating_divide, "arith.floordivsi": np.floor_divide,
    "arith.ceildivsi": _ceiling_divide, "arith.remsi": np.fmod, "arith.maxsi": np.maximum,
    "arith.minsi": np.minimum, "arith.andi": np.bitwise_and, "arith.ori": np.bitwise_or,
    "arith.xori": np.bitwise_xor, "arith.shli": np.left_shift, "arith.shrsi": np.right_shift,
    "arith.extsi": _same, "arith.trunci": _same, "arith.index_cast": _same, "arith.sitofp": _same,
    "math.absi": np.abs, "math.ipowi": _integer_power,
}  # fmt: skip
_UNSIGNED: dict[str, Callable[..., Any]] = {
    "arith.divui": np.floor_divide, "arith.ceildivui": _ceiling_divide, "arith.remui": np.remainder,
    "arith.maxui": np.maximum, "arith.minui": np.minimum, "arith.shrui": np.right_shift, "arith.extui": _same,
    "arith.uitofp": _same, "math.ctpop": np.bitwise_count, "math.ctlz": _leading_zeros,
    "math.cttz": lambda x: np.bitwise_count(~x & (x - 1)),
}  # fmt: skip

ADDITIVE = frozenset({"arith.addf", "arith.subf", "arith.negf", "arith.addi", "arith.subi"})
"""The ops that a pending sum passes, if all operands carry it."""
PRODUCTS = frozenset({"arith.mulf", "arith.muli"})
COMBINERS = {
    "arith.addf": "sum", "arith.addi": "sum", "arith.mulf": "prod", "arith.muli": "prod",
    "arith.maximumf": "max", "arith.maxsi": "max", "arith.minimumf": "min", "arith.minsi": "min",
}  # fmt: skip
"""The reduction that each op makes of numbers, where a collective can finish it."""
LOGICAL_COMBINERS = {"arith.ori": "any", "arith.andi": "all"}
"""The same for `i1`."""


def _rule(name: str) -> RuleOf:
    """MLIR wants one type for both operands, so a sum cannot be pending in just one factor of a product."""

    def rule(call: Call) -> Rule:
        linear = [range(len(call.operands))] if name in ADDITIVE else []
        return elementwise(dtype=call.attrs.get("dtype"), linear=linear)(call)

    return rule


def _kernel(function: Callable[..., Any], read: Callable[[Array], Any]) -> Callable[..., Array]:
    def kernel(*operands: Array, dtype: str = "") -> Array:
        return _stored(function(*map(read, operands)), dtype or name_of(operands[-1].dtype))

    return kernel


_ORDERS = (operator.lt, operator.le, operator.gt, operator.ge)
_FLOAT_TESTS = (
    operator.eq,
    operator.gt,
    operator.ge,
    operator.lt,
    operator.le,
    operator.ne,
    lambda x, y: x == x,
)


def _compare_integers(x: Array, y: Array, *, predicate: int) -> Any:
    """The predicates are eq and ne, then four signed orders, then four unsigned ones."""
    if predicate < 2:
        return x != y if predicate else x == y
    read = _signed if predicate < 6 else _unsigned
    return _ORDERS[(predicate - 2) % 4](read(x), read(y))


def _compare_floats(x: Array, y: Array, *, predicate: int) -> Any:
    """The predicates are false, seven that NaN fails, seven that it passes, and true."""
    unordered = np.isnan(x) | np.isnan(y)
    if predicate in (0, 14, 15):
        return unordered if predicate == 14 else np.full(unordered.shape, predicate == 15)
    holds = _FLOAT_TESTS[(predicate - 1) % 7](x, y)
    return holds & ~unordered if predicate < 8 else holds | unordered


def _truncate(x: Array, *, dtype: str) -> Array:
    """Rounds at once, so that the ops after it in a `linalg` body see the rounded number."""
    return widened(x.astype(dtype_named(dtype)))


def _bitcast(x: Array, *, source_dtype: str, dtype: str) -> Array:
    return widened(x.astype(dtype_named(source_dtype)).view(dtype_named(dtype)))


def _constant(*, data: bytes | None = None, shape: Shape, dtype: str) -> Array:
    """`data` has the bytes of all elements, or of one that all are equal to."""
    if data is None:
        raise ValueError("its elements are not in the program")
    elements = (
        np.frombuffer(data, np.uint8) != 0 if dtype == "bool" else np.frombuffer(data, dtype_named(dtype))
    )
    return widened(np.full(shape, elements[0]) if elements.size == 1 else elements.reshape(shape))


def _is_splat(call: Call) -> bool:
    return len(call.attrs.get("data", b"")) == ITEM_SIZES[call.attrs["dtype"]]


def _constant_rule(call: Call) -> Rule:
    if "data" not in call.attrs:
        raise NoRule("the elements are not in the program")
    return Rule([], [dims_of(call.attrs["shape"]) if _is_splat(call) else call.attrs["shape"]], flops=0)


def _fold_constant(call: Call) -> list[Any] | None:
    if "data" not in call.attrs or math.prod(call.attrs["shape"]) > FOLD_LIMIT:
        return None
    return list(_constant(**{key: call.attrs[key] for key in ("data", "shape", "dtype")}).ravel().tolist())


def _assert(condition: Array, *, msg: str = "") -> tuple[()]:
    if not condition:
        raise RunError(msg)
    return ()


for _table, _read in (_FLOAT, _same), (_SIGNED, _signed), (_UNSIGNED, _unsigned):
    for _name, _function in _table.items():
        _fold = None if _table is _FLOAT else fold_integers
        define(_name, _kernel(_function, _read), _rule(_name), fold=_fold, predefined=True)
for _name, _test in ("arith.cmpi", _compare_integers), ("arith.cmpf", _compare_floats):
    define(_name, _test, elementwise(dtype="bool"), predefined=True)
for _name, _cast in ("arith.truncf", _truncate), ("arith.bitcast", _bitcast):
    define(_name, _cast, _rule(_name), predefined=True)
define(
    "arith.constant",
    _constant,
    _constant_rule,
    fold=_fold_constant,
    localize=lambda _, local: {"shape": declared_shape(local)},
    rematerialized=lambda call: "data" in call.attrs and _is_splat(call),
    predefined=True,
)
define("cf.assert", _assert, lambda call: Rule([], [], flops=0), predefined=True)
