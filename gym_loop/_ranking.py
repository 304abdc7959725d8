"""Which policy is best, and how sure that is."""

import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from itertools import permutations
from typing import Any

import numpy as np

from gym_loop._checks import Array
from gym_loop._comparison import TITLES, Comparison, runs_of
from gym_loop._evaluation import Evaluation
from gym_loop._notes import Note
from gym_loop._results import NO_ESTIMATE, Estimate
from gym_loop._stats.allowance import widened
from gym_loop._stats.episodes import mean_estimate
from gym_loop._stats.intervals import Interval, z_score
from gym_loop._text import format_label, plural

_FEW_SEEDS = 5


def rank(
    results: dict[Any, Any], by: str, paired: bool, interval: Interval, finished: bool
) -> Comparison:
    runs = [run for own in results.values() for run in runs_of(own)]
    notes = [] if finished else [Note("interrupted", "The comparison was interrupted.")]
    notes += _obstacles(results, by)
    # A policy whose estimates never varied can still meet what the others did.
    if by == "value":
        span = max((run._span for run in runs), default=0)
    else:
        pooled = np.concatenate([[], *(run._sample(by) for run in runs)])
        span = float(np.ptp(pooled)) if len(pooled) else 0.0
    guaranteed = interval.guaranteed and by == "value"

    def differences(risk: float) -> dict[tuple[Any, Any], Estimate]:
        each = risk / 2 if guaranteed else risk
        level = replace(interval, confidence=1 - each, borrowed_span=span)
        estimates, found = {name: _estimate(own, by, level) for name, own in results.items()}, {}
        for a, b in permutations(results, 2):
            single = [isinstance(results[name], Evaluation) for name in (a, b)]
            if not any(single):
                found[a, b] = _welch(_by_seed(results[a], by), _by_seed(results[b], by), 1 - risk)
            elif all(single) and paired:
                found[a, b] = mean_estimate(_pairs(results[a], results[b], by), 1 - risk, span)
            else:
                found[a, b] = _apart(estimates[a], estimates[b], guaranteed)
        return found

    best, risk = None, 1 - interval.confidence
    if not notes:
        # Bonferroni: each policy could be named wrongly, by a one-sided error against a true best.
        strict = differences(risk * (1 if guaranteed else 2) / len(results))
        winners = [a for a in results if all(strict[a, b].low > 0 for b in results if b is not a)]
        if winners:
            (best,) = winners
        else:
            notes.append(_undecided(strict))
    estimates = {
        name: own._metric(by) if isinstance(own, Evaluation) else _estimate(own, by, interval)
        for name, own in results.items()
    }
    fewest = min((len(x) for x in results.values() if isinstance(x, tuple)), default=_FEW_SEEDS)
    if fewest < _FEW_SEEDS and finished:
        text = (
            f"With {plural(fewest, 'seed')}, the spread between seeds is hardly known, so only a "
            f"large difference can show. Train {_FEW_SEEDS} or more."
        )
        notes.append(Note("few_seeds", text))
    return Comparison(results, estimates, differences(risk), paired, by, best, tuple(notes))


def _obstacles(results: dict[Any, Any], by: str) -> list[Note]:
    def those(has_fault: Callable[[Evaluation], Any]) -> str:
        return ", ".join(
            format_label(name) for name, own in results.items() if any(map(has_fault, runs_of(own)))
        )

    notes, runs = [], [run for own in results.values() for run in runs_of(own)]
    if by != "value" and (missing := those(lambda run: not run._metric(by).count)):
        cause = "told of is_success" if by == "success_rate" else "ended"
        return [Note("no_episodes", f"There is no {TITLES[by]} for {missing}: no episode {cause}.")]
    if doubtful := those(lambda run: run._doubts(by)):
        first = next(note for run in runs for note in run._doubts(by))
        text = f"The {TITLES[by]} of {doubtful} is in doubt, so no policy is named. {first}"
        notes.append(Note("in_doubt", text, first.doubts))
    began = [
        run.estimator._kernel.history.start_states() if run._has_states else ()
        for run in runs
        if run.n_steps
    ]
    if by == "value" and len({tuple(sorted(map(repr, states))) for states in began}) > 1:
        text = (
            "The runs began in different states, and had too few episodes to average that out. "
            "Fix the start state, or add a time limit."
        )
        notes.append(Note("different_starts", text))
    return notes


def _undecided(differences: dict[tuple[Any, Any], Estimate]) -> Note:
    if any(math.isnan(difference.low) for difference in differences.values()):
        text = "Some differences have no interval, so no policy is named: see each one's notes."
    else:
        text = (
            "No policy is ahead of all others by more than chance. More steps may tell them apart."
        )
    return Note("undecided", text)


def _by_seed(runs: tuple[Evaluation, ...], by: str) -> Array:
    return np.array([run._metric(by).value for run in runs])


def _estimate(result: Any, by: str, interval: Interval) -> Estimate:
    if isinstance(result, Evaluation):
        return result._start(interval) if by == "value" else result._average(by, interval)
    from scipy import stats  # It takes half a second to import.

    if len(sample := _by_seed(result, by)) < 2:
        return NO_ESTIMATE
    mean, stderr = float(sample.mean()), float(stats.sem(sample))
    low = high = math.nan  # Estimates that do not vary say nothing of their own noise.
    if stderr > 1e-9 * abs(mean):
        low, high = stats.t.interval(interval.confidence, len(sample) - 1, mean, stderr)
    return Estimate(mean, stderr, float(low), float(high), len(sample))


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


def _pairs(x: Evaluation, y: Evaluation, by: str) -> Array:
    """The differences between episodes that had the same seed: common random numbers."""
    ours, theirs = x._sample(by), y._sample(by)
    if not (len(ours) and len(theirs)):
        return np.zeros(0)
    keys = [run._episodes.rollout * 2**32 + run._episodes.place for run in (x, y)]
    _, in_ours, in_theirs = np.intersect1d(keys[0], keys[1], return_indices=True)
    return np.asarray(ours[in_ours] - theirs[in_theirs])
