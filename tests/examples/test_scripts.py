"""The examples that stand alone. Each compares its own result with NumPy's."""

import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"


def python(*words, **options):
    done = subprocess.run([sys.executable, *words], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def filecheck(text, checks, folder):
    (folder / "checks").write_text(checks)
    python("-m", "filecheck", folder / "checks", input=text)


def test_a_host_compiler_gets_its_own_function_back_on_local_shapes(tmp_path):
    checks = """
    CHECK: func.func @mlp(%x: tensor<32x256xf32>, %up: tensor<256x512xf32>, %down: tensor<512x256xf32>)
    CHECK-NEXT: [[WIDE:%.+]] = host.dense %x, %up : {{.*}} -> tensor<32x512xf32>
    CHECK-NEXT: [[ACTIVE:%.+]] = host.leaky_relu [[WIDE]] slope 1.250000e-01
    CHECK-NEXT: [[TERM:%.+]] = host.dense [[ACTIVE]], %down
    CHECK-NEXT: [[SUM:%.+]] = comm.all_reduce "sum" [[TERM]] group [0, 1]
    CHECK-NEXT: func.return [[SUM]] : tensor<32x256xf32>
    CHECK: four ranks compute what one device does
    """
    filecheck(python(EXAMPLES / "host_compiler.py").stdout, checks, tmp_path)


def test_the_reshard_planner_works_without_xdsl(tmp_path):
    done = python("-X", "importtime", EXAMPLES / "reshard_planner.py")
    checks = """
    CHECK: from P, R to R, S[0]
    CHECK-NEXT: slice to P, S[0]
    CHECK-NEXT: all_reduce to R, S[0]
    CHECK: exchange to S[0]
    CHECK-NEXT: rank 0 takes ((0, 3), (0, 6)) from 0, ((3, 4), (0, 6)) from
    CHECK: the new shards make up the weight
    """
    filecheck(done.stdout, checks, tmp_path)
    assert "distir.planning.exchange" in done.stderr and "xdsl" not in done.stderr
