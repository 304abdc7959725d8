"""The loop, model-based and TD estimators, and `load`, which opens a saved one of any kind."""

import copy
import os
import zipfile
from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np

from gym_loop._base.checks import as_count, as_gamma, as_positive
from gym_loop._base.interrupts import uninterrupted
from gym_loop._base.notes import Note
from gym_loop._estimators.base import Estimator
from gym_loop._estimators.files import ArchiveError, read_archive, up_to_date
from gym_loop._estimators.kernel import NEVER
from gym_loop._estimators.schedule import ScheduledKernel
from gym_loop._estimators.segments import block_size
from gym_loop._estimators.td import TDKernel
from gym_loop._estimators.values import Solution, running_values, smoothed
from gym_loop._intervals.interval import Interval
from gym_loop._intervals.results import StateValues
from gym_loop._steps.states import State, StateNames, to_states


class SegmentEstimator(Estimator):
    """The loop and model-based estimators, which differ only in where a segment ends."""

    _kernel: ScheduledKernel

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

        Its open segments come over as truncated. It must have seen other data than this one.

        Args:
            other: An estimator of the same kind and settings, which has seen other steps.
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
        theirs = copy.copy(other)._kernel  # Holding both locks at once could deadlock.
        with self._kernel.lock, uninterrupted(), self._kernel.bulk():
            self._kernel.merge(theirs)

    @classmethod
    def _new_kernel(
        cls, gamma: float, states: Any, window: int | None, max_states: int, smoothing: float = 0.0
    ) -> ScheduledKernel:
        kernel = ScheduledKernel(
            gamma, max_states, cls._KIND == "loop", block_size(window), smoothing
        )
        kernel.n_chosen = len(states or ())
        if kernel.n_chosen > max_states:
            raise ValueError(
                f"states holds {len(states)} states, more than max_states={max_states}"
            )
        for state in states or ():
            kernel.track(state)
        return kernel

    def _summarize(self, interval: Interval, names: StateNames) -> StateValues:
        solution = self._solve()
        if not (finding := solution.disagreement()):
            return self._values_of(solution, None, interval, names)
        # Without the steps there are no Monte Carlo values to give instead.
        values = self._values_of(solution, self._kernel.rows, interval, names)
        return values._without_states()._with_notes(
            Note(
                "start_disagrees",
                f"{finding}. The per-state values are therefore NaN. With the steps kept, as "
                "evaluate and the wrappers keep them by default, they would be Monte Carlo means.",
            )
        )

    def _solve(self) -> Solution:
        with self._kernel.lock:
            return Solution(self._kernel)

    def _values_of(
        self,
        solution: Solution,
        non_markov: Collection[State] | None,
        interval: Interval,
        names: StateNames,
    ) -> StateValues:
        """The `StateValues` of a solution. `Solution.around` explains ``non_markov``."""
        for option in ("window", "smoothing"):
            if interval.guaranteed and (setting := self._settings.get(option)):
                raise ValueError(
                    f"interval='guaranteed' cannot be had with {option}={setting}: it needs one "
                    "fixed policy, and nothing but its real steps"
                )
        with self._kernel.lock:
            values = solution.around(non_markov).state_values(interval, names)
            return smoothed(values, self._kernel) if self._kernel.smoothing else values


class LoopEstimator(SegmentEstimator):
    """Estimates each state's value from its loops, the steps from one visit to the next.

    A loop with discounted reward G and discount Γ gives v(s) = E[G] + E[Γ]·v(s), so the estimate
    is ΣG / Σ(1 − Γ) (Theorem 4.1). No other state enters, unless a time limit truncates a loop.
    A step costs O(1), amortised, however many states there are.

    Args:
        gamma: The discount factor, from 0 to 1.
        states: Estimate only these, in memory that grows only with the states where episodes are
            truncated.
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
        states: Estimate only these. With one state and no truncations, this is the loop estimator.
        window: Rest on about this many of the latest steps, for a policy that is changing.
        max_states: Past this many states, new ones are passed over with one warning.
        smoothing: The pseudo-count of steps from each state to a uniformly random one, with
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


class TDEstimator(Estimator):
    """TD(k), from v = 0. It has no intervals, and its values are biased towards 0.

    v(Xₜ) += η·(Σᵤ γᵘ·Rₜ₊ᵤ + γᵏ⁺¹·v(Xₜ₊ₖ₊₁) − v(Xₜ)) for u from 0 to k, with η = 1/nᵈ at the
    state's n-th update. At an episode's end the returns are shorter, and only a truncation
    bootstraps.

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

    @classmethod
    def _new_kernel(cls, gamma: float, k: int, step_exponent: float, max_states: int) -> TDKernel:
        return TDKernel(gamma, max_states, min(k, NEVER), step_exponent)

    def _summarize(self, interval: Interval, names: StateNames) -> StateValues:
        why = (
            "TD has no intervals, and its values can be far too near 0. For intervals, use "
            "estimator='loop'."
        )
        return running_values(self._kernel, interval, names, self._kernel.start_counts, why)


KINDS: dict[str, Callable[..., Estimator]] = {
    "loop": LoopEstimator,
    "model": ModelBasedEstimator,
    "td": TDEstimator,
}


def same_setting(one: Any, other: Any) -> bool:
    """Whether two settings agree; ``states`` does in any order."""
    both_states = isinstance(one, tuple) and isinstance(other, tuple)
    return bool(set(one) == set(other) if both_states else one == other)


def load(path: str | os.PathLike[str], *, max_bytes: int = 2**30) -> Estimator:
    """The estimator that ``save`` wrote to ``path``, ready to go on. No code in the file is run.

    Args:
        path: The file.
        max_bytes: A file that declares more than this, unpacked, is refused unread.

    Raises:
        ValueError: If the file is damaged, foreign, too large, or of a newer format.
    """
    max_bytes = as_count("max_bytes", max_bytes)
    with open(path, "rb") as file, np.errstate(all="ignore"):
        try:
            saved = read_archive(zipfile.ZipFile(file), max_bytes)
            estimator = KINDS[saved["kind"]](**saved["settings"])
            estimator._kernel.restore(up_to_date(saved))
        except ArchiveError as error:
            raise ValueError(f"cannot load {path}: {error}") from None
        except Exception as error:  # Damage surfaces as nearly any type, from zipfile on.
            raise ValueError(
                f"cannot load {path}: it is damaged, or not a saved estimator ({error!r})"
            ) from error
    return estimator
