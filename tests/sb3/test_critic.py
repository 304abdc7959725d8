import gymnasium as gym
import numpy as np
import pytest
import torch
from sb3_contrib import QRDQN, MaskablePPO, RecurrentPPO
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from gym_loop import evaluate, evaluate_actions, evaluate_critic, exact_values
from gym_loop.plotting import plot_values
from gym_loop.sb3 import StateValueCallback, StateValueEvalCallback, check_critic
from testbed.envs import LAKE
from tests.sb3.support import boxed_pond, make_model, pond, watch_logs
from tests.support import CHAIN_VALUES, SURE, Chain


def with_critic(values, env):
    """A PPO model that does not learn, and whose critic is the given table."""
    model = make_model(PPO, env, gamma=0.5, learning_rate=0, policy_kwargs={"net_arch": []})
    model.policy.value_net.weight.data[0] = torch.tensor(values)
    return model


def test_it_finds_the_state_where_the_critic_is_wrong():
    model = with_critic([1.75, 0.9, 1, 0], Chain())
    rows = watch_logs(model)
    model.learn(96, callback := StateValueCallback(log_freq=96))
    check = check_critic(model, callback.estimate())
    assert check.errors == pytest.approx({0: 0, 1: -0.6, 2: 0}) and check.worst == 1
    assert (check.bias, check.rmse) == pytest.approx((-0.2, 0.6 / np.sqrt(3)))
    assert [rows[-1][f"state_value/critic_{x}"] for x in ("bias", "rmse")] == [
        check.bias,
        check.rmse,
    ]
    drawn = plot_values(callback.estimate(), critic=check).lines[-1]
    assert drawn.get_ydata() == pytest.approx([1.75, 0.9, 1])
    assert str(check).splitlines()[3].split()[0] == "1"


def test_the_figures_agree_with_those_from_exact_values():
    model = make_model(PPO, LAKE).learn(512)
    result = evaluate(model, LAKE, deterministic=False, confidence=1 - (1 - SURE) / 11, seed=0)
    truth, states = exact_values(model, LAKE, deterministic=False), list(result)
    critic = model.policy.predict_values(torch.tensor(states)).detach().numpy().ravel()
    errors = critic - truth.to_array(16)[states]
    weights, widths = np.transpose([(e.count, e.half_width) for e in result.values()])
    slack = np.sqrt(np.average(widths**2, weights=weights))
    rmse, check = np.sqrt(np.average(errors**2, weights=weights)), check_critic(model, result)
    assert abs(check.bias - np.average(errors, weights=weights)) <= slack
    assert abs(check.rmse - rmse) <= slack < rmse / 2


def test_the_estimates_own_noise_is_taken_out():
    model = with_critic([0.0] * 16, LAKE)
    result = evaluate("random", LAKE, gamma=0.5, n_steps=20_000, seed=0)
    values, stderrs, counts = (result.columns()[key] for key in ("value", "stderr", "count"))
    expected = np.average(values**2 - stderrs**2, weights=counts)
    assert check_critic(model, result).rmse ** 2 == pytest.approx(expected)


def test_it_is_in_reward_units_under_vec_normalize():
    env = VecNormalize(DummyVecEnv([Chain]), norm_obs=False, training=False)
    env.ret_rms.var = np.array(16.0)
    model = with_critic([1.75 / 4, 1.5 / 4, 1 / 4, 0], env)
    assert check_critic(model, evaluate(model, Chain(), n_steps=9)).values == pytest.approx(
        CHAIN_VALUES
    )


def test_a_critic_is_read_in_the_units_that_it_learnt_by_every_road():
    env = VecNormalize(DummyVecEnv([Chain]), norm_obs=False)
    env.ret_rms.var, env.ret_rms.count = np.array(16.0), 99
    model = with_critic([2.75 / 4, 2.5 / 4, 2 / 4, 0], env)
    values = evaluate(model, Chain(), n_steps=9)
    assert check_critic(model, values).bias == pytest.approx(1)
    assert evaluate_critic(model, Chain(), n_steps=9).bias.value == pytest.approx(1)
    env.training = env.norm_reward = False  # As SB3's guide says to, before an evaluation.
    for read, against in ((check_critic, values), (evaluate_critic, Chain())):
        with pytest.raises(ValueError, match="units of 4 or of 1"):
            read(model, against)
    rows = watch_logs(model)
    model.learn(32, [StateValueCallback(), StateValueEvalCallback(Chain, eval_freq=32, n_steps=9)])
    assert rows.having("eval_value/start") and "critic_bias" not in str(rows)


def test_it_is_in_the_units_of_the_result_under_normalize_reward():
    env = gym.wrappers.NormalizeReward(Chain())
    env.return_rms.var, env.return_rms.count, env.update_running_mean = np.array(16.0), 99, False
    model = with_critic([2.75 / 4, 2.5 / 4, 2 / 4, 0], env)
    with pytest.warns(UserWarning, match="NormalizeReward"):
        model.learn(96, callback := StateValueCallback())
    assert check_critic(model, callback.estimate()).bias == pytest.approx(1 / 4)
    assert check_critic(model, evaluate(model, env, n_steps=9)).bias == pytest.approx(1)
    assert evaluate_critic(model, env, n_steps=9).bias.value == pytest.approx(1)


def test_it_normalises_observations():
    model = make_model(PPO, env := VecNormalize(DummyVecEnv([boxed_pond]), norm_reward=False))
    check = check_critic(model.learn(64), evaluate(model, boxed_pond(), n_steps=99))
    tensor, _ = model.policy.obs_to_tensor(env.normalize_obs(np.zeros(2)))
    assert check.values[0, 0] == pytest.approx(model.policy.predict_values(tensor).item(), abs=1e-6)


@pytest.mark.parametrize("algorithm", [DQN, QRDQN])
def test_a_q_network_is_read_for_the_policy_measured(algorithm):
    rows = watch_logs(model := make_model(algorithm, Chain(), exploration_final_eps=0.4))
    model.learn(100, callback := StateValueCallback(log_freq=100))
    network = model.q_net if algorithm is DQN else lambda x: model.quantile_net(x).mean(dim=1)
    q, result = network(torch.arange(3)).detach().numpy(), callback.estimate()
    for deterministic, expected in ((True, q.max(1)), (False, 0.6 * q.max(1) + 0.4 * q.mean(1))):
        check = check_critic(model, result, deterministic=deterministic)
        assert list(check.values.values()) == pytest.approx(expected, abs=1e-6)
    # One gradient step, of at most the learning rate a weight, follows the last record.
    logged = rows.having("state_value/critic_bias")[-1]["state_value/critic_bias"]
    assert abs(logged - check.bias) < abs(logged - check_critic(model, result).bias)


@pytest.mark.parametrize(
    ("algorithm", "options", "reason"),
    [
        (RecurrentPPO, {}, "recurrent"),
        (PPO, {"state_fn": int}, "state_fn"),
        (PPO, {"gamma": 1}, "gamma=1"),
    ],
)
def test_where_it_makes_no_sense_it_says_why(algorithm, options, reason):
    model = make_model(algorithm, Chain())
    with pytest.raises(ValueError, match=reason):
        check_critic(model, evaluate(model, Chain(), n_steps=9, **options))


@pytest.mark.parametrize("algorithm", [DQN, MaskablePPO])
def test_a_models_actions(algorithm):
    model = make_model(algorithm, pond())
    result = evaluate_actions(model, pond, explore=1, n_steps=3000, seed=0)
    assert {action for _, action in result} == {0, 1, 2} or algorithm is DQN
    logged = evaluate("random", pond, n_steps=999).trajectory.action_values(0.9, model)
    assert ("no action masks" in str(logged.notes)) == (algorithm is MaskablePPO)
    assert evaluate(result.improved, pond, n_steps=9).gamma == 0.9
    if algorithm is DQN:
        q = model.q_net(torch.arange(6)).detach().numpy()
        found = check_critic(model, logged).values
        assert len(found) == 16 and found == pytest.approx({key: q[key] for key in found})
