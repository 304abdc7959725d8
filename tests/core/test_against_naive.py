"""Online = naive = batch."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gym_loop import LoopEstimator, MarkovRewardProcess, ModelBasedEstimator, TDEstimator
from testbed.envs import RIGHT, RIVER
from tests import naive
from tests.support import ESTIMATORS, EVENTS, GAMMAS, assert_same, play, random_events

CHOSEN = st.sampled_from([None, None, [0], [2, 1]])
WINDOWS = st.sampled_from([None, None, 1, 20, 100])


def river(n_steps, seed=0):
    return MarkovRewardProcess.from_env(RIVER, RIGHT).sample(n_steps, seed)


@pytest.mark.parametrize("gamma", [0, 1e-9, 0.1, 0.5, 0.9, 0.99, 0.9999])
def test_running_value_is_algorithm_1_at_each_visit(gamma):
    states, rewards, next_states = (column.tolist() for column in river(80_000)[:3])
    path = [*states, next_states[-1]]
    expected = {}
    for state in range(6):
        expected |= naive.algorithm_1(path, rewards, gamma, state)
    estimator, found = LoopEstimator(gamma), []
    for transition in zip(states, rewards, next_states, strict=True):
        estimator.update(*transition)
        found.append(estimator.value(transition[2]))
    errors = [abs(found[t] - value) for t, value in expected.items()]
    assert len(errors) == len(states) - 5
    assert np.max(errors) <= 1e-9 / (1 - gamma)  # Relative to the largest possible value.


@settings(max_examples=400)
@given(EVENTS, GAMMAS, st.booleans(), CHOSEN, WINDOWS)
def test_estimate_is_the_segment_by_segment_solve(events, gamma, loops, chosen, window):
    kind = LoopEstimator if loops else ModelBasedEstimator
    estimator = play(kind(gamma, states=chosen, window=window), events)
    segments = naive.segments_of(events, gamma, loops=loops, chosen=chosen)
    if window:
        block = math.ceil(window / 8)
        segments = [s for s in segments if s.began // block >= estimator.n_steps // block - 8]
    overlap = naive.overlap(segments) if loops else 1
    expected, least, most = (naive.solve(segments, bound) for bound in (overlap, 1, 10**6))

    result = estimator.estimate()
    assert set(result) == set(chosen or expected.keys() - {"start"})
    found = dict(result)
    if not result._start_states and "unclear where" not in str(result.notes):
        found["start"] = result.start
    for state, estimate in found.items():
        value, stderr, count = expected.get(state, (math.nan, math.nan, 0))
        if math.isnan(estimate.value) and gamma == 1 and "trap" in str(result.notes):
            continue
        assert estimate.value == pytest.approx(value, abs=1e-9, rel=1e-9, nan_ok=True)
        if not math.isnan(value):
            assert estimate.count == count
        if math.isnan(estimate.stderr):
            continue
        if loops and (window or gamma < 0.9):  # Then what has faded or left counts in one only.
            assert least[state][1] - 1e-9 <= estimate.stderr <= most[state][1] + 1e-9
        else:
            assert estimate.stderr == pytest.approx(stderr, abs=1e-9, rel=1e-9)


@pytest.mark.filterwarnings("ignore:More than max_states")
@settings(max_examples=600)
@given(
    EVENTS,
    GAMMAS,
    st.sampled_from(list(ESTIMATORS)),
    CHOSEN,
    WINDOWS,
    st.sampled_from([1000, 1000, 4]),
    st.sampled_from([int, np.int64, str, lambda s: (s, "x"), lambda s: {"at": [s]}]),
    st.randoms(use_true_random=True),
)
def test_any_mix_of_batches_and_steps_is_the_same(
    events, gamma, kind, chosen, window, max_states, name, random
):
    options = {"max_states": max_states}
    if kind in ("loop", "model"):
        options |= {"states": chosen and list(map(name, chosen)), "window": window}
    events = [(name(e[0]), e[1], name(e[2]), *e[3:]) if len(e) > 1 else e for e in events]
    stepped = play(ESTIMATORS[kind](gamma, **options), events)

    mixed = ESTIMATORS[kind](gamma, **options)
    for (stream, length), group in itertools.groupby(events, lambda e: (e[-1], len(e))):
        while piece := list(itertools.islice(group, random.choice([1, 3, 20, 200]))):
            if length == 1 or random.random() < 0.25:
                play(mixed, piece)
            else:
                columns = list(zip(*piece, strict=True))[:5]
                mixed.update_batch(
                    *map(np.array if name is np.int64 else list, columns), stream=stream
                )

    assert_same(mixed.estimate(), stepped.estimate())
    assert [mixed.count(name(s)) for s in range(60)] == [stepped.count(name(s)) for s in range(60)]


@pytest.mark.parametrize("kind", [LoopEstimator, ModelBasedEstimator])
@pytest.mark.parametrize("options", [{}, {"window": 30_000}, {"states": [0, 7]}])
def test_a_batch_of_many_chunks_is_the_same(kind, options):
    events = [e for e in random_events(0, 80_000, 300, 1, 0.001) if len(e) > 1]
    batched = kind(0.95, **options)
    batched.update_batch(*map(np.array, list(zip(*events, strict=True))[:5]))
    assert_same(batched.estimate(), play(kind(0.95, **options), events).estimate())


@given(st.integers(0, 10**6), GAMMAS, st.integers(0, 12), st.sampled_from([0.5, 0.8, 1]))
def test_td_follows_its_definition(seed, gamma, k, exponent):
    rng, steps, state = np.random.default_rng(seed), [], 0
    for _ in range(120):
        terminated, truncated = (rng.random(2) < 0.04).tolist()
        steps.append(
            (state, rng.normal(), next_state := int(rng.integers(5)), terminated, truncated)
        )
        state = 0 if terminated or truncated else next_state
    result = play(
        TDEstimator(gamma, k=k, step_exponent=exponent), [(*s, 0) for s in steps]
    ).estimate()
    assert {s: e.value for s, e in result.items()} == pytest.approx(
        naive.td(steps, gamma, k, exponent)
    )


@pytest.mark.parametrize("smoothing", [0, 1, 30])
def test_model_based_is_the_dense_plug_in_solve(smoothing):
    states, rewards, next_states, *_ = river(3000)
    estimator = ModelBasedEstimator(0.9, smoothing=smoothing)
    estimator.update_batch(states, rewards, next_states)
    counts = np.full((6, 6), smoothing / 6)
    np.add.at(counts, (states, next_states), 1)
    totals = counts.sum(1)
    values = np.linalg.solve(
        np.eye(6) - 0.9 * counts / totals[:, None], np.bincount(states, rewards) / totals
    )
    result = estimator.estimate()
    np.testing.assert_allclose(result.to_array(6), values, rtol=1e-10)
    assert result.to_array(6, "count").tolist() == np.bincount(states).tolist()
    assert any("Smoothing" in note for note in result.notes) == bool(smoothing)


@pytest.mark.parametrize("state", [0, 3])
def test_model_based_with_one_state_is_the_loop_estimator(state):
    estimators = [kind(0.99, states=[state]) for kind in (LoopEstimator, ModelBasedEstimator)]
    for estimator in estimators:
        estimator.update_batch(*river(20_000))
    assert_same(*(estimator.estimate() for estimator in estimators))


@given(EVENTS, EVENTS, GAMMAS, st.sampled_from([LoopEstimator, ModelBasedEstimator]))
def test_merging_equals_feeding_other_streams(ours, theirs, gamma, kind):
    merged, other = play(kind(gamma), ours), play(kind(gamma), theirs)
    before = other.estimate().to_dict()
    merged.merge(other)
    together = play(kind(gamma), ours + [(*event[:-1], event[-1] + 10) for event in theirs])
    assert_same(merged.estimate(), together.estimate())
    assert other.estimate().to_dict() == before


@pytest.mark.parametrize("kind", [LoopEstimator, ModelBasedEstimator])
def test_running_values_follow_the_cuts_that_a_merge_brought(kind):
    ours, other = kind(0.9), kind(0.9)
    other.update(0, 0.0, 1, truncated=True)
    other.update(1, 0.0, 1)
    ours.merge(other)
    assert (ours.value(0), ours.count(0)) == (0, 1)
    for _ in range(20_000):
        ours.update(1, 1.0, 1)
    assert ours.value(0) == pytest.approx(9, abs=1e-3)  # One reward in 16,000 or more was 0.


def test_smoothing_leaves_no_trace_in_a_new_states_running_value():
    estimator = ModelBasedEstimator(0.9, smoothing=1)
    for _ in range(1000):
        estimator.update(0, 1, 0)
    estimator.update("new", -5, "end", terminated=True)
    assert estimator.value("new") == -5
