"""Steps each kind of environment under a policy, and reports to recorders."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers.vector import DictInfoToList

from gym_loop._policies.base import Batch, Policy
from gym_loop._sources.envs import batch, layers, single_spaces, unbatch
from gym_loop._sources.recorder import Recorder
from gym_loop._sources.vector import VectorRecorder, info_of

_OF_A_MONITOR = "get_episode_rewards"


class Driver:
    """One kind of environment.

    Attributes:
        observation_space: What the policy sees, in one environment.
        raw_space: What states are made from.
        normalized: Whether the environment normalises observations.
        monitored: Whether an SB3 ``Monitor`` says where episodes really end.
        has_masks: Whether it gives action masks. Known after `start`.
        reports: For each environment and each end of an episode, its ``is_success`` and the
            Monitor's return and length, with NaN for what was not given.
        wanted: How many more episodes each environment is to finish.
        seeds: A seed for each episode, if they are to have one.
    """

    normalized = monitored = has_masks = False
    seeds: Iterator[int] | None = None

    def __init__(self, env: Any, n_envs: int, observation_space: Any, action_space: Any) -> None:
        self.env, self.n_envs, self.action_space = env, n_envs, action_space
        self.observation_space = self.raw_space = observation_space
        self.reports: list[list[float]] = [[] for _ in range(n_envs)]
        self.wanted: list[float] = [math.inf] * n_envs
        self._seed: int | None = None

    @contextmanager
    def in_use(self) -> Iterator[None]:
        yield

    def start(self, recorders: list[Recorder], policy: Policy, seed: int | None) -> None:
        raise NotImplementedError

    def run(self, n_calls: int) -> None:
        """Call ``step`` this many times, or until no episode is wanted."""
        raise NotImplementedError

    def _note_end(self, env: int, info: Any) -> None:
        success = info.get("is_success")
        game = info.get("episode", {}) if self.monitored else {}
        report = math.nan if success is None else bool(success), game.get("r"), game.get("l")
        self.reports[env] += [math.nan if x is None else float(x) for x in report]
        if game or not self.monitored:  # Otherwise only a life was lost.
            self.wanted[env] -= 1
            self._seed = next(self.seeds) if self.seeds else None


class EnvDriver(Driver):
    def __init__(self, env: gym.Env[Any, Any]) -> None:
        super().__init__(env, 1, env.observation_space, env.action_space)
        self.monitored = env.has_wrapper_attr(_OF_A_MONITOR)

    def start(self, recorders: list[Recorder], policy: Policy, seed: int | None) -> None:
        (self._recorder,), self._policy = recorders, policy
        self._observation, self._info = self.env.reset(seed=seed)
        self._recorder.reset(self._observation)
        by_method = self.env.has_wrapper_attr("action_masks")
        self._masks = self.env.get_wrapper_attr("action_masks") if by_method else None
        self.has_masks = by_method or "action_mask" in self._info

    def run(self, n_calls: int) -> None:
        recorder, act, step = self._recorder, self._policy.act, self.env.step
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
                (observation, info), self._seed = self.env.reset(seed=self._seed), None
                recorder.reset(observation)
                if not self.wanted[0]:
                    break
        self._observation, self._info = observation, info


class BatchDriver(Driver):
    """What Gymnasium's and SB3's vector environments have in common."""

    def start(self, recorders: list[Recorder], policy: Policy, seed: int | None) -> None:
        self._recorders, self._policy = recorders, policy
        self._idle = self.action_space.sample()
        self._observations = self._reset(seed)

    def run(self, n_calls: int) -> None:
        for _ in range(n_calls):
            shown = Batch(
                self._observations,
                unbatch(self.observation_space, self._observations),
                [None if recorder.over else recorder.state for recorder in self._recorders],
                self._masks() if self._policy.wants_masks and self.has_masks else None,
                [recorder.fresh for recorder in self._recorders],
            )
            actions = [self._idle if a is None else a for a in self._policy.act_all(shown)]
            self._observations = self._step(batch(self.action_space, actions))
            if self._seed is not None:
                self._observations, self._seed = self._reset(self._seed), None
            if max(self.wanted) <= 0:
                break

    def _reset(self, seed: int | None) -> Any:
        raise NotImplementedError

    def _step(self, actions: Any) -> Any:
        raise NotImplementedError

    def _masks(self) -> Any:
        raise NotImplementedError


class VectorEnvDriver(BatchDriver):
    def __init__(self, envs: Any) -> None:
        if isinstance(envs, DictInfoToList):
            envs = envs.env
        if any(isinstance(layer, DictInfoToList) for layer in layers(envs)):
            raise ValueError(f"DictInfoToList must be the outermost wrapper, got env={envs!r}")
        super().__init__(envs, envs.num_envs, *single_spaces(envs))
        self.monitored, self._takes_reset_masks = self._all_have(_OF_A_MONITOR), True

    def _all_have(self, name: str) -> bool:
        own = isinstance(self.env.unwrapped, gym.vector.SyncVectorEnv | gym.vector.AsyncVectorEnv)
        return own and all(self.env.unwrapped.call("has_wrapper_attr", name))

    def _reset(self, seed: int | None) -> Any:
        self._recorder = VectorRecorder(self.env, self._recorders)
        observations, infos = self.env.reset(seed=seed)
        self._recorder.reset(observations)
        self._info_masks = infos.get("action_mask")
        self._by_method = self._policy.wants_masks and self._all_have("action_masks")
        self.has_masks = self._by_method or self._info_masks is not None
        return observations

    def _step(self, actions: Any) -> Any:
        idle = [recorder.over for recorder in self._recorders]
        observations, rewards, terminated, truncated, infos = self.env.step(actions)
        self._recorder.step(actions, observations, rewards, terminated, truncated, infos)
        self._info_masks, mode = infos.get("action_mask"), self._recorder.mode
        lasts = infos.get("final_info", infos) if mode is AutoresetMode.SAME_STEP else infos
        for i in np.flatnonzero(np.logical_or(terminated, truncated)).tolist():
            if not idle[i]:
                self._note_end(i, info_of(lasts, i) if isinstance(lasts, dict) else lasts[i] or {})
        if mode is AutoresetMode.DISABLED:
            return self._reset_those_over(observations)
        return observations

    def _reset_those_over(self, observations: Any) -> Any:
        """Where the environment can only be reset as a whole, they wait for the others."""
        over = np.array([recorder.over for recorder in self._recorders])
        if over.all():
            return self._reset(None)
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
            self._info_masks = np.where(over[:, None], infos["action_mask"], self._info_masks)
        return after

    def _masks(self) -> Any:
        if self._by_method:
            return np.stack(self.env.unwrapped.call("action_masks"))
        return self._info_masks
