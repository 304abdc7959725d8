"""Views and records an SB3 ``VecEnv``, undoing what its wrappers do to observations and rewards."""

import itertools
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import (
    StackedObservations,
    SubprocVecEnv,
    VecEnv,
    VecFrameStack,
    VecMonitor,
    VecNormalize,
    VecTransposeImage,
)

from gym_loop._recording.ends import EndDetector, unclear_ends
from gym_loop._recording.envs import as_batched, layers, unbatch
from gym_loop._recording.recorder import UNKNOWN, Recorder
from gym_loop._recording.tap import Tap, tapped
from gym_loop._recording.vector import VectorRecorder
from gym_loop._recording.views import EnvView
from gym_loop._recording.wrappers import borrow


def normalizers(env: Any) -> list[Any]:
    """Each ``VecNormalize`` in ``env``, from the outside in."""
    return [layer for layer in layers(env) if isinstance(layer, VecNormalize)]


def tap_beneath(env: Any) -> AbstractContextManager[Tap]:
    """A tap on the first layer that is no ``VecNormalize``, whose ``save`` would pickle it."""
    return tapped(next(layer for layer in layers(env) if not isinstance(layer, VecNormalize)))


def normalize_raw(normalizer: VecNormalize, observation: Any) -> Any:
    """Normalise a raw observation. The statistics may be those of transposed images."""

    def fitted(part: Any, layer: Any, key: str | None) -> Any:
        shape = (layer.obs_rms if key is None else layer.obs_rms[key]).mean.shape
        turned = len(shape) == 3 and np.shape(part)[-3:] != shape
        return np.moveaxis(part, -1, -3) if turned else part

    return normalizer.normalize_obs(_replace(observation, normalizer, fitted, observation))


class VecEnvView(EnvView):
    """An SB3 ``VecEnv``. One that adapts another library may hide its environments."""

    def __init__(self, env: VecEnv) -> None:
        super().__init__(env, env.num_envs)
        self.raw, self.normalizers = RawObservations(env), normalizers(env)
        self.raw_space, self.no_raw = self.raw.space, self.raw.why_not_raw

    @cached_property
    def monitored(self) -> bool:
        return self.has_vec_monitor or bool(self.env.env_is_wrapped(Monitor)[0])

    @cached_property
    def has_vec_monitor(self) -> bool:
        return any(isinstance(layer, VecMonitor) for layer in layers(self.env))

    def hold_still(self, stack: ExitStack) -> None:
        super().hold_still(stack)
        self.raw.listen(stack)
        self.paused = [normalizer for normalizer in self.normalizers if normalizer.training]
        for normalizer in self.paused:
            borrow(stack, normalizer, training=False)

    def seed(self, seed: int) -> bool:
        """Seed the next reset. Returns whether the environment can be seeded."""
        with suppress(AttributeError, NotImplementedError):
            self.env.seed(seed)
            return True
        return False

    def reset_infos(self, of_step: Any = None) -> Any:
        """The infos of the latest resets.

        An adapter over another library puts all but the first in the step's infos.
        """
        chain = layers(self.env)
        if isinstance(chain[-1], VecEnv):
            return chain[-1].reset_infos
        adapter = [layer for layer in chain if isinstance(layer, VecEnv)][-1]
        return of_step or getattr(adapter, "reset_infos", None) or [{}]

    def _call_workers(self) -> Callable[..., Any] | None:
        core = layers(self.env)[-1]
        return core.env_method if isinstance(core, SubprocVecEnv) and not core.closed else None

    def _has(self, name: str) -> bool:
        with suppress(AttributeError, NotImplementedError):
            return bool(self.env.has_attr(name))
        return False

    def _get(self, name: str, env: int) -> Any:
        return self.env.get_attr(name, env)[0]

    def _ask_for_masks(self) -> Any:
        return np.stack(self.env.env_method("action_masks"))


class VecEnvRecorder:
    """Reports a ``VecEnv`` to a recorder for each environment, which the owner gives to `use`.

    It raises once many ends may be truncations, unless the owner ``minds_ends`` itself.

    Attributes:
        batch: The latest raw observations; None until there are any.
    """

    vector: VectorRecorder

    def __init__(self, env: VecEnv, minds_ends: bool = False) -> None:
        self.ends, self._owner_minds_ends = EndDetector(env.num_envs), minds_ends
        self.view = VecEnvView(env)
        self.raw = self.view.raw
        self.batch: Any = None
        self._innermost = self.view.normalizers[-1:]

    def use(self, recorders: list[Recorder]) -> None:
        self.vector = VectorRecorder(recorders, AutoresetMode.SAME_STEP)

    @property
    def observations(self) -> list[Any]:
        """The latest raw observation of each environment."""
        return [] if self.batch is None else unbatch(self.raw.space, self.batch)

    def reset(self, observations: Any) -> None:
        self.ends.reset()
        self.batch = self.raw.reset(observations)
        self.vector.reset(self.batch)

    def step(self, actions: Any, observations: Any, rewards: Any, dones: Any, infos: Any) -> None:
        """Report one step, with raw rewards and observations, and truncations told from
        terminations.
        """
        for normalizer in self._innermost:
            rewards = normalizer.get_original_reward()
        dones, rewards = dones.tolist(), rewards.tolist()
        self.ends.step(rewards, dones, infos)
        if not self._owner_minds_ends and self.ends.many_are_unclear:
            raise unclear_ends()
        terminated, truncated, lasts = list(dones), [False] * len(dones), {}
        for i in itertools.compress(itertools.count(), dones):
            if infos[i].get("TimeLimit.truncated"):
                terminated[i], truncated[i] = False, True
            if self.vector.recorders[i].needs_last(terminated[i]):
                lasts[i] = infos[i].get("terminal_observation", UNKNOWN)
        self.batch = self.raw.step(observations, dones, lasts)
        self.vector.step(actions, self.batch, rewards, terminated, truncated, infos, lasts)


class RawObservations:
    """Recovers a ``VecEnv``'s raw observations, by undoing its normalising and transposing.

    Stacked frames stay, and are stacked raw.

    Attributes:
        why_not_raw: Why that cannot be done, if so. Then the observations stay as they are.
        space: The space of one raw observation.
    """

    def __init__(self, env: Any) -> None:
        scalers = [layer for layer in normalizers(env) if layer.norm_obs]
        self.space = env.observation_space
        self._undone: list[Any] = []
        self._taps: dict[int, Tap] = {}
        self.why_not_raw, stack = "", None
        for layer in layers(env)[:-1]:
            inner, shown = layer.venv.observation_space, layer.observation_space
            if layer in scalers:
                scalers.remove(layer)
                self.space = _replace(self.space, layer, _unscaled, inner)
            elif isinstance(layer, VecTransposeImage) and not layer.skip:
                self.space = _replace(self.space, layer, _channels_last, self.space)
            elif scalers and isinstance(layer, VecFrameStack) and not stack and shown.shape:
                stack, self.space = layer.stacked_obs, inner
            elif isinstance(layer, VecFrameStack) and not scalers:
                continue
            elif changed := _changes(inner, shown, scalers):
                self.why_not_raw = (
                    f"a wrapper outside VecNormalize turns {changed}, so the raw observations "
                    "cannot be recovered: put that wrapper inside VecNormalize"
                )
                self.space, self._undone, stack = env.observation_space, [], None
                break
            elif inner != shown and not scalers:
                break  # What it shows is taken for the observation.
            else:
                continue
            self._undone.append(layer)

        self._frame, self._stack = self.space, None
        if stack:
            after = self._undone[
                [getattr(x, "stacked_obs", 0) for x in self._undone].index(stack) :
            ]
            first = stack.channels_first and not any(
                isinstance(x, VecTransposeImage) for x in after
            )
            order = "first" if first else "last"
            self._stack = StackedObservations(env.num_envs, stack.n_stack, self.space, order)
            self.space = self._stack.stacked_observation_space

    def listen(self, stack: ExitStack) -> None:
        """Until ``stack`` closes, hear the last observations that each normaliser is given."""
        for layer in self._undone:
            if isinstance(layer, VecNormalize):
                self._taps[id(layer)] = stack.enter_context(tap_beneath(layer))

    def reset(self, observations: Any) -> Any:
        observations = self._frames(observations)
        return self._stack.reset(observations) if self._stack else observations

    def step(self, observations: Any, dones: Any, lasts: dict[int, Any]) -> Any:
        """The raw batch. ``lasts``, the last observations of some episodes, become raw too."""
        for i, last in lasts.items():
            lasts[i] = self._last_frame(i, last)
        observations = self._frames(observations)
        if self._stack:
            known = {i: last for i, last in lasts.items() if last is not UNKNOWN}
            infos = [{"terminal_observation": known.get(i, x)} for i, x in enumerate(observations)]
            observations, infos = self._stack.update(observations, dones, infos)
            lasts.update({i: infos[i]["terminal_observation"] for i in known})
        return observations

    def _frames(self, observations: Any) -> Any:
        """The newest raw frame of each environment."""
        for layer in self._undone:
            if isinstance(layer, VecNormalize):
                observations = _replace(
                    observations, layer, lambda x, *_: x, layer.get_original_obs()
                )
            elif isinstance(layer, VecTransposeImage):
                observations = _replace(observations, layer, _transposed, observations)
        return observations

    def _last_frame(self, env: int, last: Any) -> Any:
        """The raw form of an episode's last observation, of which SB3 keeps only the outermost
        form.
        """
        for layer in self._undone:
            if last is UNKNOWN:
                break
            if isinstance(layer, VecFrameStack):
                stack = layer.stacked_obs
                last = np.split(last, stack.n_stack, axis=0 if stack.channels_first else -1)[-1]
            elif isinstance(layer, VecTransposeImage):
                last = _replace(last, layer, _transposed, last)
            elif (raw := self._taps[id(layer)].lasts.get(env)) is not None:
                last = _replace(last, layer, lambda x, *_: x, raw)
            else:
                last = UNKNOWN
        return last if last is UNKNOWN else as_batched(self._frame, last)


def _replace(whole: Any, layer: Any, change: Any, source: Any) -> Any:
    """``whole``, with each part that ``layer`` works on made by ``change`` from ``source``."""
    if not isinstance(whole, dict | spaces.Dict):
        return change(source, layer, None)
    keys: Any = layer.norm_obs_keys if isinstance(layer, VecNormalize) else layer.image_space_keys
    parts = {key: change(source[key], layer, key) if key in keys else x for key, x in whole.items()}
    return spaces.Dict(parts) if isinstance(whole, spaces.Dict) else parts


def _changes(inner: Any, shown: Any, scalers: list[VecNormalize]) -> str:
    """How a wrapper changes what has been normalised inside it, if it does."""
    keys = [key for layer in scalers for key in layer.norm_obs_keys or ()]
    if isinstance(inner, spaces.Dict) and isinstance(shown, spaces.Dict):
        return "" if all(shown.get(key) == inner[key] for key in keys) else f"{inner} into {shown}"
    return f"{inner} into {shown}" if scalers and inner != shown else ""


def _unscaled(space: Any, layer: Any, key: str | None) -> Any:
    """The space before ``VecNormalize``, which in a Dict overwrites the env's own image space."""
    if key is not None and len(space.shape) == 3:
        scaled = spaces.Box(-layer.clip_obs, layer.clip_obs, space.shape, np.float32)
        return spaces.Box(0, 255, space.shape, np.uint8) if space == scaled else space
    return space


def _channels_last(space: Any, *_: Any) -> Any:
    return spaces.Box(_transposed(space.low), _transposed(space.high), dtype=space.dtype)


def _transposed(image: Any, *_: Any) -> Any:
    return np.moveaxis(image, -3, -1)
