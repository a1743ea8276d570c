"""The dumps of Paddle's shape analysis, in which each op ends with its results' symbolic shapes."""

import os
import re
import subprocess
import sys

import pytest

import distir
from distir.errors import FormatError

DUMP = """{
    (%0) = "pd_op.data" () {name:"x { () }"} : () -> tensor<-1xb> { (shape[Mul(S0, 2)], data[NULL]) }
    (%1, %2) = "pd_op.if" (%0) {} -> tensor<-1xb>, tensor<-1xb> {
        () = "cf.yield" (%0, %0) {} : (tensor<-1xb>, tensor<-1xb>) ->  {  }
    } else {
        () = "cf.yield" (%0, %0) {} : (tensor<-1xb>, tensor<-1xb>) ->  {  }
    } { (shape[S1], data[NULL]), () }
}
"""

ANALYSE = """
import os, paddle
paddle.enable_static()
program = paddle.static.Program()
with paddle.static.program_guard(program):
    x, z = paddle.static.data("x", [-1, 4]), paddle.static.data("z", [-1, 4])
    paddle.shape(paddle.concat(paddle.split(x, 2, axis=1), 0))
    y = paddle.static.nn.cond(x.sum() > 0, lambda: x * 2, lambda: x + z)
    i = paddle.full([1], 0, "int64")
    _, y = paddle.static.nn.while_loop(lambda i, y: i < 3, lambda i, y: [i + 1, y * 2], [i, y])
    paddle._pir_ops.set_persistable_value(paddle.nn.functional.layer_norm(y, [4]), "y")
passes = paddle.pir.PassManager()
paddle.base.libpaddle.pir.infer_symbolic_shape_pass(passes, program)
passes.run(program)
print(program, flush=True)
os._exit(0)  # Paddle frees the analysis twice at exit
"""


def without_shapes(text):
    return re.sub(r" \{ [^{}\n]* \}$", "", text, flags=re.MULTILINE)


@pytest.mark.parametrize("spacing", [" = ", "  =  "], ids=["as Paddle spaces it", "by the grammar"])
def test_shapes_make_no_difference(spacing):
    assert distir.to_pir(distir.parse(DUMP.replace(" = ", spacing))) == without_shapes(DUMP)


@pytest.mark.parametrize("ending", ["{ (shape[S0", "{ oops }", "{ () } oops"])
def test_other_endings_are_refused(ending):
    with pytest.raises(FormatError, match=":2:"):
        distir.parse(f'{{\n(%0) = "pd_op.data" () {{name:"x"}} : () -> tensor<f32> {ending}\n}}\n')


def test_paddles_own_dumps_are_read():
    pytest.importorskip("paddle")
    env = os.environ | {"GLOG_vmodule": "shape_optimization_pass=3", "GLOG_minloglevel": "0"}
    done = subprocess.run(
        [sys.executable, "-c", ANALYSE], env=env, capture_output=True, text=True, check=True, timeout=120
    )
    dumps = re.findall(r"^\{$.*?^\}\n", done.stderr + done.stdout, re.MULTILINE | re.DOTALL)
    (plain,) = (dump for dump in dumps if dump == without_shapes(dump))
    assert any("shape[S0" in dump for dump in dumps)
    assert {distir.to_pir(distir.parse(dump)) for dump in dumps} == {plain}
