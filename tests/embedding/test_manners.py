"""distir as a guest in somebody else's process."""

import ast
import gc
import importlib
import inspect
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from runtime.programs import numbers

import distir

MESH = distir.Mesh([0, 1])

SNAPSHOTS = """
import gc, locale, logging, os, random, signal, sys, threading, warnings
import numpy as np

def snapshot():
    return repr([
        gc.isenabled(), gc.get_threshold(), gc.get_freeze_count(), gc.callbacks, sys.getrecursionlimit(),
        sys.path, sys.excepthook, sys.stdout, sys.get_int_max_str_digits(), warnings.filters, os.environ,
        os.getcwd(), locale.setlocale(locale.LC_ALL), logging.root.handlers, logging.root.level,
        [signal.getsignal(number) for number in signal.valid_signals()], threading.enumerate(),
        random.getstate(), np.random.get_state(), np.geterr(), np.get_printoptions(),
    ])

before = snapshot()
import distir
print(sorted(name for name in sys.modules if name.startswith(("distir.", "xdsl"))))
from distir import *
b = Builder()
b.fetch("y", b.op("log", b.input("x", [4])))
run(partition(annotate(parse(to_pir(b.module())), Mesh([0, 1]), {"x": "S[0]"})), {"x": np.zeros(4)})
print(snapshot() == before)
print([name for name in ("scipy", "google.protobuf", "rich", "mpi4py", "paddle") if name in sys.modules])
"""


def test_importing_and_using_distir_changes_no_global_state():
    done = subprocess.run([sys.executable, "-c", SNAPSHOTS], capture_output=True, text=True)
    assert (done.stderr, done.stdout.splitlines()) == ("", ["[]", "True", "[]"])


def module(sharded=True):
    b = distir.Builder()
    x = b.input("x", [4, 4])
    b.fetch("y", b.op("softmax", b.shard(x, MESH, "S[1]") if sharded else x, axis=1))
    return b.module()


def plan():
    return distir.partition(module())


def layout(text):
    return distir.parse_layout(text, MESH, 1)


CALLS = {
    "parse": lambda: distir.parse(distir.to_pir(module())),
    "annotate": lambda: distir.annotate(module(sharded=False), MESH, {"x": "S[0]"}),
    "program": lambda: plan().program(1),
    "text": lambda: plan().text(1),
    "explain": lambda: repr(distir.explain(plan())),
    "run": lambda: distir.run(plan(), {"x": numbers(4, 4)}),
}
FAULTS = {
    "bad text": lambda: distir.parse('{\n (%0) = "pd_op.relu" (%9) {} : () -> \n}'),
    "bad file": lambda: distir.load(__file__),
    "bad arrays": lambda: distir.read_arrays(__file__),
    "bad cluster": lambda: distir.load_cluster(__file__),
    "bad mesh": lambda: distir.Mesh([[0, 1], [2]]),
    "bad placement": lambda: distir.annotate(module(), MESH, {"x": "S[2]"}),
    "unknown name": lambda: distir.annotate(module(), MESH, {"z": "R"}),
    "bad cost": lambda: distir.CostModel(bandwidth=0),
    "no mesh": lambda: distir.partition(module(sharded=False), memory=1),
    "strict": lambda: distir.partition(module(), strict=True),
    "too little memory": lambda: distir.partition(module(), memory="1B"),
    "unknown rank": lambda: plan().program(7),
    "bad reshard": lambda: distir.plan_reshard(distir.Tensor((2, 2)), layout("R"), layout("S[0]")),
    "missing input": lambda: distir.run(plan(), {}),
    "misshapen input": lambda: distir.run(module(), {"x": np.ones(3)}),
    "taken name": lambda: distir.register_op("pd_op.relu", np.abs),
    "text to partition": lambda: distir.partition(distir.to_pir(module())),
    "text to annotate": lambda: distir.annotate("model.pir", MESH),
    "bad text for a mesh": lambda: distir.annotate(module(), "dp", {"x": "R"}),
    "number to run": lambda: distir.run(3, {}),
}


@pytest.fixture(params=[True, False], ids=["collecting", "not collecting"])
def collector_is_left_alone(request):
    thresholds = gc.get_threshold()
    gc.set_threshold(901, 11, 12)
    (gc.enable if request.param else gc.disable)()
    yield lambda: (gc.isenabled(), gc.get_threshold()) == (request.param, (901, 11, 12))
    gc.set_threshold(*thresholds)
    gc.enable()


@pytest.mark.parametrize("name", CALLS)
def test_a_call_restores_the_collector(name, collector_is_left_alone):
    CALLS[name]()
    assert collector_is_left_alone()


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_a_distir_error_and_restores_the_collector(name, collector_is_left_alone):
    with pytest.raises(distir.DistirError):
        FAULTS[name]()
    assert collector_is_left_alone()


def test_no_call_changes_its_module():
    given = module()
    before = str(given)
    distir.annotate(given, MESH, {"x": "S[0]"})
    distir.run(distir.partition(given), {"x": numbers(4, 4)})
    assert str(given) == before


def test_the_errors_module_holds_one_family():
    errors = importlib.import_module("distir.errors")
    kinds = [kind for _, kind in inspect.getmembers(errors, inspect.isclass) if issubclass(kind, Exception)]
    assert len(kinds) > 1 and all(issubclass(kind, distir.DistirError) for kind in kinds)


def test_type_checkers_and_python_see_the_same_public_names():
    tree = ast.parse(Path(distir.__file__).read_text("utf-8"))
    typed = {node.asname for node in ast.walk(tree) if isinstance(node, ast.alias) and node.asname}
    assert typed == set(distir.__all__) <= set(dir(distir))
    assert all(getattr(distir, name).__name__ == name for name in typed)
