"""Finds a column, and reads it as numbers, times or names, giving the row of any cell that won't do."""

import re
from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from torchbandit.data import cells
from torchbandit.data.cells import as_number, as_text, match_name, spelling_key, without_zero_fraction
from torchbandit.data.dates import as_seconds, day_comes_first

_CELLS_TO_JUDGE = 1000
_FEW_ROWS, _MANY_ROWS = 3, 20  # Where every other arm has this many rows, one with a single row stands out.


def is_position(name: str) -> bool:
    return bool(re.fullmatch(r"-?\d+", name))


def match_column(names: Sequence[str], wanted: str) -> str | None:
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


def refuse_cells(column: pd.Series, bad: np.ndarray, problem: str) -> None:
    """Raises ValueError for the first row of the file where `bad` is true. `problem` follows the cell's text."""
    if bad.any():
        position = int(np.flatnonzero(bad)[column.index[bad].argmin()])
        cell = column.iloc[position]
        shown = without_zero_fraction(as_text(cell)) if isinstance(cell, float) else cell
        raise ValueError(cells.cell_message(column.name, column.index[position], shown, problem))


def read_numbers(column: pd.Series, decimal: str | None = None) -> np.ndarray:
    """Finite float64 values `[rows]`, NaN where missing. The column's own decimal mark overrides `decimal`."""
    if is_numeric_dtype(column):
        values = column.to_numpy(np.float64, na_value=np.nan)
        if not (np.abs(values) > cells.LARGEST_NUMBER).any():
            return values
    decimal = cells.decimal_mark(sample_texts(column)) or decimal
    return _read_cells(column, lambda cell: as_number(cell, decimal))


def read_seconds(column: pd.Series) -> np.ndarray:
    """float64 seconds since 1970 `[rows]`, NaN where missing, with one order of day and month for all."""
    texts = column.astype(str)
    iso = pd.to_datetime(texts.where(texts.str.len() >= len("2024-01-31")), format="ISO8601", utc=True, errors="coerce")
    seconds = np.array((iso - pd.Timestamp(0, unit="s", tz="UTC")) / pd.Timedelta(seconds=1), dtype=np.float64)
    others = column[unread := np.isnan(seconds)]
    day_first = day_comes_first(map(as_text, others.tolist()))
    seconds[unread] = _read_cells(others, lambda cell: as_seconds(cell, day_first))
    return seconds


def _read_cells(column: pd.Series, read: Callable[[object], float]) -> np.ndarray:
    codes, distinct = pd.factorize(column, use_na_sentinel=False)
    values: list[float] = []
    try:
        values.extend(map(read, distinct.tolist()))
    except ValueError as error:
        refuse_cells(column, codes == len(values), str(error))
    return np.array(values, dtype=np.float64)[codes]


def sample_texts(column: pd.Series) -> list[str]:
    """Filled cells from all along a column: enough to tell what it holds."""
    filled = column.dropna()
    texts = map(as_text, filled.iloc[:: len(filled) // _CELLS_TO_JUDGE + 1].tolist())
    return [text for text in texts if text not in cells.MISSING]


def read_texts(column: pd.Series, tidy: Callable[[str], str] = str) -> tuple[np.ndarray, list[str]]:
    """int64 codes `[rows]` into a column's distinct texts: numbers in order, then words. An empty cell is ""."""
    codes, distinct = pd.factorize(column, use_na_sentinel=False)
    texts = [tidy(as_text(cell)) for cell in distinct.tolist()]
    ordered = sorted(set(texts), key=counting_order)
    rank = {text: code for code, text in enumerate(ordered)}
    return np.array([rank[text] for text in texts], dtype=np.int64)[codes], ordered


def counting_order(text: str) -> tuple[float, str]:
    return (float(text) if re.fullmatch(r"-?\d+(\.\d+)?", text) else np.inf), text


def refuse_other_spellings(
    column: pd.Series, codes: np.ndarray, arms: list[str], role: str, key: Callable[[str], str] = spelling_key
) -> None:
    """Refuses names that may not be arms of their own: "Hat" beside a commoner "hat", or one in the last row alone."""
    counts, spellings = np.bincount(codes), dict[str, str]()
    for code in np.argsort(-counts, kind="stable"):
        usual = spellings.setdefault(key(arms[code]), arms[code])
        if usual != arms[code]:
            refuse_cells(column, codes == code, f"may be the {role} {usual!r}; spell them alike, or rename one")
    last, others = arms[codes[-1]], np.delete(counts, codes[-1])
    is_cut = any(arm != last and arm.startswith(last) for arm in arms)
    if counts[codes[-1]] == 1 and len(others) and others.min() >= (_FEW_ROWS if is_cut else _MANY_ROWS):
        problem = f"is the {role} of the last row alone, as in a footer or a cut line; remove the row, or move it up"
        refuse_cells(column, codes == codes[-1], problem)
