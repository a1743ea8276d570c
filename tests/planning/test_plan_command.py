import json

import pytest
from cluster_files import cluster_dict, write_cluster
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


def test_a_cluster_keeps_the_groups_within_machines(capsys, tmp_path):
    cluster = write_cluster(tmp_path, cluster_dict([[0, 2, 4, 6], [1, 3, 5, 7]], within=200, between=10))
    assert plan("--json", shape="4000x4000", cluster=cluster, latency=0, to="R, R") == 0
    figures = json.loads(capsys.readouterr().out)
    devices = figures["devices"]
    assert all(devices[str(rank)] % 2 == devices[str(rank + 4)] % 2 for rank in range(4))
    assert figures["seconds"] == pytest.approx(figures["received_bytes"] / 200e9)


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
