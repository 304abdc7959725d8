"""`evaluate_critic` recovers an error that was planted in a real model of each algorithm."""

import math
from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
import torch
from sb3_contrib import ARS, QRDQN, TQC, TRPO, CrossQ, MaskablePPO, RecurrentPPO
from scipy import stats
from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack, VecNormalize

from gym_loop import evaluate_critic
from gym_loop.sb3 import StateValueEvalCallback, load_policy
from testbed.critics import Linear
from tests.sb3.support import make_model, watch_logs
from tests.support import CHAIN_VALUES, SURE, Chain, assert_covers, codes

GAMMA, ALPHA, STD = 0.9, 0.5, 0.6
# The entropy of tanh(N(0, STD²)), by quadrature.
ENTROPY = stats.norm(0, STD).entropy() + stats.norm(0, STD).expect(
    lambda x: -2 * np.log(np.cosh(x)), lb=-9, ub=9
)
LINEAR = {"policy_kwargs": {"net_arch": []}, "learning_rate": 0}


class Coin(gym.Env):
    """It shows a fresh random number x at each step, and pays 1 + x + the action.

    So Q(x, a) = 1 + x + a + γ·(1 + the mean action)/(1 − γ), which a linear network can hold.
    """

    observation_space = gym.spaces.Box(-1, 1, (1,), np.float32)

    def __init__(self, continuous=False):
        self.action_space = gym.spaces.Box(-2, 2, (1,)) if continuous else gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return self.draw(), {}

    def draw(self):
        self.x = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.x

    def step(self, action):
        reward, self.age = 1 + self.x.item() + np.asarray(action).item(), self.age + 1
        return self.draw(), reward, False, self.age == 10, {}


def plant(layer, weights, bias):
    layer.weight.data[:], layer.bias.data[:] = torch.tensor(weights), torch.tensor(bias)


def later(mean_reward):
    return GAMMA * mean_reward / (1 - GAMMA)


def planted(algorithm, error, env=None, **options):
    """A model whose critic is exact but for ``error``. Networks that must not be read are off."""
    continuous = algorithm in (DDPG, TD3, SAC, TQC)
    options |= {"buffer_size": 100} if continuous else {}
    model = make_model(algorithm, env or Coin(continuous), **LINEAR, **options)
    network = model.policy
    if algorithm in (DQN, QRDQN):  # Greedy is the action 1.
        q = 1 + later(2) + error + np.array([0.0, 1.0])
        if algorithm is QRDQN:
            q = (q + np.linspace(-4, 4, model.n_quantiles)[:, None]).ravel()
        plant(
            network.q_net.q_net[0] if algorithm is DQN else network.quantile_net.quantile_net[0],
            1.0,
            q,
        )
        model.exploration_rate = 0.5
    elif algorithm in (DDPG, TD3):  # The action is 1, which the critic is given as 0.5.
        plant(network.actor.mu[0], 0.0, math.atanh(0.5))
        for q, off in zip(network.critic.q_networks, (0, -50), strict=False):
            plant(q[0], [1.0, 2.0], 1 + later(2) + error + off)
    elif continuous:
        plant(network.actor.mu, 0.0, 0.0)
        plant(network.actor.log_std, 0.0, math.log(STD))
        offs = (50, 0) if algorithm is SAC else (np.linspace(-9, 1, 25), 4)
        for q, off in zip(network.critic.q_networks, offs, strict=True):
            plant(q[0], [1.0, 2.0], 1 + later(1 + ALPHA * ENTROPY) + error + off)
    else:  # It takes the action 1 with probability 3/4.
        plant(network.action_net, 0.0, [0, math.log(3)])
        plant(network.value_net, 1.0, 1.75 + later(1.75) + error)
    return model


def measured(model, env=None, **options):
    continuous = isinstance(model.action_space, gym.spaces.Box)
    options = {"n_steps": 4000, "confidence": SURE, "seed": 0, "n_envs": 1 if env else 20} | options
    return evaluate_critic(model, env or (lambda: Coin(continuous)), **options)


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [
        *[(x, {}) for x in (PPO, A2C, TRPO, MaskablePPO, DQN, QRDQN, DDPG, TD3)],
        *[(x, {"ent_coef": y}) for x in (SAC, TQC) for y in (ALPHA, f"auto_{ALPHA}")],
    ],
)
def test_a_planted_error_is_recovered(algorithm, options):
    found = measured(planted(algorithm, 3, **options), n_steps=8000)
    for estimate in (found.bias, found.start_bias):
        assert_covers(estimate, 3)
        assert estimate.half_width < 1.2  # The entropy bonus is 2.7, and the policies' gap 2.5.
    bins = found.columns()
    assert ((bins["low"] <= bins["predicted"] - 3) & (bins["predicted"] - 3 <= bins["high"])).all()
    assert not any(note.doubts or note.code == "other_policy" for note in found.notes)


@pytest.mark.parametrize(("algorithm", "gap"), [(PPO, -2.5), (DQN, later(0.25))])
def test_the_other_policy_adds_the_gap_and_says_so(algorithm, gap):
    found = measured(planted(algorithm, 0), deterministic=algorithm is PPO, n_steps=20_000)
    assert_covers(found.bias, gap)
    assert "other_policy" in codes(found)


def normalized(scale, **options):
    env = VecNormalize(DummyVecEnv([Coin] * 20), epsilon=0, **options)
    env.obs_rms.var[:], env.ret_rms.var, env.ret_rms.count = 1 / scale**2, np.array(scale**2), 99
    return env


def test_the_units_under_vec_normalize(tmp_path):
    model = planted(PPO, 0, normalized(4.0))
    plant(model.policy.value_net, 1 / 16, (1.75 + later(1.75) + 3) / 4)
    model._last_original_obs = np.zeros((20, 1), np.float32)  # As after training.
    model.save(tmp_path / "model")
    loaded = PPO.load(tmp_path / "model")
    model.env.save(tmp_path / "statistics.pkl")
    whole = load_policy(tmp_path / "model.zip", vec_normalize=tmp_path / "statistics.pkl")
    for pair in ((model, None), (model, model.env), (loaded, normalized(4.0)), (whole, None)):
        found = measured(*pair)
        assert_covers(found.bias, 3)
        assert np.ptp(found.columns()["predicted"]) == pytest.approx(1.8, abs=0.1)
        assert "critic_units" not in codes(found)
    with pytest.raises(ValueError, match="not in its file"):
        measured(loaded)
    with pytest.raises(ValueError, match="units of 4 or of 1"):
        measured(loaded, normalized(4.0, norm_reward=False, training=False))
    assert "clips" in str(measured(loaded, normalized(4.0, clip_reward=0.5), n_steps=400).notes)
    unscaled = normalized(1.0, norm_reward=False)
    unscaled.ret_rms.var = np.array(16.0)
    assert_covers(measured(planted(PPO, 3, unscaled), unscaled).bias, 3)


def scaled_coin():
    env = gym.wrappers.NormalizeReward(Coin())
    env.return_rms.var, env.return_rms.count = np.array(16.0), 99
    return env


@pytest.mark.parametrize("kind", [DummyVecEnv, lambda makers: SubprocVecEnv(makers, "fork")])
def test_the_units_under_gymnasiums_normalize_reward(kind, tmp_path):
    with closing(kind([scaled_coin])) as env:
        model = planted(PPO, 0, env)
        plant(model.policy.value_net, 1 / 4, (1.75 + later(1.75) + 3) / 4)
        model.save(tmp_path / "model")
        loaded = PPO.load(tmp_path / "model")
        for pair in ((model, None), (model, env), (loaded, scaled_coin)):
            found = measured(*pair, n_steps=1500).bias
            assert_covers(found, 3)
            assert found.half_width < 5  # Unscaled, the bias would be -12.
    with pytest.raises(ValueError, match="NormalizeReward has seen nothing"):
        measured(loaded, gym.wrappers.NormalizeReward(Coin()))


def test_the_entropy_bonus_is_scaled_back_too():
    env = VecNormalize(DummyVecEnv([lambda: Coin(True)]), norm_obs=False, epsilon=0)
    env.ret_rms.var = np.array(16.0)
    model = planted(SAC, 3, env, ent_coef=ALPHA / 4)
    for weights in model.critic.parameters():
        weights.data /= 4
    assert_covers(measured(model).bias, 3)


def test_a_vec_envs_last_observation_is_read_as_the_policy_sees_it():
    system = Linear(GAMMA, noise=0)
    envs = DummyVecEnv([lambda: gym.wrappers.TimeLimit(Linear(GAMMA, noise=0), 3)] * 2)
    found = evaluate_critic(
        lambda x: system.policy(x[1:]),
        VecFrameStack(envs, 2),
        critic=lambda x: system.values(x[:, 1:]),
        gamma=GAMMA,
        n_steps=100,
    )
    assert found.n_steps == 100 and abs(found.bias.value) < 1e-5  # SB3's rewards are float32.


def test_a_torch_network_is_a_critic():
    class Agent(torch.nn.Linear):
        def get_value(self, x):
            return self(x)

    plant(agent := Agent(1, 1), 1.0, 1.75 + later(1.75) + 3)
    for critic in (agent, agent.get_value):
        assert_covers(measured(planted(PPO, 0), critic=critic).bias, 3)


@pytest.mark.parametrize(("algorithm", "options"), [(SAC, {"use_sde": True}), (CrossQ, {})])
def test_other_soft_critics(algorithm, options):
    """Shifting every Q-network shifts the bias by as much."""
    model = make_model(algorithm, Coin(True), buffer_size=100, **options)
    before = measured(model, n_steps=400).bias.value
    for q in model.critic.q_networks:
        q[-1].bias.data += 3
    assert measured(model, n_steps=400).bias.value - before == pytest.approx(3, abs=1e-4)


def test_what_it_cannot_read_it_refuses_by_name():
    for model, options, reason in (
        (make_model(RecurrentPPO, Coin()), {}, "RecurrentPPO is recurrent"),
        (ARS("LinearPolicy", Coin()), {}, "ARS has no critic"),
        (planted(SAC, 0).policy, {}, "SACPolicy lacks the entropy"),
        (planted(PPO, 0), {"gamma": 0.5}, "gamma=0.9, not at gamma=0.5"),
    ):
        with pytest.raises(ValueError, match=reason):
            measured(model, **options)


def test_a_critic_that_has_diverged():
    found = measured(planted(TD3, math.nan), n_steps=100)
    assert math.isnan(found.bias.value) and codes(found) == ["critic_incomplete"]


@pytest.mark.parametrize("options", [{}, {"state_fn": lambda x: int(x[0] > 0)}, {"precision": 9}])
def test_the_callback_logs_the_bias_and_prints_a_line_for_each_evaluation(options, capsys):
    rows = watch_logs(model := planted(TD3, 3))
    envs = DummyVecEnv([lambda: Coin(True)] * 20)
    model.learn(2, StateValueEvalCallback(envs, eval_freq=1, n_steps=4000, **options))
    for row in rows:
        low, bias, high = (row[f"eval_value/critic_bias{x}"] for x in ("_low", "", "_high"))
        assert abs(bias - 3) < high - low < 1.2  # Twice the half-width at 95% is 3.9 errors.
    assert len(rows) == len(capsys.readouterr().out.splitlines()) == 2


@pytest.mark.parametrize("in_dict", [False, True])
def test_images_as_they_come_and_as_sb3_transposes_them(in_dict):
    space = gym.spaces.Box(0, 255, (36, 36, 3), np.uint8)

    def show(at):
        image = np.full(space.shape, 60 * at, np.uint8)
        return {"image": image} if in_dict else image

    def env():
        return Chain(gym.spaces.Dict(image=space) if in_dict else space, show)

    model = make_model(PPO, env(), "MultiInputPolicy" if in_dict else "CnnPolicy", gamma=0.5)
    first = model.policy.predict_values(model.policy.obs_to_tensor(show(0))[0]).item()
    for source in (env(), model.env):
        found = measured(model, source, n_steps=30)
        assert found.start_bias.value == pytest.approx(first - CHAIN_VALUES[0], abs=1e-5)


def test_the_callback_leaves_a_soft_learner_alone():
    def weights(*callbacks):
        model = make_model(SAC, Coin(True), buffer_size=100, learning_starts=2, batch_size=2)
        return model.learn(8, list(callbacks)).policy.parameters_to_vector()

    judge = StateValueEvalCallback(Coin(True), eval_freq=4, n_steps=30, verbose=0)
    assert (weights(judge) == weights()).all()
