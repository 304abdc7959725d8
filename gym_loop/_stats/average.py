"""The long-run reward per step, as the ratio of two values at gamma 1: the regenerative method."""

import math
import warnings
from dataclasses import replace

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.special import ndtr, stdtrit

from gym_loop._checks import Array
from gym_loop._core.kernel import FEW_EPISODES
from gym_loop._core.segments import SegmentKernel
from gym_loop._core.steps import Steps
from gym_loop._notes import Note, has_code
from gym_loop._results import NO_ESTIMATE, Estimate, StateValues
from gym_loop._stats.intervals import Interval
from gym_loop._stats.summary import SMALL_SHARE
from gym_loop._stats.values import Solution
from gym_loop._text import plural

_FAR = 10  # Times the range of the rewards.
_FEW_PASSAGES = 20


def average_reward(steps: Steps, confidence: float) -> Estimate:
    """Episodes are the loops if they terminate; else the returns to the most visited state are."""
    if not len(steps):
        return NO_ESTIMATE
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
            f"{names.some(often)} it shows no way to {goal}. Take each part by itself"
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
    if not 1 < n_episodes < FEW_EPISODES and (note := _rarely_meet(steps, rate, home)):
        warnings.warn(note, stacklevel=3)
    low, high = np.clip(rate + np.array([excess.low, excess.high]) / length.value, least, greatest)
    return Estimate(rate, excess.stderr / length.value, float(low), float(high), length.count)


def _rarely_meet(steps: Steps, rate: float, home: int | None) -> Note | None:
    """A note, if a few steps between parts with very different futures carry most of the noise."""
    kernel = SegmentKernel(gamma=1, max_states=3 * len(steps), loops=False)
    kernel.feed_run(replace(steps, reward=steps.reward - rate), terminal=home)
    bias = np.array([kernel.read(state)[0] for state in steps.state_names])  # Relative values.
    ahead = np.where(steps.terminated, 0, bias[steps.next_state])
    td_errors = np.nan_to_num(steps.reward - rate + ahead - bias[steps.state])
    passages = np.abs(td_errors) > _FAR * np.ptp(steps.reward)
    squares, n = np.square(td_errors), int(passages.sum())
    if n >= _FEW_PASSAGES or not squares[passages].sum() > squares.sum() / 2:
        return None
    return Note(
        "rarely_meet",
        f"The data has parts that rarely meet: the average reward rests on {plural(n, 'step')} "
        "from one to another, so its interval may be too narrow. Run longer.",
    )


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
