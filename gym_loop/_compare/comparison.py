"""What `compare` returns."""

import json
import math
import textwrap
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import asdict, dataclass
from types import MappingProxyType
from typing import Any

import numpy as np

from gym_loop._base.notes import Note
from gym_loop._base.text import Page, Printable, encodable, format_label, plural, some
from gym_loop._evaluate.evaluation import Evaluation, could_have_missed
from gym_loop._evaluate.metrics import VALUE, Metric
from gym_loop._intervals.plain import fields_as_json
from gym_loop._intervals.results import Estimate, with_bounds

_NO_DISTANCE = Estimate(0.0, 0.0, 0.0, 0.0, 0)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Comparison(Printable):
    """What `compare` returns.

    Attributes:
        by: The metric that is compared.
        best: The policy that beats every other, or is within ``tolerance`` of the best; None while
            that is undecided. A wrong one is named with a probability of at most 1 − confidence.
        contenders: The names that could still be the best, the leader first. While ``best`` is
            None, they are all that the intervals do not show to be worse than the leader.
        unseen_share: What could have been missed: an outcome beyond all that were seen, in up to
            this share of a policy's episodes. It is 0 if the outcomes' range is known.
        notes: Why there is no ``best``, and what else a reader must know.
    """

    by: str
    best: Any
    contenders: tuple[Any, ...]
    unseen_share: float
    notes: tuple[Note, ...]
    _metric: Metric
    _results: dict[Any, Any]
    _estimates: dict[Any, Estimate]
    _averages: dict[str, dict[Any, Estimate]]  # By metric, those of the episodes, beside ``by``.
    _untried: tuple[Any, ...]  # Those that are behind, but had too few episodes to be put out.
    _behind: dict[Any, Estimate]  # The leader minus each of the others.
    _difference: Callable[[Any, Any], Estimate]
    _order: tuple[Any, ...]  # The leader first.
    _method: str  # "paired", "pooled" or neither.
    _tolerance: float | None
    _starts_differ: bool

    @property
    def n_steps(self) -> int:
        """The environment steps that it took in all."""
        return sum(run.n_steps for result in self._results.values() for run in runs_of(result))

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

    def difference(self, a: Hashable, b: Hashable) -> Estimate:
        """The estimate of ``a`` minus that of ``b``. Its interval is for this pair alone.

        Args:
            a: The name of one policy.
            b: The name of another.
        """
        if len({a, b} & self._results.keys()) < 2:
            raise ValueError(f"a and b must be two of {list(self._results)}, got {a!r} and {b!r}")
        return self._difference(a, b)

    def columns(self) -> dict[str, list[Any]]:
        """A row for each policy, the leader first, for ``pandas.DataFrame(result.columns())``.

        Returns:
            ``policy``; its estimate by ``by``, as ``value``, ``stderr``, ``low``, ``high`` and
            ``count``; its distance ``behind`` the leader; whether it is a ``contender``; its
            ``n_steps``; and ``seeds``, which has the estimate of each of its models. Then come the
            other averages over episodes that the runs have, your own metrics among them. Each of
            those, and ``behind``, has its bounds under ``_low`` and ``_high``.
        """
        rows = []
        for name in self._order:
            runs = runs_of(self._results[name])
            rows.append(
                {
                    "policy": name,
                    **asdict(self._estimates[name]),
                    **with_bounds({"behind": self._behind.get(name, _NO_DISTANCE)}),
                    "contender": name in self.contenders,
                    "n_steps": sum(run.n_steps for run in runs),
                    "seeds": [self._metric.read(run).value for run in runs],
                    **with_bounds(
                        {metric: by_name[name] for metric, by_name in self._averages.items()}
                    ),
                }
            )
        return {key: [row[key] for row in rows] for key in (rows[0] if rows else ())}

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON data, with None for NaN, and text for a name that JSON has no key for."""
        keys = _json_keys(self._results)
        results = {keys[name]: result for name, result in self._results.items()}
        for name, result in self._results.items():
            if isinstance(result, tuple):
                results[keys[name]] = {**self._estimates[name].to_dict(), "seeds": result}
        return fields_as_json(
            self,
            best=None if self.best is None else keys[self.best],
            contenders=[keys[name] for name in self.contenders],
            results=results,
            estimates={keys[name]: self._estimates[name] for name in self._order},
            differences=[
                {"a": keys[self._order[0]], "b": keys[name], **behind.to_dict()}
                for name, behind in self._behind.items()
            ],
            n_steps=self.n_steps,
            paired=self._method == "paired",
        )

    def _page(self) -> Page:
        """The verdict, a row for each policy and each seed, and the notes of all runs."""
        asked = {x for entry in self._results.values() for x in runs_of(entry)[0]._metric_names}
        shown = {metric: entry for metric, entry in self._averages.items() if metric in asked}
        titles = ["policy", self._metric.title, "behind the leader", *map(format_label, shown)]
        table, labelled, labels = [[*titles, "steps"]], [], labels_of(self._results)
        for name in self._order:
            label, runs = labels[name], runs_of(self._results[name])
            estimates = [self._estimates[name], self._behind.get(name, "")]
            estimates += [entry[name] for entry in shown.values()]
            table.append([label, *map(str, estimates), f"{sum(x.n_steps for x in runs):,}"])
            for i, run in enumerate(runs, 1):
                labelled.append((f"{label}, seed {i}" if len(runs) > 1 else label, run))
                if len(runs) > 1:
                    estimates = [self._metric.read(run), "", *[run.metrics[x] for x in shown]]
                    table.append([labelled[-1][0], *map(str, estimates), f"{run.n_steps:,}"])
        above = [verdict(self, labels), *(self._setting(run) for _, run in labelled[:1])]
        below = []
        if self.best is None and 1 < len(self.contenders) < len(self._order):
            below = textwrap.wrap(
                f"Contenders: {', '.join(labels[x] for x in self.contenders)}", 88
            )
        elif self.best is not None and self.unseen_share:
            below = textwrap.wrap(
                could_have_missed(self.unseen_share, [run for _, run in labelled]), 88
            )
        if self._untried:
            names = some([labels[name] for name in self._untried], str)
            text = f"Behind, but with too few episodes to rule out a rare jackpot: {names}"
            below += textwrap.wrap(text, 88)
        return Page(above, table, below, [*self.notes, *_run_notes(labelled, self._unshown())])

    def _unshown(self) -> set[str]:
        """The codes of the runs' notes that speak of nothing on this page, or are quoted on it."""
        codes = {"no_states", "unresolved", "unvisited"}
        if not self._metric.of_states:
            codes.add("no_episodes")
        if not self._metric.of_episodes:
            codes |= {"episodes_left_out", "long_episode"}
        if not (self._metric.of_states and any(np.isnan(x.low) for x in self._estimates.values())):
            codes.add("constant_rewards")
        runs = [run for result in self._results.values() for run in runs_of(result)]
        said = " ".join(self.notes)
        return codes | {note.code for run in runs for note in run.notes if note in said}

    def _setting(self, run: Evaluation) -> str:
        facts = [f"gamma {run.gamma}", f"{run.confidence * 100:g}% intervals"]
        if len(run._start_states) == 1 and not self._starts_differ:
            facts.append(f"from state {run._names(run._start_states[0])}")
        if self._method:
            facts.append({"paired": "paired episodes", "pooled": "pooled steps"}[self._method])
        facts.append(f"{plural(self.n_steps, 'step')} in all")
        return ", ".join(facts)


def _run_notes(labelled: list[tuple[str, Evaluation]], unshown: set[str]) -> list[str]:
    """The notes of the runs. Each kind is said once, in the words of the first run that has it."""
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


def verdict(comparison: Comparison, labels: Mapping[Hashable, str]) -> str:
    """The headline that names the best policy, or says that it is undecided."""
    best = "undecided" if comparison.best is None else labels[comparison.best]
    if comparison.best is not None and comparison._tolerance is not None:
        best += f", to within {comparison._tolerance:g}"
    by = "" if comparison.by == VALUE.name else f" by {comparison._metric.title}"
    return f"Best{by}: {best}"


def labels_of(names: Iterable[Hashable]) -> dict[Any, str]:
    return told_apart({name: format_label(name) for name in names})


def told_apart(labels: dict[Hashable, str]) -> dict[Any, str]:
    """The labels, where those that would look alike get their place in the order given.

    >>> told_apart({1: "1", "1": "1", 2: "2"})
    {1: '1 (#1)', '1': '1 (#2)', 2: '2'}
    """
    uses = Counter(label.strip() for label in labels.values())
    if len(uses) == len(labels):
        return labels
    return told_apart(
        {
            name: label if uses[label.strip()] == 1 else f"{label} (#{place})"
            for place, (name, label) in enumerate(labels.items(), 1)
        }
    )


def _json_keys(names: Iterable[Hashable]) -> dict[Any, Any]:
    """A key for each name. A number stays one, unless JSON would spell another name alike."""
    plain = {name: name.item() if isinstance(name, np.generic) else name for name in names}
    numbers = {
        name: key
        for name, key in plain.items()
        if isinstance(key, int) or (isinstance(key, float) and math.isfinite(key))
    }
    spelt = {
        name: json.dumps(key) if name in numbers else encodable(str(key), "utf-8")
        for name, key in plain.items()
    }
    return {
        name: numbers.get(name, key) if key == spelt[name] else key
        for name, key in told_apart(spelt).items()
    }
