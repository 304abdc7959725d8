"""Action values and mistakes, against exact solves."""

import numpy as np

from benchmarks.tables import repeat, sharpness, table
from gym_loop import evaluate_actions
from testbed.actions import RANDOM_MDP, best, coverage_run, tables, truth
from testbed.envs import LAKE, RIVER, TAXI, optimal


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
    optimum = optimal(env_id).argmax(1)
    for state in states:
        for action in set(range(tables(env_id)[0].shape[1])) - {optimum[state]}:
            policy = np.where(np.arange(len(optimum)) == state, action, optimum)
            start, v, q, visits = truth(env_id, policy)
            if q[state].max() - v[state] >= 0.02 and visits[state] >= 0.02 * visits.sum():
                yield state, policy.tolist(), visits[state] / visits.sum(), best(env_id)[0] - start


def mistakes():
    def run(env_id, policy, state, rng):
        result = evaluate_actions(policy, env_id, seed=int(rng.integers(2**31)))
        gains = [x.gain for x in result.mistakes if x.state == state or state is None]
        return gains[0] if gains else np.nan

    heads = "share of visits", "changes", "found", "at worst", "median gain, at worst"
    row = table("one wrong action", *heads, "best policy accused")
    busy = np.argsort(-best(TAXI)[3])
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
