"""From an xDSL module to a graph."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.ir import Block as IRBlock

from distir.dialects.attributes import value_of
from distir.dialects.naming import locate, pir_name
from distir.dialects.types import NullType, VecType, describe, type_text
from distir.errors import CompileError, DistirError
from distir.graph.aliases import Aliases
from distir.graph.cut_numbers import CutNumbers, cut_numbers
from distir.graph.nodes import (
    CONTROL_FLOW,
    DATA,
    INPUT_NAMES,
    OUTPUT_NAMES,
    RESHARD,
    SHADOW_OUTPUT,
    SHARD_TENSOR,
    WHILE,
    Block,
    Node,
    Slot,
    Value,
    Word,
    leaves,
    port,
)
from distir.layout import DYNAMIC, Layout, Tensor
from distir.layout.mesh import enclosing
from distir.ops.analysis import call_of, check_results, fold, overwritten, rule_of
from distir.ops.misdeclared import Corrections
from distir.ops.registry import lookup
from distir.support import paused_gc

_NOT_A_TENSOR = Tensor((), "undefined")


def read(module: ModuleOp) -> Block:
    """The module's graph. Each input that an in-place op overwrites gets an output with `state:true`."""
    if not isinstance(module, ModuleOp):
        raise CompileError(
            f"expected a module, as distir.load and distir.parse give, not a {type(module).__name__}"
        )
    with paused_gc():
        return _Reader().program(module)


def _slot(type_: Attribute) -> Slot:
    if described := describe(type_):
        return Value(*described)
    if isinstance(type_, VecType):
        return leaves(map(_slot, type_.elements))
    return None if isinstance(type_, NullType) else Value(_NOT_A_TENSOR, opaque=type_)


def _unknown(value: Value) -> Value:
    return Value(value.tensor._replace(value=None), value.layout, value.opaque)


class _Reader:
    def __init__(self) -> None:
        self.slots: dict[SSAValue, Slot] = {}
        self.aliases = Aliases()
        self.shared_attrs: dict[tuple[Any, ...], tuple[Mapping[str, Any], Any]] = {}
        self.literals: dict[tuple[Any, ...], tuple[Any, ...] | None] = {}
        self.ports: dict[tuple[str, bool, bool], Node] = {}
        self.arrives_as: dict[Value, Value] = {}
        self.unsharded: set[Value] = set()
        self.root = Block()
        self.random_ops = 0
        self.any_rounded = False
        self.cut = CutNumbers()
        self.corrections = Corrections()

    def program(self, module: ModuleOp) -> Block:
        ops, block = list(module.body.block.ops), self.root
        if len(ops) == 1 and ops[0].name == "func.func":
            self.function(ops[0])
        elif func := next((op for op in ops if op.name == "func.func"), None):
            raise CompileError("a function to partition must be the only op of its module", locate(func))
        else:
            self.fill(block, ops)
        stated = block.state()
        for name, node in block.inputs().items():
            if (
                first := self.arrives_as.get(port(node), port(node))
            ) in self.aliases.successor and name not in stated:
                attrs = {"output_name": name, "state": True}
                block.nodes.append(
                    Node(SHADOW_OUTPUT, [self.aliases.latest(first)], [], attrs, None, None, node.location)
                )
        self.aliases.prune(block)
        return block

    def function(self, func: Operation) -> None:
        block, attrs = self.root, self.attrs(func)[0]
        if len(func.regions[0].blocks) != 1:
            raise CompileError("a function to partition has exactly one block", locate(func))
        body = func.regions[0].block
        block.function = func
        names = attrs.get("input_names") or [arg.name_hint or f"arg{arg.index}" for arg in body.args]
        for name, arg in zip(names, body.args):
            (value,) = self.define([arg])
            if not isinstance(value, Value):
                raise CompileError(f"argument {name} is not a tensor", locate(func))
            about = {"name": name, "shape": value.shape, "dtype": Word(value.dtype)}
            block.nodes.append(Node(DATA, [], [value], about))
        self.fill(block, body.ops)
        names = attrs.get("output_names") or [f"result{at}" for at in range(len(block.yields))]
        block.nodes += [Node(SHADOW_OUTPUT, [v], [], {"output_name": n}) for n, v in zip(names, block.yields)]
        block.yields = []

    def port(self, node: Node) -> Node:
        """Check an input or output. Paddle declares an input again on each further mesh that uses it."""
        is_input = node.name in INPUT_NAMES
        key = INPUT_NAMES[node.name] if is_input else OUTPUT_NAMES[node.name]
        name, tensors = node.attrs.get(key), node.results if is_input else node.operands
        if not isinstance(name, str) or len(tensors) != 1 or not isinstance(value := tensors[0], Value):
            raise CompileError(f"{node.name} needs one tensor and the string `{key}`")
        if is_input and DYNAMIC in value.shape:
            spelled = type_text(node.origin.results[0].type).partition(",")[0]
            if size := re.search(r"-(?!1x)\d+", spelled):  # Paddle writes these only for computed tensors
                raise CompileError(f"a dimension of an input cannot have the size {size[0]}")
        first = self.ports.setdefault((name, is_input, "state" in node.attrs), node)
        if first is node:
            if is_input and value.layout is None:
                self.unsharded.add(value)
            return node
        held = port(first)
        if not is_input or held.tensor != value.tensor or not (held.layout and value.layout):
            raise CompileError(f"two {'in' if is_input else 'out'}puts are named {name!r}")
        if held.layout.is_replicated and value.layout.is_replicated:
            first.mesh = enclosing([held.layout.mesh, value.layout.mesh])
            held.layout = Layout.replicated(first.mesh, held.ndim)
        return Node(RESHARD, [held], [value], {}, None, None, node.location)

    def operands(self, op: Operation, block: Block) -> list[Slot]:
        try:
            slots = [self.slots[operand] for operand in op._operands]
        except KeyError:
            raise CompileError(f"{pir_name(op)} uses a value before it is defined", locate(op)) from None
        return self.aliases.read(slots, block, op)

    def define(self, values: Iterable[SSAValue]) -> list[Slot]:
        made = []
        for value in values:
            made.append(slot := _slot(value.type))
            self.slots[value] = slot
        return made

    def attrs(self, op: Operation) -> tuple[Mapping[str, Any], Any]:
        """An op's attributes and its mesh. Ops with the same attributes share one mapping."""
        raw = op.attributes | op.properties if op.properties else op.attributes
        key = (*raw, *map(id, raw.values()))
        if key not in self.shared_attrs:
            attrs = {name: value_of(attr) for name, attr in raw.items()}
            attrs.pop("op_name__", None)
            self.root.mesh = attrs.pop("default_mesh", self.root.mesh)
            placed = attrs.pop("op_dist_attr", None)
            if getattr(placed, "chunk_id", -1) != -1:
                attrs["chunk_id"] = placed.chunk_id
            self.any_rounded = self.any_rounded or bool(cut_numbers(attrs.values()))
            self.shared_attrs[key] = attrs, getattr(placed, "mesh", None)
        return self.shared_attrs[key]

    def fill(self, block: Block, ops: Iterable[Operation]) -> Block:
        for op in ops:
            name, operands = pir_name(op), self.operands(op, block)
            if name in ("cf.yield", "func.return"):
                block.yields = leaves(operands)
            elif name == "pir.null":
                self.define(op.results)
            elif name in ("builtin.combine", "builtin.split", "builtin.slice"):
                self.alias(op, name, leaves(operands))
            else:
                attrs, mesh = self.attrs(op)
                node = Node(name, operands, self.define(op.results), attrs, mesh, op, locate(op))
                try:
                    self.complete(node, op)
                    if name in INPUT_NAMES or name in OUTPUT_NAMES:
                        if block is not self.root:
                            raise CompileError(f"{name} must stand outside every branch and loop")
                        node = self.port(node)
                except DistirError as error:
                    error.location = error.location or node.location
                    raise
                if name == SHARD_TENSOR and block is self.root:
                    self.shard_input(node, op)
                block.nodes.append(node)
                self.aliases.follow(node, block)
        return block

    def shard_input(self, node: Node, op: Operation) -> None:
        """An input and its first `shard_tensor` are one tensor, so overwriting either changes both."""
        for plain, sharded in zip(leaves(node.operands), leaves(node.results)):
            if plain in self.unsharded:
                self.unsharded.remove(plain)
                self.slots[op._operands[0]] = self.arrives_as[plain] = sharded

    def alias(self, op: Operation, name: str, members: list[Value]) -> None:
        parts: Sequence[Slot] = [members] if name == "builtin.combine" else members
        if name == "builtin.slice":
            parts = members[self.attrs(op)[0].get("index", len(members)) :][:1]
        if len(parts) != len(op.results):
            raise CompileError(f"{name} has {len(op.results)} results for {len(parts)} tensors", locate(op))
        self.slots.update(zip(op.results, parts))

    def complete(self, node: Node, op: Operation) -> None:
        if node.name in CONTROL_FLOW:
            return self.control_flow(node, op)
        if op.regions and any(
            v in self.slots for inner in op.walk() if inner is not op for v in inner.operands
        ):
            raise CompileError(f"the region of {node.name} uses values from outside; pass them as operands")
        if entry := lookup(node.name):
            entry.check_use(len(node.operands), node.attrs)
        self.corrections.follow(node)
        if entry and entry.fold and (known := self.constant(node)) is not None:
            for value in leaves(node.results[:1]):
                value.tensor = value.tensor._replace(value=known)
        if entry and entry.echoes:
            for result, operand in entry.echoes.items():
                self.slots.update(zip(op.results[result : result + 1], node.operands[operand:]))
        if entry and entry.dtypes:
            for slot, dtype in zip(node.results, entry.dtypes(call_of(node))):
                for value in leaves([slot]):
                    value.tensor = value.tensor._replace(dtype=str(dtype))
        if entry and "salt" in entry.kernel_attrs:
            node.attrs = {"salt": self.random_ops, **node.attrs}
            self.random_ops += 1
        if self.any_rounded:
            self.cut.follow(node)

    def constant(self, node: Node) -> tuple[Any, ...] | None:
        """No later stage looks at the type of an op that is folded from its attributes, so check it here."""
        call = call_of(node)
        if node.operands:
            return fold(call)
        if (key := (node.name, id(node.attrs), *leaves(call.results or ()))) not in self.literals:
            self.literals[key] = fold(call)
            if rule := rule_of(call):
                check_results(call, rule)
        return self.literals[key]

    def control_flow(self, node: Node, op: Operation) -> None:
        """Outer values that the blocks overwrite become further results, so that no block mutates."""
        changed = list(dict.fromkeys(self.overwritten_within(op)))
        blocks = []
        for region in op.regions:
            body = region.blocks.first or IRBlock()
            block = Block(args=leaves(self.define(body.args)))
            if node.name == WHILE:
                block.args += (carried := list(map(_unknown, changed)))
                self.aliases.successor.update(zip(changed, carried))
            self.fill(block, body.ops).yields += map(self.aliases.latest, changed)
            for value in changed:
                self.aliases.successor.pop(value, None)
            blocks.append(block)
        extra = list(map(_unknown, changed))
        self.aliases.successor.update(zip(changed, extra))
        node.blocks, node.results = blocks, [*leaves(node.results), *extra]
        if node.name == WHILE:
            node.operands = [*leaves(node.operands), *changed]
        for block in blocks:
            if len(block.yields) != len(node.results) + (node.name == WHILE):
                raise CompileError(f"a block of {node.name} yields {len(block.yields)} values")

    def overwritten_within(self, op: Operation) -> Iterable[Value]:
        for inner in op.walk():
            for index in overwritten(pir_name(inner), self.attrs(inner)[0]).values():
                for operand in inner.operands[index : index + 1]:
                    yield from map(self.aliases.latest, leaves([self.slots.get(operand)]))
