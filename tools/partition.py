"""`distir partition`: writes one program for each rank."""

import argparse
import json
from collections.abc import Callable
from functools import partial
from typing import Any

from distir.errors import DistirError, plural

from . import model
from .progress import progress
from .terminal import show, show_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options of `distir partition`."""
    model.add_arguments(parser)
    parser.add_argument("-o", "--output", required=True, metavar="DIR", help="the folder to write")
    parser.add_argument("--rank", type=int, metavar="N", help="write only this rank's program")
    parser.add_argument(
        "--format",
        choices=("distir", "paddle"),
        default="distir",
        help="whose ops and collectives the ranks get",
    )
    parser.add_argument("--device", choices=("gpu", "cpu"), help="what Paddle runs them on (default: gpu)")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def run(args: argparse.Namespace) -> None:
    """Do what the options of `distir partition` ask."""
    from distir.formats.loading import weights_beside
    from distir.runtime.folder.files import write_folder

    write: Callable[..., None] = write_folder
    if args.format == "paddle":
        from distir.paddle.export import write_paddle_folder

        write = partial(write_paddle_folder, device=args.device or "gpu")
    elif args.device:
        raise DistirError("--device is for --format paddle")
    with progress() as shown:
        plan = model.plan_model(args, shown)
        # The report needs every kind of rank lowered, which one who asks for a single rank has not asked for.
        wants_report = args.json or args.rank is None
        report: dict[str, Any] = plan.report.as_dict() if wants_report else {}
        extra = {}
        if topology := plan.cost.topology:
            from distir.formats.cluster import mapper_bytes
            from distir.planning.topology import Topology

            assert isinstance(topology, Topology)
            report["devices"] = {rank: topology.devices[rank] for rank in plan.ranks}
            extra["mapper.bin"] = mapper_bytes(topology)
        if plan.choice:
            report["options"] = plan.choice.options()
        if args.auto:
            report["shards"] = model.shards(args, plan)
        ranks = None if args.rank is None else [args.rank]
        shown.stage("writing", len(ranks or plan.ranks))
        write(
            plan,
            args.output,
            ranks,
            weights=weights_beside(args.model),
            extra=extra,
            given=model.given_files(args),
            after_rank=shown.advance,
        )
    if args.json:
        show_text(json.dumps(report, indent=1))
        return
    show(f"wrote {len(ranks or plan.ranks):,} of {plural(len(plan.ranks), 'rank')} to {args.output}")
    if wants_report:
        show_text(str(plan.report))
    if plan.choice:
        show(f"chosen options: {model.spell_choice(plan.choice)}")
    if args.auto and not (plan.choice and plan.choice.mesh):  # else they follow from the options
        show("chosen layouts:", *(f"  {option}" for option in model.shard_options(args, plan)))
