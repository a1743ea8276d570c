"""dist-propagate: gives every value a layout, at the least cost for the whole program."""

from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp

from distir.convert.from_xdsl import read
from distir.convert.to_xdsl import rewrite
from distir.errors import CompileError
from distir.graph.nodes import MICRO_BATCHES, Block, port

from ..canonicalize import canonicalize
from ..canonicalize.merged_dims import parted_forms
from ..flow import may_train
from ..options import AUTO_INPUTS, Choice, Options, Residency, SearchPass, cost_settings
from ..plan import Plan
from .compare_forms import quickest_form
from .loops import flattened
from .memory_bound import DoesNotFit, best_plan
from .search import SMALL_PROGRAM

if TYPE_CHECKING:
    from ..schedule.rows import Rows


def propagate(program: Block, options: Options) -> Plan:
    """The best plan found for a program, which is changed in place. The result is `plan.propagated`."""
    if not program.nodes:
        raise CompileError("the program has no ops")
    canonicalize(program)
    chooses = options.auto and options.cluster is not None and not options.keep
    # A large step is planned few times, so the formula says at once how many micro-batches it needs.
    is_large = options.memory is not None and len(program.nodes) > SMALL_PROGRAM and may_train(program.nodes)
    if chooses or is_large or options.stages not in (None, 1) or options.schedule or options.micro_batches:
        from .choices import best_choice

        return best_choice(program, options, partial(_plan_of, program, options))
    try:
        return _quickest_form(program, options)
    except DoesNotFit as refusal:
        from .choices import first_to_fit

        return first_to_fit(program, refusal, partial(_plan_of, program, options))


def _plan_of(
    program: Block, options: Options, choice: Choice, rows: "Rows | None", residency: Residency | None
) -> Plan:
    """The best plan of a canonical program under one choice."""
    from ..schedule.micro_batch import micro_batch
    from .stages import on_mesh, stages_of

    cut = micro_batch(replace(program, mesh=choice.mesh or program.mesh), choice.micro_batches, rows)
    if pipeline := stages_of(cut, choice):
        cut = on_mesh(cut, pipeline.meshes[0])
    plan = _quickest_form(
        cut, replace(options, pipeline=pipeline, schedule=choice.schedule, residency=residency)
    )
    trips = sum(node.attrs["trips"] for node in cut.nodes if node.name == MICRO_BATCHES)
    plan.source, plan.choice = program, choice._replace(micro_batches=trips or 1)
    return plan


def _quickest_form(program: Block, options: Options) -> Plan:
    plans, errors, flat = [], [], flattened(program)
    for form in [flat] if options.keep else parted_forms(flat):
        try:
            plans.append(_best_plan(form, options))
        except CompileError as error:  # another form may need less memory, or no communication
            errors.append(error)
    if not plans:
        raise errors[0]
    plan = quickest_form(plans)
    plan.source = plan.source if flat is program else program
    return plan


def _best_plan(program: Block, options: Options) -> Plan:
    if options.cluster is None:
        return best_plan(program, options)
    from .cluster import best_plan_on

    return best_plan_on(program, options.cluster, options)


def _auto_plan(program: Block, options: Options) -> Plan | None:
    """The plan for which `dist-auto-shard` chose the program's inputs, unless they have changed since.

    A search with those inputs fixed could settle on another plan, and so differ from `partition`.
    """
    inputs, chosen = program.inputs(), {}
    for name in filter(inputs.__contains__, program.settings[AUTO_INPUTS]):
        chosen[name] = port(inputs[name]).layout
        port(inputs[name]).layout = inputs[name].mesh = None
    plan = propagate(program, replace(options, auto=True))
    return (
        plan if all(plan.manifest.inputs[name].layout == layout for name, layout in chosen.items()) else None
    )


@dataclass(frozen=True)
class PropagatePass(SearchPass):
    """Needs a global module with a mesh or an annotation. Leaves every global tensor with a layout, a
    `dist_op.reshard` at every change of layout, and on the module the settings that later passes need."""

    name = "dist-propagate"

    auto: bool = False

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        program = read(op)
        options = self.options(program, self.auto)
        plan = _auto_plan(read(op), options) if isinstance(program.settings.get(AUTO_INPUTS), tuple) else None
        if plan is None:  # stages that `dist-auto-shard` chose are in the inputs' layouts by now
            plan = propagate(program, options if self.stages else replace(options, stages=None))
        rewrite(
            op, replace(plan.propagated, settings={**plan.propagated.settings, **cost_settings(plan.cost)})
        )
