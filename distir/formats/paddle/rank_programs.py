"""Paddle's ops for the legal collectives, both ways. A table gives the ranks of each group's number."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from distir.errors import FormatError
from distir.formats.json_text import read_json
from distir.graph.nodes import DATA, Block, Node, Word, leaves
from distir.support import read_bytes

Groups = Mapping[int, tuple[int, ...]]
"""The ascending ranks of each `ring_id`."""

GROUPS = "groups.json"
KEY_PREFIX = "distir.key."
"""Followed by a random op's salt, it names the input that takes the two words of that op's key."""
_REDUCE_TYPES = ("sum", "max", "min", "prod")
_NAMES = {
    **{
        f"comm.{name}": f"pd_op.{name}"
        for name in ("all_reduce", "all_gather", "reduce_scatter", "broadcast")
    },
    "comm.all_to_all_v": "pd_op.all_to_all",
    "comm.send": "pd_op.send_v2",
    "comm.recv": "pd_op.recv_v2",
}
_OWN_NAMES = {theirs: ours for ours, theirs in _NAMES.items()}
RING_OPS = frozenset(_OWN_NAMES)


def ring_of(node: Node, rank: int) -> tuple[int, ...]:
    """The ranks of the group in which a legal `comm` op runs."""
    return tuple(node.attrs.get("group") or sorted((rank, node.attrs["peer"])))


def to_ring_op(node: Node, ring_id: int, ranks: tuple[int, ...]) -> Node:
    """Paddle's op for a legal, blocking `comm` op. A broadcast must have an operand on every rank."""
    attrs: dict[str, Any] = {"ring_id": ring_id, "nranks": len(ranks)}
    if "reduce" in node.attrs:
        attrs["reduce_type"] = _REDUCE_TYPES.index(node.attrs["reduce"])
    attrs |= {key: ranks.index(node.attrs[key]) for key in ("root", "peer") if key in node.attrs}
    if "peer" in attrs:
        (value,) = leaves([*node.operands, *node.results])
        attrs |= {"use_calc_stream": True, "out_shape": value.shape, "dtype": Word(value.dtype)}
    return replace(node, name=_NAMES[node.name], attrs=attrs, origin=None)


def _from_ring_op(node: Node, groups: Groups) -> Node:
    name, ranks = _OWN_NAMES[node.name], groups[node.attrs["ring_id"]]
    attrs: dict[str, Any] = {key: ranks[node.attrs[key]] for key in ("root", "peer") if key in node.attrs}
    if "peer" not in attrs:
        attrs["group"] = ranks
    if name in ("comm.all_reduce", "comm.reduce_scatter"):
        attrs["reduce"] = _REDUCE_TYPES[node.attrs.get("reduce_type", 0)]
    if name in ("comm.all_gather", "comm.reduce_scatter"):
        attrs |= {"parts": (len(ranks),), "dims": ((0,),), "picks": (-1,)}
    if name == "comm.all_to_all_v":
        counts = (leaves(node.operands)[0].shape[0] // len(ranks),) * len(ranks)
        attrs |= {"sent": counts, "received": counts}
    return replace(node, name=name, attrs=attrs, origin=None)


def read_back(block: Block, groups: Groups) -> Block:
    """A rank's program of Paddle's with `comm` ops for its collectives, and with its keys made again."""
    nodes = []
    for node in block.nodes:
        if node.blocks:
            node = replace(node, blocks=[read_back(inner, groups) for inner in node.blocks])
        elif node.name in RING_OPS:
            try:
                node = _from_ring_op(node, groups)
            except (LookupError, TypeError):
                raise FormatError(f"{node.name} does not fit {GROUPS}", node.location) from None
        elif node.name == DATA and node.attrs["name"].startswith(KEY_PREFIX):
            salt = int(node.attrs["name"].removeprefix(KEY_PREFIX))
            node = Node("prim.random_key", [None], node.results, {"salt": salt}, location=node.location)
        nodes.append(node)
    return replace(block, nodes=nodes)


def format_groups(groups: Groups, device: str) -> str:
    """The contents of `groups.json`."""
    rings = ",\n".join(f'    "{ring_id}": {json.dumps(ranks)}' for ring_id, ranks in groups.items())
    return f'{{\n  "device": "{device}",\n  "rings": {{\n{rings}\n  }}\n}}\n'


def read_groups(path: Path) -> tuple[Groups, str]:
    """The inverse of `format_groups`, from a file."""
    table = read_json(read_bytes(path).decode(errors="replace"), str(path))
    try:
        return {int(key): tuple(map(int, ranks)) for key, ranks in table["rings"].items()}, str(
            table["device"]
        )
    except (AttributeError, LookupError, TypeError, ValueError):
        raise FormatError(f"{path}: this is not a table of groups") from None
