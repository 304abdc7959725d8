"""A critic's error, as the value of its TD errors. docs/critic.md has the reasoning.

With δ = r + γ·V(next) − V(s), the error V − v is the value function of the reward −δ. Bins of V
stand for the states. They are not Markov, so a segment goes on to its run's end, as those of the
start row always do, and only a truncation bootstraps. For the same reason, intervals are over
episodes.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gym_loop._base.checks import Array
from gym_loop._base.notes import Note
from gym_loop._base.text import plural
from gym_loop._intervals.interval import Interval, t_score
from gym_loop._intervals.means import returns_to_go
from gym_loop._intervals.pseudo_counts import PseudoCountCorrection, widened
from gym_loop._intervals.ranges import RewardRange
from gym_loop._intervals.results import Estimates
from gym_loop._intervals.summary import SMALL_SHARE
from gym_loop._intervals.tails import heavy_tail
from gym_loop._solve.equations import Equations
from gym_loop._solve.moments import Moments
from gym_loop._steps.states import START

# The rows of the equations: the start, all steps, each bin, and then those that truncations go on
# from.
VISITED, FIRST_BIN = START + 1, START + 2
_N_BINS = 10
_BLOCKS_PER_LATE_BIN = 3
_HORIZONS_PER_BLOCK, _BLOCKS_PER_FRAGMENT = 10, 30
_FEW_BLOCKS, _FEW_AMOUNTS = 10, 20
_MUCH, _NEARLY_ALL = 0.25, 0.75  # Shares of an estimate that lie beyond truncations.
_LASTING = 0.5  # The correlation of one quarter of an episode with the next.
_BEYOND_CHANCE = 3.0  # Standard errors.


class CriticSteps(NamedTuple):
    """Whole fragments end to end, as columns, with what a critic said of each step.

    Attributes:
        next_value, next_bonus: The `Readings` of where each step led; 0 after a termination.
        begins: Whether each is the first of its run.
    """

    value: Array
    reward: Array
    next_value: Array
    next_bonus: Array
    terminated: Array
    begins: Array


class Fit(NamedTuple):
    """Solved equations. Arrays go by row, and by block before that.

    Attributes:
        count: The segments of each block in each row.
        influence: How far each block moves each estimate, to first order.
    """

    equations: Equations
    count: Array  # type: ignore[assignment]
    influence: Array


class CriticErrors:
    """Estimates critic minus truth, with cluster-robust intervals. It needs at least one step.

    A *block* is an episode, or a stretch of a long one. Blocks are taken to be independent.

    Attributes:
        estimates: For the rows `START` and `VISITED`, and for each bin from `FIRST_BIN` on.
        predicted: The mean of the critic's values in each bin.
    """

    def __init__(self, steps: CriticSteps, gamma: float, confidence: float) -> None:
        self._steps, self._gamma = steps, gamma
        self._rewards = steps.value - steps.reward - gamma * (steps.next_value + steps.next_bonus)
        self._firsts = np.flatnonzero(steps.begins)
        lengths = np.diff(self._firsts, append=len(steps.value))
        self._fragment = np.repeat(np.arange(len(lengths)), lengths)
        self._age = np.arange(len(self._fragment)) - self._firsts[self._fragment]
        self._lasts = self._firsts + lengths - 1
        self._truncated = ~steps.terminated[self._lasts]
        self._truncation_age = (
            float(np.median(lengths[self._truncated])) if self._truncated.any() else math.inf
        )

        # The segment from each step: its G and its Γ.
        self._returns = returns_to_go(self._rewards, steps.begins, gamma)
        remaining = lengths[self._fragment] - self._age
        powers = gamma ** np.arange(lengths.max() + 1.0)
        self._discounts = powers[remaining] * self._truncated[self._fragment]
        self._overlap = float(np.cumsum(powers)[remaining - 1].mean())
        self._block = self._blocks(lengths)
        self._bin = np.searchsorted(bin_edges(steps.value, _N_BINS), steps.value)
        self.predicted = np.bincount(self._bin, steps.value) / np.bincount(self._bin)
        self._n_shown = FIRST_BIN + len(self.predicted)

        self._fit = self._solve(late=1 / 2)
        self.estimates = self._summarize(confidence)
        self._beyond_truncations = float(self._discounts.mean())
        self._why_no_bootstrap = self._why_truncations_cannot_bootstrap()
        if self._why_no_bootstrap:
            self.estimates = self._bounded_past_truncations()
        self._tail = heavy_tail("TD error", self._rewards)
        if self._tail:
            self.estimates = self._tail.opened(self.estimates)

    def _blocks(self, lengths: Array) -> Array:
        """The block of each step. A fragment is split where its parts span many horizons each."""
        long_enough = (lengths * (1 - self._gamma) / _HORIZONS_PER_BLOCK + 1e-9).astype(int)
        # Whole episodes are surely independent, so they are split only while there are few.
        parts = long_enough.clip(1, -(-_BLOCKS_PER_FRAGMENT // len(lengths)))
        fragment = self._fragment
        block: Array = (np.cumsum(parts) - parts)[fragment] + self._age * parts[
            fragment
        ] // lengths[fragment]
        return block

    def _solve(self, late: float) -> Fit:
        """Solve for the mean error of each row, and for each block's influence on it.

        A truncation bootstraps from the error of like values, at ages past the share ``late`` of
        its own.

        Early states would not do: they may have the same values as a truncation, and other errors.
        """
        steps, every = self._steps, np.arange(len(self._fragment))
        lates = every[self._age >= np.floor(late * self._truncation_age)]
        n_late_bins = np.count_nonzero(np.bincount(self._block[lates])) // _BLOCKS_PER_LATE_BIN
        edges = bin_edges(steps.value[lates], min(int(n_late_bins), _N_BINS))
        step = np.concatenate([self._firsts, every, every, lates])
        row = np.concatenate(
            [
                np.full(len(self._firsts), START),
                np.full(len(every), VISITED),
                FIRST_BIN + self._bin,
                self._n_shown + np.searchsorted(edges, steps.value[lates]),
            ]
        )
        truncated_to = self._n_shown + np.searchsorted(edges, steps.next_value[self._lasts])
        returns, discounts = self._returns[step], self._discounts[step]
        end = np.where(discounts > 0, truncated_to[self._fragment[step]], row)

        n = int(row.max()) + 1
        cell = row * n + end
        size = np.bincount(cell)
        used = np.flatnonzero(size)
        reward, decay = (np.bincount(cell, x)[used] / size[used] for x in (returns, 1 - discounts))
        equations = Equations(
            Moments.constant(used // n, used % n, size[used] * 1.0, reward=reward, decay=decay)
        )

        values = equations.values
        onward = values[np.where(equations.valued[end], end, row)]
        place, n_places = self._block[step] * n + row, (self._block[-1] + 1) * n
        count = np.bincount(place, minlength=n_places).reshape(-1, n)
        sums = np.bincount(place, returns + discounts * onward - values[row], n_places)
        # A block's errors look small beside a mean that it is part of (Bell and McCaffrey, 2002).
        others = (1 - count / equations.count).clip(1e-6)
        influence = sums.reshape(-1, n) / np.sqrt(others) @ equations.inverse_rows(np.arange(n)).T
        return Fit(equations, count, influence)

    def _summarize(self, confidence: float) -> Estimates:
        """The estimates, with Student's t over the blocks and the pseudo-count correction."""
        equations, count, influence = self._fit
        rewards, shown = self._rewards, np.arange(self._n_shown)
        known = equations.known & (equations.unsupported < SMALL_SHARE)
        seen = RewardRange.of(rewards, self._steps.terminated)
        span = PseudoCountCorrection.of(
            equations.values[known], seen, self._gamma, Interval(confidence)
        ).span
        # One unseen outcome enters every segment that is open at the time.
        touched = np.minimum(equations.count / np.count_nonzero(count, axis=0), self._overlap)
        unseen = span * (equations.inverse_rows(shown) * touched).max(axis=1)
        stderr = np.linalg.norm(influence[:, shown], axis=0)
        n_blocks = self._n_blocks()[shown]
        t = t_score(confidence, np.maximum(n_blocks, 2))
        half = widened(t, stderr, unseen) + equations.unsupported[shown] * span

        self._has_varied = bool(span)
        has_interval = known[shown] & (n_blocks > 1) & self._has_varied
        stderr, half = (np.where(has_interval, x, np.nan) for x in (stderr, half))
        value = np.where(known, equations.values, np.nan)[shown]
        return Estimates(value, stderr, value - half, value + half, count.sum(axis=0)[shown])

    def _n_blocks(self) -> Array:
        """The number of equal blocks that each row's are worth."""
        count = self._fit.count.astype(float)
        n_blocks: Array = count.sum(axis=0) ** 2 / np.square(count).sum(axis=0)
        return n_blocks

    def notes(self) -> list[Note]:
        if np.isnan(self.estimates.value[[START, VISITED]]).any():
            text = (
                "Gamma is 1, and the data shows no way from where episodes were truncated to a "
                "termination, so there is no value to hold the critic against. Lower gamma."
            )
            return [Note("no_termination", text)]
        notes = [*self._few_notes(), *self._truncation_notes()]
        if not (self._has_varied or self._why_no_bootstrap):
            text = (
                "The critic's TD errors do not vary, so the data says nothing about its own noise "
                "and there are no intervals. Run longer."
            )
            notes.append(Note("constant_rewards", text))
        elif self._tail:
            notes.append(self._tail.note("Raise n_steps, or clip the rewards."))
        return notes

    def _few_notes(self) -> list[Note]:
        episodes = plural(len(self._firsts), "episode")
        if self._n_blocks()[VISITED] < _FEW_BLOCKS:
            text = (
                f"The run has {episodes}, and under {_FEW_BLOCKS} stretches of like length that "
                "are independent, so the intervals are wide or missing. Raise n_steps."
            )
        elif len(self._firsts) < _FEW_BLOCKS:
            text = (
                f"The bias at the start rests on {episodes}, so its interval is wide or missing. "
                "Raise n_steps or n_envs, or add a time limit."
            )
        else:
            return []
        return [Note("few_episodes", text)]

    def _truncation_notes(self) -> list[Note]:
        if self._why_no_bootstrap:
            how = (
                f". {self._why_no_bootstrap}, so the intervals span all that the rewards could add "
                "up to there"
            )
        elif self._beyond_truncations > _MUCH:
            how = ", where the critic is taken to err as it does late in episodes, at like values"
        else:
            return []
        text = (
            f"{self._beyond_truncations:.0%} of the bias lies beyond where episodes were "
            f"truncated{how}. A longer time limit would lower that share."
        )
        return [Note("rests_on_cuts", text)]

    def _why_truncations_cannot_bootstrap(self) -> str:
        """Why the critic's error after a truncation cannot be taken from before it; else empty."""
        share = self._beyond_truncations
        if share > SMALL_SHARE and self._is_unsettled():
            return "The critic's error is still changing by then"
        if share > SMALL_SHARE and self._has_long_memory(share):
            return "The critic's errors change too slowly to have settled by then"
        if share > _NEARLY_ALL:
            return "They are too short to show whether the critic's error has settled"
        return ""

    def _bounded_past_truncations(self) -> Estimates:
        """The estimates, widened for any true value after each truncation."""
        steps, bootstrapped = self._steps, self.estimates
        paid = steps.reward + self._gamma * steps.next_bonus
        possible = RewardRange.of(paid, steps.terminated)
        if len(np.unique(paid)) > _FEW_AMOUNTS:  # A drift may carry them as far again.
            beyond = paid.min() - np.ptp(paid), paid.max() + np.ptp(paid)
            possible = RewardRange(*beyond, *beyond, possible.terminates)
        least, greatest = possible.returns(self._gamma)
        if_nothing_follows = self._shown_means(
            self._returns + self._discounts * steps.next_value[self._lasts][self._fragment]
        )
        share = self._shown_means(self._discounts)
        low, high = (if_nothing_follows - share * np.where(share, x, 0) for x in (greatest, least))
        noise = bootstrapped.high - bootstrapped.value if self._has_varied else 0.0
        return replace(
            bootstrapped,
            low=np.minimum(low, bootstrapped.value) - noise,
            high=np.maximum(high, bootstrapped.value) + noise,
        )

    def _shown_means(self, of_steps: Array) -> Array:
        """The mean of a number of each step: at the starts, over all steps, and in each bin."""
        by_bin = np.bincount(self._bin, of_steps) / np.bincount(self._bin)
        means = np.append(np.full(FIRST_BIN, np.nan), by_bin)
        means[START], means[VISITED] = of_steps[self._firsts].mean(), of_steps.mean()
        return means

    def _is_unsettled(self) -> bool:
        """Whether going on from still later steps moves the bias, surely and by much."""
        usual, later = self._fit, self._solve(late=3 / 4)
        shift = abs(later.equations.values[VISITED] - usual.equations.values[VISITED])
        noise = np.linalg.norm(later.influence[:, VISITED] - usual.influence[:, VISITED])
        return bool(
            shift > _BEYOND_CHANCE * noise and shift > self.estimates[VISITED].half_width / 2
        )

    def _has_long_memory(self, share: float) -> bool:
        """Whether TD errors, beyond what the values explain, last through much of an episode.

        A drift can then be far too slow to see, and yet add up to much after the truncation.
        """
        quarter = int(self._truncation_age) // 4
        firsts = self._firsts[self._lasts - self._firsts + 1 >= self._truncation_age]
        if not quarter or len(firsts) < _FEW_BLOCKS:
            return False
        second_half = (firsts[:, None] + np.arange(2 * quarter, 4 * quarter)).ravel()
        values, rewards = self._steps.value[second_half], self._rewards[second_half]
        bins = np.searchsorted(bin_edges(values, _N_BINS), values)
        unexplained = rewards - (np.bincount(bins, rewards) / np.bincount(bins))[bins]
        quarters = unexplained.reshape(-1, 2, quarter).mean(axis=2)
        (third, lasting), (_, fourth) = np.cov(quarters.T)
        least = max(_LASTING, _BEYOND_CHANCE / math.sqrt(len(firsts)))
        if not lasting > least * math.sqrt(third * fourth):
            return False
        horizon = 1 / (1 - self._gamma) if self._gamma < 1 else self._truncation_age
        return share * horizon * math.sqrt(lasting) > self.estimates[VISITED].half_width


def bin_edges(values: Array, n_bins: int) -> Array:
    """The greatest value of each bin but the last, for `np.searchsorted`. No bin is empty.

    They are quantiles, unless there are few enough values for each to have its own bin.

    >>> bin_edges(np.arange(9), 3).tolist(), bin_edges(np.array([1, 1, 1, 1, 1, 2, 3]), 3).tolist()
    ([2, 5], [1, 2])
    """
    ordered = np.sort(values)
    edges = ordered[:-1][np.diff(ordered) > 0]
    if len(edges) < n_bins:
        return edges
    quantiles = np.unique(ordered[(np.arange(1, n_bins) * len(ordered) - 1) // n_bins])
    return quantiles[quantiles < ordered[-1:]]
