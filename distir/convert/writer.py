"""Makes the xDSL ops of a graph whose ops are all distir's or Paddle's."""

from collections.abc import Container, Mapping, Sequence
from typing import Any

from xdsl.ir import Attribute, Operation, Region, SSAValue
from xdsl.ir import Block as IRBlock

from distir.dialects.attributes import OP_MESH, SPARES_OPERAND, attribute_of
from distir.dialects.naming import as_declared, create_op, op_class, pir_name
from distir.dialects.pir import OpaqueOp
from distir.dialects.types import NULL_TYPE, tensor_type, vec_type
from distir.dialects.xdsl_internals import new_op
from distir.graph.liveness import Flights, LastUses, last_uses, shared_by_tasks
from distir.graph.nodes import (
    MERGED,
    PYLAYER,
    Block,
    Node,
    Slot,
    Value,
    leaves,
    name_of_value,
    regroup,
    typed_mesh,
)
from distir.ops.analysis import overwritten
from distir.ops.registry import entries_of

_PIR_DIALECTS = ("pd_op.", "builtin.", "dist_op.", "comm.", "prim.", "pir.")
COPIES = ("pd_op.assign", "prim.copy")
"""The ops that keep a tensor from an in-place op: for one of Paddle's, and for any other."""


class Writer:
    """Converts nodes in order. `read_only` lists the inputs that no in-place op may overwrite."""

    def __init__(self, read_only: list[Value], names_values: bool) -> None:
        self.read_only, self.names_values = read_only, names_values
        self.values: dict[Value, SSAValue] = {}
        self.flights = Flights()
        self.converted: dict[tuple[str, int], tuple[Mapping[str, Any], Mapping[str, Attribute]]] = {}

    def type(self, slot: Slot) -> Attribute:
        if isinstance(slot, Value):
            opaque: Attribute | None = slot.opaque
            return opaque or tensor_type(slot.tensor.shape, slot.tensor.dtype, slot.layout)
        return NULL_TYPE if slot is None else vec_type(tuple(map(self.type, slot)))

    def define(self, value: Value, made: SSAValue) -> None:
        """Note the SSA value of a value, and name it as the source did."""
        self.values[value] = made
        if self.names_values and (name := name_of_value(value)):
            try:
                made.name_hint = name
            except ValueError:  # pir allows any name
                return

    def arguments(self, args: Sequence[Value], types: Sequence[Attribute]) -> IRBlock:
        body = IRBlock(arg_types=types)
        for value, argument in zip(args, body.args):
            self.define(value, argument)
        return body

    def region(self, block: Block) -> Region:
        body = self.arguments(block.args, list(map(self.type, block.args)))
        body.add_ops(self.ops(block, block.nodes))
        body.add_op(create_op("cf.yield", [self.values[value] for value in block.yields], [], {}))
        return Region(body)

    def ops(self, block: Block, nodes: Sequence[Node]) -> list[Operation]:
        """The ops of some nodes of a block."""
        ops: list[Operation] = []
        last: LastUses | None = None
        in_place = {name for name, entry in entries_of(block.op_names()).items() if entry.overwrites}
        for node in nodes:
            operands = node.operands
            if node.name in in_place and (targets := overwritten(node.name, node.attrs)):
                last = last_uses(block, [*self.read_only, *shared_by_tasks(block)]) if last is None else last
                operands = self.spared(node, set(targets.values()), last, ops)
            op = self.op(node, operands, ops)
            ops.append(op)
            self.flights.follow(node)
            for slot, result in zip(node.results, op.results):
                if isinstance(slot, Value):
                    self.define(slot, result)
                elif slot:
                    ops.append(create_op("builtin.split", [result], list(map(self.type, slot)), {}))
                    self.values.update(zip(slot, ops[-1].results))
        return ops

    def spared(self, node: Node, targets: set[int], last: LastUses, ops: list[Operation]) -> list[Slot]:
        """An in-place op's operands, with a copy for each one whose old value is still wanted."""
        given_up: set[Value] = set()

        def spare(value: Value) -> Value:
            is_free = last.get(value) is node and value not in given_up and value not in self.flights
            if is_free or value.opaque:
                given_up.add(value)
                return value
            marks = {SPARES_OPERAND: attribute_of(True)} if value.layout else {}
            ops.append(create_op(self.copy_for(node), [self.values[value]], [self.type(value)], marks))
            copy = Value(value.tensor, value.layout)
            self.values[copy] = ops[-1].results[0]
            return copy

        return [
            regroup([slot], list(map(spare, leaves([slot]))))[0] if at in targets else slot
            for at, slot in enumerate(node.operands)
        ]

    def copy_for(self, node: Node) -> str:
        return COPIES[0]

    def operand(self, slot: Slot, ops: list[Operation]) -> SSAValue:
        if isinstance(slot, Value):
            return self.values[slot]
        members = [self.operand(value, ops) for value in slot or ()]
        ops.append(
            create_op("pir.null" if slot is None else "builtin.combine", members, [self.type(slot)], {})
        )
        return ops[-1].results[0]

    def op(self, node: Node, slots: Sequence[Slot], ops: list[Operation]) -> Operation:
        """The op of a node. Those that its operands need are appended to `ops`."""
        operands = [self.operand(slot, ops) for slot in slots] if slots else []
        attributes = self.attributes(node)
        if node.mesh is not None and node.name != PYLAYER and node.mesh != typed_mesh(node):
            attributes = {**attributes, OP_MESH: attribute_of(node.mesh)}
        regions = list(map(self.region, node.blocks)) if node.blocks else ()
        types = list(map(self.type, node.results))
        location = None if node.origin else node.location
        op = new_op(op_class(node.name), operands, types, attributes, regions, location)
        if node.origin:  # which is quicker than making its equal
            op.location = node.origin.location
        return op

    def attributes(self, node: Node, without: Container[str] = ()) -> Mapping[str, Attribute]:
        """A node's attributes. Each keeps the type or kind that it had in the source."""
        known = self.converted.get(key := (node.name, id(node.attrs)))
        if known is None:
            origin = node.origin
            if origin and pir_name(origin).removeprefix(MERGED) != node.name.removeprefix(MERGED):
                origin = None
            old = origin.attributes | origin.properties if origin else {}
            made = {
                name: attribute_of(value, old.get(name))
                for name, value in node.attrs.items()
                if name not in without
            }
            known = self.converted[key] = node.attrs, as_declared(node.name, made)
        return known[1]


def own_origin(node: Node) -> Operation | None:
    """The op that a node was read from, unless the node is only a part of what stands for that op."""
    origin: Operation | None = node.origin
    return origin if origin is not None and pir_name(origin) == node.name else None


def is_foreign(node: Node) -> bool:
    """Whether a node's op has a class or regions of its own, which its name alone would not give it."""
    origin = node.origin
    if origin is None or (node.name.startswith(_PIR_DIALECTS) and (node.blocks or not origin.regions)):
        return False
    return own_origin(node) is not None and (bool(origin.regions) or not isinstance(origin, OpaqueOp))
