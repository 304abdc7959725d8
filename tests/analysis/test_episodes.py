"""The return, length and success rate within a horizon, from the model of any steps."""

import json
import math
import pickle
import warnings
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from gym_loop import RecordStateValues, Trajectory, evaluate, exact_values, read_log
from gym_loop._offline.episodes import EpisodeValuation
from gym_loop._offline.mdp import EmpiricalMDP
from gym_loop._offline.transitions import TransitionStatistics
from gym_loop._offline.valuation import Valuation, difference, table_of
from gym_loop._solve.horizon import Chain, follow
from testbed import actions
from testbed.envs import CLIFF, LAKE, RIGHT, RIVER, TAXI, Rule, dense_model, optimal
from tests.support import EVENTS, SURE, Z, act_randomly, assert_covers, assert_rate_at_most, codes

BEST_ON_THE_LAKE = optimal(LAKE).argmax(axis=1).tolist()


def rngs(n):
    return map(np.random.default_rng, range(n))


def naive_totals(env_id, policy, horizon):
    """The return and the length, by backward induction on the dense table."""
    p, r = dense_model(env_id)
    moves, rewards = np.einsum("sa,sat->st", policy, p), (policy * r).sum(axis=1)
    totals = np.zeros((len(r), 2))
    for _ in range(horizon):
        totals = np.column_stack([rewards, np.ones(len(r))]) + moves @ totals
    return gym.make(env_id).unwrapped.initial_state_distrib @ totals


def customers(n, months, leaving, rng, state=lambda month: "paid"):
    """Each pays 10 a month, and is followed for ``months(rng)``."""
    rows = []
    for customer in range(n):
        for month in range(months(rng)):
            rows.append((customer, month, state(month), 10, left := rng.random() < leaving(month)))
            if left:
                break
    log = dict(zip(("id", "time", "state", "reward", "left"), zip(*rows, strict=True), strict=True))
    return read_log(log, episode="id", terminated="left")


def limited(rule, limit, **options):
    return gym.wrappers.TimeLimit(Rule(rule, **options), limit)


@pytest.mark.parametrize("env_id", [LAKE, TAXI])
@pytest.mark.parametrize("horizon", [None, 1, 5, 64, 65, 300])
def test_exact_averages_are_those_of_backward_induction(env_id, horizon):
    exact = exact_values(optimal(env_id, 0.3), env_id, horizon=horizon)
    assert exact.horizon == (horizon or gym.spec(env_id).max_episode_steps)
    expected = naive_totals(env_id, optimal(env_id, 0.3), exact.horizon)
    assert [exact.episode_return, exact.episode_length] == pytest.approx(expected, abs=1e-9)


def test_exact_averages_without_a_limit_or_far_past_every_episode():
    assert exact_values(BEST_ON_THE_LAKE, LAKE).episode_return == pytest.approx(0.740165, abs=1e-6)
    assert exact_values(BEST_ON_THE_LAKE, LAKE, horizon=10**9).episode_return == pytest.approx(
        14 / 17
    )
    assert exact_values(optimal(CLIFF), CLIFF).episode_return == pytest.approx(-13)
    stuck = exact_values([0] * 48, CLIFF)
    assert math.isnan(stuck.episode_return) and stuck.episode_length == math.inf
    assert exact_values([0] * 48, CLIFF, horizon=3000).episode_return == pytest.approx(-3000)
    too_far = exact_values(RIGHT, RIVER, horizon=10**9)
    assert math.isnan(too_far.episode_return) and "no_termination" in codes(too_far)


@pytest.mark.parametrize("horizon", [7, 64, 500])
def test_what_lies_ahead_of_each_link_is_the_derivative_of_the_total(horizon):
    """The states count the time, up to 7, so each link is taken at one time only."""
    rng, n = np.random.default_rng(0), 3 * 8
    moves = np.kron(np.eye(8, k=1), np.ones((3, 3))) * rng.random((n, n)) / 3
    pay, last, start = rng.normal(size=(n, 1)), rng.normal(size=(n, 1)), np.eye(n)[0]

    def course(moves, *links):
        chain = Chain(sparse.csr_matrix(moves), 1 - moves.sum(axis=1), 0 * start, start, pay, last)
        return follow(chain, horizon, *links)

    sources, targets = moves.nonzero()
    found = course(moves, sources, targets)
    for link in range(0, len(sources), 7):
        nudged = moves.copy()
        nudged[sources[link], targets[link]] -= 0.001
        change = found.values[0, 0] - course(nudged, sources, targets).values[0, 0]
        assert found.visits[sources[link]] * found.ahead[link, 0] == pytest.approx(change / 0.001)


@pytest.mark.parametrize("horizon", [8, 400])
def test_the_standard_errors_are_the_spread_over_runs(horizon):
    policies, found, n = ([0] * 30, [0] * 20 + [1] * 10), [], 100
    for rng in rngs(n):
        steps = actions.sample(actions.RANDOM_MDP, policies[0], 0.6, 5000, rng)._steps
        model = EmpiricalMDP.of(steps)
        both = [Valuation(model, policy, 1) for policy in policies]
        for one in both:
            one.episodes = EpisodeValuation(model, one.table, horizon)
        own = both[0].episodes.estimate("episode_return", 0.95)
        found.append([own, difference(*both, 0.95, "episode_return")])
    truths = [naive_totals(actions.RANDOM_MDP, np.eye(3)[x], horizon)[0] for x in policies]
    for estimates, truth in zip(np.transpose(found), (truths[0], -np.diff(truths)[0]), strict=True):
        spread = np.std([x.value for x in estimates])
        assert np.mean([x.stderr for x in estimates]) == pytest.approx(
            spread, rel=Z / np.sqrt(2 * n)
        )
        assert_rate_at_most(sum(not x.low <= truth <= x.high for x in estimates), n, 0.05)


def test_another_policys_averages_from_kept_steps():
    run = evaluate(optimal(LAKE, 0.1), LAKE, n_steps=50_000, seed=0).trajectory
    found = run.episode_averages(BEST_ON_THE_LAKE, confidence=SURE)
    exact = exact_values(BEST_ON_THE_LAKE, LAKE)
    assert_covers(found.episode_return, exact.episode_return)
    assert_covers(found.episode_length, exact.episode_length)
    assert found.episode_return.half_width < 0.1 and found.horizon == 100 and not found.notes
    assert math.isnan(found.success_rate.value) and "Success" not in repr(found)
    assert json.loads(json.dumps(found.to_dict()))["success_rate"]["value"] is None
    for fitted in (False, True):
        options = {"confidence": SURE, "fitted": fitted}
        of_actions = pickle.loads(pickle.dumps(run.action_values(0.5, BEST_ON_THE_LAKE, **options)))
        averages = run.episode_averages(BEST_ON_THE_LAKE, **options)
        assert of_actions.episode_return == averages.episode_return


def test_a_years_revenue_from_a_log_of_three_months():
    run = customers(5000, lambda rng: 3, lambda month: 0.1, np.random.default_rng(0))
    year = run.episode_averages(horizon=12, confidence=SURE)
    assert_covers(year.episode_return, 100 * (1 - 0.9**12))
    assert year.episode_return.half_width < 6 and codes(year) == ["beyond_episodes"]
    assert run.episode_averages().horizon == 3 and not run.episode_averages().notes


def test_a_log_that_was_cut_at_many_ages_has_no_limit():
    run = customers(3000, lambda rng: rng.integers(1, 7), lambda _: 0.2, np.random.default_rng(0))
    found = run.episode_averages(confidence=SURE)
    assert found.horizon is None
    assert_covers(found.episode_return, 50)
    assert_covers(found.episode_length, 5)


@pytest.mark.parametrize("leaving", [0.1, 0.4])
def test_months_that_no_log_shows_are_bounded_or_withheld(leaving):
    """With the month in the state, nothing says what follows the third."""
    run = customers(2000, lambda rng: 3, lambda _: leaving, np.random.default_rng(0), state=int)
    found = run.episode_averages(horizon=12, confidence=SURE)
    so_far, staying = 10 * (1 - (1 - leaving) ** 3) / leaving, (1 - leaving) ** 3
    assert "unresolved" in codes(found) and math.isnan(found.episode_return.value) == (
        staying > 0.5
    )
    if staying < 0.5:
        assert found.episode_return.value == pytest.approx(10 / leaving, rel=0.2)
        assert_covers(found.episode_return, so_far + staying * 10)
        assert_covers(found.episode_return, so_far + staying * 90)


def test_an_untried_action_may_earn_the_least_for_all_the_time_that_is_left():
    rows = [(0, 0, 1 + (i % 10 == 0), False) for i in range(100)]
    rows = [x for row in rows for x in (row, (row[2], 1, None, True))]
    rows += [(3, -2, 3, False), (3, 1, None, True)]
    run = Trajectory(*zip(*rows, strict=True), actions=[0] * len(rows))
    found = run.episode_averages([0, 0, 1, 0], horizon=50)
    assert found.episode_return.low < 0.9 - 0.1 * 2 * 49 and "unresolved" in codes(found)
    assert found.episode_return.high <= 1 and found.episode_length.high > 0.1 * 50


def test_a_fitted_policy_is_covered_where_it_was_chosen_for_its_luck():
    misses = np.zeros(2)
    for rng in rngs(100):  # Twenty equal arms, and the one that looks best.
        arms, wins = np.arange(600) % 20, 1.0 * (rng.random(600) < 0.5)
        run = Trajectory([0] * 600, wins, [None] * 600, [True] * 600, actions=arms)
        run._steps = replace(run._steps, success=wins)
        best = [int(np.bincount(arms, wins).argmax())]
        plain, fitted = (run.episode_averages(best, confidence=0.6, fitted=x) for x in (0, 1))
        misses += [not x.episode_return.low <= 0.5 for x in (plain, fitted)]
        assert fitted.success_rate.low == pytest.approx(fitted.episode_return.low)
    assert_rate_at_most(misses[1], 100, 0.2)
    assert misses[0] > 60


def test_a_policy_that_never_ends_an_episode_has_no_averages_without_a_limit():
    run = evaluate("random", CLIFF, n_steps=5000, seed=0).trajectory
    found = run.episode_averages([0] * 48)
    assert math.isnan(found.episode_return.value) and codes(found) == ["no_termination"]
    assert run.episode_averages([0] * 48, horizon=30).episode_return.value == pytest.approx(-30)


def test_states_that_are_not_markov_value_no_other_policy():
    def rule(state, action, rng):  # Only the third step pays, and the state does not count them.
        return state + 1, action * (state == 2), state == 2

    env = gym.wrappers.TransformObservation(limited(rule, 10), lambda _: 0, None)
    result = evaluate("random", env, n_steps=3000, seed=0)
    other = result.trajectory.episode_averages([1] * 4)
    assert math.isnan(other.episode_return.value) and codes(other) == ["not_markov"]
    assert math.isnan(result.trajectory.action_values(1, [1] * 4).episode_return.value)
    own = result.trajectory.episode_averages()
    assert own.episode_return == result.episode_return and own.episode_length.value == 3
    assert codes(own) == ["not_markov", "real_episodes"]
    assert result.trajectory.episode_averages(horizon=2).episode_return.value == 0


@pytest.mark.parametrize("n_calls", [50, 200])
def test_real_episodes_of_many_short_streams_do_not_favour_short_ones(n_calls):
    def make():  # A hidden coin decides whether an episode lasts for 4 steps or for 60.
        def rule(left, action, rng):
            return left - 1, 1, left == 1

        env = Rule(rule, 61, first=lambda rng: rng.choice([4, 60]))
        hidden = gym.wrappers.TransformObservation(env, lambda _: 0, None)
        return gym.wrappers.TimeLimit(hidden, 500)

    run = evaluate("random", make, n_envs=400, n_steps=400 * n_calls, seed=0).trajectory
    found = run.episode_averages(confidence=SURE).episode_return
    if n_calls < 60:  # Only short ones have ended.
        assert math.isnan(found.value)
    else:
        assert_covers(found, 32)


def test_real_episodes_with_a_heavy_tail_have_no_upper_end():
    def rule(state, action, rng):
        return 0, rng.pareto(1.05), rng.random() < 0.2

    result = evaluate("random", CutsItself(limited(rule, 30), [4, 8]), n_steps=5000, seed=0)
    own = result.trajectory.episode_averages()
    assert own.episode_return.high == result.episode_return.high == math.inf
    assert codes(own) == ["time_limit_unknown", "heavy_tails", "real_episodes"]


def test_real_episodes_that_a_log_cuts_short_do_not_stand_in():
    rng = np.random.default_rng(0)
    run = customers(3000, lambda rng: 4, lambda month: 0.5 if month == 0 else 0.05, rng)
    assert_covers(run.episode_averages(horizon=2, confidence=SURE).episode_return, 15)
    year = run.episode_averages(horizon=12)
    assert math.isnan(year.episode_return.value) and codes(year) == ["not_markov"]


def coin(state, action, rng):
    return 0, rng.random() < 0.5, rng.random() < 0.05


class CutsItself(gym.Wrapper):
    def __init__(self, env, ages):
        super().__init__(env)
        self.ages = ages

    def reset(self, **options):
        found = self.env.reset(**options)
        self.left = self.np_random.choice(self.ages)
        return found

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        self.left -= 1
        return observation, reward, terminated, truncated or not self.left, info


class TwoSteps(gym.Wrapper):
    def step(self, action):
        first = self.env.step(action)
        return first if first[2] or first[3] else self.env.step(action)


@pytest.mark.parametrize(
    ("make", "horizon"),
    [
        (lambda: Rule(coin), None),
        (lambda: limited(coin, 5000), 5000),
        (lambda: gym.wrappers.TimeLimit(limited(coin, 8), 30), 8),
        (lambda: CutsItself(limited(coin, 30), [8]), 8),
        (lambda: CutsItself(Rule(coin), [8]), 8),
        (lambda: TwoSteps(limited(coin, 30)), 15),
    ],
)
def test_the_limit_is_held_against_real_cuts(make, horizon):
    run = evaluate("random", make(), n_steps=3000, seed=0).trajectory
    assert run.episode_averages().horizon == horizon


def test_a_limit_outside_the_wrapper_shows_in_its_resets():
    inner = RecordStateValues(Rule(coin), keep_steps=5000)
    act_randomly(gym.wrappers.TimeLimit(inner, 8), 3000)
    assert inner.trajectory.episode_averages().horizon == 8
    unmarked = inner.trajectory._steps
    unmarked = replace(unmarked, truncated=np.zeros_like(unmarked.truncated))
    for resets_truncate, horizon in ((True, 8), (False, None)):
        (transitions := TransitionStatistics(1, resets_truncate)).add(0, 0, unmarked)
        assert Valuation(transitions.mdp(), [0] * 4, 1).episodes.horizon == horizon


def test_a_limit_that_varies_is_not_guessed():
    result = evaluate("random", CutsItself(limited(coin, 30), [4, 8]), n_steps=3000, seed=0)
    other, own = (result.trajectory.episode_averages(x) for x in ([0] * 4, None))
    assert math.isnan(other.episode_return.value) and codes(other) == ["time_limit_unknown"]
    # It counts the unfinished episode too, which has at most 8 of the steps.
    assert own.episode_return.value == pytest.approx(result.episode_return.value, rel=8 / 500)
    assert "real_episodes" in codes(own)
    given = result.trajectory.episode_averages([0] * 4, horizon=6, confidence=SURE)
    assert_covers(given.episode_length, (1 - 0.95**6) / 0.05)


@pytest.mark.parametrize("chunk", [1, 7, 5000])
@pytest.mark.parametrize("declared", [None, 9])
def test_steps_in_pieces_give_the_averages_of_the_whole(chunk, declared):
    run = evaluate("random", limited(coin, 9), n_steps=600, seed=0).trajectory
    steps = run._steps.with_origin(time_limit=declared)
    steps, transitions = (
        replace(steps, success=np.where(steps.ended, steps.reward * steps.terminated, np.nan)),
        TransitionStatistics(1),
    )
    for first in range(0, len(steps), chunk):
        transitions.add(0, 0, steps[first : first + chunk])
        if first % 50 == 0:
            transitions.mdp()
    models = transitions.mdp(), EmpiricalMDP.of(steps)
    pieces, whole = (EpisodeValuation(x, table_of(x, [0] * 4)).averages(0.95) for x in models)
    assert pieces.horizon == 9 and models[0].episode_lengths == models[1].episode_lengths
    for name in ("episode_return", "episode_length", "success_rate"):
        assert vars(getattr(pieces, name)) == pytest.approx(vars(getattr(whole, name)))


def test_no_steps_and_bad_arguments():
    assert codes(Trajectory([], [], []).episode_averages()) == ["no_steps"]
    run = Trajectory([0], [0], [None], [True])
    assert "constant_rewards" in codes(run.episode_averages())
    with pytest.raises(ValueError, match=r"horizon.*0"):
        run.episode_averages(horizon=0)
    with pytest.raises(ValueError, match="discrete actions"):
        run.episode_averages([0])


@settings(max_examples=150)
@given(EVENTS, st.sampled_from([None, 1, 3, 70, 10**9]), st.booleans(), st.booleans())
def test_any_steps_give_ordered_bounds_or_a_reason(events, horizon, own, fitted):
    rows = [event[:5] for event in events if len(event) > 1]
    rows = [(s, r, None if cut and s % 2 else y, end, cut) for s, r, y, end, cut in rows]
    run = Trajectory(*zip(*rows, strict=True), actions=np.arange(len(rows)) % 2)
    steps = run._steps
    run._steps = replace(steps, success=np.where(steps.ended, steps.reward > 0, np.nan))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        found = run.episode_averages(None if own else [0] * 60, horizon=horizon, fitted=fitted)
    for estimate in (found.episode_return, found.episode_length):
        assert estimate.low <= estimate.value <= estimate.high or found.notes
    assert not (
        found.episode_length.low < 1 - 1e-9
        or found.episode_length.high > (horizon or np.inf) + 1e-6
    )
    assert not (found.success_rate.low < -1e-9 or found.success_rate.high > 1 + 1e-9)


def reaching(limit=6):
    """A step ends the episode one time in ten, with a success of 0.75. Else action 1 moves to state
    1 half the time, where to be cut is a success. Its info has the key at every step."""

    class Told(gym.Wrapper):
        def step(self, action):
            state, reward, ended, cut, _ = self.env.step(action)
            return state, reward, ended, cut, {"is_success": 0.75 if ended else np.float32(state)}

    return Told(
        limited(lambda s, a, rng: (a * int(rng.random() < 0.5), 0, rng.random() < 0.1), limit)
    )


def run_of(source):
    if source == "wrapper":
        return act_randomly(RecordStateValues(reaching(), keep_steps=9000), 6000).trajectory
    if source == "env":
        return evaluate("random", reaching, n_steps=6000, seed=0).trajectory
    envs = gym.vector.SyncVectorEnv([reaching] * 3, autoreset_mode=source)
    return evaluate("random", envs, n_steps=6000, seed=0).trajectory


@pytest.mark.parametrize("source", ["env", "wrapper", *gym.vector.AutoresetMode])
def test_a_success_is_paid_on_termination_or_when_time_runs_out(source):
    run = pickle.loads(pickle.dumps(run_of(source)))
    for policy, in_state_1 in ((None, 0.25), ([0] * 4, 0), ([1] * 4, 0.5)):
        for horizon in (6, 2):
            found = run.episode_averages(policy, horizon=horizon, confidence=SURE).success_rate
            assert_covers(found, 0.75 * (1 - 0.9**horizon) + 0.9**horizon * in_state_1)
            assert found.half_width < 0.1


@pytest.mark.parametrize(
    ("told", "success"),
    [(0.25, 0.25), (np.array([True]), 1), ([1, 0], 0.5), (None, math.nan), ("yes", math.nan)],
)
def test_a_success_is_a_number(told, success):
    env = Rule(lambda s, a, rng: (0, a, True), info=lambda reward: {"is_success": told})
    result = evaluate("random", env, n_steps=300, seed=0)
    for found in (result.success_rate, result.trajectory.episode_averages([1] * 4).success_rate):
        assert found.value == pytest.approx(success, nan_ok=True)
        assert math.isnan(success) or 0 <= found.low < found.high <= 1


def test_a_success_that_was_decided_earlier_is_not_given_to_another_policy():
    def rule(state, action, rng):
        env.won = action if state == 0 else env.won
        return 1, 0, state == 1

    env = Rule(rule, 2, info=lambda _: {"is_success": env.won})
    run = evaluate("random", env, n_steps=2000, seed=0).trajectory
    other = run.episode_averages([1, 0])
    assert math.isnan(other.success_rate.value) and "differ in their success" in other.notes[-1]
    assert other.episode_length.value == pytest.approx(2)
    assert_covers(run.episode_averages(confidence=SURE).success_rate, 0.5)


def test_an_unseen_way_out_of_a_loop_counts_once_for_each_episode_that_comes_there():
    def rule(state, action, rng):  # One start in twenty is a loop, which action 0 stays in.
        return (1, -1, False) if (state, action) == (1, 0) else (0, 10, True)

    env = gym.wrappers.TimeLimit(Rule(rule, first=lambda rng: int(rng.random() < 0.05)), 200)
    run = evaluate("random", env, n_steps=2000, seed=0).trajectory
    found = run.episode_averages([0] * 4, confidence=SURE).episode_return
    assert_covers(found, 0.95 * 10 - 0.05 * 200)
    found = run.episode_averages([0] * 4).episode_return
    share = (10 - found.value) / 210  # Of the episodes that began in the loop.
    assert found.high - found.value <= 2 * found.stderr + share * 210


def test_a_few_episodes_give_no_bound_beyond_a_round_reward():
    def rule(state, action, rng):  # As in MiniGrid: nothing, or nearly 1.
        return 0, rng.uniform(0.9, 1) * action, True

    found = evaluate([[0.5, 0.5]] * 4, Rule(rule), n_episodes=7, seed=0).episode_return
    assert found.low >= 0 and found.high - found.value < 1
