"""A policy's return, length and success rate, on a model of steps. See docs/method.md."""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy

from gym_loop._base.arrays import strong_components
from gym_loop._base.checks import Array
from gym_loop._base.notes import Note
from gym_loop._intervals.allowance import widened
from gym_loop._intervals.interval import z_score
from gym_loop._intervals.ranges import RewardRange
from gym_loop._intervals.results import NO_ESTIMATE, Estimate
from gym_loop._intervals.summary import NO_STEPS_NOTE, SMALL_SHARE
from gym_loop._offline.diagnosis import Support, memory_note, support_for
from gym_loop._offline.episode_averages import FIGURES, EpisodeAverages
from gym_loop._offline.model import UNDECIDED_SUCCESS, Cells, Model
from gym_loop._offline.noise import Influence, Noise, choice_variances, start_variance
from gym_loop._offline.optimism import lucky_actions, practised_starts
from gym_loop._offline.survival import beyond_episodes_note
from gym_loop._policies.base import OWN_CHOICE, PolicyTable
from gym_loop._solve.equations import MOSTLY_UNKNOWN
from gym_loop._solve.horizon import LONGEST_HORIZON, Chain, Course, follow

_STEPS_IN_A_TRAP = 20
_GIVE_A_HORIZON = "Give the environment one time limit, or give episode_averages a horizon."
_CALL_OF_A_SWEEP = 8000  # What it costs before its first transition, in transitions.


class Total(NamedTuple):
    """Something that adds up over an episode.

    Attributes:
        cells: The model's, with what each step adds as its reward.
        rewards: The range of that.
        last, last_variance: By row, what is added if time runs out there, and its variance.
    """

    cells: Cells
    rewards: RewardRange
    last: Array
    last_variance: Array


class EpisodeModel:
    """The episodes of one policy. All is worked out when it is first asked for.

    Args:
        model: Of the steps.
        table: The policy.
        horizon: The most steps of an episode; by default the time limit.

    Attributes:
        horizon: None if there is no limit, or if it is not known.
    """

    def __init__(self, model: Model, table: PolicyTable, horizon: int | None = None) -> None:
        self._model, self._table, self._was_given = model, table, horizon is not None
        self.horizon, self._why_no_limit = horizon, ""
        try:
            self.horizon = horizon or model.ages.time_limit(model.origin)
        except LookupError as error:
            self._why_no_limit = str(error)

    def averages(self, confidence: float, fitted: bool = False) -> EpisodeAverages:
        """A ``fitted`` policy was learnt from these steps, which flatter it."""
        figures = {name: self.estimate(name, confidence, fitted) for name in FIGURES}
        notes = tuple(self.notes())
        if self._hides_success:
            notes += (Note("not_markov", f"{UNDECIDED_SUCCESS} So there is no success rate.", ()),)
        return EpisodeAverages(**figures, horizon=self.horizon, confidence=confidence, notes=notes)

    def estimate(self, name: str, confidence: float, fitted: bool = False) -> Estimate:
        """One of `FIGURES`."""
        if name == "success_rate" and self._hides_success:
            return NO_ESTIMATE
        if (own := self.influence(name)) is None:
            return NO_ESTIMATE
        model, z = self._model, z_score(confidence)
        n_starts, at_starts = int(model.n_starts.sum()), np.nan_to_num(own.values[model.starts])
        if not own.span:
            return Estimate(own.value, math.nan, math.nan, math.nan, n_starts)
        variance = own.visits**2 @ own.noise.pooled(model) + start_variance(model, at_starts)
        stderr = math.sqrt(variance + own.other_variance)
        least, greatest = self._possible(name, self.horizon or math.inf)
        # However often an episode goes round a loop, an outcome there can change it only once.
        values = np.append(own.values, 0)
        room = np.array([[np.nanmax(values) - least], [greatest - np.nanmin(values)]])
        with np.errstate(invalid="ignore"):
            at_most = self._chances_of_coming[model.state] * room / z**2
        by_visits = own.visits * own.noise.reach(model) / (model.count + z**2)
        in_one_pair = np.fmin(by_visits, at_most).max(axis=1)
        anywhere = own.span * own.visits.sum() / model.n_repeats
        of_a_start = own.span / n_starts if len(model.starts) > 1 else 0
        unseen = np.maximum(in_one_pair, max(anywhere, of_a_start))
        noise = np.hypot(stderr, own.unresolved * self._relative_error_of_unresolved)
        down, up = widened(z, noise, unseen) + own.unresolved + (self._luck[name] if fitted else 0)
        low = min(max(own.value - down, least), own.value)
        high = max(min(own.value + up, greatest), own.value)
        return Estimate(own.value, stderr, float(low), float(high), n_starts)

    @cached_property
    def _chances_of_coming(self) -> Array:
        """By row, at most: that of entering the states which lead to it and back."""
        links, start = self._chain.moves.tocoo(), self._chain.start
        group = strong_components(len(start), links.row, links.col)
        flows = self._course.visits[links.row] * links.data * (group[links.row] != group[links.col])
        entering = np.bincount(np.append(group, group[links.col]), np.append(start, flows))
        return np.asarray(entering[group])

    @cached_property
    def _hides_success(self) -> bool:
        """Whether it may rest on what was done earlier, which another policy does otherwise."""
        return not self._model.decides_success and self._model.action_names != [None, OWN_CHOICE]

    def influence(self, name: str) -> Influence | None:
        """None if that figure is withheld."""
        return None if self.obstacle else self._influences.get(name)

    @cached_property
    def obstacle(self) -> Note | None:
        """Why there are no figures, if there are none."""
        model = self._model
        if not model.n_steps:
            return NO_STEPS_NOTE
        if self._why_no_limit:
            text = f"The time limit is unknown or varies: {self._why_no_limit}. {_GIVE_A_HORIZON}"
            return Note("time_limit_unknown", text)
        if self._never_ends:
            text = (
                "There is no time limit, and the steps show no end to some of this policy's "
                f"episodes, so those have no return or length. {_GIVE_A_HORIZON}"
            )
            return Note("no_termination", text)
        if self._followed is None:
            text = (
                f"Episodes may last over {LONGEST_HORIZON:,} steps, which is too many to follow. "
                f"The limit is {self.horizon:,}. {_GIVE_A_HORIZON}"
            )
            return Note("no_termination", text)
        if self.support.why_no_start:
            return self.support.why_no_start
        return self._unresolved_note() if self.unresolved >= MOSTLY_UNKNOWN else None

    @property
    def time_limit_is_unknown(self) -> bool:
        return bool(self._why_no_limit)

    @cached_property
    def support(self) -> Support:
        """Whether the diagnosis of the steps leaves this policy its averages."""
        model = self._model
        rests_on_suspects = bool(model.diagnosis.suspects) and (
            not self.can_be_followed or self._course.visits[model.unsound].sum() > SMALL_SHARE
        )
        return support_for(model.diagnosis, self._table.has_memory, bool(rests_on_suspects))

    @property
    def can_be_followed(self) -> bool:
        """Whether the policy's episodes have a known end, so that they have averages at all."""
        return not self._why_no_limit and not self._never_ends and self._followed is not None

    @cached_property
    def _never_ends(self) -> bool:
        """Whether there is no time limit, and the policy can get stuck in a loop of states."""
        if self.horizon is not None:
            return False
        model = self._model
        stuck = (self._chain.stuck() & self._chain.reached())[model.state]
        return bool(model.count[stuck & (self._probabilities > 0)].sum() >= _STEPS_IN_A_TRAP)

    @property
    def unresolved(self) -> float:
        """The share of episodes that meet something which the steps do not show."""
        if not self._model.n_steps or self._followed is None:
            return 1.0
        return min(float(self._followed.lost.sum()), 1)

    @property
    def work(self) -> int:
        """The transitions times the sweeps over them, so far."""
        if (course := vars(self).get("_followed")) is None:
            return 0
        return int(course.sweeps * (self._chain.moves.nnz + len(course.visits) + _CALL_OF_A_SWEEP))

    def notes(self) -> list[Note]:
        if self.obstacle:
            return list(dict.fromkeys([self.obstacle, *self._model.origin.notes_at(1)]))
        model = self._model
        notes = [*model.origin.notes_at(1), *self._table.notes, *self.support.notes]
        if self.unresolved >= 0.001:
            notes.append(self._unresolved_note())
        notes += self._extrapolation_notes()
        if not self._influences["episode_return"].span:
            text = "Every reward seen is 0, so the return has no interval. Take more steps."
            notes.append(Note("constant_rewards", text))
        return notes

    def why_plain_means(self) -> tuple[Note, ...]:
        """The findings that speak against the empirical MDP, where plain means take its place."""
        found = self._model.diagnosis
        notes = [memory_note(())] if self._table.has_memory else []
        for code, finding in (("not_markov", found.hidden_state), ("drift", found.drift)):
            if finding:
                notes.append(Note(code, f"{finding}.", ()))
        if self._why_no_limit:
            text = f"The time limit is unknown or varies: {self._why_no_limit}."
            notes.append(Note("time_limit_unknown", text))
        return tuple(notes)

    def _extrapolation_notes(self) -> list[Note]:
        """A note on how much of the return comes after the longest episode seen."""
        longest = self._model.ages.longest
        if not longest or (self.horizon or math.inf) <= longest:
            return []
        within = EpisodeModel(self._model, self._table, longest)
        if within.influence("episode_return") is None:
            return []
        if within._course.at_limit.sum() <= SMALL_SHARE and not self._was_given:
            return []
        whole, part = (x._influences["episode_return"].value for x in (self, within))
        return [beyond_episodes_note("return", whole, part, longest)]

    def _unresolved_note(self) -> Note:
        text = (
            f"{self.unresolved:.1%} of episodes meet an action that was never tried, or go on from "
            "where the steps stop. The intervals allow for all that could follow, and from 50% on "
            "there are no estimates. More steps, or more varied ones, would help."
        )
        return Note("unresolved", text)

    @cached_property
    def _probabilities(self) -> Array:
        return self._model.probabilities(self._table)

    @cached_property
    def _totals(self) -> dict[str, Total]:
        model = self._model
        nothing, ones = np.zeros(len(model.state_names)), np.ones(len(model.cells.size))
        steps = model.cells._replace(reward=ones, scatter=0 * ones, least=ones, greatest=ones)
        totals = {
            "episode_return": Total(model.cells, model.rewards, nothing, nothing),
            "episode_length": Total(steps, RewardRange(1, 1, 1, 1, True), nothing, nothing),
        }
        if model.tells_success:
            totals["success_rate"] = _successes(model)
        return totals

    @cached_property
    def _chain(self) -> Chain:
        model, taken, totals = self._model, self._probabilities, self._totals.values()
        n_rows, pairs = len(model.state_names), np.flatnonzero(taken)
        choices = scipy.sparse.csr_matrix(
            (taken[pairs], (model.state[pairs], pairs)), shape=(n_rows, len(taken))
        )
        means = np.column_stack([model.total(x.cells.reward) / model.count for x in totals])
        return Chain(
            moves=choices @ model.onward,
            ending=choices @ model.ending,
            lost=(1 - model.by_row(taken)).round(12).clip(0),
            start=np.bincount(model.starts, model.n_starts / model.n_starts.sum(), n_rows),
            pay=choices @ means,
            last=np.column_stack([total.last for total in totals]),
        )

    @cached_property
    def _followed(self) -> Course | None:
        cells = self._model.cells
        return follow(self._chain, self.horizon or math.inf, cells.state, cells.next_state.clip(0))

    @property
    def _course(self) -> Course:
        assert self._followed is not None
        return self._followed

    @cached_property
    def _influences(self) -> dict[str, Influence]:
        return {name: self._influence(name, column) for column, name in enumerate(self._totals)}

    def _influence(self, name: str, column: int) -> Influence:
        model, course, taken = self._model, self._course, self._probabilities
        total, values, ahead = self._totals[name], course.values[:, column], course.ahead[:, column]
        noise = Noise.of(model, total.cells, ahead)
        choices = choice_variances(model, self._table, taken, noise.mean)
        other_variance = course.visits**2 @ choices + course.at_limit**2 @ total.last_variance

        value, rewards = float(self._chain.start @ values), list(total.rewards[:2])
        reached = [value, *ahead[total.cells.known & (course.visits > 0)[total.cells.state]]]
        if total.rewards.terminates:
            rewards, reached = [*rewards, 0], [*reached, 0]
        span = float(max(np.ptp(rewards), np.ptp(reached)))
        if np.ptp(rewards) == 0:  # Then only an unseen termination could change it.
            span = abs(value)

        times = np.flatnonzero(course.lost)
        possible = np.reshape([self._possible(name, x) for x in course.steps_left[times]], (-1, 2))
        sides = (possible - course.stand_ins[times, column, None]) * [-1, 1]
        return Influence(
            value,
            np.where(self._chain.lost < 1, values, np.nan),
            course.visits[model.state] * taken,
            total.cells,
            noise,
            float(other_variance),
            span,
            unresolved=course.lost[times] @ np.where(np.isinf(sides), span, sides).clip(0),
        )

    @cached_property
    def _relative_error_of_unresolved(self) -> float:
        """That share is known from the steps, and the starts, that have led to what is lost."""
        model, lost = self._model, self._chain.lost
        visits = np.append(self._influences["episode_return"].visits, 1)
        shares = np.append(model.onward @ lost, self._chain.start @ lost)
        counts = np.append(model.count, model.n_starts.sum())
        total = visits @ shares
        return float(np.sqrt(visits**2 @ (shares / counts)) / total) if total else 0.0

    def _possible(self, name: str, horizon: float) -> tuple[float, float]:
        return self._totals[name].rewards.or_ending().returns(1, horizon)

    @cached_property
    def _luck(self) -> dict[str, Array]:
        """How much further down and up each interval reaches, if the policy is fitted.

        Actions were chosen for their return. Another figure shares in a pair's luck by the slope of
        its noise on the return's.
        """
        model, of_return = self._model, self._influences["episode_return"]
        visits, returns = of_return.visits, of_return.noise
        luck = visits * lucky_actions(model, visits > 0, returns.mean, returns.pooled(model))
        squares = returns.of_mean * model.count * (model.count - 1)
        found = {}
        for name, own in self._influences.items():
            # The sums do not show how the two vary together within a cell: at worst, in step.
            within = np.sqrt(own.cells.scatter * model.cells.scatter) / model.cells.size
            products = model.total(own.noise.td_errors * returns.td_errors + within)
            slopes = np.divide(products, squares, out=np.zeros(len(luck)), where=squares > 0)
            shift = luck.sum() if name == "episode_return" else luck @ slopes
            least, greatest = self._possible(name, self.horizon or math.inf)
            down, up = practised_starts(model, self._probabilities, own.values, least), 0.0
            if name == "episode_length":  # Practice may make episodes longer, or shorter.
                up = practised_starts(model, self._probabilities, -own.values, -greatest)
            found[name] = np.array([down + max(shift, 0), up + max(-shift, 0)])
        return found


def _successes(model: Model) -> Total:
    """A success is paid on termination, or when time runs out: as at the cuts in that state."""
    cells, ends, n_rows = model.cells, model.ends, len(model.state_names)
    paid = {}
    for name in ("reward", "scatter", "least", "greatest"):
        paid[name] = np.zeros(len(cells.size))
        paid[name][cells.terminated] = getattr(ends, name)[ends.terminated]
    seen = RewardRange(min(ends.least.min(), 0), max(ends.greatest.max(), 1), 0, 0, True)

    cuts = Cells(*[column[~ends.terminated] for column in ends])
    counts = np.bincount(cuts.next_state, cuts.size, n_rows)
    overall = cuts.size @ cuts.reward / max(counts.sum(), 1)
    sums = np.bincount(cuts.next_state, cuts.size * cuts.reward, n_rows)
    last = np.where(counts > 0, sums / counts.clip(1), overall)
    # Each state is given one more cut, which varies as all do together.
    spread = np.sum(cuts.scatter + cuts.size * (cuts.reward - overall) ** 2) / max(counts.sum(), 1)
    squares = cuts.scatter + cuts.size * (cuts.reward - last[cuts.next_state]) ** 2
    variance = (np.bincount(cuts.next_state, squares, n_rows) + spread) / counts.clip(1) ** 2
    return Total(cells._replace(**paid), seen, last, variance)
