"""Policies that go by state: an array, a dict, or ``"random"``."""

import copy
import math
import reprlib
from bisect import bisect_right
from collections.abc import Mapping
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.spaces import Space
from numpy.typing import ArrayLike

from gym_loop._base.checks import Array, as_numbers, check_distributions
from gym_loop._policies.base import Batch, MissingAction, Policy, Probabilities, Setting
from gym_loop._recording.envs import leaves
from gym_loop._steps.states import State, short_name, to_state


def thresholds(probabilities: Array) -> Any:
    """Cumulative probabilities along the last axis, which turn a uniform draw into an outcome."""
    totals = np.cumsum(probabilities, axis=-1, dtype=float)
    return (totals / totals[..., -1:]).tolist()


class RandomPolicy(Policy):
    """Takes a uniformly random action."""

    reads_observations = False

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self._space = copy.deepcopy(setting.action_space)
        self._actions: Any = setting.seen_actions if self._space is None else setting.actions
        if self._space is not None:
            self._space.seed(setting.rng.getrandbits(31))

    def act(
        self, observation: Any, state: State | None, mask: ArrayLike | None, fresh: bool
    ) -> Any:
        return self.setting.rng.choice(self._actions) if self._actions else self._space.sample()

    def act_all(self, batch: Batch) -> list[Any]:
        if not isinstance(self._actions, range):
            return super().act_all(batch)
        first, stop = self._actions.start, self._actions.stop
        return list(self.setting.generator.integers(first, stop, len(batch.states)).tolist())

    def probabilities(
        self, observation: Any, state: State | None, mask: ArrayLike | None
    ) -> Probabilities:
        return self._uniform

    @cached_property
    def _uniform(self) -> Probabilities:
        """The uniform distribution.

        To value steps, it need list only the actions that they took.
        """
        listed = self.setting.seen_actions or self._actions or ()
        n_actions = math.prod(map(_n_actions, leaves(self._space)))
        return dict.fromkeys(listed, 1 / (n_actions or len(listed)))


def _n_actions(space: Space[Any] | None) -> int:
    """The number of actions in a space; 0 if that is not known."""
    if isinstance(space, spaces.MultiBinary):
        return int(2 ** math.prod(space.shape))
    return math.prod(np.ravel(getattr(space, "nvec", getattr(space, "n", 0))).tolist())


class DictPolicy(Policy):
    """A policy by state. Each state has one action, or a mixture of actions with their
    `thresholds`.
    """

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

    def act(
        self, observation: Any, state: State | None, mask: ArrayLike | None, fresh: bool
    ) -> Any:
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

    def probabilities(
        self, observation: Any, state: State | None, mask: ArrayLike | None
    ) -> Probabilities:
        if state not in self.mixtures:
            return {to_state(self.act(observation, state, mask, True)): 1.0}
        actions, bounds = self.mixtures[state]
        pairs = zip(actions, [0.0, *bounds], bounds, strict=False)
        return {to_state(action): high - low for action, low, high in pairs if high > low}


class MatrixPolicy(DictPolicy):
    """A row of probabilities for each of some states. A batch acts by one look-up."""

    def __init__(self, table: Array, states: list[State], actions: range, setting: Setting) -> None:
        super().__init__({}, setting)
        bounds = thresholds(table)
        self.mixtures = {state: (actions, row) for state, row in zip(states, bounds, strict=True)}
        self._bounds, self._first_action = np.array(bounds), actions.start
        self._rows: dict[Any, int] = {state: row for row, state in enumerate(states)}
        self._rows[None] = 0  # Where an episode is over the action is ignored, so any row will do.

    def act_all(self, batch: Batch) -> list[Any]:
        try:
            rows = np.fromiter(map(self._rows.__getitem__, batch.states), np.intp)
        except KeyError:  # The table has no probabilities for some state.
            return super().act_all(batch)
        passed = self._bounds.take(rows, axis=0) <= self.setting.generator.random((len(rows), 1))
        return list((self._first_action + passed.argmin(axis=1)).tolist())


def array_policy(policy: Any, setting: Setting) -> Policy:
    """The policy of an array with an action, or a row of probabilities, for each state."""
    table, space = as_numbers("policy", policy), setting.observation_space
    has_actions = setting.actions is not None or setting.action_space is None
    has_space = setting.state_fn is None and space is not None
    axes = axes_of(space) if has_space else None
    if not has_actions or (has_space and axes is None):
        raise ValueError(
            "a policy array needs Discrete actions, and observations that are one or a few whole "
            f"numbers, got {space} and {setting.action_space}: pass a dict or a function instead "
            f"of {reprlib.repr(policy)}"
        )
    actions = setting.actions or range(table.shape[-1])
    if axes is None:
        return _policy_by_index(table, actions, setting)
    shape = tuple(map(len, axes))
    shapes = [shape]
    if isinstance(space, spaces.Discrete):  # A grid, whose cells are numbered row by row.
        shapes += [table.shape[:2]] * (math.prod(table.shape[:2]) == shape[0])
    if table.shape not in [*shapes, *[(*sides, len(actions)) for sides in shapes]]:
        raise ValueError(
            f"policy must have the shape {shape} for actions or {(*shape, len(actions))} for "
            f"probabilities, got the shape {table.shape}"
        )
    states: list[Any] = list(axes[0] if isinstance(space, spaces.Discrete) else product(*axes))
    if table.shape in shapes and table.shape != (*shape, len(actions)):
        return DictPolicy(dict(zip(states, table.ravel().tolist(), strict=True)), setting)
    return _mixtures(table, states, actions, setting)


def axes_of(space: Space[Any] | None) -> list[range] | None:
    """The values of each whole number in an observation; None if it is anything else."""
    if isinstance(space, spaces.Discrete):
        return [range(int(space.start), int(space.start + space.n))]
    if isinstance(space, spaces.Tuple) and all(isinstance(x, spaces.Discrete) for x in space):
        return [range(int(part.start), int(part.start + part.n)) for part in space]
    if isinstance(space, spaces.MultiDiscrete) and space.nvec.ndim == 1:
        return list(map(range, space.start, space.start + space.nvec))
    if isinstance(space, spaces.Box) and space.low.ndim == 1 and space.is_bounded():
        bounds = zip(space.low.tolist(), space.high.tolist(), strict=True)
        return [range(math.ceil(low), math.floor(high) + 1) for low, high in bounds]
    return None


def _policy_by_index(table: Array, actions: range, setting: Setting) -> Policy:
    """The policy of an array whose indices are the states, where no space gives their shape.

    A state with an entry for every axis finds an action, and one with an entry fewer finds
    probabilities.
    """
    if table.ndim == 1:
        return DictPolicy(dict(enumerate(table.tolist())), setting)
    are_actions = bool(np.isin(table, actions).all() if setting.actions else not (table % 1).any())
    by_entry = dict(np.ndenumerate(table)) if are_actions else {}
    has_rows = table.shape[-1] == len(actions)
    if are_actions and not (has_rows and np.allclose(table.sum(axis=-1), 1) and table.min() >= 0):
        return DictPolicy(by_entry, setting)
    if not has_rows:
        raise ValueError(
            f"policy must hold actions, or {len(actions)} probabilities along its last axis, got "
            f"the shape {table.shape}"
        )
    rows: Any = range(len(table)) if table.ndim == 2 else np.ndindex(table.shape[:-1])
    either = _mixtures(table, list(rows), actions, setting)
    if are_actions:  # It holds only 0s and 1s.
        either.actions = DictPolicy(by_entry, setting).actions
    return either


def _mixtures(table: Array, states: list[State], actions: range, setting: Setting) -> MatrixPolicy:
    rows = table.reshape(len(states), len(actions))
    check_distributions("policy (for a Q-table, pass its argmax(1))", rows)
    return MatrixPolicy(rows, states, actions, setting)
