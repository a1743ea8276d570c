"""Short cuts for MLIR text that repeats, as that of a model's layers does. xDSL's parser is slow.

xDSL still reads each distinct piece, once. What it made is then used wherever the same text comes again.
"""

import re
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from xdsl.context import Context
from xdsl.dialects.builtin import FunctionType
from xdsl.ir import Attribute, Operation, SSAValue

from distir.dialects.xdsl_internals import HookedParser, new_op, resume_from, type_of

_LONGEST_LINE = 1 << 14
_NAMES = r"%[-\w$.]++(?:, %[-\w$.]++)*+"
_NAME = re.compile(r"%([-\w$.]++)")
_OP_LINE = re.compile(rf'({_NAMES}) = ([^\n]{{1,{_LONGEST_LINE}}}+)\n\s*+(?={_NAMES} = |["}}])')
"""A line that defines values, and that the next line cannot continue."""
_ENTRY = re.compile(r'([A-Za-z_]\w*+) = (#[\w.]++<[^<>"\n]*+>|"[^"\\\n]*+"|\w++)(?:, (?=[A-Za-z_])|(\}))')
"""An entry of a dictionary, where it is plain to see where its value ends."""


class _Sample(NamedTuple):
    """An op as a line gave it. `order` has, for each operand, its place among those that the line names."""

    kind: type[Operation]
    order: list[int]
    operand_types: list[Attribute]
    result_types: list[Attribute]
    attributes: dict[str, Attribute]
    properties: dict[str, Attribute]


class RepeatParser(HookedParser):
    """A parser that remembers ops, attributes and types by their text."""

    def __init__(self, context: Context, text: str, filename: str) -> None:
        super().__init__(context, text, filename)
        self._text = text
        self._samples: dict[Hashable, _Sample] = {}
        self._phrases: dict[tuple[str, str], tuple[Any, int]] = {}
        self._values: dict[str, Attribute] = {}

    def parse_operation(self) -> Operation:
        line = _OP_LINE.match(self._text, self.pos)
        if line is None or "loc(" in line[2]:
            return super().parse_operation()
        results, pieces = _NAME.findall(line[1]), _NAME.split(line[2])
        key = self.enclosing_dialects(), len(results), *pieces[::2]
        named = [self.ssa_values.get(name, ()) for name in pieces[1::2]]
        if any(len(values) != 1 for values in named):  # not defined yet, or a tuple
            return super().parse_operation()
        values = [value for (value,) in named]
        if (sample := self._samples.get(key)) and (op := _repeated(sample, values)):
            for name, result in zip(results, op.results):
                self.define(name, result, self._text.index(f"%{name}", line.start()))
            resume_from(self, line.end())
            return op
        op = super().parse_operation()
        if self.pos == line.end() and len(op.results) == len(results) and (sample := _sample(op, values)):
            self._samples[key] = sample
        return op

    def parse_optional_attr_dict(self) -> dict[str, Attribute]:
        return dict(self._by_rest_of_line(self._dictionary))

    def parse_function_type(self) -> FunctionType:
        return self._by_rest_of_line(super().parse_function_type)  # type: ignore[no-any-return]

    def _by_rest_of_line(self, parse: Callable[[], Any]) -> Any:
        """Parse a phrase once for all lines that end alike."""
        text, start = self._text, self.pos
        stop = text.find("\n", start, start + _LONGEST_LINE)
        if stop < 0:
            return parse()
        key = parse.__name__, text[start:stop]
        if key in self._phrases:
            found, length = self._phrases[key]
            resume_from(self, start + length)
            return found
        found = parse()
        if not text[stop : self.pos].strip():  # else the phrase went on past the line
            self._phrases[key] = found, min(self.pos, stop) - start
        return found

    def _dictionary(self) -> dict[str, Attribute]:
        """A dictionary that is new as a whole, such as a parameter's, has mostly entries that are not."""
        start = self.pos
        found: dict[str, Attribute] = {}
        entry = _ENTRY.match(self._text, start + 1) if self._text.startswith("{", start) else None
        while entry and entry[1] not in found:
            if entry[2] not in self._values:
                resume_from(self, entry.start(2))
                value = self.parse_attribute()
                if self.pos != entry.end(2):
                    break
                self._values[entry[2]] = value
            found[entry[1]] = self._values[entry[2]]
            if entry[3]:
                resume_from(self, entry.end())
                return found
            entry = _ENTRY.match(self._text, entry.end())
        if self.pos != start:
            resume_from(self, start)
        return super().parse_optional_attr_dict()


def _sample(op: Operation, named: list[SSAValue]) -> _Sample | None:
    """None unless an op's operands are the values that its line names, each once, and it has no blocks."""
    places = {id(value): at for at, value in enumerate(named)}
    order = [places.get(id(operand), -1) for operand in op.operands]
    if op.regions or op.successors or sorted(order) != list(range(len(named))):
        return None
    types = list(op.operand_types), list(op.result_types)
    return _Sample(type(op), order, *types, dict(op.attributes), dict(op.properties))


def _repeated(sample: _Sample, named: list[SSAValue]) -> Operation | None:
    """The sample's op on other values, if they have the same types."""
    operands = [named[at] for at in sample.order]
    if list(map(type_of, operands)) != sample.operand_types:
        return None
    op = new_op(sample.kind, operands, sample.result_types, sample.attributes)
    op.properties.update(sample.properties)
    return op
