"""Follows the returns and lengths of the training episodes."""

import itertools
import math
import operator
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np

from gym_loop._recording.sb3 import normalizers
from gym_loop.sb3._scores import Outcomes

_LATEST = 50


class TrainingEpisodes:
    """Tells which outcomes training has met, and how well its latest episodes went.

    Args:
        outcomes: Gets the return and the length of each episode, a ``Monitor``'s if it has them.
    """

    def __init__(self, outcomes: Outcomes) -> None:
        self._outcomes = outcomes
        self._latest: deque[float] = deque(maxlen=_LATEST)

    def start(self, model: Any) -> None:
        """Begin a call of ``learn``. An episode that is already under way has no known total."""
        env = model.get_env()
        self._normalizers, self._timestep = normalizers(env), model.num_timesteps
        unknown = math.nan if model.num_timesteps else 0.0
        self._returns, self._first_calls = [unknown] * env.num_envs, [unknown] * env.num_envs
        self._n_calls = 0

    def step(self, timestep: int, names: Mapping[str, Any]) -> None:
        """Note a step from SB3's local ``names``, which it shows again at the end of a rollout."""
        if timestep == self._timestep or "dones" not in names:
            return
        self._timestep, self._n_calls = timestep, self._n_calls + 1
        inner = self._normalizers
        rewards = inner[-1].get_original_reward() if inner else names["rewards"]
        # For the few environments that SB3 trains in, lists are quicker than arrays.
        self._returns = list(map(operator.add, self._returns, rewards.tolist()))
        for env in itertools.compress(itertools.count(), names["dones"].tolist()):
            total, length = self._returns[env], self._n_calls - self._first_calls[env]
            self._returns[env], self._first_calls[env] = 0, self._n_calls
            monitor = names["infos"][env].get("episode", {})
            self._outcomes.add("episode_return", [monitor.get("r", total)])
            self._outcomes.add("episode_length", [monitor.get("l", length)])
            if not math.isnan(total):
                self._latest.append(total)

    def latest_mean(self) -> float:
        """The mean return of the latest episodes; NaN if none has ended."""
        return float(np.mean(self._latest)) if self._latest else math.nan
