"""The container of a saved estimator: an .npz file with one JSON header and float arrays."""

import json
import math
import os
import zipfile
from typing import Any

import numpy as np

from gym_loop._base.checks import Array, as_count
from gym_loop._base.files import write_whole
from gym_loop._estimators.kernel import Snapshot
from gym_loop._estimators.segments import BLOCKS_PER_WINDOW, block_size
from gym_loop._steps import packed

FORMAT = "gym_loop estimator"
VERSION = 3


class ArchiveError(ValueError):
    """A sound file that cannot be opened here."""


def write_npz(path: str | os.PathLike[str], arrays: dict[str, Any]) -> None:
    write_whole(path, lambda file: np.savez(file, **arrays))


def write_archive(path: str | os.PathLike[str], snapshot: Snapshot) -> None:
    """Write a snapshot: its arrays as members, and all else as the JSON header."""
    arrays = {key: x.astype(float) for key, x in snapshot.items() if isinstance(x, np.ndarray)}
    plain = {key: x for key, x in snapshot.items() if key not in arrays}
    header = json.dumps(
        {"format": FORMAT, "version": VERSION, **plain}, allow_nan=False, default=packed.to_json
    )
    write_npz(path, {"header": np.frombuffer(header.encode(), dtype=np.uint8), **arrays})


def read_archive(archive: zipfile.ZipFile, max_bytes: int) -> Snapshot:
    """Read a snapshot back. A file that declares more than ``max_bytes`` is refused unread."""
    members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
    if (size := sum(member.file_size for member in members.values())) > max_bytes:
        raise ArchiveError(f"it declares {size:,} bytes, more than max_bytes={max_bytes:,}")
    if "header" not in members:
        raise ArchiveError(f"it is not a saved estimator: it holds {sorted(members)[:8]}")
    text = _read_array(archive, members.pop("header")).tobytes()
    header: Snapshot = json.loads(text, object_hook=packed.from_json)
    if header["format"] != FORMAT:
        raise ArchiveError(f"it is not a saved estimator: its format is {header['format']!r}")
    if header["version"] not in range(1, VERSION + 1):
        raise ArchiveError(
            f"it has format version {header['version']!r}, and this release reads up to "
            f"{VERSION}: upgrade to a newer gym_loop"
        )
    return header | {name: _read_array(archive, member) for name, member in members.items()}


def _read_array(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Array:
    """Read one array. Unlike ``np.load``, this allocates by the member's size, not by its shape."""
    with archive.open(member) as file:
        np.lib.format.read_magic(file)
        shape, by_column, dtype = np.lib.format.read_array_header_1_0(file)
        data = file.read(member.file_size)
    if math.prod(shape) * dtype.itemsize != len(data):
        raise ValueError(f"{member.filename} declares the shape {shape} in {len(data):,} bytes")
    return np.frombuffer(data, dtype).reshape(shape, order="F" if by_column else "C")


def up_to_date(saved: Snapshot) -> Snapshot:
    """Migrate a file of any version to the current format. TD's files need no migration."""
    if saved["kind"] != "td":
        for migrate in (_from_version_1, _from_version_2)[int(saved["version"]) - 1 :]:
            saved = migrate(saved)
    return saved


def _from_version_2(saved: Snapshot) -> Snapshot:
    """Migrate a file of version 2.

    It did not tell which rewards came with a termination, so any of them is taken to be one that
    can come again.
    """
    blocks = np.array(saved["blocks"], dtype=float)
    return saved | {"blocks": np.hstack([blocks, blocks[:, 1:3]])}


def _from_version_1(saved: Snapshot) -> Snapshot:
    """Migrate a file of version 1, which kept its latest segments unsummed."""
    size = block_size(saved["settings"]["window"])
    first = max(saved["n_steps"] // size - BLOCKS_PER_WINDOW, 0)
    row, end, reward, decay, step = saved["pending"].T
    if not ((step >= 0) & (step <= saved["n_steps"])).all():
        raise ValueError("pending has a step that was never taken")
    pending = np.column_stack([row, end, np.ones(len(row)), reward, decay, np.zeros((len(row), 3))])
    sums, blocks, parts = saved["sums"], [], []
    for number, (block, extremes) in enumerate(
        zip(saved["blocks"], saved["extremes"], strict=True)
    ):
        in_block, n = step // size == first + number, as_count("parts", sum(block["parts"]))
        if n > len(sums):
            raise ValueError("blocks does not match sums")
        cells, sums = np.vstack([sums[:n], pending[in_block]]), sums[n:]
        # What it did not count gets the safe guess: any loop may have ended, and all may overlap.
        parts.append(np.column_stack([cells, cells[:, 2] * (cells[:, 0] == cells[:, 1])]))
        returns = (reward / decay)[in_block & (row == end) & (decay > 0)]
        seen = returns.min(initial=extremes[2]), returns.max(initial=extremes[3])
        most_open = len(saved["states"]) + 1 if saved["kind"] == "loop" else 1
        blocks.append([len(cells), *extremes[:2], *seen, block["terminated"], most_open])
    if len(sums):
        raise ValueError("blocks does not match sums")
    migrated = saved | {"blocks": blocks, "sums": np.vstack(parts)}
    if not saved["solve_at"]:
        del migrated["running"]
    return migrated
