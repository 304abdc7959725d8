"""Solves x = b + P·x for a sparse substochastic P."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import scipy

from gym_loop._base.checks import Array

_DENSE_UP_TO = 100
_TOLERANCE = 1e-12
_QUICK_ITERATIONS = 60
_PATIENT_ITERATIONS = 2000
_AFFORDABLE_FLOPS = 1e10
_WHOLE_UP_TO = 1000
_INVERTIBLE_UP_TO = 5000
_COLUMNS_AT_ONCE = 64


class Solver:
    """Solves (I − P)·x = b by the cheapest method that passes a check of its residual.

    Richly linked states mix fast, so BiCGSTAB converges at once, while an LU factorisation fills
    in. Long chains with gamma near 1 are the opposite case.
    """

    def __init__(self, size: int, rows: Array, columns: Array, weights: Array) -> None:
        self._size = size
        self._entries = (weights, (rows, columns))
        self._factors: Any = None

    @cached_property
    def inverse(self) -> Array:
        """(I − P)⁻¹ as a dense matrix."""
        weights, (rows, columns) = self._entries
        links = np.bincount(rows * self._size + columns, weights, self._size**2)
        matrix = np.eye(self._size) - links.reshape(self._size, self._size)
        return np.asarray(scipy.linalg.inv(matrix, overwrite_a=True, check_finite=False))

    @cached_property
    def _links(self) -> Any:
        """P, fit only for products: to sort its rows and add up repeats costs more than a solve."""
        links = scipy.sparse.coo_matrix(self._entries, shape=(self._size, self._size))
        links.has_canonical_format = True  # Then SciPy does neither.
        return links.tocsr()

    @cached_property
    def _matrix(self) -> Any:
        """I − P."""
        links = scipy.sparse.csr_matrix(self._entries, shape=(self._size, self._size))
        return scipy.sparse.identity(self._size, format="csr") - links

    def solve(self, rhs: Array, *, transposed: bool = False) -> Array:
        """The solution x of (I − P)·x = rhs, or of the transposed system."""
        scale = np.abs(rhs).max(initial=0)
        if scale == 0 or not len(self._entries[0]):
            return rhs.astype(float)
        if self._size <= _DENSE_UP_TO:
            solution: Array = rhs @ self.inverse if transposed else self.inverse @ rhs
            return solution
        rhs = rhs / scale  # BiCGSTAB's tests for breakdown are absolute.
        links = self._links.T if transposed else self._links
        matrix = scipy.sparse.linalg.LinearOperator(
            links.shape, lambda x: x - links @ x, dtype=float
        )

        def quickly() -> Any:
            return None if self._factors else _iterate(matrix, rhs, _QUICK_ITERATIONS)

        def patiently() -> Any:
            if self._factors or _elimination_flops(self._matrix) < _AFFORDABLE_FLOPS:
                return None
            sweeps = _gauss_seidel(self._matrix.T if transposed else self._matrix)
            return _iterate(matrix, rhs, _PATIENT_ITERATIONS, sweeps)

        def directly() -> Any:
            self._factors = self._factors or scipy.sparse.linalg.splu(self._matrix.tocsc())
            return self._factors.solve(rhs, "T" if transposed else "N")

        methods: tuple[Callable[[], Any], ...] = (quickly, patiently, directly)
        for method in methods:
            if (found := method()) is not None and _is_solution(matrix, found, rhs):
                return np.asarray(found * scale)
        raise ArithmeticError(f"the equations of {self._size:,} states could not be solved")

    def inverse_entries(self, rows: Array, columns: Array) -> Array:
        """Some entries of (I − P)⁻¹, which may lie in nearly all of its columns."""
        n, wanted = self._size, np.unique(columns)
        if not len(self._entries[0]) or not len(wanted):
            return np.asarray(rows == columns, dtype=float)
        banded = _elimination_flops(self._matrix) < n**3 / 100
        if not banded and n <= min(10 * len(wanted), _INVERTIBLE_UP_TO):
            inverse = self.inverse if n <= _WHOLE_UP_TO else _inverse_by_halves(self._matrix)
            return np.asarray(inverse[rows, columns])
        factors = scipy.sparse.linalg.splu(self._matrix.tocsc()) if banded else None
        entries = np.empty(len(rows))
        for first in range(0, len(wanted), _COLUMNS_AT_ONCE):
            some = wanted[first : first + _COLUMNS_AT_ONCE]
            units = (some[:, None] == np.arange(n)).astype(float)
            solved = factors.solve(units.T).T if factors else np.array(list(map(self.solve, units)))
            here = (some[0] <= columns) & (columns <= some[-1])
            entries[here] = solved[np.searchsorted(some, columns[here]), rows[here]]
        return entries


def _inverse_by_halves(matrix: Any) -> Array:
    """Blockwise inversion, in which half of the products are sparse. I − P needs no pivoting."""
    half = matrix.shape[0] // 2
    a, b = matrix[:half, :half], matrix[:half, half:]
    c, d = matrix[half:, :half], matrix[half:, half:]
    of_a = scipy.linalg.inv(a.toarray(), check_finite=False)
    onward = of_a @ -b
    of_schur = scipy.linalg.inv(d.toarray() + c @ onward, check_finite=False)
    back = of_schur @ (-c @ of_a)
    return np.block([[of_a + onward @ back, onward @ of_schur], [back, of_schur]])


def _is_solution(matrix: Any, solution: Array, rhs: Array) -> bool:
    if not np.isfinite(solution).all():
        return False
    return bool(np.abs(matrix @ solution - rhs).max() <= _TOLERANCE * (1 + np.abs(solution).max()))


def _iterate(matrix: Any, rhs: Array, iterations: int, preconditioner: Any = None) -> Any:
    """An approximate solution by BiCGSTAB, which the caller must check."""
    # A sparse right-hand side makes BiCGSTAB break down, unless it starts from a dense guess.
    guess = np.linspace(0, _TOLERANCE**0.25, len(rhs))
    with np.errstate(all="ignore"):
        return scipy.sparse.linalg.bicgstab(
            matrix, rhs, x0=guess, rtol=0, atol=_TOLERANCE / 2, maxiter=iterations, M=preconditioner
        )[0]


def _gauss_seidel(matrix: Any) -> Any:
    """A symmetric Gauss-Seidel preconditioner, which follows a one-way chain in one go."""
    lower, upper = (
        scipy.sparse.linalg.splu(
            half(matrix, format="csc"), permc_spec="NATURAL", diag_pivot_thresh=0
        )
        for half in (scipy.sparse.tril, scipy.sparse.triu)
    )
    return scipy.sparse.linalg.LinearOperator(matrix.shape, lambda x: upper.solve(lower.solve(x)))


def _elimination_flops(matrix: Any) -> float:
    """The cost of an LU factorisation, estimated from the band that the entries can be put in."""
    pattern = (abs(matrix) + abs(matrix.T) + scipy.sparse.identity(matrix.shape[0])).tocsr()
    position = np.argsort(scipy.sparse.csgraph.reverse_cuthill_mckee(pattern, symmetric_mode=True))
    widths = position - np.minimum.reduceat(position[pattern.indices], pattern.indptr[:-1])
    return float(np.square(widths, dtype=float).sum())
