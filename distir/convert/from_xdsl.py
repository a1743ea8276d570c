"""From an xDSL module to a graph."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import zip_longest
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.ir import Block as IRBlock

from distir.convert.aliases import Aliases
from distir.convert.cut_numbers import CutNumbers
from distir.convert.misdeclared import Corrections
from distir.convert.op_attributes import OpAttributes, as_mesh_attribute
from distir.convert.upstream.attributes import captured, tensor_of
from distir.convert.upstream.functions import Functions
from distir.convert.writer import COPIES
from distir.dialects.attributes import (
    DEFAULT_MESH,
    REPLICATED_ON,
    SETTING_PREFIX,
    SPARES_OPERAND,
    value_of,
)
from distir.dialects.naming import locate, pir_name
from distir.dialects.types import LayoutAttr, NullType, VecType, describe, dtype_of, type_text
from distir.dialects.xdsl_internals import operands_of, ops_in, type_of
from distir.errors import CompileError, DistirError
from distir.graph.control_flow import LOOPS, ControlFlow
from distir.graph.nodes import (
    CONTROL_FLOW,
    DATA,
    INPUT_NAMES,
    MICRO_BATCHES,
    OUTPUT_NAMES,
    RESHARD,
    SCF_IF,
    SHADOW_OUTPUT,
    SHARD_TENSOR,
    UPSTREAM_DIALECTS,
    Block,
    Node,
    Slot,
    Value,
    Word,
    leaves,
    operand_mesh,
    port,
    read_by,
    substitute,
)
from distir.layout import DYNAMIC, Layout, Tensor
from distir.layout.mesh import enclosing
from distir.ops.analysis import call_of, check_results, fold, overwritten, rule_of
from distir.ops.entry import UNMODELLED, OpDef
from distir.ops.registry import lookup
from distir.support import paused_gc

_NOT_ALWAYS_NODES = frozenset({
    "cf.yield", "func.return", "scf.yield", "pir.null", "builtin.combine", "builtin.split", "builtin.slice",
    "func.call", "tensor.from_elements", "tensor.extract", "tensor.cast", SHARD_TENSOR, *COPIES,
})  # fmt: skip
_NOT_A_TENSOR = Tensor((), "undefined")


def read(module: ModuleOp) -> Block:
    """The module's graph.

    An input without a layout takes that of its first `shard_tensor`. Each input that an in-place op
    overwrites gets an output with `state:true`.
    """
    if not isinstance(module, ModuleOp):
        raise CompileError(
            f"expected a module, as distir.load and distir.parse give, not a {type(module).__name__}"
        )
    with paused_gc():
        return _Reader(module).program()


def _slot(type_: Attribute) -> Slot:
    if described := describe(type_):
        return Value(*described)
    if isinstance(type_, VecType):
        return leaves(map(_slot, type_.elements))
    if dtype := dtype_of(type_):
        return Value(Tensor((), dtype), is_scalar=True)
    return None if isinstance(type_, NullType) else Value(_NOT_A_TENSOR, opaque=type_)


def _only_converts(op: Operation) -> bool:
    """Whether an op gives its operand again: as a scalar, as a tensor with no dimensions, or without its
    layout."""
    if op.name not in ("tensor.from_elements", "tensor.extract", "tensor.cast") or len(op.operands) != 1:
        return False
    before, after = op.operand_types[0], op.result_types[0]
    layouts = [described[1] for each in (before, after) if (described := describe(each)) and described[1]]
    return tensor_of(before) is not None and tensor_of(before) == tensor_of(after) and len(layouts) < 2


def _port_names(func: Operation, attrs: Mapping[str, Any], key: str, default: Sequence[str]) -> Sequence[str]:
    """The names of a function's arguments or results."""
    names = attrs.get(key) or default
    are_text = isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)
    if not are_text or not len(names) == len(set(names)) == len(default):
        raise CompileError(
            f"the attribute {key} must give {len(default)} distinct names, not {names!r:.80}", locate(func)
        )
    return names


def _unknown(value: Value) -> Value:
    return Value(value.type, value.layout, value.opaque)


class _Reader:
    def __init__(self, module: ModuleOp) -> None:
        self.module, self.functions = module, Functions(module)
        self.slots: dict[SSAValue, Slot] = {}
        self.aliases = Aliases()
        self.literals: dict[tuple[Any, ...], tuple[Any, ...] | None] = {}
        self.ports: dict[tuple[str, bool, bool], Node] = {}
        self.unsharded: dict[Value, Node] = {}
        """The inputs that have no layout so far."""
        self.root = Block(module=module)
        self.attrs = OpAttributes(self.root)
        self.same: dict[Value, Value] = {}
        """What the graph has in place of some values: the original of each copy that the writer made for an
        in-place op, and each input as its `shard_tensor` lays it out."""
        self.random_ops = 0
        self.cut = CutNumbers()
        self.corrections = Corrections()

    def program(self) -> Block:
        block = self.root
        own = {name: attr for name, attr in self.module.attributes.items() if name.startswith(SETTING_PREFIX)}
        settings = {name.removeprefix(SETTING_PREFIX): value_of(attr) for name, attr in own.items()}
        block.mesh, block.settings = (
            as_mesh_attribute(settings.pop(DEFAULT_MESH, None), DEFAULT_MESH),
            settings,
        )
        if function := self.functions.entry():
            self.function(function)
        else:
            self.fill(block, self.module.body.block)
        if self.aliases.successor:
            self.add_state_outputs()
        self.aliases.prune(block)
        if self.same and not self.same.keys().isdisjoint(read_by(block.nodes)):
            substitute(block, {old: self.same.get(new, new) for old, new in self.same.items()})
        return block

    def add_state_outputs(self) -> None:
        stated = self.root.state()
        for name, node in self.root.inputs().items():
            if port(node) in self.aliases.successor and name not in stated:
                last, attrs = self.aliases.latest(port(node)), {"output_name": name, "state": True}
                self.root.nodes.append(Node(SHADOW_OUTPUT, [last], [], attrs, location=node.location))

    def function(self, func: Operation) -> None:
        block, attrs = self.root, self.attrs.of(func)[0]
        body = func.regions[0].block
        block.function = func
        names = _port_names(
            func, attrs, "input_names", [arg.name_hint or f"arg{arg.index}" for arg in body.args]
        )
        for name, arg, own in zip_longest(names, body.args, func.arg_attrs or ()):  # type: ignore[attr-defined]
            (value,) = self.define([arg])
            if not isinstance(value, Value):
                raise CompileError(f"argument {name} is not a tensor", locate(func))
            if own and isinstance(layout := own.data.get(LayoutAttr.name), LayoutAttr):
                value.layout = layout.layout(value.ndim)
            value.name = name
            about = {"name": name, "shape": value.shape, "dtype": Word(value.dtype)}
            block.nodes.append(node := Node(DATA, [], [value], about))
            if value.layout is None:
                self.unsharded[value] = node
        self.fill(block, body)
        names = _port_names(func, attrs, "output_names", [f"result{at}" for at in range(len(block.yields))])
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
        if is_input:
            value.name = value.name or name
        first = self.ports.setdefault((name, is_input, "state" in node.attrs), node)
        if first is node:
            if is_input and value.layout is None:
                self.unsharded[value] = node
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
            slots = list(map(self.slots.__getitem__, operands_of(op)))
            if op.regions and op.name not in CONTROL_FLOW:
                slots += [self.slots[value] for value in captured(op)]
        except KeyError:
            raise CompileError(f"{pir_name(op)} uses a value before it is defined", locate(op)) from None
        return self.aliases.read(slots, block, op) if slots else slots

    def define(self, values: Iterable[SSAValue]) -> list[Slot]:
        made = []
        for value in values:
            made.append(slot := _slot(type_of(value)))
            self.slots[value] = slot
            if (name := value.name_hint) and isinstance(slot, Value):
                slot.name = name
        return made

    def fill(self, block: Block, body: IRBlock) -> Block:
        """Append to a block the nodes of an xDSL block."""
        for op in ops_in(body):
            name, operands = pir_name(op), self.operands(op, block)
            if name not in _NOT_ALWAYS_NODES or not self.rename(op, name, operands, block):
                self.add_node(op, name, operands, block)
        return block

    def rename(self, op: Operation, name: str, operands: list[Slot], block: Block) -> bool:
        """Follow an op that only gives values other names. False if this one does more."""
        if name == SHARD_TENSOR:
            return self.shard_input(op, operands, block)
        if name in ("cf.yield", "func.return", "scf.yield"):
            block.yields = leaves(operands)
        elif name == "pir.null":
            self.define(op.results)
        elif name in ("builtin.combine", "builtin.split", "builtin.slice"):
            self.alias(op, name, leaves(operands))
        elif callee := self.functions.callee(op):
            self.inline(op, callee, operands, block)
        elif _only_converts(op):
            self.slots[op.results[0]] = operands[0]
        elif SPARES_OPERAND in op.attributes and len(op.operands) == 1:
            for copy, original in zip(leaves(self.define(op.results)), leaves(operands)):
                self.same[copy] = original
        else:
            return False
        return True

    def inline(self, call: Operation, callee: Operation, operands: list[Slot], block: Block) -> None:
        body = callee.regions[0].block
        for op in callee.walk():  # what an earlier call left must not pass for an outer value
            for result in op.results:
                self.slots.pop(result, None)
        self.slots.update(zip(body.args, operands))
        self.fill(block, body)
        results, block.yields = block.yields, []
        if (len(operands), len(results)) != (len(body.args), len(call.results)):
            raise CompileError(f"{call.name} does not fit the function that it calls", locate(call))
        for value, result in zip(results, call.results):
            self.slots[result] = value
            if result.name_hint and value not in operands:
                value.name = result.name_hint

    def add_node(self, op: Operation, name: str, operands: list[Slot], block: Block) -> None:
        (attrs, mesh), entry = self.attrs.of(op), lookup(name)
        node = Node(name, operands, self.define(op.results), attrs, mesh, op, locate(op))
        try:
            self.complete(node, op, entry)
            if name in INPUT_NAMES or name in OUTPUT_NAMES:
                if block is not self.root:
                    raise CompileError(f"{name} must stand outside every branch and loop")
                node = self.port(node)
        except DistirError as error:
            error.location = error.location or node.location
            raise
        if mesh and REPLICATED_ON in op.attributes:
            for value in leaves(node.results) + [arg for inner in node.blocks for arg in inner.args]:
                value.layout = value.layout or Layout.replicated(mesh, value.ndim)
        elif op.name.startswith(UPSTREAM_DIALECTS) and not node.blocks and (mesh := operand_mesh(node)):
            for value in (value for value in leaves(node.results) if value.is_scalar):
                value.layout = Layout.replicated(mesh, 0)
        block.nodes.append(node)
        self.aliases.follow(node, entry, block)

    def shard_input(self, op: Operation, operands: list[Slot], block: Block) -> bool:
        """Give an input the type of its first `shard_tensor`. False if this op is another `shard_tensor`."""
        plain = operands[0]
        if block is not self.root or not isinstance(plain, Value) or plain not in self.unsharded:
            return False
        node = self.unsharded.pop(plain)
        node.results = self.define(op.results)
        # They are one tensor, so overwriting either changes both.
        for value in operands_of(op):
            self.slots[value] = self.same[plain] = port(node)
        return True

    def alias(self, op: Operation, name: str, members: list[Value]) -> None:
        parts: Sequence[Slot] = [members] if name == "builtin.combine" else members
        if name == "builtin.slice":
            parts = members[self.attrs.of(op)[0].get("index", len(members)) :][:1]
        if len(parts) != len(op.results):
            raise CompileError(f"{name} has {len(op.results)} results for {len(parts)} tensors", locate(op))
        self.slots.update(zip(op.results, parts))

    def complete(self, node: Node, op: Operation, entry: OpDef | None) -> None:
        if node.name in CONTROL_FLOW:
            return self.control_flow(node, op)
        if op.regions and any(self.overwritten_within(op)):
            raise CompileError(f"the region of {node.name} overwrites a value from outside")
        if node.name.startswith(UPSTREAM_DIALECTS):
            node.attrs = self.attrs.with_derived(node.attrs, op)
        modelled = None if UNMODELLED in node.attrs else entry
        if modelled:
            modelled.check_use(len(node.operands), node.attrs)
        self.corrections.follow(node, entry)
        if modelled:
            self.apply(modelled, node, op)
        if self.attrs.any_rounded:
            self.cut.follow(node)

    def apply(self, entry: OpDef, node: Node, op: Operation) -> None:
        """Add to a node what its op's entry knows and the text does not say."""
        if entry.fold and (known := self.constant(node)) is not None:
            for value in leaves(node.results[:1]):
                value.tensor = Tensor(value.shape, value.dtype, known)
        if entry.echoes:
            for result, operand in entry.echoes.items():
                self.slots.update(zip(op.results[result : result + 1], node.operands[operand:]))
        if entry.dtypes:
            for slot, dtype in zip(node.results, entry.dtypes(call_of(node))):
                for value in leaves([slot]):
                    value.tensor = value.tensor._replace(dtype=str(dtype))
        if "salt" in entry.kernel_attrs:
            node.attrs = {"salt": self.random_ops, **node.attrs}
            self.random_ops += 1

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
        if changed and node.name == MICRO_BATCHES:
            raise CompileError(f"the body of {node.name} overwrites a value from outside")
        blocks = []
        for region in op.regions:
            body = region.blocks.first or IRBlock()
            block = Block(args=leaves(self.define(body.args)))
            if node.name in LOOPS:
                block.args += (carried := list(map(_unknown, changed)))
                self.aliases.successor.update(zip(changed, carried))
                self.corrections.carry([*leaves(node.operands), *changed][::-1], block.args[::-1])
            self.fill(block, body).yields += map(self.aliases.latest, changed)
            for value in changed:
                self.aliases.successor.pop(value, None)
            blocks.append(block)
        extra = list(map(_unknown, changed))
        self.aliases.successor.update(zip(changed, extra))
        node.blocks, node.results = blocks, [*leaves(node.results), *extra]
        if node.name in LOOPS:
            node.operands = [*leaves(node.operands), *changed]
        for block in blocks:
            if len(ControlFlow(node).yielded(block)) != len(node.results):
                raise CompileError(f"a block of {node.name} yields {len(block.yields)} values")
            self.corrections.carry(ControlFlow(node).yielded(block), leaves(node.results))
        if node.name == SCF_IF:
            self.check_edges(node)

    def check_edges(self, node: Node) -> None:
        """xDSL does not hold what an `scf.if` yields to its results."""
        for result, sources, _ in ControlFlow(node).edges():
            for value in sources:
                if (value.shape, value.dtype) != (result.shape, result.dtype):
                    raise CompileError(
                        f"{node.name} is given {value.tensor} for a result that is {result.tensor}"
                    )

    def overwritten_within(self, op: Operation) -> Iterable[Value]:
        """The outer values that the ops in an op's regions may overwrite."""
        for inner in (each for region in op.regions for each in region.walk()):
            for operand in self.overwritten_by(inner):
                yield from map(self.aliases.latest, leaves([self.slots.get(operand)]))

    def overwritten_by(self, op: Operation) -> list[SSAValue]:
        if callee := self.functions.callee(op):
            return list(op.operands) if any(map(self.overwritten_by, callee.walk())) else []
        indices = overwritten(pir_name(op), self.attrs.of(op)[0]).values()
        return [operand for index in indices for operand in op.operands[index : index + 1]]
