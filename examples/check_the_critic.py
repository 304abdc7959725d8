"""Find the states where a DQN is wrong about its own policy."""

from stable_baselines3 import DQN

import gym_loop
from gym_loop.sb3 import check_critic

TIMESTEPS = 40_000

model = DQN("MlpPolicy", "FrozenLake-v1", learning_rate=1e-3, target_update_interval=250, seed=0)
model.learn(TIMESTEPS)

result = gym_loop.evaluate(model, "FrozenLake-v1", seed=0)
print(check_critic(model, result))
