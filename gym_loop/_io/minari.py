"""Values from logged episodes."""

from typing import Any

from gym_loop._checks import missing_extra
from gym_loop._core.states import StateFn
from gym_loop._estimators.base import Estimator
from gym_loop._estimators.choice import EstimatorLike, make_estimator
from gym_loop._sources.recorder import Recorder
from gym_loop._sources.spaces import check_observations, unbatch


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

    recorder = Recorder(state_fn, made, dataset.observation_space)
    for episode in dataset.iterate_episodes():
        first, *rest = unbatch(dataset.observation_space, episode.observations)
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
