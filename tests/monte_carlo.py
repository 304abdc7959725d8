"""The example of "Adding an estimator" in docs/contributing.md. The contract suite runs it."""

import numpy as np

from gym_loop._base.checks import as_count, as_gamma
from gym_loop._estimators.base import Estimator
from gym_loop._estimators.kernel import Kernel, Stream, row_of
from gym_loop._estimators.values import running_values


class MonteCarloStream(Stream):
    def __init__(self):
        super().__init__()
        self.row, self.visits = -1, []


class MonteCarloKernel(Kernel):
    """Every-visit Monte Carlo, which bootstraps where an episode is cut."""

    def __init__(self, gamma, max_states):
        super().__init__(gamma, max_states)
        self.start_counts = {}

    def make_stream(self):
        return MonteCarloStream()

    def start_fragment(self, stream, state):
        stream.row = row_of(self.track(state))
        if stream.at_reset:
            self.start_counts[stream.row] = self.start_counts.get(stream.row, 0) + 1

    def advance(self, stream, reward, next_state, terminated):
        stream.visits.append([stream.row, reward])
        if terminated:
            self.learn(stream, 0.0)
        else:
            stream.row = row_of(self.track(next_state))

    def truncate(self, stream):
        self.learn(stream, np.nan_to_num(self.read(stream.state)[0]))

    def learn(self, stream, total):
        while stream.visits:
            row, reward = stream.visits.pop()
            total = reward + self.gamma * total
            if row > 0:  # Else there was no room to track the state.
                value = self.values[row]
                value.numerator += total
                value.denominator = value.count = value.count + 1

    def snapshot(self):
        return super().snapshot() | {
            "returns": np.array([(value.numerator, value.count) for value in self.values]),
            "start_counts": list(self.start_counts.items()),
            "visits": [[own.row, list(own.visits)] for own in self.streams.values()],
        }

    def restore(self, saved):
        super().restore(saved)
        for value, (total, count) in zip(self.values, saved["returns"], strict=True):
            value.numerator, value.denominator, value.count = total, count, int(count)
        self.start_counts = dict(saved["start_counts"])
        for stream, (row, visits) in zip(self.streams.values(), saved["visits"], strict=True):
            stream.row, stream.visits = row, list(visits)


class MonteCarloEstimator(Estimator):
    _KIND = "monte carlo"

    def __init__(self, gamma, *, max_states=1_000_000):
        super().__init__(gamma=as_gamma(gamma), max_states=as_count("max_states", max_states, 1))

    @classmethod
    def _new_kernel(cls, gamma, max_states):
        return MonteCarloKernel(gamma, max_states)

    def _summarize(self, interval, names):
        why = "This estimator keeps no variances."
        return running_values(self._kernel, interval, names, self._kernel.start_counts, why)
