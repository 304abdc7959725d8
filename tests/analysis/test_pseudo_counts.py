"""Intervals allow for what has not been seen, and for no more than could be."""

import contextlib
import pickle

import gymnasium as gym
import numpy as np
import pytest

from gym_loop import (
    MarkovRewardProcess,
    Trajectory,
    evaluate,
    evaluate_actions,
    exact_values,
    read_log,
)
from gym_loop._intervals.interval import Interval
from gym_loop._intervals.pseudo_counts import PseudoCountCorrection
from gym_loop._intervals.ranges import RewardRange
from gym_loop._offline.mdp import EmpiricalMDP
from gym_loop._solve.equations import Equations
from gym_loop._solve.moments import Moments, concatenate_moments
from testbed import actions, inventory, learners, zoo
from testbed.envs import LAKE, Rule
from tests.support import SURE, assert_covers, assert_rate_at_most, codes


def rngs(n):
    return map(np.random.default_rng, range(n))


def test_the_jump_is_what_pseudo_counts_do_to_an_exact_solve():
    rng, n, gamma = np.random.default_rng(0), 5, 0.9
    rows, ends = np.divmod(np.arange(n * n), n)
    cells = Moments.constant(rows, ends, rng.integers(1, 4, n * n), reward=rows, decay=1 - gamma)
    equations = Equations(cells)
    values, lowest = equations.values, equations.values.argmin()
    allowance = PseudoCountCorrection.of(
        values, RewardRange(0, n - 1, 0, n - 1), gamma, Interval(0.95)
    )
    echoes, z = allowance.echoes(equations, equations.known), allowance.z
    outcomes = allowance.outcomes(values, equations.count, echoes, reward_range=0)
    shifts = []
    for row in range(n):
        reach = min(allowance.span, values[row] - allowance.usual[0])
        reward = values[row] - reach - gamma * values[lowest]
        added = Moments.constant(row, lowest, np.array([z**2]), reward=reward, decay=1 - gamma)
        shifts.append(values - Equations(concatenate_moments([cells, added])).values)
    np.testing.assert_allclose(
        z**2 * equations.errors(1, [], outcomes).unseen[0], np.max(shifts, 0)
    )


def test_sums_in_parts_are_those_of_the_whole():
    steps = actions.sample(actions.RANDOM_MDP, [0] * 30, 0.5, 900, np.random.default_rng(0))._steps
    whole = EmpiricalMDP.of(steps)
    parts = EmpiricalMDP.of(steps[:0]) + EmpiricalMDP.of(steps[:400]) + EmpiricalMDP.of(steps[400:])
    np.testing.assert_allclose(parts.cells, whole.cells, atol=1e-12)
    assert (parts.start_counts == whole.start_counts).all() and parts.n_steps == 900


def test_an_untried_action_may_be_worse_than_any_that_was_tried():
    rows = [(0, 0, 1 + (i % 20 == 0), False, 0) for i in range(100)]
    rows = [x for row in rows for x in (row, (row[2], -1, None, True, 0))]
    rows += [(3, -10, 3, False, 0), (3, 1, None, True, 0)]
    *columns, taken = zip(*rows, strict=True)
    found = Trajectory(*columns, actions=taken).action_values(0.9, [0, 0, 1, 0])
    assert found.values[0].low <= 0.9 * (0.95 * -1 + 0.05 * -100) and "unresolved" in codes(found)


def test_an_untried_action_cannot_lift_a_probability_above_1():
    """Only a termination pays, 1 or 0. The policy's action in state 2 was never tried."""
    rows = [(0, 0, 1 + (i < 300), False) for i in range(1000)]
    rows = [x for i, row in enumerate(rows) for x in (row, (row[2], i % 10 > 0, None, True))]
    start = (
        Trajectory(*zip(*rows, strict=True), actions=[0] * 2000)
        .action_values(1, [0, 0, 1])
        .values.start
    )
    assert start.low < 0.7 * 0.9 and 0.7 * 0.9 + 0.3 < start.high <= 1 + start.stderr


def test_a_fitted_policy_is_covered_where_it_was_chosen_for_its_luck():
    misses = np.zeros(2)
    for rng in rngs(100):  # Twenty equal arms, and the one that looks best.
        arms, rewards = np.arange(200) % 20, rng.normal(size=200)
        run = Trajectory([0] * 200, rewards, [None] * 200, [True] * 200, actions=arms)
        best = [int(np.bincount(arms, rewards).argmax())]
        starts = [run.action_values(1, best, confidence=0.6, fitted=x).values.start for x in (0, 1)]
        misses += [not start.low <= 0 for start in starts]
    assert_rate_at_most(misses[1], 100, 0.2)
    assert misses[0] > 60


def test_a_fitted_policy_is_covered_where_it_has_learnt_only_the_starts_that_came():
    """Of 100 starts, it earns 1 in those that came twice or more."""
    misses = 0
    for rng in rngs(50):
        starts = rng.integers(100, size=200)
        learnt = np.bincount(starts, minlength=100) >= 2
        run = Trajectory(starts, 1.0 * learnt[starts], [None] * 200, [1] * 200, actions=[0] * 200)
        start = run.action_values(1, [0] * 100, fitted=True).values.start
        misses += not start.low <= learnt.mean()
    assert_rate_at_most(misses, 50, 0.05)


def test_a_q_learners_policy_on_rainy_taxi_has_an_interval_to_act_on():
    ((policy, run),) = learners.q_learning("Rainy Taxi", 1, np.random.default_rng(0))
    start = run.action_values(0.99, policy, confidence=SURE, fitted=True).values.start
    assert_covers(start, actions.truth(learners.RAINY_TAXI, policy)[0])
    assert start.half_width < 10


def test_mistakes_are_named_where_values_span_far_more_than_outcomes_do():
    policy = inventory.TOP_UP_TO_8.__getitem__
    found = evaluate_actions(policy, inventory.Inventory(), confidence=SURE, seed=0)
    v, q = inventory.exact(policy)
    assert found.mistakes and all(q[x.state, x.better] > v[x.state] for x in found.mistakes)


def test_a_policy_that_sees_more_than_the_state_is_valued_as_it_acts():
    def rule(state, action, rng):
        return int(rng.integers(10)), action == state % 2, rng.random() < 0.1

    def run(policy, **options):
        env = Rule(rule, 10, first=lambda rng: int(rng.integers(10)))
        options |= {"gamma": 1, "n_steps": 20_000, "confidence": SURE, "seed": 0}
        return evaluate_actions(policy, env, state_fn=lambda x: x // 5, **options)

    perfect = run(lambda x: x % 2)
    assert not perfect.mistakes and "policy_sees_more" in codes(perfect)
    assert_covers(perfect.values.start, 10)
    assert_covers(perfect.advantage(0, 0), -0.4)
    assert {(x.state, x.better) for x in run(lambda x: 1 - x % 2).mistakes} == {(0, 0), (1, 1)}


@pytest.mark.parametrize("policy", [lambda state: 0, [0] * 16, dict.fromkeys(range(16), 0)])
def test_an_improved_policy_can_be_deployed(policy):
    improved = evaluate_actions(policy, LAKE, explore=0.8, n_steps=20_000, seed=0).improved
    table = [improved.corrections.get(state, 0) for state in range(16)]
    for copy in (improved, pickle.loads(pickle.dumps(improved))):
        assert any(table) and [copy(state) for state in range(16)] == table
        assert copy.predict(np.arange(16))[0].tolist() == table
        assert copy.predict(np.array(14), deterministic=True) == (table[14], None)
        assert exact_values(copy, LAKE) == exact_values(table, LAKE)


def test_an_improved_policy_tells_a_tuple_from_a_batch():
    improved = evaluate_actions(
        lambda x: 1, "Blackjack-v1", explore=0.5, n_steps=20_000, seed=0
    ).improved
    assert improved((20, 10, 0)) == improved.predict((20, 10, 0))[0] == 0
    batch, _ = gym.make_vec("Blackjack-v1", 3).reset(seed=0)
    assert improved.predict(batch)[0].tolist() == list(map(improved, zip(*batch, strict=True)))


def test_no_bound_lies_beyond_what_the_rewards_could_add_up_to():
    balanced = evaluate(lambda x: int(x[2] + x[3] > 0), "CartPole-v1", n_episodes=10, seed=0)
    assert balanced.start.high <= 100 + 1e-9 and balanced.episode_return.high <= 500
    lost = evaluate("random", LAKE, n_episodes=100, seed=0)
    assert lost.discounted_return.low >= 0 and lost.episode_return.low >= 0


def test_the_spread_of_returns_is_not_inflated_by_censoring():
    rows = [(i, "new", "a", 0, False) for i in range(4000)]
    rows += [(i, "good" if i % 2 else "bad", "a", 10 * (i % 2), True) for i in range(1000)]
    names = "episode", "state", "action", "reward", "terminated"
    run = read_log(dict(zip(names, map(list, zip(*rows, strict=True)), strict=True)))
    assert run.action_values(1).values.return_std("new") == pytest.approx(5, rel=1e-3)


def test_heavy_tails_are_told_of_and_light_or_rare_rewards_are_not():
    def results(draw):
        return [zoo.one_state(draw, 500, 0).run(rng).estimate(1) for rng in rngs(100)]

    heavy = results(lambda rng, n: np.minimum(rng.pareto(1.1, n), 1e4))
    mean = (1 - (1 + 1e4) ** -0.1) / 0.1
    silent = [not x.start.high >= mean and "heavy_tails" not in codes(x) for x in heavy]
    assert_rate_at_most(sum(silent), 100, 0.06)
    for draw in (lambda rng, n: rng.exponential(size=n), lambda rng, n: rng.random(n) < 0.004):
        assert_rate_at_most(sum("heavy_tails" in codes(x) for x in results(draw)), 100, 0.01)


@pytest.mark.filterwarnings("ignore:There is no average reward")  # A false alarm of the check.
def test_the_average_reward_of_a_few_episodes_is_covered():
    process = MarkovRewardProcess(np.array([[0.99, 0.01], [0, 0.99]]), [0, 1])
    runs = [Trajectory(*process.sample(1000, seed=seed)) for seed in range(300)]
    found = [run.average_reward() for run in runs if run.columns()["terminated"].sum() >= 2]
    assert_rate_at_most(sum(not x.low <= 0.5 <= x.high for x in found), len(found), 0.05)


@pytest.mark.parametrize("n_steps", [1500, 5000])
def test_the_average_reward_of_parts_that_rarely_meet_is_covered(n_steps):
    missed = []
    for rng in map(np.random.default_rng, range(60)):
        part = np.cumsum(rng.random(n_steps + 1) < 0.001) % 2
        path = 2 * part + rng.integers(2, size=n_steps + 1)
        if not part.any():  # The rewards do not vary, so there is no interval.
            continue
        with contextlib.suppress(ValueError):  # They never met.
            found = Trajectory(path[:-1], part[:-1], path[1:]).average_reward()
            missed.append(not found.low <= 0.5 <= found.high)
    assert len(missed) > 30
    assert_rate_at_most(sum(missed), len(missed), 0.05)
