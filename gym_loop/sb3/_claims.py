"""Whose a folder is: which run's files it holds, and whether that run is still writing them."""

import itertools
import os
import shutil
import warnings
import weakref
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from gym_loop._base.files import DRAFTS, write_whole
from gym_loop.sb3 import _clock, _model_file

HISTORIES, SUMS = ("training.npz", "evaluations.npz"), "training_sums.npz"
_OWNER, _LOCK = ".gym_loop_run", ".gym_loop_lock"
_FILES = (*HISTORIES, SUMS, _model_file.STATISTICS, _model_file.MODEL)
_claims: "weakref.WeakSet[Claim]" = weakref.WeakSet()


class Claim:
    """One callback's hold on a folder, for one call of ``learn``. A killed process holds nothing.

    Attributes:
        adopted: Whether the folder had files of no known run, which are now this one's.
    """

    def __init__(self, folder: Path, model: Any) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.adopted = folder, False
        self._model, self._call = model, model.start_time
        self._lock: Any = FileLock(folder / _LOCK, timeout=0, thread_local=False)
        for other in [claim for claim in _claims if claim.folder == folder]:
            if other._model is model and other._call == self._call:
                self._lock = other._lock
            elif other._model is model or not _clock.is_learning(other._model):
                other.release()  # Its training ended in an exception.
        try:
            self._lock.acquire()
        except Timeout:
            raise RuntimeError(
                f"another run is writing to {folder}: give each run a folder of its own, or end "
                "the other's process first"
            ) from None
        _claims.add(self)

    @property
    def holds(self) -> bool:
        return self in _claims

    def release(self) -> None:
        if self.holds:
            _claims.remove(self)
            self._lock.release()

    def take_over(self, run: str) -> None:
        """Clear up after a kill, and move another run's files out of the way."""
        for draft in self.folder.glob(DRAFTS):
            draft.unlink(missing_ok=True)
        _model_file.mend(self.folder / _model_file.MODEL)
        owner = self.folder / _OWNER
        if owner.exists() and owner.read_bytes() == run.encode():
            return
        files = [file for name in _FILES if (file := self.folder / name).exists()]
        self.adopted = bool(files) and not owner.exists() and _clock.has_trained(self._model)
        if files and not self.adopted:
            set_aside([*files, owner], f"{self.folder} has the files of another model.")
        write_whole(owner, lambda file: file.write(run.encode()))


def set_aside(files: Iterable[Path], why: str, copy: bool = False) -> None:
    """Into ``previous/``; if that would replace anything, into ``previous/2/``, and so on."""
    if not (files := [file for file in files if file.exists()]):
        return
    previous = files[0].with_name("previous")
    places = itertools.chain([previous], (previous / str(n) for n in itertools.count(2)))
    place = next(x for x in places if not any((x / file.name).exists() for file in files))
    place.mkdir(parents=True, exist_ok=True)
    for file in files:
        if copy:
            with open(file, "rb") as original:
                write_whole(place / file.name, partial(shutil.copyfileobj, original))
        else:
            os.replace(file, place / file.name)
    names = ", ".join(file.name for file in files if not file.name.startswith("."))
    warnings.warn(f"{why} Set aside in {place}: {names}.", stacklevel=2)
