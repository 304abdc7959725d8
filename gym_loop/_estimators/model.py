"""The model-based (plug-in) estimator."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from gym_loop._checks import as_positive
from gym_loop._estimators.segmenting import SegmentEstimator
from gym_loop._inference.equations import Equations
from gym_loop._inference.intervals import Request
from gym_loop._inference.sums import Sums


class ModelBasedEstimator(SegmentEstimator):
    """Solves the Markov reward process that the observed transitions make: (I − γP̂)⁻¹r̂.

    A segment ends at every visit to a tracked state. That is more accurate than loops where every
    state is Markov, and wrong where one is not. Memory grows with the distinct transitions.

    Args:
        gamma: The discount factor, from 0 to 1.
        states: Estimate only these. With one state and no cuts, this is the loop estimator.
        window: Rest on about this many of the latest steps, for a policy that is changing.
        max_states: Past this many states, new ones are passed over with one warning.
        smoothing: The weight of a made-up step from each state to a uniformly random one, with
            reward 0. The paper uses 1.
    """

    _KIND = "model"
    _LOOPS = False
    _SOLVE_GROWTH = 0.05

    def __init__(
        self,
        gamma: float,
        *,
        states: Iterable[Any] | None = None,
        window: int | None = None,
        max_states: int = 1_000_000,
        smoothing: float = 0.0,
    ) -> None:
        super().__init__(gamma, states, window, max_states)
        self._smoothing = as_positive("smoothing", smoothing, or_zero=True)
        self._has_cuts = True

    def _settings(self) -> dict[str, Any]:
        return {**super()._settings(), "smoothing": self._smoothing}

    def _equations(self, sums: Sums) -> Equations:
        if not (self._smoothing and self._rows):
            return Equations(sums)
        # Every made-up step goes through one extra row, which takes 2S cells instead of S².
        n = len(self._rows)
        states, hub, zeros = np.arange(1, n + 1), np.full(n, n + 1), np.zeros(2 * n)
        prior = Sums(
            row=np.append(states, hub),
            end=np.append(hub, states),
            size=np.repeat([self._smoothing, 1.0], n),
            reward=zeros,
            decay=np.repeat([1 - self._gamma, 0.0], n),
            scatter=zeros,
            slope=zeros,
            residual=zeros,
        )
        return Equations(sums, prior)

    def _check_request(self, request: Request) -> None:
        super()._check_request(request)
        if request.guaranteed and self._smoothing:
            raise ValueError(
                f"interval='guaranteed' cannot be had with smoothing={self._smoothing}"
            )

    def _notes(self) -> list[str]:
        note = "Smoothing adds made-up steps with reward 0. The intervals do not show their bias."
        return super()._notes() + [note] * bool(self._smoothing)
