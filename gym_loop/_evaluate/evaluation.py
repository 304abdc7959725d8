"""What `evaluate` returns."""

import math
import textwrap
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from gym_loop._base.checks import Array
from gym_loop._base.notes import Note
from gym_loop._base.text import format_label, plural
from gym_loop._estimators.base import Estimator
from gym_loop._evaluate.episodes import Episodes
from gym_loop._evaluate.options import AVERAGES
from gym_loop._intervals.interval import Interval
from gym_loop._intervals.means import mean_estimate, rate_estimate, within
from gym_loop._intervals.results import NO_ESTIMATE, Estimate, StateValues
from gym_loop._intervals.tails import heavy_tail
from gym_loop._intervals.unseen import STEPS_PER_TRIAL, unseen_share
from gym_loop._offline.average import ENDLESS, reward_per_step
from gym_loop._offline.diagnosed import DiagnosedEstimator
from gym_loop._offline.trajectory import Trajectory

Answer = TypeVar("Answer")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Evaluation(StateValues):
    """What `evaluate` returns: `StateValues`, with plain averages over the run's whole episodes.

    The values ignore the time limit, as a critic's do. The averages stop at it. Where an SB3
    ``Monitor`` reports episodes, their returns and lengths are the Monitor's.

    Attributes:
        converged: Whether ``precision`` was reached.
        estimator: The estimator, to save or to merge. It has no Markov check: ask ``trajectory``
            instead.
        trajectory: The latest ``keep_steps`` steps; None if nothing was kept.
    """

    converged: bool
    estimator: Estimator = field(repr=False)
    trajectory: Trajectory | None = field(repr=False)
    _episodes: Episodes
    _metric_names: tuple[str, ...]
    _checked: DiagnosedEstimator
    _monitor_differs: bool  # Whether a Monitor's returns are not the sums of the agent's rewards.
    _interval: Interval
    _why_no_averages: Note | None
    _rewards: list[Array]  # Of each stream's first steps, if there is no trajectory to hold them.
    _unfinished: list[int]  # The length of each episode that was under way when its steps stopped.
    _n_envs: int

    @property
    def episodes(self) -> dict[str, Array]:
        """The episodes that the averages are of, as columns.

        They are ``return``, ``discounted_return``, ``length``, ``terminated``, and each metric.
        """
        metrics = {name: self._sample(name) for name in self._metric_names}
        return self._episodes.totals.columns(self._episodes.terminated) | metrics

    @cached_property
    def metrics(self) -> dict[str, Estimate]:
        """The mean over episodes of each of the ``metrics`` that were asked for, by name."""
        return {name: self._average(name) for name in self._metric_names}

    @cached_property
    def episode_return(self) -> Estimate:
        """The mean undiscounted return of an episode, as SB3 reports it."""
        return self._average("episode_return")

    @cached_property
    def discounted_return(self) -> Estimate:
        """The mean discounted return, up to the episode's end."""
        return self._average("discounted_return")

    @cached_property
    def episode_length(self) -> Estimate:
        """The mean number of steps of an episode."""
        return self._average("episode_length")

    @cached_property
    def success_rate(self) -> Estimate:
        """The mean of ``info["is_success"]`` on an episode's last step."""
        return self._average("success_rate")

    @property
    def unseen_share(self) -> float:
        """The greatest share of episodes in which an outcome beyond all those seen could be hiding.

        It is 0 if ``return_range`` says what the outcomes can be.
        """
        if self._interval.return_range:
            return 0.0
        return unseen_share(self._n_trials, (1 - self.confidence) / 2)

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON data, with None for NaN and lists for tuples."""
        averages = {name: getattr(self, name).to_dict() for name in AVERAGES}
        metrics = {name: estimate.to_dict() for name, estimate in self.metrics.items()}
        more = {"metrics": metrics, "unseen_share": self.unseen_share}
        return super().to_dict() | averages | more

    @property
    def _n_trials(self) -> float:
        """The chances that a rare outcome has had. An endless episode counts by its steps."""
        n_ended = self._episodes.n
        endless = [length for length in self._unfinished if length >= ENDLESS or not n_ended]
        return n_ended + sum(endless) / STEPS_PER_TRIAL

    def _values_with(self, interval: Interval) -> StateValues:
        return self._once(self._checked.values, interval, self._names)

    def _average_reward(self, interval: Interval) -> tuple[Estimate, list[Note]]:
        return self._once(self._long_run, interval)

    def _once(self, function: Callable[..., Answer], *arguments: Any) -> Answer:
        """Call a function, or recall its answer. A race asks again after every round."""
        key = function.__qualname__, *arguments
        if key not in self._answers:
            self._answers[key] = function(*arguments)
        answer: Answer = self._answers[key]
        return answer

    @cached_property
    def _answers(self) -> dict[Any, Any]:
        return {}

    def _long_run(self, interval: Interval) -> tuple[Estimate, list[Note]]:
        if self.trajectory is None:
            return reward_per_step(self._rewards, self._episodes.totals, interval.confidence)
        try:
            return self.trajectory._average_reward(interval.confidence)
        except ValueError as error:  # Its parts never meet.
            return NO_ESTIMATE, [Note("rarely_meet", f"So far, {error}.")]

    def _sample(self, name: str) -> Array:
        """Each episode's outcome, for one of `AVERAGES` or of the user's metrics."""
        if name in self._metric_names:
            return self._episodes.outcomes_of(name)
        sample: Array = getattr(self._episodes, AVERAGES[name])
        # Many environments say nothing of success when time runs out.
        return sample[:0] if np.isnan(sample).all() else np.nan_to_num(sample)

    def _average(self, name: str, interval: Interval | None = None) -> Estimate:
        """The mean of a `_sample`, by default at the run's own confidence."""
        sample, confidence = self._sample(name), (interval or self).confidence
        if self._why_no_averages:
            return replace(NO_ESTIMATE, count=len(sample))
        if name == "success_rate" or sample.dtype == bool:
            return rate_estimate(sample.astype(float), confidence)
        if name in self._metric_names:
            mean, tail = mean_estimate(sample, confidence), heavy_tail(name, sample)
            return tail.opened(mean) if tail else mean
        mean = within(mean_estimate(sample, confidence), *self._possible(name))
        return self._tail.opened(mean) if self._tail and name.endswith("_return") else mean

    def _possible(self, name: str) -> tuple[float, float]:
        """What a mean over episodes could be, by the rewards and the time limit that they show."""
        episodes, rewards, longest = self._episodes, self._reward_range, math.inf
        truncated = episodes.length[episodes.terminated == 0]
        if len(truncated) and truncated.min() == episodes.length.max():
            longest = float(truncated.min())
        if name == "episode_length":
            return 1, longest
        if self._monitor_differs:
            return -math.inf, math.inf
        return rewards.means(
            episodes.reward, self.gamma if name == "discounted_return" else 1, longest
        )

    def _headlines(self) -> list[str]:
        """The lines above the table: the averages, the start value, and what could be missing."""
        start, *others = super()._headlines()
        if self.n_steps and self.unseen_share:
            others += textwrap.wrap(could_have_missed(self.unseen_share, [self]), 88)
        metrics = {
            format_label(name): x for name, x in self.metrics.items() if name != "success_rate"
        }
        if math.isnan(self.episode_return.value):
            missing = [f"{name}: unknown, for lack of whole episodes" for name in metrics]
            return [start, *missing, *others]
        success = f", success rate {self.success_rate}" if self.success_rate.count else ""
        lines = [
            f"Episode return: {self.episode_return}{success}, over "
            f"{plural(self.episode_return.count, 'episode')} of "
            f"{self.episode_length.value:,.1f} steps"
        ]
        lines += [f"{name}: {estimate}" for name, estimate in metrics.items()]
        if self._is_truncated and self.gamma < 1:
            lines.append(f"Discounted return, within the time limit: {self.discounted_return}")
        if self._is_truncated or self.gamma < 1 or self._monitor_differs:
            lines.append(start)  # Else it is the episode return again.
        if math.isnan(self.episode_return.low) and self.episode_return.count > 1:
            others.append("All episodes had the same return, so its noise cannot be measured.")
        return [*lines, *others]


def could_have_missed(share: float, runs: list[Evaluation]) -> str:
    """A sentence on the greatest ``share`` of an outcome that these runs could have missed."""
    percent = f"{float(f'{100 * share:.2g}'):g}%"
    text = f"A rare outcome, beyond all that were seen, could still come in up to {percent} of"
    if endless := [max(run._unfinished, default=0) for run in runs if not run._episodes.n]:
        return (
            f"{text} stretches of {STEPS_PER_TRIAL} steps. The run also cannot show what happens "
            f"more than {plural(min(endless), 'step')} after a reset."
        )
    return f"{text} episodes."
