"""What each SB3 algorithm's critic estimates, as its ``train`` shows, and how to read it.

Where there are several Q-networks, we read what the actor is trained to maximise.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from gym_loop._base.checks import Array
from gym_loop._base.notes import Note, has_code
from gym_loop._critic.critics import (
    GROUPED_STATES,
    Critic,
    Readings,
    is_soft,
    learns_stochastic,
    stacked,
)
from gym_loop._evaluate.drivers import Driver
from gym_loop._intervals.results import StateValues
from gym_loop._policies.base import observation_of
from gym_loop._policies.sb3 import (
    action_values,
    inference,
    is_recurrent,
    lost_normalizer,
    network_of,
    normalizers_of,
    observation_normalizer,
)
from gym_loop._recording.sb3 import normalizers, teaches_scaled_rewards
from gym_loop._steps.states import State

_STATES_PER_PASS = 4096
_GYMNASIUM_UNITS_NOTE = Note(
    "critic_units",
    "The critic seems to have learnt from the rewards of Gymnasium's NormalizeReward, but was held "
    "against the task's own. Pass a critic that scales its values back, or train under "
    "VecNormalize.",
)


def why_unreadable(model: Any, gamma: float) -> str | None:
    """Why the critic says nothing of values at ``gamma``, if it does not."""
    network, name = network_of(model), type(model).__name__
    if is_recurrent(model):
        return f"that of {name} is recurrent"
    of_states = any(hasattr(network, x) for x in ("predict_values", "q_net", "quantile_net"))
    of_actions = is_soft(network) or hasattr(getattr(network, "critic", None), "q1_forward")
    if not (of_states or of_actions):
        return f"{name} has no critic of a known kind"
    if is_soft(network) and not hasattr(model, "ent_coef_optimizer"):
        return f"a bare {name} lacks the entropy coefficient: pass the model"
    if gamma != getattr(model, "gamma", gamma):
        return f"it was trained at gamma={model.gamma}, not at gamma={gamma}"
    return None


class ModelCritic(Critic):
    """That of a model which `why_unreadable` passes, for a run in the environment of ``driver``."""

    def __init__(self, model: Any, deterministic: bool, driver: Driver) -> None:
        self._model, self._network = model, network_of(model)
        self._prepare = None if driver.normalized else observation_normalizer(model)
        self._epsilon = 0.0 if deterministic else getattr(model, "exploration_rate", 0.0)
        self._deterministic, self._scale = deterministic, 1.0
        self.reads_actions = is_soft(self._network)

        training_env = model.get_env() if hasattr(model, "get_env") else None
        scalers = normalizers_of(model)
        if not scalers and (training_env is None or lost_normalizer(model)):
            scalers = normalizers(driver.env)
        if not scalers and lost_normalizer(model):
            raise ValueError(
                "the critic cannot be evaluated: it was trained under VecNormalize, whose "
                "statistics are not in the model's file. Pass the saved one as env, or to "
                "load_policy"
            )
        for scaler in reversed(scalers):
            if scaler.norm_reward:
                self._scale *= _reward_scale(scaler)
                self.reward_limit = min(self.reward_limit, scaler.clip_reward * self._scale)

        learning = getattr(driver, "paused_normalizers", ())
        notes = [note for x in scalers if x not in learning for note in _switched_off_notes(x)]
        learnt_scaled = teaches_scaled_rewards(driver.env if training_env is None else training_env)
        if learnt_scaled and not has_code(driver.notes, "scaled_rewards"):
            notes.append(_GYMNASIUM_UNITS_NOTE)
        if self._epsilon or (deterministic and learns_stochastic(model)):
            own, run = ("greedy", "exploring") if self._epsilon else ("stochastic", "deterministic")
            text = (
                f"The critic describes the {own} policy, but the {run} one was run, so the gap "
                f"between the two is part of the bias. To leave it out, pass "
                f"deterministic={not deterministic}."
            )
            notes.append(Note("other_policy", text))
        self.notes = tuple(notes)

    def read(self, observations: Any, actions: Sequence[Any]) -> Readings:
        network, bonus = self._network, torch.zeros(len(actions))
        with inference(network):
            tensor, _ = network.obs_to_tensor(
                self._prepare(observations) if self._prepare else observations
            )
            if hasattr(network, "predict_values"):
                value = network.predict_values(tensor)
            elif (q := action_values(network, tensor)) is not None:
                value = (1 - self._epsilon) * q.amax(dim=1) + self._epsilon * q.mean(dim=1)
            elif is_soft(network):
                value, bonus = self._soft(tensor, actions)
            else:
                value = network.critic.q1_forward(tensor, network.actor(tensor))
        return Readings(self._in_reward_units(value), self._in_reward_units(bonus))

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
        values: Array = tensor.cpu().numpy().astype(float).ravel() * self._scale
        return values


def _reward_scale(scaler: Any) -> float:
    return float(np.sqrt(scaler.ret_rms.var + scaler.epsilon))


def _switched_off_notes(scaler: Any) -> list[Note]:
    """SB3's manual has users switch off both ``training`` and ``norm_reward`` to evaluate."""
    if scaler.norm_reward or scaler.training or scaler.ret_rms.count < 1:
        return []
    text = (
        "The VecNormalize has norm_reward=False, so the critic's values were taken as they are. If "
        f"it was True in training, they are off by a factor of {_reward_scale(scaler):.3g}: set it "
        "to True again. If it was not, the figures stand."
    )
    return [Note("critic_units", text)]


def critic_obstacle(model: Any, result: StateValues) -> str | None:
    """Why the critic and ``result`` do not speak of the same thing, if they do not."""
    network = network_of(model)
    if reason := why_unreadable(model, result.gamma):
        return reason
    if result._aliased:
        return GROUPED_STATES
    if not any(hasattr(network, name) for name in ("predict_values", "q_net", "quantile_net")):
        return f"{type(model).__name__} has no value function of the state. Use evaluate_critic"
    if lost_normalizer(model):
        return "it was trained under VecNormalize: load the model with env= the saved one"
    scalers = [normalizer for normalizer in normalizers_of(model) if normalizer.norm_obs]
    if scalers and scalers[0].observation_space != model.observation_space:
        return "a wrapper outside VecNormalize changes the observations"
    return None


def critic_values(model: Any, states: Sequence[State]) -> dict[State, Any]:
    """By state, the critic's value or a dict of its Q-values, in reward units."""
    passes = (states[i : i + _STATES_PER_PASS] for i in range(0, len(states), _STATES_PER_PASS))
    found = [x for some in passes for x in _critic(model, some).tolist()]
    beliefs = (dict(enumerate(x)) if isinstance(x, list) else x for x in found)
    return dict(zip(states, beliefs, strict=True))


def _critic(model: Any, states: Sequence[State]) -> Array:
    network, normalize = network_of(model), observation_normalizer(model)
    batch = stacked([observation_of(model.observation_space, state) for state in states])
    with inference(network):
        tensor, _ = network.obs_to_tensor(normalize(batch) if normalize else batch)
        if (output := action_values(network, tensor)) is None:
            output = network.predict_values(tensor).flatten()
    values: Array = output.cpu().numpy().astype(float)
    for normalizer in normalizers_of(model):
        values = normalizer.unnormalize_reward(values)
    return values
