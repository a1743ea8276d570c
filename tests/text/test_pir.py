"""Reading and printing pir text, and the same modules in MLIR syntax."""

import gc
import math
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

import distir
from distir.dialects.attributes import OpDist, attribute_of, value_of
from distir.dialects.naming import create_op, locate, pir_name
from distir.dialects.syntax import lines
from distir.dialects.syntax.mlir_parser import new_context
from distir.dialects.types import describe, tensor_type
from distir.errors import FormatError
from distir.formats.mlir import parse_mlir
from distir.formats.pir import parser as pir_parser
from distir.graph.nodes import Rounded, Word
from distir.layout import Layout, Mesh
from distir.limits import MAX_NESTING

quick = settings(derandomize=True, deadline=None, max_examples=200)

GRID = "mesh_shape:[2,2],process_ids:[3,1,2,0]"
ROWS = f"{GRID},dims_mappings:[0,-1], placements:[Shard(dim=0), Replicate()]"
PENDING = (
    f"{GRID},dims_mappings:[-1,-1], partial(0,SUM),partial(1,MAX), "
    "placements:[Partial(reduce_type=SUM), Partial(reduce_type=MAX)]"
)
X, FLAG = "tensor<4x-1xf32>", "tensor<1xb>"
SPLIT = f"pd_dist.tensor<4x-1xf32, {ROWS}>"
ON = "mesh:{shape:[2,2],process_ids:[3,1,2,0]}"
LINES = [
    "{",
    "    ^kw:",
    "        %kwarg_flag {}",
    f'    (%0) = "pd_op.data" () {{dtype:float32,name:"x",place:Place(cpu),shape:[4,-1]}} : () -> {X}',
    f'    (%1) = "dist_op.shard_tensor" (%0) {{op_dist_attr:{{{ON},result(0):{{{ROWS}}},'
    f"chunk_id:-1}}}} : ({X}) -> {SPLIT}",
    f'    (%2) = "builtin.combine" (%1, %1) {{}} : ({SPLIT}, {SPLIT}) -> vec[{SPLIT},{SPLIT}]',
    f'    (%3, %4) = "acme.blend" (%2, <<NULL VALUE>>) {{bare:{PENDING},chunk_id:2,nest:[[1],[]],'
    f"none:<#AttrNull>,op_dist_attr:{{{ON},operand(0):{{[{ROWS},{PENDING}]}},"
    "operand(1):{mesh_shape:[],process_ids:[],dims_mappings:[]},chunk_id:1},"
    'quote:"say \\"hi\\", {a:[1]} : (x) -> //y",reals:[0.333333,1e-05,1.23457e+08,-0,inf,-nan],'
    'texts:["a,b","]","","层"],where:[Shard(dim=0), Replicate()],z:[real:1 imag:-0.5]}'
    f" : (vec[{SPLIT},{SPLIT}], <<NULL TYPE>>) -> pd_op.tensor_array<f32>, <<NULL TYPE>>",
    '    (%5) = "pd_op.while" (cond=%kwarg_flag, inputs=%1) { ',
    "    ^%arg_0 {stop_gradient:true}",
    f'        (%6) = "pd_op.if" (%kwarg_flag) {{stop_gradient:[false]}} -> {SPLIT} {{',
    f'            () = "cf.yield" (%arg_0) {{}} : ({SPLIT}) -> ',
    "        } else {",
    f'            () = "cf.yield" (%1) {{}} : ({SPLIT}) -> ',
    "        }",
    f'        () = "cf.yield" (%kwarg_flag, %6) {{}} : ({FLAG}, {SPLIT}) -> ',
    "    }",
    '    () = "pd_op.if" (%kwarg_flag) {} ->  {',
    "    } else {",
    "    }",
    f'    (%7) = "pd_op.pylayer" (%0) {{backward_function_id:24}} -> {X} {{',
    f'        () = "cf.yield" (%0) {{}} : ({X}) -> ',
    "    }",
    f'    () = "builtin.shadow_output" (%5) {{output_name:"y"}} : ({SPLIT}) -> ',
    "}",
]
PROGRAM = "\n".join([*LINES, ""])


def program(*lines):
    return "".join(f"{line}\n" for line in ["{", *(f"    {line}" for line in lines), "}"])


def one_op(attributes="", type="tensor<f32>"):
    return program(f'(%0) = "a.b" () {{{attributes}}} : () -> {type}')


def reread(text):
    return distir.to_pir(distir.parse(text))


def through_mlir(module, context=new_context()):  # noqa: B008
    return parse_mlir(str(module), context=context)


def first_op(text):
    return distir.parse(text).body.block.first_op


def test_a_program_comes_back_byte_for_byte():
    module = distir.parse(PROGRAM)
    module.verify()
    assert distir.to_pir(module) == PROGRAM
    assert distir.to_pir(module.clone()) == PROGRAM
    assert distir.to_pir(through_mlir(module)) == PROGRAM


def test_the_grammar_alone_reads_the_same(monkeypatch):
    for module in pir_parser, lines:
        monkeypatch.setattr(module, "read_tail", lambda text: None)
    assert reread(PROGRAM) == PROGRAM


def test_attributes_have_python_values():
    (op,) = (op for op in distir.parse(PROGRAM).walk() if pir_name(op) == "acme.blend")
    values = {name: value_of(attr) for name, attr in op.attributes.items()}
    mesh = Mesh([[3, 1], [2, 0]])
    rows, pending = Layout(mesh, ((0,), ())), Layout(mesh, ((), ()), ((0, "sum"), (1, "max")))
    assert values["op_dist_attr"] == OpDist(mesh, ((rows, pending), None), (), 1)
    assert (values["bare"], values["chunk_id"], values["none"]) == (pending, 2, None)
    assert values["quote"] == 'say "hi", {a:[1]} : (x) -> //y'
    assert (values["texts"], values["z"]) == (("a,b", "]", "", "层"), (1 - 0.5j,))
    assert [isinstance(real, Rounded) for real in values["reals"][:3]] == [False, False, True]


VARIANTS = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "byte-order mark": lambda text: "\ufeff" + text,
    "stripped": lambda text: "\n".join(line.strip() for line in text.split("\n")),
    "tabs": lambda text: text.replace("    ", "\t"),
    "blank lines": lambda text: text.replace("\n", "\n\n  \n"),
    "no final newline": str.rstrip,
    "comments": lambda text: "// a {\n" + text.replace("\n", ' // "a" {\n// (%0) = "a.b" }\n'),
    "ids": lambda text: re.sub(r'(= "[\w.]+")', r"\1 [id:12]", text),
    "logs": lambda text: f'I0102 "cfg" {{\n  "a": 1\n}}\n{{}}\n(warning)\n{text}done }} "\n{{\n',
    "log on the first line": lambda text: f"INFO program: {text}",
    "loose spacing": lambda text: text.replace(") = ", ")  =  ").replace(",name:", ", name : "),
}


@pytest.mark.parametrize("change", VARIANTS.values(), ids=VARIANTS)
def test_harmless_changes_read_the_same(change):
    assert reread(change(PROGRAM)) == PROGRAM


@pytest.mark.parametrize(
    ("dist", "layout"),
    [
        ("dims_mappings:[1,-1], partial(0,AVG)", "P(avg), S[0]"),
        ("dims_mappings:[1,-1], placements:[Shard(dim=0), Shard(dim=0)]", "S[0], S[0]"),
        ("dims_mappings:[-1,0], placements:[Shard(dim=0), Replicate()]", "S[0], R"),
        ("dims_mappings:[-1,-1], partial(1,MIN),partial(0,PRODUCT)", "P(prod), P(min)"),
        (
            "dims_mappings:[1,-1], placements:[Shard(dim=0, shard_order=1), Shard(dim=0, shard_order=0)]",
            "S[0]@1, S[0]@0",
        ),
    ],
)
def test_each_spelling_of_a_layout_is_understood_and_kept(dist, layout):
    text = one_op(f"a:{GRID},{dist}", f"pd_dist.tensor<4x4xf32, {GRID},{dist}>")
    op = first_op(text)
    found = describe(op.results[0].type)[1]
    assert str(found) == str(value_of(op.attributes["a"])) == layout
    assert op.results[0].type == tensor_type((4, 4), "float32", found)
    assert reread(text) == distir.to_pir(through_mlir(distir.parse(text))) == text


def test_null_entries_keep_their_spelling():
    text = one_op(f"op_dist_attr:{{{ON},operand(0):{{<#AttrNull>}},chunk_id:-1}}")
    assert reread(text) == distir.to_pir(through_mlir(distir.parse(text))) == text


def test_strings_may_span_lines_and_end_in_a_backslash():
    text = program(
        '() = "a.b" () {a:"two\n  }\nlines",b:"ends with \\",c:["\\","x"],d:"\\"} : () -> ',
        '() = "a.c" () {} : () -> ',
    )
    first, second = distir.parse(text).ops
    assert list(map(value_of, first.attributes.values())) == [
        "two\n  }\nlines",
        "ends with \\",
        ("\\", "x"),
        "\\",
    ]
    assert locate(second).line == 5
    assert reread(text) == text


numbers = st.integers(-(2**63), 2**64) | st.floats()
scalars = numbers | st.booleans() | st.none() | st.complex_numbers() | st.just(Word("Place(gpu:0)"))
texts = st.text(st.sampled_from('ab ,:"{}[]<>/\né'), max_size=8)


def same(a, b):
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(same, a, b))
    if isinstance(a, complex):
        return same(a.real, b.real) and same(a.imag, b.imag)
    if isinstance(a, float):
        alike = a == b or (math.isnan(a) and math.isnan(b))
        return alike and math.copysign(1, a) == math.copysign(1, b) and not isinstance(b, Rounded)
    return a == b and type(a) is type(b)


@quick
@given(st.recursive(scalars, lambda inner: st.lists(inner, max_size=3).map(tuple), max_leaves=6), texts)
def test_own_values_lose_nothing(value, text):
    module = ModuleOp([create_op("a.b", (), (), {"a": attribute_of(value), "b": attribute_of(text)})])
    for again in distir.parse(distir.to_pir(module)), through_mlir(module):
        found = again.body.block.first_op.attributes
        assert same(value, value_of(found["a"])) and value_of(found["b"]) == text


@pytest.mark.parametrize("number", [1e6, 1e9, 2.0**53 + 2, 1e20, 1.5e300, 2**53 + 1, 5e-324])
def test_exact_large_numbers_do_not_read_back_as_rounded(number):
    text = distir.to_pir(ModuleOp([create_op("a.b", (), (), {"a": attribute_of(number)})]))
    assert same(number, value_of(first_op(text).attributes["a"]))


def test_a_loop_keeps_what_paddle_would_not_print():
    text = program(
        "^kw:",
        f"    %kwarg_unused {{}} : {X}",
        f'(%0, %1) = "a.b" () {{}} : () -> {FLAG}, {X}',
        f'(%2) = "pd_op.while" (cond=%0, inputs=%1) {{note:1}} -> {SPLIT} {{ ',
        f"^%arg_0 {{}} : {SPLIT}",
        f'    () = "cf.yield" (%0, %1) {{}} : ({FLAG}, {X}) -> ',
        "}",
    )
    assert reread(text) == distir.to_pir(through_mlir(distir.parse(text))) == text


def test_other_dialects_pass_through_pir():
    module = parse_mlir('%0 = "a.b"() {v = dense<[1, 2]> : tensor<2xi32>, n = 3 : i32} : () -> memref<2xf32>')
    before, after = module.body.block.first_op, first_op(distir.to_pir(module))
    assert (after.attributes["v"], after.result_types) == (before.attributes["v"], before.result_types)
    assert value_of(after.attributes["n"]) == 3


def test_ops_are_built_as_xdsl_builds_them():
    (source,) = create_op("a.b", (), [tensor_type((2,), "float32")], {}).results
    ours = create_op("a.c", [source, source], [source.type], {"n": attribute_of(1)})
    theirs = type(ours).create(
        operands=[source, source], result_types=[source.type], attributes=ours.attributes
    )
    assert ours.is_structurally_equivalent(theirs) and source.uses.get_length() == 4
    assert all(hasattr(ours, field) for field in vars(theirs)) and isinstance(ours, Operation)
    ours.erase()
    assert {use.operation for use in source.uses} == {theirs}


def test_locations_survive_cloning():
    op = list(distir.parse(PROGRAM, "m.pir").clone().ops)[2]
    assert locate(op) == ("m.pir", 4, 5, LINES[3])


def test_the_collector_is_restored():
    with pytest.raises(FormatError):
        distir.parse("{\n(")
    assert gc.isenabled()


def test_every_cut_is_refused():
    for end in range(0, len(PROGRAM) - 1, 3):
        with pytest.raises(FormatError, match=r"cut short|no pir program") as caught:
            distir.parse(PROGRAM[:end])
        assert caught.value.location


def test_a_lost_first_line_is_refused():
    with pytest.raises(FormatError, match="above the first op"):
        distir.parse(PROGRAM[2:])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (one_op("a:" + "[" * 5000 + "]" * 5000), "nest at most"),
        (one_op(type="vec[" * 5000 + "]" * 5000), "nest at most"),
        (one_op("a:" + "9" * 5000), "5000 digits"),
        (one_op(type=f"tensor<{'1x' * 17}f32>"), "at most 16 dimensions"),
        (one_op("a:{shape:[65536,65536],process_ids:[0]}"), "at most 65536 ranks"),
        (one_op('a:"' + '\\",' * 50000), "expected|never closed"),
        (program(*['() = "a.b" () {} ->  {'] * (MAX_NESTING + 1)), "regions nest at most"),
        (one_op(f"a:{GRID},dims_mappings:[]" + ",partial(0,SUM)" * 500), "500 pending reductions"),
    ],
    ids=range(8),
)
def test_input_past_the_limits_is_refused(text, cause):
    with pytest.raises(FormatError, match=cause) as caught:
        distir.parse(text)
    assert len(str(caught.value)) < 500


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('"' + "a" * 200, "closing string"),
        ('"a.b"() {a = "' + "a" * 200 + "} : () -> ()\n", "closing string"),
        ('"a.b"() {a = ' + "[" * 5000, "nest too deeply"),
        ('"a.b"() ({' * 100, "regions nest at most"),
    ],
    ids=range(4),
)
def test_hostile_mlir_is_refused(text, cause):
    with pytest.raises(FormatError, match=cause):
        parse_mlir(text)


def test_too_many_ops_are_refused(monkeypatch):
    monkeypatch.setattr(pir_parser, "MAX_OPS", 3)
    with pytest.raises(FormatError, match="at most 3 ops"):
        distir.parse(PROGRAM)


WORDS = re.findall(r"\w+|\s+|.", PROGRAM)


@quick
@given(
    st.integers(0, len(WORDS)), st.integers(0, 3), st.lists(st.sampled_from(sorted(set(WORDS))), max_size=2)
)
def test_damaged_text_is_read_or_refused_with_a_location(start, length, inserted):
    try:
        printed = reread("".join([*WORDS[:start], *inserted, *WORDS[start + length :]]))
    except FormatError as error:
        assert error.location
    else:
        assert reread(printed) == printed
