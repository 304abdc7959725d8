"""What each SB3 algorithm's critic estimates, as its ``train`` shows, and how to read it.

Where there are several Q-networks, we read what the actor is trained to maximise.
"""

import math
from collections.abc import Sequence
from statistics import harmonic_mean
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.vec_env import VecNormalize

from gym_loop._base.checks import Array, as_flag
from gym_loop._base.notes import Note
from gym_loop._critic.critics import Critic, Readings, Unreadable, is_soft, learns_stochastic
from gym_loop._policies.sb3 import (
    action_values,
    inference,
    is_recurrent,
    lost_normalizer,
    network_of,
    normalizers_of,
    preparation,
    training_view,
    why_not_by_state,
)
from gym_loop._recording.views import EnvView


def _values_states(network: BasePolicy) -> bool:
    return any(hasattr(network, name) for name in ("predict_values", "q_net", "quantile_net"))


def why_unreadable(model: Any, gamma: float, norm_reward: bool | None = None) -> str | None:
    """Why the critic says nothing of values at ``gamma``, if it does not."""
    network, name = network_of(model), type(model).__name__
    if is_recurrent(model):
        return f"that of {name} is recurrent"
    of_actions = is_soft(network) or hasattr(getattr(network, "critic", None), "q1_forward")
    if not (_values_states(network) or of_actions):
        return f"{name} has no critic of a known kind"
    if is_soft(network) and not hasattr(model, "ent_coef_optimizer"):
        return f"a bare {name} lacks the entropy coefficient: pass the model"
    if gamma != getattr(model, "gamma", gamma):
        return f"it was trained at gamma={model.gamma}, not at gamma={gamma}"
    return _why_units_unknown(normalizers_of(model)) if norm_reward is None else None


def critic_of_states(
    model: BaseAlgorithm | BasePolicy, gamma: float, paid_scaled: bool, norm_reward: bool | None
) -> "ModelCritic":
    """The critic of a model as a function of raw observations, which needs no actions."""
    if reason := why_unreadable(model, gamma, norm_reward) or why_not_by_state(model):
        raise Unreadable(reason)
    if not _values_states(network_of(model)):
        name = type(model).__name__
        raise Unreadable(f"{name} has no value function of the state. Use evaluate_critic")
    return ModelCritic(model, not learns_stochastic(model), None, paid_scaled, norm_reward)


class ModelCritic(Critic):
    """The critic of an SB3 model that `why_unreadable` passes, in the units of the task's rewards.

    Args:
        model: The model.
        deterministic: How its policy acts.
        view: The environment that it acts in, if it does.
        paid_scaled: Whether the rewards to hold it against are those of ``NormalizeReward``.
        norm_reward: Whether a ``VecNormalize`` scaled its rewards, if the user has said.
    """

    def __init__(
        self,
        model: BaseAlgorithm | BasePolicy,
        deterministic: bool,
        view: EnvView | None,
        paid_scaled: bool = False,
        norm_reward: bool | None = None,
    ) -> None:
        self._model: Any = model  # Each algorithm has attributes of its own.
        self._network = network_of(model)
        self._epsilon = 0.0 if deterministic else getattr(model, "exploration_rate", 0.0)
        self._deterministic = deterministic
        self._prepare = preparation(model, view) or (lambda observations: observations)
        paid_scaled = paid_scaled or bool(view and view.keeps_reward_scale)
        self._scale = 1.0 if paid_scaled else _gymnasiums_scale(model, view)
        normalizers = _learnt_under(model, view, norm_reward)
        scalers = [normalizer for normalizer in normalizers if normalizer.norm_reward]
        if norm_reward is None:
            if normalizers and not scalers:
                self.other_scale = _reward_scale(normalizers[-1])
        elif not as_flag("norm_reward", norm_reward):
            scalers = []
        elif not (scalers := scalers or [x for x in normalizers[-1:] if x.ret_rms.count >= 1]):
            raise Unreadable("norm_reward=True needs the VecNormalize of training: pass it as env")
        for scaler in reversed(scalers):
            self._scale *= _reward_scale(scaler)
            self.reward_limit = min(self.reward_limit, scaler.clip_reward * self._scale)
        if self._epsilon or (deterministic and learns_stochastic(model)):
            described, run = (
                ("greedy", "exploring") if self._epsilon else ("stochastic", "deterministic")
            )
            text = (
                f"The critic describes the {described} policy, but the {run} one was run, so the "
                "gap between the two is part of the bias. To leave it out, pass "
                f"deterministic={not deterministic}."
            )
            self.notes = (Note("other_policy", text),)

    def answers(self, observations: Any, n: int) -> Array:
        network = self._network
        with inference(network):
            tensor, _ = network.obs_to_tensor(self._prepare(observations))
            q = action_values(network, tensor)
            return self._in_reward_units(network.predict_values(tensor)[:, 0] if q is None else q)

    def read(self, observations: Any, actions: Sequence[Any]) -> Readings:
        network, no_bonus = self._network, np.zeros(len(actions))
        if _values_states(network):
            values = self.answers(observations, len(actions))
            if values.ndim > 1:
                values = (1 - self._epsilon) * values.max(1) + self._epsilon * values.mean(1)
            return Readings(values, no_bonus)
        with inference(network):
            tensor, _ = network.obs_to_tensor(self._prepare(observations))
            if is_soft(network):
                return Readings(*map(self._in_reward_units, self._soft(tensor, actions)))
            value = network.critic.q1_forward(tensor, network.actor(tensor))[:, 0]
        return Readings(self._in_reward_units(value), no_bonus)

    def _soft(self, observations: Any, actions: Sequence[Any]) -> tuple[Any, Any]:
        """Q of the action taken, and the entropy bonus, which one draw estimates."""
        model, network, actor = self._model, self._network, self._network.actor
        mean, log_std, options = actor.get_action_dist_params(observations)
        normal = actor.action_dist.proba_distribution(mean, log_std, **options).distribution
        # The action taken would not do for the entropy: tanh may have rounded it to its bound.
        drawn = torch.tanh(normal.sample())
        entropy = normal.entropy() + torch.log(1 - drawn**2 + actor.action_dist.epsilon)
        is_learnt = model.ent_coef_optimizer is not None
        alpha = model.log_ent_coef.exp() if is_learnt else model.ent_coef_tensor

        chosen = torch.tanh(mean) if self._deterministic else drawn
        if taken := [i for i, action in enumerate(actions) if action is not None]:
            scaled = network.scale_action(np.array([actions[i] for i in taken]))
            chosen[taken] = chosen.new_tensor(scaled.reshape(len(taken), -1))
        q = network.critic(observations, chosen)
        # SAC has a tuple of networks' values, and TQC one tensor of their quantiles.
        value = torch.cat(q, dim=1).amin(dim=1) if isinstance(q, tuple) else q.mean(dim=(1, 2))
        return value, alpha * entropy.sum(dim=1)

    def _in_reward_units(self, tensor: Any) -> Array:
        values: Array = tensor.cpu().numpy().astype(float) * self._scale
        return values


def _reward_scale(scaler: VecNormalize) -> float:
    return float(np.sqrt(scaler.ret_rms.var + scaler.epsilon))


def _learnt_under(
    model: BaseAlgorithm | BasePolicy, view: EnvView | None, norm_reward: bool | None
) -> Sequence[Any]:
    """Each ``VecNormalize`` of training. For a model from a file, those of ``view`` stand in."""
    of_training, lost = normalizers_of(model), lost_normalizer(model)
    if of_training or (training_view(model) and not lost):
        return of_training
    given = view.normalizers if view else ()
    if lost and not any(x.ret_rms.count >= 1 or not x.norm_reward for x in given):
        raise Unreadable(
            "it shows signs of a VecNormalize, whose statistics are not in the model's file. Pass "
            "the saved one as env, or to load_policy; if it had none, pass that vec_normalize=False"
        )
    frozen = [x for x in given if view and x not in view.paused]
    if norm_reward is None and (reason := _why_units_unknown(frozen)):
        raise Unreadable(reason)
    return given


def _why_units_unknown(scalers: Sequence[VecNormalize]) -> str | None:
    """Why the critic's units are unknown, if they are.

    SB3's manual has users switch off both ``training`` and ``norm_reward`` to evaluate.
    """
    for scaler in scalers:
        if not (scaler.norm_reward or scaler.training or scaler.ret_rms.count < 1):
            return (
                "its VecNormalize has training and norm_reward switched off, so its values may be "
                f"in units of {_reward_scale(scaler):.3g} or of 1. Say whether the rewards were "
                "scaled in training: pass norm_reward=True or False"
            )
    return None


def _gymnasiums_scale(model: BaseAlgorithm | BasePolicy, view: EnvView | None) -> float:
    """What ``NormalizeReward`` divided by. A critic learns the mean over all environments."""
    training = training_view(model)
    source = training or view
    if not (source and source.reward_scalers):
        return 1.0
    if not training and any(x.is_blank for scalers in source.reward_scalers for x in scalers):
        raise Unreadable(
            "env's NormalizeReward has seen nothing, so the critic's units are not known. Give it "
            "the return_rms of training, or leave it out if training had none"
        )
    return harmonic_mean(
        [math.prod(x.reward_scale or 1.0 for x in scalers) for scalers in source.reward_scalers]
    )
