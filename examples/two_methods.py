"""From five seeds of two training methods to a table and a figure for a paper."""

import matplotlib.pyplot as plt
import pandas as pd
from stable_baselines3 import A2C, PPO
from stable_baselines3.common.env_util import make_vec_env

import gym_loop
from gym_loop.plotting import plot_comparison, plot_history
from gym_loop.sb3 import EvalCallback

ENV, N_ENVS, N_SEEDS = "FrozenLake-v1", 8, 5
TIMESTEPS = 80_000
METHODS = {"PPO": (PPO, {"n_steps": 125, "batch_size": 250}), "A2C": (A2C, {})}
# FrozenLake does not say whether an episode succeeded, so we do: the goal pays 1.
METRICS = {"success_rate": lambda info: info["episode"]["r"] > 0}

runs = {name: [f"runs/{name}/{seed}" for seed in range(N_SEEDS)] for name in METHODS}
for name, (algorithm, options) in METHODS.items():
    for seed, folder in enumerate(runs[name]):
        model = algorithm("MlpPolicy", make_vec_env(ENV, N_ENVS), seed=seed, **options)
        callback = EvalCallback(
            make_vec_env(ENV, seed=100 + seed),
            n_eval_episodes=200,
            eval_freq=TIMESTEPS // N_ENVS // 20,
            log_path=folder,
            best_model_save_path=folder,
            metrics=METRICS,
            verbose=0,
        )
        model.learn(TIMESTEPS, callback=callback)

# Each seed's best model plays new episodes, since those that chose it would flatter it.
methods = {name: gym_loop.Seeds(folders) for name, folders in runs.items()}
result = gym_loop.compare(methods, ENV, by="success_rate", metrics=METRICS, n_episodes=1000, seed=0)
table = pd.DataFrame(result.columns())[["policy", "value", "low", "high"]]
print(table.round(2).to_string(index=False))
print("PPO minus A2C:", result.difference("PPO", "A2C"))

figure, (left, right) = plt.subplots(1, 2, figsize=(11, 3.6), layout="constrained")
left.set_title("During training")
for name, folders in runs.items():
    plot_history(folders, ax=left, label=name, metric="success_rate")
right.set_title("The best model of each seed")
plot_comparison(result, ax=right)
figure.savefig("two_methods.png", dpi=120)
