import json
import shlex

import pytest
from distir.passes.box import BoxPass
from distir.passes.flow import Flow
from distir.passes.fuse import FusePass
from distir.passes.lower import LowerPass
from distir.passes.propagate import PropagatePass
from distir.passes.schedule import OverlapPass, PipelinePass, RecomputePass, ReorderPass
from distir.tools.main import main
from random_programs import assert_same
from random_steps import check, perceptron
from xdsl.context import Context

import distir
from distir.convert.from_xdsl import read
from distir.graph.nodes import port

CLUSTER = "machines=2,devices=2,flops=1e9,memory_bandwidth=1e11,intra=1e9"


@pytest.mark.parametrize(("inter", "stages"), [(1e9, 1), (2e6, 2)])
def test_slow_links_between_machines_bring_a_pipeline(inter, stages):
    module, inputs = perceptron(layers=8, rows=64, width=128)
    tried = []
    plan = distir.partition(
        module, auto=True, cluster=f"{CLUSTER},inter={inter}", progress=lambda *told: tried.append(told)
    )
    assert plan.ranks == (0, 1, 2, 3) and plan.choice.stages == stages
    assert plan.choice in [choice for choice, _, _ in tried]
    assert_same(distir.run(plan, inputs, state=True), distir.run(module, inputs, state=True))


def test_the_printed_options_give_the_same_plan(tmp_path, capsys):
    (model := tmp_path / "step.pir").write_text(distir.to_pir(perceptron(layers=8, rows=64, width=128)[0]))
    command = ["partition", str(model), "--auto", "--cluster", f"{CLUSTER},inter=2e6,memory=900kB", "-o"]
    assert main([*command, str(tmp_path / "chosen")]) == 0
    printed = shlex.split(capsys.readouterr().out.partition("chosen options:")[2])
    assert printed[::2] == ["--mesh", "--stages", "--micro-batches", "--schedule"]
    assert main([*command, str(tmp_path / "given"), *printed, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["peak_bytes"] <= 900e3
    for rank in range(4):
        chosen, given = (tmp_path / name / f"rank{rank}.pir" for name in ("chosen", "given"))
        assert chosen.read_text() == given.read_text()


@pytest.mark.parametrize("syntax", ["pir", "mlir"])
def test_the_passes_print_what_partition_prints(syntax):
    from distir.formats.mlir import parse_mlir, to_mlir

    parse, printed = (distir.parse, distir.to_pir) if syntax == "pir" else (parse_mlir, to_mlir)
    module = distir.annotate(
        perceptron(layers=8, rows=512, width=32)[0], "pp=2,dp=2", {"x": "R,S[0]", "w*": "R,S[0]"}
    )
    options = {
        "cluster": f"{CLUSTER},inter=1e8",
        "memory": 280_000,
        "stages": 2,
        "micro_batches": 4,
        "schedule": "zero-bubble",
    }
    plan, text = distir.partition(module, **options), printed(module)
    assert plan.has_recomputed and "comm.wait" in plan.text(0)

    def after(each_pass, text):
        each_pass.apply(Context(), module := parse(text))
        return module

    for each_pass in PropagatePass(**options), BoxPass(), FusePass():
        text = printed(after(each_pass, text))
    assert distir.to_pir(after(LowerPass(0), text)) == plan.text(0)
    for each_pass in PipelinePass(), ReorderPass(), RecomputePass(), OverlapPass():
        text = printed(after(each_pass, text))
    assert [distir.to_pir(after(LowerPass(rank), text)) for rank in plan.ranks] == list(
        map(plan.text, plan.ranks)
    )


@pytest.mark.parametrize("seed", range(13))
def test_random_programs_under_tight_memory_and_slow_links(seed):
    check(seed)


def test_an_optimizers_parameters_are_not_taken_for_weights():
    b = distir.Builder()
    x, w, velocity = b.input("x", [8, 4]), b.parameter("w", [4, 4]), b.parameter("velocity", [4, 4])
    gradient = b.op("matmul", x, b.op("matmul", x, w), transpose_x=True)
    b.multi("momentum_", w, gradient, velocity, b.full([1], 0.1, "float32"), None, mu=0.9)
    program = read(b.module())
    assert Flow(program.nodes).weights == {port(program.inputs()["w"])}
