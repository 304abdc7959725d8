"""The policies of a comparison, in rank."""

import os
from collections.abc import Iterable
from typing import Any

import numpy as np
from matplotlib import font_manager, rcParams
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.markers import CARETLEFTBASE, CARETRIGHTBASE

from gym_loop._base.text import encodable
from gym_loop._compare.comparison import Comparison, labels_of, told_apart, verdict
from gym_loop._plots import BLUE, GREEN, PLAIN, label_axes, points, shortened

_UNTRIED = "too few episodes to rule out"
_CONTEXT = 8  # The characters that are kept before where long names differ.


def draw_ranks(ax: Axes, comparison: Comparison) -> None:
    """Draw a row for each policy, the leader at the top."""
    order, labels = comparison._order, _labels(comparison.results)
    numbers = np.ravel([(x.low, x.value, x.high) for x in comparison.estimates.values()])
    numbers = numbers[np.isfinite(numbers)]
    left, right = numbers.min(initial=np.inf), numbers.max(initial=-np.inf)
    size = min(10, 0.85 * points(ax)[1] / max(len(order), 1))
    for position, name in enumerate(order):
        estimate, colour = comparison.estimates[name], "0.55"
        if len(comparison.contenders) == len(order):
            colour = "0.15"
        elif name in set(comparison.contenders):
            colour = BLUE if comparison.best is None else GREEN
        ax.hlines(position, max(estimate.low, left), min(estimate.high, right), colour, linewidth=2)
        style: dict[str, Any] = {"color": colour, "markersize": 0.6 * size}
        if name in comparison._untried:
            style |= {"markerfacecolor": "white", "label": _UNTRIED}
        ax.plot(estimate.value, position, "o", **style)
        if estimate.low == -np.inf:
            ax.plot(left, position, marker=CARETLEFTBASE, markersize=size, color=colour)
        if estimate.high == np.inf:
            ax.plot(right, position, marker=CARETRIGHTBASE, markersize=size, color=colour)
        if isinstance(seeds := comparison.results[name], tuple):
            values = [comparison._metric.read(run).value for run in seeds]
            ax.plot(values, [position + 0.15] * len(values), "|", color="0.3", label="one seed")
        place = {"xycoords": ("axes fraction", "data"), "va": "center", "size": 0.85 * size}
        ax.annotate(str(estimate), (1.02, position), **place, **PLAIN)  # type: ignore[arg-type]
    marks = {line.get_label(): line for line in ax.lines}
    handles = [marks[label] for label in ("one seed", _UNTRIED) if label in marks]
    if comparison.best is None and 0 < len(comparison.contenders) < len(order):
        handles.append(Line2D([], [], color=BLUE, marker="o", label="could be the best"))
    if handles:
        ax.legend(handles=handles, fontsize="small")
    ax.set_yticks(range(len(order)), [labels[name] for name in order], size=size, **PLAIN)
    ax.set_ylim(len(order) - 0.5, -0.5)
    ax.grid(axis="x", alpha=0.3)
    label_axes(ax, xlabel=comparison._metric.title, title=verdict(comparison, labels))


def _labels(names: Iterable[Any]) -> dict[Any, str]:
    """Short labels that all differ. Where long names differ in the middle, that part is kept."""
    whole = _legible(labels_of(names))
    alike: dict[str, list[Any]] = {}
    for name, label in whole.items():
        alike.setdefault(shortened(label), []).append(name)
    labels = dict(whole)
    for group in alike.values():
        texts = [whole[name] for name in group]
        shared = os.path.commonprefix(texts)  # noqa: RUF071 (these are no paths)
        first = max(len(shared) - _CONTEXT, 0) if len(group) > 1 else 0
        for name, text in zip(group, texts, strict=True):
            labels[name] = shortened(f"…{text[first:]}" if first else text)
    return told_apart(labels)


def _legible(labels: dict[Any, str]) -> dict[Any, str]:
    """The labels, with escapes for the characters that the fonts would all draw as the same box."""
    families = (font_manager.FontProperties(family=[x]) for x in rcParams["font.family"])
    fonts = [font_manager.get_font(font_manager.findfont(family)) for family in families]
    drawn = {chr(code) for font in fonts for code in font.get_charmap()}
    return {
        name: "".join(x if x in drawn else encodable(x, "ascii") for x in label)
        for name, label in labels.items()
    }
