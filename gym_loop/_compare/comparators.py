"""Estimates of several policies, and of their differences, each from its own runs."""

import math
from collections.abc import Hashable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from gym_loop._base.checks import Array
from gym_loop._base.notes import Note
from gym_loop._compare.comparison import runs_of
from gym_loop._estimators.kernel import FEW_EPISODES
from gym_loop._evaluate.evaluation import Evaluation
from gym_loop._evaluate.metrics import Metric
from gym_loop._intervals.interval import Interval, t_score, z_score
from gym_loop._intervals.means import mean_estimate, varies, within
from gym_loop._intervals.pseudo_counts import widened
from gym_loop._intervals.results import NO_ESTIMATE, Estimate
from gym_loop._intervals.unseen import allowing_for, reach

_STARTS_NOTE = Note(
    "different_starts",
    "The runs began in different states, and had too few episodes to average that out, so their "
    "start values cannot be compared. Fix the start state, or add a time limit.",
)


class Comparator:
    """Estimates each policy's metric, and their differences, from each policy's own runs.

    Attributes:
        results: By name, an `Evaluation`, or a tuple of them for `Seeds`.
        method: How the errors of two policies are tied together, if they are.
    """

    def __init__(
        self, results: dict[Hashable, Any], metric: Metric, paired: bool, interval: Interval
    ) -> None:
        self.results, self.metric, self._paired, self.interval = results, metric, paired, interval
        self.method = "paired" if paired else ""
        self._runs = [run for result in results.values() for run in runs_of(result)]
        self._guaranteed = interval.guaranteed and metric.of_states
        self._known: dict[tuple[Any, float], Estimate] = {}

    def estimate(self, name: Hashable, confidence: float | None = None) -> Estimate:
        """A policy's metric. Without a ``confidence`` it is as its own run gives it.

        With one, it also allows for outcomes that other policies have met.
        """
        result = self.results[name]
        if self.doubts(name):
            return NO_ESTIMATE
        if confidence is None and isinstance(result, Evaluation):
            return self.metric.read(result)
        key = name, confidence or self.interval.confidence
        if key not in self._known:
            estimate = self._of_run if isinstance(result, Evaluation) else self._of_seeds
            self._known[key] = estimate(result, key[1])
        return self._known[key]

    def difference(self, a: Hashable, b: Hashable, confidence: float) -> Estimate:
        """The estimate of a minus b: by Welch over seeds, by paired episodes, or from two
        intervals.
        """
        x, y = self.results[a], self.results[b]
        if self.doubts(a) or self.doubts(b):
            return NO_ESTIMATE
        if isinstance(x, tuple) and isinstance(y, tuple):
            return _welch(self._by_seed(x), self._by_seed(y), confidence)
        if self._paired and isinstance(x, Evaluation) and isinstance(y, Evaluation):
            return self._of_pairs(x, y, confidence)
        each = (1 + confidence) / 2 if self._guaranteed else confidence
        return _apart(self.estimate(a, each), self.estimate(b, each), self._guaranteed)

    def lead(self, a: Hashable, b: Hashable, risk: float) -> float:
        """A lower bound on a minus b, which fails with the probability ``risk``."""
        return self.difference(a, b, self.level(risk)).low

    def level(self, risk: float) -> float:
        """The confidence of an interval whose lower bound fails with the probability ``risk``."""
        return 1 - (risk if self._guaranteed else 2 * risk)

    def n_trials(self, name: Hashable) -> float:
        """The chances that a policy has had to meet a rare outcome; infinite if none could
        surprise.
        """
        if self.metric.is_bounded(self.interval):
            return math.inf
        return sum(map(self.metric.n_trials, runs_of(self.results[name])))

    def doubts(self, name: Hashable) -> list[Note]:
        """The notes on why a policy's estimate is withheld; empty if it is not."""
        runs = runs_of(self.results[name])
        notes = [note for run in runs for note in self.metric.doubts(run)]
        return [*notes, _STARTS_NOTE] if self.has_a_start_of_its_own(name) else notes

    def has_a_start_of_its_own(self, name: Hashable) -> bool:
        """Whether a policy's value is that of one start state, where the others began elsewhere."""
        return self._starts_vary and any(map(_speaks_of_one_start, runs_of(self.results[name])))

    @cached_property
    def _starts_vary(self) -> bool:
        if not self.metric.of_states:
            return False
        began = {frozenset(run._start_states) for run in self._runs if len(run)}
        return len(began) > 1

    @cached_property
    def _extremes_of_all(self) -> Array:
        return np.array([self._extremes(run) for run in self._runs])

    def _extremes(self, run: Evaluation) -> Array:
        seen = np.append(self.metric.outcomes(run), self.metric.read(run).value)
        return np.array([seen.min(), seen.max()])

    def _reach(self, run: Evaluation) -> tuple[float, float]:
        """How far below and above a run's estimate an unseen outcome may lie."""
        estimate, possible = self.metric.read(run), self.metric.possible(run)
        return reach(estimate, self._extremes(run), possible, self._extremes_of_all)

    def _of_run(self, run: Evaluation, confidence: float) -> Estimate:
        estimate = self.metric.estimate(run, replace(self.interval, confidence=confidence))
        if math.isnan(estimate.value) or self.metric.is_bounded(self.interval):
            return estimate
        return allowing_for(estimate, self._reach(run), self.metric.n_trials(run), confidence)

    def _of_pairs(self, one: Evaluation, other: Evaluation, confidence: float) -> Estimate:
        """The mean difference between the episodes of two runs that had the same seed."""
        if not len(differences := self.metric.differences(one, other)):
            return NO_ESTIMATE
        return mean_estimate(differences, confidence, max(*self._reach(one), *self._reach(other)))

    def _of_seeds(self, runs: tuple[Evaluation, ...], confidence: float) -> Estimate:
        """The mean over a method's seeds, with Student's interval."""
        if len(sample := self._by_seed(runs)) < 2:
            return NO_ESTIMATE
        mean, stderr = float(sample.mean()), math.sqrt(_variance_of_mean(sample))
        # Estimates that do not vary say nothing of their own noise.
        half = float(t_score(confidence, len(sample)) * stderr) if varies(sample) else math.nan
        estimate = Estimate(mean, stderr, mean - half, mean + half, len(sample))
        is_rate = self.metric.name == "success_rate" and 0 <= sample.min() <= sample.max() <= 1
        return within(estimate, 0, 1) if is_rate else estimate

    def _by_seed(self, runs: tuple[Evaluation, ...]) -> Array:
        return np.array([self.metric.read(run).value for run in runs])


def _speaks_of_one_start(run: Evaluation) -> bool:
    return len(set(run._start_states)) == 1 and run.n_episodes < FEW_EPISODES


def _variance_of_mean(sample: Array) -> float:
    return float(sample.var(ddof=1)) / len(sample)


def _welch(x: Array, y: Array, confidence: float) -> Estimate:
    """The difference of two means, with Welch's t interval."""
    if (n := min(len(x), len(y))) < 2:
        return NO_ESTIMATE
    of_x, of_y, difference = _variance_of_mean(x), _variance_of_mean(y), float(x.mean() - y.mean())
    stderr = math.sqrt(of_x + of_y)
    if stderr > 1e-9 * abs(difference):
        freedom = stderr**4 / (of_x**2 / (len(x) - 1) + of_y**2 / (len(y) - 1))
        half = t_score(confidence, freedom + 1) * stderr
    else:  # A further seed could still do as the others' did.
        half = widened(z_score(confidence), 0, abs(difference) / n) or math.nan
    return Estimate(difference, stderr, float(difference - half), float(difference + half), n)


def _apart(x: Estimate, y: Estimate, guaranteed: bool) -> Estimate:
    """The difference of two independent estimates, from their intervals."""
    value, low, high = x.value - y.value, x.low - y.high, x.high - y.low
    if not guaranteed:  # Independent errors add in squares, on each side.
        low = value - math.hypot(x.value - x.low, y.high - y.value)
        high = value + math.hypot(x.high - x.value, y.value - y.low)
    return Estimate(value, math.hypot(x.stderr, y.stderr), low, high, min(x.count, y.count))
