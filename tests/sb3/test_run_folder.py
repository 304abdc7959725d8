"""A saved model goes only when it is beaten, and the folder works wherever SB3's does."""

import errno
import fcntl
import io
import os
import shutil
import threading
import zipfile
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from sb3_contrib import ARS
from stable_baselines3 import A2C
from stable_baselines3.common import callbacks
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from gym_loop.sb3 import EvalCallback, StateValueCallback, StateValueEvalCallback
from testbed.envs import Bandit, Rule
from testbed.runs import (
    HISTORY,
    Each,
    callback_for,
    envs,
    leaning,
    levers,
    saved_action,
    timesteps,
    turn,
)
from tests.sb3.support import make_model, watch_logs
from tests.sb3.test_resuming import FIXTURES, SUMS, each_kind, n_summed
from tests.support import Chain, Z


def two(make):
    return DummyVecEnv([make] * 2)


def paying(*rewards):
    return Rule(lambda state, action, rng: (0, rng.normal(rewards[action], 0.01), True), 1)


def greedy_action(folder):
    return int(A2C.load(folder / "best_model.zip").predict(0, deterministic=True)[0])


@each_kind
def test_a_model_that_is_beaten_is_deleted(kind, tmp_path):
    model = leaning(0).learn(200, callback_for(kind, tmp_path))
    turn(model, 1).learn(200, callback_for(kind, tmp_path))
    assert saved_action(tmp_path) == 1 and not (tmp_path / "previous").exists()


@each_kind
def test_a_stop_keeps_the_better_model_that_it_displaces(kind, tmp_path):
    model = leaning(1).learn(200, callback_for(kind, tmp_path))
    turn(model, 0).learn(9000, callback_for(kind, tmp_path, reward_threshold=-1))
    assert model.num_timesteps < 9000
    assert (saved_action(tmp_path), saved_action(tmp_path / "previous")) == (0, 1)


def test_a_change_of_task_keeps_the_model_of_the_first(tmp_path):
    rewards = [0, 5]

    def change(model):
        if model.num_timesteps == 400:
            rewards[:] = -1, -2
            turn(model, 0)

    def make():
        return Rule(lambda state, action, rng: (0, rewards[action], True), 1)

    with pytest.warns(UserWarning, match="changes over the run"):
        leaning(1, two(make)).learn(800, [Each(change), callback_for("training", tmp_path)])
    assert (greedy_action(tmp_path), greedy_action(tmp_path / "previous")) == (0, 1)


def test_so_does_a_change_of_eval_env(tmp_path):
    watch = EvalCallback(paying(0, 5), eval_freq=5, best_model_save_path=tmp_path, warn=False)
    model = leaning(1, two(partial(paying, 0, 5))).learn(20, watch)
    watch.eval_env = two(partial(paying, 6, 9))
    turn(model, 0).learn(20, watch)
    assert (greedy_action(tmp_path), greedy_action(tmp_path / "previous")) == (0, 1)


@pytest.mark.parametrize(
    ("second", "truth"),
    [
        (lambda: gym.wrappers.TimeLimit(Chain(reward=2.0), 2), 4),
        (lambda: gym.wrappers.TimeLimit(Chain(), 1), 1),
        (Chain, 3),
    ],
)
def test_sums_of_another_task_are_never_used(second, truth, tmp_path):
    model = leaning(1, two(lambda: gym.wrappers.TimeLimit(Chain(), 2)))
    model.learn(2000, callback_for("training", tmp_path, freq=1000)).set_env(two(second))
    rows = watch_logs(model)
    with pytest.warns(UserWarning, match=f"not as it was earlier.*{SUMS}"):
        model.learn(600, watch := callback_for("training", tmp_path, freq=20))
    key = "state_value/episode_return"
    assert [row[key] for row in rows.having(key)] == pytest.approx([truth] * len(rows.having(key)))
    # The steps that were under way when the old sums were dropped are passed over.
    assert rows.having(key) and n_summed(watch) == 600 and (tmp_path / "previous" / SUMS).exists()


def test_restored_sums_wait_for_new_steps_to_test_them(tmp_path):
    model = leaning(1).learn(800, callback_for("training", tmp_path))
    model.learn(300, callback_for("training", tmp_path))
    with np.load(tmp_path / "training.npz") as history:
        assert np.isnan(history["episode_return"][-3:]).tolist() == [True, False, False]


@pytest.mark.parametrize("kind", ["training", "eval"])
@pytest.mark.parametrize("reset", [False, True])
def test_a_folder_of_f26c931_resumes(kind, reset, tmp_path):
    shutil.copytree(FIXTURES / "run-f26c931", folder := tmp_path / "run")
    before = (folder / "best_model.zip").read_bytes(), dict(np.load(folder / HISTORY[kind]))
    model = leaning(0, VecNormalize.load(folder / "best_model_vecnormalize.pkl", envs())).learn(300)
    vars(model).update(  # As that run's callbacks left its model.
        _gym_loop_run=(folder / ".gym_loop_run").read_text(),
        _gym_loop_offset=0,
        _gym_loop_last_step=300,
    )
    model.learn(200, callback := callback_for(kind, folder), reset_num_timesteps=reset)
    assert timesteps(folder, kind) == [100, 200, 300, 400, 500]
    for key, column in before[1].items():
        np.testing.assert_equal(np.load(folder / HISTORY[kind])[key][:3], column)
    assert (folder / "best_model.zip").read_bytes() == before[0]
    assert callback.best_value == pytest.approx(3, abs=Z * 0.1)
    assert not (folder / "previous").exists() and (kind == "eval" or n_summed(callback) == 500)


@each_kind
@pytest.mark.parametrize("reset", [False, True])
@pytest.mark.filterwarnings("ignore:Evaluation environment")
def test_it_takes_over_a_folder_that_sb3s_callback_began(kind, reset, tmp_path):
    theirs = callbacks.EvalCallback(levers(), None, None, 4, 50, tmp_path, tmp_path, verbose=0)
    model = leaning(1).learn(200, theirs)
    turn(model, 0).learn(200, callback_for(kind, tmp_path), reset_num_timesteps=reset)
    assert timesteps(tmp_path, kind)[-2:] == [300, 400] and saved_action(tmp_path) == 1
    with np.load(tmp_path / "evaluations.npz") as history:
        assert history["results"][:2, :4].tolist() == theirs.evaluations_results


@pytest.mark.filterwarnings("ignore:Evaluation environment")
def test_a_model_without_its_statistics_is_never_deleted(tmp_path):
    options = {"eval_freq": 50, "best_model_save_path": tmp_path, "verbose": 0}
    model = leaning(0, envs(1)).learn(100, callbacks.EvalCallback(envs(1), **options))
    turn(model, 1).learn(100, EvalCallback(envs(1), **options))
    assert (saved_action(tmp_path), saved_action(tmp_path / "previous")) == (1, 0)


def test_sb3s_keys_are_there_when_evaluations_differ_in_their_episodes(tmp_path):
    watch = EvalCallback(
        Bandit([1, 1]), n_eval_episodes=1, eval_freq=5, log_path=tmp_path, warn=False
    )
    model = make_model(A2C, Bandit([1, 1])).learn(5, watch)
    watch.n_eval_episodes = 2
    model.learn(5, watch)
    for key in ("results", "ep_lengths", "successes"):
        np.testing.assert_equal(np.load(tmp_path / "evaluations.npz")[key], [[1, np.nan], [1, 1]])


def test_two_callbacks_cannot_write_one_history(tmp_path):
    both = [EvalCallback(levers(), log_path=tmp_path, name=name) for name in "ab"]
    with pytest.raises(ValueError, match=r"evaluations\.npz: give each a log_path"):
        leaning(1).learn(20, both)


@each_kind
@pytest.mark.parametrize("code", [errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOSYS, 524])
def test_it_needs_no_file_locks(kind, code, tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(code, "No locks here")

    monkeypatch.setattr(fcntl, "flock", flock)
    leaning(1).learn(100, callback_for(kind, tmp_path)).learn(100, callback_for(kind, tmp_path))
    assert timesteps(tmp_path, kind) == [100, 200] and saved_action(tmp_path) == 1


@each_kind
def test_a_reader_on_windows_does_not_stop_training(kind, tmp_path, monkeypatch):
    def replace(source, target):
        if {Path(source), Path(target)} & being_read:
            raise PermissionError(errno.EACCES, "The file is open in another process")
        rename(source, target)

    model, rename = leaning(0, envs(1)).learn(100, callback_for(kind, tmp_path)), os.replace
    being_read = set(tmp_path.glob("[!.]*"))
    monkeypatch.setattr(os, "replace", replace)
    turn(model, 1).learn(200, callback_for(kind, tmp_path))
    assert timesteps(tmp_path, kind) == [100, 200, 300] and saved_action(tmp_path) == 1
    with pytest.warns(UserWarning, match="another model"):
        leaning(0).learn(100, callback_for(kind, tmp_path))
    assert timesteps(tmp_path, kind) == [100] and saved_action(tmp_path) == 0
    assert timesteps(tmp_path / "previous", kind) == [100, 200, 300]


@each_kind
def test_a_compiled_network_resumes_and_is_saved_so_that_sb3_loads_it(kind, tmp_path):
    model = leaning(0).learn(200, callback_for(kind, tmp_path))
    model.policy = torch.compile(turn(model, 1).policy, backend="eager")
    model.learn(200, callback_for(kind, tmp_path))
    turn(model, 0).learn(200, callback_for(kind, tmp_path))
    assert saved_action(tmp_path) == 1 and not (tmp_path / "previous").exists()


@each_kind
def test_a_network_that_cannot_be_copied(kind, tmp_path):
    model = leaning(1)
    model.policy.lock = threading.Lock()
    model.learn(200, callback_for(kind, tmp_path))
    turn(model, 0).learn(200, callback_for(kind, tmp_path))
    assert saved_action(tmp_path) == 1


@each_kind
def test_a_sound_file_that_we_cannot_act_with_is_not_called_damaged(kind, tmp_path):
    model = leaning(1).learn(100, callback_for(kind, tmp_path))
    with zipfile.ZipFile(file := tmp_path / "best_model.zip") as archive:
        data = archive.read("data")
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:  # SBX's has no policy.pth.
        archive.writestr("data", data)
    file.write_bytes(content.getvalue())
    model.learn(100, callback_for(kind, tmp_path))  # A warning would be an error.
    assert (tmp_path / "previous" / "best_model.zip").read_bytes() == content.getvalue()


@each_kind
def test_nor_is_one_that_the_system_fails_to_read(kind, tmp_path, monkeypatch):
    def read_bytes(file):
        raise OSError(errno.EIO, "Input/output error")

    model = leaning(1).learn(100, callback_for(kind, tmp_path))
    monkeypatch.setattr(Path, "read_bytes", read_bytes)
    with pytest.raises(OSError, match="Input/output"):
        model.learn(100, callback_for(kind, tmp_path))
    assert not (tmp_path / "previous").exists()


@pytest.mark.parametrize("kind", [EvalCallback, StateValueEvalCallback])
@pytest.mark.filterwarnings("ignore:Evaluation environment")
def test_under_every_n_timesteps(kind, tmp_path):
    def callback():
        options = {"log_path": tmp_path, "best_model_save_path": tmp_path, "verbose": 0}
        return callbacks.EveryNTimesteps(
            100, kind(levers(), eval_freq=1, n_eval_episodes=5, **options)
        )

    model = leaning(1).learn(240, first := callback())
    turn(model, 0).learn(100, callback())
    assert timesteps(tmp_path, "eval") == [100, 200, 340] and saved_action(tmp_path) == 1
    with open(tmp_path / ".gym_loop_lock") as lock:  # Nothing has told `first` of the end.
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    assert first.callback.best_mean_reward > 2


@pytest.mark.parametrize("kind", [EvalCallback, StateValueEvalCallback, StateValueCallback])
@pytest.mark.filterwarnings("ignore:Evaluation environment")
def test_ars_resumes(kind, tmp_path):
    def make():
        return gym.make("CartPole-v1", max_episode_steps=5)

    model = ARS("LinearPolicy", make(), n_delta=2)
    for _ in range(2):
        options = {"log_path": tmp_path, "best_model_save_path": tmp_path, "verbose": 0}
        model.learn(40, watch := kind(eval_env=make(), eval_freq=20, n_eval_episodes=2, **options))
    assert (
        sorted(set(timesteps(tmp_path, "eval"))) == [20, 40, 60, 80] and watch.best_mean_reward == 5
    )
    assert not (tmp_path / "previous").exists()


def test_sums_of_two_tasks_are_not_joined_while_eval_env_judges(tmp_path):
    model = leaning(1, two(partial(paying, 0, 9))).learn(400, callback_for("training", tmp_path))
    model.set_env(two(second := partial(paying, 0, 5)))
    with pytest.warns(UserWarning, match="not as it was earlier"):
        model.learn(400, watch := callback_for("training", tmp_path, eval_env=second))
    assert watch.estimate().start.value < 5
    model.learn(400, watch := callback_for("training", tmp_path))
    assert watch.last_mean_reward == pytest.approx(5, abs=Z * 0.01 / 400**0.5)


@pytest.mark.filterwarnings("ignore:Evaluation environment")
def test_the_history_of_sb3s_callback_beside_ours_is_left_to_it(tmp_path):
    theirs = callbacks.EvalCallback(levers(), eval_freq=10, log_path=tmp_path, verbose=0)
    with pytest.warns(UserWarning, match="Another callback writes"):
        leaning(1).learn(60, [theirs, StateValueCallback(eval_env=levers, log_path=tmp_path)])
    assert timesteps(tmp_path, "eval") == [20, 40, 60]


@pytest.mark.parametrize("kind", [StateValueCallback, StateValueEvalCallback])
def test_the_best_model_is_measured_again_in_a_new_eval_env(kind, tmp_path):
    options = {"eval_freq": 5, "n_eval_episodes": 5, "best_model_save_path": tmp_path}
    watch = kind(eval_env=paying(0, 10), verbose=0, **options)
    model = leaning(1, two(partial(paying, 0, 10))).learn(20, watch)
    watch.eval_env = paying(1, 0)
    turn(model, 0).learn(20, watch)
    assert (greedy_action(tmp_path), greedy_action(tmp_path / "previous")) == (0, 1)
    assert round(watch.best_mean_reward) == 1


def test_the_saved_models_score_does_not_stop_a_resumed_run(tmp_path):
    model = leaning(1).learn(100, callback_for("swap", tmp_path))
    stop = callbacks.StopTrainingOnRewardThreshold(2)
    turn(model, 0).learn(300, callback_for("swap", tmp_path, callback_on_new_best=stop))
    assert model.num_timesteps == 300


def test_a_subclass_may_change_its_folder(tmp_path):
    def next_stage(model):
        if model.num_timesteps == 150:
            watch.best_model_save_path = tmp_path / "second"
            turn(model, 1)

    leaning(0).learn(200, [watch := callback_for("swap", tmp_path / "first"), Each(next_stage)])
    assert (saved_action(tmp_path / "first"), saved_action(tmp_path / "second")) == (0, 1)
