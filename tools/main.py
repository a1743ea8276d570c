"""The `distir` command. Each subcommand is a module with `add_arguments` and `run`, loaded on use."""

import sys
from collections.abc import Sequence
from importlib import import_module

from .exits import compiling, running
from .terminal import Parser

COMMANDS = {
    "partition": "write one program for each rank",
    "run": "run a model, or a partitioned folder",
    "check": "compare all ranks against one device",
    "explain": "say why each collective is there",
    "plan": "plan one change of layout",
    "export": "write dist attributes as Paddle's protobuf",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command that the arguments name, and give its exit status."""
    words = list(sys.argv[1:] if argv is None else argv)
    if words[:1] in (["run"], ["check"]):
        return running("distir", lambda: _dispatch(words), argv is None)
    return compiling("distir", lambda: _dispatch(words), argv is None)


def _dispatch(words: list[str]) -> int:
    parser = Parser(prog="distir", description="A distributed-tensor compiler.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        subparser = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if words[:1] == [name]:
            module = import_module(f".{name}", __package__)
            module.add_arguments(subparser)
            subparser.set_defaults(run=module.run)
    args = parser.parse_args(words)
    return args.run(args) or 0
