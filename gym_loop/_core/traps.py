"""Finds traps: sets of states that are looped in often, and never left."""

import numpy as np

from gym_loop._checks import Array
from gym_loop._core.equations import Equations

_OFTEN = 20  # Segments.


def find_traps(equations: Equations, terminated: bool, count: Array) -> Array:
    """The mask of rows in traps. ``terminated``: whether any episode has.

    One such set is just a task that never ends, unless other episodes terminate. ``count`` is the
    number of real segments behind each row.
    """
    source, end, group = equations.source, equations.end, equations.groups
    leaves = (equations.sums.final > 0) | (end < 0) | (group[source] != group[end])
    closed = np.bincount(group[source], leaves) == 0
    closed &= np.bincount(group, count) >= _OFTEN
    traps: Array = closed[group] & (terminated or np.count_nonzero(closed) > 1)
    return traps
