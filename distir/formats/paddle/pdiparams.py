"""Paddle's .pdiparams: a model's tensors, unnamed, one after another in the order of their sorted names."""

import math
import mmap
import os
import struct
from collections.abc import Iterable
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distir.errors import FormatError
from distir.layout.tensor import ITEM_SIZES
from distir.limits import MAX_TENSOR_DIMS
from distir.support import naming

_HEADER = struct.Struct("<IQII")
"""A version, the levels of a ragged tensor, another version, and the length of the descriptor."""
_LONGEST_DESCRIPTOR = 11 * (MAX_TENSOR_DIMS + 1)
_DTYPES = {
    0: "bool", 1: "int16", 2: "int32", 3: "int64", 4: "float16", 5: "float32", 6: "float64", 20: "uint8",
    21: "int8", 22: "bfloat16", 23: "complex64", 24: "complex128", 32: "float8_e4m3fn", 33: "float8_e5m2",
}  # fmt: skip
"""By their numbers in Paddle's VarType."""


def read_parameters(path: str | os.PathLike[str], names: Iterable[str]) -> dict[str, NDArray[Any]]:
    """Read-only, memory-mapped arrays. The file holds no names, so `names` must be all of the model's."""
    with naming(path), open(path, "rb") as file:
        is_empty = not os.fstat(file.fileno()).st_size
        data = b"" if is_empty else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    arrays, offset = {}, 0
    for name in sorted(set(names)):
        try:
            arrays[name], offset = _tensor(data, offset)
        except ValueError as error:
            raise FormatError(f"{path}: byte {offset}: cannot read the parameter {name!r}: {error}") from None
    if offset != len(data):
        raise FormatError(
            f"{path}: byte {offset}: the file goes on after the model's {len(arrays)} parameters"
        )
    return arrays


def _tensor(data: bytes | mmap.mmap, offset: int) -> tuple[NDArray[Any], int]:
    """The tensor that starts at `offset`, and where it ends."""

    def past(size: int) -> int:
        if offset + size > len(data):
            raise ValueError("the file is cut short, or belongs to another model")
        return offset + size

    header_end = past(_HEADER.size)
    *zeros, length = _HEADER.unpack_from(data, offset)
    if any(zeros) or length > _LONGEST_DESCRIPTOR:
        raise ValueError("this is not the header of a dense tensor")
    start = past(_HEADER.size + length)
    dtype, shape = _describe(data[header_end:start])
    count = math.prod(shape)
    end = past(start - offset + count * ITEM_SIZES[dtype])
    if dtype.startswith(("bfloat", "float8")):
        import_module("ml_dtypes")  # teaches NumPy these names
    return np.frombuffer(data, dtype, count, start).reshape(shape), end


def _describe(descriptor: bytes) -> tuple[str, list[int]]:
    """Paddle's TensorDesc message has the dtype in field 1, and repeats field 2 for the dimensions."""
    from distir.formats.wire import wire_fields

    fields = wire_fields(descriptor) or [(0, None)]
    numbers, (code, *shape) = zip(*fields)
    if numbers != (1, *[2] * len(shape)) or not all(isinstance(n, int) and n >= 0 for n in (code, *shape)):
        raise ValueError("its descriptor is corrupt")
    if code not in _DTYPES:
        raise ValueError(f"dtype number {code} is not supported")
    return _DTYPES[code], shape
