"""dist-propagate: gives every value a layout, at the least cost for the whole program."""

from dataclasses import dataclass, replace

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp

from distir.convert.from_xdsl import read
from distir.convert.to_xdsl import rewrite
from distir.errors import CompileError
from distir.graph.nodes import Block, port

from ..canonicalize import canonicalize
from ..canonicalize.merged_dims import parted_forms
from ..options import AUTO_INPUTS, Options, SearchPass, cost_settings
from ..plan import Plan
from .compare_forms import quickest_form
from .memory_bound import best_plan


def propagate(program: Block, options: Options) -> Plan:
    """The best plan found for a program, which is changed in place. The result is `plan.propagated`."""
    if not program.nodes:
        raise CompileError("the program has no ops")
    canonicalize(program)
    plans, errors = [], []
    for form in [program] if options.keep else parted_forms(program):
        try:
            plans.append(_best_plan(form, options))
        except CompileError as error:  # another form may need less memory, or no communication
            errors.append(error)
    if not plans:
        raise errors[0]
    return quickest_form(plans)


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
        plan = plan or propagate(program, options)
        rewrite(
            op, replace(plan.propagated, settings={**plan.propagated.settings, **cost_settings(plan.cost)})
        )
