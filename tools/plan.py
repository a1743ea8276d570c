"""distir plan: the steps and the cost of one change of layout."""

import argparse
import json
import math
from dataclasses import replace
from typing import Any

from distir.errors import LayoutError
from distir.layout import Layout, Shape, Tensor
from distir.layout.drawing import describe_mesh, layout_text
from distir.layout.spelling import parse_layout, parse_mesh
from distir.layout.tensor import DYNAMIC, ITEM_SIZES, NOMINAL_EXTENT, nominal, parse_shape
from distir.limits import MAX_TENSOR_DIMS
from distir.planning.cluster import Cluster
from distir.planning.cost import CostModel
from distir.planning.mapping import map_ranks, volumes_of
from distir.planning.reshard import ReshardPlan, Step, plan_reshard
from distir.planning.topology import Topology
from distir.planning.traffic import least_received, peak_bytes, step_traffic, total_traffic

from . import costs
from .terminal import show_text

_MAX_ELEMENTS = 1 << 42
"""What one rank sends to all others must fit in 64 bits."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options of `distir plan`."""
    dtypes = [name for name, size in ITEM_SIZES.items() if size]
    parser.add_argument("--shape", required=True, help="8x12; ? for a dynamic extent; '' for a scalar")
    parser.add_argument(
        "--dtype", default="float32", choices=dtypes, metavar="DTYPE", help="float32 by default"
    )
    parser.add_argument("--mesh", required=True, help="dp=2,tp=4 or 2x4; with ids, 2x2:4-7 or [[4,5],[6,7]]")
    parser.add_argument("--to-mesh", metavar="MESH", help="the mesh afterwards, if it is another")
    parser.add_argument(
        "--from", dest="source", required=True, metavar="PLACEMENTS", help="such as 'S[0], P'"
    )
    parser.add_argument("--to", dest="target", required=True, metavar="PLACEMENTS", help="such as 'R, S[1]'")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    costs.add_arguments(parser)


def run(args: argparse.Namespace) -> None:
    """Do what the options of `distir plan` ask."""
    tensor, mesh = Tensor(_shape(args.shape), args.dtype), parse_mesh(args.mesh)
    source = parse_layout(args.source, mesh, tensor.ndim)
    target = parse_layout(
        args.target, mesh if args.to_mesh is None else parse_mesh(args.to_mesh), tensor.ndim
    )
    cost, placed = costs.cost_model(args), {}
    if cluster := costs.cluster(args):
        cost = cluster.cost(cost)
        topology = _topology(cluster, tensor, source, target, cost)
        cost = replace(cost, topology=topology)
        placed["devices"] = {rank: topology.devices.get(rank) for rank in _ranks(source, target)}
    figures = _figures(tensor, source, target, plan_reshard(tensor, source, target, cost)) | placed
    show_text(json.dumps(figures, indent=2) if args.json else _text(tensor, source, target, figures))


def _ranks(source: Layout, target: Layout) -> list[int]:
    return sorted({*source.mesh.ids, *target.mesh.ids})


def _topology(cluster: Cluster, tensor: Tensor, source: Layout, target: Layout, cost: CostModel) -> Topology:
    """Without a mapper, a first plan on uniform links shows which ranks talk most."""
    if cluster.mapping:
        return Topology(cluster, cluster.mapping, cost)
    loads = volumes_of([(step, tensor)] for step in plan_reshard(tensor, source, target, cost).steps)
    return map_ranks(cluster, _ranks(source, target), loads, 0, cost)


def _shape(text: str) -> Shape:
    shape = parse_shape(text)
    if len(shape) > MAX_TENSOR_DIMS or math.prod(filter(None, nominal(shape))) > _MAX_ELEMENTS:
        raise LayoutError(f"a tensor has at most {MAX_TENSOR_DIMS} dimensions and 2**42 elements")
    return shape


def _end(layout: Layout) -> dict[str, str]:
    return {"placements": str(layout), "mesh": describe_mesh(layout.mesh)}


def _figures(tensor: Tensor, source: Layout, target: Layout, plan: ReshardPlan) -> dict[str, Any]:
    """Each figure is the highest of any rank."""

    def describe(step: Step) -> dict[str, Any]:
        traffic = step_traffic(step, tensor)
        moved = {"received_bytes": int(traffic.received.max()), "sent_bytes": int(traffic.sent.max())}
        return {"kind": step.kind, **_end(step.target), **moved}

    total = total_traffic(plan.steps, tensor)
    return {
        "shape": tensor.shape,
        "dtype": tensor.dtype,
        "from": _end(source),
        "to": _end(target),
        "steps": list(map(describe, plan.steps)),
        "collectives": plan.collectives,
        "received_bytes": int(total.received.max(initial=0)),
        "sent_bytes": int(total.sent.max(initial=0)),
        "lower_bound_bytes": least_received(tensor, source, target),
        "peak_bytes": peak_bytes(tensor, source, plan.steps),
        "seconds": plan.seconds,
    }


def _text(tensor: Tensor, source: Layout, target: Layout, figures: dict[str, Any]) -> str:
    lines, mesh = [], figures["from"]["mesh"]
    for number, step in enumerate(figures["steps"], 1):
        where = f" on {step['mesh']}" if step["mesh"] != mesh else ""
        moved = f": receives {step['received_bytes']:,} bytes" if step["received_bytes"] else ""
        lines.append(f"{number}. {step['kind']} to {step['placements']}{where}{moved}")
        mesh = step["mesh"]
    bound = figures["lower_bound_bytes"]
    lines = [
        *(lines or ["no steps"]),
        "",
        "at most, on one rank:"
        + (f" (a dynamic extent counts as {NOMINAL_EXTENT})" if DYNAMIC in tensor.shape else ""),
        f"  collectives  {figures['collectives']}",
        f"  received     {figures['received_bytes']:,} bytes",
        f"  lower bound  {'not known with a pending reduction' if bound is None else f'{bound:,} bytes'}",
        f"  sent         {figures['sent_bytes']:,} bytes",
        f"  peak         {figures['peak_bytes']:,} bytes",
        f"  modelled     {figures['seconds']:.3g} s",
    ]
    if devices := figures.get("devices"):
        lines += ["", f"devices, in rank order: {', '.join(map(str, devices.values()))}"]
    for when, layout in (("before", source), ("after", target)):
        terms = "; ranks along a P axis hold terms of their block" if layout.pending else ""
        lines += [
            "",
            f"{when}: {layout} on {describe_mesh(layout.mesh)}{terms}",
            layout_text(layout, tensor.shape),
        ]
    return "\n".join(lines)
