"""dist-print-rules: writes each op's sharding rule on it, for reading and for FileCheck tests."""

import string
from collections.abc import Iterable
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.passes import ModulePass

from distir.convert.from_xdsl import read
from distir.dialects.attributes import SHARDING_RULE
from distir.graph.nodes import INPUT_NAMES, OUTPUT_NAMES
from distir.layout import DYNAMIC
from distir.ops.analysis import call_of, factors_of, rule_of
from distir.planning.factors import Factors

_LETTERS = string.ascii_lowercase[8:] + string.ascii_lowercase[:8]


def spell_rule(factors: Factors) -> str:
    """A rule as `([i, k], [k, j]) -> ([i, j]) {i=8, j=2, k=4} sum={k}`, with `*` for what is never split,
    and `ij` for a dimension of several factors."""
    every = [
        [factors.of_dim(at, dim) for dim in range(len(dims))]
        for at, dims in enumerate(factors.operands + factors.results)
    ]
    operands, results = every[: len(factors.operands)], every[len(factors.operands) :]
    order = list(dict.fromkeys(f for dims in results + operands for dim in dims for f in dim))
    names = {factor: _LETTERS[at] if at < len(_LETTERS) else f"f{at}" for at, factor in enumerate(order)}

    def tensors(each: Iterable[list[tuple[int, ...]]]) -> str:
        words = (("".join(names[factor] for factor in dim) or "*" for dim in dims) for dims in each)
        return ", ".join(f"[{', '.join(dims)}]" for dims in words)

    def listed(label: str, items: Iterable[object]) -> str:
        members = ", ".join(map(str, items))
        return members and f"{label}{{{members}}}"

    computed = list(factors.computed())
    reduced = [factor for factor in order if any(factor not in dims for dims in computed)]
    kinds = dict.fromkeys(factors.reductions[factor] for factor in reduced if factors.reductions[factor])
    passed: dict[frozenset[int], list[str]] = {}
    for kind, members in factors.linear:
        passed.setdefault(members, []).append(kind)
    parts = [
        f"({tensors(operands)}) -> ({tensors(results)})",
        listed("", (f"{names[f]}={'?' if factors.sizes[f] == DYNAMIC else factors.sizes[f]}" for f in order)),
        *(listed(f"{kind}=", (names[f] for f in reduced if factors.reductions[f] == kind)) for kind in kinds),
        listed("divides=", (f"{names[f]}:{factors.units[f]}" for f in order if factors.units[f])),
        listed("expanded=", (names[f] for f in order if f in factors.expanded)),
        listed("addends=", sorted(factors.addends)),
        listed(
            "linear=", (f"{'+'.join(map(str, sorted(at)))}:{'|'.join(each)}" for at, each in passed.items())
        ),
    ]
    return " ".join(filter(None, parts))


@dataclass(frozen=True)
class PrintRulesPass(ModulePass):
    """Needs any module. Leaves the attribute `sharding_rule` on each compute op; it is "none" without a
    rule."""

    name = "dist-print-rules"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for node in read(op).walk():
            is_structure = node.blocks or node.name in INPUT_NAMES | OUTPUT_NAMES or node.origin is None
            if not is_structure and not node.name.startswith(("dist_op.", "comm.")):
                rule = rule_of(call := call_of(node))
                text = spell_rule(factors_of(call, rule)) if rule else "none"
                node.origin.attributes[SHARDING_RULE] = StringAttr(text)
