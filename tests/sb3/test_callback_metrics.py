"""The user's own metrics in the callbacks, and curves over seeds from the callbacks' files."""

import itertools

import gymnasium as gym
import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import stats
from stable_baselines3 import PPO
from stable_baselines3.common import callbacks
from stable_baselines3.common.env_util import make_vec_env

from gym_loop import Seeds, compare, evaluate
from gym_loop.plotting import plot_history
from gym_loop.sb3 import EvalCallback, StateValueCallback, StateValueEvalCallback
from testbed.envs import Dive
from tests.sb3.support import make_model, watch_logs

KINDS = {
    "SB3's way": lambda env, **options: EvalCallback(env, verbose=0, **options),
    "with values": lambda env, **options: StateValueEvalCallback(env, verbose=0, **options),
    "training": lambda env, **options: StateValueCallback(eval_env=env, **options),
    "pooled": lambda env, **options: StateValueCallback(eval_env=env, pool=True, **options),
}


class Steer(callbacks.BaseCallback):
    """Makes the policy bold for its first 32 steps, and timid from then on."""

    def _on_step(self):
        head = self.model.policy.action_net
        head.weight.data.zero_()
        head.bias.data[:] = head.bias.new_tensor([0, 9] if self.n_calls <= 32 else [9, 0])
        return True


@pytest.mark.parametrize("n_envs", [1, 3])
@pytest.mark.parametrize("kind", KINDS)
def test_a_metric_is_logged_and_chooses_the_best_model(kind, n_envs, tmp_path):
    folders = {"log_path": tmp_path, "best_model_save_path": tmp_path}
    options = {"eval_freq": 32, "n_eval_episodes": 60, "metrics": ["depth"], "best_by": "depth"}
    callback = KINDS[kind](make_vec_env(Dive, n_envs, seed=0), **options, **folders)
    rows = watch_logs(model := make_model(PPO, Dive(), learning_rate=0.0))
    model.learn(64, callback=[Steer(), callback])
    rows = rows.having("eval/depth")
    for row in rows:
        assert row["eval/depth"] == pytest.approx(row["eval/mean_ep_length"])
        assert row["eval/depth_low"] < row["eval/depth"] < row["eval/depth_high"]
    assert callback.best_timestep == 32  # The timid one has the greater return.
    assert PPO.load(tmp_path / "best_model").predict(0, deterministic=True)[0] == 1
    line = plot_history(tmp_path, metric="depth", ax=Figure().subplots()).lines[0]
    assert line.get_ydata()[0] == pytest.approx(rows[0]["eval/depth"])


@pytest.mark.parametrize("kind", ["SB3's way", "with values", "training"])
def test_success_is_what_the_user_says(kind, tmp_path):
    metrics = {"success_rate": lambda info: info["episode"]["l"] == 4}
    options = {"eval_freq": 32, "n_eval_episodes": 30, "log_path": tmp_path, "metrics": metrics}
    make_model(PPO, Dive()).learn(32, callback=KINDS[kind](make_vec_env(Dive), **options))
    saved = np.load(tmp_path / "evaluations.npz")
    assert saved["successes"].tolist() == (saved["ep_lengths"] == 4).tolist()


def test_metrics_need_evaluation_episodes():
    with pytest.raises(ValueError, match=r"pass eval_env to get \['depth'\]"):
        StateValueCallback(metrics=["depth"])
    with pytest.raises(ValueError, match="another name"):
        StateValueCallback(eval_env=Dive(), pool=True, metrics={"success_rate": "depth"})


def test_seeds_of_sb3s_callback_are_a_curve_and_a_method(tmp_path):
    folders = [str(tmp_path / str(seed)) for seed in range(3)]
    for seed, folder in enumerate(folders):
        paths = {"log_path": folder, "best_model_save_path": folder}
        theirs = callbacks.EvalCallback(make_vec_env(Dive), eval_freq=16, verbose=0, **paths)
        make_model(PPO, Dive(), seed=seed).learn(32, callback=theirs)
    means = [np.load(f"{x}/evaluations.npz")["results"].mean(axis=1) for x in folders]
    ax = plot_history(folders, ax=Figure().subplots())
    assert ax.lines[0].get_ydata() == pytest.approx(np.mean(means, axis=0))
    corners = ax.collections[0].get_paths()[0].vertices
    bounds = stats.ttest_1samp(means, 0).confidence_interval()
    assert [corners[:, 1].min(), corners[:, 1].max()] == pytest.approx(
        [bounds.low.min(), bounds.high.max()]
    )
    options = {"n_steps": 200, "seed": 0}
    models = [PPO.load(f"{folder}/best_model") for folder in folders]
    saved, live = (
        compare({"ppo": Seeds(seeds), "random": "random"}, Dive, **options)
        for seeds in (folders, models)
    )
    assert saved.columns()["seeds"] == live.columns()["seeds"]
    named = compare({"a": folders[0], "b": folders[1]}, Dive, **options)
    assert named.estimates == compare({"a": models[0], "b": models[1]}, Dive, **options).estimates
    assert evaluate(folders[0], Dive, **options).start == evaluate(models[0], Dive, **options).start


@pytest.mark.parametrize("kind", KINDS)
def test_best_by_a_success_that_never_comes_is_warned_of(kind):
    callback = KINDS[kind](make_vec_env(Dive), eval_freq=32, best_by="success_rate")
    with pytest.warns(UserWarning, match="No episode has had info"):
        make_model(PPO, Dive()).learn(32, callback=callback)


def late_fraction(after):
    """The dive as a float Box, which holds whole numbers for the first ``after`` observations."""
    seen, space = itertools.count(), gym.spaces.Box(0, 9, (1,))
    return gym.wrappers.TransformObservation(
        Dive(), lambda s: np.float32([s + 0.5 * (next(seen) > after)]), space
    )


@pytest.mark.parametrize("afters", [(70, np.inf), (np.inf, 30)], ids=["training", "eval_env"])
def test_pooling_gives_way_to_plain_means_once_a_fraction_comes(afters, capsys):
    training, evaluating = map(late_fraction, afters)
    callback = StateValueCallback(eval_env=evaluating, pool=True, eval_freq=32, verbose=1)
    with pytest.warns(UserWarning, match="Pooling has stopped"):
        make_model(PPO, training).learn(160, callback=callback)
    first, *_, last = capsys.readouterr().out.splitlines()
    assert "pooled steps" in first and "from 5 evaluation episodes" in last
