"""Boxed programs with loops over micro-batches and async steps, built by hand."""

from dataclasses import replace

import numpy as np
from distir.passes.box import box
from distir.passes.lower.rank import meshes_of, ranks_of
from distir.passes.plan.templates import Templates
from distir.passes.verify import verify_layouts
from runtime.programs import numbers

from distir import CostModel, Mesh, Tensor, parse_layout
from distir.convert.legalize import legalize
from distir.graph.nodes import DATA, RESHARD, SHADOW_OUTPUT, STEP, WAIT, Block, Node, Value, leaves, port
from distir.graph.phases import Phase, closed
from distir.ops.builder import NodeBuilder
from distir.planning.step import LOCAL_KINDS
from distir.runtime.manifest import Manifest, Port

FIRST, SECOND = Mesh([0, 1]), Mesh([2, 3])


class Boxed:
    """A boxed block as something that can be run, or written to a folder."""

    syntax = "pir"

    def __init__(self, block):
        verify_layouts(block)
        self.source, self._templates = block, Templates(block)
        inputs, outputs = (
            {name: Port(port(node).tensor, port(node).layout) for name, node in ports.items()}
            for ports in (block.inputs(), block.outputs())
        )
        self.manifest = Manifest(ranks_of(meshes_of(block)), inputs, outputs)

    def graph(self, rank):
        return legalize(self._templates.of(rank).graph(rank), "paddle")

    def text(self, rank):
        return self._templates.of(rank).pir_text(rank)


class Writer:
    """Appends ops whose layouts are given, to the last task of the last phase."""

    def __init__(self):
        self.phases = [Phase([[]])]

    def add(self, name, operands, results, /, **attrs):
        self.phases[-1].tasks[-1].append(Node(name, operands, results, attrs))
        return results[0] if results else None

    def input(self, name, shape, mesh, layout):
        return self.add(DATA, [], [Value(Tensor(shape), parse_layout(layout, mesh, len(shape)))], name=name)

    def op(self, name, layout, *operands, **attrs):
        tensor = NodeBuilder().op(name, *operands, **attrs).tensor
        layout = parse_layout(layout, operands[0].layout.mesh, tensor.ndim)
        return self.add(name, operands, [Value(tensor, layout)], **attrs)

    def matmul(self, layout, x, y, transposed=""):
        attrs = {"transpose_x": transposed == "x", "transpose_y": transposed == "y"}
        return self.op("pd_op.matmul", layout, x, y, **attrs)

    def start(self, kind, value, mesh, layout):
        result = Value(value.tensor, parse_layout(layout, mesh, value.ndim))
        return self.add(STEP, [value], [result], kind=kind, **{"async": True})

    def wait(self, value):
        return self.add(WAIT, [value], [replace(value)])

    def output(self, name, value):
        self.add(SHADOW_OUTPUT, [value], [], output_name=name)

    def task(self):
        self.phases[-1].tasks.append([])

    def block(self):
        return closed(Block(), self.phases)


def one_f_one_b(trips):
    """Tasks 0 and 3 are the first stage's forward and backward passes; 1 and 2 are the second's."""
    return [0, *([0, 1, 2, 3] * (trips - 1)), 1, 2, 3]


def pipeline(batch, trips, order, width=3):
    """The gradients of |tanh(x w1) w2|² / 2, on two stages of two ranks. A static batch is split."""
    b, is_static = Writer(), batch > 0
    rows, terms, kind = ("S[0]", "P", "send") if is_static else ("R", "R", "exchange")
    x, w1 = b.input("x", (batch, 4), FIRST, rows), b.input("w1", (4, width), FIRST, "R")
    w2 = b.input("w2", (width, 2), SECOND, "R")
    cut = {"dim": 0, "rows": batch, "of": trips, "first": 0}

    b.phases.append(Phase([[]], trips, order))
    x = b.op("prim.micro_batch", rows, x, **cut)
    h = b.op("pd_op.tanh", rows, b.matmul(rows, x, w1))
    going = b.start(kind, h, SECOND, rows)
    b.task()
    y = b.matmul(rows, arrived := b.wait(going), w2)
    whole = b.op("prim.collect", rows, y, **cut)
    b.task()
    coming = b.start(kind, b.matmul(rows, y, w2, "y"), FIRST, rows)
    dw2 = b.op("prim.accumulate", terms, b.matmul(terms, arrived, y, "x"), reduce="sum")
    b.task()
    inner = b.op("pd_op.tanh_grad", rows, h, b.wait(coming))
    dw1 = b.op("prim.accumulate", terms, b.matmul(terms, x, inner, "x"), reduce="sum")

    b.phases.append(Phase([[]]))
    for name, total in ("dw2", dw2), ("dw1", dw1):
        b.output(name, b.wait(b.start("all_reduce", total, total.layout.mesh, "R")) if is_static else total)
    b.output("y", whole)
    return b.block()


def pipeline_inputs(batch, width=3):
    return {"x": numbers(batch, 4), "w1": numbers(4, width, seed=1), "w2": numbers(width, 2, seed=2)}


def pipeline_outputs(x, w1, w2):
    y = (h := np.tanh(x @ w1)) @ w2
    return {"y": y, "dw2": h.T @ y, "dw1": x.T @ (y @ w2.T * (1 - h * h))}


def resharded(tensor, source, target, copies=2):
    """So many inputs, each taken from one layout to another by blocking steps."""
    nodes = []
    for at in range(copies):
        x, y = Value(tensor, source), Value(tensor, target)
        nodes += [Node(DATA, [], [x], {"name": f"x{at}"}), Node(RESHARD, [x], [y], {})]
        nodes.append(Node(SHADOW_OUTPUT, [y], [], {"output_name": f"y{at}"}))
    return box(Block(nodes), CostModel())


def overlapped(block):
    """Every step that communicates is async, and is waited for as late as can be, the latest first."""
    nodes, flying = [], {}
    outputs = [node for node in block.nodes if node.name == SHADOW_OUTPUT]
    for node in [node for node in block.nodes if node not in outputs] + outputs[::-1]:
        nodes += [Node(WAIT, [flying.pop(v)], [v], {}) for v in leaves(node.operands) if v in flying]
        if node.name == STEP and node.attrs["kind"] not in LOCAL_KINDS:
            flying[node.results[0]] = started = replace(node.results[0])
            node = replace(node, results=[started], attrs={**node.attrs, "async": True})
        nodes.append(node)
    return Block(nodes)
