"""The two intervals. docs/method.md and docs/guarantee.md derive them."""

import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from gym_loop._checks import Array, as_probability, as_range, check_choice
from gym_loop._core.equations import Equations, Errors
from gym_loop._core.moments import Extremes

_BETS = 0.5 ** np.arange(1, 25)
_BET_COSTS = -np.log1p(-_BETS) - _BETS


@dataclass(frozen=True)
class Interval:
    """Which interval is wanted.

    Attributes:
        borrowed_span: The span to use if this data shows none of its own.
    """

    confidence: float
    guaranteed: bool = False
    return_range: tuple[float, float] | None = None
    borrowed_span: float = 0.0

    @classmethod
    def parse(cls, confidence: float, interval: str, return_range: Any) -> "Interval":
        check_choice("interval", interval, ("normal", "guaranteed"))
        if return_range is not None:
            return_range = as_range("return_range", return_range)
        elif interval == "guaranteed":
            raise ValueError(
                "interval='guaranteed' needs return_range=(low, high), a range that holds every "
                "possible discounted return, got return_range=None"
            )
        return cls(as_probability("confidence", confidence), interval == "guaranteed", return_range)


def z_score(confidence: float) -> float:
    return -NormalDist().inv_cdf((1 - confidence) / 2)


def widened(z: float, stderr: Any, unseen: Any) -> Any:
    """z standard errors, widened for z² pseudo-counts that each move the estimate by ``unseen``."""
    return z * np.hypot(stderr, z * unseen)


class Allowance(NamedTuple):
    """What the intervals allow for an outcome that has not been seen yet.

    Attributes:
        z: The standard errors on each side.
        span: The size of such an outcome; 0 if the data says nothing of it.
        usual: The least and greatest value that it may lead to.
        possible: What the rewards could add up to.
    """

    z: float
    span: float
    usual: tuple[float, float]
    possible: tuple[float, float]

    @classmethod
    def of(cls, values: Array, extremes: Extremes, gamma: float, interval: Interval) -> "Allowance":
        z = z_score(interval.confidence)
        if declared := interval.return_range:
            return cls(z, declared[1] - declared[0], declared, declared)
        rewards, reached = [extremes.least_reward, extremes.greatest_reward], values
        if extremes.terminated:  # Then 0 is the reward and the value of what follows.
            rewards, reached = [*rewards, 0.0], np.append(values, 0.0)
        span = float(max(np.ptp(rewards), np.ptp(reached))) if len(values) else 0.0
        if not span > 1e-9 * np.abs(values).max(initial=0):
            anything = (-math.inf, math.inf)
            return cls(z, interval.borrowed_span, anything, anything)
        usual = [values.min(), values.max(), *rewards]
        if not extremes.terminated:  # Then a reward is never a whole return: some value follows it.
            usual += [rewards[0] + gamma * values.min(), rewards[1] + gamma * values.max()]
        return cls(z, span, (min(usual), max(usual)), possible_returns(extremes, gamma))

    def half_width(self, errors: Errors, unresolved: Array, z: float | None = None) -> Array:
        half: Array = widened(z or self.z, errors.stderr, self.span * errors.leverage)
        return half + unresolved * self.span

    def bounds(self, values: Array, errors: Errors, unresolved: Array) -> tuple[Array, Array]:
        half, noise = self.half_width(errors, unresolved), self.z * errors.stderr
        down, up = (np.minimum(half, np.hypot(noise, values - far)) for far in self.usual)
        low, high = np.clip([values - down, values + up], *self.possible)
        return np.minimum(low, values), np.maximum(high, values)


def possible_returns(extremes: Extremes, gamma: float) -> tuple[float, float]:
    """The least and greatest that the rewards seen could add up to."""
    rewards = [extremes.least_reward, extremes.greatest_reward]
    horizon = 1 / (1 - gamma) if gamma < 1 else math.inf
    totals = [reward * horizon if reward else 0.0 for reward in rewards]
    if extremes.terminated:
        totals += rewards
    return min(totals), max(totals)


def guaranteed_bounds(equations: Equations, interval: Interval, n_rows: int) -> tuple[Array, Array]:
    """An empirical-Bernstein confidence sequence: it holds for all rows and times at once."""
    assert interval.return_range is not None
    low, high = interval.return_range
    width, moments = high - low, equations.moments
    log_odds = np.log(2 * len(_BETS) * n_rows * (n_rows + 1) / (1 - interval.confidence))
    half: Array = np.maximum(equations.values - low, high - equations.values)
    for _ in range(100):
        # From the estimate to the truth, a segment's Z moves by at most U·own + Γ·onward.
        own = half[equations.source]
        onward = np.where(equations.linked, own + half[equations.target], width * equations.lost)
        mean_move = moments.decay * own + (1 - moments.decay) * onward
        moves = equations.total(moments.size * mean_move**2 + moments.scatter * (own - onward) ** 2)
        variation = (np.sqrt(equations.squared_errors) + np.sqrt(moves)) ** 2
        bound = np.full(len(half), np.inf)
        for bet, cost in zip(_BETS, _BET_COSTS, strict=True):
            bound = np.minimum(bound, (log_odds * width + cost * variation / width) / bet)
        previous = half
        half = np.minimum(half, equations.solve(bound) + equations.unresolved * width)
        if np.all(half >= previous * (1 - 1e-6)):
            break
    return np.clip(equations.values - half, low, high), np.clip(equations.values + half, low, high)


def check_return_range(
    return_range: tuple[float, float], gamma: float, extremes: Extremes, values: Array
) -> None:
    """Raise if the data rules the range out. ``values`` must be means of possible returns."""
    low, high = return_range
    slack = 1e-6 * max(abs(low), abs(high))  # Loops and float32 rewards are rounded.
    evidence = (
        ("a reward", extremes.least_reward, extremes.greatest_reward, gamma),
        ("a discounted return", extremes.least_return, extremes.greatest_return, 0),
        ("a value", values.min(initial=np.inf), values.max(initial=-np.inf), 0),
    )
    for what, least, greatest, rest in evidence:
        too_low, too_high = least + rest * high < low - slack, greatest + rest * low > high + slack
        if too_low or too_high:
            raise ValueError(
                f"the data contradicts return_range={return_range}: it shows that {what} of "
                f"{least if too_low else greatest:.7g} is possible. The range must hold every "
                "discounted return, with no time limit"
            )
