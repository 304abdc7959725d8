"""A result is right, or it says why not."""

import math

import numpy as np
import pytest

from gym_loop import LoopEstimator, ModelBasedEstimator, Trajectory, compare, evaluate
from gym_loop._solve.equations import equations_of
from testbed import walks, zoo
from testbed.envs import CLIFF, RIGHT, RIVER
from tests.support import SURE, assert_covers, assert_rate_at_most

each_kind = pytest.mark.parametrize("kind", ["loop", "model"])
FIVE = np.full((5, 5), 0.2 * (1 - 1e-3))
PROBLEMS = {
    "six horizons": zoo.chain(zoo.ring(20), [5] * 20, 60, 0.9, noise=1),
    "a rare fall": zoo.rare_fall(),
    "two clusters": zoo.two_clusters(),
    "an unseen termination": zoo.chain(
        FIVE, 0.9 + np.arange(5) / 20, 1000, 0.99, return_range=(0, 110)
    ),
}


@each_kind
@pytest.mark.parametrize("name", PROBLEMS)
def test_misses_are_rare_whatever_the_notes_say(name, kind):
    problem, misses = PROBLEMS[name], 0
    for seed in range(100):
        steps = problem.run(np.random.default_rng(seed))
        result = steps.estimate(problem.gamma, estimator=kind, return_range=problem.return_range)
        misses += not result.start.low <= problem.start <= result.start.high
    assert_rate_at_most(misses, 100, 0.05)


def test_a_run_far_shorter_than_the_horizon_decides_nothing():
    comparison = compare({"a": RIGHT, "b": "random"}, RIVER, gamma=0.999, n_steps=300, seed=0)
    assert comparison.best is None and "at least 5,000 steps" in " ".join(
        comparison.results["a"].notes
    )


@each_kind
def test_a_trap_is_named_and_at_gamma_1_what_rests_on_it_has_no_value(kind):
    starts = np.arange(500) % 5 == 0
    steps = Trajectory(starts * 7, [-1] * 500, starts * 7, ~starts, starts)
    result = steps.estimate(1, estimator=kind)
    assert math.isnan(result.start.low) and result[0].value == -1
    assert result.notes[0].startswith("20% of episodes end stuck") and ": 7." in result.notes[0]
    assert steps.estimate(0.9, estimator=kind).start.value == pytest.approx(-0.8 - 2)


@each_kind
def test_a_stuck_taxi_is_told_of(kind):
    result = zoo.stuck_taxi().run(np.random.default_rng(0)).estimate(0.99, estimator=kind)
    assert any("stuck in a trap" in note for note in result.notes)


def test_rows_that_take_turns_give_no_start_value():
    result = zoo.taking_turns().run(np.random.default_rng(0)).estimate(1)
    assert math.isnan(result.start.value) and "take turns" in result.notes[0]


def test_the_start_value_comes_from_whole_episodes():
    result = evaluate(lambda x: x[2] > 0, "CartPole-v1", state_fn=len, n_steps=5000, seed=0)
    assert_covers(result.discounted_return, result.start.value)
    assert result[4].value < result.start.low and "1 state" in str(result)


@each_kind
def test_bounds_stay_within_what_the_rewards_could_add_up_to(kind):
    table = evaluate("random", CLIFF, n_steps=3000, estimator=kind, seed=0).columns()
    assert np.nanmin(table["low"]) >= -10_000 and np.nanmax(table["high"]) <= -1


def test_with_a_time_limit_of_1_loops_are_as_sharp_as_the_model_but_for_their_overlap():
    problem = zoo.limit_of_one()
    steps = problem.run(np.random.default_rng(0))
    loop, model = (steps.estimate(0.99, estimator=k, confidence=SURE) for k in ("loop", "model"))
    assert loop[0].stderr == pytest.approx(math.sqrt(2) * model[0].stderr)  # With the start row.
    assert_covers(loop[0], problem.values[0])


def many_small_loops():
    path = np.random.default_rng(0).integers(300, size=1000).repeat(30) * 3
    here = path + np.tile([0, *[1, 2] * 14, 1], 1000)
    return here, here % 5, path + np.tile([1, 2] * 15, 1000), None, np.arange(30_000) % 30 == 29


@pytest.mark.parametrize("kind", [LoopEstimator, ModelBasedEstimator])
@pytest.mark.parametrize("gamma", [0.9, 0.999])
@pytest.mark.parametrize(
    "data", [walks.random_walk(20_000, 500, 10), walks.ring(20_000, 500, 7), many_small_loops()]
)
def test_the_stand_in_for_large_systems_is_near_the_exact_leverage(kind, gamma, data):
    estimator = kind(gamma)
    estimator.update_batch(*data)
    kernel = estimator._kernel
    equations = equations_of(kernel.tables, len(kernel.values), gamma, 0)
    ratios = (
        equations.rough_leverage()
        / equations.errors(1, [], np.ones((1, len(equations.rows)))).unseen[0]
    )[1:]
    # An entry is a row's own part plus a group's. The stand-in takes the greater, or adds two.
    assert np.quantile(ratios, 0.05) >= 1 / 2 and ratios.max() <= 2


def test_a_merge_counts_the_episodes_that_were_still_running_in_a_trap():
    ours, other = LoopEstimator(0.9), LoopEstimator(0.9)
    ours.update(1, 1.0, 1, terminated=True)
    for _ in range(30):
        other.update(0, -1.0, 0)
    ours.merge(other)
    assert any(note.startswith("50% of episodes end stuck") for note in ours.estimate().notes)
