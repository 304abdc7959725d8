"""Values from logged episodes."""

from typing import Any

from gymnasium import spaces

from gym_loop._checks import missing_extra
from gym_loop._core.states import StateFn, check_observations
from gym_loop._estimators.base import Estimator
from gym_loop._estimators.choice import EstimatorLike, make_estimator
from gym_loop._sources.recorder import Recorder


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
        gamma: The discount factor.
        estimator: As for `evaluate`.
        state_fn: Gives the state of an observation.
    """
    made, dataset = make_estimator(estimator, gamma), dataset_or_id
    if isinstance(dataset, str):
        try:
            import minari
        except ImportError as error:
            raise missing_extra("from_minari", '"minari[hdf5]" pillow', "minari") from error
        dataset = minari.load_dataset(dataset)
    if not hasattr(dataset, "iterate_episodes"):
        raise TypeError(f"dataset_or_id must be a Minari dataset or its id, got {dataset!r}")
    check_observations(dataset.observation_space, state_fn)

    recorder = Recorder(state_fn, made)
    for episode in dataset.iterate_episodes():
        first, *rest = _unbatch(dataset.observation_space, episode.observations)
        recorder.reset(first)
        columns = (episode.rewards, episode.terminations, episode.truncations)
        steps = zip(rest, *(column.tolist() for column in columns), strict=True)
        for row, step in enumerate(steps):
            try:
                recorder.step(None, *step)
            except ValueError as error:
                raise ValueError(f"episode {episode.id}, row {row}: {error}") from error
            if recorder.over:
                break
    return made


def _unbatch(space: Any, observations: Any) -> list[Any]:
    """Minari stores an episode's Tuple and Dict observations part by part."""
    if isinstance(space, spaces.Tuple):
        return list(zip(*map(_unbatch, space, observations), strict=True))
    if isinstance(space, spaces.Dict):
        parts = [_unbatch(space[key], observations[key]) for key in space]
        return [dict(zip(space, step, strict=True)) for step in zip(*parts, strict=True)]
    return list(observations)
