"""Contractions."""

import math
import string
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from distir.dtypes import Array
from distir.layout import Shape
from distir.layout.tensor import nominal
from distir.ops.kernel_helpers import conjugate, unbroadcast
from distir.ops.paddle.misdeclared import unbroadcast_ones
from distir.ops.registry import amend, define
from distir.ops.rule import Call, Dim, Dims, Rule
from distir.ops.rule_helpers import broadcast, common_shape, dims_of, factor_of, gradient_rule, summing


def _product(x: Array, y: Array) -> Any:
    """`x @ y`. A stack of matrices times one matrix is a single, much faster, GEMM."""
    if x.ndim > 2 and y.ndim == 2:
        rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
        return (rows @ y).reshape(*x.shape[:-1], y.shape[1])
    return x @ y


def _turned(x: Array, transpose: bool) -> Array:
    return x.mT if transpose and x.ndim > 1 else x


def _matmul(x: Array, y: Array, *, transpose_x: bool = False, transpose_y: bool = False) -> Any:
    return _product(_turned(x, transpose_x), _turned(y, transpose_y))


def _factor_grad(left: Array, right: Array, shape: Shape) -> Array:
    """`left.mT @ right`, summed over the batch dimensions that an operand of this shape lacks."""
    if len(shape) == 2 and left.shape[:-1] == right.shape[:-1]:
        rows = math.prod(left.shape[:-1])
        return left.reshape(rows, left.shape[-1]).T @ right.reshape(rows, right.shape[-1])
    return unbroadcast(_product(left.mT, right), shape)


def _matmul_grad(
    x: Array, y: Array, dout: Array,
    *, transpose_x: bool = False, transpose_y: bool = False, unused: Collection[int] = (),
) -> tuple[Any, Any]:  # fmt: skip
    left, right = conjugate(_turned(x, transpose_x)), conjugate(_turned(y, transpose_y))
    if y.ndim == 1:
        right, dout = right[:, None], dout[..., None]
    if x.ndim == 1:
        left, dout = left[None], dout[..., None, :]
    dx = dy = None
    if 0 not in unused:
        dx = _turned(unbroadcast(_product(dout, right.mT), left.shape), transpose_x).reshape(x.shape)
    if 1 not in unused:
        dy = _turned(_factor_grad(left, dout, right.shape), transpose_y).reshape(y.shape)
    return dx, dy


def _contraction(call: Call, first: int, transpose_x: bool, transpose_y: bool) -> Rule:
    """The rule of the product of operands `first` and the next, as if they were the only ones."""
    x, y = call.tensor(first), call.tensor(first + 1)
    if not x.ndim or not y.ndim:
        raise ValueError("a scalar is no matrix")
    x_own = ("k",) if x.ndim == 1 else ("k", "i") if transpose_x else ("i", "k")
    y_own = ("k",) if y.ndim == 1 else ("j", "k") if transpose_y else ("k", "j")
    x_sizes, y_sizes = dict(zip(x_own, x.shape[-2:])), dict(zip(y_own, y.shape[-2:]))
    try:
        (inner,) = common_shape([(x_sizes.pop("k"),), (y_sizes.pop("k"),)])
    except ValueError:
        raise ValueError(f"the inner sizes of {x} and {y} differ") from None
    (x_batch, y_batch), batch = broadcast(x.shape[:-2], y.shape[:-2])
    result = (*batch, *x_sizes.items(), *y_sizes.items())
    return Rule(
        [x_batch + x_own, y_batch + y_own],
        [result],
        linear=summing(x, {0}, {1}),
        multipliers=(first, first + 1) if inner == 1 else (),  # an outer product
        flops=2 * math.prod(nominal((inner, *_sizes(result)))),
    )


def _sizes(dims: Dims) -> Shape:
    return tuple(dim[1] for dim in dims if isinstance(dim, tuple))


def _matmul_rule(call: Call) -> Rule:
    return _contraction(call, 0, call.attrs.get("transpose_x", False), call.attrs.get("transpose_y", False))


for _name in ("matmul", "bmm", "mv"):
    define(_name, _matmul, _matmul_rule)
    define(f"{_name}_grad", _matmul_grad, gradient_rule(_matmul_rule, "x0 x1 g0", "x0 x1"))


def _dot_rule(call: Call) -> Rule:
    x = call.tensor(0)
    dims = dims_of(common_shape([x.shape, call.tensor(1).shape]))
    return Rule([dims, dims], [dims[:-1]], linear=summing(x, {0}, {1}), flops=2 * x.size)


define("dot", lambda x, y: np.vecdot(conjugate(x), y), _dot_rule)
define(
    "dot_grad",
    lambda x, y, dout: (dout[..., None] * conjugate(y), dout[..., None] * conjugate(x)),
    gradient_rule(_dot_rule, "x0 x1 g0", "x0 x1", multipliers=(0, 1)),
)


def _with_addend(call: Call, first: int, addend: int, transpose_y: bool) -> Rule:
    """The rule of a product to which another operand is added."""
    product = _contraction(call, first, False, transpose_y)
    (result,) = product.results
    assert isinstance(result, tuple)
    shape = call.tensor(addend).shape
    broadcast(shape, _sizes(result))
    operands = list(product.operands)
    trailing = result[len(result) - len(shape) :]
    operands.insert(addend, tuple(1 if n == 1 else factor_of(dim) for n, dim in zip(shape, trailing)))
    linear = summing(call.tensor(0), {first, addend}, {first + 1, addend})
    return replace(product, operands=operands, linear=linear, addends={addend})


def _addmm(addend: Array, x: Array, y: Array, *, beta: float = 1.0, alpha: float = 1.0) -> Any:
    """As in BLAS, a factor of 0 ignores even NaN."""
    product = alpha * (x @ y) if alpha else np.zeros_like(x @ y)
    return product + beta * addend if beta else product


def _addmm_grad(
    addend: Array, x: Array, y: Array, dout: Array,
    *, beta: float = 1.0, alpha: float = 1.0, unused: Collection[int] = (),
) -> tuple[Any, ...]:  # fmt: skip
    factors = _matmul_grad(x, y, alpha * dout, unused=[at - 1 for at in unused])
    return beta * unbroadcast(dout, addend.shape), *factors


def _addmm_rule(call: Call) -> Rule:
    return _with_addend(call, 1, 0, False)


def _linear(x: Array, weight: Array, bias: Array, *, transpose_weight: bool = False) -> Any:
    product = _matmul(x, weight, transpose_y=transpose_weight)
    product += bias
    return product


def _linear_grad(
    x: Array, weight: Array, bias: Array, dout: Array,
    *, transpose_weight: bool = False, unused: Collection[int] = (),
) -> tuple[Any, ...]:  # fmt: skip
    factors = _matmul_grad(x, weight, dout, transpose_y=transpose_weight, unused=unused)
    return *factors, None if 2 in unused else unbroadcast(dout, bias.shape)


def _linear_rule(call: Call) -> Rule:
    return _with_addend(call, 0, 2, call.attrs.get("transpose_weight", False))


for _name in ("addmm", "baddbmm"):
    define(_name, _addmm, _addmm_rule)
    define(f"{_name}_grad", _addmm_grad, gradient_rule(_addmm_rule, "x0 x1 x2 g0", "x0 x1 x2"))
define("linear_v2", _linear, _linear_rule)
define("linear_v2_grad", _linear_grad, gradient_rule(_linear_rule, "x0 x1 x2 g0", "x0 x1 x2"))


def _labels(equation: str, ndims: Sequence[int]) -> tuple[list[str], str]:
    """A letter for each dimension of each operand and of the result, with no ellipsis left."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(ndims):
        raise ValueError(f"{equation} is for {len(terms)} operands, not {len(ndims)}")
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)
    hidden = [ndim - len(term) + 3 if "..." in term else 0 for term, ndim in zip(terms, ndims)]
    batch = spare[: max(hidden)]
    if not arrow:
        right = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    inputs = [term.replace("...", batch[len(batch) - n :]) for term, n in zip(terms, hidden)]
    return inputs, right.replace("...", batch)


def _contract(inputs: Sequence[str], output: str, operands: Sequence[Array]) -> Any:
    # Finding the GEMM in an equation takes longer than a small contraction.
    large = len(operands) > 1 and min(operand.size for operand in operands) > 64
    return np.einsum(f"{','.join(inputs)}->{output}", *operands, optimize=large)


def _distinct(labels: str) -> str:
    return "".join(dict.fromkeys(labels))


def _diagonal(x: Array, labels: str) -> Any:
    """A view of the elements on which the dimensions that share a label agree."""
    return x if _distinct(labels) == labels else np.einsum(f"{labels}->{_distinct(labels)}", x)


def _einsum(operands: list[Array], *, equation: str) -> Any:
    inputs, output = _labels(equation, [operand.ndim for operand in operands])
    distinct = _distinct(output)
    values = _contract(inputs, distinct, operands)
    if distinct == output:
        return values
    # Unlike NumPy, Paddle lets the result repeat a label, and fills that diagonal.
    result = np.zeros([values.shape[distinct.index(label)] for label in output], values.dtype)
    _diagonal(result, output)[...] = values
    return result


def _einsum_rule(call: Call) -> Rule:
    tensors = call.tensors(0)
    inputs, output = _labels(call.attrs["equation"], [tensor.ndim for tensor in tensors])
    seen: dict[str, list[Shape]] = {}
    for labels, tensor in zip(inputs, tensors):
        for label, n in zip(labels, tensor.shape, strict=True):
            seen.setdefault(label, []).append((n,))
    if unknown := set(output) - set(seen):
        raise ValueError(f"no operand has the dimension {min(unknown)}")
    sizes = {label: _sizes(broadcast(*shapes)[1])[0] for label, shapes in seen.items()}
    operands: list[Dims] = [
        tuple[Dim, ...](1 if n == 1 else label for label, n in zip(labels, tensor.shape))
        for labels, tensor in zip(inputs, tensors)
    ]
    return Rule(
        [operands],
        [tuple((label, sizes[label]) for label in output), None, None],
        linear=summing(tensors[0], {0}) if len(tensors) == 1 else (),
        flops=min(len(tensors), 2) * math.prod(nominal(tuple(sizes.values()))),
    )


def _einsum_grad(operands: list[Array], _: Any, dout: Array, *, equation: str) -> list[Array]:
    inputs, output = _labels(equation, [operand.ndim for operand in operands])
    grads = [np.zeros(operand.shape, dout.dtype) for operand in operands]
    for at, (labels, grad) in enumerate(zip(inputs, grads)):
        others = [output, *inputs[:at], *inputs[at + 1 :]]
        sizes: dict[str, int] = dict(zip(labels, grad.shape))
        # Along a label that only this operand has, every element gets the same.
        kept = "".join(label for label, n in sizes.items() if n != 1 and label in "".join(others))
        values = _contract(others, kept, [dout, *map(conjugate, operands[:at] + operands[at + 1 :])])
        diagonal = _diagonal(grad, labels)
        diagonal[...] = np.expand_dims(values, [dim for dim, label in enumerate(sizes) if label not in kept])
    return grads


# Paddle's other results are for the gradient op: the operands, rearranged and as they are.
define("einsum", _einsum, _einsum_rule, echoes={1: 0, 2: 0})
define("einsum_grad", _einsum_grad, gradient_rule(_einsum_rule, "x0 x0 g0", "x0"), own_kernel_only=True)

amend("matmul_grad", reads={0: (1, 2), 1: (0, 2)})
amend("linear_v2_grad", shape_only=(2,), reads={0: (1, 3), 1: (0, 3), 2: (3,)})
amend("matmul einsum", corrected=unbroadcast_ones)
