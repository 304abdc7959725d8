"""The same segments as step-by-step updates give, for a whole chunk of one stream at once."""

from collections.abc import Callable, Mapping

import numpy as np
from scipy.linalg.blas import dtbsv

from gym_loop._checks import Array
from gym_loop._estimators.columns import Steps
from gym_loop._estimators.track import Fading, Track
from gym_loop._inference.history import History
from gym_loop._inference.sums import START, UNTRACKED, Segments
from gym_loop._states import State


class Runs:
    """The unbroken runs of steps in a chunk. The last is left open, whatever its flags say.

    Attributes:
        lasts: The last step of each run.
        resets: The steps that begin an episode.
    """

    def __init__(self, steps: Steps) -> None:
        self.steps = steps
        ended = (steps.terminated | steps.truncated)[:-1]
        breaks = np.flatnonzero(ended | (steps.there[:-1] != steps.here[1:]))
        self.lasts = np.append(breaks, len(ended))
        self.resets = breaks[ended[breaks]] + 1

    def record(self, history: History) -> None:
        steps = self.steps
        history.n_ended += len(self.resets)
        history.n_terminated += int(np.count_nonzero(steps.terminated[:-1]))
        history.n_gaps += len(self.lasts) - 1 - len(self.resets)
        history.begin(map(steps.names.__getitem__, steps.here[self.resets].tolist()))

    def rows(
        self, known: Mapping[State, int], admit: Callable[[State], int], *, at_cuts_only: bool
    ) -> tuple[Array, Array]:
        """The rows that each step leaves and reaches. New states are admitted in order."""
        steps, n = self.steps, len(self.steps.here)
        rows = np.array([known.get(name, UNTRACKED) for name in steps.names])
        if rows.min() > 0:
            return rows.take(steps.here), rows.take(steps.there)

        # A step t leaves its state at the moment 2t, and arrives at 2t + 1.
        if at_cuts_only:
            arrivals, departures = self.lasts[:-1], self.lasts[:0]
        else:
            arrivals, departures = np.flatnonzero(rows.take(steps.there) < 0), self.lasts[:-1] + 1
        arrivals = arrivals[~steps.terminated[arrivals]]
        admitted_at = np.full(len(rows), 2 * n)
        np.minimum.at(admitted_at, steps.there[arrivals], 2 * arrivals + 1)
        np.minimum.at(admitted_at, steps.here[departures], 2 * departures)
        admitted_at[rows > 0] = 0
        new = np.flatnonzero((rows < 0) & (admitted_at < 2 * n))
        new = new[np.argsort(admitted_at[new])]
        rows[new] = [admit(steps.names[code]) for code in new.tolist()]
        here = rows.take(steps.here)
        if at_cuts_only:
            here[admitted_at.take(steps.here) > 2 * np.arange(n)] = UNTRACKED
        return here, rows.take(steps.there)


class Cutter:
    """Cuts a chunk into segments.

    With R[t] the discounted return from step t to the end of its run, the segment from t up to t'
    has G = R[t] − γ^(t'−t)·R[t'].

    Args:
        runs: The chunk.
        here: The row that each step leaves.
        there: The row that each step reaches.
        gamma: The discount factor.
        loops: Whether a segment ends at its own state only, or at any tracked one.
        first_step: The estimator's count of steps before the chunk.
    """

    def __init__(
        self, runs: Runs, here: Array, there: Array, gamma: float, loops: bool, first_step: int
    ) -> None:
        self._runs, self._here, self._there = runs, here, there
        self._gamma, self._loops, self._first_step = gamma, loops, first_step
        self._n = n = len(here)
        self._run_end = np.repeat(runs.lasts, np.diff(runs.lasts, prepend=-1))
        # R[t] − γ·R[t+1] = reward[t] within a run, which is a bidiagonal system.
        band = np.full((2, n), -gamma, order="F")
        band[1, runs.lasts] = 0
        self._returns = dtbsv(1, band, runs.steps.rewards, lower=1, trans=1, diag=1)
        self._return_after = np.append(self._returns[1:], 0)
        self._return_after[runs.lasts] = 0

    def advance(self, track: Track, fading: Fading) -> list[Segments]:
        """Move ``track`` to the chunk's end, and return the segments that finish on the way."""
        n, here, resets = self._n, self._here, self._runs.resets
        marks = np.array([(row, *mark) for row, mark in track.open.items()]).reshape(-1, 5)
        old_rows, old_clocks, old_steps = marks[:, [0, 3, 4]].T.astype(np.int64)
        visits = np.arange(n) if here.min() > 0 else np.flatnonzero(here > 0)
        finished = []
        if self._loops:
            visits, revisits, first_visits = _next_visits(visits, here, old_rows, n)
            after_resets = np.full(len(resets), n)
        else:
            later = np.append(visits, n)
            revisits, first_visits = later[1:], np.full(len(old_rows), later[0])
            at_once, resets = resets[here[resets] > 0], resets[here[resets] < 0]
            after_resets = later[np.searchsorted(visits, resets)]
            nothing = np.zeros(len(at_once))
            step = at_once + self._first_step
            finished.append(
                Segments(np.full(len(step), START), here[at_once], nothing, nothing, step)
            )

        # Three groups: the segments from before, those of the start row, and those of states.
        last, reward, discount = self._measure(np.zeros_like(old_rows), first_visits)
        before = track.discount / marks[:, 2]
        reward = (track.total - marks[:, 1]) / marks[:, 2] + before * reward
        groups = [(old_rows, old_steps, last, reward, before * discount)]
        for rows, firsts, stops in (
            (np.full(len(resets), START), resets, after_resets),
            (here.take(visits), visits, revisits),
        ):
            groups.append((rows, firsts + self._first_step, *self._measure(firsts, stops)))

        clock = track.clock
        track.open, track.total, track.discount, track.clock = {}, 0.0, 1.0, clock + n
        for group, (rows, steps, last, reward, discount) in enumerate(groups):
            end = self._there.take(last)
            discount *= ~self._runs.steps.terminated.take(last)
            tail = np.flatnonzero(last == n - 1)
            tail = tail[end[tail] != rows[tail] if self._loops else end[tail] < 0]
            clocks = steps[tail] - self._first_step + clock if group else old_clocks[tail]
            discount[tail[clocks <= fading.faded_up_to(track.clock)]] = 0
            tail, clocks = tail[discount[tail] > 0], clocks[discount[tail] > 0]
            still_open = (-reward[tail] / discount[tail], 1 / discount[tail], clocks, steps[tail])
            new_marks = zip(*(column.tolist() for column in still_open), strict=True)
            track.open.update(zip(rows[tail].tolist(), new_marks, strict=True))

            decay = 1 - discount
            segments = Segments(rows, np.where(decay < 1, end, rows), reward, decay, steps)
            if len(tail):
                done = np.ones(len(rows), dtype=bool)
                done[tail] = False
                segments = segments.select(done)
            finished.append(segments)
        return finished

    def _measure(self, firsts: Array, stops: Array) -> tuple[Array, Array, Array]:
        """The last step, G and Γ of segments that go on until ``stops``, or their run's end."""
        last = np.minimum(stops - 1, self._run_end.take(firsts))
        lengths = last - firsts + 1
        if (longest := lengths.max(initial=0)) < len(lengths):
            discount = (self._gamma ** np.arange(longest + 1)).take(lengths)
        else:
            discount = self._gamma**lengths
        return last, self._returns.take(firsts) - discount * self._return_after.take(last), discount


def _next_visits(
    visits: Array, here: Array, wanted: Array, never: int
) -> tuple[Array, Array, Array]:
    """``visits`` by row, the next visit to the row of each, and the first to each of ``wanted``."""
    rows = here.take(visits)
    # NumPy sorts small integers by radix, in linear time.
    order = np.argsort(rows.astype(np.min_scalar_type(rows.max(initial=0))), kind="stable")
    rows, visits = np.append(rows.take(order), UNTRACKED), np.append(visits.take(order), never)
    revisits = np.where(rows[1:] == rows[:-1], visits[1:], never)
    found = np.searchsorted(rows[:-1], wanted)
    return visits[:-1], revisits, np.where(rows[found] == wanted, visits[found], never)
