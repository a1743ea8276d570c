"""The shape of the source: imports run one way, and everything public says what it is."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = [
    "tools",
    "paddle",
    "torch",
    "passes",
    "runtime",
    "formats",
    "convert",
    "dialects",
    "ops",
    "graph",
    "planning",
    "layout",
]
"""A package imports only those to its right, and the single modules beside them."""
SOURCES = sorted(path for top in ("distir", "passes", "tools") for path in (ROOT / top).rglob("*.py"))


def module_of(path):
    parts = path.relative_to(ROOT).with_suffix("").parts
    return parts if parts[0] == "distir" else ("distir", *parts)


def imports(path):
    """Each module that a file imports, inside functions too, as a tuple of names."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (tuple(alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = module_of(path)[: -node.level] if node.level else ()
            yield from (
                (*base, *filter(None, (node.module or "").split(".")), alias.name) for alias in node.names
            )


def layer_of(module):
    return LAYERS.index(module[1]) if module[1] in LAYERS else len(LAYERS)


def offenders(test):
    return [f"{path.relative_to(ROOT)}: {found}" for path in SOURCES for found in test(path)]


def test_imports_run_one_way():
    def backwards(path):
        if module_of(path) != ("distir", "__init__"):  # which only names what users import
            own = (module for module in imports(path) if module[0] == "distir")
            yield from (".".join(module) for module in own if layer_of(module) < layer_of(module_of(path)))

    assert offenders(backwards) == []


def test_no_pass_imports_the_driver():
    def of_driver(path):
        if module_of(path)[1] == "passes" and module_of(path)[2] not in ("driver", "__init__"):
            yield from (module for module in imports(path) if module[1:3] == ("passes", "driver"))

    assert offenders(of_driver) == []


def test_the_layers_below_the_dialects_need_no_xdsl():
    def of_xdsl(path):
        if layer_of(module_of(path)) > LAYERS.index("dialects") and module_of(path)[1] != "__init__":
            yield from (module for module in imports(path) if module[0] == "xdsl")

    assert offenders(of_xdsl) == []


def test_passes_name_no_compute_op():
    def named(path):
        is_pass = module_of(path)[1] == "passes"
        return (
            re.findall(r'"(?:pd_op|linalg|arith|math|tensor)\.\w+', path.read_text("utf-8"))
            if is_pass
            else []
        )

    assert offenders(named) == []


@pytest.mark.parametrize(
    "name",
    ["_operands", "_type", "_next_op", "_successors", "_resume_from", "_parser_state", "__dict__", "__new__"],
)
def test_private_names_of_xdsl_stay_in_one_file(name):
    def used(path):
        if path.name != "xdsl_internals.py" and any(module[0] == "xdsl" for module in imports(path)):
            for node in ast.walk(ast.parse(path.read_text("utf-8"))):
                if (
                    isinstance(node, ast.Attribute)
                    and node.attr == name
                    and ast.unparse(node.value) not in ("self", "tuple")
                ):
                    yield node.lineno

    assert offenders(used) == []


def test_every_module_and_public_definition_has_a_docstring():
    def bare(path):
        tree = ast.parse(path.read_text("utf-8"))
        public = [n for n in tree.body if isinstance(n, ast.FunctionDef | ast.ClassDef) and n.name[0] != "_"]
        return [
            getattr(node, "name", "the module") for node in (tree, *public) if not ast.get_docstring(node)
        ]

    assert offenders(bare) == []
