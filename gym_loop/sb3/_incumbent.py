"""Keeps the best model, whatever judges it."""

import math
from collections.abc import Callable
from typing import Any

from gym_loop._policies.sb3 import frozen
from gym_loop.sb3._run_folder import RunFolder
from gym_loop.sb3._scores import Score

# For each ``best_by``: the first of these figures that both models have decides.
FIGURES_FOR = {
    "value": ("value", "discounted_return", "episode_return"),
    "episode_return": ("episode_return", "value"),
    "success_rate": ("success_rate", "episode_return", "value"),
}


class Incumbent:
    """The best model so far: the one in the run's folder, if there is one, whoever saved it.

    Args:
        folder: The run's.
        best_by: One of `FIGURES_FOR`.
        n_steps: Gives the number of training steps that models are judged on.
    """

    def __init__(
        self, folder: RunFolder, best_by: str, n_steps: Callable[[], float] = lambda: math.inf
    ) -> None:
        self._folder, self._figures, self._n_steps = folder, FIGURES_FOR[best_by], n_steps
        self.model: Any = None
        self.score: Score | None = None
        self._steps_to_judge, self._has_read = 0, False

    @property
    def value(self) -> float:
        """Its start value; -inf until there is a model."""
        return -math.inf if self.score is None else self.score["value"].value

    def refresh(self) -> None:
        """A model that someone else has saved has no score yet."""
        file, had_read, self._has_read = self._folder.model_file, self._has_read, True
        if file and (not had_read or self._folder.has_changed(file)):
            self.model, self.score = self._folder.load_best(), None
            # If the steps that chose it are gone, it has the benefit of the doubt for this long.
            half = (self._folder.best_timestep or 0) // 2
            self._steps_to_judge = half if self._n_steps() < half else 0

    def challenge(self, model: Any, score: Score, wins: bool = False) -> bool:
        """Save ``model`` if it ``wins`` anyway, or its ``score`` is better. Returns whether so."""
        self.refresh()
        figures = [name for name in self._figures if not math.isnan(score.merit(name))]
        if not figures:
            return False
        if self.model is not None:
            own = self.score = score.of_rival(self.model, self.score)
            if not (wins or _beats(score, own, figures)):
                return False
            if self._steps_to_judge and not score.merit(figures[0]) > own[figures[0]].high:
                if self._n_steps() < self._steps_to_judge and not wins:
                    return False
                self._folder.copy_best("These steps cannot tell if the saved model was better.")
        copy = frozen(model)

        def adopt() -> None:
            self.model, self.score, self._steps_to_judge = copy, score, 0

        self._folder.save_best(adopt)
        return True


def _beats(score: Score, other: Score, figures: list[str]) -> bool:
    for name in figures:
        ours, theirs = score.merit(name), other.merit(name)
        is_tied_rate = name == "success_rate" and ours == theirs  # As when neither ever fails.
        if not (math.isnan(theirs) or is_tied_rate):
            return ours > theirs
    return True
