"""Means over episodes of which some are right-censored. They need no Markov state.

With S(t) the Kaplan-Meier share of episodes that last for more than t steps, and m(t) the mean
reward of step t among the episodes that were seen to take it, the mean return is Σ γᵗ·S(t)·m(t)
(Lin, Feuer, Etzioni and Wax, 1997). It assumes only that where the record of an episode stops says
nothing of how it would have gone on. Without censoring, it is the plain mean.
"""

import math

import numpy as np

from gym_loop._base.checks import Array
from gym_loop._base.notes import Note
from gym_loop._base.text import plural
from gym_loop._intervals.results import StateValues
from gym_loop._intervals.summary import SMALL_SHARE
from gym_loop._steps.steps import Steps


class Survival:
    """Kaplan-Meier means over the episodes of some steps, by the number of steps since their reset.

    Args:
        steps: A fragment that does not begin with a reset is left out.
        ends: Whether each step ends its episode. Where a fragment stops otherwise, it is censored.
        horizon: The most steps of an episode that count.

    Attributes:
        n_episodes: Those that are known from their reset on.
        reach: The steps that the means cover: as far as enough episodes were followed.
        beyond: The share of episodes that go on past ``reach``, though the horizon allows it.
    """

    def __init__(self, steps: Steps, ends: Array, horizon: float = math.inf) -> None:
        starts, age = steps.starts_fragment, steps.age
        fragment = np.cumsum(starts, dtype=np.intc) - 1
        is_known = steps.begins[starts]
        self.n_episodes = int(is_known.sum())
        counted = is_known[fragment] & (age < horizon)
        at_risk = np.bincount(age[counted])
        going_on = 1 - np.bincount(age[counted & ends], minlength=len(at_risk)) / at_risk
        alive = np.append(1, np.cumprod(going_on))
        # Where one episode would stand for a large share of all, too few were followed that far.
        weights = alive[:-1] / at_risk
        is_thin = weights > max(SMALL_SHARE, 2 / max(self.n_episodes, 1))
        self.reach = reach = int(is_thin.argmax()) if is_thin.any() else len(at_risk)
        self.beyond = float(alive[reach]) if reach < horizon else 0.0

        self._counted = counted = counted & (age < reach)
        self._age, self._goes_on = age[counted], ~ends[counted]
        self._episode = (np.cumsum(is_known) - 1)[fragment[counted]]
        self._at_risk, self._going_on, self._alive = (
            at_risk[:reach],
            going_on[:reach],
            alive[:reach],
        )

    def mean(self, per_step: Array, gamma: float = 1) -> float:
        """The mean over episodes of the discounted sum of a number that each step has."""
        sums = np.bincount(self._age, per_step[self._counted], self.reach)
        return float(gamma ** np.arange(self.reach) * self._alive @ (sums / self._at_risk))

    def sample(self, per_step: Array) -> Array:
        """A pseudo-value for each episode. Their mean is `mean`, and it errs as a sample's would.

        Each is that mean plus the episode's influence on it, so an episode's steps may depend on
        each other in any way. Without censoring they are the episodes' own totals.
        """
        numbers, age = per_step[self._counted].astype(float), self._age
        means = np.bincount(age, numbers, self.reach) / self._at_risk
        alive_sums = np.cumsum((self._alive * means)[::-1])[::-1]
        to_come = np.append(alive_sums / self._alive, 0)  # The mean total from each step on.
        surprises = numbers + self._goes_on * to_come[age + 1] - to_come[age]
        weights = self.n_episodes * self._alive / self._at_risk
        sample = to_come[0] + np.bincount(self._episode, weights[age] * surprises, self.n_episodes)
        if np.allclose(weights, 1):  # The totals themselves are free of rounding.
            return np.bincount(self._episode, numbers, self.n_episodes)
        return np.asarray(sample)


def extrapolation_notes(steps: Steps, values: StateValues) -> list[Note]:
    """A note on how much of a censored log's start value lies past the episode lengths seen."""
    if math.isnan(values.start.value):
        return []
    survival = Survival(steps, steps.terminated)
    if not survival.reach or survival.beyond * values.gamma**survival.reach <= SMALL_SHARE:
        return []
    within = survival.mean(steps.reward, values.gamma)
    return [beyond_episodes_note("start value", values.start.value, within, survival.reach)]


def beyond_episodes_note(title: str, whole: float, within: float, longest: int) -> Note:
    """A note on an estimate of which the part ``within`` comes in the first ``longest`` steps."""
    rest = "The rest"
    if whole and 0 <= within / whole <= 1:
        rest = f"The other {1 - within / whole:.0%}"
    text = (
        f"Of the {title} of {whole:.4g}, {within:.4g} comes in the first "
        f"{plural(longest, 'step')}, which is as far as episodes were followed. {rest} is "
        "extrapolated: later steps are taken to go as the earlier ones did from the same state."
    )
    return Note("beyond_episodes", text)
