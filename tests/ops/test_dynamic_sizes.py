"""Dimensions of -1: shapes computed from them, and sizes that turn out to differ."""

import numpy as np
import pytest
from ops.harness import floats

import distir
from distir.errors import DistirError
from distir.graph.nodes import Node, Value
from distir.layout import Tensor

MESH, SPLITTING = distir.Mesh([0, 1]), distir.CostModel(latency=0, flops=1)


def split(module, **placements):
    return distir.partition(distir.annotate(module, MESH, placements), SPLITTING)


def sizes_of(b, x):
    shape = b.op("shape64", x)
    return [b.op("slice", shape, (at,), (at + 1,), axes=[0], decrease_axis=[0]) for at in range(x.ndim)]


def computed(b, name, x, sizes):
    """As Paddle spells an op whose shape is a mixture of numbers and of scalars."""
    scalars = [n if isinstance(n, Value) else b.full((), n, "int64") for n in sizes]
    result = Value(Tensor(tuple(-1 if isinstance(n, Value) else n for n in sizes)))
    b.nodes.append(Node(f"pd_op.{name}", [x, b.op("stack", scalars, axis=0)], [result], {}))
    return result


@pytest.mark.parametrize("batch", [0, 1, 5])
@pytest.mark.parametrize("dim", [0, 1])
def test_a_reshape_to_measured_sizes_and_its_gradient_stay_split(batch, dim):
    b = distir.Builder()
    x = b.input("x", (-1, -1, 6))
    rows, length, _ = sizes_of(b, x)
    y = b.op("tanh", x)
    heads = computed(b, "reshape", y, [rows, length, 2, 3])
    b.output("y", computed(b, "reshape", heads, [rows, length, -1]))
    b.output("grad", b.op("assign", y))
    b.nodes.insert(-2, Node("pd_op.reshape_grad", [y, heads], [grad := Value(y.tensor)], {}))
    b.nodes[-2].operands = [grad]
    plan, data = split(b.module(), x=f"S[{dim}]"), floats(batch, 3, 6)
    assert plan.report.collectives == 0
    for result in distir.run(plan, {"x": data}).values():
        np.testing.assert_allclose(result, np.tanh(data), rtol=1e-6)


def test_measured_sizes_that_change_places_are_not_taken_for_the_same():
    b = distir.Builder()
    x = b.input("x", (-1, -1, 2))
    rows, length, _ = sizes_of(b, x)
    b.output("y", computed(b, "reshape", x, [length, rows, 2]))
    data = floats(5, 3, 2)
    np.testing.assert_array_equal(
        distir.run(split(b.module(), x="S[0]"), {"x": data})["y"], data.reshape(3, 5, 2)
    )


def test_a_size_is_known_in_a_tensor_that_was_made_to_it():
    b = distir.Builder()
    x = b.input("x", (-1, -1, 4))
    rows, length, _ = sizes_of(b, x)
    y = b.op("add", x, computed(b, "expand", b.input("bias", (4,)), [rows, length, 4]))
    b.output("y", computed(b, "reshape", y, [rows, length, 2, 2]))
    plan, data, bias = split(b.module(), x="S[0]"), floats(5, 3, 4), floats(4)
    assert "2x2xf32" not in "".join(line for line in plan.text(0).splitlines() if "comm." in line)
    assert "shard:" in plan.text(0)
    np.testing.assert_array_equal(
        distir.run(plan, {"x": data, "bias": bias})["y"], (data + bias).reshape(5, 3, 2, 2)
    )


def sum_of_two():
    b = distir.Builder()
    b.output("z", b.op("add", b.input("x", (-1, 4)), b.input("y", (-1, 4))))
    return b.module()


@pytest.mark.parametrize("rows", [2, 5])
def test_a_split_size_that_turns_out_to_broadcast_is_an_error(rows):
    plan = split(sum_of_two(), x="S[0]", y="S[0]")
    with pytest.raises(DistirError, match="declare it as 1") as raised:
        distir.run(plan, {"x": floats(rows, 4), "y": floats(1, 4)})
    assert '"add"' in raised.value.location.text


def test_a_whole_dynamic_size_may_broadcast():
    x, y = floats(2, 4), floats(1, 4)
    np.testing.assert_array_equal(
        distir.run(split(sum_of_two(), x="S[1]", y="S[1]"), {"x": x, "y": y})["z"], x + y
    )


def test_sizes_of_one_origin_need_no_guard():
    b = distir.Builder()
    x = b.input("x", (-1, 4))
    b.output("y", b.op("add", x, b.op("tanh", x)))
    assert "same_size" not in split(b.module(), x="S[0]").text(0)


FLATTENED = """{
    (%0) = "pd_op.data" () {name:"x"} : () -> tensor<-1x4xf32>
    (%1) = "pd_op.flatten" (%0) {start_axis:0,stop_axis:1} : (tensor<-1x4xf32>) -> tensor<-4xf32>
    (%2) = "pd_op.fetch" (%1) {col:0,name:"y"} : (tensor<-4xf32>) -> tensor<-4xf32>
}
"""


def test_any_negative_size_of_a_result_is_dynamic_and_prints_as_it_was():
    module, x = distir.parse(FLATTENED), floats(3, 4)
    assert distir.to_pir(module) == FLATTENED
    np.testing.assert_array_equal(distir.run(split(module, x="S[0]"), {"x": x})["y"], x.ravel())


def test_an_input_has_no_negative_size_but_minus_one():
    with pytest.raises(DistirError, match="cannot have the size -3"):
        distir.run(distir.parse(FLATTENED.replace("-1x", "-3x")), {})
