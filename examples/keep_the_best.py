"""Evaluate during training, keep the best model, and plot the history."""

from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

from gym_loop.plotting import plot_history
from gym_loop.sb3 import StateValueEvalCallback

ENV, FOLDER = "FrozenLake-v1", "runs/keep_the_best"
TIMESTEPS = 100_000

callback = StateValueEvalCallback(ENV, eval_freq=500, log_path=FOLDER, best_model_save_path=FOLDER)
model = PPO("MlpPolicy", make_vec_env(ENV, 16), n_steps=128, batch_size=256, seed=0)
model.learn(TIMESTEPS, callback=callback)

plot_history(FOLDER).figure.savefig(f"{FOLDER}/history.png")
print(f"The best start value was {callback.best_value:.3f}. See {FOLDER}.")
