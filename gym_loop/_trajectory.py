"""A kept run, which answers further questions with no further steps."""

import warnings
from collections import deque
from dataclasses import replace
from typing import Any

import numpy as np

from gym_loop._checks import Array, as_count, as_gamma, as_probability
from gym_loop._core.columns import read_columns
from gym_loop._core.packed import plain
from gym_loop._core.states import Names, StateIndex, has_fraction
from gym_loop._core.steps import Steps, join
from gym_loop._estimators.base import Estimator, estimate_with, settings_of
from gym_loop._estimators.choice import EstimatorLike, make_estimator
from gym_loop._results import Estimate, StateValues
from gym_loop._stats import markov
from gym_loop._stats.action_values import ActionValues
from gym_loop._stats.actions import action_values
from gym_loop._stats.average import average_reward
from gym_loop._stats.episodes import whole_episodes
from gym_loop._stats.intervals import Interval
from gym_loop._stats.stops import feed_run
from gym_loop._text import plural


class Trajectory:
    """Steps in the order taken, as columns that `Estimator.update_batch` would take.

    The first row begins an episode, and so does each row after an end. Several streams lie end to
    end, with the last row of each marked as truncated. Where a log stops, a truncated row may
    have None for its next state.

    Example:
        >>> run = Trajectory([0, 1, 2], [1, 1, 1], [1, 2, 3], terminated=[False, False, True])
        >>> run.estimate(0.5).start.value, run.estimate(1).start.value
        (1.75, 3.0)
    """

    def __init__(
        self,
        states: Any,
        rewards: Any,
        next_states: Any,
        terminated: Any = None,
        truncated: Any = None,
        *,
        actions: Any = None,
    ) -> None:
        chunks = read_columns(
            may_stop=True,
            states=states,
            rewards=rewards,
            next_states=next_states,
            terminated=terminated,
            truncated=truncated,
            actions=actions,
        )
        self._names = Names()
        self._steps = steps = join(list(chunks))
        steps.begins[:1], steps.begins[1:] = True, steps.ended[:-1]

    def __len__(self) -> int:
        return len(self._steps)

    def __repr__(self) -> str:
        steps = self._steps
        counts = (len(steps), int(steps.ended.sum()), len(np.unique(steps.here)))
        facts = ", ".join(map(plural, counts, ("step", "ended episode", "state")))
        return f"<Trajectory of {facts}, with{'' if steps.taken.any() else 'out'} actions>"

    def columns(self) -> dict[str, Any]:
        """Columns of equal length, for ``pandas.DataFrame(trajectory.columns())``."""
        steps = self._steps
        columns = {
            "state": _named(steps.states, steps.here),
            "reward": steps.rewards.copy(),
            "next_state": _named(steps.states, steps.there),
            "terminated": steps.terminated.copy(),
            "truncated": steps.truncated | (steps.paused & ~steps.terminated),
        }
        return columns | (
            {"action": _named(steps.actions, steps.taken)} if steps.taken.any() else {}
        )

    def estimate(
        self,
        gamma: float,
        *,
        estimator: EstimatorLike = "loop",
        confidence: float = 0.95,
        interval: str = "normal",
        return_range: tuple[float, float] | None = None,
    ) -> StateValues:
        """Every state's value, as if the estimator had been fed online. It runs `check_markov`.

        The options are those of `evaluate`.
        """
        wanted, made = (
            Interval.parse(confidence, interval, return_range),
            make_estimator(estimator, gamma),
        )
        feed_run(made, self._steps)
        return markov.checked(
            estimate_with(made, wanted, self._names), made, self._steps, self._names
        )

    def action_values(
        self, gamma: float, policy: Any = None, *, confidence: float = 0.95
    ) -> ActionValues:
        """The values and mistakes of ``policy``, whoever took these steps; by default, theirs.

        This needs states that are Markov, and an actor who went by the state alone. A log whose
        actor saw more can mislead, and no test can rule that out.
        """
        if not self._steps.taken.all():
            raise ValueError(
                "action values need discrete actions, and this trajectory has none: pass actions=, "
                "or name their column in read_log. Continuous ones are not kept"
            )
        if fractions := list(filter(has_fraction, self._steps.actions)):
            raise ValueError(f"action values need discrete actions, got the action {fractions[0]}")
        confidence = as_probability("confidence", confidence)
        return action_values(self._steps, as_gamma(gamma), confidence, self._names, policy)

    def average_reward(self, *, confidence: float = 0.95) -> Estimate:
        """The reward per step in the long run, as if there were no time limit.

        Raises:
            ValueError: If the data splits into parts that never meet, and so has no one average.
        """
        found = average_reward(self._steps, as_probability("confidence", confidence), self._names)
        if self._steps.truncated.any():  # Only what comes after a cut rests on the states.
            check = markov.check_markov(markov.thinned(self._steps), 1, self._names)
            if not check.passed:
                note = markov.markov_note(check, self._names)
                warnings.warn(f"{note} The average reward may be biased.", stacklevel=2)
        return found

    def episodes(self, gamma: float = 1.0) -> dict[str, Array]:
        """Whole episodes as columns: return, discounted_return, length and terminated."""
        return whole_episodes(self._steps, as_gamma(gamma))

    def check_markov(self, gamma: float = 0.99) -> markov.MarkovCheck:
        """Test whether what follows each state depends on the past, as far as gamma sees."""
        return markov.check_markov(self._steps, as_gamma(gamma), self._names)


def trajectory_of(steps: Steps, names: Names | None = None) -> Trajectory:
    trajectory = Trajectory.__new__(Trajectory)
    trajectory._steps, trajectory._names = steps, (names or Names()).frozen(steps.states[1:])
    return trajectory


def steps_of(trajectory: Trajectory) -> Steps:
    return trajectory._steps


def _named(names: list[Any], rows: Array) -> Array:
    """An array of integers if that is what they are, else one of objects."""
    if rows.all() and all(type(name) is int and abs(name) < 2**63 for name in names[1:]):
        return np.array([0, *names[1:]])[rows]
    return np.fromiter(map(plain, names), dtype=object)[rows]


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
