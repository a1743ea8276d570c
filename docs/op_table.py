"""Rewrites the tables at the end of docs/ops.md from the registry: `python docs/op_table.py`."""

import textwrap
from pathlib import Path

from distir.ops.entry import OpDef
from distir.ops.registry import all_ops, load_aten

PAGE = Path(__file__).with_name("ops.md")
MARK = "†"
HEADER = "| Op | Gradient | Sharding |\n|---|---|---|\n"


def _sharding(entry: OpDef) -> str:
    return "none" if entry.rule is None else "rule and expansion" if entry.expand else "rule"


def _gradient(name: str) -> str:
    return f"{name.removesuffix('_')}_grad"


def _aten() -> str:
    """PyTorch's ops without their overloads. The mark stands for a backward op too."""
    load_aten()
    names = {name.split(".")[1] for name in all_ops() if name.startswith("aten.")}
    backward = {f"{name}_backward" for name in names}
    listed = (f"`{name}`{MARK * (f'{name}_backward' in names)}" for name in sorted(names - backward))
    return f"\nThese `aten` ops have a rule. One marked {MARK} has a `_backward` op that has one too.\n\n" + (
        textwrap.fill(", ".join(listed), 116) + "\n"
    )


def page() -> str:
    ops = {
        name.removeprefix("pd_op."): entry
        for name, entry in all_ops().items()
        if name.startswith("pd_op.") and (entry.kernel or entry.rule)
    }
    gradients = set(map(_gradient, ops))
    rows = [
        f"| `{name}` | {'yes' if _gradient(name) in ops else ''} | {_sharding(entry)} |\n"
        for name, entry in sorted(ops.items())
        if name not in gradients
    ]
    return PAGE.read_text(encoding="utf-8").partition(HEADER)[0] + HEADER + "".join(rows) + _aten()


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
