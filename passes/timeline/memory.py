"""The bytes that one rank holds, from node to node and from micro-batch to micro-batch."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from distir.graph.nodes import ACCUMULATE, COLLECT, INPUT_NAMES, OUTPUT_NAMES, WAIT, Node, Value, leaves, uses
from distir.graph.phases import Phase

from .meter import Meter, Usage

Metered = list[tuple[Node, Usage]]
"""The nodes of a task in which a rank has a part, with what each takes of it."""


class Crest(NamedTuple):
    """A task at its fullest: the bytes held while each of its nodes runs, and the trips that each task of the
    phase has done by then."""

    held: NDArray[np.int64]
    done: tuple[int, ...]


class Buffer(NamedTuple):
    """Memory that is held from one position to another, both included. `value` is the first to have it."""

    value: Value
    maker: Node
    size: int
    first: int
    last: int


class Holdings:
    """One rank's memory. Inputs and outputs stay for the whole run; anything else goes after its last use.

    Positions count the rank's nodes in the order of the text, where a loop's body stands once. Each loop has
    a position of its own on either side, at which its totals begin and what it captures ends.
    """

    def __init__(
        self, phases: Sequence[Phase], tasks: Sequence[Sequence[Metered]], meter: Meter, rank: int
    ) -> None:
        self._meter, self._rank = meter, rank
        self.starts: list[list[int]] = []
        """For each phase, the position of each task's first node, and then the position after its last."""
        at = 0
        for metered in tasks:
            self.starts.append(np.cumsum([at + 1, *map(len, metered)]).tolist())
            at = self.starts[-1][-1] + 1
        self.length = at + 1
        self._inner: dict[int, int] = {}
        self.buffers = self._buffers(phases, tasks)
        self.crests = self._crests(phases)
        self.filled = [
            [(at, crest) for at, crest in enumerate(each) if crest.held.size] for each in self.crests
        ]
        """For each phase, the tasks in which the rank has a part."""
        self.peak = max(int(crest.held.max(initial=0)) for each in self.crests for crest in each)

    @property
    def resident(self) -> int:
        """The most that is held throughout a phase, which no order within it can free."""
        spans = [(starts[0], starts[-1] - 1) for starts in self.starts]
        return max(
            sum(b.size for b in self.buffers if b.first < start and b.last > stop) for start, stop in spans
        )

    def growth(self, phase: int, task: int) -> int:
        """By how many bytes a run of a task leaves more held than it found."""
        start, stop = self.starts[phase][task : task + 2]
        return int(self._before[stop] - self._before[start])

    def live_at_peak(self) -> list[Buffer]:
        """The buffers that one micro-batch has at the position of the peak."""
        positions = (
            starts[task] + int(crest.held.argmax())
            for starts, crests in zip(self.starts, self.filled)
            for task, crest in crests
            if crest.held.max() == self.peak
        )
        at = next(positions, 0)
        return [buffer for buffer in self.buffers if buffer.first <= at <= buffer.last]

    def _buffers(self, phases: Sequence[Phase], tasks: Sequence[Sequence[Metered]]) -> list[Buffer]:
        born: dict[Value, int] = {}
        last: dict[Value, int] = {}
        made: list[tuple[int, int, Node, Usage, list[Value]]] = []
        in_flight: dict[Value, list[Value]] = {}
        for phase, metered, starts in zip(phases, tasks, self.starts):
            begin, end = starts[0] - 1, starts[-1]
            for at, (node, usage) in enumerate((each for task in metered for each in task), starts[0]):
                read, results, first = uses(node), leaves(node.results), at
                if node.name == WAIT:  # what is sent must stay until it has gone
                    read += [sent for value in read for sent in in_flight.get(value, ())]
                elif usage.transfer and results:
                    in_flight[results[0]] = read
                elif node.name in INPUT_NAMES:
                    first = 0
                elif phase.trips and node.name in (ACCUMULATE, COLLECT):
                    first = begin
                for value in read:
                    last[value] = end if phase.trips and born.get(value, at) <= begin else at
                for value in results:
                    born[value], last[value] = first, at if first == at else end
                made.append((first, at, node, usage, results))
        for _, _, node, _, results in made:
            if node.name in INPUT_NAMES or node.name in OUTPUT_NAMES:
                last.update(dict.fromkeys([*leaves(node.operands), *results], self.length - 1))
        return self._shared(made, last)

    def _shared(
        self, made: list[tuple[int, int, Node, Usage, list[Value]]], last: dict[Value, int]
    ) -> list[Buffer]:
        """The buffers, in which a view or an in-place result shares that of its operand."""
        buffers: list[Buffer] = []
        place: dict[Value, int] = {}
        for first, at, node, usage, results in made:
            if node.blocks:
                self._inner[at] = self._peak_inside(node)
            if usage.is_view:
                shared = dict(zip(results, leaves(node.operands)))
            elif first != at:
                shared = dict(zip(results, leaves(node.operands[1:])))
            elif pairs := self._meter.replacements(node):
                shared = {new: old for old, new in pairs if last[old] in (at, self.length - 1)}
            else:
                shared = {}
            for value, size in zip(results, usage.sizes):
                if value in shared and shared[value] in place:
                    old = buffers[index := place.setdefault(value, place[shared[value]])]
                    if last[value] > old.last:
                        buffers[index] = Buffer(*old[:-1], last[value])
                elif size:
                    place[value] = len(buffers)
                    buffers.append(Buffer(value, node, size, first, last[value]))
        return buffers

    def _peak_inside(self, node: Node) -> int:
        """The most that a branch or a loop holds of its own."""
        meter, rank, peaks = self._meter, self._rank, [0]
        for block in node.blocks:
            here = [each for each in block.nodes if any(rank in mesh for mesh in meter.meshes(each))]
            metered = [(each, meter.usage(each, rank)) for each in here]
            metered.append((Node(WAIT, block.yields, [], {}), Usage(0, 0.0, ())))
            peaks.append(Holdings([Phase([here])], [[metered]], meter, rank).peak)
        return max(peaks)

    def _crests(self, phases: Sequence[Phase]) -> list[list[Crest]]:
        changes = np.zeros(self.length + 1, np.int64)
        if self.buffers:
            sizes, firsts, lasts = np.array([buffer[2:] for buffer in self.buffers], np.int64).T
            np.add.at(changes, firsts, sizes)
            born = changes.copy()
            np.subtract.at(changes, lasts + 1, sizes)
        else:
            born = changes
        held = np.cumsum(changes)
        self._before = before = held - born
        held[list(self._inner)] += np.array(list(self._inner.values()), np.int64)
        crests = []
        for phase, starts in zip(phases, self.starts):
            entry = before[starts].tolist()
            fullest: list[tuple[int, tuple[int, ...]]] = [(-1, ())] * len(phase.tasks)
            live, done = entry[0], [0] * len(phase.tasks)
            for task, _ in phase.runs():
                if starts[task] < starts[task + 1]:
                    if live > fullest[task][0]:
                        fullest[task] = live, tuple(done)
                    live += entry[task + 1] - entry[task]
                done[task] += 1
            crests.append(
                [
                    Crest(held[start:stop] + (live - alone if start < stop else 0), trips)
                    for (live, trips), alone, start, stop in zip(fullest, entry, starts, starts[1:])
                ]
            )
        return crests
