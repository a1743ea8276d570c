"""The search around the search for layouts: over meshes, stages, schedules and numbers of micro-batches."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from distir.errors import CompileError
from distir.graph.nodes import Block
from distir.layout import DYNAMIC, Mesh
from distir.planning.cost import Channel
from distir.planning.topology import Summary, summarize

from ..flow import may_train
from ..options import INTERLEAVED, ZERO_BUBBLE, Choice, Options, Schedule
from ..plan import Plan
from ..schedule.micro_batch import batch_of
from ..schedule.rows import Rows
from ..usual_sizes import at_usual_sizes, usual_shapes
from .estimate import Division, Estimate, Formula, Profile
from .memory_bound import DoesNotFit
from .stages import meshes_in

EFFORT = 14_000
"""How many nodes may be planned, over all choices. One is planned whatever its size."""
MOST_PLANNED = 8
MOST_REFUSALS = 4
"""How many more choices are planned while none fits."""
DOUBT = 1.1
"""A choice is not planned if its estimate is this many times the best plan's time."""
CHUNKS = (2, 3, 4, 6, 8)
MOST_MICRO_BATCHES = 1024


def best_choice(program: Block, options: Options, planned: Callable[[Choice, Rows | None], Plan]) -> Plan:
    """The quickest plan over what the options leave open. `planned` makes the plan of one choice."""
    rows = None if options.micro_batches == 1 else batch_of(program)
    ranked = _Choices(program, options, rows).ranked()
    most = max(1, min(MOST_PLANNED, EFFORT // len(program.nodes)))
    best: Plan | None = None
    errors: list[CompileError] = []
    for at, (choice, seconds) in enumerate(ranked):
        if at >= most + (0 if best else MOST_REFUSALS) or (best and seconds > DOUBT * best.report.seconds):
            break
        options.progress(choice, at, min(max(most, at + 1), len(ranked)))
        try:
            plan = planned(choice, rows)
        except CompileError as error:
            errors.append(error)
            continue
        best = best if best and best.report.seconds <= plan.report.seconds else plan
    if best is None:
        refusals = [error for error in errors if isinstance(error, DoesNotFit)]
        raise min(refusals, key=lambda error: error.least_peak) if refusals else errors[0]
    return best


def first_to_fit(program: Block, refusal: DoesNotFit, planned: Callable[[Choice, Rows | None], Plan]) -> Plan:
    """A plan for a training step that does not fit as a whole, in as few micro-batches as will do."""
    rows = batch_of(program) if may_train(program.nodes) else None
    counts = divisors(rows.count)[1:] if rows and rows.count != DYNAMIC else []
    for count in counts[:: -(-len(counts) // MOST_REFUSALS) or 1]:
        try:
            return planned(Choice(micro_batches=count), rows)
        except DoesNotFit as error:
            refusal = min(refusal, error, key=lambda each: each.least_peak)
    raise refusal


def divisors(number: int) -> list[int]:
    """In ascending order."""
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


class _Choices:
    def __init__(self, program: Block, options: Options, rows: Rows | None) -> None:
        self._options, self._meshes = options, meshes_in(program)
        shapes = usual_shapes(program, options.size)
        self._program = at_usual_sizes(program, shapes) if shapes else program
        self._rows, self._is_cut = 1, rows is not None
        if rows is not None:
            name = next(name for name, node in program.inputs().items() if rows.seed in node.results)
            count = shapes[name][rows.dim] if name in shapes else rows.count
            self._rows = MOST_MICRO_BATCHES if count == DYNAMIC else count

    def ranked(self) -> list[tuple[Choice, float]]:
        """The choices, each with its estimate, the most promising first."""
        options = self._options
        is_settled = self._meshes and options.micro_batches and (options.schedule or not options.auto)
        if is_settled or len(self._meshes) > 1 or not (self._meshes or (options.cluster and options.auto)):
            return self._on_given_stages()
        cluster = self._summary()
        cost = options.cluster.cost(options.cost) if options.cluster else options.cost
        profile = Profile(self._program, self._rows, replace(cost, flops=cluster.flops, topology=None))
        memory = min(filter(None, [options.memory, cluster.memory]), default=math.inf)
        estimates: dict[Choice, tuple[float, int]] = {}
        for division in self._divisions(profile, cluster):
            estimate = Formula(profile, cluster, cost, memory, division).estimate()
            # Where nothing seems to fit, small micro-batches and wide axes have the best hope.
            rank = (
                estimate.seconds,
                -division.micro_batches * division.width if estimate.seconds == math.inf else 0,
            )
            choice = self._choice(division, estimate, cluster)
            estimates[choice] = min(estimates.get(choice, rank), rank)
        if not estimates:
            raise CompileError(f"{self._stage_count()} stages do not divide {self._size(cluster)} devices")
        return [(choice, estimates[choice][0]) for choice in sorted(estimates, key=estimates.__getitem__)]

    def _on_given_stages(self) -> list[tuple[Choice, float]]:
        options, counts = self._options, divisors(self._rows)
        wanted = [len(self._meshes) * factor for factor in (4, 8, 2, 1)]
        nearest = [min(counts, key=lambda count: abs(math.log(count / each))) for each in wanted]
        return [
            (Choice(None, options.stages or 1, count, options.schedule or Schedule()), 0.0)
            for count in ([options.micro_batches] if options.micro_batches else dict.fromkeys(nearest))
        ]

    def _summary(self) -> Summary:
        cost = self._options.cost
        if self._options.cluster:
            return summarize(self._options.cluster, cost)
        link = Channel(cost.latency, cost.bandwidth)
        return Summary(1, self._meshes[0].size, cost.flops, None, link, link)

    def _size(self, cluster: Summary) -> int:
        return self._meshes[0].size if self._meshes else cluster.machines * cluster.devices

    def _stage_count(self) -> int | None:
        stages, schedule = self._options.stages, self._options.schedule or Schedule()
        return max(1, len(stages) // schedule.chunks) if isinstance(stages, tuple) else stages

    def _divisions(self, profile: Profile, cluster: Summary) -> Iterator[Division]:
        size, options = self._size(cluster), self._options
        # A mesh that is given is cut into stages only at the user's word.
        stage_count = self._stage_count() or (1 if self._meshes else None)
        for stages in divisors(size):
            if stages != stage_count if stage_count else stages > min(profile.layers, self._rows):
                continue
            for width in divisors(size // stages):
                replicas = size // stages // width
                counts = divisors(-(-self._rows // replicas)) if self._is_cut else [1]
                for along_sequence in {False, 1 < width <= profile.sequence}:
                    for trips in [options.micro_batches] if options.micro_batches else counts:
                        for schedule in self._schedules(stages, trips, profile):
                            if options.micro_batches or trips <= MOST_MICRO_BATCHES:
                                yield Division(stages, replicas, width, along_sequence, trips, schedule)

    def _schedules(self, stages: int, trips: int, profile: Profile) -> Sequence[Schedule]:
        given = self._options.schedule
        if given or stages == 1 or trips == 1:
            is_possible = stages * (given or Schedule()).chunks <= profile.layers or self._stage_count()
            return [given or Schedule()] if is_possible or stages == 1 else []
        counts = (
            []
            if isinstance(self._options.stages, tuple)
            else [n for n in CHUNKS if n * stages <= profile.layers]
        )
        plain = [Schedule(), *(Schedule(INTERLEAVED, count) for count in (1, *counts))]
        return plain + [Schedule(ZERO_BUBBLE, count) for count in (1, *counts) if profile.is_training]

    def _choice(self, division: Division, estimate: Estimate, cluster: Summary) -> Choice:
        stages, replicas, width, along_sequence, trips, schedule = division
        axes = {"pp": stages, "dp": replicas, "cp" if along_sequence else "tp": width}
        if estimate.per_machine and width == 1 and replicas % cluster.devices == 0:
            axes = {"pp": stages, "dp": replicas // cluster.devices, "fsdp": cluster.devices}
        mesh = None if self._meshes else Mesh({name: n for name, n in axes.items() if n > 1} or {"dp": 1})
        return Choice(mesh, self._options.stages or stages, trips, schedule)
