"""Finds steps that repeat each other, as they do when all come from one seed."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import scipy

from gym_loop._base.checks import Array
from gym_loop._steps.steps import Steps, concatenate_steps

_ENOUGH = 4000  # Steps of each environment.
_FALSE_ALARMS = 1e-6
_LONGEST_ECHO = 64
_SAMPLED = 512
_MIXERS = np.cumprod(np.full(16, 0x9E3779B97F4A7C15, np.uint64))  # They wrap round.


class Openings:
    """Keeps the first steps of each environment of each rollout, to test them for repeats."""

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
    """Raise if some streams end with the same steps, and chance cannot explain that.

    Streams without any randomness are right to agree, and pass.
    """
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


class Replays:
    """Measures how far the resumed legs of a training run repeat each other's steps.

    They may do so when each begins from the same seed.

    To drop the repeats would favour rare outcomes, which repeat less by chance. So all steps stay,
    and intervals widen. A fixed sample of the stretches of 16 steps, those with the least hashes,
    shows by how much.

    Attributes:
        legs: By the hash of each stretch in the sample, how many earlier legs have had it.
        reseeded: Whether the present leg began from a seed. If not, it repeats only by chance.
    """

    def __init__(self, legs: Iterable[tuple[int, int]] = ()) -> None:
        self.legs = Counter(dict(legs))
        self._present: Array = np.zeros(0, np.uint64)
        self._tails: dict[Any, Array] = {}
        self.reseeded = False

    def add(self, stream: Any, steps: Steps) -> None:
        """Hash the stretches of these steps. All legs must number states and actions alike."""
        columns = np.array([steps.state, steps.action, steps.next_state], np.uint64)
        codes = _MIXERS[:3] @ columns + steps.reward.astype(np.float32).view(np.uint32)
        codes = np.append(self._tails.get(stream, codes[:0]), codes ^ (codes >> np.uint64(29)))
        self._tails[stream] = codes[1 - len(_MIXERS) :]
        if len(codes) >= len(_MIXERS):
            hashes = np.convolve(codes, _MIXERS, "valid") >> np.uint64(11)  # JSON holds 53 bits.
            if len(self._present) == _SAMPLED:
                hashes = hashes[hashes < self._present[-1]]
            self._present = np.union1d(self._present, hashes)[:_SAMPLED]

    def sample(self) -> list[tuple[int, int]]:
        """The sampled hashes with their counts of legs, the present leg included."""
        present = Counter(self._present.tolist())
        legs = self.legs + present if self.reseeded else self.legs | present
        return sorted(legs.items())[:_SAMPLED]

    def raised(self, confidence: float) -> float:
        """The higher confidence level to ask for, so as to have ``confidence`` despite repeats.

        A stretch that came m times weighs m² in a variance, so z grows by √(Σm²/Σm).
        """
        copies = np.array([n for _, n in self.sample()] if self.legs else [1])
        if copies.max() == 1:
            return confidence
        z = scipy.special.ndtri((1 + confidence) / 2) * math.sqrt(copies @ copies / copies.sum())
        return min(2 * float(scipy.special.ndtr(z)) - 1, 1 - 1e-15)
