"""Writes a rank's program, once it has only Paddle's ops, as the JSON that Paddle loads."""

import json
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from itertools import count
from typing import Any

from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.ir import Block as IRBlock

from distir.convert.to_xdsl import write
from distir.dialects.attributes import ARRAY, BOOL, STRING, kind_of, value_of
from distir.dialects.naming import locate, pir_name
from distir.dialects.types import DTYPES, OpaqueType, VecType, describe
from distir.errors import CompileError
from distir.formats.paddle.schema import SCALAR, attributes_of
from distir.formats.paddle.values import NULL, PLACE, VEC, VERSION, Record, dense_type, write_value
from distir.graph.nodes import (
    CONTROL_FLOW,
    DATA,
    FETCH,
    INPUT_NAMES,
    OUTPUT_NAMES,
    SET_PARAMETER,
    Block,
    Word,
)
from distir.ops.analysis import overwritten
from distir.ops.registry import lookup
from distir.runtime.paddle.executor import op_info

_PREFIXES = {"builtin": "0", "pd_op": "1", "cf": "2"}
_NUMBER_KINDS = {bool: BOOL, int: "0.a_i64", float: "0.a_f64", complex: "0.a_c128"}
_OWN_ATTRIBUTES = frozenset({"salt", "call_index", "run_seed"})
_MOST_HOST_ELEMENTS = 64
"""A constant that is made on the CPU stays there only if it is as small as a shape."""


def to_json(program: Block, persistent: Collection[str], sets_parameters: bool = False) -> str:
    """The inputs in `persistent` become parameters, and the outputs are fetched or else set parameters."""
    writer = _Writer(persistent, sets_parameters)
    block = writer.block(write(replace(program, module=None, function=None), names_values=False).body.block)
    header = {"magic": "pir", "trainable": True, "version": VERSION}
    document = {"base_code": header, "program": {"regions": [{"#": "region_0", "blocks": [block]}]}}
    # A line for each op, so that errors can name one.
    return json.dumps(document, separators=(",", ":")).replace(',"QA":[]},{"#"', ',"QA":[]},\n{"#"') + "\n"


def _type(type_: Attribute) -> Record:
    if described := describe(type_):
        return dense_type(list(described[0].shape), described[0].dtype)
    if isinstance(type_, VecType):
        return {"#": VEC, "D": list(map(_type, type_.elements))}
    if not isinstance(type_, OpaqueType):
        return {"#": NULL}
    spelling = type_.spelling.data
    if array := re.fullmatch(r"pd_op\.tensor_array<(?:.*x)?(\w+)>", spelling):
        return {"#": "1.t_dense_tensor_array", "D": [dense_type([], DTYPES[array[1]])["D"][0], [], "NCHW"]}
    if spelling.startswith("cf."):
        return {"#": spelling.replace("cf.", "2.t_")}
    raise ValueError(f"distir cannot write the type {spelling}")


def _record(value: Any, kind: str) -> Record:
    if kind == PLACE:
        return {"#": PLACE, "D": [int(value == "Place(cpu)"), 0, ""]}
    if kind == f"{ARRAY} {SCALAR}":
        return {"#": ARRAY, "D": [_record(item, SCALAR) for item in value]}
    if kind == SCALAR:  # Paddle writes a double, which serves unless it would lose digits
        value = (
            float(value)
            if isinstance(value, float) or (isinstance(value, int) and abs(value) < 2**53)
            else value
        )
        kind = _NUMBER_KINDS[type(value)]
    return write_value(value, kind)


def _flags(name: str, values: Iterable[bool]) -> Record:
    return {"N": name, "AT": write_value(tuple(values), f"{ARRAY} {BOOL}")}


class _Writer:
    def __init__(self, persistent: Collection[str], sets_parameters: bool) -> None:
        self._persistent, self._sets_parameters = persistent, sets_parameters
        self._numbers: dict[SSAValue, int] = {}
        self._memory: dict[SSAValue, SSAValue] = {}
        """For the result of an in-place op, the value whose memory it has."""
        self._inputs: dict[str, SSAValue] = {}
        self._results, self._arguments = count(1), count(-1, -1)
        self._regions, self._columns = count(1), count()

    def block(self, block: IRBlock, number: int = 0) -> Record:
        self._numbers.update((arg, next(self._arguments)) for arg in block.args)
        args = [{"#": self._numbers[arg], "TT": _type(arg.type)} for arg in block.args]
        return {
            "#": f"block_{number}",
            "args": args,
            "ops": [each for op in block.ops for each in self._ops(op)],
        }

    def _ops(self, op: Operation) -> list[Record]:
        name, attrs = pir_name(op), {key: value_of(attr) for key, attr in op.attributes.items()}
        try:
            if name == "pir.null":
                self._numbers[op.results[0]] = 0
                return []
            if name in INPUT_NAMES:
                return [self._input(attrs[INPUT_NAMES[name]], op.results[0])]
            if name in OUTPUT_NAMES:
                return self._output(attrs[OUTPUT_NAMES[name]], op, "state" in attrs)
            return [self._compute(name, op, attrs)]
        except (ValueError, TypeError, KeyError) as error:
            raise CompileError(f"{name} cannot be given to Paddle: {error}", locate(op)) from None

    def _op(
        self, name: str, operands: Iterable[int], types: Iterable[Record], attributes: Mapping[str, Record]
    ) -> Record:
        dialect, _, rest = name.partition(".")
        results = [{"%": next(self._results), "TT": each} for each in types]
        return {
            "#": f"{_PREFIXES[dialect]}.{rest}",
            "A": [{"N": key, "AT": record} for key, record in attributes.items()],
            "I": [{"%": number} for number in operands],
            "O": results,
            "OA": [_flags("stop_gradient", [True] * len(results))],
            "QA": [],
        }

    def _input(self, name: str, value: SSAValue) -> Record:
        if not (described := describe(value.type)):
            raise ValueError("an input must be a tensor")
        attrs = {"name": name, "shape": described[0].shape, "dtype": Word(described[0].dtype)}
        record = self._op(DATA, [], [_type(value.type)], self._attributes(DATA, attrs, {}))
        self._inputs[name], self._numbers[value] = value, record["O"][0]["%"]
        if name in self._persistent:
            return {"#": "p", "A": [0, 1, 1, name], "DA": [], "O": record["O"][0], "OA": [1, 1, 1], "QA": []}
        return record

    def _output(self, name: str, op: Operation, is_state: bool) -> list[Record]:
        (value,), types = op.operands, [_type(op.operands[0].type)]
        number = self._numbers[value]
        self._numbers.update(dict.fromkeys(op.results, number))
        if is_state:
            if self._memory.get(value, value) is self._inputs[name]:
                return []
            return [self._op("pd_op.assign_out_", [number, self._numbers[self._inputs[name]]], types, {})]
        if self._sets_parameters:
            return [self._op(SET_PARAMETER, [number], [], {"parameter_name": write_value(name, STRING)})]
        attributes = self._attributes(FETCH, {"name": name, "col": next(self._columns)}, {})
        return [self._op(FETCH, [number], types, attributes)]

    def _compute(self, name: str, op: Operation, attrs: dict[str, Any]) -> Record:
        operands, types = [self._numbers[value] for value in op.operands], [_type(t) for t in op.result_types]
        if name.startswith(("builtin.", "cf.")) or name in CONTROL_FLOW:
            attributes = {"index": write_value(attrs["index"], "0.a_i32")} if "index" in attrs else {}
        elif info := op_info(name):
            made = describe(op.result_types[0]) if op.results else None
            if made and (made[0].ndim > 1 or made[0].size > _MOST_HOST_ELEMENTS):
                attrs.pop("place", None)
            attributes = self._attributes(name, attrs, op.attributes)
            operands += [0] * (info.operands - len(operands))
            types += [{"#": NULL}] * (info.results - len(types))
        else:
            raise ValueError("Paddle has no such op")
        record = self._op(name, operands, types, attributes)
        if self._sets_parameters:  # or the Executor would not find the results in the outer scope
            record["OA"].append(_flags("persistable", [True] * len(types)))
        self._numbers.update(zip(op.results, (result["%"] for result in record["O"])))
        for result, at in overwritten(name, attrs).items():
            if result < len(op.results) and at < len(op.operands):
                self._memory[op.results[result]] = self._memory.get(op.operands[at], op.operands[at])
        if op.regions:
            record["regions"] = [
                {"#": f"region_{number}", "blocks": [self.block(region.block, number)]}
                for region, number in zip(op.regions, self._regions)
            ]
        return record

    def _attributes(
        self, name: str, attrs: Mapping[str, Any], given: Mapping[str, Attribute]
    ) -> dict[str, Record]:
        """Just those that Paddle's op has, each of its true kind."""
        info, schema, entry = op_info(name), attributes_of(name), lookup(name)
        assert info is not None
        read = (entry.kernel_attrs if entry else frozenset()).intersection(attrs)
        if unknown := read - _OWN_ATTRIBUTES - set(info.attributes):
            raise ValueError(f"Paddle's has no attribute {min(unknown)}")
        # Where an attribute is left out, the program means what distir's kernel takes it to be.
        own_defaults = {
            key: each for key, each in (entry.kernel_defaults if entry else {}).items() if each is not None
        }
        records = {}
        for key in info.attributes:
            kind, default = schema.get(key) or (key in given and kind_of(given[key]), None)
            if (value := attrs.get(key, own_defaults.get(key, default))) is None:
                raise ValueError(f"it lacks the attribute {key}")
            if not kind:
                raise ValueError(
                    f"the kind of its attribute {key} is unknown: load the model from Paddle's JSON"
                )
            records[key] = _record(value, kind)
        return records
