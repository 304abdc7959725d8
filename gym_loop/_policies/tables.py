"""Policies given as a function, a table, a dict or ``"random"``."""

import copy
import reprlib
from bisect import bisect_right
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from gym_loop._checks import Array, as_numbers, check_distributions
from gym_loop._core.states import State, short_name, to_state
from gym_loop._policies.base import Policy, Setting


class MissingAction(ValueError):
    @classmethod
    def at(cls, state: object) -> "MissingAction":
        return cls(f"the policy has no action for the state {short_name(state)}")


def thresholds(probabilities: Array) -> Any:
    """Along the last axis, what turns a uniform draw into an outcome by ``bisect_right``."""
    totals = np.cumsum(probabilities, axis=-1, dtype=float)
    return (totals / totals[..., -1:]).tolist()


class FunctionPolicy(Policy):
    def __init__(self, function: Callable[[Any], Any], setting: Setting) -> None:
        super().__init__(setting)
        self._function = function

    def act(self, observation: Any, state: Any, mask: Any, fresh: bool) -> Any:
        return self.setting.clean_action(self._function(observation))


class RandomPolicy(Policy):
    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self._space = copy.deepcopy(setting.action_space)
        self._space.seed(setting.rng.getrandbits(31))
        self._actions = setting.actions

    def act(self, observation: Any, state: Any, mask: Any, fresh: bool) -> Any:
        return self.setting.rng.choice(self._actions) if self._actions else self._space.sample()

    def probabilities(self, state: int, mask: Any) -> Array:
        return np.full(self._space.n, 1 / self._space.n)


class DictPolicy(Policy):
    uses_states = True

    def __init__(self, actions: Mapping[Any, Any], setting: Setting) -> None:
        super().__init__(setting)
        self._actions: dict[State, Any] = {}
        self._mixtures: dict[State, tuple[list[Any], list[float]]] = {}
        for key, entry in actions.items():
            if isinstance(entry, Mapping) and not isinstance(setting.action_space, spaces.Dict):
                chances = as_numbers("policy", list(entry.values()))
                check_distributions(f"policy, for the state {short_name(key)}", chances[None])
                choices = list(map(setting.clean_action, entry))
                self._mixtures[to_state(key)] = choices, thresholds(chances)
            else:
                self._actions[to_state(key)] = setting.clean_action(entry)

    def act(self, observation: Any, state: Any, mask: Any, fresh: bool) -> Any:
        if state in self._actions:
            return self._actions[state]
        if state not in self._mixtures:
            raise MissingAction.at(state)
        actions, bounds = self._mixtures[state]
        return actions[bisect_right(bounds, self.setting.rng.random())]

    def chances(self, state: State) -> list[tuple[Any, float]]:
        if state not in self._mixtures:
            return [(self.act(state, state, None, True), 1.0)]
        actions, bounds = self._mixtures[state]
        return list(zip(actions, np.diff(bounds, prepend=0).tolist(), strict=True))

    def probabilities(self, state: int, mask: Any) -> Array:
        chances = dict(self.chances(state))
        return np.array([chances.get(action, 0.0) for action in self.setting.actions or ()])


class ProbabilityTable(Policy):
    uses_states = True

    def __init__(self, table: Array, first_state: int, setting: Setting) -> None:
        super().__init__(setting)
        check_distributions("policy (for a Q-table, pass its argmax(1))", table)
        self._rows: dict[State, list[float]] = dict(enumerate(thresholds(table), first_state))
        self._first_action = int(setting.action_space.start)

    def act(self, observation: Any, state: Any, mask: Any, fresh: bool) -> Any:
        try:
            return self._first_action + bisect_right(self._rows[state], self.setting.rng.random())
        except KeyError:
            raise MissingAction.at(state) from None

    def probabilities(self, state: int, mask: Any) -> Array:
        return np.diff(self._rows[state], prepend=0)


def table_policy(policy: Any, setting: Setting) -> Policy:
    """The policy of an (S,) array of actions or an (S, A) array of probabilities."""
    table, states, actions = (
        as_numbers("policy", policy),
        setting.observation_space,
        setting.action_space,
    )
    indexable = setting.own_states or isinstance(states, spaces.Discrete)
    if not (indexable and isinstance(actions, spaces.Discrete)):
        raise ValueError(
            f"a policy array needs Discrete spaces, got {states} and {actions}: pass a dict or a "
            f"function instead of {reprlib.repr(policy)}"
        )
    first, n = (0, len(table)) if setting.own_states else (int(states.start), int(states.n))
    if table.shape == (n,):
        return DictPolicy(dict(enumerate(table.tolist(), first)), setting)
    if table.shape == (n, actions.n):
        return ProbabilityTable(table, first, setting)
    raise ValueError(
        f"policy must have the shape ({n},) for actions or ({n}, {actions.n}) for probabilities, "
        f"got the shape {table.shape}"
    )
