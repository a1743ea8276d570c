"""Each row of the manual's tables of OneFlow's and Paddle's functions."""

from pathlib import Path

import pytest
from resharding import check_reshard, kinds, layout

from distir import Tensor

PAGE = (Path(__file__).parents[2] / "docs/reshard-peers.md").read_text(encoding="utf-8")
TABLES = [part for part in PAGE.split("\n\n") if part.startswith(("| OneFlow |", "| Paddle |"))]
ROWS = [[cell.strip(" `") for cell in line.split("|")[1:-1]] for t in TABLES for line in t.splitlines()[2:]]


def test_both_tables_are_found():
    assert len(TABLES) == 2


@pytest.mark.parametrize("row", ROWS, ids=[row[0] for row in ROWS])
def test_row(row):
    _, mesh, source, new_mesh, target, shape, steps = row
    tensor = Tensor(tuple(map(int, (shape or "8x12").split("x"))), "float64")
    plan = check_reshard(tensor, layout(source, mesh, 2), layout(target, new_mesh or mesh, 2))
    assert ", ".join(kinds(plan)) == steps
