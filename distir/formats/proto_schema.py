"""Message classes made from auto_parallel.proto when first needed, with no protoc."""

from functools import cache
from importlib.resources import files
from typing import Any

from google.protobuf import descriptor_pool, message_factory
from google.protobuf.descriptor_pb2 import DescriptorProto, FieldDescriptorProto, FileDescriptorProto
from lark import Lark

_FILE = "auto_parallel.proto"


def _file_descriptor() -> FileDescriptorProto:
    grammar = files("distir.grammar")
    parser = Lark((grammar / "proto.lark").read_text("utf-8"), parser="lalr")
    package, *messages = parser.parse((grammar / _FILE).read_text("utf-8")).children
    return FileDescriptorProto(name=_FILE, package=str(package), message_type=map(_message, messages))


def _message(tree: Any) -> DescriptorProto:
    name, *members = tree.children
    return DescriptorProto(
        name=str(name),
        field=[_field(*map(str, member.children)) for member in members if member.data == "field"],
        nested_type=[_message(member) for member in members if member.data == "message"],
    )


def _field(label: str, kind: str, name: str, number: str) -> FieldDescriptorProto:
    typed: dict[str, Any] = (
        {"type": f"TYPE_{kind.upper()}"} if kind.islower() else {"type": "TYPE_MESSAGE", "type_name": kind}
    )
    repeats = FieldDescriptorProto.Label.Value(f"LABEL_{label.upper()}")
    return FieldDescriptorProto(name=name, number=int(number), label=repeats, **typed)


@cache
def _classes(flat: bool) -> dict[str, Any]:
    schema = _file_descriptor()
    if flat:
        (tensor,) = (message for message in schema.message_type if message.name == "TensorDistAttrProto")
        (mapping,) = (field for field in tensor.field if field.name == "dims_mapping")
        mapping.type = FieldDescriptorProto.TYPE_INT64
        mapping.ClearField("type_name")
    pool = descriptor_pool.DescriptorPool()  # the default pool may already hold Paddle's own copy
    pool.Add(schema)
    messages = pool.FindFileByName(_FILE).message_types_by_name
    return {name: message_factory.GetMessageClass(message) for name, message in messages.items()}


def message_class(name: str, flat: bool = False) -> Any:
    """The class of a message. With `flat`, `dims_mapping` is the list of integers that it was in 2022."""
    return _classes(flat)[name]
