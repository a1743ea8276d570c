"""Runs a graph's compute on Paddle's own kernels, with distir's collectives between the runs."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import NamedTuple

from distir.dtypes import NARROW, Array
from distir.errors import RunError
from distir.formats.paddle.library import import_paddle
from distir.formats.paddle.values import Record, write_value
from distir.graph.liveness import last_uses
from distir.graph.nodes import (
    CONTROL_FLOW,
    DATA,
    FETCH,
    INPUT_NAMES,
    OUTPUT_NAMES,
    WAIT,
    Block,
    Node,
    Value,
    leaves,
    uses,
)
from distir.graph.phases import unrolled
from distir.layout import DYNAMIC
from distir.ops.entry import Aliasing, OpDef
from distir.ops.registry import lookup
from distir.runtime.interpreter import Routine
from distir.runtime.paddle.attribute_kinds import AttributeKinds, evident_kind, learn_kinds, signature
from distir.runtime.paddle.executor import OpInfo, op_info, run_program, verify, write_program
from distir.runtime.paddle.worker import Host, Worker

SEGMENT = "paddle.segment"
_ADVICE = ", which pir text does not keep: load the program from Paddle's JSON or with distir.from_paddle"
_VERIFIED: set[tuple[str, ...]] = set()
"""Signatures, each with its attributes' kinds, that Paddle has accepted."""
_WORKER = Worker()
_STRUCTURE = frozenset({*INPUT_NAMES, *OUTPUT_NAMES, *CONTROL_FLOW})


def with_paddle_kernels(block: Block, kinds: AttributeKinds | None = None) -> Block:
    """The block with each run of ops that Paddle can take replaced by one node with a `kernel`.

    `kinds` are by default learnt from the ops that the nodes stem from.
    """
    # A program that was built in this process is Paddle's own work. Any other may have been edited.
    is_live = all(not node.location or node.location.file.endswith(".py") for node in block.walk())
    paddle = _Paddle(learn_kinds(block) if kinds is None else kinds, operator.call if is_live else _WORKER)
    paddle.host(_require_paddle)
    return _segmented(_outputs_last(unrolled(block)), paddle)


class _Paddle(NamedTuple):
    """The attribute kinds of a program, and where Paddle runs for it."""

    kinds: AttributeKinds
    host: Host


def _require_paddle() -> None:
    import_paddle()


def _outputs_last(block: Block) -> Block:
    """An output among the ops would end their run. At the loss, that would copy every activation."""
    read = last_uses(block)

    def is_end(node: Node) -> bool:
        return node.name in OUTPUT_NAMES and read.keys().isdisjoint(leaves(node.results))

    return replace(block, nodes=sorted(block.nodes, key=is_end))


def _segmented(block: Block, paddle: _Paddle) -> Block:
    last_use = last_uses(block)
    nodes: list[Node] = []
    run: dict[Node, dict[str, Record]] = {}
    made: dict[Value, None] = {}

    def close() -> None:
        operands = dict.fromkeys(
            value for node in run for value in leaves(node.operands) if value not in made
        )
        results = [value for value in made if value in last_use and last_use[value] not in run]
        if results:
            kernel = _Segment(list(operands), dict(run), results, paddle.host)
            nodes.append(
                Node(SEGMENT, list(operands), results, {"kernel": kernel}, location=next(iter(run)).location)
            )
        run.clear()
        made.clear()

    for node in block.nodes:
        if (attributes := _paddle_attributes(node, paddle)) is not None:
            run[node] = attributes
            made.update(dict.fromkeys(leaves(node.results)))
            continue
        # A node that does not need the open run goes before it, and so leaves it whole. A wait stays late.
        if node.name == WAIT or any(value in made for value in uses(node)):
            close()
        nodes.append(
            replace(node, blocks=[_segmented(inner, paddle) for inner in node.blocks])
            if node.blocks
            else node
        )
    close()
    return replace(block, nodes=nodes)


def _own_kernel(node: Node) -> OpDef | None:
    entry = lookup(node.name)
    return entry if entry and entry.kernel else None


def _paddle_attributes(node: Node, paddle: _Paddle) -> dict[str, Record] | None:
    """The records of a node's attributes if Paddle is to run it, and None if distir is."""
    if node.name in _STRUCTURE or not node.name.startswith("pd_op."):
        return None
    own, known = _own_kernel(node), paddle.kinds.get(signature(node))
    if own and (known is None or _is_left_to(own, node, known)):
        return None
    try:
        return _records(node, known or {}, paddle)
    except RunError as error:
        raise RunError(error.cause, node.location) from None
    except ValueError as error:
        if own:
            return None
        raise RunError(f"{node.name} has no kernel in distir, and {error}", node.location) from None


def _is_left_to(own: OpDef, node: Node, known: Mapping[str, str]) -> bool:
    """Whether distir's own kernel is to run a node.

    It runs constants and empty shards; half precision, for which Paddle has few CPU kernels; and ops with
    attributes that Paddle's lack, such as those that make replicas draw the same random numbers.
    """
    tensors = [
        value.tensor for value in leaves([*node.operands, *node.results[:1]]) if value.tensor.value is None
    ]
    return (
        not tensors
        or own.own_kernel_only
        or own.aliasing is Aliasing.RESHAPED  # Paddle's transpose_ reads what it has already overwritten
        or any(0 in tensor.shape or tensor.dtype in NARROW for tensor in tensors)
        or any(name == "run_seed" or (name in node.attrs and name not in known) for name in own.kernel_attrs)
    )


@cache
def _op_info(name: str, host: Host) -> OpInfo | None:
    info: OpInfo | None = host(op_info, name)
    return info


def _records(node: Node, known: Mapping[str, str], paddle: _Paddle) -> dict[str, Record]:
    """A ValueError says why Paddle cannot be given this node."""
    info, advice = _op_info(node.name, paddle.host), ", which is in doubt" if paddle.kinds else _ADVICE
    if info is None:
        raise ValueError("Paddle has no such op")
    if (len(node.operands), len(node.results)) != (info.operands, info.results):
        raise ValueError(f"Paddle's takes {info.operands} operands and gives {info.results} results")
    if any(value.opaque for value in leaves([*node.operands, *node.results])):
        raise ValueError("only dense tensors can be handed to Paddle")
    if not known and "_grad" in node.name:
        raise ValueError(f"Paddle does not check a gradient op, so it needs the attribute kinds{advice}")
    records, use = {}, [signature(node)]
    for name in info.attributes:
        if name not in node.attrs:
            raise ValueError(f"it lacks Paddle's attribute {name}")
        kind = known.get(name) or evident_kind(node.attrs[name])
        if not kind:
            raise ValueError(f"Paddle needs the kind of its attribute {name}{advice}")
        records[name] = write_value(node.attrs[name], kind)
        use.append(kind)
    if tuple(use) not in _VERIFIED:
        inputs = list(dict.fromkeys(leaves(node.operands)))
        paddle.host(verify, write_program(inputs, {node: records}, leaves(node.results)))
        _VERIFIED.add(tuple(use))
    return records


class _Segment:
    """The kernel of a run of ops."""

    def __init__(
        self, inputs: list[Value], ops: dict[Node, dict[str, Record]], outputs: list[Value], host: Host
    ) -> None:
        self.nodes, self._inputs, self._outputs = list(ops), inputs, outputs
        self._run = partial(host, run_program, write_program(inputs, ops, outputs))

    def __call__(self, *arrays: Array) -> tuple[Array | None, ...]:
        is_empty = any(
            not array.size and DYNAMIC in value.shape for array, value in zip(arrays, self._inputs)
        )
        if is_empty and all(map(_own_kernel, self.nodes)):
            return self._run_own(arrays)
        return tuple(self._run(arrays, [value.dtype for value in self._outputs]))

    @cached_property
    def _routine(self) -> Routine:
        inputs = [Node(DATA, [], [value], {"name": str(at)}) for at, value in enumerate(self._inputs)]
        outputs = [Node(FETCH, [value], [], {"name": str(at)}) for at, value in enumerate(self._outputs)]
        return Routine(Block(inputs + self.nodes + outputs))

    def _run_own(self, arrays: Sequence[Array]) -> tuple[Array, ...]:
        """A shard of a dynamic dimension has turned out empty."""
        try:
            next(self._routine.start({str(at): array for at, array in enumerate(arrays)}))
        except StopIteration as done:
            return tuple(done.value.outputs.values())
        raise AssertionError("a segment holds no collective")
