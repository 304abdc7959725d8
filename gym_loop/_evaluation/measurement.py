"""Consumes the steps of `evaluate`: it feeds the estimator, keeps them, and measures episodes."""

import math
from dataclasses import replace

import numpy as np

from gym_loop._analysis import markov
from gym_loop._analysis.keeper import keeper_for
from gym_loop._analysis.trajectory import steps_of
from gym_loop._core.intervals import Interval
from gym_loop._core.names import Names
from gym_loop._core.results import Details, StateValues, details, fields_of
from gym_loop._estimators.base import Estimator, estimate_with, feed
from gym_loop._evaluation.episodes import EpisodeLog, Episodes, together
from gym_loop._evaluation.evaluation import Evaluation
from gym_loop._evaluation.rollout import NO_STATES_NOTES, Stretch
from gym_loop._evaluation.start import StartFromEpisodes

_LONG_NOTE = (
    "A long episode was still running at the end, so the episode averages are missing or favour "
    "short episodes. Raise n_steps, or use fewer environments."
)
_MONITOR_NOTE = (
    "Episode returns and lengths are the Monitor's, as in SB3. They differ from what the agent "
    "gets, whose rewards the values and the discounted return are of."
)
_UNLIKE_NOTE = (
    "The sub-environments are unlike. The start value and the episode averages weigh them the "
    "same, but a state that several of them show has a blend of their values."
)


class Measurement:
    def __init__(
        self,
        estimator: Estimator,
        interval: Interval,
        keep_steps: int,
        name: Names,
    ) -> None:
        self._estimator, self._interval, self._name = estimator, interval, name
        self._keeper = keeper_for(estimator, keep_steps)
        self._streams: dict[int, list[int]] = {}
        self._logs: dict[int, EpisodeLog] = {}
        self._has_states, self._n_steps, self._n_ended = True, 0, 0
        self._rewards = math.inf, -math.inf

    def consume(self, run: int, bunch: list[Stretch]) -> None:
        if run not in self._logs:
            self._streams[run] = [self._estimator.new_stream() for _ in bunch]
            self._logs[run] = EpisodeLog(run, len(bunch), self._estimator.gamma)
        for env, stretch in enumerate(bunch):
            self._logs[run].add(env, stretch)
            steps, (least, greatest) = stretch.steps, self._rewards
            self._rewards = steps.rewards.min(initial=least), steps.rewards.max(initial=greatest)
            self._n_steps += len(steps)
            self._n_ended += len(stretch.reports)
            self._has_states &= bool(steps.here.all())
            if self._has_states:
                feed(self._estimator, self._streams[run][env], steps)
                if self._keeper:
                    self._keeper.add(run, env, steps)

    def values(self, run_notes: list[str]) -> tuple[StateValues, StartFromEpisodes | None]:
        """The values so far, and what gave their start value if the estimator did not."""
        has_states = self._has_states and not set(run_notes) & set(NO_STATES_NOTES)
        if has_states and not any(log.unlike() for log in self._logs.values()):
            return estimate_with(self._estimator, self._interval, self._name), None
        gamma, rewards = self._estimator.gamma, (float(self._rewards[0]), float(self._rewards[1]))
        source = StartFromEpisodes(self._episodes(as_reported=False), gamma, rewards)
        start, notes = source(self._interval), source.notes()
        if has_states:
            values = estimate_with(self._estimator, self._interval, self._name)
            return replace(values, start=start, notes=(_UNLIKE_NOTE, *notes, *values.notes)), source
        returns = source.episodes.sums[:, 1]
        nothing = Details(
            (),
            np.zeros((0, 5)),
            reward_range=rewards if self._n_steps else None,
            span=float(np.ptp(returns)) if len(returns) else 0.0,
            has_states=False,
        )
        counts = self._n_steps, self._n_ended
        return StateValues(
            nothing, start, gamma, self._interval.confidence, *counts, (*notes,)
        ), source

    def result(
        self,
        values: StateValues,
        source: StartFromEpisodes | None,
        converged: bool,
        notes: list[str],
    ) -> Evaluation:
        trajectory = None
        if self._keeper and details(values).has_states:
            trajectory = self._keeper.trajectory(self._name)
            values = markov.checked(values, self._estimator, steps_of(trajectory), self._name)
        logs = self._logs.values()
        notes = notes + [_LONG_NOTE] * any(log.left_a_long_one() for log in logs)
        notes += [_MONITOR_NOTE] * any(log.monitor_differs() for log in logs)
        return Evaluation(
            **fields_of(replace(values, notes=(*notes, *values.notes))),
            converged=converged and not details(values).doubts,
            estimator=self._estimator,
            trajectory=trajectory,
            _episodes=self._episodes(as_reported=True),
            _start_from_episodes=source,
        )

    def _episodes(self, *, as_reported: bool) -> Episodes:
        return together([log.counted(as_reported=as_reported) for log in self._logs.values()])
