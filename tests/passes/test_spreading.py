"""A few annotations lay out every input, as in TVM's propagation tests."""

import pytest
from models import assert_matches_one_device, collectives, input_layouts, matmul, random_inputs

import distir

A, B = distir.Mesh([0, 1]), distir.Mesh([4, 5])


def block(b, x, first, second, mesh, constant=False):
    h = b.op("gelu", matmul(b, x, b.input(first, [128, 128])), approximate=False)
    h = b.op("add", h, b.full([], 2.0, "float32")) if constant else h
    return matmul(b, b.shard(h, mesh, "S[1]"), b.input(second, [128, 128]))


def through_text(b):
    module = distir.parse(distir.to_pir(b.module()))
    return module, distir.partition(module)


@pytest.mark.parametrize("constant", [False, True])
def test_one_annotation_shards_an_mlp(constant):
    b = distir.Builder()
    b.fetch("y", block(b, b.input("x", [128, 128]), "w1", "w2", A, constant))
    module, plan = through_text(b)
    assert input_layouts(plan) == {"x": "R", "w1": "S[1]", "w2": "S[0]"}
    assert collectives(plan) == ["all_reduce"]
    assert_matches_one_device(module, plan)


def test_each_stage_of_a_pipeline_keeps_its_weights():
    b = distir.Builder()
    y = b.shard(block(b, b.input("x", [128, 128]), "w1", "w2", A), B, "R")
    b.fetch("y", block(b, y, "w3", "w4", B))
    module, plan = through_text(b)
    assert input_layouts(plan) == {"x": "R", "w1": "S[1]", "w2": "S[0]", "w3": "S[1]", "w4": "S[0]"}
    assert [each.layout.mesh for each in plan.manifest.inputs.values()] == [A, A, A, B, B]
    assert collectives(plan, 0) == ["reduce_scatter", "exchange"]  # the all-reduce's gather crosses meshes
    assert collectives(plan, 4) == ["exchange", "all_reduce"]
    inputs = {name: value / 8 for name, value in random_inputs(module).items()}
    assert_matches_one_device(module, plan, inputs)


def attention(tokens, heads, size):
    b, width = distir.Builder(), heads * size
    x, mask = b.input("tokens", [1, tokens, width]), b.input("mask", [1, 1, tokens, tokens])
    divisor, floor = (b.input(name, [1, heads, tokens, tokens]) for name in ("divisor", "floor"))
    cos, sin = (b.input(name, [tokens, 1, size]) for name in ("cos", "sin"))
    mean_square = b.op("mean", b.op("square", x), [-1], keepdim=True)
    normed = b.op("multiply", b.op("multiply", x, b.op("rsqrt", mean_square)), b.input("gain", [width]))

    def project(name, rotate):
        weight = b.shard(b.op("transpose", b.input(name, [width, width]), perm=[1, 0]), A, "S[1]")
        y = b.op("reshape", matmul(b, normed, weight), [1, tokens, heads, size])
        if rotate:
            y = b.op("add", b.op("multiply", y, cos), b.op("multiply", b.op("flip", y, axis=[3]), sin))
        return b.op("transpose", y, perm=[0, 2, 1, 3])

    q, k, v = project("wq", True), project("wk", True), project("wv", False)
    scores = b.op("divide", matmul(b, q, b.op("transpose", k, perm=[0, 1, 3, 2])), divisor)
    weights = b.op("softmax", b.op("minimum", b.op("maximum", scores, floor), mask), axis=-1)
    merged = b.op("reshape", b.op("transpose", matmul(b, weights, v), perm=[0, 2, 1, 3]), [1, tokens, width])
    projected = matmul(b, merged, b.op("transpose", b.input("wo", [width, width]), perm=[1, 0]))
    b.fetch("y", b.op("add", x, projected))
    return through_text(b)


def test_three_annotations_shard_an_attention_layer():
    _, plan = attention(256, 32, 128)
    split = {"divisor": "S[1]", "floor": "S[1]", "wq": "S[0]", "wk": "S[0]", "wv": "S[0]", "wo": "S[1]"}
    assert input_layouts(plan) == split | dict.fromkeys(["tokens", "mask", "cos", "sin", "gain"], "R")
    assert collectives(plan) == ["all_reduce"]
    assert_matches_one_device(*attention(6, 4, 4))


def test_weights_annotated_by_name_make_a_pipeline():
    b = distir.Builder()
    h = matmul(b, b.input("x", [8, 4]), b.input("w1", [4, 6]))
    b.output("y", b.op("tanh", matmul(b, h, b.input("w2", [6, 2]))))
    module = distir.annotate(distir.annotate(b.module(), A, {"x": "S[0]", "w1": "R"}), B, {"w2": "R"})
    plan = distir.partition(module)
    assert plan.manifest.outputs["y"].layout.mesh == B
    assert (collectives(plan, 0), collectives(plan, 4)) == (["send"], ["recv"])
    assert_matches_one_device(module, plan)
