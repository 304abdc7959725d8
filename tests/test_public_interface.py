"""Pins what programs may rely on. Add to public_interface.txt freely; never take from it."""

import importlib
import inspect
import re
from pathlib import Path

import pytest

import gym_loop
from gym_loop._cli.arguments import make_parser

MODULES = ["gym_loop", *(f"gym_loop.{name}" for name in ("vector", "bounds", "plotting", "sb3"))]
# Users get these, and do not make them.
RESULTS = {
    "Note",
    "MarkovCheck",
    "ActionValues",
    "StateValues",
    "Evaluation",
    "Comparison",
    "CriticCheck",
    "Calibration",
    "Interrupted",
    "Estimator",
}


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def members(name, kind):
    for base in (base for base in kind.__mro__ if base.__module__.startswith("gym_loop")):
        assigned = re.findall(r"self\.([a-z]\w*)(?=[\w\[\], :|.]* = )", inspect.getsource(base))
        for member in {*vars(base), *assigned, *vars(base).get("__annotations__", ())}:
            if not member.startswith("_"):
                found = getattr(kind, member, None)
                yield f"{name}.{member}{signature(found) if callable(found) else ''}"


def interface():
    for module in map(importlib.import_module, MODULES):
        public = {name for name in vars(module) if not name.startswith("_")}
        assert public - {"sb3", "plotting"} <= set(module.__all__)
        for name in module.__all__:
            thing, path = getattr(module, name), f"{module.__name__}.{name}"
            yield path + (signature(thing) if callable(thing) and name not in RESULTS else "")
            if inspect.isclass(thing):
                yield from members(path, thing)
    for command, parser in make_parser()._subparsers._group_actions[0].choices.items():
        for action in parser._actions[1:]:
            for name in action.option_strings or [action.dest]:
                yield f"gym-loop {command} {name}={action.default}"


def test_the_public_interface_is_as_released():
    pytest.importorskip("stable_baselines3")
    pinned = Path(__file__).with_name("public_interface.txt").read_text().splitlines()
    assert sorted(set(interface())) == pinned


def test_every_other_module_is_private():
    package = Path(gym_loop.__file__).parent
    paths = (path.relative_to(package).with_suffix("").parts for path in package.rglob("*.py"))
    public = {parts for parts in paths if not any(part.startswith("_") for part in parts)}
    assert public == {("vector",), ("bounds",), ("plotting",)}


def test_the_keys_of_json():
    comparison = gym_loop.compare({"a": "random", "b": "random"}, "FrozenLake-v1", n_steps=9)
    data = comparison.to_dict()
    assert (
        " ".join(data) == "best results differences notes note_codes contenders estimates n_steps"
    )
    assert " ".join(data["differences"][0]) == "a b value stderr low high count"
    assert " ".join(data["results"]["a"]["states"][0]) == "state value stderr low high count"
    assert " ".join(data["results"]["a"]) == (
        "start states gamma confidence n_steps n_episodes notes note_codes converged "
        "episode_return discounted_return episode_length success_rate"
    )
