"""States a program as a search problem, and writes the program that a solution describes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from itertools import chain
from typing import NamedTuple

from distir.errors import CompileError
from distir.graph.control_flow import LOOPS, Carried, ControlFlow
from distir.graph.nodes import (
    ACCUMULATE,
    COLLECT,
    FETCH,
    FROM_LOCAL,
    INPUT_NAMES,
    OUTPUT_NAMES,
    RESHARD,
    SCF_FOR,
    SCF_IF,
    SHARD_TENSOR,
    TASK,
    TO_LOCAL,
    VIEWING,
    Block,
    Node,
    Value,
    Word,
    leaves,
    port,
    read_by,
)
from distir.layout import Layout, Mesh
from distir.layout.tensor import NOMINAL_EXTENT
from distir.ops.analysis import ignores_by_products, is_paddle_collective
from distir.ops.rule_helpers import is_bounded
from distir.planning.choices import Bound, Chooser
from distir.planning.factors import Split
from distir.planning.search import Problem

from ..options import Options
from ..signatures import Signature, Signatures
from ..tensor_arrays import Elements, split_arrays
from ..usual_sizes import usual_shapes
from .assign_meshes import MeshAssignment
from .infer_inputs import infer_inputs
from .insert_reshards import Emitter, Policy, expansion_seconds
from .pricing import Pricing
from .variables import Variables
from .widen_sums import widen_sums

ASSUMED_TRIPS = 16
"""How often a loop's body is taken to run."""
KEPT_TYPE_REPEATS = 2**40
"""A change to a kept type is priced as if it ran so often, so the op gives that type if it can."""
INPUT_MEMORY_WEIGHT = 8
"""How much more an input weighs as memory than an intermediate, which is soon freed."""

Action = Callable[["_Writing"], object]


class _Writing(NamedTuple):
    emitter: Emitter
    problem: Problem
    splits: Sequence[Split]

    def layouts(self, variable: int) -> tuple[list[Layout], list[Layout]]:
        return self.problem.choosers[variable].layouts(self.splits[variable])

    def layout(self, variable: int | None) -> Layout | None:
        """The layout of a variable that stands for one tensor; None for a rank's own tensor."""
        return None if variable is None else self.layouts(variable)[0][0]


class ShardingProblem:
    """A program as a search problem. One walk makes both the variables and the actions that emit the ops."""

    def __init__(self, program: Block, options: Options, inputs: Mapping[Value, Layout] = {}) -> None:
        """`inputs` has layouts that count as annotations."""
        self.program, self.cost, self.keep = program, options.cost, options.keep
        self.signatures, self.assignment = Signatures(), MeshAssignment(program)
        self.fallbacks: dict[str, Node] = {}
        self._used = set(read_by(program.nodes))
        self._input_variables: dict[str, int] = {}
        self._state_of = {port(node): name for name, node in program.state().items()}
        self._bounded: set[Value] = set()
        """The results of bounded ops."""
        self._arrays, self._array_variables = split_arrays(program), dict[int, int]()
        self._by_products: dict[Value, Node] = {}
        self._resident = cache(lambda chooser: replace(chooser, is_resident=True))
        self._priced_as = cache(lambda chooser, usual: replace(chooser, usual=usual))
        self._choosers: dict[tuple[object, ...], Chooser] = {}
        bound = {**self._annotations(), **inputs}
        self._input_layouts = (
            bound if options.auto else infer_inputs(program, self.assignment, self.signatures, bound)
        )
        self.pricing = Pricing(program, usual_shapes(program, options.size), bound)
        self.variables = Variables(self.pricing)
        self._actions = self._block(program)
        self.variables.connect()
        self.problem, self.edge_values = self.variables.problem, self.variables.edge_values

    def write(self, splits: Sequence[Split], policy: Policy) -> Block:
        emitter = Emitter(policy, self.signatures, self.assignment.constants | self._by_products)
        writing = _Writing(emitter, self.problem, splits)
        emitter.hubs = {key: writing.layouts(variable)[0][0] for key, variable in self.variables.hubs.items()}
        for action in self._actions:
            action(writing)
        return widen_sums(replace(self.program, nodes=emitter.finish(), mesh=None), policy.strict)

    @cached_property
    def _read(self) -> set[Value]:
        """The values whose elements some op may read."""
        samples = {node.name: node for node in self.program.walk()}.values()
        ignoring = {node.name for node in samples if ignores_by_products(node)}
        if not ignoring:
            return self._used
        return set(read_by(node for node in self.program.walk() if node.name not in ignoring))

    @cached_property
    def _viewed(self) -> set[Value]:
        return {
            value for node in self.program.walk() if node.name in VIEWING for value in leaves(node.operands)
        }

    def _annotations(self) -> dict[Value, Layout]:
        bound: dict[Value, Layout] = {}
        for node in self.program.walk():
            if node.name in INPUT_NAMES or node.name.startswith("dist_op."):
                for value in leaves(node.results):
                    if value.layout:
                        bound[value] = value.layout
            elif node.name in OUTPUT_NAMES and node.name != FETCH and (layout := port(node).layout):
                bound.setdefault(port(node), layout)
        return bound

    def _block(self, block: Block) -> list[Action]:
        return [self._node(node) for node in block.nodes if node in self.assignment.mesh]

    def _node(self, node: Node) -> Action:
        mesh, name = self.assignment.mesh[node], node.name
        if name in INPUT_NAMES:
            return self._input(node, mesh)
        if name == TASK:
            self.variables.repeats = node.attrs["trips"] or 1
            return lambda w: w.emitter.add(node)
        if node.blocks:
            return self._control_flow(node, mesh)
        operands, results = leaves(node.operands), leaves(node.results)
        if node in self.assignment.local_nodes:
            self._want_whole(operands, mesh)
            return lambda w: w.emitter.place(node, mesh, [None] * len(operands), [None] * len(results))
        if name in OUTPUT_NAMES:
            return self._output(node, mesh)
        if name in (RESHARD, SHARD_TENSOR):
            return self._reshard(node, operands, results)
        if name in VIEWING or name == FROM_LOCAL:
            return self._reinterpret(node, mesh)
        if name.startswith(("dist_op.", "comm.")) or is_paddle_collective(node):
            raise CompileError(f"{name} belongs to a program that is already partitioned", node.location)
        if (elements := self._arrays.get(node)) is not None:
            return self._array_access(node, mesh, elements)
        return self._compute(node, mesh, operands, results)

    def _array_access(self, node: Node, mesh: Mesh, elements: Elements) -> Action:
        """One variable lays out all the elements of an array. The array itself, and indices, are whole."""
        stored, loaded, factors = elements
        if id(elements) not in self._array_variables:
            tensors = [value.tensor for value in stored + loaded]
            self._array_variables[id(elements)] = self.variables.add(
                Chooser(factors, mesh, tensors), stored, []
            )
        variable, operands, results = (
            self._array_variables[id(elements)],
            leaves(node.operands),
            leaves(node.results),
        )
        self._want_whole([value for value in operands if value not in stored], mesh)
        for value in results:
            if value in loaded:
                self.variables.give(variable, value, loaded.index(value))
            else:
                self.variables.add(self.variables.whole(value, mesh), [], [value])

        def emit(w: _Writing) -> None:
            chosen = dict(zip(stored + loaded, chain(*w.layouts(variable))))
            needs, gives = (
                [chosen.get(v) or Layout.replicated(mesh, v.ndim) for v in side]
                for side in (operands, results)
            )
            w.emitter.place(node, mesh, needs, gives)

        return emit

    def _want_whole(self, values: Sequence[Value], mesh: Mesh) -> None:
        for value in values:
            if value not in self.assignment.local:
                self.variables.add(self.variables.whole(value, mesh), [value], [])

    def _input(self, node: Node, mesh: Mesh) -> Action:
        if layout := self._input_layouts.get(value := port(node)):
            chooser = self.variables.fixed(layout)
        else:
            chooser = self._resident(self.variables.free(value, mesh, False, INPUT_MEMORY_WEIGHT))
        variable = self.variables.add(chooser, (), [value])
        self._input_variables[node.attrs[INPUT_NAMES[node.name]]] = variable
        return lambda w: w.emitter.like(node, [], [w.emitter.define(value, w.layout(variable))], mesh)

    def _output(self, node: Node, mesh: Mesh) -> Action:
        value, results = port(node), leaves(node.results)
        layout = results[0].layout or Layout.replicated(mesh, value.ndim) if results else value.layout
        if value in self._state_of and (layout is None or "state" in node.attrs):
            # What an in-place op leaves lies as its input did, so a step can run again on it.
            variable = self._input_variables[
                node.attrs["output_name"] if "state" in node.attrs else self._state_of[value]
            ]
            self.variables.feed(value, variable)
        else:
            variable = self.variables.add(
                self.variables.fixed(layout) if layout else self.variables.free(value, mesh, False),
                [value],
                [],
            )
        for result in results:
            self.variables.give(variable, result)

        def emit(w: _Writing) -> None:
            (final,) = w.layouts(variable)[0]
            w.emitter.place(node, final.mesh, [final], [final])

        return emit

    def _reshard(self, node: Node, operands: list[Value], results: list[Value]) -> Action:
        if not results:  # Paddle reshards omitted values too
            return lambda _: None
        (source,), (result,), layout = operands, results, _declared(node, results[0])
        if source in self._bounded:
            self._bounded.add(result)
        # Ranks that will see the terms of a new sum must get the first rank's value and zeros, and no others.
        shows_terms = (
            layout.pending and result in self._viewed and not (source.layout and source.layout.pending)
        )
        if shows_terms:
            layout = Layout(layout.mesh, layout.dims)
        self.variables.add(self.variables.fixed(layout), operands, results, written=node.name == RESHARD)

        def emit(w: _Writing) -> None:
            w.emitter.alias(result, source, layout, node, only=bool(shows_terms))
            if result not in self._used:
                w.emitter.pin(source, layout, node)

        return emit

    def _reinterpret(self, node: Node, mesh: Mesh) -> Action:
        operands, results = leaves(node.operands), leaves(node.results)
        needs = [None if node.name == FROM_LOCAL else _declared(node, value) for value in operands]
        gives = [None if node.name == TO_LOCAL else _declared(node, value) for value in results]
        if node.name == FROM_LOCAL:
            self._want_whole(operands, mesh)
        chooser = Bound(leaves(needs), leaves(gives))
        self.variables.add(chooser, operands if any(needs) else [], results if any(gives) else [])
        return lambda w: w.emitter.place(node, mesh, needs, gives)

    def _compute(self, node: Node, mesh: Mesh, operands: list[Value], results: list[Value]) -> Action:
        signature, used = self._signature(node, mesh, results), list(map(self._used.__contains__, results))
        if signature.factors.expanded and not any(used):
            used = [True] * len(used)
        chooser = self._chooser(signature, used)
        if signature.rule and (usual := self.pricing.nodes.get(node)):
            chooser = self._priced_as(chooser, self._chooser(self.signatures.of(usual, signature.mesh), used))
        if node.name == ACCUMULATE:
            chooser = self._resident(chooser)
        variable = self.variables.add(chooser, operands, results)
        if node.name in (ACCUMULATE, COLLECT):  # what the trips leave is resharded once
            self.variables.count(results[0], 1)
        for at in signature.factors.by_products:  # no kernel reads it, so another mesh makes zeros of its own
            del self.variables.sources[results[at]]
            self._by_products[results[at]] = _zeros_for(results[at])

        def emit(w: _Writing) -> None:
            w.emitter.split(node, signature, w.splits[variable], used)

        return self._keeping_types(node, emit) if self.keep else emit

    def _signature(self, node: Node, mesh: Mesh, results: list[Value]) -> Signature:
        """A node's signature, given what is known of its operands and of the users of its results."""
        signature = self.signatures.of(node, mesh)
        if signature.unbounded:
            bounded = [at for at in signature.unbounded if self._is_bounded(node, at)]
            signature = signature.with_bounded(tuple(bounded))
        needed = signature.bounded_by
        if needed is not None and all(self._is_bounded(node, at) for at in needed):
            self._bounded.update(leaves(node.results[:1]))
        if (by_products := signature.factors.by_products) and any(
            results[at] in self._read for at in by_products
        ):
            signature = Signature(node, mesh, with_rule=False)  # the rule does not say how that result lies
        if signature.rule is None:
            self.fallbacks.setdefault(node.name, node)
        if signature.is_random:  # each replica would draw its own numbers, so one rank draws for all
            return Signature(node, Mesh(mesh.ids[:1]), with_rule=False)
        return signature

    def _keeping_types(self, node: Node, emit_op: Action) -> Action:
        """Hold the results of an op to the layouts that their types have."""
        sources = self.variables.sources
        kept = [(value, value.layout) for value in leaves(node.results) if value.layout and value in sources]
        for value, layout in kept:
            sources[given := Value(value.tensor)] = sources[value]
            self.variables.count(given, KEPT_TYPE_REPEATS)
            self.variables.add(self.variables.fixed(layout), [given], [value])

        def emit(w: _Writing) -> None:
            emit_op(w)
            for value, layout in kept:
                if value in w.emitter.versions:
                    w.emitter.pin(value, layout, node)
                    w.emitter.alias(value, value, layout, node, only=True)

        return emit

    def _chooser(self, signature: Signature, used: Sequence[bool]) -> Chooser:
        if not signature.factors.expanded:
            return signature.chooser
        if (key := (signature, *used)) not in self._choosers:
            price = cache(partial(expansion_seconds, signature, used, self.signatures, self.cost))
            self._choosers[key] = replace(signature.chooser, expansion=price)
        return self._choosers[key]

    def _is_bounded(self, node: Node, operand: int) -> bool:
        values = leaves(node.operands[operand : operand + 1])
        return all(value in self._bounded or is_bounded(value.tensor) for value in values)

    def _control_flow(self, node: Node, mesh: Mesh) -> Action:
        """Each result has one layout, which every branch and every trip must leave it in."""
        flow, is_local = ControlFlow(node), node in self.assignment.local_nodes

        def steering(values: Sequence[Value]) -> list[int | None]:
            """The variables of conditions, bounds or counters, which every rank must see."""
            if is_local:
                return [None] * len(values)
            return [self.variables.add(self.variables.whole(value, mesh), [], []) for value in values]

        def feed(values: Sequence[Value], variables: Sequence[int | None]) -> None:
            self._want_whole(values if is_local else [], mesh)
            for value, variable in zip(values, variables):
                if variable is not None:
                    self.variables.feed(value, variable)

        controls = steering(flow.controls)
        carried = [None if is_local else self._carried(node, edge, mesh) for edge in flow.edges()]
        entering = controls + carried[: len(flow.initial)]
        # A loop that fills an array makes a dynamic dimension, and so is priced as one.
        trips = ASSUMED_TRIPS if self._arrays.keys().isdisjoint(node.blocks[0].nodes) else NOMINAL_EXTENT
        outside, self.variables.repeats = (
            self.variables.repeats,
            self.variables.repeats * (trips if flow.is_loop else 1),
        )
        arguments, leaving = steering(flow.counters) + carried, steering(flow.conditions) + carried
        for argument, variable in zip(flow.counters + flow.arguments, arguments):
            if variable is not None:
                self.variables.give(variable, argument)
        feed(leaves(node.operands), entering)
        bodies = []
        for block in node.blocks:
            bodies.append(self._block(block))
            feed(block.yields, leaving)
        self.variables.repeats = outside

        def emit(w: _Writing) -> None:
            def taken(values: Sequence[Value], variables: Sequence[int | None]) -> list[Value]:
                return [w.emitter.operand(v, w.layout(at), mesh, node) for v, at in zip(values, variables)]

            given, blocks = taken(leaves(node.operands), entering), []
            for block, actions in zip(node.blocks, bodies):
                with w.emitter.scope(flow.is_loop) as made:
                    made.args = list(map(w.emitter.define, block.args, map(w.layout, arguments)))
                    for action in actions:
                        action(w)
                    made.yields = taken(block.yields, leaving)
                blocks.append(made)
            gives = list(map(w.emitter.define, flow.results, map(w.layout, carried)))
            w.emitter.like(node, given, gives, mesh).blocks = blocks

        return emit

    def _carried(self, node: Node, edge: Carried, mesh: Mesh) -> int:
        """The variable for one result of a loop or branch."""
        result = edge.result
        for value in edge.sources:
            if value.ndim != result.ndim:  # they could not share a layout
                cause = f"{node.name} is given {value.tensor} for a result that is {result.tensor}"
                raise CompileError(cause, node.location)
        if self.keep and result.layout:
            return self.variables.add(self.variables.fixed(result.layout), [], [result])
        if node.name in (SCF_IF, SCF_FOR) and not result.ndim:  # a scalar's type cannot hold a layout
            return self.variables.add(self.variables.whole(result, mesh), [], [result])
        may_be_pending = node.name not in LOOPS
        return self.variables.add(
            self.variables.free(result, self.assignment.home[result], may_be_pending), [], [result]
        )


def _zeros_for(value: Value) -> Node:
    """An op that makes zeros in place of a value. A dynamic size becomes 0."""
    attrs = {"shape": tuple(max(n, 0) for n in value.shape), "value": 0, "dtype": Word(value.dtype)}
    return Node("prim.full", [], [value], attrs)


def _declared(node: Node, value: Value) -> Layout:
    if value.layout is None:
        raise CompileError(f"{node.name} needs a distributed type where it has {value.tensor}", node.location)
    return value.layout
