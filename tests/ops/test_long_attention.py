"""Attention split by sequence and past its heads: its meaning, the work of each rank, and its memory."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ops.harness import floats, run
from ops.test_fused import attention

import distir
from distir.ops.prim import attention as kernels
from distir.planning.causal import sharing

BY_WORK = distir.CostModel(latency=0, bandwidth=1e15, flops=1e6)
"""Makes the search split whatever it can."""
CLUSTER = distir.CostModel(5e-6, 300e9, 600e12)


def module(mesh, layouts, queries, keys, heads, shared, dtype="bfloat16", gradient=False, **attrs):
    """Attention on heads of width 128, and perhaps its gradient."""
    b = distir.Builder()
    q = b.input("q", [1, queries, heads, 128], dtype)
    k, v = (b.input(name, [1, keys, shared, 128], dtype) for name in "kv")
    out, _, _, key = b.multi("flash_attn", q, k, v, None, None, **attrs)
    b.output("out", out)
    if gradient:
        seed = b.input("seed", q.shape, dtype)
        for name, grad in zip(
            "qkv", b.multi("flash_attn_grad", q, k, v, out, None, key, None, seed, **attrs)
        ):
            b.output(f"{name}_grad", grad)
    return distir.annotate(b.module(), distir.parse_mesh(mesh), layouts)


def whole_work(queries, keys, heads, gradient=False):
    """The flops of causal attention on one device."""
    return 4 * heads * 128 * (queries * keys - queries**2 / 2) * (3 if gradient else 1)


@st.composite
def uses(draw):
    """The arrays and the attributes of a use of attention."""
    rng = np.random.default_rng(draw(st.integers(0, 1000)))
    batch, queries, keys = draw(st.integers(1, 2)), draw(st.integers(1, 19)), draw(st.integers(1, 19))
    heads, shared = draw(st.sampled_from([(1, 1), (2, 2), (3, 1), (4, 2), (6, 2), (8, 2), (6, 3)]))
    q, k = rng.standard_normal((batch, queries, heads, 3)), rng.standard_normal((batch, keys, shared, 3))
    v, seed = rng.standard_normal((batch, keys, shared, 2)), rng.standard_normal((batch, queries, heads, 2))
    shape = draw(
        st.sampled_from([None, (keys,), (queries, keys), (batch, 1, 1, keys), (heads, queries, keys)])
    )
    mask = shape and np.where(rng.random(shape) < 0.3, -np.inf, rng.standard_normal(shape))
    attrs = {"causal": draw(st.sampled_from([True, True, False])), "dropout": draw(st.sampled_from([0, 0.3]))}
    return q, k, v, mask, seed, attrs


@settings(derandomize=True, deadline=None, max_examples=30)
@given(uses(), st.sampled_from([(3,), (4,), (2, 2), (2, 3)]), st.booleans())
def test_every_rank_gets_what_one_device_does(use, shape, is_dynamic):
    q, k, v, mask, seed, attrs = use
    dynamic = [n for n in (q.shape[1], k.shape[1]) if is_dynamic and n > 8]
    options = {"meshes": [distir.Mesh.from_shape(shape)], "sample": 5, "dynamic": dynamic, **attrs}
    distir.check_op("flash_attn", q, k, v, None, mask, **options)
    distir.check_op("flash_attn_grad", q, k, v, seed, None, np.array([3, 5]), mask, seed, **options)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(uses())
def test_small_blocks_give_the_definition_and_its_gradient(use):
    q, k, v, mask, seed, attrs = use
    key = np.array([3, 5])

    def results():
        grads = run("flash_attn_grad", q, k, v, seed, None, key, mask, seed, **attrs)
        return [run("flash_attn", q, k, v, key, mask, **attrs)[0], *grads]

    in_one_block = results()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernels, "_MOST_QUERIES", 3)
        in_blocks = results()
    for got, want in zip(in_blocks, in_one_block):
        np.testing.assert_allclose(got, want, atol=1e-12)
    if not attrs["dropout"]:
        with np.errstate(invalid="ignore"):
            np.testing.assert_allclose(
                in_blocks[0], attention(q, k, v, None, mask, attrs["causal"]), atol=1e-12
            )
    for at, grad in enumerate(in_blocks[1:]):
        step = 1e-6 * floats(*grad.shape, dtype="float64")
        moved = ([x + sign * step if n == at else x for n, x in enumerate((q, k, v))] for sign in (1, -1))
        above, below = (run("flash_attn", *operands, key, mask, **attrs)[0] for operands in moved)
        np.testing.assert_allclose(np.sum(grad * step), np.sum((above - below) * seed) / 2, atol=1e-11)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("layout", ["S[1], S[1]", "S[2], S[2]", "S[1], S[2]"])
def test_narrow_floats_keep_their_type_and_their_value(dtype, layout):
    source = module("2x2", {"*": layout}, 16, 16, 4, 2, dtype, gradient=True, causal=True)
    heads = {"q": 4, "k": 2, "v": 2, "seed": 4}
    inputs = {name: floats(1, 16, n, 128, low=-1, high=1, dtype=dtype) for name, n in heads.items()}
    got, want = distir.run(distir.partition(source, BY_WORK), inputs), distir.run(source, inputs)
    for name, array in want.items():
        assert got[name].dtype == array.dtype
        np.testing.assert_allclose(got[name].astype(float), array.astype(float), atol=0.02, rtol=0.02)


def test_the_kernels_hold_no_whole_scores():
    x, scores = floats(1, 2048, 1, 4), 2048 * 2048 * 4
    tracemalloc.start()
    run("flash_attn", x, x, x, None, None, causal=True)
    run("flash_attn_grad", x, x, x, x, None, np.array([3, 5]), None, x, causal=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < scores / 4


@pytest.mark.parametrize(("queries", "keys", "parts"), [(4096, 4096, 4), (4093, 4093, 3), (2048, 4096, 2)])
def test_the_modelled_share_is_what_the_kernels_work_out(queries, keys, parts):
    runs, share = sharing(queries, keys, (parts,))
    order, size = np.concatenate([run.sources for run in runs]), -(-queries // parts)
    assert (order[order] == np.arange(queries)).all()
    for rows in np.split(order, range(size, queries, size)):
        q, k = np.ones((1, len(rows), 1, 1), "float32"), np.ones((1, keys, 1, 1), "float32")
        blocks = kernels._blocks(q, k, None, [rows, np.arange(keys)], np.array(keys - queries))
        assert sum(block.scores.size for block in blocks) == pytest.approx(share * size * keys, rel=0.02)


@pytest.mark.parametrize(
    ("queries", "keys", "share"),
    [(64, 64, 1 / 2), (16, 64, 7 / 8), (64, 16, 1 / 8), (1, 64, 1), (-1, -1, 1 / 2)],
)
def test_causal_attention_does_the_work_that_it_sees(queries, keys, share):
    whole, causal = (
        distir.partition(module("1", {"*": "R"}, queries, keys, 4, 4, causal=causal)).report.flops
        for causal in (False, True)
    )
    assert causal == whole * share


@pytest.mark.parametrize("gradient", [False, True])
@pytest.mark.parametrize(
    ("mesh", "layout", "queries", "keys", "heads", "shared", "dropout"),
    [
        ("64", "S[1]", 131072, 131072, 8, 8, 0.0),
        ("64", "S[1]", 131072, 131072, 64, 8, 0.1),
        ("48", "S[1]", 131101, 131101, 8, 2, 0.0),
        ("16", "S[1]", 65536, 131072, 4, 1, 0.0),
        ("16x4", "S[1], S[2]", 131072, 131072, 4, 4, 0.0),
        ("32", "S[2]", 131072, 131072, 32, 8, 0.0),
    ],
)
def test_long_sequences_are_shared_evenly_in_little_memory(
    mesh, layout, queries, keys, heads, shared, dropout, gradient
):
    source = module(
        mesh, {"*": layout}, queries, keys, heads, shared, gradient=gradient, causal=True, dropout=dropout
    )
    plan = distir.partition(source, CLUSTER)
    even = whole_work(queries, keys, heads, gradient) / len(plan.loads)
    assert plan.report.flops == pytest.approx(even, rel=0.01)
    assert plan.report.peak_bytes < 2e9


def test_a_long_cache_stays_split_and_has_no_scores():
    layouts = {"q": "R", "k": "S[1]", "v": "S[1]", "out": "R"}
    report = distir.partition(module("8", layouts, 256, 2**20, 32, 8, causal=True), CLUSTER).report
    cache = 2 * 2**20 * 8 * 128 * 2 / 8
    assert report.peak_bytes < 1.1 * cache
    assert report.received_bytes < 0.02 * cache
