"""A run that is stopped and taken up again is one run."""

import shutil
import tempfile
import warnings
import zipfile
from collections import Counter
from itertools import pairwise
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st
from sb3_contrib import MaskablePPO
from stable_baselines3 import A2C, DQN, PPO
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import gym_loop
from gym_loop._estimators.files import read_archive, write_archive
from gym_loop._offline import transitions
from gym_loop.sb3 import StateValueCallback
from testbed.envs import Rule
from testbed.runs import HISTORY, Each, callback_for, envs, leaning, saved_action, timesteps, turn
from tests.sb3.support import events_of, make_model, ponds
from tests.support import Z

FIXTURES = Path(__file__).parents[1] / "fixtures"
SUMS = "training_sums.npz"
each_kind = pytest.mark.parametrize("kind", HISTORY)
# Three rewards with a spread of 0.1 each, over 20 episodes or more.
ABOUT_THREE = pytest.approx(3, abs=Z * 0.1 * (3 / 20) ** 0.5)


def reloaded(model, folder, env=None):
    model.save(folder / "last.zip")
    return type(model).load(folder / "last.zip", env or envs(), seed=None)


def n_summed(callback):
    return callback.action_values().values.n_steps


@each_kind
@pytest.mark.parametrize("reset", [False, True])
@pytest.mark.parametrize("new_callback", [False, True])
@pytest.mark.parametrize("how", ["as it is", "set_env", "load"])
def test_the_history_the_best_model_and_the_sums_go_on(kind, reset, new_callback, how, tmp_path):
    logs, best = tmp_path / "logs", tmp_path / "best"
    callback = callback_for(kind, best, log_path=logs)
    model = leaning(1).learn(300, callback)
    before = (best / "best_model.zip").read_bytes()
    if how == "set_env":
        model.set_env(envs())
    model = reloaded(model, tmp_path) if how == "load" else model
    callback = callback_for(kind, best, log_path=logs) if new_callback else callback
    turn(model, 0).learn(200, callback, reset_num_timesteps=reset)

    assert timesteps(logs, kind) == [100, 200, 300, 400, 500]
    assert (best / "best_model.zip").read_bytes() == before and callback.best_value == ABOUT_THREE
    if kind == "training":
        assert (n_summed(callback), callback.estimator.n_steps) == (500, 500)
        assert callback.best_timestep == 100


@each_kind
def test_a_better_model_replaces_the_incumbent(kind, tmp_path):
    model = reloaded(leaning(0).learn(300, callback_for(kind, tmp_path)), tmp_path)
    turn(model, 1).learn(100, callback := callback_for(kind, tmp_path))
    assert saved_action(tmp_path) == 1 and callback.best_value == ABOUT_THREE
    assert callback.best_timestep == 400


@settings(max_examples=12, deadline=None, derandomize=True, phases=[Phase.generate])
@given(
    algorithm=st.sampled_from([A2C, DQN, MaskablePPO]),
    legs=st.lists(
        st.tuples(st.integers(1, 70), st.sampled_from(["as it is", "reset", "set_env", "load"])),
        min_size=2,
        max_size=4,
    ),
)
def test_stopped_anywhere_it_has_the_sums_and_history_of_one_callback_that_saw_all(algorithm, legs):
    """The witness is never saved or restored, and the sums are counted from the environments."""
    with tempfile.TemporaryDirectory() as name, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "state_value/greedy is")
        folder, env, stops = Path(name), ponds(), []
        model = make_model(algorithm, env)
        witness = StateValueCallback(log_freq=16, log_path=folder / "witness")
        for n_calls, how in legs:
            if how == "set_env":
                model.set_env(env)
            elif how == "load":  # In place, so that the witness takes it for the same.
                loaded = reloaded(model, folder, env)
                vars(model).clear()
                vars(model).update(vars(loaded))
            calls = iter(range(n_calls - 1, -1, -1))
            resumed = StateValueCallback(log_freq=16, log_path=folder / "resumed")
            stop = Each(lambda _, calls=calls: next(calls) > 0)
            model.learn(999, [witness, resumed, stop], reset_num_timesteps=how == "reset")
            stops.append(2 * n_calls + sum(stops[-1:]))
        ours, theirs = (dict(np.load(folder / x / "training.npz")) for x in ("resumed", "witness"))

    # The two check different steps, and either may have a false alarm.
    assume(
        not any(
            x._rollouts.greedy.transitions.diagnosis.no_state_is_markov for x in (witness, resumed)
        )
    )
    assert ours["timesteps"].tolist() == sorted({*stops, *range(16, stops[-1], 16)})
    # A new callback cannot close the loops that were open when it came, unless a reset cut them.
    cut = all(how != "as it is" for _, how in legs[1:])
    for key in ours if cut else ("greedy", "greedy_low", "greedy_high"):
        # Restored sums give no estimate until new steps have tested them.
        given = np.isfinite(ours["greedy"]) | (not key.startswith(("greedy", "episode")))
        np.testing.assert_allclose(ours[key][given], theirs[key][given], atol=1e-9, err_msg=key)

    sums, found = resumed._rollouts.greedy.transitions.sums(), Counter()
    for state, _, after, size, reward, *_ in zip(*sums.cells, strict=True):
        found[sums.state_names[state], after > 0 and (sums.state_names[after],), reward] += size
    steps = [step for events in events_of(env) for step in events if step]
    assert found == Counter((s, not ended and (after,), r) for s, r, after, ended, _ in steps)
    assert sums.start_counts.sum() == sum(
        not one and bool(other) for events in events_of(env) for one, other in pairwise(events)
    )


def test_evaluations_keep_their_times_and_their_seeds(tmp_path):
    leaning(1).learn(400, callback_for("eval", tmp_path / "whole"))
    model = leaning(1)
    for n_steps in (60, 80, 260):
        model = reloaded(model.learn(n_steps, callback_for("eval", tmp_path / "parts")), tmp_path)
        model.seed = 0
    whole, parts = (np.load(tmp_path / name / "evaluations.npz") for name in ("whole", "parts"))
    assert parts["timesteps"].tolist() == [100, 200, 300, 400]
    assert parts["start"].tolist() == whole["start"].tolist() and len(set(whole["start"])) == 4


@each_kind
@pytest.mark.parametrize("reset", [False, True])
def test_from_an_earlier_checkpoint_the_longer_history_is_set_aside(kind, reset, tmp_path):
    callbacks = [CheckpointCallback(100, tmp_path), callback_for(kind, tmp_path)]
    leaning(1).learn(500, callbacks)
    for attempt in range(2):
        model = turn(A2C.load(tmp_path / "rl_model_200_steps.zip", envs()), 0)
        with pytest.warns(UserWarning, match="from timestep 200"):
            model.learn(100, callback := callback_for(kind, tmp_path), reset_num_timesteps=reset)
        assert timesteps(tmp_path, kind) == [100, 200, 300] and saved_action(tmp_path) == 1
        if kind == "training":
            assert (n_summed(callback), callback.estimator.n_steps) == (600 + 100 * attempt, 100)
    assert timesteps(tmp_path / "previous", kind) == [100, 200, 300, 400, 500]
    assert timesteps(tmp_path / "previous" / "2", kind) == [100, 200, 300]


@each_kind
def test_other_models_destroy_nothing(kind, tmp_path):
    callback, kept = callback_for(kind, tmp_path), []
    first = leaning(1, envs(1)).learn(300, callback)
    for n_steps in (200, 100):
        kept.append({file.name: file.read_bytes() for file in tmp_path.glob("[!.]*.*")})
        with pytest.warns(UserWarning, match="another model.*previous"):
            leaning(0).learn(n_steps, callback)
    assert timesteps(tmp_path, kind) == [100] and saved_action(tmp_path) == 0
    assert callback.best_value < 1 and not (tmp_path / "best_model_vecnormalize.pkl").exists()
    for files, place in zip(kept, ("previous", "previous/2"), strict=True):
        assert {
            file.name: file.read_bytes() for file in (tmp_path / place).glob("[!.]*.*")
        } == files
    first.learn(100, callback_for(kind, tmp_path / "previous"))  # It is a run folder too.
    assert timesteps(tmp_path / "previous", kind) == [100, 200, 300, 400]


def test_both_callbacks_share_a_folder_and_its_best_model(tmp_path):
    def both():
        return [callback_for("eval", tmp_path, freq=200), callback_for("training", tmp_path)]

    def decline(model):
        turn(model, int(model.num_timesteps <= 100))  # Before the first evaluation.

    model = leaning(1).learn(400, [*(callbacks := both()), Each(decline)])
    assert saved_action(tmp_path) == 1 and [x.best_value for x in callbacks] == [ABOUT_THREE] * 2
    reloaded(model, tmp_path).learn(200, both())
    assert timesteps(tmp_path, "eval") == [200, 400, 600] and saved_action(tmp_path) == 1
    assert timesteps(tmp_path, "training") == list(range(100, 601, 100))


def test_an_old_callback_catches_up_with_what_another_has_written(tmp_path):
    model, old = leaning(1), callback_for("training", tmp_path)
    for callback in (old, callback_for("training", tmp_path), old):
        model.learn(100, callback)
    assert n_summed(old) == 300 and timesteps(tmp_path, "training") == [100, 200, 300]


@each_kind
@pytest.mark.parametrize("reset", [False, True])
def test_a_folder_of_28fc11b_resumes(kind, reset, tmp_path):
    shutil.copytree(FIXTURES / "run-28fc11b", folder := tmp_path / "run")
    before = (folder / "best_model.zip").read_bytes(), np.load(folder / HISTORY[kind])["start"]
    model = leaning(0, VecNormalize.load(folder / "best_model_vecnormalize.pkl", envs()))
    model.learn(300)  # As the run's last model was: it has no mark of the folder.
    model.learn(200, callback := callback_for(kind, folder), reset_num_timesteps=reset)
    assert timesteps(folder, kind) == [100, 200, 300, 400, 500]
    assert np.load(folder / HISTORY[kind])["start"][:3].tolist() == before[1].tolist()
    assert (folder / "best_model.zip").read_bytes() == before[0]
    assert callback.best_value == pytest.approx(3, abs=Z * 0.1)


def test_a_history_whose_timesteps_began_again_becomes_one_line(tmp_path):
    np.savez(tmp_path / "training.npz", timesteps=[100, 200, 100], retired=[1.0, 2.0, 3.0])
    leaning(1).learn(100).learn(100, callback_for("training", tmp_path), reset_num_timesteps=False)
    assert timesteps(tmp_path, "training") == [100, 200, 300, 400]
    np.testing.assert_equal(np.load(tmp_path / "training.npz")["retired"], [1, 2, 3, np.nan])


def test_an_incumbent_whose_actions_are_no_longer_tried_is_not_lost_for_that(tmp_path):
    model = leaning(1).learn(1000, callback_for("training", tmp_path, freq=1000))
    (tmp_path / SUMS).unlink()
    turn(model, 0, lean=99).learn(200, callback_for("training", tmp_path))
    assert saved_action(tmp_path / "previous") == 1


def test_sums_of_version_1_open(tmp_path):
    shutil.copy(FIXTURES / "training_sums-v1.npz", tmp_path / SUMS)
    assert gym_loop.load(tmp_path / SUMS).n_steps == 300
    model = leaning(1).learn(300)
    callback = callback_for("training", tmp_path, warn=False)
    model.learn(0, callback, reset_num_timesteps=False)
    assert (n_summed(callback), callback.estimator.n_steps) == (300, 300)
    assert callback.action_values().values.start.value == ABOUT_THREE


def edited(change):
    def damage(file):
        with zipfile.ZipFile(file) as archive:
            saved = read_archive(archive, 2**30)
        saved["training_cells"] = saved["training_cells"].copy()
        change(saved)
        write_archive(file, saved)

    return damage


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[content.index(b"training_cells") + 250] ^= 1
    file.write_bytes(content)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda file: file.write_bytes(file.read_bytes()[:999]), "not a zip"),
        (flip_a_bit, "CRC"),
        (edited(lambda saved: saved["training"].update(version=2)), "version 2.*upgrade"),
        (edited(lambda saved: saved["training_cells"].__setitem__((0, 0), 99)), "row 99"),
        (edited(lambda saved: saved["training_cells"].__setitem__((0, 4), np.nan)), "reward nan"),
        (edited(lambda saved: saved["training"]["states"].append([10])), "twice"),
    ],
)
def test_damaged_sums_are_set_aside_and_nothing_else_is_lost(damage, cause, tmp_path):
    model = leaning(1).learn(300, callback_for("training", tmp_path))
    damage(tmp_path / SUMS)
    content = (tmp_path / SUMS).read_bytes()
    with pytest.warns(UserWarning, match=f"{SUMS} is damaged.*{cause}"):
        turn(model, 0).learn(200, callback := callback_for("training", tmp_path))
    assert (tmp_path / "previous" / SUMS).read_bytes() == content and n_summed(callback) == 200
    assert timesteps(tmp_path, "training")[-3:] == [300, 400, 500] and saved_action(tmp_path) == 1


@each_kind
@pytest.mark.parametrize("name", ["best_model.zip", "history"])
def test_so_is_a_damaged_model_or_history(kind, name, tmp_path):
    model = leaning(1).learn(100, callback_for(kind, tmp_path))
    (file := tmp_path / (HISTORY[kind] if name == "history" else name)).write_bytes(b"PK")
    with pytest.warns(UserWarning, match=f"{file.name} is damaged"):
        model.learn(100, callback_for(kind, tmp_path))
    assert (tmp_path / "previous" / file.name).read_bytes() == b"PK"
    assert saved_action(tmp_path) == 1 and timesteps(tmp_path, kind)[-1] == 200


@pytest.mark.parametrize("second", [None, lambda x: int(x[0]) + 1])
def test_sums_are_not_mixed_with_those_of_other_states(second, tmp_path):
    model = leaning(1)
    for n_steps in (100, 200):
        model.learn(100, callback := callback_for("training", tmp_path, state_fn=lambda x: x[0]))
        assert (n_summed(callback), callback.estimator.n_steps) == (n_steps, n_steps)
    with pytest.warns(UserWarning, match="another state_fn"):
        model.learn(100, callback := callback_for("training", tmp_path, state_fn=second))
    assert n_summed(callback) == 100


def test_what_the_markov_check_has_found_stays_and_resuming_adds_no_checks(tmp_path, monkeypatch):
    def hidden():  # Every third step pays, which the state does not count.
        env = Rule(lambda state, action, rng: ((state + 1) % 3, state == 2, state == 2), 3)
        return gym.wrappers.TransformObservation(env, lambda _: 0, None)

    checks, check = [], transitions.check_markov
    monkeypatch.setattr(
        transitions, "check_markov", lambda *x, **more: checks.append(1) or check(*x, **more)
    )
    model = leaning(1, DummyVecEnv([hidden] * 2))
    for n_steps in (300, 20, 20, 20):
        with pytest.warns(UserWarning, match="Markov"):
            model.learn(n_steps, StateValueCallback(log_path=tmp_path))
    assert len(checks) == 1


def test_another_gamma_has_the_sums_but_a_new_estimator(tmp_path):
    model = leaning(1).learn(300, callback_for("training", tmp_path))
    model.learn(100, callback := callback_for("training", tmp_path, gamma=0))
    assert (n_summed(callback), callback.estimator.n_steps) == (400, 100)
    assert callback.best_value == pytest.approx(1, abs=Z * 0.1 / 20**0.5)


@pytest.mark.filterwarnings("ignore:state_value/greedy is left out")  # Action 1 may be rare.
def test_a_load_that_does_not_reset_is_not_taken_for_the_start_of_an_episode(tmp_path):
    model = make_model(DQN, env := envs(), train_freq=1)
    model.learn(100, callback_for("training", tmp_path)).save(tmp_path / "last.zip")
    model = DQN.load(tmp_path / "last.zip", env, force_reset=False)  # Two steps into an episode.
    model.learn(100, callback := callback_for("training", tmp_path), reset_num_timesteps=False)
    assert len(callback._rollouts.greedy.transitions.sums().starts) == 1


@pytest.mark.parametrize("algorithm", [PPO, DQN])
def test_resuming_leaves_the_weights_bit_identical(algorithm, tmp_path):
    def train(*kinds):
        model = make_model(algorithm, envs(1))
        for _ in range(2):
            model.learn(128, [callback_for(kind, tmp_path / kind, freq=32) for kind in kinds])
            model.save(tmp_path / "last.zip")
            model = algorithm.load(tmp_path / "last.zip", model.get_env())
        return model.policy.state_dict()

    plain, watched = train(), train(*HISTORY)
    assert all(torch.equal(plain[name], watched[name]) for name in plain)
