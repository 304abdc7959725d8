"""A policy's return, length and success rate, on an empirical MDP. See docs/method.md."""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy

from gym_loop._base.arrays import strong_components
from gym_loop._base.checks import Array
from gym_loop._base.notes import Note
from gym_loop._intervals.interval import z_score
from gym_loop._intervals.pseudo_counts import widened
from gym_loop._intervals.ranges import RewardRange
from gym_loop._intervals.results import NO_ESTIMATE, Estimate
from gym_loop._intervals.summary import NO_STEPS_NOTE, SMALL_SHARE
from gym_loop._offline.diagnosis import Support, memory_note, support_for
from gym_loop._offline.episode_averages import EPISODE_METRICS, EpisodeAverages
from gym_loop._offline.maximisation_bias import bias_of_chosen_actions, practised_starts
from gym_loop._offline.mdp import UNDECIDED_SUCCESS, Cells, EmpiricalMDP
from gym_loop._offline.noise import Influence, Noise, choice_variances, start_variance
from gym_loop._offline.survival import beyond_episodes_note
from gym_loop._policies.base import OWN_CHOICE, PolicyTable
from gym_loop._solve.equations import MOSTLY_UNKNOWN
from gym_loop._solve.horizon import LONGEST_HORIZON, Chain, EpisodeCourse, follow

_STEPS_IN_A_TRAP = 20
_GIVE_A_HORIZON = (
    "Give the environment one time limit. On kept steps, episode_averages also takes a horizon."
)
_CALL_OF_A_SWEEP = 8000  # What it costs before its first transition, in transitions.


class Total(NamedTuple):
    """A quantity that adds up over an episode: the return, the length or the success.

    Attributes:
        cells: The empirical MDP's, with what each step adds as its reward.
        rewards: The range of that.
        last, last_variance: By row, what is added if time runs out there, and its variance.
    """

    cells: Cells
    rewards: RewardRange
    last: Array
    last_variance: Array


class EpisodeValuation:
    """Finite-horizon evaluation of one policy on an empirical MDP.

    `estimate` gives a metric with its interval. The backward induction behind it is `_followed`,
    which runs once, when it is first needed.

    Args:
        mdp: The empirical MDP of the steps.
        table: The policy.
        horizon: The most steps of an episode; by default the time limit.

    Attributes:
        horizon: None if there is no limit, or if it is not known.
    """

    def __init__(self, mdp: EmpiricalMDP, table: PolicyTable, horizon: int | None = None) -> None:
        self._mdp, self._table, self._was_given = mdp, table, horizon is not None
        self.horizon, self._why_no_limit = horizon, ""
        try:
            self.horizon = horizon or mdp.episode_lengths.time_limit(mdp.origin)
        except LookupError as error:
            self._why_no_limit = str(error)

    def averages(self, confidence: float, fitted: bool = False) -> EpisodeAverages:
        """All three metrics with their notes. A ``fitted`` policy was learnt from these steps."""
        metrics = {name: self.estimate(name, confidence, fitted) for name in EPISODE_METRICS}
        notes = tuple(self.notes())
        if self._hides_success:
            notes += (Note("not_markov", f"{UNDECIDED_SUCCESS} So there is no success rate.", ()),)
        return EpisodeAverages(**metrics, horizon=self.horizon, confidence=confidence, notes=notes)

    def estimate(self, name: str, confidence: float, fitted: bool = False) -> Estimate:
        """One of `EPISODE_METRICS`, with an interval by the delta method.

        The variance is Σ visits²·noise over the pairs, plus that of the starts. The interval is
        widened by the pseudo-count correction, by the unsupported share, and for a ``fitted``
        policy by the maximisation bias.
        """
        if name == "success_rate" and self._hides_success:
            return NO_ESTIMATE
        if (influence := self.influence(name)) is None:
            return NO_ESTIMATE
        mdp, z = self._mdp, z_score(confidence)
        n_starts, at_starts = int(mdp.n_starts.sum()), np.nan_to_num(influence.values[mdp.starts])
        if not influence.span:
            return Estimate(influence.value, math.nan, math.nan, math.nan, n_starts)
        variance = influence.visits**2 @ influence.noise.pooled(mdp) + start_variance(
            mdp, at_starts
        )
        stderr = math.sqrt(variance + influence.other_variance)
        least, greatest = self._possible(name, self.horizon or math.inf)
        # However often an episode goes round a loop, an outcome there can change it only once.
        values = np.append(influence.values, 0)
        room = np.array([[np.nanmax(values) - least], [greatest - np.nanmin(values)]])
        with np.errstate(invalid="ignore"):
            at_most = self._chances_of_coming[mdp.state] * room / z**2
        by_visits = influence.visits * influence.noise.reach(mdp) / (mdp.count + z**2)
        in_one_pair = np.fmin(by_visits, at_most).max(axis=1)
        anywhere = influence.span * influence.visits.sum() / mdp.n_repeats
        of_a_start = influence.span / n_starts if len(mdp.starts) > 1 else 0
        unseen = np.maximum(in_one_pair, max(anywhere, of_a_start))
        noise = np.hypot(stderr, influence.unsupported * self._relative_error_of_unsupported)
        down, up = (
            widened(z, noise, unseen)
            + influence.unsupported
            + (self._maximisation_bias[name] if fitted else 0)
        )
        low = min(max(influence.value - down, least), influence.value)
        high = max(min(influence.value + up, greatest), influence.value)
        return Estimate(influence.value, stderr, float(low), float(high), n_starts)

    @cached_property
    def _chances_of_coming(self) -> Array:
        """By row, an upper bound on the probability that an episode ever comes there.

        It is the probability of entering the row's strongly connected component.
        """
        links, start = self._chain.moves.tocoo(), self._chain.start
        group = strong_components(len(start), links.row, links.col)
        flows = self._course.visits[links.row] * links.data * (group[links.row] != group[links.col])
        entering = np.bincount(np.append(group, group[links.col]), np.append(start, flows))
        return np.asarray(entering[group])

    @cached_property
    def _hides_success(self) -> bool:
        """Whether success may rest on earlier actions, which another policy changes."""
        return not self._mdp.decides_success and self._mdp.action_names != [None, OWN_CHOICE]

    def influence(self, name: str) -> Influence | None:
        """A metric's value, and how the noise of each pair enters it; None if it is withheld."""
        return None if self.why_no_estimates else self._influences.get(name)

    @cached_property
    def why_no_estimates(self) -> Note | None:
        """The note on why the policy has no averages; None if it has them."""
        mdp = self._mdp
        if not mdp.n_steps:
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
        return self._unsupported_note() if self.unsupported >= MOSTLY_UNKNOWN else None

    @property
    def time_limit_is_unknown(self) -> bool:
        return bool(self._why_no_limit)

    @cached_property
    def support(self) -> Support:
        """Whether the diagnosis of the steps leaves this policy its averages."""
        mdp = self._mdp
        rests_on_suspects = bool(mdp.diagnosis.suspects) and (
            not self.can_be_followed or self._course.visits[mdp.non_markov].sum() > SMALL_SHARE
        )
        return support_for(mdp.diagnosis, self._table.has_memory, bool(rests_on_suspects))

    @property
    def can_be_followed(self) -> bool:
        """Whether the policy's episodes have a known end, so that they have averages at all."""
        return not self._why_no_limit and not self._never_ends and self._followed is not None

    @cached_property
    def _never_ends(self) -> bool:
        """Whether there is no time limit, and the policy can get stuck in a loop of states."""
        if self.horizon is not None:
            return False
        mdp = self._mdp
        stuck = (self._chain.stuck() & self._chain.reached())[mdp.state]
        return bool(mdp.count[stuck & (self._probabilities > 0)].sum() >= _STEPS_IN_A_TRAP)

    @property
    def unsupported(self) -> float:
        """The share of episodes that meet something which the steps do not show."""
        if not self._mdp.n_steps or self._followed is None:
            return 1.0
        return min(float(self._followed.leaves_support.sum()), 1)

    @property
    def work(self) -> int:
        """The work done so far: the transitions times the sweeps over them."""
        if (course := vars(self).get("_followed")) is None:
            return 0
        return int(course.sweeps * (self._chain.moves.nnz + len(course.visits) + _CALL_OF_A_SWEEP))

    def notes(self) -> list[Note]:
        if self.why_no_estimates:
            return list(dict.fromkeys([self.why_no_estimates, *self._mdp.origin.notes_at(1)]))
        mdp = self._mdp
        notes = [*mdp.origin.notes_at(1), *self._table.notes, *self.support.notes]
        if self.unsupported >= 0.001:
            notes.append(self._unsupported_note())
        notes += self._extrapolation_notes()
        if not self._influences["episode_return"].span:
            text = "Every reward seen is 0, so the return has no interval. Take more steps."
            notes.append(Note("constant_rewards", text))
        return notes

    def why_plain_means(self) -> tuple[Note, ...]:
        """The findings that speak against the empirical MDP, where plain means take its place."""
        found = self._mdp.diagnosis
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
        longest = self._mdp.episode_lengths.longest
        if not longest or (self.horizon or math.inf) <= longest:
            return []
        within = EpisodeValuation(self._mdp, self._table, longest)
        if within.influence("episode_return") is None:
            return []
        if within._course.at_limit.sum() <= SMALL_SHARE and not self._was_given:
            return []
        whole, part = (x._influences["episode_return"].value for x in (self, within))
        return [beyond_episodes_note("return", whole, part, longest)]

    def _unsupported_note(self) -> Note:
        text = (
            f"{self.unsupported:.1%} of episodes meet an action that was never tried, or go on "
            "from where the steps stop. The intervals of the averages allow for all that could "
            "follow, and from 50% on the averages are NaN. More steps, or more varied ones, "
            "would help."
        )
        return Note("unresolved", text)

    @cached_property
    def _probabilities(self) -> Array:
        return self._mdp.probabilities(self._table)

    @cached_property
    def _totals(self) -> dict[str, Total]:
        """For each metric, what a step adds to it."""
        mdp = self._mdp
        nothing, ones = np.zeros(len(mdp.state_names)), np.ones(len(mdp.cells.size))
        steps = mdp.cells._replace(reward=ones, scatter=0 * ones, least=ones, greatest=ones)
        totals = {
            "episode_return": Total(mdp.cells, mdp.rewards, nothing, nothing),
            "episode_length": Total(steps, RewardRange(1, 1, 1, 1, True), nothing, nothing),
        }
        if mdp.tells_success:
            totals["success_rate"] = _successes(mdp)
        return totals

    @cached_property
    def _chain(self) -> Chain:
        """The Markov chain that the policy makes of the empirical MDP."""
        mdp, taken, totals = self._mdp, self._probabilities, self._totals.values()
        n_rows, pairs = len(mdp.state_names), np.flatnonzero(taken)
        choices = scipy.sparse.csr_matrix(
            (taken[pairs], (mdp.state[pairs], pairs)), shape=(n_rows, len(taken))
        )
        means = np.column_stack([mdp.total(x.cells.reward) / mdp.count for x in totals])
        return Chain(
            moves=choices @ mdp.onward,
            ending=choices @ mdp.ending,
            leaves_support=(1 - mdp.by_row(taken)).round(12).clip(0),
            start=np.bincount(mdp.starts, mdp.n_starts / mdp.n_starts.sum(), n_rows),
            pay=choices @ means,
            last=np.column_stack([total.last for total in totals]),
        )

    @cached_property
    def _followed(self) -> EpisodeCourse | None:
        """The backward induction over the horizon; None if episodes may be too long to follow."""
        cells = self._mdp.cells
        return follow(self._chain, self.horizon or math.inf, cells.state, cells.next_state.clip(0))

    @property
    def _course(self) -> EpisodeCourse:
        assert self._followed is not None
        return self._followed

    @cached_property
    def _influences(self) -> dict[str, Influence]:
        return {name: self._influence(name, column) for column, name in enumerate(self._totals)}

    def _influence(self, name: str, column: int) -> Influence:
        """The `Influence` of the metric ``name``, which is in this ``column`` of the values."""
        mdp, course, taken = self._mdp, self._course, self._probabilities
        total, values, ahead = self._totals[name], course.values[:, column], course.ahead[:, column]
        noise = Noise.of(mdp, total.cells, ahead)
        choices = choice_variances(mdp, self._table, taken, noise.mean)
        other_variance = course.visits**2 @ choices + course.at_limit**2 @ total.last_variance

        value, rewards = float(self._chain.start @ values), list(total.rewards[:2])
        reached = [value, *ahead[total.cells.known & (course.visits > 0)[total.cells.state]]]
        if total.rewards.terminates:
            rewards, reached = [*rewards, 0], [*reached, 0]
        span = float(max(np.ptp(rewards), np.ptp(reached)))
        if np.ptp(rewards) == 0:  # Then only an unseen termination could change it.
            span = abs(value)

        times = np.flatnonzero(course.leaves_support)
        possible = np.reshape([self._possible(name, x) for x in course.steps_left[times]], (-1, 2))
        sides = (possible - course.stand_ins[times, column, None]) * [-1, 1]
        return Influence(
            value,
            np.where(self._chain.leaves_support < 1, values, np.nan),
            course.visits[mdp.state] * taken,
            total.cells,
            noise,
            float(other_variance),
            span,
            unsupported=course.leaves_support[times]
            @ np.where(np.isinf(sides), span, sides).clip(0),
        )

    @cached_property
    def _relative_error_of_unsupported(self) -> float:
        """The relative standard error of the unsupported share, from the counts that lead to it."""
        mdp, leaves_support = self._mdp, self._chain.leaves_support
        visits = np.append(self._influences["episode_return"].visits, 1)
        shares = np.append(mdp.onward @ leaves_support, self._chain.start @ leaves_support)
        counts = np.append(mdp.count, mdp.n_starts.sum())
        total = visits @ shares
        return float(np.sqrt(visits**2 @ (shares / counts)) / total) if total else 0.0

    def _possible(self, name: str, horizon: float) -> tuple[float, float]:
        return self._totals[name].rewards.or_ending().returns(1, horizon)

    @cached_property
    def _maximisation_bias(self) -> dict[str, Array]:
        """For each metric, how much further down and up a fitted policy's interval reaches.

        Actions were chosen for their return. Another metric shares in a pair's bias by the slope of
        its noise on the return's.
        """
        mdp, of_return = self._mdp, self._influences["episode_return"]
        visits, returns = of_return.visits, of_return.noise
        maximisation_bias = visits * bias_of_chosen_actions(
            mdp, visits > 0, returns.mean, returns.pooled(mdp)
        )
        squares = returns.of_mean * mdp.count * (mdp.count - 1)
        found = {}
        for name, influence in self._influences.items():
            # The sums do not show how the two vary together within a cell: at worst, in step.
            within = np.sqrt(influence.cells.scatter * mdp.cells.scatter) / mdp.cells.size
            products = mdp.total(influence.noise.td_errors * returns.td_errors + within)
            slopes = np.divide(
                products, squares, out=np.zeros(len(maximisation_bias)), where=squares > 0
            )
            shift = (
                maximisation_bias.sum() if name == "episode_return" else maximisation_bias @ slopes
            )
            least, greatest = self._possible(name, self.horizon or math.inf)
            down, up = practised_starts(mdp, self._probabilities, influence.values, least), 0.0
            if name == "episode_length":  # Practice may make episodes longer, or shorter.
                up = practised_starts(mdp, self._probabilities, -influence.values, -greatest)
            found[name] = np.array([down + max(shift, 0), up + max(-shift, 0)])
        return found


def _successes(mdp: EmpiricalMDP) -> Total:
    """The success as a `Total`.

    It is paid on termination; or, when time runs out, at the mean success of the truncations in
    that state.
    """
    cells, ends, n_rows = mdp.cells, mdp.ends, len(mdp.state_names)
    paid = {}
    for name in ("reward", "scatter", "least", "greatest"):
        paid[name] = np.zeros(len(cells.size))
        paid[name][cells.terminated] = getattr(ends, name)[ends.terminated]
    seen = RewardRange(min(ends.least.min(), 0), max(ends.greatest.max(), 1), 0, 0, True)

    truncations = Cells(*[column[~ends.terminated] for column in ends])
    counts = np.bincount(truncations.next_state, truncations.size, n_rows)
    overall = truncations.size @ truncations.reward / max(counts.sum(), 1)
    sums = np.bincount(truncations.next_state, truncations.size * truncations.reward, n_rows)
    last = np.where(counts > 0, sums / counts.clip(1), overall)
    # Each state is given one more truncation, which varies as all do together.
    spread = np.sum(
        truncations.scatter + truncations.size * (truncations.reward - overall) ** 2
    ) / max(counts.sum(), 1)
    squares = (
        truncations.scatter
        + truncations.size * (truncations.reward - last[truncations.next_state]) ** 2
    )
    variance = (np.bincount(truncations.next_state, squares, n_rows) + spread) / counts.clip(1) ** 2
    return Total(cells._replace(**paid), seen, last, variance)
