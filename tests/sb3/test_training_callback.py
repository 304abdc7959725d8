import json
import math

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch
from sb3_contrib import ARS
from stable_baselines3 import A2C, DQN, PPO, SAC
from stable_baselines3.common.callbacks import BaseCallback, CallbackList, EveryNTimesteps
from stable_baselines3.common.env_checker import check_env
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import configure
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecFrameStack,
    VecMonitor,
    VecNormalize,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from gym_loop import LoopEstimator, RecordStateValues, exact_values
from gym_loop.sb3 import StateValueCallback, StateValueEvalCallback, check_critic
from testbed.envs import RIVER, Rule
from tests.sb3.support import ALGORITHMS, boxed_pond, events_of, make_model, pond, ponds, watch_logs
from tests.support import (
    CHAIN_VALUES,
    ESTIMATORS,
    SURE,
    Chain,
    Frugal,
    assert_same,
    replay,
    values_of,
)

KEYS = {"start", "start_low", "start_high", "n_states", "critic_bias", "critic_rmse"}
each_algorithm = pytest.mark.parametrize("algorithm", ALGORITHMS)


class StopAt(BaseCallback):
    def __init__(self, calls):
        super().__init__()
        self.calls = calls

    def _on_step(self):
        return self.n_calls != self.calls


def banded(*names):
    return {name + side for name in names for side in ("", "_low", "_high")}


def logged(row, group="state_value"):
    return {key.split("/")[1] for key in row if key.startswith(f"{group}/")}


def assert_saw_the_raw_transitions(callback, env):
    assert_same(callback.estimate(), replay(events_of(env), 0.9).estimate())


@each_algorithm
def test_it_sees_exactly_what_the_environments_do(algorithm):
    model = make_model(algorithm, env := VecMonitor(ponds()))
    rows = watch_logs(model)
    model.learn(320, callback := StateValueCallback(log_freq=64))
    assert_saw_the_raw_transitions(callback, env)
    last = rows.having("state_value/start")[-1]
    assert last["state_value/start"] == callback.estimate().start.value
    greedy = banded("greedy", "episode_return", "episode_length")
    recurrent = algorithm.__name__ == "RecurrentPPO"
    assert logged(last) == (KEYS - {"critic_bias", "critic_rmse"} if recurrent else KEYS | greedy)


@pytest.mark.parametrize("name", ESTIMATORS)
def test_it_agrees_with_the_wrapper_under_each_estimator(name):
    env = RecordStateValues(pond(), 0.9, estimator=name)
    check_env(RecordStateValues(pond()))
    make_model(A2C, env).learn(300, callback := StateValueCallback(estimator=name))
    assert_same(callback.estimate(), env.estimate())


def test_subprocesses():
    env = SubprocVecEnv([pond] * 2, start_method="fork")
    make_model(PPO, env).learn(256, callback := StateValueCallback())
    assert_saw_the_raw_transitions(callback, env)
    env.close()


@pytest.mark.parametrize("algorithm", [PPO, DQN])
@pytest.mark.parametrize("norm_obs", [False, True])
def test_vec_normalize_is_undone(algorithm, norm_obs):
    env = VecNormalize(DummyVecEnv([boxed_pond] * 2), norm_obs=norm_obs)
    make_model(algorithm, env).learn(400, callback := StateValueCallback())
    assert_saw_the_raw_transitions(callback, env)


def test_vec_normalize_on_some_keys_of_a_dict():
    def make(limit):
        space = gym.spaces.Dict(a=gym.spaces.Box(0, 9, (1,), np.int64), b=gym.spaces.Discrete(4))
        return gym.wrappers.TimeLimit(
            Chain(space, lambda s: {"a": np.array([3 * s]), "b": s}), limit
        )

    env = VecNormalize(DummyVecEnv([lambda: make(2), lambda: make(9)]), norm_obs_keys=["a"])
    model = make_model(PPO, env, "MultiInputPolicy", gamma=0.5)
    result = model.learn(64, callback := StateValueCallback()) and callback.estimate()
    assert {s: result[{"a": [3 * s], "b": s}].value for s in range(3)} == CHAIN_VALUES
    assert len(check_critic(model, result).values) == 3


def test_a_clipped_last_observation_is_recorded_as_it_was():
    def make(limit):
        space = gym.spaces.Box(0, 999, (1,), np.int64)
        return gym.wrappers.TimeLimit(Chain(space, lambda s: np.array([s**6])), limit)

    env = VecNormalize(DummyVecEnv([lambda: make(2), lambda: make(9)]), clip_obs=1)
    make_model(PPO, env, gamma=0.5).learn(64, callback := StateValueCallback())
    start = callback.estimate().start
    assert set(callback.estimate()) == {(0,), (1,), (64,)} and start.value == 1.75
    steps = callback.trajectory.columns()
    assert {tuple(x) for x in steps["next_state"][steps["truncated"]]} == {(64,)}
    assert "step_wait" not in vars(env.venv)


def test_frames_may_be_stacked_inside_or_outside_vec_normalize():
    results = []
    for wrap in (
        lambda env: VecFrameStack(env, 2),
        lambda env: VecNormalize(VecFrameStack(env, 2)),
        lambda env: VecFrameStack(VecNormalize(env), 2),
    ):
        model = make_model(A2C, wrap(DummyVecEnv([boxed_pond] * 2)), learning_rate=0)
        model.policy.action_net.weight.data[:] = 0  # It acts alike, whatever it is shown.
        model.learn(300, callback := StateValueCallback())
        results.append(callback.estimate())
        assert_same(results[-1], results[0])


def test_an_environment_that_reuses_its_buffer_is_refused():
    with pytest.raises(ValueError, match="reuses its observation"):
        make_model(A2C, gym.wrappers.TimeLimit(Frugal(), 2)).learn(50, StateValueCallback())


@pytest.mark.parametrize("algorithm", [PPO, DQN])
@pytest.mark.parametrize("reset", [False, True])
@pytest.mark.parametrize("stop", [None, 1, 45])
def test_repeated_learning(algorithm, reset, stop):
    model, callback = make_model(algorithm, env := ponds()), StateValueCallback()
    model.learn(128, [callback, StopAt(stop)])
    model.learn(128, callback, reset_num_timesteps=reset)
    assert_saw_the_raw_transitions(callback, env)


@pytest.mark.parametrize("stop", [None, 4, 5, 6])
def test_joining_a_run_under_way(stop):
    model = make_model(A2C, Chain(), gamma=0.5).learn(10, StopAt(stop))
    model.learn(10, callback := StateValueCallback(), reset_num_timesteps=False)
    result = callback.estimate()
    assert {s: e.value for s, e in result.items()} == CHAIN_VALUES and result.start.value == 1.75


def test_a_new_env_or_a_new_model():
    model, callback = make_model(A2C, Chain(), gamma=0.5), StateValueCallback()
    model.learn(10, callback).set_env(Chain())
    model.learn(10, callback, reset_num_timesteps=False)
    assert callback.estimate().start.value == 1.75 and "gap" not in str(callback.estimate())
    make_model(A2C, Chain(), gamma=1).learn(10, callback)
    assert (callback.estimate().start.value, callback.estimator.n_steps) == (3, 10)


def test_sac_through_state_fn():
    model = make_model(SAC, "Pendulum-v1", learning_starts=190, batch_size=4, buffer_size=999)
    rows = watch_logs(model)
    with pytest.raises(ValueError, match="state_fn"):
        model.learn(1, StateValueCallback())
    model.learn(200, StateValueCallback(log_freq=100, state_fn=lambda x: x[0] > 0))
    assert logged(last := rows.having("state_value/start")[-1]) == KEYS - {
        "critic_bias",
        "critic_rmse",
    }
    assert -163 < last["state_value/start"] < 0


@each_algorithm
def test_both_callbacks_leave_the_weights_bit_identical(algorithm):
    def train(*callbacks):
        model = make_model(algorithm, VecNormalize(DummyVecEnv([boxed_pond] * 2)))
        return model.learn(192, list(callbacks)).policy.state_dict()

    options = {"eval_freq": 25, "n_steps": 30, "deterministic": False, "verbose": 0}
    plain = train()
    watched = train(StateValueCallback(log_freq=20), StateValueEvalCallback(boxed_pond, **options))
    assert all(torch.equal(plain[name], watched[name]) for name in plain)


@pytest.mark.parametrize("algorithm", [PPO, DQN])
def test_every_format_gets_values_on_a_task_that_never_ends(algorithm, tmp_path, capsys):
    model = make_model(algorithm, RIVER)
    model.set_logger(configure(str(tmp_path), ["stdout", "csv", "json", "tensorboard"]))
    watcher = StateValueCallback(log_freq=64, plot=algorithm is PPO)
    judge = StateValueEvalCallback(RIVER, eval_freq=100, n_steps=200, plot=algorithm is DQN)
    model.learn(256, [watcher, judge])
    model.logger.close()

    board = EventAccumulator(str(tmp_path)).Reload()
    table = pd.read_csv(tmp_path / "progress.csv")
    text = (tmp_path / "progress.json").read_text()
    assert "NaN" not in text and "start_high" in capsys.readouterr().out
    for key, steps, last in (
        ("state_value/start", [64, 128, 192, 256], watcher.estimate().start.value),
        ("eval_value/start", [100, 200], judge.last_result.start.value),
    ):
        assert [event.step for event in board.Scalars(key)] == steps
        assert table.dropna(subset=key)["time/total_timesteps"].tolist() == steps
        from_json = [row[key] for row in map(json.loads, text.splitlines()) if key in row]
        found = [board.Scalars(key)[-1].value, table[key].dropna().iloc[-1], from_json[-1]]
        assert found == pytest.approx([last] * 3)
    assert board.Tags()["images"] == [f"{'state' if algorithm is PPO else 'eval'}_value/values"]
    if algorithm is PPO:  # Its own figures stay in the rows of their iterations.
        assert table.dropna(subset="train/loss")["time/iterations"].notna().all()


def test_a_figure_that_it_does_not_have_is_left_out():
    rows = watch_logs(model := make_model(A2C, Chain(reward=0)))
    model.learn(10, StateValueCallback())
    assert logged(rows[-1]) == KEYS - {"start_low", "start_high"} | {
        "greedy",
        "episode_return",
    } | banded("episode_length")
    assert all(map(math.isfinite, rows[-1].values()))


def test_the_logged_value_tracks_the_exact_one_as_ppo_learns():
    class Truth(BaseCallback):
        def _on_rollout_end(self):
            truth = exact_values(self.model, "FrozenLake-v1", deterministic=False)
            looks.append((truth, watcher.estimate(confidence=1 - (1 - SURE) / 8)))

        def _on_step(self):
            return True

    # Eight whole blocks and none begun: at its end, the window is exactly one rollout.
    looks, watcher = [], StateValueCallback(window=4096, log_freq=4096)
    env = make_vec_env("FrozenLake-v1", 16, seed=0)
    rows = watch_logs(
        model := PPO("MlpPolicy", env, n_steps=256, batch_size=512, learning_rate=3e-3, seed=0)
    )
    model.learn(8 * 4096, [watcher, Truth()])
    for row, (truth, seen) in zip(rows.having("state_value/start"), looks, strict=True):
        assert row["state_value/start"] == seen.start.value
        assert not abs(seen.start.value - truth.start.value) > seen.start.half_width
    assert looks[-1][0].start.value > 3 * looks[0][0].start.value  # It did learn.


def test_options():
    shared = LoopEstimator(0.5)
    make_model(A2C, Chain()).learn(10, callback := StateValueCallback(estimator=shared))
    assert callback.estimator is shared and shared.value(0) == 1.75
    make_model(A2C, Chain()).learn(10, callback := StateValueCallback(1, states=[1]))
    assert values_of(callback) == {1: 2}
    with pytest.raises(AttributeError, match=r"model\.learn"):
        StateValueCallback().estimate()
    with pytest.raises(ValueError, match="window=5"):
        StateValueCallback(estimator="td", window=5)
    with pytest.raises(ValueError, match=r"log_freq.*0"):
        StateValueCallback(log_freq=0)
    with pytest.raises(ValueError, match="each step twice"):
        env = RecordStateValues(Chain(), estimator=shared)
        make_model(A2C, env).learn(1, StateValueCallback(estimator=shared))


def test_it_is_refused_where_it_would_miss_steps():
    with pytest.raises(ValueError, match="inside EveryNTimesteps"):
        make_model(A2C, Chain()).learn(9, EveryNTimesteps(3, CallbackList([StateValueCallback()])))
    with pytest.raises(TypeError, match="ARS"):
        ARS("LinearPolicy", "CartPole-v1").learn(9, StateValueCallback(state_fn=len))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_fractions_come_back_exactly_from_vec_normalize(dtype):
    def make(limit):
        env = Chain(gym.spaces.Box(0, 1, (1,), dtype), lambda s: np.array([s / 3], dtype))
        return gym.wrappers.TimeLimit(env, limit)

    env = VecNormalize(DummyVecEnv([lambda: make(1), lambda: make(2), lambda: make(9)]))
    make_model(A2C, env, gamma=0.5).learn(300, callback := StateValueCallback(state_fn=tuple))
    result = callback.estimate()
    assert [e.value for e in result.values()] == pytest.approx(list(CHAIN_VALUES.values()))


@each_algorithm
def test_it_keeps_the_steps_with_their_actions(algorithm):
    class PaysTheAction(gym.Wrapper):
        def step(self, action):
            observation, _, *rest = self.env.step(action)
            return observation, float(action), *rest

    model = make_model(algorithm, DummyVecEnv([lambda: PaysTheAction(pond())] * 2))
    model.learn(64, callback := StateValueCallback(keep_steps=999)).learn(64, callback)
    columns = callback.trajectory.columns()
    assert len(columns["action"]) == callback.estimator.n_steps
    assert columns["action"].tolist() == columns["reward"].tolist()
    assert values_of(callback) == pytest.approx(
        {state: e.value for state, e in callback.trajectory.estimate(0.9).items()}
    )


def test_a_heavy_tail_opens_its_intervals_as_it_does_a_wrappers():
    env = Rule(lambda state, action, rng: (0, rng.pareto(0.5), rng.random() < 0.2), 1, 2)
    wrapper, callback = RecordStateValues(env), StateValueCallback(greedy=False, log_freq=2000)
    make_model(A2C, wrapper, n_steps=500, learning_rate=0).learn(2000, callback)
    assert callback.estimate().start.high == wrapper.estimate().start.high == np.inf
