"""Makes a trajectory of a log, whose rows may come in any order."""

import warnings
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from gym_loop._checks import Array
from gym_loop._core.states import sort_order
from gym_loop._core.steps import Origin, Steps
from gym_loop._io.cells import Cells, rows_of
from gym_loop._io.minari import read_minari
from gym_loop._io.sources import Source, open_source
from gym_loop._trajectory import Trajectory

_Names: TypeAlias = str | Sequence[str]
_SEVERAL = ("state", "episode", "next_state")
_WHICH_END = (
    "the log has episodes, but nothing says how they ended, and a guess would change every value. "
    "Pass terminated=True if each ran to its end, so that nothing follows; terminated=False if all "
    "were cut off and would have gone on; or the name of a column that says which"
)


def read_log(
    source: Any,
    *,
    state: _Names = "state",
    reward: str = "reward",
    action: str | None = None,
    episode: _Names | None = None,
    time: str | None = None,
    next_state: _Names | None = None,
    terminated: str | bool | None = None,
    truncated: str | None = None,
) -> Trajectory:
    """A `Trajectory` from a log with one row for each step.

    Each argument names a column, in any letter case. None takes the column that has the argument's
    own name, if there is one. Errors count rows from 0, after the header.

    Args:
        source: A pandas, Polars or Arrow table, a dict of columns or a Minari dataset. Or the path
            of a CSV, TSV, JSON Lines or Parquet file, or a glob of them, with the extra ``logs``.
        state: The state that the step leaves; a list for several columns.
        reward: What the step pays.
        action: What was done.
        episode: What groups the rows, such as a customer; a list for several columns.
        time: What orders an episode's rows. Without it they stay in their order.
        next_state: Without it, that is the state of the episode's next row.
        terminated: Whether nothing follows the step. Or True if every episode ran to its end, or
            False if all were cut off.
        truncated: Whether the episode was cut off after the step.

    Example:
        >>> log = {"user": [1, 2, 1], "state": ["new", "new", "old"], "reward": [1, 3, 4]}
        >>> read_log(log, episode="user", terminated=True).estimate(1).start.value
        4.0
    """
    if hasattr(source, "iterate_episodes"):
        return read_minari(source)
    all_ended = bool(terminated) if isinstance(terminated, bool | np.bool_) else None
    wanted = {"state": state, "reward": reward, "action": action, "episode": episode, "time": time}
    wanted |= {"next_state": next_state, "truncated": truncated}
    opened = open_source(source)
    log = _fetch(opened, wanted | ({"terminated": terminated} if all_ended is None else {}))

    def flags(name: str) -> Array:
        return log[name][0].flags()[order] if name in log else np.zeros(len(order), dtype=bool)

    order, lasts = _order(log, opened.untyped)
    cut = flags("truncated")
    ended = lasts & ~cut if all_ended else flags("terminated")
    if "episode" in log:
        if all_ended is None and "terminated" not in log and (lasts & ~cut).any():
            raise ValueError(_WHICH_END)
        if (early := ended & ~lasts).any():
            first = early.argmax()
            raise ValueError(
                f"{log['terminated'][0].where(order[first])}: the episode has terminated, yet it "
                f"has a later step at {log['episode'][0].where(order[first + 1])}"
            )
    elif all_ended:
        warnings.warn("With no episode column, the whole log is one episode.", stacklevel=2)
    over = ended | cut | lasts

    states, (state_rows, *given) = _names(log, opened.untyped, "state", "next_state")
    state_rows = state_rows[order]
    next_rows = given[0][order] if given else np.roll(state_rows, -1) * ~over
    if (bad := (next_rows == 0) & ~over).any():
        _refuse_missing(log["next_state"], order[bad.argmax()])
    actions, action_rows = [None], np.zeros(len(order), np.intc)
    if "action" in log:
        actions, (action_rows,) = _names(log, opened.untyped, "action")
    if "episode" in log or not next_rows[-1]:
        cut |= lasts & ~ended
    steps = Steps(
        origin=Origin(),
        state_names=states,
        action_names=actions,
        state=state_rows,
        action=action_rows[order],
        reward=log["reward"][0].numbers()[order],
        next_state=next_rows,
        terminated=ended,
        truncated=cut,
        begins=np.roll(over, 1),
        paused=np.zeros(len(order), dtype=bool),
    )
    return Trajectory._of(steps)


def _fetch(source: Source, wanted: dict[str, Any]) -> dict[str, list[Cells]]:
    """By argument, the columns that it names, without the rows that are empty."""
    places = {}
    for argument, given in wanted.items():
        several = isinstance(given, list | tuple)
        if several and (not given or (argument not in _SEVERAL and len(given) > 1)):
            raise ValueError(f"{argument} must name one column, got {given!r}")
        names = given if several else [argument if given is None else given]
        found = [_place(source.names, argument, name, given is None) for name in names]
        if None not in found:
            places[argument] = found
    if len(places.get("next_state", places["state"])) != len(places["state"]):
        raise ValueError(f"next_state must name {len(places['state'])} columns, as state does")
    positions = sorted({place for found in places.values() for place in found if place is not None})
    fetched = zip(positions, source.fetch(positions), strict=True)
    columns = {i: Cells(source.names[i], data) for i, data in fetched}
    if len({len(cells.data) for cells in columns.values()}) > 1:
        lengths = {cells.name: len(cells.data) for cells in columns.values()}
        raise ValueError(f"the columns must have one length, got {lengths}")
    empty = np.logical_and.reduce([cells.missing for cells in columns.values()])
    if empty.all():
        raise ValueError("the log has no rows")
    if empty.any():
        columns = {i: cells[~empty] for i, cells in columns.items()}
    return {
        argument: [columns[i] for i in found if i is not None] for argument, found in places.items()
    }


def _place(names: list[Any], argument: str, name: Any, optional: bool) -> int | None:
    found = [i for i, own in enumerate(names) if own == name] or [
        i
        for i, own in enumerate(names)
        if str(own).strip().casefold() == str(name).strip().casefold()
    ]
    if len(found) > 1:
        raise ValueError(f"{argument}={name!r} fits several columns: {[names[i] for i in found]}")
    if not (found or optional):
        raise ValueError(
            f"the log has no column {name!r}: pass {argument}= one of {names}. If those are not "
            "its columns, remove any title above the header, and any line with too few or too many "
            "fields"
        )
    return found[0] if found else None


def _names(
    log: dict[str, list[Cells]], untyped: bool, *arguments: str
) -> tuple[list[Any], list[Array]]:
    """The first of ``arguments`` may have no missing value."""
    parts = [log[argument] for argument in arguments if argument in log]
    names, rows = rows_of(parts, untyped)
    if not rows[0].all():
        _refuse_missing(parts[0], rows[0].argmin())
    return names, rows


def _refuse_missing(group: list[Cells], position: Any) -> None:
    cells = next((cells for cells in group if cells.missing[position]), group[0])
    raise ValueError(f"{cells.where(position)}: the value is missing")


def _order(log: dict[str, list[Cells]], untyped: bool) -> tuple[Array, Array]:
    """The rows by episode and time, and the mask of each episode's last in that order."""
    n = len(log["reward"][0].data)
    episodes = np.zeros(n, np.intc)
    if "episode" in log:
        # By name: in a shuffled log the long episodes show up first, as if next_rows were a trend.
        names, (rows,) = _names(log, untyped, "episode")
        episodes = np.argsort(sort_order(names[1:]))[rows - 1]
    times = log["time"][0].order() if "time" in log else np.arange(n)
    span = int(times.max()) + 1
    order = np.argsort(keys := episodes.astype(np.int64) * span + times)
    keys = keys[order]
    if (same := keys[1:] == keys[:-1]).any():
        time, (one, other) = log["time"][0], sorted(order[same.argmax() :][:2])
        raise ValueError(
            f"{time.where(one)} and {time.where(other)}: two rows of one episode have the time "
            f"{time.data[one]}. Name a finer time, or every column of the episode"
        )
    return order, np.append(np.diff(keys // span) != 0, True)
