"""What `compare` returns."""

import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations
from types import MappingProxyType
from typing import Any

import numpy as np

from gym_loop._evaluation import Evaluation
from gym_loop._notes import Note, has_code, notes_as_json
from gym_loop._results import Estimate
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
        by: The metric that is compared.
        best: The policy that beats every other, or None while that is undecided. A policy that is
            not the one best is named with a probability of at most 1 − confidence.
        notes: Why there is no ``best``, and what else a reader must know.
    """

    _results: dict[Any, Any]
    _estimates: dict[Any, Estimate]
    _differences: dict[tuple[Any, Any], Estimate]
    _paired: bool
    by: str
    best: Any
    notes: tuple[Note, ...]

    @property
    def results(self) -> Mapping[Any, Any]:
        """Each policy's `Evaluation` by name, and for `Seeds` a tuple of them."""
        return MappingProxyType(self._results)

    @property
    def estimates(self) -> Mapping[Any, Estimate]:
        """Each policy's estimate by name. For `Seeds` it is the mean over its models."""
        return MappingProxyType(self._estimates)

    def difference(self, a: Any, b: Any) -> Estimate:
        """The estimate of ``a`` minus that of ``b``. Its interval is for this pair alone."""
        if (a, b) not in self._differences:
            raise ValueError(f"a and b must be two of {list(self._results)}, got {a!r} and {b!r}")
        return self._differences[a, b]

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON data, with None for NaN, and text for a name that JSON has no key for."""
        keys, results = _json_keys(self._results), {}
        for name, own in self._results.items():
            if isinstance(own, Evaluation):
                results[keys[name]] = own.to_dict()
            else:
                seeds = [run.to_dict() for run in own]
                results[keys[name]] = {**self._estimates[name].to_dict(), "seeds": seeds}
        data = {
            "best": None if self.best is None else keys[self.best],
            "results": results,
            "differences": [
                {"a": keys[a], "b": keys[b], **self.difference(a, b).to_dict()}
                for a, b in combinations(self._results, 2)
            ],
            **notes_as_json(self.notes),
        }
        return data if self.by == "value" else {**data, "by": self.by, "paired": self._paired}

    def _page(self) -> Page:
        also = "value" if self.by == "episode_return" else "episode_return"
        table, labelled = [["policy", TITLES[self.by], TITLES[also], "steps"]], []
        for name, own in self._results.items():
            label = format_label(name)
            if isinstance(own, Evaluation):
                lines = [(label, own)]
            else:
                lines = [(f"{label}, seed {i}", run) for i, run in enumerate(own, 1)]
                mean = sum(run._metric(also).value for run in own) / len(own)
                cells = str(self._estimates[name]), format_number(mean, abs(mean) / 10)
                table.append([label, *cells, f"{sum(run.n_steps for run in own):,}"])
            for line, run in lines:
                cells = str(run._metric(self.by)), str(run._metric(also))
                table.append([line, *cells, f"{run.n_steps:,}"])
            labelled += lines
        differences = [
            f"{format_label(a)} minus {format_label(b)}: {self.difference(a, b)}"
            for a, b in combinations(self._results, 2)
        ]
        above = [verdict(self), *(self._setting(run) for _, run in labelled[:1])]
        return Page(above, table, differences, [*self.notes, *_run_notes(labelled)])

    def _setting(self, run: Evaluation) -> str:
        facts = [f"gamma {run.gamma}", f"{run.confidence * 100:g}% intervals"]
        if len(run._start_states) == 1 and not has_code(self.notes, "different_starts"):
            facts.append(f"from state {run._names(run._start_states[0])}")
        if self._paired:
            facts.append("paired episodes")
        return ", ".join(facts)


def _run_notes(labelled: list[tuple[str, Evaluation]]) -> list[str]:
    """A note that every run has is said once."""
    uses = Counter(note for _, run in labelled for note in run.notes)
    shared = [note for note, n in uses.items() if n == len(labelled)]
    own = [
        f"{label}: {note}" for label, run in labelled for note in run.notes if note not in shared
    ]
    return [*own, *shared]


def runs_of(result: Any) -> tuple[Evaluation, ...]:
    return (result,) if isinstance(result, Evaluation) else result


def verdict(comparison: Comparison) -> str:
    best = "undecided" if comparison.best is None else format_label(comparison.best)
    return f"Best{'' if comparison.by == 'value' else f' by {TITLES[comparison.by]}'}: {best}"


def _json_keys(names: Any) -> dict[Any, Any]:
    """A key for each name. Those that JSON would spell alike are told apart by their ``repr``."""
    keys = {}
    for name in names:
        key = name.item() if isinstance(name, np.generic) else name
        keys[name] = key if key is None or isinstance(key, str | int | float) else str(key)
    spelt = {name: key if isinstance(key, str) else json.dumps(key) for name, key in keys.items()}
    uses = Counter(spelt.values())
    return {
        name: key if uses[spelt[name]] == 1 else f"{name!r} ({position})"
        for position, (name, key) in enumerate(keys.items(), 1)
    }
