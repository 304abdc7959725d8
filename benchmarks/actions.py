"""Action values and mistakes, against exact solves."""

import functools

import gymnasium as gym
import numpy as np

from benchmarks.problems import repeat, sharpness, table
from gym_loop import Trajectory, evaluate_actions
from tests.support import LAKE, RIVER, TAXI, dense_model, optimal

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
    start, v, q, _ = _best(env_id)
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
def _best(env_id):
    return truth(env_id, optimal(env_id).argmax(1))


def off_policy():
    row = table(
        "30,000 steps", "random actions", "start", "states", "advantages", "half-width / 1.96 RMSE"
    )
    for name, env_id in (
        ("FrozenLake", LAKE),
        ("FrozenLake 8x8", "FrozenLake8x8-v1"),
        ("RiverSwim", RIVER),
        ("Taxi", TAXI),
        ("Random MDP", RANDOM_MDP),
    ):
        for explore in (0.2, 1):
            runs = repeat(300, coverage_run, env_id, explore, 30_000)
            x = runs.mean(axis=0)
            shares = [f"{1 - x[i + 1] / x[i]:.1%}" if x[i] else "none" for i in (0, 2, 4)]
            row(name, f"{explore:.0%}", *shares, sharpness(*runs[:, 6:].T))


def planted(env_id, states):
    """Each change of one action that costs 0.02 or more, in a state with 2% of the visits."""
    best = optimal(env_id).argmax(1)
    for state in states:
        for action in set(range(tables(env_id)[0].shape[1])) - {best[state]}:
            policy = np.where(np.arange(len(best)) == state, action, best)
            start, v, q, visits = truth(env_id, policy)
            if q[state].max() - v[state] >= 0.02 and visits[state] >= 0.02 * visits.sum():
                yield state, policy.tolist(), visits[state] / visits.sum(), _best(env_id)[0] - start


def mistakes():
    def run(env_id, policy, state, rng):
        result = evaluate_actions(policy, env_id, seed=int(rng.integers(2**31)))
        gains = [x.gain for x in result.mistakes if x.state == state or state is None]
        return gains[0] if gains else np.nan

    heads = "share of visits", "changes", "found", "at worst", "median gain, at worst"
    row = table("one wrong action", *heads, "best policy accused")
    busy = np.argsort(-_best(TAXI)[3])
    for name, env_id, states, runs in (
        ("FrozenLake", LAKE, range(16), 10),
        ("Taxi", TAXI, busy[:16:5], 4),
    ):
        accused = ~np.isnan(repeat(60, run, env_id, optimal(env_id).argmax(1), None))
        groups = {}
        for state, policy, share, gain in planted(env_id, states):
            gains = repeat(runs, run, env_id, policy, state)
            found = gains[~np.isnan(gains)]
            error = abs(np.median(found) / gain - 1) if gain > 0.1 and len(found) else 0
            title = "5% or more" if share >= 0.05 else "2% to 5%"
            groups.setdefault(title, []).append((len(found) / runs, error))
        for title, lines in sorted(groups.items(), reverse=True):
            found, errors = np.transpose(lines)
            shares = f"{found.mean():.0%}", f"{found.min():.0%}", f"off by {errors.max():.0%}"
            row(name, title, len(lines), *shares, f"{accused.sum()} of 60")
