"""Which policy is best, and how sure that is."""

import math
from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from gym_loop._base.notes import Note
from gym_loop._base.text import format_label, plural, some
from gym_loop._compare.comparators import Comparator
from gym_loop._compare.comparison import Comparison, runs_of
from gym_loop._evaluate.metrics import METRICS, as_metric
from gym_loop._intervals.results import Estimate
from gym_loop._intervals.unseen import STEPS_PER_TRIAL, trials_needed, unseen_share
from gym_loop._offline.average import ENDLESS

_FEW_SEEDS = 5


class Rule(NamedTuple):
    """When a policy is out of contention.

    Attributes:
        tolerance: It is out once it is surely not better than the leader by this much. With None,
            it must be surely worse.
        n_rankings: How often that may be asked in all.
        stalled: The policies that the race has given up on.
    """

    tolerance: float | None = None
    n_rankings: int = 1
    stalled: frozenset[Any] = frozenset()

    def risk(self, comparator: Comparator) -> float:
        """The risk of each one-sided bound, by Bonferroni's correction for the ways to a wrong
        pick.

        One of the other policies is overestimated when the race ends, or the best one is
        underestimated at one of the rankings. docs/method.md has the reasoning, and
        docs/accuracy.md the measured rates.
        """
        n = len(comparator.results)
        bounds = n if self.tolerance is None else n - 1 + self.n_rankings
        return (1 - comparator.interval.confidence) / max(bounds, 1)

    def trials_needed(self, comparator: Comparator, leads: bool) -> int:
        """The trials that a policy needs before it can be out of a race, or win it if it ``leads``.

        Only the best one's unseen jackpot matters, but any of the others may hide a crash.
        """
        n_ways = max(len(comparator.results) - 1, 1) if leads else 1
        return trials_needed((1 - comparator.interval.confidence) / 2 / n_ways)

    def untried(self, comparator: Comparator, order: list[Hashable]) -> dict[Any, float]:
        """The policies that lack the trials they need, each with the factor that it falls short by.

        One that has finished no episode must also have gone on long enough to seem endless.
        """
        if self.tolerance is None or comparator.metric.is_bounded(comparator.interval):
            return {}
        shortfalls = {}
        for place, name in enumerate(order):
            run, needed = comparator.results[name], self.trials_needed(comparator, leads=place == 0)
            shortfalls[name] = needed / max(comparator.n_trials(name), 1)
            if not run._episodes.n:
                shortfalls[name] = max(shortfalls[name], ENDLESS / max([1, *run._unfinished]))
        return {name: factor for name, factor in shortfalls.items() if factor > 1}


def ranked(comparator: Comparator) -> list[Any]:
    """The names, the leader first, and those with no estimate last."""
    values = {name: comparator.estimate(name).value for name in comparator.results}
    return sorted(values, key=lambda name: math.inf if math.isnan(values[name]) else -values[name])


def contenders(comparator: Comparator, rule: Rule) -> list[Any]:
    """The leader, and its rivals. What has no interval, or too few trials, is unknown."""
    order = ranked(comparator)
    untried = rule.untried(comparator, order)
    if not order or order[0] in untried:
        return order
    (leader, *others), least, risk = order, -(rule.tolerance or 0), rule.risk(comparator)
    return [
        leader,
        *(x for x in others if x in untried or not comparator.lead(leader, x, risk) > least),
    ]


def rank(
    comparator: Comparator, rule: Rule, notes: list[Note], finished: bool = True
) -> Comparison:
    """Make the `Comparison`.

    ``notes`` say how the runs went, and unless they ``finished`` no policy is the best.
    """
    results = comparator.results
    if not finished:
        notes = [
            *notes,
            Note(
                "interrupted",
                "Ctrl-C stopped the comparison, so no policy is named the best. The estimates "
                "are of the steps so far.",
            ),
        ]
    order, left = ranked(comparator), contenders(comparator, rule)
    obstacles = _why_no_winner(comparator)
    best = left[0] if finished and len(left) == 1 and not obstacles else None
    if finished and best is None and not obstacles:
        obstacles = [_undecided(comparator, rule, left)]
    notes = [*notes, *obstacles]
    fewest = min((len(x) for x in results.values() if isinstance(x, tuple)), default=_FEW_SEEDS)
    if fewest < _FEW_SEEDS and finished:
        text = (
            f"With {plural(fewest, 'seed')}, the spread between seeds is hardly known, so only a "
            f"large difference can show. Train {_FEW_SEEDS} or more."
        )
        notes.append(Note("few_seeds", text))
    confidence = comparator.interval.confidence
    # A race has stopped on its estimates, so those must allow for what it has not seen.
    level = None if rule.tolerance is None else confidence
    estimates = {name: comparator.estimate(name, level) for name in results}
    if order:
        estimates[order[0]] = _picked(comparator, rule, order, estimates[order[0]])
    fewest_trials = min(map(comparator.n_trials, results), default=0)
    untried: list[Any] = []
    if best is None and order:  # A tie is no obstacle to a race, but it could still be the best.
        risk = rule.risk(comparator)
        left = [x for x in order if x is order[0] or not comparator.lead(order[0], x, risk) > 0]
        untried = [name for name in rule.untried(comparator, order) if name not in left]
    return Comparison(
        by=comparator.metric.name,
        best=best,
        contenders=tuple(left),
        unseen_share=unseen_share(fewest_trials, (1 - confidence) / 2),
        notes=tuple(notes),
        _metric=comparator.metric,
        _results=results,
        _averages=_other_averages(comparator, level),
        _untried=tuple(untried),
        _estimates=estimates,
        _behind={name: comparator.difference(order[0], name, confidence) for name in order[1:]},
        _difference=partial(comparator.difference, confidence=confidence),
        _order=tuple(order),
        _method=comparator.method,
        _tolerance=rule.tolerance,
        _starts_differ=any(map(comparator.has_a_start_of_its_own, results)),
    )


def _other_averages(
    comparator: Comparator, confidence: float | None
) -> dict[str, dict[Any, Estimate]]:
    """By metric and policy, the averages over episodes that the runs have beside the ranked one."""
    runs = [run for result in comparator.results.values() for run in runs_of(result)]
    asked = runs[0]._metric_names if runs else ()
    averages = {}
    for name in dict.fromkeys(["episode_return", "success_rate", *asked]):
        metric = as_metric("metrics", name, asked)
        is_measured = name in asked or any(metric.read(run).count for run in runs)
        if is_measured and name != comparator.metric.name:
            other = Comparator(comparator.results, metric, False, comparator.interval)
            averages[name] = {x: other.estimate(x, confidence) for x in comparator.results}
    return averages


def _picked(
    comparator: Comparator, rule: Rule, order: list[Hashable], estimate: Estimate
) -> Estimate:
    """The leader's estimate. Any policy that it has not surely beaten might have led instead.

    So its lower bound is one that holds for all of those at once. A race also stops sooner when
    its leader is overestimated, so there it is one that holds for all policies.
    """
    leader, *others = order
    risk = Rule().risk(comparator)
    n_close = len(others)
    if rule.tolerance is None:
        n_close = sum(not comparator.lead(leader, other, risk) > 0 for other in others)
    if not n_close:
        return estimate
    wider = comparator.estimate(leader, 1 - (1 - comparator.interval.confidence) / (1 + n_close))
    if math.isnan(estimate.low):  # Its own run never varied, but the others' did.
        return wider
    return replace(estimate, low=wider.low) if wider.low < estimate.low else estimate


def _why_no_winner(comparator: Comparator) -> list[Note]:
    """A note on the policies that have no estimate, which rules out a winner."""
    metric, results = comparator.metric, comparator.results
    missing = [
        name
        for name, entry in results.items()
        if metric.of_episodes
        and not all(metric.read(run).count for run in runs_of(entry))
        and math.isnan(comparator.estimate(name).value)
    ]
    if missing:
        text = f"There is no {metric.title} for {some(missing, format_label)}: {metric.if_missing}."
        return [Note("no_episodes", text)]
    doubts = {name: entry for name in results if (entry := comparator.doubts(name))}
    if not doubts:
        return []
    name, (first, *others) = next(iter(doubts.items()))
    text = f"There is no {metric.title} for {some(list(doubts), format_label)}. {first}"
    code = (
        "different_starts" if comparator.has_a_start_of_its_own(name) and not others else "in_doubt"
    )
    return [Note(code, text, first.doubts)]


def _undecided(comparator: Comparator, rule: Rule, left: list[Hashable]) -> Note:
    """The note on why no policy was surely the best, and what would decide it."""
    runs = [run for name in left for run in runs_of(comparator.results[name])]
    if untried := list(rule.untried(comparator, left)):
        n = rule.trials_needed(comparator, leads=untried[0] is left[0])
        text = (
            f"The budget ran out before {format_label(untried[0])} could rule out a rare crash or "
            f"jackpot. That takes {n} episodes; or, if none ends, {n * STEPS_PER_TRIAL:,} steps, "
            f"with {ENDLESS:,} in one environment. Raise the budget, or leave tolerance out."
        )
    elif comparator.metric.of_states and any(run._beyond_truncations for run in runs):
        text = (
            "Too much of the start value lies beyond the time limit to tell the policies apart. "
            f"Compare what happens within it: by={_deciding_metric(comparator, rule)!r}."
        )
    elif any(
        math.isnan(comparator.lead(left[0], other, rule.risk(comparator))) for other in left[1:]
    ):
        text = "Some differences have no interval, so none is named best: see each policy's notes."
    elif rule.tolerance is None:
        text = (
            "No policy is surely ahead of all others. More steps may tell them apart; if any "
            "policy that is nearly the best will do, pass tolerance."
        )
    elif stalled := [name for name in left if name in rule.stalled]:
        text = (
            f"More steps did not narrow the interval of {some(stalled, format_label)}, so the race "
            "was stopped: see each policy's notes. To go on regardless, give min_steps."
        )
    else:
        text = (
            f"The budget ran out before one policy was surely within {rule.tolerance:g} of the "
            "best. Raise n_steps, or the tolerance."
        )
    return Note("undecided", text)


def _deciding_metric(comparator: Comparator, rule: Rule) -> str:
    """The average over episodes that leaves the fewest contenders in these very runs."""

    def n_left(by: str) -> int:
        return len(
            contenders(
                Comparator(comparator.results, METRICS[by], False, comparator.interval), rule
            )
        )

    return min(("discounted_return", "episode_return"), key=n_left)
