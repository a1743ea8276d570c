"""A session as a training loop's state: weights, random numbers and names."""

import gc
import weakref

import numpy as np
import pytest
from runtime.programs import numbers

import distir
from distir.errors import RunError

MESH = distir.Mesh([0, 1])


@pytest.fixture(scope="module")
def step():
    b = distir.Builder()
    x, w = b.input("x", [2, 64]), b.parameter("w", [2, 64])
    b.output("mask", b.op("dropout", x, None, 0.5, mode="upscale_in_train"))
    b.output("seen", b.op("assign", w))
    b.fetch("flat", b.op("reshape", b.op("sgd_", w, b.full([1], 0.25, "float32"), x, None), [128]))
    return distir.partition(distir.annotate(b.module(), MESH, {"x": "S[0]", "w": "R"}))


X, W = numbers(2, 64), numbers(2, 64)[::-1].copy()


def test_overwritten_inputs_go_on_to_the_next_call(step):
    with distir.Session(step) as session:
        assert np.array_equal(session({"x": X, "w": W})["seen"], W)
        np.testing.assert_allclose(session({"x": X})["seen"], W - 0.25 * X, atol=1e-6)
        np.testing.assert_allclose(session({"x": X}, state=True)["w"], W - 0.75 * X, atol=1e-6)
        assert np.array_equal(session({"x": X, "w": X})["seen"], X)
        np.testing.assert_allclose(session({"x": X})["seen"], 0.75 * X, atol=1e-6)


def test_changing_a_result_does_not_change_the_state(step):
    with distir.Session(step, {"w": W}) as session:
        for array in session({"x": X}, state=True).values():
            array[...] = 0
        np.testing.assert_allclose(session({"x": X})["seen"], W - 0.25 * X, atol=1e-6)


def test_state_that_is_gathered_without_a_copy_cannot_be_changed(step):
    with distir.Session(step, {"w": W}) as session:
        shards = session.run_shards(session.scatter({"x": X}), state=True)
        w = session.gather(shards, state=True, copy=False)["w"]
        assert np.shares_memory(w, session.held[0]["w"]) and not w.flags.writeable
        np.testing.assert_allclose(w, W - 0.25 * X, atol=1e-6)


def test_changing_an_input_that_became_the_state_does_not_change_it():
    b = distir.Builder()
    last = b.parameter("last", [4])
    b.output("before", b.op("assign", last))
    b.op("assign_out_", b.input("x", [4]), last)
    with distir.Session(b.module(), {"last": np.zeros(4)}) as session:
        for call in session, lambda inputs: session.run_shards({0: inputs}):
            call({"x": (x := np.float32([1, -2, 3, -4]))})
            x[...] = 0
            assert session({"x": x})["before"].tolist() == [1, -2, 3, -4]


def test_a_call_that_fails_changes_nothing(step):
    with distir.Session(step, {"w": W}) as session:
        with pytest.raises(RunError, match="shape"):
            session({"x": X[:1]})
        assert np.array_equal(session({"x": X})["mask"], distir.run(step, {"x": X, "w": W})["mask"])


def test_each_call_draws_anew_and_a_seed_starts_afresh(step):
    def masks(*seeds):
        with distir.Session(step, {"w": W}) as session:
            return [session({"x": X}, seed=seed)["mask"].tobytes() for seed in seeds]

    assert len({*masks(None, None, None), *masks(1, None)}) == 5
    assert masks(7, None, 7, None) == masks(7, None) * 2


@pytest.mark.parametrize(
    "call",
    [
        lambda step: distir.Session(step, {"W": W}),
        lambda step: distir.Session(step, {"w": W})({"x": X, "W": W}),
        lambda step: distir.Session(step, {"w": W}).run_shards({0: {"x": X[:1], "W": W}, 1: {"x": X[1:]}}),
    ],
)
def test_a_name_that_the_program_lacks_is_an_error(step, call):
    with pytest.raises(RunError, match="no input named 'W'; the nearest are"):
        call(step)


@pytest.mark.parametrize(
    "call",
    [
        lambda step: distir.run(step, [X, W]),
        lambda step: distir.run(step, None),
        lambda step: distir.run(step, {"x": X, "w": W}, seed="7"),
        lambda step: distir.run(step, {"x": X, "w": W}, backend=None),
        lambda step: distir.run(step, {"x": X, "w": W}, kernels=[]),
        lambda step: distir.Session(step, [W]),
        lambda step: distir.Session(step).run_shards({"x": X, "w": W}),
        lambda step: distir.Session(step).run_shards({0: {"x": "a", "w": W}, 1: {"x": X[1:], "w": W}}),
        lambda step: distir.Session(step).gather({}),
    ],
)
def test_arguments_in_other_forms_are_refused(step, call):
    with pytest.raises(RunError):
        call(step)


def test_a_closed_session_runs_nothing(step):
    with distir.Session(step, {"w": W}) as session:
        pass
    with pytest.raises(RunError, match="closed"):
        session({"x": X})


def test_a_dropped_session_is_freed_without_a_collection(step):
    gc.disable()
    try:
        session = distir.Session(step, {"w": W})
        session({"x": X})
        alive = weakref.ref(session)
        del session
        assert alive() is None
    finally:
        gc.enable()
