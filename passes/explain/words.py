"""The phrases that the terminal and the page share. All are plain text, without control characters."""

from collections.abc import Iterable, Sequence
from pathlib import PurePath
from typing import NamedTuple

from distir import errors
from distir.layout import Layout, Mesh, Partial, Shard
from distir.layout.drawing import describe_mesh, rank_runs
from distir.layout.tensor import DYNAMIC, NOMINAL_EXTENT

from ..plan.report import Load
from .causes import CauseKind
from .explanation import SPLICE, Collective, Explanation, Move, Reason, Sites

LOAD_COLUMNS = ("work", "collectives", "received", "sent", "peak memory", "time")
_LONGEST = 80
_FORCES = {
    CauseKind.INPUT: "input {name} is annotated {layout}",
    CauseKind.OUTPUT: "output {name} is annotated {layout}",
    CauseKind.FETCH: "fetch {name} gives every rank the whole tensor",
    CauseKind.STATE: "input {name} is updated in place, and stays {layout}",
    CauseKind.WRITTEN: "{op} asks for {layout}",
    CauseKind.EXACT: "{op} deals in the ranks' own pieces, as {layout}",
    CauseKind.CONDITION: "every rank must see the condition of {op}",
    CauseKind.NO_RULE: "{op} has no sharding rule, and runs on replicas",
    CauseKind.RULE: "{op} cannot take {earlier}",
    CauseKind.ROWS: "{op} works along that dimension, across the shards",
    CauseKind.PLACED: "{op} is put",
    CauseKind.FREE_INPUT: "distir chose {layout} for input {name}, which has no annotation",
    CauseKind.FREE_OUTPUT: "output {name} cannot be left with {earlier}",
    CauseKind.SEARCH: "the search chose this; no annotation forces it",
}


class Line(NamedTuple):
    """A labelled statement, and where in the source it points."""

    label: str
    text: str
    place: str = ""


def printable(text: str) -> str:
    """A name from a model can hold escape sequences, and be of any length."""
    short = text if len(text) <= _LONGEST else f"{text[: _LONGEST - 23]}...{text[-20:]}"
    return errors.printable(short)


def plural(count: int, noun: str) -> str:
    """A count with its noun, such as "2 ranks"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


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
    listed = ",".join(spans if len(spans) <= 4 else [*spans[:2], "...", spans[-1]])
    return listed if len(spans) <= 4 else f"{listed} ({len(members):,})"


def _mesh(grid: Mesh) -> str:
    return f"mesh [{printable(describe_mesh(grid))}]"


def _axes(grid: Mesh, axes: Iterable[int]) -> str:
    return printable(" and ".join(grid.axis_name(axis) if grid.names else f"axis {axis}" for axis in axes))


def subject(sites: Sites) -> str:
    """An op with the name of its tensor, if it has one."""
    return f"{printable(sites.op)} {printable(sites.name)}".rstrip()


def place(sites: Sites, home: str | None = None) -> str:
    """Lines of the file `home` need no file name. JSON may be all one line, so there a column is added."""
    spots = [
        (at.file, f"{at.line}:{at.column}" if at.file.endswith(".json") else str(at.line))
        for at in sites.locations
    ]
    words, current = [], home
    for file, line in spots if len(spots) <= 3 else [*spots[:2], spots[-1]]:
        words.append(line if file == current else f"{printable(PurePath(file).name)}:{line}")
        current = file
    lead = f"line{'s' * (len(spots) > 1)} " if spots and spots[0][0] == home else ""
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
    named = f"{len(meshes)} meshes" if meshes[1:] else _mesh(meshes[0])
    return f"{plural(len(explanation.plan.ranks), 'rank')} on {named}, {plural(count, 'collective')}"


def communicating(explanation: Explanation) -> float:
    """The seconds that the busiest rank spends in collectives."""
    return sum(collective.busiest.seconds for collective in explanation.collectives)


def share(seconds: float, explanation: Explanation) -> float:
    """The fraction of the plan's time that some seconds are."""
    return seconds / (explanation.plan.report.seconds or 1)


def percent(fraction: float) -> str:
    """A fraction in whole percent. Only none at all is "0%"."""
    return "<1%" if 0 < fraction < 0.005 else f"{fraction:.0%}"


def heading(collective: Collective) -> str:
    """A collective's kind, and where it travels."""
    grid = collective.mesh
    if grid != collective.target_mesh:
        return f"{collective.kind} from ranks {ranks(grid.ids)} to {ranks(collective.target_mesh.ids)}"
    return f"{collective.kind} over {_axes(grid, collective.axes)}".removesuffix(" over ")


def remarks(collective: Collective, explanation: Explanation) -> list[str]:
    """What else there is to say of a collective, as short phrases."""
    found, dearest, busiest = [], collective.dearest, collective.busiest
    if collective.kind == SPLICE:
        found.append("each rank receives just the rows that it lacks")
    if collective.fused:
        tensors = plural(sum(move.times for move in collective.moves), "tensor")
        found.append(f"fused: {tensors} travel in {plural(collective.times, 'collective')}")
    if collective.mesh not in explanation.meshes:
        found.append(f"with the ranks arranged as {_mesh(collective.mesh)}")
    elif collective.mesh == collective.target_mesh and len(explanation.meshes) > 1:
        found.append(f"among ranks {ranks(collective.mesh.ids)}")
    if any(DYNAMIC in move.tensor.shape for move in collective.moves):
        found.append(f"a dynamic extent counts as {NOMINAL_EXTENT}")
    if not busiest.collectives:
        found.append("the busiest rank takes no part")
    elif busiest.received_bytes != dearest.received_bytes:
        found.append(f"the busiest rank receives {size(busiest.received_bytes)}")
    return found


def change(before: Layout, after: Layout) -> str:
    """A change of layout."""
    return f"[{before}] -> [{after}]"


def origin(move: Move, explanation: Explanation) -> str:
    """Where a moved tensor comes from."""
    return f"from {subject(move.maker)} ({place(move.maker, source_file(explanation))})".removesuffix(" ()")


def story(move: Move, explanation: Explanation) -> list[Line]:
    """Where a tensor comes from, who needs it, and why it lies as it does on either side."""
    home = source_file(explanation)
    lines = [
        Line("made by", subject(move.maker), place(move.maker, home)),
        Line("needed by", subject(move.user), place(move.user, home)),
    ]
    if move.within:
        lines.append(Line("inside", f"{subject(move.within)}, counted once", place(move.within, home)))
    if move.step[1:] != (move.before, move.after):
        elsewhere = f" on ranks {ranks(move.after.mesh.ids)}" * (move.before.mesh != move.after.mesh)
        lines.append(Line("a step of", change(move.before, move.after) + elsewhere))
    for reason in move.reasons:
        lines += _reason(reason, move, home)
    return lines


def _reason(reason: Reason, move: Move, home: str | None) -> list[Line]:
    layout = move.before if reason.side == "before" else move.after
    earlier = [move.before.placements[axis] for axis in reason.axes]
    cause = _FORCES[reason.force].format(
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
    label, is_chosen, at = f"why {reason.side}", reason.force is CauseKind.SEARCH, place(reason.site, home)
    if reason.side == "here":
        return [Line(label, "the search chose to move it now rather than later" if is_chosen else cause, at)]
    if not reason.axes:
        cause = "nothing places it, so it follows its neighbours" if is_chosen else f"{cause} there"
        return [Line(label, f"on ranks {ranks(layout.mesh.ids)}: {cause}", at)]
    state = ", ".join(f"{layout.placements[axis]} on {_axes(layout.mesh, [axis])}" for axis in reason.axes)
    if not reason.through:
        return [Line(label, f"{state}: {cause}", at)]
    op, op_at = subject(reason.through), place(reason.through, home)
    if is_chosen:
        return [Line(label, f"{state}: the search chose a split of {op} that needs it whole", op_at)]
    return [Line(label, f"{state}: {op} needs it whole", op_at), Line("", f"because {cause}", at)]
