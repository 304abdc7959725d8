"""The loop and model-based estimators, which differ only in where a segment ends."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from gym_loop._checks import as_count, as_gamma, as_positive
from gym_loop._core.moments import Seen, Sums
from gym_loop._core.schedule import Schedule, block_size
from gym_loop._core.segments import SegmentKernel
from gym_loop._core.states import START, UNTRACKED, Names, to_states
from gym_loop._estimators.base import Estimator, same_setting
from gym_loop._interrupts import uninterrupted
from gym_loop._results import StateValues
from gym_loop._stats.intervals import Interval
from gym_loop._stats.values import state_values


class SegmentEstimator(Estimator):
    _kernel: SegmentKernel

    def __init__(
        self, gamma: float, states: Any, window: Any, max_states: int, **more: Any
    ) -> None:
        super().__init__(
            gamma=as_gamma(gamma),
            states=None if states is None else to_states(states),
            window=None if window is None else as_count("window", window, 1),
            max_states=as_count("max_states", max_states, 1),
            **more,
        )

    def merge(self, other: Estimator) -> None:
        """Add the data of ``other``, an estimator with the same settings, to this one.

        Its open segments come over as cuts. It must have seen other data than this one.
        """
        if not isinstance(other, SegmentEstimator) or other._KIND != self._KIND:
            raise TypeError(f"other must be a {type(self).__name__}, got {other!r}")
        if other is self:
            raise ValueError("other is this estimator: merging would count its data twice")
        if window := self._settings["window"] or other._settings["window"]:
            raise ValueError(f"estimators with a window cannot be merged, got window={window}")
        for name, setting in self._settings.items():
            if name != "max_states" and not same_setting(setting, given := other._settings[name]):
                raise ValueError(f"other has {name}={given!r}, but this one has {name}={setting!r}")
        ours, theirs = self._kernel, other._kernel
        with uninterrupted(), ours.schedule.bulk(ours):
            tallies = map(ours.admit, theirs.index.states[1:])
            rows = np.array([START, *(tally.row if tally else UNTRACKED for tally in tallies)])
            tables = [theirs.table, theirs.open_segments()]
            ours.table.add_all(Sums.of(tables).renumbered(rows))
            Seen.of([ours.table, *tables]).write(ours.table)
            ours.history.merge(theirs.history)
            ours.overflowed |= theirs.overflowed
            ours.n_steps += theirs.n_steps

    @classmethod
    def _new_kernel(
        cls, gamma: float, states: Any, window: int | None, max_states: int, smoothing: float = 0.0
    ) -> SegmentKernel:
        kernel = SegmentKernel(gamma, max_states, cls._KIND == "loop", block_size(window))
        kernel.chosen = len(states or ())
        if kernel.chosen > max_states:
            raise ValueError(
                f"states holds {len(states)} states, more than max_states={max_states}"
            )
        for state in states or ():
            kernel.admit(state)
        kernel.schedule = Schedule(smoothing)
        kernel.schedule.plan(kernel)
        return kernel

    def _estimate(self, interval: Interval, name: Names) -> StateValues:
        for option in ("window", "smoothing"):
            if interval.guaranteed and (setting := self._settings.get(option)):
                raise ValueError(
                    f"interval='guaranteed' cannot be had with {option}={setting}: it needs one "
                    "fixed policy, and nothing but its real steps"
                )
        return state_values(self._kernel, interval, name)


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

    def __init__(
        self,
        gamma: float,
        *,
        states: Iterable[Any] | None = None,
        window: int | None = None,
        max_states: int = 1_000_000,
    ) -> None:
        super().__init__(gamma, states, window, max_states)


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

    def __init__(
        self,
        gamma: float,
        *,
        states: Iterable[Any] | None = None,
        window: int | None = None,
        max_states: int = 1_000_000,
        smoothing: float = 0.0,
    ) -> None:
        smoothing = as_positive("smoothing", smoothing, or_zero=True)
        super().__init__(gamma, states, window, max_states, smoothing=smoothing)
