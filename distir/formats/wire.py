"""Protobuf fields that no schema describes."""

from typing import Any

from google.protobuf import unknown_fields
from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError

_VARINT = 0


def stray_fields(message: Any) -> list[tuple[int, int | None]]:
    """Each field that a message's schema lacks: its number and, if it is an integer, its signed value."""
    strays: Any = unknown_fields.UnknownFieldSet(message)
    return [
        (stray.field_number, (stray.data + 2**63) % 2**64 - 2**63 if stray.wire_type == _VARINT else None)
        for stray in strays
    ]


def wire_fields(data: bytes) -> list[tuple[int, int | None]]:
    """All the fields of a message of unknown type; none if it is corrupt."""
    try:
        return stray_fields(Empty.FromString(data))
    except DecodeError:
        return []
