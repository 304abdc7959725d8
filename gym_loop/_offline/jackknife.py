"""Takes out the bias of values that reach far past the end of a log. See docs/method.md.

Such a value is a ratio with few terminations below the line, and so too large on average.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from gym_loop._base.checks import Array
from gym_loop._intervals.results import StateValues
from gym_loop._steps.states import fingerprint
from gym_loop._steps.steps import Steps

_GROUPS, _LEAST_EPISODES = 10, 100
_PRECISE = 0.05  # The bias goes with the square of the relative error, so below this it is slight.


def debiased(
    values: StateValues, steps: Steps, estimate: Callable[[Steps], StateValues]
) -> StateValues:
    """Quenouille's correction, from ``estimate`` with each tenth of the episodes left out."""
    start, of_states = values.start, values._estimates
    is_rough = start.stderr > _PRECISE * abs(start.value)
    if not (is_rough and steps.censored.any() and steps.starts_fragment.sum() >= _LEAST_EPISODES):
        return values
    group, replicates = _groups(steps), []
    for left_out in range(_GROUPS):
        other = estimate(steps[group != left_out])
        positions = [other._positions.get(state, -1) for state in values._states]
        replicates.append(np.append(other.start.value, other._estimates.take(positions).value))
    whole = np.append(start.value, of_states.value)
    bias = np.nan_to_num((_GROUPS - 1) * (np.mean(replicates, axis=0) - whole))
    low, high = np.append(start.low, of_states.low), np.append(start.high, of_states.high)
    corrected = np.where((low <= whole - bias) & (whole - bias <= high), whole - bias, whole)
    return replace(
        values,
        start=replace(start, value=float(corrected[0])),
        _estimates=replace(of_states, value=corrected[1:]),
    )


def _groups(steps: Steps) -> Array:
    """Each step's group, by its episode's content, so that the order of a log's episodes is no
    matter.
    """
    fragment = np.cumsum(steps.starts_fragment) - 1
    marks = np.array([fingerprint(state) for state in steps.state_names])[steps.state]
    content = np.bincount(
        fragment, (marks + steps.reward + steps.terminated) * np.sqrt(steps.age + 2)
    )
    groups = np.empty(len(content), dtype=int)
    groups[np.argsort(content)] = np.random.default_rng(0).permutation(len(content)) % _GROUPS
    return np.asarray(groups[fragment])
