"""Merged ops: an op on merged dimensions, such as a batch times a sequence, that takes them still parted.

`prim.merged.pd_op.relu` is a `pd_op.relu` between reshapes. Its attribute `merged`, such as `"a_->a_"`, has a
letter for each dimension of that op's tensors that stands for several, and `parts` has each letter's sizes.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from string import ascii_lowercase
from typing import Any, NamedTuple

from distir.graph.nodes import MERGED, Node, Value, leaves
from distir.layout import DYNAMIC, Shape, Tensor
from distir.ops.builder import NodeBuilder
from distir.ops.rule import Call

Word = tuple[int, ...]
"""For each dimension of a merged tensor the number of its letter, or `PLAIN`. It is empty if all are."""
Words = tuple[tuple[Word, ...], ...]
"""A word for each tensor of each operand, or of each result."""
PLAIN = -1


class Merging(NamedTuple):
    """Which dimensions of an op's tensors are merged, and the parts of each."""

    operands: Words
    results: Words
    parts: tuple[Shape, ...]

    @classmethod
    def of(cls, merged: str, parts: Sequence[Shape]) -> "Merging":
        return cls(*_parsed(merged), tuple(map(tuple, parts)))

    @property
    def attrs(self) -> dict[str, Any]:
        def spelled(word: Word) -> str:
            return "".join("_" if letter == PLAIN else ascii_lowercase[letter] for letter in word)

        sides = (",".join("|".join(map(spelled, slot)) for slot in side) for side in self[:2])
        return {"merged": "->".join(sides), "parts": self.parts}

    def counts(self, word: Word) -> Shape:
        """How many dimensions of the parted tensor each one of the merged tensor stands for."""
        return tuple(1 if letter == PLAIN else len(self.parts[letter]) for letter in word)

    def tensor(self, parted: Tensor, word: Word) -> Tensor:
        """A tensor as the op itself sees it."""
        return Tensor(merged_shape(parted.shape, self.counts(word)), parted.dtype) if word else parted

    def call(self, call: Call) -> Call:
        """The call of the op itself."""
        attrs = {name: value for name, value in call.attrs.items() if name not in ("merged", "parts")}
        operands = mapped(self.tensor, call.operands, self.operands)
        results = None if call.results is None else mapped(self.tensor, call.results, self.results)
        return Call(call.name.removeprefix(MERGED), operands, attrs, results, call.location)

    def measured(self, tensors: Sequence[tuple[Sequence[Any], Word]]) -> list[Sequence[Any]]:
        """Each letter's sizes in the first of some parted shapes that has it, or else in `parts`."""
        found: list[Sequence[Any]] = list(self.parts)
        for shape, word in reversed(tensors):
            for letter, sizes in zip(word, runs(shape, self.counts(word)) if word else ()):
                if letter != PLAIN:
                    found[letter] = sizes
        return found


@lru_cache(maxsize=1 << 10)
def _parsed(merged: str) -> tuple[Words, Words]:
    def word(text: str) -> Word:
        return tuple(PLAIN if letter == "_" else ascii_lowercase.index(letter) for letter in text)

    operands, results = (
        tuple(tuple(map(word, slot.split("|"))) for slot in side.split(",")) for side in merged.split("->")
    )
    return operands, results


def merging_of(op: Call | Node) -> Merging:
    """What the attributes of a merged op say."""
    return Merging.of(op.attrs["merged"], op.attrs["parts"])


def is_part(node: Node, x: Value, dim: int) -> bool:
    """Whether a node is a merged op that merges this dimension of an operand with another dynamic one."""
    if not node.name.startswith(MERGED):
        return False
    merging = merging_of(node)
    return any(
        dim in run and [x.shape[at] for at in run].count(DYNAMIC) > 1
        for operand, word in paired(node.operands, merging.operands)
        if operand is x and word
        for run in runs(range(x.ndim), merging.counts(word))
    )


def mapped(convert: Callable[[Any, Word], Any], slots: Sequence[Any], words: Words) -> list[Any]:
    """Some operands or results, with each tensor converted by its word."""
    found: list[Any] = []
    for at, slot in enumerate(slots):
        each = words[at] if at < len(words) else ()
        if isinstance(slot, list):
            found.append([convert(item, each[n] if n < len(each) else ()) for n, item in enumerate(slot)])
        else:
            found.append(None if slot is None else convert(slot, each[0] if each else ()))
    return found


def paired(slots: Sequence[Any], words: Words) -> list[tuple[Any, Word]]:
    """Each tensor among some operands or results, with its word."""
    return leaves(mapped(lambda item, word: (item, word), slots, words))


def runs(items: Sequence[Any], counts: Shape) -> Iterator[Sequence[Any]]:
    """Consecutive runs of the given lengths."""
    if sum(counts) != len(items):
        raise ValueError(f"{len(items)} dimensions do not merge in runs of {list(counts)}")
    start = 0
    for count in counts:
        yield items[start : start + count]
        start += count


def merged_shape(shape: Shape, counts: Shape) -> Shape:
    """The shape in which each run of dimensions is one."""
    return tuple(DYNAMIC if DYNAMIC in run else math.prod(run) for run in runs(shape, counts))


def parted_sizes(sizes: Sequence[Any], word: Word, parts: Sequence[Sequence[Any]]) -> tuple[Any, ...]:
    """A merged tensor's sizes, with the parts of each letter in its place."""
    pairs = zip(sizes, word, strict=True)
    return tuple(size for n, letter in pairs for size in ([n] if letter == PLAIN else parts[letter]))


def is_spelled(shape: Shape) -> bool:
    """Whether a reshape can infer all that is dynamic in a shape."""
    return DYNAMIC not in shape or (shape.count(DYNAMIC) == 1 and 0 not in shape)


def merge(b: NodeBuilder, x: Value, counts: Shape, result: Value) -> None:
    """Append ops that make `result` from `x`, by merging runs of dimensions."""
    if is_spelled(result.shape):
        b.nodes.append(Node("prim.reshape", [x], [result], {"shape": result.shape}))
    else:
        flatten(b, x, counts, result)


def flatten(b: NodeBuilder, x: Value, counts: Shape, result: Value) -> None:
    """As `merge`, in ops whose dimensions may yet be kept parted."""
    for dim, count in enumerate(counts):
        if count > 1:
            x = b.op("flatten", x, start_axis=dim, stop_axis=dim + count - 1)
    b.nodes[-1].results = [result]


def part(b: NodeBuilder, x: Value, result: Value, sizes: Callable[[], Sequence[int | Value]]) -> None:
    """Append ops that reshape `x` to `result`. `sizes` is asked only if no constant spells that shape."""
    if is_spelled(result.shape):
        b.nodes.append(Node("prim.reshape", [x], [result], {"shape": result.shape}))
    else:
        shape = [b.full((), n, "int64") if isinstance(n, int) else n for n in sizes()]
        b.nodes.append(Node("pd_op.reshape", [x, shape], [result], {}))
