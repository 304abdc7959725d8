"""Raw transitions from an SB3 ``VecEnv``, whatever wraps it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv, VecMonitor, is_vecenv_wrapped

from gym_loop._rollout.drivers import BatchDriver
from gym_loop._sources.envs import unbatch
from gym_loop._sources.recorder import UNKNOWN, Recorder
from gym_loop._sources.vector import actions_for
from gym_loop.sb3._raw import RawObservations, normalizers


class VecEnvRecorder:
    """Reports a ``VecEnv`` to a recorder for each environment, which the owner sets."""

    def __init__(self, env: VecEnv) -> None:
        self.recorders: list[Recorder] = []
        self.raw, self._action_space = RawObservations(env), env.action_space
        self.observations: list[Any] = []  # The latest raw one of each environment.
        self._innermost = normalizers(env)[-1:]

    def reset(self, observations: Any) -> None:
        self.observations = unbatch(self.raw.space, self.raw.reset(observations))
        for recorder, observation in zip(self.recorders, self.observations, strict=True):
            recorder.reset(observation)

    def step(self, actions: Any, observations: Any, rewards: Any, dones: Any, infos: Any) -> None:
        for normalizer in self._innermost:
            rewards = normalizer.get_original_reward()
        dones, rewards, lasts = dones.tolist(), rewards.tolist(), {}
        if True in dones:  # Only a cut needs the last observation, unless steps are kept.
            lasts = {
                i: info.get("terminal_observation", UNKNOWN)
                for i, (info, recorder) in enumerate(zip(infos, self.recorders, strict=True))
                if dones[i] and not recorder.blind
                if recorder.holding or info.get("TimeLimit.truncated")
            }
        observations = unbatch(self.raw.space, self.raw.step(observations, dones, lasts))
        self.observations = observations
        taken = actions_for(self.recorders, self._action_space, actions)
        for i, recorder in enumerate(self.recorders):
            if dones[i]:
                cut = bool(infos[i].get("TimeLimit.truncated"))
                recorder.roll_over(
                    taken[i], lasts.get(i), rewards[i], not cut, cut, observations[i]
                )
            else:
                recorder.step(taken[i], observations[i], rewards[i], False, False)


class VecEnvDriver(BatchDriver):
    def __init__(self, env: VecEnv) -> None:
        super().__init__(env, env.num_envs, env.observation_space, env.action_space)
        self._recorder = VecEnvRecorder(env)
        self.raw_space, self.normalized = self._recorder.raw.space, self._recorder.raw.normalized
        self.monitored = is_vecenv_wrapped(env, VecMonitor) or env.env_is_wrapped(Monitor)[0]

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Statistics that moved would change the policy while it is measured."""
        with ExitStack() as stack:
            for normalizer in normalizers(self.env):
                stack.callback(setattr, normalizer, "training", normalizer.training)
                normalizer.training = False
            yield

    def _raw(self, observations: list[Any]) -> list[Any]:
        return self._recorder.observations

    def _attribute(self, env: int, name: str) -> Any:
        if is_vecenv_wrapped(self.env, VecMonitor):  # That sees every end, and has no such thing.
            raise AttributeError(name)
        return self.env.get_attr(name, env)[0]

    def _reset(self, seed: int | None) -> None:
        if seed is not None:
            self.env.seed(seed)
        self._recorder.recorders = self._recorders
        self._recorder.reset(observations := self.env.reset())
        self._infos = self.env.unwrapped.reset_infos
        self._by_method = self._policy.wants_masks and self.env.has_attr("action_masks")
        self.has_masks = self._by_method or "action_mask" in self._infos[0]
        self._observations = observations

    def _step(self, actions: Any) -> Any:
        observations, rewards, dones, infos = self.env.step(actions)
        self._recorder.step(actions, observations, rewards, dones, infos)
        self._infos = list(infos)
        for i in np.flatnonzero(dones).tolist():
            self._note_end(i, infos[i])
            self._infos[i] = self.env.unwrapped.reset_infos[i]
        return observations

    def _masks(self) -> Any:
        if self._by_method:
            return np.stack(self.env.env_method("action_masks"))
        return np.stack([info["action_mask"] for info in self._infos])
