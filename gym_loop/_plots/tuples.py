"""States that are three small integers, as heat maps with a panel for each value of the third."""

import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import Normalize

from gym_loop._base.checks import Array
from gym_loop._intervals.results import StateValues
from gym_loop._plots import MONTE_CARLO, RED, label_axes

_MOST_CELLS, _MOST_PANELS, _PER_LINE = 100, 8, 4


def coordinates(result: StateValues) -> Array | None:
    """A row, a column and a panel for each state, if they fill a good part of such a grid."""
    states: tuple[Any, ...] = result._states
    if not all(type(s) is tuple and all(type(x) is int for x in s) for s in states):
        return None
    if set(map(len, states)) not in ({2}, {3}) or max(abs(x) for s in states for x in s) > 10**6:
        return None
    table = np.array([(*state, 0)[:3] for state in states])
    sides, n_panels = np.ptp(table[:, :2], axis=0) + 1, len(set(table[:, 2]))
    fits = sides.min() > 1 and sides.max() <= _MOST_CELLS and n_panels <= _MOST_PANELS
    return table if fits and 10 * len(states) >= sides.prod() * n_panels else None


def layout(table: Array) -> tuple[int, int]:
    n_panels = len(set(table[:, 2]))
    return math.ceil(n_panels / _PER_LINE), min(n_panels, _PER_LINE)


def draw_tuples(ax: Axes, result: StateValues, table: Array, blackjack: bool, title: str) -> None:
    """Draw a heat map for each value of the states' third entry. ``ax`` becomes the first panel."""
    figure, parts = ax.figure, np.unique(table[:, 2]).tolist()
    values, least, greatest = result._estimates.value, table.min(axis=0), table.max(axis=0)
    low, high = np.nanmin(values, initial=np.inf), np.nanmax(values, initial=-np.inf)
    reach, signed = max(-low, high), low < 0 < high
    scale = Normalize(-reach, reach) if signed else Normalize(min(low, high), max(low, high))
    panels, place = [ax], ax.get_subplotspec()
    if len(parts) > 1 and place is not None:
        grid = place.subgridspec(*layout(table))
        ax.set_subplotspec(grid[0])
        panels += [figure.add_subplot(grid[i], sharex=ax, sharey=ax) for i in range(1, len(parts))]
    extent = (least[1] - 0.5, greatest[1] + 0.5, least[0] - 0.5, greatest[0] + 0.5)
    plain = np.array([state in result._monte_carlo for state in result._states])
    n_columns, is_alone = layout(table)[1], len(figure.axes) == len(panels)
    ax.locator_params(integer=True)  # The panels share its axes.
    for i, (panel, part) in enumerate(zip(panels, parts, strict=True)):
        inside, cells = table[:, 2] == part, np.full(greatest[:2] - least[:2] + 1, np.nan)
        cells[tuple((table[inside, :2] - least[:2]).T)] = values[inside]
        colours = "RdBu" if signed else "viridis"
        image = panel.imshow(cells, colours, scale, origin="lower", extent=extent, aspect="auto")
        panel.set_facecolor("0.75")
        if (inside & plain).any():
            rows, columns = table[inside & plain, :2].T
            panel.plot(columns, rows, "x", color=RED, label=MONTE_CARLO)
            panel.legend(loc="upper center", bbox_to_anchor=(0.5, -0.15), frameon=False)
        labels = {"xlabel": "state[1]", "ylabel": "state[0]", "title": f"state[2] = {part}"}
        if blackjack:  # As Sutton and Barto draw it, with the greatest sum at the top.
            ace = ("No usable ace", "Usable ace")[part]
            labels = {"xlabel": "dealer showing", "ylabel": "player sum", "title": ace}
            panel.set_xticks(range(1, 11), ["A", *map(str, range(2, 11))])
        else:
            panel.set_ylim(extent[3], extent[2])
        if i % n_columns:
            del labels["ylabel"]
            panel.tick_params(labelleft=False)
        label_axes(panel, **labels)
    figure.colorbar(image, ax=panels, label="value (grey: no estimate)")
    if is_alone and not figure.get_suptitle():
        figure.suptitle(title)
