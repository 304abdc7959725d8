"""Tasks that are given by a table of outcomes, as Gymnasium's toy-text environments are."""

import itertools

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from scipy import sparse, stats


class TableEnv(gym.Env):
    """``P[state][action]`` lists (probability, next state, reward, terminated). It starts in 0.

    Normal ``noise`` is added to each reward.
    """

    def __init__(self, table, noise=0.0):
        self.P, self.noise = table, noise
        self.initial_state_distrib = np.arange(len(table)) == 0
        self.observation_space = spaces.Discrete(len(table))
        self.action_space = spaces.Discrete(len(table[0]))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = 0
        return 0, {}

    def step(self, action):
        draw = self.np_random.random()
        for probability, *outcome in self.P[self.state][action]:  # noqa: B007
            if (draw := draw - probability) < 0:
                break
        self.state, reward, terminated = int(outcome[0]), outcome[1], bool(outcome[2])
        if self.noise:
            reward += self.np_random.normal(0, self.noise)
        return self.state, float(reward), terminated, False, {}


def exact_return(env, actions):
    """The mean return of an action for each state, within the environment's time limit."""
    core = env.unwrapped
    rows = [(s, *outcome) for s, action in enumerate(actions) for outcome in core.P[s][action]]
    state, probability, after, reward, terminated = np.array(rows, dtype=float).T
    state, n = state.astype(int), len(actions)
    moves = sparse.csr_matrix((probability * (1 - terminated), (state, after.astype(int))), (n, n))
    rewards, values = np.bincount(state, probability * reward, n), np.zeros(n)
    for _ in range(env.get_wrapper_attr("_max_episode_steps")):
        values = rewards + moves @ values
    return float(np.asarray(core.initial_state_distrib, dtype=float) @ values)


def _machine(wear, action):
    """One machine's (probability, wear, reward). It is run (0), serviced (1) or replaced (2)."""
    broken = 5
    if action == 2:
        return [(1, 0, -1.5)]
    if action == 1:
        return [(1, broken if wear == broken else max(wear - 1, 0), -0.3)]
    output, crash = 1 - wear / 5, (wear + 1) / 50
    if wear == broken:
        return [(1, broken, output)]
    return [
        (0.7, wear, output),
        (0.3 - 0.3 * crash, wear + 1, output),
        (0.3 * crash, 5, output - 5),
    ]


def workshop():
    """Two machines that wear out over 50 days. To work on both in one day saves 0.2.

    A policy that explores replaces them often, and so seldom sees where the greedy one stays.
    """
    table = [
        [
            [
                (p * q, 6 * x + y, r + u + 0.2 * all(actions), False)
                for (p, x, r), (q, y, u) in itertools.product(*map(_machine, wears, actions))
            ]
            for actions in np.ndindex(3, 3)
        ]
        for wears in np.ndindex(6, 6)
    ]
    return gym.wrappers.TimeLimit(TableEnv(table), 50)


class AsPairs(gym.Wrapper):
    """The `workshop` with a number for each machine, in its observations and in its actions."""

    observation_space, action_space = spaces.MultiDiscrete([6, 6]), spaces.MultiDiscrete([3, 3])

    def reset(self, **options):
        state, info = self.env.reset(**options)
        return np.array(divmod(state, 6)), info

    def step(self, action):
        state, *rest = self.env.step(3 * action[0] + action[1])
        return np.array(divmod(state, 6)), *rest


def reservoir():
    """Forty weeks of a dam. The state is its level and the season, and the action is the release.

    Power earns the square root of the water released, and a flood costs 3 for each unit spilt.
    """
    n_levels, inflows = 12, np.arange(8)

    def outcomes(level, is_wet, release):
        released = min(release, level)
        rain = stats.binom.pmf(inflows, 7, 0.45 if is_wet else 0.12)
        for inflow, changes in itertools.product(inflows.tolist(), (False, True)):
            water = level - released + inflow
            spilt = max(water - n_levels + 1, 0)
            after = 2 * (water - spilt) + (is_wet != changes)
            yield (
                rain[inflow] * (0.15 if changes else 0.85),
                after,
                released**0.5 - 3 * spilt,
                False,
            )

    table = [[list(outcomes(*state, x)) for x in range(5)] for state in np.ndindex(n_levels, 2)]
    return gym.wrappers.TimeLimit(TableEnv(table), 40)


def random_mdp(noise=0.0):
    """Each of three actions leads to three of 30 states, and one step in 30 or so terminates."""
    rng = np.random.default_rng(0)

    def outcomes():
        columns = rng.dirichlet([1] * 3), rng.integers(30, size=3), rng.normal(size=3)
        return [(*x, rng.random() < 0.03) for x in zip(*columns, strict=True)]

    table = [[outcomes() for _ in range(3)] for _ in range(30)]
    return gym.wrappers.TimeLimit(TableEnv(table, noise), 100)
