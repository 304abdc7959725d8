"""Do DDPG's and TD3's critics overestimate? Draws each one's bias over training on Pendulum."""

import numpy as np
from matplotlib import pyplot
from stable_baselines3 import DDPG, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import NormalActionNoise

import gym_loop
from gym_loop.plotting import plot_calibration
from gym_loop.sb3 import StateValueEvalCallback

ENV = "Pendulum-v1"
TIMESTEPS = 15_000

figure, axes = pyplot.subplot_mosaic(
    [["bias", "bias"], ["DDPG", "TD3"]], figsize=(8, 7), layout="constrained"
)
for algorithm in (DDPG, TD3):
    name = algorithm.__name__
    model = algorithm(
        "MlpPolicy",
        ENV,
        gamma=0.98,
        tau=0.02,
        batch_size=64,
        action_noise=NormalActionNoise(np.zeros(1), np.full(1, 0.1)),
        policy_kwargs={"net_arch": [64, 64]},
        seed=0,
    )
    judge = StateValueEvalCallback(
        make_vec_env(ENV, 20),
        eval_freq=TIMESTEPS // 15,
        n_steps=TIMESTEPS // 3,
        log_path=name,
        verbose=0,
    )
    model.learn(TIMESTEPS, callback=judge)

    history = np.load(f"{name}/evaluations.npz")
    timesteps = history["timesteps"]
    axes["bias"].plot(timesteps, history["critic_bias"], label=name)
    axes["bias"].fill_between(
        timesteps, history["critic_bias_low"], history["critic_bias_high"], alpha=0.25
    )

    result = gym_loop.evaluate_critic(model, ENV, n_envs=20, n_steps=TIMESTEPS, seed=0)
    print(name, result, f"Episode return: {judge.last_result.episode_return}\n", sep="\n")
    plot_calibration(result, ax=axes[name]).set_title(f"{name}, at the end")

axes["bias"].axhline(0, color="gray", linestyle="--")
axes["bias"].set(xlabel="Timestep", ylabel="Critic minus truth")
axes["bias"].legend()
figure.savefig("overestimation.png")
