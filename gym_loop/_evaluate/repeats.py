"""Notices environments that repeat each other, as they do when all have one seed."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from gym_loop._base.notes import Note
from gym_loop._steps.steps import Steps, concatenate_steps

_OPENING = 4000
_FALSE_ALARMS = 0.01
_NOTE = Note(
    "repeated_steps",
    "Some sub-environments or workers repeat each other's random steps, so those count more than "
    "once and the intervals are too narrow. Give each its own seed, and draw from self.np_random.",
)


class Openings:
    """The first steps of each environment of each rollout."""

    def __init__(self) -> None:
        self._steps: dict[tuple[int, int], Steps] = {}

    def add(self, rollout: int, env: int, steps: Steps) -> None:
        had = self._steps.get((rollout, env))
        if had is None:
            self._steps[rollout, env] = steps[:_OPENING]
        elif len(had) < _OPENING:
            self._steps[rollout, env] = concatenate_steps([had, steps[: _OPENING - len(had)]])

    def notes(self) -> list[Note]:
        """One, if some agree where that is too unlikely. Without randomness, agreeing is right."""
        openings = list(self._steps.values())
        length = min(map(len, openings), default=0)
        alike = defaultdict(list)
        for steps in openings:
            alike[steps.reward[:length].tobytes(), steps.ended[:length].tobytes()].append(steps)
        for candidates in alike.values():
            if len(candidates) == 1:
                continue
            for rows, n in Counter(_rows(steps, length) for steps in candidates).items():
                ways_to_agree = math.log(math.comb(len(openings), n)) - math.log(_FALSE_ALARMS)
                if n > 1 and (n - 1) * _log_orders(rows) > ways_to_agree:
                    return [_NOTE]
        return []


def _rows(steps: Steps, length: int) -> tuple[Any, ...]:
    """The state, the reward, the next state and the end flag of each of the first steps."""
    state, next_state = (
        [steps.state_names[row] for row in column[:length].tolist()]
        for column in (steps.state, steps.next_state)
    )
    rewards, ended = steps.reward[:length].tolist(), steps.ended[:length].tolist()
    return tuple(zip(state, rewards, next_state, ended, strict=True))


def _log_orders(rows: tuple[Any, ...]) -> float:
    """The log of the number of orders in which these steps were as likely to come.

    Episodes are exchangeable. Where too few end, so are the outcomes of each state.
    """
    ends = (np.flatnonzero([ended for *_, ended in rows]) + 1).tolist()
    if len(ends) >= 2:
        return _log_multinomial(rows[a:b] for a, b in zip([0, *ends], ends, strict=False))
    outcomes = defaultdict(list)
    for state, *outcome in rows:
        if state is not None:
            outcomes[state].append(tuple(outcome[:2]))
    return sum(map(_log_multinomial, outcomes.values()))


def _log_multinomial(things: Iterable[Any]) -> float:
    counts = Counter(things)
    return math.lgamma(counts.total() + 1) - sum(math.lgamma(n + 1) for n in counts.values())
