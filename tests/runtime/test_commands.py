import struct
from dataclasses import replace

import numpy as np
import pytest
from distir.tools.main import main
from runtime.programs import MEGATRON, matmul, mlp, mlp_inputs, mlp_output, nested_flow, planned

import distir
from distir.convert.from_xdsl import read
from distir.errors import RunError
from distir.runtime.check.checking import check
from distir.runtime.check.seeding import seeded_inputs
from distir.runtime.folder.files import write_folder

SHARDS = ["--mesh", "tp=2", "--shard", "w1=S[1]", "--shard", "w2=S[0]"]
FILES = ["--inputs", "in.npz", "--outputs", "out.npz"]


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mlp.pir").write_text(distir.to_pir(mlp()))
    np.savez("in.npz", **mlp_inputs())


def assert_output(**change):
    np.testing.assert_allclose(np.load("out.npz")["y"], mlp_output(**mlp_inputs() | change), atol=1e-5)


@pytest.mark.parametrize("options", [[], SHARDS])
def test_run_takes_a_model(options):
    assert main(["run", "mlp.pir", *options, *FILES]) == 0
    assert_output()


def test_run_takes_a_folder_and_later_inputs_win():
    np.save("x.npy", x := -mlp_inputs()["x"])
    assert main(["partition", "mlp.pir", *SHARDS, "-o", "ranks"]) == 0
    assert main(["run", "ranks", *FILES, "--inputs", "x.npy"]) == 0
    assert_output(x=x)


def test_weights_move_with_their_folder(tmp_path):
    inputs, weights = mlp_inputs(), tmp_path / "model.pdiparams"
    with weights.open("wb") as file:
        for array in inputs.pop("w1"), inputs.pop("w2"):
            descriptor = bytes([8, 5, 16, array.shape[0], 16, array.shape[1]])
            file.write(struct.pack("<IQII", 0, 0, 0, len(descriptor)) + descriptor + array.tobytes())
    write_folder(planned(mlp(), [0, 1], MEGATRON), "ranks", weights=weights)
    weights.unlink()
    (tmp_path / "ranks").rename("moved")
    np.savez("in.npz", **inputs)
    assert main(["run", "moved", *FILES]) == 0
    assert_output()


def test_shards_stay_apart():
    assert main(["run", "mlp.pir", "--mesh", "dp=2", "--shard", "y=S[0]", "--shards", *FILES]) == 0
    np.savez("out.npz", y=np.vstack([np.load(f"out.rank{rank}.npz")["y"] for rank in (0, 1)]))
    assert_output()


@pytest.mark.parametrize("kind", ["npz", "safetensors"])
def test_shards_of_an_earlier_run_go_and_other_files_stay(tmp_path, kind):
    words = ["run", "mlp.pir", "--inputs", "in.npz", "--outputs"]
    assert main([*words, f"out.rank7.{kind}"]) == 0
    (tmp_path / f"out.rank8.{kind}").write_text("mine")
    for ranks in "42":
        assert main([*words, f"out.{kind}", "--mesh", ranks, "--shards"]) == 0
    assert sorted(path.name for path in tmp_path.glob("out.*")) == [f"out.rank{n}.{kind}" for n in "0178"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["mlp.pir", "--outputs", "out.npz"], "missing inputs: 'x', 'w1', 'w2'"),
        (["mlp.pir", *FILES, "--inputs", "mlp.pir"], "mlp.pir: not a valid .npz file"),
        (["mlp.pir", *FILES, "--inputs", "absent.npz"], "absent.npz: No such file"),
        (["mlp.pir", *FILES, "--inputs", "absent.safetensors"], "absent.safetensors: No such file"),
        (["mlp.pir", *FILES, "--outputs", "absent/out.npz"], "absent/out.npz: No such file"),
        ([".", *FILES], ". is not a partitioned folder"),
        ([".", *SHARDS, *FILES], ". is already partitioned"),
        ([".", "--micro-batches", "4", *FILES], ". is already partitioned"),
    ],
)
def test_a_fault_gives_one_message_and_keeps_the_old_output(tmp_path, capsys, words, message):
    (tmp_path / "out.npz").write_text("old")
    assert main(["run", *words]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"distir: error: {message}")
    assert (tmp_path / "out.npz").read_text() == "old"


@pytest.mark.parametrize("given", [[], ["--inputs", "in.npz"]])
def test_check_seeds_the_inputs_that_are_not_given(capsys, given):
    assert main(["check", "mlp.pir", *SHARDS, *given]) == 0
    out = capsys.readouterr().out
    assert out.endswith("ok: 2 ranks match one device\n")
    assert ("seeded inputs" in out) == (not given)


def test_seeded_inputs_suit_their_ops():
    b = distir.Builder()
    ids, table = b.input("ids", (-1, 40), "int64"), b.parameter("table", (9, 2))
    b.fetch("rows", b.op("embedding", b.op("reshape", ids, (-1,)), table, padding_idx=-1, sparse=False))
    b.fetch("root", b.op("sqrt", b.input("variance", (50,))))
    b.fetch("product", matmul(b, b.input("x", (-1, -1)), table))
    block = read(b.module())
    inputs = seeded_inputs(block, block.inputs(), seed=0, extent=5)
    assert inputs["ids"].shape == (5, 40) and set(inputs["ids"].flat) == set(range(9))
    assert inputs["variance"].min() > 0 > inputs["x"].min()
    assert inputs["x"].shape == (5, 9)
    np.testing.assert_array_equal(seeded_inputs(block, ["x"], seed=0, extent=5)["x"], inputs["x"])


def sabotaged(module, placements, old, new):
    """A plan in which rank 1 runs the wrong op."""
    plan = planned(distir.parse(distir.to_pir(module), "m.pir"), [0, 1], placements)
    graph = plan.graph

    def swapped(block):
        nodes = [
            replace(node, name=new if node.name == old else node.name, blocks=list(map(swapped, node.blocks)))
            for node in block.nodes
        ]
        return replace(block, nodes=nodes)

    plan.graph = lambda rank: swapped(graph(rank)) if rank else graph(rank)
    return plan


def test_check_names_the_first_value_that_differs():
    with pytest.raises(
        RunError, match=r"m\.pir:6:\d+: the first value that differs is result 0 of pd_op\.relu"
    ):
        check(sabotaged(mlp(), MEGATRON, "pd_op.relu", "pd_op.abs"))


def test_check_looks_inside_loops():
    with pytest.raises(
        RunError, match=r"first value that differs is result 0 of pd_op\.tanh.*the output 'y'"
    ):
        check(sabotaged(nested_flow(), {"x": "S[0]"}, "pd_op.tanh", "pd_op.sin"))
