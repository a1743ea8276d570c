import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from runtime.programs import MEGATRON, mlp, mlp_inputs, mlp_output, planned

import distir
from distir.errors import DistirError, FormatError
from distir.runtime.folder.files import read_folder, write_folder


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def assert_runs(folder):
    np.testing.assert_allclose(distir.run(folder, mlp_inputs())["y"], mlp_output(**mlp_inputs()), atol=1e-5)


@pytest.fixture(scope="module")
def plan():
    return planned(mlp(), [0, 1], MEGATRON)


@pytest.fixture
def folder(plan, tmp_path):
    write_folder(plan, tmp_path / "ranks")
    return tmp_path / "ranks"


def test_a_folder_holds_the_plan(plan, folder):
    assert names(folder.parent) == ["ranks"]
    assert (folder / "rank1.pir").read_text() == plan.text(1)
    assert read_folder(folder).manifest == plan.manifest
    assert_runs(folder)


def test_the_manifest_gives_each_ranks_box(tmp_path):
    write_folder(planned(mlp(-1), [2, 0, 1, 3], {"x": "S[1]", "w1": "S[1]"}), tmp_path, [0])
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    x, w1 = (manifest["ports"][manifest["inputs"][name]] for name in ("x", "w1"))
    assert manifest["meshes"][w1["mesh"]]["ids"] == [2, 0, 1, 3]
    assert [box[1] for box in w1["boxes"]] == [[0, 2], [2, 4], [4, 6], [6, 6]]
    assert x["boxes"][1] == [[None, None], [1, 2]]


def test_ranks_written_one_at_a_time_add_up(plan, tmp_path):
    write_folder(plan, tmp_path, [1])
    with pytest.raises(FormatError, match=r"rank0\.pir is missing"):
        distir.run(tmp_path, mlp_inputs())
    write_folder(plan, tmp_path, [0])
    assert_runs(tmp_path)


def test_ranks_written_at_the_same_time_add_up(tmp_path):
    plan = planned(mlp(), list(range(6)), MEGATRON)
    texts = [plan.text(rank) for rank in plan.ranks]
    with ThreadPoolExecutor(len(texts)) as pool:
        list(pool.map(lambda rank: write_folder(plan, tmp_path / "ranks", [rank]), plan.ranks))
    assert names(tmp_path) == ["ranks"]
    assert_runs(tmp_path / "ranks")


def test_writing_again_removes_stale_files_and_no_others(plan, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "rank9.pir").write_text("mine too")
    write_folder(planned(mlp(), [0, 1, 2], MEGATRON), tmp_path, extra={"mapper.bin": b"old"})
    write_folder(plan, tmp_path, [0])
    assert names(tmp_path) == ["manifest.json", "notes.txt", "rank0.pir", "rank9.pir"]


@pytest.mark.parametrize("name", ["manifest.json", "rank1.pir"])
def test_a_file_that_distir_did_not_write_is_not_replaced(plan, tmp_path, name):
    (tmp_path / name).write_text('{"mine": true}')
    with pytest.raises(DistirError, match="that distir wrote"):
        write_folder(plan, tmp_path)
    assert names(tmp_path) == [name] and (tmp_path / name).read_text() == '{"mine": true}'


def test_a_failed_write_changes_nothing(plan, folder, tmp_path):
    (weights := tmp_path / "model.pdiparams").write_bytes(b"cut")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    for target in folder, tmp_path / "new":
        with pytest.raises(FormatError, match="cut short"):
            write_folder(planned(mlp(), [0, 1, 2], MEGATRON), target, weights=weights)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
    assert names(tmp_path) == ["model.pdiparams", "ranks"]


def test_a_rank_file_of_another_compilation_is_refused(folder, tmp_path):
    write_folder(planned(mlp(), [0, 1], {"x": "S[0]"}), tmp_path / "other")
    shutil.copy(tmp_path / "other/rank1.pir", folder)
    with pytest.raises(FormatError, match=r"rank1\.pir .* different compilation"):
        distir.run(folder, mlp_inputs())


def test_ranks_with_one_text_share_a_graph_but_each_file_is_checked(tmp_path):
    write_folder(planned(mlp(), [0, 1], {"w1": "S[1]", "w2": "S[0]", "x": "R"}), tmp_path)
    program = read_folder(tmp_path)
    assert program.graph(0) is program.graph(1)
    assert_runs(tmp_path)
    (tmp_path / "rank1.pir").write_text("{\n}\n")
    with pytest.raises(FormatError, match=r"rank1\.pir does not match"):
        distir.Session(tmp_path)


def test_line_endings_may_change(folder):
    for path in folder.iterdir():
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert_runs(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "format version 2, but this distir reads version 1"),
        ({"ranks": [0]}, "a mesh has a rank"),
        ({"ranks": "01"}, "corrupt"),
        ({"ports": []}, "corrupt"),
        ({"ports": [{}] * 4}, "lacks 'shape'"),
        ({"inputs": {}}, "which the manifest does not give it"),
        ({"outputs": {"z": 0}}, "lacks the output 'z'"),
        ({"files": {"../notes.txt": None}}, "is not the name of a file"),
    ],
)
def test_a_bad_manifest_is_refused(folder, change, message):
    path = folder / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(DistirError, match=message):
        distir.run(folder, mlp_inputs())
