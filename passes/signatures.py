"""Op signatures: ops with the same name, attributes, types and mesh are analysed and priced once."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from distir.errors import CompileError
from distir.graph.nodes import RECOMPUTE_MARK, Node, Slot, Value, leaves, pruned, regroup
from distir.layout import Mesh
from distir.ops.analysis import call_of, check_results, factors_of, rule_of
from distir.ops.builder import NodeBuilder
from distir.ops.entry import changed_attrs
from distir.ops.registry import lookup
from distir.ops.rule import Call, Rule
from distir.ops.rule_helpers import factor_of, is_bounded
from distir.planning.choices import Chooser
from distir.planning.factors import Factors, Split

_Cuts = dict[tuple[int, int], tuple[int, ...]]
_IGNORED_ATTRS = frozenset(
    {"stop_gradient", "persistable", "struct_name", "op_role", "chunk_id", "salt", RECOMPUTE_MARK}
)


class Expansion(NamedTuple):
    """An op said in simpler ones. `args` and `results` line up with the op's tensors."""

    args: list[Value]
    nodes: list[Node]
    results: list[Value | None]
    inner_splits: dict[Split, Any]
    """For each split of the op that has been emitted, how its nodes are split."""


class Signature:
    """An op's name, attributes, types and mesh, with all that follows from its rule for those.

    `bounded` lists the operands, among the rule's multipliers, that cannot be infinite.
    """

    def __init__(self, node: Node, mesh: Mesh, with_rule: bool = True, bounded: Collection[int] = ()) -> None:
        self.node, self.mesh = node, mesh
        call = call_of(node)
        self.rule = rule_of(call) if with_rule else None
        if self.rule:
            check_results(call, self.rule)
        self.unbounded = tuple(
            at
            for at in (self.rule.multipliers if self.rule else ())
            if at not in bounded and not all(map(is_bounded, leaves(call.operands[at : at + 1])))
        )
        """The multipliers that may be infinite."""
        self.bounded_by = _bounded_by(call, self.rule)
        """The operands that must be finite for the first result to be; None if that is not enough."""
        entry = lookup(node.name)
        self.is_random = entry is not None and entry.is_random(node.attrs)
        self.splices = entry is not None and entry.splices
        self.factors = factors_of(call, self.rule, self.unbounded)
        self.aligned: dict[int, int] = {}
        """For each ragged factor, what its parts must divide for no row to cross."""
        self.ordered: set[int] = set()
        """The factors of which the kernel needs consecutive rows."""
        if self.rule and (self.rule.ragged or self.rule.ordered):
            named = _numbered(self.rule, self.factors)
            self.aligned = {named[name]: count for name, count in self.rule.ragged.items() if name in named}
            self.ordered = {named[name] for name in self.rule.ordered if name in named}
        if always := {factor for factor, count in self.aligned.items() if count % mesh.size == 0}:
            self.factors = self.factors._replace(expanded=self.factors.expanded - always)
        tensors = [value.tensor for value in leaves([*node.operands, *node.results])]
        self.chooser = Chooser(
            self.factors, mesh, tensors, [1.0] * len(tensors), touched=touched(node, self.rule)
        )
        self._expansions: dict[tuple[Any, ...], Expansion] = {}
        self._variants: dict[tuple[int, ...], Signature] = {(): self}

    def with_bounded(self, operands: tuple[int, ...]) -> "Signature":
        """The same op where these of its multipliers cannot be infinite, so that more sums pass it."""
        if operands not in self._variants:
            self._variants[operands] = Signature(self.node, self.mesh, bounded=operands)
        return self._variants[operands]

    def is_expanded(self, split: Split) -> bool:
        """Whether the op is replaced by its expansion under a split."""
        return any(
            split[factor] and self.aligned.get(factor, 1) % self.mesh.parts(split[factor])
            for factor in self.factors.expanded
        )

    def _cuts(self, split: Split) -> _Cuts:
        """The sizes of the axes that split each expanded or ragged dimension of each operand."""
        return {
            (at, dim): tuple(self.mesh.shape[axis] for axis in split[factor])
            for at, dims in enumerate(self.factors.operands if split else ())
            for dim, factor in enumerate(dims)
            if (factor in self.factors.expanded or factor in self.aligned) and split[factor]
        }

    def expansion(self, used: Sequence[bool], split: Split = ()) -> Expansion:
        """The op's expansion under a split, without what only its unused results need."""
        cuts, key = self._cuts(split), (tuple(used),)
        cut_key = (*key, tuple(cuts.items()))
        found = self._expansions.get(key) or self._expansions.get(cut_key)
        if found is None:
            found, depends_on_cuts = self._expanded(used, cuts)
            self._expansions[cut_key if depends_on_cuts else key] = found
        return found

    def _expanded(self, used: Sequence[bool], cuts: _Cuts) -> tuple[Expansion, bool]:
        """A new expansion, and whether it holds for these cuts alone."""
        entry = lookup(self.node.name)
        if entry is None or entry.expand is None:
            raise CompileError(
                f"the rule of {self.node.name} lists expanded factors, but it has no expansion"
            )
        given = {name: value for name, value in self.node.attrs.items() if name in entry.expand_attrs}
        args = [Value(value.tensor) for value in leaves(self.node.operands)]
        wanted_slots = enumerate(regroup(self.node.results, list(used)))
        builder = NodeBuilder(
            {(args[at], dim): sizes for (at, dim), sizes in cuts.items()},
            [at for at, slot in wanted_slots if not any(leaves([slot]))],
        )
        try:
            made = entry.expand(builder, *regroup(self.node.operands, args), **given)
        except (CompileError, TypeError, ValueError) as error:
            raise call_of(self.node).fault(f"does not fit its operands or attributes: {error}") from error
        slots: list[Slot] = list(made) if isinstance(made, tuple) else [made]
        results: list[Value | None] = []
        for at, slot in enumerate(self.node.results):
            count = len(leaves([slot]))
            results += leaves(slots[at : at + 1])[:count] or [None] * count
        for at, (declared, wanted) in enumerate(zip(leaves(self.node.results), used)):
            if not wanted:
                results[at] = None
            elif (result := results[at]) is None:  # a by-product, which only ops that ignore it may be given
                results[at] = builder.full([max(n, 0) for n in declared.shape], 0, declared.dtype)
            elif result.dtype != declared.dtype:  # a rule may leave the dtype to the declaration
                results[at] = builder.op("prim.cast", result, dtype=declared.dtype)
        nodes = pruned(builder.nodes, leaves(results), lambda _: True)
        return Expansion(args, nodes, results, {}), builder.depends_on_cuts


def _numbered(rule: Rule, factors: Factors) -> dict[str, int]:
    """The number of each factor of the first operand that can be split."""
    return {
        name: factor
        for dims, numbered in zip(leaves(rule.operands[:1]), factors.operands)
        for name, factor in zip(map(factor_of, dims), numbered)
        if factor >= 0 and name is not None
    }


def computed(node: Node, rule: Rule | None) -> list[bool]:
    """Which of an op's result tensors are made: all but its by-products."""
    made = [
        rule is None or (at < len(rule.results) and rule.results[at] is not None)
        for at in range(len(node.results))
    ]
    return [is_made for slot, is_made in zip(node.results, made) for _ in leaves([slot])]


def touched(node: Node, rule: Rule | None) -> list[bool]:
    """Which of an op's tensors it reads or writes. A view, which does no work, touches none."""
    entry = lookup(node.name)
    unread = entry.shape_operands(call_of(node)) if entry else ()
    read = [at not in unread for at, slot in enumerate(node.operands) for _ in leaves([slot])]
    works = rule is None or rule.flops != 0
    return [works and is_touched for is_touched in read + computed(node, rule)]


def _bounded_by(call: Call, rule: Rule | None) -> Collection[int] | None:
    entry = lookup(call.name)
    bounded = entry is not None and (entry.bounded(call) if callable(entry.bounded) else entry.bounded)
    if isinstance(bounded, Collection):
        return bounded
    return () if bounded else rule.moved if rule else None


class Signatures:
    """The signatures met so far."""

    def __init__(self) -> None:
        self._signatures: dict[tuple[Any, ...], Signature] = {}
        self._attrs: dict[int, tuple[Mapping[str, Any], int]] = {}
        self._numbers: dict[tuple[Any, ...], int] = {}

    def of(self, node: Node, mesh: Mesh) -> Signature:
        if (numbered := self._attrs.get(id(node.attrs))) is None:
            bearing = tuple(item for item in node.attrs.items() if item[0] not in _IGNORED_ATTRS)
            numbered = node.attrs, self._numbers.setdefault(bearing, len(self._numbers))
            self._attrs[id(node.attrs)] = numbered
        key = (node.name, numbered[1], mesh, mesh.names, *_types_of(node))
        signature = self._signatures.get(key)
        if signature is None:
            signature = self._signatures[key] = Signature(node, mesh)
        return signature


class Localizer:
    """Says ops on parts of their tensors, where an attribute or a constant operand spells a size."""

    def __init__(self) -> None:
        self._known: dict[tuple[Any, ...], tuple[Mapping[str, Any], dict[int, Slot], list[Node]]] = {}

    def localize(self, node: Node, local: Node) -> list[Node]:
        """Change `local`, a copy of `node` on parts, to suit them. Gives the constants that it now needs."""
        entry = lookup(node.name)
        if entry is None or entry.localize is None:
            return []
        if (key := (node.name, id(node.attrs), *_types_of(node), *_types_of(local))) not in self._known:
            changes, builder = entry.localize(call_of(node), call_of(local)), NodeBuilder()
            slots = {at: builder.slot(changes[at]) for at in range(len(local.operands)) if at in changes}
            self._known[key] = changed_attrs(node.attrs, changes), slots, builder.nodes
        local.attrs, slots, samples = self._known[key]
        # Each use gets constants of its own, since it may be in another block.
        own = {value: Value(value.tensor) for value in leaves(slots.values())}
        operands = [slots.get(at, slot) for at, slot in enumerate(local.operands)]
        local.operands = regroup(operands, [own.get(value, value) for value in leaves(operands)])
        return [each.on([], [own[value] for value in leaves(each.results)], None) for each in samples]


def inlined_attrs(inner: Node, outer: Node) -> Mapping[str, Any]:
    """The attributes of a node of an expansion, where that stands for one op of a program."""
    attrs = inner.attrs
    if "salt" in attrs:  # random ops of one signature share an expansion, but each draws its own numbers
        attrs = {**attrs, "salt": outer.attrs.get("salt", 0)}
    if RECOMPUTE_MARK in outer.attrs:
        attrs = {**attrs, RECOMPUTE_MARK: outer.attrs[RECOMPUTE_MARK]}
    return attrs


def _types_of(node: Node) -> list[Any]:
    """A node's operand and result types, in a form that can be a key."""
    return [
        slot.tensor if isinstance(slot, Value) else (slot and tuple([value.tensor for value in slot])) or None
        for slot in (*node.operands, *node.results)
    ]
