"""The average reward, and the spread of returns."""

import math

import numpy as np
import pytest

from gym_loop import Trajectory, evaluate, exact_values, read_log
from gym_loop._intervals.means import Totals
from gym_loop._offline.average import reward_per_step
from testbed import zoo
from testbed.envs import LAKE, RIVER, dense_model, optimal
from testbed.problems import Problem
from tests.support import SURE, Chain, Z, assert_covers, assert_rate_at_most


@pytest.mark.parametrize(
    "problem", [Problem(RIVER), Problem(RIVER, limit=20), Problem(LAKE, limit=25)]
)
def test_the_average_reward_ignores_the_time_limit(problem):
    found = Trajectory(*problem.sample(100_000, 0)).average_reward(confidence=SURE)
    assert_covers(found, problem.average_reward)
    assert found.half_width < problem.average_reward / 4
    assert problem.env_id != RIVER or problem.average_reward == pytest.approx(0.2229, abs=5e-5)


def test_with_terminations_it_is_the_mean_return_over_the_mean_length():
    run = evaluate("random", LAKE, n_episodes=500, seed=0).trajectory
    episodes = run.episodes()
    assert run.average_reward().value == pytest.approx(
        episodes["return"].sum() / episodes["length"].sum()
    )


def test_a_log_that_stops():
    log = {"episode": [1] * 4 + [2] * 3, "state": list("abababa"), "reward": [1, 0] * 3 + [1]}
    assert read_log(log, terminated=False).average_reward().value == pytest.approx(0.5)


def test_parts_that_never_meet_have_no_one_average():
    apart = zoo.chain(
        np.kron(np.eye(2), np.full((2, 2), 0.5)), [0, 1, 2, 3], 999, 0.9, 9, [0.25] * 4
    )
    with pytest.raises(ValueError, match="no one average"):
        apart.run(np.random.default_rng(0)).average_reward()


def test_no_average_reward_reaches_across_cuts_at_states_that_are_not_markov():
    run = Trajectory(*Problem(RIVER, limit=20, aliased=True).sample(20_000, 0))
    with pytest.warns(UserWarning, match="Markov.*no average reward"):
        assert np.isnan(run.average_reward().value)


def test_without_cuts_the_average_reward_needs_no_markov_states():
    problem = Problem(RIVER, aliased=True)
    run = Trajectory(*problem.sample(50_000, 0))
    found = run.average_reward(confidence=SURE)
    assert not run.check_markov().passed and found.half_width < problem.average_reward
    assert_covers(found, problem.average_reward)


def without_states(deficit, n_streams, rng):
    """The rewards settle at 0, after falling short of it by ``deficit``."""
    streams = [rng.normal(0, 0.3, len(deficit)) - deficit for _ in range(n_streams)]
    return reward_per_step(streams, Totals(*np.zeros((3, 0))), 0.95)


AGE = np.arange(1000)


@pytest.mark.parametrize("n_streams", [1, 16])
@pytest.mark.parametrize("deficit", [0 * AGE, AGE < 100, np.exp(-AGE / 50)])
def test_a_warm_up_is_left_out_of_the_average_reward(deficit, n_streams):
    runs = [without_states(deficit, n_streams, np.random.default_rng(x))[0] for x in range(100)]
    assert_rate_at_most(sum(not x.low <= 0 <= x.high for x in runs), 100, 0.05)


@pytest.mark.parametrize("deficit", [AGE < 600, np.exp(-AGE / 300), 1 - AGE / 2000])
def test_rewards_that_have_not_settled_have_no_average(deficit):
    found, notes = without_states(deficit, 16, np.random.default_rng(0))
    assert np.isnan(found.value) and [note.code for note in notes] == ["rewards_correlated"]


def lake_stds(gamma):
    """By second moments. The one reward, of 1, terminates, so the return's square is γ^(2t)."""
    p, r = (np.einsum("sa,sa...->s...", optimal(LAKE), x) for x in dense_model(LAKE))
    first, second = (np.linalg.solve(np.eye(16) - g * p, r) for g in (gamma, gamma**2))
    return np.sqrt(second - first**2)


def test_exact_values_have_the_exact_spread():
    result = exact_values(optimal(LAKE), LAKE)
    np.testing.assert_allclose(
        [result.return_std(s) for s in range(16)], lake_stds(0.99), atol=1e-9
    )


@pytest.mark.parametrize("kind", ["loop", "model", "actions"])
def test_the_spread_of_returns_through_time_limits(kind):
    problem, found, states = Problem(LAKE, limit=25), [], [0, 9, 14]
    for seed in range(20):
        run = Trajectory(*problem.sample(20_000, seed), actions=[0] * 20_000)
        result = (
            run.action_values(0.99).values
            if kind == "actions"
            else run.estimate(0.99, estimator=kind)
        )
        found.append([result.return_std(state) for state in states])
    slack = Z * np.std(found, axis=0, ddof=1) / math.sqrt(20)
    assert (
        np.abs(np.mean(found, axis=0) - lake_stds(0.99)[states]) <= slack
    ).all() and slack.max() < 0.05


def test_only_whole_episodes_are_listed():
    episodes = evaluate("random", Chain(), n_steps=10, keep_steps=9).trajectory.episodes(0.5)
    assert {name: column.tolist() for name, column in episodes.items()} == {
        "return": [3, 3],
        "discounted_return": [1.75, 1.75],
        "length": [3, 3],
        "terminated": [True, True],
    }


def test_a_state_that_is_left_for_good_does_not_count():
    path = [0] * 60 + [1, 2] * 20 + [1]
    assert Trajectory(path[:-1], path[:-1], path[1:]).average_reward().value == 1.5
