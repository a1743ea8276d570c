"""Finds a quick plan whose peak memory is within a bound."""

from collections.abc import Callable, Sequence

from distir.errors import CompileError
from distir.planning.factors import Split
from distir.planning.search import MemoryPrice, Search

from ..plan import Plan

HALVINGS = 3


def fit(
    search: Search, planned: Callable[[Sequence[Split], bool], Plan], unbounded: Plan, memory: int
) -> Plan:
    """The search cannot see the peak, so two things that it can see are tightened until the peak fits.

    A price on every byte suits programs that hold much at once, and a limit on each op's bytes those
    whose peak is at one op. `planned(splits, frugal)` gives up fusion and kept gathers if `frugal`.
    """
    tried: dict[tuple[tuple[Split, ...], bool], Plan] = {}

    def fits(price: MemoryPrice) -> bool:
        splits = tuple(search.solve(price))
        for frugal in (False, True):
            if (splits, frugal) not in tried:
                tried[splits, frugal] = planned(splits, frugal)
            if tried[splits, frugal].report.peak_bytes <= memory:
                return True
        return False

    peak = unbounded.report.peak_bytes
    fair = max(unbounded.report.seconds, 1e-9) / peak
    _tighten(lambda level: fits(MemoryPrice(fair * 2 ** (32 * level - 16))))
    _tighten(lambda level: fits(MemoryPrice(fair * 2**16, peak * 2 ** (-8 * level))))
    plans = [unbounded, *tried.values()]
    if fitting := [plan for plan in plans if plan.report.peak_bytes <= memory]:
        return min(fitting, key=lambda plan: plan.report.seconds)
    least = min(plan.report.peak_bytes for plan in plans)
    raise CompileError(
        f"no plan was found that fits in {memory:,} bytes a rank: "
        f"the least peak found is {least:,} bytes ({least / 1e6:.1f} MB)"
    )


def _tighten(fits: Callable[[float], bool]) -> None:
    """Look between 0 and 1 for the lowest level that fits. The first levels tried are always the same."""
    high = next((level / 8 for level in range(1, 9) if fits(level / 8)), None)
    if high is not None:
        low = high - 1 / 8
        for _ in range(HALVINGS):
            middle = (low + high) / 2
            low, high = (low, middle) if fits(middle) else (middle, high)
