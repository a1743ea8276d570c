import warnings
import weakref

import numpy as np
import pytest
from ml_dtypes import bfloat16
from runtime.programs import loop, matmul, mlp, mlp_inputs, mlp_output, nested_flow, numbers, planned

import distir
from distir import Builder, Mesh, Tensor, parse_layout
from distir.errors import RunError
from distir.graph.nodes import PYLAYER, Block, Node, Value
from distir.ops.builder import NodeBuilder

PAIR = Mesh([0, 1])


def custom(b, kernel, operands, *types):
    """A node that carries its own kernel."""
    results = [Value(tensor) for tensor in types]
    b.nodes.append(Node("test.custom", operands, results, {"kernel": kernel}))
    return results


def dist_op(b, name, operands, *types):
    """`types` are shapes, each with a mesh and placements where the result is distributed."""
    results = [
        Value(Tensor(shape), parse_layout(where[1], where[0], len(shape)) if where else None)
        for shape, *where in types
    ]
    b.nodes.append(Node(f"dist_op.{name}", operands, results, {}))
    return results


def test_a_module_runs_on_one_device():
    inputs = mlp_inputs()
    np.testing.assert_allclose(distir.run(mlp(), inputs)["y"], mlp_output(**inputs), rtol=1e-6)


@pytest.mark.parametrize("placements", [None, {"x": "S[0]"}, {"w": "S[0]"}])
def test_branches_nest_in_loops(placements):
    x, w = numbers(5, 4), numbers(4, 4, seed=1)
    program = planned(nested_flow(), [0, 1, 2], placements) if placements else nested_flow()
    want = 4 * np.tanh(np.tanh(x @ w) @ w)
    np.testing.assert_allclose(distir.run(program, {"x": x, "w": w})["y"], want, atol=1e-5)


def test_a_loop_may_never_turn_and_a_pylayer_reads_outer_values():
    b, inner = Builder(), NodeBuilder()
    x = b.input("x", (3,))
    same = loop(b, x, 0, lambda c, _, h: c.op("add", h, h))
    block = Block(inner.nodes, [], [inner.op("multiply", same, x)])
    b.nodes.append(Node(PYLAYER, [same], [y := Value(x.tensor)], {}, blocks=[block]))
    b.fetch("y", y)
    assert distir.run(Block(b.nodes), {"x": [1, -2, 3]})["y"].tolist() == [1, 4, 9]


@pytest.mark.parametrize("batch", [0, 1, 3, 9])
def test_one_plan_serves_any_batch(batch):
    plan, inputs = planned(mlp(-1), [0, 1, 2, 3], {"x": "S[0]"}), mlp_inputs(batch)
    np.testing.assert_allclose(distir.run(plan, inputs)["y"], mlp_output(**inputs), atol=1e-5, strict=True)


def test_an_op_without_a_kernel_is_refused_before_any_work():
    b, calls = Builder(), []
    (x,) = custom(b, lambda: calls.append(1) or (np.ones(2),), [], Tensor((2,)))

    def body(inner, _, h):
        inner.nodes.append(Node("mine.mystery", [h], [result := Value(h.tensor)], {}))
        return result

    b.fetch("y", loop(b, x, 1, body))
    with pytest.raises(RunError, match=r"mine\.mystery has no kernel"):
        distir.run(Block(b.nodes), {})
    assert not calls


def test_a_failing_kernel_names_its_line():
    b = Builder()
    b.fetch("y", b.op("gather", b.input("x", (3, 2)), b.input("i", (1,), "int64"), 0))
    module = distir.parse(distir.to_pir(b.module()), "model.pir")
    with pytest.raises(RunError, match=r"model\.pir:5:\d+: .*pd_op\.gather"):
        distir.run(module, {"x": numbers(3, 2), "i": [7]})


def test_results_must_be_as_declared():
    for kernel, message in [
        (lambda: (np.ones(3),), r"gives shape \[3\]"),
        (lambda: (None,), "does not compute"),
    ]:
        b = Builder()
        b.fetch("y", *custom(b, kernel, [], Tensor((2,))))
        with pytest.raises(RunError, match=message):
            distir.run(Block(b.nodes), {})


def test_an_unused_by_product_may_be_missing():
    b = Builder()
    b.fetch("y", custom(b, lambda: (2.5, None), [], Tensor(()), Tensor((4,)))[0])
    np.testing.assert_array_equal(distir.run(Block(b.nodes), {})["y"], np.float32(2.5), strict=True)


def test_values_are_freed_after_their_last_use():
    b, made, alive = Builder(), [], []

    def link(_=None):
        alive.append(sum(ref() is not None for ref in made))
        made.append(weakref.ref(array := np.zeros(2, np.float32)))
        return (array,)

    values = []
    for _ in range(5):
        values = custom(b, link, values, Tensor((2,)))
    b.fetch("y", *values)
    distir.run(Block(b.nodes), {})
    assert alive == [0, 1, 1, 1, 1]


def test_numpy_does_not_warn():
    b = Builder()
    b.fetch("y", b.op("log", b.input("x", (2,))))
    with warnings.catch_warnings(action="error"):
        y = distir.run(b.module(), {"x": [0.0, -1.0]})["y"]
    np.testing.assert_array_equal(y, [-np.inf, np.nan])


def test_narrow_floats_are_computed_in_float32_and_rounded_once():
    b = Builder()
    x = b.input("x", (1, 600), "bfloat16")
    b.fetch("y", matmul(b, x, b.op("transpose", x, perm=(1, 0))))
    y = distir.run(b.module(), {"x": np.ones((1, 600))})["y"]
    assert (y.dtype, y.item()) == (bfloat16, 600)  # a sum kept in bfloat16 stops at 256


def test_outputs_share_no_memory_with_inputs_or_later_runs():
    b = Builder()
    b.fetch("same", b.input("x", (2,)))
    b.fetch("constant", b.full((2,), 3.0, "float32"))
    session, x = distir.Session(b.module()), np.ones(2, np.float32)
    for array in session({"x": x}).values():
        array[:] = 0
    assert x.tolist() == [1, 1] and x.flags.writeable
    assert session({"x": x})["constant"].tolist() == [3, 3]


@pytest.mark.parametrize("sharded", [False, True])
def test_a_step_runs_again_on_its_own_state(sharded):
    b = Builder()
    w = b.parameter("w", (5,))
    b.fetch("doubled", b.op("add_", w, w))
    program = planned(b.module(), [0, 1], {"w": "S[0]"}) if sharded else b.module()
    start = numbers(5)
    assert list(distir.run(program, {"w": start})) == ["doubled"]
    twice = distir.run(program, distir.run(program, {"w": start}, state=True), state=True)
    np.testing.assert_array_equal(twice["w"], 4 * start)


def test_the_seed_and_the_turn_of_a_loop_choose_random_values():
    b = Builder()
    half = b.input("half", (64,))
    b.fetch(
        "y", loop(b, b.op("subtract", half, half), 2, lambda c, _, h: c.op("add", h, c.op("bernoulli", half)))
    )
    session = distir.Session(b.module(), {"half": np.full(64, 0.5)})
    first = session({})["y"]
    assert set(first.tolist()) == {0, 1, 2}
    assert np.array_equal(session({}, seed=0)["y"], first)
    assert not np.array_equal(session({}, seed=1)["y"], first)


def local_rows(b):
    return dist_op(b, "dtensor_to_local", [b.shard(b.input("x", (4, 3)), PAIR, "S[0]")], [(2, 3)])[0]


@pytest.mark.parametrize(
    ("placement", "shape", "join"),
    [("S[0]", (4, 3), np.vstack), ("S[1]", (2, 6), np.hstack), ("P(max)", (2, 3), lambda ps: np.max(ps, 0))],
)
def test_ops_in_a_local_view_run_once_for_each_rank(placement, shape, join):
    b, x = Builder(), numbers(4, 3)
    local = loop(b, local_rows(b), 2, lambda c, _, h: c.op("flip", c.op("add", h, h), axis=(0,)))
    local = b.op("flip", local, axis=(0,))
    b.fetch("y", *dist_op(b, "dtensor_from_local", [local], (shape, PAIR, placement)))
    want = join([4 * x[1::-1], 4 * x[:1:-1]])
    np.testing.assert_array_equal(distir.run(Block(b.nodes), {"x": x})["y"], want)


def test_a_local_value_that_differs_is_no_output_and_no_replica():
    b = Builder()
    b.fetch("y", local_rows(b))
    with pytest.raises(RunError, match="differs between ranks"):
        distir.run(Block(b.nodes), {"x": numbers(4, 3)})
    b = Builder()
    b.fetch("y", *dist_op(b, "dtensor_from_local", [local_rows(b)], ((2, 3), PAIR, "R")))
    with pytest.raises(RunError, match="ranks 0 and 1 should hold the same"):
        distir.run(Block(b.nodes), {"x": numbers(4, 3)})


def test_moe_ops_and_dist_reshape_act_on_the_pieces():
    b, x = Builder(), numbers(2, 4)
    columns = b.shard(b.input("x", (2, 4)), PAIR, "S[1]")
    b.fetch("flat", *dist_op(b, "dist_reshape", [columns], ((8,), PAIR, "S[0]")))
    halves = dist_op(b, "moe_sub_mesh_tensors", [columns], ((2, 2), Mesh([0]), "R"), ((2, 2), Mesh([1]), "R"))
    b.fetch("rows", *dist_op(b, "moe_global_mesh_tensor", halves, ((4, 2), PAIR, "S[0]")))
    outputs, rows = distir.run(Block(b.nodes), {"x": x}), np.vstack([x[:, :2], x[:, 2:]])
    np.testing.assert_array_equal(outputs["rows"], rows)
    np.testing.assert_array_equal(outputs["flat"], rows.ravel())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": None, "X": 0}, "missing input: 'x'; the program has no input named 'X'"),
        ({"x": np.zeros((4, 5))}, r"'x' has shape \[4, 5\], but must have \[5, 4\]"),
        ({"x": np.zeros((5, 4), complex)}, "'x' holds complex128, but must hold float32"),
        ({"x": np.full((5, 4), "a")}, "'x' holds <U1"),
        ({"x": [[1], [2, 3]]}, "'x' is not an array"),
    ],
)
def test_bad_inputs_are_named(change, message):
    inputs = {name: array for name, array in (mlp_inputs() | change).items() if array is not None}
    with pytest.raises(RunError, match=message):
        distir.run(mlp(), inputs)


def test_integer_inputs_convert_only_if_they_stay_exact():
    b = Builder()
    b.fetch("y", b.input("x", (1,), "int8"))
    assert distir.run(b.module(), {"x": [-128]})["y"].dtype == np.int8
    for wrong, message in ([128], "do not fit in int8"), ([1.0], "holds float64"):
        with pytest.raises(RunError, match=message):
            distir.run(b.module(), {"x": wrong})


def test_a_run_that_cannot_fit_is_refused_before_it_allocates():
    b = Builder()
    b.fetch("y", matmul(b, b.input("x", (-1, 1)), b.input("w", (1, 1 << 24))))
    huge = {
        "x": np.broadcast_to(np.float32(1), (1 << 24, 1)),
        "w": np.broadcast_to(np.float32(1), (1, 1 << 24)),
    }
    with pytest.raises(RunError, match=r"needs about 1,048,576\.1 GiB of memory"):
        distir.run(b.module(), huge)


def test_a_session_binds_weights_that_inputs_may_override():
    inputs = mlp_inputs()
    session = distir.Session(planned(mlp(), [0, 1], {"w1": "S[1]"}), inputs)
    for change in {}, {"x": -inputs["x"]}, {"w1": 2 * inputs["w1"]}, {}:
        np.testing.assert_allclose(session(change)["y"], mlp_output(**inputs | change), atol=1e-5)
