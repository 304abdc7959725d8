"""Environments as people stack them. Every episode is counted, or left out with a note."""

import functools
import os
import random
import subprocess
import sys
import threading
from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers.vector import DictInfoToList

import gym_loop
from gym_loop import compare, evaluate
from testbed.envs import CLIFF, LAKE, RIVER, TAXI, Bandit, Rule, optimal
from tests.support import CHAIN_VALUES, SURE, Chain, assert_covers, assert_same, codes

POLE = "CartPole-v1"


class OneSeed(gym.Wrapper):
    def reset(self, *, seed=None, options=None):
        return self.env.reset(seed=None if seed is None else 0)


@pytest.mark.parametrize(
    ("env_id", "policy", "options"),
    [
        (LAKE, optimal(LAKE).argmax(1), {"n_episodes": 64}),
        (RIVER, [1] * 6, {"n_steps": 8000}),
        (POLE, lambda x: int(x[2] > 0), {"n_episodes": 48}),
    ],
)
def test_sub_environments_with_one_seed_are_refused(env_id, policy, options):
    def run(wrap):
        return evaluate(
            policy, SyncVectorEnv([lambda: wrap(gym.make(env_id))] * 16), **options, seed=0
        )

    with pytest.raises(ValueError, match=r"16 of the 16 .* its own seed"):
        run(OneSeed)
    assert run(lambda env: env).n_steps


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
@pytest.mark.parametrize("keep_steps", [None, 1001])
@pytest.mark.parametrize("env_id", [LAKE, RIVER])
def test_the_vector_wrapper_gives_no_result_from_one_seed(env_id, keep_steps, mode):
    def recorded(seed):
        envs = SyncVectorEnv([lambda: gym.make(env_id)] * 4, autoreset_mode=mode)
        envs = gym_loop.vector.RecordStateValues(envs, keep_steps=keep_steps)
        envs.reset(seed=seed)
        for _ in range(400):
            envs.step(np.ones(4, int))
        return envs

    alike = recorded([0] * 4)
    for read in (alike.estimate, alike.estimate, lambda: alike.trajectory):
        with pytest.raises(ValueError, match="its own seed"):
            read()
    assert recorded(0).estimate().n_steps == recorded(0).estimator.n_steps


def test_agreeing_by_chance_or_for_want_of_randomness_is_no_repeat():
    assert evaluate(optimal(CLIFF).argmax(1), gym.make_vec(CLIFF, 8), n_steps=2000, seed=0).n_steps
    envs = SyncVectorEnv([lambda: Bandit([0.05])] * 8)
    assert all(evaluate([0], envs, n_episodes=80, seed=seed).n_steps for seed in range(100))
    ring = SyncVectorEnv([lambda: Rule(lambda x, a, rng: ((x + 1) % 7, x, False), 7)] * 8)
    assert evaluate("random", ring, state_fn=lambda x: x // 3, n_steps=2000).n_steps == 2000


def test_one_environment_in_several_slots_is_refused():
    env = Chain()
    envs = SyncVectorEnv([lambda: wrappers.TimeLimit(env, 5)] * 2)
    for use in (functools.partial(evaluate, "random"), gym_loop.vector.RecordStateValues):
        with pytest.raises(ValueError, match="several slots"):
            use(envs)


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("options", [{"n_episodes": 30}, {"n_steps": 2000}])
def test_episodes_beyond_each_ones_share_are_told_of(mode, options):
    envs = SyncVectorEnv([lambda: gym.make(LAKE)] * 8, autoreset_mode=mode)
    result = evaluate("random", envs, seed=0, **options)
    (note,) = [note for note in result.notes if note.code == "episodes_left_out"]
    assert f"{result.n_episodes - result.episode_return.count} came after" in note


@pytest.mark.parametrize("mode", AutoresetMode)
def test_infos_may_be_a_list(mode):
    class Masked:
        def predict(self, observation, action_masks):
            return np.argmax(action_masks * np.arange(1, 7), axis=-1), None

    def run(wrap):
        envs = SyncVectorEnv([lambda: gym.make(TAXI, max_episode_steps=9)] * 3, autoreset_mode=mode)
        return evaluate(Masked(), wrap(envs), n_steps=300, seed=0)

    assert_same(run(lambda envs: gym.vector.VectorWrapper(DictInfoToList(envs))), run(lambda x: x))


class Pool(gym.vector.VectorEnv):
    """As SuperSuit's: one environment's spaces, a list of infos, and an undeclared autoreset."""

    def __init__(self):
        self.num_envs, self.metadata = 2, {}
        self.observation_space, self.action_space = gym.spaces.Discrete(4), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.at = 0
        return np.zeros(2, int), [{}, {}]

    def step(self, actions):
        self.at = (self.at + 1) % 3
        infos = [{} if self.at else {"terminal_observation": 3} for _ in range(2)]
        return np.full(2, self.at), np.ones(2), np.full(2, self.at == 0, np.uint8), [0, 0], infos


def test_an_undeclared_same_step_autoreset_loses_no_step():
    result = evaluate("random", Pool(), gamma=0.5, n_episodes=6)
    assert result.episodes["length"].tolist() == [3] * 6 and result.n_steps == 18
    assert {state: estimate.value for state, estimate in result.items()} == CHAIN_VALUES


def normalized(env_id=POLE):
    env = wrappers.NormalizeObservation(wrappers.NormalizeReward(gym.make(env_id)))
    env.reset(seed=0), env.step(0), env.step(1)
    return env


def vector_normalized():
    envs = wrappers.vector.NormalizeReward(gym.make_vec(POLE, 2, vectorization_mode="sync"))
    envs = wrappers.vector.NormalizeObservation(envs)
    envs.reset(seed=0), envs.step(np.array([0, 1]))
    return envs


@pytest.mark.parametrize("make", [normalized, vector_normalized])
@pytest.mark.parametrize("batched", [False, True])
def test_normalizers_stand_still_and_rewards_are_the_tasks(make, batched):
    inner = make()
    env = SyncVectorEnv([lambda: inner]) if batched and make is normalized else inner
    before = inner.obs_rms.count, inner.env.return_rms.count, inner.env.epsilon
    result = evaluate(lambda x: int(x[2] > 0), env, n_episodes=4, seed=0)
    assert result.episodes["return"].tolist() == result.episodes["length"].tolist()
    assert (inner.obs_rms.count, inner.env.return_rms.count, inner.env.epsilon) == before
    assert inner.update_running_mean and inner.env.update_running_mean


def test_normalizers_in_workers_stand_still_too():
    envs = AsyncVectorEnv([normalized] * 2)

    def counts():
        return [x.count for name in ("obs_rms", "return_rms") for x in envs.get_attr(name)]

    before, result = counts(), evaluate("random", envs, n_episodes=4)
    assert result.episodes["return"].tolist() == result.episodes["length"].tolist()
    assert counts() == before
    envs.reset(), envs.step(np.array([0, 0]))
    assert np.greater(counts(), before).all()
    envs.close()


def test_rewards_stay_scaled_where_another_wrapper_works_on_them():
    clipped = wrappers.ClipReward(normalized(), -10, 10)
    assert "scaled_rewards" in codes(evaluate("random", clipped, n_steps=50))


def test_a_normalizer_that_has_seen_nothing_is_refused():
    def blank():
        return wrappers.NormalizeObservation(gym.make(POLE))

    with closing(AsyncVectorEnv([blank])) as workers:
        for env in (blank, workers):
            with pytest.raises(ValueError, match="give it the obs_rms"):
                evaluate(lambda x: 0, env, n_steps=50)
            assert evaluate("random", env, n_steps=50).n_steps


def limited(*limits, skip=None):
    """From the inside out, round an environment that cannot be pickled and never ends."""
    env = Rule(lambda state, action, rng: (0, 1, False), 1)
    env.lock = threading.Lock()
    for limit in limits:
        env = wrappers.TimeLimit(env, limit)
    return wrappers.RepeatAction(env, skip) if skip else env


LIMITS = [
    ([limited], None),
    ([lambda: limited(5, 9)] * 2, 5),
    ([lambda: limited(9, 5), lambda: limited(5)], 5),
    ([lambda: limited(5), lambda: limited(6)], None),
    ([lambda: limited(5), limited], None),
]
if hasattr(wrappers, "RepeatAction"):
    LIMITS.append(([lambda: wrappers.TimeLimit(limited(10, skip=4), 7)], 3))


@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
@pytest.mark.parametrize(("makers", "limit"), LIMITS)
def test_the_time_limit_is_the_least_wherever_it_sits(kind, makers, limit):
    with closing(kind(makers)) as envs:
        result = evaluate([0], envs, n_steps=40)
        assert result.trajectory._steps.origin.time_limit == limit
        assert limit is None or set(result.episodes["length"]) == {limit}
        recorded = gym_loop.vector.RecordStateValues(envs, keep_steps=9)
        recorded.reset(), recorded.step(np.zeros(len(makers), int))
        assert recorded.trajectory._steps.origin.time_limit == limit


def test_the_time_limit_of_one_environment():
    env = gym_loop.RecordStateValues(limited(5, 9), keep_steps=9)
    env.reset(), env.step(0)
    for run in (env.trajectory, evaluate([0], limited(5, 9), n_steps=9).trajectory):
        assert run._steps.origin.time_limit == 5


def test_a_kept_run_that_overflowed_is_not_biased_by_slow_resets():
    envs = SyncVectorEnv([lambda: Rule(lambda x, a, rng: (0, 1, rng.random() < 0.5), 1)] * 1000)
    run = evaluate([0], envs, gamma=1, n_steps=8000, keep_steps=2500, seed=0).trajectory
    assert len(run) == 2500
    assert_covers(run.estimate(1, estimator="model", confidence=SURE)[0], 2)


def test_with_no_seed_the_callers_seeding_holds():
    def returns():
        random.seed(0), np.random.seed(0)
        (env := gym.make(LAKE)).reset(seed=0)
        both = {"table": optimal(LAKE, 0.5), "function": lambda _: np.random.randint(4)}
        runs = [evaluate(policy, env, n_steps=500) for policy in both.values()]
        runs += compare(both, LAKE, n_steps=500).results.values()
        return [run.episodes["length"].tolist() for run in runs]

    assert returns() == returns()


@pytest.mark.skipif(os.name != "posix", reason="it needs sigaction")
def test_a_handler_that_a_library_set_in_c_outlasts_a_run():
    script = """
import faulthandler, signal, gym_loop
faulthandler.register(signal.SIGINT)  # In C and behind Python's back, as Polars does.
gym_loop.evaluate("random", "FrozenLake-v1", n_steps=10)
signal.raise_signal(signal.SIGINT)
"""
    ran = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert ran.returncode == 0 and "most recent call first" in ran.stderr
