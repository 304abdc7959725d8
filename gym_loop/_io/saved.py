"""Opens saved estimators, of every format version."""

import os
import zipfile

import numpy as np

from gym_loop._checks import as_count
from gym_loop._core.archive import ArchiveError, read_archive
from gym_loop._core.kernel import Snapshot
from gym_loop._core.schedule import BLOCKS_PER_WINDOW, block_size
from gym_loop._estimators import KINDS, Estimator


def load(path: str | os.PathLike[str], *, max_bytes: int = 2**30) -> Estimator:
    """The estimator that ``save`` wrote to ``path``, ready to go on. No code in the file is run.

    Args:
        path: The file.
        max_bytes: A file that declares more than this, unpacked, is refused unread.

    Raises:
        ValueError: If the file is damaged, foreign, too large, or of a newer format.
    """
    max_bytes = as_count("max_bytes", max_bytes)
    with open(path, "rb") as file, np.errstate(all="ignore"):
        try:
            saved = read_archive(zipfile.ZipFile(file), max_bytes)
            estimator = KINDS[saved["kind"]](**saved["settings"])
            if saved["version"] == 1 and saved["kind"] != "td":
                saved = _from_version_1(saved)
            estimator._kernel.restore(saved)
        except ArchiveError as error:
            raise ValueError(f"cannot load {path}: {error}") from None
        except Exception as error:  # Damage surfaces as nearly any type, from zipfile on.
            raise ValueError(
                f"cannot load {path}: it is damaged, or not a saved estimator ({error!r})"
            ) from error
    return estimator


def _from_version_1(saved: Snapshot) -> Snapshot:
    """Version 1 kept its latest segments unsummed, and when to solve next."""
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
        own, n = step // size == first + number, as_count("parts", sum(block["parts"]))
        if n > len(sums):
            raise ValueError("blocks does not match sums")
        cells, sums = np.vstack([sums[:n], pending[own]]), sums[n:]
        # What it did not count gets the safe guess: any loop may have ended, and all may overlap.
        parts.append(np.column_stack([cells, cells[:, 2] * (cells[:, 0] == cells[:, 1])]))
        returns = (reward / decay)[own & (row == end) & (decay > 0)]
        seen = returns.min(initial=extremes[2]), returns.max(initial=extremes[3])
        most_open = len(saved["states"]) + 1 if saved["kind"] == "loop" else 1
        blocks.append([len(cells), *extremes[:2], *seen, block["terminated"], most_open])
    if len(sums):
        raise ValueError("blocks does not match sums")
    migrated = saved | {"blocks": blocks, "sums": np.vstack(parts)}
    if not saved["solve_at"]:
        del migrated["running"]
    return migrated
