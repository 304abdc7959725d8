"""Reads what an RL Zoo run says of its environment, in ``config.yml`` and ``args.yml``."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gym_loop._base.extras import missing_extra


@dataclass(frozen=True, repr=False)
class PythonObject:
    """Stands for an object that a YAML file asks Python to make. It is never made."""

    name: str

    def __repr__(self) -> str:
        return self.name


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
        """That of the final model's file."""
        return self.env_id.replace("/", "-")


def find_run(model: Path) -> ZooRun | None:
    """Training puts the files in a folder named after the environment; the Hub, by the model."""
    beside = model.parent
    for folder in sorted([beside, *(path.parent for path in beside.glob("*/args.yml"))]):
        if (run := _read_run(folder)) and (folder == beside or folder.name == run.name):
            return run
    return None


def holds_object(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(holds_object, value.items()))
    if isinstance(value, list | tuple):
        return any(map(holds_object, value))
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
    """RL Zoo takes a name, a class, a dict from one to its arguments, or a list of those."""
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
    """Tuples and ordered dicts are data. Any other tag would import a module or call a function."""
    if tag == "tuple":
        return tuple(loader.construct_sequence(node, deep=True))
    if tag == "object/apply:collections.OrderedDict":
        return dict(*loader.construct_sequence(node, deep=True))
    return PythonObject(tag.rpartition(":")[2])
