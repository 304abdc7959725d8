"""Writes a file whole or not at all: beside its place first, and then by one rename."""

import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

DRAFTS = ".gym_loop-*.tmp"  # What only a kill leaves behind.


@contextmanager
def drafted(path: Path, write: Callable[[BinaryIO], object]) -> Iterator[Path]:
    """A finished file to rename to ``path``. An error of the system names ``path``."""
    draft = path.with_name(DRAFTS.replace("*", uuid.uuid4().hex))
    try:
        with open(draft, "xb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        yield draft
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from error
    finally:
        draft.unlink(missing_ok=True)


def write_whole(path: str | os.PathLike[str], write: Callable[[BinaryIO], object]) -> None:
    with drafted(target := Path(path).resolve(), write) as draft:
        os.replace(draft, target)
