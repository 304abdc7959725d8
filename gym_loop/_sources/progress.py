"""A learner's progress: its looks as a history, and when it has surely reached a target."""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from gym_loop._base.checks import as_number
from gym_loop._estimators.files import write_npz
from gym_loop._intervals.results import Estimate
from gym_loop._offline.episode_averages import FIGURES, EpisodeAverages
from gym_loop._offline.episodes import EpisodeModel
from gym_loop._offline.experience import Experience
from gym_loop._offline.valuation import table_of
from gym_loop._recording.envs import layers
from gym_loop._sources.wrapper import Recording

_WRONG_STOPS = 0.05


class Progress:
    """What `StateValueCallback` does, for a training loop of your own.

    It sums the steps of a wrapper, so a look rests on them all and costs no more as they grow.

    Args:
        env: A `RecordStateValues`, for one environment or many, or a wrapper around one.
        reward_threshold: The episode return to reach.

    Attributes:
        reached: Whether the policy of the latest look has surely reached ``reward_threshold``. The
            bound allows for any number of looks.
        history: A row for each look, with the callback's keys.
    """

    def __init__(self, env: Any, *, reward_threshold: float | None = None) -> None:
        wrappers = [layer for layer in layers(env) if isinstance(layer, Recording)]
        if not wrappers:
            raise TypeError(f"env must be wrapped in RecordStateValues, got {env!r}")
        self._threshold = as_threshold(reward_threshold)
        self._run, self._experience = wrappers[0]._run, Experience(1, resets_cut=True)
        self._run.listen(self._experience.add)
        self.reached = False
        self.history: list[dict[str, float]] = []

    def look(self, policy: Any) -> EpisodeAverages:
        """The return, length and success rate of a policy that was learnt from these steps."""
        if self._run._buffer.listener != self._experience.add:
            raise RuntimeError("a later Progress has taken over this wrapper: use that one")
        self._run.flush()
        model = self._experience.model()
        episodes = EpisodeModel(model, table_of(model, policy))
        found = episodes.averages(0.95, fitted=True)
        figures = {name: getattr(found, name) for name in FIGURES}
        self.history.append({"timesteps": model.n_steps, **with_bounds(figures)})
        if self._threshold is not None:
            sure = confidence_to_stop(len(self.history))
            self.reached = episodes.estimate("episode_return", sure, True).low >= self._threshold
        return found

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the history as ``training.npz``, which `plot_history` draws."""
        if not self.history:
            raise ValueError("there is no history to save yet: call look(policy) first")
        columns = {key: np.array([row[key] for row in self.history]) for key in self.history[0]}
        Path(folder).mkdir(parents=True, exist_ok=True)
        write_npz(Path(folder, "training.npz"), columns)


def with_bounds(figures: Mapping[str, Estimate]) -> dict[str, float]:
    """As they are logged."""
    row: dict[str, float] = {}
    for name, figure in figures.items():
        row |= {name: figure.value, f"{name}_low": figure.low, f"{name}_high": figure.high}
    return row


def as_threshold(given: float | None) -> float | None:
    if given is not None and math.isnan(given := as_number("reward_threshold", given)):
        raise ValueError("reward_threshold must be a number, got nan")
    return given


def risk_of_try(n: float) -> float:
    """The n-th try's share of the risk of a wrong stop. All tries together have 5%."""
    return _WRONG_STOPS / (n * (n + 1))


def confidence_to_stop(n_looks: int) -> float:
    """Looks at one growing set of steps share their errors, so each doubling counts as one try."""
    return 1 - 2 * risk_of_try(1 + math.log2(n_looks))
