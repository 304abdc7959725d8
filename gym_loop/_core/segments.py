"""The rule for one step of the loop and model-based estimators. `advance` is Algorithm 1.

Dai and Walter keep, for one state s, the discounted reward G and the discount Γ of the loop under
way, and add both to running sums when s comes again. Here all states share one running sum per
stream, and a loop under way is a `Mark` on it, so a step costs O(1) for all states together.

Cython compiles this file, with the types in segments.pxd. Without a compiler it runs as it is.
"""

import math

from gym_loop._core.kernel import Kernel, Mark, Stream, Tally
from gym_loop._core.moments import SumTable
from gym_loop._core.states import CUTS, START, UNTRACKED, State

# A reward this many times smaller than the running sum would lose its digits in it.
_DWARFED = 2.0**30
_SPARE_MARKS = (
    8192  # A stream keeps up to this many for use again, which is faster than making them.
)


class SegmentKernel(Kernel):
    """Opens a segment at each visit to a tracked state, and sums it up when it ends.

    Attributes:
        loops: Whether a segment runs until its own state comes again, or to any tracked state.
        tables: The sums of the segments, by the block of steps in which they began, oldest first.
            Filing a segment by its end would favour long ones.
        horizon: The first step of the first block. What began earlier has left the window.
        table, block_began: The last of them, and its first step.
        period: The steps in which the discount falls below 1e-3. Then the running sum restarts,
            since dividing by a smaller discount would cost too many digits.
        lifetime: The steps in which it falls below 2⁻⁶⁰. A segment that old is finished at the
            next restart, so at most ``lifetime + period`` are open.
    """

    def __init__(self, gamma: float, max_states: int, loops: bool, block_size: int) -> None:
        super().__init__(gamma, max_states)
        self.loops, self.block_size = loops, block_size
        self.horizon = self.block_began = 0
        self.table = SumTable()
        self.tables = [self.table]
        self.period = self.lifetime = 2**62 if gamma else 1
        if 0 < gamma < 1:
            self.period = math.floor(math.log(1e-3, gamma)) + 1
            self.lifetime = math.floor(math.log(2.0**-60, gamma)) + 1

    def advance(self, stream: Stream, reward: float, next_state: State, terminated: bool) -> None:
        if abs(stream.total) > _DWARFED * stream.discount * abs(reward) > 0.0:
            self.restart(stream, -1)
        if stream.mark is not None:  # We leave a tracked state: its next loop begins.
            self.begin(stream, stream.mark)
        stream.total += stream.discount * reward  # G grows in every open loop,
        stream.discount *= self.gamma  # and Γ shrinks.
        stream.clock += 1

        if reward < self.table.least_reward:
            self.table.least_reward = reward
        if reward > self.table.greatest_reward:
            self.table.greatest_reward = reward
        if len(stream.open) > self.table.most_open:
            self.table.most_open = len(stream.open)
        if terminated:
            self.table.terminated = True
            stream.discount = 0.0  # Nothing that follows counts.
            self.finish_all(stream, None)
        else:
            self.arrive(stream, next_state)
            if stream.clock % self.period == 0:
                self.restart(stream, stream.clock - self.lifetime)

    def arrive(self, stream: Stream, state: State) -> None:
        mark = stream.marks.get(state)
        if mark is None:
            tally = self.find(state) if self.chosen else self.admit(state)
            if tally is not None:
                mark = stream.marks[state] = Mark(tally)
        if mark is not None and not self.loops:
            self.finish_all(stream, mark.tally)
        elif mark is not None and mark.step >= 0:  # The state has come again: its loop is complete.
            self.finish(stream, mark, mark.tally)
        stream.mark = mark

    def finish(self, stream: Stream, mark: Mark, end: Tally | None) -> None:
        """Add a segment's G and U = 1 − Γ to its state's sums."""
        began, mark.step = mark.step, -1
        if began >= self.horizon:
            tally, table = mark.tally, self.table
            reward = (stream.total - mark.total) / mark.discount
            decay = 1.0 - stream.discount / mark.discount
            if began < self.block_began:
                table = self.tables[(began - self.horizon) // self.block_size]
            self.file(table, tally, end, reward, decay)
            if not self.stale:
                tally.add(end, reward, decay)

    def file(
        self, table: SumTable, tally: Tally, end: Tally | None, reward: float, decay: float
    ) -> None:
        if end is tally or decay == 1.0:
            table.add_loop(table.cell(tally.row, tally.row), reward, decay)
        else:
            table.add(
                table.cell(tally.row, UNTRACKED if end is None else end.row), 1, reward, decay
            )

    def open(self, stream: Stream, state: State) -> None:
        if stream.at_reset:
            if None not in stream.marks:
                stream.marks[None] = Mark(self.tallies[START])
            self.begin(stream, stream.marks[None])
        self.arrive(stream, state)

    def cut(self, stream: Stream) -> None:
        # A state that was not asked for is tracked from here on, as its value is now needed.
        end = self.admit(stream.state)
        self.finish_all(stream, end)
        self.count_cut(self.table, end)

    def count_cut(self, table: SumTable, end: Tally | None) -> None:
        table.add(table.cell(CUTS, UNTRACKED if end is None else end.row), 1, 0, 0)

    def begin(self, stream: Stream, mark: Mark) -> None:
        mark.total = stream.total
        mark.discount = stream.discount
        mark.clock = stream.clock
        mark.step = self.n_steps
        if not mark.listed:
            mark.listed = True
            stream.open.append(mark)

    def finish_all(self, stream: Stream, end: Tally | None) -> None:
        if end is not None:
            for mark in stream.open:
                self.table.prefetch(mark.tally.row, end.row)
        while stream.open:
            mark = stream.open.pop()
            mark.listed = False
            self.finish(stream, mark, end)
        if len(stream.marks) > _SPARE_MARKS:
            stream.marks.clear()
        stream.mark, stream.total, stream.discount = None, 0.0, 1.0

    def restart(self, stream: Stream, faded_by: int) -> None:
        """Begin the running sum afresh, and finish the segments that began by ``faded_by``."""
        total, discount, marks = stream.total, stream.discount, stream.open
        stream.discount, stream.open = 0.0, []
        for mark in marks:
            if mark.step >= 0 and mark.clock > faded_by:
                mark.total = (mark.total - total) / discount
                mark.discount /= discount
                stream.open.append(mark)
            else:
                mark.listed = False
                self.finish(stream, mark, None)
        stream.total, stream.discount = 0.0, 1.0
        if len(stream.marks) > 2 * len(marks) + _SPARE_MARKS:
            self.drop_spare_marks(stream)

    def drop_spare_marks(self, stream: Stream) -> None:
        stream.marks = {s: x for s, x in stream.marks.items() if x.listed or x is stream.mark}

    def open_segments(self) -> SumTable:
        """Each open segment as if cut now. To drop those would favour short ones."""
        table = SumTable()
        for stream in self.streams.values():
            end = self.find(stream.state)
            if stream.state is not None:
                self.count_cut(table, end)
            for mark in stream.open:
                if mark.step >= self.horizon:
                    reward = (stream.total - mark.total) / mark.discount
                    self.file(table, mark.tally, end, reward, 1.0 - stream.discount / mark.discount)
        return table
