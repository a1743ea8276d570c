"""Clusters: one line, Paddle's cluster JSON, or a device mesh or mapper in binary or text protobuf."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from distir.arguments import as_path
from distir.errors import FormatError, LayoutError
from distir.formats.cluster_json import parse_cluster
from distir.formats.cluster_line import Measure, is_line, parse_line, spell_line
from distir.planning.cluster import Cluster, DeviceMesh, Mapper
from distir.planning.topology import Topology
from distir.support import read_bytes

_BINARY = re.compile(rb"[\x10\x18]")
"""The tags of a device mesh's shape and ids, which no text holds."""
_TEXT_MAPPER = re.compile(r"^[^#\n]*\b(device_meshes|process_id_to_device_ids)\s*[:{<]", re.MULTILINE)
_LINE_PREFIX = "distir:"
"""The schema cannot say that all links are alike, so a one-line cluster's mesh is named by its line."""

ClusterLike = Cluster | Mapping[str, Any] | str | os.PathLike[str]


def load_cluster(path: ClusterLike, measure: Measure | None = None) -> Cluster:
    """The cluster in a file, in a dict of what Paddle's JSON would hold, or in a line: `h100,machines=4`.

    `measure` gives the figures of the preset `local`.
    """
    if isinstance(path, Cluster):
        return path
    if isinstance(path, str) and not names_file(path):
        return Cluster.of(parse_line(path, measure))
    if isinstance(path, Mapping):
        data, path = _as_json(path), "<cluster>"
    else:
        data = read_bytes(
            path := as_path(path, "a cluster, as a line, a dict or the path of a file", FormatError)
        )
    try:
        if _BINARY.search(data):
            return cluster_of(_from_proto(data, path))
        text = data.decode("utf-8-sig", errors="replace")
        if text.lstrip().startswith(("{", "[")) or Path(path).suffix.lower() == ".json":
            return parse_cluster(text, path)
        return cluster_of(_from_proto(text, path))
    except LayoutError as error:
        raise FormatError(f"{path}: {error}") from None


def names_file(text: str) -> bool:
    """Whether a cluster is given by a path. A file that exists hides a line or a preset of its name."""
    return not is_line(text) or (os.path.exists(text) and not os.path.isdir(text))


def cluster_of(mapper: Mapper) -> Cluster:
    """The cluster that a mapper describes."""
    name = mapper.meshes[0].name if len(mapper.meshes) == 1 else ""
    is_uniform = name.startswith(_LINE_PREFIX)
    return Cluster(mapper, uniform=parse_line(name.removeprefix(_LINE_PREFIX)) if is_uniform else None)


def _as_json(cluster: Mapping[str, Any]) -> bytes:
    def plain(item: Any) -> Any:
        return item.tolist() if hasattr(item, "tolist") else dict(item.items())

    try:
        return json.dumps(cluster, default=plain).encode()
    except (AttributeError, TypeError, ValueError, RecursionError):
        raise FormatError("a cluster's dict holds only dicts, lists, strings and numbers") from None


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
    if uniform := topology.cluster.uniform:
        given = replace(given, meshes=(replace(given.meshes[0], name=_LINE_PREFIX + spell_line(uniform)),))
    homes = {device: mesh.name for mesh in reversed(given.meshes) for device in mesh.grid.ids}
    chosen = {rank: (homes[device], (device,)) for rank, device in topology.devices.items()}
    return proto.encode(
        given if topology.cluster.mapping == topology.devices else Mapper(given.meshes, chosen)
    )
