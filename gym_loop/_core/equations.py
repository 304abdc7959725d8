"""The linear system A·v = b that sums define, and its solution."""

from functools import cached_property

import numpy as np

from gym_loop._checks import Array
from gym_loop._core.arrays import can_reach, rank
from gym_loop._core.solver import Solver
from gym_loop._core.states import CUTS, START
from gym_loop._core.sums import Sums, concatenate

_EXACT_ERRORS_UP_TO = 1000
_MOST_REFINEMENTS = 20


class Equations:
    """Sets ΣZ = 0 for each row, where Z = G + Γ·v(end) − v(row).

    An end that has no value is *lost*: the row's own value stands in for it.

    Args:
        sums: The data.
        prior: Made-up segments, which enter the solve but not `count`.

    Attributes:
        rows: The rows that have segments, ascending. Other arrays go by position in this one.
        valued: Whether the row has a value. With gamma 1 that takes a way to a termination.
        diagonal: The diagonal of A, and 1 for a row with no value.
        unresolved: How much of each value rests on lost ends.
    """

    def __init__(self, sums: Sums, prior: Sums | None = None) -> None:
        n_real, self.has_prior = len(sums.row), prior is not None
        self.sums = sums = sums if prior is None else concatenate([sums, prior])
        self.rows, self.source = rank(sums.row)
        self.count = np.bincount(self.source[:n_real], sums.size[:n_real], len(self.rows))

        positions = np.full(max(sums.row.max(initial=0), sums.end.max(initial=0)) + 2, -1)
        positions[self.rows] = np.arange(len(self.rows))
        end = positions[sums.end]
        self.cut = end != self.source
        self.linked = self.cut & (end >= 0)
        self.valued = self.total(sums.decay) > 0
        # One step back usually settles it, and saves the search.
        self.valued[self.source[self.linked & self.valued[end]]] = True
        if not self.valued.all():
            self.valued = can_reach(self.valued, self.source[self.linked], end[self.linked])
            self.linked &= self.valued[end]
        self.lost = self.cut & ~self.linked
        self.target = np.where(self.linked, end, self.source)

        self.carried = sums.size * (1 - sums.decay)
        self.diagonal = self.total(sums.size * np.where(self.linked, 1, sums.decay))
        self.diagonal[~self.valued] = 1
        sources = self.source[self.linked]
        weights = self.carried[self.linked] / self.diagonal[sources]
        self._solver = Solver(len(self.rows), sources, end[self.linked], weights)

        self.values = self._solve_values()
        self.unresolved = np.maximum(self.solve(self.total(self.carried * self.lost)), 0)

    def total(self, per_cell: Array) -> Array:
        """Sum over each row's cells."""
        return np.bincount(self.source, per_cell, len(self.rows)).astype(float, copy=False)

    def solve(self, rhs: Array) -> Array:
        """A⁻¹·rhs."""
        return self._solver.solve(rhs / self.diagonal)

    def _solve_values(self) -> Array:
        sums = self.sums
        paid = self.total(sums.size * sums.reward)
        values = self.solve(paid)
        if not paid.any():
            return values
        if np.ptp(values) < 1e-3 * np.abs(values).max():
            # The differences that matter are small beside the values, so solve for the remainder.
            values += self.solve(self._remainder(values))
        # A solve is exact only beside the largest value, which must not drown the ordinary ones.
        ordinary = np.sort(np.abs(paid / self.diagonal)[paid != 0])[np.count_nonzero(paid) // 10]
        for _ in range(_MOST_REFINEMENTS * bool(np.abs(values).max() > 1e6 * ordinary)):
            size = np.abs(sums.reward) + self.linked * np.abs(values[self.target]) + ordinary
            slack = 1e-10 * (self.total(sums.size * size) + self.diagonal * np.abs(values))
            remainder = self._remainder(values)
            if not (wrong := np.abs(remainder) > slack).any():
                break
            values += self.solve(remainder * wrong)
        return values

    def _remainder(self, values: Array) -> Array:
        """Each row's ΣZ."""
        sums, at_end = self.sums, values[self.target]
        mean = sums.reward - sums.decay * at_end + (at_end - values[self.source])
        remainder: Array = self.total(sums.size * mean) * self.valued
        return remainder

    @cached_property
    def known(self) -> Array:
        """The rows whose value is more data than guess."""
        known: Array = self.valued & (self.count > 0) & (self.unresolved < 1 - 1e-9)
        return known

    @cached_property
    def squared_errors(self) -> Array:
        """Q = ΣZ² at the solution."""
        at_end = self.values[self.target]
        return self.total(self.sums.squares(at_end, at_end - self.values[self.source]))

    def propagate(self, noise: Array, *, independent: bool, start: int = START) -> Array:
        """The error of each value, if each row's ΣZ is off by ``noise``.

        In general that is at most A⁻¹·noise. Independent errors add in squares, which takes one
        solve per row: all get it in a small system, and only the position ``start`` in a large one.
        """
        scaled = noise / self.diagonal
        if independent and self.linked.any() and len(noise) <= _EXACT_ERRORS_UP_TO:
            errors: Array = np.linalg.norm(self._solver.inverse * scaled, axis=1)
            return errors
        errors = np.maximum(self.solve(noise), scaled)
        if independent and len(noise):
            unit = (np.arange(len(noise)) == start).astype(float)
            errors[start] = np.linalg.norm(self._solver.solve(unit, transposed=True) * scaled)
        return errors


def equations_of(sums: Sums, n_rows: int, gamma: float, smoothing: float) -> Equations:
    """The system of an estimator's sums, with ``smoothing`` made-up steps from each state."""
    if (sums.row == CUTS).any():
        sums = sums.select(sums.row != CUTS)
    if not (smoothing and (n := n_rows - 1)):
        return Equations(sums)
    # Every made-up step goes through one extra row, which takes 2S cells instead of S².
    states, hub = np.arange(1, n + 1), np.full(n, n + 1)
    sizes, decays = np.repeat([smoothing, 1.0], n), np.repeat([1 - gamma, 0.0], n)
    return Equations(
        sums, Sums.alike(np.append(states, hub), np.append(hub, states), sizes, decays)
    )
