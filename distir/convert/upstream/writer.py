"""Makes a function, and the ops of upstream MLIR and of host compilers, in types that their verifiers take.

Layouts are the encodings of builtin tensors here. A scalar cannot have one, and an op with no rule is given
plain tensors; once propagated, such values are replicated on the mesh of their op's operands, or on that in
their op's attribute `replicated_on`. Where one op wants a value in another of these forms than it has, a
`tensor` op converts it, which the reader passes over.
"""

from collections.abc import Sequence

from xdsl.dialects import func, scf, tensor
from xdsl.dialects.builtin import ArrayAttr, BytesAttr, DenseIntOrFPElementsAttr, DictionaryAttr, TensorType
from xdsl.ir import Attribute, Operation, Region, SSAValue
from xdsl.irdl import IRDLOperation

from distir.convert.upstream.attributes import DERIVED, captured, tensor_of
from distir.convert.upstream.functions import beside
from distir.convert.writer import COPIES, Writer, is_foreign
from distir.dialects.attributes import DEFAULT_MESH, OP_MESH, REPLICATED_ON, attribute_of, value_of
from distir.dialects.naming import create_op
from distir.dialects.syntax.mlir_floats import with_exact_splat
from distir.dialects.types import (
    LayoutAttr,
    describe,
    dtype_of,
    element_type,
    encoded,
    layout_attr,
    tensor_type,
)
from distir.dialects.xdsl_internals import set_type
from distir.graph.control_flow import ControlFlow
from distir.graph.nodes import (
    INPUT_NAMES,
    OUTPUT_NAMES,
    SCF_FOR,
    UPSTREAM_DIALECTS,
    Block,
    Node,
    Slot,
    Value,
    leaves,
    lineage,
    operand_mesh,
    port,
    typed_mesh,
)
from distir.ops.analysis import call_of, rule_of


def _is_scalar(value: Value) -> bool:
    return any(each.is_scalar for each in lineage(value))


def _plain_type(value: Value, is_scalar: bool) -> Attribute:
    """A value's type without its layout."""
    opaque: Attribute | None = value.opaque
    return opaque or (element_type(value.dtype) if is_scalar else tensor_type(value.shape, value.dtype))


class HostWriter(Writer):
    """The writer for a program that is a function, or has ops with classes of their own."""

    def __init__(self, program: Block, read_only: list[Value]) -> None:
        super().__init__(read_only, names_values=True)
        self._program = program
        signature = program.function.function_type if program.function else None
        has_scalars = signature is not None and any(map(dtype_of, (*signature.inputs, *signature.outputs)))
        origins = (node.origin for node in program.walk() if is_foreign(node))
        self._encodes = has_scalars or any(isinstance(origin, IRDLOperation) for origin in origins)

    def module_ops(self) -> list[Operation]:
        program = self._program
        if program.function is None:
            return self.ops(program, program.nodes)
        return beside(program.module, program.function, self._function(program))

    def type(self, slot: Slot) -> Attribute:
        return encoded(super().type(slot)) if self._encodes else super().type(slot)

    def copy_for(self, node: Node) -> str:
        return COPIES[0] if node.name.startswith("pd_op.") or self._program.function is None else COPIES[1]

    def operand(self, slot: Slot, ops: list[Operation]) -> SSAValue:
        return (
            self._converted(slot, self.type(slot), ops)
            if isinstance(slot, Value)
            else super().operand(slot, ops)
        )

    def region(self, block: Block) -> Region:
        body = self.arguments(block.args, list(map(self.type, block.args)))
        ops = self.ops(block, block.nodes)
        yielded = [self.operand(value, ops) for value in block.yields]
        body.add_ops([*ops, create_op("cf.yield", yielded, [], {})])
        return Region(body)

    def _converted(self, value: Value, type: Attribute, ops: list[Operation]) -> SSAValue:
        """A value in one of the forms of its type."""
        held = self.values[value]
        if held.type is type or held.type == type or value.opaque:
            return held
        convert = (
            tensor.FromElementsOp
            if dtype_of(held.type)
            else tensor.ExtractOp
            if dtype_of(type)
            else tensor.CastOp
        )
        ops.append(convert.create(operands=[held], result_types=[type]))
        ops[-1].results[0].name_hint = held.name_hint
        return ops[-1].results[0]

    def _type_as(self, value: Value, is_scalar: bool) -> Attribute:
        return _plain_type(value, True) if is_scalar else self.type(value)

    def _function(self, program: Block) -> Operation:
        old, inputs, outputs = program.function, program.inputs(), program.outputs()
        args = list(map(port, inputs.values()))
        body = self.arguments(args, [self._type_as(value, _is_scalar(value)) for value in args])
        for name, arg in zip(inputs, body.args):
            arg.name_hint = name if arg.is_valid_name(name) else None
        ops = self.ops(
            program, [node for node in program.nodes if node.name not in INPUT_NAMES | OUTPUT_NAMES]
        )
        old_types = old.function_type.outputs.data
        named = old.attributes.get("output_names")
        old_names = value_of(named) if named else [f"result{at}" for at in range(len(old_types))]
        scalars = {name for name, type in zip(old_names, old_types) if dtype_of(type)}
        returned = [
            self._converted(
                value := port(node), self._type_as(value, name in scalars and not _is_pending(value)), ops
            )
            for name, node in outputs.items()
        ]
        body.add_ops([*ops, func.ReturnOp(*returned)])
        layouts = [
            {LayoutAttr.name: layout_attr(v.layout)} if v.layout and _is_scalar(v) else {} for v in args
        ]
        made = func.FuncOp(
            old.sym_name.data,
            (body.arg_types, [value.type for value in returned]),
            Region(body),
            old.sym_visibility,
            arg_attrs=ArrayAttr([DictionaryAttr(each) for each in layouts]) if any(layouts) else None,
        )
        made.location = old.location
        made.attributes = {key: attr for key, attr in old.attributes.items() if key not in _WRITTEN_ANEW}
        if list(inputs) != [arg.name_hint for arg in body.args]:
            made.attributes["input_names"] = attribute_of(tuple(inputs))
        if list(outputs) != [f"result{at}" for at in range(len(outputs))]:
            made.attributes["output_names"] = attribute_of(tuple(outputs))
        return made

    def op(self, node: Node, slots: Sequence[Slot], ops: list[Operation]) -> Operation:
        if not is_foreign(node):
            return super().op(node, slots, ops)
        origin: Operation = node.origin
        attributes = dict(self.attributes(node, DERIVED if node.name.startswith(UPSTREAM_DIALECTS) else ()))
        if node.blocks:
            operands, types, regions = self._structured_control_flow(node, ops)
        else:
            operands, types, regions = self._with_own_regions(node, slots, ops)
        if node.mesh is not None and _hides_layouts(node, types):
            attributes[REPLICATED_ON] = attribute_of(node.mesh)
        elif node.mesh is not None and node.mesh != typed_mesh(node):
            attributes[OP_MESH] = attribute_of(node.mesh)
        properties = {key: attributes.pop(key) for key in origin.properties}
        for key, attr in properties.items():
            if node.name == "arith.constant" and isinstance(attr, DenseIntOrFPElementsAttr):
                properties[key] = _retyped_dense(attr, types[0], node)
        return origin.create(
            operands=operands,
            result_types=types,
            properties=properties,
            attributes=attributes,
            regions=regions,
            location=origin.location,
        )

    def _with_own_regions(
        self, node: Node, slots: Sequence[Slot], ops: list[Operation]
    ) -> tuple[list[SSAValue], list[Attribute], list[Region]]:
        """The operands, result types and regions of an op whose regions distir only copies."""
        origin: Operation = node.origin
        is_plain = self._encodes and isinstance(origin, IRDLOperation) and _wants_plain_types(node)
        # The inputs of a `linalg` op may have any encoding.
        free = origin.operands[: node.attrs["structure"].inputs] if "structure" in node.attrs else ()

        def type_like(slot: Slot, old: SSAValue) -> Attribute:
            is_scalar = dtype_of(old.type) is not None
            if isinstance(slot, Value) and (is_scalar or (is_plain and old not in free)):
                return _plain_type(slot, is_scalar)
            return self.type(slot)

        olds, count = [*origin.operands, *captured(origin)], len(origin.operands)
        news = [
            self._converted(slot, type_like(slot, old), ops)
            if isinstance(slot, Value)
            else self.operand(slot, ops)
            for slot, old in zip(slots, olds)
        ]
        regions = [Region() for _ in origin.regions]
        for old_region, region in zip(origin.regions, regions):
            old_region.clone_into(region, 0, dict(zip(olds[count:], news[count:])))
        _follow_element_types(regions, olds, news)
        return news[:count], list(map(type_like, node.results, origin.results)), regions

    def _structured_control_flow(
        self, node: Node, ops: list[Operation]
    ) -> tuple[list[SSAValue], list[Attribute], list[Region]]:
        """The operands, result types and regions of an `scf.for` or an `scf.if`."""
        flow = ControlFlow(node)
        types = [self._type_as(value, _is_scalar(value)) for value in flow.results]
        operands = [self._converted(value, _plain_type(value, True), ops) for value in flow.controls]
        operands += [self._converted(value, type, ops) for value, type in zip(flow.initial, types)]
        regions = []
        for block in node.blocks:
            counters = [_plain_type(value, True) for value in flow.counters]
            body, inner = (
                self.arguments(block.args, counters + types[: len(flow.arguments)]),
                self.ops(block, block.nodes),
            )
            yielded = [self._converted(value, type, inner) for value, type in zip(block.yields, types)]
            body.add_ops([*inner, scf.YieldOp(*yielded)])
            regions.append(Region(body))
        return operands, types, regions


_WRITTEN_ANEW = (DEFAULT_MESH, "input_names", "output_names")


def _wants_plain_types(node: Node) -> bool:
    """Whether an op has no layouts yet, or has no rule. Its verifier may then refuse those of its
    operands."""
    layouts = [value.layout for value in leaves(node.results) if value.layout]
    return not layouts or (all(layout.is_replicated for layout in layouts) and rule_of(call_of(node)) is None)


def _hides_layouts(node: Node, types: Sequence[Attribute]) -> bool:
    """Whether an op has values whose layouts neither their types nor the op's operands tell."""
    follows_operands = (
        node.name.startswith(UPSTREAM_DIALECTS) and not node.blocks and operand_mesh(node) == node.mesh
    )
    for value, type in zip(leaves(node.results), types):
        described = describe(type)
        if value.layout and (described[1] is None if described else not follows_operands):
            return True
    return node.name == SCF_FOR  # for its counter


def _is_pending(value: Value) -> bool:
    return value.layout is not None and bool(value.layout.pending)


def _retyped_dense(dense: DenseIntOrFPElementsAttr, type: Attribute, node: Node) -> Attribute:
    """A constant's elements under its result's type, which for a splat may be a shard's."""
    assert isinstance(type, TensorType)
    data, size = node.attrs.get("data"), dense.get_element_type().compile_time_size
    elements = (
        BytesAttr(data * type.element_count()) if data is not None and len(data) == size else dense.data
    )
    return with_exact_splat(DenseIntOrFPElementsAttr(type, elements))


def _follow_element_types(
    regions: Sequence[Region], olds: Sequence[SSAValue], news: Sequence[SSAValue]
) -> None:
    """Retype the scalars in an op's regions as its operands were, which happens when a sum is widened."""
    pairs = [(tensor_of(old.type), tensor_of(new.type)) for old, new in zip(olds, news)]
    changed = {a.dtype: b.dtype for a, b in pairs if a and b and a.dtype != b.dtype}
    blocks = [block for region in regions for block in region.blocks] if changed else []
    for value in (
        value for block in blocks for value in (*block.args, *(r for op in block.ops for r in op.results))
    ):
        if (dtype := dtype_of(value.type)) in changed:
            set_type(value, element_type(changed[dtype]))
