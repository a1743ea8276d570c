import ml_dtypes
import numpy as np
import pytest
from paddle_files import pdiparams

from distir import DistirError
from distir.formats.loading import weights_beside
from distir.formats.paddle.pdiparams import read_parameters

ARRAYS = {
    "w_10": np.arange(-3, 3, dtype="float32").reshape(2, 3),
    "w_9": np.array(2**60 + 1),
    "Mask": np.array([True, False, True]),
    "empty": np.zeros((0, 4)),
    "narrow": np.array([1.5, -2], ml_dtypes.bfloat16),
}
CONTENT = pdiparams(ARRAYS)


def test_tensors_take_the_sorted_names(tmp_path):
    (tmp_path / "m").write_bytes(CONTENT)
    read = read_parameters(tmp_path / "m", ARRAYS)
    assert read.keys() == ARRAYS.keys()
    for name, array in ARRAYS.items():
        np.testing.assert_array_equal(read[name], array, strict=True)
        assert not read[name].flags.writeable


def test_every_cut_is_refused(tmp_path):
    for size in range(len(CONTENT)):
        (tmp_path / "m").write_bytes(CONTENT[:size])
        with pytest.raises(DistirError, match=r"m: byte \d+: cannot read the parameter .* cut short"):
            read_parameters(tmp_path / "m", ARRAYS)


def header(descriptor):
    return bytes(16) + len(descriptor).to_bytes(4, "little") + descriptor


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CONTENT, "goes on after the model's 1 parameters"),
        (b"\x80\x04\x95 a pickle, as paddle.save writes", "not the header of a dense tensor"),
        (header(b""), "descriptor is corrupt"),
        (header(b"\x08\x05\x10" + b"\xff" * 9 + b"\x01"), "descriptor is corrupt"),
        (header(b"\x08\x63"), "dtype number 99"),
        (header(b"\x08\x05" + b"\x10\xff\xff\xff\xff\x0f" * 3), "cut short"),
        (header(b"\x08\x05\x10\x00" + b"\x10\xff\xff\xff\xff\x0f" * 3), "cannot read the parameter"),
    ],
    ids=range(7),
)
def test_corrupt_files_get_one_message(tmp_path, content, cause):
    (tmp_path / "m").write_bytes(content)
    with pytest.raises(DistirError, match=cause):
        read_parameters(tmp_path / "m", ["w"])


def test_weights_are_found_only_beside_a_json_program(tmp_path):
    assert weights_beside(tmp_path / "v1.2.json") is None
    (tmp_path / "v1.2.pdiparams").touch()
    assert weights_beside(tmp_path / "v1.2.json") == tmp_path / "v1.2.pdiparams"
    assert weights_beside(tmp_path / "v1.2.pir") is None
