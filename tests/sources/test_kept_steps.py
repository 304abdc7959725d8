"""What the wrappers keep by default, and the buffer that they keep it in."""

import gc
import itertools
import pickle
import tracemalloc

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

from gym_loop import LoopEstimator, RecordStateValues, vector
from gym_loop._sources import live
from gym_loop._steps.steps import Origin
from testbed.envs import LAKE
from tests.support import CLONES, Chain, act_randomly, assert_same


class Counting(gym.Env):
    """Never ends, pays its step's number, and shows ``show`` of that."""

    def __init__(self, show, action_space=None):
        self.observation_space, self.show = spaces.Space(), show
        self.action_space = action_space or spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.at = 0
        return self.show(0), {}

    def step(self, action):
        self.at += 1
        return self.show(self.at), self.at, False, False, {}


def counted(show, n_steps, **options):
    """An estimator with room for one state, so that the kept steps are all that grows."""
    estimator = LoopEstimator(0.5, max_states=1)
    env = RecordStateValues(Counting(show), estimator=estimator, **options)
    env.reset()
    with pytest.warns(UserWarning, match="max_states"):
        for step in range(n_steps):
            env.step(step % 2)
    return env


def assert_are_the_latest(trajectory, show, n_steps):
    columns, times = trajectory.columns(), range(n_steps - len(trajectory), n_steps)
    assert columns["reward"].tolist() == [t + 1 for t in times]
    assert columns["action"].tolist() == [t % 2 for t in times]
    assert columns["state"].tolist() == [show(t) for t in times]
    assert columns["next_state"].tolist() == [show(t + 1) for t in times]
    assert not columns["terminated"].any() and not columns["truncated"].any()


def test_by_default_the_latest_100000_steps_are_kept():
    trajectory = counted(lambda t: t % 7, 160_000).trajectory
    assert len(trajectory) == 100_000
    assert_are_the_latest(trajectory, lambda t: t % 7, 160_000)


def image(t):
    return np.full((32, 32, 3), t, dtype=np.int16)


@pytest.mark.parametrize(
    ("show", "n_steps", "state_bytes"),
    [
        (lambda t: t, 60_000, 130),
        (lambda t: f"{t:>10000}", 2000, 10_200),
        (lambda t: {"image": image(t), "mission": "go on"}, 3000, 6700),
    ],
    ids=["numbers", "text", "images"],
)
def test_states_that_keep_being_new_take_a_fixed_memory(show, n_steps, state_bytes):
    gc.collect()
    tracemalloc.start()
    env = counted(show, n_steps)
    size = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert size < live.DEFAULT_STATE_BYTES + 40 * 125_000
    steps = env.trajectory._steps
    assert (
        0.49 * live.DEFAULT_STATE_BYTES < len(steps) * state_bytes < 1.02 * live.DEFAULT_STATE_BYTES
    )
    assert steps.reward.tolist() == list(range(n_steps - len(steps) + 1, n_steps + 1))


def test_large_states_that_repeat_cost_no_steps_and_a_number_is_kept_whatever_it_takes():
    def text(t):
        return f"{t:>10000}"

    assert len(counted(lambda t: text(t % 100), 3000).trajectory) == 3000
    assert_are_the_latest(counted(text, 1000).trajectory, text, 1000)
    assert len(counted(text, 1000, keep_steps=900).trajectory) == 900


def test_a_state_larger_than_all_the_room_does_no_harm():
    def show(t):
        return "x" * 5_000_000 if t == 5 else t

    trajectory = counted(show, 20).trajectory
    assert len(trajectory) == 14
    assert_are_the_latest(trajectory, show, 20)


def test_episodes_survive_the_dropping_of_old_steps():
    env = act_randomly(RecordStateValues(Chain(), keep_steps=10), 5000)
    columns = env.trajectory.columns()
    assert columns["terminated"].tolist() == (columns["state"] == 2).tolist()
    assert env.trajectory._steps.begins.tolist() == (columns["state"] == 0).tolist()


@pytest.mark.parametrize(
    ("space", "action", "kept"),
    [
        (spaces.Discrete(2), np.int64(1), 1),
        (spaces.Discrete(2), np.array(1), 1),
        (spaces.MultiDiscrete([2, 2]), np.array([0, 1]), (0, 1)),
        (spaces.Box(-1, 1), np.float32([0.5]), None),
        (spaces.Box(-1, 1), 1, None),
        (spaces.Discrete(2), None, None),
        (spaces.Discrete(2), object(), None),
    ],
)
def test_any_action_that_the_environment_takes_will_do(space, action, kept):
    env = RecordStateValues(Counting(lambda t: t % 2, space))
    env.reset()
    env.step(action)
    assert list(env.trajectory.columns().get("action", [None])) == [kept]


def test_many_sub_environments_share_one_buffer():
    envs = vector.RecordStateValues(SyncVectorEnv([Chain] * 500), 0.5, keep_steps=2000)
    envs.reset()
    for _ in range(15):  # Every fourth call is a reset.
        envs.step(np.zeros(500, int))
    assert envs.trajectory.columns()["state"].tolist() == [2, 0, 1, 2] * 500


@pytest.mark.parametrize("clone", CLONES)
def test_a_copy_has_the_steps_and_the_function_that_made_their_states(clone):
    env = act_randomly(RecordStateValues(gym.make(LAKE), state_fn=abs), 500)
    twin = clone(env)
    assert twin.trajectory._steps.origin.state_fn is abs
    assert_same(twin.trajectory.estimate(0.99), env.trajectory.estimate(0.99))
    assert len(pickle.dumps(env)) < 100_000  # The unused room is left out.


def test_the_default_survives_a_spec():
    spec = gym.envs.registration.EnvSpec.from_json(RecordStateValues(gym.make(LAKE)).spec.to_json())
    assert len(act_randomly(gym.make(spec), 50).get_wrapper_attr("trajectory")) == 50


@pytest.mark.parametrize("keep_steps", [0, 10, None])
def test_a_listener_hears_every_step_once_whatever_is_kept(keep_steps):
    heard = {0: [], 1: []}

    def listener(rollout, env, steps):
        heard[env] += [steps.state_names[row] for row in steps.next_state]

    run = live.LiveRun(LoopEstimator(0.5), keep_steps, listener)
    recorders = run.recorders(Origin(spaces.Discrete(10**6), spaces.Discrete(2)), 2)
    for recorder in recorders:
        recorder.reset(0)
    for t, env in itertools.product(range(1, 20_000), heard):
        recorders[env].step(0, 2 * t + env, 0.0, False, False)
        if t == 777:
            run.flush()
    run.flush()
    assert heard == {env: list(range(2 + env, 40_000, 2)) for env in heard}
