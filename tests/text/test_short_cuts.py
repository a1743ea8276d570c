"""The readers' short cuts give what the grammar, xDSL's parser and each op's own verifier give."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from xdsl.parser import Parser

import distir
from distir.dialects.syntax import grammar, lines
from distir.dialects.syntax.mlir_parser import new_context
from distir.errors import DistirError, FormatError
from distir.formats.mlir import parse_mlir

EXAMPLES = Path(__file__).parents[2] / "examples"
GRID = "shape:[2,2],process_ids:[3,1,2,0]"
ROWS = f"mesh_{GRID},dims_mappings:[0,-1], placements:[Shard(dim=0), Replicate()]"
PENDING = f"mesh_{GRID},dims_mappings:[-1], partial(0,SUM),partial(1,MAX)"
VALUES = [
    f"{{{GRID}}}",
    *("-0", "1e+08", "-inf", "nan", "nano", "true", "float32", "Place(gpu:0)", '"a,b"', '""', "0x1f"),
    *("[]", "[4,-1]", "[[1,2],[],[3]]", '["a","b]"]', "[false,true]", "[0.5,1e-05,-nan]", ROWS, PENDING),
    f"{{mesh:{{{GRID}}},operand(0):{{{ROWS}}},operand(1):{{{PENDING}}},result(0):{{{ROWS}}},chunk_id:-1}}",
    f"{{mesh:{{{GRID}}},operand(0):{{mesh_shape:[],process_ids:[],dims_mappings:[]}},chunk_id:2}}",
]


def outcome(read, text):
    try:
        return repr(read(text))
    except DistirError:
        return "refused"


@settings(derandomize=True, deadline=None, max_examples=600)
@given(st.sampled_from(VALUES), st.randoms(), st.text(' ,-.01e[]{}()"x', max_size=2), st.integers(0, 2))
def test_a_value_reads_as_by_the_grammar(value, random, inserted, removed):
    at = random.randint(0, len(value))
    for text in value, value[:at] + inserted + value[at + removed :]:
        assert outcome(lines.read_value, text) == outcome(lambda text: grammar.read("value", text), text)


def test_a_usual_program_does_not_load_lark():
    path = str(EXAMPLES / "transformer.pir")
    script = f"import distir, sys; distir.load({path!r}); sys.exit('lark' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], timeout=60).returncode == 0


REPEATS = """func.func @f(%a: f32, %b: f32, %i: i32, %t: tensor<4xf32>, %n: index) -> f32 {
  %0 = arith.subf %a, %b : f32
  %same = arith.subf %b, %b : f32
  %1 = arith.subf %b, %0 : f32
  %2 = arith.subf %1, %same : f32
  %3 = arith.addi %i, %i overflow<nsw> : i32
  %4 = arith.addi %3, %i overflow<nsw> : i32
  %5 = arith.addi %i, %4 overflow<nsw> : i32
  %6 = "acme.op"(%a) {note = "%a", on = true, n = 1} : (f32) -> f32
  %7 = "acme.op"(%a) {note = "%b", on = true, n = 1 : i32} : (f32) -> f32
  %8 = "acme.op"(%b) {note = "%b", on = false, flag} : (f32) -> f32
  %9 = arith.subf %a, %b : f32
    loc("elsewhere":1:2)
  %10 = tensor.insert %a into %t[%n] : tensor<4xf32>
  %11 = tensor.insert %b into %10[%n] : tensor<4xf32>
  %12, %13 = "acme.two"(%a, %i) : (f32, i32) -> (i32, f32)
  %14, %last = "acme.two"(%13, %12) : (f32, i32) -> (i32, f32)
  %15 = arith.subf %2, %last : f32
  func.return %15 : f32
}
"""


def test_repeated_lines_of_mlir_read_as_by_xdsl():
    module = parse_mlir(REPEATS)
    assert distir.to_mlir(module) == str(Parser(new_context(), REPEATS).parse_module()) + "\n"
    places = [op.location.line.data for op in module.walk() if op.name == "arith.subf"]
    assert places == [2, 3, 4, 5, 1, 18]


NARROW, WIDE = "tensor<2x2xf16>", "tensor<2x2xf32>"
LAYERS = f"""func.func @f(%a: {NARROW}, %b: {NARROW}, %z: {WIDE}) -> {WIDE} {{
  %0 = linalg.matmul ins(%a, %b : {NARROW}, {NARROW}) outs(%z : {WIDE}) -> {WIDE}
  %1 = linalg.matmul ins(%b, %a : {NARROW}, {NARROW}) outs(%0 : {WIDE}) -> {WIDE}
  %2 = linalg.matmul ins(%b, %b : {NARROW}, {NARROW}) outs(%1 : {WIDE}) -> {WIDE}
  %3 = "acme.op"(%2) {{brace = "}}", n = 1}} : ({WIDE}) -> {WIDE}
  %4 = "acme.op"(%3) {{brace = "}}", n = 2}} : ({WIDE}) -> {WIDE}
  func.return %2 : {WIDE}
}}
"""


def test_repeated_ops_get_hidden_regions_of_their_own():
    a, b, z = np.float16([[1, -2], [3, 5]]), np.float16([[-7, 4], [2, 9]]), np.float32([[0, 1], [2, 3]])
    module = parse_mlir(LAYERS)
    assert [op.attributes["n"].value.data for op in module.walk() if op.name == "acme.op"] == [1, 2]
    assert len({id(op.body.block) for op in module.walk() if op.name == "linalg.matmul"}) == 3
    (got,) = distir.run(parse_mlir(re.sub(".*acme.*\n", "", LAYERS)), {"a": a, "b": b, "z": z}).values()
    np.testing.assert_array_equal(got, z + a @ b + b @ a + b @ b)


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        ("%2 = arith.subf %1, %same", "%2 = arith.subf %1, %i", "5:.*operand is used with type f32"),
        ("%2 = arith.subf %1, %same", "%0 = arith.subf %1, %same", "5:3.*%0 is already defined"),
        ("%2 = arith.subf %1, %same", "%2 = arith.subf %1, %9", "5:3.*before its definition"),
        ("on = false, flag", "on = false, on = true", "Duplicate key 'on'"),
    ],
)
def test_a_repeated_line_is_still_checked(old, new, fault):
    with pytest.raises(FormatError, match=fault):
        parse_mlir(REPEATS.replace(old, new))


@pytest.mark.parametrize("name", ["name:3", "title:3"])
def test_an_input_like_an_earlier_one_needs_a_name_of_its_own(name):
    line = '    (%{}) = "pd_op.data" () {{{}}} : () -> tensor<2xf32>\n'
    text = "{\n" + line.format(0, 'name:"x"') + line.format(1, name) + "}\n"
    with pytest.raises(FormatError, match=re.escape(":3:5: pd_op.data")):
        distir.parse(text)
