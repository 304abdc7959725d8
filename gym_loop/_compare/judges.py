"""Estimates of several policies, and of their differences, each from its own runs."""

import math
import warnings
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from gym_loop._base.checks import Array
from gym_loop._base.notes import Note
from gym_loop._compare.comparison import runs_of
from gym_loop._evaluate.evaluation import Evaluation
from gym_loop._evaluate.metrics import Metric
from gym_loop._intervals.allowance import widened
from gym_loop._intervals.interval import Interval, z_score
from gym_loop._intervals.means import mean_estimate, within
from gym_loop._intervals.results import NO_ESTIMATE, Estimate

_STARTS_NOTE = Note(
    "different_starts",
    "The runs began in different states, and had too few episodes to average that out. Fix the "
    "start state, or add a time limit.",
)


class Judge:
    """Compares runs by one metric.

    Attributes:
        results: By name, an `Evaluation`, or a tuple of them for `Seeds`.
        method: How the errors of two policies are tied together, if they are.
    """

    def __init__(
        self, results: dict[Any, Any], metric: Metric, paired: bool, interval: Interval
    ) -> None:
        self.results, self.metric, self._paired, self.interval = results, metric, paired, interval
        self.method = "paired" if paired else ""
        self._runs = [run for own in results.values() for run in runs_of(own)]
        self._guaranteed = interval.guaranteed and metric.of_states
        self._known: dict[tuple[Any, float], Estimate] = {}

    def estimate(self, name: Any, confidence: float | None = None) -> Estimate:
        """As its own run gives it; or at another ``confidence``, and in the light of the others."""
        own = self.results[name]
        if confidence is None and isinstance(own, Evaluation):
            return self.metric.read(own)
        key = name, confidence or self.interval.confidence
        if key not in self._known:
            self._known[key] = self._estimate(own, key[1])
        return self._known[key]

    def difference(self, a: Any, b: Any, confidence: float) -> Estimate:
        x, y = self.results[a], self.results[b]
        if isinstance(x, tuple) and isinstance(y, tuple):
            return _welch(self._by_seed(x), self._by_seed(y), confidence)
        if self._paired and isinstance(x, Evaluation) and isinstance(y, Evaluation):
            return mean_estimate(self.metric.differences(x, y), confidence, self._span)
        each = (1 + confidence) / 2 if self._guaranteed else confidence
        return _apart(self.estimate(a, each), self.estimate(b, each), self._guaranteed)

    def lead(self, a: Any, b: Any, risk: float) -> float:
        """A lower bound on a minus b, which fails with the probability ``risk``."""
        return self.difference(a, b, self.level(risk)).low

    def level(self, risk: float) -> float:
        """The confidence of an interval whose lower bound fails with the probability ``risk``."""
        return 1 - (risk if self._guaranteed else 2 * risk)

    def capped(self, name: Any, estimate: Estimate, confidence: float) -> Estimate:
        """An estimate of that policy, with its interval kept below what else its run allows."""
        return estimate

    def doubts(self, name: Any) -> list[Note]:
        notes = [note for run in runs_of(self.results[name]) for note in self.metric.doubts(run)]
        return [*notes, _STARTS_NOTE] if self._starts_differ else notes

    @cached_property
    def _starts_differ(self) -> bool:
        began = {
            tuple(sorted(map(repr, run._start_states if run._has_states else ())))
            for run in self._runs
            if run.n_steps
        }
        return self.metric.of_states and len(began) > 1

    @cached_property
    def _span(self) -> float:
        """A policy whose own runs never varied can still meet what the others did."""
        return self.metric.span(self._runs)

    @cached_property
    def _possible(self) -> tuple[float, float]:
        return self.metric.possible(self._runs)

    def _estimate(self, own: Any, confidence: float) -> Estimate:
        if isinstance(own, Evaluation):
            wanted = replace(self.interval, confidence=confidence, borrowed_span=self._span)
            return within(self.metric.estimate(own, wanted), *self._possible)
        from scipy import stats  # It takes half a second to import.

        if len(sample := self._by_seed(own)) < 2:
            return NO_ESTIMATE
        mean, stderr = float(sample.mean()), float(stats.sem(sample))
        low = high = math.nan  # Estimates that do not vary say nothing of their own noise.
        if stderr > 1e-9 * abs(mean):
            low, high = stats.t.interval(confidence, len(sample) - 1, mean, stderr)
        return Estimate(mean, stderr, float(low), float(high), len(sample))

    def _by_seed(self, runs: tuple[Evaluation, ...]) -> Array:
        return np.array([self.metric.read(run).value for run in runs])


def _welch(x: Array, y: Array, confidence: float) -> Estimate:
    from scipy import stats

    if (n := min(len(x), len(y))) < 2:
        return NO_ESTIMATE
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # Of a sample that does not vary.
        stderr = math.hypot(stats.sem(x), stats.sem(y))
        low, high = stats.ttest_ind(x, y, equal_var=False).confidence_interval(confidence)
    difference = float(x.mean() - y.mean())
    if stderr <= 1e-9 * abs(difference):  # A further seed could still do as the others' did.
        half = widened(z_score(confidence), 0, abs(difference) / n) or math.nan
        low, high = difference - half, difference + half
    return Estimate(difference, stderr, float(low), float(high), n)


def _apart(x: Estimate, y: Estimate, guaranteed: bool) -> Estimate:
    value, low, high = x.value - y.value, x.low - y.high, x.high - y.low
    if not guaranteed:  # Independent errors add in squares, on each side.
        low = value - math.hypot(x.value - x.low, y.high - y.value)
        high = value + math.hypot(x.high - x.value, y.value - y.low)
    return Estimate(value, math.hypot(x.stderr, y.stderr), low, high, min(x.count, y.count))
