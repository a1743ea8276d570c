"""Sizes and constants that pass from one mesh to another."""

import numpy as np
import pytest
from runtime.programs import numbers

import distir
from distir.errors import RunError

FIRST, SECOND = distir.Mesh([0, 1]), distir.Mesh([2, 3])


def test_dynamic_sizes_are_compared_only_where_they_are_used():
    b = distir.Builder()
    x, z = b.shard(b.input("x", [-1, 4]), FIRST, "S[0]"), b.shard(b.input("z", [-1, 4]), FIRST, "R")
    b.output("y", b.op("add", b.reshard(x, SECOND, "S[0]"), b.reshard(z, SECOND, "S[0]")))
    plan, x = distir.partition(b.module()), numbers(7, 4)
    assert np.array_equal(distir.run(plan, {"x": x, "z": x[::-1]})["y"], x + x[::-1])
    with pytest.raises(RunError, match="differ in size"):
        distir.run(plan, {"x": x, "z": x[:1]})


@pytest.mark.parametrize("second", [SECOND, distir.Mesh([2]), distir.Mesh([1, 2, 3])])
def test_a_static_size_reaches_the_next_stage(second):
    b = distir.Builder()
    x, z = b.shard(b.input("x", [5]), FIRST, "S[0]"), b.shard(b.input("z", [4], "int64"), second, "S[0]")
    b.output("y", b.op("multiply", z, b.op("cast", b.op("numel", x), dtype="int64")))
    inputs = {"x": numbers(5), "z": np.array([1, -2, 3, 4])}
    assert distir.run(distir.partition(b.module()), inputs)["y"].tolist() == [5, -10, 15, 20]


@pytest.mark.parametrize("placement", ["S[0]", "S[1]"])
def test_a_gradient_on_another_stage_is_not_sent_a_cache(placement):
    b = distir.Builder()
    x, vectors = b.shard(b.input("x", [6, 4, 3]), FIRST, placement), [b.input(name, [4]) for name in "wb"]
    y, *caches = b.multi("instance_norm", x, *vectors)
    caches = b.nodes[-1].results[1:] = [distir.Value(distir.Tensor((-1,), "float32")) for _ in caches]
    moved, seed = b.reshard(x, SECOND, "S[0]"), b.reshard(y, SECOND, "S[0]")
    b.output("dx", b.op("instance_norm_grad", moved, *vectors, *caches, seed))
    inputs = {"x": numbers(6, 4, 3), "w": numbers(4), "b": numbers(4, seed=1)}
    got, want = distir.run(distir.partition(b.module()), inputs), distir.run(b.module(), inputs)
    np.testing.assert_allclose(got["dx"], want["dx"], atol=1e-5)
