"""`distir explain`: why each collective is there."""

import argparse
import sys
from pathlib import Path

from distir.errors import DistirError, printable
from distir.support import paused_gc, whole_file

from . import model
from .progress import progress
from .terminal import show_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options of `distir explain`."""
    model.add_arguments(parser)
    parser.add_argument("--html", metavar="OUT", help="write one self-contained page instead")
    parser.add_argument("--trace", metavar="OUT", help="write the timeline for Perfetto instead, as JSON")
    parser.add_argument("--all", action="store_true", help="print the cheap collectives and quick ranks too")


@paused_gc()
def run(args: argparse.Namespace) -> None:
    """Do what the options of `distir explain` ask."""
    from distir.passes import Explained

    asked = (args.html, Explained.html), (args.trace, Explained.trace)
    files = [(path, render) for path, render in asked if path is not None]
    for path, _ in files:
        model.check_output(args, path)
    if len({Path(path).resolve() for path, _ in files}) < len(files):
        raise DistirError(f"{args.trace}: --html and --trace need a file each")
    with progress() as shown:
        plan = model.plan_model(args, shown)
        shown.stage("explaining")
        explanation = Explained(plan, everything=args.all)
        texts = {path: render(explanation) for path, render in files}
        plain = None if files else str(explanation)  # the trials run now, under the display of progress
    for path, text in texts.items():
        with whole_file(path) as file:
            file.write(text.encode())
        print(printable(f"wrote {path}"), file=sys.stderr)
    if plain is None:
        return
    if sys.stdout.isatty():
        from rich.console import Console

        Console().print(explanation)
    else:
        show_text(plain)
