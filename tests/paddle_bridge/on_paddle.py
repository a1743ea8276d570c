"""Runs a plan's Paddle programs on Paddle's Executor, and only their collectives in the simulator."""

from dataclasses import replace
from functools import partial
from itertools import groupby

from distir.formats.paddle.rank_programs import read_back
from distir.graph.nodes import DATA, FETCH, INPUT_NAMES, OUTPUT_NAMES, Block, Node, leaves, uses
from distir.paddle.export import PaddlePlan
from distir.paddle.json_writer import to_json
from distir.runtime.paddle.executor import run_program, verify
from distir.runtime.program import Program


def stays(node):
    names = [each.name for each in Block([node]).walk()]
    return node.name in INPUT_NAMES | OUTPUT_NAMES or any(
        name.startswith(("comm.", "prim.")) for name in names
    )


def kernel(document, dtypes, *arrays):
    return run_program(document, arrays, dtypes)


def segmented(block):
    nodes = []
    for is_own, run in ((key, list(run)) for key, run in groupby(block.nodes, stays)):
        if is_own:
            nodes += [replace(node, blocks=list(map(segmented, node.blocks))) for node in run]
            continue
        inside = Block(run)
        made = {value for node in inside.walk() for value in leaves(node.results)}
        made.update(arg for node in inside.walk() for inner in node.blocks for arg in inner.args)
        later = {*block.yields, *(value for node in block.nodes if node not in run for value in uses(node))}
        inputs = list({value: None for node in run for value in uses(node) if value not in made})
        outputs = [value for node in run for value in leaves(node.results) if value in later]
        ports = [Node(DATA, [], [value], {"name": f"in{at}"}) for at, value in enumerate(inputs)]
        ends = [Node(FETCH, [value], [], {"name": f"out{at}"}) for at, value in enumerate(outputs)]
        verify(document := to_json(Block([*ports, *run, *ends]), ()))
        call = partial(kernel, document, [value.dtype for value in outputs])
        nodes += [Node("paddle.segment", inputs, outputs, {"kernel": call})] if outputs else []
    return replace(block, nodes=nodes)


def on_paddle(plan):
    prepared = PaddlePlan(plan, "gpu")
    return Program(plan.manifest, lambda rank: segmented(read_back(prepared.graph(rank), prepared.groups)))
