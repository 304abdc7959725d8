"""Environments that are not small and discrete."""

import math
import pickle
import tracemalloc

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from gym_loop import LoopEstimator, RecordStateValues, compare, evaluate, load, vector
from testbed.envs import LAKE, RIGHT, RIVER, Rule
from tests.support import (
    CHAIN_VALUES,
    SURE,
    Chain,
    act_randomly,
    assert_covers,
    assert_rate_at_most,
    codes,
    values_of,
)


def lean(observation):
    return int(observation[2] > 0)


def blurred(env):
    space = spaces.Box(0, 99, (1,))
    return gym.wrappers.TransformObservation(env, lambda s: np.float32([s + 0.5]), space)


@pytest.mark.parametrize("options", [{}, {"n_jobs": 2}, {"precision": 1.4, "min_steps": 999}])
def test_continuous_observations_give_all_but_the_table(options):
    result = evaluate(lean, "CartPole-v1", n_steps=9000, seed=0, **options)
    assert len(result) == 0 and result.trajectory is None and "no per-state" in result.notes[0]
    assert result.start == result.discounted_return and result.start.half_width < 1.5
    assert result.converged == ("precision" in options)


@pytest.mark.parametrize("interval", ["normal", "guaranteed"])
def test_the_start_value_spans_what_lies_beyond_the_time_limit(interval):
    env, declared = blurred(gym.make(RIVER, max_episode_steps=20)), (0, 10)
    options = {"interval": interval, "return_range": declared if interval != "normal" else None}
    result = evaluate(
        lambda _: 1, env, gamma=0.9, n_steps=40_000, confidence=SURE, seed=0, **options
    )
    assert_covers(result.start, 0.51032)
    assert 0.9**20 * 10 < 2 * result.start.half_width < 2 and "12% of the start" in str(result)


def test_at_gamma_1_a_cut_episode_is_bounded_only_if_its_rewards_come_once():
    env = blurred(gym.make(LAKE, max_episode_steps=9))
    start = evaluate("random", env, gamma=1, n_steps=9000, seed=0).start
    assert start.low < 0.0139 < start.high < 1
    paid = gym.wrappers.TransformReward(env, lambda reward: reward + 1)
    assert evaluate("random", paid, gamma=1, n_steps=9000, seed=0).start.high == math.inf


def test_continuous_tasks_are_compared():
    assert (
        compare({"lean": lean, "any": "random"}, "CartPole-v1", n_steps=3000, seed=0).best == "lean"
    )


class Anything(spaces.Space):
    pass


def graph(state):
    return spaces.GraphInstance(np.arange(state + 1), None, None)


@pytest.mark.parametrize(
    ("space", "show"),
    [
        (Anything(), lambda s: f"room {s}"),
        (spaces.Dict(a=Anything(), b=spaces.Discrete(4)), lambda s: {"a": "go", "b": s}),
        (spaces.Sequence(spaces.Box(0, 9, ())), lambda s: (np.float32(1),) * s),
        (spaces.Graph(spaces.Discrete(4), None), graph),
    ],
)
def test_unknown_spaces_are_judged_by_their_observations(space, show):
    def make():
        return Chain(space, show)

    watched = act_randomly(RecordStateValues(make(), 0.5), 6).estimate()
    results = [
        evaluate("random", x, gamma=0.5, n_steps=12) for x in (make, SyncVectorEnv([make] * 2))
    ]
    for result in (watched, *results):
        assert {s: result[show(s)].value for s in range(3)} == CHAIN_VALUES


@pytest.mark.parametrize("show", [lambda s: s / 3, lambda s: object()])
def test_observations_that_are_no_states(show):
    result = evaluate("random", Chain(Anything(), show), gamma=0.5, n_steps=12)
    assert (len(result), result.start.value) == (0, 1.75)
    with pytest.raises(ValueError, match="state_fn"):
        act_randomly(RecordStateValues(Chain(Anything(), show)), 3)


def test_minigrid_runs_as_it_comes(tmp_path):
    pytest.importorskip("minigrid")
    result = evaluate("random", "MiniGrid-Empty-5x5-v0", n_steps=1500, seed=0)
    first, _ = gym.make("MiniGrid-Empty-5x5-v0").reset()
    assert 0 < result[first].value < 1 and len(result) <= 36
    result.estimator.save(tmp_path / "grid.npz")
    assert dict(load(tmp_path / "grid.npz").estimate()) == dict(result.estimator.estimate())
    assert result.monte_carlo == tuple(result)  # Its reward shows a clock.


def frame(state):
    return np.random.default_rng(state).integers(256, size=(210, 160, 3), dtype=np.uint8)


SCREEN = spaces.Box(0, 255, (210, 160, 3), np.uint8)


def test_an_image_costs_about_its_bytes_and_is_still_a_tuple():
    estimator = LoopEstimator(0.5)
    tracemalloc.start()
    for state in range(20):
        estimator.update(frame(state), state, frame(state + 1), terminated=True)
    size = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert size < 1.2 * 20 * frame(0).nbytes
    forms = [frame(3).tolist(), frame(3).astype(float), list(frame(3).astype(np.int64))]
    assert [pickle.loads(pickle.dumps(estimator)).value(form) for form in forms] == [3] * 3
    result = estimator.estimate()
    state = next(iter(result))
    assert type(state[0][0]) is tuple and np.array_equal(state, frame(int(result[state].value)))


class Endless(gym.Env):
    action_space = spaces.Discrete(2)

    def __init__(self, space, show):
        self.observation_space, self.show, self.count = space, show, 0

    def reset(self, **options):
        return self.step(0)[0], {}

    def step(self, action):
        self.count += 1
        return self.show(self.count), 1.0, self.count % 4 == 0, False, {}


@pytest.mark.parametrize(("space", "show"), [(spaces.Discrete(10**9), int), (SCREEN, frame)])
def test_it_stops_collecting_states_that_are_all_new(space, show):
    result = evaluate("random", Endless(space, show), gamma=0.5, n_steps=2100)
    assert (len(result), result.n_steps, result.start.value) == (0, 2100, 1.75)
    assert "nearly every observation was new" in result.notes[0] and result.estimator.n_steps == 0


class Native(gym.vector.VectorEnv):
    """Two chains, of 1 and 3 steps. Its spaces are not batched, and it knows of no masks."""

    num_envs, lengths = 2, np.array([1, 3])
    observation_space, action_space = spaces.Discrete(8), spaces.Discrete(2)

    def __init__(self, mode, strict=False):
        self.metadata, self.strict = {"autoreset_mode": mode}, strict

    def reset(self, *, seed=None, options=None):
        if options and self.strict:
            raise NotImplementedError
        self.at = np.zeros(2, int)
        return self.at + np.array([4, 0]), {}

    def step(self, actions):
        mode, rewards = self.metadata["autoreset_mode"], (self.at < self.lengths) * 1.0
        self.at = (self.at + 1) % (self.lengths + 1 if mode is AutoresetMode.NEXT_STEP else 99)
        ended = self.at >= self.lengths
        self.at *= ~ended | (mode is not AutoresetMode.SAME_STEP)
        infos = {"is_success": ended & [True, False], "steps": 7}
        return self.at + np.array([4, 0]), rewards, ended, np.zeros(2, bool), infos


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("mode", AutoresetMode)
def test_native_vector_environments_weigh_their_parts_the_same(mode, strict):
    result = evaluate("random", Native(mode, strict), gamma=0.5, n_steps=600)
    assert (result.episode_return.value, result.success_rate.value) == (2, 0.5)
    assert result.start.value == pytest.approx((1 + 1.75) / 2) and "different tasks" in str(result)
    assert {s: e.value for s, e in result.items()} == CHAIN_VALUES | {4: 1}


def test_the_wrapper_notices_a_reset_that_ignores_its_mask():
    envs = vector.RecordStateValues(Native(AutoresetMode.DISABLED), 0.5)
    envs.reset(), envs.step([0, 0]), envs.reset(options={"reset_mask": np.array([True, False])})
    for _ in range(3):
        envs.step([0, 0])
    assert values_of(envs) == CHAIN_VALUES | {4: 1}


@pytest.mark.parametrize("n_jobs", [1, 2])
def test_n_episodes(n_jobs):
    env = gym.make(RIVER, max_episode_steps=20)
    result = evaluate(RIGHT, env, n_episodes=7, n_jobs=n_jobs, seed=0)
    assert (result.n_steps, result.episodes["length"].tolist()) == (140, [20] * 7)
    for name, column in result.trajectory.episodes(0.99).items():
        np.testing.assert_allclose(column, result.episodes[name])
    short = evaluate(RIGHT, env, n_episodes=7, n_steps=80, n_jobs=n_jobs)
    assert short.episode_return.count == 4 and "before 7 episodes" in short.notes[0]


def test_a_run_that_gives_up_on_states_loses_no_reward():
    def make():  # Every observation is new, and the first 16,000 steps alone pay.
        return Rule(lambda age, action, rng: (age + 1, age < 16_000, False), 10**6)

    result = evaluate("random", make, n_steps=40_000, seed=0)
    assert result.trajectory is None and np.concatenate(result._rewards).sum() == 16_000


class Islands(gym.Env):
    """It never ends, and begins in state 0 or 1, which pay about 0 and 1. It may ``cross``."""

    def __init__(self, cross):
        self.observation_space, self.action_space = gym.spaces.Discrete(2), gym.spaces.Discrete(1)
        self.cross = cross

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.at = int(self.np_random.integers(2))
        return self.at, {}

    def step(self, action):
        reward = self.at + self.np_random.normal(0, 0.1)
        self.at ^= bool(self.np_random.random() < self.cross)
        return self.at, reward, False, False, {}


@pytest.mark.parametrize(
    "options", [{}, {"estimator": "model"}, {"n_envs": 2}, {"keep_steps": 0}, {"state_fn": str}]
)
def test_a_task_that_never_ends_has_the_value_of_all_its_starts(options):
    """By symmetry that is 0.5 / (1 − 0.9) = 5, where the two states are worth 2.4 and 7.6."""
    runs = [
        evaluate("random", lambda: Islands(0.05), gamma=0.9, n_steps=3000, seed=seed, **options)
        for seed in range(40)
    ]
    assert_rate_at_most(sum(not x.start.low <= 5 <= x.start.high for x in runs), 40, 0.05)
    assert all(x.start.half_width < 2.5 for x in runs) and "few_starts" in codes(runs[0])


def test_a_start_that_the_run_never_came_to_withholds_the_start_value():
    result = evaluate("random", Islands(0), gamma=0.9, n_steps=1000, seed=0)
    assert math.isnan(result.start.value) and "no_start_value" in codes(result)
    assert len(result) == 1 and not math.isnan(next(iter(result.values())).value)
