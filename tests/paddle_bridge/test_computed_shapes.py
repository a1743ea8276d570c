"""Programs that Paddle builds from sizes that it measures at run time."""

import math

import numpy as np
import pytest
from distir.passes.canonicalize import canonicalize
from hypothesis import given, settings
from hypothesis import strategies as st
from ops.harness import floats

import distir
from distir.convert.from_xdsl import read

P = pytest.importorskip("paddle")
F = P.nn.functional


@pytest.fixture(autouse=True, scope="module")
def static_mode():
    P.enable_static()
    yield
    P.disable_static()


def planned(model, shape, batches, **placements):
    """The plan for a batch split, which must give Paddle's results. A negative size is declared as -1."""
    with P.static.program_guard(program := P.static.Program()):
        y = model(P.static.data("x", [-1, *(max(n, -1) for n in shape)], "float32"))
        P._pir_ops.set_persistable_value(y := y * 2, "y")
    module = distir.annotate(distir.from_paddle(program), distir.Mesh([0, 1]), {"x": "S[0]", **placements})
    plan = distir.partition(module)
    for batch in batches:
        inputs = {"x": floats(batch, *map(abs, shape))}
        (want,) = P.static.Executor().run(program, dict(inputs), [y])
        np.testing.assert_allclose(distir.run(plan, inputs)["y"], want, 1e-5, 1e-5, strict=True)
    canonicalize(graph := read(module))
    once = [node.name for node in graph.walk()]
    canonicalize(graph)
    assert [node.name for node in graph.walk()] == once
    return plan


def best(x, count=2):
    return x.sum(-1).topk(count)[1]


def rows(x):
    return P.arange(P.shape(x)[0])


def heads_in_the_batch(x):
    b, t, _ = P.shape(x)
    q = x.reshape([b, t, 2, 2]).transpose([0, 2, 1, 3]).reshape([b * 2, t, 2])
    mixed = P.bmm(F.softmax(P.bmm(q, q.transpose([0, 2, 1]))), q)
    return mixed.transpose([0, 2, 1]).reshape([b, 4, t])


def masks_and_positions(x):
    b, t, _ = P.shape(x)
    mask = P.tril(P.ones([t, t])).unsqueeze(0).expand([b, t, t])
    return mask @ x + P.arange(t).tile([b, 1]).astype("float32").unsqueeze(-1) + P.zeros(P.shape(x))


def sizes_in_a_tensor(x):
    sizes = P.assign(np.array([[2, 2], [1, 2]]))
    levels = x.split(sizes.prod(1).split(2), axis=1)
    images = [levels[at].reshape([P.shape(x)[0] * 2, 2, sizes[at][0], sizes[at][1]]) for at in range(2)]
    return P.stack([image.max([2, 3]) for image in images], -1).flatten(1).reshape([-1, 8])


def padded_to_match(x):
    half = F.interpolate(F.max_pool2d(x, 2), scale_factor=2)
    lacks = P.shape(x)[2:] - P.shape(half)[2:]
    return x + F.pad(half, P.stack([lacks[1] * 0, lacks[1], lacks[0] * 0, lacks[0]]).astype("int32"))


def warped(x):
    return F.grid_sample(x, F.affine_grid(x.mean([2, 3]).tile([1, 3]).reshape([-1, 2, 3]), P.shape(x)))


IDIOMS = {
    "one index a row": (lambda x: x[rows(x), best(x, 1).squeeze(1)], (-6, 4)),
    "broadcast indices": (lambda x: x[rows(x).unsqueeze(1), best(x)], (-6, 4)),
    "joined indices": (lambda x: P.gather_nd(x, P.concat([rows(x).reshape([-1, 1]), best(x, 1)], 1)), (6, 4)),
    "a slice expanded": (lambda x: x + x[:, :1].expand(P.shape(x)), (-6, 4)),
    "heads in the batch": (heads_in_the_batch, (-6, 4)),
    "masks and positions": (masks_and_positions, (-6, 4)),
    "sizes in a tensor": (sizes_in_a_tensor, (6, 4)),
    "padded to match": (padded_to_match, (2, -5, -7)),
    "warped": (warped, (2, -5, -7)),
    "another size as a number": (lambda x: x / P.shape(x)[1].astype("float32"), (-6, 4)),
}


@pytest.mark.parametrize("name", IDIOMS)
def test_a_batch_split_moves_nothing(name):
    report = planned(*IDIOMS[name], batches=(3, 1), y="S[0]").report
    assert (report.collectives, report.fallbacks) == (0, ())


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x / P.shape(x)[0].astype("float32"),
        lambda x: x + rows(x).astype("float32").reshape([-1, 1, 1]),
        lambda x: x[rows(x).flip(0), best(x, 1).squeeze(1)],
        lambda x: x[rows(x) // 2, best(x, 1).squeeze(1)],
        lambda x: x[best(x, 1).squeeze(1) % 2, rows(x)],
        lambda x: x.tile([P.shape(x)[0], 1, 1]),
    ],
)
def test_what_depends_on_the_whole_batch_still_sees_it(model):
    assert planned(model, (-6, 4), batches=(3,), y="S[0]").report.collectives


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.data())
def test_random_reshapes_keep_their_meaning(data):
    """Each dimension is a run of factors, which are numbers or sizes of the input."""

    def model(x):
        sizes = {"b": P.shape(x)[0], "h": P.shape(x)[1], "w": P.shape(x.transpose([2, 0, 1, 3]))[0]}
        dims = [["b"], ["h"], ["w"], [2, 3]]
        for _ in range(data.draw(st.integers(1, 4))):
            factors = [factor for dim in dims for factor in dim]
            cuts = sorted(data.draw(st.sets(st.integers(1, len(factors) - 1), min_size=1)))
            new = [factors[start:end] for start, end in zip([0, *cuts], [*cuts, None])]
            shape = [math.prod(sizes.get(factor, factor) for factor in dim) for dim in new]
            spec = [
                0 if dims[at : at + 1] == [new[at]] and data.draw(st.booleans()) else n
                for at, n in enumerate(shape)
            ]
            if (inferred := data.draw(st.integers(0, 2 * len(spec)))) < len(spec):
                spec[inferred] = -1
            x = x.reshape(spec)
            if data.draw(st.booleans()):
                x = x + P.full(shape, 0.5)
            order = data.draw(st.just(list(range(len(new)))) | st.permutations(range(len(new))))
            x, dims = F.softmax(x.transpose(order)), [new[at] for at in order]
        return x

    planned(model, (-5, -2, 6), batches=(3, 1))
