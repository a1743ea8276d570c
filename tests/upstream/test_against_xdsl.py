"""Random functions of `linalg`, `scf` and calls, whose oracle is xDSL's own interpreter."""

import random

import numpy as np
import pytest
from upstream.pipeline import EAGER, assert_results, check
from xdsl.dialects.builtin import FloatAttr, f64
from xdsl.interpreter import Interpreter
from xdsl.interpreters import arith, func, linalg, math, scf, tensor
from xdsl.interpreters.shaped_array import ShapedArray
from xdsl.interpreters.utils.ptr import TypedPtr

import distir
from distir.formats.mlir import parse_mlir

FUNCTIONS = (
    arith.ArithFunctions,
    func.FuncFunctions,
    linalg.LinalgFunctions,
    math.MathFunctions,
    scf.ScfFunctions,
    tensor.TensorFunctions,
)
MESHES = [[0, 1], [2, 0, 1], [[0, 1], [2, 3]]]


def interpret(text, inputs):
    interpreter = Interpreter(parse_mlir(text))
    for functions in FUNCTIONS:
        interpreter.register_implementations(functions())
    arguments = tuple(
        ShapedArray(TypedPtr.new_float64(x.ravel().tolist()), list(x.shape))
        if x.ndim
        else FloatAttr(float(x), f64)
        for x in inputs.values()
    )
    return [
        np.reshape(result.data, result.shape) if isinstance(result, ShapedArray) else result.value.data
        for result in interpreter.call_op("main", arguments)
    ]


def typed(shape):
    return f"tensor<{''.join(f'{n}x' for n in shape)}f64>"


class RandomFunction:
    """A value is a name and a shape. `lines` is the block that is being written."""

    def __init__(self, seed):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.inputs, self.callees, self.lines, self.count = {"gain": np.array(0.75)}, [], [], 0
        self.scalars = ["%gain", self.op("arith.constant -0.5 : f64")]
        self.values = [self.input([self.size() for _ in range(self.random.randint(1, 3))])]
        self.grow(self.random.randint(2, 6), 0)
        results = [self.values[-1], self.random.choice(self.values)]
        names = ", ".join([*(name for name, _ in results), self.scalars[-1]])
        types = ", ".join([*(typed(shape) for _, shape in results), "f64"])
        arguments = ", ".join(
            f"%{name}: {typed(x.shape) if x.ndim else 'f64'}" for name, x in self.inputs.items()
        )
        main = [
            f"func.func @main({arguments}) -> ({types}) {{",
            *self.lines,
            f"func.return {names} : {types}",
            "}",
        ]
        self.text = "\n".join([*self.callees, *main])

    def size(self):
        return self.random.choice([1, 2, 3, 4, 5])

    def name(self):
        self.count += 1
        return f"%v{self.count}"

    def op(self, text):
        self.lines.append(f"{(name := self.name())} = {text}")
        return name

    def input(self, shape):
        self.inputs[name := f"x_{len(self.inputs)}"] = self.numbers.standard_normal(shape)
        return f"%{name}", tuple(shape)

    def empty(self, shape):
        return self.op(f"tensor.empty() : {typed(shape)}"), shape

    def filled(self, shape):
        out, scalar = self.empty(shape)[0], self.random.choice(self.scalars)
        return self.op(
            f"linalg.fill ins({scalar} : f64) outs({out} : {typed(shape)}) -> {typed(shape)}"
        ), shape

    def named(self, name, ins, out, suffix=None):
        given = f"{', '.join(x for x, _ in ins)} : {', '.join(typed(shape) for _, shape in ins)}"
        suffix = suffix or f"-> {typed(out[1])}"
        return self.op(f"linalg.{name} ins({given}) outs({out[0]} : {typed(out[1])}) {suffix}"), out[1]

    def generic(self, ins, out, maps, loops, body):
        every = [f"d{loop}" for loop in range(loops)]
        indexing = ", ".join(f"affine_map<({', '.join(every)}) -> ({', '.join(each)})>" for each in maps)
        iterators = ", ".join('"parallel"' if loop in maps[-1] else '"reduction"' for loop in every)
        arguments = ", ".join(f"%{name}: f64" for name in [*"ab"[: len(ins)], "out"])
        region = f"{{\n^bb0({arguments}):\n{body}\nlinalg.yield %r : f64\n}} -> {typed(out[1])}"
        head = f"generic {{indexing_maps = [{indexing}], iterator_types = [{iterators}]}}"
        return self.named(head, ins, out, region)

    def grow(self, count, depth):
        for _ in range(count):
            x = self.random.choice(self.values[-2:])
            moves = [
                self.pointwise,
                self.add,
                self.contract,
                self.contract,
                self.reduce,
                self.transpose,
                self.call,
            ]
            moves += [self.branch, self.loop] * (depth < 2 and self.random.random() < 0.6)
            move = self.random.choice(moves)
            self.values.append(move(x, depth) if move in (self.branch, self.loop) else move(x))

    def pointwise(self, x):
        """With an operand that broadcasts, and a scalar from outside the body."""
        loops = [f"d{dim}" for dim in range(len(x[1]))]
        dims = self.random.sample(range(len(loops)), self.random.randint(1, len(loops)))
        other, name = (
            self.input([x[1][dim] for dim in dims]),
            self.random.choice(["addf", "subf", "mulf", "maximumf"]),
        )
        body = f"%t = arith.{name} %a, %b : f64\n%r = arith.mulf %t, {self.random.choice(self.scalars)} : f64"
        out = self.random.choice([self.empty(x[1]), x])
        return self.generic([x, other], out, [loops, [loops[dim] for dim in dims], loops], len(loops), body)

    def add(self, x):
        other = self.random.choice([value for value in self.values if value[1] == x[1]])
        return self.named(self.random.choice(["add", "mul"]), [x, other], self.empty(x[1]))

    def contract(self, x):
        shape = (*x[1][:-1], self.size())
        ins, out = (
            [x, self.input([x[1][-1], shape[-1]])],
            self.random.choice([self.filled, self.input])(shape),
        )
        if len(shape) == 2:
            return self.named("matmul", ins, out)
        *rows, k, j = [f"d{dim}" for dim in range(len(shape) + 1)]
        body = "%t = arith.mulf %a, %b : f64\n%r = arith.addf %out, %t : f64"
        return self.generic(ins, out, [[*rows, k], [k, j], [*rows, j]], len(shape) + 1, body)

    def reduce(self, x):
        """By a sum, a maximum or a product, which may split, or in an order that matters, which may not."""
        gone, loops = self.random.randrange(len(x[1])), [f"d{dim}" for dim in range(len(x[1]))]
        name = self.random.choice(["addf", "addf", "maximumf", "minimumf", "mulf", "subf"])
        body = f"%r = arith.{name} %a, %out : f64"
        kept = ["0" if dim == gone else loop for dim, loop in enumerate(loops)]
        out = self.filled(tuple(1 if dim == gone else n for dim, n in enumerate(x[1])))
        return self.generic([x], out, [loops, kept], len(loops), body)

    def transpose(self, x):
        if len(x[1]) != 2:  # all that the interpreter takes
            return self.add(x)
        return self.named("transpose", [x], self.empty(x[1][::-1]), "permutation = [1, 0]")

    def call(self, x):
        outside, self.lines, type = self.lines, [], typed(x[1])
        result = self.named("mul", [("%y", x[1])] * 2, self.empty(x[1]))[0]
        name = f"@square{len(self.callees)}"
        self.callees.append(
            "\n".join(
                [
                    f"func.func private {name}(%y: {type}) -> {type} {{",
                    *self.lines,
                    f"func.return {result} : {type}",
                    "}",
                ]
            )
        )
        self.lines = outside
        return self.op(f"func.call {name}({x[0]}) : ({type}) -> {type}"), x[1]

    def element(self, x):
        indices = [self.op(f"arith.constant {self.random.randrange(n)} : index") for n in x[1]]
        return self.op(f"tensor.extract {x[0]}[{', '.join(indices)}] : {typed(x[1])}")

    def block(self, x, scalar, depth):
        """The text of a block that yields a tensor like `x` and a scalar."""
        outside = self.lines, self.values, self.scalars
        self.lines, self.values, self.scalars = [], [*self.values, x], [*self.scalars, scalar]
        self.grow(self.random.randint(1, 2), depth + 1)
        self.scalars.append(self.op(f"arith.maximumf {self.element(self.values[-1])}, {scalar} : f64"))
        text = "\n".join([*self.lines_after(self.pointwise(x))])
        self.lines, self.values, self.scalars = outside
        return f"{{\n{text}\n}}"

    def lines_after(self, x):
        return [*self.lines, f"scf.yield {x[0]}, {self.scalars[-1]} : {typed(x[1])}, f64"]

    def results(self, text, shape):
        tensor, scalar = self.name(), self.name()
        self.lines.append(f"{tensor}, {scalar} = {text}")
        self.scalars.append(scalar)
        return tensor, shape

    def branch(self, x, depth):
        threshold = self.op("arith.constant 0.137 : f64")
        condition = self.op(f"arith.cmpf ogt, {self.element(x)}, {threshold} : f64")
        then, otherwise = (self.block(x, "%gain", depth) for _ in range(2))
        return self.results(f"scf.if {condition} -> ({typed(x[1])}, f64) {then} else {otherwise}", x[1])

    def loop(self, x, depth):
        start, stop, step = (
            self.op(f"arith.constant {n} : index") for n in (1, self.random.randint(1, 5), 2)
        )
        counter, carried, scalar = self.name(), self.name(), self.name()
        carrying = f"iter_args({carried} = {x[0]}, {scalar} = %gain)"
        head = f"scf.for {counter} = {start} to {stop} step {step} {carrying}"
        return self.results(
            f"{head} -> ({typed(x[1])}, f64) {self.block((carried, x[1]), scalar, depth)}", x[1]
        )

    def placements(self, meshes):
        """Layouts for some tensor inputs, each on one of the meshes."""
        chosen = {}
        for name, x in self.inputs.items():
            if x.ndim and (not chosen or self.random.random() < 0.5):
                mesh, words = (
                    self.random.choice(meshes),
                    ["R", "P", *[f"S[{dim}]" for dim in range(x.ndim)] * 2],
                )
                chosen[name] = distir.parse_layout(
                    [self.random.choice(words) for _ in mesh.shape], mesh, x.ndim
                )
        return chosen


def check_seed(seed):
    function = RandomFunction(seed)
    want = interpret(function.text, function.inputs)
    assert_results(distir.run(parse_mlir(function.text), function.inputs), want, 1e-9)
    meshes = [distir.Mesh(MESHES[seed % 3]), *[distir.Mesh([4, 1])] * (seed % 4 == 0)]
    costs = EAGER if seed % 2 else {}
    plan = check(function.text, function.inputs, want, meshes[0], function.placements(meshes), costs, 1e-7)
    assert not plan.report.fallbacks


@pytest.mark.parametrize("seed", range(24))
def test_the_ranks_compute_what_xdsl_does(seed):
    check_seed(seed)
