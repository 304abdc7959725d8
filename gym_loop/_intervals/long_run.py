"""The long-run reward per step, from the rewards alone: it assumes nothing of the states.

Each stream of rewards begins at a reset of ours, which is no part of the task. See docs/method.md.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.special import stdtrit

from gym_loop._base.checks import Array
from gym_loop._base.notes import Note
from gym_loop._intervals.allowance import widened
from gym_loop._intervals.means import Totals, mean_estimate
from gym_loop._intervals.results import NO_ESTIMATE, Estimate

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


def reward_per_step(
    streams: Sequence[Array], episodes: Totals, confidence: float
) -> tuple[Estimate, list[Note]]:
    """Over whole ``episodes`` if most steps are in those; else over batches of the ``streams``."""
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
    if not _varies(kept):
        return Estimate(mean, math.nan, math.nan, math.nan, _BATCHES), []
    stderr = float(_means(kept, _BATCHES).std(ddof=1)) / math.sqrt(_BATCHES)
    t = stdtrit(_BATCHES - 1, (1 + confidence) / 2)
    half = float(widened(t, stderr, np.ptp(kept) / len(kept)))
    return Estimate(mean, stderr, mean - half, mean + half, _BATCHES), []


def episode_rates(episodes: Totals) -> Array:
    """A sample whose mean is the total reward over the total length, and which errs as that does.

    >>> episode_rates(Totals(np.array([3.0, 1.0]), None, np.array([1, 3]))).tolist()
    [2.0, 0.0]
    """
    rate = episodes.reward.sum() / episodes.length.sum()
    return np.asarray(rate + (episodes.reward - rate * episodes.length) / episodes.length.mean())


def _means(rewards: Array, n: int) -> Array:
    """Of ``n`` batches, nearly equal in length."""
    batch = np.arange(len(rewards)) * n // len(rewards)
    return np.asarray(np.bincount(batch, rewards) / np.bincount(batch))


def _warm_up(means: Array) -> int:
    """How many to leave out, for the rest to have the least standard error: the MSER rule."""
    n = len(means)
    errors = np.array([means[first:].var() / (n - first) for first in range(n // 2)])
    least = errors <= errors.min() + 1e-18 * np.square(means).max()  # But for rounding.
    return int(least.argmax())


def _correlation(means: Array) -> float:
    """Of each with the next."""
    if not _varies(means):
        return 0.0
    centred = means - means.mean()
    return float(centred[:-1] @ centred[1:] / (centred @ centred))


def _has_trend(means: Array) -> bool:
    if not _varies(means):
        return False
    r = np.corrcoef(np.arange(len(means)), means)[0, 1]
    return bool(abs(r) * math.sqrt(len(means) - 2) > _BEYOND_CHANCE * math.sqrt(1 - r**2))


def _varies(means: Array) -> bool:
    return bool(np.ptp(means) > 1e-9 * np.abs(means).max())
