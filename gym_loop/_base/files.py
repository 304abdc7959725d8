"""Writes files so that nothing is lost: each whole or not at all, and never over another run's."""

import itertools
import os
import shutil
import uuid
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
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
    """Write the file beside its place first, and then put it there by one rename."""
    with drafted(target := Path(path).resolve(), write) as draft:
        move(draft, target)


def move(source: Path, target: Path) -> None:
    """Rename a file over any that is in its place.

    Windows renames no file that a reader has open, and ``np.load`` keeps its file open. It does let
    such a file be written, so there the bytes are copied, and ``source`` is left empty.
    """
    try:
        os.replace(source, target)
    except PermissionError:
        shutil.copyfile(source, target)
        source.write_bytes(b"")


def is_present(file: Path) -> bool:
    """Whether the file exists, and is not what `move` has left empty."""
    return file.exists() and file.stat().st_size > 0


def signature(file: Path | None) -> tuple[int, int, int] | None:
    """The inode, time and size of a file, which change whenever it is written; None if it is
    absent.
    """
    if file is None or not is_present(file):
        return None
    status = file.stat()
    return status.st_ino, status.st_mtime_ns, status.st_size


def set_aside(files: Iterable[Path], why: str | None, copy: bool = False) -> None:
    """Move files into ``previous/``, or into ``previous/2/`` if that has them, and warn ``why``."""
    present = list(filter(is_present, files))
    if not present:
        return
    previous = present[0].with_name("previous")
    places = itertools.chain([previous], (previous / str(n) for n in itertools.count(2)))
    place = next(x for x in places if not any((x / file.name).exists() for file in present))
    place.mkdir(parents=True, exist_ok=True)
    for file in present:
        if copy:
            with open(file, "rb") as original:
                write_whole(place / file.name, partial(shutil.copyfileobj, original))
        else:
            move(file, place / file.name)
    if why is not None:
        names = ", ".join(file.name for file in present if not file.name.startswith("."))
        warnings.warn(f"{why} Set aside in {place}: {names}.", stacklevel=2)
