"""What every estimator offers: a thin shell over a kernel, which checks arguments and locks."""

import abc
import os
import reprlib
from typing import Any, ClassVar

import numpy as np

from gym_loop._estimators.files import write_archive
from gym_loop._estimators.kernel import Kernel, Snapshot
from gym_loop._intervals.interval import Interval
from gym_loop._intervals.results import StateValues
from gym_loop._steps.columns import read_columns
from gym_loop._steps.states import Names, to_state


class Estimator(abc.ABC):
    """Estimates discounted state values from transitions. Several threads may share one."""

    _KIND: ClassVar[str]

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
            self._kernel.feed([stream], steps)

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

    @classmethod
    @abc.abstractmethod
    def _new_kernel(cls, *_: Any, **settings: Any) -> Kernel:
        """A kernel that has seen nothing."""

    @abc.abstractmethod
    def _summarize(self, interval: Interval, names: Names) -> StateValues:
        """The kernel's values, for `estimate`."""
