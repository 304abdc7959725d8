"""Which policy is best, and how sure that is."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from itertools import combinations
from types import MappingProxyType
from typing import Any

from gym_loop._checks import as_seeds
from gym_loop._estimators.choice import Choice
from gym_loop._evaluation.evaluate import evaluate
from gym_loop._evaluation.evaluation import Evaluation, Interrupted
from gym_loop._evaluation.rollout import MEMORY_NOTE
from gym_loop._inference.intervals import Request
from gym_loop._policies.choice import model_gamma
from gym_loop._results import Estimate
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
    choice = Choice.parse(
        options.get("estimator", "loop"), options.get("gamma"), options.get("states")
    )
    choice.refuse_instance("compare")
    options |= {"gamma": _common_gamma(policies, choice.gamma), "states": choice.states}
    request = Request.parse(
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
            raise Interrupted(Comparison(results, request, finished=False)) from None
    return Comparison(results, request, finished=True)


def _common_gamma(policies: Mapping[str, Any], gamma: float | None) -> float | None:
    own = {name: g for name, policy in policies.items() if (g := model_gamma(policy)) is not None}
    if gamma is None and len(set(own.values())) > 1:
        raise ValueError(f"the models were trained at different gammas, {own}: pass gamma")
    return next(iter(own.values()), None) if gamma is None else gamma


class Comparison(Printable):
    """What `compare` returns.

    Attributes:
        results: Each policy's `Evaluation`, by name.
        notes: Why the start values cannot be ranked; empty if they can.
    """

    def __init__(self, results: dict[str, Evaluation], request: Request, finished: bool) -> None:
        self._results = results
        # A policy that saw no variety in its rewards can still meet what the others saw.
        span = max((result._span for result in results.values()), default=0)
        self._request = replace(request, borrowed_span=span)
        self._starts: dict[tuple[str, float], Estimate] = {}
        notes = [] if finished else ["The comparison was interrupted."]
        if any(MEMORY_NOTE in result.notes for result in results.values()):
            notes.append("A policy has memory, so compare the episode averages instead.")
        starts = [r.estimator._history.start_states() for r in results.values() if r.n_steps]
        if len({tuple(sorted(map(repr, states))) for states in starts}) > 1:
            notes.append(
                "The runs began in different states, and had too few episodes to average that out. "
                "Fix the start state, or add a time limit."
            )
        self.notes = tuple(notes)

    @property
    def results(self) -> Mapping[str, Evaluation]:
        return MappingProxyType(self._results)

    def difference(self, a: str, b: str) -> Estimate:
        """The start value of ``a`` minus that of ``b``. Its interval is for this pair alone."""
        if a == b or not {a, b} <= self._results.keys():
            raise ValueError(f"a and b must be two of {list(self._results)}, got {a!r} and {b!r}")
        return self._difference(a, b, 1 - self._request.confidence)

    @cached_property
    def best(self) -> str | None:
        """The policy that beats every other, or None while that is undecided.

        A policy that is not the one best is named with a chance of at most 1 − confidence.
        """
        if self.notes:
            return None
        # Each of m policies could be named wrongly, by a one-sided error against a true best.
        sides = 1 if self._request.guaranteed else 2
        risk = (1 - self._request.confidence) * sides / len(self._results)
        leader = max(self._results, key=lambda name: self._results[name].start.value)
        rivals = self._results.keys() - {leader}
        return leader if all(self._difference(leader, b, risk).low > 0 for b in rivals) else None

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

    def _start(self, name: str, risk: float) -> Estimate:
        if (name, risk) not in self._starts:
            request = replace(self._request, confidence=1 - risk)
            self._starts[name, risk] = self._results[name].estimator._estimate(request).start
        return self._starts[name, risk]

    def _difference(self, a: str, b: str, risk: float) -> Estimate:
        guaranteed = self._request.guaranteed
        x, y = (self._start(name, risk / 2 if guaranteed else risk) for name in (a, b))
        value, half = x.value - y.value, math.hypot(x.half_width, y.half_width)
        low, high = (x.low - y.high, x.high - y.low) if guaranteed else (value - half, value + half)
        return Estimate(value, math.hypot(x.stderr, y.stderr), low, high, min(x.count, y.count))

    def _verdict(self) -> str:
        return f"Best: {'undecided' if self.best is None else format_label(self.best)}"

    def _page(self) -> Page:
        results = {format_label(name): result for name, result in self._results.items()}
        above = [self._verdict()]
        for result in list(results.values())[:1]:
            above.append(f"gamma {result.gamma}, {result.confidence * 100:g}% intervals")
            if len(result._start_states) == 1 and not self.notes:
                above[-1] += f", from state {format_state(result._start_states[0])}"
        table = [["policy", "start value", "episode return", "steps"]]
        for name, r in results.items():
            table.append([name, str(r.start), str(r.episode_return), f"{r.n_steps:,}"])
        differences = [
            f"{format_label(a)} minus {format_label(b)}: {self.difference(a, b)}"
            for a, b in combinations(self._results, 2)
        ]
        own_notes = [f"{name}: {note}" for name, r in results.items() for note in r.notes]
        return Page(above, table, differences, [*self.notes, *own_notes])
