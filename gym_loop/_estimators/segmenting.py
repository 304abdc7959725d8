"""What the loop and model-based estimators share: cutting runs into segments, step by step."""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import numpy as np

from gym_loop._archive import Snapshot
from gym_loop._checks import as_count
from gym_loop._estimators import batch, packing
from gym_loop._estimators.base import Estimator, same_setting
from gym_loop._estimators.columns import Steps
from gym_loop._estimators.running import RunningValues
from gym_loop._estimators.track import Fading, Track
from gym_loop._inference.equations import Equations
from gym_loop._inference.intervals import Request, check_return_range
from gym_loop._inference.ledger import Block, Ledger, pack_segment
from gym_loop._inference.report import Report
from gym_loop._inference.sums import START, UNTRACKED, Sums
from gym_loop._interrupts import uninterrupted
from gym_loop._results import StateValues
from gym_loop._states import State, to_states

# Steps between sums. Longer is faster, and takes memory that a user of `states` wants to save.
_FLUSH_EVERY, _FLUSH_CHOSEN_EVERY = 4096, 512


class SegmentEstimator(Estimator[Track]):
    """Opens a segment at each visit to a tracked state, and files it in a ledger when it ends."""

    # Whether a segment runs on until its own state comes again, or stops at any tracked state.
    _LOOPS: ClassVar[bool]
    # By what share the data grows between the solves that keep the running values right.
    _SOLVE_GROWTH: ClassVar[float]

    def __init__(
        self, gamma: float, states: Iterable[Any] | None, window: int | None, max_states: int
    ) -> None:
        super().__init__(gamma, max_states)
        self._chosen = None if states is None else to_states(states)
        self._window = None if window is None else as_count("window", window, 1)
        if self._chosen and len(self._chosen) > self._max_states:
            raise ValueError(
                f"states holds {len(self._chosen)} states, more than max_states={max_states}"
            )
        for state in self._chosen or ():
            self._admit(state)
        self._fading = Fading.at(self._gamma)
        self._period = self._fading.period
        self._ledger = Ledger(self._window)
        # None once data has come in bulk; `_solve_at` is then 0 until the next step's solve.
        self._running: RunningValues | None = RunningValues()
        self._has_cuts = False
        self._solve_at = self._upkeep_at = 1

    def merge(self, other: Estimator[Any]) -> None:
        """Add the data of ``other``, an estimator with the same settings, to this one.

        Its open segments come over as cuts. It must have seen other data than this one.
        """
        if not isinstance(other, SegmentEstimator) or other._KIND != self._KIND:
            raise TypeError(f"other must be a {type(self).__name__}, got {other!r}")
        if other is self:
            raise ValueError("other is this estimator: merging would count its data twice")
        if window := self._window or other._window:
            raise ValueError(f"estimators with a window cannot be merged, got window={window}")
        for name, ours in self._settings().items():
            theirs = other._settings()[name]
            if name != "max_states" and not same_setting(ours, theirs):
                raise ValueError(f"other has {name}={theirs!r}, but this one has {name}={ours!r}")
        with uninterrupted():
            rows = np.array([START, *map(self._admit, other._rows), UNTRACKED])
            self._ledger.merge(other._everything(), rows)
            self._history.merge(other._history)
            self._overflowed |= other._overflowed
            self._count_bulk(other._n_steps)

    def _settings(self) -> dict[str, Any]:
        return {
            "gamma": self._gamma,
            "states": self._chosen,
            "window": self._window,
            "max_states": self._max_states,
        }

    def _new_track(self) -> Track:
        return Track()

    def _row_on_arrival(self, state: State) -> int:
        return self._rows.get(state, UNTRACKED) if self._chosen else self._admit(state)

    def _open(self, track: Track, state: State) -> None:
        track.row = self._row_on_arrival(state)
        if track.at_reset:
            track.open[START] = (track.total, track.discount, track.clock, self._n_steps)
            if not self._LOOPS and track.row > 0:
                self._finish_all(track, track.row)

    def _advance(self, track: Track, reward: float, next_state: State, terminated: bool) -> None:
        marks, block = track.open, self._ledger.current
        if track.row > 0:
            marks[track.row] = (track.total, track.discount, track.clock, self._n_steps)
        track.total += track.discount * reward
        track.discount *= self._gamma
        track.clock += 1
        if not block.least_reward <= reward <= block.greatest_reward:
            block.see_rewards(reward, reward)

        if terminated:
            block.terminated = True
            track.discount = 0.0  # Nothing that follows counts.
            self._finish_all(track, UNTRACKED)
        else:
            row = track.row = self._rows.get(next_state) or self._row_on_arrival(next_state)
            if not self._LOOPS:
                if row > 0:
                    self._finish_all(track, row)
            elif row in marks:
                total, discount, _, step = marks.pop(row)
                decay = 1.0 - track.discount / discount
                self._file(row, row, (track.total - total) / discount, decay, step)
            if not track.clock % self._period:
                for row, total, step in track.rebase(self._fading.faded_up_to(track.clock)):
                    self._file(row, row, total, 1.0, step)

        self._n_steps += 1
        if self._n_steps >= self._upkeep_at:
            self._upkeep()

    def _close(self, track: Track, terminated: bool) -> None:
        if not terminated:
            assert track.state is not None
            if not self._solve_at:
                self._running = None  # Drop what a read has solved, so that it leaves no trace.
            # A state that was not asked for is tracked from here on, as its value is now needed.
            self._finish_all(track, self._admit(track.state))

    def _finish_all(self, track: Track, end: int) -> None:
        while track.open:
            row, (total, discount, _, step) = track.open.popitem()
            reward, decay = (track.total - total) / discount, 1.0 - track.discount / discount
            if decay < 1.0 and end != row:
                self._has_cuts = True
                self._file(row, end, reward, decay, step)
            else:
                self._file(row, row, reward, decay, step)
        track.total, track.discount = 0.0, 1.0

    def _file(self, row: int, end: int, reward: float, decay: float, step: int) -> None:
        ledger = self._ledger
        if step >= ledger.horizon:
            ledger.pending += pack_segment(row, end, reward, decay, step)
            if (running := self._running) is not None:
                running.add(row, end, reward, decay)

    def _upkeep(self) -> None:
        """The work that is spread over many steps: summing, moving the window, and solving."""
        ledger, now = self._ledger, self._n_steps
        with uninterrupted():
            ledger.flush()
            horizon = ledger.horizon
            ledger.move_to(now)
            if now >= self._solve_at or ledger.horizon != horizon:
                cells = 0
                if self._has_cuts or self._window or not self._solve_at:
                    equations = self._equations(ledger.read().sums())
                    self._running, cells = RunningValues.solved(equations), len(equations.sums.row)
                # Waiting for a share of the cells keeps the solves at O(1) a step, and even the
                # smallest solve costs as much as a hundred steps.
                growth = self._SOLVE_GROWTH * min(now, self._window or now)
                self._solve_at = now + max(int(growth), cells // 4, min(now // 2, 500), 1)
            wait = _FLUSH_CHOSEN_EVERY if self._chosen else _FLUSH_EVERY
            self._upkeep_at = min(now + wait, self._solve_at, ledger.next_block)

    def _backlog(self, stream: Any) -> int:
        return len(track.open) if (track := self._streams.get(stream)) else 0

    def _update_chunk(self, stream: Any, steps: Steps) -> None:
        track, first_step = self._stream(stream), self._n_steps
        self._running = None
        if (state := steps.names[steps.here[0]]) != track.state:
            self._join(track, state)
        runs = batch.Runs(steps)
        runs.record(self._history)
        here, there = runs.rows(self._rows, self._admit, at_cuts_only=bool(self._chosen))
        here[0] = track.row
        self._ledger.flush()
        self._count_bulk(len(here))
        self._ledger.add_steps(first_step, steps.rewards, steps.terminated)
        cutter = batch.Cutter(runs, here, there, self._gamma, self._LOOPS, first_step)
        for segments in cutter.advance(track, self._fading):
            self._ledger.add(segments)
            self._has_cuts = self._has_cuts or bool((segments.end != segments.row).any())
        track.row, track.state = int(there[-1]), steps.names[steps.there[-1]]
        if steps.terminated[-1] or steps.truncated[-1]:
            self._end_episode(track, bool(steps.terminated[-1]))

    def _count_bulk(self, n_steps: int) -> None:
        self._n_steps += n_steps
        self._ledger.move_to(self._n_steps)
        self._running, self._solve_at, self._upkeep_at = None, 0, 0

    def _read(self, state: State) -> tuple[float, int]:
        if self._running is None:
            self._running = RunningValues.solved(self._equations(self._ledger.read().sums()))
        return self._running.read(self._rows.get(state, UNTRACKED))

    def _equations(self, sums: Sums) -> Equations:
        return Equations(sums)

    def _everything(self) -> Block:
        """The ledger, and each open segment as cut now: to drop those would favour short ones."""
        cuts = bytearray()
        for track in self._streams.values():
            end = UNTRACKED if track.state is None else self._rows.get(track.state, UNTRACKED)
            for row, reward, decay, step in track.so_far():
                cuts += pack_segment(row, end if decay < 1 else row, reward, decay, step)
        return self._ledger.read(cuts)

    def _check_request(self, request: Request) -> None:
        if request.guaranteed and self._window:
            raise ValueError(
                f"interval='guaranteed' cannot be had with window={self._window}: a policy that "
                "changes has no one true value"
            )

    def _estimate(self, request: Request) -> StateValues:
        self._check_request(request)
        seen = self._everything()
        equations = self._equations(seen.sums())
        if request.return_range:
            sure = equations.known & (equations.unresolved < 1e-12) & (not equations.has_prior)
            check_return_range(request.return_range, self._gamma, seen, equations.values[sure])

        names: list[Any] = [None, *self._rows]
        if self._chosen:
            rows = np.arange(1, len(self._chosen) + 1)
        else:
            rows = equations.rows[(equations.count > 0) & (equations.rows != START)]
        starts = self._history.start_states()
        start_rows = [self._rows.get(state, UNTRACKED) for state in starts]
        shown = range(1, len(self._chosen or self._rows) + 1)
        if not starts or (self._history.starts and not all(row in shown for row in start_rows)):
            starts, start_rows = (), [START]
        report = Report(
            equations,
            seen,
            request,
            n_rows=len(names),
            start_rows=start_rows,
            independent=not self._LOOPS,
        )
        notes = self._notes()
        if self._n_steps:
            notes += report.notes(rows, aliased=self._history.aliased, chosen=bool(self._chosen))
        return StateValues(
            [names[row] for row in rows.tolist()],
            report.table(rows),
            start=report.start(),
            gamma=self._gamma,
            confidence=request.confidence,
            n_steps=self._n_steps,
            n_episodes=self._history.n_ended,
            notes=tuple(notes),
            start_states=starts,
            reward_range=(seen.least_reward, seen.greatest_reward) if self._n_steps else None,
            span=report.span,
            aliased=self._history.aliased,
        )

    def _snapshot(self) -> Snapshot:
        running = self._running if self._solve_at else None
        return {
            **super()._snapshot(),
            **packing.pack(self._ledger, list(self._streams.values()), running),
            "has_cuts": self._has_cuts,
            "solve_at": self._solve_at,
            "upkeep_at": self._upkeep_at,
        }

    def _restore(self, saved: Mapping[str, Any]) -> None:
        super()._restore(saved)
        self._ledger.move_to(self._n_steps)
        self._has_cuts = saved["has_cuts"]
        self._solve_at, self._upkeep_at = saved["solve_at"], saved["upkeep_at"]
        running = packing.unpack(saved, self._ledger, list(self._streams.values()))
        self._running = running if self._solve_at else None
