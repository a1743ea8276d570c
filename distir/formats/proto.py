"""The messages of auto_parallel.proto, to and from distir's objects."""

from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

from google.protobuf import text_format
from google.protobuf.message import DecodeError

from distir.errors import FormatError, LayoutError, Location
from distir.formats.proto_schema import message_class
from distir.formats.wire import stray_fields
from distir.layout import Mesh
from distir.layout.dist_attrs import OperatorDistAttr, TensorDistAttr
from distir.planning.cluster import (
    Device,
    DeviceCapability,
    DeviceMesh,
    Link,
    LinkCapability,
    Mapper,
    require_distinct,
)

T = TypeVar("T")
Fields = dict[str, Any]

_FLAT_ENTRY = ("TensorDistAttrProto", 2)
"""The message and field number of a `dims_mapping` entry in the encoding of 2022."""


def encode(value: object, *, flat: bool = False) -> bytes:
    """An object's message. `flat` spells `dims_mapping` as the schema of 2022 does."""
    data: bytes = _message(value, flat).SerializeToString()
    return data


def encode_text(value: object, *, flat: bool = False) -> str:
    """As `encode`, in protobuf's text format."""
    return text_format.MessageToString(_message(value, flat), as_utf8=True)


def decode(kind: type[T], data: bytes | str, filename: str = "<message>") -> T:
    """Read a binary message, or one in text if `data` is a string. `dims_mapping` may be in either form."""
    codec = _CODECS[kind]
    try:
        if isinstance(data, str):
            message = _parse_text(codec.message, data, filename)
        else:
            message = message_class(codec.message).FromString(data)
            _refuse_stray_fields(message)
        value: T = codec.read(message)
    except DecodeError:
        raise FormatError(f"{filename}: not a {codec.message}: it is corrupt or cut short") from None
    except LayoutError as error:
        raise FormatError(f"{filename}: not a valid {codec.message}: {error}") from None
    return value


def _message(value: object, flat: bool) -> Any:
    if type(value) not in _CODECS:
        raise FormatError(f"Paddle's schema has no message for a {type(value).__name__}")
    codec = _CODECS[type(value)]
    try:
        return message_class(codec.message, flat)(**codec.write(value, flat))
    except (TypeError, ValueError) as error:
        raise FormatError(f"a {codec.message} cannot hold this: {error}") from None


def _parse_text(name: str, text: str, filename: str) -> Any:
    faults = []
    for flat in (False, True):
        try:
            return text_format.Parse(text, message_class(name, flat)())
        except text_format.ParseError as error:
            cause = str(error).rpartition("': ")[2].removeprefix(f"{error.GetLine()}:{error.GetColumn()} : ")
            faults.append((Location(filename, error.GetLine() or 1, error.GetColumn() or 1), cause))
    location, cause = max(faults)  # the encoding that got further is the one that was meant
    raise FormatError(cause[:300], location)


def _refuse_stray_fields(message: Any) -> None:
    """The library sets aside what the schema lacks, and lets a string that is not UTF-8 through as bytes."""
    for number, integer in stray_fields(message):
        if integer is None or (message.DESCRIPTOR.name, number) != _FLAT_ENTRY:
            raise LayoutError(f"field {number} does not belong in a {message.DESCRIPTOR.name}")
    for field, content in message.ListFields():
        for item in [content] if field.has_presence else content:
            if isinstance(item, bytes):
                raise LayoutError(f"{field.name} is not UTF-8")
            if field.message_type:
                _refuse_stray_fields(item)


def _read_grid(message: Any, ids: Any) -> Mesh:
    return Mesh.from_shape(list(message.shape), list(ids), list(message.dim_names) or None)


def _write_grid(mesh: Mesh, ids: str) -> Fields:
    return {"shape": mesh.shape, ids: mesh.ids, "dim_names": list(map(mesh.axis_name, range(mesh.ndim)))}


def _read_mesh(message: Any) -> Mesh:
    return _read_grid(message, message.process_ids)


def _read_optional_mesh(message: Any) -> Mesh | None:
    return _read_mesh(message) if message.ListFields() else None


def _write_mesh(mesh: Mesh | None, flat: bool) -> Fields:
    return {} if mesh is None else _write_grid(mesh, "process_ids")


def _read_dims(message: Any) -> tuple[tuple[int, ...], ...]:
    # Flat entries have another wire type, so the library leaves them among the unknown fields.
    flat: list[Any] = [axis for _, axis in stray_fields(message)]
    if flat and message.dims_mapping:
        raise LayoutError("dims_mapping mixes its two encodings")
    return tuple(
        (() if entry == -1 else (entry,)) if isinstance(entry, int) else tuple(entry.mesh_dims)
        for entry in flat or message.dims_mapping
    )


def _write_dims(dims: tuple[tuple[int, ...], ...], flat: bool) -> list[Any]:
    if not flat:
        return [{"mesh_dims": axes} for axes in dims]
    if any(len(axes) > 1 for axes in dims):
        raise LayoutError("a flat dims_mapping cannot hold two mesh axes on one dimension")
    return [axes[0] if axes else -1 for axes in dims]


def _write_chunk(chunk_id: int, flat: bool) -> Fields:
    """Paddle writes defaults explicitly, but the schema of 2022 lacks this field."""
    return {"chunk_id": chunk_id} if chunk_id or not flat else {}


def _read_tensor(message: Any) -> TensorDistAttr:
    mesh, dims = _read_optional_mesh(message.process_mesh), _read_dims(message)
    return TensorDistAttr(mesh, dims, message.batch_dim, tuple(message.dynamic_dims), message.chunk_id)


def _write_tensor(attr: TensorDistAttr, flat: bool) -> Fields:
    return {
        "process_mesh": _write_mesh(attr.mesh, flat),
        "dims_mapping": _write_dims(attr.dims, flat),
        "batch_dim": attr.batch_dim,
        "dynamic_dims": attr.dynamic_dims,
        **_write_chunk(attr.chunk_id, flat),
    }


def _read_operator(message: Any) -> OperatorDistAttr:
    def named(entries: Any) -> dict[str, TensorDistAttr]:
        require_distinct("tensor", (entry.name for entry in entries))
        return {entry.name: _read_tensor(entry.tensor_dist_attr) for entry in entries}

    return OperatorDistAttr(
        _read_optional_mesh(message.process_mesh),
        named(message.input_dist_attrs),
        named(message.output_dist_attrs),
        message.impl_type if message.HasField("impl_type") else OperatorDistAttr.impl_type,
        message.impl_idx,
        message.chunk_id,
    )


def _write_operator(attr: OperatorDistAttr, flat: bool) -> Fields:
    def entries(named: Mapping[str, TensorDistAttr]) -> list[Fields]:
        return [
            {"name": name, "tensor_dist_attr": _write_tensor(named[name], flat)} for name in sorted(named)
        ]

    return {
        "input_dist_attrs": entries(attr.inputs),
        "output_dist_attrs": entries(attr.outputs),
        "process_mesh": _write_mesh(attr.mesh, flat),
        "impl_type": attr.impl_type,
        "impl_idx": attr.impl_idx,
        **_write_chunk(attr.chunk_id, flat),
    }


def _read_record(kind: Any, message: Any) -> Any:
    """An object whose fields are named as its message's are."""
    contents = ((field.type, getattr(message, field.name)) for field in fields(kind))
    return kind(*(_read_record(inner, item) if is_dataclass(inner) else item for inner, item in contents))


def _read_device_mesh(message: Any) -> DeviceMesh:
    return DeviceMesh(
        message.name,
        _read_grid(message, message.device_ids),
        tuple(_read_record(Device, device) for device in message.devices),
        tuple(_read_record(Link, link) for link in message.links),
    )


def _write_record(record: Any, flat: bool) -> Fields:
    return {name: vars(item) if is_dataclass(item) else item for name, item in vars(record).items()}


def _write_device_mesh(mesh: DeviceMesh, flat: bool) -> Fields:
    return {
        "name": mesh.name,
        **_write_grid(mesh.grid, "device_ids"),
        "devices": [_write_record(device, flat) for device in mesh.devices],
        "links": [_write_record(link, flat) for link in mesh.links],
    }


def _read_mapper(message: Any) -> Mapper:
    entries = message.process_id_to_device_ids
    require_distinct("process", (entry.process_id for entry in entries))
    return Mapper(
        tuple(map(_read_device_mesh, message.device_meshes)),
        {entry.process_id: (entry.device_mesh_name, tuple(entry.device_ids)) for entry in entries},
    )


def _write_mapper(mapper: Mapper, flat: bool) -> Fields:
    return {
        "device_meshes": [_write_device_mesh(mesh, flat) for mesh in mapper.meshes],
        "process_id_to_device_ids": [
            {"process_id": process, "device_mesh_name": name, "device_ids": ids}
            for process, (name, ids) in mapper.processes.items()
        ],
    }


class _Codec(NamedTuple):
    message: str
    read: Callable[[Any], Any]
    write: Callable[[Any, bool], Fields]


_CODECS: dict[type, _Codec] = {
    Mesh: _Codec("ProcessMeshProto", _read_mesh, _write_mesh),
    TensorDistAttr: _Codec("TensorDistAttrProto", _read_tensor, _write_tensor),
    OperatorDistAttr: _Codec("OperatorDistAttrProto", _read_operator, _write_operator),
    DeviceMesh: _Codec("DeviceMeshProto", _read_device_mesh, _write_device_mesh),
    Mapper: _Codec("DistributedMapperProto", _read_mapper, _write_mapper),
} | {
    kind: _Codec(f"{kind.__name__}Proto", partial(_read_record, kind), _write_record)
    for kind in (DeviceCapability, Device, LinkCapability, Link)
}
