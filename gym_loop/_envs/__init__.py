"""Two environments that never end an episode. Importing this package registers them."""

import gymnasium as gym

gym.register("gym_loop/RiverSwim-v0", "gym_loop._envs.river_swim:RiverSwim")
gym.register("gym_loop/Queue-v0", "gym_loop._envs.queue:Queue")
