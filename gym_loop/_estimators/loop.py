"""The loop estimator of Dai and Walter."""

from collections.abc import Iterable
from typing import Any

from gym_loop._estimators.segmenting import SegmentEstimator


class LoopEstimator(SegmentEstimator):
    """Estimates each state's value from its loops, the stretches from one visit to the next.

    A loop with discounted reward G and discount Γ gives v(s) = E[G] + E[Γ]·v(s), so the estimate
    is ΣG / Σ(1 − Γ) (Theorem 4.1). No other state enters, unless a time limit cuts a loop short.
    A step costs O(1), amortised, however many states there are.

    Args:
        gamma: The discount factor, from 0 to 1.
        states: Estimate only these, in memory that grows only with the states where cuts land.
        window: Rest on about this many of the latest steps, for a policy that is changing.
        max_states: Past this many states, new ones are passed over with one warning.

    Example:
        >>> estimator = LoopEstimator(gamma=0.5)
        >>> for state in (0, 1, 2):
        ...     estimator.update(state, 1.0, state + 1, terminated=state == 2)
        >>> estimator.value(0)
        1.75
    """

    _KIND = "loop"
    _LOOPS = True
    _SOLVE_GROWTH = 0.25

    def __init__(
        self,
        gamma: float,
        *,
        states: Iterable[Any] | None = None,
        window: int | None = None,
        max_states: int = 1_000_000,
    ) -> None:
        super().__init__(gamma, states, window, max_states)
