"""Numbers and tables for people to read, in a terminal or a notebook."""

import html
import math
import re
import sys
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

_ROUNDING = 1e-9  # Differences under this share of a table's largest number are not shown.


def format_number(number: float, resolution: float) -> str:
    """Write ``number`` down to the second significant digit of ``resolution``.

    >>> format_number(0.54203, 0.012), format_number(1.23456e12, 3e9)
    ('0.542', '1.2346e+12')
    """
    if not (math.isfinite(number) and 0 < resolution < math.inf):
        return f"{number:.6g}"
    decimals = 1 - math.floor(math.log10(resolution))
    number = round(number, decimals) + 0.0  # Adding zero drops the sign of -0.0.
    if -3 <= decimals <= 8:
        return f"{number:.{max(decimals, 0)}f}"
    if number == 0:
        return "0"
    return f"{number:.{min(max(decimals + math.floor(math.log10(abs(number))), 0), 15)}e}"


def table_resolution(values: Sequence[float], half_widths: Sequence[float]) -> float:
    """The resolution for `format_number` that suits most rows and keeps all rows distinct.

    >>> values = [1000.0, 1000.02]
    >>> [format_number(x, table_resolution(values, [0, 0])) for x in values]
    ['1000.00', '1000.02']
    """
    rows = [row for row in zip(values, half_widths, strict=True) if math.isfinite(row[0])]
    largest = max((abs(value) for value, _ in rows), default=0)
    widths = sorted(width for _, width in rows if width > 0)
    usual = widths[len(widths) // 4] if widths else largest / 1000
    # An interval shows how far a value is from others. With none, the value itself must.
    gaps = [abs(x - other) for x, width in rows if not width > 0 for other, _ in rows]
    details = [detail for detail in (*widths, *gaps) if detail > _ROUNDING * largest]
    return min([usual, *(10 * detail for detail in details)])


def format_label(label: object) -> str:
    """A name as it is, unless it would break a line or drive the terminal."""
    return text if (text := str(label)).isprintable() else repr(text)


def encodable(text: str, encoding: str) -> str:
    """The text, with escapes for the characters that the ``encoding`` lacks."""
    return text.encode(encoding, "backslashreplace").decode(encoding)


def natural_order(name: str) -> list[int | str]:
    """A key by which part-2 comes before part-10."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", name))]


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def some(states: Sequence[Any], name: Callable[[Any], str]) -> str:
    """A list in words of the first four states, and of how many more there are.

    >>> some(range(7), str)
    '0, 1, 2, 3 and 3 more'
    """
    names = ", ".join(map(name, states[:4]))
    return f"{names} and {len(states) - 4:,} more" if len(states) > 4 else names


@dataclass(frozen=True)
class Page:
    """Some lines, a table whose first row is its header, more lines, and notes."""

    above: Sequence[str]
    table: Sequence[Sequence[str]]
    below: Sequence[str]
    notes: Sequence[str]

    def text(self) -> str:
        """The page as plain text, in characters that the terminal can print."""
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        rows = [[encodable(cell, encoding) for cell in row] for row in self.table]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["  ".join(map(str.rjust, row, widths)) for row in rows]
        notes = [textwrap.fill(f"Note: {note}", 88, subsequent_indent="  ") for note in self.notes]
        parts = (self.above, table if len(table) > 1 else [], self.below, notes)
        return encodable("\n\n".join("\n".join(lines) for lines in parts if lines), encoding)

    def html(self) -> str:
        """The page as HTML for a notebook, with all text escaped."""

        def tags(tag: str, texts: Sequence[str]) -> str:
            return "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts)

        header, *body = self.table
        rows = "".join(f"<tr>{tags('td', row)}</tr>" for row in body)
        table = f"<table><tr>{tags('th', header)}</tr>{rows}</table>" if body else ""
        below = [*self.below, *(f"Note: {note}" for note in self.notes)]
        # The classes keep Jupyter from typesetting a "$" in a state's name.
        return (
            '<div class="tex2jax_ignore mathjax_ignore">'
            f"{tags('div', self.above)}{table}{tags('div', below)}</div>"
        )


class Printable:
    """A result that shows its `Page` wherever it is displayed."""

    def _page(self) -> Page:
        raise NotImplementedError

    def __repr__(self) -> str:
        return self._page().text()

    def _repr_html_(self) -> str:
        return self._page().html()
