"""Gives attention back its flags. When traced, models build a causal mask and repeat their keys instead."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import torch

from distir.graph.nodes import Node, Value, leaves
from distir.torch import internals
from distir.torch.capture.attention import BACKWARD, FORWARD
from distir.torch.capture.constants import Constants, unbroadcast

_VIEWS = ("aten.view", "aten._unsafe_view")
_FIRST_SALT = 1 << 30
"""Other random ops are numbered from 0."""


def restore_causal(nodes: Sequence[Node], constants: Constants) -> None:
    """Drop each constant mask that hides nothing, or just the later keys. The nodes change in place."""
    makers = {value: node for node in nodes for value in leaves(node.results)}

    @cache
    def causality(mask: Value, queries: int, keys: int) -> bool | None:
        """Whether a mask is the causal one or the empty one, and None for any other."""
        if (known := constants.evaluate(mask)) is None:
            return None
        known = unbroadcast(known)
        seen = known == 0 if known.is_floating_point() else known
        if bool(seen.all()):
            return False
        is_causal = bool((seen == torch.ones(queries, keys, dtype=torch.bool).tril()).all())
        hides = not known.is_floating_point() or bool((seen | (known <= torch.finfo(known.dtype).min)).all())
        return True if is_causal and hides else None

    def shared(mask: Value) -> Value:
        """The boolean mask, if this is one made additive. All layers share it, so it is judged once."""
        if (node := makers.get(mask)) and node.name == "aten.where.self":
            condition, *choices = leaves(node.operands)
            known = [None if each.ndim else constants.evaluate(each) for each in choices]
            if [None if each is None else each.item() for each in known] == [0, -torch.inf]:
                return condition
        return mask

    with internals.without_modes():
        for node in nodes:
            if node.name in (FORWARD, BACKWARD) and isinstance(mask := node.operands[-1], Value):
                query, key = leaves(node.operands)[1 if node.name == BACKWARD else 0 :][:2]
                if (is_causal := causality(shared(mask), query.shape[2], key.shape[2])) is not None:
                    node.operands = [*node.operands[:-1], None]
                    node.attrs = {**node.attrs, "is_causal": is_causal or node.attrs["is_causal"]}


def restore_groups(nodes: list[Node]) -> list[Node]:
    """The nodes with grouped attention in place of attention on repeated keys and values."""
    makers = {value: node for node in nodes for value in leaves(node.results)}
    users: dict[Value, list[Node]] = {}
    for node in nodes:
        for value in leaves(node.operands):
            users.setdefault(value, []).append(node)

    def unrepeated(x: Value) -> Value | None:
        """The [batch, groups, length, width] of which `x` is `unsqueeze(2).expand(...).reshape(...)`."""
        shapes = []
        for names in _VIEWS, ("aten.expand",), ("aten.unsqueeze",):
            shapes.append(x.shape)
            if x not in makers or makers[x].name not in names:
                return None
            x = leaves(makers[x].operands)[0]
        (batch, heads, *rest), groups = shapes[0], x.shape[1] if x.ndim == 4 else 0
        wanted = [(batch, groups, count, *rest) for count in (heads // max(groups, 1), 1)]
        return x if shapes[1:] == wanted and x.shape == (batch, groups, *rest) else None

    def summing(grad: Value, like: Value) -> Node | None:
        """The node that adds up a gradient's repeats, if nothing else reads them."""
        for names in _VIEWS, ("aten.sum.dim_IntList",):
            if len(users.get(grad, ())) != 1 or (user := users[grad][0]).name not in names:
                return None
            grad = leaves(user.results)[0]
        return (
            user
            if grad.shape == (*like.shape[:2], 1, *like.shape[2:]) and user.attrs["dim"] == (2,)
            else None
        )

    changed: dict[Node, Node] = {}
    for node in (node for node in nodes if node.name == FORWARD):
        query, *repeated = leaves(node.operands)[:3]
        if len(found := leaves(map(unrepeated, repeated))) < 2 or found[0].shape[1] != found[1].shape[1]:
            continue
        key, value = found
        grouped = {node: replace(node, operands=[query, key, value, node.operands[3]])}
        for back in users.get(leaves(node.results)[1], ()):
            grads, narrow = leaves(back.results)[1:3], [Value(key.tensor), Value(value.tensor)]
            operands = [*back.operands[:2], key, value, *back.operands[4:]]
            grouped[back] = replace(
                back, operands=operands, results=[back.results[0], *narrow, back.results[3]]
            )
            for grad, small in zip(grads, narrow):
                if total := summing(grad, small):
                    grouped[total] = Node(
                        "aten.unsqueeze", [small], total.results, {"dim": 2}, location=total.location
                    )
                elif grad in users:
                    grouped[node] = node
        if grouped[node] is not node:
            changed |= grouped
    for node in changed.values():
        if node.name in (FORWARD, BACKWARD):
            node.attrs = {**node.attrs, "enable_gqa": True}
    return [changed.get(node, node) for node in nodes]


def pair_draws(nodes: Sequence[Node]) -> None:
    """Give each attention with dropout the `salt` of its gradient, so that they drop the same weights."""
    salts: dict[Value, int] = {}
    for node in nodes:
        if node.name in (FORWARD, BACKWARD) and node.attrs["dropout_p"]:
            sums = leaves(node.results)[1] if node.name == FORWARD else leaves(node.operands)[5]
            node.attrs = {**node.attrs, "salt": salts.setdefault(sums, _FIRST_SALT + len(salts))}
