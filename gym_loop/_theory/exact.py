"""Exact values, in the form that estimates have."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gym_loop._base.notes import Note
from gym_loop._base.text import plural, some
from gym_loop._estimators import first_gamma
from gym_loop._intervals.results import Estimate, Estimates, StateValues
from gym_loop._policies import model_gamma
from gym_loop._steps.states import to_state
from gym_loop._theory.process import MarkovRewardProcess


def exact_values(
    policy: Any, env: Any, *, gamma: float | None = None, deterministic: bool = True
) -> StateValues:
    """The true values of a policy, from the table ``P`` of a toy-text environment.

    Args:
        policy: Any policy that `evaluate` takes, if its action probabilities can be known.
        env: An id, an environment, or a function that makes one. Its time limit plays no part.
        gamma: The discount factor; by default the SB3 model's, else 0.99.
        deterministic: Passed to a model's ``predict``.

    Example:
        >>> round(exact_values([1] * 6, "gym_loop/RiverSwim-v0").start.value, 4)
        18.8959
    """
    gamma = first_gamma(gamma, model_gamma(policy))
    process = MarkovRewardProcess.from_env(env, policy, deterministic=deterministic)
    values = process.values(gamma)
    return_stds = process._return_stds(values, gamma)
    starts = np.flatnonzero(process.start)
    start = float(process.start[starts] @ values[starts])

    states: list[Any] = list(range(len(values)))
    if isinstance(policy, Mapping):
        states = sorted(set(states) & set(map(to_state, policy)))
        values = values[states]
    notes = []
    if endless := [states[i] for i in np.flatnonzero(np.isnan(values))]:
        text = (
            f"No value for {plural(len(endless), 'state')} ({some(endless, str)}): gamma is 1, and "
            "from there the rewards may never cease. Lower gamma."
        )
        notes.append(Note("no_termination", text))
    return StateValues(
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
