"""Finds a column by name, and reads it as numbers or as text, naming the row of any cell that won't do."""

import re
import unicodedata
from collections.abc import Collection

import numpy as np
import pandas as pd

from torchbandit.data.cells import MISSING, as_number, as_text, decimal_mark, is_number, looks_like_number

LARGEST_NUMBER = 1e140  # Sums of squares stay finite.
_SAMPLE_SIZE = 1000


def match_name(names: Collection[str], wanted: str) -> str | None:
    """The name that is `wanted`, exactly or but for letter case, spaces and underscores."""
    if wanted in names:
        return wanted
    matches = [name for name in names if _name_key(name) == _name_key(wanted)]
    if len(matches) > 1:
        raise ValueError(f"{wanted!r} could mean column {matches[0]!r} or {matches[1]!r}; spell it exactly")
    return matches[0] if matches else None


def match_column(names: list[str], wanted: str) -> str | None:
    """The column that `wanted` means, by name or else by position, such as "0" or "-1"."""
    name = match_name(names, wanted)
    if name is None and is_position(wanted) and -len(names) <= int(wanted) < len(names):
        return names[int(wanted)]
    return name


def find_column(frame: pd.DataFrame, wanted: str, role: str) -> str:
    name = match_column(list(frame.columns), wanted)
    if name is None:
        shown = ", ".join(repr(name[:40]) for name in frame.columns[:20]) + (", …" if frame.shape[1] > 20 else "")
        raise ValueError(f"the {role} column {wanted!r} is missing; use one of {shown}, or a position such as -1")
    return name


def is_position(name: str) -> bool:
    return bool(re.fullmatch(r"-?\d+", name))


def _name_key(name: object) -> str:
    return re.sub(r"[\s_]", "", unicodedata.normalize("NFKC", str(name))).casefold()


def refuse_cells(column: pd.Series, bad: np.ndarray, problem: str, error: type[ValueError] = ValueError) -> None:
    """Raises `error` for the first row of the file where `bad` is true. `problem` follows the cell's text."""
    if bad.any():
        position = np.flatnonzero(bad)[column.index[bad].argmin()]
        text = as_text(column.iloc[position])
        cell = repr(text[:60]) if text else "a missing value"
        raise error(f"column {column.name!r}, row {column.index[position]}: {cell} {problem}")


def sample_texts(column: pd.Series) -> list[str]:
    """Filled cells from all along a column: enough to tell what it holds."""
    filled = column.dropna()
    texts = map(as_text, filled.iloc[:: len(filled) // _SAMPLE_SIZE + 1].tolist())
    return [text for text in texts if text not in MISSING]


def holds_numbers(column: pd.Series) -> bool:
    """Whether a column is meant as numbers, though some of its cells may be spoilt."""
    if pd.api.types.is_numeric_dtype(column):
        return True
    texts = sample_texts(column)
    # A unit that touches its number, as in "12kg", shows by ending every cell. A few such texts are codes, like "4G".
    endings = {re.sub(r".*\d", "", text) for text in texts}
    unit = endings.pop() if len(endings) == 1 and len(set(texts)) > 10 else ""
    numbers = [text for text in texts if looks_like_number(text.removesuffix(unit))]
    # Many different numbers among a few different words are measurements with a placeholder, however common it is.
    return len(numbers) > len(texts) / 2 or len(set(numbers)) > max(10, 0.8 * len(set(texts)))


def with_plain_numbers(column: pd.Series, file_decimal: str | None) -> pd.Series:
    """Converts a text column of numbers like "1.234,5", if its decimal mark is certain; else leaves it as it is."""
    decimal = (decimal_mark(sample_texts(column)) or file_decimal) if holds_numbers(column) else None
    if decimal is None:
        return column
    try:
        values = [as_number(cell, decimal) for cell in column.tolist()]
    except ValueError:
        # Only the spoilt cells stay text, so that an error points at one of them.
        return column.astype(object).map(lambda cell: as_number(cell, decimal) if is_number(cell, decimal) else cell)
    return pd.Series(values, column.index)


def read_numbers(column: pd.Series) -> np.ndarray:
    """Finite float64 values `[rows]`, with NaN for missing cells."""
    if pd.api.types.is_numeric_dtype(column):
        values = column.to_numpy(np.float64, na_value=np.nan)
    else:
        values = np.empty(len(column))
        for position, cell in enumerate(column.tolist()):
            try:
                values[position] = as_number(cell)
            except ValueError:
                refuse_cells(column, np.arange(len(column)) == position, _why_not_a_number(cell))
    refuse_cells(column, np.abs(values) > LARGEST_NUMBER, "is infinite or too large; correct it or remove the row")
    return values


def _why_not_a_number(cell: object) -> str:
    if is_number(cell, ".") and is_number(cell, ","):
        return "is ambiguous: it may have a decimal mark or a thousands separator; write numbers like 1234.5"
    return "is not a plain number; write it like -1234.5, with no unit, or leave it empty"


def read_texts(column: pd.Series) -> tuple[np.ndarray, list[str]]:
    """int64 codes `[rows]` into a column's sorted distinct texts. Empty cells have the text ""."""
    codes, cells = pd.factorize(column, use_na_sentinel=False)
    texts = [as_text(cell) for cell in cells.tolist()]
    distinct = sorted(set(texts), key=_counting_order)
    rank = {text: code for code, text in enumerate(distinct)}
    return np.array([rank[text] for text in texts], dtype=np.int64)[codes], distinct


def _counting_order(text: str) -> tuple[float, str]:
    """Numbers first, with "2" before "10", then words."""
    return (float(text) if re.fullmatch(r"-?\d+(\.\d+)?", text) else np.inf), text
