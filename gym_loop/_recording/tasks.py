"""Whether two environments are one task, as far as their arguments and wrappers show."""

import inspect
from contextlib import suppress
from typing import Any, NamedTuple

import gymnasium as gym

from gym_loop._recording.envs import layers
from gym_loop._recording.views import EnvView
from gym_loop._recording.wrappers import describe
from gym_loop._steps.states import short_name

_NOT_OF_THE_TASK = ("self", "env", "venv", "render_mode", "seed", "rank", "verbose")
_UNDONE = ("VecNormalize", "VecTransposeImage")


class _Fact(NamedTuple):
    """A class, or one of its arguments; and whether it surely bears on the task, or only may."""

    text: str
    is_sure: bool


def difference(training: EnvView, other: EnvView) -> str:
    """What shows that ``training`` is not the task of ``other``, if anything does.

    Any wrapper of training's may shape the task. One that only ``other`` has is taken to watch,
    unless its kind says otherwise.
    """
    if training.time_limit != other.time_limit:
        return f"has a time limit of {training.time_limit}, not {other.time_limit}"
    ours, theirs = (set().union(*view.at_each_level(_facts)) for view in (training, other))
    if extra := sorted(fact.text for fact in ours - theirs):
        return f"has {extra[-1]}"
    lacking = sorted(fact.text for fact in theirs - ours if fact.is_sure)
    return f"lacks {lacking[0]}" if lacking else ""


def _facts(env: Any) -> set[_Fact]:
    *outer, core = layers(env)
    facts = _facts_of(core, is_sure=True) if isinstance(core, gym.Env) else set()
    for layer, wrapper in zip(outer, describe(env), strict=True):
        if not (wrapper.is_harmless or wrapper.name in _UNDONE):
            changes = wrapper.changes_observations or wrapper.changes_rewards or wrapper.skip > 1
            facts |= _facts_of(layer, changes or isinstance(layer, gym.ActionWrapper))
    return facts


def _facts_of(layer: Any, is_sure: bool) -> set[_Fact]:
    """Most classes keep an argument under its own name, and Gymnasium records the others."""
    name, parameters = type(layer).__name__, inspect.signature(type(layer).__init__).parameters
    given = dict(getattr(layer, "_saved_kwargs", {}))
    if isinstance(layer, gym.Env) and layer is layer.unwrapped:
        if layer.spec:
            given |= {key: x.default for key, x in parameters.items()} | layer.spec.kwargs
        given["P"] = getattr(layer, "P", None)  # A toy-text environment keeps only its table.
    for key in parameters:
        given.setdefault(key, getattr(layer, key, getattr(layer, f"_{key}", None)))
    facts = {_Fact(name, is_sure)}
    for key in given.keys() - _NOT_OF_THE_TASK:
        if code := getattr(given[key], "__code__", None):
            given[key] = code.co_code, [x for x in code.co_consts if isinstance(x, int | float)]
        with suppress(TypeError, ValueError):  # Other objects cannot be compared.
            facts.add(_Fact(f"{name}({key}={short_name(given[key])})", is_sure))
    return facts
