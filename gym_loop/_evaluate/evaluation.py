"""What `evaluate` returns."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from gym_loop._base.checks import Array
from gym_loop._base.notes import EPISODES, Note, doubting
from gym_loop._base.text import plural
from gym_loop._estimators.base import Estimator
from gym_loop._evaluate.episodes import Episodes
from gym_loop._intervals.interval import Interval
from gym_loop._intervals.means import mean_estimate, rate_estimate, within
from gym_loop._intervals.ranges import RewardRange
from gym_loop._intervals.results import NO_ESTIMATE, Estimate, StateValues
from gym_loop._intervals.summary import SMALL_SHARE, beyond_note
from gym_loop._offline.average import reward_per_step
from gym_loop._offline.checked import Checked
from gym_loop._offline.monte_carlo import Rests, Returns
from gym_loop._offline.trajectory import Trajectory

Answer = TypeVar("Answer")
# The averages over episodes, and the column of `Episodes` that each is of.
AVERAGES = {
    "episode_return": "reward",
    "discounted_return": "discounted_reward",
    "episode_length": "length",
    "success_rate": "success",
}


@dataclass(frozen=True)
class StartFromEpisodes:
    """The Monte Carlo start value, for when there are no states to bootstrap from after a cut.

    Its interval spans all that the rewards could add up to there.
    """

    episodes: Episodes
    gamma: float
    reward_range: RewardRange

    def estimate(self, interval: Interval) -> Estimate:
        if not self.episodes.n:
            return NO_ESTIMATE
        possible = interval.return_range or self.reward_range.or_ending().returns(self.gamma)
        return self._returns.estimates(self._rests(interval), interval, possible)[0]

    def notes(self, interval: Interval, steps_each: list[int]) -> list[Note]:
        """``steps_each`` has the steps that each environment took."""
        if not self.episodes.n:
            text = "No episode has ended, so there is no start value. Raise n_steps"
            if len(steps_each) > 1:
                text = (
                    f"Each of the {len(steps_each)} environments took {max(steps_each):,} steps at "
                    "most, and not all have ended an episode, so there is no start value. Lower "
                    "n_envs, raise n_steps"
                )
            return [Note("no_episodes", f"{text}, or add a time limit.")]
        share = self._returns.unknown_share(self._rests(interval))[0]
        if share <= (0 if self.gamma == 1 else SMALL_SHARE):
            return []
        return [beyond_note("beyond_time_limit", share, "no state's value tells what follows")]

    @property
    def _returns(self) -> Returns:
        episodes = self.episodes
        discount = np.where(episodes.terminated, 0, self.gamma**episodes.length)
        return Returns(episodes.discounted_reward, discount, np.zeros(episodes.n, dtype=int))

    def _rests(self, interval: Interval) -> Rests:
        possible = interval.return_range or self.reward_range.returns(self.gamma)
        return Rests.unknown(self.episodes.n, possible)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Evaluation(StateValues):
    """`StateValues`, with the run's estimator and plain averages over its whole episodes.

    The values ignore the time limit, as a critic's do. The averages stop at it. Where an SB3
    ``Monitor`` reports episodes, their returns and lengths are the Monitor's.

    Attributes:
        converged: Whether ``precision`` was reached.
        estimator: To save or to merge. It has no Markov check: ask ``trajectory`` instead.
        trajectory: The latest ``keep_steps`` steps; None if nothing was kept.
    """

    converged: bool
    estimator: Estimator = field(repr=False)
    trajectory: Trajectory | None = field(repr=False)
    _episodes: Episodes
    _checked: Checked
    _monitor_differs: bool  # Whether a Monitor's returns are not the sums of the agent's rewards.
    _start_from_episodes: StartFromEpisodes | None
    _rewards: list[Array]  # Of each stream's first steps, if there is no trajectory to hold them.
    _unfinished: list[int]  # The length of each episode that was under way when its steps stopped.
    _n_envs: int

    @property
    def episodes(self) -> dict[str, Array]:
        """Those that count, as columns: return, discounted_return, length and terminated."""
        return self._episodes.totals.columns(self._episodes.terminated)

    @cached_property
    def episode_return(self) -> Estimate:
        """The undiscounted return, as SB3 reports it."""
        return self._average("episode_return", Interval(self.confidence))

    @cached_property
    def discounted_return(self) -> Estimate:
        """The discounted return, up to the episode's end."""
        return self._average("discounted_return", Interval(self.confidence))

    @cached_property
    def episode_length(self) -> Estimate:
        """The number of steps."""
        return self._average("episode_length", Interval(self.confidence))

    @cached_property
    def success_rate(self) -> Estimate:
        """The mean of ``info["is_success"]`` on an episode's last step."""
        return self._average("success_rate", Interval(self.confidence))

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON data, with None for NaN and lists for tuples."""
        return super().to_dict() | {name: getattr(self, name).to_dict() for name in AVERAGES}

    def _values_with(self, interval: Interval) -> StateValues:
        return self._once(self._checked.values, interval, self._names)

    def _average_reward(self, interval: Interval) -> tuple[Estimate, list[Note]]:
        return self._once(self._long_run, interval)

    def _once(self, function: Callable[..., Answer], *arguments: Any) -> Answer:
        """A race asks again at every look, though only one policy may have moved."""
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
        """One of `AVERAGES`, for each episode."""
        sample: Array = getattr(self._episodes, AVERAGES[name])
        # Many environments say nothing of success when time runs out.
        return sample[:0] if np.isnan(sample).all() else np.nan_to_num(sample)

    def _average(self, name: str, interval: Interval) -> Estimate:
        if doubting(self.notes, EPISODES):
            return replace(NO_ESTIMATE, count=len(self._sample(name)))
        if name == "success_rate":
            return rate_estimate(self._sample(name), interval.confidence)
        mean = within(mean_estimate(self._sample(name), interval.confidence), *self._possible(name))
        return self._tail.opened(mean) if self._tail and name.endswith("_return") else mean

    def _possible(self, name: str) -> tuple[float, float]:
        """What a mean over episodes could be, by the rewards and the time limit that they show."""
        episodes, rewards, longest = self._episodes, self._reward_range, math.inf
        cut = episodes.length[episodes.terminated == 0]
        if len(cut) and cut.min() == episodes.length.max():
            longest = float(cut.min())
        if name == "episode_length":
            return 1, longest
        if self._monitor_differs:
            return -math.inf, math.inf
        return rewards.means(episodes.n, self.gamma if name == "discounted_return" else 1, longest)

    def _headlines(self) -> list[str]:
        start, *others = super()._headlines()
        if math.isnan(self.episode_return.value):
            return [start, *others]
        success = f", success rate {self.success_rate}" if self.success_rate.count else ""
        lines = [
            f"Episode return: {self.episode_return}{success}, over "
            f"{plural(self.episode_return.count, 'episode')} of "
            f"{self.episode_length.value:,.1f} steps"
        ]
        if self._is_cut and self.gamma < 1:
            lines.append(f"Discounted return, within the time limit: {self.discounted_return}")
        if self._is_cut or self.gamma < 1 or self._monitor_differs:
            lines.append(start)  # Else it is the episode return again.
        return [*lines, *others]
