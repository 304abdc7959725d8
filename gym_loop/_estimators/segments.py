"""The rule for one step of the loop and model-based estimators. `advance` is Algorithm 1.

Dai and Walter keep, for one state s, the discounted reward G and the discount Γ of the loop under
way, and add both to running sums when s comes again (kernel.py begins with that). It is the
regenerative method: the process starts afresh at each visit, so loops are independent. Here all
states share one running sum per stream, and a loop under way is a `Mark` on it, so a step costs
O(1) for all states together.

A *segment* is a loop, or the part of one up to a termination or a truncation.

Cython compiles this file, with the types in segments.pxd. Without a compiler it runs as it is.
"""

import math
from typing import Any

import numpy as np

from gym_loop._base.checks import MAX_REWARD, Array, Bounds, as_table
from gym_loop._estimators.kernel import (
    ANY_RETURN,
    NEVER,
    Kernel,
    RunningValue,
    Snapshot,
    Stream,
    row_of,
)
from gym_loop._solve.equations import equations_of
from gym_loop._solve.moments import Extremes, Moments, MomentTable
from gym_loop._steps.states import START, TRUNCATIONS, UNTRACKED, State
from gym_loop._steps.steps import Successors

BLOCKS_PER_WINDOW = 8
# A reward this many times smaller than the running sum would lose its digits in it.
_DWARFED = 2.0**30
FINITE, ROUNDING = Bounds(-1e300, 1e300), 1e-9


def block_size(window: int | None) -> int:
    return NEVER if window is None else min(-(-window // BLOCKS_PER_WINDOW), NEVER)


class Mark:
    """An open segment: its stream's total, discount and clock, and the kernel's step, at its start.

    Its G is (stream.total − total)/discount, and its Γ is stream.discount/discount. The step is −1
    from the end of one loop to the step that begins the next.

    A mark holds nothing but numbers, so that the garbage collector need not follow millions.

    Attributes:
        row: That of its state.
        position: Where it is in its stream's ``open``.
        next_in_slot: The position of the next mark in the same slot; −1 if there is none.
    """

    __slots__ = ("clock", "discount", "next_in_slot", "position", "row", "step", "total")
    row: int
    position: int
    next_in_slot: int
    total: float
    discount: float
    clock: int
    step: int


class SegmentStream(Stream):
    """A stream, and the segments that are open in it. Its memory does not grow with the states.

    Attributes:
        total: The discounted reward since this sum last restarted.
        discount: The discount since then.
        clock: The steps that this stream has taken.
        open: The marks, in the order in which their states first came.
        slots: The same marks as a chained hash table, by the row of their state. With thousands
            of streams, a dict for each would not fit the processor's cache.
        mark: That of the present state, if it has one.
    """

    def __init__(self) -> None:
        super().__init__()
        self.total, self.discount, self.clock = 0.0, 1.0, 0
        self.set_open([])

    def set_open(self, marks: list[Mark]) -> None:
        """Make these the open segments. The present state must not be among them."""
        self.open: list[Mark] = []
        self.n_slots = 4 * len(marks) + 7
        self.slots: list[Mark | None] = [None] * self.n_slots
        self.mark: Mark | None = None
        for mark in marks:
            self.link(mark)

    def new_mark(self, row: int) -> Mark:
        if len(self.open) >= self.n_slots:
            self.set_open(self.open)
        mark = Mark()
        mark.row = row
        self.link(mark)
        return mark

    def link(self, mark: Mark) -> None:
        slot = mark.row % self.n_slots
        first, self.slots[slot] = self.slots[slot], mark
        mark.next_in_slot = -1 if first is None else first.position
        mark.position = len(self.open)
        self.open.append(mark)


class SegmentKernel(Kernel):
    """Opens a segment at each visit to a tracked state, and sums it up when it ends.

    It solves for its values when they are read. A `ScheduledKernel` keeps them up at every step.

    Attributes:
        loops: Whether a segment runs until its own state comes again, or to any tracked state.
        smoothing: The pseudo-count of steps from each state to a uniformly random one.
        tables: The moments of the segments, by the block of steps in which they began, oldest
            first. Filing a segment by its end would favour long ones.
        window_start: The first step of the first block. What began earlier has left the window.
        table, block_start: The last of them, and its first step.
        period: The steps in which the discount falls below 1e-3. Then the running sum restarts,
            since dividing by a smaller discount would cost too many digits.
        lifetime: The steps in which it falls below 2⁻⁶⁰. A segment that old is finished at the
            next restart, so at most ``lifetime + period`` are open.
    """

    streams: dict[Any, Any]

    def __init__(
        self,
        gamma: float,
        max_states: int,
        loops: bool,
        block_size: int = NEVER,
        smoothing: float = 0.0,
    ) -> None:
        super().__init__(gamma, max_states)
        self.loops, self.block_size, self.smoothing = loops, block_size, smoothing
        self.window_start = self.block_start = 0
        self.table = MomentTable()
        self.tables = [self.table]
        self.period = self.lifetime = NEVER if gamma else 1
        if 0 < gamma < 1:
            self.period = math.floor(math.log(1e-3, gamma)) + 1
            self.lifetime = math.floor(math.log(2.0**-60, gamma)) + 1
        self.stale = True
        self.refreshed: object = None

    def advance(
        self, stream: SegmentStream, reward: float, next_state: State, terminated: bool
    ) -> None:
        """Algorithm 1 for all states at once: add one reward to every open loop.

        The state that is left opens a loop, and the state that is reached closes its own.
        """
        typed = stream  # Typed in segments.pxd, which an overriding method's argument cannot be.
        table = self.table
        if not table.least_onward <= reward <= table.greatest_onward:
            table.see_reward(reward, terminated)
        if reward and abs(typed.total) > _DWARFED * typed.discount * abs(reward) > 0.0:
            self.restart(typed, -1)  # Or this reward would be lost in the running sum.
        if typed.value is not None:  # We leave a tracked state: its next loop begins.
            self.begin(typed, typed.new_mark(typed.value.row) if typed.mark is None else typed.mark)
        typed.total += typed.discount * reward  # G grows in every open loop,
        typed.discount *= self.gamma  # and Γ shrinks.
        typed.clock += 1
        if len(typed.open) > table.most_open:
            table.most_open = len(typed.open)

        if terminated:
            table.terminated = True
            typed.discount = 0.0  # Nothing that follows counts.
            self.finish_all(typed, None)
        else:
            self.arrive(typed, next_state)  # If it has been here before, a loop is complete.
            if typed.clock % self.period == 0:
                self.restart(typed, typed.clock - self.lifetime)

    def arrive(self, stream: SegmentStream, state: State) -> None:
        """Move a stream to ``state``, and finish the segments that end there."""
        row, value, mark = self.rows.get(state, 0), None, None
        if row:
            value = self.values[row]
        elif not self.n_chosen:
            value = self.track(state)
        if value is not None:
            if self.loops:
                mark = stream.slots[value.row % stream.n_slots]
                while mark is not None and mark.row != value.row:
                    mark = None if mark.next_in_slot < 0 else stream.open[mark.next_in_slot]
                if mark is not None:  # The state has come again: its loop is complete.
                    self.finish(stream, mark, value)
            else:
                self.finish_all(stream, value)
        stream.value, stream.mark = value, mark

    def finish(self, stream: SegmentStream, mark: Mark, end: RunningValue | None) -> None:
        """File a segment under the block in which it began, unless that has left the window."""
        if mark.step >= self.block_start:
            self.file(self.table, stream, mark, end, not self.stale)
        elif mark.step >= self.window_start:
            table = self.tables[(mark.step - self.window_start) // self.block_size]
            self.file(table, stream, mark, end, not self.stale)
        mark.step = -1

    def file(
        self,
        table: MomentTable,
        stream: SegmentStream,
        mark: Mark,
        end: RunningValue | None,
        running: bool,
    ) -> None:
        """Add a segment's G and U = 1 − Γ to its state's sums, and maybe to its running value."""
        value = self.values[mark.row]
        reward = (stream.total - mark.total) / mark.discount
        decay = 1.0 - stream.discount / mark.discount
        if end is value or decay == 1.0:
            if value.serial != table.serial:
                value.cell, value.serial = table.cell(value.row, value.row), table.serial
            table.add_loop(value.cell, reward, decay)
        else:
            table.add(table.cell(value.row, row_of(end)), 1.0, reward, decay)
        if running:
            value.add(end, reward, decay)

    def start_fragment(self, stream: SegmentStream, state: State) -> None:
        typed = stream
        if typed.at_reset:
            self.begin(typed, typed.new_mark(START))
        self.arrive(typed, state)

    def truncate(self, stream: SegmentStream) -> None:
        """Finish all open segments at the present state, from whose value they will bootstrap."""
        # A state that was not asked for is tracked from here on, as its value is now needed.
        end = self.track(stream.state)
        self.finish_all(stream, end)
        self.count_truncation(self.table, end)

    def count_truncation(self, table: MomentTable, end: RunningValue | None) -> None:
        table.add(table.cell(TRUNCATIONS, row_of(end)), 1, 0, 0)

    def begin(self, stream: SegmentStream, mark: Mark) -> None:
        mark.total = stream.total
        mark.discount = stream.discount
        mark.clock = stream.clock
        mark.step = self.n_steps

    def finish_all(self, stream: SegmentStream, end: RunningValue | None) -> None:
        """Finish every open segment of a stream at ``end``; None stands for no value."""
        if end is not None:
            for mark in stream.open:
                self.table.expect(mark.row, end.row)
            self.table.prefetch()
        while stream.open:
            mark = stream.open.pop()
            stream.slots[mark.row % stream.n_slots] = None
            self.finish(stream, mark, end)
        stream.value = stream.mark = None
        stream.total, stream.discount = 0.0, 1.0

    def restart(self, stream: SegmentStream, faded_by: int) -> None:
        """Begin the running sum afresh, and finish the segments that began by ``faded_by``."""
        total, discount, kept = stream.total, stream.discount, []
        stream.discount = 0.0
        for mark in stream.open:
            if mark.step >= 0 and mark.clock > faded_by:
                mark.total = (mark.total - total) / discount
                mark.discount /= discount
                kept.append(mark)
            else:
                self.finish(stream, mark, None)
        stream.set_open(kept)
        stream.total, stream.discount = 0.0, 1.0

    def open_segments(self) -> MomentTable:
        """The open segments, as if they were truncated now.

        To drop them would favour short ones.
        """
        table = MomentTable()
        for stream in self.streams.values():
            end = self.find(stream.state)
            if stream.state is not None:
                self.count_truncation(table, end)
            for mark in stream.open:
                if mark.step >= self.window_start:
                    self.file(table, stream, mark, end, False)
        return table

    def make_stream(self) -> SegmentStream:
        return SegmentStream()

    def refresh(self) -> None:
        """Solve for the running values.

        They stay marked as stale, so that reading changes no later value.
        """
        data = self.n_steps, self.history.n_ended
        if self.refreshed != data:
            self.solve()
            self.refreshed = data

    def solve(self) -> None:
        """Set each running value to the solution of the `Equations` of all finished segments."""
        equations = equations_of(self.tables, len(self.values), self.gamma, self.smoothing)
        cells, valued = equations.moments, equations.valued
        denominator = equations.diagonal * valued
        rewards = equations.total(cells.size * cells.reward)
        truncations = equations.total(equations.carried * equations.bootstraps)
        numerator = np.where(valued, equations.values * denominator, rewards)
        unsupported = np.where(valued, equations.unsupported * denominator, truncations)
        real = equations.rows < len(self.values)  # Smoothing adds a row.
        columns = (equations.rows, equations.count, numerator, denominator, unsupported)
        self.set_running_values(*[column[real] for column in columns])

    def set_running_values(self, rows: Array, *columns: Array) -> None:
        """Set the count, numerator, denominator and unsupported weight of ``rows``, and 0
        elsewhere.
        """
        table = np.zeros((len(columns), len(self.values)))
        table[:, rows] = columns
        counts, others = table[0].astype(int).tolist(), table[1:].tolist()
        for value, *entry in zip(self.values, counts, *others, strict=True):
            value.count, value.numerator, value.denominator, value.unsupported = entry

    def move_window(self) -> None:
        """Keep the block of the next step, and the eight before it."""
        size = self.block_size
        had, latest = self.window_start // size, self.n_steps // size
        first = max(latest - BLOCKS_PER_WINDOW, 0)
        tables = self.tables[first - had :]
        tables += [MomentTable() for _ in range(latest + 1 - first - len(tables))]
        self.tables, self.window_start = tables, first * size
        self.table, self.block_start = tables[latest - first], latest * size

    def add_successors(self, state_names: list[Any], successors: Successors) -> None:
        """Add where a censored log's pseudo-states lead, as segments that take no time and pay
        nothing.
        """
        rows = np.array([self.rows.get(state, UNTRACKED) for state in state_names])
        row, terminates = rows[successors.state], successors.next_state == 0
        end = np.where(terminates, row, rows[successors.next_state])
        segments = Moments.constant(row, end, successors.count, reward=0, decay=terminates)
        self.table.add_all(segments.select(row != UNTRACKED))
        self.table.most_open += 1  # Each known step now counts in one more row.

    def merge(self, other: "SegmentKernel") -> None:
        """Pool the data of a kernel like this one, with its open segments as truncated."""
        rows = np.array([START, *[row_of(self.track(state)) for state in other.index.states[1:]]])
        tables = [other.table, other.open_segments()]
        self.table.add_all(Moments.of(tables).renumbered(rows))
        Extremes.of([self.table, *tables]).write(self.table)
        self.history.merge(other.history)
        self.overflowed |= other.overflowed
        self.n_steps += other.n_steps

    def snapshot(self) -> Snapshot:
        saved, streams = super().snapshot(), self.streams.values()
        for entry, stream in zip(saved["streams"], streams, strict=True):
            entry["row"] = row_of(stream.value)
        marks = [
            (position, mark.row, mark.total, mark.discount, mark.clock, mark.step)
            for position, stream in enumerate(streams)
            for mark in stream.open
            if mark.step >= 0
        ]
        return saved | {
            "blocks": np.array([(x.n_cells, *Extremes.of([x])) for x in self.tables], float),
            "sums": np.column_stack(Moments.of(self.tables)),
            "tracks": np.reshape([(x.total, x.discount, x.clock) for x in streams], (-1, 3)),
            "marks": np.reshape(marks, (-1, 6)),
        }

    def restore(self, saved: Snapshot) -> None:
        super().restore(saved)
        self.restore_tables(saved)
        self.restore_streams(saved)

    def restore_tables(self, saved: Snapshot) -> None:
        """Fill the tables of moments from a snapshot, checking each number against its bounds."""
        counts = Bounds(0, 2 * self.n_steps, whole=True)
        cells = as_table(
            "sums",
            saved["sums"],
            row=self.rows_from(TRUNCATIONS),
            end=self.rows_from(UNTRACKED),
            size=counts._replace(low=1),
            reward=ANY_RETURN,
            decay=Bounds(-ROUNDING, 1 + ROUNDING),
            scatter=Bounds(0, counts.high),
            slope=FINITE,
            residual=Bounds(0, FINITE.high),
            final=counts,
        )
        moments = Moments(*cells.T)
        if (moments.row == UNTRACKED).any():
            raise ValueError(f"sums has the row {UNTRACKED}, a state that the file does not have")
        if not (np.sqrt(moments.scatter) * np.abs(moments.slope) <= ANY_RETURN.high).all():
            raise ValueError("sums has a slope that no rewards could give")
        blocks = as_table(
            "blocks",
            saved["blocks"],
            cells=Bounds(0, len(cells), whole=True),
            **dict.fromkeys(Extremes._fields[:4], Bounds(-math.inf, math.inf)),
            terminated=Bounds(0, 1, whole=True),
            most_open=Bounds(0, NEVER, whole=True),
            **dict.fromkeys(Extremes._fields[6:], Bounds(-math.inf, math.inf)),
        )
        self.move_window()
        if len(blocks) != len(self.tables) or blocks[:, 0].sum() != len(cells):
            raise ValueError("blocks does not match sums and the window")
        for table, block in zip(self.tables, blocks.tolist(), strict=True):
            n_cells, seen = block[0], Extremes(*block[1:])
            rewards = seen.least_reward, seen.greatest_reward
            for extremes in (rewards, (seen.least_onward, seen.greatest_onward)):
                if extremes != (math.inf, -math.inf):
                    as_table("blocks", extremes, reward=Bounds(-MAX_REWARD, MAX_REWARD))
            if seen.least_onward < rewards[0] or seen.greatest_onward > rewards[1]:
                raise ValueError("blocks has an onward reward that lies beyond all rewards")
            seen._replace(terminated=bool(seen.terminated), most_open=int(seen.most_open)).write(
                table
            )
            table.add_all(moments.select(slice(int(n_cells))))
            moments = moments.select(slice(int(n_cells), None))

    def restore_streams(self, saved: Snapshot) -> None:
        """Reopen each stream's segments from a snapshot, checking that they could be open."""
        streams, steps = list(self.streams.values()), Bounds(0, self.n_steps, whole=True)
        tracks = as_table(
            "tracks", saved["tracks"], total=ANY_RETURN, discount=Bounds(1e-4, 1), clock=steps
        )
        if len(tracks) != len(streams):
            raise ValueError(f"tracks has {len(tracks)} lines for {len(streams)} streams")
        for stream, (total, discount, clock) in zip(streams, tracks.tolist(), strict=True):
            stream.total, stream.discount, stream.clock = total, discount, int(clock)
        marked = set()
        for position, row, total, discount, clock, began in as_table(
            "marks",
            saved["marks"],
            stream=Bounds(0, len(streams) - 1, whole=True),
            row=self.rows_from(START),
            total=Bounds(ANY_RETURN.low * 1e40, ANY_RETURN.high * 1e40),
            discount=Bounds(0, 1e40),
            clock=steps,
            step=steps,
        ).tolist():
            stream = streams[int(position)]
            if stream.state is None or discount < stream.discount * (1 - ROUNDING):
                raise ValueError(f"marks has a segment of row {row:g} that cannot be open")
            if abs(stream.total - total) > ANY_RETURN.high * discount:
                raise ValueError(f"marks has the total {total:g}, which no rewards could give")
            if (position, row) in marked:
                raise ValueError(f"marks has the row {row:g} twice in one stream")
            marked.add((position, row))
            mark = stream.new_mark(int(row))
            mark.total, mark.discount = total, discount
            mark.clock, mark.step = int(clock), int(began)
        for stream, entry in zip(streams, saved["streams"], strict=True):
            stream.value = self.value_at(stream, entry["row"])
