import numpy as np
import pytest
from ops.harness import check, example, floats, integers, on_each

from distir.errors import CompileError
from distir.graph.nodes import Value
from distir.layout import Tensor
from distir.ops.builder import NodeBuilder

X = floats(5, 2)

EXAMPLES = [
    example("full", shape=(50, 2), value=7, dtype="int32", expect=np.full((50, 2), 7)),
    example("full", shape=(5, 2), value=1 + 2j, dtype="complex64", expect=np.full((5, 2), 1 + 2j)),
    example("full_", X, shape=(5, 2), value=3, dtype="float32", expect=np.full((5, 2), 3)),
    example("full_int_array", value=(3, -1), dtype="int64", expect=[3, -1]),
    example("full_with_tensor", np.float32(2.5), (5, 2), dtype="int64", expect=np.full((5, 2), 2)),
    example("empty", (5, 2), dtype="float32", expect=np.zeros((5, 2))),
    example("full_like", X, 7.0, dtype="bool", expect=np.ones((5, 2)), dynamic=(5,)),
    example("empty_like", X, dtype="int32", expect=np.zeros((5, 2))),
    example("fill", X, 7.0, expect=np.full((5, 2), 7)),
    example("assign_value", shape=(2, 1), values=(1, -0.0), dtype="bool", expect=[[True], [False]]),
    example("assign_value_", floats(2), shape=(2,), values=(1.5, -2), dtype="float32", expect=[1.5, -2]),
    example("arange", 9.0, -3.0, -2.0, dtype="int32", expect=[9, 7, 5, 3, 1, -1]),
    example("arange", 0.5, 1.1, 0.25, dtype="float32", expect=[0.5, 0.75, 1]),
    example("arange", 0.0, 0.6, 0.2, dtype="float32", expect=[0, 0.2, 0.4]),
    example("fill_grad", X, 7.0, expect=np.zeros((5, 2))),
    example("arange", 0, np.int64(3), 1, dtype="int64", expect=[0, 1, 2]),
    example("arange", 3, 0, 1, dtype="int64", expect=[]),
    example("linspace", 0.0, 10.0, 4, dtype="int32", expect=[0, 3, 6, 10]),
    example("eye", 2, 3, dtype="float32", expect=[[1, 0, 0], [0, 1, 0]]),
    example("eye", 2, -1, dtype="int64", expect=[[1, 0], [0, 1]]),
    example("assign", X, expect=X),
    example("share_data", X, expect=X),
    example("assign_out_", X, floats(5, 2), expect=X),
    example("increment", integers(1), value=2.0, expect=lambda x: x + 2),
    *[
        example(name, X, dynamic=dynamic, expect=expect)
        for name, expect in (("shape", [5, 2]), ("shape64", [5, 2]), ("numel", 10))
        for dynamic in ((), (5,), (5, 2))
    ],
    example("prim.extent", X, dim=0, dynamic=(5,), expect=5),
]


test_every_split_matches_one_device = on_each(EXAMPLES, check)


@pytest.mark.parametrize(
    ("dtype", "value", "held"),
    [("float32", 0.1, 0.10000000149011612), ("bfloat16", 257, 256), ("int64", -2.7, -2), ("bool", 3, True)],
)
def test_a_constant_is_known_as_its_type_holds_it(dtype, value, held):
    assert NodeBuilder().full((2,), value, dtype).tensor.value == (held, held)


def test_arithmetic_on_a_static_shape_is_known_at_compile_time():
    b, x = NodeBuilder(), Value(Tensor((6, 4)))
    rows = b.op("slice", b.op("shape64", x), (0,), (1,), axes=(0,), decrease_axis=(0,))
    half = b.op("floor_divide", rows, b.full((), 2, "int64"))
    assert b.op("reshape", x, b.op("stack", [half, b.full((), -1, "int64")], axis=0)).shape == (3, 8)


def test_a_range_that_never_ends_is_refused():
    with pytest.raises(CompileError, match="the step is 0"):
        NodeBuilder().op("arange", 0, 3, 0, dtype="int64")
