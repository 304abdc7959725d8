"""Whether a vector environment's resets write over the last observation of an episode."""

import copy
from typing import Any

import gymnasium as gym

from gym_loop._steps.states import State

# In a steady state a cut is no likelier to have just arrived at the start than to lie elsewhere.
# So this many arrivals in a row are a chance of one in a million, at most.
_TOO_MANY_ARRIVALS = 20


class Overwrites:
    """Where a step and a reset come in one call, a reused buffer shows the reset's state twice.

    A cut may also truly land where the next episode begins, and one cut cannot tell which it was.
    So such a cut is not believed until some cut, in any sub-environment, has landed elsewhere.
    With many ends unknown no value is of use, so then it raises.
    """

    def __init__(self) -> None:
        self.ruled_out, self._n_arrivals = False, 0

    def doubts(self, before: State, last: State, first: State) -> bool:
        """Whether a cut from ``before`` may not have led to ``last``, which ``first`` followed."""
        self.ruled_out |= last != first
        if self.ruled_out:
            return False
        self._n_arrivals += before != last
        if self._n_arrivals >= _TOO_MANY_ARRIVALS:
            raise ValueError(
                f"all {self._n_arrivals} episodes that were cut on a move seem to end just where "
                "the next begins. If the environment reuses its observation's buffer, its reset "
                "overwrites the last observation: make it return a copy. A state_fn must go by the "
                "observation alone. If it truly is back by then, change the time limit by a step"
            )
        return self._n_arrivals > 0  # Until then, it may just never move.


class CopyAtCuts(gym.Wrapper[Any, Any, Any, Any]):
    """Keeps the last observation whole, for a vector environment that we make ourselves."""

    def step(self, action: Any) -> Any:
        outcome = self.env.step(action)
        return (copy.deepcopy(outcome[0]), *outcome[1:]) if outcome[3] else outcome
