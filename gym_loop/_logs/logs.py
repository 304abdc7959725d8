"""Makes a trajectory of a log, whose rows may come in any order."""

import os
import warnings
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from gym_loop._base.checks import Array
from gym_loop._base.notes import Note
from gym_loop._base.text import plural
from gym_loop._logs.columns import Column
from gym_loop._logs.minari import read_minari
from gym_loop._logs.names import rows_of
from gym_loop._logs.tables import Wanted, as_table, select
from gym_loop._logs.times import read_times, uneven_times
from gym_loop._offline.trajectory import Trajectory
from gym_loop._steps.states import sort_order
from gym_loop._steps.steps import Origin, Steps

_Names: TypeAlias = str | Sequence[str]
_Columns: TypeAlias = dict[str, list[Column]]  # By argument of `read_log`.
_WHICH_END = (
    "the log has episodes, but nothing says how they ended, and a guess would change every value. "
    "Pass terminated=True if each ran to its end, so that nothing follows; terminated=False if all "
    "were truncated and would have gone on; or the name of a column that says which"
)


def read_log(
    source: Any,
    *,
    state: _Names = "state",
    reward: str = "reward",
    action: str | None = None,
    episode: _Names | None = None,
    time: _Names | Literal[False] | None = None,
    next_state: _Names | None = None,
    terminated: str | bool | None = None,
    truncated: str | None = None,
    time_format: str | None = None,
    encoding: str = "utf-8",
) -> Trajectory:
    """A `Trajectory` from a log with one row for each step.

    Each argument names a column, in any letter case. None takes the column that has the argument's
    own name, if there is one. Every row that is not blank becomes a step, or raises an error that
    names its file and line. Gamma discounts by row, whatever time lies between rows.

    Args:
        source: A pandas, Polars or Arrow table, a dict of columns or a Minari dataset. Or the path
            of a CSV, TSV, JSON Lines or Parquet file, or a glob of them. Files need the
            extra ``logs``.
        state: The state that the step leaves; a list for several columns.
        reward: What the step pays.
        action: What was done.
        episode: What groups the rows, such as a customer; a list for several columns.
        time: What orders an episode's rows; a list for several columns, the coarsest first. Rows
            stay in their order where times are equal, and without any or with False.
        next_state: Without it, that is the state of the episode's next row.
        terminated: Whether nothing follows the step. Or True if every episode ran to its end, or
            False if all were truncated.
        truncated: Whether the episode was truncated after the step.
        time_format: How times are written, as for ``strptime``. With several columns, it is of
            all with spaces between, or else of each that it fits.
        encoding: The encoding of a text file.

    Example:
        >>> log = {"user": [1, 2, 1], "state": ["new", "new", "old"], "reward": [1, 3, 4]}
        >>> read_log(log, episode="user", terminated=True).estimate(1).start.value
        4.0
    """
    if hasattr(source, "iterate_episodes"):
        return read_minari(source)
    _check_text_options(time_format, encoding)
    all_ended = bool(terminated) if isinstance(terminated, bool | np.bool_) else None
    named: dict[str, Any] = {"state": state, "reward": reward, "action": action}
    named |= {"episode": episode, "next_state": next_state, "truncated": truncated}
    if time is not False:
        named["time"] = time
    if all_ended is None:
        named["terminated"] = terminated
    wanted = _wanted(named)
    if isinstance(source, str | os.PathLike):
        from gym_loop._logs.formats import read_files  # Only files need PyArrow.

        columns = select(read_files(os.path.expanduser(source), wanted, encoding), wanted)
    else:
        columns = select([as_table(source)], wanted)
    if time_format is not None and "time" not in columns:
        raise ValueError(f"time_format={time_format!r} needs a column of times: pass time=")
    order = _order(columns, time_format, time_was_named=time is not None)
    return Trajectory._of(_steps(columns, order, all_ended))


def _check_text_options(time_format: Any, encoding: Any) -> None:
    if not isinstance(time_format, str | None):
        raise TypeError(f"time_format must be text, such as '%d/%m/%Y', got {time_format!r}")
    try:
        "a".encode(encoding)
    except (LookupError, TypeError):
        raise ValueError(f"encoding must be one such as 'cp1252', got {encoding!r}") from None


def _wanted(named: dict[str, Any]) -> list[Wanted]:
    wanted = []
    for argument, given in named.items():
        names = given if isinstance(given, list | tuple) else [argument if given is None else given]
        several = argument in ("state", "episode", "time", "next_state")
        if not names or (len(names) > 1 and not several):
            raise ValueError(f"{argument} must name one column, got {given!r}")
        wanted += [Wanted(argument, name, required=given is not None) for name in names]
    return wanted


class _Order(NamedTuple):
    """The log's rows by episode and time.

    Attributes:
        rows: Their positions in the log.
        lasts: Whether each is the last of its episode.
        time: As `Steps` has it.
    """

    rows: Array
    lasts: Array
    time: Array | None
    notes: tuple[Note, ...] = ()


def _order(columns: _Columns, time_format: str | None, time_was_named: bool) -> _Order:
    """Sort the rows by episode and time, and warn where their order is in doubt."""
    episodes = _episodes(columns)
    if "time" not in columns:
        rows = np.argsort(episodes, kind="stable")
        # Ids say nothing of when episodes were. Without ids, the rows' order is that of time.
        time = np.zeros(len(rows), np.uint8) if "episode" in columns else None
        return _Order(rows, _lasts(episodes[rows]), time)

    where = columns["time"][0].where
    times = read_times(columns.pop("time"), time_format)
    latest = int(times.ranks.max())
    keys = episodes.astype(np.int64) * (latest + 1) + times.ranks
    rows = np.argsort(keys)
    if (tied := ~_lasts(keys[rows])).any():
        rows = np.argsort(keys, kind="stable")  # It is slower, and only ties need it.
        count = np.count_nonzero(tied | np.roll(tied, 1))
        warnings.warn(
            f"{plural(int(count), 'row')} share their time with another of their episode, and keep "
            f"their order. One is at {where(rows[tied.argmax() + 1])}. If that is not the order of "
            "the steps, name a finer time, or every column of the episode.",
            stacklevel=3,
        )
    lasts = _lasts(episodes[rows])
    if not time_was_named and (moved := (rows[1:] < rows[:-1]) & ~lasts[:-1]).any():
        warnings.warn(
            f"The column called time changed the order of the rows, as at "
            f"{where(rows[moved.argmax()])}. Pass time='time' if it should, or time=False to keep "
            "their order.",
            stacklevel=3,
        )
    time = times.ranks.astype(np.min_scalar_type(latest))[rows]
    return _Order(rows, lasts, time, uneven_times(times, rows, lasts))


def _episodes(columns: _Columns) -> Array:
    """The rank of each row's episode by name, so that the order of the rows changes nothing."""
    if "episode" not in columns:
        return np.zeros(len(columns["state"][0].cells), np.intc)
    ids, codes = columns["episode"][0].distinct
    if len(columns["episode"]) == 1 and set(map(type, ids)) == {int}:  # They need no naming.
        return np.asarray(np.argsort(sort_order(ids)).astype(np.intc)[codes])
    names, (rows,) = rows_of([columns["episode"]])
    ranks: Array = np.argsort(sort_order(names[1:])).astype(np.intc)[rows - 1]
    return ranks


def _lasts(keys: Array) -> Array:
    return np.append(keys[1:] != keys[:-1], True)


def _ends(columns: _Columns, order: _Order, all_ended: bool | None) -> tuple[Array, Array]:
    """Whether the log says that each step terminated, and that it was truncated."""
    rows, lasts = order.rows, order.lasts

    def flags(name: str) -> Array:
        return columns[name][0].flags()[rows] if name in columns else np.zeros_like(lasts)

    is_truncated = flags("truncated")
    is_terminated = lasts & ~is_truncated if all_ended else flags("terminated")
    if "episode" in columns:
        if all_ended is None and "terminated" not in columns and (lasts & ~is_truncated).any():
            raise ValueError(_WHICH_END)
        if (early := is_terminated & ~lasts).any():
            first = early.argmax()
            raise ValueError(
                f"{columns['terminated'][0].where(rows[first])}: the episode has terminated, yet "
                f"it has a later step at {columns['episode'][0].where(rows[first + 1])}"
            )
    elif all_ended:
        warnings.warn("With no episode column, the whole log is one episode.", stacklevel=4)
    return is_terminated, is_truncated


def _steps(columns: _Columns, order: _Order, all_ended: bool | None) -> Steps:
    """The steps of a log's columns, in the given ``order``."""
    rows = order.rows
    rewards = columns["reward"][0].numbers()[rows]
    is_terminated, is_truncated = _ends(columns, order, all_ended)
    over = is_terminated | is_truncated | order.lasts

    if "next_state" in columns:
        if len(columns["next_state"]) != len(columns["state"]):
            raise ValueError(f"next_state must name {len(columns['state'])} columns, as state does")
        goes_on = np.empty_like(over)
        goes_on[rows] = ~over
        states, both = rows_of([columns["state"], columns["next_state"]], required=goes_on)
        state, next_state = (column[rows] for column in both)
    else:
        states, (state,) = rows_of([columns["state"]])
        state = state[rows]
        next_state = np.roll(state, -1) * ~over
    actions, action = [None], np.zeros(len(rows), np.intc)
    if "action" in columns:
        actions, (action,) = rows_of([columns["action"]])
        action = action[rows]
    if "episode" in columns or not next_state[-1]:
        is_truncated |= order.lasts & ~is_terminated
    return Steps(
        origin=Origin(discount_notes=order.notes, is_valued_whole=True),
        state_names=states,
        action_names=actions,
        state=state,
        action=action,
        reward=rewards,
        next_state=next_state,
        terminated=is_terminated,
        truncated=is_truncated,
        begins=np.roll(over, 1),
        paused=np.zeros(len(rows), dtype=bool),
        time=order.time,
    )
