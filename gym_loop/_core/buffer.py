"""Keeps the latest steps of a run."""

from collections import deque
from dataclasses import replace
from itertools import groupby

import numpy as np

from gym_loop._core.states import StateIndex
from gym_loop._core.steps import Steps, concatenate_steps

_SPARE_STATES = 1000


class StepBuffer:
    """Holds ``capacity`` steps: of the latest rollouts, and evenly of a rollout's environments."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._indices = StateIndex(), StateIndex()
        # By rollout and environment. The rollouts are numbered in the order of time.
        self._chunks: dict[tuple[int, int], deque[Steps]] = {}
        self._lengths: dict[tuple[int, int], int] = {}
        self._n_steps = 0

    def add(self, rollout: int, env: int, steps: Steps) -> None:
        if not len(steps):
            return
        self._chunks.setdefault((rollout, env), deque()).append(steps.renumbered(*self._indices))
        self._lengths[rollout, env] = self._lengths.get((rollout, env), 0) + len(steps)
        self._n_steps += len(steps)
        # A trim visits every environment, so it waits until it has a share of the steps to drop.
        if self._n_steps > self._capacity + self._capacity // 8:
            self._trim()

    def steps(self) -> Steps:
        """Each environment's steps as one stream, end to end."""
        self._trim()
        keys = sorted(self._chunks)
        steps = concatenate_steps([chunk for key in keys for chunk in self._chunks[key]])
        ended, paused = steps.ended, steps.paused
        # After an end with no known reset, steps were lost: what follows begins no episode.
        paused[:-1] = ended[:-1] & ~steps.begins[1:]
        paused[np.cumsum([self._lengths[key] for key in keys], dtype=int)[:-1] - 1] = True
        cut_by_reset = np.append(steps.begins[1:], False) & ~ended & ~paused
        return replace(steps, truncated=steps.truncated | cut_by_reset)

    def _trim(self) -> None:
        room = self._capacity
        latest_first = sorted(self._lengths, key=lambda key: (-key[0], self._lengths[key]))
        for _, group in groupby(latest_first, key=lambda key: key[0]):
            keys = list(group)
            for n_done, key in enumerate(keys):
                room -= self._shorten(key, room // (len(keys) - n_done))
        self._n_steps = self._capacity - room
        if max(len(index.states) for index in self._indices) > 3 * self._capacity + _SPARE_STATES:
            self._indices = StateIndex(), StateIndex()
            for key, chunks in self._chunks.items():
                self._chunks[key] = deque(chunk.renumbered(*self._indices) for chunk in chunks)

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
