"""Turns the words after ``--policy`` into policies, by name."""

import re
import warnings
from argparse import Namespace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np


class Source(NamedTuple):
    """What a policy is called, and its file; None for the random policy."""

    name: str
    file: Path | None

    @property
    def is_model(self) -> bool:
        return self.file is not None and self.file.suffix.lower() == ".zip"


def names_policy(word: str) -> bool:
    is_file = word.lower().endswith((".npy", ".zip"))
    return word == "random" or is_file or bool(_models_in(Path(word).expanduser()))


def find_sources(words: list[str]) -> list[Source]:
    """A folder stands for its models, which go by their own names if it is the only folder."""
    folders = [word for word in words if word != "random" and Path(word).expanduser().is_dir()]
    sources = []
    for word in words:
        path = Path(word).expanduser()
        if not names_policy(word):
            raise ValueError(
                "--policy must be random, an .npy file, a .zip file or a folder with .zip files "
                f"in it, got {word!r}"
            )
        if word == "random":
            sources.append(Source(word, None))
        elif word in folders:
            prefix = Path(word if len(folders) > 1 else "")
            sources += [Source(str(prefix / file.stem), file) for file in _models_in(path)]
        elif path.is_file():
            sources.append(Source(word, path))
        else:
            raise FileNotFoundError(f"no such file: {word}")
    names = [source.name for source in sources]
    return [
        Source(f"{name} ({position})" if names.count(name) > 1 else name, file)
        for position, (name, file) in enumerate(sources, 1)
    ]


def _models_in(folder: Path) -> list[Path]:
    files = [file for file in folder.glob("[!.]*") if Source("", file).is_model]
    return sorted(files, key=_natural_order)


def _natural_order(file: Path) -> list[Any]:
    parts = re.split(r"(\d+)", file.stem)
    return [int(part) if part.isdecimal() else part for part in parts]


def load_policies(
    sources: list[Source], arguments: Namespace, keywords: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The policies by name, and what their runs add to the environment's ``keywords``."""
    models = [source for source in sources if source.is_model]
    algos = _for_each("--algo", arguments.algo, models)
    statistics = _for_each("--vec-normalize", arguments.vec_normalize, models)
    policies: dict[str, Any] = {}
    runs = []
    for source in sources:
        name, file = source
        if file is None:
            policies[name] = "random"
        elif source.is_model:
            from gym_loop.sb3._loading import open_policy, refuse_wrappers
            from gym_loop.sb3._zoo import find_run

            run = find_run(file)
            if run and run.env_id == arguments.env_id.rpartition(":")[2]:
                refuse_wrappers(file, run)
                runs.append(run)
            elif run:  # The user's own id may well have the run's wrappers in it.
                _warn_of_other_env(run, arguments.env_id)
            given = False if str(statistics[name]).lower() == "false" else statistics[name]
            policies[name] = open_policy(file, run, algos[name], given)
        else:
            policies[name] = _read_array(file)
    return policies, _trained_keywords(runs, keywords) if runs else {}


def _for_each(option: str, given: list[str], models: list[Source]) -> dict[str, str | None]:
    names = [model.name for model in models]
    if given and (not names or len(given) not in (1, len(names))):
        raise ValueError(f"give {option} once, or once for each .zip, got {given} for {names}")
    if len(given) > 1:
        return dict(zip(names, given, strict=True))
    return dict.fromkeys(names, given[0] if given else None)


def _warn_of_other_env(run: Any, env_id: str) -> None:
    extras = [*run.wrappers, *(f"{key}={value!r}" for key, value in run.env_kwargs.items())]
    trained = f"{run.env_id} with {', '.join(extras)}" if extras else run.env_id
    text = f"the run in {run.folder} was trained on {trained}, but {env_id} is used as it is"
    warnings.warn(text, stacklevel=1)


def _trained_keywords(runs: list[Any], given: dict[str, Any]) -> dict[str, Any]:
    """The runs' ``env_kwargs``, but for those that are ``given``."""
    from gym_loop.sb3._zoo import holds_object

    first, *others = (
        {key: value for key, value in run.env_kwargs.items() if key not in given} for run in runs
    )
    for other in others:
        if other != first:
            raise ValueError(
                f"the models were trained with different env_kwargs, {first} and {other}: "
                "choose with --env-kwargs"
            )
    if holds_object(first):
        raise ValueError(
            f"the run's env_kwargs hold Python objects, which are not loaded: {first}: "
            "give those with --env-kwargs"
        )
    if first:
        warnings.warn(f"the environment was made with the run's env_kwargs, {first}", stacklevel=1)
    return first


def _read_array(file: Path) -> Any:
    try:
        return np.load(file, allow_pickle=False)
    except (ValueError, EOFError) as error:
        raise ValueError(f"{file} is not an .npy array of numbers") from error
