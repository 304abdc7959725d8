"""Policies that were learnt from the steps that value them."""

import numpy as np

from benchmarks.tables import repeat, sharpness, table
from gym_loop import evaluate_actions
from testbed import inventory
from testbed.actions import GAMMA, truth
from testbed.learners import TASKS, q_learning


def fitted_run(task, rng):
    """At four stages: whether each interval holds the truth, the error, and the fitted width."""
    found = []
    for policy, run in q_learning(task, 4, rng):
        exact = truth(TASKS[task][0], policy)[0]
        plain, fitted = (run.action_values(GAMMA, policy, fitted=x).values.start for x in (0, 1))
        missed = [not x.low - 1e-9 <= exact <= x.high + 1e-9 for x in (plain, fitted)]
        found.append([*missed, fitted.value - exact, 2 * fitted.half_width])
    return found


def fitted():
    heads = "plain", "`fitted=True`", "its worst stage", "median width at the end", "at most"
    row = table("a Q-learner's greedy policy", *heads, "half-width / 1.96 RMSE")
    for task in TASKS:
        plain, missed, errors, widths = np.moveaxis(repeat(40, fitted_run, task), -1, 0)
        shares = (f"{1 - x:.1%}" for x in (plain.mean(), missed.mean(), missed.mean(axis=0).max()))
        last = widths[:, -1]
        row(
            task,
            *shares,
            f"{np.nanmedian(last):.3g}",
            f"{np.nanmax(last):.3g}",
            sharpness(last / 2, errors[:, -1]),
        )


def improving_run(rng):
    """For five rounds: the exact value after it, and how its mistakes and advantages fared."""
    policy, rounds = inventory.TOP_UP_TO_8.__getitem__, []
    for _ in range(5):
        found = evaluate_actions(policy, inventory.Inventory(), seed=int(rng.integers(2**31)))
        v, q = inventory.exact(policy)
        false = sum(q[x.state, x.better] <= v[x.state] for x in found.mistakes)
        pairs, policy = found.columns(), found.improved
        exact = (q - v[:, None])[pairs["state"], pairs["action"]]
        missed = (
            np.abs(pairs["advantage"] - exact) > pairs["advantage_high"] - pairs["advantage"] + 1e-9
        )
        rounds.append([inventory.exact(policy)[0][0], len(found.mistakes), false, missed.mean()])
    return rounds


def improving():
    heads = "exact value", "at worst", "mistakes", "false ones, in all", "advantages covered"
    row = table("inventory, after round", *heads)
    for i, (values, named, false, missed) in enumerate(
        repeat(10, improving_run).transpose(1, 2, 0)
    ):
        cells = f"{values.mean():.0f}", f"{values.min():.0f}", f"{named.mean():.1f}"
        row(i + 1, *cells, int(false.sum()), f"{1 - missed.mean():.1%}")
