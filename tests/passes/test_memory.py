"""Automatic sharding, bounds on memory, and strict mode."""

import json
import shlex

import pytest
from distir.passes.options import parse_bytes
from distir.tools.main import main
from models import assert_matches_one_device, collectives, input_layouts, mlp, mlp_module

import distir
from distir.errors import CompileError

GRID = distir.Mesh.from_shape([2, 4], names=["dp", "tp"])


def test_an_unannotated_model_fits_and_splits_its_work_evenly(tmp_path, capsys):
    model = tmp_path / "mlp.pir"
    model.write_text(distir.to_pir(mlp_module(4096, 4096, 16384)))
    command = [
        "partition",
        str(model),
        "-o",
        str(tmp_path / "out"),
        "--mesh",
        "dp=2,tp=4",
        "--memory",
        "300MB",
    ]
    assert main([*command, "--auto", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["peak_bytes"] <= 300e6
    assert report["flops"] == (4 * 4096 * 4096 * 16384 + 4096 * 16384) // 8

    assert main([*command, "--auto"]) == 0
    printed = shlex.split(capsys.readouterr().out.partition("chosen layouts:")[2])
    assert printed.count("--shard") == 3
    assert main([*command, *printed, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["seconds"] == report["seconds"]


def test_auto_keeps_the_annotations_that_there_are():
    module = distir.annotate(mlp_module(16, 8, 32), GRID, {"w2": "S[1], R"})
    plan = distir.partition(module, distir.CostModel(flops=1e6), auto=True)
    assert input_layouts(plan)["w2"] == "S[1], R"
    assert_matches_one_device(module, plan)


def test_the_least_peak_that_a_refusal_names_can_be_had():
    module = distir.annotate(mlp_module(131072, 1024, 65536), distir.Mesh(range(8)), {"*": "S[0]"})
    free = distir.partition(module).report
    with pytest.raises(CompileError, match="the least peak found is") as refusal:
        distir.partition(module, memory="1MB")
    least = int(refusal.value.cause.split("found is ")[1].split()[0].replace(",", ""))
    assert least <= free.peak_bytes
    assert distir.partition(module, memory=least).report.peak_bytes <= least


def test_a_bound_buys_memory_with_time():
    module = distir.annotate(mlp_module(4096, 512, 4096), distir.Mesh(range(8)), {"*": "R"})
    slow_links = distir.CostModel(bandwidth=1e8)
    free = distir.partition(module, slow_links).report
    bounded = distir.partition(module, slow_links, memory=free.peak_bytes // 2).report
    assert bounded.peak_bytes <= free.peak_bytes // 2
    assert (free.collectives, bounded.collectives) == (0, 1)


def test_gathered_weights_are_live_one_at_a_time():
    module = distir.annotate(mlp_module(65536, 1024, 1024, layers=12), distir.Mesh(range(8)), {"*": "S[0]"})
    report, weight, activation = distir.partition(module).report, 1024 * 1024 * 4, 8192 * 1024 * 4
    assert report.received_bytes == 24 * weight * 7 // 8
    assert report.peak_bytes == 24 * weight // 8 + weight + 3 * activation


@pytest.mark.parametrize(("text", "size"), [("300MB", 3e8), ("1.5 GiB", 3 << 29), ("64k", 64000), (1e9, 1e9)])
def test_sizes(text, size):
    assert parse_bytes(text) == size


def test_strict_allows_what_is_written_and_finds_a_plan_without_the_rest():
    b, mesh = distir.Builder(), distir.Mesh([0, 1])
    b.fetch("y", b.op("tanh", b.reshard(mlp(b, b.input("x", [8, 8]), 16), mesh, "R")))
    module = distir.annotate(b.module(), mesh, {"w1": "S[1]"})
    slow_devices = distir.CostModel(latency=0.0, flops=1.0)
    assert len(collectives(distir.partition(module, slow_devices))) > 1
    plan = distir.partition(module, slow_devices, strict=True)
    assert collectives(plan) == ["all_reduce"]
    assert_matches_one_device(module, plan)
