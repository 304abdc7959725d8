"""Consumes the steps of `evaluate`: it feeds the estimator, keeps them, and measures episodes."""

from dataclasses import fields, replace

import numpy as np

from gym_loop._base.checks import Array
from gym_loop._base.notes import START_VALUE, Note, doubting, has_code
from gym_loop._base.text import plural
from gym_loop._estimators import Estimator
from gym_loop._evaluate.drivers import Driver
from gym_loop._evaluate.episodes import EpisodeLog, Tally, concatenate_episodes
from gym_loop._evaluate.evaluation import Evaluation, StartFromEpisodes
from gym_loop._evaluate.rollout import Chunk, Listener, RunNotes
from gym_loop._intervals.interval import Interval
from gym_loop._intervals.means import heavy_reward_notes, heavy_tail_notes
from gym_loop._intervals.ranges import RewardRange
from gym_loop._intervals.results import StateValues
from gym_loop._offline.trajectory import Trajectory, buffer_for, with_markov_check
from gym_loop._policies.base import Policy
from gym_loop._recording.envs import refuse_double_feed
from gym_loop._steps.states import Names

_LONG_NOTE = Note(
    "long_episode",
    "A long episode was still running at the end, so the episode averages are missing or favour "
    "short episodes. Raise n_steps, add a time limit, or use fewer environments.",
)
_MONITOR_NOTE = Note(
    "monitor_differs",
    "Episode returns and lengths are the Monitor's, as in SB3. They differ from what the agent "
    "gets. The values and the discounted return go by the agent's rewards.",
)
_BLIND_MONITOR_NOTE = Note(
    "monitor_differs",
    "Episode returns and lengths are what the agent got. The Monitor's differ, but it did not see "
    "every episode end: to have those, put the time limit inside it.",
)
_UNLIKE_NOTE = Note(
    "unlike_envs",
    "The sub-environments are unlike. The start value and the episode averages weigh them the "
    "same, but a state that several of them show has a blend of their values. For those, "
    "evaluate each by itself.",
)


class Measurement(Listener):
    def __init__(
        self, estimator: Estimator, interval: Interval, keep_steps: int, names: Names
    ) -> None:
        self._estimator, self._interval, self._names = estimator, interval, names
        self._buffer = buffer_for(estimator, keep_steps)
        self._keep_steps = keep_steps
        self._rewards: dict[tuple[int, int], list[Array]] = {}
        self._streams: dict[int, list[int]] = {}
        self._logs: dict[int, EpisodeLog] = {}
        self._has_states, self._n_steps, self._n_ended = True, 0, 0
        self._reward_range = RewardRange()

    def attach(self, policy: Policy, driver: Driver) -> Policy:
        refuse_double_feed(driver.env, self._estimator)
        return policy

    def add(self, rollout: int, chunks: list[Chunk]) -> None:
        self._estimator._kernel.history.aliased |= chunks[0].steps.origin.state_fn is not None
        if rollout not in self._logs:
            self._streams[rollout] = [self._estimator.new_stream() for _ in chunks]
            self._logs[rollout] = EpisodeLog(rollout, len(chunks), self._estimator.gamma)
        for env, chunk in enumerate(chunks):
            steps = chunk.steps
            self._logs[rollout].add(env, chunk)
            seen = RewardRange.of(steps.reward, steps.terminated)
            self._reward_range = RewardRange.union([self._reward_range, seen])
            if self._n_steps < self._keep_steps and not (self._buffer and steps.state.all()):
                self._rewards.setdefault((rollout, env), []).append(steps.reward)
            self._n_steps += len(steps)
            self._n_ended += int(np.count_nonzero(steps.ended))
            self._has_states &= bool(steps.state.all())
            if self._has_states:
                self._estimator._kernel.feed(self._streams[rollout][env], steps)
                if self._buffer:
                    self._buffer.add(rollout, env, steps)

    def n_counted(self) -> int:
        """The episodes that count so far."""
        return sum(log.counted_games().n for log in self._logs.values())

    def values(self, run_notes: RunNotes) -> tuple[StateValues, StartFromEpisodes | None]:
        """The values so far, and what gave their start value if the estimator did not."""
        notes = [*run_notes.of_steps, *run_notes.of_policy]
        values, ends_unclear = None, has_code(notes, "ends_unclear")
        if self._has_states and not (has_code(notes, "no_states") or ends_unclear):
            values = self._estimator._estimate(self._interval, self._names)
            if not any(log.unlike() for log in self._logs.values()):
                return replace(values, notes=(*notes, *values.notes)), None

        gamma, rewards = self._estimator.gamma, self._reward_range
        episodes = concatenate_episodes([log.counted_episodes() for log in self._logs.values()])
        if ends_unclear:  # After the longest episodes there may be more rewards, or nothing.
            episodes = episodes._replace(
                terminated=episodes.length < episodes.length.max(initial=0)
            )
            extremes = min(rewards.least, 0.0), max(rewards.greatest, 0.0)
            rewards = RewardRange(*extremes, *extremes, terminates=True)
        source = StartFromEpisodes(episodes, gamma, rewards)
        start = source.estimate(self._interval)
        if values is not None:
            notes += [_UNLIKE_NOTE, *source.notes(), *values.notes]
            return replace(values, start=start, notes=tuple(notes)), source
        values = StateValues(
            start=start,
            gamma=gamma,
            confidence=self._interval.confidence,
            n_steps=self._n_steps,
            n_episodes=self._n_ended,
            notes=(*notes, *source.notes()),
            _reward_range=rewards,
            _span=float(np.ptp(episodes.discounted_reward)) if episodes.n else 0.0,
            _has_states=False,
        )
        return values, source

    def result(self, run_notes: RunNotes, notes: list[Note], precise: bool) -> Evaluation:
        """``notes`` say how the run ended."""
        values, source = self.values(run_notes)
        trajectory = None
        if self._buffer and values._has_states:
            unlike = [note for note in values.notes if note.code == "unlike_envs"]
            steps = self._buffer.steps().with_origin(
                notes=(*run_notes.of_steps, *unlike), policy_notes=run_notes.of_policy
            )
            trajectory = Trajectory._of(steps, self._names)
            values = with_markov_check(values, self._estimator, trajectory._steps)
        logs = self._logs.values()
        if any(log.left_a_long_one() for log in logs):
            notes = [*notes, _LONG_NOTE]
        episodes = concatenate_episodes([log.counted_games() for log in logs])
        if not self._interval.return_range:
            if trajectory is None:
                values = values._with_notes(*heavy_tail_notes("return", episodes.reward))
            else:
                values = values._with_notes(*heavy_reward_notes(trajectory._steps))
        if any(log.monitor_differs() for log in logs):
            saw_all = not np.isnan(episodes.monitor_length).any()
            notes = [*notes, _MONITOR_NOTE if saw_all else _BLIND_MONITOR_NOTE]
        notes = [*notes, *self._left_out()]
        values = replace(values, notes=(*notes, *values.notes))
        return Evaluation(
            **{field.name: getattr(values, field.name) for field in fields(values)},
            converged=precise and not doubting(values.notes, START_VALUE),
            estimator=self._estimator,
            trajectory=trajectory,
            _episodes=episodes,
            _start_from_episodes=source,
            _rewards=[np.concatenate(own) for own in self._rewards.values()],
            _unfinished=[length for log in logs for length in log.unfinished()],
            _n_envs=max(map(len, self._streams.values()), default=1),
        )

    def _left_out(self) -> list[Note]:
        """Every episode that ended is counted, or is left out by a rule that this states."""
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
        return [Note("episodes_left_out", f"{text}{listed}.")]
