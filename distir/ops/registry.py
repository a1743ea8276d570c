"""The table of ops."""

import inspect
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from importlib import import_module
from itertools import chain
from typing import Any

from distir.arguments import as_flag, unexpected
from distir.errors import CompileError
from distir.ops.in_place import ALIASING, OVERWRITES, Aliasing
from distir.ops.rule import Call, Rule


@dataclass(frozen=True)
class OpDef:
    """All that distir knows about one op."""

    name: str
    kernel: Callable[..., Any] | None
    """`kernel(*operands, **attrs)` on NumPy arrays; it is given only the attributes that it names as
    keyword-only parameters. It returns an array or a tuple of results, and changes no operand."""
    rule: Callable[[Call], Rule] | None
    expand: Callable[..., Any] | None = None
    """`expand(builder, *operands, **attrs)` says the op in simpler ones, on global values."""
    localize: Callable[[Call, Call], Mapping[str | int, Any]] | None = None
    """From the global call and a rank's call, the attributes (by name) and the constant operands (by
    index) that differ on that rank, such as the shape of a reshape."""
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
    """Whether Paddle's kernel must not stand in: it would read an echoed operand or a by-product."""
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
    gradient: bool = False
    """Whether the op is handed its forward op's by-products, which its kernel does not read."""
    always_expanded: bool = False
    """Whether the op takes lists of tensors that lie each in its own way. A mesh axis splits just one factor
    of an op, so the search is given the expansion instead."""
    optimizer_state: Collection[int] = ()
    """Operands that, as inputs with no annotation, are laid out as the first operand is."""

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
        if count := self.operand_count or getattr(self.kernel, "nin", None):
            return count, count, required
        if not inspect.isfunction(self.kernel):
            return 0, math.inf, required
        code = self.kernel.__code__
        most = math.inf if code.co_flags & inspect.CO_VARARGS else code.co_argcount
        return code.co_argcount - len(self.kernel.__defaults__ or ()), most, required

    def overwritten(self, attrs: Mapping[str, Any]) -> Mapping[int, int]:
        """The operand that each result replaces, in a use of the op with these attributes."""
        return self.overwrites(attrs) if callable(self.overwrites) else self.overwrites or {}

    def is_random(self, attrs: Mapping[str, Any]) -> bool:
        """Whether two runs of the op with these attributes may differ."""
        return self.random(attrs) if callable(self.random) else self.random

    @cached_property
    def kernel_attrs(self) -> frozenset[str]:
        return _keywords(self.kernel).union(self.extra_attrs)

    @cached_property
    def expand_attrs(self) -> frozenset[str]:
        return _keywords(self.expand).union(self.extra_attrs)


_SUPPLIED = ("salt", "run_seed", "call_index")
"""What a kernel may name although no op carries it."""


def _parameters(function: Callable[..., Any] | None) -> list[inspect.Parameter]:
    """A bare ufunc takes no attributes."""
    return list(inspect.signature(function).parameters.values()) if inspect.isfunction(function) else []


def _keywords(function: Callable[..., Any] | None) -> frozenset[str]:
    return frozenset(p.name for p in _parameters(function) if p.kind is p.KEYWORD_ONLY)


_OPS: dict[str, OpDef] = {}
_FAMILIES: tuple[str, ...] = (
    "constants", "unary", "elementwise", "reductions", "scans", "linalg",
    "reshapes", "movement", "diagonals", "sections", "set_value", "tensor_arrays",
    "softmax", "norms", "channel_norms", "losses", "indexing", "sorting",
    "convolution", "pooling", "sampling",
    "optimizers", "multi_tensor", "loss_scaling",
    "attention", "fused",
    "shards",
)  # fmt: skip


def define(
    name: str, kernel: Callable[..., Any] | None, rule: Callable[[Call], Rule] | None, **parts: Any
) -> OpDef:
    """Enter an op; a name without a dialect is Paddle's. `parts` are the other fields of `OpDef`."""
    name = name if "." in name else f"pd_op.{name}"
    if name in _OPS:
        raise CompileError(f"{name} is already registered")
    forward = name.removesuffix("_grad")
    gradient = forward != name and (name.startswith("pd_op.") or forward in _OPS)
    _OPS[name] = _with_memory_facts(OpDef(name, kernel, rule, gradient=gradient, **parts))
    _implied.cache_clear()
    return _OPS[name]


def _with_memory_facts(entry: OpDef) -> OpDef:
    """The entry with what Paddle's op does to its operands, unless it states that itself."""
    if entry.name not in OVERWRITES and entry.name not in ALIASING:
        return entry
    overwrites = OVERWRITES.get(entry.name) if entry.overwrites is None else entry.overwrites
    return replace(entry, overwrites=overwrites, aliasing=ALIASING.get(entry.name))


@cache
def all_ops() -> Mapping[str, OpDef]:
    for family in _FAMILIES:
        import_module(f"distir.ops.{family}")
    return _OPS


def lookup(name: str) -> OpDef | None:
    """An op's entry. Every op of Paddle's that overwrites or aliases an operand has one."""
    if entry := all_ops().get(name):
        return entry
    return _implied(name) if name in OVERWRITES or name in ALIASING else None


@cache
def _implied(name: str) -> OpDef:
    """The entry of an op that was not defined: that of its plain form, or else one with no kernel or rule."""
    plain = _OPS.get(name.removesuffix("_"), OpDef(name, None, None))
    return _with_memory_facts(replace(plain, name=name, overwrites=None, fold=None))


def register_op(
    name: str,
    kernel: Callable[..., Any] | None,
    rule: Callable[[Call], Rule] | None = None,
    *,
    expand: Callable[..., Any] | None = None,
    localize: Callable[[Call, Call], Mapping[str | int, Any]] | None = None,
    overwrites: Mapping[int, int] | None = None,
    bounded: bool = False,
    random: bool = False,
) -> None:
    """Teach distir an op, such as "my.cube". `OpDef` describes the parts, and `check_op` tests them."""
    if not isinstance(name, str) or not all(part.isidentifier() for part in name.split(".")):
        raise CompileError(f"an op is named as 'dialect.op', not {name!r}")
    for part, given in {"kernel": kernel, "rule": rule, "expand": expand, "localize": localize}.items():
        if given is not None and not callable(given):
            raise CompileError(f"the {part} of {name} must be a function, not a {type(given).__name__}")
    if overwrites is not None and not (
        isinstance(overwrites, Mapping)
        and all(type(at) is int and at >= 0 for at in chain(*overwrites.items()))
    ):
        raise unexpected(
            "the operand of each result for overwrites, such as {0: 0}", overwrites, CompileError
        )
    name = name if "." in name else f"pd_op.{name}"
    facts: dict[str, Any] = {
        "overwrites": overwrites,
        "bounded": as_flag(bounded, "bounded"),
        "random": as_flag(random, "random"),
    }
    known = all_ops().get(name)
    if known and known.kernel is None and known.rule is None:  # it only states facts, and so may be completed
        del _OPS[name]
        facts["random"] = facts["random"] or known.random
    define(name, kernel, rule, expand=expand, localize=localize, **facts)
