"""What a callback keeps on disk: the history, the best model and the training steps' sums."""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from gym_loop._base.checks import Array
from gym_loop._base.interrupts import uninterrupted
from gym_loop._estimators.files import write_archive, write_npz
from gym_loop.sb3 import _clock, _model_file
from gym_loop.sb3._claims import HISTORIES, SUMS, Claim, set_aside

PathLike = str | os.PathLike[str]
History = dict[str, Array]
T = TypeVar("T")


class RunFolder:
    """One callback's view of its ``log_path`` and ``best_model_save_path``, if it has them.

    It is open during a call of ``learn``. Its attributes change only once the files have.

    Attributes:
        history: By key, a number for each row; NaN where the row has none.
        best_timestep: When the best model was saved; None if there is none.
    """

    def __init__(self) -> None:
        self.history: History = {}
        self.best_timestep: int | None = None
        self.history_file: Path | None = None
        self.model_file: Path | None = None
        self.sums_file: Path | None = None
        self._model: Any = None
        self._claims: list[Claim] = []
        self._known: dict[Path, Any] = {}  # How each file was, when we last read or wrote it.

    def open(self, model: Any, history_file: PathLike | None, best_folder: PathLike | None) -> bool:
        """Go on from where ``model`` is. True if it is the one that was here last time."""
        self.close()
        if not (same := model is self._model):
            self._model, self._known, self.history, self.best_timestep = model, {}, {}, None
        self.history_file = None if history_file is None else _absolute(history_file)
        self.model_file = (
            None if best_folder is None else _absolute(best_folder) / _model_file.MODEL
        )
        folders = [file.parent for file in (self.model_file, self.history_file) if file]
        places = [folder / SUMS for folder in folders]
        run = _clock.start(model)
        try:
            for folder in dict.fromkeys(folders):  # All are ours before any is changed.
                self._claims.append(Claim(folder, model))
            for claim in self._claims:
                claim.take_over(run)
                if claim.adopted:
                    _catch_up(model, claim.folder)
            self.sums_file = min(places, key=lambda file: not file.exists(), default=None)
            if self.history_file:
                self._resume_history(self.history_file)
        except BaseException:
            self.close()
            raise
        return same

    def close(self) -> None:
        while self._claims:
            self._claims.pop().release()

    @property
    def is_ours(self) -> bool:
        """False if training ended in an exception, and another run has come since."""
        return all(claim.holds for claim in self._claims)

    def has_changed(self, file: Path | None) -> bool:
        """Whether anyone else, such as the other callback, has written or removed it."""
        return file is not None and self._known.get(file, ()) != _signature(file)

    @property
    def n_rows(self) -> int:
        return len(self.history.get("timesteps", ()))

    def add_row(self, metrics: dict[str, float]) -> None:
        """For the present timestep, over any row that it has already. A NaN replaces nothing."""
        row = {"timesteps": (now := _clock.now(self._model)), **metrics}
        n = int(np.searchsorted(self.history.get("timesteps", []), now))
        history = {}
        for key in self.history | row:
            column = self.history.get(key, np.full(n, math.nan))
            latest = row.get(key, math.nan)
            if math.isnan(latest) and len(column) > n:
                latest = column[n]
            history[key] = np.append(column[:n], latest) if n else np.array([latest])
        if self.history_file:
            write_npz(self.history_file, history)
        self.history = history

    def save_best(self, adopt: Callable[[], None]) -> None:
        """``adopt`` is called if the file changes, whatever error or Ctrl-C comes with that."""
        file = self.model_file
        before = file and _signature(file)
        with uninterrupted():
            try:
                if file:
                    _model_file.save(self._model, file)
            finally:
                if file is None or _signature(file) != before:
                    self._note(file)
                    self.best_timestep = _clock.now(self._model)
                    adopt()

    def copy_best(self, why: str) -> None:
        assert self.model_file is not None
        set_aside([self.model_file, self.model_file.with_name(_model_file.STATISTICS)], why, True)

    def load_best(self) -> Any:
        """The saved model, which can only predict; None if there is none."""
        assert self.model_file is not None
        saved, self.best_timestep = None, None
        if self.model_file.exists():
            with _or_set_aside(self.model_file, self.model_file.with_name(_model_file.STATISTICS)):
                saved, self.best_timestep = _model_file.load(self.model_file, self._model)
        self._note(self.model_file)
        return saved

    def save_sums(self, snapshot: Callable[[], dict[str, Any]]) -> None:
        if self.sums_file:
            write_archive(self.sums_file, snapshot())
            self._note(self.sums_file)

    def load_sums(self, restore: Callable[[Path], T]) -> T | None:
        file, restored = self.sums_file, None
        if file and file.exists():
            with _or_set_aside(file):
                restored = restore(file)
        self._note(file)
        return restored

    def _note(self, file: Path | None) -> None:
        if file:
            self._known[file] = _signature(file)

    def _resume_history(self, file: Path) -> None:
        self.history, now = _read_history(file)[0], _clock.now(self._model)
        if self.n_rows and (last := self.history["timesteps"][-1]) > now:
            why = f"Training goes on from timestep {now:,}, but its history had reached {last:,}."
            set_aside([file], why, copy=True)
            earlier = self.history["timesteps"] <= now
            self.history = {key: column[earlier] for key, column in self.history.items()}
            write_npz(file, self.history)


def _read_history(file: Path) -> tuple[History, int]:
    """In one line, even if its timesteps begin again; and what its last ones were raised by."""
    if file.exists():
        with _or_set_aside(file), open(file, "rb") as content:
            history: History = dict(np.load(content))
            steps = history["timesteps"].astype(int)
            if any(x.shape != (len(steps),) or x.dtype.kind not in "if" for x in history.values()):
                raise ValueError("it does not have a number under each key for each timestep")
            offsets = np.append(0, np.cumsum(steps[:-1] * (np.diff(steps) <= 0)))
            return history | {"timesteps": steps + offsets}, int(offsets[-1])
    return {}, 0


def _catch_up(model: Any, folder: Path) -> None:
    """Set the clock of a model that was saved without one, by the histories that it wrote."""
    for name in HISTORIES:
        history, offset = _read_history(folder / name)
        last = int(np.max(history.get("timesteps", 0), initial=0))
        _clock.advance(model, offset + model.num_timesteps if model.num_timesteps else last)


@contextmanager
def _or_set_aside(file: Path, *companions: Path) -> Iterator[None]:
    """A file that cannot be used must neither stop training nor be overwritten."""
    try:
        yield
    except Exception as error:  # Damage surfaces as nearly any type, from zipfile on.
        why = f"{file} is damaged, or does not fit this run ({error}). Training goes on without it."
        set_aside([file, *companions], why)


def _absolute(path: PathLike) -> Path:
    return Path(path).resolve()


def _signature(file: Path) -> tuple[int, int, int] | None:
    status = file.stat() if file.exists() else None
    return status and (status.st_ino, status.st_mtime_ns, status.st_size)
