"""Each `prim` op computes the same once it is legalized, for Paddle and for upstream MLIR."""

import re
from pathlib import Path

import numpy as np
import pytest

import distir
from distir.convert.from_xdsl import read
from distir.convert.legalize import legalize
from distir.convert.to_xdsl import write
from distir.convert.upstream.from_prim import UPSTREAM_SPELLINGS
from distir.formats.mlir import parse_mlir
from distir.ops.paddle.from_prim import PADDLE_SPELLINGS
from distir.ops.registry import all_ops

X, ROW = np.random.default_rng(0).standard_normal((3, 4)), np.float64([0.5, 2, -1, 3])
N, M = np.arange(-5, 7).reshape(3, 4), np.int64([3, -2, 1, 5])
ALONG_ROWS = {"axes": (1,), "keepdims": True}
WHOLE = {"shape": (3, 4), "dtype": "float64"}
ON_FLOATS = ("add", "subtract", "multiply", "divide", "maximum", "minimum")
ON_INTEGERS = (
    "floor_divide",
    "remainder",
    "equal",
    "not_equal",
    "less",
    "less_equal",
    "greater",
    "greater_equal",
)
UNARY = ("absolute", "exp", "sin", "cos", "tanh", "floor", "trunc", "sign", "isnan", "isfinite")
REDUCTIONS = ("sum", "max", "min")
USES = {
    **{name: ([X, ROW], {}, getattr(np, name)(X, ROW)) for name in ON_FLOATS},
    **{name: ([N, M], {}, getattr(np, name)(N, M)) for name in ON_INTEGERS},
    **{name: ([X], {}, getattr(np, name)(X)) for name in UNARY},
    **{name: ([X * X], {}, getattr(np, name)(X * X)) for name in ("log", "log1p", "sqrt")},
    **{name: ([X], ALONG_ROWS, getattr(X, name)(1, keepdims=True)) for name in REDUCTIONS},
    "power": ([X * X, ROW], {}, (X * X) ** ROW),
    "logical_and": ([X > 0, ROW > 0], {}, (X > 0) & (ROW > 0)),
    "logical_not": ([X > 0], {}, X <= 0),
    "select": ([X > 0, X, ROW], {}, np.where(X > 0, X, ROW)),
    "cast": ([X * 4], {"dtype": "int32"}, (X * 4).astype(np.int32)),
    "copy": ([X], {}, X),
    "constant": ([], {**WHOLE, "values": tuple(X.ravel())}, X),
    "full": ([], {**WHOLE, "value": -2.5}, np.full((3, 4), -2.5)),
    "empty": ([], WHOLE, np.zeros((3, 4))),
    "zeros_like": ([X], {"dtype": "int32"}, np.zeros((3, 4), np.int32)),
    "iota": ([np.array(5)], {}, np.arange(5)),
    "reshape": ([X], {"shape": (2, 6)}, X.reshape(2, 6)),
    "transpose": ([X.reshape(2, 3, 2)], {"perm": (1, 2, 0)}, X.reshape(2, 3, 2).transpose(1, 2, 0)),
    "expand_dims": ([X], {"axes": (0, 2)}, X[None, :, None]),
    "squeeze": ([X[:, None]], {"axes": (1,)}, X),
    "stack": ([[X, -X]], {"axis": 1}, np.stack([X, -X], 1)),
    "concat": ([[X, -X]], {"axis": 1}, np.concatenate([X, -X], 1)),
    "repeat": ([X], {"repeats": 2, "axis": 1}, X.repeat(2, 1)),
    "broadcast_like": ([X, ROW[None]], {"axes": (0,)}, np.broadcast_to(ROW, X.shape)),
    "stretch": ([ROW[None], np.zeros(3, np.int64)], {"dim": 0}, np.broadcast_to(ROW, X.shape)),
    "matmul": ([X, X.T], {}, X @ X.T),
    "top_k": ([X], {"k": 2, "axis": 1, "largest": True}, -np.sort(-X)[:, :2]),
}  # fmt: skip


@pytest.mark.parametrize("name", USES)
def test_each_table_keeps_the_meaning(name):
    operands, attrs, want = USES[name]
    b, inputs = distir.Builder(), {}

    def given(array):
        if isinstance(array, list):
            return list(map(given, array))
        inputs[key := f"x{len(inputs)}"] = array
        return b.input(key, array.shape, array.dtype.name)

    b.output("y", b.op(f"prim.{name}", *map(given, operands), **attrs))
    for target, is_listed in ("prim", False), ("paddle", True), ("upstream", name in UPSTREAM_SPELLINGS):
        text = distir.to_mlir(write(legalize(read(b.module()), target)))
        assert ("prim." in text) != is_listed
        got = distir.run(parse_mlir(text), inputs)["y"]
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        np.testing.assert_allclose(got, want)


def test_every_op_that_paddle_spells_is_tried():
    assert {f"prim.{name}" for name in USES} == PADDLE_SPELLINGS.keys()


def test_the_docs_specify_every_op():
    page = (Path(__file__).parents[2] / "docs/prim.md").read_text("utf-8").partition("## Arithmetic")[2]
    listed = {name for row in re.findall(r"^\| (`.*?) \|", page, re.M) for name in re.findall(r"`(\w+)", row)}
    assert listed == {name.removeprefix("prim.") for name in all_ops() if name.startswith("prim.")}
