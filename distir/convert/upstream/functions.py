"""The functions of a module: which one is partitioned, which are inlined into it, and which stay beside
it."""

from collections.abc import Iterable, Iterator

from xdsl.dialects.builtin import ModuleOp, SymbolRefAttr
from xdsl.ir import Operation

from distir.dialects.attributes import value_of
from distir.dialects.naming import locate, pir_name
from distir.dialects.xdsl_internals import ops_in
from distir.errors import CompileError
from distir.limits import MAX_NESTING, MAX_OPS

FUNCTION, CALL = "func.func", "func.call"


def _symbol(op: Operation) -> str | None:
    attr = op.get_attr_or_prop("sym_name")
    return None if attr is None else str(value_of(attr))


def _is_private(op: Operation) -> bool:
    attr = op.get_attr_or_prop("sym_visibility")
    return attr is not None and value_of(attr) == "private"


def _references(ops: Iterable[Operation]) -> Iterator[str]:
    for op in (inner for outer in ops for inner in outer.walk()):
        for attr in (op.attributes | op.properties).values():
            if isinstance(attr, SymbolRefAttr):
                yield attr.root_reference.data


class Functions:
    """The functions that a module defines, by name."""

    def __init__(self, module: ModuleOp) -> None:
        self._ops = ops_in(module.body.block)
        self.defined = {_symbol(op): op for op in self._ops if op.name == FUNCTION and op.regions[0].blocks}
        self._sizes: dict[Operation, int] = {}

    def entry(self) -> Operation | None:
        """The function to partition: `main`, or else the one that nothing calls. None if the module has
        none."""
        if not self.defined:
            return None
        if stray := next((op for op in self._ops if _symbol(op) is None), None):
            raise CompileError(f"{pir_name(stray)} stands outside the module's functions", locate(stray))
        called = set(_references(self._ops))
        roots = [op for name, op in self.defined.items() if name not in called] or list(self.defined.values())
        roots = [op for op in roots if not _is_private(op)] or roots
        if "main" not in self.defined and len(roots) > 1:
            cause = (
                "several functions could be partitioned: name one of them @main, or make the others private"
            )
            raise CompileError(cause, locate(roots[1]))
        entry = self.defined.get("main", roots[0])
        self._inlined_size(entry, ())
        return entry

    def callee(self, op: Operation) -> Operation | None:
        """The function that an op calls, if the module defines it."""
        callee = op.get_attr_or_prop("callee") if op.name == CALL else None
        return self.defined.get(callee.root_reference.data) if isinstance(callee, SymbolRefAttr) else None

    def _inlined_size(self, function: Operation, callers: tuple[Operation, ...]) -> int:
        """The ops of a function once its calls are inlined. One for which that cannot be done is refused."""
        if function in callers:
            raise CompileError(
                f"@{_symbol(function)} calls itself, so it cannot be inlined", locate(function)
            )
        if len(callers) > MAX_NESTING:
            raise CompileError(f"calls nest at most {MAX_NESTING} deep", locate(function))
        if len(function.regions[0].blocks) != 1:
            raise CompileError("a function to partition has exactly one block", locate(function))
        if function not in self._sizes:
            callees = map(self.callee, function.walk())
            self._sizes[function] = sum(
                self._inlined_size(each, (*callers, function)) if each else 1 for each in callees
            )
        if self._sizes[function] > MAX_OPS:
            raise CompileError(
                f"a program has at most {MAX_OPS} ops once its calls are inlined", locate(function)
            )
        return self._sizes[function]


def beside(module: ModuleOp, old: Operation, new: Operation) -> list[Operation]:
    """A module's ops with `new` for the function `old`, and without private functions that nothing uses
    now."""
    others = {_symbol(op): op for op in module.ops if op is not old and _symbol(op) != _symbol(old)}
    kept = [new, *(op for op in others.values() if op.name != FUNCTION or not _is_private(op))]
    for op in kept:
        kept += [
            others[name]
            for name in dict.fromkeys(_references([op]))
            if name in others and others[name] not in kept
        ]
    return [*(op.clone() for op in others.values() if op in kept), new]
