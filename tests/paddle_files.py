"""Paddle's file formats, written out directly so that tests of the readers need no Paddle."""

import json
import struct

import numpy as np


def record(kind, data):
    return {"#": kind, "D": data}


def dense(*shape, element="0.t_f32"):
    return record("0.t_dtensor", [{"#": element}, list(shape), "NCHW", [], 0])


def op(name, operands=(), results=None, /, **attributes):
    """`results` maps each result's number to its type."""
    flags = record("0.a_array", [record("0.a_bool", True)] * len(results or ()))
    return {
        "#": name,
        "A": [{"AT": value, "N": key} for key, value in attributes.items()],
        "I": [{"%": number} for number in operands],
        "O": [{"%": number, "TT": type_} for number, type_ in (results or {}).items()],
        "OA": [{"AT": flags, "N": "stop_gradient"}] if results else [],
    }


def data(name, number, *shape):
    return op(
        "1.data",
        [],
        {number: dense(*shape)},
        name=record("0.a_str", name),
        shape=record("1.a_intarray", list(shape)),
        dtype=record("1.a_dtype", "float32"),
        place=record("1.a_place", [0, 0, ""]),
    )


def parameter(name, number, *shape):
    return {
        "#": "p",
        "A": [0, 1, 1, name],
        "DA": [],
        "O": {"%": number, "TT": dense(*shape)},
        "OA": [1, 0, 1],
    }


def output(name, number):
    return op("0.shadow_output", [number], output_name=record("0.a_str", name))


def region(ops, args=()):
    return {"#": "region_0", "blocks": [{"#": "block_0", "args": list(args), "ops": ops}]}


def program(ops, version=4, **options):
    header = {"magic": "pir", "trainable": True, "version": version}
    return json.dumps({"base_code": header, "program": {"regions": [region(ops)]}}, **options)


def linear_ops():
    """y = x @ w + b, with an unknown batch."""
    no = record("0.a_bool", False)
    return [
        parameter("w", 1, 4, 3),
        parameter("b", 2, 3),
        data("x", 3, -1, 4),
        op("1.matmul", [3, 1], {4: dense(-1, 3)}, transpose_x=no, transpose_y=no),
        op("1.add", [4, 2], {5: dense(-1, 3)}),
        output("y", 5),
    ]


def pdiparams(arrays):
    """Dimensions must be under 128, so that each is one byte."""
    codes = {"bool": 0, "int64": 3, "float32": 5, "float64": 6, "bfloat16": 22}
    content = b""
    for _, array in sorted(arrays.items()):
        descriptor = bytes([8, codes[array.dtype.name], *(byte for n in array.shape for byte in (16, n))])
        content += struct.pack("<IQII", 0, 0, 0, len(descriptor)) + descriptor + np.asarray(array).tobytes()
    return content
