"""Runs several policies, to rank them."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from itertools import permutations
from typing import Any

import numpy as np
from scipy.special import stdtrit

from gym_loop._checks import as_seeds, check_choice
from gym_loop._comparison import TITLES, Comparison, figure, runs_of
from gym_loop._core.kernel import as_flag
from gym_loop._core.states import to_states
from gym_loop._estimators.base import kernel_of
from gym_loop._estimators.choice import refuse_instance
from gym_loop._evaluate import evaluate
from gym_loop._measurement import (
    Evaluation,
    Interrupted,
    episodes_of,
    figure_of,
    sample_of,
    start_of,
)
from gym_loop._policies.choice import model_gamma
from gym_loop._results import NO_ESTIMATE, Estimate, details
from gym_loop._rollout.rollout import MEMORY_NOTE
from gym_loop._rollout.seeding import PairedSeeds, next_seed
from gym_loop._stats.episodes import mean_estimate
from gym_loop._stats.intervals import Interval, normal_half_width, z_score
from gym_loop._text import format_label, plural


class Seeds:
    """One method, trained several times. In `compare` each of its models gives one figure.

    Attributes:
        policies: The models, or policies of any other form.
    """

    def __init__(self, policies: Iterable[Any]) -> None:
        if isinstance(policies, str | Mapping) or not isinstance(policies, Iterable):
            raise TypeError(f"Seeds takes a list of trained policies, got {policies!r}")
        self.policies = tuple(policies)
        if len(self.policies) < 2:
            raise ValueError(f"Seeds needs two or more policies, got {len(self.policies)}")


def compare(
    policies: Mapping[Any, Any],
    env: Any,
    *,
    by: str = "value",
    paired: bool = False,
    **options: Any,
) -> Comparison:
    """Evaluate policies at one gamma, and rank them.

    Args:
        policies: Two or more policies, or `Seeds`, by name.
        env: As for `evaluate`.
        by: The start ``"value"``, or ``"episode_return"``, ``"discounted_return"`` or
            ``"success_rate"``.
        paired: For the last three: give episode k of every policy the same seed.
        **options: Those of `evaluate`. Each policy, and each seed, gets the whole budget.

    Example:
        >>> swimmers = {"up": [1] * 6, "random": "random"}
        >>> compare(swimmers, "gym_loop/RiverSwim-v0", n_steps=20_000, seed=0).best
        'up'
    """
    if not isinstance(policies, Mapping):
        raise TypeError(f"policies must be a dict from name to policy, got {policies!r}")
    if len(policies) < 2:
        raise ValueError(f"policies must hold two or more, got {list(policies)}")
    check_choice("by", by, tuple(TITLES))
    if (paired := as_flag("paired", paired)) and by == "value":
        raise ValueError("paired=True compares episodes: pass by='discounted_return', or another")
    refuse_instance(options.get("estimator", "loop"), "compare")
    runs = [
        (name, number, f"{name!r}{f', seed {number + 1}' * isinstance(given, Seeds)}", policy)
        for name, given in policies.items()
        for number, policy in enumerate(given.policies if isinstance(given, Seeds) else [given])
    ]
    options["gamma"] = _common_gamma({run[2]: run[3] for run in runs}, options.get("gamma"))
    if options.get("states") is not None:
        options["states"] = to_states(options["states"])
    wanted = (options.get("confidence", 0.95), options.get("interval", "normal"))
    interval = Interval.parse(*wanted, options.get("return_range"))
    root = as_seeds(options.pop("seed", None))
    seeds: list[Any] = root.spawn(len(runs))
    if paired:
        shared = next_seed(root)
        seeds = [PairedSeeds(own, (shared, run[1])) for own, run in zip(seeds, runs, strict=True)]

    dry_run: dict[str, Any] = {**options, "n_steps": 0, "n_jobs": 1, "progress_bar": False}
    evaluate("random", env, seed=seeds[0] if paired else None, **dry_run)
    for _, _, title, policy in runs:  # A bad policy should not cost the runs before it.
        with _blaming(title):
            evaluate(policy, env, **dry_run)

    results: dict[Any, Any] = {}

    def keep(name: Any, result: Any) -> None:
        several = isinstance(policies[name], Seeds)
        results[name] = (*results.get(name, ()), result) if several else result

    for (name, _, title, policy), seed in zip(runs, seeds, strict=True):
        try:
            with _blaming(title):
                keep(name, evaluate(policy, env, seed=seed, **options))
        except KeyboardInterrupt as stop:
            if isinstance(stop, Interrupted):
                keep(name, stop.result)
            raise Interrupted(rank(results, by, paired, interval, finished=False)) from None
    return rank(results, by, paired, interval, finished=True)


@contextmanager
def _blaming(title: str) -> Iterator[None]:
    """An error keeps its type, and names the policy."""
    try:
        yield
    except Exception as error:
        error.args = (f"{title}: {error}",)
        if title not in str(error):  # It makes its text from something else.
            raise RuntimeError(f"{title}: {error!r}") from error
        raise


def _common_gamma(policies: Mapping[str, Any], gamma: float | None) -> float | None:
    own = {name: g for name, policy in policies.items() if (g := model_gamma(policy)) is not None}
    if gamma is None and len(set(own.values())) > 1:
        listed = ", ".join(f"{name}: {g}" for name, g in own.items())
        raise ValueError(f"the models were trained at different gammas ({listed}): pass gamma")
    return next(iter(own.values()), None) if gamma is None else gamma


_FEW_SEEDS = 5


def rank(
    results: dict[Any, Any], by: str, paired: bool, interval: Interval, finished: bool
) -> Comparison:
    runs = [run for own in results.values() for run in runs_of(own)]
    notes = ["The comparison was interrupted."] * (not finished) + _obstacles(results, by)
    # A policy whose figures never varied can still meet what the others did.
    if by == "value":
        span = max((details(run).span for run in runs), default=0)
    else:
        pooled = np.concatenate([[], *(sample_of(run, by) for run in runs)])
        span = float(np.ptp(pooled)) if len(pooled) else 0.0
    guaranteed = interval.guaranteed and by == "value"

    def differences(risk: float) -> dict[tuple[Any, Any], Estimate]:
        level = replace(interval, confidence=1 - risk / (1 + guaranteed), borrowed_span=span)
        estimates, found = {name: _estimate(own, by, level) for name, own in results.items()}, {}
        for a, b in permutations(results, 2):
            kinds = {isinstance(results[name], Evaluation) for name in (a, b)}
            if kinds == {False}:
                found[a, b] = _welch(estimates[a], estimates[b], 1 - risk)
            elif kinds == {True} and paired:
                found[a, b] = mean_estimate(_pairs(results[a], results[b], by), 1 - risk, span)
            else:
                found[a, b] = _apart(estimates[a], estimates[b], guaranteed)
        return found

    best, risk = None, 1 - interval.confidence
    if not notes:
        # Each of m policies could be named wrongly, by a one-sided error against a true best.
        strict = differences(risk * (1 if guaranteed else 2) / len(results))
        wins = (a for a in results if all(strict[a, b].low > 0 for b in results if b is not a))
        best = next(wins, None)
    estimates = {
        name: figure(own, by) if isinstance(own, Evaluation) else _estimate(own, by, interval)
        for name, own in results.items()
    }
    fewest = min((len(x) for x in results.values() if isinstance(x, tuple)), default=_FEW_SEEDS)
    if fewest < _FEW_SEEDS and finished:
        notes.append(
            f"With {plural(fewest, 'seed')}, the spread between seeds is hardly known, so only a "
            f"large difference can show. Train {_FEW_SEEDS} or more."
        )
    return Comparison(results, estimates, differences(risk), paired, by, best, tuple(notes))


def _obstacles(results: dict[Any, Any], by: str) -> list[str]:
    def those(fault: Any) -> str:
        return ", ".join(
            format_label(x) for x, own in results.items() if any(map(fault, runs_of(own)))
        )

    if by != "value":
        missing = those(lambda run: not figure(run, by).count)
        cause = "told of is_success" if by == "success_rate" else "ended"
        return [f"There is no {TITLES[by]} for {missing}: no episode {cause}."] * bool(missing)
    notes = []
    if those(lambda run: MEMORY_NOTE in run.notes):
        notes.append("A policy has memory, so compare the episode averages instead, with by=.")
    if doubtful := those(lambda run: details(run).doubts):
        notes.append(f"The start value of {doubtful} is in doubt: see its notes, or use by=.")
    runs = [x for own in results.values() for x in runs_of(own) if x.n_steps]
    began = [
        kernel_of(run.estimator).history.start_states() if details(run).has_states else ()
        for run in runs
    ]
    if len({tuple(sorted(map(repr, states))) for states in began}) > 1:
        notes.append(
            "The runs began in different states, and had too few episodes to average that out. "
            "Fix the start state, or add a time limit."
        )
    return notes


def _estimate(result: Any, by: str, interval: Interval) -> Estimate:
    if isinstance(result, Evaluation):
        if by == "value":
            return start_of(result, interval)
        return figure_of(result, by, interval.confidence, interval.borrowed_span)
    figures = np.array([figure(run, by).value for run in result])
    if len(figures) < 2:
        return NO_ESTIMATE
    stderr = float(figures.std(ddof=1)) / math.sqrt(len(figures))
    return _student(
        float(figures.mean()), stderr, len(figures) - 1, interval.confidence, len(figures)
    )


def _student(value: float, stderr: float, freedom: float, confidence: float, n: int) -> Estimate:
    """Figures that do not vary say nothing of their own noise."""
    varies = stderr > 1e-9 * abs(value)
    half = float(stdtrit(freedom, (1 + confidence) / 2)) * stderr if varies else math.nan
    return Estimate(value, stderr, value - half, value + half, n)


def _welch(x: Estimate, y: Estimate, confidence: float) -> Estimate:
    stderr = math.hypot(x.stderr, y.stderr)
    freedom = 1 / sum((z.stderr / stderr) ** 4 / (z.count - 1) for z in (x, y)) if stderr > 0 else 1
    found = _student(x.value - y.value, stderr, freedom, confidence, min(x.count, y.count))
    if math.isnan(found.low) and stderr >= 0:  # A further seed could still do as the others' did.
        half = normal_half_width(z_score(confidence), 0, abs(found.value) / found.count) or math.nan
        return replace(found, low=found.value - half, high=found.value + half)
    return found


def _apart(x: Estimate, y: Estimate, guaranteed: bool) -> Estimate:
    value, low, high = x.value - y.value, x.low - y.high, x.high - y.low
    if not guaranteed:  # Independent errors add in squares, on each side.
        low = value - math.hypot(x.value - x.low, y.high - y.value)
        high = value + math.hypot(x.high - x.value, y.value - y.low)
    return Estimate(value, math.hypot(x.stderr, y.stderr), low, high, min(x.count, y.count))


def _pairs(x: Evaluation, y: Evaluation, by: str) -> Any:
    """The differences between episodes that had the same seed."""
    samples = [sample_of(run, by) for run in (x, y)]
    if not all(map(len, samples)):
        return np.zeros(0)
    keys = [own.run * 2**32 + own.place for own in map(episodes_of, (x, y))]
    _, ours, theirs = np.intersect1d(keys[0], keys[1], return_indices=True)
    return samples[0][ours] - samples[1][theirs]
