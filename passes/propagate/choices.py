"""The search around the search for layouts: over meshes, stages, schedules and numbers of micro-batches."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from distir.errors import CompileError
from distir.graph.nodes import Block
from distir.layout import DYNAMIC, Mesh
from distir.layout.tensor import NOMINAL_EXTENT, nominal
from distir.planning.cost import Channel, CostModel
from distir.planning.topology import Summary, summarize

from ..flow import Flow, may_train
from ..options import INTERLEAVED, ZERO_BUBBLE, Choice, Options, Residency, Schedule
from ..plan import Plan
from ..plan.shortage import spell_bytes
from ..schedule.micro_batch import batch_of
from ..schedule.rows import Rows
from ..usual_sizes import at_usual_sizes, usual_shapes
from .estimate import Division, Estimate, Formula, Profile
from .memory_bound import DoesNotFit
from .search import SMALL_PROGRAM
from .stages import meshes_in

EFFORT = 75_000
"""How many nodes may be scheduled, over all choices, once a plan fits. Until then, twice as many."""
MOST_PLANNED = 8
MOST_REFUSALS = 4
"""How many choices are planned of which the formula says that they do not fit."""
DOUBT = 1.1
"""By what factor the formula may overrate a small program's time, where fusion and latency count for much."""
CHUNKS = (2, 3, 4, 6, 8)
MOST_MICRO_BATCHES, MOST_BLIND_MICRO_BATCHES = 1024, 16
"""How many micro-batches may be chosen: for a batch of known size, and for one whose size is only assumed."""
WORTH_DOUBLING = 0.004
"""What share of the time twice as many micro-batches must save. Kernels run worse on few rows."""

Planning = Callable[[Choice, Rows | None, Residency | None], Plan]
"""Makes the plan of one choice."""


def best_choice(program: Block, options: Options, planned: Planning) -> Plan:
    """The quickest plan over what the options leave open."""
    rows = batch_of(program)
    choices = _Choices(program, options, rows)
    size, ranked = len(program.nodes), choices.ranked()
    if size > SMALL_PROGRAM:  # there is time for few, so let them differ
        firsts = {
            choice.mesh or choice.micro_batches: (choice, seconds) for choice, seconds in reversed(ranked)
        }
        ranked = [each for each in ranked if each in firsts.values()]
    hopeful = [each for each in ranked if each[1] < math.inf]
    ranked = (hopeful + ranked[len(hopeful) :][:MOST_REFUSALS])[:MOST_PLANNED]
    best: Plan | None = None
    errors: list[CompileError] = []
    for at, (choice, seconds) in enumerate(ranked):
        if at and options.effort.nodes + size > EFFORT * (1 if best else 2):
            break
        if best and seconds > best.report.seconds * (DOUBT if size <= SMALL_PROGRAM else 0.99):
            break
        options.progress(choice, at, len(ranked))
        try:
            plan = planned(choice, rows, choices.residency(choice))
        except CompileError as error:
            errors.append(error)
        else:
            best = best if best and best.report.seconds <= plan.report.seconds else plan
    if best is None:
        refusals = [error for error in errors if isinstance(error, DoesNotFit)]
        raise min(refusals, key=lambda error: error.least_peak) if refusals else errors[0]
    return best


def first_to_fit(program: Block, refusal: DoesNotFit, planned: Planning) -> Plan:
    """A plan for a training step that does not fit as a whole, in as few micro-batches as will do."""
    rows = batch_of(program) if may_train(program.nodes) else None
    counts = divisors(rows.count)[1:] if rows and rows.count != DYNAMIC else []
    counts = counts[:: -(-len(counts) // MOST_REFUSALS) or 1]
    # Where the inputs alone are too much, all that is left to find is the least peak, for the message.
    for count in counts[-1:] if refusal.is_hopeless else counts:
        try:
            return planned(Choice(micro_batches=count), rows, None)
        except DoesNotFit as error:
            refusal = min(refusal, error, key=lambda each: each.least_peak)
    raise refusal


def divisors(number: int) -> list[int]:
    """In ascending order."""
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


class _Choices:
    """The choices that the options allow, and what the formula makes of each."""

    def __init__(self, program: Block, options: Options, rows: Rows | None) -> None:
        self._options, self._meshes = options, meshes_in(program)
        shapes = usual_shapes(program, options.size)
        self._program = at_usual_sizes(program, shapes) if shapes else program
        self._rows = self._most_trips = 1
        if rows is not None:
            name = next(name for name, node in program.inputs().items() if rows.seed in node.results)
            count = shapes[name][rows.dim] if name in shapes else rows.count
            self._rows = NOMINAL_EXTENT if count == DYNAMIC else max(count, 1)
            self._most_trips = MOST_BLIND_MICRO_BATCHES if count == DYNAMIC else MOST_MICRO_BATCHES
        elif data := Flow(self._program.nodes).data:
            self._rows = nominal(data[0].shape)[0] or 1
        # The formula is for one mesh, which is given or is the cluster's.
        self._has_formula = len(self._meshes) == 1 or (
            not self._meshes and options.auto and bool(options.cluster)
        )

    def ranked(self) -> list[tuple[Choice, float]]:
        """The choices, each with its estimate, the most promising first."""
        if not self._has_formula:
            return [(choice, 0.0) for choice in self._on_given_stages()]
        if not self._meshes:
            self._refuse_too_much_state()
        ranks: dict[Choice, tuple[float, int]] = {}
        for division in self._divisions():
            seconds, residency = self._estimate(division)
            seconds *= 1 + WORTH_DOUBLING * math.log2(division.micro_batches)
            # Where nothing seems to fit, small micro-batches and wide axes have the best hope.
            rank = seconds, -division.micro_batches * division.width if seconds == math.inf else 0
            if (choice := self._choice(division, residency)) not in ranks or rank < ranks[choice]:
                ranks.pop(choice, None)  # an equal mesh may have other names
                ranks[choice] = rank
        return [(choice, ranks[choice][0]) for choice in sorted(ranks, key=ranks.__getitem__)]

    def _refuse_too_much_state(self) -> None:
        devices = self._cluster.machines * self._cluster.devices
        if (each := self._profile.state / devices) > self._memory:
            weights, state = self._profile.weights, self._profile.state - self._profile.weights
            raise CompileError(
                f"no plan fits in {self._memory:,.0f} bytes a rank: {spell_bytes(weights)} of weights and "
                f"{spell_bytes(state)} of state take {spell_bytes(each)} on each of {devices} devices"
            )

    @property
    def _memory(self) -> float:
        return min(filter(None, [self._options.memory, self._cluster.memory]), default=math.inf)

    def residency(self, choice: Choice) -> Residency | None:
        """How a choice best holds its weights. It follows from the choice alone, so that the options that
        spell a choice give the same plan."""
        if not self._has_formula:
            return None
        mesh, stages = choice.mesh or self._meshes[0], choice.stage_count
        divisions = [
            Division(stages, replicas, width, along_sequence, choice.micro_batches, choice.schedule)
            for replicas, width, along_sequence in self._axes(mesh.size // stages, mesh)
        ]
        return min(map(self._estimate, divisions), key=lambda estimate: estimate.seconds).residency

    def _on_given_stages(self) -> list[Choice]:
        options, counts = self._options, [n for n in divisors(self._rows) if n <= self._most_trips]
        wanted = [len(self._meshes) * factor for factor in (4, 8, 2, 1) if self._meshes and options.schedule]
        nearest = [min(counts, key=lambda count: abs(math.log(count / each))) for each in wanted] or [1]
        return [
            Choice(None, options.stages or 1, count, options.schedule or Schedule())
            for count in ([options.micro_batches] if options.micro_batches else dict.fromkeys(nearest))
        ]

    @cached_property
    def _cluster(self) -> Summary:
        cost = self._options.cost
        if self._options.cluster:
            return summarize(self._options.cluster, cost)
        link = Channel(cost.latency, cost.bandwidth)
        return Summary(1, self._meshes[0].size, cost.flops, None, link, link)

    @cached_property
    def _cost(self) -> CostModel:
        cluster, cost = self._options.cluster, self._options.cost
        return replace(cluster.cost(cost) if cluster else cost, flops=self._cluster.flops, topology=None)

    @cached_property
    def _profile(self) -> Profile:
        return Profile(self._program, self._rows, self._cost)

    def _estimate(self, division: Division) -> Estimate:
        return Formula(self._profile, self._cluster, self._cost, self._memory, division).estimate()

    def _divisions(self) -> Iterator[Division]:
        options, mesh = self._options, next(iter(self._meshes), None)
        size = mesh.size if mesh else self._cluster.machines * self._cluster.devices
        if options.stages or mesh:  # a mesh that is given is cut into stages only at the user's word
            counts = [Choice(None, options.stages or 1, 1, options.schedule or Schedule()).stage_count]
            if (mesh.shape[0] if mesh else size) % counts[0]:
                whole = (
                    f"the mesh's first axis, {mesh.axis_name(0)}={mesh.shape[0]}"
                    if mesh
                    else f"{size} devices"
                )
                raise CompileError(f"{counts[0]} stages do not divide {whole}")
        else:
            most = self._profile.layers // (options.schedule or Schedule()).chunks
            counts = [count for count in divisors(size) if count == 1 or count <= most]
        for stages in counts:
            for replicas, width, along_sequence in self._axes(size // stages, mesh):
                usual = [n for n in divisors(-(-self._rows // replicas)) if n <= self._most_trips]
                for trips in [options.micro_batches] if options.micro_batches else usual:
                    for schedule in self._schedules(stages, trips):
                        yield Division(stages, replicas, width, along_sequence, trips, schedule)

    def _axes(self, size: int, mesh: Mesh | None) -> Iterator[tuple[int, int, bool]]:
        """The ways to use a stage's ranks. Of a mesh that is given, the last axes are the width."""
        for width in divisors(size):
            if mesh is None or width in (size, *(math.prod(mesh.shape[at:]) for at in range(mesh.ndim + 1))):
                yield size // width, width, False
                if 1 < width <= self._profile.sequence:
                    yield size // width, width, True

    def _schedules(self, stages: int, trips: int) -> Sequence[Schedule]:
        options, profile = self._options, self._profile
        if options.schedule or stages == 1 or trips == 1 or (options.micro_batches and not options.auto):
            return [options.schedule or Schedule()]
        is_named = isinstance(options.stages, tuple)
        counts = [1, *(count for count in CHUNKS if count * stages <= profile.layers and not is_named)]
        names = [INTERLEAVED, ZERO_BUBBLE] if profile.is_training else [INTERLEAVED]
        return [Schedule(), *(Schedule(name, count) for name in names for count in counts)]

    def _choice(self, division: Division, residency: Residency) -> Choice:
        stages, replicas, width, along_sequence, trips, schedule = division
        axes = {"pp": stages, "dp": replicas, "cp" if along_sequence else "tp": width}
        spans_machines = replicas > self._cluster.devices and replicas % self._cluster.devices == 0
        if residency is Residency.MACHINE and width == 1 and spans_machines:
            axes = {"pp": stages, "dp": replicas // self._cluster.devices, "fsdp": self._cluster.devices}
        mesh = None if self._meshes else Mesh({name: n for name, n in axes.items() if n > 1} or {"dp": 1})
        return Choice(mesh, self._options.stages or stages, trips, schedule)
