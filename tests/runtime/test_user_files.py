"""No command costs the user a file, and a fault with a file names it."""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from cluster_files import cluster_dict, write_cluster
from distir.tools import main, opt
from paddle_files import linear_ops, pdiparams, program
from runtime.programs import SCRIPTS, numbers

import distir

RUN = "run m.json --inputs in.npz --outputs"
SPLIT = "--mesh 2 --shard x=S[0]"


def command(line):
    first, *words = line.split()
    return opt.main(words) if first == "opt" else main.main([first, *words])


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("m.json").write_text(program(linear_ops()))
    Path("m.pdiparams").write_bytes(pdiparams({"w": numbers(4, 3), "b": numbers(3)}))
    np.savez("in.npz", x=numbers(2, 4))
    write_cluster(tmp_path, cluster_dict([[0, 1]]))


def assert_refused(capsys, line, message):
    before = contents()
    capsys.readouterr()
    assert command(line) == 1
    (said,) = capsys.readouterr().err.splitlines()
    assert message in said and contents() == before


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
@pytest.mark.parametrize(
    ("line", "victims"),
    [
        (f"export m.json {SPLIT} --cluster cluster.json -o", "m.json m.pdiparams cluster.json"),
        (f"explain m.json {SPLIT} --cluster cluster.json --html", "m.json m.pdiparams cluster.json"),
        (f"{RUN} o.npz --mesh 2 --cluster cluster.json --outputs", "m.json m.pdiparams cluster.json in.npz"),
        (f"{RUN} o.npz --state --outputs", "in.npz"),
        ("run r --inputs in.npz --outputs", "r/rank1.pir r/manifest.json r/weights.pdiparams in.npz"),
        ("opt m.json -o", "m.json m.pdiparams"),
    ],
)
def test_no_output_replaces_an_input(capsys, line, victims, link):
    assert command(f"partition m.json {SPLIT} -o r") == 0
    for at, victim in enumerate(victims.split()):
        if link:
            link(victim, victim := f"alias{at}")
        assert_refused(capsys, f"{line} {victim}", f"{victim}: this would overwrite an input")


def shell(line):
    env = os.environ | {"PATH": f"{SCRIPTS}{os.pathsep}{os.environ['PATH']}"}
    return subprocess.run(["sh", "-c", line], env=env, capture_output=True, text=True, timeout=120)


def test_the_files_that_the_shell_opens_are_kept_too():
    before = Path("m.json").read_text()
    assert "overwrite an input" in shell("distir-opt -f json -o m.json < m.json").stderr
    assert shell("echo first > log; distir-opt m.json -o /dev/stdout >> log").returncode == 0
    assert Path("log").read_text().startswith("first\n{\n") and Path("m.json").read_text() == before


def test_a_training_step_replaces_only_its_own_outputs(capsys):
    b = distir.Builder()
    b.fetch("y", b.op("add_", b.parameter("w", [1]), b.input("x", [1])))
    Path("step.pir").write_text(distir.to_pir(b.module()))
    np.savez("first.npz", w=[0.0], x=[1.0])
    np.savez("w.npz", w=[0.0])
    step = "run step.pir --state --inputs first.npz"
    assert command(f"{step} --outputs out.npz") == 0
    assert command(f"{step} --inputs out.npz --outputs out.npz") == 0
    assert np.load("out.npz")["w"] == 2
    assert_refused(capsys, f"{step} --inputs w.npz --outputs w.npz", "overwrite an input")
    assert_refused(capsys, "run step.pir --inputs first.npz --inputs out.npz --outputs out.npz", "overwrite")


def test_shards_replace_and_remove_only_shards_that_are_not_inputs(capsys):
    assert command(f"{RUN} o.npz --shards --mesh 3") == 0
    shutil.copy("o.rank2.npz", "o.rank02.npz")
    assert_refused(capsys, f"{RUN} o.npz --shards --mesh 2 --inputs o.rank1.npz", "overwrite an input")
    assert command(f"{RUN} o.npz --shards --mesh 2 --inputs o.rank2.npz") == 0
    assert len(list(Path().glob("o.rank*"))) == 4
    np.savez("o.rank1.npz", mine=1)
    assert_refused(capsys, f"{RUN} o.npz --shards --mesh 2", "o.rank1.npz is in the way")


def test_a_folder_never_takes_over_the_files_of_the_user(capsys):
    Path("r").mkdir()
    for suffix in "json", "pdiparams":
        shutil.copy(f"m.{suffix}", f"r/weights.{suffix}")
    assert command("partition r/weights.json --mesh 3 -o r") == 0
    assert command("run r --inputs in.npz --outputs o.npz") == 0
    Path("r/rank2.pir").write_text("mine")
    assert command("opt m.json -o m.pir") == command("partition m.pir --mesh 2 -o r") == 0
    assert Path("r/weights.pdiparams").exists() and Path("r/rank2.pir").read_text() == "mine"
    assert_refused(capsys, f"partition r/rank0.pir {SPLIT} -o r", "rank0.pir: this would overwrite an input")
    Path("r/rank2.pir").unlink()
    os.symlink("absent", "r/rank2.pir")
    assert_refused(capsys, "partition m.pir --mesh 3 -o r", "r/rank2.pir is in the way")


@pytest.mark.parametrize(
    "line", [RUN, "export m.json --mesh 2 -o", "explain m.json --mesh 2 --html", "opt m.json -o"]
)
def test_an_output_keeps_its_mode_and_its_link_and_may_have_a_long_name(line):
    (target := Path("o" * 255)).touch(0o600)
    os.symlink(target, "link")
    assert command(f"{line} link") == 0
    assert Path("link").is_symlink() and target.stat().st_size and target.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    "line", [RUN, "export m.json --mesh 2 -o", "partition m.json --mesh 2 -o", "opt m.json -o"]
)
@pytest.mark.parametrize("path", ["loop", "loop/out", "in.npz/out", "n" * 300, "/dev/full"])
def test_an_error_names_its_file(capsys, line, path):
    if path == "/dev/full" and not os.path.exists(path):
        pytest.skip("no device that is always full")
    os.symlink("loop", "loop")
    assert_refused(capsys, f"{line} {path}", f"error: {path}: ")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="no device that is always full")
def test_a_full_stdout_gets_one_message():
    done = shell("distir plan --shape 4 --mesh 2 --from R --to R > /dev/full")
    assert (done.returncode, done.stderr) == (1, "distir: error: <stdout>: No space left on device\n")


def test_outputs_are_not_written_under_a_name_that_would_not_read_back(capsys):
    assert_refused(capsys, f"{RUN} o.npy", "o.npy: a .npy file holds one array")
