"""Values as a heat map on the map of FrozenLake or CliffWalking, with the policy's arrows."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

from gym_loop._base.checks import Array
from gym_loop._base.text import format_number
from gym_loop._intervals.results import StateValues
from gym_loop._plots import MONTE_CARLO, ORANGE, PINK, PLAIN, RED, points
from gym_loop._recording.views import EnvView
from gym_loop._steps.states import Names

_STYLES: dict[str, dict[str, Any]] = {
    "start": {"fill": False, "edgecolor": ORANGE, "linewidth": 2.5, "zorder": 3},
    MONTE_CARLO: {"fill": False, "edgecolor": RED, "linewidth": 2, "linestyle": ":", "zorder": 4},
    "hole": {"facecolor": "black"},
    "cliff": {"facecolor": "black"},
    "goal": {"facecolor": PINK},
    "no estimate": {"facecolor": "white", "edgecolor": "0.7", "hatch": "///", "linewidth": 0},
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
    values[ends := np.isin(letters, list(_KINDS))] = np.nan
    image = ax.imshow(np.ma.masked_invalid(values), cmap="viridis")
    height, width = letters.shape
    ax.figure.colorbar(image, ax=ax, label="value", shrink=min(1, 1.3 * height / width))
    resolution, cell = np.abs(np.nan_to_num(values)).max() / 10, points(ax)[0] / width
    size = min(10, (0.165 if others or any(actions.values()) else 0.22) * cell)
    brightness = np.asarray(image.norm(values))

    def mark(kind: str, cells: Any, side: float = 1) -> None:
        """The first of its kind stands in the legend."""
        for i, (row, column) in enumerate(np.argwhere(np.reshape(cells, letters.shape))):
            style = {"label": "" if i else kind, "clip_on": False, **_STYLES[kind]}
            ax.add_patch(Rectangle((column - side / 2, row - side / 2), side, side, **style))

    for letter, kind in {"S": "start", **_KINDS}.items():
        mark(kind, letters == letter)
    mark("no estimate", np.isnan(values) & ~ends)
    mark(MONTE_CARLO, [state in result._monte_carlo for state in range(letters.size)], 0.9)
    for state in np.flatnonzero(~np.isnan(values) & (width <= _MOST_COLUMNS_WITH_TEXT)).tolist():
        estimate, lines = result[state], []
        if state in names.labels:
            label, room = names(state), int(1.6 * cell / size)
            lines.append(label[: room - 1] + "…" if len(label) > room else label)
        lines.append(format_number(value := estimate.value, resolution))
        if (half := max(estimate.high - value, value - estimate.low)) > 0:
            lines.append(f"±{format_number(half, resolution)}")
        for name, other in others.items():
            if state in other:
                lines.append(f"{name} {format_number(float(other[state]), resolution)}")
        colour = "black" if brightness.flat[state] > 0.55 else "white"
        style = {"ha": "center", "va": "center", "color": colour, "size": size, **PLAIN}
        ax.text(state % width, state // width, "\n".join(lines), **style)

    moves = _CLIFF_MOVES if "C" in letters else _LAKE_MOVES
    for (name, chosen), colour in zip(actions.items(), ("white", RED), strict=False):
        style = {"color": colour, "ms": min(11, 0.15 * cell), "mec": "black", "mew": 0.6}
        states = [x for x in np.flatnonzero(~ends).tolist() if chosen.get(x) in range(4)]
        for i, state in enumerate(states):  # An arrow stands at the edge that it points to.
            dx, dy = _SHIFTS[move := moves[chosen[state]]]
            at = state % width + 0.4 * dx, state // width + 0.39 * dy
            ax.plot(*at, move, zorder=5, label="" if i else name, **style)
    n_columns = 6 if width > 2 * height else 3
    ax.legend(loc="upper center", bbox_to_anchor=(0.5, 0), ncols=n_columns, frameon=False)
    ax.set(xticks=[], yticks=[], xlim=(-0.5, width - 0.5), ylim=(height - 0.5, -0.5))
