"""A segment estimator's working state as the arrays of a saved file. See docs/file-format.md."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gym_loop._archive import Snapshot
from gym_loop._estimators.running import RunningValues
from gym_loop._estimators.track import Track
from gym_loop._inference.ledger import Ledger, pack_segment, unpack_segments
from gym_loop._inference.sums import UNTRACKED, Sums, concatenate

_EXTREMES = ("least_reward", "greatest_reward", "least_return", "greatest_return")


def pack(ledger: Ledger, tracks: list[Track], running: RunningValues | None) -> Snapshot:
    blocks, entries = ledger.blocks.values(), running.rows.items() if running else ()
    marks = [(i, row, *mark) for i, track in enumerate(tracks) for row, mark in track.open.items()]
    return {
        "blocks": [
            {"parts": [len(part.row) for part in block.parts], "terminated": block.terminated}
            for block in blocks
        ],
        "extremes": np.array([[getattr(block, name) for name in _EXTREMES] for block in blocks]),
        "sums": np.column_stack(concatenate([block.sums() for block in blocks])),
        "pending": np.column_stack(unpack_segments(ledger.pending)),
        "tracks": np.reshape([(t.total, t.discount, t.clock) for t in tracks], (-1, 3)),
        "marks": np.reshape(marks, (-1, 6)),
        "running": np.reshape([(row, *entry) for row, entry in entries], (-1, 5)),
    }


def unpack(saved: Mapping[str, Any], ledger: Ledger, tracks: list[Track]) -> RunningValues:
    """Fill an empty ledger, already moved to the saved step, and empty tracks."""
    for name in ("sums", "pending", "tracks", "marks", "running"):
        if not np.isfinite(saved[name]).all():
            raise ValueError(f"{name} holds a number that is not finite")
    for name, rows in (("sums", np.s_[:, :2]), ("pending", np.s_[:, :2]), ("marks", np.s_[:, 1])):
        if ((saved[name][rows] < UNTRACKED) | (saved[name][rows] > len(saved["states"]))).any():
            raise ValueError(f"{name} refers to a state that the file does not have")

    cells = saved["sums"]
    for block, header, extremes in zip(
        ledger.blocks.values(), saved["blocks"], saved["extremes"].tolist(), strict=True
    ):
        block.terminated = header["terminated"]
        for name, extreme in zip(_EXTREMES, extremes, strict=True):
            setattr(block, name, extreme)
        for size in header["parts"]:
            part, cells = cells[:size].T.copy(), cells[size:]
            block.parts.append(Sums(*part[:2].astype(np.int64), *part[2:]))
    if sum(sum(header["parts"]) for header in saved["blocks"]) != len(saved["sums"]):
        raise ValueError("the blocks do not match the sums")

    for row, end, reward, decay, step in saved["pending"].tolist():
        ledger.pending += pack_segment(int(row), int(end), reward, decay, int(step))
    for track, (total, discount, clock) in zip(tracks, saved["tracks"].tolist(), strict=True):
        track.total, track.discount, track.clock = total, discount, int(clock)
    for position, row, total, discount, clock, step in saved["marks"].tolist():
        tracks[int(position)].open[int(row)] = (total, discount, int(clock), int(step))
    return RunningValues({int(row): entry for row, *entry in saved["running"].tolist()})
