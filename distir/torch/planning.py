"""Plans a captured program on the first rank, and hands the plan to the others."""

import json
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from distir.convert.from_xdsl import read
from distir.convert.to_xdsl import write
from distir.formats.pir import parse, to_pir
from distir.graph.nodes import INPUT_NAMES, PARAMETER, RESHARD, SHADOW_OUTPUT, Block, Node, Value, port
from distir.layout import Layout, Mesh
from distir.passes import Plan, partition
from distir.passes.box import BoxPass  # type: ignore[import-not-found, unused-ignore]
from distir.passes.driver.optimizer_state import OptimizerState, with_room_for  # type: ignore[import-not-found, unused-ignore]
from distir.passes.options import cost_settings  # type: ignore[import-not-found, unused-ignore]
from distir.torch.layouts import home_of
from distir.torch.team import Team


class SharedPlan:
    """The plan of an annotated program. Every rank reads its `scheduled` form from the same text.

    In that form, each input and output has a layout that a DTensor on the team's mesh can have. `pinned`
    fixes the layouts of some, and `alike` gives others the layout of another, as a tangent has its output's.
    """

    def __init__(
        self,
        program: Block,
        options: Mapping[str, Any],
        pinned: Mapping[str, Layout],
        alike: Mapping[str, str],
        state: OptimizerState,
        team: Team,
    ) -> None:
        self._own: Plan | None = None
        self.planned: dict[str, Layout] = {}
        """On the first rank, the layouts that the search gave the inputs, as annotations."""

        def within(bound: int | None) -> Plan:
            plan = partition(write(program), **{**options, "memory": bound})
            self.planned = {
                name: Layout(team.mesh, each.layout.dims) for name, each in plan.manifest.inputs.items()
            }
            return _at_home(plan, team.mesh, pinned, alike)

        def texts() -> str:
            if not team.leads:
                return ""
            self._own = plan = with_room_for(state, within, options)
            propagated = replace(
                plan.propagated, settings={**plan.propagated.settings, **cost_settings(plan.cost)}
            )
            shown = "" if team.is_alone else to_pir(write(propagated, names_values=False))
            return json.dumps(
                [to_pir(write(plan.scheduled, names_values=False)), shown, list(plan.fallbacks)]
            )

        scheduled, self._propagated, self.fallbacks = json.loads(team.from_first(team.together(texts)))
        self.scheduled = read(parse(scheduled))

    @cached_property
    def plan(self) -> Plan:
        """Only the first rank's knows the model's lines."""
        if self._own:
            return self._own
        program = read(parse(self._propagated))
        fallbacks = {node.name: node for node in program.walk() if node.name in self.fallbacks}
        return Plan(program, program, BoxPass().cost(program), fallbacks, keep=True)


def _at_home(plan: Plan, mesh: Mesh, pinned: Mapping[str, Layout], alike: Mapping[str, str]) -> Plan:
    """The plan with a reshard at each input and output that does not lie as it will outside the program."""
    program, homes = plan.propagated, dict(pinned)
    for name, node in (program.outputs() | program.inputs()).items():
        value = port(node)
        assert value.layout is not None
        homes.setdefault(name, home_of(value.layout, mesh, value.shape if node.name == PARAMETER else ()))
    homes |= {name: homes[other] for name, other in alike.items()}
    nodes = []
    for node in program.nodes:
        if node.name not in (*INPUT_NAMES, SHADOW_OUTPUT):
            nodes.append(node)
            continue
        value, home = port(node), homes[node.attrs[INPUT_NAMES.get(node.name, "output_name")]]
        outer = Value(value.tensor, home, source=value.source)
        if value.layout == home:
            nodes.append(node)
        elif node.name == SHADOW_OUTPUT:
            nodes += [Node(RESHARD, [value], [outer], {}, mesh), replace(node, operands=[outer], mesh=mesh)]
        else:
            nodes += [replace(node, results=[outer], mesh=mesh), Node(RESHARD, [outer], [value], {})]
    if len(nodes) == len(program.nodes):
        return plan
    moved = Plan(plan.source, replace(program, nodes=nodes), plan.cost, plan.fallbacks, keep=plan.keep)
    moved.searched, moved.choice = plan.searched, plan.choice
    return moved
