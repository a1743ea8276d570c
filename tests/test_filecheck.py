"""Runs the lit and FileCheck tests, a folder at a time."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).with_name("filecheck")
FOLDERS = sorted(
    path.name for path in ROOT.iterdir() if path.is_dir() and path.name not in ("Inputs", "Output")
)


@pytest.mark.parametrize("folder", FOLDERS)
def test_filecheck(folder, tmp_path):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    done = subprocess.run(
        ["lit", "--verbose", f"--param=output={tmp_path}", ROOT / folder],
        env=os.environ | {"PATH": path},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
