"""Tasks with float observations whose values are known in closed form, to measure critics on."""

import gymnasium as gym
import numpy as np


class Linear(gym.Env):
    """x' = 0.9·x + a + noise, which pays −x². `policy` makes that x' = ``rate``·x + noise."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,), np.float64)
    action_space = gym.spaces.Box(-np.inf, np.inf, (1,), np.float64)

    def __init__(self, gamma, rate=0.8, noise=0.5, start=(0.0, 2.0)):
        self.gamma, self.rate, self.noise, self.start = gamma, rate, noise, start

    def policy(self, x):
        return (self.rate - 0.9) * x

    def values(self, x):
        """−(p·x² + c), with p = 1 + γ·rate²·p and c = γ·(p·noise² + c)."""
        p = 1 / (1 - self.gamma * self.rate**2)
        return -p * (x[:, 0] ** 2 + self.gamma * self.noise**2 / (1 - self.gamma))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.normal(*self.start)
        return np.array([self.x]), {}

    def step(self, action):
        reward = -(self.x**2)
        self.x = 0.9 * self.x + float(action[0]) + self.noise * self.np_random.standard_normal()
        return np.array([self.x]), reward, False, False, {}


class OneHot(gym.ObservationWrapper):
    """A tabular task, shown as floats."""

    def __init__(self, env):
        super().__init__(env)
        self.rows = np.eye(env.observation_space.n, dtype=np.float32)
        self.observation_space = gym.spaces.Box(0, 1, (len(self.rows),), np.float32)

    def observation(self, state):
        return self.rows[state]


class Visits(gym.Wrapper):
    """Keeps the observation that each step was taken from, and whether it began an episode."""

    def __init__(self, env):
        super().__init__(env)
        self.observations, self.begins = [], []

    def reset(self, **options):
        observation, info = self.env.reset(**options)
        self.now = observation, True
        return observation, info

    def step(self, action):
        self.observations.append(self.now[0])
        self.begins.append(self.now[1])
        observation, *rest = self.env.step(action)
        self.now = observation, False
        return observation, *rest

    def truth(self, critic, values, counts):
        """The mean error over all visits, over the starts, and in bins of ``counts`` visits."""
        seen = np.array(self.observations)
        errors = critic(seen) - values(seen)
        bins = np.split(errors[np.argsort(critic(seen))], np.cumsum(counts)[:-1])
        return errors.mean(), errors[self.begins].mean(), np.array([x.mean() for x in bins])
