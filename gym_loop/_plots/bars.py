"""Values as points with error bars."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from gym_loop._base.text import format_label
from gym_loop._intervals.results import StateValues
from gym_loop._plots import (
    BLUE,
    MONTE_CARLO,
    ORANGE,
    PLAIN,
    RED,
    label_axes,
    shortened,
    to_the_edge,
)
from gym_loop._steps.states import State, StateNames

MOST_NAMED = 30
_MOST_DRAWN = 2000
_LONGEST_LINE = 64  # In characters, of names side by side.
_MARKERS = {"exact": ("_", "black"), "critic": ("x", ORANGE)}


def draw_bars(
    ax: Axes, result: StateValues, names: StateNames, others: Mapping[str, Mapping[Any, Any]]
) -> None:
    """Draw each state's value with its interval.

    A few states are each named. Many stand in order of value, and only the ends are named.
    """
    estimates, shown, size = result._estimates, np.arange(len(result)), 5.0
    label_axes(ax, xlabel="state", ylabel="value")
    if many := len(result) > MOST_NAMED:
        known = np.flatnonzero(~np.isnan(estimates.value))
        shown = known[np.argsort(-estimates.count[known], kind="stable")[:_MOST_DRAWN]]
        shown, size = shown[np.argsort(estimates.value[shown])], 2.0
        label_axes(
            ax, xlabel=f"{len(shown):,} of {len(result):,} states, in order of estimated value"
        )
    states, places = [result._states[position] for position in shown], np.arange(len(shown))
    values, low, high = estimates.value[shown], estimates.low[shown], estimates.high[shown]

    ax.plot(places, values, "o", color=BLUE, ms=size, label="estimate")
    for name, other in others.items():
        numbers, (marker, colour) = [float(other.get(x, np.nan)) for x in states], _MARKERS[name]
        ax.plot(places, numbers, marker, color=colour, ms=2 * size, label=name)
    if plain := [i for i, state in enumerate(states) if state in result._monte_carlo]:
        ax.plot(plain, values[plain], "o", color=RED, ms=size, label=MONTE_CARLO)
    if many and len(set(values)) > 1:
        # The wide intervals of rare states must not flatten the rest.
        ax.margins(y=0.25)
        ax.set_ylim(ax.get_ylim())
    label = "" if result._exact else f"{result.confidence * 100:g}% interval"
    low, high = to_the_edge(ax, places, low, high)
    ax.vlines(places, low, high, BLUE, alpha=size / 8, linewidth=size / 2.5, label=label)

    ticks = [*places[:1], *places[-1:]] if many else list(places)
    texts = [_name_of(states[tick], names) for tick in ticks]
    crowded = any((len(text) + 2) * len(texts) > _LONGEST_LINE for text in texts)
    ax.set_xticks(ticks, texts, rotation=90 if crowded else 0, **PLAIN)
    ax.grid(axis="y", alpha=0.3)
    ax.legend(loc="lower right" if many else "best")


def _name_of(state: State, names: StateNames) -> str:
    """A state's name for an axis, with no quotes round a word."""
    is_word = isinstance(state, str) and state not in names.labels
    return shortened(format_label(state) if is_word else names(state))
