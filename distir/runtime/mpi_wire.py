"""Answers a rank's requests over MPI.

MPI only moves bytes. Its reductions round after each pair of terms and in an order of their own, may drop
a NaN, and in Open MPI saturate small integers. So terms are brought together and reduced as the simulator
reduces them, which gives the same bits.

A job with no async op uses MPI's collectives. One with any uses tagged messages between pairs instead of
MPI's non-blocking collectives. Those must be called in one order, which the later rounds of several flights
do not have, and they advance only while every member is inside MPI.
"""

from collections import Counter
from collections.abc import Callable, Generator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

import numpy as np
from mpi4py import MPI

from distir.dtypes import Array, combined
from distir.layout import chunk
from distir.runtime.collectives import Request
from distir.runtime.comm_ops import Asked
from distir.runtime.packing import Spans, bytes_of
from distir.runtime.rendezvous import Flight, Wait, single

R = TypeVar("R")
Channel = Callable[[Request], tuple[MPI.Intracomm, Sequence[int]]]
"""Gives the communicator for a request, and the place of each member in it."""
Rounds = Generator[list[MPI.Request], None, R]
"""Yields the messages that must complete before it can go on."""

_PAIRWISE, FAILED, _FIRST_TAG = range(3)
"""The tags of what `comm.send` sends, of notices of failure, and from there on of collectives."""
_RING_BLOCK = 1 << 15
"""MPICH's Allgatherv passes long shards round in blocks of this size. Sending each whole is faster."""
_GATHERED_BYTES = 1 << 16
"""Up to this many bytes of terms, an all-reduce is one all-gather, since latency outweighs the traffic."""
_SWAPPED_BYTES = 1 << 20
"""Up to this size, a pair swaps its whole terms. That moves as much as two rounds do, but sums twice."""


def spanned(buffer: Array, spans: Spans) -> Any:
    """A buffer as MPI's vector collectives take it."""
    return [buffer, spans.counts, spans.starts, MPI.BYTE]


@lru_cache(1024)
def _even(count: int, members: int) -> Spans:
    return Spans.consecutive([count] * members)


def _to_all(size: int, members: int) -> Spans:
    return Spans((size,) * members, (0,) * members, size)


@lru_cache(1024)
def _shares(elements: int, item_size: int, members: int) -> Spans:
    chunks = (chunk(0, elements, members, member) for member in range(members))
    return Spans.consecutive([(stop - start) * item_size for start, stop in chunks])


@lru_cache(1024)
def _trades(shares: Spans, me: int) -> tuple[Spans, Spans]:
    """What a member sends of the others' shares, and receives of its own."""
    others = [member != me for member in range(len(shares.counts))]
    leaving = tuple(count if is_other else 0 for count, is_other in zip(shares.counts, others))
    arriving = [shares.counts[me] if is_other else 0 for is_other in others]
    return shares._replace(counts=leaving), Spans.consecutive(arriving)


class _Collectives(NamedTuple):
    """A group's transfers by MPI's blocking collectives, which leave no message to complete."""

    comm: MPI.Intracomm
    me: int

    def all_to_all(self, data: Array, sent: Spans, reply: Array, received: Spans) -> list[MPI.Request]:
        self.comm.Alltoallv(spanned(data, sent), spanned(reply, received))
        return []

    def all_gather(self, data: Array, reply: Array, spans: Spans) -> list[MPI.Request]:
        n, largest = len(spans.counts), max(spans.counts)
        if spans == _even(largest, n):
            self.comm.Allgather([data, MPI.BYTE], [reply, MPI.BYTE])
        elif largest < _RING_BLOCK:
            self.comm.Allgatherv([data, MPI.BYTE], spanned(reply, spans))
        else:
            self.all_to_all(data, _to_all(data.size, n), reply, spans)
        return []

    def share(self, buffer: Array, spans: Spans) -> list[MPI.Request]:
        """An all-gather in which each member's shard is already in its place."""
        if len(set(spans.counts)) > 1:
            return self.all_gather(buffer[spans.of(self.me)].copy(), buffer, spans)
        self.comm.Allgather(MPI.IN_PLACE, [buffer, MPI.BYTE])
        return []

    def broadcast(self, buffer: Array, root: int) -> list[MPI.Request]:
        self.comm.Bcast([buffer, MPI.BYTE], root)
        return []


class _Messages(NamedTuple):
    """A group's transfers by non-blocking messages. Those of one tag arrive in the order of their rounds."""

    comm: MPI.Intracomm
    me: int
    places: Sequence[int]
    tag: int

    def _send(self, data: Array, member: int) -> MPI.Request:
        return self.comm.Isend([data, MPI.BYTE], self.places[member], self.tag)

    def _receive(self, buffer: Array, member: int) -> MPI.Request:
        return self.comm.Irecv([buffer, MPI.BYTE], self.places[member], self.tag)

    def _others(self) -> list[int]:
        """Each member begins with the next, so that they do not all send to one at once."""
        return [*range(self.me + 1, len(self.places)), *range(self.me)]

    def all_to_all(self, data: Array, sent: Spans, reply: Array, received: Spans) -> list[MPI.Request]:
        others = self._others()
        # Sends come first: posting a receive may copy a whole message, which the peers need not wait for.
        messages = [self._send(data[sent.of(at)], at) for at in others if sent.counts[at]]
        messages += [self._receive(reply[received.of(at)], at) for at in others if received.counts[at]]
        reply[received.of(self.me)] = data[sent.of(self.me)]
        return messages

    def all_gather(self, data: Array, reply: Array, spans: Spans) -> list[MPI.Request]:
        return self.all_to_all(data, _to_all(data.size, len(self.places)), reply, spans)

    def share(self, buffer: Array, spans: Spans) -> list[MPI.Request]:
        return self.all_gather(buffer[spans.of(self.me)], buffer, spans)  # NumPy skips a copy onto itself

    def broadcast(self, buffer: Array, root: int) -> list[MPI.Request]:
        if self.me != root:
            return [self._receive(buffer, root)]
        return [self._send(buffer, at) for at in self._others()]


_Wire = _Collectives | _Messages


def _all_gather(data: Array, spans: Spans, wire: _Wire) -> Rounds[Array]:
    reply = np.empty(spans.size, np.uint8)
    yield wire.all_gather(data, reply, spans)
    return reply


def _all_to_all(data: Array, sent: Spans, received: Spans, wire: _Wire) -> Rounds[Array]:
    reply = np.empty(received.size, np.uint8)
    yield wire.all_to_all(data, sent, reply, received)
    return reply


def _reduce_scatter(request: Request, spans: Spans, wire: _Wire, into: Array | None = None) -> Rounds[Array]:
    """A member's own term is read where it lies. In a pair, the other arrives where the result will be."""
    me, members, dtype = wire.me, len(request.group), request.dtype
    leaving, arriving = _trades(spans, me)
    total = np.empty(spans.counts[me], np.uint8) if into is None else into
    arrived = total if members == 2 else np.empty(arriving.size, np.uint8)
    yield wire.all_to_all(request.data, leaving, arrived, arriving)
    terms = [request.data[spans.of(me)] if at == me else arrived[arriving.of(at)] for at in range(members)]
    combined([term.view(dtype) for term in terms], request.reduction, total.view(dtype))
    return total


def _all_reduce(request: Request, wire: _Wire) -> Rounds[Array]:
    data, dtype, members = request.data, request.dtype, len(request.group)
    if data.size * members <= _GATHERED_BYTES:
        terms = yield from _all_gather(data, _even(data.size, members), wire)
        return bytes_of(combined(list(terms.view(dtype).reshape(members, -1)), request.reduction))
    if members == 2 and data.size <= _SWAPPED_BYTES:
        return (yield from _reduce_scatter(request, _to_all(data.size, members), wire))
    spans, total = _shares(data.size // dtype.itemsize, dtype.itemsize, members), np.empty_like(data)
    yield from _reduce_scatter(request, spans, wire, total[spans.of(wire.me)])
    yield wire.share(total, spans)
    return total


def _copy(request: Request, wire: _Wire) -> Rounds[Array]:
    reply = request.data if wire.me == request.root else np.empty(request.received.size, np.uint8)
    yield wire.broadcast(reply, request.root)
    return reply


def _answer(request: Request, wire: _Wire) -> Rounds[Array]:
    if request.kind == "all_reduce":
        return _all_reduce(request, wire)
    if request.kind == "reduce_scatter":
        return _reduce_scatter(request, request.sent, wire)
    if request.kind == "all_gather":
        return _all_gather(request.data, request.received, wire)
    if request.kind == "all_to_all":
        return _all_to_all(request.data, request.sent, request.received, wire)
    return _copy(request, wire)


def _messages(comm: MPI.Intracomm, places: Sequence[int], tag: int) -> _Messages:
    return _Messages(comm, places.index(comm.rank), places, tag)


class Blocking:
    """The transport of a job with no async op."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    def drive(self, talk: Generator[Asked, Any, R]) -> R:
        """Run a rank to its end."""
        try:
            request = next(talk)
            while True:
                assert isinstance(request, Request)
                reply = self._reply(request)
                del request  # its buffer need not outlive the collective
                request = talk.send(reply)
        except StopIteration as stop:
            result: R = stop.value
            return result

    def _reply(self, request: Request) -> Array:
        comm, places = self._channel(request)
        is_pair = request.kind == "send"
        wire = _messages(comm, places, _PAIRWISE) if is_pair else _Collectives(comm, comm.rank)
        rounds = _answer(request, wire)
        try:
            while True:
                for message in next(rounds):
                    message.Wait()
        except StopIteration as stop:
            reply: Array = stop.value
            return reply


class Overlapping:
    """The transport of a job with async ops. Whatever a rank waits for, all its flights move on meanwhile."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._started = Counter[tuple[int, ...]]()
        self._tags = (MPI.COMM_WORLD.Get_attr(MPI.TAG_UB) or 32767) - _FIRST_TAG
        self._active: dict[Rounds[None], list[MPI.Request]] = {}
        """Each flight that is under way, with the messages of its present round. It holds their buffers."""

    def drive(self, talk: Generator[Asked, Any, R]) -> R:
        """Run a rank to its end, and complete all that it has started."""
        reply = None
        try:
            while True:
                reply = self._reply(talk.send(reply))
        except StopIteration as stop:
            result: R = stop.value
        while self._active:
            self._progress(MPI.Request.Waitsome)
        return result

    def _reply(self, asked: Asked) -> Any:
        if isinstance(asked, Flight):
            self._advance(self._rounds(asked))
            return self._progress
        if isinstance(asked, Wait):
            flight = asked.flight
        else:
            self._advance(self._rounds(flight := Flight(single(asked))))
        while flight.request is not None:
            self._progress(MPI.Request.Waitsome)
        return flight.result

    def _rounds(self, flight: Flight[Request]) -> Rounds[None]:
        assert flight.request is not None
        group, tag = flight.request.group, _PAIRWISE
        if flight.request.kind != "send":  # members start a group's ops in one order, so they agree on this
            tag = _FIRST_TAG + self._started[group] % self._tags
            self._started[group] += 1
        wire = _messages(*self._channel(flight.request), tag)
        while flight.request is not None:
            flight.answer((yield from _answer(flight.request, wire)))

    def _advance(self, rounds: Rounds[None]) -> None:
        """Take a flight as far as it goes without waiting."""
        for messages in rounds:
            if not MPI.Request.Testall(messages):
                self._active[rounds] = messages
                return
        self._active.pop(rounds, None)

    def _progress(self, complete: Callable[[list[MPI.Request]], Any] = MPI.Request.Testsome) -> None:
        pending = [message for messages in self._active.values() for message in messages if message]
        if pending and complete(pending):
            for rounds in [rounds for rounds, messages in self._active.items() if not any(messages)]:
                self._advance(rounds)
