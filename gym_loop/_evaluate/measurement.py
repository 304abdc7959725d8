"""Consumes the steps of `evaluate`: it feeds the estimator, keeps them, and measures episodes."""

import itertools
from collections import Counter
from dataclasses import fields, replace

import numpy as np

from gym_loop._base.checks import Array, as_count
from gym_loop._base.notes import EPISODES, START_VALUE, Note
from gym_loop._base.text import plural
from gym_loop._estimators.base import Estimator
from gym_loop._estimators.kernel import FEW_EPISODES
from gym_loop._estimators.kinds import SegmentEstimator
from gym_loop._evaluate.drivers import Driver
from gym_loop._evaluate.episodes import EpisodeLog, Tally, concatenate_episodes
from gym_loop._evaluate.evaluation import Evaluation
from gym_loop._evaluate.rollout import Chunk, Listener, RunFindings
from gym_loop._intervals.interval import Interval
from gym_loop._intervals.ranges import RewardRange
from gym_loop._intervals.results import Estimate
from gym_loop._intervals.tails import heavy_tail
from gym_loop._offline.diagnosed import DiagnosedEstimator
from gym_loop._offline.monte_carlo import WholeEpisodes
from gym_loop._offline.trajectory import Trajectory
from gym_loop._policies.base import Policy
from gym_loop._recording.envs import refuse_double_feed
from gym_loop._steps.buffer import StepBuffer
from gym_loop._steps.states import State, StateNames
from gym_loop._steps.steps import concatenate_steps

_LONG = (
    "A long episode was still running at the end. The others alone would favour short ones, so "
    "there are no episode averages. Raise n_steps, add a time limit, or lower n_envs."
)
_MONITOR_NOTE = Note(
    "monitor_differs",
    "A Monitor reports other returns or lengths than the agent gets, as it does under reward "
    "clipping or with lives. The episode return and length are the Monitor's, as in SB3. The "
    "values and the discounted return are of the agent's rewards. There is nothing to do.",
)
_BLIND_MONITOR_NOTE = Note(
    "monitor_differs",
    "Episode returns and lengths are what the agent got. The Monitor's differ, but it did not see "
    "every episode end: to have those, put the time limit inside it.",
)
_UNLIKE_NOTE = Note(
    "unlike_envs",
    "The sub-environments seem to be different tasks, since their episodes differ in length. The "
    "start value and the episode averages weigh them the same, but a state that several of them "
    "show has a blend of their values. To tell those apart, evaluate each by itself.",
)


class Measurement(Listener):
    """Feeds a run's steps to the estimator, keeps them, and makes an `Evaluation` of them."""

    def __init__(
        self,
        estimator: Estimator,
        interval: Interval,
        keep_steps: int,
        names: StateNames,
        metric_names: tuple[str, ...],
    ) -> None:
        self._estimator, self._interval, self._names = estimator, interval, names
        self._metric_names = metric_names
        self._keep_steps = as_count("keep_steps", keep_steps)
        keeps = self._keep_steps and not estimator._settings.get("states")  # For constant memory.
        self._buffer = StepBuffer(self._keep_steps) if keeps else None
        self._rewards: dict[tuple[int, int], list[Array]] = {}
        self._streams: dict[int, list[int]] = {}
        self._logs: dict[int, EpisodeLog] = {}
        self._steps_each: Counter[int] = Counter()
        self._has_states, self._n_steps, self._n_ended = True, 0, 0
        self._reward_range = RewardRange()
        self.drawn_starts: tuple[State, ...] = ()

    @property
    def has_seen_few_starts(self) -> bool:
        """Whether no episode has ended, so that only further resets show where episodes begin."""
        n_resets = sum(map(len, self._streams.values()))
        has_values = self._has_states and self._n_steps > 0
        return has_values and not self._n_ended and n_resets < FEW_EPISODES

    def attach(self, policy: Policy, driver: Driver) -> Policy:
        refuse_double_feed(driver.env, self._estimator)
        return policy

    def add(self, rollout: int, chunk: Chunk) -> None:
        steps, sizes, kernel = chunk.steps, chunk.sizes, self._estimator._kernel
        kernel.history.aliased |= steps.origin.state_fn is not None
        if rollout not in self._logs:
            self._streams[rollout] = [self._estimator.new_stream() for _ in sizes]
            self._logs[rollout] = EpisodeLog(rollout, len(sizes), self._estimator.gamma)
        self._logs[rollout].add(chunk)
        seen = RewardRange.of(steps.reward, steps.terminated)
        self._reward_range = RewardRange.union([self._reward_range, seen])
        if self._n_steps < self._keep_steps:  # The run may yet give up on states.
            for env, rewards in enumerate(np.split(steps.reward, np.cumsum(sizes)[:-1])):
                self._rewards.setdefault((rollout, env), []).append(rewards)
        self._n_steps += len(steps)
        self._steps_each.update(dict(enumerate(sizes.tolist())))
        self._n_ended += int(np.count_nonzero(steps.ended))
        self._has_states &= bool(steps.state.all())
        if self._has_states and len(steps):
            envs, streams = chunk.envs, list(itertools.compress(self._streams[rollout], sizes))
            kernel.feed(streams, replace(steps, paused=np.append(envs[1:] != envs[:-1], False)))
            if self._buffer:
                self._buffer.add(rollout, envs, steps)

    def n_counted(self) -> int:
        """The episodes that count so far."""
        return sum(log.counted_games().n for log in self._logs.values())

    def longest_unfinished(self) -> int:
        """The steps of the longest episode that is under way."""
        return max((n for log in self._logs.values() for n in log.unfinished()), default=0)

    def rough_start(self) -> Estimate:
        """The start value, without the checks that `result` makes, which take longer."""
        if self._has_states and isinstance(self._estimator, SegmentEstimator):
            estimator = self._estimator
            return estimator._values_of(estimator._solve(), (), self._interval, StateNames()).start
        return self._whole_episodes(ends_are_unclear=False).estimate(self._interval)

    def result(self, noticed: RunFindings, notes: list[Note], converged: bool) -> Evaluation:
        """The result of the steps so far. ``notes`` say how the run ended."""
        logs, facts = self._logs.values(), noticed.facts
        episodes = concatenate_episodes([log.counted_games() for log in logs])
        has_states = not (facts.why_no_states or facts.ends_are_unclear)
        facts = facts._replace(envs_are_unlike=has_states and any(log.unlike() for log in logs))
        kept = self._buffer if has_states else None
        steps = (kept.steps() if kept else concatenate_steps([])).with_origin(
            facts=facts,
            notes=(*noticed.of_steps, *[_UNLIKE_NOTE] * facts.envs_are_unlike),
            policy_notes=noticed.of_policy,
        )
        trajectory = Trajectory._of(steps, self._names) if kept else None
        checked = DiagnosedEstimator(
            self._estimator,
            trajectory._steps if trajectory else steps,
            episodes=self._whole_episodes(facts.ends_are_unclear),
            drawn_starts=self.drawn_starts,
        )
        values, why_no_averages = checked.values(self._interval, self._names), None
        if any(log.left_a_long_one() for log in logs):
            why_no_averages = Note("long_episode", _LONG)
            if checked.choice.start_from_episodes:
                why_no_averages = Note("long_episode", _LONG, (START_VALUE, EPISODES))
                values = values._without_start(why_no_averages)
            notes = [*notes, why_no_averages]
        monitor_differs = any(log.monitor_differs() for log in logs)
        if monitor_differs:
            saw_all = not np.isnan(episodes.monitor_length).any()
            notes = [*notes, _MONITOR_NOTE if saw_all else _BLIND_MONITOR_NOTE]
        for name in self._metric_names:
            sample = episodes.outcomes_of(name).astype(float)
            if tail := heavy_tail(f"{name!r} value", sample):
                notes = [
                    *notes,
                    tail.note("That concerns this metric alone. To get the bound, clip it."),
                ]
        values = values._with_notes(*notes, *self._left_out())
        return Evaluation(
            **{field.name: getattr(values, field.name) for field in fields(values)},
            converged=converged,
            estimator=self._estimator,
            trajectory=trajectory,
            _episodes=episodes,
            _metric_names=self._metric_names,
            _checked=checked,
            _interval=self._interval,
            _monitor_differs=monitor_differs,
            _why_no_averages=why_no_averages,
            _rewards=[] if kept else [np.concatenate(parts) for parts in self._rewards.values()],
            _unfinished=[length for log in logs for length in log.unfinished()],
            _n_envs=max(map(len, self._streams.values()), default=1),
        )

    def _whole_episodes(self, ends_are_unclear: bool) -> WholeEpisodes:
        """The counted episodes, whose mean is the start value where states cannot give it."""
        episodes = concatenate_episodes([log.counted_episodes() for log in self._logs.values()])
        rewards, terminated = self._reward_range, episodes.terminated.astype(bool)
        if ends_are_unclear:  # After the longest episodes there may be more rewards, or nothing.
            terminated = episodes.length < episodes.length.max(initial=0)
            extremes = min(rewards.least, 0.0), max(rewards.greatest, 0.0)
            rewards = RewardRange(*extremes, *extremes, terminates=True)
        gamma, steps_each = self._estimator.gamma, tuple(self._steps_each.values())
        return WholeEpisodes(episodes.totals, terminated, gamma, rewards, steps_each, self._n_ended)

    def _left_out(self) -> list[Note]:
        """A note that accounts for every episode that ended and is not in the averages."""
        tallies = [log.tally() for log in self._logs.values()]
        tally = Tally(
            *np.reshape(tallies, (-1, len(Tally._fields))).sum(axis=0, dtype=int).tolist()
        )
        reasons = {
            "came after the first ones, of which each sub-environment gives its share, since "
            "those that end first are the short ones": tally.surplus,
            "were lives of a game that was under way before the run": tally.under_way,
            "were lives of a game that did not end": tally.unfinished,
        }
        if tally.counted == self._n_ended:
            return []
        listed = "; ".join(f"{n:,} {reason}" for reason, n in reasons.items() if n)
        text = f"Of {plural(self._n_ended, 'episode')} that ended, the averages leave some out: "
        return [
            Note(
                "episodes_left_out",
                f"{text}{listed}. That keeps the averages unbiased, and there is nothing to do.",
            )
        ]
