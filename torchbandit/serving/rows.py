"""What a service passes in: dicts, series, lists of dicts and frames. None of this imports pandas."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from torchbandit.data.cells import as_number, cell_message, match_name
from torchbandit.serving.clock import Clock

if TYPE_CHECKING:
    import pandas as pd

Row = Mapping[str, Any]
type Rows = Row | pd.Series | pd.DataFrame | Sequence[Row]


def one_row(rows: Any) -> Row | None:
    """Return a dict or a series as a mapping, and `None` for several rows."""
    if type(rows) is dict or isinstance(rows, Mapping):
        return rows
    if hasattr(rows, "to_dict"):
        return None if hasattr(rows, "columns") else dict(rows)
    if not (isinstance(rows, Sequence | np.ndarray) and all(isinstance(row, Mapping) for row in rows)):
        raise TypeError("rows must be a dict of named columns, a list of those, or a frame; `.agent` takes tensors")
    return None


def read_reward(cell: Any, row: int = 0) -> float:
    """Return NaN for a reward that was not observed."""
    try:
        return float(cell) if hasattr(cell, "__float__") else as_number(cell)
    except ValueError as error:
        raise ValueError(cell_message("reward", row, cell, error)) from None


def read_time(clock: Clock | None, row: Row, time: Any) -> float | None:
    """Return `time`, or else the row's own, or `None` if there is neither."""
    if clock is None:
        if time is not None:
            raise ValueError("this agent learned from a log with no time column, so it can't use a time")
        return None
    if time is not None:
        return clock.read(time)
    column = match_name(row, clock.column)
    return None if column is None else clock.read(row[column])


def read_times(clock: Clock | None, rows: Any, time: Any) -> np.ndarray | None:
    """Return `read_time` for each of one or more rows."""
    if clock is None or (time is not None and np.ndim(time) == 0):
        return None if (one := read_time(clock, {}, time)) is None else np.full(len(rows), one)
    if time is None and hasattr(rows, "columns"):
        if (column := match_name(rows.columns, clock.column)) is None:
            return None
        time = rows[column]
    elif time is None:
        columns = [match_name(row, clock.column) for row in rows]
        if not any(columns):
            return None
        time = [row.get(column) for row, column in zip(rows, columns, strict=True)]
    if len(time) != len(rows):
        raise ValueError(f"time must be one time, or one for each of the {len(rows)} rows, got {len(time)}")
    return clock.read_all(list(time))
