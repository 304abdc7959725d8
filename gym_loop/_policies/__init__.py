"""Every form of policy that users have, behind one interface. `make_policy` tells them apart."""

import copy
import random
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from gym_loop._base.extras import is_from_sb3
from gym_loop._base.notes import Note
from gym_loop._policies.base import Derived, MissingAction, Policy, PolicyTable, Setting
from gym_loop._policies.models import Cache, FunctionPolicy, PredictPolicy
from gym_loop._policies.tables import DictPolicy, RandomPolicy, array_policy
from gym_loop._steps.states import State
from gym_loop._steps.steps import Origin

_MASKS_NOTE = Note(
    "masks_guessed",
    "The steps hold no action masks, so the policy was allowed the actions that were tried. "
    "If it has others, pass it as an array or a dict.",
)


def make_policy(policy: Any, setting: Setting) -> Policy:
    """The `Policy` for any form of policy that users may pass."""
    if isinstance(policy, Derived):
        return policy._in_setting(setting)
    if hasattr(policy, "predict"):
        for name in ("observation_space", "action_space"):
            if getattr(setting, name) is None:  # A log has none, but a model may know its own.
                of_model: dict[str, Any] = {name: getattr(policy, name, None)}
                setting = replace(setting, **of_model)
        if is_from_sb3(policy):
            from gym_loop._policies.sb3 import policy_of

            return policy_of(policy, setting)
        model = PredictPolicy(policy, setting)
        return Cache(model) if setting.cache and setting.deterministic else model
    if isinstance(policy, str):
        if policy != "random":
            raise ValueError(
                f"the only policy with a name is 'random', got policy={policy!r}. Here a saved "
                "policy must be loaded first, as gym_loop.sb3.load_policy does for a model"
            )
        return RandomPolicy(setting)
    if isinstance(policy, Mapping):
        return DictPolicy(policy, setting)
    if is_from_sb3(getattr(policy, "__self__", None)) and policy.__name__ == "predict":
        raise TypeError(f"policy must be the model itself, not its predict, got {policy!r}")
    if callable(policy):
        function = FunctionPolicy(policy, setting)
        return Cache(function) if setting.cache else function
    if isinstance(policy, list | tuple) or np.ndim(policy):
        return array_policy(policy, setting)
    raise TypeError(
        "policy must be a model with predict, a function, an array, a dict or 'random', got "
        f"{policy!r}"
    )


def policy_table(policy: Any, origin: Origin, tried: Mapping[State, Any]) -> PolicyTable:
    """What ``policy`` would do in the states of some steps, given the actions ``tried`` in each."""
    grouped = origin.state_fn is not None
    setting = Setting(
        None if grouped else origin.observation_space,
        origin.action_space,
        state_fn=origin.state_fn,
        seen_actions=tuple(dict.fromkeys(action for taken in tried.values() for action in taken)),
        rng=random.Random(0),
    )
    actor, notes = make_policy(policy, setting), []
    masks: dict[State, Any] = dict.fromkeys(tried)
    if actor.wants_masks:
        if actions := actor.setting.actions:
            masks = {
                state: np.array([x in taken for x in actions]) for state, taken in tried.items()
            }
        notes.append(_MASKS_NOTE)
    if grouped and actor.reads_observations:
        raise ValueError(
            "the policy reads observations, but these steps hold only the states that a state_fn "
            "made of them. Pass a dict or an array, which go by state, such as {state: "
            "policy(state) for state in result} if it acts alike on both; or evaluate it in env"
        )
    table = actor.table(masks)
    for state in tried:
        if state not in table.probabilities:
            raise MissingAction.at(state)
    return table._replace(notes=(*actor.notes, *notes))


def model_gamma(policy: Any) -> float | None:
    """The discount factor that an SB3 model was trained with."""
    if isinstance(policy, Derived):
        return model_gamma(policy.policy)
    return getattr(policy, "gamma", None) if is_from_sb3(policy) else None


def snapshot(policy: Any) -> Any:
    """A table or an SB3 model as it is now. What a function depends on cannot be known."""
    if is_from_sb3(policy):
        from gym_loop._policies.sb3 import frozen

        return frozen(policy)
    return copy.deepcopy(policy) if isinstance(policy, np.ndarray | list | dict) else policy
