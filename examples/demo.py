"""The three uses on FrozenLake: wrap an environment, watch training, and evaluate a policy."""

import gymnasium as gym
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

import gym_loop
from gym_loop.sb3 import EvalCallback, StateValueCallback, evaluate_policy

ENV = "FrozenLake-v1"
TIMESTEPS = 160_000

torch.set_num_threads(1)  # The fastest setting for a network this small.

print("Wrapped. The value of random play, from `info`:")
env = gym_loop.RecordStateValues(gym.make(ENV))
env.action_space.seed(1)
env.reset(seed=0)
for _ in range(50_000):
    _, _, terminated, truncated, _ = env.step(env.action_space.sample())
    if terminated or truncated:
        _, info = env.reset()
print(
    f"{info['state_value']['value']:.4f}, exactly {gym_loop.exact_values('random', ENV).start:.4f}"
)

print("\nTraining until the return is surely 0.6 or more. Two callbacks evaluate it in turn:")
print("SB3's EvalCallback, by a change of import; and one that needs only the training steps.")
envs = make_vec_env(ENV, n_envs=16, seed=0)
model = PPO("MlpPolicy", envs, n_steps=128, batch_size=256, learning_rate=1e-3, seed=0)
swapped = EvalCallback(make_vec_env(ENV, seed=1), eval_freq=TIMESTEPS // 16 // envs.num_envs)
watch = StateValueCallback(log_freq=TIMESTEPS // 16, reward_threshold=0.6, verbose=1)
model.learn(TIMESTEPS, callback=[swapped, watch])
exact = gym_loop.exact_values(model, ENV)
mean, _ = evaluate_policy(model, make_vec_env(ENV, seed=2), n_eval_episodes=1000)
print(f"evaluate_policy gives {mean:.3f}, and the exact return is {exact.episode_return:.3f}")

print("\nThe trained policy, from one trajectory, beside the exact values:")
result = gym_loop.evaluate(model, ENV, n_steps=200_000, seed=0)

print(f"{'state':>5} {'estimate':>9} {'95% interval':>17} {'exact':>7} {'visits':>8}")
for state, estimate in result.items():
    interval = f"[{estimate.low:.3f}, {estimate.high:.3f}]"
    print(f"{state:5} {estimate:9.3f} {interval:>17} {exact[state]:7.3f} {estimate.count:8,}")
print(f"\nStart value: {result.start}, exactly {exact.start:.3f}")
print(f"Share of episodes won within the time limit: {result.episode_return}")
for note in result.notes:
    print("Note:", note)

print("\nWhere it goes wrong:")
actions = gym_loop.evaluate_actions(model, ENV, n_steps=400_000, explore=0.4, seed=1)
print(actions)
if actions.mistakes:
    improved = gym_loop.evaluate(actions.improved, ENV, n_steps=200_000, seed=2)
    truth = gym_loop.exact_values(actions.improved, ENV).start
    print(f"\nThe improved policy, measured afresh: {improved.start}, exactly {truth:.3f}")
