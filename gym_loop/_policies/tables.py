"""Policies that go by state: an array, a dict, or ``"random"``."""

import copy
import math
import reprlib
from bisect import bisect_right
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces

from gym_loop._base.checks import Array, as_numbers, check_distributions
from gym_loop._policies.base import Batch, MissingAction, Policy, Probabilities, Setting
from gym_loop._recording.envs import leaves
from gym_loop._steps.states import State, short_name, to_state


def thresholds(probabilities: Array) -> Any:
    """Along the last axis, what turns a uniform draw into an outcome by ``bisect_right``."""
    totals = np.cumsum(probabilities, axis=-1, dtype=float)
    return (totals / totals[..., -1:]).tolist()


class RandomPolicy(Policy):
    reads_observations = False

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self._space = copy.deepcopy(setting.action_space)
        self._actions: Any = setting.seen_actions if self._space is None else setting.actions
        if self._space is not None:
            self._space.seed(setting.rng.getrandbits(31))

    def act(self, observation: Any, state: Any, mask: Any, fresh: bool) -> Any:
        return self.setting.rng.choice(self._actions) if self._actions else self._space.sample()

    def act_all(self, batch: Batch) -> list[Any]:
        if not isinstance(self._actions, range):
            return super().act_all(batch)
        first, stop = self._actions.start, self._actions.stop
        return list(self.setting.generator.integers(first, stop, len(batch.states)).tolist())

    def probabilities(self, observation: Any, state: Any, mask: Any) -> Probabilities:
        return self._uniform

    @cached_property
    def _uniform(self) -> Probabilities:
        """One for all states. To value steps, it need list only the actions that they took."""
        listed = self.setting.seen_actions or self._actions or ()
        n_actions = math.prod(map(_n_actions, leaves(self._space)))
        return dict.fromkeys(listed, 1 / (n_actions or len(listed)))


def _n_actions(space: Any) -> int:
    """0 if that is not known."""
    if isinstance(space, spaces.MultiBinary):
        return int(2 ** math.prod(space.shape))
    return math.prod(np.ravel(getattr(space, "nvec", getattr(space, "n", 0))).tolist())


class DictPolicy(Policy):
    """In each state one action, or a mixture: some actions and their `thresholds`."""

    reads_states, reads_observations = True, False

    def __init__(self, actions: Mapping[Any, Any], setting: Setting) -> None:
        super().__init__(setting)
        self.actions: dict[State, Any] = {}
        self.mixtures: dict[State, tuple[Any, list[float]]] = {}
        for key, entry in actions.items():
            if isinstance(entry, Mapping) and not isinstance(setting.action_space, spaces.Dict):
                row = as_numbers("policy", list(entry.values()))
                check_distributions(f"policy, for the state {short_name(key)}", row[None])
                self.mixtures[to_state(key)] = (
                    list(map(setting.clean_action, entry)),
                    thresholds(row),
                )
            else:
                self.actions[to_state(key)] = setting.clean_action(entry)

    def act(self, observation: Any, state: Any, mask: Any, fresh: bool) -> Any:
        if state in self.actions:
            return self.actions[state]
        if state not in self.mixtures:
            raise MissingAction.at(state)
        actions, bounds = self.mixtures[state]
        return actions[bisect_right(bounds, self.setting.rng.random())]

    def act_all(self, batch: Batch) -> list[Any]:
        actions = list(map(self.actions.get, batch.states))
        for i in [i for i, action in enumerate(actions) if action is None]:
            if (state := batch.states[i]) is not None:
                actions[i] = self.act(None, state, None, False)
        return actions

    def probabilities(self, observation: Any, state: Any, mask: Any) -> Probabilities:
        if state not in self.mixtures:
            return {to_state(self.act(observation, state, mask, True)): 1.0}
        actions, bounds = self.mixtures[state]
        pairs = zip(actions, [0.0, *bounds], bounds, strict=False)
        return {to_state(action): high - low for action, low, high in pairs if high > low}


class MatrixPolicy(DictPolicy):
    """A row of probabilities for each state from ``first`` on. A batch acts by one look-up."""

    def __init__(self, table: Array, first: int, actions: range, setting: Setting) -> None:
        super().__init__({}, setting)
        bounds = thresholds(table)
        self.mixtures = {state: (actions, row) for state, row in enumerate(bounds, first)}
        self._bounds, self._first_action = np.array(bounds), actions.start
        self._rows: dict[Any, int] = {state: row for row, state in enumerate(self.mixtures)}
        self._rows[None] = 0  # Where an episode is over the action is ignored, so any row will do.

    def act_all(self, batch: Batch) -> list[Any]:
        try:
            rows = np.fromiter(map(self._rows.__getitem__, batch.states), np.intp)
        except KeyError as error:
            raise MissingAction.at(error.args[0]) from None
        passed = self._bounds.take(rows, axis=0) <= self.setting.generator.random((len(rows), 1))
        return list((self._first_action + passed.argmin(axis=1)).tolist())


def array_policy(policy: Any, setting: Setting) -> Policy:
    """The policy of an (S,) array of actions or an (S, A) array of probabilities."""
    table, space = as_numbers("policy", policy), setting.observation_space
    own_states = setting.state_fn is not None or space is None
    has_actions = setting.actions is not None or setting.action_space is None
    if not (has_actions and (own_states or isinstance(space, spaces.Discrete))):
        raise ValueError(
            f"a policy array needs Discrete spaces, got {space} and {setting.action_space}: pass a "
            f"dict or a function instead of {reprlib.repr(policy)}"
        )
    first, n = (0, len(table)) if own_states else (int(space.start), int(space.n))
    actions = setting.actions or range(table.shape[-1])
    if table.shape == (n,):
        return DictPolicy(dict(enumerate(table.tolist(), first)), setting)
    if table.shape != (n, len(actions)):
        raise ValueError(
            f"policy must have the shape ({n},) for actions or ({n}, {len(actions)}) for "
            f"probabilities, got the shape {table.shape}"
        )
    check_distributions("policy (for a Q-table, pass its argmax(1))", table)
    return MatrixPolicy(table, first, actions, setting)
