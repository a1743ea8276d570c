"""Rewrites the lists at the end of docs/ops.md from the registry: `python docs/op_table.py`."""

import textwrap
from collections.abc import Callable, Collection
from pathlib import Path

from distir.ops.registry import all_ops, load_aten

PAGE = Path(__file__).with_name("ops.md")
MARK = "†"
HEADER = "## The built-in ops\n"
INTRODUCTION = f"""
`python docs/op_table.py` writes these lists from the registry. An op marked {MARK} has a gradient op too,
whose name ends in `_grad` for Paddle and in `_backward` for PyTorch.
"""


def _listed(title: str, names: Collection[str], has_gradient: Callable[[str], bool]) -> str:
    marked = (f"`{name}`{MARK if has_gradient(name) else ''}" for name in sorted(names))
    return f"\n{textwrap.fill(f'**{title}:** ' + ', '.join(marked), 116)}\n"


def _paddle() -> str:
    ops = {
        name.removeprefix("pd_op."): entry
        for name, entry in all_ops().items()
        if name.startswith("pd_op.") and (entry.kernel or entry.rule)
    }
    gradients = {name: f"{name.removesuffix('_')}_grad" for name in ops}
    forward = ops.keys() - gradients.values()
    ruled = {name for name in forward if ops[name].rule}
    expanded = {name for name in ruled if ops[name].expand}
    lists = {
        "`pd_op` ops with a rule": ruled - expanded,
        "`pd_op` ops with a rule and an expansion": expanded,
        "`pd_op` ops that run on replicas": forward - ruled,
    }
    return "".join(_listed(*each, lambda name: gradients[name] in ops) for each in lists.items())


def _aten() -> str:
    """PyTorch's ops, without their overloads."""
    load_aten()
    names = {name.split(".")[1] for name in all_ops() if name.startswith("aten.")}
    forward = names - {f"{name}_backward" for name in names}
    return _listed("`aten` ops with a rule", forward, lambda name: f"{name}_backward" in names)


def page() -> str:
    return PAGE.read_text(encoding="utf-8").partition(HEADER)[0] + HEADER + INTRODUCTION + _paddle() + _aten()


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
