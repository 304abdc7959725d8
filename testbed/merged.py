"""RiverSwim with its states merged into two halves, which are not Markov."""

import numpy as np

from testbed.envs import RIVER
from testbed.problems import Problem

GAMMA, KINDS = 0.99, ("loop", "model")


def half_of(state):
    return state // 3


def merged_river(limit):
    """The exact start value, and each half's value over the visits that a run makes to it."""
    problem = Problem(RIVER)
    moves, at = problem.process.transitions.toarray(), problem.process.start
    visits = np.zeros(6)
    for _ in range(limit or 10_000):
        visits, at = visits + at, at @ moves
    halves = half_of(np.arange(6))
    values = np.bincount(halves, visits * problem.values) / np.bincount(halves, visits)
    return problem.start_value, dict(enumerate(values))
