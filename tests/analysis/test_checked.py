"""Every interval holds, or is withheld, whatever the steps show of the states."""

import math
import pickle

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import TimeLimit, TransformObservation

from gym_loop import (
    LoopEstimator,
    ModelBasedEstimator,
    Progress,
    RecordStateValues,
    Trajectory,
    check_critic,
    compare,
    evaluate,
    exact_values,
    read_log,
    vector,
)
from testbed import merged, zoo
from testbed.envs import LAKE, RIGHT, RIVER, Rule, optimal
from testbed.problems import Problem
from tests.support import SURE, Z, assert_covers, assert_rate_at_most, codes

KINDS = ["loop", "model"]
RICH = 0.81 / (1 - 0.81**2)  # At gamma 0.9.
POOR_OR_RICH = RICH / (1 - 0.81) / (1 / (1 - 0.81) + 10)


class Wealth(gym.Env):
    """State 0 is shown to poor and rich alike. Only the rich go on to 1, which pays."""

    observation_space, action_space = gym.spaces.Discrete(2), gym.spaces.Discrete(1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.rich, self.shown = self.np_random.random() < 0.5, 0
        return 0, {}

    def step(self, action):
        reward, self.shown = self.shown, int(self.rich and not self.shown)
        return self.shown, reward, self.np_random.random() < 0.1, False, {}


def wrapped(kind, n_steps):
    env = RecordStateValues(Wealth(), gamma=0.9, estimator=kind)
    env.reset(seed=0)
    for _ in range(n_steps):
        if env.step(0)[2]:
            env.reset()
    return env.estimate(confidence=SURE)


def vector_wrapped(kind, n_steps):
    envs = vector.RecordStateValues(gym.vector.SyncVectorEnv([Wealth] * 4), 0.9, estimator=kind)
    envs.reset(seed=0)
    for _ in range(n_steps // 4):
        envs.step([0] * 4)
    return envs.estimate(confidence=SURE)


def evaluated(kind, n_steps, **more):
    options = {"gamma": 0.9, "estimator": kind, "confidence": SURE, "seed": 0}
    return evaluate([0, 0], Wealth, n_steps=n_steps, **options, **more)


def logged(kind, n_steps):
    columns = evaluated(kind, n_steps).trajectory.columns()
    return read_log(columns).estimate(0.9, estimator=kind, confidence=SURE)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("road", [wrapped, vector_wrapped, evaluated, logged])
def test_a_state_that_hides_two_is_worth_what_follows_it(road, kind):
    result = road(kind, 40_000)
    assert_covers(result[0], POOR_OR_RICH)
    assert_covers(result[1], RICH / 0.81)
    assert_covers(result.start, RICH / 2)
    assert max(x.half_width for x in (result.start, *result.values())) < 0.2
    assert 0 in result.monte_carlo and result.start_is_monte_carlo and "0*" in str(result)
    assert 0 in result.to_dict()["monte_carlo"] and not any(x.doubts for x in result.notes)


def test_a_monte_carlo_value_is_the_plain_mean_of_the_returns():
    result = evaluated("model", 10**6, n_episodes=2000)
    columns, total, returns = result.trajectory.columns(), 0, []
    for state, reward, end in zip(
        *(columns[x][::-1] for x in ("state", "reward", "terminated")), strict=True
    ):
        total = reward + 0.9 * total * (not end)
        returns += [total] * (state == 0).item()
    assert (result[0].value, result[0].count) == (pytest.approx(np.mean(returns)), len(returns))
    assert result.return_std(0) == pytest.approx(np.std(returns))
    assert result.start.value == pytest.approx(result.discounted_return.value)
    assert pickle.loads(pickle.dumps(result)) == result


@pytest.mark.parametrize("gamma", [0.9, 0.99])
def test_monte_carlo_intervals_cover_in_a_run_that_never_ends(gamma):
    problem = Problem(RIVER, gamma=gamma)
    moves = np.linalg.matrix_power(problem.process.transitions.toarray(), 10_000)[0]
    truth = moves[3:] @ problem.values[3:] / moves[3:].sum()
    make = zoo.merged(problem, merged.half_of)
    found = [make(np.random.default_rng(seed)).estimate(gamma)[1] for seed in range(60)]
    assert_rate_at_most(sum(not x.low <= truth <= x.high for x in found), len(found), 0.05)
    errors = [(x.value - truth) / x.stderr for x in found]
    assert np.std(errors) > 1 - Z / math.sqrt(2 * len(found))  # They are no wider than need be.


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("limit", [None, 20])
@pytest.mark.parametrize("options", [{}, {"n_envs": 3}, {"n_jobs": 2}])
def test_cuts_under_a_state_fn_are_bridged_on_the_observations(kind, limit, options):
    start, values = merged.merged_river(limit)
    result = evaluate(
        [1, 1],
        lambda: gym.make(RIVER, max_episode_steps=limit),
        state_fn=merged.half_of,
        estimator=kind,
        n_steps=40_000,
        confidence=SURE,
        seed=0,
        **options,
    )
    for found, truth in [(result.start, start), *((result[s], values[s]) for s in values)]:
        assert_covers(found, truth)
        assert found.half_width < truth / 4


def noisy_river():
    noise = np.random.default_rng(0)
    env = TransformObservation(
        gym.make(RIVER), lambda s: np.array([s + noise.random() / 2]), gym.spaces.Box(0, 6, (1,))
    )
    return TimeLimit(env, 20)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("keep_steps", [0, 1, 10**6])
def test_a_cut_that_cannot_be_bridged_spans_all_that_could_follow(kind, keep_steps):
    options = {"estimator": kind, "keep_steps": keep_steps, "n_steps": 20_000, "seed": 0}
    result = evaluate([1, 1], noisy_river, state_fn=lambda x: int(x[0]) // 3, **options)
    assert math.isnan(result.start.value) and "cuts_at_groups" in codes(result)
    assert result.start.low < result.discounted_return.high
    assert result.discounted_return.low + 0.99**20 * 100 < result.start.high <= 100 + 1e-9
    assert "unknown [" in str(result)


def test_a_state_fn_that_only_renames_changes_nothing():
    env = gym.make(RIVER, max_episode_steps=20)
    plain = evaluate(RIGHT, env, n_steps=5000, seed=0)
    renamed = evaluate(lambda _: 1, env, state_fn="abcdef".__getitem__, n_steps=5000, seed=0)
    assert (renamed.start, list(renamed.values())) == (plain.start, list(plain.values()))
    assert not renamed.notes and not renamed.monte_carlo


def test_a_guaranteed_interval_claims_nothing_of_a_state_that_is_not_markov():
    result = evaluated("loop", 20_000, interval="guaranteed", return_range=(0, 10))
    assert (result[0].low, result[0].high) == (0, 10) and result.start.half_width < 1
    assert_covers(result.start, RICH / 2)


def test_policies_are_ranked_by_the_values_that_hold():
    env, policies = gym.make(RIVER, max_episode_steps=20), {"up": [1, 1], "down": [0, 0]}
    for how in ({"n_steps": 20_000}, {"tolerance": 1}):
        found = compare(policies, env, state_fn=merged.half_of, confidence=SURE, seed=0, **how)
        assert found.best == "up"
        assert_covers(found.estimates["up"], exact_values(RIGHT, RIVER).start.value)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("share_before", [0.3, 0.5, 0.7, 0.9])
def test_after_a_change_the_values_are_the_latest_ones(kind, share_before):
    before, after = (Problem(LAKE, epsilon=epsilon, limit=100) for epsilon in (0.4, 0))
    n = int(40_000 * share_before)
    parts = zip(before.sample(n, 0), after.sample(40_000 - n, 1), strict=True)
    columns = [np.concatenate(both) for both in parts]
    columns[4][n - 1] = True
    result = Trajectory(*columns).estimate(0.99, estimator=kind, confidence=SURE)
    names = ("state", "reward", "next_state", "terminated", "truncated")
    whole = read_log(dict(zip(names, columns, strict=True))).estimate(0.99, estimator=kind)
    assert_covers(result.start, after.start_value)
    assert whole.start.high < after.start_value and "drift" in codes(whole)  # A log stays whole.
    assert "drift" in codes(result) and result.n_steps == 40_000


def test_hidden_state_is_not_taken_for_a_change():
    runs = [zoo.hidden_coin(np.random.default_rng(seed), 5000) for seed in range(20)]
    assert_rate_at_most(sum("drift" in codes(run.estimate(0.9)) for run in runs), 20, 0.01)


def test_a_state_that_differs_between_sub_environments_gets_its_mean_return():
    """One pays about 0 a step, and is cut after 5. The other pays about 1, and ends at once."""
    makers = [
        lambda: TimeLimit(Rule(lambda s, a, rng: (0, rng.normal(0, 0.1), False)), 5),
        lambda: Rule(lambda s, a, rng: (0, rng.normal(1, 0.1), True)),
    ]
    envs = gym.vector.SyncVectorEnv(makers, autoreset_mode="SameStep")
    result = evaluate([0] * 4, envs, gamma=0.5, n_steps=4000, confidence=SURE, seed=0)
    assert result.monte_carlo == (0,)
    assert_covers(result[0], 0.5)


@pytest.mark.parametrize("kind", KINDS)
def test_a_clock_that_shows_only_at_the_goal_is_hidden_in_every_state(kind):
    """As in MiniGrid. From 0 it moves on to 1 one time in ten, and is then paid by the clock."""

    def rule(state, action, rng):
        place, age = state
        return (int(rng.random() < 0.1), age + 1), place * (1 - age / 20), place == 1

    def make():
        env = Rule(rule, first=lambda rng: (0, 0))
        return TimeLimit(TransformObservation(env, lambda s: s[0], env.observation_space), 10)

    options = {"gamma": 0.9, "estimator": kind, "confidence": SURE, "seed": 0}
    assert evaluate([0] * 4, make, n_steps=400, **options).monte_carlo == (0, 1)
    truth = sum(0.1 * 0.9 ** (age - 1) * 0.9**age * (1 - age / 20) for age in range(1, 500))
    assert_covers(evaluate([0] * 4, make, n_steps=50_000, **options).start, truth)


def test_a_policy_with_memory_gets_monte_carlo_values():
    class Alternating:
        def predict(self, observation, state=None, episode_start=None, deterministic=True):
            turn = 0 if state is None or np.all(episode_start) else 1 - state
            return np.full(np.shape(observation), 1 + turn), turn

    options = {"n_episodes": 500, "seed": 0}
    result = evaluate(Alternating(), LAKE, **options)
    assert result.monte_carlo == tuple(result) and "policy_memory" in codes(result)
    light = evaluate(Alternating(), LAKE, keep_steps=0, **options)
    assert np.isnan(light.columns()["value"]).all()
    for found in (result, light):
        assert found.start.value == pytest.approx(result.discounted_return.value)


def test_another_policy_has_no_value_on_states_that_are_not_markov():
    class Alternate(Wealth):
        action_space = gym.spaces.Discrete(2)

        def step(self, action):
            reward, self.shown = int(action != self.shown), action
            return 0, reward, self.np_random.random() < 0.05, False, {}

    run = evaluate("random", Alternate, gamma=1, n_steps=30_000, seed=0).trajectory
    result = run.action_values(1, [1, 1])
    assert np.isnan([result.values.start.value, result.values[0].value, result[0, 1].value]).all()
    assert "not_markov" in codes(result) and not result.mistakes


@pytest.mark.parametrize(
    ("make", "n_steps"),
    [
        (lambda: LoopEstimator(0.999), 100),
        (lambda: LoopEstimator(0.999), 4000),
        (lambda: LoopEstimator(0.99, states=[0]), 600),
        (lambda: ModelBasedEstimator(0.99, smoothing=20), 3000),
    ],
)
def test_little_data_or_a_prior_gives_a_wide_interval_that_holds(make, n_steps):
    problem, missed = Problem(RIVER, gamma=make().gamma), 0
    for seed in range(60):
        estimator = make()
        estimator.update_batch(*problem.sample(n_steps, seed))
        start = estimator.estimate().start
        missed += not start.low <= problem.start_value <= start.high
    assert_rate_at_most(missed, 60, 0.05)


def test_a_few_starts_stand_for_all():
    """Each start state keeps to itself, and state k pays about k a step."""
    missed = 0
    for seed in range(100):
        rng, estimator = np.random.default_rng(seed), LoopEstimator(0.5)
        for state in rng.choice(20, 6, replace=False).tolist():
            estimator.begin_episode()
            estimator.update_batch([state] * 50, rng.normal(state, 0.1, 50), [state] * 50)
        start = estimator.estimate().start
        missed += not start.low <= 19 <= start.high
    assert_rate_at_most(missed, 100, 0.05)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_heavy_tail_leaves_its_side_of_the_interval_open(sign):
    rewards = sign * (np.arange(1, 501) / 501) ** -1.2  # The quantiles of a tail with no mean.
    rewards = np.random.default_rng(0).permutation(rewards)
    result = Trajectory([0] * 500, rewards, [0] * 500, [True] * 500).estimate(1)
    for found in (result.start, result[0]):
        assert np.isinf([found.low, found.high]).tolist() == [sign < 0, sign > 0]
    assert "heavy_tails" in codes(result)


def test_values_far_past_the_end_of_a_log_are_unbiased():
    """Each is seen for two months. Uncorrected, 1/k would be high by 1/E[k], here 10%."""
    errors, plain = [], []
    for seed in range(60):
        months = np.random.default_rng(seed).geometric(0.05, 100)
        user = np.repeat(np.arange(100), np.minimum(months, 2))
        left = (months[user] <= 2) & np.append(user[1:] != user[:-1], True)
        log = {"episode": user, "state": user * 0, "reward": user * 0 + 1, "terminated": left}
        errors.append(read_log(log).estimate(1).start.value / 20 - 1)
        plain.append(len(user) / left.sum() / 20 - 1)
    assert_rate_at_most(np.isnan(errors).sum(), len(errors), 0.01)  # The check's false alarms.
    shifts = np.subtract(plain, errors)
    assert np.nanmean(shifts) > Z * np.nanstd(shifts) / math.sqrt(len(errors))
    assert abs(np.nanmean(errors)) < Z * np.nanstd(errors) / math.sqrt(len(errors))


def test_the_order_of_a_logs_episodes_does_not_change_the_correction():
    log = zoo.customers(np.random.default_rng(0), 1000)
    backwards = {**log, "user": 1000 - log["user"]}
    order = np.argsort(backwards["user"], kind="stable")
    backwards = {name: column[order] for name, column in backwards.items()}
    one, other = (read_log(x, episode="user", terminated="left") for x in (log, backwards))
    assert one.estimate(1).start.value == pytest.approx(other.estimate(1).start.value)


def test_a_stop_waits_for_states_that_are_still_being_found():
    """Random play seldom comes to RiverSwim's large reward, and seems precise until it does."""
    truth, missed = exact_values("random", RIVER).start.value, 0
    for seed in range(24):
        found = evaluate("random", RIVER, precision=0.02, min_steps=1000, n_steps=20_000, seed=seed)
        missed += not found.start.low <= truth <= found.start.high
    assert_rate_at_most(missed, 24, 0.05)
    assert evaluate(optimal(LAKE), LAKE, precision=0.2, min_steps=1000, seed=0).n_steps < 10_000


class Spells(gym.Env):
    """From 0 to 1, which pays 1 a step, or to 2, which costs 1. Both lead back, for ever."""

    observation_space, action_space = gym.spaces.Discrete(3), gym.spaces.Discrete(1)
    start_value = np.linalg.solve(
        np.eye(3) - 0.9 * np.array([[0, 0.5, 0.5], [0.1, 0.9, 0], [0.1, 0, 0.9]]), [3, 1, -1]
    )[0]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = 0
        return 0, {}

    def step(self, action):
        reward, draw = [3, 1, -1][self.state], self.np_random.random()
        self.state = self.state * (draw > 0.1) if self.state else 1 + (draw > 0.5)
        return self.state, reward, False, False, {}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("latest", [{"keep_steps": 8000}, {"window": 8000}])
@pytest.mark.parametrize("by_state_fn", [True, False])
def test_the_start_is_not_where_the_latest_steps_begin(by_state_fn, latest, seed):
    env, state_fn = Spells(), lambda x: min(int(x), 1)
    if not by_state_fn:
        env, state_fn = TransformObservation(env, state_fn, gym.spaces.Discrete(2)), None
    env = RecordStateValues(env, 0.9, state_fn=state_fn, **latest)
    env.reset(seed=seed)
    for _ in range(12_000):
        env.step(0)
    result = env.estimate(confidence=SURE)
    assert_covers(result.start, Spells.start_value)
    assert result.start.half_width < 2 and "no_start_value" not in codes(result)


@pytest.mark.parametrize("n_before", [0, 100])
def test_steps_from_the_middle_of_an_episode_have_no_age(n_before):
    rewards = np.random.default_rng(0).random(n_before + 4000) < 0.1
    rewards[n_before : n_before + 16] = True
    paid = iter(rewards.astype(float))
    env = gym.wrappers.TransformReward(Spells(), lambda _: next(paid))
    env = RecordStateValues(env, state_fn=lambda x: 0, keep_steps=4000)
    env.reset(seed=0)
    for _ in rewards:
        env.step(0)
    assert ("how long the episode has lasted" in str(env.estimate().notes)) == (not n_before)


def test_a_critic_gets_no_bias_from_the_few_visits_that_have_a_value():
    states = [0] * 90 + [1] * 10  # State 0 is never left, so at gamma 1 it has no value.
    ends = np.array(states, dtype=bool)
    result = Trajectory(states, [1] * 100, states, ends, np.arange(100) == 89).estimate(1)
    check = check_critic([5, 5], result)
    assert check.errors == {1: 4} and math.isnan(check.bias) and math.isnan(check.rmse)
    assert check.notes[0].startswith("90% of the visits")


class Countdown(gym.Env):
    """It shows nothing, and pays 1 on its tenth and last step."""

    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(1)

    def reset(self, *, seed=None, options=None):
        self.left = 10
        return 0, {}

    def step(self, action):
        self.left -= 1
        return 0, float(not self.left), not self.left, False, {}


def test_short_streams_do_not_favour_the_early_visits_of_an_episode():
    result = evaluate([0], Countdown, gamma=0.9, n_envs=20, n_steps=20 * 25, seed=0)
    assert result[0].value == pytest.approx(np.mean(0.9 ** np.arange(10)))


def test_a_look_gives_no_success_rate_that_an_earlier_action_decides():
    """The first action decides the success, which no state shows."""

    class Promise(gym.Env):
        observation_space, action_space = gym.spaces.Discrete(2), gym.spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            self.first = None
            return 0, {}

        def step(self, action):
            if self.first is None:
                self.first = action
                return 1, 0.0, False, False, {}
            return 1, 1.0, True, False, {"is_success": self.first}

    progress = Progress(env := RecordStateValues(Promise()))
    for actions in np.random.default_rng(0).integers(2, size=(500, 2)).tolist():
        env.reset()
        for action in actions:
            env.step(action)
    found = progress.look([1, 1])
    assert math.isnan(found.success_rate.value) and found.episode_return.value == pytest.approx(1)


@pytest.mark.parametrize(
    ("waits", "rewards", "passes"),
    [
        (range(1, 9), range(8, 0, -1), False),  # Two of 8! orders are as good.
        (range(1, 6), range(5, 0, -1), True),  # Two of 5! are.
        ([1, *[0] * 14], [1, *[2] * 14], True),  # With these ties, one of fifteen is.
    ],
)
def test_a_few_rewards_show_a_clock_if_chance_would_seldom_order_them_so(waits, rewards, passes):
    paid = [x for wait, reward in zip(waits, rewards, strict=True) for x in [0] * wait + [reward]]
    run = Trajectory([0] * len(paid), paid, [0] * len(paid), np.array(paid) > 0)
    assert run.check_markov().passed == passes


def test_a_clock_that_pays_on_two_ways_to_the_goal_withholds_the_rarer_one_too():
    rng, rows = np.random.default_rng(0), []
    for way in ["usual"] * 22 + ["rare"] * 4:
        wait = rng.geometric(0.1)
        rows += [("start", "wait", 0, "start")] * wait + [("start", way, 0, way)]
        rows.append((way, "finish", 1 - wait / 100, None))
    states, actions, rewards, after = zip(*rows, strict=True)
    run = Trajectory(states, rewards, after, [x is None for x in after], actions=actions)
    for way in ("usual", "rare"):  # At once it would earn 1, which is more than was ever seen.
        policy = {"start": way, "usual": "finish", "rare": "finish"}
        assert math.isnan(run.action_values(1, policy).values.start.value)
