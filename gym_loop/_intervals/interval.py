"""Which interval is wanted, and the guaranteed one, which docs/theory.md derives."""

from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np
import scipy

from gym_loop._base.checks import Array, as_probability, as_range, check_choice
from gym_loop._solve.equations import Equations
from gym_loop._solve.moments import Extremes

_BETS = 0.5 ** np.arange(1, 25)
_BET_COSTS = -np.log1p(-_BETS) - _BETS


@dataclass(frozen=True)
class Interval:
    """The kind of interval that the user wants, and its confidence level."""

    confidence: float
    guaranteed: bool = False
    return_range: tuple[float, float] | None = None

    @classmethod
    def parse(cls, confidence: float, interval: str, return_range: Any) -> "Interval":
        """Check the arguments ``confidence``, ``interval`` and ``return_range``."""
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
    """The normal quantile of a two-sided interval: 1.96 for a confidence of 0.95."""
    return -NormalDist().inv_cdf((1 - confidence) / 2)


def t_score(confidence: float, n: Any) -> Any:
    """Student's counterpart of `z_score`, for the mean of ``n`` independent samples."""
    return scipy.special.stdtrit(n - 1, (1 + confidence) / 2)


def guaranteed_bounds(equations: Equations, interval: Interval, n_rows: int) -> tuple[Array, Array]:
    """An empirical-Bernstein confidence sequence: it holds for all rows and times at once."""
    assert interval.return_range is not None
    low, high = interval.return_range
    width, moments = high - low, equations.moments
    log_odds = np.log(2 * len(_BETS) * n_rows * (n_rows + 1) / (1 - interval.confidence))
    half: Array = np.maximum(equations.values - low, high - equations.values)
    for _ in range(100):
        # From the estimate to the truth, a segment's Z moves by at most U·own + Γ·onward.
        at_source = half[equations.source]
        onward = np.where(
            equations.linked, at_source + half[equations.target], width * equations.unvalued
        )
        mean_move = moments.decay * at_source + (1 - moments.decay) * onward
        moves = equations.total(
            moments.size * mean_move**2 + moments.scatter * (at_source - onward) ** 2
        )
        variation = (np.sqrt(equations.squared_errors) + np.sqrt(moves)) ** 2
        bound = np.full(len(half), np.inf)
        for bet, cost in zip(_BETS, _BET_COSTS, strict=True):
            bound = np.minimum(bound, (log_odds * width + cost * variation / width) / bet)
        previous = half
        half = np.minimum(half, equations.solve(bound) + equations.unsupported * width)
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
