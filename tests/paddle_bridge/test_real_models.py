"""Saved models with a dynamic batch, on two ranks; and the same files after an edit."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from paddle_files import data, dense, op, output, program, record

import distir
from distir.dialects.attributes import kind_of, value_of
from distir.formats.paddle.json_program import parse_json
from distir.formats.paddle.values import read_value

paddle = pytest.importorskip("paddle")

from paddle_bridge import edited_json, real_models  # noqa: E402

BOTH = ("numpy", "paddle")


@pytest.mark.parametrize("name", ["text_detector", "recognizer", "cells", "patches", "shufflenet"])
def test_a_batch_split_moves_nothing(name, tmp_path):
    assert real_models.check(name, tmp_path, BOTH) == 0


@pytest.mark.parametrize("name", ["layout_detector", "layout_detector_of_any_size"])
def test_a_detector_only_gathers_the_output_that_merges_the_batch_with_its_boxes(name, tmp_path):
    assert real_models.check(name, tmp_path, BOTH) == 1


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "model.json"
    inputs, _ = real_models.save("text_detector", path.with_suffix(""))(3)
    return path.read_text(), edited_json.with_weights(path, inputs)


@settings(derandomize=True, deadline=None, max_examples=25)
@given(seed=st.integers(0, 10**6))
def test_an_edited_model_runs_or_is_refused(saved, seed):
    assert 0 <= edited_json.try_edit(*saved, seed) <= 4


def test_a_crash_of_paddle_is_one_message_and_the_next_run_works():
    def slope_program(kind):
        gradient = op("1.polygamma_grad", [1, 1], {2: dense(3)}, n=record(kind, 1))
        return parse_json(program([data("x", 1, 3), gradient, output("y", 2)]), "model.json")

    x = np.float32([1, 2, 3])
    with pytest.raises(distir.DistirError, match=r"model\.json:1:\d+: Paddle crashed \(Segmentation fault\)"):
        distir.run(slope_program("0.a_i64"), {"x": x}, kernels="paddle")
    got = distir.run(slope_program("0.a_i32"), {"x": x}, kernels="paddle")["y"]
    np.testing.assert_allclose(got, x * paddle.polygamma(paddle.to_tensor(x), 2).numpy(), rtol=1e-5)


def numbers(kind, *values):
    return record("0.a_array", [record(kind, value) for value in values])


OLD_ATTRIBUTES = {
    "pool2d": {"strides": numbers("0.a_i32", 2, 2), "paddings": numbers("0.a_i32", 0, 1)},
    "pool3d": {name: numbers("0.a_i32", 1, 2, 3) for name in ("kernel_size", "strides", "paddings")},
    "expand_as": {"target_shape": numbers("0.a_i32", 4)},
    "kthvalue": {"k": record("0.a_i32", 2)},
    "repeat_interleave": {"repeats": record("0.a_i32", 2)},
    "softplus": {"beta": record("0.a_f32", 0.5), "threshold": record("0.a_f32", 20.0)},
    "group_norm": {"epsilon": record("0.a_f32", 0.25), "groups": record("0.a_i32", 2)},
    "pad3d": {"pad_value": record("0.a_f32", 1.0)},
    "bilinear_interp": {"scale": numbers("0.a_f32", 2.0, 0.5), "out_h": record("0.a_i32", -1)},
    "moe_unpermute": {},
}


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_old_versions_are_read_as_paddle_reads_them(version, tmp_path):
    text = program([op(f"1.{name}", **attributes) for name, attributes in OLD_ATTRIBUTES.items()], version)
    (tmp_path / "old.json").write_text(text)
    paddle.base.core.deserialize_pir_program(str(tmp_path / "old.json"), loaded := paddle.pir.Program())
    for ours, theirs in zip(parse_json(text).ops, loaded.global_block().ops, strict=True):
        entries = json.loads(paddle.base.core.pir.get_attrs_map_json(theirs))
        wanted = {entry["N"]: read_value(entry["AT"]) for entry in entries}
        assert {name: (value_of(each), kind_of(each)) for name, each in ours.attributes.items()} == wanted
