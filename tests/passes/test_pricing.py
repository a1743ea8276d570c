"""What the search prices by: memory traffic, and the usual or assumed values of dynamic sizes."""

import numpy as np
import pytest
from distir.tools import main, opt
from models import collectives

import distir

MESH = distir.parse_mesh("tp=8")
MEGATRON = {"x": "R", "up": "S[1]", "down": "S[0]", "y": "R"}


def decoder(batch=-1, length=-1, width=4096, hidden=11008, layouts=MEGATRON):
    b = distir.Builder()
    up = b.op("cast", b.parameter("up", [width, hidden], "float64"), dtype="float32")
    inner = b.op("relu", b.op("matmul", b.input("x", [batch, length, width]), up))
    b.output("y", b.op("matmul", inner, b.parameter("down", [hidden, width])))
    return distir.annotate(b.module(), MESH, layouts)


def test_with_no_hint_annotated_weights_stay_in_place():
    assert collectives(distir.partition(decoder())) == ["all_reduce"]


@pytest.mark.parametrize("tokens", [(16, 1), (64, 4096)])
def test_a_hinted_plan_costs_what_the_static_one_does(tokens):
    hinted = distir.partition(decoder(), size={"x": (*tokens, 4096)})
    assert hinted.report == distir.partition(decoder(*tokens)).report
    assert ("all_gather" in collectives(hinted)) == (tokens[1] > 1)
    received = sum(each.busiest.received_bytes for each in distir.explain(hinted).collectives)
    assert received == hinted.report.received_bytes


@pytest.mark.parametrize("syntax", ["pir", "mlir"])
def test_the_commands_take_sizes_and_the_passes_hand_them_on(syntax, tmp_path, capsys):
    size, model, staged = "x=64x4096x4096", tmp_path / "model.pir", tmp_path / f"staged.{syntax}"
    model.write_text(distir.to_pir(decoder()), "utf-8")
    want = distir.partition(decoder(), size={"x": (64, 4096, 4096)}).text(0)
    assert want != distir.partition(decoder()).text(0)
    assert main.main(["partition", str(model), "--size", size, "--rank", "0", "-o", str(tmp_path / "r")]) == 0
    assert [path.read_text("utf-8") for path in (tmp_path / "r").glob("*.pir")] == [want]
    first = f'dist-auto-shard{{size="{size}"}}'
    assert opt.main([str(model), "-p", first, "-t", syntax, "-o", str(staged)]) == 0
    capsys.readouterr()
    assert opt.main([str(staged), "-p", "dist-propagate,dist-box,dist-fuse,dist-lower", "-t", "pir"]) == 0
    assert capsys.readouterr().out.strip() == want.strip()


def test_a_hinted_plan_runs_at_any_size():
    module, rng = decoder(width=16, hidden=24), np.random.default_rng(0)
    plan = distir.partition(module, size={"x": "4096x4096x?"})
    feed = {"up": rng.standard_normal((16, 24)), "down": rng.standard_normal((24, 16))}
    for shape in (1, 1, 16), (11, 3, 16):
        feed["x"] = rng.standard_normal(shape)
        np.testing.assert_allclose(distir.run(plan, feed)["y"], distir.run(module, feed)["y"], atol=1e-4)


def test_an_assumed_size_refuses_nothing():
    plan = distir.partition(decoder(), memory="200MB")
    assert plan.report.peak_bytes > 200e6 > plan.least_peak_bytes


@pytest.mark.parametrize("options", [{"memory": "20MB"}, {"memory": "200MB", "size": {"x": "64x4096x4096"}}])
def test_known_sizes_that_do_not_fit_are_refused(options):
    with pytest.raises(distir.DistirError, match="no plan was found that fits"):
        distir.partition(decoder(), **options)


@pytest.mark.parametrize(
    ("size", "message"),
    [
        ({"z": (1, 1, 4096)}, "no input matches 'z'"),
        ({"x": (16, 1)}, "so its size cannot be"),
        ({"x": "16x1x7"}, "so its size cannot be"),
        ({"x": "large"}, "cannot read the shape"),
        ({"x": (-3, 1, 4096)}, "a shape of up to"),
        ("x=16x1", "sizes by name"),
    ],
)
def test_a_bad_size_is_named(size, message):
    with pytest.raises(distir.DistirError, match=message):
        distir.partition(decoder(), size=size)


def chain_of_activations():
    b = distir.Builder()
    y = b.input("x", [4096, 4096])
    for _ in range(40):
        y = b.op("tanh", y)
    b.output("y", y)
    return distir.annotate(b.module(), MESH, {"x": "R", "y": "R"})


def test_memory_traffic_makes_work_on_replicas_dear():
    assert collectives(distir.partition(chain_of_activations())) == []
    cost, whole = distir.CostModel(memory_bandwidth=1e12), 4096 * 4096 * 4
    plan = distir.partition(chain_of_activations(), cost)
    assert collectives(plan) == ["all_gather"]
    gather = cost.latency + whole * 7 / 8 / cost.bandwidth
    assert plan.report.seconds == pytest.approx(40 * 2 * whole / 8 / 1e12 + gather)


def test_an_op_takes_the_longer_of_its_work_and_its_traffic():
    b = distir.Builder()
    flat = b.op("reshape", b.input("x", [64, 64, 4096]), [4096, 4096])
    b.output("y", b.op("matmul", flat, b.parameter("w", [4096, 4096])))
    module = distir.annotate(b.module(), distir.Mesh([0]))
    for bandwidth, seconds in (1e12, 2 * 4096**3 / 100e12), (1e10, 3 * 4 * 4096**2 / 1e10):
        report = distir.partition(module, {"memory_bandwidth": bandwidth}).report
        assert report.seconds == pytest.approx(seconds)


@pytest.mark.parametrize("figure", [0, -1, float("inf"), "fast"])
def test_a_bad_memory_bandwidth_is_refused(figure):
    with pytest.raises(distir.DistirError, match="memory_bandwidth must be"):
        distir.CostModel(memory_bandwidth=figure)
