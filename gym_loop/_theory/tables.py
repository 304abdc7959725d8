"""Reads the table ``P`` of a toy-text environment under a policy."""

from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from gym_loop._base.checks import Array, as_reward, check_distributions
from gym_loop._policies import make_policy
from gym_loop._policies.base import MissingAction, Setting
from gym_loop._recording.envs import layers, opened
from gym_loop._recording.views import EnvView
from gym_loop._recording.wrappers import describe


class Outcomes(NamedTuple):
    """Everything that one step can bring, as columns."""

    state: Array
    probability: Array
    next_state: Array
    reward: Array
    terminated: Array


def read_table(env: Any, policy: Any, deterministic: bool) -> tuple[Outcomes, Array]:
    """The outcomes of each state, and the start distribution."""
    with opened(env) as env:
        core = _tabular_core(env)
        actor = make_policy(policy, Setting(env.observation_space, env.action_space, deterministic))
        if actor.setting.actions is None:
            raise ValueError(f"exact values need Discrete actions, got {env.action_space}")
        starts = np.asarray(core.initial_state_distrib, dtype=float)
        states = range(int(env.observation_space.n))
        table = actor.table({x: _mask(env, x) if actor.wants_masks else None for x in states})
        for state in table.n_samples:
            if len(drawn := table.probabilities[state]) > 1:
                raise ValueError(
                    f"the policy gave the actions {sorted(drawn, key=repr)} in state {state!r}: "
                    "for exact values, pass a random policy as an (S, A) array of probabilities"
                )
        rows = [
            (state, weight * probability, int(next_state), as_reward(reward), bool(terminated))
            for state, weights in table.probabilities.items()
            for action, weight in weights.items()
            if weight > 0
            for probability, next_state, reward, terminated in core.P[state][action]
            if probability > 0
        ]
    # A dict may leave out the states that it never comes to. They end at once.
    unplayed = set(states) - set(table.probabilities)
    reached = [next_state for _, _, next_state, _, terminated in rows if not terminated]
    for state in [*np.flatnonzero(starts).tolist(), *reached]:
        if state in unplayed:
            raise MissingAction.at(state)
    rows += [(state, 1.0, state, 0.0, True) for state in sorted(unplayed)]
    outcomes = Outcomes(*map(np.array, zip(*rows, strict=True)))
    totals = np.bincount(outcomes.state, outcomes.probability)
    check_distributions("env.P", totals[:, None])
    # What rounding has taken must not pass for a probability of termination.
    return outcomes._replace(probability=outcomes.probability / totals[outcomes.state]), starts


def _tabular_core(env: Any) -> Any:
    """The innermost environment, if it has a table ``P`` that its wrappers leave true."""
    if not isinstance(env, gym.Env):
        raise TypeError(f"exact values need one Gymnasium environment or its id, got {env!r}")
    core = layers(env)[-1]
    if not (hasattr(core, "P") and hasattr(core, "initial_state_distrib")):
        raise ValueError(
            f"exact values need a transition table P and an initial_state_distrib, and {core} has "
            "none: estimate its values instead"
        )
    if getattr(core, "fickle_passenger", False):
        raise ValueError("with fickle_passenger=True, Taxi does not follow its table P")
    if changing := [wrapper.name for wrapper in describe(env) if not wrapper.is_harmless]:
        raise ValueError(
            f"the table P knows nothing of the wrapper {changing[0]}: if that changes no "
            "observation, action or reward, pass env.unwrapped"
        )
    return core


def _mask(env: Any, state: int) -> Any:
    """The action mask that ``env`` would give in ``state``."""
    core, view = env.unwrapped, EnvView(env)
    if view.has("action_masks"):
        before, core.s = getattr(core, "s", None), state
        try:
            return view.masks({})
        finally:
            core.s = before
    if hasattr(core, "action_mask"):
        return core.action_mask(state)
    raise ValueError(f"the policy takes action masks, and {env} has no action_masks()")
