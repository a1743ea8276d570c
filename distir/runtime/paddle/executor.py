"""Hands straight-line programs to Paddle's Executor, on the CPU."""

import json
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Lock
from typing import Any, NamedTuple

import numpy as np

from distir.dialects.attributes import STRING
from distir.dtypes import Array, dtype_named
from distir.errors import RunError
from distir.formats.paddle.library import import_paddle
from distir.formats.paddle.values import DTYPE, INT_ARRAY, PLACE, VERSION, Record, write_type, write_value
from distir.graph.nodes import DATA, FETCH, Node, Slot, Value, Word, leaves
from distir.ops.analysis import overwritten

LIVE_EXECUTORS = 32
"""Each executor owns five threads, and takes about a millisecond to make again."""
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

    def operand(self, slot: Slot, copied: bool) -> int:
        """An in-place op gets copies, since the graph that it comes from is free of mutation."""
        if isinstance(slot, list):
            return self.add("builtin.combine", [self.operand(value, copied) for value in slot], [slot])[0]
        if slot is None:
            return 0
        return self.add("pd_op.assign", [self.numbers[slot]], [slot])[0] if copied else self.numbers[slot]

    def node(self, node: Node, attributes: Mapping[str, Record]) -> None:
        in_place = bool(overwritten(node.name, node.attrs))  # its kernel may use any operand as scratch
        operands = [self.operand(slot, in_place) for slot in node.operands]
        for slot, number in zip(node.results, self.add(node.name, operands, node.results, attributes)):
            members = self.add("builtin.split", [number], slot) if isinstance(slot, list) else [number]
            self.numbers.update(zip(leaves([slot]), members))


def write_program(
    inputs: Sequence[Value], ops: Mapping[Node, Mapping[str, Record]], outputs: Sequence[Value]
) -> str:
    """Paddle's JSON for nodes with their attributes' records. Like runs of ops give the same text."""
    writer = _Writer()
    for at, value in enumerate(inputs):
        about = {
            "name": write_value(f"in{at}", STRING),
            "shape": write_value(value.shape, INT_ARRAY),
            "dtype": write_value(value.dtype, DTYPE),
            "place": write_value(Word(), PLACE),
        }
        (writer.numbers[value],) = writer.add(DATA, [], [value], about)
    for node, attributes in ops.items():
        writer.node(node, attributes)
    for at, value in enumerate(outputs):
        about = {"name": write_value(f"out{at}", STRING), "col": write_value(at, "0.a_i32")}
        writer.add(FETCH, [writer.numbers[value]], [value], about)
    return _document(writer.ops)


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


class _Executor:
    """Paddle's Executor without its Python wrapper, which would need the whole process in static mode."""

    def __init__(self, document: str) -> None:
        self._core = core = import_paddle().base.core
        place = core.Place()
        place.set_place(core.CPUPlace())
        self._scope, self._lock = core.Scope(), Lock()
        self._plan = core.Plan([core.Job("default")], {"default": load_program(document)})
        self._executor = core.StandaloneExecutor(place, self._plan, self._scope)

    def run(self, arrays: Sequence[Array]) -> list[Array | None]:
        core, names = self._core, [f"in{at}" for at in range(len(arrays))]
        with self._lock:
            for name, array in zip(names, arrays):
                tensor = core.DenseTensor()
                tensor.set(
                    array.view(np.uint16) if array.dtype.name == "bfloat16" else array, core.CPUPlace()
                )
                core.set_feed_variable(self._scope, tensor, name, 0)
            tensors = self._executor.run(names, False)._move_to_list()
            return [np.array(tensor) if tensor._is_initialized() else None for tensor in tensors]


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
