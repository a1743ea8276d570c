"""Cluster files: Paddle's cluster JSON, or a device mesh or mapper in binary or text protobuf."""

import os
import re
from pathlib import Path

from distir.errors import FormatError, LayoutError
from distir.formats.cluster_json import parse_cluster
from distir.planning.cluster import Cluster, DeviceMesh, Mapper
from distir.planning.topology import Topology
from distir.support import read_bytes

_BINARY = re.compile(rb"[\x10\x18]")
"""The tags of a device mesh's shape and ids, which no text holds."""
_TEXT_MAPPER = re.compile(r"^[^#\n]*\b(device_meshes|process_id_to_device_ids)\s*[:{<]", re.MULTILINE)


def load_cluster(path: str | os.PathLike[str]) -> Cluster:
    data = read_bytes(path)
    try:
        if _BINARY.search(data):
            return Cluster(_from_proto(data, str(path)))
        text = data.decode("utf-8-sig", errors="replace")
        if text.lstrip().startswith(("{", "[")) or Path(path).suffix.lower() == ".json":
            return parse_cluster(text, str(path))
        return Cluster(_from_proto(text, str(path)))
    except LayoutError as error:
        raise FormatError(f"{path}: {error}") from None


def _from_proto(data: bytes | str, filename: str) -> Mapper:
    from distir.formats import proto, wire

    if isinstance(data, str):
        is_mapper = bool(_TEXT_MAPPER.search(data))
    else:  # a mapper holds only messages, whereas a device mesh has integers of its own
        is_mapper = {integer for _, integer in wire.wire_fields(data)} == {None}
    if is_mapper:
        return proto.decode(Mapper, data, filename)
    return Mapper((proto.decode(DeviceMesh, data, filename),), {})


def mapper_bytes(topology: Topology) -> bytes:
    """A DistributedMapperProto with the cluster's devices and links, and where each rank runs."""
    from distir.formats import proto

    given = topology.cluster.mapper
    homes = {device: mesh.name for mesh in reversed(given.meshes) for device in mesh.grid.ids}
    chosen = {rank: (homes[device], (device,)) for rank, device in topology.devices.items()}
    return proto.encode(
        given if topology.cluster.mapping == topology.devices else Mapper(given.meshes, chosen)
    )
