"""One training method, as the models of its several seeds."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from gym_loop._saved.files import is_path, models_in, one_file


class Seeds:
    """One method, trained several times. In `compare`, each of its models gives one sample.

    Args:
        policies: A list with a policy for each seed, in any form that `evaluate` takes. That may
            be the path of a saved model, or of a folder with one model in it. In place of the
            list, a folder with one model for each seed will do.

    Attributes:
        policies: The policy of each seed, or the path of its file.
    """

    def __init__(self, policies: Iterable[Any] | str | os.PathLike[str]) -> None:
        if isinstance(policies, str | os.PathLike) and Path(policies).expanduser().is_dir():
            policies = models_in(Path(policies).expanduser())
        if isinstance(policies, str | Mapping) or not isinstance(policies, Iterable):
            raise TypeError(
                f"Seeds takes a list of trained policies, or a folder of them, got {policies!r}"
            )
        self.policies = tuple(one_file(x) if is_path(x) else x for x in policies)
        if len(self.policies) < 2:
            raise ValueError(f"Seeds needs two or more policies, got {len(self.policies)}")
        files = [x.resolve() for x in self.policies if isinstance(x, Path)]
        if twice := [file for file in files if files.count(file) > 1]:
            raise ValueError(f"Seeds has the file {twice[0]} twice, but each seed counts once")
