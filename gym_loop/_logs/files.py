"""Finds a log's files on this machine, and opens them."""

import glob
import gzip
import io
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

from gym_loop._base.extras import missing_extra


def find_files(pattern: str) -> list[str]:
    paths = [pattern] if os.path.isfile(pattern) else glob.glob(pattern, recursive=True)
    if not (paths := sorted(filter(os.path.isfile, paths), key=_by_numbers)):
        raise FileNotFoundError(f"no such file: {pattern}")
    return paths


def _by_numbers(path: str) -> list[Any]:
    """So that part-2 comes before part-10."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", path))]


def import_arrow(feature: str) -> Any:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError as error:
        raise missing_extra(feature, "pyarrow", "logs") from error
    return pyarrow


@contextmanager
def open_text(path: str, encoding: str) -> Iterator[Iterator[str]]:
    """The lines of a file, with their ends and without a byte-order mark."""
    advice = "Pass the one that it has as encoding=, such as 'cp1252' or 'utf-16'"
    try:
        with _open(path, encoding, "strict") as file:
            first = file.readline().removeprefix("\ufeff")
            if "\0" in first:  # No header has one, and UTF-16 has many.
                raise ValueError(f"{path}, line 1: this is not text in {encoding}. {advice}")
            yield chain([first], file)
    except UnicodeError:
        line = _first_undecodable(path, encoding)
        raise ValueError(f"{path}, line {line}: this is not text in {encoding}. {advice}") from None
    except (OSError, EOFError, zlib.error) as error:
        raise ValueError(f"cannot read {path}: {error}") from None


def _open(path: str, encoding: str, errors: str) -> io.TextIOWrapper:
    stream: Any
    if path.lower().endswith(".zst"):
        stream = import_arrow("Reading a .zst file").CompressedInputStream(path, "zstd")
    else:
        stream = (gzip.open if path.lower().endswith(".gz") else open)(path, "rb")
    return io.TextIOWrapper(stream, encoding, errors, newline="")


def _first_undecodable(path: str, encoding: str) -> int:
    try:
        with _open(path, encoding, "replace") as file:
            return next((i for i, line in enumerate(file, 1) if {"\ufffd", "\0"} & set(line)), 1)
    except UnicodeError:  # UTF-16 lacks its byte-order mark.
        return 1
