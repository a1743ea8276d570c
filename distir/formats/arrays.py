"""Files of named arrays: .npz, .safetensors, a .npy, or a folder of them. Nothing is ever unpickled."""

import math
import os
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any
from urllib.parse import unquote

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from distir.errors import FormatError
from distir.support import whole_file

_LOCAL_HEADER = struct.Struct("<26xHH")
"""Before a zip member's data: ends in the lengths of its name and of its extra field."""
_BLOCK = 1 << 20
_SAFETENSORS_DTYPES = {
    "BOOL": "bool", "U8": "uint8", "U16": "uint16", "U32": "uint32", "U64": "uint64", "I8": "int8",
    "I16": "int16", "I32": "int32", "I64": "int64", "F16": "float16", "BF16": "bfloat16", "F32": "float32",
    "F64": "float64", "C64": "complex64", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2",
}  # fmt: skip


@dataclass(frozen=True)
class Stored:
    """An array in a file. Indexing reads only what is asked for, unless the file is compressed."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    load: Callable[[], NDArray[Any]]

    def __getitem__(self, index: Any) -> NDArray[Any]:
        return np.asarray(self.load()[index])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.load(), dtype, copy=copy)


def read_arrays(path: str | os.PathLike[str]) -> dict[str, Stored]:
    """Reads the headers only. A .npy file is named by its stem, in which `%2F` stands for `/`."""
    path = Path(path)
    if path.is_dir():
        return {name: stored for file in sorted(path.glob("*.npy")) for name, stored in _npy(file).items()}
    return {".npy": _npy, ".safetensors": _safetensors}.get(path.suffix.lower(), _npz)(path)


@contextmanager
def _reading(path: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, TypeError, EOFError, RuntimeError, OverflowError, SyntaxError, TokenError,
            struct.error, zipfile.BadZipFile, zlib.error) as error:  # fmt: skip
        if isinstance(error, OSError) and error.filename:
            raise
        raise FormatError(f"{path}: not a valid {kind} file: {str(error) or 'it is cut short'}") from None


def _mapped(file: Path, offset: int, shape: tuple[int, ...], dtype: Any, order: Any = "C") -> NDArray[Any]:
    if 0 in shape:
        return np.empty(shape, dtype)
    return np.memmap(file, dtype, "r", offset, (math.prod(shape),)).reshape(shape, order=order)


def _header(stream: IO[bytes], size: int) -> tuple[tuple[int, ...], np.dtype[Any], str]:
    """The shape, dtype and order of a .npy of `size` bytes. The stream is left at the data."""
    read = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    shape, fortran, dtype = read(stream)
    if dtype.hasobject:
        raise ValueError("it holds pickled objects, which distir does not load")
    if min(shape, default=0) < 0 or stream.tell() + math.prod(shape) * dtype.itemsize > size:
        raise ValueError(f"it is too short for an array of shape {list(shape)}")
    return shape, dtype, "F" if fortran else "C"


def _npy(path: Path) -> dict[str, Stored]:
    with _reading(path, ".npy"), path.open("rb") as stream:
        shape, dtype, order = _header(stream, path.stat().st_size)
        return {
            unquote(path.stem): Stored(
                shape, dtype, partial(_mapped, path, stream.tell(), shape, dtype, order)
            )
        }


def _npz(path: Path) -> dict[str, Stored]:
    found = {}
    with _reading(path, ".npz"):
        archive = zipfile.ZipFile(path)  # stays open for as long as one of its arrays may be read
        for member in archive.infolist():
            with archive.open(member) as stream:
                shape, dtype, _ = _header(stream, member.file_size)
            found[member.filename.removesuffix(".npy")] = Stored(
                shape, dtype, partial(_member, path, archive, member)
            )
    return found


def _member(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> NDArray[Any]:
    with _reading(path, ".npz"), archive.open(member) as stream:
        if member.compress_type != zipfile.ZIP_STORED or member.file_size <= _BLOCK:
            return npy.read_array(stream, allow_pickle=False)
        shape, dtype, order = _header(stream, member.file_size)
        skipped = stream.tell()
        while stream.read(_BLOCK):  # zipfile checks the CRC when it reaches the end
            pass
        with path.open("rb") as file:
            file.seek(member.header_offset)
            lengths = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
            return _mapped(path, file.tell() + sum(lengths) + skipped, shape, dtype, order)


def _safetensors(path: Path) -> dict[str, Stored]:
    from safetensors import SafetensorError, safe_open

    import_module("ml_dtypes")  # teaches NumPy the names of the narrow floats
    offset = path.stat().st_size
    try:
        with safe_open(path, "numpy") as file:
            slices = {name: file.get_slice(name) for name in file.offset_keys()}
            types = {name: (tuple(part.get_shape()), part.get_dtype()) for name, part in slices.items()}
    except SafetensorError as error:
        raise FormatError(f"{path}: not a valid .safetensors file: {error}") from None
    # The library copies what it reads. But it has checked that the tensors tile the end of the file,
    # in this order, so they can be mapped.
    found = {}
    for name, (shape, code) in reversed(types.items()):
        if code not in _SAFETENSORS_DTYPES:
            raise FormatError(f"{path}: {name!r} has the element type {code}, which distir does not read")
        dtype = np.dtype(_SAFETENSORS_DTYPES[code])
        offset -= math.prod(shape) * dtype.itemsize
        found[name] = Stored(shape, dtype, partial(_mapped, path, offset, shape, dtype))
    return dict(reversed(found.items()))


@contextmanager
def staged_arrays(
    path: str | os.PathLike[str], arrays: Mapping[str, NDArray[Any]], note: str = ""
) -> Iterator[None]:
    """Write a .safetensors file, or else an .npz, which appears only if the block succeeds."""
    write = _write_safetensors if Path(path).suffix.lower() == ".safetensors" else _write_npz
    with whole_file(path) as scratch:
        with scratch.open("wb") as file:
            write(file, arrays, note)
        yield


def _write_npz(file: IO[bytes], arrays: Mapping[str, NDArray[Any]], note: str) -> None:
    # np.savez takes names as keywords, so it cannot save one called "file".
    with zipfile.ZipFile(file, "w") as archive:
        archive.comment = note.encode()
        for name, array in arrays.items():
            # .npy cannot name bfloat16 or the 8-bit floats. float32 holds them exactly.
            nameless = array.dtype.name.startswith(("bfloat", "float8"))
            with archive.open(f"{name}.npy", "w", force_zip64=True) as stream:
                npy.write_array(stream, array.astype(np.float32) if nameless else array, allow_pickle=False)


def _write_safetensors(file: IO[bytes], arrays: Mapping[str, NDArray[Any]], note: str) -> None:
    from safetensors.numpy import save

    for name, array in arrays.items():
        if array.dtype.name not in _SAFETENSORS_DTYPES.values():
            raise FormatError(f"a .safetensors file cannot hold {name!r}, which is {array.dtype}: use .npz")
    contiguous = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    file.write(save(contiguous, {"note": note} if note else None))


def note_of(path: Path) -> str:
    """The note that a file was written with. One that cannot be read has none."""
    if path.suffix.lower() == ".safetensors":
        from safetensors import SafetensorError, safe_open

        with suppress(OSError, SafetensorError), safe_open(path, "numpy") as file:
            return str((file.metadata() or {}).get("note", ""))
    else:
        with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
            return archive.comment.decode(errors="replace")
    return ""
