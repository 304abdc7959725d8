"""The long-run reward per step, as the ratio of two values at gamma 1."""

import math
from dataclasses import replace

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from gym_loop._checks import Array
from gym_loop._core.states import Names
from gym_loop._core.steps import Steps
from gym_loop._estimators.segment import LoopEstimator
from gym_loop._results import NO_ESTIMATE, Estimate, StateValues, details
from gym_loop._stats.stops import feed_run
from gym_loop._stats.values import SMALL_SHARE
from gym_loop._text import some


def _home(steps: Steps) -> int:
    """The most visited state, but not one that the data leaves for good."""
    n = len(steps.states)
    visits, here, there = np.bincount(steps.here, minlength=n), steps.here, steps.there
    there = np.where(visits[there] > 0, there, here)
    links = sparse.csr_matrix((np.ones(len(here), dtype=bool), (here, there)), shape=(n, n))
    group = connected_components(links, connection="strong")[1]
    stays = ~np.isin(group, group[here][group[here] != group[there]])
    often = visits * stays * (np.bincount(group, visits)[group] > SMALL_SHARE * len(steps))
    return int((often if often.any() else visits).argmax())


def average_reward(steps: Steps, confidence: float, names: Names) -> Estimate:
    """Episodes are the loops if they terminate; else the returns to the most visited state are."""
    if not len(steps):
        return NO_ESTIMATE
    episodic, home = bool(steps.terminated.any()), _home(steps)

    def loop_total(rewards: Array) -> tuple[Estimate, StateValues]:
        estimator = LoopEstimator(1, max_states=3 * len(steps))
        feed_run(estimator, replace(steps, rewards=rewards), home=None if episodic else home)
        values = estimator.estimate(confidence=confidence)
        return values.start if episodic else values[steps.states[home]], values

    length, values = loop_total(np.ones(len(steps)))
    states, table = details(values).states, details(values).table
    apart = np.flatnonzero(np.isnan(table[:, 0]))
    never_back = table[apart, 4].sum() > SMALL_SHARE * len(steps) and length.value > 0
    if details(values).trapped or never_back:
        those = some([states[i] for i in apart[np.argsort(-table[apart, 4], kind="stable")]], names)
        goal = "a termination" if episodic else f"state {names(steps.states[home])}"
        raise ValueError(
            "the data has no one average reward: it splits into parts that never meet. From "
            f"{those} it shows no way to {goal}. Take each part by itself"
        )
    if math.isnan(rate := loop_total(steps.rewards)[0].value / length.value):
        return NO_ESTIMATE
    excess, least, greatest = (
        loop_total(steps.rewards - rate)[0],
        steps.rewards.min(),
        steps.rewards.max(),
    )
    if least == greatest:
        return Estimate(rate, math.nan, math.nan, math.nan, length.count)
    low, high = np.clip(rate + np.array([excess.low, excess.high]) / length.value, least, greatest)
    return Estimate(rate, excess.stderr / length.value, float(low), float(high), length.count)
