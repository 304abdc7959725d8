"""A script that changes only its import gets what SB3's own two tools give it, side by side."""

import copy
import pickle
import warnings
from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from sb3_contrib import ARS, MaskablePPO, RecurrentPPO
from sb3_contrib.common.maskable import evaluation as maskable
from sb3_contrib.common.maskable.callbacks import MaskableEvalCallback
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3 import A2C, DQN, PPO, SAC
from stable_baselines3.common import callbacks, evaluation
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecFrameStack,
    VecMonitor,
    VecNormalize,
)

from gym_loop.plotting import plot_history
from gym_loop.sb3 import EvalCallback, StateValueCallback, StateValueEvalCallback, evaluate_policy
from testbed.envs import LAKE, TAXI, Bandit
from testbed.runs import leaning, levers
from testbed.tabular import AsPairs, random_mdp, workshop
from tests.sb3.support import boxed_pond, make_model, watch_logs
from tests.sb3.test_drop_in import Lives
from tests.sb3.test_evaluating_models import opinionated
from tests.support import Chain, Frugal

pytestmark = pytest.mark.filterwarnings("ignore:Evaluation environment", "ignore:Training and eval")


def lake():
    return gym.make(LAKE)


def masked_taxi():
    env = gym.make(TAXI, max_episode_steps=30)
    return ActionMasker(env, lambda env: env.unwrapped.action_mask(env.unwrapped.s))


def dict_lake():
    space = gym.spaces.Dict(row=gym.spaces.Discrete(4), column=gym.spaces.MultiDiscrete([4]))
    return gym.wrappers.TransformObservation(
        lake(), lambda s: {"row": s // 4, "column": np.array([s % 4])}, space
    )


def pendulum():
    return gym.make("Pendulum-v1", max_episode_steps=9)


def many(make, n):
    return DummyVecEnv([make] * n)


# For each kind of task: the algorithm, and what makes the environment.
KINDS = {
    "plain": (PPO, lake),
    "a Monitor": (DQN, lambda: Monitor(lake())),
    "a VecEnv of one": (PPO, partial(make_vec_env, LAKE)),
    "a VecEnv of three": (A2C, partial(make_vec_env, LAKE, 3)),
    "more envs than episodes": (PPO, partial(many, lake, 9)),
    "workers": (PPO, lambda: SubprocVecEnv([lake] * 2, "fork")),
    "float rewards": (PPO, partial(random_mdp, noise=1)),
    "a VecMonitor": (PPO, lambda: VecMonitor(many(partial(random_mdp, noise=1), 2))),
    "lives": (PPO, lambda: Lives(Monitor(random_mdp()))),
    "a limit outside the Monitor": (PPO, lambda: gym.wrappers.TimeLimit(Monitor(lake()), 4)),
    "pairs": (PPO, lambda: AsPairs(workshop())),
    "pairs in a VecEnv": (PPO, partial(many, lambda: AsPairs(workshop()), 2)),
    "a Dict": (PPO, dict_lake),
    "a Dict in a VecEnv": (PPO, partial(many, dict_lake, 2)),
    "a reused buffer": (A2C, Frugal),
    "successes": (PPO, partial(Bandit, [0.5, 0.6])),
    "successes in a VecEnv": (PPO, partial(many, partial(Bandit, [0.5, 0.6]), 2)),
    "VecNormalize": (PPO, lambda: VecNormalize(many(boxed_pond, 2))),
    "stacked frames": (PPO, lambda: VecFrameStack(many(boxed_pond, 1), 2)),
    "continuous observations": (PPO, partial(gym.make, "CartPole-v1")),
    "continuous actions": (SAC, pendulum),
    "memory": (RecurrentPPO, partial(many, lake, 2)),
    "masks": (MaskablePPO, masked_taxi),
    "masks in a VecEnv": (MaskablePPO, partial(many, masked_taxi, 2)),
}


def seeded(kind):
    env = KINDS[kind][1]()
    env.reset(seed=1) if isinstance(env, gym.Env) else env.seed(1)
    return env


def model_for(kind):
    algorithm, make = KINDS[kind]
    policy = "MultiInputPolicy" if "Dict" in kind else "MlpPolicy"
    options = {"buffer_size": 99, "learning_starts": 60} if algorithm is SAC else {}
    return opinionated(make_model(algorithm, make(), policy, **options))


@pytest.mark.parametrize("deterministic", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_the_function_plays_the_same_episodes(kind, deterministic):
    model, found = model_for(kind), []
    theirs = maskable if "masks" in kind else evaluation
    for function in (theirs.evaluate_policy, evaluate_policy):
        set_random_seed(0)
        model.action_space.seed(0)
        with closing(seeded(kind)) as env:
            episodes = function(model, env, 7, deterministic, return_episode_rewards=True)
            then = function(model, env, 3, deterministic)  # So it has left env in the same state.
        found.append((episodes, then, [type(x[0]) for x in episodes], torch.rand(1).item()))
    model.get_env().close()
    assert found[0] == found[1]


@pytest.mark.parametrize("kind", KINDS)
def test_the_callback_gives_the_same_numbers_files_attributes_and_weights(kind, tmp_path):
    found = []
    for make in (MaskableEvalCallback if "masks" in kind else callbacks.EvalCallback, EvalCallback):
        folder = tmp_path / make.__module__
        rows = watch_logs(model := model_for(kind))
        watch = make(seeded(kind), None, None, 4, 7, folder, folder, "Vec" not in kind, verbose=0)
        model.learn(64, watch)
        watch.eval_env.close(), model.get_env().close()
        with np.load(folder / "evaluations.npz") as file:
            arrays = {key: (x.tolist(), x.dtype) for key, x in file.items()}
        saved = type(model).load(folder / "best_model")
        found.append(
            {
                "rows": [{k: x for k, x in row.items() if "time" not in k} for row in rows],
                "arrays": arrays,
                "attributes": {name: getattr(watch, name) for name in ATTRIBUTES},
                "best": saved.num_timesteps,
                "weights": [x.tolist() for x in model.policy.parameters()],
            }
        )
    theirs, ours = found
    ours["arrays"] = {key: ours["arrays"][key] for key in theirs["arrays"]}
    bounds = ("_low", "_high")
    ours["rows"] = [
        {k: x for k, x in row.items() if not k.endswith(bounds)} for row in ours["rows"]
    ]
    np.testing.assert_equal(ours, theirs)


ATTRIBUTES = [
    *("best_mean_reward", "last_mean_reward", "n_calls", "_is_success_buffer"),
    *(f"evaluations_{name}" for name in ("timesteps", "results", "length", "successes")),
]


def test_it_has_every_attribute_of_sb3s():
    theirs, ours = callbacks.EvalCallback(lake()), EvalCallback(lake())
    assert isinstance(ours, callbacks.EvalCallback)
    for name, value in vars(theirs).items():
        assert name == "eval_env" or getattr(ours, name) == value, name


def test_each_mean_gains_an_interval_and_one_line_is_printed(tmp_path, capsys):
    rows = watch_logs(model := make_model(A2C, Bandit([0.5, 0.5])))
    model.learn(20, EvalCallback(Bandit([0.5, 0.5]), None, None, 40, 10, tmp_path, name="held_out"))
    for key in ("held_out/mean_reward", "held_out/success_rate"):
        assert all(0 < x[f"{key}_low"] < x[key] < x[f"{key}_high"] < 1 for x in rows)
    first, second = capsys.readouterr().out.splitlines()
    assert first.startswith("Timestep 10: return 0.") and second.startswith("Timestep 20: ")
    assert first.endswith("from 40 evaluation episodes. New best model.")
    assert len(plot_history(tmp_path, metric="success_rate").lines[0].get_xdata()) == 2


def test_a_hook_gets_sb3s_names_and_may_change_the_model():
    def hook(names, _):
        seen.append(int(names["actions"][0]))
        with torch.no_grad():
            names["model"].policy.action_net.bias[:] = torch.eye(2)[len(seen) % 2]

    seen = []
    evaluate_policy(leaning(0), levers(), 2, callback=hook)
    assert seen == [0, 1] * 3


def test_a_subclass_may_override_the_hooks():
    def count_with(base):
        class Counting(base):
            n_steps = 0

            def _on_training_start(self):
                self.best_mean_reward = 99

            def _log_success_callback(self, names, _):
                self.n_steps += 1
                self._is_success_buffer += [names["reward"] > 0.5] * int(names["done"])

        rows = watch_logs(model := leaning(1))
        model.learn(40, watch := Counting(levers(), eval_freq=10, verbose=0))
        return watch.n_steps, watch.best_mean_reward, len(rows.having("eval/success_rate"))

    assert count_with(EvalCallback) == count_with(callbacks.EvalCallback) == (30, 99, 2)


@pytest.mark.parametrize(
    "children",
    [
        lambda: {"callback_on_new_best": callbacks.StopTrainingOnRewardThreshold(0.9)},
        lambda: {"callback_after_eval": callbacks.StopTrainingOnNoModelImprovement(2, 3)},
    ],
)
def test_sb3s_stop_callbacks_stop_at_the_same_time(children):
    def stop(base):
        (env := Bandit([0.6, 0.6])).reset(seed=0)
        watch = base(env, eval_freq=2, verbose=0, **children())
        return make_model(A2C, Bandit([0.6, 0.6])).learn(999, watch).num_timesteps

    assert stop(EvalCallback) == stop(callbacks.EvalCallback) < 999


def test_the_function_warns_and_asserts_as_sb3s_does():
    model = make_model(A2C, Chain())
    with pytest.warns(UserWarning, match="not wrapped with a ``Monitor``"):
        assert evaluate_policy(model, Chain(), reward_threshold=2) == (3, 0)
    with warnings.catch_warnings(), pytest.raises(AssertionError, match="below threshold"):
        warnings.simplefilter("error")
        evaluate_policy(model, Chain(), reward_threshold=3, warn=False)


def test_masks_can_be_left_out_but_not_forgotten():
    model, bare = model_for("masks"), partial(gym.make, TAXI, max_episode_steps=30)
    with pytest.raises(ValueError, match="use_masking=False"):
        model.learn(32, EvalCallback(bare()))
    theirs = evaluation.evaluate_policy(model, seeded("masks"))
    assert evaluate_policy(model, seeded("masks"), use_masking=False) == theirs
    assert evaluate_policy(model, seeded("masks"))[0] == -30 > theirs[0]


def test_ars_gets_the_same_evaluations():
    def results(base):
        (env := gym.make("CartPole-v1")).reset(seed=0)
        rows = watch_logs(model := ARS("LinearPolicy", "CartPole-v1", seed=0, n_delta=2))
        model.learn(200, base(env, eval_freq=50, verbose=0))
        return [row["eval/mean_reward"] for row in rows.having("eval/mean_reward")]

    assert results(EvalCallback) == results(callbacks.EvalCallback) != []


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_new_callback_can_be_sent_to_another_process(clone, tmp_path):
    options = {"eval_freq": 10, "best_model_save_path": tmp_path, "verbose": 0}
    for callback in (
        EvalCallback(Chain(), **options),
        StateValueEvalCallback(Chain, n_steps=30, **options),
        StateValueCallback(eval_env=Chain, pool=True, **options),
    ):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*another model")
            make_model(A2C, Chain()).learn(30, sent := clone(callback))
        assert sent.best_mean_reward == pytest.approx(3)


@pytest.mark.parametrize("reward", [np.nan, -np.inf])
@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_return_that_is_not_finite_shows(reward):
    def seen(base):
        rows, child = watch_logs(model := make_model(A2C, Chain())), callbacks.CallbackList([])
        watch = base(Chain(reward=reward), callback_after_eval=child, eval_freq=5, verbose=0)
        model.learn(5, watch)
        return rows[0]["eval/mean_reward"], watch.last_mean_reward, child.n_calls

    np.testing.assert_equal(seen(EvalCallback), seen(callbacks.EvalCallback))
