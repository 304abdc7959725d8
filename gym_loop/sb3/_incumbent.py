"""Keeps the best greedy policy, as the training steps value it."""

import math
from typing import Any

from gym_loop._intervals.results import Estimate
from gym_loop._offline.model import Model
from gym_loop._policies.sb3 import frozen
from gym_loop._steps.states import State
from gym_loop.sb3._greedy import Greedy, Look, value_of
from gym_loop.sb3._run_folder import RunFolder


class Incumbent:
    """The model in a run's folder, whoever saved it.

    It is valued afresh at each look, so that its own luck wears off as steps come.

    Attributes:
        value: Its start value at the latest look; -inf until there is one.
    """

    def __init__(self, folder: RunFolder, greedy: Greedy) -> None:
        self._folder, self._greedy = folder, greedy
        self._load()

    def refresh(self) -> None:
        if self._folder.has_changed(self._folder.model_file):
            self._load()

    def _load(self) -> None:
        self._model, self.value = self._folder.load_best(), -math.inf
        self._actions: dict[State, State] = {}
        steps, half = self._greedy.experience.sums(), (self._folder.best_timestep or 0) // 2
        # If the steps that chose it are gone, it has the benefit of the doubt for this long.
        self._steps_to_judge = half if steps.n_steps < half else 0
        if self._model is not None and steps.n_steps:
            self.value = max(self.value, self._estimate(steps).value)  # It may be NaN.

    def challenge(self, model: Any, look: Look) -> bool:
        """Save ``model``, whose policy ``look`` is of, if it is better."""
        self.refresh()
        present, steps = look.valuation.start(), look.valuation.model
        if self._model is not None:
            own = present if self._actions == look.actions else self._estimate(steps)
            self.value = max(-math.inf, own.value)
            in_doubt = self._steps_to_judge and rank(present) <= _first(
                own.high, own.value, math.inf
            )
            if rank(present) <= rank(own) or (in_doubt and steps.n_steps < self._steps_to_judge):
                return False
            if in_doubt:
                self._folder.copy_best("These steps cannot tell if the saved model was better.")
        copy = frozen(model)

        def adopt() -> None:
            self._model, self._actions, self.value = copy, look.actions, present.value
            self._steps_to_judge = 0

        self._folder.save_best(adopt)
        return True

    def _estimate(self, steps: Model) -> Estimate:
        new = [state for state in steps.left_states() if state not in self._actions]
        self._actions = self._actions | self._greedy.actions(self._model, new, steps.origin)
        return value_of(steps, self._actions, self._greedy.gamma).start()


def rank(estimate: Estimate) -> float:
    """Its lower bound; its value while nothing has varied; the least if it has neither."""
    return _first(estimate.low, estimate.value, -math.inf)


def _first(*numbers: float) -> float:
    return next(x for x in numbers if not math.isnan(x))
