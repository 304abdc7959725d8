"""Fills a new kernel from a snapshot, trusting no number in it."""

from typing import Any

import numpy as np

from gym_loop._checks import Array, as_count
from gym_loop._core.kernel import MAX_REWARD, NEVER, History, Kernel, Mark, as_flag, as_reward
from gym_loop._core.moments import Seen, Sums
from gym_loop._core.schedule import move_window, set_tallies
from gym_loop._core.segments import SegmentKernel
from gym_loop._core.states import CUTS, START, UNTRACKED, to_state
from gym_loop._core.td import TDKernel
from gym_loop._estimators.archive import Snapshot

# The bounds of a column, and whether it holds whole numbers.
_Bounds = tuple[float, float, bool]
_RETURN = (-MAX_REWARD * 1e40, MAX_REWARD * 1e40, False)
_ANY, _SQUARE = (-1e300, 1e300, False), (0, 1e300, False)
_ROUNDING = 1e-9


def restore(kernel: Kernel, saved: Snapshot) -> None:
    kernel.n_steps = int(table_of("n_steps", [saved["n_steps"]], count=(0, NEVER / 2, True))[0, 0])
    kernel.overflowed = as_flag("overflowed", saved["overflowed"])
    states = [to_state(state) for state in saved["states"]]
    if len(states) > kernel.max_states:
        raise ValueError(f"states has {len(states)} entries, but max_states={kernel.max_states}")
    for state in states:
        kernel.admit(state)
    if kernel.index.states[1:] != states:
        raise ValueError("states has an entry twice, or does not begin with the chosen ones")

    history = kernel.history = History(**saved["history"])
    history.first_state = None if history.first_state is None else to_state(history.first_state)
    history.starts = list(map(to_state, history.starts))
    for name in ("n_ended", "n_terminated", "n_gaps"):
        setattr(history, name, as_count(name, getattr(history, name)))
    for name in ("starts_vary", "aliased"):
        setattr(history, name, as_flag(name, getattr(history, name)))

    for entry in saved["streams"]:
        stream = kernel.stream(entry["id"])
        stream.at_reset = as_flag("at_reset", entry["at_reset"])
        row = int(table_of("streams", [entry["row"]], row=_rows(kernel, UNTRACKED))[0, 0])
        if entry["state"] is not None:
            stream.state = to_state(entry["state"])
            if row != UNTRACKED and kernel.index.states[row] != stream.state:
                raise ValueError(f"streams: the row {row} is not that of {stream.state!r}")
            stream.mark = None if row == UNTRACKED else Mark(kernel.tallies[row])
    if len(kernel.streams) != len(saved["streams"]):
        raise ValueError("streams has an id twice")
    if isinstance(kernel, SegmentKernel):
        _restore_sums(kernel, saved)
        _restore_marks(kernel, saved)
    elif isinstance(kernel, TDKernel):
        _restore_td(kernel, saved)


def table_of(name: str, given: Any, **columns: _Bounds) -> Array:
    """``given`` as a table whose columns are within their bounds."""
    table = np.asarray(given, dtype=float)
    if table.size and table.shape[1:] != (len(columns),) and (table.ndim, len(columns)) != (1, 1):
        raise ValueError(f"{name} must have {len(columns)} columns, got the shape {table.shape}")
    table = table.reshape(-1, len(columns))
    for (title, (low, high, whole)), column in zip(columns.items(), table.T, strict=True):
        good = (low <= column) & (column <= high) & ((column.round() == column) | (not whole))
        if not good.all():
            bad = f"{name} has the {title} {column[~good][0]:g}"
            if title in ("row", "end"):
                raise ValueError(f"{bad}, a state that the file does not have")
            raise ValueError(f"{bad}, where {low:g} to {high:g} is possible")
    return table


def _rows(kernel: Kernel, least: int) -> _Bounds:
    return least, len(kernel.tallies) - 1, True


def _restore_sums(kernel: SegmentKernel, saved: Snapshot) -> None:
    segments, extreme = (0, 2 * kernel.n_steps, True), (-np.inf, np.inf, False)
    sums = Sums(
        *table_of(
            "sums",
            saved["sums"],
            row=_rows(kernel, CUTS),
            end=_rows(kernel, UNTRACKED),
            size=(1, *segments[1:]),
            reward=_RETURN,
            decay=(-_ROUNDING, 1 + _ROUNDING, False),
            scatter=(0, segments[1], False),
            slope=_ANY,
            residual=_SQUARE,
            final=segments,
        ).T
    )
    if (sums.row == UNTRACKED).any():
        raise ValueError(f"sums has the row {UNTRACKED}, a state that the file does not have")
    if not (np.sqrt(sums.scatter) * np.abs(sums.slope) <= _RETURN[1]).all():
        raise ValueError("sums has a slope that no rewards could give")
    blocks = table_of(
        "blocks",
        saved["blocks"],
        cells=(0, len(sums.row), True),
        **dict.fromkeys(Seen._fields[:4], extreme),
        terminated=(0, 1, True),
        most_open=(0, NEVER, True),
    )
    move_window(kernel, forget=False)
    if len(blocks) != len(kernel.tables) or blocks[:, 0].sum() != len(sums.row):
        raise ValueError("blocks does not match sums and the window")
    for table, (size, *seen) in zip(kernel.tables, blocks.tolist(), strict=True):
        if seen[:2] != [np.inf, -np.inf]:
            table_of("blocks", seen[:2], reward=(-MAX_REWARD, MAX_REWARD, False))
        Seen._make([*seen[:4], bool(seen[4]), int(seen[5])]).write(table)
        table.add_all(sums.select(slice(int(size))))
        sums = sums.select(slice(int(size), None))

    kernel.stale = "running" not in saved
    running = table_of(
        "running",
        saved.get("running", ()),
        row=_rows(kernel, START),
        count=segments,
        numerator=_ANY,
        denominator=(-_ROUNDING, 1e300, False),
        guessed=_ANY,
    )
    figures = np.zeros((len(kernel.tallies), 4))
    figures[running[:, 0].astype(int)] = running[:, 1:]
    set_tallies(kernel, figures)
    kernel.schedule.plan(kernel)


def _restore_marks(kernel: SegmentKernel, saved: Snapshot) -> None:
    streams, step = list(kernel.streams.values()), (0, kernel.n_steps, True)
    tracks = table_of(
        "tracks", saved["tracks"], total=_RETURN, discount=(1e-4, 1, False), clock=step
    )
    if len(tracks) != len(streams):
        raise ValueError(f"tracks has {len(tracks)} lines for {len(streams)} streams")
    for stream, (total, discount, clock) in zip(streams, tracks.tolist(), strict=True):
        stream.total, stream.discount, stream.clock = total, discount, int(clock)
    for position, row, total, discount, clock, began in table_of(
        "marks",
        saved["marks"],
        stream=(0, len(streams) - 1, True),
        row=_rows(kernel, START),
        total=(_RETURN[0] * 1e40, _RETURN[1] * 1e40, False),
        discount=(0, 1e40, False),
        clock=step,
        step=step,
    ).tolist():
        stream, mark = streams[int(position)], Mark(kernel.tallies[int(row)])
        if stream.state is None or discount < stream.discount * (1 - _ROUNDING):
            raise ValueError(f"marks has a segment of row {row:g} that its stream cannot have open")
        if abs(stream.total - total) > _RETURN[1] * discount:
            raise ValueError(f"marks has the total {total:g}, which no rewards could give")
        mark.total, mark.discount, mark.clock, mark.step = total, discount, int(clock), int(began)
        if stream.marks.setdefault(kernel.index.states[int(row)], mark) is not mark:
            raise ValueError(f"marks has the row {row:g} twice in one stream")
        mark.listed = True
        stream.open.append(mark)
    for stream in streams:
        if stream.mark is not None:
            stream.marks[stream.state] = stream.mark


def _restore_td(kernel: TDKernel, saved: Snapshot) -> None:
    rows, counts = _rows(kernel, 1), (1, kernel.n_steps, True)
    values = table_of("values", saved["values"], row=rows, value=_RETURN, count=counts)
    for row, value, count in values.tolist():
        tally = kernel.tallies[int(row)]
        tally.numerator, tally.denominator, tally.count = value, 1.0, int(count)
    rows = _rows(kernel, UNTRACKED)
    starts = table_of("start_counts", saved["start_counts"], row=rows, count=counts)
    kernel.start_counts = dict(starts.astype(int).tolist())
    for stream, (waiting, rewards) in zip(kernel.streams.values(), saved["waiting"], strict=True):
        found = table_of("waiting", waiting, row=rows).ravel().astype(int).tolist()
        stream.waiting = [kernel.tallies[row] if row > 0 else None for row in found]
        stream.rewards = [as_reward(reward) for reward, _ in zip(rewards, found, strict=True)]
        stream.tally, stream.mark = stream.mark.tally if stream.mark else None, None
