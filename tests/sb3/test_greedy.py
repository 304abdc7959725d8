"""The training callback values the greedy policy from the training steps, or says why not."""

import math
import warnings
from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
import torch
from sb3_contrib import MaskablePPO, RecurrentPPO
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3 import A2C, DQN, PPO, SAC
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecNormalize

from gym_loop import compare, exact_values
from gym_loop._offline.changes import changed_rows
from gym_loop._offline.mdp import EmpiricalMDP
from gym_loop.plotting import plot_history
from gym_loop.sb3 import StateValueCallback, StateValueEvalCallback
from testbed.envs import LAKE, Rule, optimal
from testbed.learners import q_learning
from tests.sb3.support import ALGORITHMS, boxed_pond, make_model, ponds, watch_logs
from tests.support import Z, assert_rate_at_most, codes

FEED_FORWARD = [algorithm for algorithm in ALGORITHMS if algorithm is not RecurrentPPO]
KEY = "state_value/greedy"


def greedy_table(model, observations, **options):
    return model.predict(np.array(observations), deterministic=True, **options)[0].tolist()


def pond_value(table):
    return exact_values(table, gym.make(LAKE, desc=["SFH", "FFG"]), gamma=0.9).start.value


def assert_near(estimate, truth):
    reach = max(estimate.value - estimate.low, estimate.high - estimate.value)
    assert abs(estimate.value - truth) <= Z / 1.96 * reach


@pytest.mark.parametrize("algorithm", FEED_FORWARD)
def test_it_is_the_fitted_value_of_all_steps_and_changes_no_weight(algorithm, tmp_path):
    def train(*callbacks):
        rows = watch_logs(model := make_model(algorithm, ponds()))
        model.learn(320, list(callbacks))
        model.learn(320, list(callbacks), reset_num_timesteps=False)
        return model.learn(320, list(callbacks)), rows

    callback = StateValueCallback(log_freq=100, keep_steps=10**4, best_model_save_path=tmp_path)
    model, rows = train(callback)
    options = {"action_masks": [[1, 1, 1, 0]] * 6} if algorithm is MaskablePPO else {}
    table, found = greedy_table(model, range(6), **options), callback.action_values()
    expected = callback.trajectory.action_values(0.9, table, fitted=True)
    assert found.values.n_steps == 960 and list(found) == list(expected)
    np.testing.assert_allclose(*([*vars(x.values.start).values()] for x in (found, expected)))
    assert_near(found.values.start, pond_value(table))
    assert all(x[f"{KEY}_low"] <= x[KEY] <= x[f"{KEY}_high"] for x in rows.having(f"{KEY}_low"))
    assert rows.having(KEY)
    for ours, theirs in zip(model.policy.parameters(), train()[0].policy.parameters(), strict=True):
        assert torch.equal(ours, theirs)


def test_each_state_has_its_own_mask():
    def pay(state, action, rng):
        return 1 - state, action + rng.normal(0, 0.1), state == 1

    env = ActionMasker(Rule(pay, 2, 3), lambda env: np.arange(3) == 2 * env.state)
    make_model(MaskablePPO, env).learn(256, callback := StateValueCallback())
    assert_near(callback.action_values().values.start, 0.9 * 2)


@pytest.mark.parametrize("state_fn", [None, lambda x: int(x[0] * 3 + x[1]) // 7])
def test_under_vec_normalize_the_best_model_is_saved_with_its_statistics(state_fn, tmp_path):
    model = make_model(PPO, VecNormalize(DummyVecEnv([boxed_pond] * 2)), learning_rate=0.02)
    callback = StateValueCallback(log_freq=64, state_fn=state_fn, best_model_save_path=tmp_path)
    assert (callback.best_value, callback.best_timestep) == (-math.inf, None)
    model.learn(1500, callback)
    statistics = VecNormalize.load(tmp_path / "best_model_vecnormalize.pkl", model.get_env().venv)
    observations = statistics.normalize_obs(7 * np.array([divmod(s, 3) for s in range(6)]))
    table = greedy_table(PPO.load(tmp_path / "best_model"), observations)
    assert 0 < callback.best_timestep <= model.num_timesteps
    # A return lies from 0 to 1, and 1,500 steps hold at least 250 episodes, a quarter by each way.
    assert callback.best_value == pytest.approx(pond_value(table), abs=Z * 0.5 / math.sqrt(60))


def test_the_eval_callback_saves_them_too(tmp_path):
    model = make_model(PPO, VecNormalize(DummyVecEnv([boxed_pond])))
    options = {"eval_freq": 32, "n_steps": 99, "verbose": 0}
    model.learn(32, StateValueEvalCallback(boxed_pond, best_model_save_path=tmp_path, **options))
    saved = VecNormalize.load(tmp_path / "best_model_vecnormalize.pkl", model.get_env().venv)
    assert saved.obs_rms.count == model.get_env().obs_rms.count


def play(model, table):
    """Make a linear DQN's greedy policy that of a table."""
    (layer,) = model.q_net.q_net
    layer.weight.data, layer.bias.data = torch.eye(4)[table].T.clone(), torch.zeros(4)


def test_a_collapse_is_seen_at_once_and_does_not_replace_the_best_model(tmp_path):
    options = {"exploration_initial_eps": 0.3, "exploration_final_eps": 0.3, "gradient_steps": 0}
    model = make_model(DQN, LAKE, gamma=0.99, policy_kwargs={"net_arch": []}, **options)
    callback = StateValueCallback(best_model_save_path=tmp_path, log_path=tmp_path)
    best = optimal(LAKE).argmax(1)
    for table, n_steps in (([0] * 16, 1000), (best, 6000), ([3] * 16, 1000)):
        play(model, table)
        model.learn(n_steps, callback, reset_num_timesteps=False)
    history = np.load(tmp_path / "training.npz")
    assert history["greedy"][-1] == 0 < history["start_low"][-1]
    assert greedy_table(DQN.load(tmp_path / "best_model"), range(16)) == best.tolist()
    assert 1000 < callback.best_timestep <= 7000 and callback.best_value > 0.3

    labels = [line.get_label() for line in plot_history(tmp_path, label="dqn").lines]
    assert labels == ["dqn, greedy", "dqn, exploring"]


def test_verbose_says_where_the_numbers_come_from(capsys):
    make_model(A2C, ponds()).learn(200, StateValueCallback(log_freq=200, verbose=1))
    (line,) = capsys.readouterr().out.splitlines()
    assert line.startswith("Timestep 200: return ") and line.endswith(", from 200 training steps.")


def with_warnings(env, n_steps, **options):
    rows = watch_logs(model := make_model(PPO, env, n_steps=250, batch_size=250))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.learn(n_steps, callback := StateValueCallback(log_freq=250, **options))
    return callback, rows, [str(x.message) for x in caught if KEY in str(x.message)]


@pytest.mark.parametrize("change", ["moves", "rewards", "starts"])
def test_a_changed_environment_stops_it(change):
    clock = iter(range(10**6))
    late = {"now": False}

    def rule(state, action, rng):
        late["now"] = next(clock) >= 1250
        after = 0 if late["now"] and change == "moves" else int(rng.integers(3))
        return after, rng.normal(0, 0.1) + (late["now"] and change == "rewards"), rng.random() < 0.3

    env = Rule(rule, 3, first=lambda rng: int(late["now"] and change == "starts"))
    callback, rows, messages = with_warnings(env, 2500)
    assert len(messages) == 1 and "chang" in messages[0]
    assert 1250 <= rows.having(KEY)[-1]["step"] <= 1750 and "state_value/start" in rows[-1]
    assert "drift" in codes(callback.action_values())


def test_an_environment_that_stays_the_same_is_not_taken_to_change():
    alarms = 0
    for seed in range(10):
        ((_, run),) = q_learning("Noisy random MDP", 1, np.random.default_rng(seed))
        for cut in (200, 10_000, 19_800):
            halves = map(EmpiricalMDP.of, (run._steps[:cut], run._steps[cut:]))
            alarms += len(changed_rows(*halves)) > 0
    assert_rate_at_most(alarms, 30, 1e-5)


def test_hidden_state_stops_it():
    def rule(state, action, rng):  # Every third step pays, which the state does not count.
        return (state + 1) % 3, state == 2, state == 2

    env = gym.wrappers.TransformObservation(Rule(rule, 3), lambda _: 0, None)
    _, rows, messages = with_warnings(env, 1000)
    assert len(messages) == 1 and "Markov" in messages[0] and not rows.having(KEY)


def test_a_state_fn_that_hides_what_the_policy_sees_stops_it():
    callback, rows, messages = with_warnings(LAKE, 500, state_fn=lambda s: s // 4)
    assert len(messages) == 1 and "state_fn hides" in messages[0] and not rows.having(KEY)
    with pytest.raises(ValueError, match="state_fn hides"):
        callback.action_values()


@pytest.mark.parametrize(
    ("algorithm", "env", "reason"),
    [(RecurrentPPO, LAKE, "memory"), (SAC, "Pendulum-v1", "discrete")],
)
def test_where_it_cannot_be_had_it_is_left_out_or_refused(algorithm, env, reason, tmp_path):
    model = make_model(algorithm, env)
    rows = watch_logs(model)
    model.learn(32, StateValueCallback(state_fn=lambda x: int(np.sum(x))))
    assert rows.having("state_value/n_states") and not rows.having(KEY)
    for options in ({"greedy": True}, {"best_model_save_path": tmp_path}):
        with pytest.raises(ValueError, match=reason):
            model.learn(32, StateValueCallback(state_fn=lambda x: int(np.sum(x)), **options))


def test_greedy_false_logs_the_rest_alike():
    def rows(greedy):
        found = watch_logs(model := make_model(PPO, ponds()))
        model.learn(256, StateValueCallback(log_freq=20, greedy=greedy))
        return [{k: x for k, x in row.items() if k.startswith("state_value/")} for row in found]

    of_greedy = (KEY, "state_value/episode_")
    assert rows(False) == [
        {k: x for k, x in row.items() if not k.startswith(of_greedy)} for row in rows(None)
    ]


@pytest.mark.parametrize(("gamma", "reason"), [(0.999, "steps ahead"), (1, "terminat")])
def test_it_says_why_no_model_was_saved(gamma, reason, tmp_path):
    endless = Rule(lambda state, action, rng: (1 - state, rng.normal(), False), 2, 2)
    callback = StateValueCallback(gamma, best_model_save_path=tmp_path)
    with pytest.warns(UserWarning, match=f"no model has been saved.*{reason}"):
        make_model(A2C, endless).learn(100, callback)
    assert not list(tmp_path.glob("best_model*"))


def test_a_model_is_not_pooled_as_if_its_environment_did_not_normalise():
    def shifted():
        env = Rule(lambda x, a, rng: (1 - x, (a == x) + rng.normal(0, 0.1), x == 1), 2, 2)
        space = gym.spaces.Box(100, 101, (1,), np.int64)
        return gym.wrappers.TransformObservation(env, lambda x: np.array([100 + x]), space)

    env = VecNormalize(DummyVecEnv([shifted]), norm_reward=False)
    env.obs_rms.mean[:] = 100.5
    network = make_model(PPO, env, policy_kwargs={"net_arch": []}).policy  # It has no statistics.
    with torch.no_grad():  # Action 1 where the normalised observation is positive.
        network.action_net.weight.copy_(torch.tensor([[-1.0], [1.0]]))
    policies = {"ppo": network, "random": "random"}
    found = compare(policies, env, pool=True, gamma=1, n_steps=400, seed=0)
    assert "not_pooled" in codes(found)
    assert_near(found.estimates["ppo"], 2)


@pytest.mark.parametrize("kind", [DummyVecEnv, lambda makers: SubprocVecEnv(makers, "fork")])
def test_it_warns_where_the_rewards_are_scaled_inside_the_environment(kind):
    model = make_model(A2C, kind([lambda: gym.wrappers.NormalizeReward(gym.make(LAKE))]))
    with closing(model.env), pytest.warns(UserWarning, match="NormalizeReward"):
        model.learn(50, callback := StateValueCallback())
    assert "scaled_rewards" in codes(callback.action_values())
    assert "scaled_rewards" in codes(callback.estimate())
