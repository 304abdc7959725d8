"""Keeps two runs from writing to one folder.

The file ``.gym_loop_run`` names the run that the folder's files belong to, and the call of
``learn`` that may write there. A callback reads it before each write, so a run that has lost its
folder stops, and overwrites nothing. Where the file system has locks, a second process is refused
before it takes the folder.
"""

import os
import sys
import weakref
from pathlib import Path

from gym_loop._base.files import write_whole
from gym_loop._base.histories import OWNER

_LOCK = ".gym_loop_lock"


class FolderLock:
    """This process's lock on a folder. It lasts while anything refers to it, and no kill leaves it.

    Attributes:
        writers: By call of ``learn`` and history file, the identity of whoever writes that file.
    """

    def __init__(self, folder: Path) -> None:
        self.writers: dict[tuple[str, Path], int] = {}
        if sys.platform == "win32":
            return
        import fcntl

        descriptor = os.open(folder / _LOCK, os.O_RDWR | os.O_CREAT, 0o666)
        weakref.finalize(self, _unlock, descriptor, os.getpid())
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise _taken(folder) from None
        except OSError:  # Many cluster file systems have no locks.
            return


def _unlock(descriptor: int, process: int) -> None:
    import fcntl

    try:
        if os.getpid() == process:  # A forked worker shares the lock, and would keep it alive.
            fcntl.flock(descriptor, fcntl.LOCK_UN)
    except OSError:  # There was no lock.
        pass
    os.close(descriptor)


_locks: weakref.WeakValueDictionary[tuple[int, Path], FolderLock] = weakref.WeakValueDictionary()


def lock(folder: Path) -> FolderLock:
    """Lock a folder against other processes. All callbacks in this one share the lock."""
    folder.mkdir(parents=True, exist_ok=True)
    key = os.getpid(), folder
    held = _locks.get(key) or FolderLock(folder)
    _locks[key] = held
    return held


def owner_of(folder: Path) -> tuple[str, ...]:
    """The folder's run and its latest call of ``learn``; empty if the folder does not say."""
    file = folder / OWNER
    return tuple(file.read_text("ascii", "replace").split()) if file.exists() else ()


def take_ownership(folder: Path, run: str, call: str) -> None:
    """Write that the folder is this run's, and that this call of ``learn`` may write there."""
    write_whole(folder / OWNER, lambda file: file.write(f"{run}\n{call}".encode()))


def _taken(folder: Path) -> RuntimeError:
    return RuntimeError(
        f"another run is writing to {folder}: give each run a folder of its own, or end the "
        "other's process first"
    )


def check_owner(folder: Path, run: str, call: str) -> None:
    """Raise if another call of ``learn`` has claimed the folder since this one did."""
    if owner_of(folder) not in ((run, call), ()):
        raise _taken(folder)
