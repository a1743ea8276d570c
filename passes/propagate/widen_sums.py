"""Keeps the terms of a pending float16 or float8 sum in float32, and rounds the sum once.

A term can overflow such a type although the sum does not, and infinite terms of both signs add up to NaN.
"""

from dataclasses import replace

from distir.errors import CompileError
from distir.graph.nodes import INPUT_NAMES, OUTPUT_NAMES, RESHARD, Block, Node, Value, Word, leaves, made_by
from distir.layout import Layout, Tensor
from distir.ops.analysis import call_of, rule_of
from distir.planning.pending import SHORT_RANGE, WIDE, has_wide_terms


def widen_sums(program: Block, strict: bool = False) -> Block:
    """A propagated program in which every op that makes or takes such terms works in float32."""
    short = [value for value in made_by(program.walk()) if value.tensor.dtype in SHORT_RANGE]
    if not any(map(_holds_terms, short)):
        return program
    return _Widening(strict).block(program)


def _holds_terms(value: Value) -> bool:
    return value.layout is not None and has_wide_terms(value.dtype, value.layout)


def _retyped(value: Value, dtype: str) -> Value:
    return Value(Tensor(value.shape, dtype), value.layout, source=value.source)


def _only_moves(node: Node) -> bool:
    rule = rule_of(call_of(node))
    return rule is not None and rule.moved is not None


class _Widening:
    def __init__(self, strict: bool) -> None:
        self._strict = strict
        self._wide: dict[Value, Value] = {}
        """The values that now exist in float32 alone. Other terms, such as an input's, are exact."""
        self._nodes: list[Node] = []

    def block(self, block: Block, owner: Node | None = None) -> Block:
        outer, self._nodes = self._nodes, []
        args = list(map(self._define, block.args))
        for node in block.nodes:
            self._node(node)
        yields = [self._carried(value, owner) for value in block.yields] if owner else []
        nodes, self._nodes = self._nodes, outer
        return replace(block, nodes=nodes, args=args, yields=yields)

    def _node(self, node: Node) -> None:
        operands, results = leaves(node.operands), leaves(node.results)
        if node.blocks:
            given = [self._carried(value, node) for value in operands]
            blocks = [self.block(block, node) for block in node.blocks]
            made = list(map(self._define, results))
            self._nodes.append(replace(node, operands=given, results=made, blocks=blocks))
        elif node.name in INPUT_NAMES or not any(map(_holds_terms, operands + results)):
            self._nodes.append(node)
        elif node.name == RESHARD:
            if _holds_terms(operands[0]):
                self._compute_wide(node)
            else:
                self._nodes.append(node)
        elif node.name in OUTPUT_NAMES or node.name.startswith("dist_op."):
            self._nodes.append(node.on([self._narrow(value, node) for value in operands], results, node.mesh))
        elif self._wide.keys().isdisjoint(operands) and _only_moves(node):
            self._nodes.append(node)  # so an embedding's table is not converted, just the rows taken from it
        else:
            self._compute_wide(node)

    def _compute_wide(self, node: Node) -> None:
        """Run a node in float32, and round those of its results that are complete."""
        operands, results = [self._widened(v, node) for v in leaves(node.operands)], leaves(node.results)
        wide = [_retyped(value, WIDE) if value.dtype in SHORT_RANGE else value for value in results]
        self._nodes.append(made := node.on(operands, wide, node.mesh))
        if node.attrs.get("dtype") in SHORT_RANGE:
            made.attrs = {**node.attrs, "dtype": Word(WIDE)}
        for value, computed in zip(results, wide):
            if _holds_terms(value):
                self._wide[value] = computed
            elif computed is not value:
                self._cast(computed, value, node)

    def _define(self, value: Value) -> Value:
        return self._wide.setdefault(value, _retyped(value, WIDE)) if _holds_terms(value) else value

    def _carried(self, value: Value, user: Node) -> Value:
        """A value as it enters or leaves a branch or loop."""
        return self._widened(value, user) if _holds_terms(value) else value

    def _widened(self, value: Value, user: Node) -> Value:
        if value.dtype not in SHORT_RANGE or value in self._wide:
            return self._wide.get(value, value)
        wide = _retyped(value, WIDE)
        if value.tensor.value is None or value.layout is None:
            return self._cast(value, wide, user)
        # A rule may depend on the elements of a constant, so it must stay one.
        wide.tensor = wide.tensor._replace(value=value.tensor.value)
        attrs = {"shape": value.shape, "dtype": Word(WIDE), "values": value.tensor.value}
        self._nodes.append(Node("prim.constant", [], [wide], attrs, value.layout.mesh, None, user.location))
        return wide

    def _narrow(self, value: Value, user: Node) -> Value:
        """Terms in their declared type, for an op that shows them: the rounded sum, and zeros."""
        if value not in self._wide:
            return value
        assert value.layout is not None
        if self._strict:
            raise CompileError(
                f"{user.name} needs communication that is not written as a reshard: the terms of "
                f"{value.tensor} are summed before they are rounded to {value.dtype}",
                user.location,
            )
        total = Value(
            self._wide[value].tensor, Layout(value.layout.mesh, value.layout.dims), source=value.source
        )
        terms = _retyped(value, value.dtype)
        self._nodes.append(Node(RESHARD, [self._wide[value]], [total], {}, None, user.origin, user.location))
        rounded = self._cast(total, _retyped(total, value.dtype), user)
        self._nodes.append(Node(RESHARD, [rounded], [terms], {}, None, user.origin, user.location))
        return terms

    def _cast(self, value: Value, result: Value, user: Node) -> Value:
        mesh, attrs = value.layout.mesh if value.layout else None, {"dtype": Word(result.dtype)}
        self._nodes.append(Node("prim.cast", [value], [result], attrs, mesh, None, user.location))
        return result
