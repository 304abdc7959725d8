"""A model's weights at one time, which the live model can act with for a while.

SB3 needs only a policy's ``state_dict``, so a network may be impossible to copy or to pickle. To
evaluate an earlier model, its weights are therefore put into the live network, and taken out again.
"""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecNormalize

from gym_loop._base.interrupts import uninterrupted
from gym_loop._policies.sb3 import normalizers_of
from gym_loop._recording.wrappers import borrow

_COMPILED = "_orig_mod."  # What ``torch.compile`` puts before the name of each weight.


def uncompiled(model: BaseAlgorithm) -> Any:
    """The model's own network, where ``torch.compile`` has wrapped it."""
    return getattr(model.policy, "_orig_mod", model.policy)


def observation_statistics(normalizers: list[VecNormalize]) -> list[Any]:
    return [normalizer.obs_rms for normalizer in normalizers if normalizer.norm_obs]


class Weights(NamedTuple):
    """All that decides a model's actions.

    Attributes:
        network: The ``state_dict`` of its policy.
        statistics: The ``obs_rms`` of each ``VecNormalize`` that scales its observations.
    """

    network: dict[str, Any]
    statistics: list[Any]

    @classmethod
    def of(cls, model: BaseAlgorithm) -> "Weights | None":
        """A copy of a model's present weights; None if they are not in torch, as SBX's are not."""
        network = copy.deepcopy(uncompiled(model).state_dict())
        statistics = copy.deepcopy(observation_statistics(normalizers_of(model)))
        return cls(network, statistics) if network else None

    @classmethod
    def fitted_to(
        cls, model: BaseAlgorithm, network: dict[str, Any], statistics: list[Any]
    ) -> "Weights | None":
        """Saved weights under the names that ``model`` has for them; None if they do not fit it."""
        live = uncompiled(model).state_dict()
        saved = {name.replace(_COMPILED, ""): tensor for name, tensor in network.items()}
        shapes = {name.replace(_COMPILED, ""): getattr(x, "shape", ()) for name, x in live.items()}
        if not live or shapes != {name: getattr(x, "shape", ()) for name, x in saved.items()}:
            return None
        return cls({name: saved[name.replace(_COMPILED, "")] for name in live}, statistics)

    @contextmanager
    def lent_to(self, model: BaseAlgorithm) -> Iterator[None]:
        """Within this context the model has these weights. Afterwards it has exactly its own."""
        network = uncompiled(model)
        live = copy.deepcopy(network.state_dict())
        scalers = [normalizer for normalizer in normalizers_of(model) if normalizer.norm_obs]
        try:
            with ExitStack() as stack:
                network.load_state_dict(self.network)
                for scaler, statistics in zip(scalers, self.statistics, strict=False):
                    borrow(stack, scaler, obs_rms=copy.deepcopy(statistics))
                yield
        finally:
            with uninterrupted():
                network.load_state_dict(live)
