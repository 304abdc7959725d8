"""The public estimators, each a thin shell over a kernel, and how an argument chooses one."""

import abc
import copy
import inspect
import os
import reprlib
import zipfile
from collections.abc import Callable, Collection, Iterable
from types import GenericAlias
from typing import Any, ClassVar, TypeAlias

import numpy as np

from gym_loop._base.checks import as_count, as_gamma, as_positive, check_choice
from gym_loop._base.interrupts import uninterrupted
from gym_loop._estimators.files import ArchiveError, from_version_1, read_archive, write_archive
from gym_loop._estimators.kernel import NEVER, Kernel, Snapshot
from gym_loop._estimators.schedule import block_size
from gym_loop._estimators.segments import SegmentKernel
from gym_loop._estimators.td import TDKernel
from gym_loop._estimators.values import Solution, running_values
from gym_loop._intervals.interval import Interval
from gym_loop._intervals.results import StateValues
from gym_loop._steps.columns import read_columns
from gym_loop._steps.states import Names, State, to_state, to_states


class Estimator(abc.ABC):
    """Estimates discounted state values from transitions. Several threads may share one."""

    _KIND: ClassVar[str]
    __class_getitem__ = classmethod(GenericAlias)  # type: ignore[var-annotated]

    def __init__(self, **settings: Any) -> None:
        self._kernel, self._settings = self._new_kernel(**settings), settings

    @property
    def gamma(self) -> float:
        """The discount factor."""
        return self._kernel.gamma

    @property
    def n_steps(self) -> int:
        """All the steps ever seen."""
        return self._kernel.n_steps

    def update(
        self,
        state: Any,
        reward: Any,
        next_state: Any,
        terminated: bool = False,
        truncated: bool = False,
        *,
        stream: Any = 0,
    ) -> None:
        """Learn from one transition of the trajectory ``stream``.

        ``terminated`` wins over ``truncated``, and an episode begins after either. If ``state`` is
        otherwise not the stream's last ``next_state``, that is a gap in the data.
        """
        self._kernel.update(state, reward, next_state, terminated, truncated, stream)

    def update_batch(
        self,
        states: Any,
        rewards: Any,
        next_states: Any,
        terminated: Any = None,
        truncated: Any = None,
        *,
        stream: Any = 0,
    ) -> None:
        """`update` for each row of some columns: lists, arrays or pandas columns.

        A row that terminates needs no next state. A bad row raises an error that names it, and
        then nothing has changed.
        """
        if not isinstance(stream, int | tuple) and np.ndim(stream):
            raise TypeError(
                f"stream must be one id, got {reprlib.repr(stream)}: call update_batch once for "
                "each stream, with its own rows"
            )
        stream = to_state(stream)
        for steps in read_columns(
            states=states,
            rewards=rewards,
            next_states=next_states,
            terminated=terminated,
            truncated=truncated,
        ):
            self._kernel.feed(stream, steps)

    def begin_episode(self, stream: Any = 0) -> None:
        """The environment was reset: cut what is open. The next transition starts an episode."""
        with self._kernel.lock:
            self._kernel.begin_episode(self._kernel.stream(stream))

    def new_stream(self) -> int:
        """An id that no other source of this estimator has. It is negative, unlike most ids."""
        return self._kernel.new_stream()

    def value(self, state: Any) -> float:
        """The running value of ``state``, from finished segments; NaN if there is none."""
        with self._kernel.lock:
            return self._kernel.read(to_state(state))[0]

    def count(self, state: Any) -> int:
        """The number of finished segments behind `value`."""
        with self._kernel.lock:
            return self._kernel.read(to_state(state))[1]

    def estimate(
        self,
        *,
        confidence: float = 0.95,
        interval: str = "normal",
        return_range: tuple[float, float] | None = None,
    ) -> StateValues:
        """Every state's value with its interval. Reading changes nothing.

        Args:
            confidence: The level of the intervals.
            interval: ``"normal"``, or ``"guaranteed"``, which holds for all states and at all
                times at once, and needs ``return_range``.
            return_range: A range ``(low, high)`` that holds every possible discounted return.
        """
        return self._estimate(Interval.parse(confidence, interval, return_range))

    def merge(self, other: "Estimator") -> None:
        """Raises TypeError, for an estimator whose values depend on the order of its steps."""
        name = type(self).__name__
        raise TypeError(f"a {name} cannot merge: its values depend on the order of its updates")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write everything to one file, atomically. `gym_loop.load` reads it."""
        write_archive(path, self._snapshot())

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in self._settings.items())
        return f"<{type(self).__name__}({settings}) after {self.n_steps:,} steps>"

    # A pickle holds what a file does, so it opens whether or not the kernel is compiled.
    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_kernel": self._snapshot()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._kernel = self._new_kernel(**self._settings)
        self._kernel.restore(state["_kernel"])

    def _snapshot(self) -> Snapshot:
        with self._kernel.lock:
            return {"kind": self._KIND, "settings": self._settings, **self._kernel.snapshot()}

    def _estimate(self, interval: Interval, names: Names | None = None) -> StateValues:
        with self._kernel.lock:
            return self._summarize(interval, names or Names())

    def _start_weight_on(self, states: Collection[State]) -> float:
        """The share of the start value that rests on the estimates of ``states``."""
        return 1.0

    @classmethod
    @abc.abstractmethod
    def _new_kernel(cls, *_: Any, **settings: Any) -> Kernel:
        """A kernel that has seen nothing."""

    @abc.abstractmethod
    def _summarize(self, interval: Interval, names: Names) -> StateValues:
        """The kernel's values, for `estimate`."""


class SegmentEstimator(Estimator):
    """The loop and model-based estimators, which differ only in where a segment ends."""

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
            if name != "max_states" and not _same_setting(setting, given := other._settings[name]):
                raise ValueError(f"other has {name}={given!r}, but this one has {name}={setting!r}")
        theirs = copy.copy(other)._kernel  # Holding both locks at once could deadlock.
        with self._kernel.lock, uninterrupted(), self._kernel.bulk():
            self._kernel.merge(theirs)

    @classmethod
    def _new_kernel(
        cls, gamma: float, states: Any, window: int | None, max_states: int, smoothing: float = 0.0
    ) -> SegmentKernel:
        kernel = SegmentKernel(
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

    def _summarize(self, interval: Interval, names: Names) -> StateValues:
        for option in ("window", "smoothing"):
            if interval.guaranteed and (setting := self._settings.get(option)):
                raise ValueError(
                    f"interval='guaranteed' cannot be had with {option}={setting}: it needs one "
                    "fixed policy, and nothing but its real steps"
                )
        return Solution(self._kernel).state_values(interval, names)

    def _start_weight_on(self, states: Collection[State]) -> float:
        with self._kernel.lock:
            return Solution(self._kernel).start_weight_on(states)


class LoopEstimator(SegmentEstimator):
    """Estimates each state's value from its loops, the steps from one visit to the next.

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

    @classmethod
    def _new_kernel(cls, gamma: float, k: int, step_exponent: float, max_states: int) -> TDKernel:
        return TDKernel(gamma, max_states, min(k, NEVER), step_exponent)

    def _summarize(self, interval: Interval, names: Names) -> StateValues:
        why = "Unlike estimator='loop', TD has no intervals, and its values can be far too near 0."
        return running_values(self._kernel, interval, names, self._kernel.start_counts, why)


DEFAULT_GAMMA = 0.99
KINDS: dict[str, Callable[..., Estimator]] = {
    "loop": LoopEstimator,
    "model": ModelBasedEstimator,
    "td": TDEstimator,
}
EstimatorLike: TypeAlias = str | Callable[[float], Estimator] | Estimator


def first_gamma(*gammas: float | None) -> float:
    return as_gamma(next(gamma for gamma in (*gammas, DEFAULT_GAMMA) if gamma is not None))


def make_estimator(
    estimator: EstimatorLike,
    gamma: float | None,
    states: Iterable[Any] | None = None,
    window: int | None = None,
    *,
    model_gamma: float | None = None,
    default_window: int | None = None,
) -> Estimator:
    """The instance given, or a new estimator. None means that the user has no wish."""
    states = None if states is None else to_states(states)
    window = None if window is None else as_count("window", window, 1)
    if isinstance(estimator, Estimator):
        made, gamma = estimator, first_gamma(gamma, estimator.gamma)
    elif callable(estimator):
        made = estimator(gamma := first_gamma(gamma, model_gamma))
        if not isinstance(made, Estimator) or made.n_steps:
            raise TypeError(f"the estimator function must return a new estimator, got {made!r}")
    elif isinstance(estimator, str):
        check_choice("estimator", estimator, tuple(KINDS))
        options = {"states": states, "window": window or default_window}
        taken = inspect.signature(KINDS[estimator]).parameters
        options = {name: option for name, option in options.items() if name in taken}
        made = KINDS[estimator](gamma := first_gamma(gamma, model_gamma), **options)
    else:
        raise TypeError(
            f"estimator must be a name, an estimator or a function of gamma, got {estimator!r}"
        )

    settings = made._settings
    for name, wanted in (("gamma", gamma), ("states", states), ("window", window)):
        if wanted is not None and name not in settings:
            raise ValueError(f"{type(made).__name__} has no {name}, got {name}={wanted!r}")
        if wanted is not None and not _same_setting(wanted, settings[name]):
            raise ValueError(f"{name}={wanted!r} contradicts the estimator's {settings[name]!r}")
    return made


def refuse_instance(estimator: EstimatorLike, user: str) -> None:
    if isinstance(estimator, Estimator):
        raise ValueError(
            f"{user} needs a new estimator for each run, so estimator must be a name or a "
            f"function of gamma, not an instance, got {estimator!r}"
        )


def _same_setting(one: Any, other: Any) -> bool:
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
            if saved["version"] == 1 and saved["kind"] != "td":
                saved = from_version_1(saved)
            estimator._kernel.restore(saved)
        except ArchiveError as error:
            raise ValueError(f"cannot load {path}: {error}") from None
        except Exception as error:  # Damage surfaces as nearly any type, from zipfile on.
            raise ValueError(
                f"cannot load {path}: it is damaged, or not a saved estimator ({error!r})"
            ) from error
    return estimator
