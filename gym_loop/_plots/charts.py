"""The public plots."""

import os
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete
from matplotlib.axes import Axes

from gym_loop._compare.comparison import Comparison
from gym_loop._critic.calibration import Calibration
from gym_loop._critic.check import CriticCheck
from gym_loop._intervals.results import StateValues
from gym_loop._offline.action_values import ActionValues
from gym_loop._plots import BLUE, history, label_axes, to_the_edge, tuples
from gym_loop._plots.bars import MOST_NAMED, draw_bars
from gym_loop._plots.grid import Grid, draw_grid, map_of
from gym_loop._plots.history import PathLike
from gym_loop._plots.ranks import draw_ranks
from gym_loop._policies import policy_table
from gym_loop._policies.base import PolicyTable
from gym_loop._policies.models import takes_masks
from gym_loop._policies.tables import axes_of
from gym_loop._recording import view_of
from gym_loop._recording.envs import opened
from gym_loop._steps.states import State, StateNames, to_state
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
    shape: tuple[int, int] | None = None,
    arrows: Sequence[str] | None = None,
) -> Axes:
    """Draw the value of each state: as a heat map where states lie on a grid, else as error bars.

    FrozenLake and CliffWalking are drawn on their maps. States that are ``(row, column)``, or
    numbers with a ``shape``, are drawn as a grid with row 0 at the top. Three small integers get a
    panel for each value of the third. States with Monte Carlo values are marked.

    Args:
        result: The estimates. On a grid, `ActionValues` also show the policy and its mistakes.
        env: The environment or its id, for its map or the names of Blackjack's axes.
        exact: True values to show beside the estimates: from `exact_values`, a dict, or an array.
        critic: A critic's values in one of those forms, or what `check_critic` returns.
        ax: Where to draw. If there are several panels, they share its place, and it is the first.
        policy: A policy whose likeliest actions to draw in each cell. It needs a map or a grid.
        label_fn: Names the states, in place of the result's own names.
        shape: The ``(rows, columns)`` of your own grid. A ``Discrete`` space fills it row by row.
        arrows: For each action, the way it points, as in ``"^>v<"``. Any other entry is written
            as text. By default the action's number is.

    Returns:
        The axes.
    """
    actions: dict[str, Any] = {}
    if isinstance(result, ActionValues):
        better = {to_state(mistake.state): [mistake.better] for mistake in result.mistakes}
        usual = _likeliest(result._table, result.values)
        actions, result = {"policy": usual, "better action": better}, result.values
    if not isinstance(result, StateValues):
        raise TypeError(f"result must be a StateValues, such as evaluate returns, got {result!r}")
    critic = critic.values if isinstance(critic, CriticCheck) else critic
    names = result._names if label_fn is None else StateNames(label_fn).learn(result._states)
    given = {"exact": exact, "critic": critic}
    axes = _axes_of_states(result)
    others = {name: _by_state(values, axes) for name, values in given.items() if values is not None}
    grid, blackjack, origin = None, False, Origin()
    if env is not None and not result._aliased:
        with opened(env) as env:
            view = view_of(env)
            grid, blackjack, origin = map_of(view), view.has("sab"), view.origin(None)

    needs_grid = policy is not None or arrows is not None
    suits_bars = others or (names.labels and len(result) <= MOST_NAMED)
    table = None if suits_bars and not needs_grid else tuples.coordinates(result)
    if shape is not None:
        grid = Grid.of_shape(shape).aligned_with(axes)
    elif table is not None and np.shape(result._states[0]) == (2,):
        top, left = table[:, :2].min(axis=0).tolist()
        grid = Grid.of_shape(np.ptp(table[:, :2], axis=0) + 1, (top, left))
    if grid is None and needs_grid:
        raise ValueError(
            "policy= and arrows= are drawn on a grid, and these states are on none: pass "
            "shape=(rows, columns), or the env of a map such as FrozenLake's"
        )

    title = f"Start value {result.start} at γ = {result.gamma}"
    if grid is not None:
        height, width = grid.letters.shape
        if policy is not None:
            actions["policy"] = _likeliest(_table_of(policy, result, origin, grid), result)
        ax = _axes(ax, (11, 4) if width > 2 * height else (8, 7.2) if width > 5 else None)
        if arrows is not None:
            grid = grid._replace(arrows=tuple(arrows))
        draw_grid(ax, result, grid, names, others, actions)
    elif table is not None and (ax is None or ax.get_subplotspec() is not None):
        n_lines, n_columns = tuples.layout(table)
        ax = _axes(ax, (2.6 + 3 * n_columns, 1 + 3.4 * n_lines))
        tuples.draw_tuples(ax, result, table, blackjack, title)
        return ax
    else:
        draw_bars(ax := _axes(ax), result, names, others)
    label_axes(ax, title=title)
    return ax


def _axes_of_states(result: StateValues) -> list[range]:
    """The values that each entry of a state can take, if the result knows its space."""
    trajectory = getattr(result, "trajectory", None)
    if trajectory is None or result._aliased:
        return []
    return axes_of(trajectory._steps.origin.observation_space) or []


def _by_state(values: Any, axes: list[range]) -> dict[State, Any]:
    """Values by state, from a dict or an array.

    An array with just one entry for each state of the space begins at the space's first state, as a
    policy array does. In any other, a state is its own index, or its number row by row.
    """
    if isinstance(values, Mapping):
        return {to_state(state): value for state, value in values.items()}
    array = np.asarray(values, dtype=float)
    if len(axes) == 1 and array.size == len(axes[0]):
        return {key: x for n, x in zip(axes[0], array.flat, strict=True) for key in (n, (n,))}
    if axes and array.shape == tuple(map(len, axes)):
        return dict(zip(product(*axes), array.flat, strict=True))
    return {**dict(np.ndenumerate(array)), **dict(enumerate(array.ravel()))}


def _table_of(policy: Any, result: StateValues, origin: Origin, grid: Grid) -> PolicyTable:
    """What a policy does in the result's states, with all that is known of their spaces."""
    if hasattr(policy, "predict") and takes_masks(policy):
        raise ValueError(
            "policy takes action masks, which a plot does not have: pass a dict from state to "
            "action, or plot what evaluate_actions returns"
        )
    if (trajectory := getattr(result, "trajectory", None)) is not None:
        origin = trajectory._steps.origin
    elif result._aliased:
        origin = Origin(state_fn=to_state)
    by_number = all(type(state) is int for state in result._states)
    if by_number and isinstance(policy, list | np.ndarray) and (origin.is_log or result._aliased):
        origin = Origin(Discrete(grid.letters.size), origin.action_space)
    tried = range(getattr(origin.action_space, "n", len(grid.arrows)))
    return policy_table(policy, origin, dict.fromkeys(result._states, tried))


def _likeliest(table: PolicyTable, result: StateValues) -> dict[State, list[State]]:
    """For each state, all the actions that tie for the greatest probability."""
    each = {state: table.probabilities[state] for state in result._states}
    return {
        state: [
            action for action, chance in chances.items() if chance > max(chances.values()) - 1e-9
        ]
        for state, chances in each.items()
    }


def plot_comparison(comparison: Comparison, *, ax: Axes | None = None) -> Axes:
    """Draw the policies in rank, each with its own estimate, its interval and its seeds.

    The best is green. While there is none, those that could still be the best are blue, unless
    all could.

    Args:
        comparison: What `compare` returns.
        ax: Where to draw; by default in a new figure.

    Returns:
        The axes.
    """
    ax = _axes(ax, (8, 1.4 + 0.3 * len(comparison.results)))
    draw_ranks(ax, comparison)
    return ax


def plot_calibration(result: Calibration, *, ax: Axes | None = None) -> Axes:
    """Draw measured values against a critic's. Below the diagonal, the critic overestimates.

    Args:
        result: What `evaluate_critic` returns.
        ax: Where to draw; by default in a new figure.

    Returns:
        The axes.
    """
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
    label_axes(
        ax, xlabel="The critic's value", ylabel="Measured value", title=f"Bias {result.bias}"
    )
    ax.legend()
    return ax


def plot_history(
    path: PathLike | Iterable[PathLike],
    *,
    ax: Axes | None = None,
    label: str | None = None,
    metric: str | None = None,
) -> Axes:
    """Draw a metric over training, with its 95% interval: of one run, or the mean over seeds.

    An evaluation that gave no estimate is a gap in the line. The mean over seeds has Student's t
    interval. Where the runs' timesteps differ it interpolates, and it ends with the shortest run.

    Args:
        path: The ``log_path`` of one of our callbacks or of SB3's ``EvalCallback``, the folder of
            `Progress.save`, or the ``evaluations.npz`` or ``training.npz`` in it. Or a list of
            those, with one run for each seed.
        ax: Where to draw. Each further curve on it gets another colour.
        label: The curve's name; by default its folder's.
        metric: ``"episode_return"``, ``"success_rate"``, ``"episode_length"``, one of the
            callback's ``metrics``, or the start ``"value"``, of which `StateValueCallback` has the
            greedy and the exploring policy's. By default it is that of the curves on ``ax``; on
            new axes, the start value if the history has it, and else the return.

    Returns:
        The axes.
    """
    runs = history.as_runs(path)
    if metric is None:
        usual = "value" if runs[0].curves("value") else "episode_return"
        metric = [usual, *(history.metrics_on(ax) if ax else ())][-1]
    curves = history.curves_of(runs, metric)
    if label is None:
        label = Path(os.path.commonpath([run.folder for run in runs])).name
    ax = _axes(ax)
    for policy, curve in curves.items():
        name = label if len(curves) == 1 and policy != "exploring" else f"{label}, {policy}"
        history.draw_curve(ax, curve, metric, name)
    history.describe_axes(ax, metric, over_seeds=len(runs) > 1)
    return ax


def _axes(ax: Axes | None, size: tuple[float, float] | None = None) -> Axes:
    if ax is not None:
        return ax
    from matplotlib import pyplot  # It picks a backend, which a caller with an `ax` may not want.

    return pyplot.subplots(figsize=size, layout="constrained")[1]
