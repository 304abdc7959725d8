"""All that is asked of an environment, other than to reset and step. `view_of` picks the class."""

import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from gym_loop._recording import wrappers
from gym_loop._recording.envs import layers, refuse_shared_env, sub_envs
from gym_loop._recording.wrappers import Wrapper
from gym_loop._steps.states import StateFn
from gym_loop._steps.steps import Origin


class EnvView:
    """What can be asked of one Gymnasium environment: its spaces, masks, wrappers and time limit.

    Attributes:
        observation_space, action_space: What the policy sees and does, in one environment.
        raw_space: What states are made from: the observations before any ``VecNormalize``.
        no_raw: Why those cannot be had, if so.
        normalizers: Each ``VecNormalize``, from the outside in.
        paused: Those that were learning until `hold_still`.
    """

    no_raw = ""
    normalizers: Sequence[Any] = ()
    paused: Sequence[Any] = ()

    def __init__(self, env: Any, n_envs: int = 1) -> None:
        refuse_shared_env(env)
        self.env, self.n_envs = env, n_envs
        self.observation_space = self._space("observation_space")
        self.action_space = self._space("action_space")
        self.raw_space = self.observation_space
        self._attributes: dict[str, bool] = {}

    def has(self, name: str) -> bool:
        """Whether every environment, or a wrapper round it, has this attribute."""
        if name not in self._attributes:
            self._attributes[name] = self._has(name)
        return self._attributes[name]

    def get(self, name: str, env: int = 0) -> Any:
        """An attribute of one environment, or None.

        To ask a worker for one that it lacks would kill it.
        """
        return self._get(name, env) if self.has(name) else None

    def masks(self, infos: Any) -> Any:
        """The action masks now: by method, else from the latest ``infos``; None if it has none."""
        if self.has("action_masks"):
            return self._ask_for_masks()
        if isinstance(infos, dict):
            return infos.get("action_mask")
        if all("action_mask" in info for info in infos):
            return np.stack([info["action_mask"] for info in infos])
        return None

    @cached_property
    def monitored(self) -> bool:
        """Whether an SB3 ``Monitor`` says where episodes really end."""
        return self.has("get_episode_rewards")

    @cached_property
    def stacks(self) -> list[list[Wrapper]]:
        """For each environment that can be seen, its wrappers from the outside in."""
        outer, *inners = self.at_each_level(wrappers.describe)
        return [outer + inner for inner in inners] or [outer]

    @property
    def time_limit(self) -> int | None:
        """The declared time limit; None if there is none, it cannot be seen, or the environments
        differ.
        """
        limits = set(map(wrappers.time_limit, self.stacks))
        return limits.pop() if len(limits) == 1 else None

    @property
    def observation_wrappers(self) -> list[Wrapper]:
        return [wrapper for wrapper in self.stacks[0] if wrapper.changes_observations]

    @property
    def reward_scalers(self) -> list[list[Wrapper]]:
        """Each environment's ``NormalizeReward`` wrappers; empty if none has any."""
        found = [[x for x in stack if x.reward_scale is not None] for stack in self.stacks]
        return found if any(found) else []

    @property
    def keeps_reward_scale(self) -> bool:
        """Whether rewards stay in the units of ``NormalizeReward`` even when it is held still."""
        return any(map(wrappers.needs_scaled_rewards, self.stacks))

    def at_each_level(self, function: Callable[[Any], Any]) -> list[Any]:
        """What ``function`` makes of the environment, and of each sub-environment."""
        return [function(self.env), *self._in_each(function)]

    def origin(self, state_fn: StateFn | None, by_state: bool = False) -> Origin:
        """The `Origin` of the steps that are taken here."""
        both_spaces = self.raw_space, self.action_space
        return Origin(*both_spaces, state_fn, by_state=by_state, time_limit=self.time_limit)

    def hold_still(self, stack: ExitStack) -> None:
        """Freeze the normalisers until ``stack`` closes, since moving statistics would change the
        policy.
        """
        if any(wrapper.normalizes for layers_of_one in self.stacks for wrapper in layers_of_one):
            hold = partial(
                wrappers.hold_still, holder=id(self), unscale=not self.keeps_reward_scale
            )
            release = partial(wrappers.release, holder=id(self))
            stack.callback(self.at_each_level, release)
            self.at_each_level(hold)

    def _in_each(self, function: Callable[[Any], Any]) -> list[Any]:
        """What ``function`` makes of each sub-environment that can be reached, wherever it is."""
        if (call := self._call_workers()) is None:
            return list(map(function, sub_envs(self.env)))
        call("__setattr__", _Visitor.NAME, _Visitor(function))
        answers = list(call(_Visitor.NAME))
        for answer in answers:
            if isinstance(answer, RuntimeError):
                raise answer
        return answers

    def _call_workers(self) -> Callable[..., Any] | None:
        """What calls a method of each environment, if they are in workers that still run."""
        return None

    def _space(self, name: str) -> Any:
        return getattr(self.env, name)

    def _has(self, name: str) -> bool:
        return bool(self.env.has_wrapper_attr(name))

    def _get(self, name: str, env: int) -> Any:
        return self.env.get_wrapper_attr(name)

    @cached_property
    def _mask_method(self) -> Any:
        return self.get("action_masks")

    def _ask_for_masks(self) -> Any:
        return self._mask_method()


class VectorView(EnvView):
    """What can be asked of a Gymnasium vector environment.

    Attributes:
        is_native: Whether it steps all at once by itself, with no sub-environments to ask.
    """

    def __init__(self, envs: Any) -> None:
        super().__init__(envs, envs.num_envs)
        self._core = layers(envs)[-1]
        self.is_native = not isinstance(self._core, SyncVectorEnv | AsyncVectorEnv)

    @property
    def autoreset_mode(self) -> Any:
        """The autoreset mode; None if it is not stated.

        Older Gymnasium shares one metadata among all of a kind.
        """
        return getattr(self._core, "autoreset_mode", self.env.metadata.get("autoreset_mode"))

    def _call_workers(self) -> Callable[..., Any] | None:
        running = isinstance(self._core, AsyncVectorEnv) and not self._core.closed
        return self._core.call if running else None

    def _space(self, name: str) -> Any:
        """The space of one sub-environment, which a native environment may have under the plain
        name.
        """
        return getattr(self.env, f"single_{name}" if hasattr(self.env, f"single_{name}") else name)

    def _has(self, name: str) -> bool:
        return not self.is_native and all(self._core.call("has_wrapper_attr", name))

    def _get(self, name: str, env: int) -> Any:
        return self._core.get_attr(name)[env]

    def _ask_for_masks(self) -> Any:
        return np.stack(self._core.call("action_masks"))


class _Visitor:
    """Runs a function on the environment in a worker.

    Gymnasium's and SB3's workers only call methods by name, and a name reaches only the outermost
    wrapper that has it. So this is set as a method, and finds its environment in the calling frame.
    """

    NAME = "_gym_loop_visitor"

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function

    def __call__(self) -> Any:
        try:
            known = sys._getframe(1).f_locals.values()
            env = next(x for x in known if isinstance(x, gym.Env) and hasattr(x, self.NAME))
            delattr(env, self.NAME)
            return self._function(env)
        except Exception as error:  # It would kill the worker, and the parent might hang.
            return RuntimeError(f"cannot look into the environment of a worker: {error!r}")
