"""Minari's datasets of episodes."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.spaces import Space

from gym_loop._base.extras import missing_extra
from gym_loop._estimators.arguments import EstimatorLike, make_estimator
from gym_loop._estimators.base import Estimator
from gym_loop._offline.trajectory import Trajectory
from gym_loop._recording.envs import check_state_fn, unbatch
from gym_loop._recording.recorder import Recorder
from gym_loop._steps.states import StateFn, StateIndex
from gym_loop._steps.steps import Origin, Steps, concatenate_steps


def read_minari(dataset_or_id: Any, *, state_fn: StateFn | None = None) -> Trajectory:
    """The steps of a Minari dataset, with their actions if those are discrete.

    Args:
        dataset_or_id: A ``MinariDataset``, or the id of one on this machine.
        state_fn: Gives the state of an observation.
    """
    dataset = dataset_or_id
    if isinstance(dataset, str):
        try:
            import minari
        except ImportError as error:
            raise missing_extra("Reading Minari", '"minari[hdf5]" pillow', "minari") from error
        dataset = minari.load_dataset(dataset)
    if not hasattr(dataset, "iterate_episodes"):
        raise TypeError(f"dataset_or_id must be a Minari dataset or its id, got {dataset!r}")
    check_state_fn(state_fn)
    if _has_image(dataset.observation_space) and getattr(dataset.storage, "jpeg_encoding", True):
        warnings.warn(
            "The dataset stores its images as JPEG, which changes them a little. They will not "
            "match the environment's own, and one state may be split in several: collect with "
            "jpeg_encoding=False, or pass a state_fn that bears the changes.",
            stacklevel=2,
        )
    origin = Origin(dataset.observation_space, dataset.action_space, state_fn, is_valued_whole=True)
    recorder = Recorder(origin, None)
    recorder.hold()
    indices = StateIndex(), StateIndex()
    episodes = (_steps(recorder, dataset, episode) for episode in dataset.iterate_episodes())
    return Trajectory._of(concatenate_steps([steps.renumbered(*indices) for steps in episodes]))


def from_minari(
    dataset_or_id: Any,
    gamma: float | None,
    *,
    estimator: EstimatorLike = "loop",
    state_fn: StateFn | None = None,
) -> Estimator:
    """An estimator that has seen a Minari dataset: the values of the policy that collected it.

    Args:
        dataset_or_id: A ``MinariDataset``, or the id of one on this machine.
        gamma: The discount factor, from 0 to 1.
        estimator: ``"loop"``, ``"model"``, ``"td"``, a function from gamma to a new estimator, or
            an estimator, which is fed as it is.
        state_fn: A function from an observation to a discrete state, such as the cell of a grid.
    """
    made = make_estimator(estimator, gamma)
    made._kernel.feed_trajectory(read_minari(dataset_or_id, state_fn=state_fn)._steps)
    return made


def _steps(recorder: Recorder, dataset: Any, episode: Any) -> Steps:
    """The steps of one episode, which may lack its last observation."""
    observations, n = unbatch(dataset.observation_space, episode.observations), len(episode.rewards)
    if len(observations) not in (n, n + 1):
        raise ValueError(f"episode {episode.id} has {len(observations)} observations for {n} steps")
    actions = (
        unbatch(dataset.action_space, episode.actions) if recorder.with_actions else [None] * n
    )
    recorder.reset(observations[0])
    rows = zip(actions[:n], episode.rewards, episode.terminations, episode.truncations, strict=True)
    for row, (action, reward, is_terminated, is_truncated) in enumerate(rows):
        observation = observations[min(row + 1, len(observations) - 1)]
        try:
            recorder.step(
                action,
                observation,
                reward,
                is_terminated,
                is_truncated or (row == n - 1 and not is_terminated),
            )
        except ValueError as error:
            raise ValueError(f"episode {episode.id}, row {row}: {error}") from error
        if recorder.over:
            break
    steps = recorder.take()  # Some datasets lack an episode's last observation.
    return replace(
        steps, next_state=steps.next_state * (np.arange(len(steps)) + 1 < len(observations))
    )


def _has_image(space: Space[Any]) -> bool:
    """Whether Minari takes any part of this space for an image."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return any(map(_has_image, space.values() if isinstance(space, spaces.Dict) else space))
    if not (isinstance(space, spaces.Box) and len(space.shape) in (2, 3)):
        return False
    whole_range = (space.low == 0).all() and (space.high == 255).all()
    return bool(space.dtype == np.uint8 and min(space.shape[:2]) >= 32 and whole_range)
