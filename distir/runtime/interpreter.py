"""The one interpreter, for a global module and for a rank's program.

A block is prepared once, as a flat list of steps. Running it is a generator, which yields a `Request`
wherever it needs other ranks and is sent the reply: the simulator and MPI differ only in how they answer.
"""

import warnings
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from distir.errors import DistirError, RunError
from distir.graph.nodes import (
    IF,
    INPUT_NAMES,
    OUTPUT_NAMES,
    PYLAYER,
    TO_LOCAL,
    WHILE,
    Block,
    Node,
    Value,
    leaves,
    port,
    uses,
)
from distir.ops.analysis import ignores_by_products, is_paddle_collective
from distir.runtime import views
from distir.runtime.collectives import Request, collective_step
from distir.runtime.elements import Array
from distir.runtime.kernels import CALLS, SEED, Env, Step, check_shape, kernel_step

Watch = Callable[[int, Value, Any], None]
"""Is shown the rank, and each value as it is computed."""


class Results(NamedTuple):
    outputs: dict[str, Array]
    state: dict[str, Array]


@contextmanager
def quietly() -> Iterator[None]:
    """Overflow, NaN and the mean of an empty shard are results like any other."""
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        yield


class _Body(NamedTuple):
    steps: list[tuple[Node, Step, list[Value]]]
    """Each step with its node, and the values that nothing needs after it."""
    args: Sequence[Value]
    yields: Sequence[Value]
    leftovers: list[Value]

    def run(self, env: Env, args: Sequence[Any] = ()) -> Generator[Request, Array, list[Any]]:
        env.update(zip(self.args, args))
        for node, step, dead in self.steps:
            try:
                if (requests := step(env)) is not None:
                    yield from requests
            except DistirError as error:
                raise RunError(error.cause, error.location or node.location) from error
            except MemoryError:
                raise RunError(f"{node.name} ran out of memory", node.location) from None
            except Exception as error:
                raise RunError(f"{node.name} failed: {error}", node.location) from error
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
        self.block, self.rank, self._watch = block, rank, watch
        self._inputs = [node for node in block.nodes if node.name in INPUT_NAMES]
        self._outputs = [node for node in block.nodes if node.name in OUTPUT_NAMES]
        self.input_names: list[str] = [node.attrs[INPUT_NAMES[node.name]] for node in self._inputs]
        self.kept: set[Value] = set()
        """The results that something uses."""
        self._constants: Env = {}
        self._read: set[Value] = set()
        """What ops other than gradients use. A gradient may be given a by-product, which it ignores."""
        self._has_views = any(node.name == TO_LOCAL for node in block.walk())
        inputs, outputs = list(map(port, self._inputs)), list(map(port, self._outputs))
        nodes = [node for node in block.nodes if node.name not in INPUT_NAMES]
        with quietly():
            self._body = self._prepare(Block(nodes, inputs, outputs), local=False)

    def schedule(self) -> Iterator[tuple[Node, list[Value]]]:
        """The nodes that run, each with the values that are freed after it."""
        return ((node, dead) for node, _, dead in self._body.steps)

    def start(self, feeds: Mapping[str, Array], seed: int = 0) -> Generator[Request, Array, Results]:
        """Run on this rank's pieces of the inputs."""
        env = {**self._constants, SEED: seed, CALLS: {}}
        for name, node, value in zip(self.input_names, self._inputs, self._body.args):
            check_shape(feeds[name], value.tensor, node)
            env[value] = feeds[name]
        results = Results({}, {})
        for node, array in zip(self._outputs, (yield from self._body.run(env))):
            name = node.attrs[OUTPUT_NAMES[node.name]]
            into = results.state if node.attrs.get("state") else results.outputs
            into[name] = views.agreed(array, f"the output {name!r}", node)
        return results

    def _prepare(self, block: Block, local: bool) -> _Body:
        """`local` says that the block runs on one rank's view inside a global module."""
        own = {*block.args, *(value for node in block.nodes for value in leaves(node.results))}
        live, steps = set(block.yields), []
        self._read.update(live)
        for node in reversed(block.nodes):
            results = leaves(node.results)
            kept = live.intersection(results)
            if node.name in OUTPUT_NAMES and not kept:
                continue
            if kept and _is_literal(node) and not self._watch:
                self._fold(node, kept)
                continue
            dead = [value for value in dict.fromkeys(uses(node)) if value in own and value not in live]
            live.update(dead)
            if not ignores_by_products(node):
                self._read.update(uses(node))
            self.kept |= kept
            step = self._step(node, kept, local)
            steps.append((node, self._watched(step, kept) if self._watch else step, dead))
        constants = self._constants
        flat = [(node, step, [v for v in dead if v not in constants]) for node, step, dead in reversed(steps)]
        leftovers = {*own.intersection(block.yields), *(arg for arg in block.args if arg not in live)}
        return _Body(flat, block.args, block.yields, [value for value in leftovers if value not in constants])

    def _fold(self, node: Node, kept: set[Value]) -> None:
        """Small constants are made once, and are read-only since every run shares them."""
        made: Env = {}
        next(_Body([(node, kernel_step(node, kept), [])], (), (), []).run(made), None)
        for value, array in made.items():
            array.flags.writeable = False
            self._constants[value] = array

    def _watched(self, step: Step, kept: set[Value]) -> Step:
        def watched(env: Env) -> Generator[Request, Array, None]:
            yield from step(env) or ()
            assert self._watch
            for value in kept:
                self._watch(self.rank, value, env[value])

        return watched

    def _step(self, node: Node, kept: set[Value], local: bool) -> Step:
        if node.name.startswith("comm."):
            return collective_step(node, kept, self.rank)
        if is_paddle_collective(node):
            raise RunError(
                f"{node.name} does not say which ranks take part: give the program from before Paddle "
                "split it into ranks",
                node.location,
            )
        if node.name in views.GLOBAL_MEANINGS or node.name in OUTPUT_NAMES:
            return views.view_step(node, kept)
        if node.name in _CONTROL:
            step = self._control(node, kept, local)
        else:
            step = kernel_step(node, kept, not local, optional=kept - self._read)
        if local or not self._has_views or views.holds_dist_ops(node):
            return step
        return views.once_per_rank(node, kept, step, self._step(node, kept, local=True), self._constants)

    def _control(self, node: Node, kept: set[Value], local: bool) -> Step:
        bodies = [self._prepare(block, local) for block in node.blocks]
        run, operands, results = _CONTROL[node.name], leaves(node.operands), leaves(node.results)

        def step(env: Env) -> Generator[Request, Array, None]:
            arrays = yield from run(env, node, bodies, [env[value] for value in operands])
            env.update((value, array) for value, array in zip(results, arrays) if value in kept)

        return step


_Flow = Generator[Request, Array, list[Any]]


def _holds(condition: Any, node: Node) -> bool:
    return bool(views.agreed(condition, f"the condition of {node.name}", node).item())


def _branch(env: Env, node: Node, bodies: list[_Body], operands: list[Any]) -> _Flow:
    return bodies[0 if _holds(operands[0], node) else 1].run(env)


def _loop(env: Env, node: Node, bodies: list[_Body], operands: list[Any]) -> _Flow:
    while _holds(operands[0], node):
        operands = yield from bodies[0].run(env, operands[1:])
    return operands[1:]


def _inline(env: Env, node: Node, bodies: list[_Body], operands: list[Any]) -> _Flow:
    return bodies[0].run(env, operands)


_CONTROL: Mapping[str, Callable[[Env, Node, list[_Body], list[Any]], _Flow]] = {
    IF: _branch,
    WHILE: _loop,
    PYLAYER: _inline,
}
