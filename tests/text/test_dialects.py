"""Attributes and types as Python objects."""

import math

import numpy as np
import pytest
from xdsl.dialects import builtin
from xdsl.dialects.builtin import ModuleOp
from xdsl.utils.exceptions import VerifyException

import distir
from distir.dialects import comm, dist, pir
from distir.dialects.attributes import MeshAttr, OpDist, TensorDistAttr, attribute_of, kind_of, value_of
from distir.dialects.catalog import DIALECTS
from distir.dialects.naming import create_op
from distir.dialects.types import DistTensorType, describe, tensor_type
from distir.errors import LayoutError
from distir.formats.mlir import parse_mlir
from distir.formats.pir import format_attribute
from distir.graph.nodes import Word
from distir.layout import Layout, Mesh, Tensor
from distir.layout.tensor import ITEM_SIZES
from distir.ops.registry import all_ops


def through_mlir(attributes, types=()):
    return parse_mlir(str(ModuleOp([create_op("a.b", (), types, attributes)]))).body.block.first_op


def test_axis_names_are_ignored_by_equality_and_never_lost():
    named, other, bare = (Mesh([[4, 5], [6, 7]], names) for names in (("dp", "a b>"), ("x", "y"), None))
    for mesh in named, other, bare:
        layout = Layout(mesh, ((1, 0), ()))
        values = {"mesh": mesh, "layout": layout, "op": OpDist(mesh, (layout,))}
        attributes = {key: attribute_of(value) for key, value in values.items()}
        op = through_mlir(attributes, [tensor_type((8, -1), "float32", layout)])
        for found in attributes, op.attributes:
            assert {key: value_of(attr) for key, attr in found.items()} == values
            assert value_of(found["mesh"]).names == value_of(found["layout"]).mesh.names == mesh.names
            assert value_of(found["op"]).operands[0].mesh.names == mesh.names
        assert describe(op.results[0].type) == (Tensor((8, -1)), layout)
        assert describe(op.results[0].type)[1].mesh.names == mesh.names
    assert attribute_of(named) == attribute_of(bare) == MeshAttr(other) != MeshAttr(Mesh([4, 5, 6, 7]))
    assert (MeshAttr(named).size, MeshAttr(named).contains(5), MeshAttr(named).contains(0)) == (
        4,
        True,
        False,
    )


def test_constructors_verify():
    line = Layout(Mesh([0, 1]), ((0,),))
    with pytest.raises(VerifyException, match="cannot hold"):
        TensorDistAttr(line.mesh)
    with pytest.raises(VerifyException, match="cannot split dimension 0 of a tensor that has 0"):
        DistTensorType(builtin.ArrayAttr([]), builtin.f32, *tensor_type((2,), "float32", line).parameters[2:])
    with pytest.raises(LayoutError, match="does not fit"):
        tensor_type((2, 2), "float32", line)


@pytest.mark.parametrize("dtype", ITEM_SIZES)
def test_plain_types_are_builtin(dtype):
    made = tensor_type((3, -1), dtype)
    assert made == builtin.TensorType(made.element_type, [3, builtin.DYNAMIC_INDEX])
    assert describe(through_mlir({}, [made]).results[0].type) == (Tensor((3, -1), dtype), None)


def test_values_that_python_holds_equal_stay_apart():
    values = [1, 1.0, True, "a", Word("a"), (1,), (1.0,), (True,), ("a",), (Word("a"),), 0.0, -0.0]
    found = [value_of(attribute_of(value)) for value in values]
    assert list(map(repr, found)) == list(map(repr, values))
    assert [type(found[at]) for at in (3, 4)] == [type(found[at][0]) for at in (8, 9)] == [str, Word]
    assert attribute_of(0.0) != attribute_of(-0.0)
    assert through_mlir({"a": attribute_of(math.nan)}).attributes["a"] == attribute_of(math.nan)


def test_numpy_values_become_plain():
    assert repr(value_of(attribute_of([np.int64(3), np.float32(0.5)]))) == "(3, 0.5)"
    assert format_attribute(np.array([[1, 2]])) == "[[1,2]]"


def test_kinds_are_kept():
    shape = attribute_of((4, 6), kind="1.a_intarray")
    smaller = attribute_of((2, 6), like=shape)
    assert (kind_of(smaller), value_of(smaller)) == ("1.a_intarray", (2, 6))
    assert kind_of(through_mlir({"a": smaller}).attributes["a"]) == "1.a_intarray"
    assert kind_of(attribute_of((2, 6))) is None and smaller != attribute_of((2, 6))
    axes = attribute_of((1, 2), like=attribute_of((attribute_of(0, kind="0.a_i32"),)))
    assert (kind_of(axes), [kind_of(axis) for axis in axes.data]) == ("0.a_array", ["0.a_i32"] * 2)
    assert format_attribute(attribute_of(0.1 + 0.2, kind="0.a_f64")) == "0.30000000000000004"


def test_builtin_attributes_keep_their_types():
    assert attribute_of(7, like=builtin.IntegerAttr(1, builtin.i32)) == builtin.IntegerAttr(7, builtin.i32)
    assert value_of(attribute_of(2**40, like=builtin.IntegerAttr(1, builtin.i32))) == 2**40
    assert value_of(builtin.DenseArrayBase.from_list(builtin.i64, [1, -2])) == (1, -2)
    assert value_of(attribute_of(unit := builtin.UnitAttr())) is unit


def test_the_dialects_hold_every_registered_op():
    names = {op.name for name in ("pd_op", "prim") for op in DIALECTS[name]().operations}
    assert {name for name in all_ops() if name.startswith(("pd_op.", "prim."))} <= names


def test_ops_are_built_by_their_constructors():
    mesh = distir.parse_mesh("tp=2")
    rows, whole = Layout(mesh, ((0,),)), Layout(mesh, ((),))
    x = pir.DataOp("x", tensor_type((4,), "float32", rows))
    moved = dist.ReshardOp(x.result, whole)
    step = dist.StepOp("slice", [moved.result], [rows])
    local = dist.DtensorToLocalOp(step.outputs[0], shard := tensor_type((2,), "float32"))
    total = comm.AllReduceOp([local.result], [shard], group=[0, 1], reduce="sum")
    module = builtin.ModuleOp([x, moved, step, local, total, pir.ShadowOutputOp("y", total.outputs[0])])
    module.verify()
    assert total.group.get_values() == (0, 1) and step.kind.data == "slice"
    assert (
        moved.result.type.mesh.data == mesh
        and moved.result.type.placements.data[0].data == distir.Replicate()
    )
    assert str(parse_mlir(distir.to_mlir(module))) == str(module)
