"""Replaces each op that is `always_expanded`, as those on lists of tensors are, by its expansion."""

from dataclasses import replace

from distir.errors import CompileError
from distir.graph.nodes import Block, Node, leaves, pruned, regroup
from distir.ops.analysis import call_of, check_results, rule_of
from distir.ops.builder import NodeBuilder
from distir.ops.entry import OpDef
from distir.ops.registry import entries_of


def split_list_ops(program: Block) -> None:
    """Replace every such op in a program."""
    entries = {name: entry for name, entry in entries_of(program.op_names()).items() if entry.always_expanded}
    if not entries:
        return
    for block in [program, *(inner for node in program.walk() for inner in node.blocks)]:
        if any(node.name in entries for node in block.nodes):
            block.nodes = [
                part
                for node in block.nodes
                for part in (_expansion(node, entries[node.name]) if node.name in entries else [node])
            ]


def _expansion(node: Node, entry: OpDef) -> list[Node]:
    """Nodes that compute the very values that are the results of `node`."""
    if not entry.is_always_expanded(node.attrs):
        return [node]
    call, builder = call_of(node), NodeBuilder()
    rule = rule_of(call)
    assert rule is not None and entry.expand is not None
    check_results(call, rule)
    attrs = {name: value for name, value in node.attrs.items() if name in entry.expand_attrs}
    try:
        made = entry.expand(builder, *node.operands, **attrs)
    except (CompileError, TypeError, ValueError) as error:
        raise call.fault(f"does not fit its operands or attributes: {error}") from error
    results = {
        new: old
        for ours, theirs in zip(made, node.results)
        for new, old in zip(leaves([ours]), leaves([theirs]))
    }

    def renamed(inner: Node) -> Node:
        operands, gives = (
            regroup(slots, [results.get(value, value) for value in leaves(slots)])
            for slots in (inner.operands, inner.results)
        )
        return replace(inner, operands=operands, results=gives, mesh=node.mesh, location=node.location)

    return list(map(renamed, pruned(builder.nodes, results, lambda _: True)))
