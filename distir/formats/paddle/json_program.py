"""Reads the JSON programs that `paddle.jit.save` and `serialize_pir_program` write."""

import marshal
import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue

from distir.dialects.attributes import ARRAY, BOOL, STRING, attribute_of
from distir.dialects.naming import create_op
from distir.dialects.types import NULL_TYPE, describe
from distir.dialects.verification import Verifier
from distir.dialects.xdsl_internals import fill_block
from distir.errors import DistirError, FormatError, Location
from distir.formats.json_text import read_json
from distir.formats.paddle.values import (
    DTYPE,
    INT_ARRAY,
    VERSION,
    Record,
    checked,
    read_type,
    read_value,
    write_value,
)
from distir.formats.paddle.versions import upgraded
from distir.graph.nodes import KEYWORD, PARAMETER
from distir.limits import MAX_NESTING, MAX_OPS
from distir.support import paused_gc

_DIALECTS = {"0": "builtin", "1": "pd_op", "2": "cf", "3": "custom_op"}
_NAME = re.compile(r"[A-Za-z_]\w*(\.\w+)*", re.ASCII)
_OP_START = re.compile(r'"#"\s*:\s*"(?!\d\.[at]_|region_|block_|NULL")')
_MALFORMED = (LookupError, TypeError, ValueError, AttributeError, OverflowError)
_PARAMETER_FLAGS = {
    "A": ("is_distributed", "is_parameter", "need_clip"),
    "OA": ("persistable", "stop_gradient", "trainable"),
}
"""A parameter stores these as bare 0s and 1s, in this order."""
_SCRATCH = "__non_persistable"
"""Marks the name of a parameter whose value is never saved, such as a recurrent layer's dropout state."""


def parse_json(text: str, filename: str = "<string>") -> ModuleOp:
    """The module of a program that Paddle saved as JSON."""
    with paused_gc():
        document, start = read_json(text, filename), Location(filename, 1)
        try:
            version = checked(int, document["base_code"]["version"])
            (region,) = document["program"]["regions"]
            (block,) = region["blocks"]
        except _MALFORMED:
            raise FormatError("this JSON is not a program saved by Paddle", start) from None
        if version > VERSION:
            raise FormatError(
                f"Paddle's format version {version} is later than {VERSION}, which distir reads", start
            )
        return build_module(block, _op_locations(text, filename), start, version)


def _op_locations(text: str, filename: str) -> Iterator[Location]:
    """The JSON library tells no positions, but ops are built in the order in which their names appear."""
    line, line_start, seen = 1, 0, 0
    for found in _OP_START.finditer(text):
        at = found.start()
        if breaks := text.count("\n", seen, at):
            line, line_start = line + breaks, text.rindex("\n", seen, at) + 1
        seen = at
        yield Location(filename, line, at - line_start + 1)


def build_module(
    block: Record,
    locations: Iterator[Location | None],
    start: Location | None = None,
    version: int = VERSION,
) -> ModuleOp:
    """The module for the record of a program's block. `locations` has each op's, outer ops first."""
    builder = _Builder(locations, start, version)
    try:
        body = builder.block(block, 0)
    except DistirError as error:
        raise FormatError(error.cause, error.location or builder.location) from None
    except _MALFORMED as error:
        cause = f"{error} is missing or unknown" if isinstance(error, KeyError) else error
        raise FormatError(f"malformed op: {cause}", builder.location) from None
    if body.args:
        raise FormatError("a program's outermost block takes no arguments", start)
    return ModuleOp(Region(body))


def _memoized(convert: Callable[[Record], Attribute]) -> Callable[[Record], Attribute]:
    """Most types and attributes repeat, and marshal turns a record into a key far quicker than it is read."""
    known: dict[bytes, Attribute] = {}

    def lookup(record: Record) -> Attribute:
        key = marshal.dumps(record, 2)  # later versions depend on reference counts
        if key not in known:
            known[key] = convert(record)
        return known[key]

    return lookup


class _Builder:
    def __init__(self, locations: Iterator[Location | None], start: Location | None, version: int) -> None:
        self.location = start
        self._locations, self._version = locations, version
        self._values: dict[int, SSAValue] = {}
        self._op_count, self._verifier = 0, Verifier()
        self._type, self._attribute = _memoized(read_type), _memoized(_read_attribute)

    def block(self, record: Record, depth: int) -> Block:
        if depth > MAX_NESTING:
            raise FormatError(f"regions nest more than {MAX_NESTING} deep")
        outer = len(self._values)
        block = Block(arg_types=[read_type(arg["TT"]) for arg in record["args"]])
        for arg, value in zip(record["args"], block.args):
            self._define(arg["#"], value)
        ops: list[Operation] = []
        for arg in record.get("kwargs", ()):
            name = attribute_of(checked(str, arg["key"]))
            ops.append(create_op(KEYWORD, [], [read_type(arg["TT"])], {"name": name}))
            self._define(arg["#"], ops[-1].results[0])
        for op in checked(list, record["ops"]):
            self._add_op(op, ops, depth)
        while len(self._values) > outer:  # a block's values end with it
            self._values.popitem()
        return fill_block(block, ops)

    def _add_op(self, record: Record, ops: list[Operation], depth: int) -> None:
        self.location = location = next(self._locations, self.location)
        self._op_count += 1
        if self._op_count > MAX_OPS:
            raise FormatError(f"a program has at most {MAX_OPS:,} ops")
        if record["#"] == "p":
            record = _expand_parameter(record)
        dialect, _, rest = checked(str, record["#"]).partition(".")
        name = _name(f"{_DIALECTS.get(dialect, dialect)}.{rest}")
        operands = [self._operand(operand["%"], ops) for operand in record["I"]]
        types = [self._type(result["TT"]) for result in record["O"]]
        entries = {
            _name(entry["N"]): entry["AT"]
            for entry in (*record["A"], *record.get("OA", ()))
            if entry["N"] != "op_callstack"
        }
        attributes = {
            key: self._attribute(each) for key, each in upgraded(name, entries, self._version).items()
        }
        regions = [
            Region([self.block(block, depth + 1) for block in region["blocks"]])
            for region in record.get("regions", ())
        ]
        self.location = location
        op = create_op(name, operands, types, attributes, regions, location)
        for result, value in zip(record["O"], op.results):
            self._define(result["%"], value)
        self._verifier.verify(op)
        ops.append(op)

    def _define(self, number: int, value: SSAValue) -> None:
        if checked(int, number) and self._values.setdefault(number, value) is not value:
            raise FormatError(f"value {number} is defined twice")

    def _operand(self, number: int, ops: list[Operation]) -> SSAValue:
        if checked(int, number) == 0:
            ops.append(create_op("pir.null", [], [NULL_TYPE], {}))
            return ops[-1].results[0]
        if number not in self._values:
            lost = "; Paddle leaves a block's keywords out of its JSON, so use distir.from_paddle"
            raise FormatError(f"value {number} is not defined{lost if number < 0 else ''}")
        return self._values[number]


def _read_attribute(record: Record) -> Attribute:
    value, kind = read_value(record)
    return attribute_of(value, kind=kind)


@lru_cache(4096)
def _name(name: Any) -> str:
    if not _NAME.fullmatch(checked(str, name)):
        raise FormatError(f"{name!r:.80} is not a name")
    return str(name)


def _expand_parameter(record: Record) -> Record:
    """A parameter's short record as an ordinary op's."""
    if _SCRATCH in record["A"][3]:
        return _zeros(record["O"])
    entries = [
        {"N": name, "AT": {"#": ARRAY, "D": [{"#": BOOL, "D": bool(flag)}]}}
        for key, names in _PARAMETER_FLAGS.items()
        for name, flag in zip(names, record.get(key, ()))
    ]
    entries.append({"N": "parameter_name", "AT": {"#": STRING, "D": record["A"][3]}})
    return {"#": PARAMETER, "I": [], "O": [record["O"]], "A": [*entries, *record.get("DA", ())]}


def _zeros(result: Record) -> Record:
    described = describe(read_type(result["TT"]))
    if described is None:
        raise FormatError("a parameter must be a tensor")
    tensor = described[0]
    about = {"shape": (tensor.shape, INT_ARRAY), "dtype": (tensor.dtype, DTYPE), "value": (0.0, "0.a_f64")}
    entries = [{"N": name, "AT": write_value(*kinded)} for name, kinded in about.items()]
    return {"#": "pd_op.full", "I": [], "O": [result], "A": entries}
