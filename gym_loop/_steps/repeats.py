"""Refuses environments that repeat each other, as they do when all have one seed."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from gym_loop._steps.steps import Steps, concatenate_steps

_ENOUGH = 4000  # Steps of each environment.
_FALSE_ALARMS = 1e-6
_LONGEST_ECHO = 64


class Openings:
    """The first steps of each environment of each rollout."""

    def __init__(self) -> None:
        self._steps: dict[tuple[int, int], Steps] = {}
        self._have_grown = False

    def add(self, rollout: int, env: int, steps: Steps) -> None:
        had = self._steps.get((rollout, env))
        if not len(steps) or (had is not None and len(had) >= _ENOUGH):
            return
        steps = steps if had is None else concatenate_steps([had, steps[:_ENOUGH]])
        self._steps[rollout, env] = steps[:_ENOUGH] if len(steps) > _ENOUGH else steps
        self._have_grown = True

    def refuse_repeats(self) -> None:
        if self._have_grown:
            length, self._have_grown = min(map(len, self._steps.values())), False
            refuse_repeats([x[:length] if len(x) > length else x for x in self._steps.values()])


def refuse_repeats(streams: Sequence[Steps]) -> None:
    """If some end alike where that is too unlikely. Without randomness, to agree is right."""
    length = min([_ENOUGH, *map(len, streams)])
    alike = defaultdict(list)
    for stream in streams:
        steps = stream[len(stream) - length :] if len(stream) > length else stream
        alike[steps.reward.tobytes(), steps.ended.tobytes()].append(steps)
    for candidates in (some for some in alike.values() if len(some) > 1):
        for rows, n in Counter(map(_rows, candidates)).items():
            ways_to_agree = math.log(math.comb(len(streams), n)) - math.log(_FALSE_ALARMS)
            if n > 1 and (n - 1) * _log_orders(rows) > ways_to_agree:
                raise ValueError(
                    f"{n} of the {len(streams)} sub-environments or workers took the very same "
                    "steps, which would count more than once. Give each its own seed, and draw "
                    "from self.np_random; or, if nothing is random, use one environment"
                )


def _rows(steps: Steps) -> tuple[Any, ...]:
    """The state, the reward, the next state and the end flag of each step."""
    state, next_state = (
        [steps.state_names[row] for row in column.tolist()]
        for column in (steps.state, steps.next_state)
    )
    return tuple(zip(state, steps.reward.tolist(), next_state, steps.ended.tolist(), strict=True))


def _log_orders(rows: tuple[Any, ...]) -> float:
    """The log of the number of orders in which these steps were as likely to come.

    Episodes are exchangeable. Where too few end, so are the outcomes of each state, unless the
    steps go round a fixed cycle, of which the states show only a part.
    """
    ends = (np.flatnonzero([ended for *_, ended in rows]) + 1).tolist()
    if len(ends) >= 2:
        episodes = [rows[a:b] for a, b in zip([0, *ends], ends, strict=False)]
        is_part = episodes[0] == episodes[1][-len(episodes[0]) :]  # The steps begin midway.
        return _log_multinomial(episodes[is_part:])
    echo = rows[-min(len(rows) // 4 + 1, _LONGEST_ECHO) :]
    if any(rows[i : i + len(echo)] == echo for i in range(len(rows) - len(echo))):
        return 0.0
    outcomes = defaultdict(list)
    for state, *outcome in rows:
        if state is not None:
            outcomes[state].append(tuple(outcome[:2]))
    return sum(map(_log_multinomial, outcomes.values()))


def _log_multinomial(things: Iterable[Any]) -> float:
    counts = Counter(things)
    return math.lgamma(counts.total() + 1) - sum(math.lgamma(n + 1) for n in counts.values())
