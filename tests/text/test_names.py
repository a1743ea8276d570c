"""Names stay text: on a terminal, in files, and in the options that are printed."""

import json
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
from distir.passes.names import as_globs, match_names
from distir.tools import opt
from distir.tools.main import main
from hypothesis import example, given, settings
from hypothesis import strategies as st

import distir
from distir.errors import DistirError, Location

ESCAPE = "[red]\x1b]0;title\x07\x9b2J\u202e"
NAMES = ["w*", "w[0]", "w0", "a=2", "a=R", "(a=", " padded ", "padded", "-x", "it's", "$HOME", "é", "", "a/b",
         "x on 2", "a\r\nb", 'q"\\', "\0", ESCAPE]  # fmt: skip


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(names, path="m.pir"):
    b = distir.Builder()
    for at, name in enumerate(names):
        b.output(f"{name}!", b.op("relu", b.input(name, [4096, 3] if at % 2 else [3, 4096])))
    Path(path).write_bytes(distir.to_pir(b.module()).encode())


def assert_pastes(capsys, *words):
    """The options that --auto prints give its rank files again."""
    assert main(["partition", *words, "--auto", "-o", "auto"]) == 0
    printed = capsys.readouterr().out.partition("chosen layouts:")[2]
    assert printed.replace("\n", "").isprintable() and "S[" in printed
    assert main(["partition", *words, *shlex.split(printed), "-o", "pasted"]) == 0
    auto, pasted = (json.loads(Path(folder, "manifest.json").read_text()) for folder in ("auto", "pasted"))
    assert auto["files"] == pasted["files"]


def test_printed_options_give_the_plan_again(capsys):
    save(NAMES)
    assert_pastes(capsys, "m.pir", "--mesh", "dp=2", "--flops", "1e6")


@pytest.mark.parametrize("options", [[], ["--mesh", "pp=2,tp=2"]])
def test_printed_options_go_with_stages(capsys, options):
    b = distir.Builder()
    x = b.shard(b.input("x", [64, 64]), "pp=2,tp=2", "R, S[1]")
    for name in "w1", "w2":
        x = b.op("tanh", b.op("matmul", x, b.parameter(name, [64, 64])))
    b.output("y", x)
    Path("m.mlir").write_text(str(b.module()))
    assert_pastes(capsys, "m.mlir", "--flops", "1e6", "--stages", "2", "--micro-batches", "2", *options)


def test_many_inputs_are_printed_as_globs(capsys):
    save([*NAMES, *(f"l{layer}.fc{at}" for layer in range(20) for at in (1, 2))])
    assert_pastes(capsys, "m.pir", "--mesh", "dp=2", "--flops", "1e6")
    words = ["partition", "m.pir", "--mesh", "dp=2", "--flops", "1e6", "--auto", "-o", "auto"]
    assert main(words) == 0 and capsys.readouterr().out.count("--shard") == len(NAMES) + 2
    assert main([*words, "--json"]) == 0
    assert len(json.loads(capsys.readouterr().out)["shards"]) == len(NAMES) + 40


def test_a_glob_has_exceptions_and_spares_outputs():
    inputs = {f"w{at}": "R" if at == 3 else "S[0]" for at in range(5)}
    assert as_globs(inputs, ["y"]) == {"w*": "S[0]", "w3": "R"}
    assert as_globs(inputs, ["w_out"]) == inputs


SIMILAR = st.lists(st.sampled_from(["w", "w", ".", "0", "1", "2", "3", "*", "[", " "]), max_size=3).map(
    "".join
)


@settings(derandomize=True, max_examples=200, deadline=None)
@example({"w0": "R", "w1": "R", "w*": "P", "w0.1": "P", "w1.1": "P"}, ["w1"])
@given(st.dictionaries(SIMILAR, st.sampled_from("RP"), min_size=20), st.lists(SIMILAR, max_size=2))
def test_globs_give_every_input_its_own_value_and_no_output_any(inputs, outputs):
    patterns = as_globs(inputs, outputs)
    assert match_names(patterns, {*inputs, *outputs}, "name") == inputs and len(patterns) <= len(inputs)


def test_one_is_singular(capsys):
    save(["x"])
    assert main(["partition", "m.pir", "--mesh", "2", "--shard", "x=P", "--shard", "x!=R", "-o", "r"]) == 0
    assert "rank: 1 collective, " in capsys.readouterr().out
    assert main(["partition", "m.pir", "--mesh", "1", "-o", "r"]) == 0
    assert "wrote 1 of 1 rank to" in capsys.readouterr().out


@pytest.mark.parametrize("options", [[], ["--mesh", "2"]])
def test_printed_options_keep_each_input_on_its_mesh(capsys, options):
    b, second = distir.Builder(), distir.Mesh([[2, 3]], names=("a b", "c"))
    x = b.reshard(b.op("tanh", b.shard(b.input("x", [64, 64]), "dp=2", "S[0]")), second, "R, R")
    b.output("y", b.op("matmul", x, b.parameter("w", [64, 64])))
    Path("m.mlir").write_text(str(b.module()))
    assert_pastes(capsys, "m.mlir", "--flops", "1e6", *options)


@pytest.mark.parametrize(("kind", "refused"), [("npz", "\0"), ("safetensors", "__metadata__")])
def test_names_come_back_from_files_or_are_refused(capsys, kind, refused):
    names = [name for name in (*NAMES, "../up", "/root", "__metadata__") if name != refused]
    for tried, status in (names, 0), ([refused], 1):
        b = distir.Builder()
        for at, name in enumerate(tried):
            b.output(name, b.full([1], at, "int64"))
        Path("m.pir").write_bytes(distir.to_pir(b.module()).encode())
        assert main(["partition", "m.pir", "--mesh", "2", "-o", "r"]) == 0
        assert main(["run", "r", "--outputs", f"o.{kind}"]) == status
    assert "cannot hold the name" in capsys.readouterr().err
    arrays = distir.read_arrays(f"o.{kind}")
    assert {name: np.asarray(array).item() for name, array in arrays.items()} == {
        name: at for at, name in enumerate(names)
    }


@pytest.mark.parametrize(
    "words",
    [
        ["check", "--mesh", "2"],
        ["partition", "--mesh", "2", "--auto", "-o", f"{ESCAPE}.out"],
        ["partition", "--mesh", "2", "--shard", "*=S[5]", "-o", "r"],
        ["partition", "--mesh", "2", "--shard", "absent=R", "-o", "r"],
        ["explain", "--mesh", "2", "--html", f"{ESCAPE}.html"],
        ["run", "--inputs", f"{ESCAPE}.npz", "--outputs", "o.npz"],
    ],
)
def test_no_command_prints_a_control_character(capsys, words):
    save([ESCAPE], path := f"{ESCAPE}.pir")
    main([*words, path])
    printed = "".join(capsys.readouterr())
    assert printed.replace("\n", "").isprintable() and r"[red]\x1b]0;title" in printed


@pytest.mark.parametrize("command", [main, opt.main])
def test_a_bad_option_is_repeated_as_text(capsys, command):
    with pytest.raises(SystemExit):
        command(["check", "m.pir", ESCAPE])
    assert capsys.readouterr().err.replace("\n", "").isprintable()


@pytest.mark.parametrize("is_terminal", [False, True])
def test_a_program_is_escaped_only_on_a_terminal(capsys, monkeypatch, is_terminal):
    save([ESCAPE])
    monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal)
    assert opt.main(["m.pir"]) == 0
    assert (ESCAPE in capsys.readouterr().out) != is_terminal


def test_the_caret_allows_for_escapes():
    assert str(DistirError("a\nb", Location("m", 1, 2, "\x1bx"))) == "m:1:2: a\\nb\n  \\x1bx\n      ^"


def test_half_a_character_is_no_name():
    with pytest.raises(DistirError, match="a string to name the input"):
        distir.Builder().input("\ud800", [2])
