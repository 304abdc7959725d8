"""Which policy is best, and how sure that is."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import combinations
from types import MappingProxyType
from typing import Any

from gym_loop._checks import as_seeds
from gym_loop._core.intervals import Interval
from gym_loop._core.results import Estimate, details
from gym_loop._core.states import to_states
from gym_loop._estimators.base import estimate_with, kernel_of
from gym_loop._estimators.choice import refuse_instance
from gym_loop._evaluation.evaluate import evaluate
from gym_loop._evaluation.evaluation import Evaluation, Interrupted
from gym_loop._evaluation.rollout import MEMORY_NOTE
from gym_loop._policies.choice import model_gamma
from gym_loop._text import Page, Printable, format_label, format_state


def compare(policies: Mapping[str, Any], env: Any, **options: Any) -> "Comparison":
    """Evaluate policies independently, at one gamma, and rank them by their start values.

    Args:
        policies: Two or more policies, by name.
        env: As for `evaluate`.
        **options: Those of `evaluate`. Each policy gets the whole of ``n_steps``.

    Example:
        >>> swimmers = {"up": [1] * 6, "random": "random"}
        >>> compare(swimmers, "gym_loop/RiverSwim-v0", n_steps=20_000, seed=0).best
        'up'
    """
    if not isinstance(policies, Mapping):
        raise TypeError(f"policies must be a dict from name to policy, got {policies!r}")
    if len(policies) < 2:
        raise ValueError(f"policies must hold two or more, got {list(policies)}")
    refuse_instance(options.get("estimator", "loop"), "compare")
    options["gamma"] = _common_gamma(policies, options.get("gamma"))
    if options.get("states") is not None:
        options["states"] = to_states(options["states"])
    interval = Interval.parse(
        options.get("confidence", 0.95),
        options.get("interval", "normal"),
        options.get("return_range"),
    )
    seeds = as_seeds(options.pop("seed", None)).spawn(len(policies))
    dry_run: dict[str, Any] = {**options, "n_steps": 0, "n_jobs": 1, "progress_bar": False}
    evaluate("random", env, **dry_run)
    for name, policy in policies.items():  # A bad policy should not cost the runs before it.
        try:
            evaluate(policy, env, **dry_run)
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"{name!r}: {error}") from error

    results: dict[str, Evaluation] = {}
    for (name, policy), seed in zip(policies.items(), seeds, strict=True):
        try:
            results[name] = evaluate(policy, env, seed=seed, **options)
        except KeyboardInterrupt as stop:
            if isinstance(stop, Interrupted):
                results[name] = stop.result
            raise Interrupted(_rank(results, interval, finished=False)) from None
    return _rank(results, interval, finished=True)


def _common_gamma(policies: Mapping[str, Any], gamma: float | None) -> float | None:
    own = {name: g for name, policy in policies.items() if (g := model_gamma(policy)) is not None}
    if gamma is None and len(set(own.values())) > 1:
        raise ValueError(f"the models were trained at different gammas, {own}: pass gamma")
    return next(iter(own.values()), None) if gamma is None else gamma


def _rank(results: dict[str, Evaluation], interval: Interval, finished: bool) -> "Comparison":
    notes = [] if finished else ["The comparison was interrupted."]
    if any(MEMORY_NOTE in result.notes for result in results.values()):
        notes.append("A policy has memory, so compare the episode averages instead.")
    if doubtful := [format_label(name) for name, r in results.items() if details(r).doubts]:
        notes.append(f"The start value of {', '.join(doubtful)} is in doubt: see its notes.")
    began = [kernel_of(r.estimator).history.start_states() for r in results.values() if r.n_steps]
    if len({tuple(sorted(map(repr, states))) for states in began}) > 1:
        notes.append(
            "The runs began in different states, and had too few episodes to average that out. "
            "Fix the start state, or add a time limit."
        )
    # A policy that saw no variety in its rewards can still meet what the others saw.
    span = max((details(result).span for result in results.values()), default=0)

    def differences(risk: float) -> dict[tuple[str, str], Estimate]:
        own = replace(interval, confidence=1 - risk / (1 + interval.guaranteed), borrowed_span=span)
        starts = {name: estimate_with(r.estimator, own).start for name, r in results.items()}
        pairs = ((a, b) for a in starts for b in starts if a != b)
        return {(a, b): _difference(starts[a], starts[b], own.guaranteed) for a, b in pairs}

    best, risk = None, 1 - interval.confidence
    if not notes:
        # Each of m policies could be named wrongly, by a one-sided error against a true best.
        strict = differences(risk * (1 if interval.guaranteed else 2) / len(results))
        wins = (a for a in results if all(strict[a, b].low > 0 for b in results if b != a))
        best = next(wins, None)
    return Comparison(results, differences(risk), best, tuple(notes))


def _difference(x: Estimate, y: Estimate, guaranteed: bool) -> Estimate:
    value, low, high = x.value - y.value, x.low - y.high, x.high - y.low
    if not guaranteed:  # Independent errors add in squares, on each side.
        low = value - math.hypot(x.value - x.low, y.high - y.value)
        high = value + math.hypot(x.high - x.value, y.value - y.low)
    return Estimate(value, math.hypot(x.stderr, y.stderr), low, high, min(x.count, y.count))


def verdict(comparison: "Comparison") -> str:
    return f"Best: {'undecided' if comparison.best is None else format_label(comparison.best)}"


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Printable):
    """What `compare` returns.

    Attributes:
        results: Each policy's `Evaluation`, by name.
        best: The policy that beats every other, or None while that is undecided. A policy that is
            not the one best is named with a chance of at most 1 − confidence.
        notes: Why the start values cannot be ranked; empty if they can.
    """

    _results: dict[str, Evaluation]
    _differences: dict[tuple[str, str], Estimate]
    best: str | None
    notes: tuple[str, ...]

    @property
    def results(self) -> Mapping[str, Evaluation]:
        return MappingProxyType(self._results)

    def difference(self, a: str, b: str) -> Estimate:
        """The start value of ``a`` minus that of ``b``. Its interval is for this pair alone."""
        if a == b or not {a, b} <= self._results.keys():
            raise ValueError(f"a and b must be two of {list(self._results)}, got {a!r} and {b!r}")
        return self._differences[a, b]

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON data, with None for NaN."""
        return {
            "best": self.best,
            "results": {name: result.to_dict() for name, result in self._results.items()},
            "differences": [
                {"a": a, "b": b, **self.difference(a, b).to_dict()}
                for a, b in combinations(self._results, 2)
            ],
            "notes": list(self.notes),
        }

    def _page(self) -> Page:
        results = {format_label(name): result for name, result in self._results.items()}
        above = [verdict(self)]
        for result in list(results.values())[:1]:
            above.append(f"gamma {result.gamma}, {result.confidence * 100:g}% intervals")
            if len(details(result).start_states) == 1 and not self.notes:
                above[-1] += f", from state {format_state(details(result).start_states[0])}"
        table = [["policy", "start value", "episode return", "steps"]]
        for name, r in results.items():
            table.append([name, str(r.start), str(r.episode_return), f"{r.n_steps:,}"])
        differences = [
            f"{format_label(a)} minus {format_label(b)}: {self.difference(a, b)}"
            for a, b in combinations(self._results, 2)
        ]
        own_notes = [f"{name}: {note}" for name, r in results.items() for note in r.notes]
        return Page(above, table, differences, [*self.notes, *own_notes])
