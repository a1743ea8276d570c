"""An op's entry: its kernel, its rule, and every other fact that the passes and the runtime ask for."""

import inspect
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from typing import Any, NamedTuple

from distir.errors import CompileError
from distir.layout import Shape
from distir.ops.domains import Domain
from distir.ops.rule import Call, Rule


class Aliasing(Enum):
    """How a result shares an operand's memory, where it does not simply take the operand's place."""

    RESHAPED = "reshaped"
    """Both names hold the same elements from then on, each in its own shape."""
    RETYPED = "retyped"
    """The result may have another dtype or size, and is then no value of the operand's name."""
    PARTIAL = "partial"
    """Operands and results overlap in part, which distir does not follow."""


class Load(NamedTuple):
    """One element of a tensor array, or all of them joined along an `axis`, which is new if it `stacks`."""

    axis: int | None = None
    stacks: bool = False


UNMODELLED = "unmodelled"
"""The attribute that marks an upstream op on types, or with a region, that its entry does not cover."""

Changes = Mapping[str | int, Any]
"""Attributes (by name) and constant operands (by index) that replace those of a use of an op."""


@dataclass(frozen=True)
class OpDef:
    """All that distir knows about one op."""

    name: str
    kernel: Callable[..., Any] | None
    """`kernel(*operands, **attrs)` on NumPy arrays; it is given only the attributes that it names as
    keyword-only parameters. It returns an array or a tuple of results, and changes no operand.

    If it names `unused`, it may give None for the results listed there. If it names `writable`, it may
    overwrite the operands listed there, which are among those that the op `overwrites`."""
    rule: Callable[[Call], Rule] | None
    expand: Callable[..., Any] | None = None
    """`expand(builder, *operands, **attrs)` says the op in simpler ones, on global values."""
    localize: Callable[[Call, Call], Changes] | None = None
    """From the global call and a rank's call, what differs on that rank, such as the shape of a reshape."""
    overwrites: Mapping[int, int] | Callable[[Mapping[str, Any]], Mapping[int, int]] | None = None
    """For an in-place op, the operand that each result replaces; or that as a function of the attributes."""
    keeps_types: bool = False
    """Whether each result has the type of the operand that it replaces, where Paddle may declare another."""
    aliasing: Aliasing | None = None
    """How a result shares an operand's memory, where it does not simply take the operand's place."""
    fold: Callable[[Call], Sequence[Any] | None] | None = None
    """The elements of the result, where they are few and known at compile time."""
    extra_attrs: tuple[str, ...] = ()
    """Attributes that the kernel and the expansion take as `**attrs`, such as one named `lambda`."""
    echoes: Mapping[int, int] | None = None
    """Results that only repeat an operand, whose users read that operand instead."""
    own_kernel_only: bool = False
    """Whether Paddle's kernel must not stand in: it would read an echoed operand or a by-product, or errs."""
    dtypes: Callable[[Call], Sequence[str]] | None = None
    """The true result dtypes of an op for which Paddle declares others."""
    operand_count: int | None = None
    """How many operands the op takes, where the kernel's signature does not say."""
    bounded: bool | Collection[int] | Callable[[Call], bool] = False
    """Whether the first result cannot be infinite: always, if the listed operands cannot, or by the call."""
    open_ended: bool = False
    """Whether the kernel takes an integer type's limit, even when cut to six digits, for no bound at all."""
    random: bool | Callable[[Mapping[str, Any]], bool] = False
    """Whether the op draws from a generator that distir does not control, so that replicas would differ;
    or that as a function of the attributes."""
    stores: int | None = None
    """The operand that the op puts into a tensor array."""
    loads: Callable[[Mapping[str, Any]], Mapping[int, Load]] | None = None
    """From the attributes, the results that are made of a tensor array's elements."""
    stateful: bool = False
    """Whether the op changes or reads an object, such as a stack, that other ops change. It must run, and in
    its order among them."""
    gradient: bool = False
    """Whether the op is handed its forward op's by-products, which its kernel does not read."""
    always_expanded: bool | Callable[[Mapping[str, Any]], bool] = False
    """Whether the search is given the expansion instead, or that as a function of the attributes. Such an op
    takes lists of tensors that lie each in its own way, or its target's kernel would draw other numbers."""
    optimizer_state: Collection[int] = ()
    """Operands that, as inputs with no annotation, are laid out as the first operand is."""
    shape_only: Collection[int] | Callable[[Call], Collection[int]] = ()
    """Operands of which the kernel reads the shape and the dtype, but no element."""
    reads: Mapping[int, Collection[int]] | None = None
    """For an op whose results can each be left out, the operands whose elements each of them needs."""
    gives_extent: bool = False
    """Whether the result is the size of the operand's dimension `dim`."""
    rematerialized: bool | Callable[[Call], bool] = False
    """Whether the op is so cheap that each user gets a copy of its own, made in the layout that it needs."""
    gives_shape: bool = False
    """Whether the result lists the sizes of the operand."""
    moves_sizes: bool = False
    """Whether the kernel only moves the first operand's elements, so that sizes can be followed through."""
    multiplies_sizes: bool = False
    """Whether the kernel takes arrays of symbolic sizes, since it only multiplies or divides."""
    repeats: int | None = None
    """The operand that says how often, or up to which sizes, the first operand's elements are repeated."""
    unread_sizes: Mapping[int, int] = field(default_factory=dict)
    """For an operand that is a shape, how many of its first sizes the kernel ignores."""
    broadcasts: bool = False
    """Whether each result is one of a list of tensors, broadcast against the others."""
    counts: Callable[[Call], bool] | None = None
    """Whether a call gives 0, 1, 2..."""
    joins: Callable[[Call], int] | None = None
    """The axis of the result along which a list of tensors is joined."""
    takes_points: bool = False
    """Whether the op reads its first operand at the coordinates along the last dimension of its second."""
    shape_operand: Callable[[Call], int | None] | None = None
    """The operand that spells the shape of the result."""
    fix_shape: Callable[[Call, Sequence[int | None]], Changes | None] | None = None
    """What makes a computed shape a constant. It is given each size of the result: a number, DYNAMIC, or
    None where it is the size of the operand's same dimension. A None in its answer stays as computed."""
    reshapes: bool = False
    """Whether the op keeps its operand's elements in order, and changes only the shape."""
    unreshapes: bool = False
    """Whether the op is the gradient of such an op. It takes that op's operand, and its result's gradient."""
    splices: bool = False
    """Whether the op copies `runs` of rows along `dim`, so that ranks exchange those that they lack."""
    local_op: Callable[[Call], tuple[str, Mapping[str, Any]] | None] | None = None
    """From a rank's call, the name and the attributes of another op that it runs in this one's place."""
    corrected: Callable[[Call], Sequence[Shape | None]] | None = None
    """The true shape of each result, where Paddle may have declared a wrong one."""
    domain: Domain = field(default_factory=Domain)
    predefined: bool = False
    """Whether `register_op` may replace the entry, as a host compiler may for an upstream op."""

    def check_use(self, operands: int, attrs: Mapping[str, Any]) -> None:
        """Refuse a use that the kernel cannot take. A ufunc would write to a spare operand."""
        least, most, required = self._needs
        if not least <= operands <= most:
            counts = (
                least if least == most else f"at least {least}" if operands < least else f"at most {most}"
            )
            raise CompileError(f"{self.name} takes {counts} operand{'s' * (counts != 1)}, not {operands}")
        for name in required:
            if name not in attrs:
                raise CompileError(f"{self.name} lacks the attribute {name!r}")

    @cached_property
    def _needs(self) -> tuple[int, float, list[str]]:
        """The fewest and the most operands, and the attributes that have no default."""
        required = [
            p.name
            for p in _parameters(self.kernel)
            if p.kind is p.KEYWORD_ONLY and p.default is p.empty and p.name not in _SUPPLIED
        ]
        count = getattr(self.kernel, "nin", None) if self.operand_count is None else self.operand_count
        if count is not None:
            return count, count, required
        if not inspect.isfunction(self.kernel):
            return 0, math.inf, required
        code = self.kernel.__code__
        most = math.inf if code.co_flags & inspect.CO_VARARGS else code.co_argcount
        return code.co_argcount - len(self.kernel.__defaults__ or ()), most, required

    def overwritten(self, attrs: Mapping[str, Any]) -> Mapping[int, int]:
        """The operand that each result replaces, in a use of the op with these attributes."""
        return self.overwrites(attrs) if callable(self.overwrites) else self.overwrites or {}

    def shape_operands(self, call: Call) -> Collection[int]:
        """The operands of a call that are read for their shape alone."""
        return self.shape_only(call) if callable(self.shape_only) else self.shape_only

    def unread(self, operands: int, results: Collection[int]) -> set[int]:
        """Which of so many operands have no bearing on these results."""
        return set(range(operands)).difference(*map(self.reads.__getitem__, results)) if self.reads else set()

    def is_rematerialized(self, call: Call) -> bool:
        """Whether each user of a call's result gets a copy of the call."""
        return self.rematerialized(call) if callable(self.rematerialized) else self.rematerialized

    def is_always_expanded(self, attrs: Mapping[str, Any]) -> bool:
        """Whether a use of the op with these attributes is replaced by its expansion, however it is split."""
        return self.always_expanded(attrs) if callable(self.always_expanded) else self.always_expanded

    def is_random(self, attrs: Mapping[str, Any]) -> bool:
        """Whether two runs of the op with these attributes may differ."""
        return self.random(attrs) if callable(self.random) else self.random

    @cached_property
    def kernel_attrs(self) -> frozenset[str]:
        return _keywords(self.kernel).union(self.extra_attrs)

    @cached_property
    def kernel_defaults(self) -> Mapping[str, Any]:
        named = (p for p in _parameters(self.kernel) if p.kind is p.KEYWORD_ONLY)
        return {p.name: p.default for p in named if p.default is not p.empty}

    @cached_property
    def expand_attrs(self) -> frozenset[str]:
        return _keywords(self.expand).union(self.extra_attrs)


_SUPPLIED = ("salt", "run_seed", "call_index", "unused", "writable")
"""What a kernel may name although no op carries it."""


def changed_attrs(attrs: Mapping[str, Any], changes: Changes) -> Mapping[str, Any]:
    """An op's attributes, with those that `changes` replaces."""
    named = {key: value for key, value in changes.items() if isinstance(key, str)}
    return {**attrs, **named} if named else attrs


def _parameters(function: Callable[..., Any] | None) -> list[inspect.Parameter]:
    """A bare ufunc takes no attributes."""
    return list(inspect.signature(function).parameters.values()) if inspect.isfunction(function) else []


def _keywords(function: Callable[..., Any] | None) -> frozenset[str]:
    return frozenset(p.name for p in _parameters(function) if p.kind is p.KEYWORD_ONLY)
