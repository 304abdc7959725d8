"""One estimator watches eight environments."""

import gymnasium as gym

import gym_loop

envs = gym_loop.vector.RecordStateValues(gym.make_vec("FrozenLake-v1", num_envs=8))
envs.action_space.seed(1)
observations, infos = envs.reset(seed=10)
for _ in range(5000):
    observations, *_, infos = envs.step(envs.action_space.sample())

print("states:", observations)
print("values:", infos["state_value"]["value"].round(3))
print(envs.estimate())
