"""Whatever stops a write, the folder stays whole, and the callback's attributes describe it."""

import errno
import itertools
import multiprocessing
import os
import shutil
import signal
import sys
import threading

import numpy as np
import pytest
from stable_baselines3.common.vec_env import VecNormalize

from gym_loop import evaluate, evaluate_actions
from gym_loop.sb3 import StateValueCallback, load_policy
from gym_loop.sb3._scores import Score
from testbed.runs import (
    Each,
    callback_for,
    envs,
    kill_and_resume,
    leaning,
    levers,
    saved_action,
    timesteps,
    turn,
)
from tests.sb3.support import ALGORITHMS, make_model
from tests.sb3.test_resuming import ABOUT_THREE, FIXTURES, each_kind

forks = pytest.mark.skipif(sys.platform != "linux", reason="it forks a process that has torch")


def failing(call, n, failure):
    """``call``, except that the ``n``-th time it is ``failure`` first."""
    count = itertools.count(1)

    def wrapped(*arguments):
        if next(count) == n:
            failure()
        return call(*arguments)

    return wrapped


def no_space():
    raise OSError(errno.ENOSPC, "No space left on device")


def assert_a_pair(folder):
    saved = load_policy(folder / "best_model.zip")
    beside = VecNormalize.load(folder / "best_model_vecnormalize.pkl", envs())
    assert beside.obs_rms.count == saved._normalizers[0].obs_rms.count
    return saved


@each_kind
@pytest.mark.parametrize(
    ("name", "failure", "error"),
    [
        ("fsync", no_space, OSError),
        ("replace", no_space, OSError),
        ("replace", lambda: signal.raise_signal(signal.SIGINT), KeyboardInterrupt),
    ],
)
def test_a_failure_at_any_write(kind, name, failure, error, tmp_path, monkeypatch):
    outcomes = set()
    for n in itertools.count(1):
        folder = tmp_path / str(n)
        model = leaning(0, envs(1)).learn(100, callback := callback_for(kind, folder))
        with monkeypatch.context() as patch:
            patch.setattr(os, name, failing(getattr(os, name), n, failure))
            try:
                turn(model, 1).learn(100, callback, reset_num_timesteps=False)
                break
            except error as caught:
                assert error is KeyboardInterrupt or str(folder) in str(caught)
        saved = assert_a_pair(folder)
        outcomes.add(action := saved_action(folder))
        assert round(callback.best_value / 3) == action and not list(folder.glob("*.tmp"))
        assert callback.best_timestep == saved.num_timesteps == 100 + 100 * action
        history = callback._history if kind == "training" else callback._episode_history
        assert history.columns["timesteps"].tolist() == timesteps(folder, kind)
        model.learn(100, callback)
        assert saved_action(folder) == 1
    assert n > 2 and 0 in outcomes


def test_a_failure_keeps_the_statistics_of_a_model_that_28fc11b_saved(tmp_path, monkeypatch):
    shutil.copytree(FIXTURES / "run-28fc11b", folder := tmp_path / "run")
    before = (beside := folder / "best_model_vecnormalize.pkl").read_bytes()
    callback, model = callback_for("eval", folder), leaning(1, envs(1)).learn(300)
    model.learn(0, callback, reset_num_timesteps=False)
    monkeypatch.setattr(os, "replace", failing(os.replace, 2, no_space))
    with pytest.raises(OSError, match=r"best_model\.zip"):
        callback._best_so_far.replace(model, Score(), is_beaten=True)
    assert beside.read_bytes() == before


@each_kind
def test_a_model_that_cannot_be_pickled_leaves_the_old_one(kind, tmp_path):
    model = leaning(0).learn(100, callback := callback_for(kind, tmp_path))
    model.lock = threading.Lock()
    with pytest.raises(TypeError, match=r"best_model\.zip.*lock"):
        turn(model, 1).learn(100, callback)
    assert saved_action(tmp_path) == 0 and callback.best_value < 1


@forks
@each_kind
@pytest.mark.parametrize("delay", [0.013, 0.05, 0.11])
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_killed_run_resumes(kind, delay, tmp_path):
    kill_and_resume(tmp_path, kind, delay)


@each_kind
def test_all_normalisers_are_saved(kind, tmp_path):
    model = leaning(1, env := envs(2))
    model.policy.action_net.weight.data[0] = 0.5  # Its action now depends on the scaling.
    model.learn(100, callback_for(kind, tmp_path))
    raw = np.arange(-20, 40)[:, None]
    expected = model.predict(env.normalize_obs(env.venv.normalize_obs(raw)), deterministic=True)[0]
    assert set(expected) == {0, 1}
    for options in ({}, {"vec_normalize": tmp_path / "best_model_vecnormalize.pkl"}):
        saved = load_policy(tmp_path / "best_model.zip", **options)
        assert saved.predict(raw, deterministic=True)[0].tolist() == expected.tolist()


@each_kind
def test_a_run_that_has_lost_its_folder_stops_and_overwrites_nothing(kind, tmp_path):
    def intrude(model):
        if model.num_timesteps == 150:
            with pytest.warns(UserWarning, match="another model"):
                leaning(0).learn(300, callback_for(kind, tmp_path))

    with pytest.raises(RuntimeError, match=f"another run is writing to .*{tmp_path.name}"):
        leaning(1).learn(200, [callback_for(kind, tmp_path), Each(intrude)])
    assert timesteps(tmp_path, kind) == [100, 200, 300] and saved_action(tmp_path) == 0
    assert timesteps(old := tmp_path / "previous", kind) == [100] and saved_action(old) == 1


@forks
@pytest.mark.filterwarnings("ignore:.*fork")
def test_nor_can_two_processes(tmp_path):
    fork = multiprocessing.get_context("fork")
    began, may_end = fork.Event(), fork.Event()
    callbacks = [callback_for("training", tmp_path), Each(lambda _: began.set() or may_end.wait())]
    (other := fork.Process(target=leaning(1).learn, args=(100, callbacks), daemon=True)).start()
    try:
        assert began.wait(120)
        with pytest.raises(RuntimeError, match="another run"):
            leaning(0).learn(100, callback_for("eval", tmp_path))
    finally:
        may_end.set()
        other.join()
    assert saved_action(tmp_path) == 1


@each_kind
def test_a_run_that_ended_in_an_exception_is_not_live(kind, tmp_path):
    def interrupt(model):
        if model.num_timesteps == 150:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        leaning(1).learn(200, [callback := callback_for(kind, tmp_path), Each(interrupt)])
    with pytest.warns(UserWarning, match="another model"):
        leaning(0).learn(100, callback_for(kind, tmp_path))
    callback.on_training_end()  # Too late: the folder is another's.
    assert timesteps(tmp_path / "previous", kind) == timesteps(tmp_path, kind) == [100]
    assert saved_action(tmp_path) == 0


@each_kind
def test_the_end_may_be_told_twice_too_early_or_after_ctrl_c(kind, tmp_path):
    def interrupt(model):
        if model.num_timesteps == 50:
            raise KeyboardInterrupt

    (callback := callback_for(kind, tmp_path)).on_training_end()
    assert not list(tmp_path.iterdir())
    model = leaning(1).learn(100, callback)
    files = {file: file.stat().st_mtime_ns for file in tmp_path.iterdir()}
    callback.on_training_end()
    assert {file: file.stat().st_mtime_ns for file in tmp_path.iterdir()} == files
    with pytest.raises(KeyboardInterrupt):
        model.learn(100, [callback, Each(interrupt)])
    callback.on_training_end()
    assert timesteps(tmp_path, kind) == ([100, 150] if kind == "training" else [100])
    assert callback.best_value == ABOUT_THREE


@pytest.mark.parametrize("algorithm", [x for x in ALGORITHMS if x.__name__ != "RecurrentPPO"][:4])
def test_a_result_never_changes(algorithm):
    def read(results):
        actions, *others = results
        acts = [x.improved.predict(raw)[0].tolist() for x in (actions, others[0])]
        return acts, [x.to_dict() for x in results[:-1]], str(results[-1].columns())

    def take():
        of_model = evaluate_actions(model, levers, n_steps=60, seed=0)
        run = evaluate(model, levers, n_steps=60, seed=0)
        return callback.action_values(), of_model, run, callback.estimate(), callback.trajectory

    model, callback = make_model(algorithm, envs(1)), StateValueCallback(keep_steps=100)
    model.learn(128, callback)
    raw = np.arange(-20, 40)[:, None]
    results, expected = take(), read(take())
    model.learn(128, callback)
    for weights in model.policy.parameters():
        weights.data.normal_()
    model.get_env().obs_rms.mean += 9
    assert read(results) == expected
    assert read(take())[0] != expected[0]


def test_nor_does_one_of_a_table():
    table = np.zeros(16, int)
    improved = evaluate_actions(table, "FrozenLake-v1", n_steps=50, seed=0).improved
    table[:] = 1
    assert improved(15) == 0
