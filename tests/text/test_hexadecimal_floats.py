"""In MLIR, a hexadecimal literal of a float type is the number's bits."""

from math import inf, nan

import numpy as np
import pytest

import distir
from distir.dialects.syntax.mlir_parser import parse_fragment
from distir.errors import FormatError
from distir.formats.mlir import parse_mlir

LITERALS = [
    ("f64", "0xFFF0000000000000", -inf),
    ("f32", "0xFF800000", -inf),
    ("f32", "0x7FC00000", nan),
    ("f32", "0x4CEB79A3", 123456792.0),
    ("f32", "0x80000000", -0.0),
    ("f32", "0x1", 2.0**-149),
    ("tf32", "0x3FC00", inf),
    ("f16", "0xFC00", -inf),
    ("bf16", "0x3FC0", 1.5),
    ("f8E5M2", "0x7C", inf),
    ("f8E4M3FN", "0x7E", 448.0),
    ("f4E2M1FN", "0x7", 6.0),
]


def attribute(text):
    return parse_fragment(text, is_type=False)


@pytest.mark.parametrize(("kind", "bits", "value"), LITERALS)
def test_bits_are_read_and_printed_back_wherever_they_stand(kind, bits, value):
    for text, numbers, wanted in [
        (f"{bits} : {kind}", lambda a: a.value.data, value),
        (f"dense<{bits}> : tensor<2x{kind}>", lambda a: a.get_values(), (value, value)),
        (f"dense<[[0.0], [{bits}]]> : vector<2x1x{kind}>", lambda a: a.get_values(), (0.0, value)),
        (f"dense<(1.0, {bits})> : tensor<complex<{kind}>>", lambda a: a.get_values(), ((1.0, value),)),
        (f"array<{kind}: {bits}, 2.0>", lambda a: a.get_values(), (value, 2.0)),
        (
            f"#complex.number<:{kind} 1.0, {bits}> : complex<{kind}>",
            lambda a: a.type.element_type.round(a.imag.data),
            value,
        ),
    ]:
        for read in attribute(text), attribute(str(attribute(text))):
            np.testing.assert_equal(numbers(read), wanted, text)


def test_integers_stay_integers():
    assert attribute("dense<[0x10, -0x10]> : tensor<2xi32>").get_values() == (16, -16)
    assert attribute("dense<16> : tensor<f32>").get_values() == (16.0,)


@pytest.mark.parametrize("form", ["{} : f16", "dense<{}> : tensor<f16>", "array<f16: {}>"])
@pytest.mark.parametrize("bits", ["-0x3C00", "0xFF800000"])
def test_bits_that_no_float_has_are_refused(form, bits):
    with pytest.raises(FormatError, match=r"(?i)hexadecimal float"):
        attribute(form.format(bits))


def test_bits_survive_pir_text():
    module = parse_mlir('%0 = "my.mask"() {value = dense<0xFF800000> : tensor<2xf32>} : () -> tensor<2xf32>')
    (op,) = distir.parse(distir.to_pir(module)).ops
    assert op.attributes["value"].get_values() == (-inf, -inf)
