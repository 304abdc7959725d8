"""What a reader of some estimates must know: each note names a cause, and what to do."""

import numpy as np

from gym_loop._checks import Array
from gym_loop._core.equations import Equations
from gym_loop._core.history import FEW_EPISODES
from gym_loop._core.intervals import normal_half_width
from gym_loop._core.names import Names
from gym_loop._core.segments import SegmentKernel
from gym_loop._core.states import CUTS, START, UNTRACKED, State
from gym_loop._core.sums import Sums
from gym_loop._text import plural, some

SMALL_SHARE = 0.05
_FEW_SEGMENTS = 50
_FEW_HORIZONS = 5
_BEYOND_CHANCE = 4.0  # Standard errors.


def short_run(n_steps: int, gamma: float, terminated: bool) -> list[str]:
    if terminated or not 0 < n_steps * (1 - gamma) < _FEW_HORIZONS:
        return []
    horizon = 1 / (1 - gamma)
    return [
        f"The data has {plural(n_steps, 'step')} and no termination, but gamma looks about "
        f"{horizon:,.0f} steps ahead, so the intervals may be too narrow. Use at least "
        f"{_FEW_HORIZONS * horizon:,.0f} steps, or a lower gamma."
    ]


def on_traps(kernel: SegmentKernel, equations: Equations, traps: Array, name: Names) -> list[str]:
    if not traps.any():
        return []
    sums, rows = Sums.of([*kernel.tables, kernel.open_segments()]), equations.rows[traps]
    cuts = sums.select(sums.row == CUTS)
    stuck = cuts.size[np.isin(cuts.end, rows)].sum()
    terminated = kernel.history.n_terminated if kernel.horizon == 0 else 0
    n_episodes = max(equations.count_of(START), cuts.size.sum() + terminated, 1)
    often = rows[np.argsort(-equations.count[traps], kind="stable")].tolist()
    states = some([kernel.index.states[row] for row in often], name)
    return [
        f"{100 * stuck / n_episodes:.3g}% of episodes end stuck in a trap, a loop of states that "
        f"the data never shows a way out of: {states}. Look at what the policy does there."
        + " At gamma 1, what rests on a trap has no value: lower gamma, or declare return_range."
        * (kernel.gamma == 1)
    ]


def on_states(
    kernel: SegmentKernel, equations: Equations, shown: Array, starts: Array, span: float
) -> list[str]:
    """``shown`` and ``starts`` are positions in the equations."""
    notes = []
    if kernel.schedule.smoothing:
        notes.append(
            "Smoothing adds made-up steps with reward 0. The intervals do not show their bias."
        )
    visited = shown[np.append(equations.count, 0)[shown] > 0]
    if unvisited := len(shown) - len(visited):
        notes.append(f"No visit, so no value: {plural(unvisited, 'state')} of those asked for.")
    if endless := np.count_nonzero(~equations.valued[visited]):
        notes.append(
            f"No value for {plural(int(endless), 'state')}: gamma is 1, and the data shows no "
            "way from there to a termination."
        )
    if guessed := np.count_nonzero((equations.valued & ~equations.known)[visited]):
        notes.append(
            f"No value for {plural(int(guessed), 'state')}: too much of it would rest on "
            "states that the data stops at and never leaves."
        )
    if not span and equations.known.any():
        notes.append(
            "The rewards seen do not vary, so the data says nothing about its own noise and "
            "there are no intervals. Run longer, or declare return_range."
        )
    if kernel.chosen and (equations.count[np.append(visited, starts)] < _FEW_SEGMENTS).any():
        notes.append(
            f"Only some states are tracked, and a figure rests on under {_FEW_SEGMENTS} "
            "segments: its interval may be too narrow."
        )
    return notes


def on_start(
    kernel: SegmentKernel, equations: Equations, starts: Array, states: tuple[State, ...]
) -> list[str]:
    if not len(starts):
        return ["There is no start value: the data gives none for where episodes began."]
    notes = []
    if len(states) > 1:
        notes.append(
            f"The start value is the mean value of the {plural(len(starts), 'start state')} "
            "seen. Its interval does not allow for other places where an episode may begin."
        )
    if kernel.history.aliased:
        carried = equations.total(equations.carried * equations.cut)
        if (share := np.mean(carried[starts] / equations.diagonal[starts])) > SMALL_SHARE:
            notes.append(
                f"{min(share, 1):.0%} of the start value rests on cuts, at states made by "
                "state_fn. Unless those are true Markov states, it is biased, and its interval "
                "does not show that."
                + " The model cuts at every step: try estimator='loop'."
                * (not kernel.loops)
            )
    return notes


def on_episodes(
    kernel: SegmentKernel,
    equations: Equations,
    states: tuple[State, ...],
    span: float,
    stderr: Array,
    leverage: Array,
) -> list[str]:
    """One start state and the start row estimate one number, if our assumptions hold."""
    if len(states) != 1 or not span or equations.count_of(START) < FEW_EPISODES:
        return []
    both = equations.positions(np.array([START, kernel.rows.get(states[0], UNTRACKED)]))
    half = normal_half_width(_BEYOND_CHANCE, stderr[both], span * leverage[both])
    slack = (half + equations.unresolved[both] * span).sum()
    if both.min() < 0 or not equations.known[both].all() or np.ptp(equations.values[both]) <= slack:
        return []
    return [
        f"Whole episodes give a start value of {equations.values[both[0]]:.4g}, which differs from "
        "the start state's by more than chance. The state may not be Markov, or the policy may "
        "have changed: trust the start value, not the table."
    ]
