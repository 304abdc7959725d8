"""The average reward, and the spread of returns."""

import math

import numpy as np
import pytest

from benchmarks import zoo
from benchmarks.problems import Problem
from gym_loop import Trajectory, evaluate, exact_values, read_log
from tests.support import LAKE, RIVER, SURE, Chain, Z, assert_covers, dense_model, optimal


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


def test_cuts_at_states_that_are_not_markov_earn_a_warning():
    with pytest.warns(UserWarning, match="Markov"):
        Trajectory(*Problem(RIVER, limit=20, aliased=True).sample(20_000, 0)).average_reward()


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
