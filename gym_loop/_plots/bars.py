"""Values as points with error bars."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from gym_loop._base.text import format_label
from gym_loop._intervals.results import StateValues
from gym_loop._plots import BLUE, ORANGE, PLAIN, RED, points, shortened
from gym_loop._steps.states import Names

MOST_NAMED = 30
_MOST_DRAWN = 2000
_MARKERS = {"exact": ("_", "black"), "critic": ("x", ORANGE)}


def name_of(state: Any, names: Names) -> str:
    """With no quotes round a word, where a table would have them."""
    is_word = isinstance(state, str) and state not in names.labels
    return shortened(format_label(state) if is_word else names(state))


def lies_down(result: StateValues, names: Names) -> bool:
    """Whether the names are too long to stand side by side."""
    states = result._states
    lengths = [len(name_of(state, names)) + 2 for state in states[:MOST_NAMED]]
    return len(states) <= MOST_NAMED and max(lengths, default=0) * len(states) > 64


def draw_bars(
    ax: Axes, result: StateValues, names: Names, others: Mapping[str, Mapping[Any, Any]]
) -> None:
    estimates, few, flat = result._estimates, len(result) <= MOST_NAMED, lies_down(result, names)
    shown = np.arange(len(result))
    if not few:
        known = np.flatnonzero(~np.isnan(estimates.value))
        shown = known[np.argsort(-estimates.count[known], kind="stable")[:_MOST_DRAWN]]
        shown = shown[np.argsort(estimates.value[shown])]
    states, places = [result._states[position] for position in shown], np.arange(len(shown))
    values, low, high = estimates.value[shown], estimates.low[shown], estimates.high[shown]

    def dots(
        numbers: Any, marker: str, colour: str, size: float, label: str, at: Any = places
    ) -> None:
        marker = "|" if flat and marker == "_" else marker
        ax.plot(
            *(numbers, at) if flat else (at, numbers), marker, color=colour, ms=size, label=label
        )

    label = "" if result._exact else f"{result.confidence * 100:g}% interval"
    style = {"alpha": 0.6 if few else 0.25, "linewidth": 2 if few else 1, "label": label}
    (ax.hlines if flat else ax.vlines)(places, low, high, BLUE, **style)  # type: ignore[arg-type]
    dots(values, "o", BLUE, 5 if few else 1.5, "estimate")
    for name, other in others.items():
        numbers = [float(other.get(state, np.nan)) for state in states]
        dots(numbers, *_MARKERS[name], 10 if few else 2, name)
    drawn = np.concatenate([line.get_ydata() for line in ax.lines[-len(others) - 1 :]])
    if plain := [i for i, state in enumerate(states) if state in result._monte_carlo]:
        dots(values[plain], "o", RED, 5 if few else 2.5, "Monte Carlo", plain)

    across, along = (ax.yaxis, ax.xaxis) if flat else (ax.xaxis, ax.yaxis)
    along.set_label_text("value")
    along.grid(alpha=0.3)
    if few:
        size = min(10, 0.85 * points(ax)[1] / len(states)) if flat else 10
        across.set_ticks(places, [name_of(state, names) for state in states], size=size, **PLAIN)
        ax.set(**{"ylim": (len(states) - 0.5, -0.5)} if flat else {"xlabel": "state"})
    else:
        share = "" if len(shown) == len(result) else f"{len(shown):,} of "
        ax.set_xlabel(f"{share}{len(result):,} states, in order of estimated value")
    if not few and len(shown) and np.ptp(values):
        # The wide intervals of rare states must not flatten the rest.
        least, greatest, (bottom, top) = np.nanmin(drawn), np.nanmax(drawn), ax.get_ylim()
        margin = (greatest - least) / 2
        ax.set_ylim(max(bottom, least - margin), min(top, greatest + margin))
        for i, word, side, shift in (
            (0, "worst", "left", (10, -4)),
            (-1, "best", "right", (-10, 2)),
        ):
            text, at = f"{word}: {name_of(states[i], names)}", (places[i], values[i])
            ax.annotate(text, at, shift, textcoords="offset points", ha=side, size=9, **PLAIN)
    ax.legend(loc="best" if few else "lower right")
