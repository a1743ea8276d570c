"""Embeddings, gathers, scatters and sorting."""

import numpy as np
import pytest
from ops.harness import bools, check, check_gradient, each, example, floats, gradient, integers, on_each

import distir
from distir.ops.registry import lookup

ROWS = np.array([4, 0, 2, 4])


def below(n, *shape, dtype="int64"):
    return integers(*shape, low=0, high=n, dtype=dtype)


READS = [
    example("embedding", below(5, 2, 4), floats(5, 3), expect=lambda ids, table: table[ids]),
    example(
        "embedding",
        ROWS,
        floats(5, 3),
        padding_idx=4,
        dynamic=(4,),
        expect=lambda i, t: t[i] * (i != 4)[:, None],
    ),
    example("c_embedding", floats(2, 3), ROWS, start_index=1, expect=lambda t, i: t[1] * (i == 2)[:, None]),
    example("index_select", floats(2, 5, 3), ROWS, axis=-2, dynamic=(5,), expect=lambda x, i: x[:, i]),
    example("index_select", floats(2, 5), ROWS[:, None], axis=1, expect=lambda x, _: x[:, ROWS]),
    example("gather_nd", floats(5, 2), below(1, 3, 0), expect=lambda x, _: [x] * 3),
    example("gather_nd", floats(5, 2, 3), below(2, 4, 2), expect=lambda x, i: x[i[:, 0], i[:, 1]]),
    example("gather_nd", floats(5, 2), np.array([-1, 1]), expect=lambda x, _: x[-1, 1]),
    example(
        "take_along_axis",
        floats(5, 2),
        below(5, 4, 2),
        axis=0,
        expect=lambda x, i: np.take_along_axis(x, i, 0),
    ),
    example(
        "take_along_axis",
        floats(5, 3),
        below(3, 2, 4),
        axis=1,
        expect=lambda x, i: np.take_along_axis(x[:2], i, 1),
    ),
    example("index_sample", floats(2, 5), below(5, 2, 4, dtype="int32")),
]
GATHERS = [
    example("gather", floats(2, 5), ROWS, 1, expect=lambda x, i, _: x[:, i]),
    example("gather", floats(5, 2), ROWS[:, None], 0),
    example("gather", floats(5, 2), np.array(3), 0, expect=lambda x, *_: x[3]),
]
WRITES = [
    example("scatter", floats(5, 2), ROWS[:3], floats(3, 2), overwrite=True),
    example("scatter", floats(5, 2), ROWS[:, None], floats(4, 2), overwrite=False),
    example("scatter", floats(5, 2), np.array(3), floats(2), overwrite=True),
    example("scatter_nd_add", floats(5, 2, 3), below(2, 4, 2), floats(4, 3)),
    example("index_add", floats(2, 5), ROWS, floats(2, 4), axis=1),
]
PUTS = [
    example(
        "put_along_axis",
        floats(2, 5),
        below(5, 2, 4),
        floats(2, 4),
        axis=1,
        reduce=reduce,
        include_self=include_self,
    )
    for reduce in ("assign", "add", "mul", "mean", "amax", "amin")
    for include_self in (True, False)[: 1 if reduce == "assign" else 2]
]
INDEX_PUTS = [
    example("index_put", floats(5, 2), [ROWS[:3]], floats(3, 2), accumulate=False),
    example("index_put", floats(5, 2, 3), [ROWS, below(2, 4)], floats(3), accumulate=True),
    example("index_put", floats(5, 2), [bools(5, 2)], floats(1), accumulate=False),
    example("index_put", floats(4, 2), [ROWS == 4], floats(2, 2), accumulate=True),
]
TOPKS = [
    example("topk", floats(2, 5, 3), 2, axis=1, largest=True, expect=lambda x, _: -np.sort(-x, 1)[:, :2]),
    example(
        "topk", floats(2, 200), 3, axis=-1, largest=False, expect=lambda x, _: (None, np.argsort(x)[:, :3])
    ),
    example(
        "topk", floats(2, 200), 3, axis=-1, largest=True, expect=lambda x, _: (None, np.argsort(-x)[:, :3])
    ),
    example("topk", floats(2, 24, 2), 2, axis=1, largest=True),
    example("topk", floats(5, 12), 3, axis=-1, largest=False, dynamic=(5,)),
]
ARGSORT = example("argsort", floats(4, 5), axis=0, expect=lambda x: (np.sort(x, 0), np.argsort(x, 0)))

EXAMPLES = [
    *READS,
    *GATHERS,
    *WRITES,
    *PUTS,
    *INDEX_PUTS,
    *TOPKS,
    ARGSORT,
    example("embedding", ROWS, floats(5, 3, dtype="bfloat16")),
    example("gather", bools(5, 2), ROWS, 0),
    example("gather", integers(5, 2) + 2**60, ROWS, 0),
    example("scatter_nd_add", integers(5, 2), ROWS[:, None], integers(4, 2)),
    example("put_along_axis", integers(2, 5), below(5, 2, 4), integers(2, 4), axis=1, reduce="mean"),
    example("one_hot", below(5, 2, 4), 5, expect=lambda ids, n: np.eye(n)[ids]),
    example(
        "argsort", np.array([1, 3, 1, 3]), descending=True, stable=True, expect=([3, 3, 1, 1], [1, 3, 0, 2])
    ),
]
GRADIENTS = [
    *(gradient(case, "x0 x1 g0", "x1" if case.name == "embedding" else "x0") for case in READS),
    *(gradient(case, "x0 x1 g0 x2") for case in GATHERS),
    *(gradient(case, "x1 x2 g0", "x0 x2") for case in WRITES),
    *(gradient(case, "x0 x1 x2 y0 g0", "x0 x2") for case in PUTS),
    *(gradient(case, "x0 x1 x2 g0", "x0 x2") for case in INDEX_PUTS),
    *(gradient(case, "x0 y1 g0 x1") for case in TOPKS),
    gradient(ARGSORT, "y1 x0 g0"),
]

# Paddle's kernels give uninitialised memory for spare updates, and NaN at a factor of 0.
SPARE_UPDATES = [
    example("scatter", floats(5, 2), ROWS[:3], floats(4, 2), overwrite=True),
    example("index_add", floats(2, 5), ROWS[:3], floats(2, 4), axis=1, dynamic=(4,)),
]
ZERO_FACTORS = example(
    "put_along_axis",
    floats(2, 5),
    np.array([[1, 1, 3], [2, 2, 2]]),
    np.float32([[0, 2, 3], [0, 0, 4]]),
    axis=1,
    reduce="mul",
)
BEYOND_PADDLE = [*SPARE_UPDATES, example("prim.lengthen", floats(2, 3), floats(2, 5), axis=1)]
GRADIENTS_BEYOND_PADDLE = [
    *(gradient(case, "x1 x2 g0", "x0 x2") for case in SPARE_UPDATES),
    gradient(ZERO_FACTORS, "x0 x1 x2 y0 g0", "x0 x2"),
]

MASK = np.array([[True, False, True], [False, False, True]])
GRID = np.array([[3, 1, 3], [0, 1, 7]])
WITHOUT_RULES = [
    example("masked_select", GRID, MASK, expect=[[3, 3, 7]]),
    example("masked_select", GRID[0], MASK, expect=[[3, 3, 3]]),
    example("masked_select_grad", GRID[0], MASK, np.array([1, 2, 4]), expect=[[1, 0, 6]]),
    example("nonzero", MASK, expect=[[[0, 0], [0, 2], [1, 2]]]),
    example("unique", GRID, expect=[[0, 1, 3, 7], [3, 1, 0, 5], [2, 1, 2, 0, 1, 3], [1, 2, 2, 1]]),
    example("unique", GRID[[0, 1, 0]], axis=(0,), expect=[GRID[::-1], [1, 0], [1, 0, 1], [1, 2]]),
]


test_every_split_matches_one_device = on_each(EXAMPLES + BEYOND_PADDLE, check)
test_gradient = on_each(GRADIENTS + GRADIENTS_BEYOND_PADDLE, check_gradient)


@each(WITHOUT_RULES)
def test_result_shape_depends_on_the_data(case):
    results = lookup(f"pd_op.{case.name}").kernel(*case.operands, **case.attrs)
    for got, want in zip(results if isinstance(results, tuple) else [results], case.expect, strict=True):
        np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize("largest", [True, False])
def test_topk_breaks_ties_by_position_under_every_split(largest):
    x = integers(2, 240, low=0, high=9)
    order = np.argsort(-x if largest else x, kind="stable")[:, :4]
    check(example("topk", x, 4, largest=largest, expect=(None, order)))


@pytest.mark.parametrize("row", [5, -6, -1])
def test_an_index_out_of_range_is_an_error(row):
    with pytest.raises(distir.DistirError, match=f"index {row} is out of range for a dimension of 5"):
        distir.check_op("embedding", np.array([0, row]), floats(5, 3))
