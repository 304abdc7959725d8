"""A file as text."""

import io

import pyarrow


def read_text(path: str, encoding: str) -> str:
    """A file's text, decompressed, with one kind of line end and no byte-order mark."""
    try:
        with io.TextIOWrapper(pyarrow.input_stream(path), encoding) as file:
            return file.read().removeprefix("\ufeff")
    except UnicodeError as error:
        before = error.object[: error.start] if isinstance(error, UnicodeDecodeError) else b""
        line = before.count(b"\n") + 1
        raise ValueError(
            f"{path}, line {line}: this is not text in {encoding}. Pass the one that it has as "
            "encoding=, such as 'cp1252' or 'utf-16'"
        ) from None
