"""Temporal-difference learning, the paper's other baseline."""

from dataclasses import replace

import numpy as np

from gym_loop._checks import as_count, as_gamma, as_positive
from gym_loop._core.kernel import NEVER
from gym_loop._core.states import Names
from gym_loop._core.td import TDKernel
from gym_loop._estimators.base import Estimator
from gym_loop._results import NO_ESTIMATE, StateValues
from gym_loop._stats.intervals import Interval
from gym_loop._stats.values import result_of


class TDEstimator(Estimator):
    """TD(k), from v = 0. It has no intervals, and its values are biased towards 0.

    v(Xₜ) += η·(Σᵤ γᵘ·Rₜ₊ᵤ + γᵏ⁺¹·v(Xₜ₊ₖ₊₁) − v(Xₜ)) for u from 0 to k, with η = 1/nᵈ at the
    state's n-th update. At an episode's end the returns are shorter, and only a cut bootstraps.

    Args:
        gamma: The discount factor, from 0 to 1.
        k: How many rewards after the first go into each update.
        step_exponent: The exponent d.
        max_states: Past this many states, new ones are passed over with one warning.
    """

    _KIND = "td"
    _kernel: TDKernel

    def __init__(
        self, gamma: float, *, k: int = 0, step_exponent: float = 1.0, max_states: int = 1_000_000
    ) -> None:
        super().__init__(
            gamma=as_gamma(gamma),
            k=as_count("k", k),
            step_exponent=as_positive("step_exponent", step_exponent, or_zero=True),
            max_states=as_count("max_states", max_states, 1),
        )

    def merge(self, other: Estimator) -> None:
        """Raises TypeError: TD's values depend on the order of its updates."""
        raise TypeError("a TDEstimator cannot merge: its values depend on the order of its updates")

    @classmethod
    def _new_kernel(cls, gamma: float, k: int, step_exponent: float, max_states: int) -> TDKernel:
        return TDKernel(gamma, max_states, min(k, NEVER), step_exponent)

    def _estimate(self, interval: Interval, name: Names) -> StateValues:
        if interval.return_range:
            raise ValueError(
                "TD has no intervals, so it takes neither interval='guaranteed' nor a range, got "
                f"return_range={interval.return_range}"
            )
        kernel = self._kernel
        known = {tally.row: tally for tally in kernel.tallies if tally.count}
        table = np.full((len(known), 5), np.nan)
        table[:, [0, 4]] = np.reshape([(t.numerator, t.count) for t in known.values()], (-1, 2))

        # Without episodes, the first state stands in, and it has row 1.
        counts = kernel.start_counts or {1: 1}
        starts, start = {known[row]: n for row, n in counts.items() if row in known}, NO_ESTIMATE
        if starts:
            value = sum(n * tally.numerator for tally, n in starts.items()) / sum(starts.values())
            start = replace(start, value=value, count=sum(tally.count for tally in starts))
        note = "TD has no intervals, and its values can be far too near 0."
        start_states = kernel.history.start_states()
        return result_of(kernel, interval, name, list(known), table, start, start_states, [note])
