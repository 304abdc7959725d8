"""Holds what a learner believes against measured values."""

import math
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from gym_loop._base.checks import as_number
from gym_loop._base.extras import is_from_sb3
from gym_loop._base.notes import Note
from gym_loop._base.text import Page, Printable, format_number, plural
from gym_loop._critic.critics import Critic, FunctionCritic, Unreadable, stacked
from gym_loop._intervals.plain import fields_as_json
from gym_loop._intervals.results import Estimate, StateValues
from gym_loop._intervals.summary import SMALL_SHARE
from gym_loop._offline.action_values import ActionValues
from gym_loop._policies.base import observation_of
from gym_loop._solve.equations import MOSTLY_UNKNOWN
from gym_loop._steps.packed import unpack
from gym_loop._steps.states import State, short_name, to_state

_ROWS_SHOWN = 10
_STATES_PER_CALL = 1024


@dataclass(frozen=True, eq=False, repr=False)
class CriticCheck(Printable):
    """A critic beside measured values, in reward units. It prints the worst first.

    Where Q-values are held against action values, the keys are pairs of state and action.

    Attributes:
        values: The critic's value of each state that has an estimate.
        errors: Critic minus estimate, by state.
        bias: The mean error, weighted by visits.
        rmse: The root of the mean squared error, likewise, less the estimates' own variance. It is
            never below the size of the bias.
        worst: The state where the critic lies furthest outside the interval; None without data.
        notes: What a reader must know; empty when all is well.
    """

    _rows: tuple[tuple[Any, str, Estimate], ...]
    _title: str
    values: Mapping[Any, float] = field(repr=False)
    errors: Mapping[Any, float]
    bias: float
    rmse: float
    worst: Any
    notes: tuple[Note, ...]

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON data, with None for NaN and lists for tuples."""
        errors = [{"key": x, "critic": self.values[x], "error": y} for x, y in self.errors.items()]
        return fields_as_json(self, errors=errors)

    def _page(self) -> Page:
        resolution = max(map(abs, self.errors.values()), default=0) / 10
        table = [[self._title, "critic", "measured", "error"]]
        for key, name, measured in self._rows:
            critic, error = (format_number(x[key], resolution) for x in (self.values, self.errors))
            table.append([name, critic, str(measured), error])
        return Page([f"Critic bias {self.bias:.3g}, RMSE {self.rmse:.3g}"], table, [], self.notes)


def check_critic(
    model: Any,
    result: StateValues | ActionValues,
    *,
    deterministic: bool = True,
    norm_reward: bool | None = None,
) -> CriticCheck:
    """Compare a critic with measured values, state by state.

    A PPO, A2C or TRPO critic describes the stochastic policy, so measure that one.

    Args:
        model: An SB3 model with a feed-forward value function or Q-network. Or a table: an array of
            values (S,) or Q-values (S, A), with more axes for tuples; or a dict from a state to its
            value or its Q-values, or from ``(state, action)`` to a Q-value. Or a function from a
            batch of observations to their values or their rows of Q-values.
        result: From `evaluate`, `exact_values` or a callback, at the critic's gamma. With the
            result of `evaluate_actions`, Q-values are compared action by action.
        deterministic: For a Q-network: whether ``result`` is of the greedy policy, or else of the
            ε-greedy one.
        norm_reward: Whether ``VecNormalize`` scaled the rewards that the SB3 model learnt from. It
            is needed only if that flag is off now, and may have been on in training.
    """
    values = result.values if isinstance(result, ActionValues) else result
    if not isinstance(values, StateValues):
        raise TypeError(f"result must be what evaluate returns, got {reprlib.repr(result)}")
    critic = _critic_of(model, values, norm_reward)
    beliefs = _beliefs(model, critic, values)
    epsilon = 0.0 if deterministic else getattr(model, "exploration_rate", 0.0)
    check = compared(beliefs, result, epsilon)
    if critic:
        rows = [(check.values[key], x.value, x.count) for key, _, x in check._rows]
        critic.check_units(*np.reshape(rows, (-1, 3)).T)
    if isinstance(result, ActionValues) or epsilon:
        return check
    return replace(check, notes=(*check.notes, *_greedy_notes(beliefs, values)))


def check_if_possible(model: Any, result: StateValues, epsilon: float) -> CriticCheck | None:
    """`check_critic` of an SB3 model that explores with ``epsilon``; None if that refuses."""
    try:
        return compared(_beliefs(model, _critic_of(model, result, None), result), result, epsilon)
    except Unreadable:
        return None


def _critic_of(model: Any, result: StateValues, norm_reward: bool | None) -> Critic | None:
    """The `Critic` of a model or a function; None for a table."""
    if not result._has_states:
        raise Unreadable(
            "the result has no per-state values. Use evaluate_critic, which takes any observations"
        )
    if not (is_from_sb3(model) or callable(model)):
        return None
    if result._aliased:
        raise Unreadable(
            "the states come from a state_fn, and the critic takes observations. Use "
            "evaluate_critic, or a dict by state"
        )
    if not is_from_sb3(model):
        return FunctionCritic(model)
    from gym_loop._critic.sb3 import critic_of_states

    return critic_of_states(model, result.gamma, result._facts.rewards_are_scaled, norm_reward)


def _beliefs(model: Any, critic: Critic | None, result: StateValues) -> dict[State, Any]:
    """What the critic says of each state: a value, or a dict of Q-values."""
    if critic is None:
        return _entries(model, result)
    if is_from_sb3(model):
        space = model.observation_space
    else:
        run = getattr(result, "trajectory", None)
        space = None if run is None else run._steps.origin.observation_space
    beliefs: dict[State, Any] = {}
    for first in range(0, len(result), _STATES_PER_CALL):
        states = result._states[first : first + _STATES_PER_CALL]
        batch = stacked([observation_of(space, state) for state in states])
        for state, answer in zip(states, critic.answers(batch, len(states)).tolist(), strict=True):
            beliefs[state] = dict(enumerate(answer)) if isinstance(answer, list) else answer
    return beliefs


def _greedy_notes(beliefs: dict[State, Any], result: StateValues) -> list[Note]:
    """A note, if Q-values stand for their greatest and the run may have taken other actions."""
    tables = {state: q for state, q in beliefs.items() if isinstance(q, dict) and q}
    if not tables or result._exact:
        return []
    run, cause = getattr(result, "trajectory", None), "If the run explored, the"
    if run is not None and len(run._steps) and run._steps.action.all():
        steps, n_other = run._steps, 0
        pairs, counts = np.unique([steps.state, steps.action], axis=1, return_counts=True)
        for (state, action), count in zip(pairs.T.tolist(), counts.tolist(), strict=True):
            if q := tables.get(steps.state_names[state]):
                n_other += count * (q.get(steps.action_names[action], -math.inf) < max(q.values()))
        if not n_other:
            return []
        cause = f"{100 * n_other / len(steps):.2g}% of the run's actions were not greedy, so the"
    text = (
        f"Each state's greatest Q-value describes the greedy policy. {cause} gap between the two "
        "policies is part of the errors. To leave it out, measure the greedy policy."
    )
    return [Note("other_policy", text)]


def _entries(table: Any, result: StateValues) -> dict[State, Any]:
    """A user's table as a dict from each state to a value, or to a dict of Q-values."""
    if isinstance(table, Mapping):
        entries: Any = table.items()
    elif np.ndim(table):
        first = next(iter(result), 0)  # A tuple indexes as many axes as it has parts.
        array, n = np.asarray(table), len(first) if isinstance(first, tuple) else 1
        places = np.ndindex(array.shape[:n]) if isinstance(first, tuple) else range(len(array))
        entries = ((place, array[place]) for place in places)
    else:
        raise TypeError(
            "model must be an SB3 model, an array or a dict, or a function of a batch of "
            f"observations, got {reprlib.repr(table)}"
        )
    beliefs: dict[State, Any] = {to_state(key): entry for key, entry in entries}
    known = result._positions.keys()
    if not beliefs.keys() & known and all(type(key) is tuple and len(key) == 2 for key in beliefs):
        by_pair: list[Any] = list(beliefs.items())
        beliefs = {}
        for (state, action), q in by_pair:
            beliefs.setdefault(state, {})[action] = q
    if known and not beliefs.keys() & known:
        raise ValueError(
            f"the table has none of the result's states, such as {short_name(next(iter(known)))}"
        )
    for state, entry in beliefs.items():
        name = f"the table's entry for the state {short_name(state)}"
        if isinstance(entry, Mapping) or np.ndim(entry):
            pairs = entry.items() if isinstance(entry, Mapping) else enumerate(entry)
            beliefs[state] = {to_state(action): as_number(name, q) for action, q in pairs}
        else:
            beliefs[state] = as_number(name, entry)
    return beliefs


class _Line(NamedTuple):
    key: Any
    critic: float
    measured: Estimate


def compared(
    beliefs: dict[State, Any], result: StateValues | ActionValues, epsilon: float
) -> CriticCheck:
    """Hold a critic's ``beliefs`` against measured values, weighted by visits.

    Against state values, Q-values are read for a policy that explores with ``epsilon``.
    """
    values, lines = result.values if isinstance(result, ActionValues) else result, []
    has_q = any(isinstance(belief, dict) for belief in beliefs.values())
    by_action = has_q and isinstance(result, ActionValues)
    if by_action:
        for state, action in result:
            belief = beliefs.get(to_state(state), {}).get(to_state(action), math.nan)
            lines.append(_Line((state, action), belief, result[state, action]))
    else:
        for position, state in enumerate(values._states):
            if isinstance(belief := beliefs.get(state, math.nan), dict):
                q = [x for x in belief.values() if math.isfinite(x)] or [math.nan]
                belief = (1 - epsilon) * max(q) + epsilon * sum(q) / len(q)
            lines.append(_Line(unpack(state), belief, values._estimates[position]))
    measured = [line for line in lines if not math.isnan(line.measured.value)]
    n_visits = sum(line.measured.count for line in lines)
    withheld = 1 - sum(line.measured.count for line in measured) / n_visits if n_visits else 0
    lines, notes = [line for line in measured if math.isfinite(line.critic)], []
    if withheld > SMALL_SHARE:
        text = (
            f"{withheld:.0%} of the visits have no measured value, for the reason in the result's "
            "notes. The bias and the RMSE leave them out, and from 50% on are NaN."
        )
        notes.append(Note("critic_incomplete", text))
    if n_missing := len(measured) - len(lines):
        text = f"The critic has no finite value for {plural(n_missing, 'measured value')}."
        notes.append(Note("critic_incomplete", text))

    # A Monte Carlo value from one episode has an infinite error, which cannot be taken out.
    columns = [(belief - e.value, e.stderr, e.half_width, e.count) for _, belief, e in lines]
    errors, stderr, half, count = np.nan_to_num(np.reshape(columns, (-1, 4))).T
    stderr[[math.isinf(line.measured.stderr) for line in lines]] = 0
    bias = rmse = math.nan
    if lines and withheld < MOSTLY_UNKNOWN:
        weights = count if count.any() else None  # Exact values come with no visits.
        bias = float(np.average(errors, weights=weights))
        rmse = math.sqrt(max(np.average(errors**2 - stderr**2, weights=weights), bias**2))
    worst = [lines[i] for i in np.argsort(half - np.abs(errors), kind="stable")[:_ROWS_SHOWN]]

    def name(key: Any) -> str:
        return f"{values._names(key[0])}, {short_name(key[1])}" if by_action else values._names(key)

    return CriticCheck(
        tuple((line.key, name(line.key), line.measured) for line in worst),
        "state, action" if by_action else "state",
        {line.key: line.critic for line in lines},
        {line.key: line.critic - line.measured.value for line in lines},
        bias,
        rmse,
        worst[0].key if worst else None,
        tuple(notes),
    )
