"""Temporal-difference learning, the paper's other baseline."""

import math
from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from operator import mul
from typing import Any

import numpy as np

from gym_loop._archive import Snapshot
from gym_loop._checks import as_count, as_positive
from gym_loop._estimators.base import Estimator, Stream
from gym_loop._inference.intervals import Request
from gym_loop._inference.sums import UNTRACKED
from gym_loop._results import NO_ESTIMATE, StateValues
from gym_loop._states import State


@dataclass(slots=True)
class _Recent(Stream):
    """The steps whose update waits for more rewards."""

    rows: deque[int] = field(default_factory=deque)
    rewards: deque[float] = field(default_factory=deque)


class TDEstimator(Estimator[_Recent]):
    """TD(k), from v = 0. It has no intervals, and its values are biased towards 0.

    v(Xₜ) += η·(Σᵤ γᵘ·Rₜ₊ᵤ + γᵏ⁺¹·v(Xₜ₊ₖ₊₁) − v(Xₜ)) for u from 0 to k, with η = 1/nᵈ at the
    state's n-th update. At an episode's end the returns are shorter, and only a cut bootstraps.

    Args:
        gamma: The discount factor, from 0 to 1.
        k: How many rewards after the first go into each update.
        step_exponent: The exponent d.
        max_states: Past this many states, new ones are passed over with one warning.
    """

    _KIND = "td"

    def __init__(
        self, gamma: float, *, k: int = 0, step_exponent: float = 1.0, max_states: int = 1_000_000
    ) -> None:
        super().__init__(gamma, max_states)
        self._k = as_count("k", k)
        self._step_exponent = as_positive("step_exponent", step_exponent, or_zero=True)
        self._discounts = [1.0]
        self._values: dict[int, float] = {}
        self._counts: dict[int, int] = {}
        self._start_counts: Counter[int] = Counter()

    def merge(self, other: Estimator[Any]) -> None:
        """Raises TypeError: TD's values depend on the order of its updates."""
        raise TypeError("a TDEstimator cannot merge: its values depend on the order of its updates")

    def _settings(self) -> dict[str, Any]:
        return {
            "gamma": self._gamma,
            "k": self._k,
            "step_exponent": self._step_exponent,
            "max_states": self._max_states,
        }

    def _new_track(self) -> _Recent:
        return _Recent()

    def _open(self, track: _Recent, state: State) -> None:
        track.row = self._admit(state)
        if track.at_reset:
            self._start_counts[track.row] += 1

    def _advance(self, track: _Recent, reward: float, next_state: State, terminated: bool) -> None:
        track.rows.append(track.row)
        track.rewards.append(reward)
        track.row = (
            UNTRACKED if terminated else self._rows.get(next_state) or self._admit(next_state)
        )
        self._n_steps += 1
        if len(track.rows) > self._k:
            self._learn(track)

    def _close(self, track: _Recent, terminated: bool) -> None:
        while track.rows:
            self._learn(track)

    def _learn(self, track: _Recent) -> None:
        """Update the oldest waiting step. After a termination ``track.row`` has no value."""
        values, discounts, length = self._values, self._discounts, len(track.rows)
        while len(discounts) <= length:
            discounts.append(self._gamma ** len(discounts))
        target = sum(map(mul, discounts, track.rewards))
        target += discounts[length] * values.get(track.row, 0.0)
        track.rewards.popleft()
        if (row := track.rows.popleft()) > 0:
            count = self._counts[row] = self._counts.get(row, 0) + 1
            value = values.get(row, 0.0)
            values[row] = value + (target - value) * count**-self._step_exponent

    def _read(self, state: State) -> tuple[float, int]:
        row = self._rows.get(state, UNTRACKED)
        return self._values.get(row, math.nan), self._counts.get(row, 0)

    def _check_request(self, request: Request) -> None:
        if request.return_range:
            raise ValueError(
                "TD has no intervals, so it takes neither interval='guaranteed' nor a range, got "
                f"return_range={request.return_range}"
            )

    def _estimate(self, request: Request) -> StateValues:
        self._check_request(request)
        states = [state for state, row in self._rows.items() if row in self._values]
        table = np.full((len(states), 5), np.nan)
        table[:, [0, 4]] = np.reshape([self._read(state) for state in states], (-1, 2))

        # Without episodes, the first state stands in, and it has row 1.
        starts = {
            row: n for row, n in (self._start_counts or {1: 1}).items() if row in self._values
        }
        start = NO_ESTIMATE
        if starts:
            value = sum(n * self._values[row] for row, n in starts.items()) / sum(starts.values())
            start = replace(start, value=value, count=sum(self._counts[row] for row in starts))
        return StateValues(
            states,
            table,
            start=start,
            gamma=self._gamma,
            confidence=request.confidence,
            n_steps=self._n_steps,
            n_episodes=self._history.n_ended,
            notes=(*self._notes(), "TD has no intervals, and its values can be far too near 0."),
            start_states=self._history.start_states(),
            aliased=self._history.aliased,
        )

    def _snapshot(self) -> Snapshot:
        return {
            **super()._snapshot(),
            "values": np.array([(r, v, self._counts[r]) for r, v in self._values.items()]),
            "start_counts": list(self._start_counts.items()),
            "waiting": [
                [list(track.rows), list(track.rewards)] for track in self._streams.values()
            ],
        }

    def _restore(self, saved: Mapping[str, Any]) -> None:
        super()._restore(saved)
        for row, value, count in saved["values"].tolist():
            self._values[int(row)], self._counts[int(row)] = value, int(count)
        self._start_counts.update(dict(saved["start_counts"]))
        for track, (rows, rewards) in zip(self._streams.values(), saved["waiting"], strict=True):
            track.rows.extend(rows)
            track.rewards.extend(rewards)
