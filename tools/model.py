"""The options that go with a MODEL, wherever one is taken."""

import argparse
import shlex
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from distir.errors import LayoutError, printable
from distir.layout import Layout, Mesh
from distir.planning.cost import CostModel
from distir.support import check_target, protect

from . import costs

if TYPE_CHECKING:
    from xdsl.dialects.builtin import ModuleOp

    from distir.passes import Choice, Plan

    from .progress import Progress

_MOST_NAMED = 40
"""The layouts of more inputs than this are printed by globs."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options that name a model and shard it."""
    parser.add_argument("model", metavar="MODEL", help="a .pir, .mlir or Paddle .json program; - for stdin")
    group = parser.add_argument_group("sharding")
    group.add_argument("--mesh", help="the mesh for --shard and --auto, such as dp=2,tp=4")
    group.add_argument(
        "--shard",
        action="append",
        default=[],
        metavar="NAME=PLACEMENTS",
        help="lay out the inputs and outputs that match NAME, such as 'fc*_w=R,S[1]'; repeatable",
    )
    group.add_argument("--auto", action="store_true", help="choose the layouts of unannotated inputs too")
    group.add_argument(
        "--size",
        action="append",
        default=[],
        metavar="NAME=SHAPE",
        help="price the dynamic inputs that match NAME at their usual shape, such as 'ids=16x1'; repeatable",
    )
    group.add_argument("--memory", metavar="SIZE", help="bound each rank's peak memory, such as 300MB")
    group.add_argument(
        "--strict", action="store_true", help="refuse communication not written as a reshard, and unknown ops"
    )
    group = parser.add_argument_group("schedule", "With --auto and --cluster, what is not given is chosen.")
    group.add_argument(
        "--stages",
        metavar="N|NAMES",
        help="cut the mesh's first axis into N stages; or the weight that begins each, as in 'emb,l8.*'",
    )
    group.add_argument("--micro-batches", type=int, metavar="N", help="run the batch in N parts")
    group.add_argument("--schedule", help="1f1b, interleaved or zero-bubble; add :N for N chunks a stage")
    group.add_argument(
        "--recompute", help="auto (as the memory needs), marked (only what the model marks), all or none"
    )
    costs.add_arguments(parser)


def given_files(args: argparse.Namespace) -> list[str | Path]:
    """The files of the model and of the cluster, which no output may replace."""
    from distir.formats.loading import source_files

    return [*source_files(args.model), *costs.cluster_files(args)]


def check_output(args: argparse.Namespace, path: str) -> None:
    """Refuse an output file before the work for it is done."""
    check_target(path)
    protect(given_files(args), path)


def load_model(args: argparse.Namespace) -> "ModuleOp":
    """The module of MODEL, with the annotations of --mesh and --shard."""
    from distir.formats.loading import load
    from distir.layout.spelling import names_mesh, parse_mesh
    from distir.passes import annotate, parse_shards

    if not args.mesh and not all(map(names_mesh, args.shard)):
        raise LayoutError("--shard needs --mesh, such as --mesh dp=2,tp=4")
    if not (args.mesh or args.shard):
        return load(args.model)
    mesh, placements = parse_mesh(args.mesh) if args.mesh else None, parse_shards(args.shard)
    return annotate(load(args.model), mesh, placements)


def asks_for_sharding(args: argparse.Namespace) -> bool:
    """Whether some option says how to spread the model over ranks."""
    return any([args.mesh, args.shard, args.auto, args.memory, args.cluster, *_schedule(args).values()])


def is_sharded(args: argparse.Namespace, module: "ModuleOp") -> bool:
    """Whether the options or the module's own types ask for more than one device."""
    from distir.dialects.types import describe

    if asks_for_sharding(args):
        return True
    described = (describe(result.type) for op in module.walk() for result in op.results)
    return any(tensor and tensor[1] for tensor in described)


def _schedule(args: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(args, name) for name in ("stages", "micro_batches", "schedule", "recompute")}


def spell_choice(choice: "Choice") -> str:
    """A choice as the options that make it."""
    return " ".join(
        f"--{name.replace('_', '-')} {shlex.quote(str(value))}" for name, value in choice.options().items()
    )


def compile_model(
    args: argparse.Namespace,
    module: "ModuleOp",
    cost: CostModel | None = None,
    shown: "Progress | None" = None,
) -> "Plan":
    """The plan for a module, under the options. A `cost` stands in for their figures."""
    from distir.passes import parse_sizes, partition

    def show(choice: "Choice", done: int, count: int) -> None:
        if shown:
            shown.stage(f"planning {spell_choice(choice)}", count, done)

    cost, cluster = cost or costs.cost_model(args), costs.cluster(args)
    return partition(
        module,
        cost,
        auto=args.auto,
        memory=args.memory,
        strict=args.strict,
        cluster=cluster,
        size=parse_sizes(args.size),
        progress=show,
        **_schedule(args),
    )


def plan_model(args: argparse.Namespace, progress: "Progress") -> "Plan":
    """The plan for MODEL, with each stage shown as it starts."""
    progress.stage("reading")
    module = load_model(args)
    progress.stage("planning")
    return compile_model(args, module, shown=progress)


def shards(args: argparse.Namespace, plan: "Plan") -> dict[str, str]:
    """Each input's placements, followed by its mesh where that is not --mesh, or else the first input's."""
    layouts = {name: port.layout for name, port in plan.manifest.inputs.items()}
    return _spelled(args, layouts, next((layout.mesh for layout in layouts.values()), None))


def _spelled(args: argparse.Namespace, layouts: dict[str, Layout], usual: Mesh | None) -> dict[str, str]:
    from distir.layout.spelling import parse_mesh, spell_layout

    usual = parse_mesh(args.mesh) if args.mesh else usual
    return {name: spell_layout(layout, usual) for name, layout in layouts.items()}


def shard_options(args: argparse.Namespace, plan: "Plan") -> list[str]:
    """The inputs' layouts, as options that give them again when they are pasted into a shell."""
    layouts = {name: port.layout for name, port in plan.manifest.inputs.items()}
    if plan.choice and plan.choice.stage_count > 1:  # --stages takes annotations on the mesh that it cuts
        from distir.passes.propagate.stages import meshes_in  # type: ignore[import-not-found, unused-ignore]

        whole = plan.choice.mesh or meshes_in(plan.source)[0]
        layouts = {name: replace(layout, mesh=whole) for name, layout in layouts.items()}
    given = _spelled(args, layouts, None)
    if len(given) > _MOST_NAMED:
        from distir.passes import as_globs

        given = as_globs(given, plan.manifest.outputs)
    return [
        f"--shard{'=' if name.startswith('-') else ' '}{shlex.quote(f'{printable(name)}={placements}')}"
        for name, placements in given.items()
    ]
