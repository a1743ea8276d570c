"""Programs that Paddle builds and runs itself: its operand orders, attributes, types and corner cases."""

import numpy as np
import pytest
from ops.harness import bools, floats, integers

import distir

paddle = pytest.importorskip("paddle")
P, C, F = paddle, paddle._C_ops, paddle.nn.functional
NAN, INF = float("nan"), float("inf")

X, Y, CUBE, ROW = floats(5, 4), floats(5, 4), floats(5, 2, 3), floats(4)
UNIT, POSITIVE = floats(5, 4, low=0.05, high=0.95), floats(5, 4, low=1.1, high=3)
I32, I64, NONZERO = integers(5, 4, dtype="int32"), integers(5, 4), np.array([2, -3, 5, -1])
TIES = np.float32([[1, 3, 3, 0], [0, 0, -1, -1], [2, 2, 2, 2], [6, -3, 1, 3], [0.5, -0.5, 1, -1]])
NANS = np.where(TIES == 1, NAN, TIES).astype("float32")
COMPLEX = (X + 1j * Y).astype("complex64")
IMAGE, SCALAR = floats(5, 3, 3, 4, 2), floats()


def named(space, names, *operands):
    return [(name, getattr(space, name), *operands) for name in names.split()]


POINTWISE = [
    *named(
        P, "abs asinh atan ceil cos cosh erf exp expm1 floor i0 round sin sinh square stanh tanh trunc", X
    ),
    *named(P, "acos asin atanh erfinv logit tan", UNIT),
    *named(P, "acosh digamma lgamma log log10 log1p log2 reciprocal rsqrt sqrt", POSITIVE),
    *named(F, "celu elu gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu log_sigmoid mish", TIES),
    *named(F, "relu relu6 selu sigmoid silu softplus softshrink softsign swish tanhshrink", TIES),
    *named(F, "thresholded_relu", TIES),
    *named(P, "add subtract multiply divide maximum minimum fmax fmin remainder heaviside", TIES, ROW),
    *named(P, "maximum minimum fmax fmin", TIES, TIES[0]),
]

DIFFERENTIABLE = [
    *named(P, "sum mean max min amax amin prod logsumexp", TIES + 0.25),
    *named(P, "sum mean max logsumexp flatten cumsum", SCALAR),
    *named(P, "tril triu", CUBE),
    *named(P, "multiply divide", COMPLEX, COMPLEX[0]),
    *named(P, "exp sin tanh abs square", COMPLEX),
    ("atan2", P.atan2, X, Y),
    ("elementwise_pow", P.pow, POSITIVE, ROW),
    ("pow", lambda x: x**2.5 + x**0 + x**3, POSITIVE),
    ("logit eps", lambda x: P.logit(x, 0.2), UNIT),
    ("mish threshold", lambda x: C.mish(x, 1.0), X),
    ("softplus", lambda x: F.softplus(x, 2, 1.5), X),
    ("negative alpha", lambda x: F.elu(x, -0.5) + F.celu(x, -0.5), X),
    ("clip", lambda x: P.clip(x, 0, 2), TIES),
    ("lerp", P.lerp, X, ROW, floats(5, 1)),
    ("where", P.where, bools(5, 4), X, Y),
    ("masked_fill", P.masked_fill, X, bools(4), SCALAR),
    ("masked_fill widens", lambda x, mask: P.masked_fill(x, mask, 2.0), ROW, bools(5, 4)),
    ("prelu", F.prelu, IMAGE, floats(3)),
    ("prelu last", lambda x, w: F.prelu(x, w, "NHWC"), floats(5, 3, 3, 4), ROW),
    ("prelu all", F.prelu, X, floats(1)),
    ("add_n", lambda x, y: P.add_n([x, y, x]), X, Y),
    ("max axis", lambda x: P.max(x, 1) + P.amin(x, 1), TIES),
    ("prod axis", lambda x: P.prod(x, [0, 2], keepdim=True), CUBE),
    ("sum dtype", lambda x: P.sum(x, 0, "float64"), X),
    ("mean_all", C.mean_all, X),
    ("frobenius", lambda x: C.frobenius_norm(x, [0, 2], False, False), CUBE),
    ("squared_l2_norm", C.squared_l2_norm, X),
    *[
        (f"p_norm {p}", lambda x, p=p: C.p_norm(x, p, 0, 1e-12, False, False), TIES)
        for p in (1, 2, 3, INF, -INF)
    ],
    ("var", lambda x: C.var(x, [0], False, True, 1), X),
    ("trace", lambda x: P.trace(x, 1, 2, 0), CUBE),
    ("diagonal", lambda x: P.diagonal(x, 1, 2, 0), CUBE),
    ("cumsum", lambda x: C.cumsum(x, 1, False, True, True), X),
    ("cumsum flat", P.cumsum, floats(4, 3)),
    ("cumprod", lambda x: P.cumprod(x, 1) + C.cumprod(x, 0, True, True), TIES),
    ("cummax", lambda x: P.cummax(x, 1)[0] * P.cummin(x, 0)[0], TIES),
    ("logcumsumexp", lambda x: P.logcumsumexp(x, 1), X),
    ("diagonal of every row", lambda x: P.diagonal(x, 1, 1, 2), CUBE),
    ("vector matmul", lambda x, y: P.matmul(y, x, False, True) + P.matmul(x, y), X, ROW),
    ("vector times stack", P.matmul, floats(2), CUBE),
    ("inner product", P.matmul, ROW, ROW),
    ("matrix times stack", lambda x, y: P.matmul(x, y, True), floats(2, 4), CUBE),
    ("complex matmul", lambda x, y: P.matmul(x, y, True), COMPLEX, COMPLEX),
    ("mv", P.mv, X, ROW),
    ("dot", P.dot, X, Y),
    ("addmm", lambda c, x, y: P.addmm(c, x, y, 0.5, 2), floats(3), X, floats(4, 3)),
    ("baddbmm", lambda c, x, y: P.baddbmm(c, x, y, 0.5, 2), floats(5, 2, 2), CUBE, floats(5, 3, 2)),
    ("linear_v2", lambda x, w, b: C.linear_v2(x, w, b, True), CUBE, floats(4, 3), ROW),
    ("einsum", lambda x, y: P.einsum("bij,bk->jk", x, y), CUBE, X),
    ("einsum ellipsis", lambda x, y: P.einsum("...j,kj", x, y), CUBE, floats(4, 3)),
    ("einsum one", lambda x: P.einsum("ijk->ki", x), CUBE),
    ("reshape", lambda x: P.reshape(x, [0, -1]), CUBE),
    ("two computed sizes", lambda x: P.reshape(x, [P.shape(x)[0], P.shape(x)[1], 2, 3]), floats(5, 5, 6)),
    ("two copied sizes", lambda x: P.reshape(x, [0, 0, 2, 3]), floats(5, 5, 6)),
    ("squeeze", lambda x: P.squeeze(P.unsqueeze(x, [2, 0, -1]), [0, 2]), X),
    ("expand", lambda x: P.expand(x, [2, -1, 3]), floats(5, 1)),
    ("expand_as", lambda x: P.expand_as(x, P.zeros([3, 4])), ROW),
    ("tile", lambda x: P.tile(x, [2, 1, 3]), X),
    ("repeat_interleave", lambda x: P.repeat_interleave(x, 3, -1), X),
    ("roll flip", lambda x: P.flip(P.roll(x, [1, -5], [1, 1]), 1) + P.roll(x, 3), X),
    ("concat", lambda x, y: P.concat([x, y], -1), X, floats(5, 2)),
    ("split", lambda x: P.split(x, [1, -1], 1)[1] * P.split(x, 4, -1)[2], X),
    ("unbind", lambda x: P.unbind(x, 1)[1] * P.unstack(x, 1)[0], CUBE),
    ("getitem", lambda x: x[:, -1, ::-2] + x[:, 0, 1:], CUBE),
    ("strided", lambda x: x[:, 1::2], X),
    ("pad", lambda x: F.pad(x, [0, 0, 1, 2], value=1.5), X),
    *[
        (f"pad3d {mode}", lambda x, m=mode, f=order: F.pad(x, [1, 0, 2, 1, 0, 0], m, 0.5, f), IMAGE)
        for mode, order in zip(("constant", "reflect", "replicate", "circular"), ("NCDHW", "NDHWC") * 2)
    ],
]

FORWARD = [
    *named(
        P, "exp expm1 log log2 sin sqrt rsqrt reciprocal tanh floor round trunc sign square", abs(I64) + 1
    ),
    *named(P, "sum mean prod max trace numel shape isnan bitwise_not", I32),
    *named(P, "sum mean all any", bools(5, 4)),
    *named(P, "divide floor_divide remainder maximum fmin heaviside bitwise_xor logical_and", I64, NONZERO),
    *named(P, "argmax argmin max min amax sign isfinite", NANS),
    *named(P, "maximum minimum fmax fmin equal not_equal less_than copysign", NANS, NANS[0]),
    *named(P, "real imag conj angle sum mean", COMPLEX),
    *named(P, "i0e i1 i1e zeros_like ones_like assign", X),
    *named(P, "complex nextafter isclose", X, Y),
    *named(F, "relu", NANS),
    ("atan2 integers", P.atan2, I64, I64),
    ("trunc_divide", C.trunc_divide, I64, NONZERO),
    ("integer powers", lambda x, y: x**3 + P.pow(x, P.abs(y)), I64, NONZERO),
    ("integer scale", lambda x: P.scale(x, 2.5, 1.5) + P.scale(x, -3, 2, False), I64 + 2**53),
    ("integer clip", lambda x: P.clip(x, min=-2) + P.clip(x, max=3), I32),
    ("casts", lambda x: P.cast(x, "int32") + P.cast(P.cast(x, "bool"), "int32"), TIES),
    ("complex cast", lambda x: P.cast(x, "float64"), COMPLEX),
    ("sum casts first", lambda x: P.sum(x, 0, "int32"), X),
    ("argmax ties", lambda x: P.argmax(x, 0, True, "int32"), TIES),
    ("argmin flat", lambda x: P.argmin(x, keepdim=True), TIES),
    ("cummax", lambda x: P.cummax(x, 1)[1] + 7 * P.cummin(x, 0)[1], NANS),
    ("logcumsumexp", lambda x: C.logcumsumexp(x, 0, False, True, True), X),
    ("cumprod reversed", lambda x: C.cumprod(x, 1, True, True), X),
    ("p_norm 0", lambda x: C.p_norm(x, 0, 0, 1e-12, True, True), TIES),
    ("logsumexp of nothing finite", lambda x: P.logsumexp(x, 1), np.where(TIES == 2, -INF, TIES)),
    ("constants", lambda x: x + P.eye(3, 4)[1] + P.linspace(0, 1, 4) + P.arange(0.5, 2.1, 0.5), X),
    ("integer ranges", lambda x: x + P.linspace(-10, 0, 4, "int64") + P.arange(9, -3, -3), I64),
    ("literal", lambda x: x + P.assign(np.float32([1, 2, 3, 4.5])), X),
    ("increment", lambda x: P.increment(x * 1, 2), integers(1)),
    ("computed shape", lambda x: P.reshape(x, [P.shape(x)[0], 3, 2]), CUBE),
    ("computed full", lambda x: x + P.full([P.shape(x)[0], 4], 2.0), X),
    ("computed expand", lambda x, row: x + P.expand(row, [P.shape(x)[0], 4]), X, ROW),
    ("computed tile", lambda x, row: x + P.tile(row, [P.shape(x)[0], 1]), X, ROW),
    ("computed slice", lambda x, at: x[:, at], X, np.array(-1)),
    ("computed range", lambda x: P.arange(P.shape(x)[0]), X),
    ("einsum diagonal", lambda x: P.einsum("bii->bi", x), floats(5, 3, 3)),
]


def traced(function, feed, differentiate, dynamic):
    """The module of a function, and Paddle's results. With `dynamic`, a size of 5 is declared as -1."""
    with paddle.static.program_guard(program := paddle.static.Program()):
        inputs = [
            paddle.static.data(name, [-1 if dynamic and n == 5 else n for n in x.shape], x.dtype.name)
            for name, x in feed.items()
        ]
        wanted = [x for x in inputs if differentiate and x.dtype != paddle.bool]
        for x in wanted:
            x.stop_gradient = False
        results = [function(*inputs)]
        if wanted:
            results += paddle.static.gradients(results, wanted, [P.scale(results[0], 1, 0.5)])
        results = [y for y in results if y is not None]
        for at, y in enumerate(results):
            C.set_persistable_value(y, f"y{at}")
    module = distir.from_paddle(program)
    return module, paddle.static.Executor().run(program, feed, results)


@pytest.fixture(autouse=True)
def static_mode():
    paddle.enable_static()
    yield
    paddle.disable_static()


CASES = [
    pytest.param(function, operands, table is not FORWARD, dynamic, id=f"{name}{' dynamic' * dynamic}")
    for table in (POINTWISE, DIFFERENTIABLE, FORWARD)
    for name, function, *operands in table
    for dynamic in ([False] if table is POINTWISE else [False, True])
]


@pytest.mark.parametrize(("function", "operands", "differentiate", "dynamic"), CASES)
def test_one_device_and_many_agree_with_paddle(function, operands, differentiate, dynamic):
    feed = {f"x{at}": operand for at, operand in enumerate(operands)}
    module, expected = traced(function, feed, differentiate, dynamic)
    ndim = operands[0].ndim
    placements = {"x0": f"S[0], S[{ndim - 1}]" if ndim else "R, R"}
    annotated = distir.annotate(module, distir.Mesh(np.arange(8).reshape(4, 2).tolist()), placements)
    plan = distir.partition(annotated, cost=distir.CostModel(latency=0.0, flops=1.0))
    assert not plan.report.fallbacks
    for outputs in (
        distir.run(module, feed),
        distir.run(plan, feed),
        distir.run(plan, feed, kernels="paddle"),
    ):
        for at, want in enumerate(expected):
            got = outputs[f"y{at}"]
            assert (got.shape, got.dtype) == (want.shape, want.dtype)
            if want.dtype.kind in "fc":
                np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-4, err_msg=f"y{at}")
            else:
                np.testing.assert_array_equal(got, want)
