"""Values as a heat map on the map of FrozenLake or CliffWalking, with the policy's arrows."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch, Rectangle

from gym_loop._base.checks import Array
from gym_loop._base.text import format_number
from gym_loop._intervals.results import StateValues
from gym_loop._plots import ORANGE, PINK, PLAIN, RED, points
from gym_loop._recording.views import EnvView
from gym_loop._steps.states import Names

_STYLES: dict[str, dict[str, Any]] = {
    "hole": {"facecolor": "black"},
    "cliff": {"facecolor": "black"},
    "goal": {"facecolor": PINK},
    "no estimate": {"facecolor": "white", "edgecolor": "0.7", "hatch": "///"},
}
_OUTLINES: dict[str, dict[str, Any]] = {
    "start": {"fill": False, "edgecolor": ORANGE, "linewidth": 2.5},
    "Monte Carlo": {"fill": False, "edgecolor": RED, "linewidth": 2, "linestyle": ":"},
}
_KINDS = {"H": "hole", "C": "cliff", "G": "goal"}
_LAKE_MOVES, _CLIFF_MOVES = "<v>^", "^>v<"
_SHIFTS = {"<": (-1, 0), ">": (1, 0), "^": (0, -1), "v": (0, 1)}
_MOST_COLUMNS_WITH_TEXT = 12


def map_of(view: EnvView) -> Array | None:
    """The letters of the map (Start, Frozen, Hole, Cliff, Goal), or None if there is none."""
    description, cliff = view.get("desc"), view.get("_cliff")
    if cliff is not None:
        letters = np.where(cliff, "C", "F")
        letters[-1, [0, -1]] = "S", "G"
        return letters
    if isinstance(description, np.ndarray) and set(description.astype(str).flat) <= set("SFHG"):
        return description.astype(str)
    return None


def draw_grid(
    ax: Axes,
    result: StateValues,
    letters: Array,
    names: Names,
    others: Mapping[str, Mapping[Any, Any]],
    actions: Mapping[str, Mapping[Any, Any]],
) -> None:
    """``actions`` has, under "policy" and "better action", an action for some states."""
    if strays := [state for state in result if state not in range(letters.size)]:
        raise ValueError(f"the result has the state {names(strays[0])}, which is not on env's map")
    values = result.to_array(letters.size).reshape(letters.shape)
    values[np.isin(letters, list(_KINDS))] = np.nan
    image = ax.imshow(np.ma.masked_invalid(values), cmap="viridis")
    height, width = letters.shape
    ax.figure.colorbar(image, ax=ax, label="value", shrink=min(1, 1.3 * height / width))
    resolution, cell = np.abs(np.nan_to_num(values)).max() / 10, points(ax)[0] / width
    size = min(10, (0.165 if any(actions.values()) else 0.22) * cell)
    kinds, brightness = {"start"}, np.asarray(image.norm(values))
    for state, (row, column) in enumerate(np.ndindex(height, width)):
        letter, value = str(letters[row, column]), float(values[row, column])
        if letter == "S":
            ax.add_patch(_cell(row, column, 1, zorder=3, **_OUTLINES["start"]))
        if state in result._monte_carlo:
            kinds.add(kind := "Monte Carlo")
            ax.add_patch(_cell(row, column, 0.9, zorder=3, **_OUTLINES[kind]))
        if math.isnan(value):
            kinds.add(kind := _KINDS.get(letter, "no estimate"))
            ax.add_patch(_cell(row, column, 1, linewidth=0, **_STYLES[kind]))
        elif width <= _MOST_COLUMNS_WITH_TEXT:
            label, room = names(state), int(1.6 * cell / size)
            lines = []
            if state in names.labels:
                lines.append(label[: room - 1] + "…" if len(label) > room else label)
            lines.append(format_number(value, resolution))
            if (half := max(result[state].high - value, value - result[state].low)) > 0:
                lines.append(f"±{format_number(half, resolution)}")
            for name, other in others.items():
                if state in other:
                    number = format_number(float(other[state]), resolution)
                    lines.append(f"{name} {number}" if width <= 5 else f"{name[0]} {number}")
            colour = "black" if brightness[row, column] > 0.55 else "white"
            style = {"ha": "center", "va": "center", "color": colour, "size": size, **PLAIN}
            ax.text(column, row, "\n".join(lines), **style)

    styles = _OUTLINES | _STYLES
    legend: list[Any] = [Patch(label=kind, **styles[kind]) for kind in styles if kind in kinds]
    legend += _draw_arrows(ax, letters, actions, min(11, 0.15 * cell))
    if width > 5:
        legend += [Patch(label=f"{name[0]}: {name}", visible=False) for name in others]
    ax.legend(
        handles=legend,
        loc="upper center",
        bbox_to_anchor=(0.5, 0),
        ncols=len(legend) if width > 2 * height or len(legend) < 5 else 3,
        frameon=False,
        columnspacing=1,
        handlelength=1.2,
    )
    ax.set(xticks=[], yticks=[], xlim=(-0.5, width - 0.5), ylim=(height - 0.5, -0.5))


def _draw_arrows(
    ax: Axes, letters: Array, actions: Mapping[str, Mapping[Any, Any]], size: float
) -> list[Line2D]:
    """Each stands at the edge of its cell that it points to. Returns their keys for the legend."""
    moves, keys = _CLIFF_MOVES if "C" in letters else _LAKE_MOVES, []
    for (name, chosen), colour in zip(actions.items(), ("white", RED), strict=False):
        style: dict[str, Any] = {"color": colour, "ms": size, "ls": "", "mec": "black", "mew": 0.6}
        for state, action in chosen.items():
            if (
                state in range(letters.size)
                and action in range(4)
                and letters.flat[state] not in _KINDS
            ):
                (row, column), (dx, dy) = divmod(state, letters.shape[1]), _SHIFTS[moves[action]]
                ax.plot(column + 0.4 * dx, row + 0.39 * dy, marker=moves[action], zorder=4, **style)
        if chosen:
            keys.append(Line2D([], [], marker=">", label=name, **style))
    return keys


def _cell(row: int, column: int, side: float, **style: Any) -> Rectangle:
    return Rectangle((column - side / 2, row - side / 2), side, side, clip_on=False, **style)
