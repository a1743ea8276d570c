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
    "op_seconds": "seconds that each op costs, however small",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options of the cost model."""
    group = parser.add_argument_group("cost model")
    for name, meaning in _FIGURES.items():
        default = getattr(CostModel, name)
        shown = "no limit" if default is None else f"{default:g}"
        option = f"--{name.replace('_', '-')}"
        group.add_argument(option, type=float, default=default, metavar="N", help=f"{meaning} ({shown})")
    group.add_argument(
        "--cluster",
        help="a line such as h100,machines=4 or machines=4,devices=8,flops=600e12,memory=80GB,"
        "intra=370e9,inter=45e9; or a file: Paddle's cluster JSON, a device mesh or a mapper",
    )


def cost_model(args: argparse.Namespace) -> CostModel:
    """The cost model that the options give."""
    return CostModel(**{name: getattr(args, name) for name in _FIGURES})


def cluster(args: argparse.Namespace) -> "Cluster | None":
    """The cluster of --cluster, if there is one."""
    if not args.cluster:
        return None
    from distir.formats.cluster import load_cluster

    return load_cluster(args.cluster)


def cluster_files(args: argparse.Namespace) -> list[str]:
    """The file of --cluster, if it names one."""
    if not args.cluster:
        return []
    from distir.formats.cluster import names_file

    return [args.cluster] if names_file(args.cluster) else []
