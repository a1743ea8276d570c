"""Legalization: each target has one table that turns `prim` ops into its own."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from distir.arguments import unexpected
from distir.convert.unwrap import unwrap
from distir.errors import CompileError, FormatError
from distir.graph.nodes import DATA, FETCH, MERGED, TASK, Block, Node, Slot, Value, leaves, pruned, renamed
from distir.ops.analysis import call_of
from distir.ops.builder import NodeBuilder
from distir.ops.paddle.from_prim import PADDLE_SPELLINGS
from distir.ops.registry import defined, full_name

Rewrite = Callable[[Node], Sequence[Node] | Value]
"""Gives the nodes that compute a `prim` node's results, or the operand that is its result. Where the target
has no op for it, that is the node itself."""

PADDLE, UPSTREAM, PRIM = TARGETS = ("paddle", "upstream", "prim")


def default_target(program: Block) -> str:
    """Upstream MLIR for a function with no op of Paddle's, and Paddle for any other program."""
    names = {name.removeprefix(MERGED) for name in program.op_names()} - {DATA, FETCH}
    is_paddle = program.function is None or any(name.startswith("pd_op.") for name in names)
    return PADDLE if is_paddle else UPSTREAM


def legalize(program: Block, target: str) -> Block:
    """A rank's program with the target's ops in place of `prim` ops."""
    if not isinstance(target, str) or target not in TARGETS:
        raise unexpected(f"one of {', '.join(TARGETS)} for the target", target, CompileError)
    program = unwrap(program)
    if target == PRIM:
        return program
    if target == PADDLE:
        return _rewritten(program, _ToPaddle, {})
    from distir.convert.upstream.from_prim import is_removable, to_upstream

    legal = _rewritten(program, lambda: to_upstream, {})
    return replace(legal, nodes=pruned(legal.nodes, (), is_removable))


def _rewritten(block: Block, rewriter: Callable[[], Rewrite], same: dict[Value, Value]) -> Block:
    """A block or a task gets a rewrite of its own, which may share constants within it. `same` has the
    results that went."""
    rewrite, nodes = rewriter(), list[Node]()
    for node in block.nodes:
        node = renamed(node, same)
        if node.name == TASK:
            rewrite = rewriter()
            nodes.append(node)
        elif node.blocks:
            nodes.append(replace(node, blocks=[_rewritten(inner, rewriter, same) for inner in node.blocks]))
        elif not node.name.startswith(("prim.", "tensor.")):
            nodes.append(node)
        elif isinstance(made := _checked(rewrite, node), Value):
            same[leaves(node.results)[0]] = made
        else:
            nodes += made
    return replace(block, nodes=nodes, yields=[same.get(value, value) for value in block.yields])


def _checked(rewrite: Rewrite, node: Node) -> Sequence[Node] | Value:
    """A `prim` op may come from a user's text, where nothing has verified it."""
    try:
        return rewrite(node)
    except (FormatError, ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        cause = error.cause if isinstance(error, FormatError) else error
        raise call_of(node).fault(f"does not fit its operands or attributes: {cause}") from error


class _ToPaddle:
    """The rewrite for Paddle, whose ops take their axes and shapes as constant operands."""

    def __init__(self) -> None:
        self._constants: dict[tuple[type, Any], Slot] = {}
        self._attrs: dict[tuple[str, int], tuple[Mapping[str, Any], Mapping[str, Any]]] = {}

    def __call__(self, node: Node) -> list[Node]:
        if node.name not in PADDLE_SPELLINGS:
            return [node]
        (name, bind), builder = PADDLE_SPELLINGS[node.name], NodeBuilder()
        operands, attrs = node.operands, node.attrs
        if bind:
            named = defined(node.name).kernel_attrs & attrs.keys()
            given, bound = bind(*operands, **{key: attrs[key] for key in named})
            operands = [self._operand(operand, builder) for operand in given]
            # Nodes that shared their attributes still do, so that those are converted and printed once.
            attrs = self._attrs.setdefault((node.name, id(attrs)), (attrs, bound))[1]
        return [*builder.nodes, Node(full_name(name), operands, node.results, attrs, location=node.location)]

    def _operand(self, operand: Any, builder: NodeBuilder) -> Slot:
        if not isinstance(operand, int | float | tuple):
            return builder.slot(operand)
        if (key := (type(operand), operand)) not in self._constants:
            self._constants[key] = builder.slot(operand)
        return self._constants[key]
