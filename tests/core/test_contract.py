"""What every estimator promises."""

import math
import pickle

import numpy as np
import pandas as pd
import pytest

from gym_loop import LoopEstimator, ModelBasedEstimator, TDEstimator
from tests.monte_carlo import MonteCarloEstimator
from tests.support import (
    CHAIN_VALUES,
    CLONES,
    ESTIMATORS,
    assert_same,
    play,
    random_events,
    values_of,
)

STEPS = ([0, 1, 2], [1, 1, 1], [1, 2, 3], [False, False, True])


KINDS = {**ESTIMATORS, "monte carlo": MonteCarloEstimator}


@pytest.fixture(params=KINDS)
def make(request):
    if request.param == "td":  # With k past the episode's length, TD is exact on a chain.
        return lambda gamma, **options: TDEstimator(gamma, k=5, **options)
    return KINDS[request.param]


def test_the_chain(make):
    estimator = make(0.5)
    for step in zip(*STEPS, strict=True):
        estimator.update(*step)
    assert values_of(estimator) == CHAIN_VALUES
    result = estimator.estimate()
    assert (result.start.value, result.n_steps, result.n_episodes) == (1.75, 3, 1)
    assert (estimator.value(2), estimator.count(2), estimator.gamma) == (1, 1, 0.5)


def test_no_data_is_nan(make):
    estimator = make(0.9)
    estimator.update_batch([], [], [])
    estimator.begin_episode()
    result = estimator.estimate()
    assert math.isnan(estimator.value(0)) and math.isnan(result.start.value)
    assert (estimator.count(0), len(result), result.n_episodes) == (0, 0, 0)
    assert "No steps" in str(result)


@pytest.mark.parametrize("truncated", [False, True])
def test_termination_wins_over_truncation_and_over_an_equal_observation(make, truncated):
    estimator = make(0.5)
    estimator.update(0, 1, 0, True, truncated)
    assert values_of(estimator) == {0: 1}


def test_a_cut_bootstraps_however_it_comes(make):
    def after(cut):
        estimator = make(0.5)
        estimator.update(1, 4, 2, terminated=True)
        estimator.update(0, 1, 1, truncated=cut == "flag")
        if cut == "reset":
            estimator.begin_episode()
        estimator.update(7, 0, 8, terminated=True)
        return estimator.estimate()

    results = {cut: after(cut) for cut in ("flag", "reset", "gap")}
    assert [result[0].value for result in results.values()] == [3, 3, 3]
    assert ["1 gap" in str(result) for result in results.values()] == [False, False, True]


def test_streams_interleave(make):
    estimator = make(0.5)
    streams = [0, "worker", estimator.new_stream(), estimator.new_stream()]
    for step in zip(*STEPS, strict=True):
        for stream in streams:
            estimator.update(*step, stream=stream)
    assert values_of(estimator) == CHAIN_VALUES
    assert estimator.count(0) == 4 and "gap" not in str(estimator.estimate())


def test_reading_changes_nothing(make):
    events = random_events(0, 300, 8, 2, 0.03)
    read, unread = make(0.9), make(0.9)
    for estimator in (read, unread):
        estimator.update_batch(*STEPS)
    for event in events:
        read.value(1), read.estimate(), read.count(99), repr(read)
        play(read, [event])
    play(unread, events)
    assert read.estimate().to_dict() == unread.estimate().to_dict()
    assert [read.value(s) for s in range(8)] == [unread.value(s) for s in range(8)]


@pytest.mark.parametrize("clone", CLONES)
def test_a_copy_goes_on_by_itself(make, clone):
    events = random_events(1, 300, 8, 2, 0.03)
    original = play(make(0.9), events[:150])
    before = original.estimate()
    assert_same(play(clone(original), events[150:]).estimate(), play(make(0.9), events).estimate())
    assert_same(original.estimate(), before)


def test_past_max_states_there_is_one_warning_and_a_note(make):
    estimator = make(0.5, max_states=2)
    with pytest.warns(UserWarning, match="max_states=2") as caught:
        for state in range(10):
            estimator.update(state, state, 0, terminated=True)
    assert len(caught) == 1
    assert values_of(estimator) == {0: 0, 1: 1}
    assert "max_states=2" in str(estimator.estimate())


@pytest.mark.parametrize(
    "reward", [1, True, np.float32(1), np.int8(1), np.array(1.0), np.array([1], np.float32), [1]]
)
def test_a_reward_of_any_type_is_used_in_full_precision(make, reward):
    stepped, batched = make(0.99), make(0.99)
    for state in range(3):
        stepped.update(state, reward, state + 1, np.bool_(state == 2))
    batched.update_batch(STEPS[0], [reward] * 3, *STEPS[2:])
    for estimator in (stepped, batched):
        assert values_of(estimator)[0] == pytest.approx(1 + 0.99 + 0.99**2, abs=1e-14)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"reward": math.nan}, "reward.*nan"),
        ({"reward": -math.inf}, "reward.*-inf"),
        ({"reward": 1e200}, r"reward.*1e\+200"),
        ({"reward": 10**400}, "reward.*1000"),
        ({"reward": np.ones(2)}, r"reward.*\[1., 1.\]"),
        ({"reward": "1"}, "reward.*'1'"),
        ({"reward": 1j}, "reward.*1j"),
        ({"reward": None}, "reward.*None"),
        ({"state": None}, "state.*None"),
        ({"next_state": math.nan}, "state.*nan"),
        ({"terminated": "False"}, "terminated.*'False'"),
        ({"terminated": math.nan}, "terminated.*nan"),
        ({"truncated": 2}, "truncated.*2"),
    ],
)
def test_a_bad_step_is_named_and_changes_nothing(make, change, message):
    estimator = play(make(0.9), random_events(0, 20, 3, 1, 0.1))
    before = pickle.dumps(estimator)
    good = {"state": 9, "reward": 1, "next_state": 9, "terminated": False, "truncated": False}
    bad = good | change
    with pytest.raises((ValueError, TypeError), match=message):
        estimator.update(**bad, stream=5)
    with pytest.raises((ValueError, TypeError), match="row 40000"):
        estimator.update_batch(*([good[key]] * 40_000 + [bad[key]] for key in good))
    assert pickle.dumps(estimator) == before


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda make: make(1.01), "gamma.*1.01"),
        (lambda make: make(-0.1), "gamma.*-0.1"),
        (lambda make: make(math.nan), "gamma.*nan"),
        (lambda make: make("0.9"), "gamma.*'0.9'"),
        (lambda make: make(0.9, max_states=0), "max_states.*0"),
        (lambda make: make(0.9).estimate(confidence=95), "confidence.*95"),
        (lambda make: make(0.9).estimate(interval="wide"), "interval.*'wide'"),
        (lambda make: make(0.9).estimate(interval="guaranteed"), "return_range=None"),
        (lambda make: make(0.9).estimate(return_range=(1, 0)), r"return_range.*\(1, 0\)"),
        (lambda make: make(0.9).update_batch([0, 1], [1], [1, 2]), "'states': 2, 'rewards': 1"),
        (lambda make: make(0.9).update_batch(*STEPS, stream=[0, 1, 0]), r"one id.*\[0, 1, 0\]"),
        (lambda make: make(0.9).update_batch(0, 1, 2), "states.*got 0"),
    ],
)
def test_a_bad_argument_is_named(make, call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(make)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: LoopEstimator(0.9, window=0), "window.*0"),
        (lambda: LoopEstimator(0.9, states=3), r"states.*\[3\]"),
        (lambda: LoopEstimator(0.9, states=[]), r"states.*\[\]"),
        (lambda: ModelBasedEstimator(0.9, smoothing=-1), "smoothing.*-1"),
        (lambda: TDEstimator(0.9, k=1.5), "k.*1.5"),
        (lambda: TDEstimator(0.9).merge(TDEstimator(0.9)), "cannot merge"),
        (lambda: LoopEstimator(0.9).merge(ModelBasedEstimator(0.9)), "ModelBasedEstimator"),
        (lambda: LoopEstimator(0.9).merge(LoopEstimator(0.8)), "gamma=0.8"),
        (lambda: LoopEstimator(0.9).merge(LoopEstimator(0.9, states=[1])), r"states=\(1,\)"),
        (lambda: LoopEstimator(0.9).merge(LoopEstimator(0.9, window=9)), "window=9"),
        (lambda: (same := LoopEstimator(0.9)).merge(same), "twice"),
    ],
)
def test_a_bad_option_or_merge_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.parametrize("dtype", [float, "Int64", "Float64", "category", object, "int8"])
def test_pandas_columns_of_any_type_and_index(make, dtype):
    frame = pd.DataFrame(dict(enumerate(STEPS)), index=[7, 5, 3]).astype(int).astype(dtype)
    estimator = make(0.5)
    estimator.update_batch(*(frame[name] for name in frame))
    assert repr(values_of(estimator)) == repr(CHAIN_VALUES)


@pytest.mark.parametrize("dtype", [float, "Int64", object])
@pytest.mark.parametrize("column", ["states", "rewards", "next_states", "terminated"])
def test_a_missing_value_names_its_row(make, column, dtype):
    names = ["states", "rewards", "next_states", "terminated"]
    frame = pd.DataFrame(dict(zip(names, STEPS, strict=True))).astype(int).astype(dtype)
    frame.loc[1, column] = None
    with pytest.raises(ValueError, match=f"^{column}, row 1"):
        make(0.5).update_batch(**frame)
