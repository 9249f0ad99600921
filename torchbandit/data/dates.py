"""Reads a column of dates, in any common spelling, as seconds since 1970."""

import re

import numpy as np
import pandas as pd

from torchbandit.data.cells import MISSING, as_text
from torchbandit.data.columns import refuse_cells, sample_texts

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_YEAR_LAST = re.compile(r"(\d\d?)([-/.])(\d\d?)\2(\d{4})(?!\d)(.*)")
_FULL_DATE = re.compile(
    r"\d{4}([-/.])\d\d?\1\d|\d{8}T\d|\d\d?([-/.])\d\d?\2\d{4}(?!\d)"
    rf"|(?:[a-z]+,? )?(?:\d\d?[-. ]+{_MONTH}|{_MONTH} \d\d?)[-, ]+\d{{4}}",
    re.IGNORECASE,
)
_PARTIAL_DATE = re.compile(r"\d\d?:\d\d|\d\d?([-/])\d\d?\1\d\d\b|\d\d\.\d\d\.\d\d\b")


def holds_dates(column: pd.Series) -> bool:
    """Whether most cells are dates or times of day."""
    if pd.api.types.is_numeric_dtype(column):
        return False
    texts = sample_texts(column)
    return sum(bool(_FULL_DATE.match(text) or _PARTIAL_DATE.match(text)) for text in texts) > len(texts) / 2


def read_seconds(column: pd.Series) -> np.ndarray:
    """float64 seconds since 1970 `[rows]`, with NaN for missing cells. A time with no offset is taken as UTC."""
    problem = "is not a full date; write it like 2024-01-31 or 2024-01-31 14:30:00"
    texts = [as_text(cell) for cell in column.tolist()]
    filled = np.array([text not in MISSING for text in texts], dtype=bool)
    refuse_cells(column, filled & np.array([not _FULL_DATE.match(text) for text in texts], dtype=bool), problem)
    spelt = pd.Series(_year_first(column, texts), dtype=object).where(filled)
    seconds = _parse(spelt, "ISO8601")
    unread = filled & np.isnan(seconds)
    seconds[unread] = _parse(spelt[unread], "mixed")  # Month names and AM/PM: far slower, so only where needed.
    refuse_cells(column, filled & np.isnan(seconds), problem)
    return seconds


def _parse(texts: pd.Series, spelling: str) -> np.ndarray:
    times = pd.to_datetime(texts, format=spelling, utc=True, errors="coerce")
    return np.array((times - pd.Timestamp(0, unit="s", tz="UTC")) / pd.Timedelta(seconds=1), dtype=np.float64)


def _year_first(column: pd.Series, texts: list[str]) -> list[str]:
    """Rewrites dates like 31/01/2024 as 2024-01-31, with one order of day and month for the whole column."""
    matches = [_YEAR_LAST.match(text) for text in texts]
    # Dates with dots are day first wherever they are in use.
    day_first = any(match and (int(match[1]) > 12 or match[2] == ".") for match in matches)
    month_first = np.array([match is not None and int(match[3]) > 12 for match in matches], dtype=bool)
    if day_first:
        refuse_cells(column, month_first, "has the month first, unlike other rows; write dates like 2024-01-31")
    elif not month_first.any():
        differs = np.array([match is not None and int(match[1]) != int(match[3]) for match in matches], dtype=bool)
        refuse_cells(column, differs, "is ambiguous: the day or the month may be first; write dates like 2024-01-31")
    day, month = (1, 3) if day_first else (3, 1)
    return [
        f"{match[4]}-{match[month]:0>2}-{match[day]:0>2}{match[5]}" if match else text
        for match, text in zip(matches, texts, strict=True)
    ]
