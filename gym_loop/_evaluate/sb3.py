"""Steps an SB3 ``VecEnv`` under a policy."""

from contextlib import ExitStack, suppress
from typing import Any

import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv, VecMonitor, is_vecenv_wrapped

from gym_loop._base.notes import Note
from gym_loop._evaluate.drivers import BatchDriver
from gym_loop._recording.envs import as_batched, layers
from gym_loop._recording.normalizers import borrow, freeze_in_workers
from gym_loop._recording.sb3 import VecEnvRecorder, normalizers, workers_of

_UNSEEDED_NOTE = Note(
    "unseeded",
    "The VecEnv cannot be seeded, so seed= does not make the run repeatable: seed it yourself.",
)


class VecEnvDriver(BatchDriver):
    def __init__(self, env: VecEnv) -> None:
        super().__init__(env, env.num_envs, env.observation_space, env.action_space)
        self._recorder = VecEnvRecorder(env)
        self.raw_space, self.normalized = self._recorder.raw.space, self._recorder.raw.normalized
        self.no_raw, self.notes = self._recorder.raw.obstacle, self._recorder.notes
        self.monitored = is_vecenv_wrapped(env, VecMonitor) or env.env_is_wrapped(Monitor)[0]

    def freeze(self, stack: ExitStack) -> None:
        super().freeze(stack)
        self.paused_normalizers = [x for x in normalizers(self.env) if x.training]
        for normalizer in normalizers(self.env):
            borrow(stack, normalizer, training=False)
        if envs := workers_of(self.env):

            def put(name: str, values: list[Any]) -> None:
                for i, value in enumerate(values):
                    envs.env_method("set_wrapper_attr", name, value, indices=i)

            self.notes += freeze_in_workers(
                stack, lambda name: envs.has_attr(name) and envs.get_attr(name), put
            )

    def _raw(self, observations: list[Any]) -> list[Any]:
        return self._recorder.observations

    def _attribute(self, env: int, name: str) -> Any:
        if is_vecenv_wrapped(self.env, VecMonitor):  # That sees every end, and has no such thing.
            raise AttributeError(name)
        return self.env.get_attr(name, env)[0]

    def _reset(self, seed: int | None) -> None:
        if seed is not None:
            try:
                self.env.seed(seed)
            except (AttributeError, NotImplementedError):
                self.notes.append(_UNSEEDED_NOTE)
        self._recorder.recorders = self._recorders
        self._observations = self.env.reset()
        self._recorder.reset(self._observations)
        if self._policy.wants_masks:
            self._source = MaskSource(self.env)
            self.has_masks = self._source.has_masks

    def _step(self, actions: Any) -> Any:
        observations, rewards, dones, infos = self.env.step(actions)
        self._recorder.step(actions, observations, rewards, dones, infos)
        if self.has_masks:
            self._source.step(dones, infos)
        for i in np.flatnonzero(dones).tolist():
            self._note_end(i, infos[i])
            last = infos[i].get("terminal_observation")
            if self.on_cut and infos[i].get("TimeLimit.truncated") and last is not None:
                self.on_cut(i, as_batched(self.observation_space, last))
        return observations

    def _masks(self) -> Any:
        return self._source.masks()


class MaskSource:
    """The action masks of a ``VecEnv`` that has just been reset: from a method, or from infos."""

    def __init__(self, env: VecEnv) -> None:
        self._env, self._by_method = env, False
        with suppress(AttributeError, NotImplementedError):  # An adapter may hide its envs.
            self._by_method = env.has_attr("action_masks")
        self._infos = self._reset_infos()
        self.has_masks = self._by_method or "action_mask" in self._infos[0]

    def step(self, dones: Any, infos: Any) -> None:
        self._infos = list(infos)
        for i in np.flatnonzero(dones).tolist():
            self._infos[i] = self._reset_infos(infos)[i]

    def masks(self) -> Any:
        if self._by_method:
            return np.stack(self._env.env_method("action_masks"))
        return np.stack([info["action_mask"] for info in self._infos])

    def _reset_infos(self, of_step: Any = None) -> Any:
        """An adapter over another library has only the first, and puts later ones in the step's."""
        chain = layers(self._env)
        if isinstance(chain[-1], VecEnv):
            return chain[-1].reset_infos
        adapter = [layer for layer in chain if isinstance(layer, VecEnv)][-1]
        return of_step or getattr(adapter, "reset_infos", None) or [{}]
