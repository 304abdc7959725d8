"""Estimates a learner's policy from the steps that it has taken. See docs/method.md.

This is the estimating part of `Progress` and of ``StateValueCallback`` alike.
"""

import math
from functools import cached_property

from gym_loop._base.notes import Note
from gym_loop._intervals.interval import Interval
from gym_loop._intervals.results import NO_ESTIMATE, Estimate
from gym_loop._intervals.unseen import trials_worth
from gym_loop._offline.episode_averages import EpisodeAverages
from gym_loop._offline.mdp import EmpiricalMDP
from gym_loop._offline.transitions import TransitionStatistics
from gym_loop._offline.valuation import Valuation
from gym_loop._policies.base import PolicyTable
from gym_loop._sources.stopping import WRONG_STOPS
from gym_loop._steps.states import START

# An estimate is withheld if more than this share of the policy's episodes would meet an action that
# was never tried. docs/accuracy.md shows how the error grows with that share.
MOST_UNSUPPORTED = 0.02


class StepEstimates:
    """The metrics of one policy on the empirical MDP of a learner's steps.

    The policy was learnt from those steps, so the intervals allow for maximisation bias. Each
    metric is worked out when it is first asked for.

    Args:
        transitions: The transition statistics of all steps.
        mdp: Their empirical MDP, after the checks that were due.
        table: The policy.
        has_run: Whether evaluation episodes of this very policy are among the steps.
    """

    shares_errors = True

    def __init__(
        self,
        transitions: TransitionStatistics,
        mdp: EmpiricalMDP,
        table: PolicyTable,
        has_run: bool = False,
    ) -> None:
        self._has_run = has_run
        self.valuation = Valuation(mdp, table, transitions.gamma, Interval(0.95))
        self._replays, self._is_tested = transitions.replays, transitions.is_tested
        self._n_new_episodes = transitions.n_new_episodes
        self._known: dict[tuple[str, float, bool], Estimate] = {}

    def estimate(self, name: str, confidence: float = 0.95, fitted: bool = True) -> Estimate:
        """The start ``"value"``, or an average over episodes; NaN where it is withheld."""
        key = name, confidence, fitted
        if key not in self._known:
            self._known[key] = NO_ESTIMATE
            if not self.why_withheld and (name != "value" or self._has_value):
                level = self._replays.raised(confidence)
                self._known[key] = self.valuation.estimate(name, level, fitted)
        return self._known[key]

    def averages(self) -> EpisodeAverages:
        """The averages over an episode, with the notes that explain them."""
        episodes = self.valuation.episodes
        if not self.why_withheld or episodes.why_no_estimates:
            return episodes.averages(0.95, fitted=True)
        withheld = Note("unresolved", self.why_withheld)
        return EpisodeAverages(horizon=episodes.horizon, confidence=0.95, notes=(withheld,))

    @cached_property
    def why_withheld(self) -> str:
        """Why no metric is given, although the empirical MDP may have one; else empty."""
        if not self.valuation.mdp.n_steps:
            return "No steps have been seen."
        if not self._is_tested:
            return (
                "The run has just resumed, and new steps must first show that the task is the same."
            )
        if self._has_run:  # What it has not tried by now, it does seldom.
            return ""
        episodes = self.valuation.episodes
        if episodes.can_be_followed and episodes.unsupported > MOST_UNSUPPORTED:
            return (
                f"{episodes.unsupported:.1%} of the policy's episodes would meet an action that "
                f"was never tried, and estimates are withheld above {MOST_UNSUPPORTED:.0%}. More "
                "steps, or more exploration, would help."
            )
        if self._worth("episode_return") < 1:
            return (
                "One episode of the policy would take some actions more often than all steps have, "
                "so estimates are withheld. More steps, or more exploration, would help."
            )
        return ""

    @property
    def has_return(self) -> bool:
        return not (self.why_withheld or self.valuation.episodes.why_no_estimates)

    @property
    def why_no_return(self) -> str:
        """Why the episode return is missing; empty if it is not."""
        if self.why_withheld or not (why_no_estimates := self.valuation.episodes.why_no_estimates):
            return self.why_withheld
        if math.isnan(self.estimate("value").value):
            return " ".join([*self.valuation.notes()[:1], why_no_estimates])
        return why_no_estimates

    @cached_property
    def failure(self) -> str:
        """The finding of a check that rules out the empirical MDP for good; else empty."""
        if not self.valuation.mdp.n_steps:
            return ""
        supports = [self.valuation.support]
        if self.valuation.episodes.can_be_followed:
            supports.append(self.valuation.episodes.support)
        # A heavy tail alone is not among them, since it may pass as more steps come.
        return next(
            (str(support.why_no_values) for support in supports if support.is_not_markov), ""
        )

    @property
    def n_episodes(self) -> float:
        """The episodes that a stop may rest on. Those from before a resume do not count."""
        return min(self._worth("episode_return"), self._n_new_episodes)

    def _worth(self, name: str) -> float:
        """The policy's own episodes that would rule out as rare an outcome as these steps do."""
        if (influence := self.valuation.influence(name)) is None:
            return math.inf  # There is no estimate to doubt.
        untried = 0.0 if name == "value" else self.valuation.episodes.unsupported
        return trials_worth(influence.visits, self.valuation.mdp.count, untried, WRONG_STOPS)

    @cached_property
    def _has_value(self) -> bool:
        """Whether the steps support the discounted start value."""
        valuation = self.valuation
        if valuation.summary.is_short or valuation.support.why_no_start:
            return False
        if self._has_run:
            return True
        if valuation.solved.equations.unsupported[START] > MOST_UNSUPPORTED:
            return False
        return valuation.episodes.can_be_followed or self._worth("value") >= 1
