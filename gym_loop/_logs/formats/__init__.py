"""The formats of a log's files. Each has a reader, which makes a `Table` of one file."""

import glob
import os
import re
from collections.abc import Callable
from pathlib import Path

from gym_loop._base.extras import missing_extra
from gym_loop._base.text import natural_order
from gym_loop._logs.tables import Table, Wanted

try:
    import pyarrow
except ImportError as error:
    raise missing_extra("Reading a log from a file", "pyarrow", "logs") from error

from gym_loop._logs.formats.delimited import read_delimited
from gym_loop._logs.formats.json_lines import read_json_lines
from gym_loop._logs.formats.parquet import dataset_files, read_parquet

READERS = {
    **dict.fromkeys([".csv", ".tsv", ".tab", ".txt"], read_delimited),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], read_json_lines),
    **dict.fromkeys([".parquet", ".pq"], read_parquet),
}


def read_files(pattern: str, wanted: list[Wanted], encoding: str) -> list[Table]:
    """The files of a path, a glob or a Parquet dataset's folder, in the order of their names."""
    if os.path.isdir(pattern):
        return _read_all(read_parquet, dataset_files(pattern), wanted, encoding)
    paths = [pattern] if os.path.isfile(pattern) else glob.glob(pattern, recursive=True)
    if not (paths := sorted(filter(os.path.isfile, paths), key=natural_order)):
        raise FileNotFoundError(f"no such file: {pattern}")
    endings = {Path(re.sub(r"\.(gz|zst)$", "", path).lower()).suffix for path in paths}
    readers = {READERS.get(ending) for ending in endings}
    if (read := readers.pop()) is None or readers:
        raise ValueError(
            f"cannot read {pattern}: files must be of one kind among {' '.join(READERS)}, got "
            f"{' and '.join(map(repr, sorted(endings)))}"
        )
    return _read_all(read, paths, wanted, encoding)


def _read_all(
    read: Callable[..., Table], paths: list[str], wanted: list[Wanted], encoding: str
) -> list[Table]:
    tables = []
    for path in paths:
        try:
            tables.append(read(path, wanted, encoding))
        except (pyarrow.ArrowException, OSError) as error:
            raise ValueError(f"cannot read {path}: {error}") from None
    return tables
