"""Turns the nearest causes of like reshards into reasons, keeping only those that a new search confirms."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from distir.errors import Location
from distir.layout import Layout

from ..names import glob
from .causes import CauseKind, Causes, Site
from .sightings import Sighting, Why
from .trials import Alternative, Change, Trials

_FACTS = {CauseKind.RULE, CauseKind.ROWS, CauseKind.STAGE, CauseKind.SEARCH}
"""The causes that blame no layout elsewhere, and so need no trial."""


class Sites(NamedTuple):
    """One op in every layer that has it. `name` has a star for each number that varies."""

    op: str
    name: str
    locations: tuple[Location, ...]

    @classmethod
    def of(cls, sites: Sequence[Site]) -> "Sites":
        locations = sorted({site.location for site in sites if site.location})
        return cls(sites[0].op, glob(site.name for site in sites), tuple(locations))


class Verdict(Enum):
    """What is known of a reason."""

    HOLDS = auto()
    """Without it, the collective changes."""
    SHARED = auto()
    """The collective changes only if all else that splits tensors along the axis goes too."""
    UNTESTED = auto()


class Reason(NamedTuple):
    """Why a tensor lies as it does "before" or "after" a reshard: along `axes`, or with none, on its mesh.

    The op at `site` fixes `layout`. `through` is an op that therefore needs the tensor whole. The side "here"
    says why the reshard does not come later. Where the search chose, `site` is an input whose annotation
    agrees, but makes no difference.
    """

    side: str
    axes: tuple[int, ...]
    kind: CauseKind
    site: Sites
    layout: Layout | None = None
    through: Sites | None = None
    verdict: Verdict = Verdict.HOLDS


class Judge:
    """Gives the reasons of like sightings. Trials are limited, so the dearest should be asked for first."""

    def __init__(self, causes: Causes, trials: Trials) -> None:
        self._causes, self._trials = causes, trials

    def reasons(self, alike: Sequence[Sighting]) -> tuple[Reason, ...]:
        """One reason for each side, and for each axis that has its own."""
        axes_of: dict[Reason, tuple[int, ...]] = {}
        for whys in zip(*(sighting.whys for sighting in alike)):
            reason = self._judged(whys, _changes(alike, whys[0].axes))
            is_said = any(r.kind is CauseKind.SEARCH and r.side == "after" for r in axes_of)
            if not (reason.side == "here" and reason.kind is CauseKind.SEARCH and is_said):
                key = reason._replace(axes=())
                axes_of[key] = axes_of.get(key, ()) + reason.axes
        return tuple(reason._replace(axes=axes) for reason, axes in axes_of.items())

    def alternative(self, alike: Sequence[Sighting], reasons: Sequence[Reason]) -> Alternative | None:
        """What it would cost to do without a change that the search chose."""
        for reason in reasons:
            if reason.kind is CauseKind.SEARCH and reason.side != "here" and reason.axes:
                changes = _changes(alike, reason.axes)
                if changes and (found := self._trials.alternative(changes, reason.side == "after")):
                    return found
        return None

    def _judged(self, whys: Sequence[Why], changes: Sequence[Change]) -> Reason:
        side, axes, cause, _ = whys[0]
        through = Sites.of([why.cause.through for why in whys]) if cause.through.op else None
        reason = Reason(
            side, axes, cause.kind, Sites.of([why.cause.site for why in whys]), cause.layout, through
        )
        if cause.kind in _FACTS or all(why.is_direct for why in whys):
            return reason
        if not axes or cause.kind is CauseKind.FREE_OUTPUT:
            return reason._replace(verdict=Verdict.UNTESTED)
        bound = [why.cause.value.source for why in whys if why.cause.value and why.cause.value.source]
        verdict, removes = Verdict.HOLDS, self._trials.lifting_removes(bound, changes)
        is_split = side == "before" or through
        if removes is False and is_split:
            verdict, removes = (
                Verdict.SHARED,
                self._trials.lifting_removes(self._causes.splitting(axes[0]), changes),
            )
        if removes is False:
            is_near = side == "before" and cause.kind is CauseKind.INPUT
            return Reason(
                side, axes, CauseKind.SEARCH, reason.site if is_near else Sites("", "", ()), None, through
            )
        return reason._replace(verdict=verdict if removes else Verdict.UNTESTED)


def _changes(alike: Sequence[Sighting], axes: Sequence[int]) -> list[Change]:
    return list({each.changes[axis]: None for each in alike for axis in axes[:1] if axis in each.changes})
