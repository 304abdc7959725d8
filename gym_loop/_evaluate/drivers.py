"""Steps each kind of environment under a policy, and reports to recorders."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode

from gym_loop._base.notes import Note
from gym_loop._policies.base import Batch, Policy
from gym_loop._recording.envs import batch, single_spaces, unbatch
from gym_loop._recording.normalizers import freeze, freeze_in_workers
from gym_loop._recording.recorder import UNKNOWN, Recorder
from gym_loop._recording.vector import VectorRecorder, info_of

_OF_A_MONITOR = "get_episode_rewards"


UNDER_WAY = 0  # The number of a game that began before the rollout did.


class Report(NamedTuple):
    """What an environment said at the end of one of the agent's episodes; NaN for what it did not.

    Attributes:
        game: The number of the Monitor's episode that this was all or part of.
    """

    success: float
    monitor_reward: float
    monitor_length: float
    game: int


class Driver:
    """One kind of environment.

    Attributes:
        observation_space: What the policy sees, in one environment.
        raw_space: What states are made from.
        normalized: Whether the environment normalises observations.
        monitored: Whether an SB3 ``Monitor`` says where episodes really end.
        has_masks: Whether it gives action masks. Known after `start`.
        reports: For each environment, those that have not been passed on.
        games: The number of the game that each environment is in.
        wanted: How many more games each environment is to finish.
        seeds: A seed for each game, if they are to have one.
        no_raw: Why the observations cannot be had as the environments made them, if so.
        notes: What it has noticed of the environment.
        on_cut: Is told which environment's episode was cut, and its last observation as the policy
            would have seen it, if that is known.
    """

    normalized = monitored = has_masks = False
    seeds: Iterator[int] | None = None
    on_cut: Callable[[int, Any], None] | None = None
    no_raw = ""

    def __init__(self, env: Any, n_envs: int, observation_space: Any, action_space: Any) -> None:
        self.env, self.n_envs, self.action_space = env, n_envs, action_space
        self.observation_space = self.raw_space = observation_space
        self.reports: list[list[Report]] = [[] for _ in range(n_envs)]
        self.games = [UNDER_WAY + 1] * n_envs
        self.wanted: list[float] = [math.inf] * n_envs
        self.notes: list[Note] = []
        self._seed: int | None = None
        self._game_starts: list[int | None] = [None] * n_envs
        self._awaiting_reset: dict[int, bool] = {}  # Whether the end was reported as a game's.

    def freeze(self, stack: ExitStack) -> None:
        """Until ``stack`` closes: statistics that moved would change the policy meanwhile."""
        self.notes += freeze(stack, self.env)

    def start(self, recorders: list[Recorder], policy: Policy, seed: int | None) -> None:
        """Reset. Under a wrapper that takes each life for an episode, a game outlasts that."""
        self._recorders, self._policy = recorders, policy
        before = [self._monitor_clock(env) for env in range(self.n_envs)]
        self._reset(seed)
        for env, clock in enumerate(before):
            self._game_starts[env] = self._monitor_clock(env).game_start
            if clock.steps_in_game and clock.game_start == self._game_starts[env]:
                self.games[env] = UNDER_WAY

    def run(self, n_calls: int) -> None:
        """Call ``step`` this many times, or until no episode is wanted."""
        raise NotImplementedError

    def observations(self) -> list[Any]:
        """What each environment shows the policy now."""
        raise NotImplementedError

    def _note_end(self, env: int, info: Any) -> None:
        success = info.get("is_success")
        monitor = info.get("episode", {}) if self.monitored else {}
        self.reports[env].append(
            Report(
                math.nan if success is None else float(bool(success)),
                float(monitor.get("r", math.nan)),
                float(monitor.get("l", math.nan)),
                self.games[env],
            )
        )
        if monitor or not self.monitored:
            self._next_game(env)
        if self.monitored:
            self._awaiting_reset[env] = bool(monitor)

    def _note_reset(self, env: int) -> None:
        """An end that the Monitor did not see was a life's, unless the reset has restarted it."""
        reported, game_start = self._awaiting_reset.pop(env), self._monitor_clock(env).game_start
        if not reported and game_start != self._game_starts[env]:
            self._next_game(env)
        self._game_starts[env] = game_start

    def _next_game(self, env: int) -> None:
        if self.games[env] != UNDER_WAY:
            self.wanted[env] -= 1
        self.games[env] += 1
        self._seed = next(self.seeds) if self.seeds else None

    def _monitor_clock(self, env: int) -> "MonitorClock":
        if self.monitored:
            with suppress(AttributeError, NotImplementedError):  # An adapter may hide its envs.
                in_game = len(self._attribute(env, "rewards"))
                return MonitorClock(self._attribute(env, "total_steps") - in_game, in_game)
        return MonitorClock(None, 0)

    def _attribute(self, env: int, name: str) -> Any:
        """That of one environment, or of a wrapper round it."""
        raise NotImplementedError

    def _reset(self, seed: int | None) -> None:
        """Reset all environments, and report that."""
        raise NotImplementedError


class MonitorClock(NamedTuple):
    """The steps that a Monitor had seen when its present game began, and those since."""

    game_start: int | None
    steps_in_game: int


class EnvDriver(Driver):
    def __init__(self, env: gym.Env[Any, Any]) -> None:
        super().__init__(env, 1, env.observation_space, env.action_space)
        self.monitored = env.has_wrapper_attr(_OF_A_MONITOR)

    def observations(self) -> list[Any]:
        return [self._observation]

    def _attribute(self, env: int, name: str) -> Any:
        return self.env.get_wrapper_attr(name)

    def _reset(self, seed: int | None) -> None:
        self._observation, self._info = self.env.reset(seed=seed)
        self._recorders[0].reset(self._observation)
        by_method = self.env.has_wrapper_attr("action_masks")
        self._masks = self.env.get_wrapper_attr("action_masks") if by_method else None
        self.has_masks = by_method or "action_mask" in self._info

    def run(self, n_calls: int) -> None:
        recorder, act, step = self._recorders[0], self._policy.act, self.env.step
        observation, info = self._observation, self._info
        mask, masked = None, self._policy.wants_masks and self.has_masks
        known = ({} if masked else self._policy.known).get
        for _ in range(n_calls):
            if type(observation) is not int or (action := known(observation)) is None:
                if masked:
                    mask = self._masks() if self._masks else info["action_mask"]
                action = act(observation, recorder.state, mask, recorder.fresh)
            observation, reward, terminated, truncated, info = step(action)
            recorder.step(action, observation, reward, terminated, truncated)
            if terminated or truncated:
                self._note_end(0, info)
                if self.on_cut and not terminated:
                    self.on_cut(0, observation)
                (observation, info), self._seed = self.env.reset(seed=self._seed), None
                if self.monitored:
                    self._note_reset(0)
                if self._seed is not None:  # Only the reset has shown that a game begins.
                    (observation, info), self._seed = self.env.reset(seed=self._seed), None
                    self._game_starts[0] = self._monitor_clock(0).game_start
                recorder.reset(observation)
                if not self.wanted[0]:
                    break
        self._observation, self._info = observation, info


class BatchDriver(Driver):
    """What Gymnasium's and SB3's vector environments have in common."""

    _observations: Any

    def start(self, recorders: list[Recorder], policy: Policy, seed: int | None) -> None:
        self._idle = copy.deepcopy(self.action_space).sample()
        super().start(recorders, policy, seed)

    def run(self, n_calls: int) -> None:
        for _ in range(n_calls):
            observations = self.observations()
            shown = Batch(
                self._observations,
                observations,
                self._raw(observations),
                [None if recorder.over else recorder.state for recorder in self._recorders],
                self._masks() if self._policy.wants_masks and self.has_masks else None,
                [recorder.fresh for recorder in self._recorders],
            )
            actions = [self._idle if a is None else a for a in self._policy.act_all(shown)]
            self._observations = self._step(batch(self.action_space, actions))
            for env in [env for env in self._awaiting_reset if not self._recorders[env].over]:
                self._note_reset(env)
            if self._seed is not None:
                self._reset(self._seed)
                self._seed, self._game_starts[0] = None, self._monitor_clock(0).game_start
            if max(self.wanted) <= 0:
                break

    def observations(self) -> list[Any]:
        return unbatch(self.observation_space, self._observations)

    def _raw(self, observations: list[Any]) -> list[Any]:
        """As the environments made them."""
        return observations

    def _step(self, actions: Any) -> Any:
        raise NotImplementedError

    def _masks(self) -> Any:
        raise NotImplementedError


class VectorEnvDriver(BatchDriver):
    def __init__(self, envs: Any) -> None:
        super().__init__(envs, envs.num_envs, *single_spaces(envs))
        self.monitored, self._takes_reset_masks = self._all_have(_OF_A_MONITOR), True

    def freeze(self, stack: ExitStack) -> None:
        super().freeze(stack)
        if isinstance(envs := self.env.unwrapped, gym.vector.AsyncVectorEnv):
            self.notes += freeze_in_workers(
                stack, lambda name: self._all_have(name) and envs.get_attr(name), envs.set_attr
            )

    def _all_have(self, name: str) -> bool:
        own = isinstance(self.env.unwrapped, gym.vector.SyncVectorEnv | gym.vector.AsyncVectorEnv)
        return own and all(self.env.unwrapped.call("has_wrapper_attr", name))

    def _attribute(self, env: int, name: str) -> Any:
        return self.env.unwrapped.get_attr(name)[env]

    def _reset(self, seed: int | None) -> None:
        self._recorder = VectorRecorder(self.env, self._recorders)
        observations, infos = self.env.reset(seed=seed)
        self._recorder.reset(observations)
        self._info_masks = _masks_in(infos)
        self._by_method = self._policy.wants_masks and self._all_have("action_masks")
        self.has_masks = self._by_method or self._info_masks is not None
        self._observations = observations

    def _step(self, actions: Any) -> Any:
        idle = [recorder.over for recorder in self._recorders]
        observations, rewards, terminated, truncated, infos = self.env.step(actions)
        self._recorder.step(actions, observations, rewards, terminated, truncated, infos)
        self._info_masks, mode = _masks_in(infos), self._recorder.mode
        for i in np.flatnonzero(np.logical_or(terminated, truncated)).tolist():
            if not idle[i]:
                info = info_of(infos, i)
                self._note_end(i, info.get("final_info") or info)
                if self.on_cut and not np.ravel(terminated)[i]:
                    if mode is not AutoresetMode.SAME_STEP:
                        self.on_cut(i, unbatch(self.observation_space, observations)[i])
                    elif (last := self._recorder._last(infos, i)) is not UNKNOWN:
                        self.on_cut(i, last)
        if mode is AutoresetMode.DISABLED:
            return self._reset_those_over(observations)
        return observations

    def _reset_those_over(self, observations: Any) -> Any:
        """Where the environment can only be reset as a whole, they wait for the others."""
        over = np.array([recorder.over for recorder in self._recorders])
        if over.all():
            self._reset(None)
            return self._observations
        if not (over.any() and self._takes_reset_masks):
            return observations
        try:
            after, infos = self.env.reset(options={"reset_mask": over.copy()})
        except (TypeError, ValueError, NotImplementedError, AssertionError):
            if isinstance(self.env.unwrapped, gym.vector.SyncVectorEnv | gym.vector.AsyncVectorEnv):
                raise
            self._takes_reset_masks = False
            return observations
        if self._recorder.reset(after, over).all():
            self._takes_reset_masks, over = False, over | True
        if self._info_masks is not None:
            self._info_masks = np.array(self._info_masks)
            for i in np.flatnonzero(over).tolist():
                self._info_masks[i] = info_of(infos, i)["action_mask"]
        return after

    def _masks(self) -> Any:
        if self._by_method:
            return np.stack(self.env.unwrapped.call("action_masks"))
        return self._info_masks


def _masks_in(infos: Any) -> Any:
    if isinstance(infos, dict):
        return infos.get("action_mask")
    if all("action_mask" in info for info in infos):
        return np.stack([info["action_mask"] for info in infos])
    return None
