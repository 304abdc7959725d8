"""The noise of state-dependent exploration (gSDE), which ``predict`` never draws again."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from gym_loop.sb3._actor import network_of

_FIELDS = ("weights_dist", "exploration_mat", "exploration_matrices")


def noise_of(model: Any) -> "Noise | None":
    actor = getattr(network_of(model), "actor", network_of(model))
    return Noise(model, actor) if getattr(actor, "use_sde", False) else None


class Noise:
    """Draws as often as training does, and for each new episode, so that episodes are independent.

    Attributes:
        period: The steps that one draw lasts.
    """

    def __init__(self, model: Any, actor: Any) -> None:
        self._actor, self._calls = actor, 0
        self._matrices: Any = None
        self.period = getattr(model, "sde_sample_freq", 1)
        if self.period <= 0:  # Once a rollout.
            every = getattr(model, "train_freq", None)
            self.period = model.n_steps if every is None else every.frequency
            self.period *= 10**9 if every and every.unit.value == "episode" else 1

    @contextmanager
    def __call__(self, fresh: Sequence[bool]) -> Iterator[None]:
        """Within this, ``predict`` has our noise. Training's own is put back."""
        distribution = self._actor.action_dist
        theirs = [getattr(distribution, name) for name in _FIELDS]
        due, self._calls = self._calls % self.period == 0, self._calls + 1
        if due or any(fresh):
            with torch.no_grad():
                self._actor.reset_noise(len(fresh))
            drawn = distribution.exploration_matrices
            if not due:
                new = torch.tensor(list(fresh), device=drawn.device)
                drawn = torch.where(new[:, None, None], drawn, self._matrices)
            self._matrices = drawn
        distribution.exploration_mat = self._matrices[0]
        distribution.exploration_matrices = self._matrices
        try:
            yield
        finally:
            for name, value in zip(_FIELDS, theirs, strict=True):
                setattr(distribution, name, value)
