"""Where the table sits in a text file: its separator, its first row, and whether that row is a header."""

import csv
from collections import Counter
from typing import NamedTuple

from torchbandit.data.cells import MISSING, as_text, decimal_mark, looks_like_number


class Layout(NamedTuple):
    separator: str
    decimal: str | None
    rows_above_data: int
    names: list[str]
    ends_with_separator: bool


def find_layout(lines: list[str], header: bool | None) -> Layout:
    """The layout of a file that begins with `lines`. Columns with no header are named "0", "1", …"""
    separator = _separator(lines)
    rows = _split(lines, separator)
    start = _first_table_row(rows)
    first, *body = (row for row in rows[start:] if any(row))
    for number, row in enumerate(rows[start:], start + 1):
        if _reach(row) > len(first):
            raise ValueError(
                f"row {number} has {_reach(row)} cells but row {start + 1} has {len(first)}; "
                f"name every column, and put quotes around cells that contain {separator!r}"
            )
    if header is None:
        header = _is_header(first, body)
    width = max(map(len, rows[start:]))
    ends_with_separator = not any(len(row) == width and row[-1] for row in rows[start:])
    width -= ends_with_separator
    names = (first + [""] * width)[:width] if header else [str(position) for position in range(width)]
    decimal = decimal_mark(cell for row in (body if header else [first, *body]) for cell in row)
    return Layout(separator, decimal, start + header, names, ends_with_separator)


def _split(lines: list[str], separator: str) -> list[list[str]]:
    if separator == " ":
        lines = [line.strip() for line in lines]
    return [[as_text(cell) for cell in row] for row in csv.reader(lines, delimiter=separator, skipinitialspace=True)]


def _separator(lines: list[str]) -> str:
    def agreement(separator: str) -> float:
        widths = [len(row) for row in _split(lines, separator) if any(row)]
        return max(Counter(width for width in widths if width > 1).values(), default=0) / max(len(widths), 1)

    # Commas and spaces also occur inside cells, so commas lose ties and spaces are the last resort.
    for separator in (max("\t;|,", key=agreement), " "):
        if agreement(separator) >= 0.5:
            return separator
    raise ValueError("found no table; it needs two or more columns separated by commas, semicolons, tabs or spaces")


def _reach(row: list[str]) -> int:
    """The length of a row without its trailing empty cells."""
    return max((position for position, cell in enumerate(row, 1) if cell), default=0)


def _first_table_row(rows: list[list[str]]) -> int:
    """Skips titles and notes: short rows, which a spreadsheet may have padded with empty cells."""
    counts = Counter(_reach(row) for row in rows if any(row))
    usual = max(counts, key=lambda reach: (counts[reach], reach))
    return next(
        number
        for number, row in enumerate(rows)
        if _reach(row) >= usual
        or sum(map(bool, row)) > max(2, usual / 2)
        or (len(row) >= usual and looks_like_number(row[0]))
    )


def _is_header(first: list[str], body: list[list[str]]) -> bool:
    """Whether the first row is unlike the rows below it."""
    columns = [
        [row[position] for row in body if position < len(row) and row[position] not in MISSING]
        for position in range(len(first))
    ]
    # pandas writes 0, 1, 2, … above columns that have no names.
    counts_up = len(first) > 2 and first[:-1] == [str(position) for position in range(len(first) - 1)]
    if counts_up and (len(first) > 4 or first[-1] not in columns[-1]):
        return True
    filled = [(cell, below) for cell, below in zip(first, columns, strict=True) if cell not in MISSING and below]
    recurring = sum(cell in below for cell, below in filled)
    words_above_numbers = sum(
        not looks_like_number(cell) and cell not in below and all(map(looks_like_number, below))
        for cell, below in filled
    )
    if words_above_numbers:
        return words_above_numbers >= recurring
    if recurring or any(looks_like_number(cell) for cell, _ in filled):
        return False
    return not body or any(len(set(below)) < len(below) for _, below in filled)
