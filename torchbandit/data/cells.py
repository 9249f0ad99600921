"""What the text of one cell means: a name, a number or nothing."""

import math
import re
import unicodedata
from collections.abc import Iterable

import pandas as pd

MISSING = frozenset({"", "?", "-", "NA", "na", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "None", "\\N"})

_BOOLEANS = {"true": 1.0, "false": 0.0}
# Wide on purpose: "$5", "(3)" and "12 kg" are numbers to be refused, not categories.
_NUMBER_LIKE = re.compile(
    r"[-+−($€£¥ ]*[.,]?\d+([.,'’\s]\d{3}|,\d\d)*([.,]\d*)?([eE][-+]?\d+)?([-)]|\s*[%$€£¥]|\s[^\s\d]{1,5})?"
)
_SPELLINGS = {
    ".": re.compile(r"[-+]?(\d*|[1-9]\d{0,2}([, '’]\d{3})+)(\.\d*)?([eE][-+]?\d+)?"),
    ",": re.compile(r"[-+]?(\d*|[1-9]\d{0,2}([. '’]\d{3})+)(,\d*)?([eE][-+]?\d+)?"),
}


def as_text(cell: object) -> str:
    """A cell without its surrounding spaces, with spaces and accents in one Unicode form; "" if it is empty."""
    if isinstance(cell, str):
        return unicodedata.normalize("NFC", cell.strip().replace("\N{NO-BREAK SPACE}", " "))
    if cell is None or cell is pd.NA or cell != cell:
        return ""
    return str(cell)


def spelling_key(text: str) -> str:
    """The same for "New York" and "new  york.". Short codes keep their case: "a" and "A" often differ."""
    plain = " ".join(unicodedata.normalize("NFKC", text).split())
    return plain.casefold().rstrip(".") if len(plain) > 2 else plain


def as_number(cell: object, decimal: str | None = None) -> float:
    """A cell's value, NaN if it is missing. Raises ValueError if it is not a number.

    Thousands separators are understood only once the `decimal` mark is known.
    """
    if isinstance(cell, float | int):
        return float(cell)
    text = unicodedata.normalize("NFKC", as_text(cell)).replace("−", "-")
    if text in MISSING:
        return math.nan
    if text.lower() in _BOOLEANS:
        return _BOOLEANS[text.lower()]
    if "_" in text or (decimal and not _SPELLINGS[decimal].fullmatch(text)):
        raise ValueError(f"{text!r} is not a number")  # float() would read the code "1_2" as 12.
    if decimal:
        text = re.sub(r"[, '’]" if decimal == "." else r"[. '’]", "", text).replace(",", ".")
    return float(text)


def is_number(cell: object, decimal: str | None = None) -> bool:
    try:
        return not math.isnan(as_number(cell, decimal))
    except ValueError:
        return False


def looks_like_number(text: str) -> bool:
    """Whether a person would call this a number, even if it can't be read as one."""
    return bool(_NUMBER_LIKE.fullmatch(text)) or is_number(text)


def decimal_mark(cells: Iterable[object]) -> str | None:
    """The decimal mark that some cell proves and none contradicts. "1,5" proves a comma; "1,234" proves nothing."""
    proven = set()
    for cell in set(cells):
        marks = [mark for mark in _SPELLINGS if is_number(cell, mark)]
        if len(marks) == 1:
            proven.update(marks)
    return proven.pop() if len(proven) == 1 else None


def text_cell(text: str) -> str:
    """`text` as a CSV cell that a spreadsheet shows and does not run. Quoting is left to the CSV writer."""
    is_formula = text.startswith(("\t", "\r", "\n")) or text.lstrip().startswith(tuple("=+-@＝＋－＠"))
    return "'" + text if is_formula else text
