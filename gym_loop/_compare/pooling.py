"""Values every policy of a comparison from the steps of all."""

import math
import random
from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import numpy as np

from gym_loop._base.interrupts import uninterrupted
from gym_loop._base.notes import Note
from gym_loop._base.text import format_label
from gym_loop._compare.comparators import Comparator
from gym_loop._evaluate.evaluation import Evaluation
from gym_loop._evaluate.metrics import Metric
from gym_loop._evaluate.rollout import Chunk, Listener
from gym_loop._intervals.results import Estimate
from gym_loop._intervals.summary import SMALL_SHARE
from gym_loop._intervals.unseen import trials_worth
from gym_loop._offline.changes import log_likelihood_ratio
from gym_loop._offline.mdp import UNDECIDED_SUCCESS
from gym_loop._offline.transitions import TransitionStatistics
from gym_loop._offline.valuation import Valuation, difference
from gym_loop._policies import make_policy
from gym_loop._policies.base import MissingAction, PolicyTable, Setting
from gym_loop._policies.tables import RandomPolicy
from gym_loop._steps.states import START, State
from gym_loop._steps.steps import Origin, Steps

_FALSE_ALARMS = 1e-6  # It is asked of every policy, at every evaluation.
_EXACT = 1e12  # The draws that exact probabilities count as.

_STEPS_TO_CHECK = 10_000  # Before that, the Markov check may well miss what a state_fn hides.


class PolicyTableSource:
    """What one policy does in each state: by asking it, or else by what it has been seen to do.

    Asking takes the policy's own observation and mask, which the steps of others may not hold.
    """

    def __init__(self, policy: Any, deterministic: bool) -> None:
        self._policy, self._deterministic = policy, deterministic
        self._probabilities: dict[State, Any] = {}
        self._n_samples: dict[State, float] = {}
        self._seen: defaultdict[State, Counter[State]] = defaultdict(Counter)
        self._actor: Any = None
        self._grouped = self._can_be_asked = self.sees_more = False

    def see(self, steps: Steps) -> None:
        """Count the actions in some of the policy's own steps."""
        if self._actor is None:
            self._meet(steps.origin)
        pairs = Counter(zip(steps.state.tolist(), steps.action.tolist(), strict=True))
        for (state, action), n in pairs.items():
            self._seen[steps.state_names[state]][steps.action_names[action]] += n
        self.sees_more = self._grouped and any(len(taken) > 1 for taken in self._seen.values())

    def table(self, states: list[State]) -> PolicyTable:
        """The policy's action probabilities in ``states``.

        Where nothing is known of it, it has no action.
        """
        if self._can_be_asked:
            try:
                return self._asked(states)
            except MissingAction:  # A function may fail in a state that only others come to.
                self._can_be_asked = False
        seen = PolicyTable.from_counts(self._seen)
        return seen._replace(
            probabilities={state: seen.probabilities.get(state, {}) for state in states}
        )

    def acts_otherwise(self) -> bool:
        """Whether its own steps contradict its answers, by a G-test of each action's share."""
        if not self._can_be_asked:
            return False
        taken, visits, probabilities, n_samples = [], [], [], []
        for state, actions in self._seen.items():
            for action, n in actions.items():
                taken.append(n)
                visits.append(actions.total())
                probabilities.append(min(self._probabilities[state].get(action, 0.0), 1))
                n_samples.append(self._n_samples.get(state, _EXACT))
        evidence = log_likelihood_ratio(
            np.array([taken, np.multiply(probabilities, n_samples)]), np.array([visits, n_samples])
        )
        return bool(evidence.max(initial=0) > math.log(max(len(taken), 1) / _FALSE_ALARMS))

    def _asked(self, states: list[State]) -> PolicyTable:
        if new := [state for state in states if state not in self._probabilities]:
            asked = self._actor.table(dict.fromkeys(new))
            self._probabilities |= {state: asked.probabilities.get(state, {}) for state in new}
            self._n_samples |= asked.n_samples
        return PolicyTable(self._probabilities, self._n_samples)

    def _meet(self, origin: Origin) -> None:
        """Decide, from the first steps, whether the policy can be asked about a state."""
        setting = Setting(
            origin.observation_space,
            origin.action_space,
            self._deterministic,
            state_fn=origin.state_fn,
            rng=random.Random(0),
        )
        self._grouped = origin.state_fn is not None and not origin.by_state
        if self._grouped:
            self._actor, self._can_be_asked = self._policy, False
        else:
            self._actor = make_policy(self._policy, setting)
            cannot_list_actions = isinstance(self._actor, RandomPolicy) and not setting.actions
            self._can_be_asked = not (self._actor.wants_masks or cannot_list_actions)


class Pool:
    """Sums the steps of all policies into one empirical MDP, for as long as that proves sound."""

    def __init__(self, policies: dict[Hashable, Any], gamma: float, deterministic: bool) -> None:
        self._gamma, self._transitions = gamma, TransitionStatistics(gamma)
        self._table_sources = {
            name: PolicyTableSource(policy, deterministic) for name, policy in policies.items()
        }
        self._rollouts: dict[tuple[Any, int], int] = {}
        self.failure: Note | None = None

    def add(self, name: Hashable, rollout: int, env: int, steps: Steps) -> None:
        if not len(steps) or self.failure:
            return
        if not (steps.state.all() and steps.action.all()):
            raise ValueError(
                "pool=True needs discrete states and actions, and env lacks them: leave pool out"
            )
        self._table_sources[name].see(steps)
        self._transitions.add(
            self._rollouts.setdefault((name, rollout), len(self._rollouts)), env, steps
        )

    def comparator(self, unpooled: Comparator) -> Comparator:
        """A comparator that goes by all steps; or the ``unpooled`` one, once pooling has failed a
        check.
        """
        if self.failure or not self._rollouts:
            return unpooled
        with uninterrupted():
            mdp = self._transitions.mdp()
        if unpooled.metric.name == "success_rate" and not mdp.decides_success:
            return self._fail(unpooled, UNDECIDED_SUCCESS)
        values = {}
        for name in unpooled.results:
            reading = self._table_sources[name]
            if unpooled.results[name]._facts.ends_are_unclear:
                return self._fail(
                    unpooled, "The VecEnv does not say which episodes were truncated."
                )
            if reading.sees_more:
                return self._fail(unpooled, f"{format_label(name)} sees more than state_fn shows.")
            table = reading.table(mdp.left_states())
            values[name] = Valuation(mdp, table, self._gamma, unpooled.interval, has_run=True)
            if reading.acts_otherwise():
                reason = (
                    f"{format_label(name)} acts otherwise in its run than when it is asked about a "
                    "state: it may have memory, or env may normalise its observations."
                )
                return self._fail(unpooled, reason)
            if reason := _why_not_pooled(values[name], unpooled.results[name], unpooled.metric):
                return self._fail(unpooled, reason)
        if mdp.origin.state_fn is not None and mdp.n_steps < _STEPS_TO_CHECK:
            return unpooled
        return PooledComparator(unpooled, values)

    def _fail(self, unpooled: Comparator, reason: str) -> Comparator:
        self.failure = Note(
            "not_pooled",
            "The steps could not be pooled, so each policy was valued from its own. The results "
            f"hold, but took more steps. The reason: {reason}",
        )
        return unpooled


def _why_not_pooled(valuation: Valuation, run: Evaluation, metric: Metric) -> str:
    """What shows that the steps of all cannot value one policy; empty if nothing does."""
    episodes, mdp = valuation.episodes, valuation.mdp
    if metric.of_episodes and episodes.time_limit_is_unknown:
        return str(episodes.why_no_estimates)
    # Under a state_fn, a policy's own steps can show sooner than the pool what that hides.
    findings = [mdp.diagnosis, *[run._checked.diagnosis] * (mdp.origin.state_fn is not None)]
    if metric.of_episodes and episodes.can_be_followed and not episodes.support.is_not_markov:
        findings.pop(0)  # Few of its episodes come to the states that fail.
    for found in findings:
        if finding := found.hidden_state or found.drift:
            return f"{finding}."
    if metric.name == "episode_return" and run._monitor_differs:
        return "A Monitor reports other returns than the agent gets, and the pool has the agent's."
    return ""


class Contribution(Listener):
    """Hands one policy's steps to the pool."""

    def __init__(self, pool: Pool, name: Hashable) -> None:
        self._pool, self._name = pool, name

    def add(self, rollout: int, chunk: Chunk) -> None:
        for env, steps in chunk.by_env():
            self._pool.add(self._name, rollout, env, steps)


class PooledComparator(Comparator):
    """Estimates each policy's metric, and their differences, on the empirical MDP of all steps."""

    def __init__(self, unpooled: Comparator, values: dict[Hashable, Valuation]) -> None:
        super().__init__(unpooled.results, unpooled.metric, False, unpooled.interval)
        self.method, self._values, self._unpooled = "pooled", values, unpooled

    def estimate(self, name: Hashable, confidence: float | None = None) -> Estimate:
        if self._goes_by_own(name):
            return self._unpooled.estimate(name, confidence or self.interval.confidence)
        return self._pooled(name, confidence or self.interval.confidence)

    def difference(self, a: Hashable, b: Hashable, confidence: float) -> Estimate:
        """The estimate of a minus b, with the tighter of the pooled and the separate bounds.

        Policies that act far apart share few steps, and then their own intervals say more.
        """
        apart = super().difference(a, b, confidence)
        if self._goes_by_own(a) or self._goes_by_own(b):
            return apart
        joint = difference(self._values[a], self._values[b], confidence, self.metric.name)
        low, high = np.fmax(joint.low, apart.low), np.fmin(joint.high, apart.high)
        return replace(joint, low=float(low), high=float(high))

    def n_trials(self, name: Hashable) -> float:
        """A policy's own episodes, or as many as the steps of all are worth if that is more."""
        n_own, value = self._unpooled.n_trials(name), self._values[name]
        if self._goes_by_own(name) or (influence := value.influence(self.metric.name)) is None:
            return n_own
        mdp, risk = value.mdp, (1 - self.interval.confidence) / 2
        pooled = trials_worth(influence.visits, mdp.count, self._untried(name), risk)
        return float(max(n_own, min(pooled, mdp.n_starts.sum())))

    def _pooled(self, name: Hashable, confidence: float) -> Estimate:
        if (name, confidence) not in self._known:
            self._known[name, confidence] = self._values[name].estimate(
                self.metric.name, confidence
            )
        return self._known[name, confidence]

    def _untried(self, name: Hashable) -> float:
        """The share of a policy's metric that rests on actions that nobody has tried."""
        if self.metric.of_episodes:
            return self._values[name].episodes.unsupported
        return float(self._values[name].solved.equations.unsupported[START])

    def _goes_by_own(self, name: Hashable) -> bool:
        """Whether its own episodes say more, since nobody has tried much of what it would do."""
        level = self.interval.confidence
        pooled = self._pooled(name, level)
        if self.doubts(name) or math.isnan(pooled.half_width):
            return True
        if not self._untried(name) > SMALL_SHARE:
            return False
        return self._unpooled.estimate(name, level).half_width < pooled.half_width
