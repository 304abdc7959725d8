"""The long-run reward per step, as the ratio of two values at gamma 1: the regenerative method."""

import math
from dataclasses import replace

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.special import ndtr, stdtrit

from gym_loop._base.checks import Array
from gym_loop._base.notes import Note, has_code
from gym_loop._base.text import plural
from gym_loop._estimators.kernel import FEW_EPISODES
from gym_loop._estimators.segments import SegmentKernel
from gym_loop._estimators.values import Solution
from gym_loop._intervals.allowance import widened
from gym_loop._intervals.interval import Interval, z_score
from gym_loop._intervals.means import mean_estimate
from gym_loop._intervals.results import NO_ESTIMATE, Estimate, StateValues
from gym_loop._intervals.summary import SMALL_SHARE
from gym_loop._steps.steps import Steps

_FAR = 10  # Times the range of the rewards.
_FEW_PASSAGES = 20
_BATCHES, _LOOSELY = 20, 0.4


def average_reward(steps: Steps, interval: Interval) -> tuple[Estimate, list[Note]]:
    """Episodes are the loops if they terminate; else the returns to the most visited state are."""
    if not len(steps):
        return NO_ESTIMATE, []
    confidence = interval.confidence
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
        return NO_ESTIMATE, []
    least, greatest = steps.reward.min(), steps.reward.max()
    if least == greatest:
        return _constant(rate, length.count, interval), []
    n_episodes = int(steps.terminated.sum())
    if n_episodes > 1:  # Student's t, and Bessel's correction, in place of the normal quantile.
        t = stdtrit(n_episodes - 1, (1 + confidence) / 2) * math.sqrt(n_episodes / (n_episodes - 1))
        confidence = min(2 * ndtr(t) - 1, 1 - 1e-15)
    excess, _ = loop_total(steps.reward - rate)
    notes = [] if 1 < n_episodes < FEW_EPISODES else _rarely_meet(steps, rate, home)
    low, high = np.clip(rate + np.array([excess.low, excess.high]) / length.value, least, greatest)
    stderr = excess.stderr / length.value
    return Estimate(rate, stderr, float(low), float(high), length.count), notes


def batch_means(rewards: Array, interval: Interval) -> tuple[Estimate, list[Note]]:
    """Where there are no states to return to: Student's interval over long batches of steps."""
    if len(rewards) < 4 * _BATCHES:
        return NO_ESTIMATE, []
    short = np.array([batch.mean() for batch in np.array_split(rewards, 4 * _BATCHES)])
    found = mean_estimate(
        short.reshape(-1, 4).mean(axis=1), interval.confidence, interval.borrowed_span
    )
    # If batches a quarter as long are but loosely tied, the long ones are nearly independent.
    if np.ptp(short) < 1e-9 * abs(found.value) or not np.ptp(short):
        return found, []
    if np.corrcoef(short[:-1], short[1:])[0, 1] < _LOOSELY:
        return found, []
    text = (
        "The rewards stay alike for too long beside this run, so the average reward's interval may "
        "be too narrow. Raise n_steps."
    )
    return found, [Note("rewards_correlated", text)]


def _constant(rate: float, n_loops: int, interval: Interval) -> Estimate:
    if not interval.borrowed_span:
        return Estimate(rate, math.nan, math.nan, math.nan, n_loops)
    half = float(widened(z_score(interval.confidence), 0, interval.borrowed_span / max(n_loops, 1)))
    return Estimate(rate, 0.0, rate - half, rate + half, n_loops)


def _rarely_meet(steps: Steps, rate: float, home: int | None) -> list[Note]:
    """A note, if a few steps between parts with very different futures carry most of the noise."""
    kernel = SegmentKernel(gamma=1, max_states=3 * len(steps), loops=False)
    kernel.feed_run(replace(steps, reward=steps.reward - rate), terminal=home)
    bias = np.array([kernel.read(state)[0] for state in steps.state_names])  # Relative values.
    ahead = np.where(steps.terminated, 0, bias[steps.next_state])
    td_errors = np.nan_to_num(steps.reward - rate + ahead - bias[steps.state])
    passages = np.abs(td_errors) > _FAR * np.ptp(steps.reward)
    squares, n = np.square(td_errors), int(passages.sum())
    if n >= _FEW_PASSAGES or not squares[passages].sum() > squares.sum() / 2:
        return []
    text = (
        f"The data has parts that rarely meet: the average reward rests on {plural(n, 'step')} "
        "from one to another, so its interval may be too narrow. Run longer."
    )
    return [Note("rarely_meet", text)]


def _home(steps: Steps) -> int:
    """The most visited state, but not one that the data leaves for good."""
    n, state = len(steps.state_names), steps.state
    visits = np.bincount(state, minlength=n)
    next_state = np.where(visits[steps.next_state] > 0, steps.next_state, state)
    links = sparse.csr_matrix((np.ones(len(state), dtype=bool), (state, next_state)), shape=(n, n))
    group = connected_components(links, connection="strong")[1]
    closed = ~np.isin(group, group[state][group[state] != group[next_state]])
    recurrent = closed & (np.bincount(group, visits)[group] > SMALL_SHARE * len(steps))
    return int((visits * recurrent if recurrent.any() else visits).argmax())
