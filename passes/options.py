"""The options of a compilation, and the settings by which a module hands them from pass to pass."""

import base64
from abc import ABC
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from xdsl.passes import ModulePass

from distir.arguments import parse_bytes as parse_bytes
from distir.errors import FormatError
from distir.formats.cluster_line import parse_line, spell_line
from distir.graph.nodes import Block
from distir.layout import Shape
from distir.limits import MAX_RANKS
from distir.planning.cluster import Cluster, Mapper
from distir.planning.cost import FIGURES, CostModel
from distir.planning.topology import PartialTopology, Topology

AUTO_INPUTS, BUCKET, MEMORY = "auto_inputs", "bucket", "memory"
"""The settings for the inputs that `dist-auto-shard` laid out, the most bytes to fuse, and the bound on
memory."""
SIZE = "size"
"""The setting that pairs the names of inputs with their usual shapes."""
SizesLike = Mapping[str, Sequence[int] | str]
_CLUSTER, _LATENCIES, _DEVICES = "cluster", "cluster_latencies", "devices"
_LINE, _OVERLAP = "cluster_line", "overlap"


@dataclass(frozen=True)
class Options:
    """What `partition` takes besides the module. Its docstring describes them."""

    cost: CostModel = field(default_factory=CostModel)
    cluster: Cluster | None = None
    memory: int | None = None
    auto: bool = False
    strict: bool = False
    keep: bool = False
    size: SizesLike = field(default_factory=dict)


def cost_settings(cost: CostModel) -> dict[str, Any]:
    """The settings that say how a plan was priced. Default figures go without saying."""
    settings = {
        name: getattr(cost, name) for name in FIGURES if getattr(cost, name) != getattr(CostModel, name)
    }
    if cost.overlap:
        settings[_OVERLAP] = True
    if isinstance(cost.topology, Topology):
        settings |= _cluster_settings(cost.topology.cluster)
        devices = cost.topology.devices
        is_plain = list(devices) == list(devices.values()) == list(range(len(devices)))
        settings[_DEVICES] = len(devices) if is_plain else tuple(devices.items())
    return settings


def _cluster_settings(cluster: Cluster) -> dict[str, Any]:
    if cluster.uniform and not cluster.mapping:
        return {_LINE: spell_line(cluster.uniform)}
    from distir.formats import proto

    stored = base64.b64encode(proto.encode(cluster.mapper)).decode()
    return {_CLUSTER: stored, _LATENCIES: cluster.latencies}


def _stored_cluster(settings: Mapping[str, Any]) -> Cluster:
    if _LINE in settings:
        return Cluster.of(parse_line(str(settings[_LINE])))
    from distir.formats import proto
    from distir.formats.cluster import cluster_of

    data = base64.b64decode(settings[_CLUSTER], validate=True)
    within, between = map(float, settings[_LATENCIES])
    return replace(
        cluster_of(proto.decode(Mapper, data, "the module's cluster")), latencies=(within, between)
    )


def _stored_cost(settings: Mapping[str, Any], figures: Mapping[str, float]) -> CostModel:
    """The inverse of `cost_settings`, with `figures` in place of those stored."""
    try:
        chosen = {**settings, **figures}
        numbers: dict[str, Any] = {name: float(chosen[name]) for name in FIGURES if name in chosen}
        cost = CostModel(**numbers, overlap=bool(settings.get(_OVERLAP)))
        if _CLUSTER not in settings and _LINE not in settings:
            return cost
        cluster, devices = _stored_cluster(settings), settings[_DEVICES]
        if isinstance(devices, int):  # so many ranks, each on the device of its number
            devices = enumerate(range(min(devices, MAX_RANKS)))
        return replace(cost, topology=PartialTopology(cluster, dict(devices), cost))
    except (KeyError, TypeError, ValueError) as error:
        raise FormatError(f"the module's pd_dist attributes are malformed: {error}") from None


def stored_shapes(program: Block) -> SizesLike:
    """The usual shapes of inputs that the module was planned for."""
    try:
        return dict(program.settings.get(SIZE, ()))
    except (TypeError, ValueError) as error:
        raise FormatError(f"the module's pd_dist attributes are malformed: {error}") from None


def size_settings(shapes: Mapping[str, Shape]) -> dict[str, Any]:
    """The inverse of `stored_shapes`."""
    return {SIZE: tuple(shapes.items())} if shapes else {}


def parse_sizes(options: Iterable[str]) -> SizesLike:
    """The shapes by name that `NAME=SHAPE` options give."""
    parts = [option.rpartition("=") for option in options]
    for name, _, shape in parts:
        if not name:
            raise FormatError(f"{shape!r:.80} is not of the form NAME=SHAPE, such as 'ids=16x1'")
    return {name: shape for name, _, shape in parts}


def stored_size(program: Block, name: str) -> int | None:
    """A setting that is a number of bytes, if the module has it."""
    return parse_bytes(program.settings[name]) if name in program.settings else None


@dataclass(frozen=True)
class CostedPass(ModulePass, ABC):
    """A pass that prices. A figure that it is not given is the one that the module was planned with."""

    latency: float | int | str | None = None
    bandwidth: float | int | str | None = None
    flops: float | int | str | None = None
    memory_bandwidth: float | int | str | None = None
    op_seconds: float | int | str | None = None

    def cost(self, program: Block) -> CostModel:
        given = {name: getattr(self, name) for name in FIGURES if getattr(self, name) is not None}
        try:  # xDSL takes `1e9` for a string
            figures = {name: float(figure) for name, figure in given.items()}
        except ValueError as error:
            raise FormatError(f"{self.name} needs numbers for its costs: {error}") from None
        return _stored_cost(program.settings, figures)


@dataclass(frozen=True)
class SearchPass(CostedPass, ABC):
    """A pass that searches for layouts, within a bound on memory and on a cluster if it has them."""

    memory: str | int | None = None
    cluster: str | None = None
    keep: bool = False
    strict: bool = False
    size: tuple[str, ...] = ()

    def options(self, program: Block, auto: bool) -> Options:
        cost = self.cost(program)
        cluster = cost.topology.cluster if isinstance(cost.topology, Topology) else None
        if self.cluster is not None:
            from distir.runtime.local import load_cluster

            cluster = load_cluster(self.cluster)
        memory = stored_size(program, MEMORY) if self.memory is None else parse_bytes(self.memory)
        size = parse_sizes(self.size) or stored_shapes(program)
        return Options(replace(cost, topology=None), cluster, memory, auto, self.strict, self.keep, size)
