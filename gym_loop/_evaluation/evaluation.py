"""What `evaluate` returns."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from gym_loop._analysis.episodes import as_columns, mean_estimate, rate_estimate
from gym_loop._analysis.trajectory import Trajectory
from gym_loop._checks import Array
from gym_loop._core.intervals import Interval
from gym_loop._core.results import Estimate, StateValues
from gym_loop._estimators.base import Estimator, estimate_with
from gym_loop._evaluation.episodes import Episodes
from gym_loop._text import plural

FIGURES = ("episode_return", "discounted_return", "episode_length", "success_rate")


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation(StateValues):
    """`StateValues`, with the run's estimator and plain averages over its whole episodes.

    The values ignore the time limit, as a critic's do. The averages stop at it. Where an SB3
    ``Monitor`` reports episodes, their returns and lengths are the Monitor's.

    Attributes:
        converged: Whether ``precision`` was asked for and reached, with a sound interval.
        estimator: The estimator, to save, to merge or to read at another confidence.
        trajectory: The latest ``keep_steps`` steps; None if nothing was kept.
    """

    converged: bool
    estimator: Estimator
    trajectory: Trajectory | None
    _episodes: Episodes
    _start_from_episodes: Callable[[Interval], Estimate] | None

    @property
    def episodes(self) -> dict[str, Array]:
        """Those that count, as columns: return, discounted_return, length and terminated."""
        return as_columns(self._episodes.sums, self._episodes.terminated)

    @cached_property
    def episode_return(self) -> Estimate:
        """The undiscounted return, as SB3 reports it."""
        return figure_of(self, "episode_return", self.confidence)

    @cached_property
    def discounted_return(self) -> Estimate:
        """The discounted return, up to the episode's end."""
        return figure_of(self, "discounted_return", self.confidence)

    @cached_property
    def episode_length(self) -> Estimate:
        """The number of steps."""
        return figure_of(self, "episode_length", self.confidence)

    @cached_property
    def success_rate(self) -> Estimate:
        """The share of episodes that ended with a true ``info["is_success"]``."""
        return figure_of(self, "success_rate", self.confidence)

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON data, with None for NaN and lists for tuples."""
        averages = {name: getattr(self, name).to_dict() for name in FIGURES}
        return {**super().to_dict(), "converged": self.converged, **averages}

    def _headlines(self) -> list[str]:
        lines = super()._headlines()
        if count := self.episode_return.count:
            success = f", success {self.success_rate}" if self.success_rate.count else ""
            lines += [
                f"Mean of {plural(count, 'episode')}: undiscounted return {self.episode_return}, "
                f"length {self.episode_length.value:,.1f}{success}",
                f"Mean discounted return, up to each episode's end: {self.discounted_return}",
            ]
        return lines


def episodes_of(result: Evaluation) -> Episodes:
    return result._episodes


def sample_of(result: Evaluation, figure: str) -> Array:
    """One of `FIGURES`, for each episode."""
    if figure != "success_rate":
        return result._episodes.sums[:, FIGURES.index(figure)]
    # Many environments say nothing of success when time runs out.
    told = result._episodes.success
    return told[:0] if np.isnan(told).all() else np.nan_to_num(told)


def figure_of(result: Evaluation, figure: str, confidence: float, span: float = 0.0) -> Estimate:
    if figure == "success_rate":
        return rate_estimate(sample_of(result, figure), confidence)
    return mean_estimate(sample_of(result, figure), confidence, span)


def start_of(result: Evaluation, interval: Interval) -> Estimate:
    """The start value with another interval, while the estimator is as the run left it."""
    if result._start_from_episodes:
        return result._start_from_episodes(interval)
    return estimate_with(result.estimator, interval).start


class Interrupted(KeyboardInterrupt):
    """Ctrl-C stopped `evaluate`, `evaluate_actions` or `compare`.

    Attributes:
        result: The result so far.
    """

    def __init__(self, result: Any) -> None:
        super().__init__("the result so far is in this exception's .result")
        self.result = result
