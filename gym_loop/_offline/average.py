"""The long-run reward per step, as the ratio of two values at gamma 1: the regenerative method."""

import math
from dataclasses import replace

import numpy as np
from scipy.special import ndtr, stdtrit

from gym_loop._base.arrays import strong_components
from gym_loop._base.checks import Array
from gym_loop._base.notes import Note, has_code
from gym_loop._base.text import plural
from gym_loop._estimators.segments import SegmentKernel
from gym_loop._estimators.values import Solution
from gym_loop._intervals.interval import Interval
from gym_loop._intervals.long_run import ENDLESS, reward_per_step
from gym_loop._intervals.means import Totals, run_totals
from gym_loop._intervals.results import NO_ESTIMATE, Estimate, StateValues
from gym_loop._intervals.summary import SMALL_SHARE
from gym_loop._offline.markov import MarkovCheck
from gym_loop._steps.steps import Steps


def average_reward(
    steps: Steps, check: MarkovCheck, confidence: float
) -> tuple[Estimate, list[Note]]:
    """By the states if they have passed the Markov ``check``, else by the rewards alone."""
    if not len(steps):
        return NO_ESTIMATE, []
    if check.passed:
        return _by_loops(steps, confidence), []
    cut = (steps.truncated & ~steps.terminated)[:-1]
    if cut.any() and (steps.terminated.any() or steps.age[:-1][cut].min() + 1 < ENDLESS):
        text = (
            "So nothing tells what would have followed the cuts, and there is no average reward. "
            "Lift the time limit, or go by the episodes' returns."
        )
        return NO_ESTIMATE, [check._note(steps.origin.names, text)]
    runs = run_totals(steps.reward, steps.starts_run, gamma=1)
    whole = steps.begins[steps.starts_run] & steps.terminated[steps.ends_run]
    streams = np.split(steps.reward, np.flatnonzero(steps.starts_run)[1:])
    return reward_per_step(streams, Totals(*[column[whole] for column in runs]), confidence)


def _by_loops(steps: Steps, confidence: float) -> Estimate:
    """Episodes are the loops if they terminate; else the returns to the most visited state are."""
    names, home = steps.origin.names, None if steps.terminated.any() else _home(steps)

    def loop_total(rewards: Array) -> tuple[Estimate, StateValues]:
        kernel = SegmentKernel(gamma=1, max_states=3 * len(steps), loops=True)
        kernel.feed_run(replace(steps, reward=rewards), terminal=home)
        values = Solution(kernel).state_values(Interval(confidence), names)
        return values.start if home is None else values[steps.state_names[home]], values

    length, lengths = loop_total(np.ones(len(steps)))
    apart, visits = np.flatnonzero(np.isnan(lengths._estimates.value)), lengths._estimates.count
    never_back = visits[apart].sum() > SMALL_SHARE * len(steps) and length.value > 0
    if has_code(lengths.notes, "trap") or never_back:
        often = [lengths._states[i] for i in apart[np.argsort(-visits[apart], kind="stable")]]
        goal = "a termination" if home is None else f"state {names(steps.state_names[home])}"
        raise ValueError(
            "the data has no one average reward: it splits into parts that never meet. From "
            f"{plural(len(often), 'state')} ({names.some(often)}) it shows no way to {goal}. Take "
            "each part by itself"
        )
    if math.isnan(rate := loop_total(steps.reward)[0].value / length.value):
        return NO_ESTIMATE
    least, greatest = steps.reward.min(), steps.reward.max()
    if least == greatest:
        return Estimate(rate, math.nan, math.nan, math.nan, length.count)
    n_episodes = int(steps.terminated.sum())
    if n_episodes > 1:  # Student's t, and Bessel's correction, in place of the normal quantile.
        t = stdtrit(n_episodes - 1, (1 + confidence) / 2) * math.sqrt(n_episodes / (n_episodes - 1))
        confidence = min(2 * ndtr(t) - 1, 1 - 1e-15)
    excess, _ = loop_total(steps.reward - rate)
    low, high = np.clip(rate + np.array([excess.low, excess.high]) / length.value, least, greatest)
    stderr = excess.stderr / length.value
    return Estimate(rate, stderr, float(low), float(high), length.count)


def _home(steps: Steps) -> int:
    """The most visited state, but not one that the data leaves for good."""
    n, state = len(steps.state_names), steps.state
    visits = np.bincount(state, minlength=n)
    next_state = np.where(visits[steps.next_state] > 0, steps.next_state, state)
    group = strong_components(n, state, next_state)
    closed = ~np.isin(group, group[state][group[state] != group[next_state]])
    recurrent = closed & (np.bincount(group, visits)[group] > SMALL_SHARE * len(steps))
    return int((visits * recurrent if recurrent.any() else visits).argmax())
