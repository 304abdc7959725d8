"""The rule for one step of TD(k). Cython compiles this file, with the types in td.pxd."""

from gym_loop._core.kernel import Kernel, Stream
from gym_loop._core.states import State


class TDKernel(Kernel):
    """A tally's numerator is its value.

    Attributes:
        start_counts: How many episodes began in each row.
    """

    def __init__(self, gamma: float, max_states: int, k: int, step_exponent: float) -> None:
        super().__init__(gamma, max_states)
        self.k, self.step_exponent = k, step_exponent
        self.start_counts: dict[int, int] = {}

    def open(self, stream: Stream, state: State) -> None:
        tally = stream.tally = self.admit(state)
        if stream.at_reset and tally is not None:
            self.start_counts[tally.row] = self.start_counts.get(tally.row, 0) + 1

    def advance(self, stream: Stream, reward: float, next_state: State, terminated: bool) -> None:
        stream.waiting.append(stream.tally)
        stream.rewards.append(reward)
        stream.tally = None if terminated else self.admit(next_state)
        if terminated:
            self.cut(stream)  # At no state, so that nothing is added for the rest.
        elif len(stream.waiting) > self.k:
            self.learn(stream)

    def cut(self, stream: Stream) -> None:
        while stream.waiting:
            self.learn(stream)

    def learn(self, stream: Stream) -> None:
        """Move the oldest waiting state towards the rewards since, and the value of the latest."""
        target = 0.0 if stream.tally is None else stream.tally.numerator
        for reward in reversed(stream.rewards):
            target = reward + self.gamma * target
        stream.rewards.pop(0)
        tally = stream.waiting.pop(0)
        if tally is not None:
            tally.count += 1
            tally.numerator += (target - tally.numerator) * float(
                tally.count
            ) ** -self.step_exponent
            tally.denominator = 1.0
