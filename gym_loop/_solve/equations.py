"""The linear system A·v = b that segments define, and its solution."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gym_loop._base.arrays import can_reach, factorize, pieces, strong_components
from gym_loop._base.checks import Array
from gym_loop._solve.moments import Moments, MomentTable, concatenate_moments
from gym_loop._solve.solver import Solver
from gym_loop._steps.states import TRUNCATIONS

EXACT_ERRORS_UP_TO = 1000
MOSTLY_UNKNOWN = 0.5  # From this share of a value on, it is withheld.
_MOST_REFINEMENTS = 20
_SEGMENTS_IN_A_TRAP = 20


class Errors(NamedTuple):
    """The two parts of some estimates' uncertainty: their standard errors, and the unseen outcomes.

    Attributes:
        unseen: In two rows, the most that one pseudo-count moves each down, and up.
    """

    stderr: Array
    unseen: Array


def greatest_products(rows: Array, scales: Array) -> Array:
    """For each of ``scales`` and each of ``rows``, the greatest product of their entries."""
    return np.array([(rows * scale).max(axis=1, initial=0) for scale in scales])


class Equations:
    """The linear system that sets ΣZ = 0 for each row, where Z = G + Γ·v(end) − v(row).

    Z is a segment's TD error. Where a segment's end has no value, the row's own value stands in for
    it, and that part of the value is *unsupported*.

    Args:
        moments: The data.
        prior: Pseudo-counts, which enter the solve but not `count`.

    Attributes:
        rows: The rows that have segments, ascending. Other arrays go by position in this one.
        source, end: The position of each cell's row and end; −1 for an end with no segments.
        valued: Whether the row has a value. With gamma 1 that takes a way to a termination.
        diagonal: The diagonal of A, and 1 for a row with no value.
        unsupported: How much of each value rests on ends that have no value.
    """

    def __init__(self, moments: Moments, prior: Moments | None = None) -> None:
        n_real = len(moments.row)
        self.moments = moments = moments if prior is None else concatenate_moments([moments, prior])
        self.rows, self.source = factorize(moments.row)
        self.count = np.bincount(self.source[:n_real], moments.size[:n_real], len(self.rows))

        positions = np.full(max(moments.row.max(initial=0), moments.end.max(initial=0)) + 2, -1)
        positions[self.rows] = np.arange(len(self.rows))
        self.end = end = positions[moments.end]
        self.bootstraps = end != self.source
        self.linked = self.bootstraps & (end >= 0)
        self.valued = self.total(moments.decay) > 0
        if not self.valued.all():  # One step back usually settles it, and saves the search.
            self.valued[self.source[self.linked & self.valued[end]]] = True
        if not self.valued.all():
            self.valued = can_reach(self.valued, self.source[self.linked], end[self.linked])
            self.linked &= self.valued[end]
        self.unvalued = self.bootstraps & ~self.linked
        self.target = np.where(self.linked, end, self.source)

        self.carried = moments.size * (1 - moments.decay)
        self.diagonal = self.total(moments.size * np.where(self.linked, 1, moments.decay))
        self.diagonal[~self.valued] = 1
        self._solver = self._solver_of(self.linked, self.carried, self.diagonal)

        self.values = self._solve_values()
        on_unvalued_ends = np.bincount(
            self.source[self.unvalued], self.carried[self.unvalued], len(self.rows)
        )
        self.unsupported = np.maximum(self.solve(on_unvalued_ends), 0)

    def resolve_as_shares(self, non_markov: Array) -> None:
        """Make `unsupported` a discounted probability, by counting an end without a value only
        once.

        It is then up to 1/(1 − γ) times smaller, but the range that goes with it must hold the
        stand-ins too. A value is `known` below one half. What rests on the mask ``non_markov`` is
        unsupported too.
        """
        unvalued = self.total(self.carried * self.unvalued) * self.valued
        if unvalued.any():
            diagonal = self.diagonal + unvalued
            solver = self._solver_of(self.linked, self.carried, diagonal)
            self.unsupported = solver.solve(unvalued / diagonal).clip(0, 1)
        if non_markov.any():
            self.unsupported = (self.unsupported + self.weight_on(non_markov)).clip(0, 1)
        self.known = self.valued & (self.count > 0) & (self.unsupported < MOSTLY_UNKNOWN - 1e-9)

    def _solver_of(self, links: Array, carried: Array, diagonal: Array) -> Solver:
        sources, weights = self.source[links], carried[links]
        weights /= diagonal.take(sources)
        return Solver(len(self.rows), sources, self.end[links], weights)

    def positions(self, rows: Array) -> Array:
        """The position of each of some rows; −1 for one that has no segments."""
        positions = np.searchsorted(self.rows, rows)
        return np.where(np.append(self.rows, TRUNCATIONS)[positions] == rows, positions, -1)

    def count_of(self, row: int) -> float:
        return float(self.count[self.rows == row].sum())

    def total(self, per_cell: Array) -> Array:
        """For each row, the sum of a number that is given for each of its cells."""
        return np.bincount(self.source, per_cell, len(self.rows)).astype(float, copy=False)

    def solve(self, rhs: Array) -> Array:
        """The solution x of A·x = rhs."""
        return self._solver.solve(rhs / self.diagonal)

    def _solve_values(self) -> Array:
        """Solve for the values, with iterative refinement where their scales differ widely."""
        moments = self.moments
        rewards = self.total(moments.size * moments.reward)
        values = self.solve(rewards)
        if not rewards.any():
            return values
        if np.ptp(values) < 1e-3 * np.abs(values).max():
            # The differences that matter are small beside the values, so solve for the remainder.
            values += self.solve(self._remainder(values))
        # A solve is exact only beside the largest value, which must not drown the ordinary ones.
        ordinary = np.sort(np.abs(rewards / self.diagonal)[rewards != 0])[
            np.count_nonzero(rewards) // 10
        ]
        if np.abs(values).max() <= 1e6 * ordinary:
            return values
        for _ in range(_MOST_REFINEMENTS):
            size = np.abs(moments.reward) + self.linked * np.abs(values[self.target]) + ordinary
            slack = 1e-10 * (self.total(moments.size * size) + self.diagonal * np.abs(values))
            remainder = self._remainder(values)
            if not (wrong := np.abs(remainder) > slack).any():
                break
            values += self.solve(remainder * wrong)
        return values

    def _remainder(self, values: Array) -> Array:
        """Each row's ΣZ."""
        moments, at_end = self.moments, values[self.target]
        mean = moments.reward - moments.decay * at_end + (at_end - values[self.source])
        remainder: Array = self.total(moments.size * mean) * self.valued
        return remainder

    @cached_property
    def known(self) -> Array:
        """The rows whose value is more data than guess."""
        known: Array = self.valued & (self.count > 0) & (self.unsupported < 1 - 1e-9)
        return known

    @cached_property
    def squared_errors(self) -> Array:
        """Q = ΣZ² at the solution."""
        squares = np.empty(len(self.source))
        for cells in pieces(len(squares)):
            at_end, at_start = self.values[self.target[cells]], self.values[self.source[cells]]
            squares[cells] = self.moments.select(cells).squares(at_end, at_end - at_start)
        return self.total(squares)

    def return_stds(self, squares: Array) -> Array:
        """The return's standard deviation √w, from ΣZ²: Σ(Z² + Γ²·w(end) − w(row)) = 0."""
        moments, links, decays = self.moments, self.linked, self._variance_decays
        diagonal = self.total(np.where(links, moments.size, decays))
        diagonal[~self.valued | (diagonal == 0)] = 1
        solver = self._solver_of(links, moments.size - decays, diagonal)
        return np.asarray(np.sqrt(solver.solve(squares / diagonal).clip(0)))

    def absorbed_errors(self) -> Array:
        """The standard error that Q cannot show, since each value is fitted to its own segments.

        A single segment has no residual at all. So each row is charged with one more, as long as
        its weightiest are, and as noisy for its length as those of all rows together.
        """
        decays = self.total(self.moments.size * self.moments.decay)
        variance_decays = self.total(self._variance_decays)
        if not variance_decays.any():
            return np.zeros(len(self.rows))
        return_variance = self.squared_errors.sum() / variance_decays.sum()
        with np.errstate(invalid="ignore"):
            weightiest = np.nan_to_num(2 - variance_decays / decays).clip(0, 1)  # ΣU²/ΣU.
        return np.asarray(np.sqrt(return_variance * weightiest * (2 - weightiest)) / self.diagonal)

    @cached_property
    def _variance_decays(self) -> Array:
        """Each cell's Σ(1 − Γ²): how many returns' variance its segments hold."""
        moments = self.moments
        decays: Array = (2 - moments.decay) * moments.decay * moments.size - moments.scatter
        return decays.clip(0, out=decays)

    @cached_property
    def groups(self) -> Array:
        """A number for each set of rows whose truncations lead to one another."""
        n, links = len(self.rows), self.bootstraps & (self.end >= 0)
        if not links.any():
            return np.arange(n)
        return strong_components(n, self.source[links], self.end[links])

    def traps(self, terminated: bool, count: Array) -> Array:
        """The mask of rows in traps: closed recurrent classes that the data has often looped in.

        One such class is just a task that never ends, unless some episode has ``terminated``.
        ``count`` is the number of real segments behind each row.
        """
        group = self.groups[self.source]
        leaves = (self.moments.final > 0) | (self.end < 0) | (group != self.groups[self.end])
        closed = np.bincount(self.groups, count) >= _SEGMENTS_IN_A_TRAP
        closed[group[leaves]] = False
        if not terminated and np.count_nonzero(closed) == 1:
            closed[:] = False
        traps: Array = closed[self.groups]
        return traps

    def leading_to(self, goals: Array) -> Array:
        """The mask of rows whose truncations lead into the mask ``goals``."""
        links = self.bootstraps & (self.end >= 0)
        return can_reach(goals, self.source[links], self.end[links]) if goals.any() else goals

    def circling(self) -> Array:
        """The mask of rows with no value that lead into a loop, and not just out of the data."""
        in_loop = np.bincount(self.groups)[self.groups] > 1
        in_loop[self.source[~self.bootstraps]] = True
        return np.asarray(~self.valued & self.leading_to(in_loop & ~self.valued))

    def weight_on(self, goals: Array) -> Array:
        """How much of each value rests on the values of the mask ``goals``."""
        solver = self._solver_of(self.linked & ~goals[self.source], self.carried, self.diagonal)
        return solver.solve(goals.astype(float))

    def past_truncations_at(self, ends: Array) -> tuple[Array, Array]:
        """The share of each value that lies past a truncation at the mask ``ends``, and what that
        adds.
        """
        links = self.linked & ends[self.end]
        solver = self._solver_of(self.linked & ~links, self.carried, self.diagonal)
        share, part = (
            solver.solve(self.total(self.carried * links * rest) / self.diagonal)
            for rest in (1, self.values[self.target])
        )
        return share, part

    @property
    def is_small(self) -> bool:
        """Whether all of A⁻¹ can be afforded."""
        return len(self.rows) <= EXACT_ERRORS_UP_TO

    def errors(self, overlap: int, focus: Array, outcomes: Array) -> Errors:
        """Each value's errors, from its row of A⁻¹.

        In a large system only the positions ``focus`` get their rows, and the others a stand-in.

        Args:
            overlap: The most segments that share a step. With 1, their errors add in squares.
            focus: Positions.
            outcomes: The TD error of a pseudo-count in each row, on each side.
        """
        noise, reciprocal = np.sqrt(self.squared_errors), 1 / self.diagonal
        if not self.linked.any():
            return Errors(noise * reciprocal, outcomes * reciprocal)
        stderr = np.maximum(self.solve(noise), noise * reciprocal)  # As if all errors were one.
        if self.is_small:
            focus, unseen = np.arange(len(self.rows)), np.empty_like(outcomes)
        else:
            unseen = np.array([self.rough_leverage(side) for side in outcomes])
        rows = self.inverse_rows(focus)
        stderr[focus] = np.minimum(
            stderr[focus], overlap**0.5 * np.linalg.norm(rows * noise, axis=1)
        )
        unseen[:, focus] = greatest_products(rows, outcomes)
        return Errors(stderr, unseen)

    def inverse_diagonal(self) -> Array:
        """The diagonal of A⁻¹. In a large system 1/Aⱼⱼ stands in, which is never greater."""
        exact = self.is_small and self.linked.any()
        return np.asarray((self._solver.inverse.diagonal() if exact else 1) / self.diagonal)

    def inverse_rows(self, positions: Array) -> Array:
        """Some rows of A⁻¹."""
        n = len(self.rows)
        if self.is_small and self.linked.any():
            return np.asarray(self._solver.inverse[positions] / self.diagonal)
        units = (np.arange(n) == positions[:, None]).astype(float)
        rows = np.reshape([self._solver.solve(x, transposed=True) for x in units], (-1, n))
        return np.asarray(rows / self.diagonal)

    def inverse_entries(self, rows: Array, columns: Array) -> Array:
        """Some entries of A⁻¹, by position."""
        entries: Array = self._solver.inverse_entries(rows, columns) / self.diagonal[columns]
        return entries

    def rough_leverage(self, scale: Array | float = 1.0) -> Array:
        """A stand-in for the greatest entry in each row of A⁻¹·diag(scale), from one solve.

        Entries grow large where weight circles among a group of rows, and are then alike within
        it. So this takes the mean entry of each such group.
        """
        sizes = self.total(self.moments.size)
        circles = (np.bincount(self.groups)[self.groups] > 1) | (2 * self.diagonal < sizes)
        shares = circles * self.valued * sizes / np.bincount(self.groups, sizes)[self.groups]
        leverage: Array = np.maximum(self.solve(shares * scale), scale / self.diagonal)
        return leverage


def equations_of(
    tables: Sequence[MomentTable], n_rows: int, gamma: float, smoothing: float
) -> Equations:
    """The system of an estimator's segments, with ``smoothing`` pseudo-counts from each state."""
    moments = Moments.of(tables, with_truncation_counts=False)
    if not (smoothing and (n := n_rows - 1)):
        return Equations(moments)
    # Every pseudo-count goes through one extra row, which takes 2S cells instead of S².
    states, hub = np.arange(1, n + 1), n + 1
    to_hub = Moments.constant(states, hub, np.full(n, smoothing), reward=0, decay=1 - gamma)
    from_hub = Moments.constant(hub, states, np.ones(n), reward=0, decay=0)
    return Equations(moments, concatenate_moments([to_hub, from_hub]))
