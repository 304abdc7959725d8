"""Opens saved estimators."""

import os
import zipfile
from typing import Any

from gym_loop._archive import ArchiveError, read_archive
from gym_loop._checks import as_count
from gym_loop._estimators.base import Estimator
from gym_loop._estimators.choice import KINDS


def load(path: str | os.PathLike[str], *, max_bytes: int = 2**30) -> Estimator[Any]:
    """The estimator that ``save`` wrote to ``path``, ready to go on. No code in the file is run.

    Args:
        path: The file.
        max_bytes: A file that declares more than this, unpacked, is refused unread.

    Raises:
        ValueError: If the file is damaged, foreign, too large, or of a newer format.
    """
    max_bytes = as_count("max_bytes", max_bytes)
    with open(path, "rb") as file:
        try:
            saved = read_archive(zipfile.ZipFile(file), max_bytes)
            estimator = KINDS[saved["kind"]](**saved["settings"])
            estimator._restore(saved)
        except ArchiveError as error:
            raise ValueError(f"cannot load {path}: {error}") from None
        except Exception as error:  # Damage surfaces as nearly any type, from zipfile on.
            raise ValueError(
                f"cannot load {path}: it is damaged, or not a saved estimator ({error!r})"
            ) from error
    return estimator
