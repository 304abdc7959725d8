"""The interface of a critic, and the critic that a user's function is."""

import math
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gym_loop._base.checks import Array, as_numbers
from gym_loop._base.extras import is_from_sb3
from gym_loop._base.notes import Note
from gym_loop._recording.views import EnvView

_CLEARLY_NEARER = 0.8


class Unreadable(ValueError):
    """A critic cannot be held against these values, for the reason given."""

    def __str__(self) -> str:
        return f"the critic cannot be read: {self.args[0]}"


class Readings(NamedTuple):
    """What a critic says of some observations, in reward units.

    Attributes:
        bonus: What it counts as reward on arriving there, beside the environment's.
    """

    value: Array
    bonus: Array


class Critic:
    """Says what observations are worth.

    Attributes:
        reward_limit: The size at which the rewards that it learnt from were clipped.
        other_scale: What its values would be multiplied by, had it learnt from scaled rewards
            although ``norm_reward`` is off now. It is 1 where the units are known.
        notes: What a reader of its errors must know.
    """

    reward_limit = math.inf
    other_scale = 1.0
    notes: tuple[Note, ...] = ()

    def check_units(self, values: Array, measured: Array, weights: Array) -> None:
        """Raises if its ``values`` lie clearly nearer the ``measured`` ones in the other units.

        They must also do better there than zeros would, since any bad critic gains by shrinking.
        """
        errors = np.abs(np.outer([1, 0, self.other_scale], values) - measured)
        as_read, of_zeros, otherwise = np.nansum(errors * weights, axis=1)
        if otherwise < _CLEARLY_NEARER * min(as_read, of_zeros):
            raise Unreadable(
                "norm_reward is off, but its values fit better in units of "
                f"{self.other_scale:.3g}, as if that had been on in training. Say which it was: "
                "pass norm_reward=True or False"
            )

    def answers(self, observations: Any, n: int) -> Array:
        """A value, or a row of Q-values, for each of a `stacked` batch of ``n`` observations."""
        raise NotImplementedError

    def read(self, observations: Any, actions: Sequence[Any]) -> Readings:
        """The `Readings` of a `stacked` batch. An action is None where none was taken."""
        raise NotImplementedError


class FunctionCritic(Critic):
    """A user's function, which must give its values in the units of the rewards that are paid."""

    def __init__(self, function: Callable[[Any], Any], view: EnvView | None = None) -> None:
        self._function = function
        if view and (
            any(normalizer.norm_reward for normalizer in view.normalizers)
            or (view.reward_scalers and not view.keeps_reward_scale)
        ):
            raise Unreadable(
                "env normalises rewards, so the critic may have learnt in those units. Have it "
                "give values in the task's own, and leave NormalizeReward out of env, or set "
                "norm_reward=False"
            )

    def answers(self, observations: Any, n: int) -> Array:
        """Call the function, with a tensor if it is a torch module, and check its answer."""
        owner: Any = getattr(self._function, "__self__", self._function)
        if hasattr(owner, "named_parameters") and isinstance(observations, np.ndarray):
            for weights in list(owner.parameters())[:1]:
                observations = weights.new_tensor(observations)
        answer = self._function(observations)
        if hasattr(answer, "detach"):
            answer = answer.detach().cpu().double().numpy()
        values = as_numbers("the critic's values", answer)
        if n == 1 and not values.ndim:  # A squeeze leaves nothing of a batch of one.
            values = values[None]
        if values.shape[:1] != (n,) or values.ndim > 2:
            raise ValueError(
                f"the critic must take a batch, and give a value for each of its {n} observations, "
                f"got {reprlib.repr(answer)} of the shape {values.shape}"
            )
        return values[:, 0] if values.shape[1:] == (1,) else values

    def read(self, observations: Any, actions: Sequence[Any]) -> Readings:
        values = self.answers(observations, len(actions))
        if values.ndim > 1:
            raise ValueError(
                f"the critic must give one value for each observation, got the shape "
                f"{values.shape}. Of Q-values, give that of the policy's action, such as the "
                "greatest"
            )
        return Readings(values, np.zeros(len(values)))


def is_soft(network: Any) -> bool:
    """Whether its values hold an entropy bonus, as those of SAC, TQC and CrossQ do."""
    return hasattr(getattr(network, "actor", None), "action_log_prob")


def learns_stochastic(model: Any) -> bool:
    """Whether an SB3 model's critic describes the stochastic policy, not the deterministic one."""
    network = getattr(model, "policy", model) if is_from_sb3(model) else None
    return hasattr(network, "predict_values") or is_soft(network)


def stacked(observations: Sequence[Any]) -> Any:
    """One array with a row for each; or a dict or a tuple of such, if the parts cannot share one.

    >>> stacked([(1, 2), (3, 4)]).tolist(), stacked([{"x": 1}, {"x": 2}])
    ([[1, 2], [3, 4]], {'x': array([1, 2])})
    """
    first = observations[0]
    if isinstance(first, Mapping):
        return {key: stacked([x[key] for x in observations]) for key in first}
    if isinstance(first, tuple) and not all(map(np.isscalar, first)):
        return tuple(map(stacked, zip(*observations, strict=True)))
    return np.array(observations)
