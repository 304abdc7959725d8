"""Which files hold policies, and what those are called. Nothing here runs a file's code."""

import base64
import io
import json
import os
import pickle
import zipfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from gym_loop._base.histories import EVALUATIONS, TRAINING
from gym_loop._base.text import natural_order

# What our callbacks, SB3's and RL Zoo keep beside the models.
_COMPANIONS = (
    *(TRAINING, EVALUATIONS, "training_sums.npz", "previous"),
    *("*normalize*.pkl", "*replay_buffer*.pkl", "*monitor.csv", "args.yml", "config.yml", ".*"),
)


class Header(NamedTuple):
    """What a model's file says of its latest call of ``learn``.

    Attributes:
        networks: The module of its policy's class.
        start_time: When that call began.
        last_observation: What it saw last; None if that is not plain arrays.
    """

    networks: str
    start_time: float
    last_observation: Any


class _ArraysOnly(pickle.Unpickler):
    """Runs no code from a file, which may be one that the user has not asked to load."""

    def find_class(self, module: str, name: str) -> Any:
        is_numpy = module.partition(".")[0] == "numpy"
        if (is_numpy and name in ("_frombuffer", "_reconstruct", "ndarray", "dtype")) or (
            module,
            name,
        ) == ("collections", "OrderedDict"):
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"{module}.{name} is no array")


def header_of(file: Path) -> Header | None:
    """The `Header` of a saved model; None unless SB3 saved the file."""
    return _header(file.absolute(), file.stat().st_mtime_ns) if file.is_file() else None


@lru_cache(1024)  # Each model of a folder asks about all the others.
def _header(file: Path, _changed: int) -> Header | None:
    try:
        with zipfile.ZipFile(file) as archive:
            data = json.loads(archive.read("data"))
        seen = None
        with suppress(pickle.UnpicklingError, KeyError, TypeError):
            pickled = base64.b64decode(data["_last_obs"][":serialized:"])
            seen = _ArraysOnly(io.BytesIO(pickled)).load()
        return Header(data["policy_class"].get("__module__"), data["start_time"], seen)
    except Exception:  # Damage surfaces as nearly any type.
        return None


def is_model(policy: Any) -> bool:
    """Whether a policy is the file of a saved model. SB3 adds no ``.zip`` to a name with a dot."""
    return isinstance(policy, Path) and (policy.suffix.lower() == ".zip" or bool(header_of(policy)))


def models_in(folder: Path) -> list[Path]:
    return sorted(filter(is_model, folder.glob("[!.]*")), key=lambda x: natural_order(_name(x)))


def _name(file: Path) -> str:
    return file.stem if file.suffix.lower() == ".zip" else file.name


def as_file(path: str | os.PathLike[str]) -> Path:
    """The file that a path names. As for SB3's ``load``, the ending ``.zip`` may be left out."""
    given = Path(path).expanduser()
    for file in (given, Path(f"{given}.zip")):
        if file.is_file():
            return file
    if given.is_dir():
        why = "give the file of one model" if models_in(given) else "it holds no saved model"
        raise IsADirectoryError(f"{path} is a folder: {why}")
    hint = ". The only policy with a name is 'random'" if str(path).isalpha() else ""
    raise FileNotFoundError(f"no such file: {path}{hint}")


def one_file(path: str | os.PathLike[str]) -> Path:
    """The file that a path names, or the only model in the folder that it names."""
    models = models_in(Path(path).expanduser())
    return models[0] if len(models) == 1 else as_file(path)


def by_name(policies: Any) -> tuple[dict[Any, Any], list[str]]:
    """Each policy, or the `Path` of its file; and why a folder's other contents are left out.

    In a list, a file goes by its path, and any other policy by its position. A folder stands for
    its models, which go by their own names if it is the only folder.
    """
    if isinstance(policies, Mapping):
        return {name: one_file(x) if is_path(x) else x for name, x in policies.items()}, []
    if not isinstance(policies, Iterable | os.PathLike):
        raise TypeError(f"policies must be a dict, a list or a folder, got {policies!r}")
    given = [policies] if isinstance(policies, str | os.PathLike) else list(policies)
    n_folders = sum(any(models_in(Path(x).expanduser())) for x in given if is_path(x))
    found: list[tuple[Any, Any]] = []
    left_out = []
    for position, policy in enumerate(given):
        if not is_path(policy):
            found.append((policy if isinstance(policy, str) else position, policy))
        elif models := models_in(folder := Path(policy).expanduser()):
            prefix = Path(policy if n_folders > 1 else "")
            found += [(str(prefix / _name(file)), file) for file in models]
            left_out += _others_in(folder)
        else:
            found.append((os.fspath(policy), as_file(policy)))
    names = [name for name, _ in found]
    return {
        f"{name} ({number})" if names.count(name) > 1 else name: policy
        for number, (name, policy) in enumerate(found, 1)
    }, left_out


def is_path(policy: Any) -> bool:
    return isinstance(policy, str | os.PathLike) and policy != "random"


def _others_in(folder: Path) -> list[str]:
    """A sentence for each thing in a folder that is neither one of its models nor a known
    companion.
    """
    others = [x for x in sorted(folder.iterdir()) if not any(map(x.match, _COMPANIONS))]
    files = [f"{x} is not a saved SB3 model" for x in others if x.is_file() and not is_model(x)]
    return files + [f"{x} is a folder, with models of its own" for x in others if models_in(x)]
