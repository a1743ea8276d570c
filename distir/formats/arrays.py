"""Files of named arrays: .npz, .safetensors, a .npy, or a folder of them. Nothing is ever unpickled."""

import json
import math
import operator
import os
import stat
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property, lru_cache, partial
from importlib import import_module
from io import BytesIO
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any, NamedTuple
from urllib.parse import unquote

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from distir.arguments import as_path
from distir.errors import FormatError
from distir.limits import MAX_FILE_BYTES
from distir.support import naming, whole_file

_LOCAL_HEADER = struct.Struct("<26xHH")
"""Before a zip member's data: ends in the lengths of its name and of its extra field."""
_LONGEST_MEMBER_NAME = 0xFFFF
_BLOCK = 1 << 20
_LENGTH, _METADATA = struct.Struct("<Q"), "__metadata__"
"""What starts a .safetensors file, before a JSON header of that length; and the header's reserved key."""
_SAFETENSORS_DTYPES = {
    "BOOL": "bool", "U8": "uint8", "U16": "uint16", "U32": "uint32", "U64": "uint64", "I8": "int8",
    "I16": "int16", "I32": "int32", "I64": "int64", "F16": "float16", "BF16": "bfloat16", "F32": "float32",
    "F64": "float64", "C64": "complex64", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2",
}  # fmt: skip


class Header(NamedTuple):
    """What is known of a stored array before it is read, and the function that reads it."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    load: Callable[[], NDArray[Any]]


class Stored:
    """An array in a file, of which nothing is read until it is used.

    Indexing reads only what is asked for, unless the file is compressed.
    """

    def __init__(self, read_header: Callable[[], Header]) -> None:
        self._read_header = read_header

    @cached_property
    def header(self) -> Header:
        return self._read_header()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.header.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.header.dtype

    def load(self) -> NDArray[Any]:
        return self.header.load()

    def __getitem__(self, index: Any) -> NDArray[Any]:
        return np.asarray(self.load()[index])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.load(), dtype, copy=copy)


def read_arrays(path: str | os.PathLike[str]) -> dict[str, Stored]:
    """The arrays of a file or a folder by name, unread. One that is bad is refused only if it is used,
    or if all are. A .npy file is named by its stem, in which `%2F` stands for `/`."""
    arrays, faults = list_arrays(path), []
    for stored in arrays.values():
        try:
            if stored.header:
                return arrays
        except (FormatError, OSError) as fault:
            faults.append(fault)
    if faults:
        raise faults[0]
    return arrays


def list_arrays(path: str | os.PathLike[str]) -> dict[str, Stored]:
    """As `read_arrays`, but it looks at no array at all."""
    readers = {".npy": _npy, ".safetensors": _safetensors}
    return {
        name: stored
        for file in array_files(path)
        for name, stored in readers.get(file.suffix.lower(), _npz)(file).items()
    }


def array_files(path: str | os.PathLike[str]) -> list[Path]:
    """The file at `path`, or the .npy files of the folder there."""
    path = Path(as_path(path, kind=FormatError))
    if not stat.S_ISDIR(path.stat().st_mode):
        return [path]
    return sorted(file for file in path.iterdir() if file.suffix.lower() == ".npy")


@contextmanager
def _reading(path: Path, kind: str, name: str | None = None) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, TypeError, EOFError, RuntimeError, OverflowError, SyntaxError, TokenError,
            LookupError, struct.error, zipfile.BadZipFile, zlib.error) as error:  # fmt: skip
        if isinstance(error, OSError) and error.filename:
            raise
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error) or "it is cut short"
        member = "" if name is None else f" (in the array {name!r})"
        raise FormatError(f"{path}: not a valid {kind} file: {cause}{member}") from None


def _mapped(file: Path, offset: int, shape: tuple[int, ...], dtype: Any, order: Any = "C") -> NDArray[Any]:
    if 0 in shape:
        return np.empty(shape, dtype)
    with naming(file):
        return np.memmap(file, dtype, "r", offset, (math.prod(shape),)).reshape(shape, order=order)


def _npy_header(stream: IO[bytes], size: int) -> tuple[tuple[int, ...], np.dtype[Any], Any]:
    """The shape, dtype and order of a .npy of `size` bytes. The stream is left at the data."""
    is_short = npy.read_magic(stream) == (1, 0)
    length = stream.read(2 if is_short else 4)
    text = stream.read(min(int.from_bytes(length, "little"), _BLOCK))
    shape, fortran, dtype = _parsed_header(length + text, is_short)
    if dtype.hasobject:
        raise ValueError("it holds pickled objects, which distir does not load")
    if min(shape, default=0) < 0 or stream.tell() + math.prod(shape) * dtype.itemsize > size:
        raise ValueError(f"it is too short for an array of shape {list(shape)}")
    return shape, dtype, "F" if fortran else "C"


@lru_cache(256)
def _parsed_header(header: bytes, is_short: bool) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """NumPy parses a header as Python, which is slow, and most of a model's are alike."""
    return (npy.read_array_header_1_0 if is_short else npy.read_array_header_2_0)(BytesIO(header))


def _npy(path: Path) -> dict[str, Stored]:
    def header() -> Header:
        with _reading(path, ".npy"), path.open("rb") as stream:
            shape, dtype, order = _npy_header(stream, path.stat().st_size)
            return Header(shape, dtype, partial(_mapped, path, stream.tell(), shape, dtype, order))

    return {unquote(path.stem): Stored(header)}


def _npz(path: Path) -> dict[str, Stored]:
    def header(name: str, member: zipfile.ZipInfo) -> Header:
        with _reading(path, ".npz", name), archive.open(member) as stream:
            shape, dtype, _ = _npy_header(stream, member.file_size)
        return Header(shape, dtype, partial(_member, path, archive, name, member))

    with _reading(path, ".npz"):
        archive = zipfile.ZipFile(path)  # stays open for as long as one of its arrays may be read
        members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
        if members and not any(member.filename.endswith(".npy") for member in members.values()):
            raise ValueError("it is a zip of other files than .npy")
    return {name: Stored(partial(header, name, member)) for name, member in members.items()}


def _member(path: Path, archive: zipfile.ZipFile, name: str, member: zipfile.ZipInfo) -> NDArray[Any]:
    with _reading(path, ".npz", name), archive.open(member) as stream:
        if member.compress_type != zipfile.ZIP_STORED:
            return npy.read_array(stream, allow_pickle=False)
        shape, dtype, order = _npy_header(stream, member.file_size)
        if member.file_size <= _BLOCK:
            return np.ndarray(shape, dtype, bytearray(stream.read()), order=order)
        skipped = stream.tell()
        while stream.read(_BLOCK):  # zipfile checks the CRC when it reaches the end
            pass
        with path.open("rb") as file:
            file.seek(member.header_offset)
            lengths = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
            return _mapped(path, file.tell() + sum(lengths) + skipped, shape, dtype, order)


def _safetensors(path: Path) -> dict[str, Stored]:
    """The library would copy what it reads, and refuse a whole file for one element type that it lacks."""

    def header(name: str, entry: Any) -> Header:
        import_module("ml_dtypes")  # teaches NumPy the names of the narrow floats
        with _reading(path, ".safetensors", name):
            if (code := entry["dtype"]) not in _SAFETENSORS_DTYPES:
                raise FormatError(f"{path}: {name!r} has the element type {code}, which distir does not read")
            dtype, shape = np.dtype(_SAFETENSORS_DTYPES[code]), tuple(map(operator.index, entry["shape"]))
            begin, end = map(operator.index, entry["data_offsets"])
            if min((begin, *shape)) < 0 or end - begin != math.prod(shape) * dtype.itemsize:
                raise ValueError(f"its offsets do not fit an array of shape {list(shape)}")
        return Header(shape, dtype, partial(_mapped, path, start + begin, shape, dtype))

    with _reading(path, ".safetensors"), path.open("rb") as file:
        size, (length,) = path.stat().st_size, _LENGTH.unpack(file.read(_LENGTH.size))
        if (start := _LENGTH.size + length) > min(size, MAX_FILE_BYTES):
            raise ValueError("it is shorter than its header")
        entries = dict(json.loads(file.read(length)))
        entries.pop(_METADATA, None)
        if start + max((entry["data_offsets"][1] for entry in entries.values()), default=0) != size:
            raise ValueError("it is not as long as its header says")
    return {name: Stored(partial(header, name, entry)) for name, entry in entries.items()}


def check_writable(path: str | os.PathLike[str], names: Iterable[str]) -> None:
    """Refuse a file that could not give back arrays of these names."""
    if (suffix := Path(path).suffix.lower()) == ".npy":
        raise FormatError(f"{path}: a .npy file holds one array and no name: use .npz or .safetensors")
    for name in names:
        if suffix == ".safetensors":
            if name == _METADATA:
                raise FormatError(f"{path}: a .safetensors file cannot hold the name {name!r}: use .npz")
        elif "\0" in name or len(f"{name}.npy".encode()) > _LONGEST_MEMBER_NAME:
            raise FormatError(f"{path}: a zip cannot hold the name {name!r:.80}: use .safetensors")


@contextmanager
def staged_arrays(
    path: str | os.PathLike[str], arrays: Mapping[str, NDArray[Any]], note: str = ""
) -> Iterator[None]:
    """Write a .safetensors file, or else an .npz, which appears only if the block succeeds."""
    check_writable(path, arrays)
    write = _write_safetensors if Path(path).suffix.lower() == ".safetensors" else _write_npz
    with whole_file(path) as file:
        try:
            write(file, arrays, note)
        except FormatError as error:
            raise FormatError(f"{path}: {error.cause}") from None
        file.flush()  # a full disk shows now, while the block can still be called off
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
    """The library would make two copies of all the arrays before it wrote any."""
    codes = {dtype: code for code, dtype in _SAFETENSORS_DTYPES.items()}
    names = sorted(arrays, key=lambda name: (-arrays[name].itemsize, name))  # so that each is aligned
    entries: dict[str, Any] = {_METADATA: {"note": note}} if note else {}
    start = 0
    for name in names:
        array = arrays[name]
        if array.dtype.name not in codes:
            raise FormatError(f"a .safetensors file cannot hold {name!r}, which is {array.dtype}: use .npz")
        offsets = start, (start := start + array.nbytes)
        entries[name] = {"dtype": codes[array.dtype.name], "shape": array.shape, "data_offsets": offsets}
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % _LENGTH.size)
    file.write(_LENGTH.pack(len(header)) + header)
    for name in names:
        array = arrays[name]
        file.write(np.asarray(array, array.dtype.newbyteorder("<")).ravel().view(np.uint8).data)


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
