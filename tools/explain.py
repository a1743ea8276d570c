"""`distir explain`: why each collective is there."""

import argparse
import sys
from pathlib import Path

from distir.errors import FormatError
from distir.support import paused_gc, whole_file

from . import model
from .progress import progress


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model.add_arguments(parser)
    parser.add_argument("--html", metavar="OUT", type=Path, help="write one self-contained page instead")
    parser.add_argument("--all", action="store_true", help="print the cheap collectives and quick ranks too")


@paused_gc()
def run(args: argparse.Namespace) -> None:
    from .explained import explain

    read = [Path(name) for name in (args.model, args.cluster) if name]
    if args.html and args.html.exists() and any(path.exists() and path.samefile(args.html) for path in read):
        raise FormatError(f"{args.html}: the page would overwrite an input")
    with progress() as shown:
        plan = model.plan_model(args, shown)
        shown.stage("explaining")
        explanation = explain(plan, everything=args.all)
        if args.html:
            with whole_file(args.html) as scratch:
                scratch.write_text(explanation.html(), "utf-8")
    if args.html:
        print(f"wrote {args.html}", file=sys.stderr)
    elif sys.stdout.isatty():
        from rich.console import Console

        Console().print(explanation)
    else:
        print(explanation)
