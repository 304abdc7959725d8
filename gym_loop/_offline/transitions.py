"""Counts and reward moments of all the transitions of a learner. See docs/method.md.

The policy changes during training, but the environment does not. So all steps value the policy of
the moment, with no window and no lag.
"""

from dataclasses import replace

import numpy as np

from gym_loop._base.checks import Array
from gym_loop._intervals.summary import Gaps
from gym_loop._intervals.tails import heavy_rewards
from gym_loop._offline.changes import changed_rows, has_other_time_limit
from gym_loop._offline.diagnosis import Diagnosis
from gym_loop._offline.markov import RISK, RISK_IF_REPEATED, check_markov, thinned
from gym_loop._offline.mdp import EmpiricalMDP
from gym_loop._recording.episodes import EpisodeLengths
from gym_loop._steps.buffer import StepBuffer
from gym_loop._steps.repeats import Replays
from gym_loop._steps.states import StateIndex
from gym_loop._steps.steps import Steps, concatenate_steps

_CHECKED_STEPS = 100_000
_MOST_PENDING = 50_000
_STEPS_TO_TEST = 1000  # New steps that test restored sums, or a quarter of those if that is fewer.


class TransitionStatistics:
    """Sums the steps of changing policies into one empirical MDP, and checks it as it grows.

    Its memory, and the time of an evaluation, grow with the distinct transitions and not with the
    steps.

    Args:
        gamma: The discount factor.
        resets_truncate: Whether a reset in mid-episode may be a time limit's, as it may for a
            wrapper that lies inside one. Whoever sees all of an environment knows better.

    Attributes:
        diagnosis: What the checks have found. A failure of the Markov check stays.
        replays: How far these steps repeat those of the sums that were restored.
        contradiction: How new steps have differed from the restored sums, which were then dropped.
    """

    def __init__(self, gamma: float, resets_truncate: bool = False) -> None:
        self._resets_truncate = resets_truncate
        self.gamma, self._indices = gamma, (StateIndex(), StateIndex())
        self._latest = StepBuffer(_CHECKED_STEPS)
        self._pending: list[Steps] = []
        self._pending_lengths = EpisodeLengths()
        self._under_way: dict[tuple[int, int], int] = {}  # The length of each stream's episode.
        self._n_pending = self._next_check = 0
        self._nothing = EmpiricalMDP.of(concatenate_steps([]))
        self._restored = self._before_check = self._since_check = self._nothing
        self._total: EmpiricalMDP | None = None
        self.contradiction = ""
        self.diagnosis = Diagnosis()
        self.replays = Replays()

    @property
    def n_states(self) -> int:
        return len(self._indices[0].rows)

    @property
    def n_new_episodes(self) -> int:
        """The episodes that have ended since the sums were restored, or in all if none were."""
        return self.sums().n_episodes - self._restored.n_episodes

    @property
    def is_tested(self) -> bool:
        """Whether enough new steps have come to test the restored sums against."""
        n_restored = self._restored.n_steps
        return self.sums().n_steps - n_restored >= min(_STEPS_TO_TEST, n_restored // 4)

    def add(self, rollout: int, env: int, steps: Steps) -> None:
        """Take the next steps of one environment. They are summed later, in bulk."""
        if not len(steps):
            return
        steps = steps.renumbered(*self._indices)
        self._latest.add(rollout, np.full(len(steps), env), steps)
        self.replays.add((rollout, env), steps)
        self._pending.append(steps)
        before = self._under_way.get((rollout, env), 0)
        episode_lengths, self._under_way[rollout, env] = EpisodeLengths.of(
            steps, before, self._resets_truncate
        )
        self._pending_lengths = self._pending_lengths.joined(episode_lengths)
        self._n_pending += len(steps)
        if self._n_pending > _MOST_PENDING:
            self._sum_up()

    def restore(self, sums: EmpiricalMDP) -> None:
        """Begin with earlier steps' sums. Their order is gone, so only new steps are checked."""
        self._indices = StateIndex(sums.state_names[1:]), StateIndex(sums.action_names[1:])
        self._restored, self._total = sums, None
        # Each check risks a false alarm, so they must come no more often for being resumed.
        self._next_check = 2 ** sums.n_steps.bit_length() - 1
        self.diagnosis = sums.diagnosis

    def sums(self) -> EmpiricalMDP:
        """The statistics of all steps, called *sums* for short, with the findings so far."""
        self._sum_up()
        if self._total is None:
            self._total = _joined(self._restored, self._new_sums())
        return replace(self._total, diagnosis=self.diagnosis)

    def mdp(self) -> EmpiricalMDP:
        """`sums`, after the checks that are due.

        The Markov check is due when the steps have doubled.
        """
        self.test_restored()
        sums = self.sums()
        rows = changed_rows(self._before_check, self._since_check)
        # Hidden state looks like a change once the policy has changed, so its check goes first.
        if sums.n_steps > self._next_check or (len(rows) and not self.diagnosis.drift):
            self._next_check = 2 * sums.n_steps - 1
            self._before_check, self._since_check = self._new_sums(), self._nothing
            old, new = self.diagnosis, _diagnose(self._latest.steps(), self.gamma, RISK_IF_REPEATED)
            # The gaps are left out: a step that the callback missed is no fault of the data.
            self.diagnosis = Diagnosis(
                hidden_state=old.hidden_state or new.hidden_state,
                drift=old.drift or new.drift,
                suspects=tuple(dict.fromkeys([*old.suspects, *new.suspects])),
                tail=new.tail,
            )
        if len(rows) and not self.diagnosis.drift:
            why = "the states hide something, such as the time, or else the task changes"
            self.diagnosis = replace(self.diagnosis, drift=f"{_what_changed(sums, rows)}: {why}")
        return self.sums()

    def _new_sums(self) -> EmpiricalMDP:
        return _joined(self._before_check, self._since_check)

    def test_restored(self) -> None:
        """Drop the restored sums if the new steps are of another task."""
        self._sum_up()
        if not self._restored.n_steps:
            return
        new = self._new_sums()
        if len(rows := changed_rows(self._restored, new)):
            self.contradiction = _what_changed(new, rows)
        elif has_other_time_limit(self._restored, new):
            self.contradiction = "The time limit is not as it was earlier"
        else:
            return
        self._restored, self._total, self._next_check = self._nothing, None, 0
        self.diagnosis, self.replays = Diagnosis(), Replays()

    def _sum_up(self) -> None:
        if self._pending:
            steps = concatenate_steps(self._pending).renumbered(*self._indices)
            frozen = replace(steps, state_names=list(steps.state_names))
            self._since_check += EmpiricalMDP.of(frozen, self._pending_lengths)
            self._pending_lengths = EpisodeLengths()
            self._pending, self._n_pending, self._total = [], 0, None


def _joined(earlier: EmpiricalMDP, later: EmpiricalMDP) -> EmpiricalMDP:
    if not later.n_steps:
        return earlier
    return earlier + later if earlier.n_steps else later


def _what_changed(mdp: EmpiricalMDP, rows: Array) -> str:
    """In words, the states whose outcomes have changed."""
    where = mdp.origin.names.some([mdp.state_names[row] for row in rows if row])
    what = f"What follows the same action in state {where}" if where else "The start state"
    return f"{what} is not as it was earlier"


def checked_mdp(steps: Steps, gamma: float) -> EmpiricalMDP:
    """The empirical MDP of some steps, with the diagnosis of their order."""
    return replace(EmpiricalMDP.of(steps), diagnosis=_diagnose(steps, gamma, RISK))


def _diagnose(steps: Steps, gamma: float, risk: float) -> Diagnosis:
    """Diagnose the steps given their actions, so that a change of the behaviour policy is no
    finding.
    """
    gaps = None
    if n_gaps := steps.n_gaps:
        starts_vary = len(np.unique(steps.state[steps.begins])) > 1
        gaps = Gaps(n_gaps, int(steps.ended.sum()), starts_vary)
    check = check_markov(thinned(steps), gamma, by_action=True, risk=risk)
    return replace(check._diagnosis(steps.origin.names), tail=heavy_rewards(steps), gaps=gaps)
