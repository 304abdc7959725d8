"""All that a kernel knows, as plain data and tables. See docs/file-format.md."""

from dataclasses import asdict
from typing import Any

import numpy as np

from gym_loop._core.kernel import Kernel
from gym_loop._core.moments import Seen, Sums
from gym_loop._core.segments import SegmentKernel
from gym_loop._core.states import UNTRACKED
from gym_loop._core.td import TDKernel
from gym_loop._estimators.archive import Snapshot


def snapshot(kernel: Kernel) -> Snapshot:
    streams = [
        {
            "id": name,
            "state": s.state,
            "row": _row(s.mark.tally if s.mark else s.tally),
            "at_reset": s.at_reset,
        }
        for name, s in kernel.streams.items()
    ]
    return {
        "n_steps": kernel.n_steps,
        "states": kernel.index.states[1:],
        "overflowed": kernel.overflowed,
        "history": asdict(kernel.history),
        "streams": streams,
        **(_segments(kernel) if isinstance(kernel, SegmentKernel) else {}),
        **(_td(kernel) if isinstance(kernel, TDKernel) else {}),
    }


def _segments(kernel: SegmentKernel) -> Snapshot:
    streams = kernel.streams.values()
    marks = [
        (position, mark.tally.row, mark.total, mark.discount, mark.clock, mark.step)
        for position, stream in enumerate(streams)
        for mark in stream.open
        if mark.step >= 0
    ]
    saved = {
        "blocks": np.array([(table.size, *Seen.of([table])) for table in kernel.tables], float),
        "sums": np.column_stack(Sums.of(kernel.tables)),
        "tracks": np.reshape([(s.total, s.discount, s.clock) for s in streams], (-1, 3)),
        "marks": np.reshape(marks, (-1, 6)),
    }
    if not kernel.stale:
        running = [(t.row, t.count, t.numerator, t.denominator, t.guessed) for t in kernel.tallies]
        saved["running"] = np.array(running)
    return saved


def _td(kernel: TDKernel) -> Snapshot:
    return {
        "values": np.array([(t.row, t.numerator, t.count) for t in kernel.tallies if t.count]),
        "start_counts": list(kernel.start_counts.items()),
        "waiting": [[list(map(_row, s.waiting)), list(s.rewards)] for s in kernel.streams.values()],
    }


def _row(tally: Any) -> int:
    return UNTRACKED if tally is None else int(tally.row)
