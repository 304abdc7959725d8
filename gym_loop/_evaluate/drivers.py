"""Steps each kind of environment under a policy, and reports to recorders."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import AutoresetMode
from numpy.typing import ArrayLike

from gym_loop._base.notes import Note
from gym_loop._evaluate.user_metrics import Outcome, UserMetrics, read_outcome
from gym_loop._policies.base import Batch, Policy
from gym_loop._recording.envs import as_batched, batch, unbatch
from gym_loop._recording.recorder import UNKNOWN, Recorder
from gym_loop._recording.vector import VectorRecorder, info_of, last_info, whole_last_info
from gym_loop._recording.views import EnvView, VectorView
from gym_loop._steps.cache import row_of
from gym_loop._steps.states import State

_SCALED_NOTE = Note(
    "scaled_rewards",
    "The rewards are those of NormalizeReward, so values and returns are in its units, unless a "
    "Monitor inside it reports the returns. For the task's own, leave that wrapper out.",
)
UNDER_WAY = 0  # The number of a game that began before the rollout did.


class Report(NamedTuple):
    """What a Monitor said at the end of one of the agent's episodes; NaN for what it did not.

    Attributes:
        game: The number of the Monitor's episode that this was all or part of.
    """

    monitor_reward: float
    monitor_length: float
    game: int


def totals_differ(one: ArrayLike, other: ArrayLike) -> bool:
    """Whether returns and lengths differ by more than SB3's adding up in float32 explains."""
    return not np.allclose(one, other, rtol=1e-4, atol=1e-3)


class Driver:
    """Steps one kind of environment under a policy, and keeps count of its episodes.

    Attributes:
        has_masks: Whether the policy takes action masks, and gets them. Known after `start`.
        reports: For each environment, the numbers of each `Report` that has not been passed on.
        metrics: The user's own, which are read at each episode's end.
        outcomes: What those came to, beside each of the ``reports``.
        games: The number of the game that each environment is in.
        wanted: How many more games each environment is to finish.
        seeds: A seed for each game, if they are to have one.
        notes: What it has noticed of the environment.
        on_truncation: Is told which environment's episode was truncated, and its last observation
            as the policy would have seen it, if that is known.
    """

    has_masks = _monitor_differs = _monitor_missed_an_end = False
    seeds: Iterator[int] | None = None
    on_truncation: Callable[[int, Any], None] | None = None
    _infos: Any  # Those that came with the present observations.

    def __init__(self, view: EnvView) -> None:
        self.view, self.env, n_envs = view, view.env, view.n_envs
        self.reports: list[list[tuple[float, float, int]]] = [[] for _ in range(n_envs)]
        self.metrics: UserMetrics = {}
        self.outcomes: list[list[Outcome | None]] = [[] for _ in range(n_envs)]
        self._unread: dict[int, Exception] = {}  # Why an end that may be a life's has no outcome.
        self.games = [UNDER_WAY + 1] * n_envs
        self.wanted: list[float] = [math.inf] * n_envs
        self.notes = [_SCALED_NOTE] if view.keeps_reward_scale else []
        self._seed: int | None = None
        self._game_starts: list[int | None] = [None] * n_envs
        self._awaiting_reset: dict[int, bool] = {}  # Whether the end was reported as a game's.

    def start(self, recorders: list[Recorder], policy: Policy, seed: int | None) -> None:
        """Reset the environment.

        Under a wrapper that takes each life for an episode, a game may outlast that.
        """
        self._recorders, self._policy = recorders, policy
        before = [self._monitor_clock(env) for env in range(self.view.n_envs)]
        self._reset(seed)
        self.has_masks = policy.wants_masks and self.view.masks(self._infos) is not None
        for env, clock in enumerate(before):
            self._game_starts[env] = self._monitor_clock(env).game_start
            if clock.steps_in_game and clock.game_start == self._game_starts[env]:
                self.games[env] = UNDER_WAY

    def run(self, n_calls: int) -> None:
        """Call ``step`` this many times, or until no episode is wanted."""
        raise NotImplementedError

    def draw_starts(self, n_starts: int) -> list[State]:
        """Reset until at least ``n_starts`` start states have come. No step may follow."""
        starts: list[State] = []
        with suppress(RuntimeError):  # A Monitor may refuse a reset in mid-episode.
            while len(starts) < n_starts:
                self._reset(None)
                starts += [recorder.state for recorder in self._recorders]
        return starts

    def observations(self) -> list[Any]:
        """What each environment shows the policy now."""
        raise NotImplementedError

    def ends_are_unclear(self) -> bool:
        """Whether ends that were taken for terminations may well be truncations."""
        return False

    def _note_end(self, env: int, info: Any) -> None:
        """Record what the ``info`` of an episode's last step says, and whether a game has ended
        with it.
        """
        if self.metrics:
            self.outcomes[env].append(self._read_metrics(env, info))
        if not self.view.monitored:
            self.reports[env].append((math.nan, math.nan, self.games[env]))
            self._next_game(env)
            return
        monitor = info.get("episode", {})
        reward, length = (float(monitor.get(key, math.nan)) for key in "rl")
        self.reports[env].append((reward, length, self.games[env]))
        if monitor:
            self._next_game(env)
        self._awaiting_reset[env] = bool(monitor)
        if monitor and self.metrics:
            agents = self._recorders[env].episode_return, self._recorders[env].episode_length
            self._monitor_differs |= totals_differ((reward, length), agents)
            self._refuse_mixed_totals()

    def _refuse_mixed_totals(self) -> None:
        """Raise if functions of ``info`` would get totals on two scales."""
        is_mixed = self._monitor_differs and self._monitor_missed_an_end
        if is_mixed and any(map(callable, self.metrics.values())):
            raise ValueError(
                "the Monitor reports other returns than the agent gets, and does not see every "
                "episode end, so metrics would get a mixture of both in info['episode']: put the "
                "time limit inside the Monitor"
            )

    def _read_metrics(self, env: int, info: Any) -> Outcome | None:
        """Read the user's metrics at an episode's end.

        The end of a life need not have what they read, and only the reset shows that it was one. So
        the error of such an end waits until then.
        """
        recorder = self._recorders[env]
        try:
            return read_outcome(
                self.metrics,
                info,
                recorder.episode_return,
                recorder.episode_length,
                self.view.monitored,
            )
        except (TypeError, ValueError) as error:
            if not self.view.monitored or "episode" in info:
                raise
            self._unread[env] = error
            return None

    def _note_reset(self, env: int) -> None:
        """Settle an end that the Monitor did not report: it was a life's, unless the Monitor
        restarted.
        """
        reported, game_start = self._awaiting_reset.pop(env), self._monitor_clock(env).game_start
        error = self._unread.pop(env, None)
        if not reported and game_start != self._game_starts[env]:
            if error:
                raise error
            self._monitor_missed_an_end = True
            self._refuse_mixed_totals()
            self._next_game(env)
        self._game_starts[env] = game_start

    def _next_game(self, env: int) -> None:
        if self.games[env] != UNDER_WAY:
            self.wanted[env] -= 1
        self.games[env] += 1
        self._seed = next(self.seeds) if self.seeds else None

    def _monitor_clock(self, env: int) -> "MonitorClock":
        view = self.view
        if not (view.monitored and view.has("rewards") and view.has("total_steps")):
            return MonitorClock(None, 0)
        in_game = len(view.get("rewards", env))
        return MonitorClock(view.get("total_steps", env) - in_game, in_game)

    def _reset(self, seed: int | None) -> None:
        """Reset all environments, and report that."""
        raise NotImplementedError


class MonitorClock(NamedTuple):
    """The steps that a Monitor had seen when its present game began, and those since."""

    game_start: int | None
    steps_in_game: int


class EnvDriver(Driver):
    """Steps one Gymnasium environment, and resets it after each episode."""

    def observations(self) -> list[Any]:
        return [self._observation]

    def _reset(self, seed: int | None) -> None:
        self._observation, self._infos = self.env.reset(seed=seed)
        self._recorders[0].reset(self._observation)

    def run(self, n_calls: int) -> None:
        """Take up to ``n_calls`` steps. An action that the policy has cached costs one look-up."""
        recorder, act, step = self._recorders[0], self._policy.act, self.env.step
        observation, info = self._observation, self._infos
        mask, masked = None, self.has_masks
        known = ({} if masked else self._policy.known).get
        for _ in range(n_calls):
            if type(observation) is not int or (action := known(observation)) is None:
                if masked:
                    mask = self.view.masks(info)
                action = act(observation, recorder.state, mask, recorder.fresh)
            observation, reward, terminated, truncated, info = step(action)
            recorder.step(action, observation, reward, terminated, truncated, info)
            if terminated or truncated:
                self._note_end(0, info)
                if self.on_truncation and not terminated:
                    self.on_truncation(0, observation)
                (observation, info), self._seed = self.env.reset(seed=self._seed), None
                if self.view.monitored:
                    self._note_reset(0)
                if self._seed is not None:  # Only the reset has shown that a game begins.
                    (observation, info), self._seed = self.env.reset(seed=self._seed), None
                    self._game_starts[0] = self._monitor_clock(0).game_start
                recorder.reset(observation)
                if not self.wanted[0]:
                    break
        self._observation, self._infos = observation, info


class BatchDriver(Driver):
    """What Gymnasium's and SB3's vector environments have in common."""

    _observations: Any
    _vector: VectorRecorder

    def start(self, recorders: list[Recorder], policy: Policy, seed: int | None) -> None:
        self._idle = as_batched(
            self.view.action_space, copy.deepcopy(self.view.action_space).sample()
        )
        super().start(recorders, policy, seed)

    def run(self, n_calls: int) -> None:
        observations = raw = [None] * self.view.n_envs
        for _ in range(n_calls):
            if self._policy.reads_observations:
                observations = self.observations()
                raw = self._raw(observations)
            states, fresh = self._vector.present()
            masks = self.view.masks(self._infos) if self.has_masks else None
            shown = Batch(self._observations, observations, raw, states, masks, fresh)
            actions = [self._idle if a is None else a for a in self._policy.act_all(shown)]
            self._observations = self._step(batch(self.view.action_space, actions))
            for env in [env for env in self._awaiting_reset if not self._recorders[env].over]:
                self._note_reset(env)
            if self._seed is not None:
                self._reset(self._seed)
                self._seed, self._game_starts[0] = None, self._monitor_clock(0).game_start
            if max(self.wanted) <= 0:
                break

    def observations(self) -> list[Any]:
        return unbatch(self.view.observation_space, self._observations)

    def _raw(self, observations: list[Any]) -> list[Any]:
        """The observations as the environments made them, before any normalising."""
        return observations

    def _step(self, actions: Any) -> Any:
        raise NotImplementedError


class VectorEnvDriver(BatchDriver):
    """Steps a Gymnasium vector environment, in any autoreset mode."""

    view: VectorView
    _takes_reset_masks = True

    def _reset(self, seed: int | None) -> None:
        self._vector = VectorRecorder(self._recorders, self.view.autoreset_mode)
        self._observations, self._infos = self.env.reset(seed=seed)
        self._vector.reset(self._observations)

    def _step(self, actions: Any) -> Any:
        observations, rewards, terminated, truncated, infos = self.env.step(actions)
        self._vector.step(actions, observations, rewards, terminated, truncated, infos)
        self._infos, mode, monitored = infos, self._vector.mode, self.view.monitored
        read_info = whole_last_info if self.metrics else last_info
        for i in self._vector.ended:
            self._note_end(i, read_info(infos, i) if monitored or self.metrics else None)
            if self.on_truncation and not np.ravel(terminated)[i]:
                if mode is not AutoresetMode.SAME_STEP:
                    self.on_truncation(i, row_of(self.view.observation_space, observations, i))
                elif (last := self._vector.last_in(infos, i)) is not UNKNOWN:
                    self.on_truncation(i, last)
        if mode is AutoresetMode.DISABLED:
            return self._reset_those_over(observations)
        return observations

    def _reset_those_over(self, observations: Any) -> Any:
        """Reset the sub-environments whose episodes are over.

        If the environment can only be reset as a whole, they wait for the others.
        """
        over = np.array([recorder.over for recorder in self._recorders])
        if over.all():
            self._reset(None)
            return self._observations
        if not (over.any() and self._takes_reset_masks):
            return observations
        try:
            after, infos = self.env.reset(options={"reset_mask": over.copy()})
        except (TypeError, ValueError, NotImplementedError, AssertionError):
            if not self.view.is_native:
                raise
            self._takes_reset_masks = False
            return observations
        if self._vector.reset(after, over).all():
            self._takes_reset_masks, over = False, over | True
        if self.has_masks:
            self._infos = [info_of(infos if new else self._infos, i) for i, new in enumerate(over)]
        return after
