"""The long-run reward per step: by the loops of Markov states, else from the rewards alone.

See docs/method.md.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import scipy

from gym_loop._base.arrays import strong_components
from gym_loop._base.checks import Array
from gym_loop._base.notes import Note
from gym_loop._base.text import plural
from gym_loop._estimators.segments import SegmentKernel
from gym_loop._estimators.values import Solution
from gym_loop._intervals.interval import Interval, t_score
from gym_loop._intervals.means import Totals, fragment_totals, mean_estimate, varies
from gym_loop._intervals.pseudo_counts import widened
from gym_loop._intervals.results import NO_ESTIMATE, Estimate, StateValues
from gym_loop._intervals.summary import SMALL_SHARE
from gym_loop._offline.markov import MarkovCheck
from gym_loop._steps.steps import Steps

ENDLESS = 1000  # The steps after which an episode may be taken for one that never ends.

_BATCHES, _PARTS = 10, 8  # Each batch is looked at in parts.
_SHORT_BATCHES = _BATCHES * _PARTS
_LOOSELY = 0.5  # The correlation of one part with the next.
_BEYOND_CHANCE = 4.0  # Standard errors.
_UNSETTLED_NOTE = Note(
    "rewards_correlated",
    "There is no average reward: the rewards still change with the time since a reset, or stay "
    "alike for too long beside this run. Take more steps, in fewer environments.",
)


def average_reward(
    steps: Steps, check: MarkovCheck, confidence: float
) -> tuple[Estimate, list[Note]]:
    """The average reward: by loops if the Markov ``check`` has passed, else from the rewards."""
    if not len(steps):
        return NO_ESTIMATE, []
    if check.passed:
        return _by_loops(steps, confidence), []
    truncated = (steps.truncated & ~steps.terminated)[:-1]
    if truncated.any() and (
        steps.terminated.any() or steps.age[:-1][truncated].min() + 1 < ENDLESS
    ):
        text = (
            "So nothing tells what would have followed the truncations, and there is no average "
            "reward. Lift the time limit, or go by the episodes' returns."
        )
        found = check._diagnosis(steps.origin.names)
        code = "drift" if found.drift else "not_markov"
        return NO_ESTIMATE, [Note(code, f"{found.drift or found.hidden_state}. {text}")]
    fragments = fragment_totals(steps.reward, steps.starts_fragment, gamma=1)
    whole = steps.begins[steps.starts_fragment] & steps.terminated[steps.ends_fragment]
    streams = np.split(steps.reward, np.flatnonzero(steps.starts_fragment)[1:])
    return reward_per_step(streams, Totals(*[column[whole] for column in fragments]), confidence)


def _by_loops(steps: Steps, confidence: float) -> Estimate:
    """The renewal-reward estimate: the mean reward of a loop over its mean length.

    Episodes are the loops if they terminate. Otherwise the returns to the most visited state are.
    """
    names, home = steps.origin.names, None if steps.terminated.any() else _home(steps)

    def loop_total(rewards: Array) -> tuple[Estimate, StateValues]:
        kernel = SegmentKernel(gamma=1, max_states=3 * len(steps), loops=True)
        kernel.feed_trajectory(replace(steps, reward=rewards), terminal=home)
        values = Solution(kernel).state_values(Interval(confidence), names)
        return values.start if home is None else values[steps.state_names[home]], values

    length, lengths = loop_total(np.ones(len(steps)))
    apart, visits = np.flatnonzero(np.isnan(lengths._estimates.value)), lengths._estimates.count
    never_back = visits[apart].sum() > SMALL_SHARE * len(steps) and length.value > 0
    if lengths._has_traps or never_back:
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
        t = t_score(confidence, n_episodes) * math.sqrt(n_episodes / (n_episodes - 1))
        confidence = min(2 * scipy.special.ndtr(t) - 1, 1 - 1e-15)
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


def reward_per_step(
    streams: Sequence[Array], episodes: Totals, confidence: float
) -> tuple[Estimate, list[Note]]:
    """The average reward without states: over whole ``episodes``, or else by batch means.

    Episodes are used if most steps are in those. Each of the ``streams`` begins at a reset of ours,
    which is no part of the task, so its warm-up is left out.
    """
    if 2 * episodes.length.sum() > sum(map(len, streams)):
        rate = float(episodes.reward.sum() / episodes.length.sum())
        return replace(mean_estimate(episode_rates(episodes), confidence), value=rate), []
    if sum(map(len, streams)) < 4 * _SHORT_BATCHES:
        return NO_ESTIMATE, []
    rewards = np.concatenate(streams)
    age = np.concatenate([np.arange(len(stream)) for stream in streams])
    by_age = np.argsort(age, kind="stable")
    warm_up = _warm_up(_means(rewards[by_age], _SHORT_BATCHES)) * len(age) // _SHORT_BATCHES
    # That much leaves a bias as large as the noise. Twice as much does not.
    kept = rewards[np.sort(by_age[min(2 * warm_up, 3 * len(age) // 4) :])]
    still_changing = _has_trend(_means(rewards[by_age[warm_up:]], 2 * _BATCHES))
    if still_changing or _correlation(_means(kept, _SHORT_BATCHES)) > _LOOSELY:
        return NO_ESTIMATE, [_UNSETTLED_NOTE]
    mean = float(kept.mean())
    if not varies(kept):
        return Estimate(mean, math.nan, math.nan, math.nan, _BATCHES), []
    stderr = float(_means(kept, _BATCHES).std(ddof=1)) / math.sqrt(_BATCHES)
    half = float(widened(t_score(confidence, _BATCHES), stderr, np.ptp(kept) / len(kept)))
    return Estimate(mean, stderr, mean - half, mean + half, _BATCHES), []


def episode_rates(episodes: Totals) -> Array:
    """A sample whose mean is the total reward over the total length, and which errs as that does.

    >>> episode_rates(Totals(np.array([3.0, 1.0]), None, np.array([1, 3]))).tolist()
    [2.0, 0.0]
    """
    rate = episodes.reward.sum() / episodes.length.sum()
    return np.asarray(rate + (episodes.reward - rate * episodes.length) / episodes.length.mean())


def _means(rewards: Array, n: int) -> Array:
    """The means of ``n`` successive batches of nearly equal length."""
    batch = np.arange(len(rewards)) * n // len(rewards)
    return np.asarray(np.bincount(batch, rewards) / np.bincount(batch))


def _warm_up(means: Array) -> int:
    """The number of first batches to leave out, by the MSER rule: the rest then have the least
    standard error.
    """
    n = len(means)
    errors = np.array([means[first:].var() / (n - first) for first in range(n // 2)])
    least = errors <= errors.min() + 1e-18 * np.square(means).max()  # But for rounding.
    return int(least.argmax())


def _correlation(means: Array) -> float:
    """The lag-one autocorrelation of some batch means."""
    if not varies(means):
        return 0.0
    centred = means - means.mean()
    return float(centred[:-1] @ centred[1:] / (centred @ centred))


def _has_trend(means: Array) -> bool:
    """Whether batch means rise or fall with time, by a t-test of their correlation with it."""
    if not varies(means):
        return False
    r = np.corrcoef(np.arange(len(means)), means)[0, 1]
    return bool(abs(r) * math.sqrt(len(means) - 2) > _BEYOND_CHANCE * math.sqrt(1 - r**2))
