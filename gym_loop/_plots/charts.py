"""The public plots."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from gym_loop._core.results import StateValues, details
from gym_loop._evaluation.comparison import TITLES, Comparison, figure, verdict
from gym_loop._plots import BLUE, GREEN, ORANGE
from gym_loop._plots.grid import draw_grid, map_of
from gym_loop._text import format_label

# A "$" in a name that the user chose must not start a formula.
_PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}
_MOST_NAMED = 30
_MOST_DRAWN = 2000
_MARKERS = {"exact": ("_", "black"), "critic": ("x", ORANGE)}


def plot_values(
    result: StateValues,
    env: Any = None,
    *,
    exact: Any = None,
    critic: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """A heat map for FrozenLake and CliffWalking, and error bars otherwise.

    Args:
        result: The estimates.
        env: The environment or its id, for its map.
        exact: True values to show beside them: from `exact_values`, a dict, or an array.
        critic: A critic's values, likewise, or what ``check_critic`` returns.
        ax: Where to draw.
    """
    if not isinstance(result, StateValues):
        raise TypeError(f"result must be a StateValues, such as evaluate returns, got {result!r}")
    critic = critic.values if hasattr(critic, "worst") else critic
    others = {
        name: values if isinstance(values, Mapping) else dict(enumerate(values))
        for name, values in (("exact", exact), ("critic", critic))
        if values is not None
    }
    letters = None if env is None or details(result).aliased else map_of(env)
    is_wide = letters is not None and letters.shape[1] > 2 * letters.shape[0]
    ax = _axes(ax, (11, 4) if is_wide else None)
    if letters is None:
        _draw_bars(ax, result, others)
    else:
        draw_grid(ax, result, letters, others)
    ax.set_title(f"Start value {result.start} at γ = {result.gamma}", **_PLAIN)
    return ax


def plot_comparison(comparison: Comparison, *, ax: Axes | None = None) -> Axes:
    """Each policy's figure with its interval, each of its seeds, and the verdict."""
    ax, estimates = _axes(ax), comparison.estimates
    for position, (name, estimate) in enumerate(estimates.items()):
        colour = GREEN if name is comparison.best else BLUE
        ax.hlines(position, estimate.low, estimate.high, colour, linewidth=2)
        ax.plot(estimate.value, position, "o", color=colour)
        if isinstance(seeds := comparison.results[name], tuple):
            values = [figure(run, comparison.by).value for run in seeds]
            ax.plot(values, [position + 0.15] * len(values), "|", color="0.3", label="one seed")
    if seed_marks := [line for line in ax.lines if line.get_label() == "one seed"]:
        ax.legend(handles=seed_marks[:1])
    names = [f"{format_label(name)}\n{estimate}" for name, estimate in estimates.items()]
    ax.set_yticks(range(len(estimates)), names, **_PLAIN)
    ax.set(ylim=(len(estimates) - 0.5, -0.5), xlabel=TITLES[comparison.by])
    ax.grid(axis="x", alpha=0.3)
    ax.set_title(verdict(comparison), **_PLAIN)
    return ax


def plot_history(path: str | os.PathLike[str], *, ax: Axes | None = None) -> Axes:
    """The start value over training, from the ``log_path`` of a `StateValueEvalCallback`.

    Args:
        path: That folder, or the ``evaluations.npz`` in it.
        ax: Where to draw.
    """
    file = Path(path, "evaluations.npz") if Path(path).is_dir() else path
    keys = ("timesteps", "start", "start_low", "start_high")
    with np.load(file) as history:
        if not set(keys) <= set(history):
            raise ValueError(f"{file} is not from StateValueEvalCallback: it holds {list(history)}")
        timesteps, value, low, high = (history[key] for key in keys)
    ax = _axes(ax)
    ax.fill_between(timesteps, low, high, color=BLUE, alpha=0.25, linewidth=0, label="95% interval")
    ax.plot(timesteps, value, ".-", color=BLUE, label="estimate")
    ax.set(xlabel="timesteps", ylabel="start value")
    ax.grid(alpha=0.3)
    ax.legend()
    return ax


def _axes(ax: Axes | None, size: tuple[float, float] | None = None) -> Axes:
    if ax is not None:
        return ax
    from matplotlib import pyplot  # It picks a backend, which a caller with an `ax` may not want.

    return pyplot.subplots(figsize=size, layout="constrained")[1]


def _draw_bars(ax: Axes, result: StateValues, others: Mapping[str, Mapping[Any, Any]]) -> None:
    columns = result.columns()
    shown, few = np.arange(len(result)), len(result) <= _MOST_NAMED
    if not few:
        known = np.flatnonzero(~np.isnan(columns["value"]))
        shown = known[np.argsort(-columns["count"][known], kind="stable")[:_MOST_DRAWN]]
        shown = shown[np.argsort(columns["value"][shown])]
        share = "" if len(shown) == len(result) else f"{len(shown):,} of "
        ax.set_xlabel(f"{share}{len(result):,} states, in order of estimated value")
    states, x = [columns["state"][position] for position in shown], np.arange(len(shown))
    low, high = columns["low"][shown], columns["high"][shown]
    label = "" if details(result).exact else f"{result.confidence * 100:g}% interval"
    ax.vlines(
        x, low, high, BLUE, alpha=0.6 if few else 0.25, linewidth=2 if few else 1, label=label
    )
    ax.plot(x, columns["value"][shown], "o", color=BLUE, ms=5 if few else 1.5, label="estimate")
    for name, other in others.items():
        marker, colour = _MARKERS[name]
        values = [float(other.get(state, np.nan)) for state in states]
        ax.plot(x, values, marker, color=colour, ms=10 if few else 2, label=name)
    if few:
        names = [
            format_label(s) if isinstance(s, str) else details(result).names(s) for s in states
        ]
        crowded = max(map(len, names), default=0) * len(names) > 60
        ax.set_xticks(x, names, rotation=90 * crowded, **_PLAIN)
        ax.set_xlabel("state")
    elif len(shown) and np.ptp(columns["value"][shown]):
        # The wide intervals of rare states must not flatten the rest.
        figures = np.concatenate([line.get_ydata() for line in ax.lines[-len(others) - 1 :]])
        least, greatest = np.nanmin(figures), np.nanmax(figures)
        margin, (bottom, top) = (greatest - least) / 2, ax.get_ylim()
        ax.set_ylim(max(bottom, least - margin), min(top, greatest + margin))
    ax.set_ylabel("value")
    ax.grid(axis="y", alpha=0.3)
    ax.legend()
