"""Reads what an RL Zoo run says of its environment, in ``config.yml`` and ``args.yml``."""

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gym_loop._base.extras import missing_extra


class PythonObject(str):
    """The name of an object that a YAML file asks Python to make. It is never made."""


@dataclass(frozen=True)
class ZooRun:
    """How a model was trained.

    Attributes:
        folder: Where the two YAML files are, and the statistics.
        env_id: The environment's id, without a module.
        env_kwargs: Its arguments.
        wrappers: The names of the wrappers and the frame stack around it.
        normalize: Whether a ``VecNormalize`` was around it too.
    """

    folder: Path
    env_id: str
    env_kwargs: dict[str, Any]
    wrappers: tuple[str, ...]
    normalize: bool

    @property
    def name(self) -> str:
        """The name of the final model's file."""
        return self.env_id.replace("/", "-")

    def refuse_wrappers(self) -> None:
        if self.wrappers:
            raise ValueError(
                f"the run was trained with {', '.join(self.wrappers)} (see "
                f"{self.folder / 'config.yml'}), which gym_loop does not apply: build that "
                "environment yourself, and evaluate in it the model that SB3's own load gives"
            )


def find_run(model: Path) -> ZooRun | None:
    """The RL Zoo run of a model, if any.

    Training puts its files in a folder named after the environment, and the Hub puts them beside
    the model.
    """
    beside = model.parent
    for folder in sorted([beside, *(path.parent for path in beside.glob("*/args.yml"))]):
        if (run := _read_run(folder)) and (folder == beside or folder.name == run.name):
            return run
    return None


def trained_keywords(runs: Iterable[ZooRun], env: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """The ``env_kwargs`` of the runs that trained on the id ``env``, under those ``given``."""
    wanted = []
    for run in runs:
        extras = [*run.wrappers, *(f"{key}={value!r}" for key, value in run.env_kwargs.items())]
        if isinstance(env, str) and env.rpartition(":")[2] == run.env_id:
            run.refuse_wrappers()
            wanted.append({key: x for key, x in run.env_kwargs.items() if key not in given})
        elif extras or isinstance(env, str):  # The user's own may well have those in it.
            trained = f"{run.env_id} with {', '.join(extras)}" if extras else run.env_id
            text = f"the run in {run.folder} was trained on {trained}, but {env} is used as it is"
            warnings.warn(text, stacklevel=4)
    first, *others = wanted or [{}]
    remedy = "give them with --env-kwargs, or in Python make env yourself"
    for other in others:
        if other != first:
            raise ValueError(f"the runs had different env_kwargs, {first} and {other}: {remedy}")
    if _holds_object(first):
        raise ValueError(f"the run's env_kwargs hold Python objects, {first}: {remedy}")
    if first:
        warnings.warn(f"the environment was made with the run's env_kwargs, {first}", stacklevel=4)
    return {**first, **given}


def _holds_object(value: object) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_holds_object, value.items() if isinstance(value, dict) else value))
    return isinstance(value, PythonObject)


def _read_run(folder: Path) -> ZooRun | None:
    if not ((folder / "config.yml").is_file() and (folder / "args.yml").is_file()):
        return None
    config, arguments = _read_yaml(folder / "config.yml"), _read_yaml(folder / "args.yml")
    if not (isinstance(arguments, dict) and {"algo", "env"} <= arguments.keys()):
        return None  # Another program's files.
    if not isinstance(config, dict):
        raise ValueError(f"{folder / 'config.yml'} must hold hyperparameters, got {config!r}")
    wrappers = [*_names(config.get("env_wrapper")), *_names(config.get("vec_env_wrapper"))]
    if (n_frames := config.get("frame_stack")) not in (None, 0, 1):
        wrappers.append(f"a stack of {n_frames} frames")
    return ZooRun(
        folder,
        env_id=str(arguments["env"]).rpartition(":")[2],
        env_kwargs=arguments.get("env_kwargs") or config.get("env_kwargs") or {},
        wrappers=tuple(wrappers),
        normalize=bool(config.get("normalize")),
    )


def _names(wrappers: Any) -> list[str]:
    """The names of some wrappers.

    RL Zoo takes a name, a class, a dict to its arguments, or a list.
    """
    if isinstance(wrappers, list | tuple | dict):
        return [name for wrapper in wrappers for name in _names(wrapper)]
    return [] if wrappers is None else [str(wrappers)]


def _read_yaml(path: Path) -> Any:
    try:
        import yaml
    except ImportError as error:
        raise missing_extra("Reading an RL Zoo run", "pyyaml", "sb3") from error

    loader = type("Loader", (yaml.SafeLoader,), {})
    yaml.add_multi_constructor("tag:yaml.org,2002:python/", _python_tag, Loader=loader)
    try:
        return yaml.load(path.read_text(encoding="utf-8"), loader)
    except (yaml.YAMLError, ValueError, TypeError) as error:
        raise ValueError(f"cannot read {path}: {error}") from error


def _python_tag(loader: Any, tag: str, node: Any) -> Any:
    """Read a Python tag as data: a tuple, an ordered dict, or else only the name of an object."""
    if tag == "tuple":
        return tuple(loader.construct_sequence(node, deep=True))
    if tag == "object/apply:collections.OrderedDict":
        return dict(*loader.construct_sequence(node, deep=True))
    return PythonObject(tag.rpartition(":")[2])
