"""Whether a vector environment's resets write over the last observation of an episode."""

import copy
import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from gym_loop._steps.states import State

# In a steady state a truncation is no likelier to have just arrived at the start than to lie
# elsewhere. So this many arrivals in a row are a chance of one in a million, at most.
_TOO_MANY_ARRIVALS = 20


class OverwriteDetector:
    """Tests whether a reset has overwritten the last observation of a truncated episode.

    Where a step and a reset come in one call, a reused buffer shows the reset's state twice.

    A truncation may also truly land where the next episode begins, and one truncation cannot tell
    which it was. So such a truncation is not believed until some truncation, in any
    sub-environment, has landed elsewhere. With many ends unknown no value is of use, so then it
    raises. Each array of an observation has a buffer of its own, and so is judged on its own.

    Attributes:
        ruled_out: Whether all parts have been shown to be whole.
    """

    def __init__(self) -> None:
        self.ruled_out = False
        self._whole: set[int] = set()
        self._n_arrivals: Counter[int] = Counter()

    def doubts(self, parts: Sequence[tuple[State, State, State]]) -> bool:
        """Whether a truncation may not have led where it seems to.

        Each part has its state before the step, after it, and after the reset.
        """
        for part, (before, last, first) in enumerate(parts):
            if last != first:
                self._whole.add(part)
                del self._n_arrivals[part]
            elif part not in self._whole and before != last:  # Until then, it may never move.
                self._n_arrivals[part] += 1
        self.ruled_out = len(self._whole) >= len(parts)
        if (n_arrivals := max(self._n_arrivals.values(), default=0)) >= _TOO_MANY_ARRIVALS:
            where = "" if len(parts) == 1 else ", in one part of the observation"
            raise ValueError(
                f"all {n_arrivals} truncated episodes whose last step changed the state seem to "
                f"end just where the next episode begins{where}. If the environment reuses its "
                "observation's buffer, its reset overwrites the last observation: make it return "
                "a copy. A state_fn must go by the observation alone. If it truly is back by "
                "then, change the time limit by a step"
            )
        return n_arrivals > 0


def buffers_of(observation: Any, states: Sequence[Any]) -> list[Any]:
    """For each array in an ``observation``, that part of each of some ``states`` of its form."""
    if isinstance(observation, Mapping):
        parts = sorted(observation.items(), key=lambda pair: repr(pair[0]))  # As in its state.
    elif isinstance(observation, tuple):
        parts = list(observation)
    else:
        return [tuple(states)] if isinstance(observation, np.ndarray | list) else []
    if not all(type(state) is tuple and len(state) == len(parts) for state in states):
        return [tuple(states)]
    by_part = (buffers_of(part, [state[i] for state in states]) for i, part in enumerate(parts))
    return list(itertools.chain.from_iterable(by_part))


class CopyAtTruncation(gym.Wrapper[Any, Any, Any, Any]):
    """Keeps the last observation whole, for a vector environment that we make ourselves."""

    def step(self, action: Any) -> Any:
        outcome = self.env.step(action)
        return (copy.deepcopy(outcome[0]), *outcome[1:]) if outcome[3] else outcome
