"""Says a rank's program in ops that mean to Paddle what they mean to distir.

`convert.legalize` swaps the `prim` ops that Paddle has one op for. The others take several, which distir's
own runtime is quicker without, so only a program that leaves for Paddle gets them.
"""

from dataclasses import replace
from itertools import repeat, zip_longest
from typing import Any

from distir.convert.legalize import PADDLE, legalize
from distir.errors import CompileError
from distir.formats.paddle.rank_programs import KEY_PREFIX
from distir.graph.control_flow import LOOPS
from distir.graph.nodes import DATA, Block, Node, Value, leaves, pruned, renamed
from distir.layout import DYNAMIC, Tensor
from distir.ops.analysis import call_of, rule_of
from distir.ops.builder import NodeBuilder
from distir.ops.entry import OpDef
from distir.ops.prim.random import random_key
from distir.ops.registry import lookup
from distir.paddle.spellings.arithmetic import ARITHMETIC
from distir.paddle.spellings.indexing import INDEXING
from distir.paddle.spellings.shapes import SHAPES, Spelling, cast, constant, spelt_reshape

_SPELLINGS = SHAPES | INDEXING | ARITHMETIC


def spelt(program: Block) -> Block:
    """A rank's program with only Paddle's ops and `comm` ops."""
    speller = _Speller(is_final=False)
    program = speller.block(program, in_loop=False)
    program = legalize(replace(program, nodes=[*speller.keys.values(), *program.nodes]), PADDLE)
    # Legalizing gives a reshape the attribute `shard`, and spelling that makes `prim` ops again.
    return legalize(_Speller(is_final=True).block(program, in_loop=False), PADDLE)


class _Speller:
    def __init__(self, is_final: bool) -> None:
        self.keys: dict[int, Node] = {}
        """The input for each salt."""
        self._is_final = is_final
        self._same: dict[Value, Value] = {}
        self._makers: dict[Value, Node] = {}
        self._stand_ins: set[Value] = set()
        """What took the place of the later results of Paddle's ops."""

    def block(self, block: Block, in_loop: bool) -> Block:
        nodes = [each for node in block.nodes for each in self._node(node, in_loop)]
        return replace(block, nodes=nodes, yields=[self._same.get(value, value) for value in block.yields])

    def _node(self, node: Node, in_loop: bool) -> list[Node]:
        node = renamed(node, self._same)
        if node.blocks:
            repeats = in_loop or node.name in LOOPS
            return [replace(node, blocks=[self.block(each, repeats) for each in node.blocks])]
        builder = NodeBuilder()
        try:
            made = self._spell(node, builder, in_loop)
        except ValueError as error:
            raise CompileError(
                f"{node.name} cannot be said in Paddle's ops: {error}", node.location
            ) from None
        if made is None:
            self._makers.update(dict.fromkeys(leaves(node.results), node))
            return [node]
        pairs = [
            (old, _declared(builder, new, old))
            for slot, each in zip_longest(node.results, made[: len(node.results)])
            for old, new in zip(leaves([slot]), leaves([each]) or repeat(None))
        ]
        nodes = pruned(builder.nodes, [new for _, new in pairs], lambda each: bool(each.results))
        nodes = [
            each
            for inner in nodes
            for each in self._inner(replace(inner, location=node.location), node, in_loop)
        ]
        for old, new in pairs:
            self._same[old] = new = self._same.get(new, new)
            if new.ndim == old.ndim and DYNAMIC in new.shape and any(new in each.results for each in nodes):
                new.tensor = old.type
        if node.name.startswith("pd_op."):
            self._stand_ins.update(self._same[old] for old in leaves(node.results[1:]))
        return nodes

    def _inner(self, node: Node, outer: Node, in_loop: bool) -> list[Node]:
        is_put_right = node.name == outer.name or (outer.name in _SPELLINGS and node.name in _SPELLINGS)
        if is_put_right and node.name.startswith("pd_op."):
            return [renamed(node, self._same)]
        return self._node(node, in_loop)

    def _spell(self, node: Node, builder: NodeBuilder, in_loop: bool) -> tuple[Any, ...] | None:
        """What stands for each of a node's results, or None if the node stays."""
        if node.name == "pd_op.reshape" and "shard" in node.attrs:
            spelling: Spelling | None = spelt_reshape
        elif self._is_final and not node.name.startswith("prim."):
            return None
        elif node.name == "prim.random_key":
            return (self._key(node, builder, in_loop),)
        else:
            spelling = _SPELLINGS.get(node.name)
        entry = lookup(node.name)
        if spelling:
            names = OpDef(node.name, spelling, None).kernel_attrs
        elif entry and entry.expand and (self._differs(node, entry) or _may_draw(node, entry)):
            spelling, names = entry.expand, entry.expand_attrs
        elif entry and self._lacks_by_products(node, entry):
            raise ValueError("its kernel reads by-products of a forward op that ran in another layout")
        else:
            return None
        made = spelling(
            builder, *node.operands, **{key: node.attrs[key] for key in names & node.attrs.keys()}
        )
        draws = any(each.name == "prim.random_key" for each in builder.nodes)
        if made is None or (
            entry and spelling is entry.expand and not draws and not self._differs(node, entry)
        ):
            return None
        return made if isinstance(made, tuple) else (made,)

    def _differs(self, node: Node, entry: OpDef) -> bool:
        return entry.own_kernel_only or node.name.startswith("prim.") or self._lacks_by_products(node, entry)

    def _lacks_by_products(self, node: Node, entry: OpDef) -> bool:
        """distir's gradients read no by-product, and so may be handed a blank one, or another shard's."""
        if not entry.gradient or not (rule := rule_of(call := call_of(node))):
            return False
        unread = (at for at, dims in enumerate(rule.operands[: len(node.operands)]) if dims is None)
        slots = [node.operands[at] for at in unread if at not in entry.shape_operands(call)]
        return any(self._is_stale(value, node) for value in leaves(slots))

    def _is_stale(self, value: Value, user: Node) -> bool:
        if value in self._stand_ins or (maker := self._makers.get(value)) is None:
            return value in self._stand_ins
        if maker.name == "prim.full":
            return value.tensor.value is None
        alike = {*leaves([*maker.operands, *maker.results[:1]])}.intersection(leaves(user.operands))
        return len(maker.results) > 1 and not alike

    def _key(self, node: Node, builder: NodeBuilder, in_loop: bool) -> Value:
        """A key from the op's own seed is a constant, and any other an input."""
        attrs = {key: node.attrs[key] for key in node.attrs.keys() & {"seed", "fix_seed"}}
        if isinstance(seed := node.operands[0], Value):
            if seed.tensor.value is None:
                raise ValueError("its seed is known only at run time")
            attrs = {"seed": int(seed.tensor.value[0]), "fix_seed": True}
        if attrs.get("fix_seed") and attrs.get("seed"):
            return constant(builder, random_key(None, **attrs))
        if in_loop:
            raise ValueError("it needs a new key on each turn of a loop")
        salt = node.attrs.get("salt", 0)
        made = Node(DATA, [], [Value(Tensor((2,), "int64"))], {"name": f"{KEY_PREFIX}{salt}"})
        return leaves(self.keys.setdefault(salt, made).results)[0]


def _declared(builder: NodeBuilder, new: Value | None, old: Value) -> Value:
    """What stands for a result, in its dtype. A by-product that nothing stands for is blank."""
    return (
        cast(builder, new, old.dtype) if new else builder.full([max(n, 0) for n in old.shape], 0, old.dtype)
    )


def _may_draw(node: Node, entry: OpDef) -> bool:
    """Paddle's generator would give replicas other numbers than each other."""
    return "salt" in entry.kernel_attrs and not node.attrs.get("is_test")
