"""The one interpreter, for a global module and for a rank's program.

A block is prepared once, as a flat list of instructions. Running it is a generator, which yields a `Request`
wherever it needs other ranks and is sent the reply: the simulator and MPI differ only in how they answer.
For an async op it yields a `Flight`, and later a `Wait`.
"""

import warnings
from collections.abc import Callable, Collection, Container, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from distir.dtypes import Array
from distir.errors import RunError
from distir.graph.liveness import Footprint, LastUses, footprints, freed_by, last_uses
from distir.graph.nodes import (
    ASYNC,
    IF,
    INPUT_NAMES,
    OUTPUT_NAMES,
    PYLAYER,
    SCF_FOR,
    SCF_IF,
    TO_LOCAL,
    WHILE,
    Block,
    Node,
    Value,
    leaves,
    made_by,
    port,
    uses,
)
from distir.graph.phases import unrolled
from distir.ops.analysis import ignores_by_products, is_paddle_collective
from distir.runtime import dist_ops
from distir.runtime.comm_ops import Asked, comm_instruction
from distir.runtime.kernels import (
    CALLS,
    LENT,
    PROGRESS,
    SEED,
    Env,
    Instruction,
    check_shape,
    failure,
    kernel_instruction,
    references,
)

Watch = Callable[[int, Value, Any], None]
"""Is shown the rank, and each value as it is computed."""


class Results(NamedTuple):
    """One rank's shards of the outputs, and of the inputs that it overwrote."""

    outputs: dict[str, Array]
    state: dict[str, Array]


@contextmanager
def quietly() -> Iterator[None]:
    """Overflow, NaN and the mean of an empty shard are results like any other."""
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        yield


class _Body(NamedTuple):
    instructions: list[tuple[Node, Instruction, list[Value]]]
    """Each instruction with its node, and the values that nothing needs after it."""
    args: Sequence[Value]
    yields: Sequence[Value]
    leftovers: list[Value]
    last: LastUses

    def run(self, env: Env, args: Sequence[Any] = ()) -> Generator[Asked, Any, list[Any]]:
        env.update(zip(self.args, args))
        for node, instruction, dead in self.instructions:
            try:
                if (requests := instruction(env)) is not None:
                    yield from requests
            except Exception as error:
                raise failure(node, error) from error
            if progress := env.get(PROGRESS):
                progress()
            for value in dead:
                del env[value]
        results = [env[value] for value in self.yields]
        for value in self.leftovers:
            del env[value]
        return results


def _is_literal(node: Node) -> bool:
    """Whether a node makes a constant from its attributes. A constant that is received is not made here."""
    is_known = not node.operands and leaves(node.results)[0].tensor.value is not None
    return is_known and not node.name.startswith("comm.")


class Routine:
    """A block, ready to run on `rank` any number of times. An op without a kernel is refused here."""

    def __init__(self, block: Block, rank: int = 0, watch: Watch | None = None) -> None:
        block = unrolled(block)
        self.block, self.rank, self._watch = block, rank, watch
        self._inputs = [node for node in block.nodes if node.name in INPUT_NAMES]
        self._outputs = [node for node in block.nodes if node.name in OUTPUT_NAMES]
        self.input_names: list[str] = [node.attrs[INPUT_NAMES[node.name]] for node in self._inputs]
        self._constants: Env = {}
        self._read: set[Value] = set()
        """What ops other than gradients use. A gradient may be given a by-product, which it ignores."""
        self._has_views = any(node.name == TO_LOCAL for node in block.walk())
        inputs, outputs = list(map(port, self._inputs)), list(map(port, self._outputs))
        nodes = [node for node in block.nodes if node.name not in INPUT_NAMES]
        with quietly():
            self._body = self._prepare(Block(nodes, inputs, outputs), local=False)

    def footprints(self, size_of: Callable[[Value], int]) -> Iterator[Footprint]:
        """The bytes that are live at each node that runs. Unused results are never stored."""
        last = self._body.last
        return footprints(
            (node for node, _, _ in self._body.instructions),
            last,
            lambda node: [size_of(value) if value in last else 0 for value in leaves(node.results)],
        )

    def start(
        self, feeds: Mapping[str, Array], seed: int = 0, lent: Container[str] = ()
    ) -> Generator[Asked, Any, Results]:
        """Run on this rank's shards of the inputs. In-place ops may write to those that are `lent`."""
        env = {**self._constants, SEED: seed, CALLS: {}, LENT: {}}
        for name, node, value in zip(self.input_names, self._inputs, self._body.args):
            check_shape(feeds[name], value.tensor, node)
            env[value] = feeds[name]
            if name in lent:
                env[LENT][value] = references(env, value)
        results = Results({}, {})
        for node, array in zip(self._outputs, (yield from self._body.run(env))):
            name = node.attrs[OUTPUT_NAMES[node.name]]
            into = results.state if node.attrs.get("state") else results.outputs
            into[name] = dist_ops.agreed(array, f"the output {name!r}", node)
        return results

    def _prepare(self, block: Block, local: bool) -> _Body:
        """A block as instructions. `local` says that it runs on one rank's view inside a global module."""
        last, steps = last_uses(block), []
        self._read.update(block.yields)
        for node in reversed(block.nodes):  # so that `_read` has a result's readers before its node is met
            kept = {value for value in leaves(node.results) if value in last}
            if node.name in OUTPUT_NAMES and not kept:
                continue
            if kept and _is_literal(node) and not self._watch:
                self._fold(node, kept)
                continue
            if not ignores_by_products(node):
                self._read.update(uses(node))
            freed = freed_by(node, last)
            dying = [value for value in freed if value.tensor.value is None]
            instruction = self._instruction(node, kept, local, dying)
            if self._watch and not node.attrs.get(ASYNC):  # its wait is watched instead
                instruction = self._watched(instruction, kept)
            steps.append((node, instruction, freed))
        flat = [
            (node, instruction, [value for value in freed if value not in self._constants])
            for node, instruction, freed in reversed(steps)
        ]
        own = {*block.args, *made_by(node for node, _, _ in steps)}
        leftovers = {*own.intersection(block.yields), *(arg for arg in block.args if arg not in last)}
        return _Body(flat, block.args, block.yields, list(leftovers), last)

    def _fold(self, node: Node, kept: set[Value]) -> None:
        """Small constants are made once, and are read-only since every run shares them."""
        made: Env = {}
        next(_Body([(node, kernel_instruction(node, kept), [])], (), (), [], {}).run(made), None)
        for value, array in made.items():
            array.flags.writeable = False
            self._constants[value] = array

    def _watched(self, instruction: Instruction, kept: set[Value]) -> Instruction:
        def watched(env: Env) -> Generator[Asked, Any, None]:
            yield from instruction(env) or ()
            assert self._watch
            for value in kept:
                self._watch(self.rank, value, env[value])

        return watched

    def _instruction(
        self, node: Node, kept: set[Value], local: bool, dying: Collection[Value] = ()
    ) -> Instruction:
        if node.name.startswith("comm."):
            return comm_instruction(node, kept, self.rank, dying)
        if is_paddle_collective(node):
            raise RunError(
                f"{node.name} does not say which ranks take part: give the program from before Paddle "
                "split it into ranks",
                node.location,
            )
        if node.name in dist_ops.GLOBAL_MEANINGS or node.name in OUTPUT_NAMES:
            return dist_ops.dist_instruction(node, kept)
        if node.name in _CONTROL:
            instruction = self._control(node, kept, local)
        else:
            optional = tuple(kept - self._read)
            instruction = kernel_instruction(node, kept, not local, optional, dying)
        if local or not self._has_views or dist_ops.holds_dist_ops(node):
            return instruction
        return dist_ops.once_per_rank(
            node, kept, instruction, self._instruction(node, kept, local=True), self._constants
        )

    def _control(self, node: Node, kept: set[Value], local: bool) -> Instruction:
        bodies = [self._prepare(block, local) for block in node.blocks]
        run, operands, results = _CONTROL[node.name], leaves(node.operands), leaves(node.results)

        def instruction(env: Env) -> Generator[Asked, Any, None]:
            arrays = yield from run(env, node, bodies, [env[value] for value in operands])
            env.update((value, array) for value, array in zip(results, arrays) if value in kept)

        return instruction


_Flow = Generator[Asked, Any, list[Any]]


def _holds(condition: Any, node: Node) -> bool:
    return bool(dist_ops.agreed(condition, f"the condition of {node.name}", node).item())


def _branch(env: Env, node: Node, bodies: list[_Body], operands: list[Any]) -> _Flow:
    return bodies[0 if _holds(operands[0], node) else 1].run(env)


def _loop(env: Env, node: Node, bodies: list[_Body], operands: list[Any]) -> _Flow:
    while _holds(operands[0], node):
        operands = yield from bodies[0].run(env, operands[1:])
    return operands[1:]


def _counted_loop(env: Env, node: Node, bodies: list[_Body], operands: list[Any]) -> _Flow:
    bounds = [dist_ops.agreed(bound, f"a bound of {node.name}", node) for bound in operands[:3]]
    (start, stop, stride), carried = map(int, bounds), operands[3:]
    if stride <= 0:
        raise RunError(f"the step of {node.name} must be positive, not {stride}")
    for counter in range(start, stop, stride):
        carried = yield from bodies[0].run(env, [np.array(counter, bounds[0].dtype), *carried])
    return carried


def _inline(env: Env, node: Node, bodies: list[_Body], operands: list[Any]) -> _Flow:
    return bodies[0].run(env, operands)


_CONTROL: Mapping[str, Callable[[Env, Node, list[_Body], list[Any]], _Flow]] = {
    IF: _branch,
    WHILE: _loop,
    PYLAYER: _inline,
    SCF_IF: _branch,
    SCF_FOR: _counted_loop,
}
