"""Keeps the latest steps of a run."""

from collections import deque
from dataclasses import replace

import numpy as np

from gym_loop._analysis.trajectory import Trajectory, trajectory_of
from gym_loop._checks import as_count
from gym_loop._core.names import Names
from gym_loop._core.states import StateIndex
from gym_loop._core.steps import Steps, join
from gym_loop._estimators.base import Estimator, settings_of

_SPARE_STATES = 1000


def keeper_for(estimator: Estimator, keep_steps: int) -> "Keeper | None":
    """None if nothing is to be kept. One who chose ``states`` wants constant memory."""
    keep_steps = as_count("keep_steps", keep_steps)
    return Keeper(keep_steps) if keep_steps and not settings_of(estimator).get("states") else None


class Keeper:
    """Holds up to ``keep_steps`` steps: of the latest runs, and evenly of a run's environments."""

    def __init__(self, keep_steps: int) -> None:
        self._keep_steps = keep_steps
        self._indices = StateIndex(), StateIndex()
        # By run and environment. The runs are numbered in the order of time.
        self._chunks: dict[tuple[int, int], deque[Steps]] = {}
        self._lengths: dict[tuple[int, int], int] = {}

    def add(self, run: int, env: int, steps: Steps) -> None:
        if not len(steps):
            return
        self._chunks.setdefault((run, env), deque()).append(steps.renumbered(*self._indices))
        self._lengths[run, env] = self._lengths.get((run, env), 0) + len(steps)
        room = self._keep_steps
        order = sorted(self._lengths, key=lambda key: (-key[0], self._lengths[key]))
        left = dict.fromkeys((run for run, _ in order), 0)
        for run, _ in order:
            left[run] += 1
        for key in order:
            room -= self._shorten(key, room // left[key[0]])
            left[key[0]] -= 1
        if max(len(index.states) for index in self._indices) > 3 * self._keep_steps + _SPARE_STATES:
            self._indices = StateIndex(), StateIndex()
            for key, chunks in self._chunks.items():
                self._chunks[key] = deque(chunk.renumbered(*self._indices) for chunk in chunks)

    def trajectory(self, names: Names | None = None) -> Trajectory:
        keys = sorted(self._chunks)
        steps = join([chunk for key in keys for chunk in self._chunks[key]])
        ended, paused = steps.ended, steps.paused
        # After an end with no known reset, steps were lost: what follows begins no episode.
        paused[:-1] = ended[:-1] & ~steps.begins[1:]
        paused[np.cumsum([self._lengths[key] for key in keys], dtype=int)[:-1] - 1] = True
        reset = np.roll(steps.begins, -1) & ~ended & ~paused
        reset[-1:] = False
        return trajectory_of(replace(steps, truncated=steps.truncated | reset), names)

    def _shorten(self, key: tuple[int, int], most: int) -> int:
        chunks = self._chunks[key]
        while (excess := self._lengths[key] - most) > 0:
            first = chunks.popleft()
            self._lengths[key] -= min(len(first), excess)
            if len(first) > excess:
                chunks.appendleft(first[excess:])
        if not chunks:
            del self._chunks[key], self._lengths[key]
        return self._lengths.get(key, 0)
