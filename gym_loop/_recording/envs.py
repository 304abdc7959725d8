"""Makes environments, refuses those that cannot be recorded, and batches their observations."""

import math
import reprlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.spaces import Space

from gym_loop._base.extras import is_from_sb3
from gym_loop._recording.overwrites import CopyAtTruncation
from gym_loop._steps.states import StateFn

STATE_FN_ADVICE = (
    "pass a state_fn, a function from an observation to a discrete state, such as the cell of a "
    "grid. For an array whose floats repeat exactly, state_fn=tuple will do"
)


def is_env(thing: object) -> bool:
    is_vec_env = is_from_sb3(thing) and hasattr(thing, "step_wait")
    return is_vec_env or isinstance(thing, gym.Env | gym.vector.VectorEnv)


@contextmanager
def opened(env: Any, n_envs: int = 1, wrap: Callable[[Any], Any] | None = None) -> Iterator[Any]:
    """``env`` itself; or ``n_envs`` of what an id or a function makes, closed afterwards.

    Each of several copies is given to ``wrap`` first.
    """
    if is_env(env) and n_envs == 1:
        yield env
        return
    if is_env(env):
        raise ValueError(
            f"n_envs={n_envs} makes copies, so env must be an id or a function that makes one "
            f"environment, got {env!r}"
        )
    with ExitStack() as stack:
        copies = [stack.enter_context(closing(_made(env))) for _ in range(n_envs)]
        if n_envs == 1:
            yield copies[0]
            return
        if not isinstance(copies[0], gym.Env) or isinstance(copies[0], gym.vector.VectorEnv):
            raise ValueError(f"n_envs={n_envs} needs single environments, got {copies[0]!r}")
        makers: Any = [
            lambda copy=copy: CopyAtTruncation(copy) for copy in map(wrap or (lambda x: x), copies)
        ]
        envs = gym.vector.SyncVectorEnv(makers, autoreset_mode=gym.vector.AutoresetMode.SAME_STEP)
        yield envs
        envs.closed = True  # The stack closes each copy.


def _made(env: Any) -> Any:
    if isinstance(env, str):
        return gym.make(env, disable_env_checker=True)
    if not (callable(env) and is_env(made := env())):
        raise TypeError(
            "env must be an id, a Gymnasium or SB3 environment, or a function that makes one, got "
            f"{env!r}"
        )
    return made


def layers(env: Any) -> list[Any]:
    """``env`` and all that it wraps, from the outside in."""
    # Never vars(env): asking for an object's dict slows every later use of its attributes.
    if isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
        return [env, *layers(env.env)]
    return [env, *layers(env.venv)] if is_from_sb3(env) and hasattr(env, "venv") else [env]


def sub_envs(env: Any) -> list[Any]:
    """The sub-environments of a vector environment that are in this process."""
    found = getattr(layers(env)[-1], "envs", ())
    return list(filter(is_env, found)) if isinstance(found, list | tuple) else []


def cores(env: Any) -> list[Any]:
    """The innermost environments in this process."""
    return [layers(each)[-1] for each in sub_envs(env) or [env]]


def refuse_shared_env(env: Any) -> None:
    """Raise if one object is in several slots, which would each get steps that others had begun."""
    if len(set(map(id, innermost := cores(env)))) < len(innermost):
        raise ValueError(
            f"one environment object is in several slots of {env!r}: have each function make its "
            "own, as in `lambda: gym.make(...)`, not `lambda: env`"
        )


def refuse_double_feed(env: Any, estimator: object) -> None:
    """Raise if a wrapper of ``env`` already feeds this estimator.

    Data counted twice would halve every variance.
    """
    for layer in layers(env):
        if getattr(layer, "estimator", None) is estimator:
            raise ValueError(
                f"{layer} already feeds estimator={estimator!r}, which would see each step twice"
            )
    for sub_env in sub_envs(env):
        refuse_double_feed(sub_env, estimator)


_ARRAYS = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def leaves(space: Space[Any]) -> list[Any]:
    """The spaces that Dicts and Tuples are made of, at any depth; any other stands for itself."""
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return [space]
    parts = space.values() if isinstance(space, spaces.Dict) else space
    return [leaf for part in parts for leaf in leaves(part)]


def is_discrete(space: spaces.Space[Any]) -> bool:
    """Whether a space is discrete by its type.

    In any other, the observations may still be states.
    """
    if isinstance(space, _ARRAYS):
        return np.dtype(space.dtype).kind in "iub"
    if isinstance(space, spaces.Dict | spaces.Tuple | spaces.OneOf):
        parts = space.values() if isinstance(space, spaces.Dict) else space.spaces
        return all(map(is_discrete, parts))
    return isinstance(space, spaces.Text)


def has_floats(space: spaces.Space[Any]) -> bool:
    return any(isinstance(leaf, spaces.Box) and not is_discrete(leaf) for leaf in leaves(space))


def not_discrete(observation: Any) -> ValueError:
    return ValueError(
        f"the observation {reprlib.repr(observation)} is not discrete: {STATE_FN_ADVICE}"
    )


def check_state_fn(state_fn: StateFn | None) -> None:
    if state_fn is not None and not callable(state_fn):
        raise TypeError(f"state_fn must be a function of the observation, got {state_fn!r}")


def unbatch(space: Space[Any], batch: Any) -> list[Any]:
    """Each environment's part of a batch, where ``space`` is that of one part.

    Gymnasium's ``iterate`` needs the batched space, which a native environment may lack, and gives
    NumPy's integers, which are slow as states.
    """
    if type(batch) is not np.ndarray:
        if isinstance(space, spaces.Dict) and isinstance(batch, Mapping):
            parts = [unbatch(space[key], batch[key]) for key in space]
            return [dict(zip(space, one, strict=True)) for one in zip(*parts, strict=True)]
        if isinstance(space, spaces.Tuple):
            return list(zip(*map(unbatch, space, batch), strict=True))
        if not hasattr(batch, "__array__"):
            return list(batch)
        batch = np.asarray(batch)
    return batch.tolist() if batch.ndim == 1 else list(batch)


def batch(space: Space[Any], parts: list[Any]) -> Any:
    """The opposite of `unbatch`, in the space's own type unless that would change a number.

    Gymnasium's ``concatenate`` refuses actions that one environment takes, such as a bare number
    for a ``Box`` of one, and wraps integers round that do not fit.
    """
    if isinstance(space, spaces.Dict):
        return {key: batch(space[key], [part[key] for part in parts]) for key in space}
    if isinstance(space, spaces.Tuple):
        return tuple(
            batch(part_space, [part[i] for part in parts]) for i, part_space in enumerate(space)
        )
    if not isinstance(space, _ARRAYS):
        return tuple(parts)
    try:
        given = np.array(parts).reshape(len(parts), *space.shape or ())
    except ValueError:  # They differ in shape, as a bare number and an array of one do.
        given = np.array([np.reshape(part, space.shape or ()) for part in parts])
    cast = given.astype(space.dtype)
    return cast if cast.dtype.kind == "f" or (cast == given).all() else given


def as_batched(space: Space[Any], observation: Any) -> Any:
    """One observation in the types that a batch gives it. An episode's last comes unbatched."""
    if isinstance(space, spaces.Dict):
        return {key: as_batched(part, observation[key]) for key, part in space.items()}
    is_array = type(observation) is np.ndarray and observation.ndim and isinstance(space, _ARRAYS)
    if is_array and (observation.dtype, observation.shape) == (space.dtype, space.shape):
        return observation
    return unbatch(space, batch(space, [observation]))[0]


def success_of(info: Any) -> float:
    """``info["is_success"]`` as a number, or the mean of several; NaN if there is none."""
    try:
        success = float(np.mean(np.asarray(info.get("is_success"), dtype=float)))
    except (TypeError, ValueError):  # Whatever it is, it must not stop training.
        return math.nan
    return success if abs(success) <= np.finfo(np.float32).max else math.nan
