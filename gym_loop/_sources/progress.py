"""Follows a learner's progress in a training loop of the user's own."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from gym_loop._base.files import is_present, set_aside
from gym_loop._base.histories import TRAINING
from gym_loop._estimators.files import write_npz
from gym_loop._intervals.results import with_bounds
from gym_loop._offline.episode_averages import EPISODE_METRICS, EpisodeAverages
from gym_loop._offline.transitions import TransitionStatistics
from gym_loop._offline.valuation import table_of
from gym_loop._recording.envs import layers
from gym_loop._recording.wrappers import describe
from gym_loop._sources.stopping import as_threshold, has_reached
from gym_loop._sources.training_steps import StepEstimates
from gym_loop._sources.wrapper import Recording


class Progress:
    """Estimates a learner's policy from its training steps, as `StateValueCallback` does.

    It sums the steps of a wrapper, so an evaluation rests on them all and costs no more as they
    grow.

    Args:
        env: The environment that the learner steps. It must have a `RecordStateValues`, for one
            environment or many, outside every wrapper that may change the task.
        reward_threshold: The episode return to reach.

    Attributes:
        reached: Whether the policy of the latest evaluation has surely reached
            ``reward_threshold``. The bound allows for any number of evaluations.
        history: A row for each evaluation, with the callback's keys.
    """

    def __init__(self, env: Any, *, reward_threshold: float | None = None) -> None:
        self._threshold = as_threshold(reward_threshold)
        self._run, self._transitions = (
            _recording_in(env)._run,
            TransitionStatistics(1, resets_truncate=True),
        )
        self._run.listen(self._transitions.add)
        self.reached = False
        self.history: list[dict[str, float]] = []
        self._saved: dict[Path, bytes] = {}  # What `save` last wrote to each file.

    def look(self, policy: Any) -> EpisodeAverages:
        """Evaluate a policy that was learnt from these steps: its return, length and success rate.

        They are NaN, with a note, while the policy takes too many actions that were never tried.

        Args:
            policy: The learner's present policy, such as ``q.argmax(1)``, in any form that
                `evaluate` takes.
        """
        if self._run._buffer.listener != self._transitions.add:
            raise RuntimeError("a later Progress has taken over this wrapper: use that one")
        self._run.flush()
        mdp = self._transitions.mdp()
        estimates = StepEstimates(self._transitions, mdp, table_of(mdp, policy))
        found = estimates.averages()
        metrics = with_bounds({name: getattr(found, name) for name in EPISODE_METRICS})
        self.history.append({"timesteps": mdp.n_steps, **metrics})
        if self._threshold is not None:
            self.reached = has_reached(self._threshold, estimates, len(self.history))
        return found

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the history as ``training.npz``, which `plot_history` draws.

        A history that anyone else has written there moves to ``previous/``, with a warning.

        Args:
            folder: Where to write it. The folder is made if need be.
        """
        if not self.history:
            raise ValueError("there is no history to save yet: call look(policy) first")
        columns = {key: np.array([row[key] for row in self.history]) for key in self.history[0]}
        file = Path(folder, TRAINING).resolve()
        file.parent.mkdir(parents=True, exist_ok=True)
        if is_present(file) and file.read_bytes() != self._saved.get(file):
            set_aside([file], f"{file} is the history of another run.")
        write_npz(file, columns)
        self._saved[file] = file.read_bytes()


def _recording_in(env: Any) -> Recording:
    """The outermost `RecordStateValues`, if it sees the task that the learner sees."""
    stack = layers(env)
    depths = [depth for depth, layer in enumerate(stack) if isinstance(layer, Recording)]
    if not depths:
        raise TypeError(f"env must be wrapped in RecordStateValues, got {env!r}")
    for wrapper in describe(env)[: depths[0]]:
        if not wrapper.is_harmless:
            raise ValueError(
                f"{wrapper.name} lies outside RecordStateValues, which cannot see what it does to "
                f"the task: make env with RecordStateValues outside {wrapper.name}"
            )
    recording: Recording = stack[depths[0]]
    return recording
