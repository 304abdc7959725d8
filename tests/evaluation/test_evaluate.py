import math
import random
import signal

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from gym_loop import Interrupted, LoopEstimator, RecordStateValues, evaluate, exact_values
from testbed.envs import CLIFF, LAKE, RIGHT, RIVER, Bandit, Spy, optimal
from tests.support import (
    CHAIN_VALUES,
    ESTIMATORS,
    SURE,
    Chain,
    Frugal,
    Z,
    assert_covers,
    assert_same,
    replay,
)


class Predicting:
    def predict(self, observation, state=None, episode_start=None, deterministic=False):
        return np.array(optimal(LAKE).argmax(1)[observation]), None


class Alternating:
    """Plays 0, 1, 0, ... from the start of each episode."""

    def predict(self, observation, state=None, episode_start=None, deterministic=False):
        turn = np.where(episode_start, 0, 0 if state is None else state)
        return (turn % 2).reshape(np.shape(observation)), turn + 1


class PaysTheAction(Chain):
    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, action, *rest


@pytest.mark.parametrize("name", ESTIMATORS)
def test_the_estimator_gets_the_transitions(name):
    spy = Spy(gym.make(LAKE, max_episode_steps=9))
    result = evaluate("random", spy, gamma=0.9, n_steps=20_000, estimator=name, seed=0)
    assert_same(result, replay([spy.events], 0.9, ESTIMATORS[name]).estimate())
    assert result.n_steps == 20_000 and not result.converged


def test_every_kind_of_policy_gives_the_same_run():
    actions = optimal(LAKE).argmax(1)
    forms = [
        actions.astype(float),
        actions.tolist(),
        optimal(LAKE).astype(np.float32),
        {np.int64(s): np.array(a) for s, a in enumerate(actions)},
        lambda s: actions[s],
        Predicting(),
    ]
    expected = evaluate(actions, LAKE, n_steps=3000, seed=0, confidence=SURE)
    assert_covers(expected.start, 0.54203)
    for form in forms:
        assert_same(evaluate(form, LAKE, n_steps=3000, seed=0, confidence=SURE), expected)
        assert exact_values(form, LAKE).start.value == pytest.approx(0.54203, abs=5e-6)


def test_every_kind_of_env_gives_the_same_run():
    forms = [gym.make(RIVER), lambda: gym.make(RIVER), gym.make_vec(RIVER, 1), f"gym_loop:{RIVER}"]
    for form in forms:
        assert_same(*(evaluate(RIGHT, env, n_steps=500, seed=0) for env in (form, RIVER)))


def test_tables_are_indexed_by_the_state():
    shifted = PaysTheAction(gym.spaces.Discrete(4, start=-1), lambda s: s - 1)
    assert evaluate([1, 0, 0, 0], shifted, gamma=0.5, n_steps=9).start.value == 1
    for policy in ([1, 0], {0: 1, 1: 0}):
        result = evaluate(policy, PaysTheAction(), n_steps=9, state_fn=lambda s: s % 2)
        assert result.episode_return.value == 2


def test_a_policy_is_not_coupled_to_the_env_by_the_seed():
    class Guess(Bandit):
        def step(self, action):
            return 0, float(action == (self.np_random.random() < 0.5)), True, False, {}

    env = Guess([0, 0])
    policies = ["random", [[0.5, 0.5]], lambda _: env.action_space.sample()]
    policies += [lambda _: np.random.random() < 0.5, lambda _: random.random() < 0.5]
    for policy in policies:
        runs = [
            evaluate(policy, env, n_steps=2000, seed=seed, confidence=SURE) for seed in (0, 0, 1)
        ]
        assert_covers(runs[0].start, 0.5)
        assert runs[0].start == runs[1].start != runs[2].start


def test_with_a_seed_shared_generators_are_left_as_they_were():
    def draws(run):
        env = gym.make(RIVER)
        random.seed(0), np.random.seed(0), env.action_space.seed(0)
        if run:
            evaluate(
                lambda _: env.action_space.sample() * np.random.randint(2), env, n_steps=99, seed=1
            )
        return random.random(), np.random.random(), env.action_space.np_random.random()

    assert draws(run=True) == draws(run=False)


def test_precision_stops_early_but_not_before_min_steps():
    loose, tight = (evaluate(RIGHT, RIVER, precision=p, n_steps=60_000, seed=0) for p in (50, 1.3))
    assert loose.converged and loose.n_steps == 10_000
    assert tight.converged and 10_000 < tight.n_steps < 60_000 and tight.start.half_width <= 1.3
    short = evaluate(RIGHT, RIVER, precision=1e-6, n_steps=2000, seed=0)
    assert not short.converged and "budget ran out" in short.notes[0]


def test_a_policy_that_earns_nothing_is_not_certain():
    result = evaluate([0] * 16, LAKE, precision=0.5, n_steps=3000, min_steps=100, seed=0)
    assert result.start.value == 0 and math.isnan(result.start.high)
    assert not result.converged and result.n_steps == 3000
    assert math.isnan(result.episode_return.high)


def test_a_policy_that_never_ends_an_episode_has_a_value():
    result = evaluate([3] * 48, CLIFF, n_steps=1000)
    assert result.start.value == pytest.approx(-100)
    assert math.isnan(result.episode_return.value) and result.n_episodes == 0


@pytest.mark.parametrize("n_steps", [0, 1, 2])
def test_tiny_budgets(n_steps):
    result = evaluate("random", Chain(), n_steps=n_steps)
    assert result.n_steps == n_steps and math.isnan(result.start.value) and result.notes


def test_episode_averages():
    result = evaluate("random", Frugal(), gamma=0.5, n_steps=40_001)
    averages = (result.episode_return, result.discounted_return, result.episode_length)
    assert [(e.value, e.count) for e in averages] == [(3, 13_333), (1.75, 13_333), (3, 13_333)]
    assert math.isnan(result.success_rate.value)
    assert {s: result[[s]].value for s in range(3)} == CHAIN_VALUES


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_success_rate(mode):
    env = SyncVectorEnv([lambda: Bandit([0.3])] * 3, autoreset_mode=mode) if mode else Bandit([0.3])
    result = evaluate([0], env, n_steps=900, confidence=SURE, seed=0)
    assert result.success_rate.value == pytest.approx(result.episode_return.value)
    assert_covers(result.success_rate, 0.3)


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
def test_all_sub_environments_share_one_budget(kind, mode):
    envs = kind([lambda: Spy(gym.make(LAKE, max_episode_steps=20))] * 3, autoreset_mode=mode)
    result = evaluate(optimal(LAKE), envs, n_steps=2000, seed=0)
    assert 1997 < result.n_steps <= 2000
    assert_same(result, replay(envs.get_attr("events"), 0.99).estimate())
    envs.close()


def test_episode_averages_do_not_favour_short_episodes():
    class ShortOrLong(Chain):
        def reset(self, **options):
            first = super().reset(**options)
            self.left = self.np_random.choice([1, 19])
            return first

        def step(self, action):
            self.left -= 1
            return 0, 1.0, self.left == 0, False, {}

    envs = SyncVectorEnv([ShortOrLong] * 32, autoreset_mode=AutoresetMode.SAME_STEP)
    runs = [evaluate([0] * 4, envs, n_steps=32 * 30, seed=s).episode_length for s in range(40)]
    stderr = 9 / math.sqrt(sum(run.count for run in runs))
    # All the finished episodes would give about 7.
    assert abs(np.mean([run.value for run in runs]) - 10) <= Z * stderr < 1


@pytest.mark.parametrize("cache_policy", [None, True])
@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_a_policy_with_memory_is_run_properly_and_earns_a_note(mode, cache_policy):
    def blind():
        return PaysTheAction(show=lambda _: 0)

    env = SyncVectorEnv([blind] * 2, autoreset_mode=mode) if mode else blind
    result = evaluate(Alternating(), env, n_steps=60, cache_policy=cache_policy)
    assert result.episode_return.value == 1 and "has memory" in result.notes[0]


@pytest.mark.parametrize(("cache_policy", "calls"), [(None, 300), (False, 300), (True, 3)])
def test_a_function_is_cached_only_on_request(cache_policy, calls):
    asked = []
    evaluate(lambda s: asked.append(s) or 0, Chain(), n_steps=300, cache_policy=cache_policy)
    assert len(asked) == calls


def test_the_cache_is_bounded(monkeypatch):
    monkeypatch.setattr("gym_loop._policies.models._BUDGET", 1)
    asked = []
    evaluate(lambda s: asked.append(s) or 0, Chain(), n_steps=300, cache_policy=True)
    assert np.bincount(asked).tolist() == [1, 100, 100]


def test_an_instance_goes_on_from_call_to_call():
    estimator = LoopEstimator(0.5)
    for _ in range(2):
        result = evaluate("random", Chain(), n_steps=4, estimator=estimator)
    assert result.estimator is estimator and result.n_steps == 8 and result.start.value == 1.75
    with pytest.raises(ValueError, match="each step twice"):
        evaluate("random", RecordStateValues(Chain(), estimator=estimator), estimator=estimator)


def test_only_an_env_that_it_made_is_closed():
    class Closing(Chain):
        def close(self):
            closed.append(self)

    closed, given, made = [], Closing(), Closing()
    evaluate("random", given, n_steps=1)
    evaluate("random", lambda: made, n_steps=1)
    assert closed == [made]


def test_the_progress_bar_is_on_stderr(capsys):
    evaluate(RIGHT, RIVER, n_steps=2500)
    assert capsys.readouterr() == ("", "")
    evaluate(RIGHT, RIVER, n_steps=2500, progress_bar=True)
    out, err = capsys.readouterr()
    assert out == "" and "2500/2500" in err


def test_ctrl_c_keeps_the_result_so_far():
    def impatient(state):
        if next(calls) == 1234:
            signal.raise_signal(signal.SIGINT)
        return 1

    calls = iter(range(10**6))
    with pytest.raises(KeyboardInterrupt) as stop:
        evaluate(impatient, RIVER, seed=0)
    assert isinstance(stop.value, Interrupted) and "Ctrl-C" in stop.value.result.notes[0]
    assert stop.value.result.start == evaluate(RIGHT, RIVER, n_steps=1234, seed=0).start


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gamma": 99}, "gamma.*99"),
        ({"confidence": 1}, "confidence.*1"),
        ({"n_steps": -1}, "n_steps.*-1"),
        ({"n_steps": 1.5}, "n_steps.*1.5"),
        ({"precision": 0}, "precision.*0"),
        ({"precision": 0.1, "estimator": "td"}, "precision=0.1"),
        ({"seed": -1}, "seed.*-1"),
        ({"n_jobs": 0}, "n_jobs.*0"),
        ({"deterministic": "no"}, "deterministic.*'no'"),
        ({"interval": "guaranteed"}, "return_range"),
        ({"policy": [1] * 5}, r"policy.*\(6,\).*\(5,\)"),
        ({"policy": np.ones((6, 3)) / 3}, r"policy.*\(6, 3\)"),
        ({"policy": np.full((6, 2), 0.4)}, "policy.*sums to 0.8"),
        ({"policy": [[1.5, -0.5]] * 6}, "policy.*-0.5"),
        ({"policy": [2] * 6}, "policy.*action.*got 2"),
        ({"policy": [0.5] * 6}, "policy.*0.5"),
        ({"policy": [math.nan] * 6}, "policy.*nan"),
        ({"policy": None}, "policy.*None"),
        ({"env": 3}, "env.*3"),
        ({"env": "CartPole-v1", "policy": {0: 1}}, "state_fn"),
        ({"env": "CartPole-v1", "policy": "random", "states": [0]}, "state_fn"),
        ({"n_episodes": 0}, "n_episodes.*0"),
    ],
)
def test_bad_input_is_named_before_any_work(options, message):
    spy = Spy(gym.make(RIVER))
    with pytest.raises((ValueError, TypeError), match=message):
        evaluate(**{"policy": RIGHT, "env": spy} | options)
    assert spy.events == []


def test_faults_in_mid_run_are_named():
    with pytest.raises(ValueError, match="no action for the state 1"):
        evaluate({0: 1}, RIVER)
    with pytest.raises(ValueError, match=r"reward.*nan"):
        evaluate("random", Chain(reward=math.nan))


def test_an_episode_that_says_nothing_of_success_is_no_success():
    class Boastful(Bandit):
        def step(self, action):
            *step, info = super().step(action)
            return *step, info if info["is_success"] else {}

    result = evaluate([0], Boastful([0.3]), n_steps=500, seed=0)
    assert result.success_rate.value == pytest.approx(result.episode_return.value)


def test_too_few_steps_for_each_env_give_no_episode_averages():
    limits = iter([1, 1, 50])
    envs = SyncVectorEnv([lambda: gym.make(RIVER, max_episode_steps=next(limits))] * 3)
    result = evaluate(RIGHT, envs, n_steps=30)
    assert math.isnan(result.episode_length.value) and "Raise n_steps" in result.notes[0]


@pytest.mark.parametrize(
    ("policy", "message"), [(lambda _: 7, r"Discrete\(2\), got 7"), (lambda _: -1, "got -1")]
)
def test_a_functions_bad_action_is_named(policy, message):
    with pytest.raises(ValueError, match=message):
        evaluate(policy, Chain())
