"""The options that set the cost model."""

import argparse

from distir.planning.cost import CostModel

_FIGURES = {
    "latency": "seconds that each collective costs",
    "bandwidth": "bytes that a rank receives in a second",
    "flops": "operations that a rank does in a second",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("cost model")
    for name, meaning in _FIGURES.items():
        default = getattr(CostModel, name)
        group.add_argument(
            f"--{name}", type=float, default=default, metavar="N", help=f"{meaning} ({default:g})"
        )


def cost_model(args: argparse.Namespace) -> CostModel:
    return CostModel(args.latency, args.bandwidth, args.flops)
