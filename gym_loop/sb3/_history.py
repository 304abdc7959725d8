"""A callback's history: an ``.npz`` file with one row for each evaluation."""

import io
import math
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from gym_loop._base.checks import Array
from gym_loop._base.files import is_present, set_aside, signature
from gym_loop._base.histories import restart_offsets
from gym_loop._estimators.files import write_npz


class History:
    """The rows of a history. They change only once the file has.

    Attributes:
        file: Where they are kept; None if nowhere.
        columns: By key, a number or a list of numbers for each row. NaN pads what is missing.
        offset: What the last rows' timesteps were raised by, where those had begun again from 0.
    """

    def __init__(self, file: Path | None) -> None:
        self.file, self.offset = file, 0
        self.columns: dict[str, Array] = {}
        if file and is_present(file):
            content = file.read_bytes()  # An error of the system says nothing against the file.
            try:
                self._parse(content)
            except (zipfile.BadZipFile, ValueError, KeyError, EOFError) as error:
                set_aside([file], f"{file} is damaged ({error}). Training goes on without it.")
        self._signature = signature(file)

    @property
    def has_changed(self) -> bool:
        """Whether anyone else has written the file since it was last read or written here."""
        return signature(self.file) != self._signature

    def __len__(self) -> int:
        return len(self.columns.get("timesteps", ()))

    @property
    def last_timestep(self) -> int:
        return int(self.columns["timesteps"][-1]) if len(self) else 0

    def go_back_to(self, timestep: int) -> None:
        """Drop the rows after ``timestep``, and keep a copy of the longer history."""
        if not (self.file and self.last_timestep > timestep):
            return
        why = (
            f"Training goes on from timestep {timestep:,}, but its history had reached "
            f"{self.last_timestep:,}."
        )
        set_aside([self.file], why, copy=True)
        earlier = self.columns["timesteps"] <= timestep
        self._write({key: column[earlier] for key, column in self.columns.items()})

    def add(self, timestep: int, entries: Mapping[str, Any], replaces: bool = False) -> None:
        """Add a row. If it ``replaces``, it takes the place of any that this timestep has."""
        if self.file is None:
            return
        row = {"timesteps": timestep, **entries}
        n_before = len(self) - (replaces and len(self) > 0 and self.last_timestep == timestep)
        columns = {}
        for key in self.columns | row:
            latest = np.array([row.get(key, math.nan)])
            before = self.columns.get(key, np.full(n_before, math.nan))[:n_before]
            columns[key] = _stacked(before, latest)
        self._write(columns)

    def _write(self, columns: dict[str, Array]) -> None:
        assert self.file is not None
        write_npz(self.file, columns)
        self.columns, self._signature = columns, signature(self.file)

    def _parse(self, content: bytes) -> None:
        """Read the columns of a file, ours or SB3's, and make its timesteps rise throughout."""
        with np.lib.npyio.NpzFile(io.BytesIO(content)) as archive:
            columns = dict(archive)
        steps = columns["timesteps"].astype(int)
        for key, column in columns.items():
            if column.dtype.kind not in "bif" or not column.ndim or len(column) > len(steps):
                raise ValueError(f"{key} does not have numbers for each timestep")
            # SB3 adds a row of successes only once episodes have had one.
            columns[key] = _stacked(np.full(len(steps) - len(column), math.nan), column)
        offsets = restart_offsets(steps)
        self.columns, self.offset = columns | {"timesteps": steps + offsets}, int(offsets[-1])


def _stacked(upper: Array, lower: Array) -> Array:
    """The rows of two columns in one. Where rows are lists, NaN pads the shorter ones."""
    if not len(upper):
        return lower
    if upper.ndim == lower.ndim == 1:
        return np.concatenate([upper, lower])
    tables = [x.reshape(len(x), math.prod(x.shape[1:])) for x in (upper, lower)]
    width = max(table.shape[1] for table in tables)
    for i, table in enumerate(tables):
        if table.shape[1] < width:
            tables[i] = np.hstack([table, np.full((len(table), width - table.shape[1]), math.nan)])
    return np.concatenate(tables)
