"""What `evaluate` returns."""

from dataclasses import dataclass
from typing import Any

from gym_loop._analysis.trajectory import Trajectory
from gym_loop._core.results import Estimate, StateValues
from gym_loop._estimators.base import Estimator
from gym_loop._evaluation.episodes import FIGURES
from gym_loop._text import plural


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation(StateValues):
    """`StateValues`, with the run's estimator and plain averages over its whole episodes.

    The values ignore the time limit, as a critic's do. The averages stop at it.

    Attributes:
        converged: Whether ``precision`` was asked for and reached, with a sound interval.
        estimator: The estimator, to save, to merge or to read at another confidence.
        episode_return: The undiscounted return, as SB3 reports it.
        discounted_return: The discounted return, up to the episode's end.
        episode_length: The number of steps.
        success_rate: The share of episodes that ended with a true ``info["is_success"]``.
        trajectory: The latest ``keep_steps`` steps; None if nothing was kept.
    """

    converged: bool
    estimator: Estimator
    episode_return: Estimate
    discounted_return: Estimate
    episode_length: Estimate
    success_rate: Estimate
    trajectory: Trajectory | None

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON data, with None for NaN and lists for tuples."""
        averages = {name: getattr(self, name).to_dict() for name in FIGURES}
        return {**super().to_dict(), "converged": self.converged, **averages}

    def _headlines(self) -> list[str]:
        lines = super()._headlines()
        if count := self.episode_return.count:
            success = f", success {self.success_rate}" if self.success_rate.count else ""
            lines.append(
                f"Mean of {plural(count, 'episode')}: undiscounted return {self.episode_return}, "
                f"length {self.episode_length.value:,.1f}{success}"
            )
        return lines


class Interrupted(KeyboardInterrupt):
    """Ctrl-C stopped `evaluate` or `compare`.

    Attributes:
        result: The `Evaluation` or `Comparison` so far.
    """

    def __init__(self, result: Any) -> None:
        super().__init__("the result so far is in this exception's .result")
        self.result = result
