"""Keeps the best model. One that is saved is deleted only by a model that has beaten it."""

import math
from pathlib import Path

from stable_baselines3.common.base_class import BaseAlgorithm

from gym_loop._base.files import set_aside, signature
from gym_loop._base.interrupts import uninterrupted
from gym_loop._policies.sb3 import normalizers_of
from gym_loop.sb3 import _clock, _model_file
from gym_loop.sb3._scores import Score
from gym_loop.sb3._weights import Weights, observation_statistics


class BestModel:
    """The best model so far: the one in the run's folder if there is one, whoever saved it.

    Attributes:
        exists: Whether there is one.
        weights: What it acts with; None if the live model cannot take them.
        timestep: When it was found, in the timesteps of the whole run.
        score: What is known of it. Of a model that someone else has saved, that is nothing yet.
        is_measured: Whether the callback has evaluated it.
        is_protected: Whether a fair comparison is impossible, so that it must never be deleted.
    """

    exists: bool
    is_protected: bool
    weights: Weights | None
    timestep: int | None

    def __init__(self) -> None:
        self._file: Path | None = None
        self._signature: object = None
        self._forget()

    def refresh(self, file: Path | None, model: BaseAlgorithm) -> None:
        """Read the saved model, if anyone else has written or removed its file."""
        if file == self._file and signature(file) == self._signature:
            return
        self._forget()
        if file and signature(file):
            self._read(file, model)
        self._file, self._signature = file, signature(file)

    def replace(self, model: BaseAlgorithm, score: Score, is_beaten: bool) -> None:
        """Make ``model`` the best. The old file goes to ``previous/`` unless it ``is_beaten``.

        The attributes describe the file afterwards, whatever error or Ctrl-C comes in between.
        """
        file, weights = self._file, Weights.of(model)
        if file and self.exists and (self.is_protected or not is_beaten):
            set_aside(_files_of(file), None, copy=True)
        with uninterrupted():
            try:
                if file:
                    _model_file.save(model, file, score.training_return)
            finally:
                if file is None or signature(file) != self._signature:
                    self.exists, self.is_measured, self.is_protected = True, True, False
                    self.weights, self.score, self.timestep = weights, score, _clock.now(model)
                    self._signature = signature(file)

    def _forget(self) -> None:
        self.exists = self.is_measured = self.is_protected = False
        self.weights = None
        self.timestep = None
        self.score = Score()

    def _read(self, file: Path, model: BaseAlgorithm) -> None:
        """Take a saved model as the best, or set its file aside if that is damaged."""
        try:
            saved = _model_file.load(file, model)
        except _model_file.Damaged as error:
            set_aside(_files_of(file), f"{file} is damaged ({error}). Training goes on without it.")
            return
        self.exists, self.weights, self.timestep = True, saved.weights, saved.timestep
        if not math.isnan(saved.training_return):
            self.score = Score(training_return=saved.training_return)
        # SB3's callback saves no statistics. With the present ones, the model may do worse.
        n_needed = len(observation_statistics(normalizers_of(model)))
        self.is_protected = saved.weights is None or len(saved.weights.statistics) != n_needed


def _files_of(model_file: Path) -> list[Path]:
    return [model_file, model_file.with_name(_model_file.STATISTICS)]
