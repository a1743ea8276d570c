"""The phrases that the terminal and the page share. All are plain text, without control characters."""

import math
from collections.abc import Iterable, Sequence
from itertools import pairwise
from pathlib import PurePath
from typing import NamedTuple

import numpy as np

from distir import errors
from distir.errors import plural
from distir.graph.nodes import ACCUMULATE, COLLECT, MICRO_BATCH, MICRO_BATCHES, RESHARD, Node, leaves
from distir.layout import Layout, Mesh, Partial, Replicate, Shard
from distir.layout.drawing import rank_runs
from distir.layout.tensor import DYNAMIC, NOMINAL_EXTENT

from ..options import MEMORY, stored_size
from ..plan.report import Load
from ..plan.shortage import what_takes_memory
from .causes import CauseKind
from .explanation import Collective, Explanation, Held, Move
from .history import Track
from .reasons import Reason, Sites, Verdict
from .roles import Part
from .sightings import SPLICE
from .trials import Alternative

LOAD_COLUMNS = ("work", "collectives", "received", "sent", "peak memory", "time")
HELD_COLUMNS = ("size", "count", "tensor", "global type", "made by")
KEY = {
    "[S[0], R]": "a layout, with one placement for each axis of the mesh",
    "S[d]": "split along dimension d",
    "R": "whole on each rank",
    "P": "each rank has a term of a sum that is still pending",
    "@1": "this axis cuts the dimension second",
    "l*_w": "every name with a number in place of the star",
    "near w": "a tensor without a name, called after the last weight on the way to it",
}
_LONGEST = 80
_PARTS = {
    Part.FORWARD: "in the forward pass",
    Part.RECOMPUTED: "for recomputation",
    Part.BACKWARD: "in the backward pass",
    Part.UPDATE: "in the optimizer's step",
}
_LOOP_OPS = {
    MICRO_BATCHES: "the loop over micro-batches",
    MICRO_BATCH: "the cut into micro-batches",
    ACCUMULATE: "the sum over micro-batches",
    COLLECT: "the joining of micro-batches",
}
"""What to call the ops that the schedule adds, which no source line has."""
_GAVE_UP = "the search gave up the split on cost"
_VERDICTS = {
    Verdict.HOLDS: "",
    Verdict.SHARED: "; other splits along this axis lead to it too",
    Verdict.UNTESTED: "; the nearest cause, not tested",
}
_CAUSES = {
    CauseKind.INPUT: "input {name} is annotated {layout}",
    CauseKind.OUTPUT: "output {name} is annotated {layout}",
    CauseKind.FETCH: "fetch {name} gives every rank the whole tensor",
    CauseKind.STATE: "input {name} is updated in place, and stays {layout}",
    CauseKind.WRITTEN: "{op} asks for {layout}",
    CauseKind.EXACT: "{op} works on each rank's own shard, and so fixes {layout}",
    CauseKind.CONDITION: "every rank must see the condition of {op}",
    CauseKind.NO_RULE: "{op} has no sharding rule, and runs on replicas",
    CauseKind.RULE: "{op} cannot take {earlier}",
    CauseKind.ROWS: "{op} works along that dimension, across the shards",
    CauseKind.PLACED: "the program puts {op}",
    CauseKind.STAGE: "it is made on one stage of the pipeline, and needed on another",
    CauseKind.FREE_INPUT: "distir chose {layout} for input {name}, which has no annotation",
    CauseKind.FREE_OUTPUT: "output {name} cannot be left with {earlier}",
    CauseKind.SEARCH: "the search chose this on cost",
}


class Line(NamedTuple):
    """A labelled statement, and where in the source it points."""

    label: str
    text: str
    place: str = ""


def printable(text: str) -> str:
    """A model's name made safe to print: a long one is shortened, and control characters are escaped."""
    short = text if len(text) <= _LONGEST else f"{text[: _LONGEST - 23]}...{text[-20:]}"
    return errors.printable(short)


def _scaled(amount: float, units: Sequence[str]) -> str:
    for unit in units[:-1]:
        if amount < 999.5:
            return f"{amount:.3g} {unit}"
        amount /= 1000
    return f"{amount:.3g} {units[-1]}" if amount < 999.5 else f"{amount:,.0f} {units[-1]}"


def size(count: int) -> str:
    """A number of bytes, in the unit that suits it."""
    return _scaled(count, ("B", "kB", "MB", "GB", "TB", "PB"))


def work(flops: int) -> str:
    """A number of flops, in the unit that suits it."""
    return _scaled(flops, ("flop", "kflop", "Mflop", "Gflop", "Tflop", "Pflop"))


def duration(seconds: float) -> str:
    """A time, in the unit that suits it."""
    return _scaled(seconds * 1e9, ("ns", "us", "ms", "s")) if seconds else "0 s"


def load(figures: Load) -> list[str]:
    """An entry for each of `LOAD_COLUMNS`."""
    sizes = map(size, (figures.received_bytes, figures.sent_bytes, figures.peak_bytes))
    return [work(figures.flops), f"{figures.collectives:,}", *sizes, duration(figures.seconds)]


def ranks(members: Sequence[int]) -> str:
    """Some ranks as runs, such as "0-3,8"."""
    spans = rank_runs(members)
    if len(spans) > 4 and len({later - earlier for earlier, later in pairwise(members)}) == 1:
        return f"{members[0]},{members[1]},...,{members[-1]}"
    listed = ",".join(spans if len(spans) <= 4 else [*spans[:2], "...", spans[-1]])
    return listed if len(spans) <= 4 else f"{listed} ({len(members):,})"


def mesh(grid: Mesh) -> str:
    """A mesh's axes, without its ranks."""
    named = ",".join(f"{name}={n}" for name, n in zip(grid.names or (), grid.shape))
    return f"mesh [{printable(named) or 'x'.join(map(str, grid.shape))}]"


def _axes(grid: Mesh, axes: Iterable[int]) -> str:
    return printable(" and ".join(grid.axis_name(axis) if grid.names else f"axis {axis}" for axis in axes))


def subject(sites: Sites) -> str:
    """An op with the name of its tensor, if it has one."""
    if sites.op in _LOOP_OPS:
        return _LOOP_OPS[sites.op]
    return f"{printable(sites.op)} {printable(sites.name)}".rstrip()


def place(sites: Sites, home: str | None = None) -> str:
    """Where some ops are, such as "lines 3, 9". A file other than `home` is named.

    JSON may be all one line, so there the column is added.
    """
    spots = [
        (at.file, f"{at.line}:{at.column}" if at.file.endswith(".json") else str(at.line))
        for at in sites.locations
    ]
    words, current = [], home
    for file, line in spots if len(spots) <= 3 else [*spots[:2], spots[-1]]:
        words.append(line if file == current else f"{printable(PurePath(file).name)}:{line}")
        current = file
    noun = "lines " if len(spots) > 1 else "line "
    lead = noun if spots and spots[0][0] == home else ""
    return lead + (", ".join(words) if len(spots) <= 3 else f"{words[0]}, {words[1]} ... {words[2]}")


def excerpt(sites: Sites) -> str:
    """The start of the first source line, up to its attributes."""
    text = sites.locations[0].text if sites.locations else ""
    return printable(text.partition(" {")[0].strip())


def source_file(explanation: Explanation) -> str | None:
    """The file that the program was read from, if that is known."""
    return next((node.location.file for node in explanation.plan.source.nodes if node.location), None)


def title(explanation: Explanation) -> str:
    """What an explanation is headed with."""
    return printable(source_file(explanation) or "program")


def overview(explanation: Explanation) -> str:
    """One line on the plan as a whole."""
    meshes, count = explanation.meshes, sum(collective.times for collective in explanation.collectives)
    named = mesh(meshes[0])
    if len(meshes) > 1:
        is_alike = all(mesh(each) == named for each in meshes)
        named = f"{len(meshes)} copies of {named}" if is_alike else f"{len(meshes)} meshes"
    return f"{plural(len(explanation.plan.ranks), 'rank')} on {named}, {plural(count, 'collective')}"


def schedule(explanation: Explanation) -> str:
    """The stages and micro-batches, if the plan has either."""
    choice = explanation.plan.choice
    trips = sum(phase.trips or 0 for phase in explanation.plan.timeline.phases)
    said = [f"{trips:,} micro-batches"] if trips else []
    if choice and choice.stage_count > 1:
        said = [f"{choice.stage_count} stages", *said, f"schedule {choice.schedule}"]
    return ", ".join(said)


def spending(track: Track, explanation: Explanation) -> str:
    """The shares of the plan's time in which some ranks work, wait for collectives, and are idle."""
    work = share(track.lane.work_seconds, explanation)
    waiting = share(track.lane.traffic_seconds, explanation)
    said, idle = f"{percent(work)} working, {percent(waiting)} waiting", round(1 - work - waiting, 9)
    return f"{said}, {percent(idle)} idle" if idle > 0 and explanation.plan.report.seconds else said


def runs_on(node: Node) -> str:
    """The ranks of a node, or the two sets between which it sends."""
    values = leaves([*node.operands, *node.results] if node.name == RESHARD else node.results)
    meshes = [value.layout.mesh for value in values if value.layout] or leaves([node.mesh])
    return " to ".join(dict.fromkeys(ranks(each.ids) for each in meshes))


def in_flight(explanation: Explanation) -> str:
    """A sentence on what the peak has beyond the tensors that are listed, if anything."""
    rest = explanation.plan.report.peak_bytes - sum(each.size for each in explanation.live_at_peak)
    if rest <= 0:
        return ""
    return f"Another {size(rest)} is held by other micro-batches, or inside a branch or loop."


def peak(explanation: Explanation) -> str:
    """What the fullest rank holds at its peak, by kind."""
    return what_takes_memory(explanation.plan.timeline).partition(";")[0]


def held(each: Held, home: str | None) -> list[str]:
    """Like tensors at the peak: their bytes, their number, their name, their type and their maker."""
    typed = f"{each.tensor} [{each.layout}]" if each.layout else str(each.tensor)
    op = subject(each.maker._replace(name=""))
    maker = f"{op} ({place(each.maker, home)})".removesuffix(" ()")
    return [size(each.size), f"{each.times:,}", subject(each.name), typed, maker]


def share(seconds: float, explanation: Explanation) -> float:
    """The fraction of the plan's time that some seconds are."""
    return seconds / (explanation.plan.report.seconds or 1)


def percent(fraction: float) -> str:
    """A fraction in whole percent. Only none at all is "0%", and only all is "100%"."""
    if 0 < fraction < 0.005:
        return "<1%"
    return ">99%" if 0.995 <= round(fraction, 9) < 1 else f"{fraction:.0%}"


def heading(collective: Collective) -> str:
    """A collective's kind, and where it travels."""
    grid = collective.mesh
    if grid != collective.target_mesh and collective.routes[1:]:
        return f"{collective.kind} between meshes"
    if grid != collective.target_mesh:
        return f"{collective.kind} from ranks {ranks(grid.ids)} to {ranks(collective.target_mesh.ids)}"
    # A step may see the ranks in another arrangement, as when it keeps within each machine.
    move = collective.moves[0]
    group = move.route.groups()[0]
    for own in move.before.mesh, move.after.mesh:
        places = np.argwhere(np.isin(own.grid, group))
        if own != move.route.mesh and len(places) == len(group) > 1:
            axes = np.flatnonzero(np.ptp(places, axis=0)).tolist()
            over = "over part of" if own.parts(axes) > len(group) else "over"
            return f"{collective.kind} {over} {_axes(own, axes)}"
        if own == move.route.mesh:
            break
    return f"{collective.kind} over {_axes(grid, collective.axes)}".removesuffix(" over ")


def _groups(collective: Collective) -> str:
    """Which ranks meet in a collective."""
    routes = collective.routes
    if routes[0].target:
        return _listed(
            [f"{ranks(each.mesh.ids)} to {ranks(each.target.ids)}" for each in routes if each.target], "; "
        )
    rows = [row for route in routes for row in route.groups()]
    shown = [f"{{{ranks(row.tolist())}}}" for row in (rows if len(rows) <= 4 else [*rows[:4], rows[-1]])]
    return f"{plural(len(rows), 'group')} of {len(rows[0]):,}: {_listed(shown, ' ')}"


def _listed(items: Sequence[str], between: str) -> str:
    return between.join(items if len(items) <= 4 else [*items[:2], "...", items[-1]])


def remarks(collective: Collective, explanation: Explanation) -> str:
    """A collective's groups, and what else there is to say of it."""
    found, dearest, busiest = [_groups(collective)], collective.dearest, collective.busiest
    if collective.kind == SPLICE:
        found.append("each rank receives just the rows that it lacks")
    if collective.fused:
        tensors = plural(sum(move.times for move in collective.moves), "tensor")
        found.append(f"fused: {tensors} travel in {plural(collective.times, 'collective')}")
    if collective.mesh not in explanation.meshes:
        found.append(f"with the ranks arranged as {mesh(collective.mesh)}")
    if collective.routes[1:] and collective.mesh == collective.target_mesh:
        found.append(f"counted over {len(collective.routes)} meshes")
    if any(DYNAMIC in move.tensor.shape for move in collective.moves):
        found.append(f"a dynamic extent counts as {NOMINAL_EXTENT}")
    if not busiest.collectives:
        found.append("the busiest rank takes no part")
    elif busiest.received_bytes != dearest.received_bytes:
        found.append(f"the busiest rank receives {size(busiest.received_bytes)}")
    if busiest.collectives and explanation.plan.cost.overlap and collective.mesh == collective.target_mesh:
        waits = explanation.history.of(explanation.busiest_rank).waits
        found.append(
            f"the busiest rank waits {duration(sum(waits.get(node, 0) for node in collective.nodes))} for it"
        )
    return "; ".join(found)


def change(before: Layout, after: Layout) -> str:
    """A change of layout."""
    return f"[{before}] -> [{after}]"


def tensor(move: Move, explanation: Explanation) -> str:
    """What a moved tensor is, and when it moves."""
    said = [subject(move.name)]
    if explanation.roles.is_training:
        said.append(_PARTS[move.part])
    if move.trips > 1:
        said.append(f"for each of {move.trips:,} micro-batches")
    return ", ".join(said)


def story(move: Move, explanation: Explanation) -> list[Line]:
    """Where a tensor comes from, who needs it, and why it lies as it does on either side."""
    home = source_file(explanation)
    lines = [
        Line("made by", subject(move.maker), place(move.maker, home)),
        Line("needed by", subject(move.user), place(move.user, home)),
        Line("tensor", tensor(move, explanation)),
    ]
    if move.within:
        lines.append(Line("inside", f"{subject(move.within)}, counted once", place(move.within, home)))
    if move.step[1:] != (move.before, move.after):
        elsewhere = f" on ranks {ranks(move.after.mesh.ids)}" if move.before.mesh != move.after.mesh else ""
        lines.append(Line("a step of", change(move.before, move.after) + elsewhere))
    for reason in move.reasons:
        lines += _reason(reason, move, home)
    if move.alternative:
        lines.append(Line("instead", _alternative(move.alternative, move.before.mesh, explanation)))
    return list(dict.fromkeys(lines))


def _alternative(other: Alternative, grid: Mesh, explanation: Explanation) -> str:
    plan, report = explanation.plan, other.report
    verb = "reducing" if other.is_reduction else "gathering"
    avoided = f"{verb} {other.tensors} over {_axes(grid, [other.axis])}"
    others, own = duration(report.seconds), duration(plan.report.seconds)
    takes = "about as long" if others == own else f"{others} against {own}"
    said = f"a plan that avoids {avoided} takes {takes}, with {plural(report.collectives, 'collective')}"
    if report.peak_bytes > (stored_size(plan.propagated, MEMORY) or math.inf):
        return f"{said}, but its peak of {size(report.peak_bytes)} does not fit"
    is_quicker = report.seconds < plan.report.seconds * 0.99
    return f"{said}; the search missed it, since it cannot foresee fusion or overlap" if is_quicker else said


def _reason(reason: Reason, move: Move, home: str | None) -> list[Line]:
    layout = move.before if reason.side == "before" else move.after
    earlier = [move.before.placements[axis] for axis in reason.axes]
    cause = _CAUSES[reason.kind].format(
        op=printable(reason.site.op),
        name=printable(reason.site.name),
        layout=f"[{reason.layout}]",
        earlier=" or ".join(
            dict.fromkeys(
                [f"dimension {p.dim} split this way" for p in earlier if isinstance(p, Shard)]
                + [f"a pending {p.reduction}" for p in earlier if isinstance(p, Partial)]
            )
        ),
    )
    label, is_chosen, at = f"why {reason.side}", reason.kind is CauseKind.SEARCH, place(reason.site, home)
    if reason.side == "here":
        return [Line(label, "the search chose to move it now rather than later" if is_chosen else cause, at)]
    if reason.kind is CauseKind.STAGE:
        return [Line("why", cause)]
    if not reason.axes:
        cause = "nothing places it, so it follows its neighbours" if is_chosen else f"{cause} there"
        return [Line(label, f"on ranks {ranks(layout.mesh.ids)}: {cause}", at)]
    now = [layout.placements[axis] for axis in reason.axes]
    state = ", ".join(f"{each} on {_axes(layout.mesh, [axis])}" for each, axis in zip(now, reason.axes))
    is_gathered = all(isinstance(a, Shard) and isinstance(b, Replicate) for a, b in zip(earlier, now))
    cause = _GAVE_UP if is_chosen and is_gathered else cause + _VERDICTS[reason.verdict]
    if is_chosen and reason.site.op:
        cause += f", and would do so even without the annotation of input {printable(reason.site.name)}"
    if not reason.through:
        return [Line(label, f"{state}: {cause}", at)]
    op, op_at = subject(reason.through), place(reason.through, home)
    if is_chosen:
        return [Line(label, f"{state}: the search chose a split of {op} that needs it whole", op_at)]
    return [Line(label, f"{state}: {op} needs it whole", op_at), Line("", f"because {cause}", at)]
