"""Small environments, the ids of Gymnasium's, and optimal policies for those."""

import functools
import math

import gymnasium as gym
import numpy as np

RIVER = "gym_loop/RiverSwim-v0"
RIGHT = [1] * 6
LAKE = "FrozenLake-v1"
TAXI = "Taxi-v4" if "Taxi-v4" in gym.registry else "Taxi-v3"
CLIFF = "CliffWalking-v1" if "CliffWalking-v1" in gym.registry else "CliffWalking-v0"


class Bandit(gym.Env):
    """Episodes of one step, in which action a succeeds with probability ``rates[a]``."""

    def __init__(self, rates):
        self.rates = rates
        self.observation_space = gym.spaces.Discrete(1)
        self.action_space = gym.spaces.Discrete(len(rates))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        won = bool(self.np_random.random() < self.rates[action])
        return 0, float(won), True, False, {"is_success": won}


class Rule(gym.Env):
    """``rule(state, action, rng)`` gives the next state, the reward, and whether it terminates."""

    def __init__(self, rule, states=4, actions=2, first=lambda rng: 0, info=lambda reward: {}):
        self.rule, self.first, self.info = rule, first, info
        self.observation_space, self.action_space = (
            gym.spaces.Discrete(x) if isinstance(x, int) else x for x in (states, actions)
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.first(self.np_random)
        return self.state, {}

    def step(self, action):
        self.state, reward, terminated = self.rule(self.state, int(action), self.np_random)
        return self.state, float(reward), bool(terminated), False, self.info(reward)


class Spy(gym.Wrapper):
    """Keeps the transitions that pass through it."""

    def __init__(self, env):
        super().__init__(env)
        self.events = []

    def reset(self, **options):
        observation, info = self.env.reset(**options)
        self.last = np.asarray(observation).tolist()
        self.events.append(())
        return observation, info

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        before, self.last = self.last, np.asarray(observation).tolist()
        self.events.append((before, reward, self.last, terminated, truncated))
        return observation, reward, terminated, truncated, info


def dense_model(env_id):
    """P(s, a, s') without the terminations, and r(s, a), straight from the table."""
    env = gym.make(env_id).unwrapped
    n, m = env.observation_space.n, env.action_space.n
    p, r = np.zeros((n, m, n)), np.zeros((n, m))
    for s, a in np.ndindex(n, m):
        for probability, next_state, reward, terminated in env.P[s][a]:
            p[s, a, next_state] += probability * (not terminated)
            r[s, a] += probability * reward
    return p, r


@functools.cache
def optimal(env_id, epsilon=0.0):
    """The ε-greedy table of the policy that value iteration finds at gamma 0.99."""
    p, r = dense_model(env_id)
    v, change = np.zeros(len(r)), math.inf
    while change > 1e-12:
        q = r + 0.99 * (p.reshape(-1, len(r)) @ v).reshape(r.shape)
        change, v = np.abs(q.max(1) - v).max(), q.max(1)
    return np.eye(r.shape[1])[q.round(9).argmax(1)] * (1 - epsilon) + epsilon / r.shape[1]


class Dive(gym.Env):
    """Each step goes one deeper and costs 1, down to 4. ``info["depth"]`` says how deep it is.

    The dive goes on with the probability 0.8 after action 1, and 0.3 after action 0.
    """

    GOES_ON = 0.3, 0.8

    def __init__(self):
        self.observation_space, self.action_space = gym.spaces.Discrete(5), gym.spaces.Discrete(2)

    @classmethod
    def mean_depth(cls, action):
        return sum(cls.GOES_ON[action] ** n for n in range(4))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.depth = 0
        return 0, {"depth": 0}

    def step(self, action):
        self.depth += 1
        is_over = self.depth == 4 or self.np_random.random() >= self.GOES_ON[action]
        return self.depth, -1.0, bool(is_over), False, {"depth": self.depth}
