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
