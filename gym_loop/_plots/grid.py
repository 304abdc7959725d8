"""Values as a heat map on the map of FrozenLake or CliffWalking."""

import math
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Patch, Rectangle

from gym_loop._checks import Array
from gym_loop._core.results import StateValues
from gym_loop._plots import RED
from gym_loop._sources.envs import opened
from gym_loop._text import format_number

_STYLES: dict[str, dict[str, Any]] = {
    "hole": {"facecolor": "black"},
    "cliff": {"facecolor": "black"},
    "goal": {"facecolor": RED},
    "no estimate": {"facecolor": "white", "edgecolor": "0.7", "hatch": "///"},
}
_KINDS = {"H": "hole", "C": "cliff", "G": "goal"}
_MOST_COLUMNS_WITH_TEXT = 12


def map_of(env: Any) -> Array | None:
    """The letters of the map (Start, Frozen, Hole, Cliff, Goal), or None if ``env`` has none."""
    with opened(env) as env:
        description, cliff = (_attribute(env, name) for name in ("desc", "_cliff"))
    if cliff is not None:
        letters = np.where(cliff, "C", "F")
        letters[-1, [0, -1]] = "S", "G"
        return letters
    if isinstance(description, np.ndarray) and set(description.astype(str).flat) <= set("SFHG"):
        return description.astype(str)
    return None


def _attribute(env: Any, name: str) -> Any:
    if isinstance(env, gym.Env):
        return getattr(env.unwrapped, name, None)
    if isinstance(env, gym.vector.VectorEnv):
        call = getattr(env.unwrapped, "call", None)
        return call(name)[0] if call and all(call("has_wrapper_attr", name)) else None
    return env.get_attr(name, 0)[0] if env.has_attr(name) else None


def draw_grid(
    ax: Axes, result: StateValues, letters: Array, others: Mapping[str, Mapping[Any, Any]]
) -> None:
    if strays := [state for state in result if state not in range(letters.size)]:
        raise ValueError(f"the result has the state {strays[0]!r}, which is not on env's map")
    values = result.to_array(letters.size).reshape(letters.shape)
    values[np.isin(letters, list(_KINDS))] = np.nan
    image = ax.imshow(np.ma.masked_invalid(values), cmap="viridis")
    height, width = letters.shape
    ax.figure.colorbar(image, ax=ax, label="value", shrink=min(1, 1.3 * height / width))
    resolution = np.abs(np.nan_to_num(values)).max() / 10
    cell_points = ax.get_window_extent().width / ax.figure.dpi * 72 / width
    size = min(10, 0.22 * cell_points)
    kinds, brightness = set(), np.asarray(image.norm(values))
    for state, (row, column) in enumerate(np.ndindex(height, width)):
        letter, value = str(letters[row, column]), float(values[row, column])
        if letter == "S":
            ax.add_patch(_cell(row, column, fill=False, edgecolor=RED, linewidth=2.5, zorder=3))
        if math.isnan(value):
            kinds.add(kind := _KINDS.get(letter, "no estimate"))
            ax.add_patch(_cell(row, column, linewidth=0, **_STYLES[kind]))
        elif width <= _MOST_COLUMNS_WITH_TEXT:
            lines = [format_number(value, resolution)]
            if (half := result[state].half_width) > 0:
                lines.append(f"±{format_number(half, resolution)}")
            for name, other in others.items():
                if state in other:
                    figure = format_number(float(other[state]), resolution)
                    lines.append(f"{name} {figure}" if width <= 5 else f"{name[0]} {figure}")
            colour = "black" if brightness[row, column] > 0.55 else "white"
            ax.text(
                column, row, "\n".join(lines), ha="center", va="center", color=colour, size=size
            )
    legend = [Patch(label="start", fill=False, edgecolor=RED, linewidth=2)]
    legend += [Patch(label=kind, **style) for kind, style in _STYLES.items() if kind in kinds]
    if width > 5:
        legend += [Patch(label=f"{name[0]}: {name}", visible=False) for name in others]
    ax.legend(
        handles=legend,
        loc="upper center",
        bbox_to_anchor=(0.5, 0),
        ncols=len(legend),
        frameon=False,
        columnspacing=1,
        handlelength=1.2,
    )
    ax.set(xticks=[], yticks=[])


def _cell(row: int, column: int, **style: Any) -> Rectangle:
    return Rectangle((column - 0.5, row - 0.5), 1, 1, clip_on=False, **style)
