"""Dimensions that a reshape merges stay split by their parts, through ops that treat all rows alike."""

import numpy as np
import pytest
from distir.passes.box import BoxPass
from distir.passes.canonicalize import CanonicalizePass, canonicalize
from distir.passes.canonicalize.merged_dims import parted_forms
from distir.passes.fuse import FusePass
from distir.passes.lower import LowerPass
from distir.passes.propagate import PropagatePass
from hypothesis import given, settings
from hypothesis import strategies as st
from xdsl.context import Context

import distir
from distir.convert.from_xdsl import read
from distir.errors import RunError
from distir.formats.mlir import parse_mlir
from distir.graph.nodes import MERGED, STEP, Node, Value
from distir.passes import propagate as propagation
from distir.planning.step import LOCAL_KINDS

MESH = distir.parse_mesh("dp=2,tp=4")
BOTH = "S[0],S[1]"
SHAPES = [
    pytest.param((8, 8), (8, 8), id="even"),
    pytest.param((3, 5), (3, 5), id="uneven"),
    pytest.param((8, -1), (8, 6), id="dynamic sequence"),
    pytest.param((-1, 4), (3, 4), id="dynamic batch"),
    pytest.param((-1, -1), (3, 5), id="dynamic"),
    pytest.param((-1, -1), (1, 2), id="dynamic with empty shards"),
]


def distinct(*shape, seed=0):
    size = int(np.prod(shape))
    steps = np.random.default_rng([seed, *shape]).permutation(size) + 0.3
    return (2 * steps / max(size, 1) - 1).reshape(shape).astype("float32")


def sizes_of(b, x, *dims):
    """The sizes of some dimensions, as a traced model has them."""
    shape = b.op("shape64", x)
    return [
        b.op("slice", shape, [dim], [dim + 1], axes=[0], decrease_axis=[0], infer_flags=[1]) for dim in dims
    ]


def reshape(b, x, like, dims, rest):
    """`x` in the sizes of some dimensions of `like`, followed by `rest`."""
    shape = [*(like.shape[dim] for dim in dims), *rest]
    if shape.count(-1) < 2:
        return b.op("reshape", x, shape)
    fixed = [b.op("full", shape=[], value=n, dtype="int64") for n in rest]
    operands, result = [x, [*sizes_of(b, like, *dims), *fixed]], Value(distir.Tensor(tuple(shape)))
    b.nodes.append(Node("pd_op.reshape", operands, [result], {}))
    return result


def checked(b, layouts, inputs, mesh=MESH, **options):
    """The plan of a program, whose results are those of one device."""
    module = b.module()
    expected = distir.run(module, inputs)
    plan = distir.partition(distir.annotate(module, mesh, layouts), **options)
    for name, got in distir.run(plan, inputs).items():
        np.testing.assert_allclose(got, expected[name], rtol=2e-4, atol=2e-5, strict=True, err_msg=name)
    assert MERGED not in plan.text(mesh.ids[-1])
    return plan


def moves(plan):
    """The kind of each collective's tensors, and their shapes."""
    steps = [n for n in plan.boxed.walk() if n.name == STEP and n.attrs["kind"] not in LOCAL_KINDS]
    return {(node.attrs["kind"], value.shape) for node in steps for value in node.operands}


@pytest.mark.parametrize(("declared", "actual"), SHAPES)
def test_a_flattened_layer_moves_nothing(declared, actual):
    b = distir.Builder()
    x, w, bias = b.input("x", [*declared, 4]), b.input("w", [4, 6]), b.input("bias", [6])
    rows = b.op("gelu", b.op("add", b.op("matmul", b.op("reshape", x, [-1, 4]), w), bias), approximate=False)
    rows = b.op("layer_norm", rows, bias, bias, epsilon=1e-5, begin_norm_axis=1)
    rows = b.op("transpose", b.op("matmul", w, b.op("transpose", rows, perm=[1, 0])), perm=[1, 0])
    b.output("y", b.op("add", reshape(b, b.op("softmax", rows, axis=-1), x, (0, 1), [4]), x))
    inputs = {"x": distinct(*actual, 4), "w": distinct(4, 6), "bias": distinct(6)}
    plan = checked(b, {"x": BOTH, "y": BOTH, "w": "R,R", "bias": "R,R"}, inputs, strict=True)
    assert plan.report.collectives == 0
    assert [node.name for node in plan.graph(0).nodes].count("pd_op.reshape") <= 2


@pytest.mark.parametrize("spelling", ["matmul_grad", "transpose_x", "transpose"])
@pytest.mark.parametrize(("declared", "actual"), SHAPES[::2])
def test_a_weights_gradient_is_only_summed(declared, actual, spelling):
    b = distir.Builder()
    x, dy, w = b.input("x", [*declared, 4]), b.input("dy", [*declared, 6]), b.input("w", [4, 6])
    rows = b.op("flatten", x, start_axis=0, stop_axis=1)
    y = b.op("matmul", rows, w)
    b.output("y", reshape(b, y, x, (0, 1), [6]))
    drows = b.op("reshape_grad", y, dy)
    if spelling == "matmul_grad":
        dx, dw = b.multi("matmul_grad", rows, w, drows)
    else:
        dx, turned = b.op("matmul", drows, w, transpose_y=True), spelling == "transpose_x"
        dw = b.op(
            "matmul", rows if turned else b.op("transpose", rows, perm=[1, 0]), drows, transpose_x=turned
        )
    b.output("dx", b.op("flatten_grad", x, dx))
    b.output("dw", dw)
    inputs = {"x": distinct(*actual, 4), "dy": distinct(*actual, 6), "w": distinct(4, 6)}
    layouts = dict.fromkeys(["x", "y", "dx", "dy"], BOTH) | {"w": "R,R", "dw": "R,R"}
    assert moves(checked(b, layouts, inputs, cost=distir.CostModel(latency=0))) <= {
        (kind, (4, 6)) for kind in ("all_reduce", "reduce_scatter", "all_gather")
    }


@pytest.mark.parametrize("layout", [BOTH, "S[1],S[2]"])
@pytest.mark.parametrize(("declared", "actual"), SHAPES[::2])
def test_a_loss_leaves_the_logits_in_place(declared, actual, layout):
    b = distir.Builder()
    x, labels = b.input("x", [*declared, 400]), b.input("labels", declared, "int64")
    rows, picks = b.op("reshape", x, [-1, 400]), b.op("reshape", labels, [-1, 1])
    attrs = {"soft_label": False, "use_softmax": True, "numeric_stable_mode": True, "ignore_index": -100}
    shares, losses = b.multi("cross_entropy_with_softmax", rows, picks, axis=-1, **attrs)
    b.output("loss", loss := b.op("mean", losses, [], keepdim=False))
    dlosses = b.op("mean_grad", losses, loss, [], keepdim=False, reduce_all=True)
    drows = b.op("cross_entropy_with_softmax_grad", picks, shares, dlosses, axis=-1, **attrs)
    b.output("dx", b.op("reshape_grad", x, drows))
    inputs = {"x": distinct(*actual, 400), "labels": np.random.default_rng(0).integers(0, 400, actual)}
    plan = checked(b, {"x": layout, "dx": layout}, inputs, cost=distir.CostModel(latency=0))
    assert not [shape for _, shape in moves(plan) if 400 in shape]


@pytest.mark.parametrize("layout", ["S[0],S[1]", "S[1],S[2]"])
@pytest.mark.parametrize(("batch", "length"), [(4, 6), (-1, 6), (-1, -1)])
def test_heads_flattened_with_the_batch_move_nothing(batch, length, layout):
    b = distir.Builder()
    q, k = b.input("q", [batch, 4, length, 3]), b.input("k", [batch, 4, 5, 3])
    left, right = (b.op("flatten", x, start_axis=0, stop_axis=1) for x in (q, k))
    scores = b.op("softmax", b.op("matmul", left, right, transpose_y=True), axis=-1)
    b.output("y", reshape(b, b.op("bmm", scores, right), q, (0, 1, 2), [3]))
    inputs = {"q": distinct(4, 4, 6, 3), "k": distinct(4, 4, 5, 3)}
    assert checked(b, {"q": layout, "y": layout}, inputs).report.collectives == 0


@pytest.mark.parametrize(("declared", "actual"), SHAPES[::2])
def test_dropout_draws_the_same_mask(declared, actual):
    b = distir.Builder()
    x = b.input("x", [*declared, 400])
    attrs = {"is_test": False, "mode": "upscale_in_train", "seed": 3, "fix_seed": True}
    b.output(
        "y", reshape(b, b.op("dropout", b.op("reshape", x, [-1, 400]), None, 0.5, **attrs), x, (0, 1), [400])
    )
    plan = checked(b, {"x": BOTH, "y": BOTH}, {"x": distinct(*actual, 400)}, cost=distir.CostModel(latency=0))
    assert {shape for _, shape in moves(plan)} <= {()}


@pytest.mark.parametrize("syntax", [(distir.parse, distir.to_pir), (parse_mlir, distir.to_mlir)])
@pytest.mark.parametrize(("declared", "actual"), SHAPES[1::3])
def test_the_passes_keep_the_meaning_and_print_what_partition_prints(declared, actual, syntax):
    (parse, printed), b = syntax, distir.Builder()
    x = b.input("x", [*declared, 4])
    rows = b.op("softmax", b.op("matmul", b.op("reshape", x, [-1, 4]), b.input("w", [4, 4])), axis=-1)
    b.output("y", reshape(b, rows, x, (0, 1), [4]))
    b.output("mean", b.op("mean", rows, [0], keepdim=False))
    text = printed(distir.annotate(b.module(), MESH, {"x": BOTH, "y": BOTH}))
    inputs = {"x": distinct(*actual, 4), "w": distinct(4, 4)}
    plan, expected = distir.partition(parse(text)), distir.run(parse(text), inputs)
    for each in CanonicalizePass(), PropagatePass(), BoxPass(), FusePass():
        each.apply(Context(), module := parse(text))
        text = printed(module)
        for name, got in distir.run(parse(text), inputs).items():
            np.testing.assert_allclose(got, expected[name], rtol=1e-5, strict=True)
    assert MERGED in text
    for rank in 0, 7:
        LowerPass(rank).apply(Context(), module := parse(text))
        assert distir.to_pir(module) == plan.text(rank)


ALONG_COLUMNS = {
    "roll": lambda b, x: b.op("roll", x, [1], axis=[2]),
    "scan": lambda b, x: b.op("cumsum", x, 2, flatten=False, exclusive=False, reverse=False),
    "convolution": lambda b, x: b.op(
        "conv2d", x, b.input("w", [2, 2, 3, 3]), strides=[1, 1], paddings=[1, 1], dilations=[1, 1], groups=1
    ),
}


@pytest.mark.parametrize("name", ALONG_COLUMNS)
@pytest.mark.parametrize(("declared", "actual"), SHAPES[1::3])
def test_halos_are_exchanged_along_other_dimensions(declared, actual, name):
    b = distir.Builder()
    x = b.input("x", [*declared, 2, 64, 3])
    b.output(
        "y", reshape(b, ALONG_COLUMNS[name](b, b.op("reshape", x, [-1, 2, 64, 3])), x, (0, 1), [2, 64, 3])
    )
    inputs = {"x": distinct(*actual, 2, 64, 3), "w": distinct(2, 2, 3, 3)}
    plan = checked(b, {"x": "S[1],S[3]", "y": "S[1],S[3]"}, inputs, cost=distir.CostModel(latency=0))
    assert not [shape for _, shape in moves(plan) if 64 in shape]


def test_rows_that_are_wanted_merged_are_still_split_merged():
    b = distir.Builder()
    b.output(
        "y", b.op("matmul", b.op("reshape", b.input("x", [2, 16, 64]), [-1, 64]), b.input("w", [64, 64]))
    )
    inputs = {"x": distinct(2, 16, 64), "w": distinct(64, 64)}
    plan = checked(b, {"x": "R", "w": "R", "y": "S[0]"}, inputs, distir.parse_mesh("x=8"))
    assert (plan.report.collectives, plan.report.flops) == (0, 2 * 4 * 64 * 64)


@pytest.mark.parametrize("size", [None, {"x": (8, 512, 256), "scale": (4096, 1)}])
def test_an_input_that_comes_merged_is_parted_where_that_is_quicker(size):
    b = distir.Builder()
    x, scale = b.input("x", [-1, -1, 256]), b.input("scale", [-1, 1])
    rows = b.op("matmul", b.op("multiply", b.op("reshape", x, [-1, 256]), scale), b.input("w", [256, 256]))
    b.output("y", reshape(b, rows, x, (0, 1), [256]))
    inputs = {"x": distinct(3, 5, 256), "scale": distinct(15, 1), "w": distinct(256, 256) / 9}
    plan = checked(b, {"x": BOTH, "y": BOTH}, inputs, size=size, cost=distir.CostModel(latency=1e-7))
    assert not [shape for _, shape in moves(plan) if 256 in shape]


def test_overwriting_what_was_reshaped_and_back_spares_the_input():
    b = distir.Builder()
    x = b.input("x", [8, 6, 4])
    back = b.op("reshape", b.op("reshape", x, [48, 4]), [8, 6, 4])
    b.output("y", b.op("add", b.op("relu_", back), x))
    module, inputs = distir.annotate(b.module(), MESH, {"x": BOTH}), {"x": distinct(8, 6, 4)}
    PropagatePass().apply(Context(), module)
    results = distir.run(module, inputs, state=True)
    np.testing.assert_equal(results, {"y": np.maximum(inputs["x"], 0) + inputs["x"]})


def test_parts_that_differ_at_run_time_are_refused():
    b = distir.Builder()
    x, y = b.input("x", [-1, -1, 4]), b.input("y", [-1, -1, 4])
    b.output("z", reshape(b, b.op("add", *(b.op("reshape", t, [-1, 4]) for t in (x, y))), y, (0, 1), [4]))
    feed = {"x": distinct(2, 6, 4), "y": distinct(3, 4, 4)}
    with pytest.raises(RunError, match="differ in size"):
        distir.run(distir.partition(distir.annotate(b.module(), MESH, {"*": BOTH})), feed)
    # Where parting gains nothing, nothing is asked of the parts.
    whole = distir.partition(distir.annotate(b.module(), MESH, {"*": "R,R"}))
    np.testing.assert_allclose(distir.run(whole, feed)["z"], feed["x"].reshape(3, 4, 4) + feed["y"])


@pytest.mark.parametrize("tokens", [(3, 0), (0, 5), (3, 5)])
def test_a_computed_shape_may_hold_a_zero(tokens):
    b = distir.Builder()
    b.output("z", reshape(b, b.input("rows", [-1, 8]), b.input("y", [-1, -1, 8]), (0, 1), [8]))
    plan = distir.partition(distir.annotate(b.module(), MESH, {"rows": "R,S[1]", "z": "R,S[2]"}))
    want = distinct(*tokens, 8)
    got = distir.run(plan, {"rows": want.reshape(-1, 8), "y": want})["z"]
    np.testing.assert_array_equal(got, want, strict=True)


def test_merged_heads_that_meet_a_weight_are_left_alone():
    b = distir.Builder()
    x = b.op("relu", b.op("reshape", b.input("x", [8, 4, 2]), [8, 8]))
    b.output("y", b.op("matmul", x, b.input("w", [8, 8])))
    canonicalize(program := read(distir.annotate(b.module(), MESH, {})))
    assert parted_forms(program) == [program]


STEPS = {
    "tanh": lambda b, rows, other: b.op("tanh", rows),
    "add": lambda b, rows, other: b.op("add", rows, other),
    "gram": lambda b, rows, other: b.op("matmul", rows, b.op("matmul", other, rows, transpose_x=True)),
    "pairs": lambda b, rows, other: b.op("matmul", b.op("matmul", rows, other, transpose_y=True), rows),
    "centre": lambda b, rows, other: b.op("subtract", rows, b.op("mean", other, [0], keepdim=True)),
    "softmax of rows": lambda b, rows, other: b.op("softmax", rows, axis=0),
    "softmax": lambda b, rows, other: b.op("softmax", rows, axis=1),
    "scan": lambda b, rows, other: b.op("cumsum", rows, 0, flatten=False, exclusive=False, reverse=False),
    "roll": lambda b, rows, other: b.op("roll", rows, [1], axis=[0]),
    "flip": lambda b, rows, other: b.op("flip", rows, axis=[0]),
    "pick": lambda b, rows, other: b.op("add", rows, b.op("gather", other, [1], 0)),
    "concat": lambda b, rows, other: b.op("slice", b.op("concat", [rows, other], 1), [1], [5], axes=[1]),
    "heads": lambda b, rows, other: b.op(
        "reshape", b.op("transpose", b.op("reshape", rows, [-1, 2, 2]), perm=[0, 2, 1]), [-1, 4]
    ),
}
LAYOUTS = ["R,R", "S[0],S[1]", "S[1],S[0]", "S[1],S[1]", "S[2],S[1]", "R,S[0]"]


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.tuples(st.integers(1, 6), st.integers(2, 6)),
    st.tuples(st.booleans(), st.booleans()),
    st.lists(st.sampled_from(sorted(STEPS)), min_size=1, max_size=4),
    st.lists(st.sampled_from(LAYOUTS), min_size=3, max_size=3),
    st.sampled_from([None, "R,R", "S[0],S[0]"]),
)
def test_random_programs_keep_their_meaning_and_get_no_slower(sizes, hidden, steps, layouts, merged):
    declared = [-1 if hide else n for n, hide in zip(sizes, hidden)]
    b, mesh = distir.Builder(), distir.parse_mesh("a=2,b=3")
    x = b.input("x", [*declared, 4])
    rows, other = b.op("reshape", x, [-1, 4]), b.op("reshape", b.input("other", [*declared, 4]), [-1, 4])
    for step in steps:
        rows, other = STEPS[step](b, rows, other), rows
    b.output("y", reshape(b, rows, x, (0, 1), [4]))
    given_layouts = dict(zip(["x", "other", "y"], layouts))
    if merged:
        b.output("rows", other)
        given_layouts["rows"] = merged
    inputs = {"x": distinct(*sizes, 4) / 2, "other": distinct(*sizes, 4, seed=1) / 2}
    cost = distir.CostModel(latency=0, bandwidth=1e9, flops=1e9)
    plan = checked(b, given_layouts, inputs, mesh, cost=cost)
    if not any(hidden):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(propagation, "parted_forms", lambda program: [program])
            before = distir.partition(distir.annotate(b.module(), mesh, given_layouts), cost)
        assert plan.report.seconds <= before.report.seconds * 1.01
