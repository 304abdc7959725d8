"""The rule for one step of TD(k), the paper's name for (k + 1)-step TD.

See Sutton and Barto (2018), section 7.1. Cython compiles this file, with the types in td.pxd.
"""

from typing import Any

import numpy as np

from gym_loop._base.checks import Bounds, as_reward, as_table
from gym_loop._estimators.kernel import ANY_RETURN, Kernel, RunningValue, Snapshot, Stream, row_of
from gym_loop._steps.states import UNTRACKED, State


class TDStream(Stream):
    """A stream, and its steps that wait for their update.

    Attributes:
        waiting, rewards: The running value and the reward of each waiting step.
    """

    def __init__(self) -> None:
        super().__init__()
        self.waiting: list[RunningValue | None] = []
        self.rewards: list[float] = []


class TDKernel(Kernel):
    """The data of TD(k). A running value's numerator is the value itself, over a denominator of 1.

    Attributes:
        start_counts: How many episodes began in each row.
    """

    streams: dict[Any, Any]

    def __init__(self, gamma: float, max_states: int, k: int, step_exponent: float) -> None:
        super().__init__(gamma, max_states)
        self.k, self.step_exponent = k, step_exponent
        self.start_counts: dict[int, int] = {}

    def make_stream(self) -> TDStream:
        return TDStream()

    def start_fragment(self, stream: TDStream, state: State) -> None:
        value = stream.value = self.track(state)
        if stream.at_reset and value is not None:
            self.start_counts[value.row] = self.start_counts.get(value.row, 0) + 1

    def advance(self, stream: TDStream, reward: float, next_state: State, terminated: bool) -> None:
        typed = stream  # Typed in td.pxd, which an overriding method's argument cannot be.
        typed.waiting.append(typed.value)
        typed.rewards.append(reward)
        typed.value = None if terminated else self.track(next_state)
        if terminated:
            self.truncate(typed)  # At no state, so that nothing is added for the rest.
        elif len(typed.waiting) > self.k:
            self.learn(typed)

    def truncate(self, stream: TDStream) -> None:
        while stream.waiting:
            self.learn(stream)

    def learn(self, stream: TDStream) -> None:
        """Move the oldest waiting state towards the rewards since, and the value of the latest."""
        target = 0.0 if stream.value is None else stream.value.numerator
        for reward in reversed(stream.rewards):
            target = reward + self.gamma * target
        stream.rewards.pop(0)
        value = stream.waiting.pop(0)
        if value is not None:
            value.count += 1
            step_size = float(value.count) ** -self.step_exponent
            value.numerator += (target - value.numerator) * step_size
            value.denominator = 1.0

    def snapshot(self) -> Snapshot:
        saved, streams = super().snapshot(), self.streams.values()
        for entry, stream in zip(saved["streams"], streams, strict=True):
            entry["row"] = row_of(stream.value)
        return saved | {
            "values": np.array([(x.row, x.numerator, x.count) for x in self.values if x.count]),
            "start_counts": list(self.start_counts.items()),
            "waiting": [
                [[row_of(x) for x in td_stream.waiting], list(td_stream.rewards)]
                for td_stream in streams
            ],
        }

    def restore(self, saved: Snapshot) -> None:
        super().restore(saved)
        counts, rows = Bounds(1, self.n_steps, whole=True), self.rows_from(UNTRACKED)
        for row, estimate, count in as_table(
            "values", saved["values"], row=self.rows_from(1), value=ANY_RETURN, count=counts
        ).tolist():
            value = self.values[int(row)]
            value.numerator, value.denominator, value.count = estimate, 1.0, int(count)
        starts = as_table("start_counts", saved["start_counts"], row=rows, count=counts)
        self.start_counts = dict(starts.astype(int).tolist())
        for stream, entry, (waiting, rewards) in zip(
            self.streams.values(), saved["streams"], saved["waiting"], strict=True
        ):
            found = as_table("waiting", waiting, row=rows).ravel().astype(int).tolist()
            stream.value = self.value_at(stream, entry["row"])
            stream.waiting = [self.values[row] if row > 0 else None for row in found]
            stream.rewards = [as_reward(reward) for reward, _ in zip(rewards, found, strict=True)]
