"""Hands straight-line programs to Paddle's Executor, on the CPU."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Lock
from typing import Any, NamedTuple

import numpy as np

from distir.dialects.attributes import STRING
from distir.dtypes import Array, dtype_named, name_of
from distir.errors import RunError
from distir.formats.paddle.library import import_paddle
from distir.formats.paddle.values import DTYPE, INT_ARRAY, PLACE, VERSION, Record, write_type, write_value
from distir.graph.nodes import DATA, FETCH, Node, Slot, Value, Word, leaves
from distir.layout import DYNAMIC
from distir.ops.analysis import overwritten, replacements
from distir.ops.registry import lookup

LIVE_EXECUTORS = 32
"""Each executor owns five threads, and takes about a millisecond to make again."""
_COPY_INTO = "pd_op.assign_out_"
_FEW_ELEMENTS = 1024
"""A tensor with fewer is simply copied on its way to Paddle and back."""
_FLAGS = {"FLAGS_enable_pir_in_executor_trace_run": True, "FLAGS_eager_delete_tensor_gb": 2.0**-10}
"""By default the Executor hands ops to a pool of threads, which would fight other ranks for the cores. It
also wakes a thread to free each dead tensor; with these it does so for each megabyte of them."""
_PADDLE_ERRORS = (ValueError, RuntimeError, OSError, IndexError, TypeError, SystemError)


class OpInfo(NamedTuple):
    """What Paddle expects of every use of an op."""

    operands: int
    results: int
    attributes: tuple[str, ...]


def _op(
    name: str, operands: Iterable[int], results: list[Record], attributes: Mapping[str, Record]
) -> Record:
    return {
        "#": name.replace("pd_op.", "1.", 1).replace("builtin.", "0.", 1),
        "A": [{"N": key, "AT": record} for key, record in attributes.items()],
        "I": [{"%": number} for number in operands],
        "O": results,
        "OA": [],
    }


def _document(ops: list[Record]) -> str:
    region = {"#": "region_0", "blocks": [{"#": "block_0", "args": [], "ops": ops}]}
    header = {"magic": "pir", "trainable": False, "version": VERSION}
    return json.dumps({"base_code": header, "program": {"regions": [region]}})


def load_program(document: str) -> Any:
    """The `paddle.static.Program` of some JSON."""
    paddle = import_paddle()
    program = paddle.pir.Program()
    with TemporaryDirectory() as folder:  # Paddle reads programs only from files
        path = Path(folder, "program.json")
        path.write_text(document, encoding="utf-8")
        paddle.base.core.deserialize_pir_program(str(path), program, VERSION)
    return program


@cache
def op_info(name: str) -> OpInfo | None:
    """None if Paddle has no such op. Loading checks nothing, so a bare op can be loaded and asked."""
    if not name.startswith("pd_op."):
        return None
    try:
        program = load_program(_document([_op(name, [], [], {})]))
        (op,) = program.global_block().ops
        return OpInfo(len(op.get_input_names()), len(op.get_output_names()), tuple(op.get_attr_names()))
    except _PADDLE_ERRORS:
        return None


class _Writer:
    def __init__(self) -> None:
        self.ops: list[Record] = []
        self.numbers: dict[Value, int] = {}
        self.rooms: dict[Value, int] = {}
        """For some results of in-place ops, the input in whose memory they are to be made."""
        self._count = 0

    def add(
        self,
        name: str,
        operands: Sequence[int],
        results: Sequence[Slot],
        attributes: Mapping[str, Record] = {},
    ) -> list[int]:
        numbers = list(range(self._count + 1, self._count + 1 + len(results)))
        self._count += len(results)
        records = [{"%": number, "TT": write_type(slot)} for number, slot in zip(numbers, results)]
        self.ops.append(_op(name, operands, records, attributes))
        return numbers

    def data(self, name: str, value: Value) -> int:
        about = {
            "name": write_value(name, STRING),
            "shape": write_value(value.shape, INT_ARRAY),
            "dtype": write_value(value.dtype, DTYPE),
            "place": write_value(Word(), PLACE),
        }
        return self.add(DATA, [], [value], about)[0]

    def operand(self, slot: Slot, copied: bool) -> int:
        """An in-place op gets copies, since the graph that it comes from is free of mutation."""
        if isinstance(slot, list):
            return self.add("builtin.combine", [self.operand(value, copied) for value in slot], [slot])[0]
        if slot is None:
            return 0
        return self.add("pd_op.assign", [self.numbers[slot]], [slot])[0] if copied else self.numbers[slot]

    def node(self, node: Node, attributes: Mapping[str, Record]) -> None:
        pairs, entry = overwritten(node.name, node.attrs), lookup(node.name)
        # An in-place kernel may use any operand as scratch, but an optimizer's only reads its gradient.
        is_step = entry is not None and entry.optimizer_state
        copied = pairs.values() if is_step or not pairs else range(len(node.operands))
        moved = {
            at: self.add(_COPY_INTO, [self.numbers[old], self.rooms[new]], [old])[0]
            for result, at in pairs.items()
            for new, old in zip(node.results[result:][:1], node.operands[at:])
            if isinstance(new, Value) and isinstance(old, Value) and new in self.rooms
        }
        operands = [
            moved.get(at) or self.operand(slot, at in copied) for at, slot in enumerate(node.operands)
        ]
        for slot, number in zip(node.results, self.add(node.name, operands, node.results, attributes)):
            members = self.add("builtin.split", [number], slot) if isinstance(slot, list) else [number]
            self.numbers.update(zip(leaves([slot]), members))


def write_program(
    inputs: Sequence[Value], ops: Mapping[Node, Mapping[str, Record]], outputs: Sequence[Value]
) -> str:
    """Paddle's JSON for nodes with their attributes' records. Like runs of ops give the same text."""
    writer, kept = _Writer(), {new for node in ops for old, new in replacements(node) if _is_state(old, new)}
    writer.numbers = {value: writer.data(f"in{at}", value) for at, value in enumerate(inputs)}
    writer.rooms = {
        value: writer.data(f"room{at}", value) for at, value in enumerate(outputs) if value in kept
    }
    for node, attributes in ops.items():
        writer.node(node, attributes)
    columns = count()
    for at, value in enumerate(outputs):
        if value in kept:  # `out` is the room's memory, so this copies only if the kernel left the room
            writer.add(_COPY_INTO, [writer.numbers[value], writer.data(f"out{at}", value)], [value])
        else:
            about = {"name": write_value(f"out{at}", STRING), "col": write_value(next(columns), "0.a_i32")}
            writer.add(FETCH, [writer.numbers[value]], [value], about)
    return _document(writer.ops)


def _is_state(old: Value, new: Value) -> bool:
    """Whether an overwritten tensor is worth making in an array of ours, which spares two copies of it."""
    return old.tensor == new.tensor and DYNAMIC not in new.shape and new.tensor.size >= _FEW_ELEMENTS


def verify(document: str) -> None:
    """Paddle's own check of the operands and attribute kinds, which loading skips. Raises ValueError."""
    passes = import_paddle().pir.PassManager()
    passes.add_pass("dead_code_elimination_pass", {})  # the verifier can be reached only by running a pass
    try:
        passes.run(load_program(document))
    except _PADDLE_ERRORS as error:
        raise ValueError(f"Paddle refuses it: {_summary(error)}") from None


def _summary(error: Exception) -> str:
    text = str(error).rpartition("Error Message Summary:")[2].partition("[Hint:")[0]
    return f"{' '.join(text.split()).lstrip('- '):.600}"


@contextmanager
def _with_flags(core: Any) -> Iterator[None]:
    """Sets `_FLAGS`, which hold for the whole process, and puts the old values back."""
    flags = core.globals()
    before = {name: flags[name] for name in _FLAGS}
    try:
        for name, value in _FLAGS.items():
            flags[name] = value
        yield
    finally:
        for name, value in before.items():
            flags[name] = value


class _Executor:
    """Paddle's Executor without its Python wrapper, which would need the whole process in static mode."""

    def __init__(self, document: str) -> None:
        self._core = core = import_paddle().base.core
        place = core.Place()
        place.set_place(core.CPUPlace())
        self._scope, self._lock = core.Scope(), Lock()
        program = load_program(document)
        self._plan = core.Plan([core.Job("default")], {"default": program})
        self._executor = core.StandaloneExecutor(place, self._plan, self._scope)
        ops = (op for op in program.global_block().ops if op.name() == DATA)
        self._rooms = {
            int(name.removeprefix("room")): (op.result(0).shape, dtype_named(op.result(0).dtype.name.lower()))
            for op in ops
            if (name := op.attrs()["name"]).startswith("room")
        }

    def run(self, arrays: Sequence[Array]) -> list[Array | None]:
        """Paddle reads the arrays where they are, and overwrites none."""
        core, rooms = self._core, {at: np.empty(*room) for at, room in self._rooms.items()}
        feeds = {f"in{at}": array for at, array in enumerate(arrays)}
        feeds |= {f"{word}{at}": room for at, room in rooms.items() for word in ("room", "out")}
        with self._lock:
            for name, array in feeds.items():
                tensor = core.DenseTensor()
                bits = array.view(np.uint16) if name_of(array.dtype) == "bfloat16" else array
                tensor.set(bits, core.CPUPlace(), array.size >= _FEW_ELEMENTS and array.flags.aligned)
                core.set_feed_variable(self._scope, tensor, name, 0)
            with _with_flags(core):
                tensors = self._executor.run(list(feeds), False)._move_to_list()
            results = [np.array(tensor) if tensor._is_initialized() else None for tensor in tensors]
        for at in sorted(rooms):
            results.insert(at, rooms[at])
        return results


_executor = lru_cache(LIVE_EXECUTORS)(_Executor)


def run_program(document: str, arrays: Sequence[Array], dtypes: Sequence[str]) -> tuple[Array | None, ...]:
    """The outputs that Paddle computes for a program in its JSON."""
    try:
        results = _executor(document).run(arrays)
    except _PADDLE_ERRORS as error:
        raise RunError(f"Paddle failed on the ops that start here: {_summary(error)}") from None
    return tuple(
        array.view(dtype_named("bfloat16")) if array is not None and dtype == "bfloat16" else array
        for array, dtype in zip(results, dtypes)
    )
