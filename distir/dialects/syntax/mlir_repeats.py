"""Short cuts for MLIR text that repeats, as that of a model's layers does. xDSL's parser is slow.

xDSL still reads each distinct piece, once. What it made is then used wherever the same text comes again.
"""

import re
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar, cast

from xdsl.context import Context
from xdsl.dialects.builtin import FunctionType, UnknownLoc
from xdsl.ir import Attribute, Operation, Region, SSAValue, TypeAttribute

from distir.dialects.xdsl_internals import HookedParser, new_op, resume_from, type_of

T = TypeVar("T")

_LONGEST_LINE = 1 << 14
_REST_OF_LINE = re.compile(rf"[^\n]{{1,{_LONGEST_LINE}}}+(?=\n)")
_TENSOR = re.compile(r"(?:!pd_dist\.)?tensor<[^<>\n]*+(?:<[^<>\n]*+>)?>")
_DICTIONARY = re.compile(r"\{(?:[^{}<\n]++|<[^<>\n]++>|<)*+\}")
_SUFFIX = r"(?:[0-9]++|[a-zA-Z$._-][a-zA-Z0-9$._-]*+)"
_NAME, _NAMES = re.compile(f"%({_SUFFIX})"), f"%{_SUFFIX}(?:, %{_SUFFIX})*+"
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
    regions: tuple[Region, ...]


class RepeatParser(HookedParser):
    """A parser that remembers ops, attributes and types by their text."""

    def __init__(self, context: Context, text: str, filename: str) -> None:
        super().__init__(context, text, filename)
        self._text = text
        self._samples: dict[Hashable, _Sample] = {}
        self._phrases: dict[tuple[int, str], tuple[Any, int]] = {}
        """What each phrase gave, and how many characters it took."""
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

    def parse_optional_dictionary_attr_dict(self) -> dict[str, Attribute]:
        return dict(self._once(_DICTIONARY, self._dictionary))

    def parse_function_type(self) -> FunctionType:
        return self._once(_REST_OF_LINE, super().parse_function_type)

    def parse_optional_type(self) -> TypeAttribute | None:
        return self._once(_TENSOR, super().parse_optional_type)

    def _once(self, phrase: re.Pattern[str], parse: Callable[[], T]) -> T:
        """Parse what comes next, unless the same text has matched `phrase` before."""
        start = self.pos
        if not (match := phrase.match(self._text, start)):
            return parse()
        if known := self._phrases.get(key := (id(phrase), match[0])):
            resume_from(self, start + known[1])
            return cast(T, known[0])
        found = parse()
        if not self._text[match.end() : self.pos].strip():  # else it went on past the match
            self._phrases[key] = found, min(self.pos, match.end()) - start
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
        return super().parse_optional_dictionary_attr_dict()


def _sample(op: Operation, named: list[SSAValue]) -> _Sample | None:
    """None unless an op's operands are the values that its line names, each once.

    It may have regions that its text leaves out, as `linalg.matmul` has. Their ops have no location.
    """
    places = {id(value): at for at, value in enumerate(named)}
    order = [places.get(id(operand), -1) for operand in op.operands]
    spells_regions = any(
        type(inner.location) is not UnknownLoc for each in op.regions for inner in each.walk()
    )
    if spells_regions or op.successors or sorted(order) != list(range(len(named))):
        return None
    types = list(op.operand_types), list(op.result_types)
    return _Sample(type(op), order, *types, dict(op.attributes), dict(op.properties), op.regions)


def _repeated(sample: _Sample, named: list[SSAValue]) -> Operation | None:
    """The sample's op on other values, if they have the same types."""
    operands = [named[at] for at in sample.order]
    if list(map(type_of, operands)) != sample.operand_types:
        return None
    op = new_op(
        sample.kind,
        operands,
        sample.result_types,
        sample.attributes,
        [each.clone() for each in sample.regions],
    )
    op.properties.update(sample.properties)
    return op
