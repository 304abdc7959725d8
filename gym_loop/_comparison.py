"""What `compare` returns."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations
from types import MappingProxyType
from typing import Any

import numpy as np

from gym_loop._measurement import Evaluation
from gym_loop._results import Estimate, details
from gym_loop._text import Page, Printable, format_label, format_number

TITLES = {
    "value": "start value",
    "episode_return": "episode return",
    "discounted_return": "discounted return",
    "success_rate": "success rate",
}


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Printable):
    """What `compare` returns.

    Attributes:
        by: The figure that is compared.
        best: The policy that beats every other, or None while that is undecided. A policy that is
            not the one best is named with a chance of at most 1 − confidence.
        notes: Why the policies cannot be ranked, or hardly; empty if they can.
    """

    _results: dict[Any, Any]
    _estimates: dict[Any, Estimate]
    _differences: dict[tuple[Any, Any], Estimate]
    _paired: bool
    by: str
    best: Any
    notes: tuple[str, ...]

    @property
    def results(self) -> Mapping[Any, Any]:
        """Each policy's `Evaluation` by name, and for `Seeds` a tuple of them."""
        return MappingProxyType(self._results)

    @property
    def estimates(self) -> Mapping[Any, Estimate]:
        """Each policy's figure by name. For `Seeds` it is the mean over its models."""
        return MappingProxyType(self._estimates)

    def difference(self, a: Any, b: Any) -> Estimate:
        """The figure of ``a`` minus that of ``b``. Its interval is for this pair alone."""
        if (a, b) not in self._differences:
            raise ValueError(f"a and b must be two of {list(self._results)}, got {a!r} and {b!r}")
        return self._differences[a, b]

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON data, with None for NaN, and text for a name that JSON has no key for."""
        results = {
            _key(name): own.to_dict()
            if isinstance(own, Evaluation)
            else {**self._estimates[name].to_dict(), "seeds": [one.to_dict() for one in own]}
            for name, own in self._results.items()
        }
        return {
            "best": _key(self.best),
            "results": results,
            "differences": [
                {"a": _key(a), "b": _key(b), **self.difference(a, b).to_dict()}
                for a, b in combinations(self._results, 2)
            ],
            "notes": list(self.notes),
            **({} if self.by == "value" else {"by": self.by, "paired": self._paired}),
        }

    def _page(self) -> Page:
        above, notes = [verdict(self)], list(self.notes)
        also = "value" if self.by == "episode_return" else "episode_return"
        table = [["policy", TITLES[self.by], TITLES[also], "steps"]]
        for name, own in self._results.items():
            label, runs = format_label(name), runs_of(own)
            lines = {f"{label}, seed {i}": run for i, run in enumerate(runs, 1)}
            if isinstance(own, Evaluation):
                lines = {label: own}
            elif runs:
                mean = sum(figure(run, also).value for run in runs) / len(runs)
                steps = f"{sum(run.n_steps for run in runs):,}"
                table.append(
                    [label, str(self._estimates[name]), format_number(mean, abs(mean) / 10), steps]
                )
            for line, run in lines.items():
                table.append(
                    [line, *(str(figure(run, x)) for x in (self.by, also)), f"{run.n_steps:,}"]
                )
                notes += [f"{line}: {note}" for note in run.notes]
                if len(above) == 1:
                    above.append(self._setting(run))
        differences = [
            f"{format_label(a)} minus {format_label(b)}: {self.difference(a, b)}"
            for a, b in combinations(self._results, 2)
        ]
        return Page(above, table, differences, _once(notes, self._results))

    def _setting(self, run: Evaluation) -> str:
        facts, starts = [f"gamma {run.gamma}", f"{run.confidence * 100:g}% intervals"], details(run)
        if len(starts.start_states) == 1 and not self.notes:
            facts.append(f"from state {starts.names(starts.start_states[0])}")
        return ", ".join(facts + ["paired episodes"] * self._paired)


def _once(notes: list[str], results: Mapping[Any, Any]) -> list[str]:
    """A note that every run has is said once."""
    runs = [run for own in results.values() for run in runs_of(own)]
    shared = [note for note in runs[0].notes if all(note in x.notes for x in runs)] if runs else []
    return [note for note in notes if not note.endswith(tuple(shared))] + shared


def runs_of(result: Any) -> tuple[Evaluation, ...]:
    return (result,) if isinstance(result, Evaluation) else result


def figure(run: Evaluation, by: str) -> Estimate:
    found: Estimate = getattr(run, "start" if by == "value" else by)
    return found


def verdict(comparison: Comparison) -> str:
    best = "undecided" if comparison.best is None else format_label(comparison.best)
    return f"Best{'' if comparison.by == 'value' else f' by {TITLES[comparison.by]}'}: {best}"


def _key(name: Any) -> Any:
    name = name.item() if isinstance(name, np.generic) else name
    return name if name is None or isinstance(name, str | int | float) else str(name)
