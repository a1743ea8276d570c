"""A session's checkpoint is whole or absent, and resumes on any mesh."""

import json
import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from resharding import compile_reshard, layouts, meshes, shapes

import distir
from distir import DistirError, Tensor
from distir.dtypes import dtype_named
from distir.runtime import checkpoint

START = {"w": np.arange(35, dtype="float32").reshape(7, 5) - 9, "frozen": np.arange(5, dtype="float32")}


def session(mesh, placements, weights=START):
    """Each call adds noise to w."""
    b = distir.Builder()
    w, frozen = b.parameter("w", [7, 5]), b.parameter("frozen", [5])
    b.op("add_", w, b.op("multiply", b.op("uniform", (7, 5), -1.0, 1.0, dtype="float32"), frozen))
    return distir.Session(distir.partition(distir.annotate(b.module(), mesh, placements)), weights)


def test_a_run_goes_on_from_a_checkpoint_on_another_mesh(tmp_path):
    first, second = session("2x2", {"w": "S[1], S[0]"}), session("3", {"w": "S[0]"}, None)
    first({})
    first.save(tmp_path, {"step": 1})
    assert second.load(tmp_path) == {"step": 1}
    np.testing.assert_array_equal(second({}, state=True)["w"], first({}, state=True)["w"])
    np.testing.assert_equal(second.weights(), first.weights())


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(data=st.data(), shape=shapes, dtype=st.sampled_from(["int64", "bfloat16", "complex128"]))
def test_any_layout_loads_into_any_other(tmp_path_factory, data, shape, dtype):
    def holding(weights):
        layout = data.draw(layouts(data.draw(meshes(6)), len(shape)))
        declared = tuple(data.draw(st.sampled_from([n, n, -1])) for n in shape)
        return distir.Session(compile_reshard(Tensor(declared, dtype), layout, layout), weights)

    x = np.asarray(np.random.default_rng(0).integers(-30, 30, shape)).astype(dtype_named(dtype))
    holding({"x": x}).save(folder := tmp_path_factory.mktemp("checkpoint"))
    (second := holding(None)).load(folder)
    np.testing.assert_array_equal(second.weights()["x"], x, strict=True)
    np.testing.assert_array_equal(np.asarray(distir.read_checkpoint(folder).arrays["x"]), x, strict=True)


def test_replicas_are_written_once_and_old_saves_go(tmp_path):
    (tmp_path / "mine.txt").write_text("kept")
    session("4", {"w": "S[0]"}).save(tmp_path)
    session("2x2", {"w": "S[0], R"}).save(tmp_path)
    assert sorted(os.listdir(tmp_path)) == [
        "checkpoint.json",
        "mine.txt",
        "save1.rank0.npz",
        "save1.rank2.npz",
    ]


@pytest.mark.parametrize("stop", range(5))
@pytest.mark.parametrize("fault", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_save_that_is_stopped_leaves_the_old_checkpoint(tmp_path, monkeypatch, stop, fault):
    (own := session("3", {"w": "S[0]"})).save(tmp_path)
    own({})
    syncs, sync = iter(range(99)), os.fsync

    def failing(descriptor):
        if next(syncs) == stop:
            raise fault
        sync(descriptor)

    with monkeypatch.context() as patched, pytest.raises(type(fault)):
        patched.setattr(os, "fsync", failing)
        own.save(tmp_path)
    np.testing.assert_array_equal(distir.read_checkpoint(tmp_path).arrays["w"], START["w"])
    own.save(tmp_path)
    np.testing.assert_array_equal(distir.read_checkpoint(tmp_path).arrays["w"], own.weights()["w"])
    assert len(os.listdir(tmp_path)) == 4


def test_a_bad_checkpoint_is_refused_and_changes_nothing(tmp_path):
    own, index = session("2", {"w": "S[0]"}), tmp_path / checkpoint.INDEX
    with pytest.raises(DistirError, match="is not a checkpoint"):
        own.load(tmp_path)
    with pytest.raises(DistirError, match="must fit in JSON"):
        own.save(tmp_path, object())
    own.save(tmp_path)
    own({})
    good, before = json.loads(index.read_text()), own.weights()
    for message, change in {
        "version 1 only": {"version": 2},
        "lacks its file save7.rank0.npz": {"save": 7},
        "lacks 'w'": {"tensors": {"frozen": good["tensors"]["frozen"]}},
        "does not fit the files": {"tensors": {"w": good["tensors"]["w"] | {"dims": [[], [0]]}}},
    }.items():
        index.write_text(json.dumps(good | change))
        with pytest.raises(DistirError, match=message):
            own.load(tmp_path)
    index.write_text(json.dumps(good))
    shard = tmp_path / "save0.rank1.npz"
    shard.write_bytes(shard.read_bytes().replace(np.float32(20).tobytes(), bytes(4)))
    with pytest.raises(DistirError, match="CRC"):
        own.load(tmp_path)
    np.testing.assert_equal(own.weights(), before)
