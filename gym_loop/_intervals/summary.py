"""Turns solved `Equations` into estimates, intervals and notes, whoever set them up."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gym_loop._base.checks import Array
from gym_loop._base.notes import START_VALUE, Note
from gym_loop._base.text import plural
from gym_loop._intervals.interval import Interval
from gym_loop._intervals.pseudo_counts import PseudoCountCorrection
from gym_loop._intervals.ranges import RewardRange
from gym_loop._intervals.results import Estimates
from gym_loop._solve.equations import Equations, Errors
from gym_loop._steps.states import START, StateNames, is_pseudo_state, sort_order

NO_STEPS_NOTE = Note("no_steps", "No steps have been seen, so there are no estimates yet.")
SMALL_SHARE = 0.05
_FEW_HORIZONS = 5


class Summary:
    """Turns solved equations into estimates and notes. Its arrays go by position in the equations.

    Args:
        equations: The equations of an estimator's segments, or of a policy on an empirical MDP.
        state_names: The state of each row.
        rewards: The range of the steps' rewards.
        n_steps: The steps that the equations rest on.
        gamma: The discount factor.
        interval: The kind of interval that is wanted.
        count: The real samples behind each row, if the equations' own count is not that.
        sparse: Whether so few states are tracked, and so seldom, that they show no extreme value.

    Attributes:
        traps: The mask of rows in closed recurrent classes.
        endless: The mask of rows whose episodes may never end, and so have no value at gamma 1.
        known: The mask of rows that have a value.
        correction: The pseudo-count correction, for outcomes that have not been seen.
    """

    def __init__(
        self,
        equations: Equations,
        state_names: list[Any],
        rewards: RewardRange,
        n_steps: int,
        gamma: float,
        interval: Interval,
        count: Array | None = None,
        sparse: bool = False,
    ) -> None:
        self._sparse = sparse
        self.equations, self.interval, self._state_names = equations, interval, state_names
        self._rewards, self._n_steps, self._gamma = rewards, n_steps, gamma
        self.traps = equations.traps(
            rewards.terminates, equations.count if count is None else count
        )
        self.endless = np.zeros_like(self.traps)
        if gamma == 1 and not interval.return_range:
            self.endless = equations.leading_to(self.traps)
        self.known = equations.known & ~self.endless
        self.correction = self.correction_for(equations.values[self.known])

    def correction_for(self, values: Array) -> PseudoCountCorrection:
        """The pseudo-count correction for these values, at the full range if the run is short."""
        correction = PseudoCountCorrection.of(values, self._rewards, self._gamma, self.interval)
        if not (self.is_short or self._sparse) or not correction.span:
            return correction
        # The values seen say little of the extreme ones, which may be any that the rewards allow.
        least, greatest = correction.possible
        if np.isinf(greatest - least):
            return correction._replace(saturates=False)
        span = max(correction.span, greatest - least)
        return correction._replace(saturates=False, usual=correction.possible, span=span)

    def estimates(self, errors: Errors, bounds: tuple[Array, Array]) -> Estimates:
        """Each row's value and interval."""
        equations = self.equations
        return self.tabulate(equations.values, errors.stderr, bounds, equations.count, self.known)

    def tabulate(
        self, values: Array, stderr: Array, bounds: tuple[Array, Array], count: Array, known: Array
    ) -> Estimates:
        """Estimates with NaN where a value is not ``known``, and no intervals if nothing has
        varied.
        """
        has_interval = known & (self.correction.span > 0)
        stderr, low, high = (np.where(has_interval, x, np.nan) for x in (stderr, *bounds))
        values = np.where(known, values, np.nan)
        return Estimates(values, stderr, low, high, count.round().astype(int))

    def shown(self, rows: Array | None = None) -> tuple[tuple[Any, ...], Array]:
        """The states of ``rows`` in order, and their positions; by default all real ones."""
        equations, names = self.equations, self._state_names
        if rows is None:
            rows = equations.rows[(equations.count > 0) & (equations.rows != START)]
            rows = rows[[not is_pseudo_state(names[row]) for row in rows.tolist()]]
        states = [names[row] for row in rows.tolist()]
        order = sort_order(states)
        return tuple([states[i] for i in order]), equations.positions(rows[order])

    def notes(
        self, shown: Array, names: StateNames, stuck_share: Callable[[], float] | None = None
    ) -> list[Note]:
        """The notes on the states at the positions ``shown``.

        ``stuck_share`` gives the share of episodes that end in traps.
        """
        equations, notes = self.equations, []
        visited = shown[np.append(equations.count, 0)[shown] > 0]

        def those(positions: Array) -> str:
            often = positions[np.argsort(-equations.count[positions], kind="stable")]
            return names.some([self._state_names[row] for row in equations.rows[often].tolist()])

        if self.traps.any():
            subject = "The policy can get"
            if stuck_share:
                subject = f"{100 * stuck_share():.3g}% of episodes end"
            text = (
                f"{subject} stuck in a trap, a loop of states that the data shows no way out of: "
                f"{those(np.intersect1d(np.flatnonzero(self.traps), visited))}. That may be a "
                "fault of the policy, which is worth a look."
            )
            if self.endless.any():
                text += " At gamma 1, what rests on a trap has no value: lower gamma."
            notes.append(Note("trap", text))
        if len(endless := self.never_terminating(shown)):
            text = (
                f"No value for {plural(len(endless), 'state')} ({those(endless)}): gamma is 1, and "
                "the data shows no way from there to a termination. Lower gamma, or take more "
                "steps."
            )
            notes.append(Note("no_termination", text))
            visited = np.setdiff1d(visited, endless)
        if len(unsupported := visited[~equations.known[visited]]):
            text = (
                f"No value for {plural(len(unsupported), 'state')} ({those(unsupported)}): too "
                "much of it rests on an action that was never tried, or on what would have come "
                "after the steps stop. More steps would help."
            )
            notes.append(Note("unresolved", text))
        if not self.correction.span and self.known.any():
            text = (
                "The rewards seen do not vary, so the data says nothing about its own noise, and "
                "there are no intervals. If the task is deterministic, the values are right as "
                "they are. If it is not, take more steps. For state values, evaluate and "
                "estimate also take a return_range that holds every possible discounted return."
            )
            notes.append(Note("constant_rewards", text))
        if self.is_short:
            horizon = 1 / (1 - self._gamma)
            text = (
                f"The data has {plural(self._n_steps, 'step')} and no termination, but gamma looks "
                f"about {horizon:,.0f} steps ahead, so the intervals are wide. Use at "
                f"least {_FEW_HORIZONS * horizon:,.0f} steps, or a lower gamma."
            )
            notes.append(Note("short_run", text))
        return notes

    def never_terminating(self, shown: Array) -> Array:
        """The positions in ``shown`` that have no value at gamma 1, for want of an end."""
        visited = shown[np.append(self.equations.count, 0)[shown] > 0]
        return visited[self.equations.circling()[visited]] if self._gamma == 1 else visited[:0]

    @property
    def is_short(self) -> bool:
        """Whether the data spans only a few effective horizons, 1/(1 − gamma)."""
        n_horizons = self._n_steps * (1 - self._gamma)
        return not self._rewards.terminates and 0 < n_horizons < _FEW_HORIZONS


class Gaps(NamedTuple):
    """The places where a step did not start from the last step's next state."""

    n_gaps: int
    n_episodes: int
    starts_vary: bool

    @property
    def hide_the_starts(self) -> bool:
        """Whether gaps are so many that the row after an episode's end may be the middle of
        another.
        """
        return self.starts_vary and 0 < self.n_episodes < 100 * self.n_gaps

    def note(self) -> Note:
        text = (
            f"The data has {plural(self.n_gaps, 'gap')}, where a step did not start from the last "
            "step's next state. Each was treated as a truncation. If several trajectories take "
            "turns, keep the steps of each apart from the others."
        )
        if self.hide_the_starts:
            unclear = "There is no start value, since it is unclear where episodes begin."
            return Note("gaps", f"{text} {unclear}", (START_VALUE,))
        return Note("gaps", text)


def beyond_note(code: str, share: float, why: str) -> Note:
    """The note on a start value that rests on truncations from which it cannot bootstrap."""
    text = (
        f"{min(share, 1):.0%} of the start value lies past where episodes were truncated, and "
        f"{why}. So its interval spans all that the rewards could add up to there. A mean over "
        "episodes would leave that part out, so the episode return is the number to read only if "
        "a time limit is part of the task."
    )
    return Note(code, text)
