"""Start values in a race, which decides on few episodes. See docs/method.md."""

import math
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from gym_loop._base.notes import Note, has_code
from gym_loop._compare.ceiling import BegunEpisodes
from gym_loop._compare.judges import Judge
from gym_loop._evaluate.evaluation import Evaluation
from gym_loop._evaluate.metrics import Metric
from gym_loop._intervals.interval import Interval, z_score
from gym_loop._intervals.means import within
from gym_loop._intervals.results import Estimate


class RaceJudge(Judge):
    """One that can put a poor policy out after a few episodes, by the most that they could average.

    That needs no wait for 30 episodes where none has terminated. Until then, the run's start value
    is the mean over a few start states, and nothing says how bad the others may be.
    """

    def __init__(
        self, results: dict[Any, Any], metric: Metric, paired: bool, interval: Interval
    ) -> None:
        super().__init__(results, metric, paired, interval)
        self._ceilings: dict[tuple[Any, float], float] = {}
        self._starts_vary = any(not run._start_states for run in self._runs)

    def estimate(self, name: Any, confidence: float | None = None) -> Estimate:
        own, run = super().estimate(name, confidence), self.results[name]
        if not self._has_ceiling(run) or math.isnan(own.value):
            return own
        confidence = confidence or self.interval.confidence
        if self._starts_vary:
            if run._start_states:  # Its own interval speaks of those alone.
                own = replace(own, high=math.inf)
            if run._episodes.terminated.any():
                own = self._lowered(run, own, confidence)
            elif run._start_states:
                own = replace(own, low=-math.inf)
        return self.capped(name, own, confidence)

    def capped(self, name: Any, estimate: Estimate, confidence: float) -> Estimate:
        if not self._has_ceiling(run := self.results[name]):
            return estimate
        if (name, confidence) not in self._ceilings:
            values = run._values_with(replace(self.interval, confidence=confidence))
            self._ceilings[name, confidence] = _begun(run).ceiling(values, self._greatest_return)
        return within(estimate, -math.inf, self._ceilings[name, confidence])

    def doubts(self, name: Any) -> list[Note]:
        notes = super().doubts(name)
        if not (self._starts_vary and self._has_ceiling(self.results[name])):
            return notes
        return [note for note in notes if note.code not in ("few_starts", "different_starts")]

    def _has_ceiling(self, run: Evaluation) -> bool:
        """Whether its start value is the mean return of episodes like those that it has kept."""
        if self._guaranteed or has_code(run.notes, "no_intervals"):
            return False
        return run.trajectory is not None and run._start_from_episodes is None

    def _lowered(self, run: Evaluation, own: Estimate, confidence: float) -> Estimate:
        """From a start that it has not had yet, it may get stuck, if others do as badly."""
        worst = float(np.nanmin([other.start.value for other in self._runs]))
        stuck = max(worst, _begun(run).least_return)
        unseen_share = 1 - ((1 - confidence) / 2) ** (1 / max(own.count, 1))
        down = math.hypot(z_score(confidence) * own.stderr, unseen_share * (own.value - stuck))
        return replace(own, low=min(own.low, max(own.value - down, stuck)))

    @cached_property
    def _greatest_return(self) -> float:
        """An unseen episode may have the best rewards of any policy."""
        if self.interval.return_range:
            return self.interval.return_range[1]
        seen = [np.zeros(1)]
        for run in filter(self._has_ceiling, self._runs):
            # The values speak for the steps that are no longer kept.
            seen.append(np.append(run._estimates.value, _begun(run).greatest_return))
        return float(np.nanmax(np.concatenate(seen)))


def _begun(run: Evaluation) -> BegunEpisodes:
    assert run.trajectory is not None
    return run._once(BegunEpisodes.of, run.trajectory._steps, run.gamma)
