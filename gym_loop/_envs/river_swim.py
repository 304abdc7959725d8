"""RiverSwim, the environment of the paper's experiments."""

from typing import Any

import gymnasium as gym
import numpy as np

from gym_loop._base.checks import as_count

LEFT, RIGHT = 0, 1


class RiverSwim(gym.Env[int, int]):
    """A river of ``n_states`` states, entered at its mouth, state 0.

    Left drifts down one state, and pays 5/3000 at the mouth. Right fights the current: up with
    probability 0.3 and down with 0.1. At the source it pays 1, and is swept down with 0.7.
    """

    def __init__(self, n_states: int = 6) -> None:
        n_states = as_count("n_states", n_states, 2)
        self.observation_space: gym.Space[Any] = gym.spaces.Discrete(n_states)
        self.action_space: gym.Space[Any] = gym.spaces.Discrete(2)
        self.initial_state_distrib = (np.arange(n_states) == 0).astype(float)
        self.P = {state: _outcomes(state, n_states - 1) for state in range(n_states)}
        self.s = 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self.s = 0
        return self.s, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        if action not in (LEFT, RIGHT):
            raise ValueError(f"action must be 0 (left) or 1 (right), got {action!r}")
        draw = self.np_random.random()
        for outcome in self.P[self.s][int(action)]:
            if (draw := draw - outcome[0]) < 0:
                break
        _, self.s, reward, _ = outcome
        return self.s, reward, False, False, {}


def _outcomes(state: int, source: int) -> dict[int, list[tuple[float, int, float, bool]]]:
    if state == 0:
        moves = {0: 0.7, 1: 0.3}
    elif state == source:
        moves = {-1: 0.7, 0: 0.3}
    else:
        moves = {-1: 0.1, 0: 0.6, 1: 0.3}
    return {
        LEFT: [(1.0, max(state - 1, 0), 5 / 3000 if state == 0 else 0.0, False)],
        RIGHT: [(p, state + move, float(state == source), False) for move, p in moves.items()],
    }
