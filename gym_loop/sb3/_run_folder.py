"""The folders of one run: whose files they hold, and which of them this callback may write."""

import os
from collections.abc import Iterable
from pathlib import Path

from stable_baselines3.common.base_class import BaseAlgorithm

from gym_loop._base.files import DRAFTS, is_present, set_aside
from gym_loop._base.histories import EVALUATIONS, OWNER, TRAINING
from gym_loop.sb3 import _clock, _model_file, _ownership
from gym_loop.sb3._history import History

PathLike = str | os.PathLike[str]
SUMS = "training_sums.npz"
_FILES = (TRAINING, EVALUATIONS, SUMS, _model_file.STATISTICS, _model_file.MODEL)


class RunFolder:
    """A callback's ``log_path`` and ``best_model_save_path``, for one call of ``learn``.

    A folder with the files of the model's own run is resumed. One that does not say whose it is,
    as when SB3's callback began it, goes to any model that has trained. In every other case the
    files move to ``previous/``.

    Args:
        model: The model that is about to learn.
        history_files: The histories that the callback writes.
        best_folder: Where it saves the best model, if anywhere.

    Attributes:
        run: The name of the model's run.
        model_file: The place of ``best_model.zip``, if there is one.
        sums_file: The place of the transition statistics, if there is one.
    """

    def __init__(
        self, model: BaseAlgorithm, history_files: Iterable[PathLike], best_folder: PathLike | None
    ) -> None:
        files = [Path(file).resolve() for file in history_files]
        self.model_file = None
        folders = [file.parent for file in files]
        if best_folder is not None:
            self.model_file = Path(best_folder).resolve() / _model_file.MODEL
            folders.insert(0, self.model_file.parent)
        self.run, self._call = _clock.start(model), str(model.start_time)
        # All folders are locked before any is changed.
        self._locks = {folder: _ownership.lock(folder) for folder in folders}
        self._folders = list(self._locks)
        for folder in self._folders:
            self._take_over(folder, model)
        places = [folder / SUMS for folder in self._folders]
        self.sums_file = next(filter(is_present, places), places[0] if places else None)
        self._histories = {file: History(file) for file in files}
        for history in self._histories.values():
            history.go_back_to(_clock.now(model))

    def history(self, file: PathLike | None, writer: object) -> History:
        """One of the ``history_files``, which no other callback may write in this call."""
        if file is None:
            return History(None)
        path = Path(file).resolve()
        if self._locks[path.parent].writers.setdefault((self._call, path), id(writer)) != id(
            writer
        ):
            raise ValueError(f"two callbacks would write {path}: give each a log_path of its own")
        return self._histories[path]

    def check(self) -> None:
        """Raise if another run has taken one of the folders. This comes before every write."""
        for folder in self._folders:
            _ownership.check_owner(folder, self.run, self._call)

    @property
    def is_ours(self) -> bool:
        try:
            self.check()
        except RuntimeError:
            return False
        return True

    def unlock(self) -> None:
        """Let other processes have the folders."""
        self._locks.clear()

    def _take_over(self, folder: Path, model: BaseAlgorithm) -> None:
        """Clear up after a kill, and move another run's files out of the way."""
        for draft in folder.glob(DRAFTS):
            draft.unlink(missing_ok=True)
        _model_file.mend(folder / _model_file.MODEL)
        owner = _ownership.owner_of(folder)
        files = [file for name in _FILES if is_present(file := folder / name)]
        if files and not owner and _clock.has_trained(model):
            _catch_up(model, folder)
        elif files and owner[:1] != (self.run,):
            set_aside([*files, folder / OWNER], f"{folder} has the files of another model.")
        _ownership.take_ownership(folder, self.run, self._call)


def _catch_up(model: BaseAlgorithm, folder: Path) -> None:
    """Set the clock of a model that was saved without one, by the histories that it wrote."""
    for name in (TRAINING, EVALUATIONS):
        history = History(folder / name)
        if model.num_timesteps:
            _clock.advance(model, history.offset + model.num_timesteps)
        else:  # SB3 has begun to count from 0 again.
            _clock.advance(model, history.last_timestep)
