"""What can be known of an SB3 model, beyond calling ``predict``."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from gym_loop._base.checks import Array
from gym_loop._base.notes import Note
from gym_loop._policies.base import Policy, Setting
from gym_loop._policies.models import Cache, DistributionCache, PredictPolicy
from gym_loop._recording.envs import observation_wrappers
from gym_loop._recording.sb3 import normalize_raw, normalizers, workers_of

_LIBRARIES = ("stable_baselines3.", "sb3_contrib.")
_UNNORMALIZED_NOTE = Note(
    "lost_normalizer",
    "The model was trained under VecNormalize, whose statistics are not in its file. If that "
    "normalised observations, these are the values of another policy: pass the saved VecNormalize "
    "as env, or to load_policy (--vec-normalize).",
)


def policy_of(model: Any, setting: Setting) -> Policy:
    model = as_stock(model)
    prepare = None if setting.normalized else observation_normalizer(model)
    noise = None if setting.deterministic else noise_of(model)
    policy: Policy = PredictPolicy(model, setting, prepare, noise)
    stateless = depends_on_observation_alone(model)
    cache = (stateless and setting.repeats) if setting.cache is None else setting.cache
    if cache and setting.deterministic:
        policy = Cache(policy)
    elif cache and stateless and (distribution := action_distribution(model, prepare)):
        policy = DistributionCache(policy, distribution)  # One draw must not stand for them all.
    if not setting.normalized and lost_observation_normalizer(model):
        policy.notes = (_UNNORMALIZED_NOTE,)
    if prepare and (extra := [x for x in setting.wrappers if not _trains_in(model, x)]):
        text = (
            f"The model's VecNormalize was applied to what {extra[0].__name__} gives, a wrapper "
            "that it is not known to have trained in. If that normalises too, these are the values "
            "of another policy: leave it out. If not, pass the VecNormalize around it as env."
        )
        policy.notes = (Note("normalized_twice", text),)
    if prepare:
        policy.notes += getattr(model, "_normalizer_notes", ())
    return policy


def _trains_in(model: Any, wrapper: Any) -> bool:
    if (env := model.get_env()) is None:
        return wrapper.__name__ in getattr(model, "_wrappers", ())
    if wrapper in observation_wrappers(env):
        return True
    if workers := workers_of(env):  # By name: a class that a worker cannot import would kill it.
        return f"<{wrapper.__name__}<" in workers.env_method("__str__", indices=0)[0]
    return False


def without_training(model: Any) -> Any:
    """A shallow copy that can predict in another process: no environment, buffers or logger."""
    if not isinstance(model, BaseAlgorithm):
        return model
    light = copy.copy(model)
    vars(light).update(env=None, replay_buffer=None, rollout_buffer=None, _logger=None)
    vars(light)["_normalizers"] = normalizers_of(model)  # A pickled one loses those inside it.
    if model.get_env() is not None:
        vars(light)["_wrappers"] = [x.__name__ for x in observation_wrappers(model.get_env())]
    return light


def as_stock(model: Any) -> Any:
    """``model`` with its algorithm's own ``predict``, for a caller that does the normalising."""
    if not hasattr(model, "_algorithm"):
        return model
    stock = object.__new__(model._algorithm)
    vars(stock).update(vars(model))
    return stock


def network_of(model: Any) -> Any:
    """An algorithm's policy network; a policy stands for itself."""
    return model.policy if isinstance(model, BaseAlgorithm) else model


def normalizers_of(model: Any) -> list[Any]:
    """Each ``VecNormalize`` that a model trains in, from the outside in."""
    if not isinstance(model, BaseAlgorithm):
        return []
    return getattr(model, "_normalizers", None) or normalizers(model.get_vec_normalize_env())


def save_model(model: Any, folder: Any) -> None:
    """As ``best_model.zip``, beside the ``VecNormalize`` statistics that it is useless without."""
    model.save(Path(folder, "best_model"))
    statistics = Path(folder, "best_model_vecnormalize.pkl")
    if normalizer := model.get_vec_normalize_env():
        normalizer.save(statistics)
    else:
        statistics.unlink(missing_ok=True)  # Those of an earlier model must not pass for its own.


def observation_normalizer(model: Any) -> Callable[[Any], Any] | None:
    scalers = [normalizer for normalizer in normalizers_of(model) if normalizer.norm_obs]

    def normalize(observation: Any) -> Any:
        for normalizer in reversed(scalers):
            observation = normalize_raw(normalizer, observation)
        return observation

    return normalize if scalers else None


def lost_normalizer(model: Any) -> bool:
    """Whether a model shows signs of a ``VecNormalize`` whose statistics it does not have."""
    original = getattr(model, "_last_original_obs", None)
    if original is None or normalizers_of(model):
        return False
    # Off-policy models keep an original observation in any case.
    return not isinstance(model, OffPolicyAlgorithm) or (
        _has_floats(model._last_obs) and not _has_floats(original)
    )


def lost_observation_normalizer(model: Any) -> bool:
    """Whether the lost statistics may have been those of observations."""
    space = model.observation_space
    parts = space.values() if isinstance(space, spaces.Dict) else [space]
    return lost_normalizer(model) and any(isinstance(part, spaces.Box) for part in parts)


def _has_floats(observations: Any) -> bool:
    if isinstance(observations, dict):
        return any(map(_has_floats, observations.values()))
    return observations is not None and observations.dtype.kind == "f"


def is_recurrent(model: Any) -> bool:
    return hasattr(network_of(model), "lstm_actor")


def depends_on_observation_alone(model: Any) -> bool:
    """True for the libraries' own feed-forward code. An override might do anything."""
    network = network_of(model)
    methods = [model.predict, network.predict, getattr(network, "_predict", None)]
    methods += [network.get_distribution] if hasattr(network, "get_distribution") else []
    stock = all(getattr(method, "__module__", "").startswith(_LIBRARIES) for method in methods)
    return stock and not is_recurrent(model)


@contextmanager
def inference(network: Any) -> Iterator[None]:
    was_training = network.training
    network.set_training_mode(False)
    try:
        with torch.no_grad():
            yield
    finally:
        network.set_training_mode(was_training)


def action_values(network: Any, observations: Any) -> Any:
    """Q(s, a) of a DQN or QR-DQN; None for other networks."""
    if hasattr(network, "quantile_net"):
        return network.quantile_net(observations).mean(dim=1)
    return network.q_net(observations) if hasattr(network, "q_net") else None


def action_distribution(
    model: Any, prepare: Callable[[Any], Any] | None
) -> Callable[[Any, Any], list[Array]] | None:
    """What ``predict(deterministic=False)`` draws from; None where that is not a finite table."""
    network, space = network_of(model), model.action_space
    is_greedy = hasattr(network, "q_net") or hasattr(network, "quantile_net")
    finite = isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary)
    if not finite or np.any(getattr(space, "start", 0)):
        return None
    if not (is_greedy or hasattr(network, "get_distribution")):
        return None

    def distribution(observation: Any, mask: Any) -> list[Array]:
        with inference(network):
            tensor, _ = network.obs_to_tensor(prepare(observation) if prepare else observation)
            if is_greedy:
                epsilon = getattr(model, "exploration_rate", 0.0)
                probabilities = np.full(space.n, epsilon / space.n)
                probabilities[int(action_values(network, tensor).argmax())] += 1 - epsilon
                return [probabilities]
            outer = network.get_distribution(*(tensor,) if mask is None else (tensor, mask))
            inner = getattr(outer, "distributions", None) or outer.distribution
            if isinstance(inner, torch.distributions.Bernoulli):
                return [np.array([1 - p, p]) for p in inner.probs.flatten().tolist()]
            parts = inner if isinstance(inner, list) else [inner]
            return [np.array(part.probs.flatten().tolist()) for part in parts]

    return distribution


_FIELDS = ("weights_dist", "exploration_mat", "exploration_matrices")


def noise_of(model: Any) -> "Noise | None":
    actor = getattr(network_of(model), "actor", network_of(model))
    return Noise(model, actor) if getattr(actor, "use_sde", False) else None


class Noise:
    """The noise of state-dependent exploration (gSDE), which ``predict`` never draws again.

    This draws as often as training does, and for each new episode, so that those are independent.

    Attributes:
        period: The steps that one draw lasts, unless a rollout of training would end first.
    """

    def __init__(self, model: Any, actor: Any) -> None:
        self._actor, self._calls = actor, 0
        self._matrices: Any = None
        self._rollout = getattr(model, "n_steps", 1)
        if every := getattr(model, "train_freq", None):
            self._rollout = every.frequency if every.unit.value == "step" else math.inf
        frequency = getattr(model, "sde_sample_freq", -1)
        self.period = min(frequency, self._rollout) if frequency > 0 else self._rollout

    @contextmanager
    def __call__(self, fresh: Sequence[bool]) -> Iterator[None]:
        """Within this, ``predict`` has our noise. Training's own is put back."""
        distribution = self._actor.action_dist
        theirs = [getattr(distribution, name) for name in _FIELDS]
        due = self._calls % self._rollout % self.period == 0
        self._calls += 1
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
