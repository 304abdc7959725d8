"""Steps each kind of environment under a policy, and reports to recorders."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import concatenate, create_empty_array, iterate
from gymnasium.wrappers.vector import DictInfoToList

from gym_loop._policies.base import Batch, Policy
from gym_loop._sources.envs import layers
from gym_loop._sources.recorder import Recorder
from gym_loop._sources.vector_recorder import VectorRecorder


class Driver:
    """One kind of environment.

    Attributes:
        observation_space: What the policy sees, in one environment.
        raw_space: What states are made from.
        normalized: Whether the environment normalises observations.
        successes: For each environment, the ``is_success`` of its episodes; NaN where not given.
        has_masks: Whether it gives action masks. Known after `start`.
    """

    normalized = has_masks = False

    def __init__(self, env: Any, n_envs: int, observation_space: Any, action_space: Any) -> None:
        self.env, self.n_envs, self.action_space = env, n_envs, action_space
        self.observation_space = self.raw_space = observation_space
        self.successes: list[list[float]] = [[] for _ in range(n_envs)]

    @contextmanager
    def in_use(self) -> Iterator[None]:
        yield

    def start(self, recorders: list[Recorder], policy: Policy, seed: int | None) -> None:
        raise NotImplementedError

    def run(self, n_calls: int) -> None:
        """Call ``step`` this many times."""
        raise NotImplementedError

    def _note_success(self, env: int, success: Any) -> None:
        self.successes[env].append(math.nan if success is None else bool(success))


class EnvDriver(Driver):
    def __init__(self, env: gym.Env[Any, Any]) -> None:
        super().__init__(env, 1, env.observation_space, env.action_space)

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
                self._note_success(0, info.get("is_success"))
                observation, info = self.env.reset()
                recorder.reset(observation)
        self._observation, self._info = observation, info


class BatchDriver(Driver):
    """What Gymnasium's and SB3's vector environments have in common."""

    def start(self, recorders: list[Recorder], policy: Policy, seed: int | None) -> None:
        self._recorders, self._policy = recorders, policy
        self._batch_space = gym.vector.utils.batch_space(self.observation_space, self.n_envs)
        self._idle = self.action_space.sample()
        self._observations = self._reset(seed)

    def run(self, n_calls: int) -> None:
        for _ in range(n_calls):
            batch = Batch(
                self._observations,
                list(iterate(self._batch_space, self._observations)),
                [None if recorder.over else recorder.state for recorder in self._recorders],
                self._masks() if self._policy.wants_masks and self.has_masks else None,
                [recorder.fresh for recorder in self._recorders],
            )
            actions = [self._idle if a is None else a for a in self._policy.act_all(batch)]
            out: Any = create_empty_array(self.action_space, self.n_envs)
            self._observations = self._step(concatenate(self.action_space, actions, out))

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
        super().__init__(
            envs, envs.num_envs, envs.single_observation_space, envs.single_action_space
        )

    def _reset(self, seed: int | None) -> Any:
        self._recorder = VectorRecorder(self.env, self._recorders)
        observations, infos = self.env.reset(seed=seed)
        self._recorder.reset(observations)
        self._info_masks = infos.get("action_mask")
        call = getattr(self.env.unwrapped, "call", None)
        asked = self._policy.wants_masks and call
        self._by_method = bool(call and asked and all(call("has_wrapper_attr", "action_masks")))
        self.has_masks = self._by_method or self._info_masks is not None
        return observations

    def _step(self, actions: Any) -> Any:
        observations, rewards, terminated, truncated, infos = self.env.step(actions)
        self._recorder.step(actions, observations, rewards, terminated, truncated, infos)
        self._info_masks = infos.get("action_mask")
        ended = np.logical_or(terminated, truncated)
        last = (
            infos.get("final_info", {}) if self._recorder.mode is AutoresetMode.SAME_STEP else infos
        )
        for i in np.flatnonzero(ended).tolist():
            told = "is_success" in last and last["_is_success"][i]
            self._note_success(i, last["is_success"][i] if told else None)
        if self._recorder.mode is AutoresetMode.DISABLED and ended.any():
            observations, infos = self.env.reset(options={"reset_mask": ended})
            self._recorder.reset(observations, ended)
            if self._info_masks is not None:
                self._info_masks[ended] = infos["action_mask"][ended]
        return observations

    def _masks(self) -> Any:
        return (
            np.stack(self.env.unwrapped.call("action_masks"))
            if self._by_method
            else self._info_masks
        )
