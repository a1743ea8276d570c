"""`distir explain`: why each collective is there."""

import argparse
import sys

from distir.errors import printable
from distir.support import paused_gc, whole_file

from . import model
from .progress import progress
from .terminal import show_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options of `distir explain`."""
    model.add_arguments(parser)
    parser.add_argument("--html", metavar="OUT", help="write one self-contained page instead")
    parser.add_argument("--all", action="store_true", help="print the cheap collectives and quick ranks too")


@paused_gc()
def run(args: argparse.Namespace) -> None:
    """Do what the options of `distir explain` ask."""
    from distir.passes import Explained

    if args.html is not None:
        model.check_output(args, args.html)
    with progress() as shown:
        plan = model.plan_model(args, shown)
        shown.stage("explaining")
        explanation = Explained(plan, everything=args.all)
        if args.html:
            with whole_file(args.html) as file:
                file.write(explanation.html().encode())
    if args.html:
        print(printable(f"wrote {args.html}"), file=sys.stderr)
    elif sys.stdout.isatty():
        from rich.console import Console

        Console().print(explanation)
    else:
        show_text(str(explanation))
