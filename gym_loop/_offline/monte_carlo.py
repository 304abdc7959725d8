"""Plain means of discounted returns, which need no Markov state. See docs/method.md.

An observation that is not Markov still has a value: the mean return after a visit to it (Singh,
Jaakkola and Jordan, 1994).
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gym_loop._base.arrays import blocks_at
from gym_loop._base.checks import Array
from gym_loop._base.notes import Note
from gym_loop._estimators.kinds import LoopEstimator
from gym_loop._intervals.interval import Interval, t_score, z_score
from gym_loop._intervals.means import Totals, mean_estimate, returns_to_go, varies
from gym_loop._intervals.pseudo_counts import widened
from gym_loop._intervals.ranges import RewardRange, extremes
from gym_loop._intervals.results import NO_ESTIMATE, Estimate, Estimates, StateValues
from gym_loop._intervals.summary import SMALL_SHARE, beyond_note
from gym_loop._solve.equations import MOSTLY_UNKNOWN
from gym_loop._steps.steps import Steps

_BATCHES = 20
_HORIZONS_LEFT_OUT = 7


class Continuations(NamedTuple):
    """What follows some truncations: it lies from ``low`` to ``high``, and is worth ``value`` if
    that is not NaN.
    """

    value: Array
    low: Array
    high: Array

    @classmethod
    def unknown(cls, n: int, possible: tuple[float, float]) -> "Continuations":
        return cls(np.full(n, np.nan), *(np.full(n, float(bound)) for bound in possible))


@dataclass(frozen=True)
class MonteCarlo:
    """The means of some discounted returns, as far as the steps go. Past a truncation they are
    bounded.

    Attributes:
        reward: Each return's discounted reward up to where its fragment stops.
        discount: The discount on what follows; 0 after a termination.
        fragment: Which fragment it is of, and so which of the `Continuations` follows it.
        group: The mean that it counts towards.
        batch: Returns of different batches are independent: whole episodes, or long stretches of a
            fragment that never ends. None if all returns are independent.
        stretch: Returns of one stretch, which is an effective horizon long, share their outcomes.
    """

    reward: Array
    discount: Array
    fragment: Array
    group: Array
    batch: Array | None = None
    stretch: Array | None = None

    @classmethod
    def of_episodes(cls, reward: Array, discount: Array) -> "MonteCarlo":
        """One mean, of the returns from the starts of whole episodes."""
        return cls(reward, discount, np.arange(len(reward)), np.zeros(len(reward), dtype=int))

    @classmethod
    def of_visits(cls, steps: Steps, gamma: float) -> tuple["MonteCarlo", Array]:
        """A mean for each row, of the returns after its visits. Also each fragment's last step."""
        starts = steps.starts_fragment
        firsts = np.flatnonzero(starts)
        lengths = np.diff(firsts, append=len(steps))
        lasts = firsts + lengths - 1
        fragment = np.repeat(np.arange(len(firsts), dtype=np.intc), lengths)
        age = steps.age
        powers = gamma ** np.arange(lengths.max() + 1.0)
        discount = powers[lengths.astype(np.intc)[fragment] - age]
        discount[steps.terminated[lasts][fragment]] = 0
        horizon = min(1 / (1 - gamma) if gamma < 1 else math.inf, len(steps))
        batch = stretch = fragment
        if not steps.ended.any() and (pieces := _BATCHES // len(firsts)) > 1:
            batch = fragment * pieces + age.astype(int) * pieces // lengths[fragment]
        if lengths.max() > horizon:
            stretch = np.cumsum(age % math.ceil(horizon) == 0)
        reward = returns_to_go(steps.reward, starts, gamma)
        columns = reward, discount, fragment, steps.state, batch, stretch
        counted = far_from_the_end(steps, min(_HORIZONS_LEFT_OUT * horizon, lengths.max()))
        return cls(*(columns if counted.all() else [x[counted] for x in columns])), lasts

    def estimates(
        self, continuations: Continuations, interval: Interval, possible: tuple[float, float]
    ) -> tuple[Estimates, Array]:
        """Each group's mean, and the standard deviation of its returns.

        The interval holds whatever the ``continuations`` are, within their bounds.
        """
        totals = self._with_likely(continuations)
        middle = low = high = self._means(totals, interval)
        totals -= middle.value[self.group]
        stds = np.sqrt(self._average(np.square(totals, out=totals)))
        del totals
        if self.discount.any():
            low = self._means(self._totals(continuations.low[self.fragment]), interval)
            high = self._means(self._totals(continuations.high[self.fragment]), interval)
        # A constant sample has no interval of its own, but the rests may give it one.
        by_continuations = high.value > low.value + 1e-9 * np.abs(middle.value)
        least = np.where(by_continuations, np.fmin(low.low, low.value), middle.low)
        greatest = np.where(by_continuations, np.fmax(high.high, high.value), middle.high)
        (
            least[by_continuations & (middle.count < 2)],
            greatest[by_continuations & (middle.count < 2)],
        ) = possible
        known = self.unknown_share(continuations) < MOSTLY_UNKNOWN
        estimates = replace(
            middle,
            value=np.where(known, middle.value, np.nan),
            stderr=np.where(known, middle.stderr, np.nan),
            low=np.minimum(np.maximum(least, possible[0]), middle.value),
            high=np.maximum(np.minimum(greatest, possible[1]), middle.value),
        )
        return estimates, stds

    def unknown_share(self, continuations: Continuations) -> Array:
        """How much of each group's mean lies past truncations where only bounds are known."""
        is_unknown = np.isnan(continuations.value) & (continuations.low < continuations.high)
        return self._average(self.discount * is_unknown[self.fragment])

    def _with_likely(self, continuations: Continuations) -> Array:
        """The whole returns. Where a rest is unknown, the group's own value stands in for it."""
        is_unknown = np.isnan(continuations.value)[self.fragment] & (self.discount > 0)
        totals = self._totals(np.nan_to_num(continuations.value)[self.fragment])
        decay = 1 - self._average(self.discount * is_unknown)
        group_value = self._average(totals) / np.where(decay > 0, decay, 1)
        fragment = self.fragment[is_unknown]
        stand_in = np.clip(
            group_value[self.group[is_unknown]],
            continuations.low[fragment],
            continuations.high[fragment],
        )
        totals[is_unknown] += self.discount[is_unknown] * np.nan_to_num(
            stand_in, posinf=0, neginf=0
        )
        return totals

    def _totals(self, continuations: Array) -> Array:
        """The returns with these ``continuations``, which are overwritten."""
        continuations[self.discount == 0] = 0
        continuations *= self.discount
        continuations += self.reward
        return continuations

    @cached_property
    def _count(self) -> Array:
        return np.bincount(self.group)

    def _average(self, sample: Array) -> Array:
        return np.asarray(np.bincount(self.group, sample) / self._count.clip(1))

    def _means(self, sample: Array, interval: Interval) -> Estimates:
        """Student's interval over the batches, widened for an unseen outcome in one stretch."""
        if self.batch is None:
            return _mean_of_episodes(sample, interval)
        count, mean = self._count, self._average(sample)
        with np.errstate(divide="ignore", invalid="ignore"):
            batches, _ = self._cells
            n_batches, n_stretches = (count**2 / x.squared_sizes for x in self._cells)
            squares = batches.squared_sums(sample, mean)
            stderr = np.sqrt(squares * n_batches / (n_batches - 1)) / count
            is_finite = np.isfinite(sample)
            seen = interval.return_range or extremes(
                sample if is_finite.all() else sample[is_finite]
            )
            reach = np.abs(mean - np.reshape(seen, (2, 1)))
            z, t = z_score(interval.confidence), t_score(interval.confidence, n_batches)
            halves = widened(z, stderr, reach / n_stretches, t)
            halves[:, ~(n_batches >= 1.5) | interval.guaranteed] = np.inf
            if not varies(seen):
                halves[:] = np.nan
            return Estimates(mean, stderr, mean - halves[0], mean + halves[1], count)

    @cached_property
    def _cells(self) -> tuple["_Cells", "_Cells"]:
        assert self.batch is not None and self.stretch is not None
        batches = _Cells(self.group, self.batch)
        are_alike = np.array_equal(self.batch, self.stretch)
        return batches, batches if are_alike else _Cells(self.group, self.stretch)


class _Cells:
    """The returns of each group in each part, where the parts follow each other in time.

    They are sorted a block of whole parts at a time, which takes less time and memory.

    Attributes:
        squared_sizes: By group, the sum of the squares of its counts in the parts.
    """

    def __init__(self, group: Array, part: Array) -> None:
        self._n_groups = int(group.max()) + 1
        self._blocks: list[tuple[slice, Array, Array, Array]] = []
        self.squared_sizes = np.zeros(self._n_groups)
        part_firsts = np.flatnonzero(part[1:] != part[:-1]) + 1
        for block in blocks_at(part_firsts, len(part), self._n_groups):
            keys = part[block].astype(np.int64) * self._n_groups + group[block]
            order = np.argsort(keys, kind="stable").astype(np.intc)
            firsts = np.flatnonzero(np.diff(keys[order], prepend=-1)).astype(np.intc)
            groups, sizes = group[block][order[firsts]], np.diff(firsts, append=len(keys))
            self._blocks.append((block, order, firsts, groups))
            self.squared_sizes += np.bincount(groups, sizes.astype(float) ** 2, self._n_groups)

    def squared_sums(self, sample: Array, mean: Array) -> Array:
        """By group, the sum over the parts of the squared total deviation from its ``mean``."""
        squares = np.zeros(self._n_groups)
        for block, order, firsts, groups in self._blocks:
            sizes = np.diff(firsts, append=len(order))
            totals = np.add.reduceat(sample[block][order], firsts) - sizes * mean[groups]
            squares += np.bincount(groups, totals**2, self._n_groups)
        return squares


def _mean_of_episodes(sample: Array, interval: Interval) -> Estimates:
    """The mean of independent returns, with the interval that is wanted."""
    if not np.isfinite(sample).all():
        return Estimates.bare([sample.sum()], [len(sample)])
    found: Estimate = mean_estimate(sample, interval.confidence)
    if interval.return_range:  # As episodes of one step, they get what a declared range allows.
        estimator, zeros = LoopEstimator(0), np.zeros(len(sample), dtype=int)
        estimator.update_batch(zeros, sample, zeros, zeros + 1)
        found = estimator._estimate(interval)[0]
    return Estimates.of(found)


@dataclass(frozen=True)
class WholeEpisodes:
    """The episodes that `evaluate` has counted, whose mean needs no states to be a start value.

    With no state to bootstrap from after a truncation, its interval spans all that the rewards
    could add up to there.

    Attributes:
        totals, terminated: Of each episode.
        rewards: The range of all rewards.
        steps_each: The steps that each environment took.
        n_ended: All episodes that ended, counted or not.
    """

    totals: Totals
    terminated: Array
    gamma: float
    rewards: RewardRange
    steps_each: tuple[int, ...]
    n_ended: int

    @property
    def returns(self) -> Array:
        return self.totals.reward

    def estimate(self, interval: Interval) -> Estimate:
        if not len(self.terminated):
            return NO_ESTIMATE
        possible = interval.return_range or self.rewards.or_ending().returns(self.gamma)
        return self._monte_carlo.estimates(self._continuations(interval), interval, possible)[0][0]

    def empty_values(self, interval: Interval) -> StateValues:
        """A result that has no states."""
        return StateValues(
            start=NO_ESTIMATE,
            gamma=self.gamma,
            confidence=interval.confidence,
            n_steps=sum(self.steps_each),
            n_episodes=self.n_ended,
            notes=(),
            _reward_range=self.rewards,
            _has_states=False,
        )

    def as_start_of(self, values: StateValues, interval: Interval) -> StateValues:
        """The ``values``, with the mean over these episodes as their start value."""
        values = replace(values, _why_no_start=None, _is_truncated=not self.terminated.all())
        if not len(self.terminated):
            return values._with_start(NO_ESTIMATE, True, None, self._no_episodes_note())
        share, beyond_truncations = (
            self._monte_carlo.unknown_share(self._continuations(interval))[0],
            None,
        )
        if share > (0 if self.gamma == 1 else SMALL_SHARE):
            why = "no state's value tells what follows"
            beyond_truncations = beyond_note("beyond_time_limit", share, why)
        return values._with_start(self.estimate(interval), True, beyond_truncations)

    @property
    def _monte_carlo(self) -> MonteCarlo:
        discount = np.where(self.terminated, 0, self.gamma**self.totals.length)
        return MonteCarlo.of_episodes(self.totals.discounted_reward, discount)

    def _continuations(self, interval: Interval) -> Continuations:
        possible = interval.return_range or self.rewards.returns(self.gamma)
        return Continuations.unknown(len(self.terminated), possible)

    def _no_episodes_note(self) -> Note:
        text = "No episode has ended, so there is no start value. Raise n_steps"
        if len(self.steps_each) > 1:
            text = (
                f"Each of the {len(self.steps_each)} environments took {max(self.steps_each):,} "
                "steps at most, and not all have ended an episode, so there is no start value. "
                "Lower n_envs, raise n_steps"
            )
        return Note("no_episodes", f"{text}, or add a time limit.")


def far_from_the_end(steps: Steps, margin: float) -> Array:
    """The mask of the visits whose returns count.

    It leaves out the last steps of a stream that breaks off in mid-episode, but not over half.

    Where episodes end, all that began before those steps count whole. To leave out just the
    unfinished one would favour short episodes, and to stop within one would favour early visits.
    """
    counted, episodic = [], steps.ended.any()
    for stream in steps.streams():
        if stream.ended[-1]:
            counted.append(np.ones(len(stream), dtype=bool))
            continue
        n_left_out = min(margin, len(stream) // 2)
        time = np.arange(len(stream)) - stream.age * episodic
        counted.append(time < len(stream) - n_left_out)
    return np.concatenate(counted)
