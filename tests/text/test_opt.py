"""`distir.load`, and how `distir-opt` treats files, options and faults."""

import io
import subprocess
import sys

import pytest
from distir.tools.opt import main

import distir
from distir import support
from distir.errors import FormatError

PROGRAM = '{\n    (%0) = "pd_op.data" () {name:"é"} : () -> tensor<4xf32>\n}\n'


@pytest.fixture
def model(tmp_path):
    path = tmp_path / "model.pir"
    path.write_text(PROGRAM, encoding="utf-8-sig")
    return path


def test_files_go_through_both_syntaxes(model):
    mlir = model.with_suffix(".mlir")
    assert main([str(model), "-t", "mlir", "-o", str(mlir)]) == 0
    assert distir.to_pir(distir.load(mlir)) == distir.to_pir(distir.load(model)) == PROGRAM
    assert main([str(mlir), "-o", str(model)]) == 0
    assert model.read_bytes() == PROGRAM.encode()


def test_stdin_is_pir(monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(PROGRAM.encode())))
    assert main([]) == 0
    assert capsys.readouterr().out == PROGRAM


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["-p", "dist-propogate"], "did you mean dist-propagate?"),
        (["-p", "dist-propagate{kep=true}"], "bad options for dist-propagate"),
        (["-p", "dist-propagate{keep=3}"], "bad options for dist-propagate"),
        (["-p", "dist-propagate{"], "pipeline specification"),
        (["-t", "pir{a=1}"], "not found in expected"),
        (["-f", "mlir"], "model.pir:1:1"),
        (["-f", "json"], "model.pir:2:5"),
    ],
)
def test_a_fault_gets_one_message_and_overwrites_nothing(model, capsys, options, cause):
    kept = model.with_name("out.pir")
    kept.write_text("old")
    assert main([str(model), "-o", str(kept), *options]) == 1
    printed = capsys.readouterr()
    assert printed.err.startswith("distir-opt: error: ") and cause in printed.err and not printed.out
    assert kept.read_text() == "old" and len(list(model.parent.iterdir())) == 2


def test_a_fault_in_a_later_chunk_leaves_no_output(model, capsys):
    model.write_text(PROGRAM + "// -----\n{\n  oops\n}\n", encoding="utf-8")
    assert main([str(model), "--split-input-file"]) == 1
    printed = capsys.readouterr()
    assert "model.pir:6:3" in printed.err and not printed.out


def test_unreadable_files_are_refused(model, monkeypatch):
    with pytest.raises(FormatError, match=r"absent\.pir: No such file"):
        distir.load(model.with_name("absent.pir"))
    model.write_bytes(b"{\n \xff")
    with pytest.raises(FormatError, match=r"model\.pir:2:2: this is not UTF-8"):
        distir.load(model)
    monkeypatch.setattr(support, "MAX_FILE_BYTES", 3)
    with pytest.raises(FormatError, match="at most 3 bytes"):
        distir.load(model)
    with pytest.raises(FormatError, match="at most 3 bytes"):
        support.read_stream(io.BytesIO(b"1234"), "<stdin>")


def test_the_entry_point_loads_nothing_heavy():
    code = "import sys, distir.tools.universe; print({'numpy', 'lark', 'distir.passes'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
