"""Keeps the latest steps of a run."""

from collections import Counter, deque
from dataclasses import replace
from itertools import groupby

import numpy as np

from gym_loop._base.checks import Array
from gym_loop._steps.states import StateIndex
from gym_loop._steps.steps import Steps, concatenate_steps

_SPARE_STATES = 1000


class StepBuffer:
    """Holds ``capacity`` steps: of the latest rollouts, and of a rollout's latest calls of step.

    To keep as many of each environment would not do. Where resets take a call, that reaches further
    back in those whose episodes were short, and so favours terminations.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._indices = StateIndex(), StateIndex()
        # By rollout and environment. The rollouts are numbered in the order of time.
        self._chunks: dict[tuple[int, int], deque[Steps]] = {}
        self._calls_dropped: Counter[tuple[int, int]] = Counter()
        self._n_steps = 0

    def add(self, rollout: int, env: int, steps: Steps) -> None:
        if not len(steps):
            return
        self._chunks.setdefault((rollout, env), deque()).append(steps.renumbered(*self._indices))
        self._n_steps += len(steps)
        # A trim visits every step, so it waits until it has a share of them to drop.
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
        lengths = [sum(map(len, self._chunks[key])) for key in keys]
        paused[np.cumsum(lengths, dtype=int)[:-1] - 1] = True
        cut_by_reset = np.append(steps.begins[1:], False) & ~ended & ~paused
        return replace(steps, truncated=steps.truncated | cut_by_reset)

    def _trim(self) -> None:
        for _, group in groupby(sorted(self._chunks), key=lambda key: key[0]):
            if self._n_steps > self._capacity:
                self._drop_oldest(list(group), self._n_steps - self._capacity)
        if max(len(index.states) for index in self._indices) > 3 * self._capacity + _SPARE_STATES:
            self._indices = StateIndex(), StateIndex()
            for key, chunks in self._chunks.items():
                self._chunks[key] = deque(chunk.renumbered(*self._indices) for chunk in chunks)

    def _drop_oldest(self, keys: list[tuple[int, int]], n: int) -> None:
        """Up to ``n`` steps of one rollout's environments."""
        clocks = [self._clock(key) for key in keys]
        owners = np.repeat(np.arange(len(keys)), [len(clock) - 1 for clock in clocks])
        calls = np.concatenate([clock[:-1] for clock in clocks])
        oldest = np.argsort(calls, kind="stable")[:n]
        self._n_steps -= len(oldest)
        excesses = np.bincount(owners[oldest], minlength=len(keys)).tolist()
        for key, clock, excess in zip(keys, clocks, excesses, strict=True):
            chunks, self._calls_dropped[key] = self._chunks[key], int(clock[excess])
            while excess > 0:
                first = chunks.popleft()
                if len(first) > excess:
                    chunks.appendleft(first[excess:])
                excess -= len(first)
            if not chunks:
                del self._chunks[key]

    def _clock(self, key: tuple[int, int]) -> Array:
        """The call at which each of an environment's steps was taken, and the next will be."""
        calls = [1 + (chunk.ended & chunk.origin.slow_resets) for chunk in self._chunks[key]]
        return np.cumsum(np.concatenate([[self._calls_dropped[key]], *calls]))
