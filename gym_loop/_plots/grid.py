"""Values as a heat map on a grid, such as the map of FrozenLake, with the policy's arrows."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

from gym_loop._base.checks import Array, as_count
from gym_loop._base.text import format_number
from gym_loop._intervals.results import StateValues
from gym_loop._plots import MONTE_CARLO, ORANGE, PINK, PLAIN, RED, label_axes, points
from gym_loop._recording.views import EnvView
from gym_loop._steps.states import State, StateNames, short_name

_STYLES: dict[str, dict[str, Any]] = {
    "start": {"fill": False, "edgecolor": ORANGE, "linewidth": 2.5, "zorder": 3},
    MONTE_CARLO: {"fill": False, "edgecolor": RED, "linewidth": 2, "linestyle": ":", "zorder": 4},
    "hole": {"facecolor": "black"},
    "cliff": {"facecolor": "black"},
    "goal": {"facecolor": PINK},
    "no estimate": {"facecolor": "white", "edgecolor": "0.7", "hatch": "///", "linewidth": 0},
}
_KINDS = {"H": "hole", "C": "cliff", "G": "goal"}
_LAKE_ARROWS, _CLIFF_ARROWS = "<v>^", "^>v<"
_SHIFTS = {"<": (-1, 0), ">": (1, 0), "^": (0, -1), "v": (0, 1)}
_MOST_COLUMNS_WITH_TEXT = 12


class Grid(NamedTuple):
    """Where states lie in a picture. Row 0 is at the top.

    Attributes:
        letters: For each cell, S for a start, H for a hole, C for a cliff, G for a goal, else F.
        arrows: For each action, the way it points, if that is known.
        corner: The row and the column of the cell at the top left.
        is_map: Whether it is an environment's own map, which needs no axes.
        first_number: Where states are numbers, that of the cell at the top left.
    """

    letters: Array
    arrows: Sequence[str] = ()
    corner: tuple[int, int] = (0, 0)
    is_map: bool = False
    first_number: int = 0

    @classmethod
    def of_shape(cls, shape: Any, corner: tuple[int, int] = (0, 0)) -> "Grid":
        if np.shape(shape) != (2,):
            raise ValueError(f"shape must be a pair (rows, columns), got {shape!r}")
        return cls(np.full([as_count("shape", side, 1) for side in shape], "F"), corner=corner)

    def aligned_with(self, axes: list[range]) -> "Grid":
        """The grid with a space's first state at the top left, if the space just fills it."""
        if len(axes) == 1 and len(axes[0]) == self.letters.size:
            return self._replace(first_number=axes[0].start)
        if tuple(map(len, axes)) == self.letters.shape:
            return self._replace(corner=(axes[0].start, axes[1].start))
        return self

    def cell_of(self, state: Any) -> tuple[int, int] | None:
        """The cell of a ``(row, column)``, or of a number that counts row by row; None if it is off
        the grid.
        """
        height, width = self.letters.shape
        if type(state) is int:
            row, column = divmod(state - self.first_number, width)
        elif type(state) is tuple and list(map(type, state)) == [int, int]:
            row, column = state[0] - self.corner[0], state[1] - self.corner[1]
        else:
            return None
        return (row, column) if 0 <= row < height and 0 <= column < width else None


def map_of(view: EnvView) -> Grid | None:
    """The map of FrozenLake or CliffWalking; None for any other environment."""
    description, cliff = view.get("desc"), view.get("_cliff")
    if cliff is not None:
        letters = np.where(cliff, "C", "F")
        letters[-1, [0, -1]] = "S", "G"
        return Grid(letters, _CLIFF_ARROWS, is_map=True)
    if isinstance(description, np.ndarray) and set(description.astype(str).flat) <= set("SFHG"):
        return Grid(description.astype(str), _LAKE_ARROWS, is_map=True)
    return None


def draw_grid(
    ax: Axes,
    result: StateValues,
    grid: Grid,
    names: StateNames,
    others: Mapping[str, Mapping[Any, Any]],
    actions: Mapping[str, Mapping[Any, Sequence[Any]]],
) -> None:
    """Draw the values as a heat map.

    ``actions`` has, under "policy" and "better action", the actions of some states.
    """
    letters, (top, left) = grid.letters, grid.corner
    height, width = letters.shape
    cells, values = {}, np.full(letters.shape, np.nan)
    by_monte_carlo = np.zeros(letters.shape, bool)
    for state, value in zip(result._states, result._estimates.value, strict=True):
        if (cell := grid.cell_of(state)) is None:
            where = "env's map" if grid.is_map else f"a grid of the shape {letters.shape}"
            raise ValueError(f"the result has the state {names(state)}, which is not on {where}")
        if letters[cell] not in _KINDS:
            cells[state], values[cell] = cell, value
        by_monte_carlo[cell] = state in result._monte_carlo
    extent = left - 0.5, left + width - 0.5, top + height - 0.5, top - 0.5
    image = ax.imshow(np.ma.masked_invalid(values), cmap="viridis", extent=extent)
    ax.figure.colorbar(image, ax=ax, label="value", shrink=min(1, 1.3 * height / width))
    resolution = np.abs(np.nan_to_num(values)).max() / 10
    side = min(points(ax)[0] / width, points(ax)[1] / height)
    size = min(10, (0.165 if others or any(actions.values()) else 0.22) * side)
    brightness = np.asarray(image.norm(values))

    def mark(kind: str, where: Array, length: float = 1) -> None:
        """Only the first of its kind stands in the legend."""
        for i, (row, column) in enumerate(np.argwhere(where) + grid.corner):
            style = {"label": "" if i else kind, "clip_on": False, **_STYLES[kind]}
            corner = column - length / 2, row - length / 2
            ax.add_patch(Rectangle(corner, length, length, **style))

    for letter, kind in {"S": "start", **_KINDS}.items():
        mark(kind, letters == letter)
    mark("no estimate", np.isnan(values) & ~np.isin(letters, list(_KINDS)))
    mark(MONTE_CARLO, by_monte_carlo, 0.9)
    for state, (row, column) in cells.items():
        if max(width, height) <= _MOST_COLUMNS_WITH_TEXT and not np.isnan(values[row, column]):
            lines = _lines_of(state, result, others, resolution)
            if state in names.labels:
                label, room = names(state), int(1.6 * side / size)
                lines.insert(0, label[: room - 1] + "…" if len(label) > room else label)
            colour = "black" if brightness[row, column] > 0.55 else "white"
            style = {"ha": "center", "va": "center", "color": colour, "size": size, **PLAIN}
            ax.text(left + column, top + row, "\n".join(lines), **style)
    for (name, chosen), colour in zip(actions.items(), ("white", RED), strict=False):
        places = [
            (left + column, top + row, action)
            for state, (row, column) in cells.items()
            for action in chosen.get(state, ())
        ]
        _draw_actions(ax, places, grid.arrows, name, colour, side)

    if ax.get_legend_handles_labels()[0]:
        n_columns, below = 6 if width > 2 * height else 3, 0 if grid.is_map else -0.02
        ax.legend(loc="upper center", bbox_to_anchor=(0.5, below), ncols=n_columns, frameon=False)
    ax.set(xlim=extent[:2], ylim=extent[2:])
    if grid.is_map:
        ax.set(xticks=[], yticks=[])
    else:  # The columns are numbered above, as in a table, which leaves room for the legend.
        ax.locator_params(integer=True, min_n_ticks=1)
        ax.xaxis.set(ticks_position="top", label_position="top")
        label_axes(ax, xlabel="column", ylabel="row")


def _lines_of(
    state: State, result: StateValues, others: Mapping[str, Mapping[Any, Any]], resolution: float
) -> list[str]:
    """The text in a state's cell: its value, its interval, and the values to compare it with."""
    estimate = result[state]
    lines = [format_number(estimate.value, resolution)]
    if (half := max(estimate.high - estimate.value, estimate.value - estimate.low)) > 0:
        lines.append(f"±{format_number(half, resolution)}")
    for name, other in others.items():
        if state in other:
            lines.append(f"{name} {format_number(float(other[state]), resolution)}")
    return lines


def _draw_actions(
    ax: Axes,
    places: list[tuple[int, int, Any]],
    arrows: Sequence[str],
    name: str,
    colour: str,
    side: float,
) -> None:
    """Draw each action as an arrow at the edge that it points to, or else as text in a corner."""
    label = name
    written: dict[tuple[int, int], list[str]] = {}
    for x, y, action in places:
        if arrows and action not in range(len(arrows)):
            raise ValueError(f"arrows has no entry for the action {action!r}, got {arrows!r}")
        sign = str(arrows[action]) if arrows else short_name(action)
        if sign in _SHIFTS:
            dx, dy = _SHIFTS[sign]
            size = min(11, 0.15 * side + 1.5)
            style: dict[str, Any] = {"color": colour, "ms": size, "mec": "black", "mew": 0.6}
            ax.plot(x + 0.4 * dx, y + 0.39 * dy, sign, zorder=5, label=label, **style)
            label = ""
        else:
            written.setdefault((x, y), []).append(sign)
    corner, box = (-0.36 if colour == "white" else 0.36), {"boxstyle": "round,pad=0.15", "lw": 0.6}
    for (x, y), signs in written.items():
        text = {"ha": "center", "va": "center", "size": min(9, 0.13 * side + 2), **PLAIN}
        ax.text(x + corner, y - 0.36, ",".join(signs), bbox={"fc": colour, **box}, **text)
    if written and label:
        ax.plot([], [], "s", color=colour, mec="black", mew=0.6, label=label)
