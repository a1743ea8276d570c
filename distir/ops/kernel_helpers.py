"""The NumPy helpers that the families of ops build their kernels from."""

from collections.abc import Callable, Sequence
from functools import wraps
from importlib import import_module
from typing import Any

import numpy as np

from distir.dtypes import NARROW, Array
from distir.layout import Shape

_IN_CACHE = 1 << 15


def working_dtype(dtype: str) -> str:
    """Kernels get narrow floats as float32, and the interpreter rounds their results."""
    return "float32" if dtype in NARROW else "int64" if dtype == "index" else str(dtype)


def real_dtype(dtype: str) -> str:
    """The dtype of a complex number's parts. Any other stays as it is."""
    return {"complex64": "float32", "complex128": "float64"}.get(dtype, dtype)


def special(name: str) -> Callable[..., Any]:
    """A function of `scipy.special`, which is imported at its first call."""
    return lambda *operands: getattr(import_module("scipy.special"), name)(*operands)


def batches(count: int, size: int = 1) -> list[slice]:
    """`count` items of `size` elements, so few at a time that a kernel's scratch stays in the cache."""
    step = max(_IN_CACHE // max(size, 1), 1)
    return [slice(start, start + step) for start in range(0, count, step)]


def in_batches(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """An elementwise kernel of several passes, run in `batches` wherever its operands lie alike in memory."""

    @wraps(kernel)
    def batched(*operands: Any, **attrs: Any) -> Any:
        first = operands[0]
        if first.size <= _IN_CACHE or not all(
            x is not None and x.shape == first.shape and x.flags.c_contiguous for x in operands
        ):
            return kernel(*operands, **attrs)
        flat, wholes = [x.reshape(-1) for x in operands], list[Array]()
        for cut in batches(first.size):
            made = kernel(*(x[cut] for x in flat), **attrs)
            parts = made if isinstance(made, tuple) else (made,)
            wholes = wholes or [np.empty(first.shape, part.dtype) for part in parts]
            for whole, part in zip(wholes, parts):
                whole.reshape(-1)[cut] = part
        return tuple(wholes) if isinstance(made, tuple) else wholes[0]

    return batched


def sigmoid(x: Any) -> Any:
    """The logistic function."""
    return 1 / (1 + np.exp(-x))


def ints(operand: Array | Sequence[Array]) -> tuple[int, ...]:
    """A kernel's shape or axes operand, which is an array or a `vec` of scalars."""
    arrays = [operand] if isinstance(operand, np.ndarray) else operand
    return tuple(int(n) for array in arrays for n in np.ravel(array).tolist())


def limits_of(dtype: Any) -> tuple[Any, Any]:
    """The least and the greatest value of a type, which are the identities of max and min."""
    dtype = np.dtype(dtype)
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (False, True) if dtype.kind == "b" else (-np.inf, np.inf)


def converted(x: Any, dtype: str) -> Array:
    """Cast as Paddle does. Rounding to a narrow float is left to the interpreter."""
    array, target = np.asarray(x), np.dtype(working_dtype(dtype))
    return (array if target.kind in "bc" else array.real).astype(target, copy=False)


def conjugate(x: Any) -> Any:
    """As `np.conj`, which would copy a real array."""
    return np.conj(x) if np.iscomplexobj(x) else x


def unbroadcast(grad: Array, shape: Shape) -> Array:
    """Sum a gradient over the dimensions along which an operand of this shape was broadcast."""
    extra = grad.ndim - len(shape)
    axes = tuple(at for at, n in enumerate(grad.shape) if at < extra or n != shape[at - extra])
    return np.reshape(grad.sum(axes, grad.dtype), shape) if axes else grad
