"""What every estimator offers: a thin shell over a kernel, which checks arguments and locks."""

import abc
import os
import reprlib
from collections.abc import Hashable
from typing import Any, ClassVar

import numpy as np

from gym_loop._estimators.files import write_archive
from gym_loop._estimators.kernel import Kernel, Snapshot
from gym_loop._intervals.interval import Interval
from gym_loop._intervals.results import StateValues
from gym_loop._steps.columns import read_columns
from gym_loop._steps.states import StateNames, to_state


class Estimator(abc.ABC):
    """Estimates discounted state values from transitions. Several threads may share one.

    This is the base of `LoopEstimator`, `ModelBasedEstimator` and `TDEstimator`. It serves for
    annotations and for ``isinstance``, and is not made directly.

    Args:
        **settings: The checked arguments of the subclass.
    """

    _KIND: ClassVar[str]

    def __init__(self, **settings: Any) -> None:
        self._kernel, self._settings = self._new_kernel(**settings), settings

    @property
    def gamma(self) -> float:
        """The discount factor."""
        return self._kernel.gamma

    @property
    def n_steps(self) -> int:
        """The number of steps that it has ever seen."""
        return self._kernel.n_steps

    def update(
        self,
        state: Any,
        reward: Any,
        next_state: Any,
        terminated: bool = False,
        truncated: bool = False,
        *,
        stream: Hashable = 0,
    ) -> None:
        """Learn from one transition of the trajectory ``stream``.

        ``terminated`` wins over ``truncated``, and an episode begins after either. If ``state`` is
        otherwise not the stream's last ``next_state``, that is a gap in the data.

        Args:
            state: The state that the step leaves.
            reward: One finite number, within ±1e100.
            next_state: The state that the step leads to. After a termination it is ignored.
            terminated: Whether the episode terminated with this step.
            truncated: Whether the episode was truncated after this step, as by a time limit.
            stream: The id of the trajectory, where several take turns. Any state-like value will
                do.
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

        Args:
            states: The state that each step leaves.
            rewards: The reward of each step.
            next_states: The state that each step leads to.
            terminated: Whether each step terminated its episode. By default none did.
            truncated: Whether each step was the last before a time limit. By default none was.
            stream: The id of the trajectory, where several take turns. Any state-like value will
                do.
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

    def begin_episode(self, stream: Hashable = 0) -> None:
        """The environment was reset: truncate what is open.

        The next transition starts an episode.

        Args:
            stream: The id of the trajectory, where several take turns. Any state-like value will
                do.
        """
        with self._kernel.lock:
            self._kernel.begin_episode(self._kernel.stream(stream))

    def new_stream(self) -> int:
        """An id that no other source of this estimator has. It is negative, unlike most ids."""
        return self._kernel.new_stream()

    def value(self, state: Any) -> float:
        """The running value of ``state``, from finished segments; NaN if there is none.

        Args:
            state: A state, or the observation that stands for it.
        """
        with self._kernel.lock:
            return self._kernel.read(to_state(state))[0]

    def count(self, state: Any) -> int:
        """The number of finished segments behind `value`.

        Args:
            state: A state, or the observation that stands for it.
        """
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
        """Raises TypeError, for an estimator whose values depend on the order of its steps.

        Args:
            other: An estimator of the same kind and settings, which has seen other steps.
        """
        name = type(self).__name__
        raise TypeError(f"a {name} cannot merge: its values depend on the order of its updates")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write everything to one file, atomically. `gym_loop.load` reads it.

        Args:
            path: The file, usually ending in ``.npz``.
        """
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

    def _estimate(self, interval: Interval, names: StateNames | None = None) -> StateValues:
        with self._kernel.lock:
            return self._summarize(interval, names or StateNames())

    @classmethod
    @abc.abstractmethod
    def _new_kernel(cls, *_: Any, **settings: Any) -> Kernel:
        """Make a kernel that has seen no steps."""

    @abc.abstractmethod
    def _summarize(self, interval: Interval, names: StateNames) -> StateValues:
        """The kernel's values, for `estimate`."""
