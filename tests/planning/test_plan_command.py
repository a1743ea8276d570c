import json

import pytest
from distir.tools.main import main

GOOD = {"shape": "8x12", "mesh": "dp=2,tp=4", "from": "S[0], R", "to": "R, S[1]"}


def plan(*flags, **options):
    return main(
        ["plan", *flags, *(f"--{name.replace('_', '-')}={v}" for name, v in (GOOD | options).items())]
    )


def test_json(capsys):
    assert plan("--json", dtype="float16", to_mesh="[8,9]", to="Shard(1)", latency=0, bandwidth=96) == 0
    figures = json.loads(capsys.readouterr().out)
    assert figures["to"] == {"placements": "S[1]", "mesh": "2:8-9"}
    assert [step["kind"] for step in figures["steps"]] == ["exchange"]
    names = "collectives", "received_bytes", "lower_bound_bytes", "sent_bytes", "peak_bytes", "seconds"
    assert [figures[name] for name in names] == [1, 96, 96, 48, 96, 1]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"to": "(S(0), B)"}, "no steps"),
        ({"shape": "?x12"}, "a dynamic extent counts as 1024"),
        ({"shape": "0x12"}, "collectives  0"),
        ({"shape": "", "from": "P, P", "to": "R, R"}, "1. all_reduce to R, R: receives 7 bytes"),
        ({"shape": "(8, 12)", "to_mesh": "8", "to": "S1"}, "1. exchange to S[1] on 8"),
    ],
)
def test_text(capsys, options, expected):
    assert plan(**options) == 0
    assert expected in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"shape": "8xx12"}, "cannot read the shape"),
        ({"shape": "8x-2"}, "cannot read the shape"),
        ({"shape": "999999999x999999999"}, "at most"),
        ({"mesh": "dp=two"}, "cannot read the mesh"),
        ({"to": "R"}, "1 placements for a mesh of 2 axes"),
        ({"to": "R, S[2]"}, "cannot split dimension 2"),
        ({"to": "R, P(all)"}, "only bool"),
        ({"bandwidth": "0"}, "bandwidth must be"),
    ],
)
def test_bad_input_gets_one_line(capsys, options, cause):
    assert plan(**options) == 1
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert cause in err
