"""Wrap an environment, act in it as usual, and read the values from `info`."""

import gymnasium as gym

import gym_loop

env = gym_loop.RecordStateValues(gym.make("gym_loop/RiverSwim-v0"), gamma=0.9)
observation, info = env.reset(seed=0)
for step in range(1, 50_001):
    observation, reward, terminated, truncated, info = env.step(1)  # Always swim upstream.
    if terminated or truncated:
        observation, info = env.reset()
    if step % 10_000 == 0:
        print(f"step {step}, state {observation}: {info['state_value']}")

print(env.estimate())
