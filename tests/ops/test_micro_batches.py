"""The ops by which values enter the loop over micro-batches, and leave it."""

import numpy as np
import pytest
from ops.harness import check, example, floats, integers, on_each, run

import distir
from distir.errors import CompileError

X, HALF = floats(3, 24), floats(2, 3, dtype="float16")
CUT = {"dim": 1, "rows": 12, "of": 2, "first": 1}
ODD = np.arange(24) // 2 % 2 == 1

EXAMPLES = [
    example("prim.micro_batch", X, **CUT, expect=X[:, ODD]),
    example("prim.micro_batch", X, dim=1, rows=8, of=3, first=2, expect=X[:, [6, 7, 8, 15, 16, 17]]),
    example("prim.micro_batch", X, dim=1, rows=-1, of=5, first=4, expect=X[:, 20:]),
    example("prim.micro_batch", X, dim=0, rows=-1, of=5, first=4, expect=X[:0]),
    example("prim.collect", X[:, ODD], None, **CUT, expect=X * ODD),
    example("prim.collect", X[:, ODD], -X, **CUT, expect=np.where(ODD, X, -X)),
    example("prim.collect", X[2:], X[:2], dim=0, rows=-1, of=2, first=1, expect=X),
    example("prim.accumulate", X, None, reduce="sum", expect=X),
    example("prim.accumulate", HALF, floats(2, 3), reduce="sum", expect=np.add),
    example("prim.accumulate", X, floats(3, 24), reduce="max", expect=np.maximum),
    example("prim.accumulate", integers(5), integers(5), reduce="min", expect=np.minimum),
    example("prim.accumulate", floats(), floats(), reduce="prod", expect=np.multiply),
]

test_every_split_matches_one_device = on_each(EXAMPLES, check)


def test_half_precision_is_accumulated_in_float32():
    assert run("prim.accumulate", HALF, None, reduce="sum")[0].dtype == np.float32


@pytest.mark.parametrize(("rows", "collectives"), [(12, 0), (6, 1)])
def test_a_split_batch_stays_if_each_rank_has_rows_of_every_micro_batch(rows, collectives):
    b = distir.Builder()
    b.output("y", b.op("prim.micro_batch", b.input("x", X.shape), **CUT | {"rows": rows}))
    plan = distir.partition(distir.annotate(b.module(), distir.Mesh([0, 1]), {"x": "S[1]", "y": "S[1]"}))
    assert min(plan.report.collectives, 1) == collectives


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"dim": 2}, "no dimension 2"), ({"rows": 5}, "not 5 equal rows"), ({"first": 2}, "no micro-batch 2")],
)
def test_a_cut_that_does_not_fit_is_refused(changes, message):
    with pytest.raises(CompileError, match=message):
        run("prim.micro_batch", X, **CUT | changes)
