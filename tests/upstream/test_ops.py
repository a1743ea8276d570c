# ruff: noqa: E501
"""Each upstream op against NumPy, with each dimension of its first operand split unevenly or pending."""

import numpy as np
import pytest
from scipy.special import erf
from upstream.pipeline import assert_results, check

import distir
from distir.formats.mlir import parse_mlir

RANDOM = np.random.default_rng(0)
X, Y, W = RANDOM.standard_normal((4, 6)), RANDOM.standard_normal((4, 6)), RANDOM.standard_normal((6, 5))
T, U, V = "tensor<4x6xf64>", "tensor<6x5xf64>", "tensor<4x5xf64>"
IMAGE, FILTER = RANDOM.standard_normal((2, 4, 5, 5)), RANDOM.standard_normal((3, 4, 2, 2))
WINDOWS = np.lib.stride_tricks.sliding_window_view(IMAGE, (2, 2), (2, 3))
SAME = "affine_map<(i, j) -> (i, j)>"
WINDOWED = "{dilations = dense<1> : tensor<2xi64>, strides = dense<1> : tensor<2xi64>}"


def full(type, value="0.0", element="f64"):
    return f"%z = arith.constant {value} : {element}\n%e = tensor.splat %z : {type}\n"


def function(arguments, result, body):
    return f"func.func @main({arguments}) -> {result} {{\n{body}\nfunc.return %r : {result}\n}}"


def of_x(result, body, want, type=T):
    return function(f"%x: {type}", result, body), {"x": X}, want


def of_x_and_y(result, body, want, type=T):
    return function(f"%x: {type}, %y: {type}", result, body), {"x": X, "y": Y}, want


def matmul(element):
    x, w, y = (each.replace("f64", element) for each in (T, U, V))
    body = f"{full(y, '1.0', element)}%r = linalg.matmul ins(%x, %w : {x}, {w}) outs(%e : {y}) -> {y}"
    return function(f"%x: {x}, %w: {w}", y, body)


CASES = {
    "arith": of_x_and_y(T, f"%s = arith.subf %x, %y : {T}\n%r = arith.mulf %s, %x : {T}", (X - Y) * X),
    "math": of_x(T, f"%t = math.tanh %x : {T}\n%r = math.erf %t : {T}", erf(np.tanh(X))),
    "splat constant": of_x(T, f"%c = arith.constant dense<2.5> : {T}\n%r = arith.addf %x, %c : {T}", X + 2.5),
    "large splat constant": (
        function("%x: tensor<9x9xf64>", "tensor<9x9xf64>",
                 "%c = arith.constant dense<2.5> : tensor<9x9xf64>\n%r = arith.mulf %x, %c : tensor<9x9xf64>"),
        {"x": np.arange(-40.0, 41).reshape(9, 9)}, np.arange(-40.0, 41).reshape(9, 9) * 2.5,
    ),
    "dense constant": of_x(T, f"%c = arith.constant dense<{Y.tolist()}> : {T}\n%r = arith.addf %x, %c : {T}", X + Y),
    "matmul": (matmul("f64"), {"x": X, "w": W}, X @ W + 1),
    "batch_matmul": (
        function("%x: tensor<2x2x6xf64>, %w: tensor<2x6x2xf64>", "tensor<2x2x2xf64>", full("tensor<2x2x2xf64>") +
                 "%r = linalg.batch_matmul ins(%x, %w : tensor<2x2x6xf64>, tensor<2x6x2xf64>) "
                 "outs(%e : tensor<2x2x2xf64>) -> tensor<2x2x2xf64>"),
        {"x": X.reshape(2, 2, 6), "w": Y.reshape(2, 6, 2)}, X.reshape(2, 2, 6) @ Y.reshape(2, 6, 2),
    ),
    "convolution": (
        function("%x: tensor<2x4x5x5xf64>, %w: tensor<3x4x2x2xf64>", "tensor<2x3x4x4xf64>",
                 f"{full('tensor<2x3x4x4xf64>')}%r = linalg.conv_2d_nchw_fchw {WINDOWED} ins(%x, %w : "
                 "tensor<2x4x5x5xf64>, tensor<3x4x2x2xf64>) outs(%e : tensor<2x3x4x4xf64>) -> tensor<2x3x4x4xf64>"),
        {"x": IMAGE, "w": FILTER}, np.einsum("nchwij,fcij->nfhw", WINDOWS, FILTER),
    ),
    "pooling": (
        function("%x: tensor<2x4x5x5xf64>", "tensor<2x4x4x4xf64>",
                 f"{full('tensor<2x4x4x4xf64>', '-9.0')}%w = tensor.empty() : tensor<2x2xf64>\n"
                 f"%r = linalg.pooling_nchw_max {WINDOWED} ins(%x, %w : tensor<2x4x5x5xf64>, tensor<2x2xf64>) "
                 "outs(%e : tensor<2x4x4x4xf64>) -> tensor<2x4x4x4xf64>"),
        {"x": IMAGE}, WINDOWS.max((4, 5)),
    ),
    "reduce": of_x("tensor<4xf64>", f"""{full("tensor<4xf64>", "3.0")}
        %r = linalg.reduce ins(%x : {T}) outs(%e : tensor<4xf64>) dimensions = [1] (%a: f64, %b: f64) {{
          %s = arith.addf %a, %b : f64
          linalg.yield %s : f64
        }}""", X.sum(1) + 3),
    "broadcast": of_x("tensor<4x3x6xf64>", f"""%e = tensor.empty() : tensor<4x3x6xf64>
        %r = linalg.broadcast ins(%x : {T}) outs(%e : tensor<4x3x6xf64>) dimensions = [1]""", X[:, None].repeat(3, 1)),
    "transpose": (
        function("%x: tensor<2x3x4xf64>", "tensor<3x4x2xf64>", """%e = tensor.empty() : tensor<3x4x2xf64>
        %r = linalg.transpose ins(%x : tensor<2x3x4xf64>) outs(%e : tensor<3x4x2xf64>) permutation = [1, 2, 0]"""),
        {"x": X.reshape(2, 3, 4)}, X.reshape(2, 3, 4).transpose(1, 2, 0),
    ),
    "index": of_x(T, f"""%zero = arith.constant 0.0 : f64
        %r = linalg.generic {{indexing_maps = [{SAME}], iterator_types = ["parallel", "parallel"]}} outs(%x : {T}) {{
        ^bb0(%a: f64):
          %i = linalg.index 0 : index
          %j = linalg.index 1 : index
          %below = arith.cmpi ule, %j, %i : index
          %s = arith.select %below, %a, %zero : f64
          linalg.yield %s : f64
        }} -> {T}""", np.tril(X)),
    "gather from an outer tensor": (
        function(f"%x: tensor<5xi32>, %table: {T}", "tensor<5x6xf64>", f"""%e = tensor.empty() : tensor<5x6xf64>
        %r = linalg.generic {{indexing_maps = [affine_map<(i, j) -> (i)>, {SAME}],
                              iterator_types = ["parallel", "parallel"]}}
            ins(%x : tensor<5xi32>) outs(%e : tensor<5x6xf64>) {{
        ^bb0(%id: i32, %a: f64):
          %i = arith.index_cast %id : i32 to index
          %j = linalg.index 1 : index
          %s = tensor.extract %table[%i, %j] : {T}
          linalg.yield %s : f64
        }} -> tensor<5x6xf64>"""),
        {"x": np.int32([3, 0, 2, 2, 1]), "table": X}, X[[3, 0, 2, 2, 1]],
    ),
    "argmax": of_x("tensor<4xi64>", f"""{full("tensor<4xf64>", "-9.0")}%n = arith.constant dense<0> : tensor<4xi64>
        %best, %r = linalg.generic {{indexing_maps = [{SAME}, affine_map<(i, j) -> (i)>, affine_map<(i, j) -> (i)>],
                                     iterator_types = ["parallel", "reduction"]}}
            ins(%x : {T}) outs(%e, %n : tensor<4xf64>, tensor<4xi64>) {{
        ^bb0(%a: f64, %most: f64, %at: i64):
          %j = linalg.index 1 : index
          %here = arith.index_cast %j : index to i64
          %wins = arith.cmpf ogt, %a, %most : f64
          %s = arith.select %wins, %a, %most : f64
          %t = arith.select %wins, %here, %at : i64
          linalg.yield %s, %t : f64, i64
        }} -> (tensor<4xf64>, tensor<4xi64>)""", X.argmax(1)),
    "collapse_shape": of_x(
        "tensor<24xf64>", f"%r = tensor.collapse_shape %x [[0, 1]] : {T} into tensor<24xf64>", X.ravel()
    ),
    "expand_shape": of_x(
        "tensor<4x3x2xf64>",
        f"%r = tensor.expand_shape %x [[0], [1, 2]] output_shape [4, 3, 2] : {T} into tensor<4x3x2xf64>",
        X.reshape(4, 3, 2),
    ),
    "reshape": of_x("tensor<4x3x2xf64>", f"""%s = arith.constant dense<[4, 3, 2]> : tensor<3xindex>
        %r = tensor.reshape %x(%s) : ({T}, tensor<3xindex>) -> tensor<4x3x2xf64>""", X.reshape(4, 3, 2)),
    "extract_slice": of_x(
        "tensor<4x2xf64>", f"%r = tensor.extract_slice %x[0, 1] [4, 2] [1, 3] : {T} to tensor<4x2xf64>", X[:, 1::3]
    ),
    "extract_slice of fewer dimensions": of_x("tensor<6xf64>", f"""%i = arith.constant 2 : index
        %r = tensor.extract_slice %x[%i, 0] [1, 6] [1, 1] : {T} to tensor<6xf64>""", X[2]),
    "insert_slice": of_x("tensor<4x9xf64>", f"""{full("tensor<4x9xf64>", "7.0")}
        %r = tensor.insert_slice %x into %e[0, 2] [4, 6] [1, 1] : {T} into tensor<4x9xf64>""",
        np.pad(X, ((0, 0), (2, 1)), constant_values=7)),
    "concat": of_x_and_y(
        "tensor<4x12xf64>", f"%r = tensor.concat dim(1) %x, %y : ({T}, {T}) -> tensor<4x12xf64>", np.hstack([X, Y])
    ),
    "pad": of_x("tensor<4x9xf64>", f"""%z = arith.constant 7.0 : f64
        %r = tensor.pad %x low[0, 2] high[0, 1] {{
        ^bb0(%i: index, %j: index):
          tensor.yield %z : f64
        }} : {T} to tensor<4x9xf64>""", np.pad(X, ((0, 0), (2, 1)), constant_values=7)),
    "insert": of_x(T, f"""%i = arith.constant 1 : index\n%j = arith.constant 3 : index
        %s = tensor.extract %x[%j, %i] : {T}
        %r = tensor.insert %s into %x[%i, %j] : {T}""", np.where(np.arange(24).reshape(4, 6) == 9, X[3, 1], X)),
    "dynamic sizes": of_x_and_y("tensor<?x6xf64>", """%i = arith.constant 0 : index
        %n = tensor.dim %x, %i : tensor<?x6xf64>
        %e = tensor.empty(%n) : tensor<?x6xf64>
        %r = linalg.mul ins(%x, %y : tensor<?x6xf64>, tensor<?x6xf64>) outs(%e : tensor<?x6xf64>) -> tensor<?x6xf64>
        """, X * Y, "tensor<?x6xf64>"),
    "a loop over rows": of_x(T, f"""%c0 = arith.constant 0 : index\n%c1 = arith.constant 1 : index
        %c4 = arith.constant 4 : index
        %r = scf.for %i = %c0 to %c4 step %c1 iter_args(%all = %x) -> ({T}) {{
          %row = tensor.extract_slice %all[%i, 0] [1, 6] [1, 1] : {T} to tensor<1x6xf64>
          %grown = math.exp %row : tensor<1x6xf64>
          %next = tensor.insert_slice %grown into %all[%i, 0] [1, 6] [1, 1] : tensor<1x6xf64> into {T}
          scf.yield %next : {T}
        }}""", np.exp(X)),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_every_layout_gives_numpys_result(name):
    text, inputs, want = CASES[name]
    assert_results(distir.run(parse_mlir(text), inputs), [want], 1e-9)
    for placement in ["P", *(f"S[{dim}]" for dim in range(min(inputs["x"].ndim, 3)))]:
        mesh = [0, 1] if "shape" in name and placement == "S[0]" else [2, 0, 1]
        assert not check(text, inputs, [want], mesh, {"x": placement}).report.fallbacks


def test_a_loop_whose_step_is_zero_is_refused():
    text, inputs, _ = CASES["a loop over rows"]
    with pytest.raises(distir.DistirError, match=r"the step of scf\.for must be positive, not 0"):
        distir.run(parse_mlir(text.replace("step %c1", "step %c0")), inputs)


@pytest.mark.parametrize(
    "name", ["arith", "matmul", "convolution", "reduce", "concat", "pad", "collapse_shape"]
)
def test_a_split_of_the_rows_moves_nothing(name):
    text, inputs, want = CASES[name]
    assert check(text, inputs, [want], [0, 1], {"x": "S[0]"}, {}).report.collectives == 0


@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("R", "S[0]"),
        ("R", "P"),
        ("R", "P(max)"),
        ("R", "P(prod)"),
        ("S[1]", "P"),
        ("P", "P(avg)"),
        ("S[0]", "S[1]"),
    ],
)
@pytest.mark.parametrize("type", [T, "tensor<?x6xf64>"])
def test_the_local_half_of_a_reshard_is_upstream_ops(type, source, target):
    text, inputs, want = of_x(type, f"%r = arith.negf %x : {type}", -X, type)
    check(text, inputs, [want], [2, 0, 1], {"x": source, "result0": target})


def test_float16_terms_are_computed_in_float32():
    """Each rank's term is ±131072, which float16 cannot hold."""
    x, w = np.full((4, 6), 256.0), np.outer([256, 256, 0, 0, -256, -256], np.ones(5))
    plan = check(matmul("f16"), {"x": x, "w": w}, [np.ones((4, 5))], [0, 1], {"x": "S[1]", "w": "S[0]"}, {})
    assert plan.report.collectives == 1


def test_a_product_of_narrow_inputs_sums_in_its_results_type():
    x, w, y = "tensor<4x6xbf16>", "tensor<6x5xbf16>", "tensor<4x5xf32>"
    body = f"{full(y, '0.0', 'f32')}%r = linalg.matmul ins(%x, %w : {x}, {w}) outs(%e : {y}) -> {y}"
    inputs = {"x": np.round(X * 30), "w": np.round(W * 30)}
    check(function(f"%x: {x}, %w: {w}", y, body), inputs, [inputs["x"] @ inputs["w"]], [0, 1], {"x": "S[1]"})


def test_sizes_that_must_be_equal_are_checked_by_an_assertion():
    type = "tensor<?x6xf64>"
    text, _, _ = of_x_and_y(type, f"%r = arith.addf %x, %y : {type}", None, type)
    plan = distir.partition(distir.annotate(parse_mlir(text), [0, 1], {"x": "S[0]", "y": "S[0]"}))
    assert "cf.assert" in plan.text(0)
    with pytest.raises(distir.DistirError, match="differ in size"):
        distir.run(plan, {"x": X, "y": Y[:1]})


BYTES = np.int8([-128, -7, -1, 0, 5, 127]), np.int8([3, 2, 3, 5, -2, 7])


@pytest.mark.parametrize(
    ("op", "want"),
    [
        ("addi", [-125, -5, 2, 5, 3, -122]),
        ("divsi", [-42, -3, 0, 0, -2, 18]),
        ("floordivsi", [-43, -4, -1, 0, -3, 18]),
        ("ceildivsi", [-42, -3, 0, 0, -2, 19]),
        ("remsi", [-2, -1, -1, 0, 1, 1]),
        ("divui", [42, 124, 85, 0, 0, 18]),
        ("remui", [2, 1, 0, 0, 5, 1]),
        ("maxui", [-128, -7, -1, 5, -2, 127]),
    ],
)
def test_integers_are_signed_or_not_as_the_op_says(op, want):
    text = function(
        "%x: tensor<6xi8>, %y: tensor<6xi8>", "tensor<6xi8>", f"%r = arith.{op} %x, %y : tensor<6xi8>"
    )
    assert distir.run(parse_mlir(text), dict(zip("xy", BYTES)))["result0"].tolist() == want


@pytest.mark.parametrize(
    ("predicate", "want"),
    [("oeq", "0100"), ("one", "1010"), ("olt", "1000"), ("oge", "0110"), ("ord", "1110"), ("ueq", "0101"),
     ("une", "1011"), ("ugt", "0011"), ("ule", "1101"), ("uno", "0001"), ("true", "1111"), ("false", "0000")],
)  # fmt: skip
def test_comparisons_treat_nan_as_their_predicate_says(predicate, want):
    module = parse_mlir(function("%x: f32, %y: f32", "i1", f"%r = arith.cmpf {predicate}, %x, %y : f32"))
    got = [distir.run(module, {"x": np.float32(x), "y": np.float32(1)})["result0"] for x in (0, 1, 2, np.nan)]
    assert "".join(str(int(each)) for each in got) == want
