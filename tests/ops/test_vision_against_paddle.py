"""The ops of detectors and recurrent nets, and their gradients, in programs that Paddle builds and runs."""

import itertools

import numpy as np
import pytest
from ops.harness import floats

import distir

paddle = pytest.importorskip("paddle")
P, F, nn = paddle, paddle.nn.functional, paddle.nn
IMAGES = {1: floats(3, 2, 5), 2: floats(3, 2, 5, 4), 3: floats(3, 2, 3, 5, 4)}
IMAGE, ROWS, STEPS = IMAGES[2], floats(3, 4), floats(3, 5, 4)


def resizings(mode, ndim):
    """Every way to ask for a size, under every alignment."""
    corners = [False] if mode == "nearest" else [False, True]
    sizes = [{"size": size[:ndim]} for size in ([7, 3, 9], [4, 1, 1], [5, 8, 2])]
    sizes += [{"scale_factor": scale[:ndim]} for scale in ([2, 3, 2], [1.7, 0.6, 1.1], [1.1, 1.1, 1.1])]

    def model(x):
        options = itertools.product(sizes, corners, [0, 1])
        return [F.interpolate(x, mode=mode, align_corners=a, align_mode=m, **size) for size, a, m in options]

    return f"{mode} {ndim}", model, IMAGES[ndim]


def samplings(x, grid):
    options = itertools.product(["bilinear", "nearest"], ["zeros", "border", "reflection"], [False, True])
    return [F.grid_sample(x, grid, *each) for each in options]


def assigned(x, value):
    setitem = P.static.setitem
    return setitem(x * 1, np.s_[:, 1::2], value[:, None]), setitem(x * 2, np.s_[:, 2], value[0])


def recurrent(layer, *lengths, **options):
    def model(x):
        given = [P.assign(np.int32(lengths))] if lengths else []
        return layer(4, 3, 2, **options)(x, None, *given)

    return layer.__name__, model, STEPS


def listed(x):
    array = P.tensor.create_array("float32")
    for at in range(3):
        P.tensor.array_write(x * (at + 1), P.full([1], at, "int64"), array)
    join = P.tensor.manipulation.tensor_array_to_tensor
    return join(array, 1, True)[0], join(array, 1)[0], P.tensor.array_read(array, P.full([1], 1, "int64"))


def edited_list(x):
    array = P.tensor.create_array("float32", [x, x * 2, x * 3, x * 4])
    popped = P._pir_ops.array_pop(array, -2)
    return popped, array[-1], P.tensor.manipulation.tensor_array_to_tensor(P.assign(array)[1:3], 0)[0]


def looped(x):
    w = P.create_parameter([4, 4], "float32")
    start = [P.zeros([1], "int64"), x]
    _, h = P.static.nn.while_loop(lambda i, _: i < 3, lambda i, h: (i + 1, P.tanh(h @ w)), start)
    return P.static.nn.cond(h.sum() > 0, lambda: P.exp(h) * h, lambda: F.layer_norm(h, [4]) * h)


DIFFERENTIABLE = [
    *map(resizings, ["linear", "bilinear", "trilinear", "bicubic", "nearest", "nearest"], [1, 2, 3, 2, 2, 3]),
    ("last channels", lambda x: F.interpolate(x, [3, 7], mode="bilinear", data_format="NHWC"), IMAGE),
    ("measured", lambda x: F.interpolate(x, [P.shape(x)[3], 7], mode="bicubic"), IMAGE),
    (
        "nearest corners",
        lambda x: P._C_ops.nearest_interp(x, None, None, None, "NCHW", -1, 9, 7, [], "nearest", True, 0),
        IMAGE,
    ),
    ("grid_sample", samplings, IMAGE, floats(3, 2, 6, 2, low=-3, high=3)),
    ("grid_sample 3", samplings, IMAGES[3], floats(3, 2, 1, 3, 3, low=-1.5, high=1.5)),
    ("affine_grid", lambda x: [F.affine_grid(x, [3, 1, 2, 5], a) for a in (False, True)], floats(3, 2, 3)),
    ("affine_grid 3", lambda x: F.affine_grid(x, [3, 1, 2, 1, 4], False), floats(3, 3, 4)),
    (
        "shuffles",
        lambda x: [F.pixel_shuffle(x, 2), F.pixel_unshuffle(x, 2, "NHWC"), F.channel_shuffle(x, 2)],
        floats(3, 8, 2, 3),
    ),
    ("meshgrid", lambda x: P.meshgrid(x[:, 0], x[1]), ROWS),
    ("set_value", assigned, STEPS, ROWS),
    ("set_value constant", lambda x: P.static.setitem(x * 1, np.s_[:, 1], 3.0), STEPS),
    recurrent(nn.LSTM, direction="bidirect"),
    recurrent(nn.LSTM, 5, 2, 3, direction="bidirect"),
    recurrent(nn.GRU, 4, 5, 1, direction="bidirect"),
    recurrent(nn.SimpleRNN, time_major=True),
    recurrent(nn.SimpleRNN, activation="relu"),
    ("tensor array", listed, ROWS),
    ("stacks", looped, ROWS),
    ("other branch", looped, -ROWS),
]
OTHERS = [
    ("edited array", edited_list, ROWS),
    ("triangles", lambda x: [-x, P.tril_indices(4, 3, -1), P.triu_indices(3, 5, 1)], ROWS),
    ("mask", lambda x: [F.sequence_mask(x), F.sequence_mask(x, 4)], np.int64([2, 0, 5])),
]


@pytest.fixture(autouse=True)
def static_mode():
    paddle.enable_static()
    yield
    paddle.disable_static()


def held(scope, weight):
    tensor = scope.find_var(weight.name).get_tensor()
    return np.array(tensor) if tensor._is_initialized() else np.zeros(weight.shape, weight.dtype.name.lower())


def hold_to_paddle(model, arrays, differentiate):
    main, startup, scope = P.static.Program(), P.static.Program(), P.static.Scope()
    feeds = {f"x{at}": array for at, array in enumerate(arrays)}
    paddle.seed(1)
    with P.static.program_guard(main, startup):
        inputs = [P.static.data(name, x.shape, x.dtype.name) for name, x in feeds.items()]
        for x in inputs:
            x.stop_gradient = not differentiate
        outputs = P.utils.flatten(model(*inputs))
        weights = main.global_block().all_parameters()
        if differentiate:
            loss = P.add_n([P.sin(y).sum() for y in outputs])
            outputs += [grad for grad in P.static.gradients(loss, inputs + weights) if grad is not None]
        for at, y in enumerate(outputs):
            P._pir_ops.set_persistable_value(y, f"y{at}")
    module, executor = distir.from_paddle(main), P.static.Executor()
    executor.run(startup, scope=scope)
    inputs = feeds | {w.name: held(scope, w) for w in weights}
    wanted = executor.run(main, feeds, outputs, scope=scope)
    plan = distir.partition(distir.annotate(module, distir.Mesh([0, 1]), {"x0": "S[0]"}))
    assert not plan.report.fallbacks
    for program, kernels in (module, "numpy"), (plan, "numpy"), (plan, "paddle"):
        got = distir.run(program, inputs, kernels=kernels)
        for at, want in enumerate(wanted):
            np.testing.assert_allclose(got[f"y{at}"], want, 1e-4, 1e-4, err_msg=f"y{at}", strict=True)


@pytest.mark.parametrize("case", DIFFERENTIABLE, ids=lambda case: case[0])
def test_results_and_gradients(case):
    hold_to_paddle(case[1], case[2:], differentiate=True)


@pytest.mark.parametrize("case", OTHERS, ids=lambda case: case[0])
def test_results(case):
    hold_to_paddle(case[1], case[2:], differentiate=False)


def test_a_startup_program_gives_the_parameters():
    startup = P.static.Program()
    with P.static.program_guard(P.static.Program(), startup):
        P.create_parameter([5, 2], "float32", "w", default_initializer=nn.initializer.Constant(1.5))
    plan = distir.partition(distir.annotate(distir.from_paddle(startup), distir.Mesh([0, 1]), {"w": "S[0]"}))
    assert str(plan.manifest.outputs["w"].layout) == "S[0]"
    np.testing.assert_array_equal(distir.run(plan, {})["w"], np.full((5, 2), 1.5))
