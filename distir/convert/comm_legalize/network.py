"""The collectives that a target has, and those that it lacks in terms of them."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

from distir.convert.comm_legalize.local import Local
from distir.convert.comm_legalize.target import CommTarget
from distir.dtypes import NARROW
from distir.errors import Location
from distir.graph.nodes import Node, Value
from distir.layout import DYNAMIC, Tensor
from distir.planning.splice import Run

FEW_BYTES = 1 << 16
"""Terms of up to so many bytes in all are gathered whole, since a second collective would take longer."""


class Network(Local):
    """Emits one rank's collectives in `group`. Dimension 0 of a message runs over the members, in order."""

    def __init__(
        self, target: CommTarget, group: Sequence[int], rank: int, location: Location | None
    ) -> None:
        super().__init__(location)
        self.target, self.group, self.rank = target, tuple(group), rank
        self.size, self.me = len(group), group.index(rank)
        self._order = tuple(sorted(group)) if target.sorts_groups else self.group

    def _call(self, name: str, x: Value | None, result: Tensor, /, **attrs: Any) -> Value:
        carrier = self.target.carrier(result.dtype)
        operands = [] if x is None else [self.cast(x, carrier)]
        return self.cast(
            self.emit(f"comm.{name}", operands, Tensor(result.shape, carrier), **attrs), result.dtype
        )

    def _collective(self, name: str, x: Value, rows: int, /, **attrs: Any) -> Value:
        return self._call(name, x, Tensor((rows, *x.shape[1:]), x.dtype), group=self._order, **attrs)

    def _reordered(self, x: Value, old: Sequence[int], new: Sequence[int]) -> Value:
        rows, places = x.shape[0] // self.size, {rank: at for at, rank in enumerate(old)}
        runs = (Run(0, places[rank] * rows, at * rows, rows) for at, rank in enumerate(new))
        return self.splice([x], 0, x.shape[0], runs) if rows else x

    def reduces(self, tensor: Tensor, reduction: str) -> bool:
        """Whether the library's own reduction gives what distir's does.

        Its max and min lose NaN, its mean may overflow, and it rounds narrow floats after each term.
        """
        if tensor.dtype == "bool" or tensor.dtype in self.target.lacks:
            return False
        if tensor.dtype in NARROW and self.size > 2:
            return False
        if reduction in ("max", "min"):
            return not tensor.is_float
        return reduction == "sum" or (reduction == "prod" and "complex" not in tensor.dtype)

    def all_gather(self, x: Value) -> Value:
        gathered = self._collective("all_gather", x, self.size * x.shape[0], parts=(self.size,), dims=((0,),))
        return self._reordered(gathered, self._order, self.group)

    def all_to_all(self, x: Value) -> Value:
        """`x` has as many rows for each member."""
        rows = x.shape[0] // self.size
        if not self.target.all_to_all:
            runs = (Run(0, at * x.shape[0] + self.me * rows, at * rows, rows) for at in range(self.size))
            return self.splice([self.all_gather(x)], 0, x.shape[0], runs)
        counts, x = (rows,) * self.size, self._reordered(x, self.group, self._order)
        swapped = self._collective("all_to_all_v", x, x.shape[0], sent=counts, received=counts)
        return self._reordered(swapped, self._order, self.group)

    def reduce_scatter(self, x: Value, reduction: str) -> Value:
        """`x` has one row for each member, or any equal number where `scatters` holds."""
        rows = x.shape[0] // self.size
        if self.scatters(x.tensor, reduction):
            cut = {"parts": (self.size,), "dims": ((0,),), "picks": (-1,)}
            x = self._reordered(x, self.group, self._order)
            return self._collective("reduce_scatter", x, rows, reduce=reduction, **cut)
        if self.reduces(x.tensor, reduction) and not self.target.all_to_all:
            return self.rows(self.all_reduce(x, reduction), 0, self.me, 1)
        return self.reduce(self.all_to_all(x), reduction)

    def scatters(self, tensor: Tensor, reduction: str) -> bool:
        """Whether the library's own reduce_scatter serves."""
        return self.target.reduce_scatter and self.reduces(tensor, reduction)

    def all_reduce(self, x: Value, reduction: str) -> Value:
        """Unless `reduces` holds, `x` is [*dynamic, elements]."""
        if self.reduces(x.tensor, reduction):
            return self._call("all_reduce", x, x.tensor, group=self._order, reduce=reduction)
        *lead, count = x.shape
        if self.size == 2 or self.size * x.tensor.nbytes <= FEW_BYTES or not self.target.all_to_all:
            terms = self.all_gather(self.move(self.reshape(x, (*lead, 1, count)), len(lead), 0))
            return self.reshape(self.move(self.reduce(terms, reduction), 0, len(lead)), x.shape)
        # Together the two move what a ring's all_reduce does.
        share = -(-count // self.size)
        shares = self.reshape(self.rows(x, len(lead), 0, share * self.size), (*lead, self.size, share))
        total = self.all_gather(self.reduce_scatter(self.move(shares, len(lead), 0), reduction))
        flat = self.reshape(self.move(total, 0, len(lead)), (*lead, share * self.size))
        return self.rows(flat, len(lead), 0, count)

    def broadcast(self, x: Value | None, tensor: Tensor, root: int) -> Value:
        return self._call("broadcast", x, tensor, group=self._order, root=root)

    def send(self, x: Value, peer: int) -> None:
        x = self.cast(x, self.target.carrier(x.dtype))
        if self.target.send:
            self.nodes.append(Node("comm.send", [x], [], {"peer": peer}, location=self.location))
        else:
            self._call("broadcast", x, x.tensor, group=tuple(sorted((self.rank, peer))), root=self.rank)

    def recv(self, tensor: Tensor, peer: int) -> Value:
        if self.target.send:
            return self._call("recv", None, tensor, peer=peer)
        return self._call("broadcast", None, tensor, group=tuple(sorted((self.rank, peer))), root=peer)

    def swap(
        self, sent: Mapping[int, Value], received: Mapping[int, int], like: Value, most: int
    ) -> dict[int, Value]:
        """Send some rows to each of some ranks, and get `received[rank]` rows from each of others.

        The rows are like those of `like`. No member sends another more than `most`.
        """
        if not self.target.counts and self.target.send and DYNAMIC not in like.shape:
            return self.in_turn(sent, received, like)
        if self.target.counts:
            out = tuple(sent[rank].shape[0] if rank in sent else 0 for rank in self._order)
            counts = tuple(received.get(rank, 0) for rank in self._order)
            parts = [sent[rank] for rank in self._order if rank in sent]
            data = self.concat(parts, 0) if parts else self.rows(like, 0, 0, 0)
            buffer = self._collective("all_to_all_v", data, sum(counts), sent=out, received=counts)
            starts = dict(zip(self._order, accumulate(counts, initial=0)))
        else:
            starts = {rank: at * most for at, rank in enumerate(self.group)}
            runs = (Run(at, 0, starts[rank], part.shape[0]) for at, (rank, part) in enumerate(sent.items()))
            buffer = self.all_to_all(
                self.splice([*sent.values()] or [self.rows(like, 0, 0, 0)], 0, self.size * most, runs)
            )
        return {rank: self.rows(buffer, 0, starts[rank], count) for rank, count in received.items()}

    def in_turn(
        self, sent: Mapping[int, Value], received: Mapping[int, int], like: Value
    ) -> dict[int, Value]:
        """`swap` by sends. All ranks take their messages in one order, so none blocks for ever."""
        arrived = {}
        pairs = [(self.rank, peer) for peer in sent] + [(peer, self.rank) for peer in received]
        for sender, receiver in sorted(
            pairs, key=lambda pair: (pair[0] ^ pair[1], pair)
        ):  # disjoint pairs first
            if sender == self.rank:
                self.send(sent[receiver], receiver)
            else:
                arrived[sender] = self.recv(Tensor((received[sender], *like.shape[1:]), like.dtype), sender)
        return arrived
