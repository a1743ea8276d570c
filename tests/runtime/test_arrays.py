import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from ml_dtypes import bfloat16
from runtime.programs import numbers
from safetensors import safe_open

import distir
from distir.errors import FormatError
from distir.formats.arrays import read_arrays, staged_arrays

ARRAYS = {
    "file": numbers(3, 2),
    "scope/x.0:a,b": np.array(2**53 + 1),
    "empty": np.zeros((0, 3), np.float16),
    "flags": np.array([True, False, True]),
    "large": np.asfortranarray(numbers(600, 500)),
}


def write_arrays(path, arrays):
    with staged_arrays(path, arrays):
        pass


def save_folder(path, arrays):
    path.mkdir()
    for name, array in arrays.items():
        np.save(path / f"{name.replace('/', '%2F')}.npy", array)


@pytest.mark.parametrize(
    ("name", "save"), [("a.npz", write_arrays), ("a.safetensors", write_arrays), ("folder", save_folder)]
)
def test_arrays_round_trip_and_large_ones_are_mapped(tmp_path, name, save):
    save(tmp_path / name, ARRAYS)
    stored = read_arrays(tmp_path / name)
    assert stored.keys() == ARRAYS.keys()
    for key, array in ARRAYS.items():
        np.testing.assert_array_equal(stored[key][...], array, strict=True)
    assert isinstance(stored["large"].load(), np.memmap)
    np.testing.assert_array_equal(stored["large"][7:9, 3:], ARRAYS["large"][7:9, 3:])


def test_the_safetensors_library_reads_what_is_written(tmp_path):
    arrays = ARRAYS | {"swapped": numbers(3).astype(">f8"), "层": np.int8([-1, 2, 3])}
    with staged_arrays(path := tmp_path / "a.safetensors", arrays, "a note"):
        pass
    with safe_open(path, "numpy") as file:
        assert (sorted(file.keys()), file.metadata()) == (sorted(arrays), {"note": "a note"})
        for name, array in arrays.items():
            native = array.astype(array.dtype.name)
            np.testing.assert_array_equal(file.get_tensor(name), native, strict=True)
    assert all(stored.load().flags.aligned for stored in read_arrays(path).values())


def test_compressed_archives_are_read(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", x=ARRAYS["large"])
    np.testing.assert_array_equal(read_arrays(tmp_path / "a.npz")["x"], ARRAYS["large"])


def test_bfloat16_survives_every_way_of_saving_it(tmp_path):
    b, x = distir.Builder(), numbers(4).astype(bfloat16) / bfloat16(3)
    b.fetch("y", b.input("x", (4,), "bfloat16"))
    write_arrays(tmp_path / "wide.npz", {"x": x})
    write_arrays(tmp_path / "own.safetensors", {"x": x})
    np.savez(tmp_path / "void.npz", x=x)
    np.savez(tmp_path / "paddle.npz", x=x.view(np.uint16))
    assert np.load(tmp_path / "wide.npz")["x"].dtype == np.float32
    for path in tmp_path.iterdir():
        np.testing.assert_array_equal(distir.run(b.module(), read_arrays(path))["y"], x, strict=True)


def test_pickles_are_refused(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.array([{}]))
    with pytest.raises(FormatError, match="pickled"):
        read_arrays(tmp_path / "a.npz")


@pytest.mark.parametrize("name", ["file", "large"])
def test_a_flipped_bit_in_an_archive_is_found(tmp_path, name):
    write_arrays(path := tmp_path / "a.npz", {"x": ARRAYS[name]})
    data = bytearray(path.read_bytes())
    data[data.index(b"PK\x01\x02") - 1] ^= 1
    path.write_bytes(data)
    with pytest.raises(FormatError, match=r"a\.npz: not a valid \.npz file: Bad CRC"):
        read_arrays(path)["x"][:1]


@settings(derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from(["a.npz", "a.safetensors", "x.npy"]), st.data())
def test_a_cut_file_is_refused_and_a_damaged_one_raises_nothing_else(tmp_path, name, data):
    path, x = tmp_path / name, numbers(3, 2)
    np.save(path, x) if name == "x.npy" else write_arrays(path, {"x": x})
    whole = path.read_bytes()
    at = data.draw(st.integers(0, len(whole) - 1))
    path.write_bytes(whole[:at])
    with pytest.raises(FormatError, match=name):
        read_arrays(path)
    path.write_bytes(whole[:at] + data.draw(st.binary(min_size=1, max_size=1)) + whole[at + 1 :])
    try:
        assert all(stored[...].shape == stored.shape for stored in read_arrays(path).values())
    except FormatError as error:
        assert name in str(error)


def test_a_failed_write_keeps_the_old_file(tmp_path):
    write_arrays(path := tmp_path / "a.safetensors", {"x": numbers(2)})
    with pytest.raises(FormatError, match="cannot hold 'x', which is complex128"):
        write_arrays(path, {"x": np.zeros(2, complex)})
    assert list(tmp_path.iterdir()) == [path] and read_arrays(path)["x"].dtype == np.float32
