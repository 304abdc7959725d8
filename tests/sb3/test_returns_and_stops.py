"""The callbacks' returns, and the rule by which they stop training at a target."""

import math
from dataclasses import replace
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from sb3_contrib import ARS, RecurrentPPO
from stable_baselines3 import A2C, DQN, PPO, SAC
from stable_baselines3.common.callbacks import (
    StopTrainingOnNoModelImprovement,
    StopTrainingOnRewardThreshold,
)
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from gym_loop import check_critic, evaluate
from gym_loop.plotting import plot_history
from gym_loop.sb3 import EvalCallback, StateValueCallback, StateValueEvalCallback
from testbed.envs import LAKE, RIVER, Rule
from testbed.runs import HISTORY, Each, callback_for, envs, leaning, levers, saved_action, turn
from tests.sb3.support import make_model, watch_logs
from tests.support import Chain, Z

RETURN = "state_value/episode_return"


def hidden():
    """`levers` with its step hidden, and the last pull worth three. Action 1 earns about 5."""
    env = Rule(lambda s, a, rng: (s + 1, rng.normal(a * (3 if s == 2 else 1), 0.1), s == 2))
    space = gym.spaces.Box(10, 13, (1,), np.int64)
    return gym.wrappers.TransformObservation(env, lambda _: np.array([10]), space)


def floats():
    space = gym.spaces.Box(10, 13, (1,), np.float32)
    return gym.wrappers.TransformObservation(levers(), lambda x: x.astype(np.float32), space)


def coin():
    return Rule(lambda state, action, rng: (0, rng.random() < 0.5, True), 1, 2)


def two(make):
    return DummyVecEnv([make] * 2)


def good_between(first, last):
    return Each(lambda model: turn(model, int(first <= model.num_timesteps < last)))


class Counted(gym.Wrapper):
    n_steps = 0

    def step(self, action):
        self.n_steps += 1
        return self.env.step(action)


def test_the_return_length_and_success_are_the_greedy_policys_within_the_limit(tmp_path, capsys):
    class Wins(gym.Wrapper):
        def step(self, action):
            *rest, ended, cut, _ = self.env.step(action)
            return *rest, ended, cut, {"is_success": ended}

    def make():
        rule = Rule(lambda state, action, rng: (0, action, rng.random() < 0.1), 1, 2)
        return gym.wrappers.TimeLimit(Wins(rule), 5)

    callback = StateValueCallback(log_path=tmp_path, best_by="episode_return", verbose=1)
    rows = watch_logs(model := leaning(1, two(make)))
    model.learn(2000, callback)
    length = (1 - 0.9**5) / 0.1
    exact = {"episode_return": length, "episode_length": length, "success_rate": 1 - 0.9**5}
    for name, truth in exact.items():
        value, low, high = (rows[-1][f"state_value/{name}{x}"] for x in ("", "_low", "_high"))
        assert abs(value - truth) <= Z / 1.96 * (high - low) / 2 < truth / 2
        ax = plot_history(tmp_path, metric=name)
        assert ax.lines[0].get_xdata().tolist() == [1000, 2000] and len(ax.collections) == 1
    assert callback.last_mean_reward == pytest.approx(length, rel=0.2)
    assert capsys.readouterr().out.startswith("Timestep 1,000: return ")


@pytest.mark.parametrize("how", ["training", "sb3's", "eval", "swap", "episodes", "pooled"])
def test_training_stops_at_the_target_with_that_model_saved(how, tmp_path):
    stop = {"reward_threshold": 2.5}
    if how == "sb3's":
        stop = {"callback_on_new_best": StopTrainingOnRewardThreshold(2.5)}
    if how in ("episodes", "pooled"):
        stop |= {"eval_env": levers, "pool": how == "pooled"}
    callback = callback_for(how if how in HISTORY else "training", tmp_path, **stop)
    model = leaning(0).learn(5000, [good_between(350, math.inf), callback])
    assert 400 <= model.num_timesteps < 5000 and callback.best_mean_reward > 2.5
    assert A2C.load(tmp_path / "best_model").num_timesteps == model.num_timesteps
    assert saved_action(tmp_path) == 1


def test_luck_does_not_stop_it_however_often_it_looks():
    """Of five tosses, all are heads once in 32 looks."""
    judge = StateValueEvalCallback(
        coin, eval_freq=1, n_eval_episodes=5, reward_threshold=0.55, verbose=0
    )
    watch = StateValueCallback(log_freq=4, reward_threshold=0.55)
    assert leaning(0, two(coin)).learn(200, [judge, watch]).num_timesteps == 200
    assert max(map(np.mean, judge.evaluations_results)) > 0.55


def crashing(rate=0.02):
    """Episodes of one step that pay 1, or else −100. It is worth less than 0."""
    return Rule(lambda state, action, rng: (0, -100 if rng.random() < rate else 1, True), 1, 2)


@pytest.mark.parametrize("source", ["steps", "episodes", "pooled"])
def test_no_run_stops_before_it_could_have_met_a_crash_of_one_in_fifty(source, capsys):
    own = None if source == "steps" else Counted(crashing(0))
    options = {"eval_env": own, "pool": source == "pooled", "reward_threshold": 0}
    watch = StateValueCallback(log_freq=10, verbose=1, **options)
    model = leaning(0, two(partial(crashing, 0))).learn(2000, watch)
    tried = own.n_steps if own else 0
    assert model.num_timesteps < 2000 and "Stopping" in capsys.readouterr().out
    assert (tried if source == "episodes" else tried + model.num_timesteps) >= 150


def test_a_crash_that_training_has_met_keeps_flawless_evaluations_from_stopping_it():
    watch = EvalCallback(
        own := Counted(crashing(0)), eval_freq=250, reward_threshold=0.9, warn=False
    )
    model = leaning(0, two(partial(crashing, 0.1))).learn(1000, watch)
    # To rule out a share of 0.1 / 101 takes over 3,000 episodes, and each evaluation has 1,000.
    assert (model.num_timesteps, own.n_steps, watch.best_mean_reward) == (1000, 2000, 1)


@pytest.mark.parametrize("kind", [EvalCallback, StateValueEvalCallback, StateValueCallback])
def test_a_policy_that_always_earns_500_stops_a_run_at_475_in_one_evaluation(kind, tmp_path):
    def make():  # As in CartPole, the episodes of training have earned as little as 9.
        return Monitor(Rule(lambda state, action, rng: (0, 500 if action else 9, True), 1))

    options = {"eval_freq": 50, "n_eval_episodes": 5, "reward_threshold": 475, "verbose": 0}
    model = leaning(1, two(make)).learn(999, kind(eval_env=make(), log_path=tmp_path, **options))
    assert model.num_timesteps == 100
    assert np.load(tmp_path / "evaluations.npz")["results"].tolist() == [[500] * 5]


def test_a_return_that_never_varies_stops_it_too():
    judge = StateValueEvalCallback(
        Chain, eval_freq=5, n_eval_episodes=5, reward_threshold=3, verbose=0
    )
    assert make_model(A2C, Chain()).learn(200, judge).num_timesteps < 200


def test_it_stops_without_improvement():
    callback = StateValueCallback(
        eval_freq=50, callback_after_eval=StopTrainingOnNoModelImprovement(2)
    )
    assert leaning(1).learn(2000, callback).num_timesteps == 400


class Pruning(StateValueCallback):
    """As RL Zoo's callback for Optuna: it calls its parent only when a look is due."""

    reports = ()

    def _on_step(self):
        if self.eval_freq > 0 and self.n_calls % self.eval_freq == 0:
            super()._on_step()
            self.reports += (self.last_mean_reward,)
        return len(self.reports) < 3


def test_a_pruner_gets_each_return_and_is_told_where_there_is_none():
    options = {"eval_freq": 50, "n_eval_episodes": 3, "deterministic": True, "render": False}
    leaning(1).learn(999, callback := Pruning(eval_env=levers(), **options))
    assert callback.reports == pytest.approx([3] * 3, abs=Z * 0.1 * (3 / 10) ** 0.5)
    assert callback.estimator.n_steps == 300
    model = make_model(A2C, gym.make(RIVER))
    with pytest.warns(UserWarning, match="last_mean_reward is still -inf.*no time limit") as caught:
        model.learn(999, callback := Pruning(eval_freq=100))
    assert callback.reports == (-math.inf,) * 3 and len(caught) == 1


@pytest.mark.parametrize(("make", "best"), [(hidden, 5), (floats, 3)])
def test_evaluation_episodes_measure_what_the_training_steps_cannot(make, best, tmp_path):
    own, model = Counted(make()), leaning(0, two(make))
    callback = callback_for("training", tmp_path, freq=200, eval_env=own)
    model.learn(2400, [good_between(900, 1700), callback])
    history = np.load(tmp_path / "training.npz")
    assert history["eval_steps"][-1] == own.n_steps == 13 * 5 * 3 and saved_action(tmp_path) == 1
    truth = best * ((history["timesteps"] >= 900) & (history["timesteps"] < 1700))
    assert np.abs(history["episode_return"] - truth).max() <= Z * 0.1 * 3**0.5

    turn(model, 0).learn(1000, callback_for("training", tmp_path, freq=200, eval_env=own))
    assert saved_action(tmp_path) == 1


@pytest.mark.parametrize(
    ("algorithm", "env", "options"),
    [
        (SAC, "Pendulum-v1", {"learning_starts": 380, "batch_size": 4, "buffer_size": 999}),
        (RecurrentPPO, LAKE, {"n_steps": 200, "batch_size": 200}),
        (DQN, "CartPole-v1", {"learning_starts": 380}),
        (PPO, "CartPole-v1", {"n_steps": 100, "batch_size": 200}),
    ],
)
def test_any_policy_is_judged_and_its_weights_stay_bit_identical(algorithm, env, options):
    def make():
        return make_vec_env(env, 1 + (algorithm is PPO), env_kwargs={"max_episode_steps": 4})

    def train(**given):
        training = VecNormalize(make()) if algorithm is PPO else make()
        rows = watch_logs(model := make_model(algorithm, training, **options))
        model.learn(400, StateValueCallback(log_freq=100, **given) if given else None)
        return model.policy.state_dict(), rows

    (plain, _), (watched, rows) = train(), train(eval_env=make, deterministic=algorithm is not DQN)
    assert all(torch.equal(plain[name], watched[name]) for name in plain)
    assert [row["step"] for row in rows.having(RETURN)] == [100, 200, 300, 400, 400]


def test_an_algorithm_that_shows_no_steps_is_judged_too():
    def make():
        return gym.make("CartPole-v1", max_episode_steps=4)

    ARS("LinearPolicy", make()).learn(
        400, callback := StateValueCallback(log_freq=200, eval_env=make)
    )
    assert callback.best_mean_reward == 4


def test_the_figures_are_those_of_eval_env_where_training_differs():
    def halved():
        return gym.wrappers.TransformReward(Monitor(Chain()), lambda reward: reward / 2)

    for training, own, truth in (
        (halved, halved, 3),
        (Chain, gym.wrappers.TimeLimit(Chain(), 2), 2),
    ):
        make_model(A2C, two(training)).learn(300, callback := StateValueCallback(eval_env=own))
        assert callback.last_mean_reward == truth


def test_without_eval_env_the_training_episodes_choose_once_the_states_fail(tmp_path):
    model = leaning(0, two(hidden))
    with pytest.warns(UserWarning, match="Markov.*latest training episodes.*eval_env") as caught:
        watch = callback_for("training", tmp_path, freq=200)
        model.learn(2400, [good_between(900, 1700), watch])
    assert saved_action(tmp_path) == 1 and len(caught) == 1
    assert watch.best_mean_reward == -math.inf  # Those episodes explore, so it is not theirs.
    with pytest.warns(UserWarning, match="Markov"):  # The saved model carries its score.
        model.learn(600, callback_for("training", tmp_path, freq=200))
    assert saved_action(tmp_path) == 1


def test_a_reward_that_shrinks_with_time_is_not_called_a_change():
    """As in MiniGrid: once the policy is quicker, the same last step pays more."""

    def make():
        env = Rule(lambda age, action, rng: (age + 1, action * (1 - age / 100), action), 999, 2)
        return gym.wrappers.TransformObservation(env, lambda _: 0, gym.spaces.Discrete(1))

    hurry = Each(lambda model: turn(model, int(model.num_timesteps > 100), lean=2))
    with pytest.warns(UserWarning, match="Markov.*how long the episode has lasted"):
        leaning(0, two(make)).learn(1000, [hurry, StateValueCallback(log_freq=100)])


def test_the_best_by_success_is_not_the_best_by_return(tmp_path):
    class Humble(gym.Wrapper):
        def step(self, action):
            return *self.env.step(action)[:4], {"is_success": action == 0}

    for best_by, action in (("success_rate", 0), ("episode_return", 1)):
        callback = callback_for("training", tmp_path / best_by, best_by=best_by)
        leaning(0, two(lambda: Humble(levers()))).learn(600, [good_between(250, 450), callback])
        assert saved_action(tmp_path / best_by) == action


def test_the_eval_callbacks_best_value_is_not_the_luckiest():
    def noise():
        return Rule(lambda state, action, rng: (0, rng.normal(), True), 1, 2)

    options = {"eval_freq": 1, "n_steps": 25, "verbose": 0}
    judges = [StateValueEvalCallback(noise, seed=i, **options) for i in range(9)]
    leaning(0, two(noise)).learn(40, judges)
    # All are worth 0, and an evaluation errs by 0.2. The greatest of 20 is about 0.37.
    assert abs(np.mean([judge.best_value for judge in judges])) <= Z * 0.2 / 3


@pytest.mark.parametrize("seed", [0, None])
def test_steps_that_a_seeded_model_replays_do_not_narrow_the_interval(seed, tmp_path):
    model, widths = leaning(1), []
    for _ in range(4):
        model.learn(400, callback := callback_for("training", tmp_path, freq=400))
        history = np.load(tmp_path / "training.npz")
        widths.append(
            [
                history[f"{x}_high"][-1] - history[f"{x}_low"][-1]
                for x in ("episode_return", "start")
            ]
        )
        model.save(tmp_path / "last.zip")
        model = A2C.load(tmp_path / "last.zip", envs(), seed=seed)
    ratios = np.divide(widths[-1], widths[0])
    # Four times the steps halve an interval, if they are new. The test lies midway.
    assert ((ratios > 0.75) if seed == 0 else (ratios < 0.75)).all()
    assert callback.action_values().values.n_steps == 1600


def test_looks_that_are_much_work_come_less_often(tmp_path):
    def n_evaluations(n_states):
        def make():
            return Rule(
                lambda s, a, rng: (int(rng.integers(n_states)), a, rng.random() < 0.1), n_states, 2
            )

        model = make_model(A2C, DummyVecEnv([make] * 16), n_steps=100)
        model.learn(8000, StateValueCallback(log_path=tmp_path / str(n_states)))
        return len(np.load(tmp_path / str(n_states) / "training.npz")["timesteps"])

    assert n_evaluations(3) == 8 and n_evaluations(300) <= 4


def test_mistakes_name_the_way_out():
    with pytest.raises(ValueError, match=r"not discrete.*state_fn.*eval_env="):
        make_model(A2C, "CartPole-v1").learn(9, StateValueCallback())
    with pytest.raises(TypeError, match="eval_env="):
        StateValueCallback(gym.make(LAKE))
    with pytest.raises(ValueError, match=r"Discrete\(4\).*Discrete\(16\)"):
        make_model(A2C, Chain()).learn(9, StateValueCallback(eval_env=LAKE))
    for options in ({"reward_threshold": math.nan}, {"best_by": "reward"}, {"render": True}):
        with pytest.raises(ValueError, match=next(iter(options))):
            StateValueCallback(**options)


def test_a_saved_model_does_not_lose_for_its_episodes_being_long(tmp_path):
    def balance():  # Action 1 lasts for 30 steps, and action 0 falls at once.
        env = Rule(lambda age, action, rng: (age + 1, 1, age == 29 or not action), 31, 2)
        space = gym.spaces.Box(0, 31, (1,), np.float32)
        return gym.wrappers.TransformObservation(env, lambda x: np.float32([x]), space)

    options = {"eval_env": balance, "best_model_save_path": tmp_path, "log_freq": 100}
    model = leaning(1, two(balance)).learn(1000, StateValueCallback(**options))
    turn(model, 0).learn(1000, callback := StateValueCallback(**options))
    assert saved_action(tmp_path) == 1
    assert (callback.best_mean_reward, callback.last_mean_reward) == (30, 1)


def test_a_value_from_one_episode_does_not_wipe_out_the_critics_rmse():
    result = evaluate("random", LAKE, n_steps=2000, seed=0)
    stderr = np.append(result._estimates.stderr[:-1], np.inf)  # As its Monte Carlo value has.
    result = replace(result, _estimates=replace(result._estimates, stderr=stderr))
    assert (
        4 <= check_critic(lambda states: np.full(len(states), 5.0), result).rmse <= 5
    )  # Values lie from 0 to 1.
