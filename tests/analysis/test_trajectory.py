import json
import math
import pickle

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from hypothesis import given
from hypothesis import strategies as st

import gym_loop
from gym_loop import RecordStateValues, Trajectory, evaluate
from testbed.envs import LAKE, RIGHT, RIVER, Spy
from tests.support import (
    CLONES,
    ESTIMATORS,
    GAMMAS,
    Chain,
    act_randomly,
    assert_same,
    random_events,
    replay,
)


def lake():
    return Spy(gym.make(LAKE, max_episode_steps=9))


def rows(trajectory):
    return list(zip(*(column.tolist() for column in trajectory.columns().values()), strict=True))


@given(st.integers(0, 999), GAMMAS, st.sampled_from(list(ESTIMATORS)))
def test_columns_give_what_an_estimator_would(seed, gamma, kind):
    steps = [event[:5] for event in random_events(seed, 9, 4, 1, 0.2) if len(event) > 1]
    online, columns = ESTIMATORS[kind](gamma), list(zip(*steps, strict=True))
    online.begin_episode()
    online.update_batch(*columns)
    assert_same(Trajectory(*columns).estimate(gamma, estimator=kind), online.estimate())
    assert rows(Trajectory(*columns)) == steps


@pytest.mark.parametrize("kind", ESTIMATORS)
@pytest.mark.parametrize("gamma", [0.5, 1])
def test_one_run_answers_for_any_gamma_and_estimator(kind, gamma):
    result = evaluate("random", env := lake(), n_steps=3000, seed=0)
    online = replay([env.events], gamma, ESTIMATORS[kind]).estimate()
    assert_same(result.trajectory.estimate(gamma, estimator=kind), online)


@pytest.mark.parametrize("keep_steps", [1, 700, 2500, 10**6])
def test_the_latest_steps_are_kept_with_their_actions(keep_steps):
    env = act_randomly(RecordStateValues(spy := lake(), keep_steps=keep_steps), 5000)
    actions = np.random.default_rng(1).integers(4, size=5000).tolist()
    steps = [(*step, a) for step, a in zip(filter(None, spy.events), actions, strict=True)]
    assert rows(env.trajectory) == steps[-keep_steps:]


def test_the_first_kept_step_begins_no_episode_unless_it_did():
    start = evaluate("random", Chain(), n_steps=300, keep_steps=299).trajectory.estimate(1).start
    assert (start.value, start.count) == (3, 99)


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_streams_lie_end_to_end(mode):
    def run(keep_steps):
        inner = SyncVectorEnv([lake] * 3, autoreset_mode=mode)
        envs = gym_loop.vector.RecordStateValues(inner, keep_steps=keep_steps)
        envs.reset(seed=0), envs.action_space.seed(0)
        for call in range(1500):
            envs.step(envs.action_space.sample()) if call != 700 else envs.reset()
        return envs

    envs = run(10**6)
    assert_same(envs.trajectory.estimate(0.99), envs.estimate())
    *columns, _ = envs.trajectory.columns().values()
    again = Trajectory(*columns).estimate(0.99)
    np.testing.assert_allclose(again.to_array(16), envs.estimate().to_array(16))
    assert not again.notes
    lengths = np.cumsum([sum(map(bool, events)) for events in envs.unwrapped.get_attr("events")])
    latest = [row for end in lengths for row in rows(envs.trajectory)[end - 100 : end]]
    kept = rows(run(300).trajectory)
    assert len(kept) == 300
    if mode is not AutoresetMode.NEXT_STEP:  # There, each gives the steps of its latest calls.
        assert kept == latest


def test_workers_steps_are_kept():
    result = evaluate(RIGHT, RIVER, n_steps=5000, n_jobs=2, seed=0)
    assert_same(result.trajectory.estimate(0.99), result)


def test_nothing_is_kept_unless_it_is_wanted():
    assert len(RecordStateValues(Chain(), keep_steps=5).trajectory) == 0
    for options in ({"keep_steps": 0}, {"states": [0]}):
        assert evaluate("random", Chain(), n_steps=9, **options).trajectory is None
        assert RecordStateValues(Chain(), **options).trajectory is None
    with pytest.raises(ValueError, match=r"keep_steps.*-1"):
        evaluate("random", Chain(), keep_steps=-1)


def test_a_kept_step_is_small_and_old_states_are_let_go():
    assert len(pickle.dumps(evaluate(RIGHT, RIVER, n_steps=9000).trajectory)) < 25 * 9000
    env = RecordStateValues(gym.make("gym_loop/Queue-v0", arrival=0.99), window=80, keep_steps=50)
    env.reset(seed=0)
    sizes = [[env.step(1) for _ in range(5000)] and len(pickle.dumps(env)) for _ in range(6)]
    assert max(sizes[3:]) < 1.5 * max(sizes[:3])


@pytest.mark.parametrize("clone", CLONES)
def test_a_copied_wrapper_keeps_its_own_steps(clone):
    env = act_randomly(RecordStateValues(gym.make(RIVER), keep_steps=2000), 1500)
    twin = act_randomly(clone(env), 1500)
    assert len(env.trajectory) == 1500
    assert rows(twin.trajectory) == rows(act_randomly(env, 1500).trajectory)


def test_columns_are_checked_and_copied():
    with pytest.raises(ValueError, match=r"rewards, row 1.*nan"):
        Trajectory([0, 1], [1, math.nan], [1, 2])
    with pytest.raises(ValueError, match="'actions': 1"):
        Trajectory([0, 1], [1, 1], [1, 2], actions=["go"])
    run = Trajectory([(0, "a")], rewards := np.ones(1), [(1, "b")], actions=["go"])
    rewards[0] = run.columns()["reward"][0] = 7
    assert pd.DataFrame(run.columns()).values.tolist() == [[(0, "a"), 1, (1, "b"), 0, 0, "go"]]
    assert json.dumps(run.check_markov().to_dict()) and "1 step" in repr(run)
