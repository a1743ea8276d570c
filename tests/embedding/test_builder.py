import sys

import numpy as np
import pytest
from runtime.programs import numbers

import distir
from distir.errors import CompileError

MESH = distir.parse_mesh("dp=2,tp=2")


def test_results_have_inferred_types():
    b = distir.Builder()
    x, w = b.input("x", [-1, 6], "float16"), b.parameter("w", np.empty((4, 6)).shape, "float16")
    product = b.op("matmul", x, w, transpose_y=True)
    values, indices = b.multi("topk", product, np.int32(3), axis=-1)
    assert [str(v.tensor) for v in (product, values, indices)] == [
        "-1x4xfloat16",
        "-1x3xfloat16",
        "-1x3xint64",
    ]


def test_a_built_module_prints_reads_back_and_runs_sharded():
    b = distir.Builder()
    x, w = b.shard(b.input("x", [5, 6]), MESH, "S[0], S[1]"), b.parameter("w", [6, 3])
    y = b.op("scale", b.op("matmul", x, w), 0.5, bias=1.0)
    b.output("y", b.reshard(y, MESH, "R, S[1]"))
    b.fetch("both", b.op("concat", [y, b.op("relu", y)], 1))
    module = b.module()
    module.verify()
    plan = distir.partition(distir.parse(distir.to_pir(module)))
    assert {name: str(port.layout) for name, port in plan.manifest.outputs.items()} == {
        "y": "R, S[1]",
        "both": "R, R",
    }
    inputs = {"x": numbers(5, 6), "w": numbers(6, 3, seed=1)}
    outputs, wanted = distir.run(plan, inputs), inputs["x"] @ inputs["w"] / 2 + 1
    np.testing.assert_allclose(outputs["y"], wanted, atol=1e-5)
    np.testing.assert_allclose(outputs["both"], np.hstack([wanted, np.maximum(wanted, 0)]), atol=1e-5)


def test_a_shape_may_mix_values_and_integers():
    b = distir.Builder()
    x = b.input("x", [-1, 6])
    b.output("y", b.op("reshape", x, [-1, b.extent(x, 1), 1]))
    np.testing.assert_array_equal(distir.run(b.module(), {"x": numbers(5, 6)})["y"], numbers(5, 6, 1))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda b, x: b.op("matmull", x, x), "no op 'matmull'; the nearest are matmul"),
        (lambda b, x: b.op("matmul", x, x), "inner sizes"),
        (lambda b, x: b.op("matmul", x, x, transpose_Y=True), "did you mean 'transpose_y'"),
        (lambda b, x: b.op("transpose", x), "'perm'"),
        (lambda b, x: b.op("add", x, x, x), "takes 2 operands, not 3"),
        (lambda b, x: b.op("layer_norm", x), "takes 3 operands, not 1"),
        (lambda b, x: b.op("add", x, np.ones(3)), "Feed an array through an input"),
        (lambda b, x: b.op("reshape", x, [1.5, 4]), "a list of values and integers"),
        (lambda b, x: b.op("reshape", x, [5, 5]), "cannot take the shape"),
        (lambda b, x: b.op("cast", x, dtype=np.float64), "a dtype is one of the names"),
        (lambda b, x: b.input("z", [2], "f32"), "a dtype is one of the names"),
        (lambda b, x: b.input("z", [None, 3]), "with -1 for a dynamic one"),
        (lambda b, x: b.input("z", [1] * 17), "up to 16 sizes"),
        (lambda b, x: b.parameter("x", [2]), "two inputs are named 'x'"),
        (lambda b, x: b.output(x, "y"), "expected one of the builder's values"),
    ],
)
def test_a_mistake_is_refused_at_its_line_and_leaves_no_trace(mistake, message):
    b = distir.Builder()
    x = b.input("x", [2, 3])
    before = distir.to_pir(b.module())
    with pytest.raises(CompileError, match=message) as caught:
        mistake(b, x)
    assert caught.value.location[:2] == (__file__, mistake.__code__.co_firstlineno)
    assert distir.to_pir(b.module()) == before


def test_a_value_of_another_builder_is_refused():
    b = distir.Builder()
    with pytest.raises(CompileError, match="uses a 2xfloat32 of another builder"):
        b.op("relu", distir.Builder().input("x", [2]))
    b.output("y", b.op("relu", distir.Value(distir.Tensor((2,)))))
    with pytest.raises(CompileError, match="relu uses a value that no earlier op made"):
        b.module()


def test_the_passes_name_the_line_that_built_an_op():
    b = distir.Builder()
    x = b.shard(b.input("x", [4, 4]), MESH, "S[1], R")
    y, line = b.op("softmax", x, axis=1), sys._getframe().f_lineno
    b.output("y", y)
    with pytest.raises(CompileError) as caught:
        distir.partition(b.module(), strict=True)
    assert caught.value.location[:2] == (__file__, line) and "softmax" in caught.value.location.text
