"""The table of ops."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cache, lru_cache
from importlib import import_module
from itertools import chain
from typing import Any

from distir.arguments import as_flag, unexpected
from distir.errors import CompileError
from distir.graph.nodes import MERGED
from distir.limits import CACHE_SIZE
from distir.ops.entry import OpDef
from distir.ops.paddle.in_place import ALIASING, OVERWRITES
from distir.ops.rule import Call, Rule

_OPS: dict[str, OpDef] = {}
_WRAPPERS: dict[str, Callable[[OpDef], OpDef]] = {}
_FAMILIES = {
    "paddle": """
        constants unary elementwise reductions scans linalg reshapes permutes diagonals slicing set_value
        tensor_arrays softmax norms channel_norms losses indexing sorting convolution pooling random
        optimizers multi_tensor loss_scaling attention rotary fused interpolation grids shuffles recurrent
    """,
    "prim": "basic sizes gather random attention fused local splice blockwise merged micro_batches",
    "upstream": "scalars linalg tensor",
}
"""The modules of each folder under `ops`, whose import enters their ops."""
_ATEN_FAMILIES = """
    pointwise activations views slicing factories reductions scans linalg losses norms indexing convolution
    pooling images random attention
"""
_ATEN_DIALECTS = ("aten.", "transformers.")


def define(
    name: str, kernel: Callable[..., Any] | None, rule: Callable[[Call], Rule] | None, **parts: Any
) -> OpDef:
    """Enter an op; a name without a dialect is Paddle's. `parts` are the other fields of `OpDef`."""
    name = full_name(name)
    if name in _OPS:
        raise CompileError(f"{name} is already registered")
    forward = name.removesuffix("_grad")
    parts.setdefault("gradient", forward != name and (name.startswith("pd_op.") or forward in _OPS))
    _OPS[name] = _with_memory_facts(OpDef(name, kernel, rule, **parts))
    _unlisted.cache_clear()
    return _OPS[name]


def define_wrapper(prefix: str, wrap: Callable[[OpDef], OpDef]) -> None:
    """Enter the ops whose names are `prefix` and that of another op, from whose entry `wrap` makes theirs."""
    _WRAPPERS[prefix] = wrap
    _unlisted.cache_clear()


def amend(names: str, **facts: Any) -> None:
    """Set fields in the entries of some ops that are already defined, named as `define` takes them."""
    for name in map(full_name, names.split()):
        _OPS[name] = replace(_OPS[name], **facts)
    _unlisted.cache_clear()


def full_name(name: str) -> str:
    """An op's name with its dialect, which is Paddle's unless it names another."""
    return name if "." in name else f"pd_op.{name}"


def defined(name: str) -> OpDef:
    """The entry of an op that an earlier family has defined."""
    return _OPS[full_name(name)]


def _with_memory_facts(entry: OpDef) -> OpDef:
    """The entry with what Paddle's op does to its operands, unless it states that itself."""
    if entry.name not in OVERWRITES and entry.name not in ALIASING:
        return entry
    overwrites = OVERWRITES.get(entry.name) if entry.overwrites is None else entry.overwrites
    return replace(entry, overwrites=overwrites, aliasing=ALIASING.get(entry.name))


@cache
def all_ops() -> Mapping[str, OpDef]:
    """Every entry, by its op's full name. The first call loads the built-in ones."""
    for folder, families in _FAMILIES.items():
        for family in families.split():
            import_module(f"distir.ops.{folder}.{family}")
    return _OPS


@cache
def load_aten() -> None:
    """Enter PyTorch's ops, which is put off until one of them is named."""
    all_ops()
    for family in _ATEN_FAMILIES.split():
        import_module(f"distir.ops.aten.{family}")


def _load_dialect_of(name: str) -> None:
    if name.removeprefix(MERGED).startswith(_ATEN_DIALECTS):
        load_aten()


def lookup(name: str) -> OpDef | None:
    """An op's entry, or else that of its whole dialect, which is named as `linalg.*`.

    Every op of Paddle's that overwrites or aliases an operand has one.
    """
    return all_ops().get(name) or _unlisted(name)


def entries_of(names: Iterable[str]) -> dict[str, OpDef]:
    """The entries of those ops that have one, by name."""
    return {name: entry for name in names if (entry := lookup(name))}


def is_unknown_in_place(name: str) -> bool:
    """Whether an op is named as Paddle's in-place ops are, but has no entry to say what it overwrites."""
    return name.endswith("_") and name.startswith("pd_op.") and lookup(name) is None


@lru_cache(CACHE_SIZE)
def _unlisted(name: str) -> OpDef | None:
    """The entry of an op that is not in the table: one yet to be loaded, or one that others imply."""
    _load_dialect_of(name)
    if entry := _OPS.get(name):
        return entry
    for prefix, wrap in _WRAPPERS.items():
        if name.startswith(prefix):
            wrapped = _OPS.get(name.removeprefix(prefix))
            return wrapped and wrap(wrapped)
    if name in OVERWRITES or name in ALIASING:  # as its plain form, or else with no kernel or rule
        plain = _OPS.get(name.removesuffix("_"), OpDef(name, None, None))
        return _with_memory_facts(replace(plain, name=name, overwrites=None, fold=None))
    return _OPS.get(f"{name.partition('.')[0]}.*")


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
    name = full_name(name)
    facts: dict[str, Any] = {
        "overwrites": overwrites,
        "bounded": as_flag(bounded, "bounded"),
        "random": as_flag(random, "random"),
    }
    _load_dialect_of(name)
    known = all_ops().get(name)
    if known and (known.predefined or (known.kernel is None and known.rule is None)):
        del _OPS[name]
        facts["random"] = facts["random"] or known.random
    define(name, kernel, rule, expand=expand, localize=localize, **facts)
