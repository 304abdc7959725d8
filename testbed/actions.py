"""Exact action values, and steps of exploring policies to estimate them from."""

import functools

import gymnasium as gym
import numpy as np

from gym_loop import Trajectory
from testbed.envs import dense_model, optimal

GAMMA, RANDOM_MDP = 0.99, "RandomMDP-v0"


class RandomMDP(gym.Env):
    """Each of three actions leads to three of 30 states, and one step in 30 or so terminates."""

    def __init__(self):
        rng = np.random.default_rng(0)
        self.observation_space, self.action_space = gym.spaces.Discrete(30), gym.spaces.Discrete(3)
        self.initial_state_distrib = np.arange(30) == 0

        def outcomes():
            columns = rng.dirichlet([1] * 3), rng.integers(30, size=3), rng.normal(size=3)
            return [(*x, rng.random() < 0.03) for x in zip(*columns, strict=True)]

        self.P = [[outcomes() for _ in range(3)] for _ in range(30)]


if RANDOM_MDP not in gym.registry:
    gym.register(RANDOM_MDP, RandomMDP, max_episode_steps=100, disable_env_checker=True)


@functools.cache
def tables(env_id):
    env = gym.make(env_id)
    n, m = env.observation_space.n, env.action_space.n
    padded = [
        [[*env.unwrapped.P[s][a], *[(0, 0, 0, 0)] * 3][:3] for a in range(m)] for s in range(n)
    ]
    start = np.asarray(env.unwrapped.initial_state_distrib, dtype=float)
    return np.array(padded, dtype=float), start, env.spec.max_episode_steps, *dense_model(env_id)


def truth(env_id, policy):
    """The start value, v and Q of an array of actions, and its discounted visits."""
    _, start, _, p, r = tables(env_id)
    states = np.arange(len(start))
    visits = np.linalg.inv(np.eye(len(start)) - GAMMA * p[states, policy])
    v = visits @ r[states, policy]
    return start @ v, v, r + GAMMA * p @ v, start @ visits


def sample(env_id, policy, explore, n_steps, rng):
    """Steps straight from the table, which is quicker than the environment."""
    outcomes, start, limit, *_ = tables(env_id)
    bounds, ahead = (
        outcomes[..., 0].cumsum(axis=-1).tolist(),
        outcomes[..., [1, 3]].astype(int).tolist(),
    )
    starts, state, age, rows = iter(rng.choice(len(start), n_steps, p=start).tolist()), None, 0, []
    others = np.where(
        rng.random(n_steps) < explore, rng.integers(outcomes.shape[1], size=n_steps), -1
    )
    for other, draw in zip(
        others.tolist(), (rng.random(n_steps) * (1 - 1e-9)).tolist(), strict=True
    ):
        state, age = (next(starts), 1) if state is None else (state, age + 1)
        action = policy[state] if other < 0 else other
        outcome = (draw >= bounds[state][action][0]) + (draw >= bounds[state][action][1])
        rows += state, action, outcome, age == limit
        state, terminated = ahead[state][action][outcome]
        state = None if terminated or age == limit else state
    states, actions, picks, cut = np.reshape(rows, (-1, 4)).T
    _, after, rewards, terminated = outcomes[states, actions, picks].T
    return Trajectory(states, rewards, after.astype(int), terminated, cut, actions=actions)


def coverage_run(env_id, explore, n_steps, rng):
    """Intervals and misses of start, states and advantages; the start's error and half-width."""
    policy = optimal(env_id).argmax(1).tolist()
    start, v, q, _ = best(env_id)
    result = sample(env_id, policy, explore, n_steps, rng).action_values(GAMMA, policy)
    own, pairs, found = result.values.columns(), result.columns(), result.values.start
    states, actions = np.array(pairs["state"]), np.array(pairs["action"])
    other, figures = actions != np.array(policy)[states], []
    for low, high, true in (
        (np.array(found.low), np.array(found.high), start),
        (own["low"], own["high"], v[own["state"]]),
        (
            pairs["advantage_low"][other],
            pairs["advantage_high"][other],
            (q - v[:, None])[states, actions][other],
        ),
    ):
        figures += [np.sum(low <= high), np.sum((true < low - 1e-9) | (true > high + 1e-9))]
    return *figures, found.half_width, found.value - start


@functools.cache
def best(env_id):
    return truth(env_id, optimal(env_id).argmax(1))
