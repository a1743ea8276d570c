"""The options that set the cost model."""

import argparse
from typing import TYPE_CHECKING

from distir.planning.cost import CostModel

if TYPE_CHECKING:
    from distir.planning.cluster import Cluster

_FIGURES = {
    "latency": "seconds that each collective costs",
    "bandwidth": "bytes that a rank receives in a second",
    "flops": "operations that a rank does in a second",
    "memory_bandwidth": "bytes of its own memory that a rank reads or writes in a second",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options of the cost model."""
    group = parser.add_argument_group("cost model")
    for name, meaning in _FIGURES.items():
        default = getattr(CostModel, name)
        shown = "no limit" if default is None else f"{default:g}"
        option = f"--{name.replace('_', '-')}"
        group.add_argument(option, type=float, default=default, metavar="N", help=f"{meaning} ({shown})")
    group.add_argument("--cluster", metavar="FILE", help="Paddle's cluster JSON, or a device mesh or mapper")


def cost_model(args: argparse.Namespace) -> CostModel:
    """The cost model that the options give."""
    return CostModel(**{name: getattr(args, name) for name in _FIGURES})


def cluster(args: argparse.Namespace) -> "Cluster | None":
    """The cluster of --cluster, if there is one."""
    if not args.cluster:
        return None
    from distir.formats.cluster import load_cluster

    return load_cluster(args.cluster)
