"""An explanation for the terminal. Everything goes in as `Text`, so no name is read as markup."""

from collections.abc import Iterator, Sequence
from io import StringIO

from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from distir.errors import plural

from . import words
from .explanation import Collective, Explanation

MOST = 10
"""How many entries of each list are shown by default."""
_TOLD_IN_FULL = 2
"""How many tensors of a fused collective are given with their reasons. The others get a line each."""
_UNWRAPPED = 1000


def plain(renderable: RenderableType) -> str:
    """A renderable as text without colour, in which no line is wrapped."""
    console = Console(file=StringIO(), width=_UNWRAPPED, color_system=None, force_jupyter=False)
    return "\n".join(
        "".join(segment.text for segment in line).rstrip()
        for line in console.render_lines(renderable, pad=False)
    )


def render(explanation: Explanation, everything: bool) -> Group:
    """An explanation for a terminal. Unless `everything`, it has only the first entries of each list."""
    most = None if everything else MOST
    return Group(
        *_summary(explanation),
        *_collectives(explanation, most),
        *_ranks(explanation, most),
        *_memory(explanation, most),
        *_fallbacks(explanation),
        *_key(explanation),
    )


def _section(name: str) -> list[Text]:
    return [Text(), Text(name, "bold underline")]


def _indented(renderable: RenderableType, columns: int = 3) -> Padding:
    return Padding(renderable, (0, 0, 0, columns), expand=False)


def _times(count: int) -> str:
    return f", {count:,} times" if count > 1 else ""


def _left_out(what: str) -> Text:
    return Text(f"... and {what}; --all lists them", "italic")


def _summary(explanation: Explanation) -> Iterator[Text]:
    report, rank = explanation.plan.report, explanation.busiest_rank
    spent = words.spending(explanation.history.of(rank), explanation)
    yield Text.assemble((words.title(explanation), "bold"), f": {words.overview(explanation)}")
    if schedule := words.schedule(explanation):
        yield Text(schedule)
    yield Text.assemble(
        f"busiest rank ({rank}): ",
        (words.duration(report.seconds), "bold"),
        f" modelled, {spent}; ",
        f"{plural(report.collectives, 'collective')}, receiving {words.size(report.received_bytes)}",
    )


def _collectives(explanation: Explanation, most: int | None) -> Iterator[RenderableType]:
    collectives = explanation.collectives
    if collectives:
        yield from _section("Collectives, the longest first")
    for number, collective in enumerate(collectives[:most], 1):
        if number > 1:
            yield Text()
        yield from _collective(number, collective, explanation, most)
    if rest := collectives[most or len(collectives) :]:
        count = sum(each.times for each in rest)
        time = words.duration(sum(each.busiest.seconds for each in rest))
        yield Text()
        yield _left_out(f"{plural(count, 'more collective')}, which take the busiest rank {time}")


def _collective(
    number: int, collective: Collective, explanation: Explanation, most: int | None
) -> Iterator[RenderableType]:
    share, moves = collective.dearest, collective.moves
    yield Text.assemble(
        f"{number}. ",
        (words.heading(collective), "bold cyan"),
        (_times(collective.times), "bold"),
        f": {words.size(share.received_bytes)} a rank, ",
        (words.duration(share.seconds), "bold yellow"),
        f" ({words.percent(words.share(share.seconds, explanation))})",
    )
    yield _indented(Text(words.remarks(collective, explanation), "magenta"))
    for at, move in enumerate(moves[:most]):
        part = f"{_times(move.times)}: {words.size(move.received_bytes)}" if collective.fused else ""
        is_brief = most and at >= _TOLD_IN_FULL
        part += f", {words.tensor(move, explanation)}" if is_brief else ""
        yield _indented(Text.assemble(f"{move.tensor} ", (words.change(*move.step[1:]), "green"), part))
        if not is_brief:
            yield _indented(_lines(words.story(move, explanation)), 5)
    if rest := moves[most or len(moves) :]:
        count, size = sum(move.times for move in rest), sum(move.received_bytes for move in rest)
        yield _indented(_left_out(f"{plural(count, 'more tensor')} of {words.size(size)}"))


def _lines(lines: Sequence[words.Line]) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="dim", no_wrap=True, min_width=10)
    table.add_column(overflow="fold")
    for label, text, place in lines:
        table.add_row(Text(label), Text.assemble(text, (place and f" ({place})", "dim")))
    return table


def _ranks(explanation: Explanation, most: int | None) -> Iterator[RenderableType]:
    yield from _section("Ranks, the last to finish first")
    table = Table(box=None, pad_edge=False, header_style="dim")
    table.add_column("ranks", overflow="fold")
    for name in words.LOAD_COLUMNS:
        table.add_column(name, justify="right", overflow="fold")
    for members, load in explanation.ranks[:most]:
        table.add_row(*map(Text, (words.ranks(members), *words.load(load))))
    yield table
    if rest := explanation.ranks[most or len(explanation.ranks) :]:
        count, peak = sum(len(members) for members, _ in rest), max(load.peak_bytes for _, load in rest)
        yield _left_out(f"{plural(count, 'more rank')}, with peaks up to {words.size(peak)}")


def _memory(explanation: Explanation, most: int | None) -> Iterator[RenderableType]:
    live, home = explanation.live_at_peak, words.source_file(explanation)
    if not live:
        return
    yield from _section(f"Memory at the peak of rank {explanation.fullest_rank}")
    yield Text(f"{words.size(explanation.plan.report.peak_bytes)}: {words.peak(explanation)}")
    table = Table(box=None, pad_edge=False, header_style="dim")
    for name in words.HELD_COLUMNS:
        table.add_column(name, justify="right" if name in ("size", "count") else "left", overflow="fold")
    for held in live[:most]:
        table.add_row(*map(Text, words.held(held, home)))
    yield table
    if rest := live[most or len(live) :]:
        count, size = sum(held.times for held in rest), sum(held.size for held in rest)
        yield _left_out(f"{plural(count, 'more tensor')} of {words.size(size)}")
    if others := words.in_flight(explanation):
        yield Text(others)


def _key(explanation: Explanation) -> Iterator[RenderableType]:
    if explanation.collectives:
        yield from _section("Key")
        yield _lines([words.Line(*each) for each in words.KEY.items()])


def _fallbacks(explanation: Explanation) -> Iterator[Text]:
    if not explanation.fallbacks:
        yield from (Text(), Text("Every op has a sharding rule."))
        return
    yield from _section("Ops without a rule, run on replicas")
    for count, sites in explanation.fallbacks:
        place = words.place(sites, words.source_file(explanation))
        yield Text.assemble((words.subject(sites), "red"), _times(count), (place and f" ({place})", "dim"))
