"""Ops that work along a split dimension: their meaning under every split, and the bytes that they move."""

import os

import numpy as np
import pytest
from distir.passes.driver.check_op import compile_split, evaluate, node_of
from distir.passes.signatures import Signature
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st
from ops.harness import floats, run

import distir
from distir.graph.nodes import leaves
from distir.layout import chunk
from distir.runtime.simulator import simulate
from distir.runtime.verify import comm_sites, verify_comm_sites

MESHES = [distir.Mesh([2, 0, 1]), distir.Mesh([0, 1, 2, 3, 4]), distir.Mesh([[0, 1, 2], [3, 4, 5]])]
LINE = distir.Mesh([0, 1, 2, 3])
DEEP = int(os.environ.get("DISTIR_HALO_EXAMPLES", "0"))
quick = settings(
    max_examples=DEEP or 12,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
dtypes = st.sampled_from(["float32", "float32", "float64", "float16", "bfloat16"])


def numbers(data, count, low, high):
    return tuple(data.draw(st.integers(low, high)) for _ in range(count))


def check(data, name, *operands, **attrs):
    distir.check_op(name, *operands, meshes=[data.draw(st.sampled_from(MESHES))], sample=6, **attrs)


def check_with_gradient(data, name, x, *others, keeps_result=False, **attrs):
    """For an op whose gradient takes `x`, perhaps the result, the result's gradient, and then `others`."""
    check(data, name, x, *others, **attrs)
    out = run(name, x, *others, **attrs)[0]
    dout = floats(*out.shape, dtype=out.dtype.name)
    check(data, f"{name}_grad", x, *[out][:keeps_result], dout, *others, **attrs)


def image(data, channels, sizes, dtype):
    """An image and its format."""
    letters = "DHW"[-len(sizes) :]
    if data.draw(st.booleans()):
        return floats(2, channels, *sizes, dtype=dtype), f"NC{letters}"
    return floats(2, *sizes, channels, dtype=dtype), f"N{letters}C"


@quick
@given(st.data(), st.sampled_from(["conv2d", "depthwise_conv2d", "conv3d"]), st.booleans(), dtypes)
def test_convolutions(data, name, transposed, dtype):
    rank = 3 if "3d" in name else 2
    groups = 2 if "depthwise" in name else data.draw(st.integers(1, 2))
    x, data_format = image(data, 2, numbers(data, rank, 1, 25 // rank), dtype)
    kernel, strides = numbers(data, rank, 1, 4), numbers(data, rank, 1, 3)
    weight = floats(*((2, 4 // groups) if transposed else (4, 2 // groups)), *kernel, dtype=dtype)
    attrs = {
        "strides": strides,
        "paddings": numbers(data, rank * data.draw(st.integers(1, 2)), 0, 3),
        "padding_algorithm": data.draw(st.sampled_from(["EXPLICIT", "EXPLICIT", "SAME", "VALID"])),
        "dilations": numbers(data, rank, 1, 3),
        "groups": groups,
        "data_format": data_format,
    }
    name, others = f"{name}_transpose" if transposed else name, [()] if transposed and rank == 2 else []
    if transposed:
        attrs["output_padding"] = tuple(data.draw(st.integers(0, stride - 1)) for stride in strides)
    out = run(name, x, weight, *others, **attrs)[0]
    assume(out.size)
    if transposed and data.draw(st.booleans()):
        sizes = out.shape[2:] if data_format[1] == "C" else out.shape[1:-1]
        others, attrs = [sizes] if others else [], attrs | ({} if others else {"output_size": sizes})
    check(data, name, x, weight, *others, **attrs)
    check(data, f"{name}_grad", x, weight, floats(*out.shape, dtype=dtype), *others, **attrs)


@quick
@given(st.data(), st.sampled_from([2, 2, 3]), st.sampled_from(["max", "avg"]), dtypes)
def test_pooling(data, rank, kind, dtype):
    x, data_format = image(data, 2, numbers(data, rank, 2, 25 // rank), dtype)
    if kind == "max" and data.draw(st.booleans()):  # ties, and windows that hold nothing but a mask
        x = np.where(x > 1.5, 1, -np.inf).astype(x.dtype)
    window = numbers(data, rank, 1, 4)
    attrs = {
        "strides": numbers(data, rank, 1, 3),
        "paddings": tuple(data.draw(st.integers(0, n - 1)) for n in window for _ in "ab"),
        "padding_algorithm": data.draw(st.sampled_from(["EXPLICIT", "EXPLICIT", "SAME", "VALID"])),
        "ceil_mode": data.draw(st.booleans()),
        "exclusive": data.draw(st.booleans()),
        "global_pooling": data.draw(st.integers(0, 7)) == 7,
        "pooling_type": kind,
        "data_format": data_format,
    }
    others, attrs = ([window], attrs) if rank == 2 else ([], attrs | {"kernel_size": window})
    assume(run(f"pool{rank}d", x, *others, **attrs)[0].size)
    check_with_gradient(data, f"pool{rank}d", x, *others, keeps_result=True, **attrs)


@quick
@given(st.data(), st.sampled_from(["max", "avg"]), dtypes)
def test_adaptive_pooling(data, kind, dtype):
    sizes = numbers(data, 2, 1, 5)
    x, data_format = image(data, 2, [n * data.draw(st.integers(1, 3)) for n in sizes], dtype)
    attrs = {"strides": (1, 1), "paddings": (0, 0), "pooling_type": kind, "data_format": data_format}
    for wanted in sizes, (1, 1):
        check_with_gradient(data, "pool2d", x, wanted, keeps_result=True, adaptive=True, **attrs)


@quick
@given(st.data(), dtypes)
def test_pooling_with_indices(data, dtype):
    x, window = floats(1, 2, *numbers(data, 2, 4, 12), dtype=dtype), numbers(data, 2, 1, 4)
    x = np.where(x > 1.5, 1, -np.inf).astype(x.dtype) if data.draw(st.booleans()) else x
    attrs = {
        "kernel_size": window,
        "strides": numbers(data, 2, 1, 3),
        "paddings": tuple(data.draw(st.integers(0, n - 1)) for n in window),
        "ceil_mode": data.draw(st.booleans()),
    }
    out, winners = run("max_pool2d_with_index", x, **attrs)
    check(data, "max_pool2d_with_index", x, **attrs)
    check(data, "max_pool2d_with_index_grad", x, winners, floats(*out.shape, dtype=dtype), **attrs)


@quick
@given(st.data(), dtypes)
def test_slices(data, dtype):
    x = floats(*numbers(data, 3, 1, 12), dtype=dtype)
    starts, ends = numbers(data, 2, -12, 6), numbers(data, 2, -3, 14)
    strides = tuple(data.draw(st.sampled_from([1, 2, 3, -1, -2])) for _ in "ab")
    check_with_gradient(data, "strided_slice", x, starts, ends, strides, axes=(0, 2))
    row = data.draw(st.integers(0, x.shape[1] - 1))
    check_with_gradient(
        data, "slice", x, (row, starts[0]), (row + 1, ends[0]), axes=(1, 2), decrease_axis=(1,)
    )


@quick
@given(st.data(), st.sampled_from(["constant", "reflect", "replicate", "circular"]), dtypes)
def test_pads(data, mode, dtype):
    fill = data.draw(st.sampled_from([0.0, -1.5, -np.inf]))
    x = floats(*numbers(data, 2, 4, 9), dtype=dtype)
    check_with_gradient(data, "pad", x, fill, paddings=numbers(data, 4, -2, 7))
    x, data_format = image(data, 1, numbers(data, 3, 4, 7), dtype)
    margins = numbers(data, 6, -1, 3)
    check_with_gradient(data, "pad3d", x, margins, mode=mode, pad_value=fill, data_format=data_format)


@quick
@given(st.data(), st.lists(st.integers(0, 7), min_size=1, max_size=4), dtypes)
def test_joins_and_splits(data, sizes, dtype):
    parts, whole = [floats(3, n, dtype=dtype) for n in sizes], floats(3, sum(sizes), dtype=dtype)
    check(data, "concat", parts, -1)
    check(data, "concat_grad", parts, whole, 1)
    check(data, "split", whole, tuple(sizes), 1)
    check(data, "split_with_num", floats(3 * sizes[0] + 3, 2), 0, num=3)


@quick
@given(st.data(), st.sampled_from([(0,), (1, 0), (-1, 1)]), dtypes)
def test_rolls_and_flips(data, axes, dtype):
    x = floats(*numbers(data, 2, 1, 11), dtype=dtype)
    check_with_gradient(data, "roll", x, numbers(data, len(axes), -13, 13), axis=axes)
    check(data, "flip", x, axis=axes[:1])


@quick
@given(st.data(), st.booleans(), st.booleans(), dtypes)
def test_scans(data, exclusive, reverse, dtype):
    x, axis = floats(*numbers(data, 2, 1, 11), dtype=dtype), data.draw(st.integers(-1, 1))
    attrs, is_masked = {"exclusive": exclusive, "reverse": reverse}, data.draw(st.booleans())
    check_with_gradient(data, "cumsum", x, axis, flatten=False, **attrs)
    check(data, "cumsum", (x * 50).astype("int32"), axis, flatten=False, **attrs)
    zeros, masks = (np.where(is_masked & (x < -0.5), mask, x).astype(x.dtype) for mask in (0, -np.inf))
    check_with_gradient(data, "cumprod", zeros, keeps_result=True, dim=axis, **attrs)
    check_with_gradient(data, "logcumsumexp", masks, keeps_result=True, axis=axis, flatten=False, **attrs)


def along(dim, name, /, *operands, mesh=LINE, **attrs):
    """The plan of an op whose first operand is split along a dimension, and what each rank then receives."""
    node, env = node_of(name, operands, attrs)
    factors = Signature(node, mesh).factors
    factor = next(dims[dim] for dims in factors.operands if dims[dim] >= 0)
    split = tuple(tuple(range(mesh.ndim)) if at == factor else () for at in range(len(factors.unsplit)))
    plan = compile_split(node, mesh, split)
    variables = [value for value in leaves(node.operands) if value.tensor.value is None]
    found = simulate(plan, {f"x{at}": env[value] for at, value in enumerate(variables)})
    for got, want in zip(found.outputs.values(), evaluate(node, env), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-3, atol=1e-3)
    for rank, load in plan.loads.items():
        moved = found.traffic[rank]
        counted = load.collectives, load.received_bytes, load.sent_bytes
        assert counted == (moved.collectives, moved.received_bytes, moved.sent_bytes)
    return plan, [found.traffic[rank].received_bytes for rank in mesh.ids]


@settings(quick, max_examples=DEEP or 40)
@given(st.integers(2, 40), st.integers(1, 5), st.integers(1, 4), st.integers(1, 4), st.integers(0, 4))
def test_a_rank_receives_just_the_rows_that_its_windows_lack(n, size, stride, dilation, padding):
    count = (n + 2 * padding - dilation * (size - 1) - 1) // stride + 1
    assume(count > 1)
    attrs = {"strides": (stride, 1), "paddings": (padding, 0), "dilations": (dilation, 1)}
    plan, received = along(2, "conv2d", floats(1, 2, n, 3), floats(1, 2, size, 1), **attrs)
    lacking = []
    for rank in LINE.ids:
        windows = range(*chunk(0, count, 4, rank))
        read = {at * stride + tap * dilation - padding for at in windows for tap in range(size)}
        lacking.append(len(read.intersection(range(n)).difference(range(*chunk(0, n, 4, rank)))))
    assert received == [24 * rows for rows in lacking]
    assert plan.report.collectives == any(lacking)


WINDOW = {"strides": (1, 1), "paddings": (1, 1)}
GLOBAL = WINDOW | {"adaptive": True, "pooling_type": "avg"}
SCAN = {"flatten": False, "exclusive": False, "reverse": False}
X = floats(1, 1, 16, 5)


@pytest.mark.parametrize(
    ("name", "operands", "attrs", "rows"),
    [
        ("conv2d_transpose", (X, floats(1, 1, 3, 3), ()), WINDOW, [1, 2, 2, 1]),
        ("pool2d", (X, (3, 3)), {"strides": (2, 2), "paddings": (1, 1)}, [0, 1, 1, 1]),
        ("pool2d", (floats(1, 1, 15, 5), (2, 2)), {"strides": (2, 2), "paddings": (0, 0)}, [0, 0, 0, 0]),
        ("max_pool2d_with_index", (X,), WINDOW | {"kernel_size": (3, 3)}, [1, 2, 2, 1]),
        ("pool2d_grad", (X, X, X, (3, 3)), WINDOW | {"pooling_type": "avg"}, [1, 2, 2, 1]),
        ("pool2d", (floats(1, 1, 13, 5), (1, 1)), GLOBAL, [0, 0, 0, 0]),
        ("pool2d_grad", (X, floats(1, 1, 1, 1), floats(1, 1, 1, 1), (1, 1)), GLOBAL, [0, 0, 0, 0]),
        ("pad", (X, 0.0), {"paddings": (0, 0, 0, 0, 2, 2, 0, 0)}, [0, 1, 1, 0]),
        ("slice", (X, (1,), (16,)), {"axes": (2,)}, [1, 1, 1, 0]),
        ("slice", (X, (15,), (16,)), {"axes": (2,), "decrease_axis": (2,)}, [1, 1, 1, 0]),
        ("slice_grad", (X, floats(1, 1, 5), (9,), (10,)), {"axes": (2,), "decrease_axis": (2,)}, [0] * 4),
        ("concat", ([floats(1, 1, 1, 5), floats(1, 1, 15, 5)], 2), {}, [0, 1, 1, 1]),
        ("roll", (X, (-2,)), {"axis": (2,)}, [2, 2, 2, 2]),
        ("cumsum", (X, 2), SCAN, [3, 3, 3, 3]),
        ("cumsum", (floats(1, 1, 13, 5), 2), SCAN | {"exclusive": True}, [3, 3, 3, 3]),
        ("cumprod", (X,), {"dim": 2}, [3, 3, 3, 3]),
        ("logcumsumexp", (X,), SCAN | {"axis": 2, "exclusive": True}, [3, 3, 3, 3]),
        ("cumprod_grad", (X, X, X), {"dim": 2}, [6, 6, 6, 6]),
    ],
)
@pytest.mark.parametrize("mesh", [LINE, distir.Mesh([[3, 1], [0, 2]])], ids=["line", "grid"])
def test_rows_received(name, operands, attrs, rows, mesh):
    assert along(2, name, *operands, mesh=mesh, **attrs)[1] == [20 * count for count in rows]


def test_a_rank_runs_the_op_itself_between_its_halos():
    plan, _ = along(2, "conv2d_grad", X, floats(1, 1, 3, 3), X, **WINDOW)
    names = [node.name for node in plan.graph(1).nodes[3:-2]]
    assert names == ["comm.splice", "pd_op.conv2d_grad", "comm.splice"]


def convolved(**options):
    b = distir.Builder()
    b.output("y", b.op("conv2d", b.input("x", [1, 8, 63, 64]), b.parameter("w", [8, 8, 3, 3]), **WINDOW))
    layouts = {"x": "S[2], S[3]", "w": "R, R", "y": "S[2], S[3]"}
    module = distir.annotate(b.module(), distir.parse_mesh("h=2,w=3"), layouts)
    return b.module(), distir.partition(module, distir.CostModel(latency=0.0), **options)


def test_the_search_takes_halos_along_two_dimensions():
    module, plan = convolved()
    feed = {"x": floats(1, 8, 63, 64), "w": floats(8, 8, 3, 3)}
    np.testing.assert_allclose(distir.run(plan, feed)["y"], distir.run(module, feed)["y"], atol=1e-4)
    assert (plan.report.collectives, plan.report.received_bytes) == (2, (22 + 2 * 34) * 8 * 4)


def test_explain_accounts_for_halos():
    _, plan = convolved()
    text = str(distir.explain(plan))
    assert "splice over h" in text and "splice over w" in text and "pd_op.conv2d" in text
    assert "splice over h" in distir.explain(plan).html()


def test_strict_refuses_a_halo():
    with pytest.raises(distir.DistirError, match="not written as a reshard"):
        convolved(strict=True)


@pytest.mark.parametrize(
    "runs", [((0, 14, 0, 3, 1, 1),), ((1, 0, 0, 1, 1, 1),), ((0, 0, 0, 2, 0, 1),), ((0,),)]
)
def test_a_run_must_lie_within_its_tensors(runs):
    with pytest.raises(distir.DistirError, match="run"):
        run("prim.splice", [X], dim=2, size=4, runs=runs)


def test_ranks_whose_splices_differ_are_refused_before_they_run():
    plans = [along(2, "roll", X, (shift,), axis=(2,))[0] for shift in (1, 2)]
    sites = {rank: list(comm_sites(plans[rank == 3].graph(rank), rank)) for rank in LINE.ids}
    with pytest.raises(distir.DistirError, match=r"comm\.splice"):
        verify_comm_sites(sites)
