"""Programs that parse, or nearly do, but mean nothing."""

import json
import signal
import subprocess
import sys
import time

import pytest
from distir.tools.main import main

import distir

T = "tensor<4x6xf32>"
X = f'(%0) = "pd_op.data" () {{name:"x"}} : () -> {T}'
FULL = '(%1) = "pd_op.full" () {dtype:float32,shape:[1],value:1} : () -> '
SHAPE = '(%1) = "pd_op.full_int_array" () {dtype:int64,value:[24]} : () -> tensor<1xi64>'


def write(tmp_path, *lines):
    path = tmp_path / "m.pir"
    path.write_text("\n".join(["{", *lines, "}"]))
    return str(path)


@pytest.mark.parametrize("command", ["partition", "check"])
@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ([f'(%1) = "pd_op.tanh" (%0, %0) {{}} : ({T}, {T}) -> {T}'], "takes 1 operand, not 2"),
        ([f'(%1) = "pd_op.layer_norm" () {{}} : () -> {T}'], "takes 3 operands, not 0"),
        ([FULL + "tensor<3xf32>"], "gives 1xfloat32, but its result is declared as 3xfloat32"),
        ([FULL + "tensor<1xi64>"], "declared as 1xint64"),
        ([FULL + "vec[tensor<1xf32>]"], "declared as a vec"),
        ([SHAPE.replace("[24]", "0.5")], "needs a flat list of values"),
        ([FULL.replace("value:1", "value:[[1]]") + "tensor<1xf32>"], "needs a flat list of values"),
        (
            [
                SHAPE,
                f'(%2) = "builtin.combine" (%0) {{}} : ({T}) -> vec[{T}]',
                f'(%3) = "pd_op.fetch" (%2) {{name:"y"}} : (vec[{T}]) -> {T}',
            ],
            "the result must be like vec",
        ),
        ([FULL + "tensor<4294967296x4294967296xf32>"], "at most 2**48 elements"),
        ([FULL + "tensor<0x99999999999999999999xf32>"], "at most 2**48 elements"),
        ([f'(%1) = "pd_op.all_reduce" (%0) {{ring_id:1}} : ({T}) -> {T}'], "already partitioned"),
        (
            [
                SHAPE,
                '(%2) = "pd_op.reshape" (<<NULL VALUE>>, %1) {} : (<<NULL TYPE>>, tensor<1xi64>) -> ' + T,
            ],
            "pd_op.reshape does not fit its operands",
        ),
    ],
)
def test_one_located_message_and_no_output(tmp_path, capsys, command, lines, cause):
    output = ["-o", str(tmp_path / "out")] if command == "partition" else []
    assert main([command, write(tmp_path, X, *lines), "--mesh", "2", *output]) == 1
    out, err = capsys.readouterr()
    assert f"m.pir:{2 + len(lines)}:" in err and cause in err and err.count("error:") == 1
    assert not out and [path.name for path in tmp_path.iterdir()] == ["m.pir"]


@pytest.mark.parametrize(
    ("lines", "words", "cause"),
    [
        ([], ["explain"], "has no ops"),
        ([X], ["check"], "no outputs to compare"),
        ([X], ["partition", "-o", ""], "name of the folder to write is empty"),
    ],
)
def test_nothing_to_do_is_not_a_success(tmp_path, monkeypatch, capsys, lines, words, cause):
    monkeypatch.chdir(tmp_path)
    assert main([*words, write(tmp_path, *lines), "--mesh", "2"]) == 1
    assert cause in capsys.readouterr().err


def test_branches_of_different_dimensions_are_refused(tmp_path, capsys):
    path = write(
        tmp_path,
        X,
        '(%1) = "pd_op.data" () {name:"c"} : () -> tensor<1xb>',
        '(%2) = "pd_op.data" () {name:"s"} : () -> tensor<f32>',
        f'(%3) = "pd_op.if" (%1) {{}} -> {T} {{',
        f'() = "cf.yield" (%0) {{}} : ({T}) -> ',
        "} else {",
        '() = "cf.yield" (%2) {} : (tensor<f32>) -> ',
        "}",
    )
    assert main(["explain", path, "--mesh", "2"]) == 1
    assert "m.pir:5:1: pd_op.if is given float32 for a result that is 4x6xfloat32" in capsys.readouterr().err


def test_many_dynamic_dimensions_do_not_overflow_the_report(tmp_path, capsys):
    type_ = f"tensor<{'-1x' * 8}f32>"
    path = write(
        tmp_path, X.replace(T, type_), f'(%1) = "pd_op.fetch" (%0) {{name:"y"}} : ({type_}) -> {type_}'
    )
    assert main(["partition", path, "--mesh", "2", "--shard", "x=S0", "--json", "-o", f"{path}.out"]) == 0
    assert json.loads(capsys.readouterr().out)["received_bytes"] == 32**8 * 4 // 2


@pytest.mark.parametrize(
    "call",
    [
        lambda module: distir.parse(b"{}"),
        lambda module: distir.to_pir(distir.partition(module)),
        lambda module: distir.partition(module, distir.Mesh([0, 1])),
        distir.explain,
    ],
)
def test_a_mixed_up_argument_is_named(call):
    with pytest.raises(distir.DistirError, match=r"expected .*, not a "):
        call(distir.annotate(distir.parse(f"{{\n{X}\n}}"), distir.Mesh([0, 1])))


COMMAND = [sys.executable, "-c", "import sys; from distir.tools.main import main; sys.exit(main())"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_partition_is_quiet_and_leaves_nothing(tmp_path, number):
    words = ["partition", write(tmp_path, X), "--mesh", "65536", "-o", "out"]
    with subprocess.Popen(
        [*COMMAND, *words],
        cwd=tmp_path,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
    ) as process:
        while process.poll() is None and not any(tmp_path.glob(".distir*/rank0.pir")):
            time.sleep(0.01)
        process.send_signal(number)
        assert (process.stderr.read(), process.wait()) == (b"", 128 + number)
    assert [path.name for path in tmp_path.iterdir()] == ["m.pir"]


def test_closed_streams_give_no_traceback():
    words = ["sh", "-c", '"$@" <&- >&-', "sh", *COMMAND, "explain", "-"]
    done = subprocess.run(words, capture_output=True, text=True, check=False)
    assert done.stderr.startswith("distir: error: <stdin>:1:1: found no pir program")


def test_reading_and_printing_need_no_numpy(tmp_path):
    layout = "mesh_shape:[2],process_ids:[0,1],dims_mappings:[0,-1]"
    path = write(tmp_path, X.replace(T, f"pd_dist.tensor<4x6xf32, {layout}>"))
    code = "import sys, distir; distir.to_pir(distir.load(sys.argv[1])); print('numpy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code, path], text=True) == "False\n"
