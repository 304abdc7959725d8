"""What `compare` returns."""

import json
import textwrap
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations
from types import MappingProxyType
from typing import Any

import numpy as np

from gym_loop._base.notes import Note, has_code, notes_as_json
from gym_loop._base.text import Page, Printable, format_label, plural, some
from gym_loop._evaluate.evaluation import Evaluation
from gym_loop._evaluate.metrics import METRICS, VALUE, Metric
from gym_loop._intervals.results import Estimate


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Comparison(Printable):
    """What `compare` returns.

    Attributes:
        by: The metric that is compared.
        best: The policy that beats every other, or is within ``tolerance`` of the best; None while
            that is undecided. A wrong one is named with a probability of at most 1 − confidence.
        contenders: The names that could still be the best, the leader first. With ``tolerance``,
            those that could be better than the leader by that much.
        notes: Why there is no ``best``, and what else a reader must know.
    """

    by: str
    best: Any
    contenders: tuple[Any, ...]
    notes: tuple[Note, ...]
    _results: dict[Any, Any]
    _estimates: dict[Any, Estimate]
    _differences: dict[tuple[Any, Any], Estimate]
    _order: tuple[Any, ...]  # The leader first.
    _method: str  # "paired", "pooled" or neither.
    _tolerance: float | None

    @property
    def _metric(self) -> Metric:
        return METRICS[self.by]

    @property
    def n_steps(self) -> int:
        """The environment steps that it took in all."""
        return sum(run.n_steps for own in self._results.values() for run in runs_of(own))

    @property
    def results(self) -> Mapping[Any, Any]:
        """Each policy's `Evaluation` by name, and for `Seeds` a tuple of them."""
        return MappingProxyType(self._results)

    @property
    def estimates(self) -> Mapping[Any, Estimate]:
        """Each policy's estimate by name. For `Seeds` it is the mean over its models.

        The leader's interval allows for its having been picked.
        """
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
        return {
            "best": None if self.best is None else keys[self.best],
            "results": results,
            "differences": [
                {"a": keys[a], "b": keys[b], **self.difference(a, b).to_dict()}
                for a, b in combinations(self._results, 2)
            ],
            **notes_as_json(self.notes),
            "contenders": [keys[name] for name in self.contenders],
            "estimates": {keys[name]: self._estimates[name].to_dict() for name in self._order},
            "n_steps": self.n_steps,
            "by": self.by,
            "paired": self._method == "paired",
        }

    def _page(self) -> Page:
        table, labelled = [["policy", self._metric.title, "behind the leader", "steps"]], []
        for name in self._order:
            label, runs = format_label(name), runs_of(self._results[name])
            behind = "" if name is self._order[0] else str(self.difference(self._order[0], name))
            n_steps = sum(run.n_steps for run in runs)
            table.append([label, str(self._estimates[name]), behind, f"{n_steps:,}"])
            for i, run in enumerate(runs, 1):
                labelled.append((f"{label}, seed {i}" if len(runs) > 1 else label, run))
                if len(runs) > 1:
                    table.append(
                        [labelled[-1][0], str(self._metric.read(run)), "", f"{run.n_steps:,}"]
                    )
        above = [verdict(self), *(self._setting(run) for _, run in labelled[:1])]
        below = []
        if self.best is None and 1 < len(self.contenders) < len(self._order):
            below = textwrap.wrap(
                f"Contenders: {', '.join(map(format_label, self.contenders))}", 88
            )
        return Page(above, table, below, [*self.notes, *_run_notes(labelled, self._unshown())])

    def _unshown(self) -> set[str]:
        """The codes of the runs' notes that speak of nothing on this page, or are quoted on it."""
        codes = {"no_states", "unresolved", "unvisited"}
        if self._tolerance is not None:  # A race allows for that, or says that it cannot.
            codes.add("few_starts")
        if not self._metric.of_episodes:
            codes |= {"episodes_left_out", "long_episode"}
        if not (self._metric.of_states and any(np.isnan(x.low) for x in self._estimates.values())):
            codes.add("constant_rewards")
        runs = [run for own in self._results.values() for run in runs_of(own)]
        return codes | {x.code for run in runs for x in run.notes if x in " ".join(self.notes)}

    def _setting(self, run: Evaluation) -> str:
        facts = [f"gamma {run.gamma}", f"{run.confidence * 100:g}% intervals"]
        if len(run._start_states) == 1 and not has_code(self.notes, "different_starts"):
            facts.append(f"from state {run._names(run._start_states[0])}")
        if self._method:
            facts.append({"paired": "paired episodes", "pooled": "pooled steps"}[self._method])
        facts.append(f"{plural(self.n_steps, 'step')} in all")
        return ", ".join(facts)


def _run_notes(labelled: list[tuple[str, Evaluation]], unshown: set[str]) -> list[str]:
    """Each kind is said once, in the words of the first run that has it."""
    labels: dict[str, list[str]] = {}
    first: dict[str, Note] = {}
    for label, run in labelled:
        for code, note in {note.code: note for note in run.notes}.items():
            if code in unshown:
                continue
            labels.setdefault(code, []).append(label)
            first.setdefault(code, note)
    lines = []
    for code, note in first.items():
        if all(note in run.notes for _, run in labelled):
            lines.append(str(note))
        else:
            label, *others = labels[code]
            also = f" The same kind of note applies to {some(others, str)}." if others else ""
            lines.append(f"{label}: {note}{also}")
    return lines


def runs_of(result: Any) -> tuple[Evaluation, ...]:
    return (result,) if isinstance(result, Evaluation) else result


def verdict(comparison: Comparison) -> str:
    best = "undecided" if comparison.best is None else format_label(comparison.best)
    if comparison.best is not None and comparison._tolerance is not None:
        best += f", to within {comparison._tolerance:g}"
    by = "" if comparison._metric is VALUE else f" by {comparison._metric.title}"
    return f"Best{by}: {best}"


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
