"""Reads a CSV or Parquet file into a frame whose index is the file's own row numbers."""

import csv
import glob
import lzma
import os
import tarfile
import zipfile
import zlib
from collections import Counter
from collections.abc import Collection
from pathlib import Path

import duckdb
import pandas as pd

from torchbandit.data.cells import MISSING, as_text
from torchbandit.data.columns import match_column, with_plain_numbers
from torchbandit.data.layout import find_layout

MAX_BYTES = 2_000_000_000
MAX_CELLS = 100_000_000

_LAYOUT_LINES = 200
_OVERFLOW = " overflow"  # No real name starts with a space.
_NUMBER_TYPES = ("int", "integer", "float", "double", "decimal")
_DAMAGED = EOFError, csv.Error, duckdb.Error, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile, zlib.error


def read_table(path: str | os.PathLike[str], *, header: bool | None = None, text: Collection[str] = ()) -> pd.DataFrame:
    """A local table, without its empty rows, indexed by row number as a spreadsheet would show it.

    Args:
        path: A CSV file, which may be compressed, or a Parquet file.
        header: Whether a CSV file's first row holds names. By default, it does if it is unlike the rows below.
        text: Names or positions of columns to keep as written, so that "007" is not read as 7.
    """
    file = Path(path).expanduser().absolute()  # So that pandas can never take it for a URL.
    if not file.is_file():
        raise FileNotFoundError(f"{str(path)!r} is not a file; give the path of a local CSV or Parquet file")
    try:
        if file.stat().st_size > MAX_BYTES:
            raise ValueError(f"the file is over the limit of {MAX_BYTES:,} bytes; keep fewer rows or columns")
        is_parquet = file.suffix.lower() in (".parquet", ".pq")
        frame = _read_parquet(file, text) if is_parquet else _read_csv(file, header, text)
    except UnicodeError:
        raise ValueError(f"cannot read {file.name!r}: it is not UTF-8 text; save it as CSV UTF-8 or Parquet") from None
    except (ValueError, OSError, ImportError, *_DAMAGED) as error:
        cause = str(error).strip().partition("\n")[0].removeprefix("Error tokenizing data. C error: ")
        raise ValueError(f"cannot read {file.name!r}: {cause}") from error
    frame = frame.dropna(how="all")
    if frame.empty:
        raise ValueError(f"{file.name!r} has no rows of data; export it again")
    return frame


def _read_csv(file: Path, header: bool | None, text: Collection[str]) -> pd.DataFrame:
    # With a separator that no table uses, pandas gives whole lines, decompressed and decoded.
    whole = {"sep": "\x1f", "quoting": csv.QUOTE_NONE, "names": ["line"], "usecols": [0], "dtype": object}
    lines = pd.read_csv(file, **whole, nrows=_LAYOUT_LINES, na_filter=False, skip_blank_lines=False)["line"]  # type: ignore[call-overload]
    layout = find_layout([f"{line}\n" for line in lines], header)
    names = _checked_names(layout.names)
    verbatim = {match_column(names, name) for name in text}
    frame = pd.read_csv(
        file,
        sep=r"\s+" if layout.separator == " " else layout.separator,
        decimal=layout.decimal or ".",
        skiprows=layout.rows_above_data,
        nrows=MAX_CELLS // len(names) + 1,
        names=[*names, _OVERFLOW] if layout.ends_with_separator else names,
        index_col=False,
        dtype={name: object for name in names if name in verbatim},
        na_values={name: [""] if name in verbatim else list(MISSING) for name in [*names, _OVERFLOW]},
        keep_default_na=False,
        skipinitialspace=True,
        skip_blank_lines=False,  # Keeps the row numbers true.
        low_memory=False,  # Gives a column one type throughout.
    )
    _check_size(*frame.shape)
    frame.index += layout.rows_above_data + 1
    if layout.ends_with_separator and len(overflow := frame.pop(_OVERFLOW).dropna()):
        row = overflow.index[0]
        raise ValueError(f"row {row} has too many cells; put quotes around cells that contain {layout.separator!r}")
    for name in frame.columns:
        if name not in verbatim and not pd.api.types.is_numeric_dtype(frame[name]):
            frame[name] = with_plain_numbers(frame[name], layout.decimal)
    return frame


def _read_parquet(file: Path, text: Collection[str]) -> pd.DataFrame:
    with duckdb.connect(config={"autoinstall_known_extensions": False, "autoload_known_extensions": False}) as database:
        table = database.read_parquet(glob.escape(str(file.resolve())), hive_partitioning=False)
        _check_size(*table.shape)
        names = _checked_names([as_text(name) for name in table.columns])
        verbatim = {match_column(names, name) for name in text}
        # All but numbers arrive as text, as they would from a CSV file.
        selected = [
            f"#{position}" if kind.id.endswith(_NUMBER_TYPES) and name not in verbatim else f"#{position}::VARCHAR"
            for position, (name, kind) in enumerate(zip(names, table.types, strict=True), 1)
        ]
        frame = table.project(", ".join(selected)).df()
    frame.columns = pd.Index(names)
    frame.index += 1
    return frame


def _checked_names(header: list[str]) -> list[str]:
    names = [name or f"Unnamed: {position}" for position, name in enumerate(header)]
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise ValueError(
            f"{count} columns are named {name!r}; rename them or, with no header, give the label as a position (-1)"
        )
    return names


def _check_size(rows: int, columns: int) -> None:
    if rows * columns > MAX_CELLS:
        raise ValueError(f"the table is over the limit of {MAX_CELLS:,} cells; keep fewer rows or columns")
