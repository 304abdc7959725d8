"""Follows the returns and lengths of the training episodes."""

import math
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np

from gym_loop._recording.episodes import EpisodeCounter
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
        self._episodes = EpisodeCounter(env.num_envs)
        self._under_way = set(range(env.num_envs)) if model.num_timesteps else set()

    def step(self, timestep: int, names: Mapping[str, Any]) -> None:
        """Note a step from SB3's local ``names``, which it shows again at the end of a rollout."""
        if timestep == self._timestep or "dones" not in names:
            return
        self._timestep, inner = timestep, self._normalizers
        rewards = inner[-1].get_original_reward() if inner else names["rewards"]
        for env, total, length in self._episodes.step(rewards.tolist(), names["dones"].tolist()):
            summed = {"r": total, "l": length}
            if env in self._under_way:
                self._under_way.remove(env)
                summed = {"r": math.nan, "l": math.nan}
            else:
                self._latest.append(total)
            totals = summed | names["infos"][env].get("episode", {})
            self._outcomes.add("episode_return", [totals["r"]])
            self._outcomes.add("episode_length", [totals["l"]])

    def latest_mean(self) -> float:
        """The mean return of the latest episodes; NaN if none has ended."""
        return float(np.mean(self._latest)) if self._latest else math.nan
