"""Admission control for a queue with no bound on its length."""

from typing import Any

import gymnasium as gym
import numpy as np

from gym_loop._base.checks import as_positive, as_probability

REJECT, ADMIT = 0, 1


class Queue(gym.Env[int, int]):
    """One server, and a queue that starts empty. The observation is its length.

    In each step either a job arrives, with probability ``arrival``, or else one is served if there
    is one. An arriving job joins if the action is 1, and then pays ``payment``. Each job that was
    in the queue before the step costs ``holding_cost``.
    """

    def __init__(
        self, arrival: float = 0.4, payment: float = 1.0, holding_cost: float = 0.1
    ) -> None:
        self.arrival = as_probability("arrival", arrival)
        self.payment = as_positive("payment", payment, or_zero=True)
        self.holding_cost = as_positive("holding_cost", holding_cost, or_zero=True)
        # Gymnasium has no unbounded integer space, and no run can get this far.
        self.observation_space: gym.Space[Any] = gym.spaces.Discrete(np.iinfo(np.int64).max)
        self.action_space: gym.Space[Any] = gym.spaces.Discrete(2)
        self._length = 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self._length = 0
        return self._length, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        if action not in (REJECT, ADMIT):
            raise ValueError(f"action must be 0 (reject) or 1 (admit), got {action!r}")
        reward = 0.0 - self.holding_cost * self._length
        if self.np_random.random() >= self.arrival:
            self._length = max(self._length - 1, 0)
        elif action == ADMIT:
            self._length += 1
            reward += self.payment
        return self._length, reward, False, False, {}
