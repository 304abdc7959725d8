"""Making environments, and looking into them."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import gymnasium as gym

from gym_loop._checks import is_from_sb3


def is_env(thing: object) -> bool:
    is_vec_env = is_from_sb3(thing) and hasattr(thing, "step_wait")
    return is_vec_env or isinstance(thing, gym.Env | gym.vector.VectorEnv)


@contextmanager
def opened(env: Any) -> Iterator[Any]:
    """``env`` itself; or the one that an id or a function makes, closed afterwards."""
    if is_env(env):
        yield env
        return
    if isinstance(env, str):
        made = gym.make(env, disable_env_checker=True)
    elif not (callable(env) and is_env(made := env())):
        raise TypeError(
            "env must be an id, a Gymnasium or SB3 environment, or a function that makes one, got "
            f"{env!r}"
        )
    with closing(made):
        yield made


def layers(env: Any) -> list[Any]:
    """``env`` and all that it wraps, from the outside in."""
    # Never vars(env): asking for an object's dict slows every later use of its attributes.
    if isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
        return [env, *layers(env.env)]
    return [env, *layers(env.venv)] if is_from_sb3(env) and hasattr(env, "venv") else [env]


def sub_envs(env: Any) -> list[Any]:
    """Those of a vector environment that are in this process."""
    found = getattr(layers(env)[-1], "envs", ())
    return list(filter(is_env, found)) if isinstance(found, list | tuple) else []


def resets_itself(env: Any) -> bool:
    """Whether the step after an episode's end is a reset."""
    return any(isinstance(layer, gym.wrappers.Autoreset) for layer in layers(env))


def refuse_double_feed(env: Any, estimator: object) -> None:
    """Data counted twice would halve every variance."""
    for layer in layers(env):
        if getattr(layer, "estimator", None) is estimator:
            raise ValueError(
                f"{layer} already feeds estimator={estimator!r}, which would see each step twice"
            )
    for sub_env in sub_envs(env):
        refuse_double_feed(sub_env, estimator)
