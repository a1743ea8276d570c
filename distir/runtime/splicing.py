"""One member's part in a `comm.splice`: the rows that it sends, and its shard from those that it gets."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from distir.dtypes import Array
from distir.errors import RunError
from distir.ops.kernel_helpers import working_dtype
from distir.ops.prim.splice import assembled, replaced, rows_at
from distir.planning.splice import Piece, Splice, routing
from distir.runtime.packing import Spans, joined, parted


class Splicing:
    """One member's side of a splice. A message holds the pieces for one peer, in the order of the runs."""

    def __init__(self, attrs: Mapping[str, Any], member: int) -> None:
        splice = Splice.from_attrs(attrs)
        splice.check()
        self._dim, self._fill, self._members = attrs["dim"], attrs["fill"], len(attrs["group"])
        if math.prod(splice.cuts) != self._members:
            raise ValueError(f"parts {list(splice.cuts)} do not make a group of {self._members}")
        routes = routing(splice)
        self._held = [splice.rows_held(size, member) for size in splice.sizes]
        self._size = splice.rows_held(splice.size, member)
        self._pieces = routes.arriving.get(member, ())
        self._leaving = sorted(routes.leaving.get(member, ()), key=lambda piece: piece.receiver)
        foreign = (at for at, piece in enumerate(self._pieces) if piece.sender != member)
        self._arriving = sorted(foreign, key=lambda at: self._pieces[at].sender)

    def _taken(self, arrays: Sequence[Array], piece: Piece) -> Array:
        return arrays[piece.run.operand][rows_at(self._dim, piece.run.sources)]

    def pack(self, arrays: Sequence[Array]) -> tuple[Array, Spans, Spans]:
        """The bytes to send, and the spans of what is sent and of what is received."""
        if (held := [array.shape[self._dim] for array in arrays]) != self._held:
            raise RunError(f"comm.splice has shards of {held} rows, not {self._held}")
        row = math.prod(replaced(arrays[0].shape, self._dim, 1)) * arrays[0].itemsize
        sent, received = [0] * self._members, [0] * self._members
        for piece in self._leaving:
            sent[piece.receiver] += piece.run.rows * row
        for at in self._arriving:
            received[self._pieces[at].sender] += self._pieces[at].run.rows * row
        data = joined([self._taken(arrays, piece) for piece in self._leaving] or [np.empty(0, np.uint8)])
        return data, Spans.consecutive(sent), Spans.consecutive(received)

    def unpack(self, arrays: Sequence[Array], reply: Array) -> Array:
        """The member's shard of the result. Narrow floats that overlap are added in float32."""
        shape, dtype, dim = arrays[0].shape, arrays[0].dtype, self._dim
        shapes = [replaced(shape, dim, self._pieces[at].run.rows) for at in self._arriving]
        arrived = dict(zip(self._arriving, parted(reply, shapes, [dtype] * len(shapes))))
        parts = (
            (piece.run.targets, arrived[at] if at in arrived else self._taken(arrays, piece))
            for at, piece in enumerate(self._pieces)
        )
        result = assembled(
            replaced(shape, dim, self._size), working_dtype(dtype.name), dim, self._fill, parts
        )
        return result.astype(dtype, copy=False)
