"""Keep the best DQN with no evaluation steps, and draw that beside the truth and `EvalCallback`."""

import numpy as np
import torch
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env

import gym_loop
from gym_loop.plotting import plot_history
from gym_loop.sb3 import StateValueCallback

ENV, FOLDER = "FrozenLake-v1", "dqn"
TIMESTEPS = 60_000
EVERY = TIMESTEPS // 40

torch.set_num_threads(1)  # The fastest setting for a network this small.
model = DQN("MlpPolicy", ENV, learning_rate=1e-3, target_update_interval=500, seed=0)
watch = StateValueCallback(
    log_freq=EVERY, best_by="episode_return", log_path=FOLDER, best_model_save_path=FOLDER
)


class Truth(BaseCallback):
    """For the picture alone: FrozenLake's table gives the exact return."""

    def __init__(self):
        super().__init__()
        self.values = []

    def _on_step(self):
        self.values.append(gym_loop.exact_values(self.model, ENV).episode_return)
        return True


truth = Truth()
theirs = EvalCallback(
    make_vec_env(ENV, seed=1), callback_after_eval=truth, eval_freq=EVERY, log_path="sb3", verbose=0
)
model.learn(TIMESTEPS, callback=[watch, theirs])

saved = gym_loop.exact_values(DQN.load(f"{FOLDER}/best_model"), ENV).episode_return
print(f"The best model, from timestep {watch.best_timestep:,}: {watch.best_mean_reward:.3f}")
print(f"Exactly: {saved:.3f}. The last model: {truth.values[-1]:.3f}")

means = np.mean(theirs.evaluations_results, axis=1)
ax = plot_history(FOLDER, metric="episode_return", label="StateValueCallback, no steps")
ax.plot(theirs.evaluations_timesteps, truth.values, "k--", linewidth=1, label="exactly")
ax.plot(theirs.evaluations_timesteps, means, "x", color="0.45", label="EvalCallback, 5 episodes")
ax.legend(loc="upper center", bbox_to_anchor=(0.5, 1.11), ncols=3, frameon=False)
ax.figure.set_size_inches(8, 4.2)
ax.figure.savefig("training.png", dpi=110)
