"""A wheel built from a copy of the checkout, installed and used elsewhere. Nothing is downloaded."""

import os
import shutil
import site
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import numpy as np
import pytest
from runtime.programs import numbers

import distir

ROOT = Path(__file__).parents[2]
PACKAGES = {
    "distir": "distir",
    "grammar": "distir/grammar",
    "passes": "distir/passes",
    "tools": "distir/tools",
}


def command(*words, folder, status=0):
    env = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "MYPYPATH")}
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, cwd=folder, env=env)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    copy = tmp_path_factory.mktemp("checkout")
    for folder in [*PACKAGES, "examples", "tests"]:
        shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__", "Output"))
    for file in ROOT.iterdir():
        if file.is_file():
            shutil.copy(file, copy)
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]
    command(sys.executable, "-m", "pip", "wheel", *offline, ".", folder=copy)
    (built,) = copy.glob("*.whl")
    return built


@pytest.fixture(scope="module")
def scripts(wheel, tmp_path_factory):
    """The commands of an environment that has the wheel, and borrows this one's libraries."""
    home = tmp_path_factory.mktemp("environment")
    venv.create(home, symlinks=True)
    install = ["install", "--no-deps", "--no-index", "--no-compile", wheel]
    command(sys.executable, "-m", "pip", "--python", home / "bin/python", *install, folder=home)
    # Links rather than a path, to leave out the distir that is installed here.
    (libraries,) = home.glob("lib/python*/site-packages")
    for entry in (entry for folder in site.getsitepackages() for entry in Path(folder).glob("*")):
        if "distir" not in entry.name and entry.suffix != ".pth" and not (libraries / entry.name).exists():
            (libraries / entry.name).symlink_to(entry)
    return home / "bin"


def test_the_wheel_holds_every_source_under_one_name(wheel):
    names = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    sources = {
        f"{installed}/{file.relative_to(wheel.parent / folder).as_posix()}"
        for folder, installed in PACKAGES.items()
        for file in (wheel.parent / folder).rglob("*")
        if file.is_file() and file.suffix != ".pyi"
    }
    assert names == sources
    assert {"distir/py.typed", "distir/grammar/auto_parallel.proto"} <= names
    assert any(name.endswith(".lark") for name in names)


def test_the_commands_work_outside_the_checkout(scripts, tmp_path):
    def run(name, *words):
        return command(scripts / name, *words, folder=tmp_path)

    assert run("python", "-c", "import distir.passes as p; print(p.__file__)").startswith(str(scripts.parent))
    b = distir.Builder()
    b.fetch("y", b.op("matmul", b.input("x", [4, 6]), b.parameter("w", [6, 2])))
    (tmp_path / "model.pir").write_text(distir.to_pir(b.module()))
    x, w = numbers(4, 6), numbers(6, 2, seed=1)
    np.savez(tmp_path / "in.npz", x=x, w=w)

    sharded = ["model.pir", "--mesh", "tp=2", "--shard", "x=S[1]"]
    run("distir", "partition", *sharded, "-o", "ranks")
    run("distir", "run", "ranks", "--inputs", "in.npz", "--outputs", "out.npz")
    np.testing.assert_allclose(np.load(tmp_path / "out.npz")["y"], x @ w, atol=1e-5)
    run("distir", "explain", *sharded, "--html", "page.html")
    assert "all_reduce" in (tmp_path / "page.html").read_text("utf-8")

    passes = 'dist-annotate{mesh="tp=2" shard="x=S[1]"},dist-propagate,dist-box,dist-fuse,dist-lower{rank=1}'
    program = run("distir-opt", "model.pir", "-p", passes)
    assert '"comm.all_reduce"' in program and program == (tmp_path / "ranks/rank1.pir").read_text()
    xdsl_opt = "from xdsl.tools.xdsl_opt import main; main()"
    assert run("python", "-c", xdsl_opt, "model.pir", "-p", passes, "-t", "pir").strip() == program.strip()


USER = """
import distir

b = distir.Builder()
x: distir.Value = b.input("x", [4, 6])
plan = distir.partition(distir.annotate(b.module(), distir.Mesh([0, 1]), {"x": "S[0]"}))
seconds: float = plan.report.seconds
distir.partition("model.pir")
distir.partitoin
text: str = plan.ranks
"""


def test_a_users_type_checker_sees_the_public_names(scripts, tmp_path):
    reveals = "".join(f"reveal_type(distir.{name})\n" for name in distir.__all__)
    (tmp_path / "user.py").write_text(USER + reveals)
    lines = command(
        scripts / "python", "-m", "mypy", "--strict", "user.py", folder=tmp_path, status=1
    ).splitlines()
    errors = [(line.split(":")[1], line.split()[-1]) for line in lines if ": error: " in line]
    assert errors == [("8", "[arg-type]"), ("9", "[attr-defined]"), ("10", "[assignment]")], lines
    revealed = [line for line in lines if "Revealed type" in line]
    assert len(revealed) == len(distir.__all__) and all('type is "def ' in line for line in revealed), (
        revealed
    )
