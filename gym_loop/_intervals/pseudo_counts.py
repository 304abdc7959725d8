"""The pseudo-count correction, by which an interval allows for an outcome not yet seen.

A plain normal interval is too narrow while a rare outcome is missing from the data. So z²
pseudo-counts of the worst outcome are added to one row, the one where they would matter most, as
Agresti and Coull (1998) do for a proportion.

Arrays of two rows hold the side below an estimate, and the side above it.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from gym_loop._base.checks import Array
from gym_loop._intervals.interval import Interval, z_score
from gym_loop._intervals.ranges import RewardRange
from gym_loop._solve.equations import Equations, Errors

_ANYTHING = (-math.inf, math.inf)


def widened(z: float, stderr: Any, unseen: Any, t: Any = None) -> Any:
    """z standard errors, widened for z² pseudo-counts that each move the estimate by ``unseen``.

    Student's ``t`` allows for a standard error that is itself uncertain. It adds no pseudo-count.
    """
    return np.hypot((z if t is None else t) * stderr, z**2 * unseen)


class PseudoCountCorrection(NamedTuple):
    """The scale of an unseen outcome, and the intervals that allow for z² of them.

    Attributes:
        z: The standard errors on each side.
        span: The greatest TD error of an unseen outcome; 0 if the data says nothing of that.
        usual: The least and greatest value that it may lead to.
        possible: What the rewards could add up to.
        reward_range: How far an unseen reward may lie from those of its row.
        onward: The discount on the state that it leads to; 0 if it may be a termination.
        saturates: Whether there is enough data to say how far pseudo-counts can move a value.
        unsupported: How far below and above its stand-in an unsupported value may lie.
        outermost: The least and greatest value that it may have.
    """

    z: float
    span: float
    usual: tuple[float, float] = _ANYTHING
    possible: tuple[float, float] = _ANYTHING
    reward_range: float = 0.0
    onward: float = 0.0
    saturates: bool = True
    unsupported: tuple[float, float] | None = None
    outermost: tuple[float, float] = _ANYTHING

    @classmethod
    def of(
        cls, values: Array, seen: RewardRange, gamma: float, interval: Interval
    ) -> "PseudoCountCorrection":
        """Take the scale from a declared ``return_range``, or else from the rewards and values
        seen.
        """
        z = z_score(interval.confidence)
        if declared := interval.return_range:
            return cls(z, declared[1] - declared[0], declared, declared)
        rewards, reached = [seen.least, seen.greatest], values
        if seen.terminates:  # Then 0 is the reward and the value of what follows.
            rewards, reached = [*rewards, 0.0], np.append(values, 0.0)
        span = float(max(np.ptp(rewards), np.ptp(reached))) if len(values) else 0.0
        if not span > 1e-9 * np.abs(values).max(initial=0):
            return cls(z, 0.0)
        usual = [values.min(), values.max(), *rewards]
        if not seen.terminates:  # Then a reward is never a whole return: some value follows it.
            usual += [rewards[0] + gamma * values.min(), rewards[1] + gamma * values.max()]
        return cls(
            z,
            span,
            usual=(min(usual), max(usual)),
            possible=seen.returns(gamma),
            reward_range=float(np.ptp(rewards)),
            onward=0.0 if seen.terminates else gamma,
        )

    def outcomes(self, values: Array, count: Array, echo: Array, reward_range: Any = None) -> Array:
        """The TD error of one pseudo-count in each row, on each side, less what it takes back.

        As pseudo-counts move a value towards themselves, their own error shrinks. The
        Sherman-Morrison formula gives that exactly.

        Args:
            values: The value of each row.
            count: The samples behind each row.
            echo: How far a pseudo-count with an error of 1 shrinks its own error, to first order.
            reward_range: That of each row, where the data shows more than `reward_range`.
        """
        if not self.saturates:
            return np.full((2, len(values)), self.span)
        reach = np.minimum(self.span, np.abs(values - np.reshape(self.usual, (2, 1))))
        rewards = self.reward_range if reward_range is None else reward_range
        jump, saturation = reach / (1 + self.z**2 * echo), count / (count + self.z**2)
        if self.onward:  # Then both can come in one step.
            return np.asarray(jump + rewards * saturation)
        return np.asarray(np.maximum(jump, np.minimum(rewards, reach) * saturation))

    def echoes(self, equations: Equations, known: Array) -> Array:
        """A⁻¹ⱼⱼ − γ·A⁻¹ₓⱼ for each row j, where x has the least value, or the greatest."""
        diagonal = equations.inverse_diagonal()
        if not (self.onward and known.any() and equations.is_small):
            return np.array([(1 - self.onward) * diagonal] * 2)
        values = np.where(known, equations.values, np.nan)
        from_extremes = equations.inverse_rows(
            np.array([np.nanargmin(values), np.nanargmax(values)])
        )
        echoes: Array = (diagonal - self.onward * from_extremes).clip(0)
        return echoes

    def half_widths(self, errors: Errors, unsupported: Array, z: float | None = None) -> Array:
        """√((z·stderr)² + (z²·shift)²) on each side, plus the range of the unsupported share."""
        unsupported_range = np.reshape(self.unsupported or (self.span, self.span), (2, 1))
        halves: Array = (
            widened(z or self.z, errors.stderr, errors.unseen) + unsupported * unsupported_range
        )
        return halves

    def bounds(self, values: Array, errors: Errors, unsupported: Array) -> tuple[Array, Array]:
        """The lower and upper bounds, kept to what the rewards could add up to."""
        to_usual = np.hypot(self.z * errors.stderr, values - np.reshape(self.usual, (2, 1)))
        if self.unsupported:  # What was never tried may lie beyond all that is usual.
            further = to_usual + unsupported * np.reshape(self.unsupported, (2, 1))
            to_outermost = np.abs(values - np.reshape(self.outermost, (2, 1)))
            to_usual = np.maximum(to_usual, np.minimum(further, to_outermost))
        down, up = np.minimum(self.half_widths(errors, unsupported), to_usual)
        low, high = np.clip([values - down, values + up], *self.possible)
        return np.minimum(low, values), np.maximum(high, values)
