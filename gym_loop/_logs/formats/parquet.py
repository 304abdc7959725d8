"""Parquet files."""

import os
from pathlib import Path
from urllib.parse import unquote

import pyarrow
import pyarrow.dataset
import pyarrow.parquet

from gym_loop._base.text import natural_order
from gym_loop._logs.tables import Table, Wanted, lacking, positions

_HIVE_NULLS = ("__HIVE_DEFAULT_PARTITION__", "NULL")


def read_parquet(path: str, wanted: list[Wanted], encoding: str) -> Table:
    """Read a Parquet file as a `Table`.

    A folder called ``name=value`` gives a column, unless the file has one of that name.
    """
    pairs = [folder.split("=", 1) for folder in Path(path).absolute().parts[:-1] if "=" in folder]
    with pyarrow.OSFile(path) as stream:
        file = pyarrow.parquet.ParquetFile(stream)
        in_file = file.schema_arrow.names
        folders = {name: unquote(value) for name, value in pairs if not positions(name, in_file)}
        table = file.read(
            [in_file[i] for i in {i for x in wanted for i in positions(x.name, in_file)}]
        )
        # The other columns serve only to tell that a row is blank, or to be listed in an error.
        if lacking(wanted, [*in_file, *folders]) or all(x.null_count for x in table.columns):
            table = file.read()
    for name, value in folders.items():
        cell = "" if value in _HIVE_NULLS else value
        table = table.append_column(name, pyarrow.repeat(cell, file.metadata.num_rows))
    return Table(table.column_names, table.columns, path, untyped=folders)


def dataset_files(folder: str) -> list[str]:
    """The files that PyArrow takes for a folder's dataset: all but markers such as ``_SUCCESS``."""
    dataset = pyarrow.dataset.dataset(os.path.abspath(folder), pyarrow.schema([]))
    if not dataset.files:
        raise FileNotFoundError(f"{folder} is a folder with no Parquet files")
    return sorted(dataset.files, key=natural_order)
