"""Undiscounted totals over an episode of at most H steps. See docs/method.md.

    V_H = last,  V_t = pay + P·V_{t+1}        d_0 = start,  d_{t+1} = Pᵀ·d_t

Several totals, such as the return and the length, are worked out at once, one in each column.
"""

import math
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from gym_loop._base.arrays import can_reach
from gym_loop._base.checks import Array
from gym_loop._solve.solver import Solver

LONGEST_HORIZON = 100_000  # For episodes that may last that long.
_ALWAYS_SWEPT = 2000
_BLOCKS = 64
_DIED_OUT = 1e-15
# If no state's mean time to the end is over L, then k·e·L steps are outlasted once in eᵏ at most.
_FAR_PAST = 30 * math.e


class Chain(NamedTuple):
    """A Markov chain of which parts may be unknown.

    Attributes:
        moves: P, in SciPy's CSR format.
        ending: Each state's probability of terminating.
        leaves_support: Its probability of a step that nothing is known of. With these two, a row
            sums to 1.
        pay: By state and total, what a step brings on average; nothing if it is unsupported.
        last: What it brings to be there when time runs out.
    """

    moves: Any
    ending: Array
    leaves_support: Array
    start: Array
    pay: Array
    last: Array

    def stuck(self) -> Array:
        """The mask of states from which no episode is known to end, or to leave the support."""
        links = self.moves.tocoo()
        return ~can_reach((self.ending > 0) | (self.leaves_support > 0), links.row, links.col)

    def reached(self) -> Array:
        """The mask of states that an episode can come to."""
        links = self.moves.tocoo()
        return can_reach(self.start > 0, links.col, links.row)


class EpisodeCourse(NamedTuple):
    """How the episodes of a chain go, step by step.

    An episode that leaves the support of the data is taken to go on like the others at that time.

    Attributes:
        values: V_0, by state and total.
        visits: W = Σₜ dₜ.
        ahead: For each link from s to y that was asked for, Σₜ dₜ(s)·V_{t+1}(y) / W(s); else 0.
        at_limit: d_H.
        alive: By time, the probability of being under way; empty if the horizon plays no part.
        leaves_support, stand_ins, steps_left: By time, the probability of leaving the support then,
            what is taken to follow, and the most steps that could.
        sweeps: The passes over the chain that all this took.
    """

    values: Array
    visits: Array
    ahead: Array
    at_limit: Array
    alive: Array
    leaves_support: Array
    stand_ins: Array
    steps_left: Array
    sweeps: int


def follow(chain: Chain, horizon: float, sources: Array, targets: Array) -> EpisodeCourse | None:
    """Evaluate a chain over at most ``horizon`` steps, by backward induction or by one solve.

    It returns None if episodes may last over `LONGEST_HORIZON`. With no horizon, episodes that are
    stuck count as unsupported.
    """
    if horizon > _ALWAYS_SWEPT:
        course, longest = _to_the_end(chain, horizon, sources, targets)
        if horizon >= _FAR_PAST * longest:
            return course
    return _by_sweeps(chain, int(horizon), sources, targets) if horizon <= LONGEST_HORIZON else None


def _to_the_end(
    chain: Chain, horizon: float, sources: Array, targets: Array
) -> tuple[EpisodeCourse, float]:
    """Evaluate a chain by one stationary solve. Also returns the greatest mean time to the end."""
    stuck, reached, links = chain.stuck(), chain.reached(), chain.moves.tocoo()
    free = ~stuck[links.row]
    solver = Solver(len(stuck), links.row[free], links.col[free], links.data[free])
    leaves_support, pay = np.where(stuck, 1, chain.leaves_support), chain.pay * ~stuck[:, None]
    visits = solver.solve(chain.start, transposed=True).clip(0) * reached
    known = np.column_stack([solver.solve(column) for column in pay.T])
    will_leave = solver.solve(leaves_support).clip(0, 1)
    stand_in = visits @ known / max(visits @ (1 - will_leave), _DIED_OUT)
    values = known + np.outer(will_leave, stand_in)
    course = EpisodeCourse(
        values,
        visits,
        ahead=values[targets] * reached[sources, None],
        at_limit=np.zeros(len(stuck)),
        alive=np.zeros(0),
        leaves_support=np.array([visits @ leaves_support]),
        stand_ins=stand_in[None],
        steps_left=np.array([horizon]),
        sweeps=_BLOCKS,
    )
    if (stuck & reached).any():
        return course, math.inf
    return course, float(solver.solve(np.ones(len(stuck)))[reached].max())


def _by_sweeps(chain: Chain, horizon: int, sources: Array, targets: Array) -> EpisodeCourse:
    """Evaluate a chain by a forward sweep for dₜ, and a backward sweep for V_t.

    Time goes in blocks, short ones first, so that neither all dₜ nor all V_t are ever held.
    """
    numbers = np.arange(_BLOCKS + 1)
    edges = np.maximum(numbers, horizon * numbers**2 // _BLOCKS**2).clip(max=horizon)
    blocks = list(pairwise(np.unique(edges).tolist()))
    forward = chain.moves.T.tocsr()

    def shares_from(share: Array, n_steps: int) -> Array:
        shares = np.empty((n_steps + 1, len(share)))
        shares[0] = share
        for t in range(n_steps):
            shares[t + 1] = forward @ shares[t]
        return shares

    per_state = np.column_stack(
        [np.ones(len(chain.leaves_support)), chain.leaves_support, chain.ending, chain.pay]
    )
    per_time = np.zeros((horizon, per_state.shape[1]))
    share, firsts, sweeps = chain.start, {}, horizon
    for first, end in blocks:
        if share.sum() > _DIED_OUT:
            shares = shares_from(share, end - first)
            per_time[first:end] = shares[:-1] @ per_state
            firsts[first], share = share, shares[-1].copy()
            sweeps += 2 * (end - first)
    alive, leaves_support, ending = per_time.T[:3]
    at_the_end = share @ chain.last / max(share.sum(), _DIED_OUT)
    stand_ins = _like_the_others(alive - leaves_support, ending, per_time[:, 3:], at_the_end)

    values, visits = chain.last, np.zeros(len(share))
    ahead, may_leave = (
        np.zeros((len(sources), values.shape[1])),
        np.flatnonzero(chain.leaves_support),
    )
    for first, end in reversed(blocks):
        later = np.empty((end - first, *values.shape))
        for t in reversed(range(first, end)):
            later[t - first] = values
            values = chain.pay + chain.moves @ values
            values[may_leave] += chain.leaves_support[may_leave, None] * stand_ins[t]
        if first in firsts:
            # Within a block, a state has the value of the times at which episodes arrive there.
            shares = shares_from(firsts[first], end - first)
            arrivals, here = shares[1:] + _DIED_OUT**2, shares[:-1].sum(axis=0)
            on_arrival = np.einsum("ts,tsk->sk", arrivals / arrivals.sum(axis=0), later)
            ahead += here[sources, None] * on_arrival.take(targets, axis=0)
            visits += here
    ahead /= np.where(visits > 0, visits, 1)[sources, None]
    steps_left = horizon - np.arange(horizon)
    return EpisodeCourse(
        values, visits, ahead, share, alive, leaves_support, stand_ins, steps_left, sweeps
    )


def _like_the_others(known: Array, ending: Array, pay: Array, at_the_end: Array) -> Array:
    """By time, the mean total still to come of the episodes whose next step is ``known``.

    Where there are none, the latest that there were say what a step brings.
    """
    latest = np.maximum.accumulate(np.arange(len(known)) * (known > _DIED_OUT))
    known = known[latest].clip(_DIED_OUT)
    totals, going_on, to_come = pay[latest] / known[:, None], 1 - ending[latest] / known, at_the_end
    for t in reversed(range(len(totals))):
        totals[t] = to_come = totals[t] + going_on[t] * to_come
    return totals
