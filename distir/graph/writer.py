"""From a graph to an xDSL module."""

from collections.abc import Container, Mapping, Sequence
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Attribute, Operation, Region, SSAValue
from xdsl.ir import Block as IRBlock

from distir.dialects.attributes import OpDist, attribute_of, value_of
from distir.dialects.naming import create_op, pir_name
from distir.dialects.types import NULL_TYPE, tensor_type, vec_type
from distir.graph.nodes import (
    INPUT_NAMES,
    OUTPUT_NAMES,
    PYLAYER,
    Block,
    Node,
    Slot,
    Value,
    leaves,
    port,
    uses,
)
from distir.ops.analysis import overwritten
from distir.support import paused_gc


def write(block: Block, state: Container[str] | None = None) -> ModuleOp:
    """`state` names the inputs that in-place ops may overwrite: by default, those with a state output."""
    with paused_gc():
        state = block.state() if state is None else state
        writer = _Writer([port(node) for name, node in block.inputs().items() if name not in state])
        ops = [writer.function(block)] if block.function else writer.ops(block, block.nodes)
        if block.mesh and ops:
            next(op for op in ops if pir_name(op) != "pir.null").attributes["default_mesh"] = attribute_of(
                block.mesh
            )
        return ModuleOp(ops)


def rewrite(module: ModuleOp, block: Block) -> None:
    """Replace a module's contents, as a pass must."""
    ops = write(block).body.detach_block(0)
    module.body.detach_block(0)
    module.body.add_block(ops)


def _type(slot: Slot) -> Attribute:
    if isinstance(slot, Value):
        opaque: Attribute | None = slot.opaque
        return opaque or tensor_type(slot.tensor.shape, slot.tensor.dtype, slot.layout)
    return NULL_TYPE if slot is None else vec_type(tuple(map(_type, slot)))


def _layouts(slots: Sequence[Slot]) -> tuple[Any, ...]:
    if any(value.layout is None for value in leaves(slots)):
        return ()
    return tuple(s.layout if isinstance(s, Value) else s and tuple(v.layout for v in s) for s in slots)


class _Writer:
    def __init__(self, read_only: list[Value]) -> None:
        self.read_only = read_only
        self.values: dict[Value, SSAValue] = {}
        self.converted: dict[int, tuple[Mapping[str, Any], dict[str, Attribute]]] = {}

    def function(self, block: Block) -> Operation:
        from xdsl.dialects.func import FuncOp, ReturnOp

        inputs, outputs = block.inputs(), block.outputs()
        args = [leaves(node.results)[0] for node in inputs.values()]
        body = self.arguments(args)
        for name, arg in zip(inputs, body.args):
            arg.name_hint = name if arg.is_valid_name(name) else None
        body.add_ops(self.ops(block, [n for n in block.nodes if n.name not in INPUT_NAMES | OUTPUT_NAMES]))
        returned = [self.values[leaves(node.operands)[0]] for node in outputs.values()]
        body.add_op(ReturnOp(*returned))
        old, signature = block.function, (body.arg_types, [value.type for value in returned])
        func = FuncOp(old.sym_name.data, signature, Region(body), old.sym_visibility)
        func.attributes = {key: attr for key, attr in old.attributes.items() if key != "default_mesh"}
        func.attributes["input_names"] = attribute_of(tuple(inputs))
        func.attributes["output_names"] = attribute_of(tuple(outputs))
        return func

    def arguments(self, args: Sequence[Value]) -> IRBlock:
        body = IRBlock(arg_types=map(_type, args))
        self.values.update(zip(args, body.args))
        return body

    def region(self, block: Block) -> Region:
        body = self.arguments(block.args)
        body.add_ops(self.ops(block, block.nodes))
        body.add_op(create_op("cf.yield", [self.values[value] for value in block.yields], [], {}))
        return Region(body)

    def ops(self, block: Block, nodes: Sequence[Node]) -> list[Operation]:
        ops: list[Operation] = []
        last_use: dict[Value, Node | None] | None = None
        for node in nodes:
            operands = node.operands
            if targets := overwritten(node.name, node.attrs):
                last_use = _last_uses(block, self.read_only) if last_use is None else last_use
                operands = self.spare(node, set(targets.values()), last_use, ops)
            op = self.op(node, [self.operand(slot, ops) for slot in operands])
            ops.append(op)
            for slot, result in zip(node.results, op.results):
                if isinstance(slot, Value):
                    self.values[slot] = result
                elif slot:
                    ops.append(create_op("builtin.split", [result], list(map(_type, slot)), {}))
                    self.values.update(zip(slot, ops[-1].results))
        return ops

    def spare(
        self, node: Node, targets: set[int], last_use: Mapping[Value, Node | None], ops: list[Operation]
    ) -> list[Slot]:
        """An in-place op's operands, with a copy for each one whose old value is still wanted."""
        given_up: set[Value] = set()

        def kept(value: Value) -> Value:
            if (last_use.get(value) is node and value not in given_up) or value.opaque:
                given_up.add(value)
                return value
            ops.append(create_op("pd_op.assign", [self.values[value]], [_type(value)], {}))
            copy = Value(value.tensor, value.layout)
            self.values[copy] = ops[-1].results[0]
            return copy

        return [
            slot
            if at not in targets or not slot
            else kept(slot)
            if isinstance(slot, Value)
            else list(map(kept, slot))
            for at, slot in enumerate(node.operands)
        ]

    def operand(self, slot: Slot, ops: list[Operation]) -> SSAValue:
        if isinstance(slot, Value):
            return self.values[slot]
        members = [self.values[value] for value in slot or ()]
        ops.append(create_op("pir.null" if slot is None else "builtin.combine", members, [_type(slot)], {}))
        return ops[-1].results[0]

    def op(self, node: Node, operands: list[SSAValue]) -> Operation:
        origin: Operation | None = node.origin
        if origin is not None and pir_name(origin) != node.name:
            origin = None
        attributes, types = self.attributes(node, origin), [_type(slot) for slot in node.results]
        if node.mesh is not None and node.name != PYLAYER:
            placed = OpDist(
                node.mesh, _layouts(node.operands), _layouts(node.results), node.attrs.get("chunk_id", -1)
            )
            attributes["op_dist_attr"] = attribute_of(placed)
        if origin is not None and not node.blocks and not node.name.startswith(_PIR_DIALECTS):
            # A host compiler's op keeps its own class, properties and regions.
            return origin.create(
                operands=operands,
                result_types=types,
                properties={key: attributes.pop(key) for key in origin.properties},
                attributes=attributes,
                regions=[region.clone() for region in origin.regions],
                location=origin.location,
            )
        regions = [self.region(block) for block in node.blocks]
        return create_op(node.name, operands, types, attributes, regions, node.location)

    def attributes(self, node: Node, origin: Operation | None) -> dict[str, Attribute]:
        if id(node.attrs) not in self.converted:
            old = origin.attributes | origin.properties if origin else {}
            made = {
                key: old[key]
                if key in old and value_of(old[key]) is value
                else attribute_of(value, old.get(key))
                for key, value in node.attrs.items()
            }
            self.converted[id(node.attrs)] = node.attrs, made
        return self.converted[id(node.attrs)][1].copy()


_PIR_DIALECTS = ("pd_op.", "builtin.", "dist_op.", "comm.", "prim.", "pir.")


def _last_uses(block: Block, read_only: list[Value]) -> dict[Value, Node | None]:
    """The last reader of each value that the block owns; None for those that outlive it."""
    owned = {*block.args, *(value for node in block.nodes for value in leaves(node.results))}
    last: dict[Value, Node | None] = {v: node for node in block.nodes for v in uses(node) if v in owned}
    return last | dict.fromkeys(block.yields + read_only)
