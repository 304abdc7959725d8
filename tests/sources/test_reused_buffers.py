"""An environment that reuses its observation's buffer gets a right answer, or an error."""

import itertools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from gym_loop import LoopEstimator, Trajectory, evaluate, exact_values
from gym_loop._recording.recorder import UNKNOWN
from gym_loop.vector import RecordStateValues
from testbed.envs import RIGHT, RIVER
from tests.sources.test_vector import run
from tests.support import CHAIN_VALUES, SURE, Chain, Frugal, assert_covers, assert_same


def river(limit, reuse=True):
    """RiverSwim that always swims right, and shows its state in an array."""
    buffer = np.zeros(1, int)

    def show(state):
        buffer[:] = state
        return buffer if reuse else buffer.copy()

    env = gym.make(RIVER, max_episode_steps=limit)
    env = gym.wrappers.TransformAction(env, lambda _: 1, env.action_space)
    return gym.wrappers.TransformObservation(env, show, gym.spaces.MultiDiscrete([6]))


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.DISABLED])
def test_it_does_no_harm_where_a_reset_has_a_call_of_its_own(mode):
    makers = [lambda: gym.wrappers.TimeLimit(Frugal(), 2), Frugal]
    run(envs := RecordStateValues(SyncVectorEnv(makers, autoreset_mode=mode), 0.5), 12, mode)
    assert {s: envs.estimate()[[s]].value for s in range(3)} == CHAIN_VALUES


@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
def test_overwritten_cuts_count_as_unknown_and_many_are_an_error(kind):
    mode = AutoresetMode.SAME_STEP
    envs = RecordStateValues(
        kind([lambda: gym.wrappers.TimeLimit(Frugal(), 2)], autoreset_mode=mode), 0.5
    )
    run(envs, 38, mode)
    columns = envs.trajectory.columns()
    assert set(columns["next_state"][columns["truncated"]]) == {UNKNOWN}
    with pytest.raises(ValueError, match="reuses its observation's buffer"):
        run(envs, 2, mode)
    envs.close()


@pytest.mark.parametrize("estimator", ["loop", "model"])
def test_a_few_overwritten_cuts_leave_intervals_that_hold(estimator):
    mode = AutoresetMode.SAME_STEP
    inner = SyncVectorEnv([lambda: river(100)] * 2, autoreset_mode=mode)
    run(envs := RecordStateValues(inner, 0.9, estimator=estimator), 900, mode)
    found, truth = envs.estimate(confidence=SURE), exact_values(RIGHT, RIVER, gamma=0.9)
    for state in range(6):
        assert_covers(found[[state]], truth[state].value)


def test_copies_lose_nothing_once_a_cut_has_landed_elsewhere():
    mode = AutoresetMode.SAME_STEP
    inner = SyncVectorEnv([lambda: river(6, reuse=False)] * 50, autoreset_mode=mode)
    run(envs := RecordStateValues(inner, 0.9), 120, mode)
    columns = envs.trajectory.columns()
    landed = list(columns["next_state"][columns["truncated"]])
    assert (0,) in landed and UNKNOWN not in landed[20:]


def test_the_copies_that_evaluate_makes_lose_nothing():
    options = {"gamma": 0.9, "n_envs": 3, "n_steps": 900, "seed": 0}
    results = [evaluate("random", lambda x=x: river(20, x), **options) for x in (True, False)]
    assert_same(*results)


def steps_of(env, n_episodes, copy):
    for _ in range(n_episodes):
        state, over = copy(env.reset()[0]), False
        while not over:
            next_state, reward, over, *_ = env.step(0)
            yield state, reward, (state := copy(next_state)), over


def test_update_names_the_cause():
    estimator = LoopEstimator(0.5)
    with pytest.raises(ValueError, match=r"one object.*reuses its observation's buffer"):
        for step in steps_of(Frugal(), 1, lambda x: x):
            estimator.update(*step)


@pytest.mark.parametrize("way_in", [LoopEstimator(0.5).update_batch, Trajectory])
def test_columns_name_the_cause(way_in):
    with pytest.raises(ValueError, match=r"one object.*reuses its observation's buffer"):
        way_in(*zip(*steps_of(Frugal(), 20, lambda x: x), strict=True))
    way_in(*zip(*steps_of(Frugal(), 20, np.copy), strict=True))


def test_one_object_for_each_state_is_no_reuse():
    table, path = [np.array([s]) for s in range(2)], [0, 0, 1, 1, 1, 0] * 20
    pairs = [(table[s], 1.0, table[t]) for s, t in itertools.pairwise(path)]
    one_by_one, at_once = LoopEstimator(0.5), LoopEstimator(0.5)
    for step in pairs + pairs[::-1]:  # The second half is all gaps.
        one_by_one.update(*step)
    at_once.update_batch(*zip(*pairs + pairs[::-1], strict=True))
    assert_same(one_by_one.estimate(), at_once.estimate())


def test_a_state_fn_that_asks_an_environment_which_has_been_reset_is_refused():
    mode, env = AutoresetMode.SAME_STEP, gym.wrappers.TimeLimit(Chain(), 2)
    inner = SyncVectorEnv([lambda: env], autoreset_mode=mode)
    with pytest.raises(ValueError, match="state_fn must go by the observation"):
        run(RecordStateValues(inner, state_fn=lambda _: env.unwrapped.at), 40, mode)
