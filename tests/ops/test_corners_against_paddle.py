"""Unusual uses of ops, with Paddle's Executor as the oracle: what it computes, and what it refuses."""

import numpy as np
import pytest
from ops.harness import floats, integers
from ops.test_core_against_paddle import INF, NAN, C, F, P, static_mode, traced  # noqa: F401

import distir

X, IMAGE, VOLUME = floats(5, 4), floats(5, 2, 4, 6), floats(5, 2, 2, 3, 4)
ROWS = np.array([2, 0])


def convolved(paddings):
    return lambda x, w: C.conv2d(x, w, [1, 2], paddings, "EXPLICIT", [1, 1], 1, "NCHW")


def deconvolved(paddings):
    return lambda x, w: C.conv2d_transpose(x, w, [2, 2], paddings, [], [], "EXPLICIT", 1, [1, 1], "NCHW")


def class_losses(x, label, ignore_index=-100):
    return C.cross_entropy_with_softmax(x, label, False, True, True, ignore_index, -1)[1]


DIFFERENTIABLE = [
    *[
        (f"crop {mode} {pads}", lambda x, m=mode, p=pads: C.pad3d(x, p, m, 1.5, "NCDHW"), VOLUME)
        for mode in ("constant", "reflect", "replicate", "circular")
        for pads in ([2, -1, -1, 1, 0, 0], [-5, 3, 0, 0, 0, -1])
    ],
    ("cropping convolution", convolved([1, -1, -1, 0]), IMAGE, floats(2, 2, 3, 2)),
    ("widening transposed convolution", deconvolved([1, -1, -1, 0]), IMAGE, floats(2, 2, 3, 2)),
    ("window beyond the edge", lambda x: F.avg_pool2d(x, 1, [1, 4], ceil_mode=True), IMAGE),
    *[(f"tiny {p}-norm", lambda x, p=p: P.linalg.norm(x, p, 1), X * 1e-12) for p in (1, 2, 3)],
    ("norm that underflows", lambda x: P.linalg.norm(x, 2, 1), X * 1e-25),
    ("large epsilon", lambda x: C.p_norm(x, 2, 1, 0.5, False, False), X),
    ("tiny Frobenius norm", lambda x: C.frobenius_norm(x, [0, 1], False, False), X * 1e-14),
    ("tiny maximum", lambda x: P.max(x, 1), X * 1e-20),
    ("einsum onto a diagonal", lambda x: P.einsum("bi->bii", x), X),
    ("index as a column", P.index_select, X, ROWS[:, None]),
    ("points without coordinates", P.gather_nd, X, np.zeros((2, 0), "int64")),
    ("adding at no coordinates", P.scatter_nd_add, X, np.zeros((2, 0), "int64"), floats(2, 5, 4)),
    ("slopes as an image", lambda x, w: C.prelu(x, w, "NCHW", "channel"), IMAGE, floats(1, 2, 1, 1)),
    ("quotient that rounds up", P.remainder, np.float32([1, 6]), np.float32([0.1, 0.2])),
    ("prior for each row", lambda x, prior: F.label_smooth(x, prior, 0.2), X, floats(5, 4, low=0)),
    ("flat scale", lambda x, w: C.layer_norm(x, w, None, 1e-5, 1)[0], floats(2, 5, 5), floats(25)),
    ("labels in bytes", class_losses, floats(2, 200), np.uint8([[156], [3]])),
]
MISDECLARED = [
    ("einsum against 1", lambda x, y: F.relu(P.einsum("ij,ij->i", x, y)), X, floats(1, 4)),
    ("batch against 1", lambda x, y: P.matmul(x, y).flatten(1).mean(0), floats(5, 2, 3), floats(1, 3, 2)),
    ("size of a product", lambda x, y: (z := x @ y) * P.shape(z)[0], floats(5, 2, 3), floats(1, 3, 2)),
    ("flattened cumsum", lambda x: P.tanh(P.cumsum(x)), floats(5, 5)),
    (
        "output padding",
        lambda x, w: F.relu(F.conv2d_transpose(x, w, stride=2, output_padding=1)),
        floats(2, 2, 5, 5),
        floats(2, 2, 3, 3),
    ),
]
"""Paddle declares a wrong size for these results, and for all that it computes from them."""
FORWARD = [
    ("batches of two ranks", lambda x, y: P.matmul(x, y).sum(0), floats(5, 1, 2, 3), floats(2, 3, 2)),
    ("inverse of unique", lambda x: P.unique(x, return_inverse=True)[1], integers(5, 5)),
    ("angle of -0", P.angle, np.float32([-0.0, 0, -1, 1])),
    ("logit with crossed bounds", lambda x: P.logit(x, 0.7), X),
    ("lerp to infinity", lambda x, y: P.lerp(x, y, 0.75), X, np.where(X > 0, INF, X)),
    ("tiny argmax", lambda x: P.argmax(x, 1) + 4 * P.argmin(x, 1), X * 1e-20),
    ("largest of nothing", lambda x: P.linalg.norm(x, INF, 1), floats(5, 0)),
    ("clipping NaN", lambda x: C.clip_by_norm(x, 1.0), np.float32([1, NAN, 2])),
    ("product times 0", lambda c, x: P.addmm(c, x, x, 1.0, 0.0), floats(2, 2), np.float32([[NAN, 1]] * 2)),
    ("target of NaN", lambda x, y: F.kl_div(x, y, "none"), floats(3), np.float32([NAN, 0, 0.5])),
    ("no classes to smooth", F.label_smooth, floats(5, 0)),
    (
        "masked logit",
        lambda x, y: C.sigmoid_cross_entropy_with_logits(x, y, None, False, -100),
        np.float32([-INF, 2]),
        np.float32([1, 1]),
    ),
]
REFUSED = [
    ("division by zero", P.floor_divide, integers(4), np.array([1, 0, 2, 3])),
    ("division by zero", P.remainder, integers(4), np.array([1, 0, 2, 3])),
    ("division by zero", C.trunc_divide, integers(4), np.array([1, 0, 2, 3])),
    ("lower bound 2.0 is above", lambda x: P.clip(x, 2, 1), X),
    ("too short for the reflect", lambda x: C.pad3d(x, [4, 0, 0, 0, 0, 0], "reflect", 0, "NCDHW"), VOLUME),
    ("index -1 is out of range", class_losses, floats(2, 4), np.array([[1], [-1]])),
    ("index -1 is out of range", F.nll_loss, floats(2, 4), np.array([1, -1])),
    ("index -1 is out of range", P.index_sample, floats(2, 4), np.array([[1], [-1]])),
    ("index -1 is out of range", lambda ids: F.one_hot(ids, 4), np.array([1, -1])),
    ("index 4 is out of range", lambda ids: F.one_hot(ids, 4), np.array([1, 4])),
    ("k is 7", lambda x, k: P.topk(x, k)[0], X, np.array([7])),
    ("broadcast", lambda x, rows, value: P.index_put(x, (rows,), value), X, ROWS, floats(3, 4)),
]


def feed_of(operands):
    return {f"x{at}": operand for at, operand in enumerate(operands)}


def split(module, x):
    mesh = distir.Mesh(np.arange(6).reshape(3, 2).tolist())
    annotated = distir.annotate(module, mesh, {"x0": f"S[0], S[{x.ndim - 1}]"})
    return distir.partition(annotated, cost=distir.CostModel(latency=0.0, flops=1.0))


def runs(module, feed):
    """The outputs on one device, and on several with distir's kernels and with Paddle's."""
    plan = split(module, feed["x0"])
    return distir.run(module, feed), distir.run(plan, feed), distir.run(plan, feed, kernels="paddle")


def assert_same(got, want):
    """Each tensor is judged by its own scale."""
    scale = np.abs(want[np.isfinite(want)]).max(initial=0)
    np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5 * scale, strict=True)


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize(
    ("function", "operands", "differentiate"),
    [
        pytest.param(function, operands, table is not FORWARD, id=name)
        for table in (DIFFERENTIABLE, MISDECLARED, FORWARD)
        for name, function, *operands in table
    ],
)
def test_one_device_and_many_agree_with_paddle(function, operands, differentiate, dynamic):
    feed = feed_of(operands)
    module, expected = traced(function, feed, differentiate, dynamic)
    for outputs in runs(module, feed):
        for at, want in enumerate(expected):
            assert_same(outputs[f"y{at}"], want)


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize(
    "write", [P.scatter, lambda x, rows, updates: P.index_add(x, rows, 0, updates)], ids=["scatter", "add"]
)
def test_spare_updates_get_no_gradient(write, dynamic):
    feed = feed_of([floats(3, 4), ROWS, X])
    module, (*_, want) = traced(write, feed, True, dynamic)
    want[len(ROWS) :] = 0  # Paddle leaves these rows uninitialised
    for outputs in runs(module, feed):
        assert_same(outputs["y2"], want)


def test_masked_terms_of_a_running_logsumexp_get_no_gradient():
    def chances(x):
        return P.exp(P.logcumsumexp(x, 1))

    feed = feed_of([np.float32([[-INF, 1, -INF, 2], [-INF] * 4])])
    module, (_, want) = traced(chances, feed, True, False)
    for outputs in runs(module, feed):
        assert_same(outputs["y1"], want)


def untraced(function, feed):
    """The program of a function, and its result."""
    with P.static.program_guard(program := P.static.Program()):
        y = function(*(P.static.data(name, x.shape, x.dtype.name) for name, x in feed.items()))
        C.set_persistable_value(y, "y")
    return program, y


@pytest.mark.parametrize(("cause", "function", "operands"), [(c, f, rest) for c, f, *rest in REFUSED])
def test_what_paddle_refuses_is_refused(cause, function, operands):
    feed = feed_of(operands)
    program, y = untraced(function, feed)
    module = distir.from_paddle(program)
    with pytest.raises((ValueError, IndexError, RuntimeError, P.base.core.EnforceNotMet)):
        P.static.Executor().run(program, feed, [y])
    for prepare in (lambda: module, lambda: split(module, operands[0])):
        with pytest.raises(distir.DistirError, match=cause) as caught:
            distir.run(prepare(), feed)
        assert caught.value.location
