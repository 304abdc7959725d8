"""Exact values, in the form that estimates have."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from gym_loop._base.checks import as_count
from gym_loop._base.notes import Note
from gym_loop._base.text import plural, some
from gym_loop._estimators.arguments import first_gamma
from gym_loop._intervals.results import Estimate, Estimates, StateValues
from gym_loop._policies import model_gamma
from gym_loop._recording.envs import opened
from gym_loop._recording.views import EnvView
from gym_loop._solve.horizon import LONGEST_HORIZON, Chain, follow
from gym_loop._steps.states import to_state
from gym_loop._theory.process import MarkovRewardProcess


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ExactValues(StateValues):
    """`StateValues`, which ignore the time limit, with the averages that stop at it.

    Attributes:
        episode_return: The undiscounted return; NaN if the rewards may never cease.
        episode_length: The number of steps; infinite if an episode may never end.
        horizon: The most steps of an episode, if there is a limit.
    """

    episode_return: float
    episode_length: float
    horizon: int | None


def exact_values(
    policy: Any,
    env: Any,
    *,
    gamma: float | None = None,
    deterministic: bool = True,
    horizon: int | None = None,
) -> ExactValues:
    """The true values of a policy, from the table ``P`` of a toy-text environment.

    Args:
        policy: Any policy that `evaluate` takes, if its action probabilities can be known.
        env: An id, an environment, or a function that makes one.
        gamma: The discount factor; by default the SB3 model's, else 0.99.
        deterministic: Passed to a model's ``predict``.
        horizon: The most steps of an episode, for its return and length; by default the time limit.

    Returns:
        `StateValues` without intervals, which ignore the time limit. They also have the floats
        ``episode_return`` and ``episode_length``, which stop at ``horizon``.

    Example:
        >>> round(exact_values([1] * 6, "gym_loop/RiverSwim-v0").start.value, 4)
        18.8959
    """
    gamma = first_gamma(gamma, model_gamma(policy))
    horizon = None if horizon is None else as_count("horizon", horizon, 1)
    with opened(env) as env:
        process = MarkovRewardProcess.from_env(env, policy, deterministic=deterministic)
        horizon = horizon or EnvView(env).time_limit
    episode_return, episode_length = _episode_averages(process, horizon)
    values = process.values(gamma)
    return_stds = process._return_stds(values, gamma)
    starts = np.flatnonzero(process.start)
    start = float(process.start[starts] @ values[starts])

    states: list[Any] = list(range(len(values)))
    if isinstance(policy, Mapping):
        states = sorted(set(states) & set(map(to_state, policy)))
        values = values[states]
    notes = []
    if math.isnan(episode_length):
        text = f"No episode averages: episodes may last over {LONGEST_HORIZON:,} steps."
        notes.append(Note("no_termination", f"{text} Give a horizon below that, not {horizon:,}."))
    if endless := [states[i] for i in np.flatnonzero(np.isnan(values))]:
        text = (
            f"No value for {plural(len(endless), 'state')} ({some(endless, str)}): gamma is 1, and "
            "from there the rewards may never cease. Lower gamma."
        )
        notes.append(Note("no_termination", text))
    return ExactValues(
        episode_return=episode_return,
        episode_length=episode_length,
        horizon=horizon,
        start=Estimate(start, 0 * abs(start), start, start, 0),
        gamma=gamma,
        confidence=1.0,
        n_steps=0,
        n_episodes=0,
        notes=tuple(notes),
        _states=tuple(states),
        _estimates=Estimates(values, 0 * values, values, values, np.zeros(len(values), dtype=int)),
        _return_stds=return_stds[states],
        _start_states=tuple(starts.tolist()) if len(starts) == 1 else (),
        _exact=True,
    )


def _episode_averages(process: MarkovRewardProcess, horizon: int | None) -> tuple[float, float]:
    """The exact return and length of an episode of at most ``horizon`` steps."""
    zeros, no_links = np.zeros(len(process.start)), np.zeros(0, dtype=int)
    pay = np.column_stack([process.rewards, zeros + 1])
    chain = Chain(process.transitions, process._leak, zeros, process.start, pay, 0 * pay)
    if horizon is None and (chain.stuck() & chain.reached()).any():
        starts = np.flatnonzero(process.start)
        return float(process.start[starts] @ process.values(1)[starts]), math.inf
    if (course := follow(chain, horizon or math.inf, no_links, no_links)) is None:
        return math.nan, math.nan
    episode_return, episode_length = (process.start @ course.values).tolist()
    return episode_return, episode_length
