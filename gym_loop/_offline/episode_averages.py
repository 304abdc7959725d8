"""What `Trajectory.episode_averages` returns, and the same from real episodes."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gym_loop._base.notes import Note
from gym_loop._base.text import Page, Printable, plural
from gym_loop._intervals.means import mean_estimate, rate_estimate, run_totals, within
from gym_loop._intervals.plain import fields_as_json
from gym_loop._intervals.ranges import RewardRange
from gym_loop._intervals.results import NO_ESTIMATE, Estimate
from gym_loop._intervals.summary import SMALL_SHARE
from gym_loop._intervals.tails import heavy_rewards
from gym_loop._offline.monte_carlo import far_from_the_end
from gym_loop._steps.steps import Steps

FIGURES = ("episode_return", "episode_length", "success_rate")
_NO_OBSTACLE_TO_MEANS = ("not_markov", "drift", "policy_memory", "time_limit_unknown")


@dataclass(frozen=True, repr=False, kw_only=True)
class EpisodeAverages(Printable):
    """A policy's averages over an episode of at most ``horizon`` steps.

    Attributes:
        episode_return: The undiscounted return.
        episode_length: The number of steps.
        success_rate: The mean of ``info["is_success"]`` on the last step; NaN if none had it.
        horizon: None if episodes go on until they terminate, or if their limit is not known.
        confidence: The level of the intervals.
        notes: What a reader must know, and why a figure is NaN; empty when all is well.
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


def or_real_episodes(withheld: EpisodeAverages, steps: Steps) -> EpisodeAverages:
    """Plain means need no Markov state and no one time limit. They stand in where those lack."""
    horizon, confidence = withheld.horizon, withheld.confidence
    if withheld.episode_return.count or withheld.notes[0].code not in _NO_OBSTACLE_TO_MEANS:
        return withheld
    longest = horizon or np.inf
    # Of the episodes that began late, only the short ones have ended.
    in_time = steps.begins & far_from_the_end(steps, min(longest, steps.age.max() + 1))
    if horizon:
        age = steps.age
        steps = replace(steps, truncated=steps.truncated | (age == horizon - 1))[age < horizon]
        in_time = in_time[age < horizon]
    starts, last = steps.starts_run, steps[steps.ends_run]
    totals, whole = run_totals(steps.reward, starts, 1), in_time[starts] & last.ended
    # Where an environment cuts its episodes is part of its task. Where a log stops is not.
    too_soon = whole & ~last.terminated & (totals.length != horizon)
    if not whole.any() or (too_soon.any() and (horizon or steps.origin.is_log)):
        return withheld
    unfinished = totals.length[~last.ended]
    outlasts = not horizon and unfinished.max(initial=0) > totals.length[whole].max()
    if whole.sum() < (1 - SMALL_SHARE) * in_time.sum() or (
        outlasts and unfinished.sum() > len(steps) / 10
    ):
        return withheld  # Those that have not ended are the long ones.
    possible = RewardRange.of(steps.reward, steps.terminated).means(whole.sum(), 1, longest)
    returns = within(mean_estimate(totals.reward[whole], confidence), *possible)
    notes = withheld.notes
    if tail := heavy_rewards(steps):
        returns, notes = tail.opened(returns), (*notes, tail.note("Clip the rewards."))
    success = NO_ESTIMATE
    if last.success is not None:
        success = rate_estimate(np.nan_to_num(last.success[whole]).astype(float), confidence)
    text = f"These are the plain means of {plural(int(whole.sum()), 'real episode')} instead."
    return replace(
        withheld,
        episode_return=returns,
        episode_length=within(mean_estimate(totals.length[whole], confidence), 1, longest),
        success_rate=success,
        notes=(*notes, Note("real_episodes", text)),
    )
