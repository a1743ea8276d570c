import json
import math

import numpy as np
import pytest
from distir.tools.main import main
from hypothesis import given, settings
from hypothesis import strategies as st
from paddle_files import data, dense, linear_ops, op, output, pdiparams, program, record, region

import distir
from distir.dialects.attributes import kind_of, value_of
from distir.dialects.naming import locate
from distir.dialects.types import describe
from distir.formats.paddle.json_program import parse_json
from distir.formats.paddle.values import read_value, write_value

RNG = np.random.default_rng(0)
MESH = record("4.a_process_mesh", [[2, 2], [3, 2, 1, 0], ["dp", "mp"]])


def distributed(mapping, pending=()):
    layout = record("4.a_tensor_dist", [MESH, mapping, list(pending)])
    return record("4.t_dist_dtensor", [dense(4, 6), layout, [2, 6]])


def loop_ops():
    """Squares x while flag holds, which is once."""
    flag = dense(element="0.t_bool")

    def full(number, value):
        shape, dtype = record("1.a_intarray", []), record("1.a_dtype", "bool")
        return op("1.full", [], {number: flag}, shape=shape, value=record("0.a_f64", value), dtype=dtype)

    body = [full(4, 0.0), op("1.multiply", [-1, -1], {5: dense(3)}), op("2.yield", [4, 5])]
    loop = op("1.while", [2, 1], {3: dense(3)}) | {"regions": [region(body, [{"#": -1, "TT": dense(3)}])]}
    return [data("x", 1, 3), full(2, 1.0), loop, output("y", 3)]


def dist_ops():
    placed = op("dist_op.shard_tensor", [1], {2: distributed([1, -1], [[0, 1]])})
    return [data("x", 1, 4, 6), placed, output("y", 2)]


def test_a_saved_model_runs_sharded_with_the_weights_beside_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x, w, b = (RNG.standard_normal(shape, "float32") for shape in ((7, 4), (4, 3), 3))
    (tmp_path / "model.json").write_text(program(linear_ops()))
    (tmp_path / "model.pdiparams").write_bytes(pdiparams({"w": w, "b": b}))
    np.savez("in.npz", x=x)
    sharding = ["--mesh", "dp=3", "--shard", "x=S[0]"]
    assert main(["run", "model.json", *sharding, "--inputs", "in.npz", "--outputs", "direct.npz"]) == 0
    assert main(["partition", "model.json", *sharding, "-o", "ranks"]) == 0
    (tmp_path / "model.pdiparams").unlink()
    assert main(["run", "ranks", "--inputs", "in.npz", "--outputs", "folder.npz"]) == 0
    for name in ("direct.npz", "folder.npz"):
        np.testing.assert_allclose(np.load(name)["y"], x @ w + b, atol=1e-5)


def test_regions():
    x = np.array([1, -2, 3], "float32")
    np.testing.assert_array_equal(distir.run(parse_json(program(loop_ops())), {"x": x})["y"], x * x)


def test_distributed_types_keep_axis_names():
    _, layout = describe(list(parse_json(program(dist_ops())).ops)[1].results[0].type)
    assert (str(layout), layout.mesh.names, layout.mesh.ids) == ("P(max), S[0]", ("dp", "mp"), (3, 2, 1, 0))


@pytest.mark.parametrize(
    ("attribute", "value"),
    [
        (record("0.a_i32", -7), -7),
        (record("0.a_i64", 2**62 + 1), 2**62 + 1),
        (record("0.a_f32", 2.0), 2.0),
        (record("0.a_f64", 123456789.125), 123456789.125),
        ({"#": "0.a_f64", "VD": "-INF"}, -math.inf),
        (record("0.a_c128", [1.0, -2.0]), 1 - 2j),
        (record("1.a_intarray", [4, -1]), (4, -1)),
        (record("0.a_array", [record("0.a_i64", 1), record("0.a_i64", 2)]), (1, 2)),
        (record("0.a_array", []), ()),
        (record("1.a_dtype", "Undefined(ALL_DTYPE)"), "Undefined"),
        (record("1.a_place", [1, 0, ""]), "Place(cpu)"),
    ],
)
def test_attributes_keep_their_digits_and_kinds(attribute, value):
    callstack = record("0.a_array", [record("0.a_str", "/home/someone/model.py")])
    (read,) = parse_json(program([op("1.thing", note=attribute, op_callstack=callstack)])).ops
    assert list(read.attributes) == ["note"]
    assert value_of(read.attributes["note"]) == value
    assert write_value(value_of(read.attributes["note"]), kind_of(read.attributes["note"])) == attribute


def test_nan_is_written_as_paddle_reads_it():
    assert write_value(*read_value({"#": "0.a_f32", "VD": "NaN"})) == {"#": "0.a_f32", "VD": "NAN"}


@pytest.mark.parametrize(("version", "kind"), [(1, "0.a_f64"), (3, "0.a_f64"), (4, "0.a_f32")])
@pytest.mark.parametrize("name", ["1.leaky_relu", "1.leaky_relu_", "1.leaky_relu_grad"])
def test_an_earlier_version_is_read_with_the_kinds_of_the_latest(name, version, kind):
    half = record("0.a_f32", 0.5)
    (read,) = parse_json(program([op(name, negative_slope=half, note=half)], version=version)).ops
    assert {key: kind_of(each) for key, each in read.attributes.items()} == {
        "negative_slope": kind,
        "note": "0.a_f32",
    }


def test_ops_are_located():
    text = program(loop_ops(), indent=1)
    lines = [text.splitlines()[locate(each).line - 1] for each in list(parse_json(text).walk())[1:]]
    names = ["1.data", "1.full", "1.while", "1.full", "1.multiply", "2.yield", "0.shadow_output"]
    assert [line.strip() for line in lines] == [f'"#": "{name}",' for name in names]


def nested(depth):
    ops = []
    for _ in range(depth):
        ops = [op("1.pylayer") | {"regions": [region(ops)]}]
    return ops


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (program(linear_ops())[:300], "not valid JSON"),
        ('{"machines": []}', "not a program saved by Paddle"),
        (program([], version=5), "version 5 is later"),
        (program([output("y", 9)]), "value 9 is not defined"),
        (program([output("y", -1)]), "keywords out of its JSON"),
        (program([*loop_ops(), output("z", 5)]), "value 5 is not defined"),
        (program([data("x", 1, 2), data("z", 1, 2)]), "defined twice"),
        (program([data("x", 1, 2**62)]), "at most 2..48 elements"),
        (program([data("x", 1, 2**70)]), "does not fit in 64 bits"),
        (program([data("\ud800", 1, 2)]), "surrogates"),
        (program([{"#": "1.relu"}]), "'I' is missing"),
        (program([op('1.a" () {}')]), "is not a name"),
        (program([op("1.thing", note=record("0.a_i32", "7"))]), "is not of type int"),
        (program([op("1.thing", note=record("0.a_pointer", 7))]), "a_pointer"),
        (program([op("1.thing", note=record("1.a_dtype", "a,b:1"))]), "is not a word"),
        (program([op("1.thing", [], {1: distributed([2, -1])})]), "not all on a mesh"),
        (program([op("1.thing", [], {1: distributed([0])})]), "does not fit"),
        (program(nested(40)), "nest more than"),
    ],
    ids=lambda text: text[:25],
)
def test_corrupt_programs_get_one_located_message(text, cause):
    with pytest.raises(distir.DistirError, match=cause) as caught:
        parse_json(text, "model.json")
    assert caught.value.location.file == "model.json"


def places(item):
    for key, inner in item.items() if isinstance(item, dict) else enumerate(item):
        yield item, key
        if isinstance(inner, dict | list):
            yield from places(inner)


JUNK = st.sampled_from(
    [None, True, -1, 0, 3, 2**70, 1.5, "", "p", "NULL", "0.t_vec", [], [[]], {}, {"#": "NULL"}]
)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.sampled_from([linear_ops, loop_ops, dist_ops]), st.integers(0, 10_000), JUNK)
def test_a_damaged_program_is_refused_or_prints_as_text_that_reads_back(make, at, junk):
    document = json.loads(program(make()))
    spots = list(places(document))
    holder, key = spots[at % len(spots)]
    holder[key] = junk
    try:
        text = distir.to_pir(parse_json(json.dumps(document)))
    except distir.DistirError:
        return
    assert distir.to_pir(distir.parse(text)) == text


def test_an_input_of_a_negative_size_is_refused():
    with pytest.raises(distir.DistirError, match=r"model\.json:1:\d+: .* cannot have the size -5"):
        distir.run(parse_json(program([data("x", 1, -5)]), "model.json"), {})
