"""The interface of every estimator, and the few ways in that the package has besides."""

import abc
import os
import reprlib
from contextlib import nullcontext
from types import GenericAlias
from typing import Any, ClassVar

import numpy as np

from gym_loop._core.columns import read_columns
from gym_loop._core.kernel import Kernel
from gym_loop._core.states import Names, to_state
from gym_loop._core.steps import Steps
from gym_loop._estimators.archive import Snapshot, write_archive
from gym_loop._estimators.restore import restore
from gym_loop._estimators.snapshot import snapshot
from gym_loop._interrupts import uninterrupted
from gym_loop._results import StateValues
from gym_loop._stats.intervals import Interval

_AT_ONCE = 2**16


class Estimator(abc.ABC):
    """Estimates discounted state values from transitions."""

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
            feed(self, stream, steps)

    def begin_episode(self, stream: Any = 0) -> None:
        """The environment was reset: cut what is open. The next transition starts an episode."""
        self._kernel.begin_episode(self._kernel.stream(stream))

    def new_stream(self) -> int:
        """An id that no other source of this estimator has. It is negative, unlike most ids."""
        stream = -len(self._kernel.streams) - 1
        while stream in self._kernel.streams:
            stream -= 1
        self._kernel.stream(stream)
        return stream

    def value(self, state: Any) -> float:
        """The running value of ``state``, from finished segments; NaN if there is none."""
        return self._kernel.read(to_state(state))[0]

    def count(self, state: Any) -> int:
        """The number of finished segments behind `value`."""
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
        return self._estimate(Interval.parse(confidence, interval, return_range), Names())

    @abc.abstractmethod
    def merge(self, other: "Estimator") -> None:
        """Add the data of ``other``, an estimator with the same settings, to this one."""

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
        restore(self._kernel, state["_kernel"])

    def _snapshot(self) -> Snapshot:
        return {"kind": self._KIND, "settings": self._settings, **snapshot(self._kernel)}

    @classmethod
    @abc.abstractmethod
    def _new_kernel(cls, *_: Any, **settings: Any) -> Kernel:
        """A kernel that has seen nothing."""

    @abc.abstractmethod
    def _estimate(self, interval: Interval, name: Names) -> StateValues:
        """`estimate`."""


def kernel_of(estimator: Estimator) -> Kernel:
    return estimator._kernel


def settings_of(estimator: Estimator) -> dict[str, Any]:
    """The constructor's arguments."""
    return estimator._settings


def estimate_with(
    estimator: Estimator, interval: Interval, names: Names | None = None
) -> StateValues:
    return estimator._estimate(interval, names or Names())


def same_setting(one: Any, other: Any) -> bool:
    """Whether two settings agree; ``states`` does in any order."""
    both_states = isinstance(one, tuple) and isinstance(other, tuple)
    return bool(set(one) == set(other) if both_states else one == other)


def feed(estimator: Estimator, stream: Any, steps: Steps) -> None:
    """`Estimator.update_batch` for checked steps. Ctrl-C waits for the end of a chunk."""
    kernel, size = estimator._kernel, max(_AT_ONCE, 4 * len(steps.states))
    for first in range(0, len(steps), size):
        with uninterrupted(), kernel.schedule.bulk(kernel) if kernel.schedule else nullcontext():
            kernel.run(
                kernel.stream(stream), steps[first : first + size] if len(steps) > size else steps
            )
