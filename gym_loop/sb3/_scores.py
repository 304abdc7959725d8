"""What an evaluation says of a model, and which of two models is the better."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gym_loop._base.text import plural
from gym_loop._evaluate.options import AVERAGES
from gym_loop._intervals.means import mean_estimate, rate_estimate, varies, within
from gym_loop._intervals.results import NO_ESTIMATE, Estimate
from gym_loop._intervals.tails import heavy_tail
from gym_loop._intervals.unseen import allowing_for
from gym_loop._sources.training_steps import StepEstimates

# For each ``best_by``: the first of these metrics that both models have decides between them.
METRICS_FOR = {
    "value": ("value", "discounted_return", "episode_return"),
    "episode_return": ("episode_return", "value"),
    "success_rate": ("success_rate", "episode_return", "value"),
}
_BUILT_IN = ("value", *AVERAGES)


@dataclass(frozen=True)
class OutcomeRange:
    """The least and the greatest outcome that episodes have had, and how often each has come."""

    least: float = math.inf
    greatest: float = -math.inf
    n_least: int = 0
    n_greatest: int = 0

    def including(self, outcome: float) -> "OutcomeRange":
        return OutcomeRange(
            min(self.least, outcome),
            max(self.greatest, outcome),
            1 if outcome < self.least else self.n_least + (outcome == self.least),
            1 if outcome > self.greatest else self.n_greatest + (outcome == self.greatest),
        )

    @property
    def limits(self) -> tuple[float, float]:
        """The bounds of a mean. An extreme that has come only once is no bound, but a draw."""
        return (
            self.least if self.n_least > 1 else -math.inf,
            self.greatest if self.n_greatest > 1 else math.inf,
        )


class Outcomes(dict[str, OutcomeRange]):
    """By metric, the range of all outcomes that a run has met, in training or in evaluation."""

    def add(self, name: str, outcomes: Iterable[Any]) -> None:
        met = self.get(name, OutcomeRange())
        for outcome in map(float, outcomes):
            if math.isfinite(outcome) and not met.least < outcome < met.greatest:
                met = self[name] = met.including(outcome)


@dataclass(frozen=True)
class EpisodeEstimates:
    """The plain means of some evaluation episodes.

    A few episodes may have missed an outcome that the run has met at another time, so the intervals
    allow for any outcome in that range.

    Attributes:
        samples: By metric, the outcome of each episode.
        met: By metric, the range of the run's outcomes, these included.
        start_value: The discounted start value, if the episodes' steps were kept to estimate it.
    """

    samples: Mapping[str, list[Any]]
    met: Mapping[str, OutcomeRange]
    start_value: Estimate = NO_ESTIMATE
    shares_errors = False

    @property
    def n_episodes(self) -> int:
        return len(self.samples["episode_return"])

    @property
    def user_metrics(self) -> dict[str, Estimate]:
        """The means of the user's own metrics."""
        return {name: self.estimate(name) for name in self.samples if name not in _BUILT_IN}

    def joined(self, later: "EpisodeEstimates") -> "EpisodeEstimates":
        """These episodes and some ``later`` ones of the same model, together."""
        samples = {name: outcomes + later.samples[name] for name, outcomes in self.samples.items()}
        return replace(self, samples=samples, met=later.met)

    def estimate(self, name: str, confidence: float = 0.95) -> Estimate:
        """The start ``"value"``, or the mean of a metric over the episodes."""
        if name == "value":
            return self._allowing_for_unseen(self.start_value, "discounted_return", confidence)
        if not (outcomes := self.samples.get(name)):
            return NO_ESTIMATE
        sample = np.array(outcomes, dtype=float).reshape(len(outcomes), -1).mean(axis=1)
        if not np.isfinite(sample).all():
            return replace(NO_ESTIMATE, value=sum(sample.tolist()), count=len(sample))
        if name == "success_rate" or all(isinstance(outcome, bool) for outcome in outcomes):
            return rate_estimate(sample, confidence)
        # NumPy's mean of the outcomes as they came is SB3's number, to the last digit.
        mean = replace(mean_estimate(sample, confidence), value=float(np.mean(outcomes)))
        mean = self._allowing_for_unseen(mean, name, confidence)
        mean = within(mean, *self.met.get(name, OutcomeRange()).limits)
        if name == "episode_length":
            return within(mean, 1, math.inf)
        tail = heavy_tail("return", sample)
        return tail.opened(mean) if tail else mean

    def _allowing_for_unseen(self, mean: Estimate, name: str, confidence: float) -> Estimate:
        """The mean, with an interval that allows for the extreme outcomes of the whole run."""
        sample, met = self.samples.get(name), self.met.get(name)
        if not (sample and met and varies([met.least, met.greatest])) or math.isnan(mean.value):
            return mean
        centre = float(np.mean(sample))
        reach = max(centre - met.least, 0), max(met.greatest - centre, 0)
        return allowing_for(mean, reach, len(sample), confidence)


@dataclass(frozen=True)
class Score:
    """All that one evaluation knows of a model.

    Attributes:
        steps: The estimates from the empirical MDP of the training steps, if those can tell.
        episodes: The means of evaluation episodes. They stand in where ``steps`` has no return.
        training_return: The mean return of the latest training episodes. It ranks models where
            nothing else can, and is never reported, since those episodes explore.
    """

    steps: StepEstimates | None = None
    episodes: EpisodeEstimates | None = None
    training_return: float = math.nan

    @property
    def source(self) -> StepEstimates | EpisodeEstimates | None:
        """Where the reported metrics come from."""
        if self.episodes and (self.steps is None or not self.steps.has_return):
            return self.episodes
        return self.steps

    def __getitem__(self, name: str) -> Estimate:
        """One metric, from the source, or from the episodes where the source lacks it."""
        estimate = self.source.estimate(name) if self.source and name in _BUILT_IN else NO_ESTIMATE
        if math.isnan(estimate.value) and self.episodes:
            return self.episodes.estimate(name)
        return estimate

    def origin(self) -> str:
        """In words, where the metrics come from."""
        parts = []
        if self.steps and self.source is self.steps:
            kind = "pooled step" if self.episodes else "training step"
            parts.append(plural(self.steps.valuation.mdp.n_steps, kind))
        if self.episodes:
            parts.append(plural(self.episodes.n_episodes, "evaluation episode"))
        return ", which include ".join(parts)

    def can_be_ranked(self, best_by: str) -> bool:
        """Whether the model has any of the metrics that ``best_by`` can go by."""
        return self.beats(self, best_by) is not None

    def beats(self, other: "Score", best_by: str) -> bool | None:
        """Whether this model is better than the other; None if they have no measure in common."""
        verdict = None
        for name in METRICS_FOR.get(best_by, (best_by, "episode_return")):
            for ours, theirs in zip(self._merits(name), other._merits(name), strict=True):
                if math.isnan(ours) or math.isnan(theirs):
                    continue
                if name in ("value", "discounted_return", "episode_return") or ours != theirs:
                    return ours > theirs
                verdict = False  # Both may always succeed, so the next metric breaks the tie.
                break
        return verdict

    def _merits(self, name: str) -> tuple[float, float, float]:
        """What models are ranked by under each measure, the most telling first.

        From steps it is the lower bound, because those tell more of some policies than of others.
        """
        by_steps = NO_ESTIMATE
        if self.steps and name in _BUILT_IN:
            by_steps = self.steps.estimate(name, fitted=False)
        return (
            by_steps.value if math.isnan(by_steps.low) else by_steps.low,
            self.episodes.estimate(name).value if self.episodes else math.nan,
            self.training_return if name == "episode_return" else math.nan,
        )
