"""Clusters in one line, and the presets."""

import json
from dataclasses import replace

import pytest
from cluster_files import cluster_dict, write_cluster
from distir.passes.options import CostedPass, cost_settings
from distir.tools.main import main
from hypothesis import given, settings
from hypothesis import strategies as st

import distir
from distir import CostModel, DistirError, Mesh
from distir.formats.cluster_line import PRESETS, parse_line, spell_line
from distir.planning.machines import Machines
from distir.planning.topology import Topology, summarize
from distir.runtime import measuring

LINE = "machines=2,devices=4,flops=600e12,memory=96GB,memory_bandwidth=2.4e12,intra=370e9,inter=45e9"


def mlp(mesh="dp=2,tp=4", x="S[0], R", up="R, S[1]"):
    b = distir.Builder()
    hidden = b.op("matmul", b.input("x", (4096, 1024)), b.parameter("up", (1024, 4096)))
    b.output("y", b.op("matmul", b.op("relu", hidden), b.parameter("down", (4096, 1024))))
    whole = ", ".join(place if place == "S[0]" else "R" for place in x.split(", "))
    return distir.annotate(b.module(), Mesh(mesh), {"x": x, "up": up, "y": whole})


def test_a_line_gives_its_figures():
    cluster = distir.load_cluster(f"{LINE}, latency=1e-6, inter_latency=9e-6")
    assert summarize(cluster, CostModel()) == (2, 4, 600e12, 96e9, (1e-6, 370e9), (9e-6, 45e9))
    assert cluster.cost(CostModel()) == CostModel(memory_bandwidth=2.4e12, overlap=True)


def test_what_a_line_omits_comes_from_the_cost_model():
    cluster = distir.load_cluster("machines=3,devices=2,intra_latency=0,overlap=0")
    flat = CostModel(2.0, 3.0, 4.0)
    assert summarize(cluster, flat) == (3, 2, 4.0, None, (0.0, 3.0), (2.0, 3.0))
    assert cluster.cost(flat) == flat


def test_a_given_memory_bandwidth_wins():
    assert distir.load_cluster("h100").cost(CostModel(memory_bandwidth=7.0)).memory_bandwidth == 7.0


def test_a_preset_may_be_changed():
    assert parse_line("H100, machines=32, memory=96GiB") == replace(
        PRESETS["h100"], machines=32, memory=96 << 30
    )


def test_a_file_hides_a_preset_but_a_folder_does_not(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_cluster(tmp_path, cluster_dict([[0, 1], [2, 3, 4]], sp_gflops=5, memory=2)).rename("h100")
    (tmp_path / "a100").mkdir()
    cluster = distir.load_cluster("h100")
    assert summarize(cluster, CostModel()) == (2, 2, 5e9, 2e9, (5e-6, 200e9), (5e-6, 10e9))
    assert cluster.cost(CostModel()) == CostModel()
    assert distir.load_cluster("a100").uniform == PRESETS["a100"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("h200", r"'h200' is not a file, NAME=VALUE or a preset \(a100, h100, local\)"),
        ("machines=2", "needs devices=N"),
        ("h100,gpus=8", "'gpus' is not one of the fields machines, devices"),
        ("h100,a100", "'a100' is not one of the fields"),
        ("h100,", "'' is not one of the fields"),
        ("h100,machines", "machines must be a whole number, not ''"),
        ("h100,machines=1.5", "machines must be a whole number"),
        ("h100,machines=2,machines=2", "machines is given twice"),
        ("h100,machines=0", "machines must be a finite number, above zero"),
        ("h100,machines=9000", "at most 65536 devices"),
        ("h100,flops=nan", "flops must be a finite number"),
        ("h100,inter=fast", "inter must be a number, not 'fast'"),
        ("h100,latency=-1", "latency must be a finite number, zero or more"),
        ("h100,latency=1GB", "latency must be a number"),
        ("h100,memory=80XB", "memory must be a size such as 80GB"),
        ("h100,overlap=2", "overlap must be 0 or 1"),
    ],
)
def test_a_bad_line_is_refused(line, message):
    with pytest.raises(DistirError, match=f"in the cluster '{line}': .*{message}"):
        distir.load_cluster(line)


rates = st.none() | st.floats(1e-9, 1e18)


@settings(derandomize=True, max_examples=50)
@given(st.builds(Machines, st.integers(1, 99), st.integers(1, 16), *[rates] * 8, st.booleans()))
def test_a_line_is_read_as_it_was_spelled(machines):
    assert parse_line(spell_line(machines)) == machines


def test_a_line_prices_as_the_same_cluster_in_a_file():
    grid = Mesh("2x2x2:5,0,3,1,7,2,6,4")
    line = distir.load_cluster("machines=2,devices=4,intra=200e9,inter=10e9")
    file = distir.load_cluster(cluster_dict([range(4), range(4, 8)]))
    for devices in (range(8), (5, 0, 3, 1, 7, 2, 6, 4), (1, 7, 5, 3, 4, 0, 6, 2)):
        ours, theirs = (Topology(cluster, dict(enumerate(devices))) for cluster in (line, file))
        for axes in ([0], [1], [2], [0, 2], [1, 2]):
            assert ours.link(grid, axes) == theirs.link(grid, axes)


@pytest.mark.parametrize("machines", [2, 2048])
def test_the_ranks_that_talk_most_share_a_machine(machines):
    module = mlp(f"tp=8,dp={machines}", "R, S[0]", "S[1], R")
    devices = distir.partition(module, cluster=f"h100,machines={machines},latency=0").cost.topology.devices
    assert len({devices[rank] // 8 for rank in range(0, 8 * machines, machines)}) == 1


@pytest.mark.parametrize("mesh", [("dp=2,tp=4", "S[0], R", "R, S[1]"), ("tp=4,dp=2", "R, S[0]", "S[1], R")])
def test_the_cluster_is_handed_from_pass_to_pass_as_its_line(mesh):
    class Later(CostedPass):
        name = "later"

        def apply(self, ctx, op):
            raise NotImplementedError

    plan = distir.partition(mlp(*mesh), cluster=f"{LINE},op_seconds=1e-6")
    stored = cost_settings(plan.cost)
    assert plan.cost.overlap and "cluster" not in stored
    assert Later().cost(replace(plan.propagated, settings=stored)) == plan.cost


def test_the_mapper_of_a_line_gives_the_same_plan(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mlp.mlir").write_text(distir.to_mlir(mlp()))
    reports = []
    for cluster, folder in ((LINE, "first"), ("first/mapper.bin", "second")):
        assert main(["partition", "mlp.mlir", "--cluster", cluster, "-o", folder, "--json"]) == 0
        reports.append(json.loads(capsys.readouterr().out))
    assert reports[0] == reports[1]


def test_the_memory_of_a_line_is_a_bound():
    with pytest.raises(DistirError, match="1,000 bytes"):
        distir.partition(mlp(), cluster="h100,memory=1000")


def test_every_op_takes_its_fixed_time():
    plain, slow = (distir.partition(mlp(), CostModel(op_seconds=each)).report.seconds for each in (0, 1))
    assert slow - plain == pytest.approx(3, abs=0.01)


def test_measuring_finds_the_figures_of_a_known_machine(monkeypatch):
    clock = [0.0]

    def taking(seconds):
        return lambda: clock.__setitem__(0, clock[0] + seconds)

    class Known:
        def products(self, side, count):
            return taking(count * 2 * side**3 / 5e9)

        def sums(self, elements, count):
            return taking(count * (1e-6 + 12 * elements / 3e9))

        def all_reduces(self, elements, count):
            return taking(count * (2e-5 + 1.5 * 4 * elements / 1e9))

        def agreed(self, figures):
            return figures

    monkeypatch.setattr(measuring.time, "perf_counter", lambda: clock[0])
    found = measuring.measure(Known(), ranks=4, neighbours=2)
    assert (found.machines, found.devices) == (2, 2)
    assert found.flat() == CostModel(2e-5, 1e9, 5e9, memory_bandwidth=3e9, op_seconds=1e-6)


def test_the_option_for_an_ops_time_overrides_the_line_even_with_zero(tmp_path, capsys):
    (model := tmp_path / "m.pir").write_text(distir.to_pir(mlp()))

    def seconds(*words):
        assert main(["partition", str(model), "-o", str(tmp_path / "ranks"), "--json", *words]) == 0
        return json.loads(capsys.readouterr().out)["seconds"]

    slow = f"{LINE},op_seconds=1"
    assert seconds("--cluster", slow, "--op-seconds", "0") == seconds("--cluster", LINE) < 1
    assert seconds("--cluster", slow) > 1
