"""Reads an SB3 model: its network, the wrappers that it trained in, and the policy that it is.

A model without its environment may carry what is known of that: ``_normalizers``, ``_wrappers``,
and ``_saw_raw``, the user's word that no ``VecNormalize`` scaled its observations.
"""

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.vec_env import VecNormalize

from gym_loop._base.checks import Array
from gym_loop._policies.base import Policy, Setting
from gym_loop._policies.models import Cache, DistributionCache, PredictPolicy, fits
from gym_loop._recording.sb3 import VecEnvView, normalize_raw, normalizers
from gym_loop._recording.views import EnvView
from gym_loop._recording.wrappers import is_blank

_LIBRARIES = ("stable_baselines3.", "sb3_contrib.")
_GYMNASIUMS = "NormalizeObservation"


def policy_of(model: BaseAlgorithm | BasePolicy, setting: Setting) -> Policy:
    """The `Policy` of an SB3 model, with a cache if its action depends on the observation alone."""
    model = as_stock(model)
    prepare = preparation(model, setting.view)
    noise = None if setting.deterministic else noise_of(model)
    policy: Policy = PredictPolicy(model, setting, prepare, noise)
    stateless = depends_on_observation_alone(model)
    cache = (stateless and setting.repeats) if setting.cache is None else setting.cache
    if cache and setting.deterministic:
        policy = Cache(policy)
    elif cache and stateless and (distribution := action_distribution(model, prepare)):
        policy = DistributionCache(policy, distribution)  # One draw must not stand for them all.
    if prepare:
        policy.notes = getattr(model, "_normalizer_notes", ())
    return policy


def preparation(
    model: BaseAlgorithm | BasePolicy, view: EnvView | None
) -> Callable[[Any], Any] | None:
    """The function that makes the observations of ``view`` into those that the model knows.

    Without a view it takes raw observations. It is None if they need no change.

    Raises:
        ValueError: If they would be normalised twice, or not at all, or by blank statistics.
    """
    trained, given = _scalers(normalizers_of(model)), view.normalizers if view else ()
    if scalers := _scalers(given):
        has_learnt = lost_observation_normalizer(model) or not all(map(_is_blank, trained))
        if has_learnt and all(map(_is_blank, scalers)):
            raise ValueError(
                "env's VecNormalize has seen nothing, but the model was trained under one that "
                "had: make env with VecNormalize.load, from the statistics of training"
            )
        return None
    if lost_observation_normalizer(model) and not given:
        raise ValueError(
            "the model was trained under VecNormalize, whose statistics are not in its file: pass "
            "VecNormalize.load(file, venv) as env, or load the model by load_policy(path, "
            "vec_normalize=file). If it saw raw observations (norm_obs=False), say so by "
            "vec_normalize=False. On the command line: --vec-normalize FILE, or false"
        )
    seen = model.observation_space
    if trained and isinstance(seen, spaces.Box) and not fits(seen, trained[0].observation_space):
        raise ValueError(
            f"the model's VecNormalize takes {trained[0].observation_space}, which a wrapper "
            f"outside it made into {seen}: wrap env in both, as in training"
        )
    if view:
        _check_wrappers(model, view, trained)
    return observation_normalizer(model)


def _check_wrappers(
    model: BaseAlgorithm | BasePolicy, view: EnvView, scalers: list[VecNormalize]
) -> None:
    """Raise if ``view`` lacks the normaliser of training, or has a new wrapper that may be one."""
    trained, present = _wrappers_of(model), view.observation_wrappers
    new = [wrapper for wrapper in present if wrapper.name not in trained]
    if _GYMNASIUMS in trained and not new and all(x.name != _GYMNASIUMS for x in present):
        raise ValueError(
            f"the model was trained under {_GYMNASIUMS}, which env lacks: wrap env in one that has "
            "the obs_rms of training"
        )
    if scalers and view.observation_space == scalers[-1].observation_space:
        new = [wrapper for wrapper in new if not wrapper.changes_space]  # The rest made it fit.
    if scalers and new:
        raise ValueError(
            f"the model's VecNormalize would be applied to what {new[0].name} gives, a wrapper "
            "that it is not known to have trained in. If that normalises too, leave it out. If "
            "not, pass as env the VecNormalize around it, with the statistics of training"
        )


def training_view(model: BaseAlgorithm | BasePolicy) -> EnvView | None:
    env = model.get_env() if isinstance(model, BaseAlgorithm) else None
    return None if env is None else VecEnvView(env)


def _wrappers_of(model: BaseAlgorithm | BasePolicy) -> list[str]:
    """The names of the observation wrappers that a model is known to have trained in."""
    if view := training_view(model):
        return [wrapper.name for wrapper in view.observation_wrappers]
    return getattr(model, "_wrappers", [])


def frozen(model: BaseAlgorithm | BasePolicy, statistics: list[Any] | None = None) -> Any:
    """A copy of a model that only predicts, in any process, and that training leaves alone."""
    network = network_of(model)
    with _CopyAnyTensor():
        network = copy.deepcopy(network, {id(getattr(network, "optimizer", None)): None})
    if not isinstance(model, BaseAlgorithm):
        return network
    statistics = copy.deepcopy(normalizers_of(model)) if statistics is None else statistics
    for normalizer in statistics:  # A copy lacks these, and could not be copied again.
        vars(normalizer).update(class_attributes={}, returns=None)
    light = copy.copy(model)
    attributes = vars(light)
    attributes.update(env=None, replay_buffer=None, rollout_buffer=None, _logger=None)
    attributes.update(
        _wrappers=_wrappers_of(model), _saw_raw=not lost_observation_normalizer(model)
    )
    # An algorithm has names of its own for some parts of its network, such as q_net.
    parts = {name: part for name, part in network.named_children() if name in attributes}
    attributes.update(parts, policy=network, _normalizers=statistics, _vec_normalize_env=None)
    return light


class _CopyAnyTensor(torch.overrides.TorchFunctionMode):
    """A network keeps its last action distribution, whose tensors ``deepcopy`` refuses."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def as_stock(model: Any) -> Any:
    """``model`` with its algorithm's own ``predict``, for a caller that does the normalising."""
    if not hasattr(model, "_algorithm"):
        return model
    stock = object.__new__(model._algorithm)
    vars(stock).update(vars(model))
    return stock


def network_of(model: BaseAlgorithm | BasePolicy) -> Any:
    """An algorithm's policy network; a policy stands for itself."""
    return model.policy if isinstance(model, BaseAlgorithm) else model


def normalizers_of(model: BaseAlgorithm | BasePolicy) -> list[Any]:
    """Each ``VecNormalize`` that a model trains in, from the outside in."""
    if not isinstance(model, BaseAlgorithm):
        return []
    return getattr(model, "_normalizers", None) or normalizers(model.get_vec_normalize_env())


def _scalers(stack: Sequence[VecNormalize]) -> list[Any]:
    return [normalizer for normalizer in stack if normalizer.norm_obs]


def _is_blank(scaler: VecNormalize) -> bool:
    return all(map(is_blank, parts_of(scaler.obs_rms)))


def parts_of(whole: Any) -> list[Any]:
    return [whole[key] for key in sorted(whole)] if isinstance(whole, Mapping) else [whole]


def why_not_by_state(model: BaseAlgorithm | BasePolicy) -> str | None:
    """Why the model cannot be asked about a raw observation, if it cannot."""
    scalers = _scalers(normalizers_of(model))
    if scalers and scalers[0].observation_space != model.observation_space:
        return "a wrapper outside VecNormalize changes the observations"
    return None


def observation_normalizer(model: Any) -> Callable[[Any], Any] | None:
    """The function that applies a model's ``VecNormalize`` to raw observations; None if it has
    none.
    """
    scalers = _scalers(normalizers_of(model))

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
    latest = model._last_obs
    if model.get_env() is not None and latest is not None and hasattr(model, "_logger"):
        return False  # It has trained on since it was loaded, with none.
    if not isinstance(model, OffPolicyAlgorithm):
        return True
    if saw_unscaled(model):  # SB3 cannot train these under VecNormalize on Discrete observations.
        is_discrete = isinstance(model.observation_space, spaces.Discrete)
        return not (is_discrete or getattr(model, "_saw_raw", False))
    # These keep an original observation in any case. VecNormalize gives float32, of any size.
    return latest is not None and any(
        shown.dtype == np.float32
        and (raw.dtype != np.float32 or (_within(space, raw) and not _within(space, shown)))
        for space, raw, shown in zip(
            *map(parts_of, (model.observation_space, original, latest)), strict=True
        )
        if isinstance(space, spaces.Box)
    )


def saw_unscaled(model: BaseAlgorithm | BasePolicy) -> bool | None:
    """Whether an off-policy model's last observation is its original; None for other models.

    So it is under ``VecNormalize(norm_obs=False)``. With no ``VecNormalize``, the original is the
    observation before, which is the same only if the last step changed nothing.
    """
    both = (model._last_obs, model._last_original_obs)
    if not isinstance(model, OffPolicyAlgorithm) or any(x is None for x in both):
        return None
    return all(map(np.array_equal, *map(parts_of, both)))


def _within(space: Any, batch: Array) -> bool:
    return bool(((space.low <= batch) & (batch <= space.high)).all())


def lost_observation_normalizer(model: BaseAlgorithm | BasePolicy) -> bool:
    """Whether the lost statistics may have been those of observations."""
    if getattr(model, "_saw_raw", False) or not lost_normalizer(model) or saw_unscaled(model):
        return False
    if model._last_obs is not None and all(
        x.dtype != np.float32 for x in parts_of(model._last_obs)
    ):
        return False
    return any(isinstance(part, spaces.Box) for part in parts_of(model.observation_space))


def is_recurrent(model: BaseAlgorithm | BasePolicy) -> bool:
    return hasattr(network_of(model), "lstm_actor")


def depends_on_observation_alone(model: BaseAlgorithm | BasePolicy) -> bool:
    """Whether a model is the libraries' own feed-forward code. An override might do anything."""
    network = network_of(model)
    methods = [model.predict, network.predict, getattr(network, "_predict", None)]
    methods += [network.get_distribution] if hasattr(network, "get_distribution") else []
    stock = all(getattr(method, "__module__", "").startswith(_LIBRARIES) for method in methods)
    return stock and not is_recurrent(model)


@contextmanager
def inference(network: BasePolicy) -> Iterator[None]:
    """A context in which a network is in evaluation mode, and computes no gradients."""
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
    """A function that gives what ``predict(deterministic=False)`` draws from, if that is finite."""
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


def noise_of(model: BaseAlgorithm | BasePolicy) -> "Noise | None":
    actor = getattr(network_of(model), "actor", network_of(model))
    return Noise(model, actor) if getattr(actor, "use_sde", False) else None


class Noise:
    """The noise of state-dependent exploration (gSDE), which ``predict`` never draws again.

    This draws as often as training does, and for each new episode, so that those are independent.

    Attributes:
        period: The steps that one draw lasts, unless a rollout of training would end first.
    """

    def __init__(self, model: BaseAlgorithm | BasePolicy, actor: Any) -> None:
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
