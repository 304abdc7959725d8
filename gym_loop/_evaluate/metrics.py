"""What policies are ranked by. `compare`, its plot and the command line take theirs from here."""

import math
from collections.abc import Iterable

import numpy as np

from gym_loop._base.checks import Array, check_choice
from gym_loop._base.notes import Note
from gym_loop._base.text import format_label
from gym_loop._evaluate.evaluation import Evaluation
from gym_loop._intervals.interval import Interval
from gym_loop._intervals.results import Estimate
from gym_loop._offline.average import episode_rates


class Metric:
    """One number of an `Evaluation`, of which more is better.

    Attributes:
        name: As users give it, in ``by=``.
        title: As it is printed.
        of_episodes: Whether it is a mean over whole episodes, which can be paired by their seeds.
        of_states: Whether it rests on the states' values, where there are states.
        is_discounted: Whether the rewards in it are.
        needs_steps: Whether it is worked out from the kept steps.
        if_missing: Why a run may have no sample of it, and what to do.
    """

    of_episodes = of_states = is_discounted = needs_steps = False
    if_missing = ""

    def __init__(self, name: str, title: str) -> None:
        self.name, self.title = name, title

    def read(self, run: Evaluation) -> Estimate:
        """The metric of a run, as the run itself gives it."""
        raise NotImplementedError

    def estimate(self, run: Evaluation, interval: Interval) -> Estimate:
        """The metric with another interval, while the estimator is as the run left it."""
        raise NotImplementedError

    def doubts(self, run: Evaluation) -> list[Note]:
        """The notes on why the metric's interval cannot be relied on; empty if it can."""
        raise NotImplementedError

    def outcomes(self, run: Evaluation) -> Array:
        """For each episode, what the metric would be if all episodes went as that one did."""
        raise NotImplementedError

    def possible(self, run: Evaluation) -> tuple[float, float]:
        """The outcomes that the run's rewards could add up to."""
        return run._reward_range.returns(run.gamma if self.is_discounted else 1)

    def n_trials(self, run: Evaluation) -> float:
        """The episodes that it rests on. One that seems endless counts by its steps."""
        if self.needs_whole_episodes(run):
            return len(self.outcomes(run))
        return run._n_trials

    def is_bounded(self, interval: Interval) -> bool:
        """Whether its outcomes have a known range, all of which its intervals allow for."""
        return self.of_states and interval.return_range is not None

    def differences(self, one: Evaluation, other: Evaluation) -> Array:
        """The differences between the episodes of two runs that had the same seed."""
        raise NotImplementedError

    def needs_whole_episodes(self, run: Evaluation) -> bool:
        """Whether the steps of an episode that has not ended are lost on it."""
        return self.of_episodes or (self.of_states and not run._has_states)


class StartValue(Metric):
    """The discounted value of where episodes begin."""

    of_states = is_discounted = True

    def read(self, run: Evaluation) -> Estimate:
        return run.start

    def estimate(self, run: Evaluation, interval: Interval) -> Estimate:
        return run._values_with(interval).start

    def doubts(self, run: Evaluation) -> list[Note]:
        return [run._why_no_start] if run._why_no_start else []

    def outcomes(self, run: Evaluation) -> Array:
        return run._episodes.discounted_reward


class EpisodeAverage(Metric):
    """The mean of one number for each episode."""

    of_episodes = True

    def __init__(
        self, name: str, title: str, if_missing: str = "", is_discounted: bool = False
    ) -> None:
        super().__init__(name, title)
        self.is_discounted = is_discounted
        self.if_missing = if_missing or "no episode ended. Raise n_steps, or add a time limit"

    def read(self, run: Evaluation) -> Estimate:
        return run._once(run._average, self.name)

    def estimate(self, run: Evaluation, interval: Interval) -> Estimate:
        return run._average(self.name, interval)

    def doubts(self, run: Evaluation) -> list[Note]:
        return [run._why_no_averages] if run._why_no_averages else []

    def outcomes(self, run: Evaluation) -> Array:
        return run._sample(self.name).astype(float)

    def is_bounded(self, interval: Interval) -> bool:
        return self.name == "success_rate"

    def differences(self, one: Evaluation, other: Evaluation) -> Array:
        ours, theirs = self.outcomes(one), self.outcomes(other)
        if not (len(ours) and len(theirs)):
            return np.zeros(0)
        keys = [run._episodes.rollout * 2**32 + run._episodes.place for run in (one, other)]
        _, in_ours, in_theirs = np.intersect1d(keys[0], keys[1], return_indices=True)
        return np.asarray(ours[in_ours] - theirs[in_theirs])


class UserAverage(EpisodeAverage):
    """The mean of one of the user's ``metrics``, of whose range the rewards say nothing."""

    def possible(self, run: Evaluation) -> tuple[float, float]:
        return -math.inf, math.inf


class AverageReward(Metric):
    """The reward per step in the long run."""

    needs_steps = True

    def read(self, run: Evaluation) -> Estimate:
        return self.estimate(run, Interval(run.confidence))

    def estimate(self, run: Evaluation, interval: Interval) -> Estimate:
        return run._average_reward(interval)[0]

    def doubts(self, run: Evaluation) -> list[Note]:
        reasons = run._average_reward(Interval(run.confidence))[1]
        if run._why_no_averages and run._checked.choice.start_from_episodes:
            return [run._why_no_averages, *reasons]  # It rests on those episodes too.
        return reasons

    def outcomes(self, run: Evaluation) -> Array:
        return episode_rates(run._episodes.totals) if run._episodes.n else np.zeros(0)

    def possible(self, run: Evaluation) -> tuple[float, float]:
        return run._reward_range.least, run._reward_range.greatest


VALUE = StartValue("value", "start value")
METRICS = {
    metric.name: metric
    for metric in (
        VALUE,
        EpisodeAverage("episode_return", "episode return"),
        EpisodeAverage("discounted_return", "discounted return", is_discounted=True),
        EpisodeAverage(
            "success_rate",
            "success rate",
            "no episode ended with info['is_success']. Have the environment set it, or change by=",
        ),
        AverageReward("average_reward", "average reward"),
    )
}


def as_metric(argument: str, name: str, user_metrics: Iterable[str] = ()) -> Metric:
    """The metric that the value ``name`` of an argument stands for."""
    check_choice(argument, name, tuple(dict.fromkeys([*METRICS, *user_metrics])))
    return METRICS.get(name) or UserAverage(name, format_label(name))
