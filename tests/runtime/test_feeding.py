"""Arrays mean the same however they are stored, and only those that are used are read."""

import json
import struct
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from distir.tools.main import main

import distir
from distir.errors import DistirError, RunError

VALUES = [1.0, -2.0, 0.5, 3.0]
BITS = {"bfloat16": "uint16", "float8_e4m3fn": "int8", "float8_e5m2": "int8"}


def echo(dtype):
    b = distir.Builder()
    b.fetch("y", b.shard(b.input("x", [4], dtype), "2", "S[0]"))
    return b.module()


def fed(dtype, x):
    return distir.run(distir.partition(echo(dtype)), {"x": x})["y"].tolist()


@pytest.mark.parametrize("dtype", ["int16", "int64", "float16", "bfloat16", "float32", "complex64"])
def test_either_byte_order_is_read(tmp_path, dtype):
    x = np.array([1, -2, 5, 3]).astype(getattr(ml_dtypes, dtype, dtype))
    stored = x.view(BITS.get(dtype, dtype))
    swapped = stored.astype(stored.dtype.newbyteorder())
    np.save(tmp_path / "x.npy", swapped)
    np.savez(tmp_path / "a.npz", x=swapped)
    for given in swapped, *(distir.read_arrays(path)["x"] for path in tmp_path.iterdir()):
        assert fed(dtype, given) == x.tolist()


@pytest.mark.parametrize("dtype", BITS)
def test_the_bits_of_a_narrow_float_are_never_taken_as_integers(dtype):
    x = np.array(VALUES, getattr(ml_dtypes, dtype))
    assert fed(dtype, x.view(BITS[dtype])) == fed(dtype, x.view(f"V{x.itemsize}")) == VALUES
    with pytest.raises(RunError, match=f"integers or Paddle's bits of .*{dtype}"):
        fed("float32", x.view(BITS[dtype]))
    assert fed("int64", np.arange(4, dtype=BITS[dtype])) == fed(dtype, [0, 1, 2, 3]) == [0, 1, 2, 3]


@pytest.mark.parametrize("dtype", BITS)
def test_a_paddle_tensor_is_read_by_its_own_dtype(dtype):
    paddle = pytest.importorskip("paddle")
    with paddle.base.dygraph.guard():
        x, integers = paddle.to_tensor(VALUES).astype(dtype), paddle.to_tensor([0, 1, 2, 3], "int8")
        for declared in "float32", *BITS:
            assert fed(declared, x) == VALUES
            assert fed(declared, integers) == [0, 1, 2, 3]
        with pytest.raises(RunError, match=f"holds {dtype}, but must hold int64"):
            fed("int64", x)
        if dtype == "bfloat16":
            assert fed("float32", x.get_tensor()) == VALUES
        else:
            with pytest.raises(RunError, match="DenseTensor of float8"):
                fed("float32", x.get_tensor())


def save_npz(good, bad):
    np.savez("a.npz", **{bad: {"step": 3}, good: np.float32(VALUES)})
    with zipfile.ZipFile("a.npz", "a") as archive:
        archive.writestr("notes.txt", "mine")
    return "a.npz"


def save_safetensors(good, bad):
    entries = {good: ("F32", [4], [0, 16]), bad: ("F3_NEW", [8], [16, 19])}
    header = json.dumps({n: dict(zip(("dtype", "shape", "data_offsets"), e)) for n, e in entries.items()})
    data = np.float32(VALUES).tobytes() + bytes(3)
    Path("a.safetensors").write_bytes(struct.pack("<Q", len(header)) + header.encode() + data)
    return "a.safetensors"


def save_folder(good, bad):
    Path(folder := f"{good}s").mkdir()
    np.save(f"{folder}/{good}.npy", np.float32(VALUES))
    Path(f"{folder}/{bad}.npy").write_text("cut")
    return folder


@pytest.mark.parametrize("save", [save_npz, save_safetensors, save_folder])
def test_a_bad_array_matters_only_if_it_is_used(tmp_path, monkeypatch, save):
    monkeypatch.chdir(tmp_path)
    Path("m.pir").write_text(distir.to_pir(module := echo("float32")))
    path = save("x", "config")
    assert distir.run(module, distir.read_arrays(path))["y"].tolist() == VALUES
    assert main(["check", "m.pir", "--inputs", path]) == 0
    path = save("config", "x")
    with pytest.raises(DistirError, match=rf"^{path}(: .*'x'|/x\.npy: )"):
        distir.run(module, distir.read_arrays(path))
    np.save("x.npy", VALUES)
    assert main(["run", "m.pir", "--inputs", path, "--inputs", "x.npy", "--outputs", "o.npz"]) == 0
    assert np.load("o.npz")["y"].tolist() == VALUES
