"""The instructions of `comm` ops: one that blocks, one that only starts, and the wait for that."""

from collections.abc import Collection, Generator
from typing import Any, NamedTuple

from distir.dtypes import Array
from distir.graph.nodes import ASYNC, WAIT, Node, Value, leaves
from distir.runtime.collectives import Request, Requests, communication
from distir.runtime.kernels import PROGRESS, Env, Instruction, check_shape, failure
from distir.runtime.rendezvous import Flight, Wait

Asked = Request | Flight[Request] | Wait[Request]
"""All that a running rank may yield to its backend."""


class _InFlight(NamedTuple):
    """What stands for a result of an async op until its wait."""

    flight: Flight[Request]
    at: int


def comm_instruction(
    node: Node, kept: Collection[Value], rank: int, dying: Collection[Value] = ()
) -> Instruction:
    """The instruction that runs a comm op on one rank, and stores the results in `kept`.

    It lets go at once of the operands in `dying`, which no later node reads.
    """
    if node.name == WAIT:
        return _wait(node, kept)
    communicate, operands, results = communication(node, rank), leaves(node.operands), leaves(node.results)

    def talk(arrays: list[Array]) -> Requests:
        try:  # a flight goes on outside its instruction
            made = yield from communicate(arrays)
        except Exception as error:
            raise failure(node, error) from error
        for value, array in zip(results, made):
            check_shape(array, value.tensor, node)
        return made

    def taken(env: Env) -> list[Array]:
        arrays = [env[value] for value in operands]
        env.update(dict.fromkeys(dying))
        return arrays

    def block(env: Env) -> Generator[Asked, Any, None]:
        made = yield from talk(taken(env))
        env.update((value, array) for value, array in zip(results, made) if value in kept)

    def start(env: Env) -> Generator[Asked, Any, None]:
        flight = Flight(talk(taken(env)))
        env.update((value, _InFlight(flight, at)) for at, value in enumerate(results) if value in kept)
        env[PROGRESS] = yield flight

    return start if node.attrs.get(ASYNC) else block


def _wait(node: Node, kept: Collection[Value]) -> Instruction:
    pairs = list(zip(leaves(node.operands), leaves(node.results)))

    def instruction(env: Env) -> Generator[Asked, Any, None]:
        for operand, result in pairs:
            held = env[operand]
            if isinstance(held, _InFlight):  # else it comes from a step, which on one device does nothing
                yield Wait(held.flight)
                held = held.flight.result[held.at]
            if result in kept:
                env[result] = held

    return instruction
