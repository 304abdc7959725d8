"""What `Trajectory.episode_averages` returns, and the same as plain means of the episodes."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from gym_loop._base.notes import Note
from gym_loop._base.text import Page, Printable, plural
from gym_loop._intervals.means import mean_estimate, rate_estimate, within
from gym_loop._intervals.plain import fields_as_json
from gym_loop._intervals.ranges import RewardRange
from gym_loop._intervals.results import NO_ESTIMATE, Estimate
from gym_loop._intervals.tails import heavy_rewards
from gym_loop._offline.survival import Survival
from gym_loop._steps.steps import Steps

EPISODE_METRICS = ("episode_return", "episode_length", "success_rate")
_MOST_LEFT_OUT = 0.1  # Of a mean length: the steps so far of episodes that outlast all others.


@dataclass(frozen=True, repr=False, kw_only=True)
class EpisodeAverages(Printable):
    """A policy's averages over an episode of at most ``horizon`` steps.

    Attributes:
        episode_return: The undiscounted return.
        episode_length: The number of steps.
        success_rate: The mean of ``info["is_success"]`` on the last step; NaN if none had it.
        horizon: None if episodes go on until they terminate, or if their limit is not known.
        confidence: The level of the intervals.
        notes: What a reader must know, and why an average is NaN; empty when all is well.
    """

    episode_return: Estimate = NO_ESTIMATE
    episode_length: Estimate = NO_ESTIMATE
    success_rate: Estimate = NO_ESTIMATE
    horizon: int | None
    confidence: float
    notes: tuple[Note, ...]

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON data, with None for NaN."""
        return fields_as_json(self)

    def _page(self) -> Page:
        lines = [f"Episode return: {self.episode_return}", f"Episode length: {self.episode_length}"]
        if self.success_rate.count:
            lines.append(f"Success rate: {self.success_rate}")
        limit = f"at most {plural(self.horizon, 'step')}, " if self.horizon else ""
        return Page([*lines, f"{limit}{self.confidence * 100:g}% intervals"], [[]], [], self.notes)


def plain_means(
    steps: Steps, horizon: int | None, confidence: float, why: tuple[Note, ...]
) -> EpisodeAverages | None:
    """The means of the episodes themselves, which need no Markov state and no one time limit.

    They are None if episodes were not followed far enough. ``why`` says why they are wanted.
    """
    if not steps.begins.any():
        return None
    longest = horizon or math.inf
    # Where an environment truncates its episodes is part of its task. Where a log stops is not.
    ends = steps.terminated if horizon or steps.origin.is_log else steps.ended
    survival = Survival(steps, ends, longest)
    if not survival.reach:
        return None
    lengths = survival.sample(np.ones(len(steps)))
    if survival.beyond * survival.reach > _MOST_LEFT_OUT * lengths.mean() * (not horizon):
        return None  # The episodes that have not ended are the long ones.
    sample = survival.sample(steps.reward)
    possible = RewardRange.of(steps.reward, steps.terminated).means(sample, 1, longest)
    returns = within(mean_estimate(sample, confidence), *possible)
    notes = (*steps.origin.notes_at(1), *why)
    if tail := heavy_rewards(steps):
        returns, notes = tail.opened(returns), (*notes, tail.note("Clip the rewards."))
    success = NO_ESTIMATE
    if steps.success is not None:
        success = rate_estimate(survival.sample(np.nan_to_num(steps.success)), confidence)
        success = (
            within(success, 0, 1) if np.nanmax(np.abs(steps.success - 0.5)) <= 0.5 else success
        )
    text = (
        f"So these averages are the plain means of the {plural(survival.n_episodes, 'episode')} "
        "themselves, which hold all the same. There is nothing to do."
    )
    return EpisodeAverages(
        episode_return=returns,
        episode_length=within(mean_estimate(lengths, confidence), 1, longest),
        success_rate=success,
        horizon=horizon,
        confidence=confidence,
        notes=(*notes, Note("real_episodes", text)),
    )
