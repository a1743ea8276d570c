"""Reads a live Paddle program, by way of the records that its JSON would have.

Paddle's own serialiser is not used: it drops keywords and a dimension's second mesh axis, refuses
`dist_reshape`, and deletes ops from the program that it is given.
"""

import json
import re
from pathlib import Path
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from distir.dialects.attributes import ARRAY, attribute_of
from distir.dialects.types import describe
from distir.errors import FormatError, Location
from distir.formats.paddle.json_program import build_module
from distir.formats.paddle.library import import_paddle
from distir.formats.paddle.values import (
    DIST_TENSOR,
    MESH,
    NULL,
    OP_DIST,
    TENSOR_DIST,
    VEC,
    Record,
    dense_type,
)
from distir.graph.nodes import DIST_RESHAPE
from distir.support import paused_gc

_FRAME = re.compile(r'\s*File "(.*)", line (\d+), in .*')


def from_paddle(program: Any) -> ModuleOp:
    """The module of a `paddle.static.Program`, with exact constants and mesh axis names."""
    paddle = import_paddle()
    if not isinstance(program, paddle.pir.Program):
        raise FormatError(f"from_paddle takes a paddle.static.Program, not a {type(program).__name__}")
    walk = _Walk(paddle)
    with paused_gc():
        block = walk.block(program.global_block())
        module = build_module(block, iter(walk.locations))
    if walk.has_dist_reshape:
        for op in module.walk():
            if op.name == DIST_RESHAPE:
                for name, value in zip(("x_placements", "out_placements"), (*op.operands, *op.results)):
                    if (described := describe(value.type)) and described[1]:
                        op.attributes[name] = attribute_of(described[1].placements)
    return module


class _Walk:
    def __init__(self, paddle: Any) -> None:
        self.locations: list[Location | None] = []
        self.has_dist_reshape = False
        self._pir = paddle.base.core.pir
        self._library = str(Path(paddle.__file__).parent)
        self._numbers: dict[int, int] = {}

    def block(self, block: Any) -> Record:
        return {
            "args": list(map(self._argument, block.args())),
            "kwargs": [self._argument(value) | {"key": key} for key, value in sorted(block.kwargs().items())],
            "ops": [self._op(op) for op in block.ops if not _only_packs_weights(op)],
        }

    def _number(self, value: Any) -> int:
        return self._numbers.setdefault(value.hash(), len(self._numbers) + 1) if value.initialized() else 0

    def _argument(self, value: Any) -> Record:
        record = dense_type(list(value.shape), value.dtype.name.lower())
        if value.is_dense_tensor_array_type():
            record["#"] = "1.t_dense_tensor_array"
        return {"#": self._number(value), "TT": _typed(record, value.type())}

    def _op(self, op: Any) -> Record:
        name = op.name()
        self.has_dist_reshape |= name == DIST_RESHAPE
        try:
            # Paddle has no record for the placements of a dist_reshape, and so gives none for the rest.
            entries = [] if name == DIST_RESHAPE else json.loads(self._pir.get_attrs_map_json(op))
            types = [json.loads(line) for line in self._pir.get_outputs_type_json(op).splitlines()]
        except ValueError:
            raise FormatError(f"{name} has an attribute or a type that Paddle cannot export") from None
        attributes = {entry["N"]: entry["AT"] for entry in entries}
        self.locations.append(self._caller(attributes.pop("op_callstack", {"D": []})["D"]))
        if op.has_attr("op_dist_attr"):
            attributes["op_dist_attr"] = _op_dist(op.dist_attr)
        return {
            "#": name,
            "A": [{"N": key, "AT": record} for key, record in attributes.items()],
            "I": [{"%": self._number(value)} for value in op.operands_source()],
            "O": [
                {"%": self._number(value), "TT": _typed(record, value.type())}
                for value, record in zip(op.results(), types)
            ],
            "regions": [{"blocks": [self.block(block)]} for block in op.blocks()] if op.num_regions() else [],
        }

    def _caller(self, callstack: list[Record]) -> Location | None:
        """The innermost line outside Paddle that made an op."""
        for line in reversed(callstack):
            if (frame := _FRAME.fullmatch(line["D"])) and not frame[1].startswith(self._library):
                return Location(frame[1], int(frame[2]))
        return None


def _only_packs_weights(op: Any) -> bool:
    """Whether an op is part of a recurrent layer's packing of its weights for cuDNN, which nothing reads."""
    packer = op.operand_source(0).get_defining_op() if op.name() == "builtin.split" else op
    if packer is None or packer.name() != "pd_op.coalesce_tensor":
        return False
    users = [user for result in packer.results() for user in result.all_used_ops()]
    return all(
        user.name() == "builtin.split" and all(part.use_empty() for part in user.results()) for user in users
    )


def _typed(record: Record, live: Any) -> Record:
    """A type's record, with its layouts taken from the live type."""
    if record["#"] == VEC:
        return {"#": VEC, "D": list(map(_typed, record["D"], live.as_vec_type().as_list()))}
    if record["#"] == NULL or not (dist := live.as_dist_type()):
        return record
    dense = record["D"][0] if record["#"] == DIST_TENSOR else record
    return {"#": DIST_TENSOR, "D": [dense, _tensor_dist(dist.dist_attr())]}


def _mesh(mesh: Any) -> Record:
    return {"#": MESH, "D": [list(mesh.shape), mesh.process_ids, mesh.dim_names]}


def _tensor_dist(attr: Any) -> Record:
    """Only `placements_attr` keeps two mesh axes on one dimension."""
    mapping, placements = attr.dims_mapping, attr.placements_attr
    if placements:
        shards = [(axis, p.get_dim()) for axis, p in enumerate(placements) if p.is_shard()]
        mapping = [[axis for axis, dim in shards if dim % len(mapping) == at] for at in range(len(mapping))]
    pending = [(axis, int(kind)) for axis, kind in attr.partial_status.items()]
    return {"#": TENSOR_DIST, "D": [_mesh(attr.process_mesh), mapping, pending]}


def _op_dist(attr: Any) -> Record:
    def entry(live: Any) -> Record:
        if (array := live.as_array_attr()) is not None:
            return {"#": ARRAY, "D": [entry(array[at]) for at in range(len(array))]}
        tensor = live.as_tensor_dist_attr()
        return {"#": NULL} if tensor is None else _tensor_dist(tensor)

    sides = [list(map(entry, side)) for side in (attr.operands(), attr.results())]
    return {"#": OP_DIST, "D": [_mesh(attr.process_mesh), *sides, attr.chunk_id]}
