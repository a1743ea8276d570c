"""The options that set the cost model."""

import argparse
from dataclasses import replace
from typing import TYPE_CHECKING, Any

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
        group.add_argument(option, type=float, metavar="N", help=f"{meaning} ({shown})")
    group.add_argument(
        "--cluster",
        help="a line such as h100,machines=4 or machines=4,devices=8,flops=600e12,memory=80GB,"
        "intra=370e9,inter=45e9; or a file: Paddle's cluster JSON, a device mesh or a mapper",
    )


def cost_model(args: argparse.Namespace) -> CostModel:
    """The cost model that the options give."""
    return CostModel(**_given(args))


def _given(args: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(args, name) for name in _FIGURES if getattr(args, name) is not None}


def measure_job(args: argparse.Namespace, by_default: bool) -> CostModel | None:
    """In an MPI job, measure the machine if the options name it or, `by_default`, name no costs.

    All processes take part, so this must come before anything that can fail in only some. The result is
    the cost model that stands in for the options, if any does.
    """
    from distir.formats.cluster_line import is_local
    from distir.runtime.local import is_in_job, this_machine

    if not is_in_job():
        return None
    if args.cluster and is_local(args.cluster):
        this_machine()
    return this_machine().flat() if by_default and not (args.cluster or _given(args)) else None


def cluster(args: argparse.Namespace) -> "Cluster | None":
    """The cluster of --cluster, if there is one."""
    if not args.cluster:
        return None
    from distir.runtime.local import load_cluster

    found = load_cluster(args.cluster)
    if args.op_seconds == 0 and found.uniform:  # in a cost model, 0 leaves the figure to the cluster
        return replace(found, uniform=replace(found.uniform, op_seconds=None))
    return found


def cluster_files(args: argparse.Namespace) -> list[str]:
    """The file of --cluster, if it names one."""
    if not args.cluster:
        return []
    from distir.formats.cluster import names_file

    return [args.cluster] if names_file(args.cluster) else []
