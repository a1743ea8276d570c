"""`distir explain` in a pipe and at a terminal, and progress on long work."""

import json
import os
import pty
import subprocess
import sys
from contextlib import suppress

import pytest
from distir.tools.main import main

import distir

HOSTILE = "[red]x[/red]:smile:\x1b[2J\u202e"


@pytest.fixture
def model(mlp, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mlp.pir").write_text(distir.to_pir(mlp(layers=3)))
    return tmp_path / "mlp.pir"


def at_terminal(code):
    reader, writer = pty.openpty()
    env = {key: value for key, value in os.environ.items() if key != "NO_COLOR"} | {"TERM": "xterm"}
    with subprocess.Popen([sys.executable, "-c", code], stdout=writer, stderr=writer, env=env) as process:
        os.close(writer)
        shown = b""
        with suppress(OSError):  # how a terminal says that its other end has closed
            while chunk := os.read(reader, 4096):
                shown += chunk
    os.close(reader)
    assert process.returncode == 0, shown
    return shown.decode()


def test_a_pipe_gets_plain_text(model, capsys, tmp_path):
    assert main(["explain", "mlp.pir"]) == 0
    out, err = capsys.readouterr()
    assert (err, out.isascii(), "\x1b" in out, " \n" in out) == ("", True, False, False)
    (tmp_path / "expected").write_text("""
        CHECK:      mlp.pir: 4 ranks on mesh [2x2], 3 collectives
        CHECK-NEXT: busiest rank (0): {{.*}} 51% working, 49% waiting; 3 collectives, receiving 1.57 MB
        CHECK:      1. all_reduce over axis 1, 2 times: 1.05 MB a rank, 20.5 us
        CHECK-NEXT: 2 groups of 2: {0-1} {2-3}
        CHECK-NEXT: 64x4096xfloat32 [S[0], P] -> [S[0], R]
        CHECK-NEXT: made by pd_op.matmul (lines 7, 13)
        CHECK-NEXT: needed by pd_op.tanh (lines 8, 14)
        CHECK-NEXT: tensor activation near l*_down
        CHECK-NEXT: why before P on axis 1: input l*_down is annotated [R, S[0]]; other {{.*}} (lines 6, 12)
        CHECK-NEXT: why after R on axis 1: pd_op.matmul needs it whole (lines 10, 16)
        CHECK-NEXT: because input l*_up is annotated [R, S[1]]{{.*}} (lines 9, 15)
        CHECK-NEXT: why here pd_op.tanh cannot take a pending sum (lines 8, 14)
        CHECK:      ranks work collectives received sent peak memory time
        CHECK-NEXT: 0-3 3.22 Gflop 3 1.57 MB 1.57 MB
        CHECK:      Memory at the peak of rank 0
        CHECK:      101 MB 3 weight l*_up 4096x4096xfloat32 [R, S[1]]
        CHECK:      Every op has a sharding rule.
        CHECK:      R whole on each rank
    """)
    subprocess.run([sys.executable, "-m", "filecheck", "expected"], input=out, text=True, check=True)


def test_a_terminal_gets_colour(model):
    shown = at_terminal("from distir.tools.main import main; main(['explain', 'mlp.pir'])")
    assert "\x1b[1;36mall_reduce over axis 1" in shown


def test_names_are_neither_markup_nor_escapes(mlp):
    text = str(distir.explain(distir.partition(mlp(axes=("dp", HOSTILE)))))
    assert r"all_reduce over [red]x[/red]:smile:\x1b[2J\u202e:" in text
    assert text.replace("\n", "").isprintable()


def test_what_is_left_out_is_counted():
    b, mesh = distir.Builder(), distir.Mesh([0, 1])
    for rank in range(2, 14):
        x = b.shard(b.input(f"x{rank}", [2, rank]), mesh, "S[0]")
        b.output(f"y{rank}", b.reshard(x, distir.Mesh([rank]), "R"))
    plan = distir.partition(b.module())
    assert "... and 2 more collectives," in str(distir.explain(plan))
    whole = str(distir.explain(plan, everything=True))
    assert "\n12. " in whole and "--all" not in whole


def test_the_page_replaces_a_file_only_when_it_is_whole(model, tmp_path, capsys):
    page, source = tmp_path / "page.html", model.read_text()
    page.write_text("old")
    assert main(["explain", "mlp.pir", "--mesh", "2", "--shard", "nope=R", "--html", "page.html"]) == 1
    assert main(["explain", "mlp.pir", "--html", "./mlp.pir"]) == 1
    assert main(["explain", "mlp.pir", "--html", "absent/page.html"]) == 1
    assert capsys.readouterr().err.count("distir: error:") == 3
    assert (page.read_text(), model.read_text()) == ("old", source)
    assert main(["explain", "mlp.pir", "--html", "page.html"]) == 0
    assert page.read_text().strip().endswith("</html>")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["mlp.pir", "page.html"]


def test_a_trace_is_written_beside_a_page(model, tmp_path, capsys):
    assert main(["explain", "mlp.pir", "--trace", "mlp.pir"]) == 1
    assert main(["explain", "mlp.pir", "--html", "both", "--trace", "./both"]) == 1
    assert main(["explain", "mlp.pir", "--html", "page.html", "--trace", "absent/trace.json"]) == 1
    assert (capsys.readouterr().err.count("distir: error:"), len(list(tmp_path.iterdir()))) == (3, 1)
    assert main(["explain", "mlp.pir", "--html", "page.html", "--trace", "trace.json"]) == 0
    names = [event["name"] for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]]
    assert (names.count("pd_op.matmul"), names.count("wait for all_reduce over axis 1")) == (6, 3)
    assert (tmp_path / "page.html").exists()


WORK = """
import sys, time
from distir.tools import progress
progress.PATIENCE = {patience}
with progress.progress() as shown:
    shown.stage("writing", 4)
    shown.advance()
    for _ in range({polls}):
        if "rich.table" not in sys.modules:
            time.sleep(0.1)
    time.sleep(0.5)
print("rich" in sys.modules)
"""


def test_progress_shows_at_a_terminal_and_then_clears_itself():
    shown = at_terminal(WORK.format(patience=0, polls=300))
    assert "writing" in shown and "1/4" in shown
    assert "\x1b[?25h" in shown and shown.endswith("\x1b[2KTrue\r\n")


def test_progress_stays_away_from_quick_work_and_from_pipes():
    assert at_terminal(WORK.format(patience=600, polls=0)) == "False\r\n"
    code = WORK.format(patience=0, polls=0)
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert (done.stdout, done.stderr) == ("False\n", "")
