"""What `evaluate` returns."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from gym_loop._checks import Array
from gym_loop._core.states import Names
from gym_loop._estimators.base import Estimator, estimate_with, feed
from gym_loop._results import Details, Estimate, StateValues, details, fields_of
from gym_loop._rollout.episodes import EpisodeLog, Episodes, StartFromEpisodes, together
from gym_loop._rollout.rollout import NO_STATES_NOTES, Stretch
from gym_loop._stats import markov
from gym_loop._stats.episodes import as_columns, mean_estimate, rate_estimate
from gym_loop._stats.intervals import Interval
from gym_loop._text import plural
from gym_loop._trajectory import Trajectory, keeper_for, steps_of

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


_LONG_NOTE = (
    "A long episode was still running at the end, so the episode averages are missing or favour "
    "short episodes. Raise n_steps, or use fewer environments."
)
_MONITOR_NOTE = (
    "Episode returns and lengths are the Monitor's, as in SB3. They differ from what the agent "
    "gets, whose rewards the values and the discounted return are of."
)
_UNLIKE_NOTE = (
    "The sub-environments are unlike. The start value and the episode averages weigh them the "
    "same, but a state that several of them show has a blend of their values."
)


class Measurement:
    def __init__(
        self,
        estimator: Estimator,
        interval: Interval,
        keep_steps: int,
        name: Names,
    ) -> None:
        self._estimator, self._interval, self._name = estimator, interval, name
        self._keeper = keeper_for(estimator, keep_steps)
        self._streams: dict[int, list[int]] = {}
        self._logs: dict[int, EpisodeLog] = {}
        self._has_states, self._n_steps, self._n_ended = True, 0, 0
        self._rewards = math.inf, -math.inf

    def consume(self, run: int, bunch: list[Stretch]) -> None:
        if run not in self._logs:
            self._streams[run] = [self._estimator.new_stream() for _ in bunch]
            self._logs[run] = EpisodeLog(run, len(bunch), self._estimator.gamma)
        for env, stretch in enumerate(bunch):
            self._logs[run].add(env, stretch)
            steps, (least, greatest) = stretch.steps, self._rewards
            self._rewards = steps.rewards.min(initial=least), steps.rewards.max(initial=greatest)
            self._n_steps += len(steps)
            self._n_ended += len(stretch.reports)
            self._has_states &= bool(steps.here.all())
            if self._has_states:
                feed(self._estimator, self._streams[run][env], steps)
                if self._keeper:
                    self._keeper.add(run, env, steps)

    def values(self, run_notes: list[str]) -> tuple[StateValues, StartFromEpisodes | None]:
        """The values so far, and what gave their start value if the estimator did not."""
        has_states = self._has_states and not set(run_notes) & set(NO_STATES_NOTES)
        if has_states and not any(log.unlike() for log in self._logs.values()):
            return estimate_with(self._estimator, self._interval, self._name), None
        gamma, rewards = self._estimator.gamma, (float(self._rewards[0]), float(self._rewards[1]))
        source = StartFromEpisodes(self._episodes(as_reported=False), gamma, rewards)
        start, notes = source(self._interval), source.notes()
        if has_states:
            values = estimate_with(self._estimator, self._interval, self._name)
            return replace(values, start=start, notes=(_UNLIKE_NOTE, *notes, *values.notes)), source
        returns = source.episodes.sums[:, 1]
        nothing = Details(
            (),
            np.zeros((0, 5)),
            reward_range=rewards if self._n_steps else None,
            span=float(np.ptp(returns)) if len(returns) else 0.0,
            has_states=False,
        )
        counts = self._n_steps, self._n_ended
        return StateValues(
            nothing, start, gamma, self._interval.confidence, *counts, (*notes,)
        ), source

    def result(
        self,
        values: StateValues,
        source: StartFromEpisodes | None,
        converged: bool,
        notes: list[str],
    ) -> Evaluation:
        trajectory = None
        if self._keeper and details(values).has_states:
            trajectory = self._keeper.trajectory(self._name)
            values = markov.checked(values, self._estimator, steps_of(trajectory), self._name)
        logs = self._logs.values()
        notes = notes + [_LONG_NOTE] * any(log.left_a_long_one() for log in logs)
        notes += [_MONITOR_NOTE] * any(log.monitor_differs() for log in logs)
        return Evaluation(
            **fields_of(replace(values, notes=(*notes, *values.notes))),
            converged=converged and not details(values).doubts,
            estimator=self._estimator,
            trajectory=trajectory,
            _episodes=self._episodes(as_reported=True),
            _start_from_episodes=source,
        )

    def _episodes(self, *, as_reported: bool) -> Episodes:
        return together([log.counted(as_reported=as_reported) for log in self._logs.values()])
