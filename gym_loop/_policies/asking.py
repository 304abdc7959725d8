"""What a policy would do in logged states, where there is no environment to say more."""

import random
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from gym_loop._core.packed import Packed, plain
from gym_loop._core.states import State, short_name, to_state
from gym_loop._policies.altered import ImprovedPolicy
from gym_loop._policies.base import Policy, Setting
from gym_loop._policies.choice import make_policy
from gym_loop._policies.tables import DictPolicy, MissingAction

_QUESTIONS, _FEW, _MANY = 5000, 4, 400
_MASKS_NOTE = (
    "The steps hold no action masks, so the policy was allowed the actions that were tried."
)


class Choices(NamedTuple):
    """A policy as a table.

    Attributes:
        weights: By state and action, how often it is chosen.
        sampled: Whether those are counts, with noise of their own, and not probabilities.
    """

    weights: Mapping[tuple[State, State], float]
    sampled: bool
    notes: tuple[str, ...] = ()


def ask(policy: Any, tried: Mapping[State, list[State]]) -> Choices:
    """``tried`` has the actions that were taken in each state."""
    if isinstance(policy, ImprovedPolicy):
        fixed = {to_state(state): to_state(action) for state, action in policy.corrections.items()}
        rest = ask(policy.policy, {s: own for s, own in tried.items() if s not in fixed})
        return rest._replace(weights={**rest.weights, **dict.fromkeys(fixed.items(), 1.0)})
    if isinstance(policy, str) and policy == "random":
        actions = dict.fromkeys(action for own in tried.values() for action in own)
        return Choices({(state, action): 1.0 for state in tried for action in actions}, False)
    actor = make_policy(policy, _setting(policy))
    if actor.uses_states:
        rows = {state: _answer(actor, state, [], table=True) for state in tried}
        return Choices({(s, a): p for s, row in rows.items() for a, p in row if p}, False)

    def counts(times: int) -> Counter[tuple[State, State]]:
        return Counter(
            (s, _answer(actor, s, own)) for s, own in tried.items() for _ in range(times)
        )

    # A function may be random. If it is anywhere, it is asked often everywhere.
    is_function = callable(policy) and not hasattr(policy, "predict")
    found = counts(max(_QUESTIONS // max(len(tried), 1), _FEW) if is_function else 1)
    sampled = len(found) > len(tried)
    if actor.has_memory:
        raise ValueError("a policy with memory cannot be valued from the steps of another")
    notes = (*actor.notes, *[_MASKS_NOTE] * actor.wants_masks)
    return Choices(found + counts(_MANY) if sampled else found, sampled, notes)


def _setting(policy: Any) -> Setting:
    states, actions = (getattr(policy, f"{x}_space", None) for x in ("observation", "action"))
    if isinstance(policy, list | tuple | np.ndarray):
        actions = spaces.Discrete(np.shape(policy)[1] if np.ndim(policy) == 2 else 2**31)
    return Setting(states, actions, cache=False, own_states=True, rng=random.Random(0))


def _answer(actor: Policy, state: Any, tried: list[State], table: bool = False) -> Any:
    mask = np.isin(actor.setting.actions or (), tried) if actor.wants_masks else None
    try:
        if isinstance(actor, DictPolicy):
            return [(to_state(action), chance) for action, chance in actor.chances(state)]
        if table:
            return list(enumerate(actor.probabilities(state, None).tolist()))
        observation = observation_of(actor.setting.observation_space, state)
        return to_state(actor.act(observation, state, mask, True))
    except Exception as error:
        cause = "" if isinstance(error, MissingAction | KeyError) else f" ({error!r})"
        raise ValueError(
            f"the policy has no action for the logged state {short_name(state)}{cause}"
        ) from error


def observation_of(space: Any, state: Any) -> Any:
    """The observation in ``space`` that a state names; with no space, the state as users see it."""
    if isinstance(space, spaces.Dict):
        return {key: observation_of(space[key], part) for key, part in state}
    if isinstance(space, spaces.Box | spaces.MultiDiscrete | spaces.MultiBinary):
        return np.array(state.array() if isinstance(state, Packed) else state)
    return plain(state)
