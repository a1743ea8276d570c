"""The options of a compilation, and the settings by which a module hands them from pass to pass."""

import base64
import re
from abc import ABC
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any, NamedTuple

from xdsl.passes import ModulePass

from distir.arguments import as_integer, unexpected
from distir.arguments import parse_bytes as parse_bytes
from distir.errors import CompileError, FormatError
from distir.formats.cluster_line import parse_line, spell_line
from distir.graph.nodes import Block
from distir.layout import Mesh, Shape
from distir.limits import MAX_MICRO_BATCHES, MAX_RANKS
from distir.planning.cluster import Cluster, Mapper
from distir.planning.cost import FIGURES, CostModel
from distir.planning.topology import PartialTopology, Topology

AUTO_INPUTS, BUCKET, MEMORY = "auto_inputs", "bucket", "memory"
"""The settings for the inputs that `dist-auto-shard` laid out, the most bytes to fuse, and the bound on
memory."""
SIZE = "size"
"""The setting that pairs the names of inputs with their usual shapes."""
SCHEDULE, RECOMPUTE, REGATHER, SCHEDULED = "schedule", "recompute", "regather", "scheduled"
"""The settings for the order of a pipeline, what may be recomputed, the least bandwidth of the links on which
weights are gathered for each micro-batch, and the scheduling passes that have run."""
SQUEEZE = "squeeze"
"""The setting by which recomputation seeks the least peak step by step, where aiming at the bound fails."""
SCHEDULES = ONE_F_ONE_B, INTERLEAVED, ZERO_BUBBLE = "1f1b", "interleaved", "zero-bubble"
RECOMPUTING = AUTO, MARKED, ALL, NONE = "auto", "marked", "all", "none"
SCHEDULING = ("stages", "micro_batches", SCHEDULE, RECOMPUTE)
StagesLike = int | str | Sequence[str]
SizesLike = Mapping[str, Sequence[int] | str]
_CLUSTER, _LATENCIES, _DEVICES = "cluster", "cluster_latencies", "devices"
_LINE, _OVERLAP = "cluster_line", "overlap"


class Schedule(NamedTuple):
    """The order of a pipeline, and how many `chunks` of the model each stage holds."""

    name: str = ONE_F_ONE_B
    chunks: int = 1

    @property
    def waits_for_transfers(self) -> bool:
        """Whether so few micro-batches are in flight that a stage has nothing to do while one travels."""
        return self.chunks == 1 and self.name != INTERLEAVED

    def __str__(self) -> str:
        return self.name if self == as_schedule(self.name) else f"{self.name}:{self.chunks}"


def as_schedule(given: object) -> Schedule:
    """A schedule such as `1f1b` or `interleaved:4`."""
    name, colon, chunks = str(given).strip().lower().partition(":")
    is_count = chunks.strip().isdecimal() and len(chunks) < 6 and int(chunks) > 0
    if name not in SCHEDULES or (colon and (name == ONE_F_ONE_B or not is_count)):
        wanted = "1f1b, interleaved[:CHUNKS] or zero-bubble[:CHUNKS] as the schedule"
        raise unexpected(wanted, given, CompileError)
    return Schedule(name, int(chunks) if colon else 2 if name == INTERLEAVED else 1)


def as_count(given: object, name: str) -> int:
    """A number of stages or of micro-batches."""
    wanted = f"a number from 1 to {MAX_MICRO_BATCHES} for {name}"
    if (
        isinstance(given, bool)
        or not 1 <= (count := as_integer(given, wanted, CompileError)) <= MAX_MICRO_BATCHES
    ):
        raise unexpected(wanted, given, CompileError)
    return count


def as_stages(given: StagesLike) -> int | tuple[str, ...]:
    """How many stages there are, or the weights that begin them, which may be one text with commas."""
    names = given.split(",") if isinstance(given, str) else given
    if not isinstance(names, Sequence):
        return as_count(given, "stages")
    if not names or not all(isinstance(name, str) and name.strip() for name in names):
        raise unexpected("a number of stages, or the weight that begins each", given, CompileError)
    is_number = len(names) == 1 and re.fullmatch(r"\s*[-+]?[0-9]{1,9}\s*", names[0])
    return as_count(int(names[0]), "stages") if is_number else tuple(name.strip() for name in names)


def as_recomputing(given: object) -> str:
    """One of `RECOMPUTING`."""
    if (word := str(given).strip().lower()) not in RECOMPUTING or not isinstance(given, str):
        raise unexpected("auto, marked, all or none for recompute", given, CompileError)
    return word


class Choice(NamedTuple):
    """What is settled before layouts are searched for. `mesh` is None where the program has its own."""

    mesh: Mesh | None = None
    stages: int | tuple[str, ...] = 1
    micro_batches: int = 1
    schedule: Schedule = Schedule()

    @property
    def stage_count(self) -> int:
        """How many meshes the pipeline has."""
        if isinstance(self.stages, int):
            return self.stages
        count, spare = divmod(len(self.stages), self.schedule.chunks)
        if spare:
            cause = f"{self.schedule} needs {self.schedule.chunks} names for each stage"
            raise CompileError(f"{cause}, but there are {len(self.stages)} in all")
        return count

    def options(self) -> dict[str, str | int]:
        """The options, by their names in Python, that make the same choice."""
        found: dict[str, str | int] = {}
        if mesh := self.mesh:
            found["mesh"] = ",".join(f"{mesh.axis_name(axis)}={n}" for axis, n in enumerate(mesh.shape))
        found["stages"] = self.stages if isinstance(self.stages, int) else ",".join(self.stages)
        found["micro_batches"] = self.micro_batches
        return found | (
            {SCHEDULE: str(self.schedule)} if self.stages != 1 or self.schedule != Schedule() else {}
        )


class Residency(Enum):
    """How long gathered weights, and gradients that are not reduced, stay on a rank."""

    STEP = auto()
    """Weights are gathered and gradients reduced once a step."""
    MACHINE = auto()
    """So it is across machines. Within one, it is done for each micro-batch."""
    USE = auto()
    """All of it is done for each micro-batch."""


class Stages(NamedTuple):
    """The meshes of a pipeline, each with `chunks` pieces of the model, and the weights that begin those."""

    meshes: Sequence[Mesh]
    chunks: int
    names: Sequence[str]


@dataclass
class Effort:
    """How many nodes have been scheduled so far. Searches stop by this count, and so alike on any machine."""

    nodes: int = 0


Progress = Callable[[Choice, int, int], object]
"""Is told of each choice that is about to be planned, how many were before it, and how many there may be."""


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
    stages: int | tuple[str, ...] | None = None
    micro_batches: int | None = None
    schedule: Schedule | None = None
    recompute: str = AUTO
    progress: Progress = field(default_factory=lambda: lambda *_: None)
    effort: Effort = field(default_factory=Effort)
    pipeline: Stages | None = None
    """The stages into which the plan for the first one's mesh is cut. They follow from a `Choice`."""
    residency: Residency | None = None
    """The residency that promises most, and so is tried first."""

    def scheduling(
        self, stages: StagesLike | None, micro_batches: object, schedule: object, recompute: object
    ) -> "Options":
        """These options, with those of the schedule as a user gave them. None leaves the choice open."""
        return replace(
            self,
            stages=None if stages is None else as_stages(stages),
            micro_batches=None if micro_batches is None else as_count(micro_batches, "micro_batches"),
            schedule=None if schedule is None else as_schedule(schedule),
            recompute=AUTO if recompute is None else as_recomputing(recompute),
        )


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


def stored_cost(settings: Mapping[str, Any], figures: Mapping[str, float]) -> CostModel:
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
        return stored_cost(program.settings, figures)


@dataclass(frozen=True)
class SearchPass(CostedPass, ABC):
    """A pass that searches for layouts, within a bound on memory and on a cluster if it has them."""

    memory: str | int | None = None
    cluster: str | None = None
    keep: bool = False
    strict: bool = False
    size: tuple[str, ...] = ()
    stages: int | str | None = None
    micro_batches: int | None = None
    schedule: str | None = None
    recompute: str | None = None

    def options(self, program: Block, auto: bool) -> Options:
        cost = self.cost(program)
        cluster = cost.topology.cluster if isinstance(cost.topology, Topology) else None
        if self.cluster is not None:
            from distir.runtime.local import load_cluster

            cluster = load_cluster(self.cluster)
        memory = stored_size(program, MEMORY) if self.memory is None else parse_bytes(self.memory)
        size = parse_sizes(self.size) or stored_shapes(program)
        options = Options(replace(cost, topology=None), cluster, memory, auto, self.strict, self.keep, size)
        given = {name: getattr(self, name) for name in SCHEDULING}
        stored = {name: program.settings.get(name) for name, value in given.items() if value is None}
        return options.scheduling(**given | stored)
