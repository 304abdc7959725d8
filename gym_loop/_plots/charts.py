"""The public plots."""

import os
import reprlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from gym_loop._base.checks import check_choice
from gym_loop._base.text import format_label
from gym_loop._compare.comparison import Comparison
from gym_loop._critic.calibration import Calibration
from gym_loop._critic.check import CriticCheck
from gym_loop._intervals.results import StateValues
from gym_loop._offline.action_values import ActionValues
from gym_loop._offline.episode_averages import FIGURES
from gym_loop._plots import BLUE, PALETTE, PLAIN, shortened, to_the_edge, tuples
from gym_loop._plots.bars import MOST_NAMED, draw_bars
from gym_loop._plots.grid import draw_grid, map_of
from gym_loop._plots.ranks import draw_ranks
from gym_loop._policies import policy_table
from gym_loop._recording import view_of
from gym_loop._recording.envs import opened
from gym_loop._steps.states import Names, to_state
from gym_loop._steps.steps import Origin


def plot_values(
    result: StateValues | ActionValues,
    env: Any = None,
    *,
    exact: Any = None,
    critic: Any = None,
    ax: Axes | None = None,
    policy: Any = None,
    label_fn: Callable[[Any], str] | None = None,
) -> Axes:
    """A heat map for FrozenLake, CliffWalking and tuples of small integers; else error bars.

    States with Monte Carlo values are marked.

    Args:
        result: The estimates. On a map, `ActionValues` also show the policy and its mistakes.
        env: The environment or its id, for its map or the names of Blackjack's axes.
        exact: True values to show beside them: from `exact_values`, a dict, or an array.
        critic: A critic's values, likewise, or what ``check_critic`` returns.
        ax: Where to draw. If there are several panels, they share its place, and it is the first.
        policy: On a map, draw this policy's likeliest actions as arrows.
        label_fn: Names the states, in place of the result's own names.
    """
    actions: dict[str, Any] = {}
    if isinstance(result, ActionValues):
        better = {mistake.state: mistake.better for mistake in result.mistakes}
        usual = {state: result._table.likeliest(state) for state in result.values._states}
        actions, result = {"policy": usual, "better action": better}, result.values
    if not isinstance(result, StateValues):
        raise TypeError(f"result must be a StateValues, such as evaluate returns, got {result!r}")
    critic = critic.values if isinstance(critic, CriticCheck) else critic
    names = result._names if label_fn is None else Names(label_fn).learn(result._states)
    others = {
        name: {
            to_state(s): x
            for s, x in (given.items() if isinstance(given, Mapping) else enumerate(given))
        }
        for name, given in (("exact", exact), ("critic", critic))
        if given is not None
    }
    letters, blackjack = None, False
    if env is not None and not result._aliased:
        with opened(env) as env:
            view = view_of(env)
            letters, blackjack = map_of(view), view.has("sab")
    title = f"Start value {result.start} at γ = {result.gamma}"

    named = bool(names.labels) and len(result) <= MOST_NAMED
    table = None if others or named else tuples.coordinates(result)
    if table is not None and (ax is None or ax.get_subplotspec() is not None):
        n_lines, n_columns = tuples.layout(table)
        ax = _axes(ax, (2.6 + 3 * n_columns, 1 + 3.4 * n_lines))
        tuples.draw_tuples(ax, result, table, blackjack, title)
        return ax
    if letters is None:
        draw_bars(ax := _axes(ax), result, names, others)
    else:
        height, width = letters.shape
        ax = _axes(ax, (11, 4) if width > 2 * height else (8, 7.2) if width > 5 else None)
        if policy is not None:
            chosen = policy_table(policy, Origin(), dict.fromkeys(result._states, range(4)))
            actions["policy"] = {state: chosen.likeliest(state) for state in result._states}
        draw_grid(ax, result, letters, names, others, actions)
    ax.set_title(title, **PLAIN)
    return ax


def plot_comparison(comparison: Comparison, *, ax: Axes | None = None) -> Axes:
    """The policies in rank, each with its interval and its seeds, and the verdict."""
    ax = _axes(ax, (8, 1.4 + 0.3 * len(comparison.results)))
    draw_ranks(ax, comparison)
    return ax


def plot_calibration(result: Calibration, *, ax: Axes | None = None) -> Axes:
    """What `evaluate_critic` found, by bin. Below the diagonal, the critic overestimates."""
    if not isinstance(result, Calibration):
        raise TypeError(f"result must be what evaluate_critic returns, got {reprlib.repr(result)}")
    ax = _axes(ax)
    columns = result.columns()
    predicted, measured = columns["predicted"], columns["measured"]
    ax.update_datalim(np.column_stack([np.tile(predicted, 2), np.append(measured, predicted)]))
    low, high = to_the_edge(ax, predicted, columns["low"], columns["high"])
    bars = np.nan_to_num([measured - low, high - measured])
    label = f"measured, with {result.confidence * 100:g}% intervals"
    ax.errorbar(predicted, measured, bars, fmt="o", color=BLUE, markersize=4, label=label)
    if len(predicted):
        middle = float(np.median(predicted))
        ax.axline((middle, middle), slope=1, color="gray", linestyle="--", label="an exact critic")
    ax.set(xlabel="The critic's value", ylabel="Measured value", title=f"Bias {result.bias}")
    ax.legend()
    return ax


def plot_history(
    path: str | os.PathLike[str],
    *,
    ax: Axes | None = None,
    label: str | None = None,
    metric: str = "value",
) -> Axes:
    """A metric over training, with its band, from a callback's ``log_path`` or `Progress.save`.

    Args:
        path: That folder, or the ``evaluations.npz`` or ``training.npz`` in it.
        ax: Where to draw. Each further curve on it gets another colour.
        label: The curve's name; by default its folder's.
        metric: ``"episode_return"``, ``"success_rate"``, ``"episode_length"``, or the start
            ``"value"``, of which `StateValueCallback` has the greedy and the exploring policy's.
    """
    check_choice("metric", metric, ("value", *FIGURES))
    files = [Path(path)]
    if files[0].is_dir():
        both = [Path(path, name) for name in ("evaluations.npz", "training.npz")]
        files = [file for file in both if file.exists()] or both[:1]
    label = files[0].resolve().parent.name if label is None else label
    curves = [curve for file in files for curve in _curves(file, metric)]
    if not curves:
        held = ", ".join(sorted({key for file in files for key in np.load(file)}))
        raise ValueError(
            f"{path} has no {metric}: it holds {held}. Either no look gave that, or it is not from "
            "StateValueEvalCallback or StateValueCallback"
        )
    ax = _axes(ax)
    for kind, *columns in curves:
        # Where a call of learn began again from timestep 0, the curve breaks off.
        restarts = np.flatnonzero(np.diff(columns[0]) < 0) + 1
        timesteps, value, low, high = np.insert(np.array(columns, float), restarts, np.nan, axis=1)
        colour = PALETTE[len(ax.lines) % len(PALETTE)]
        style = ("-", "--", ":")[len(ax.lines) // len(PALETTE) % 3]
        name = label if len(curves) == 1 and kind != "exploring" else f"{label}, {kind}"
        ax.fill_between(timesteps, low, high, color=colour, alpha=0.25, linewidth=0)
        ax.plot(timesteps, value, marker=".", linestyle=style, color=colour, label=name)
    title = "start value" if metric == "value" else metric.replace("_", " ")
    ax.set(xlabel="timesteps", ylabel=f"{title}, with its 95% interval")
    ax.grid(alpha=0.3)
    lines = [line for line in ax.lines if not str(line.get_label()).startswith("_child")]
    # Named afterwards, since matplotlib drops a name that begins with "_".
    for text, line in zip(ax.legend(lines, ["."] * len(lines)).get_texts(), lines, strict=True):
        text.set(text=shortened(format_label(line.get_label())), **PLAIN)
    return ax


def _curves(file: Path, metric: str) -> list[tuple[Any, ...]]:
    """For each policy in a history: its kind, the timesteps, the values and their bounds."""
    with np.load(file) as archive:
        history = dict(archive)
    keys = {"evaluated": "start" if metric == "value" else metric}
    if "greedy" in history or file.name == "training.npz":
        keys = (
            {"greedy": "greedy", "exploring": "start"} if metric == "value" else {"greedy": metric}
        )
    curves = []
    for kind, key in keys.items():
        values = history.get(key, np.zeros(0))
        if (looks := ~np.isnan(values)).any():
            bounds = (history.get(f"{key}_{side}", values * np.nan) for side in ("low", "high"))
            curves.append((kind, *(x[looks] for x in (history["timesteps"], values, *bounds))))
    return curves


def _axes(ax: Axes | None, size: tuple[float, float] | None = None) -> Axes:
    if ax is not None:
        return ax
    from matplotlib import pyplot  # It picks a backend, which a caller with an `ax` may not want.

    return pyplot.subplots(figsize=size, layout="constrained")[1]
