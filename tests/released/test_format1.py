"""What commit 1f4eca0 wrote still opens, goes through the remaining passes, and computes the same.

The files in `format1` are that commit's output for `model.pir`. Never write them again.
"""

from pathlib import Path

import numpy as np
import pytest
from distir.passes.box import BoxPass
from distir.passes.fuse import FusePass
from distir.passes.lower import LowerPass
from distir.passes.propagate import PropagatePass
from scipy.special import softmax
from xdsl.context import Context

import distir
from distir.convert.from_xdsl import read
from distir.runtime.program import Program, program_of

HERE = Path(__file__).with_name("format1")
NORMAL = np.random.default_rng(0).standard_normal
INPUTS = {"x": NORMAL((3, 4)), "w": NORMAL((4, 5)), "total": NORMAL((3, 5))}
PASSES = [PropagatePass(), BoxPass(), FusePass()]
REMAINING = {"annotate": PASSES, "propagate": PASSES[1:], "box": PASSES[2:], "fuse": []}


def assert_right(program):
    shares = softmax(INPUTS["x"] @ INPUTS["w"], 1)
    want = {"y": np.tanh(shares), "z": shares.sum(0), "total": INPUTS["total"] + shares}
    got = distir.run(program, INPUTS, state=True)
    assert got.keys() == want.keys()
    for name, expected in want.items():
        np.testing.assert_allclose(got[name], expected, atol=1e-5)


def as_ranks(graph):
    return Program(program_of(HERE / "folder").manifest, graph)


def test_a_folder_runs():
    assert_right(HERE / "folder")


def test_rank_programs_in_mlir_syntax_run_and_print():
    def graph(rank):
        module = distir.load(HERE / f"lower/rank{rank}.mlir")
        assert distir.to_pir(module) == (HERE / f"folder/rank{rank}.pir").read_text()
        assert '"comm.' not in distir.to_mlir(module)
        return read(module)

    assert_right(as_ranks(graph))


@pytest.mark.parametrize("syntax", ["pir", "mlir"])
@pytest.mark.parametrize("stage", REMAINING)
def test_a_module_goes_through_the_remaining_passes(stage, syntax):
    def graph(rank):
        module = distir.load(HERE / f"{stage}.{syntax}")
        for each_pass in *REMAINING[stage], LowerPass(rank):
            each_pass.apply(Context(), module)
        return read(module)

    assert_right(distir.load(HERE / f"{stage}.{syntax}"))
    manifest = distir.partition(distir.load(HERE / "annotate.pir")).manifest
    assert_right(Program(manifest, graph) if stage == "annotate" else as_ranks(graph))


@pytest.mark.parametrize("syntax", ["pir", "mlir"])
def test_chosen_layouts_are_partitioned(syntax):
    assert_right(distir.partition(distir.load(HERE / f"auto-shard.{syntax}")))


@pytest.mark.parametrize("path", sorted(HERE.glob("*.pir")), ids=lambda path: path.stem)
def test_pir_text_prints_as_it_was(path):
    assert distir.to_pir(distir.load(path)) == path.read_text()


def test_a_function_is_lowered():
    LowerPass(1).apply(Context(), module := distir.load(HERE / "function.mlir"))
    assert "comm.all_to_all" in str(module) and '"pd_op.add"' in str(module)
