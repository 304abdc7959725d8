"""Raw transitions from an SB3 ``VecEnv``, whatever normalises it."""

from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from stable_baselines3.common.vec_env import (
    StackedObservations,
    VecEnv,
    VecFrameStack,
    unwrap_vec_normalize,
)

from gym_loop._evaluation.drivers import BatchDriver
from gym_loop._sources.envs import layers
from gym_loop._sources.recorder import UNKNOWN, Recorder
from gym_loop._sources.vector_recorder import actions_for, unbatch


class VecEnvRecorder:
    """Reports a ``VecEnv`` to one recorder per environment, with ``VecNormalize`` undone.

    Attributes:
        space: The space of one raw observation.
        recorders: The recorders, which the owner sets.
    """

    def __init__(self, env: VecEnv) -> None:
        self.recorders: list[Recorder] = []
        self.space: Any = env.observation_space
        self.normalizer: Any = unwrap_vec_normalize(env)
        self.normalized = self.normalizer is not None and self.normalizer.norm_obs
        self._stack: Any = None
        if self.normalized:
            self._find_raw_space(env)
        self._batch_space = batch_space(self.space, env.num_envs)
        self._action_space = batch_space(env.action_space, env.num_envs)

    def _find_raw_space(self, env: VecEnv) -> None:
        normalizer, outer = self.normalizer, self.space
        inner, shown = normalizer.venv.observation_space, normalizer.observation_space
        above = layers(env)[: layers(env).index(normalizer)]
        stacks = [layer.stacked_obs for layer in above if isinstance(layer, VecFrameStack)]
        if isinstance(outer, spaces.Dict) and isinstance(inner, spaces.Dict):
            if all(outer.get(key) == shown[key] for key in normalizer.norm_obs_keys):
                raw = {key: inner[key] for key in normalizer.norm_obs_keys}
                self.space = spaces.Dict({**outer.spaces, **raw})
                return
        elif len(stacks) == 1 and outer == stacks[0].stacked_observation_space:
            order = "first" if stacks[0].channels_first else "last"
            self._stack = StackedObservations(env.num_envs, stacks[0].n_stack, inner, order)
            self.space = self._stack.stacked_observation_space
            return
        elif outer == shown:
            self.space = inner
            return
        raise ValueError(
            f"a wrapper outside VecNormalize turns {shown} into {outer}, so the raw observations "
            "cannot be recovered: put that wrapper inside VecNormalize"
        )

    def reset(self, observations: Any) -> None:
        observations = self._raw(observations)
        if self._stack:
            observations = self._stack.reset(observations)
        for recorder, observation in zip(
            self.recorders, unbatch(self._batch_space, observations), strict=True
        ):
            recorder.reset(observation)

    def step(self, actions: Any, observations: Any, rewards: Any, dones: Any, infos: Any) -> None:
        if self.normalizer is not None:
            observations, rewards = self._raw(observations), self.normalizer.get_original_reward()
        dones, rewards, lasts = dones.tolist(), rewards.tolist(), {}
        if True in dones:  # Only a cut needs the last observation, unless steps are kept.
            lasts = {
                i: self._raw_last(info)
                for i, info in enumerate(infos)
                if dones[i] and (info.get("TimeLimit.truncated") or self.recorders[i].holding)
            }
        if self._stack:
            observations = self._restack(observations, dones, lasts)
        taken = actions_for(self.recorders, self._action_space, actions)
        for i, observation in enumerate(unbatch(self._batch_space, observations)):
            if dones[i]:
                cut = bool(infos[i].get("TimeLimit.truncated"))
                last = lasts.get(i)
                self.recorders[i].roll_over(taken[i], last, rewards[i], not cut, cut, observation)
            else:
                self.recorders[i].step(taken[i], observation, rewards[i], False, False)

    def _raw(self, observations: Any) -> Any:
        if not self.normalized:
            return observations
        raw = self.normalizer.get_original_obs()
        if isinstance(raw, dict):
            return {**observations, **{key: raw[key] for key in self.normalizer.norm_obs_keys}}
        return raw

    def _raw_last(self, info: dict[str, Any]) -> Any:
        """The observation that an episode was cut at. SB3 keeps only its normalised form."""
        last = info.get("terminal_observation", UNKNOWN)
        if last is UNKNOWN or not self.normalized:
            return last
        space, statistics = self.normalizer.venv.observation_space, self.normalizer.obs_rms
        if isinstance(last, dict):
            raw = {k: self._unnormalize(last[k], rms, space[k]) for k, rms in statistics.items()}
            return UNKNOWN if any(part is UNKNOWN for part in raw.values()) else {**last, **raw}
        if self._stack:
            last = np.split(last, self._stack.n_stack, axis=self._stack.repeat_axis)[-1]
        return self._unnormalize(last, statistics, space)

    def _unnormalize(self, scaled: Any, statistics: Any, space: Any) -> Any:
        if not np.abs(scaled).max() < np.float32(self.normalizer.clip_obs):
            return UNKNOWN
        shift = scaled * np.sqrt(statistics.var + self.normalizer.epsilon)
        raw = shift + statistics.mean
        if space.dtype.kind != "f":
            return raw.round().astype(space.dtype)
        # Floats that stand for discrete states, such as 3 or 2/5, must come back exactly too.
        fractions = [float(Fraction(float(x)).limit_denominator(1000)) for x in raw.flat]
        simple = np.reshape(fractions, raw.shape)
        close = np.abs(raw - simple) <= 2e-7 * (np.abs(shift) + np.abs(raw))
        return np.where(close, simple, raw).astype(space.dtype)

    def _restack(self, observations: Any, dones: list[bool], lasts: dict[int, Any]) -> Any:
        """Stack raw frames as the ``VecFrameStack`` outside does normalised ones; ``lasts`` too."""
        known = {i: last for i, last in lasts.items() if last is not UNKNOWN}
        infos = [{"terminal_observation": known.get(i, x)} for i, x in enumerate(observations)]
        stacked, infos = self._stack.update(observations, dones, infos)
        lasts.update({i: infos[i]["terminal_observation"] for i in known})
        return stacked


class VecEnvDriver(BatchDriver):
    def __init__(self, env: VecEnv) -> None:
        super().__init__(env, env.num_envs, env.observation_space, env.action_space)
        self._recorder = VecEnvRecorder(env)
        self.raw_space, self.normalized = self._recorder.space, self._recorder.normalized

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Statistics that moved would change the policy while it is measured."""
        if (normalizer := self._recorder.normalizer) is None:
            yield
            return
        training, normalizer.training = normalizer.training, False
        try:
            yield
        finally:
            normalizer.training = training

    def _reset(self, seed: int | None) -> Any:
        if seed is not None:
            self.env.seed(seed)
        self._recorder.recorders = self._recorders
        self._recorder.reset(observations := self.env.reset())
        self._infos = self.env.unwrapped.reset_infos
        self._by_method = self._policy.wants_masks and self.env.has_attr("action_masks")
        self.has_masks = self._by_method or "action_mask" in self._infos[0]
        return observations

    def _step(self, actions: Any) -> Any:
        observations, rewards, dones, infos = self.env.step(actions)
        self._recorder.step(actions, observations, rewards, dones, infos)
        self._infos = list(infos)
        for i in np.flatnonzero(dones).tolist():
            self._note_success(i, infos[i].get("is_success"))
            self._infos[i] = self.env.unwrapped.reset_infos[i]
        return observations

    def _masks(self) -> Any:
        if self._by_method:
            return np.stack(self.env.env_method("action_masks"))
        return np.stack([info["action_mask"] for info in self._infos])
