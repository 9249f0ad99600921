"""Chooses the feature columns, leaving out row numbers, ids and timestamps unless they are asked for."""

import re
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from torchbandit.data.columns import find_column, holds_numbers, read_numbers
from torchbandit.data.dates import holds_dates

MAX_DISTINCT_TEXTS = 1000

_ROWS_TO_JUDGE = 20  # In fewer rows, values are all different, or in order, by chance.
_ID_NAME = re.compile(r"(.* )?(id|uuid|guid)|id .*|(user|session|customer|item|order|request|event|row)id")
_ROW_NUMBER_NAME = re.compile(r"unnamed 0|index|idx|row|row (number|num|no)|index level \d+")
_TIMESTAMP_NAME = re.compile(r"(.* )?(timestamp|datetime|date)( (s|ms|us|ns|utc))?|ts|(created|updated) at")
_TIME_NAME = re.compile(r"\b(time|ts|epoch|unix|at)\b")


def choose_features(
    frame: pd.DataFrame, features: Sequence[str] | None, reserved: Mapping[str, str], time: str | None = None
) -> tuple[list[str], dict[str, str]]:
    """The columns to use, and the reason for each one left out.

    `reserved` maps the columns that can never be features to their roles. `time` is one only if `features` says so.
    """
    if isinstance(features, str):
        raise ValueError(f"features must be a list of column names; write [{features!r}]")
    if features is not None:
        chosen = list(dict.fromkeys(find_column(frame, name, "feature") for name in features))
        for name in chosen:
            if name in reserved:
                raise ValueError(f"column {name!r} is the {reserved[name]}; take it out of the features")
        return chosen, {}
    reasons = {name: _reason_to_drop(frame[name]) for name in frame.columns if name not in reserved and name != time}
    return [name for name in reasons if not reasons[name]], {name: why for name, why in reasons.items() if why}


def _reason_to_drop(column: pd.Series) -> str | None:
    words = " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(column.name)))).lower()
    filled = column.dropna()
    if filled.empty:
        return "empty"
    if _ROW_NUMBER_NAME.fullmatch(words):
        return "row number"
    if _ID_NAME.fullmatch(words):
        return "id"
    if _TIMESTAMP_NAME.fullmatch(words) or holds_dates(filled):
        return "timestamp"
    if holds_numbers(filled):
        values = read_numbers(filled)
        return _reason_to_drop_numbers(values[~np.isnan(values)], named_as_time=bool(_TIME_NAME.search(words)))
    distinct = filled.nunique()
    if distinct > MAX_DISTINCT_TEXTS or (distinct >= _ROWS_TO_JUDGE and distinct > len(filled) / 2):
        return f"id or free text ({distinct:,} different values)"
    return None


def _reason_to_drop_numbers(values: np.ndarray, named_as_time: bool) -> str | None:
    if len(values) == 0:
        return "empty"
    low, high = values.min(), values.max()
    # The years 2001 to 2039, in seconds, milliseconds, microseconds or nanoseconds.
    like_epoch = any(1e9 * unit <= low and high < 2.2e9 * unit for unit in (1, 1e3, 1e6, 1e9))
    if like_epoch and named_as_time:
        return "timestamp"
    if len(values) < _ROWS_TO_JUDGE or low == high:
        return None
    steps = np.diff(values)
    if (like_epoch or named_as_time) and ((steps >= 0).all() or (steps <= 0).all()):
        return "timestamp"
    if (values == values.round()).all():
        if high - low < 2 * len(values) and len(np.unique(values)) == len(values):
            return "row number"
        if low >= 0 and np.median(values) > 2**53:  # No measurement has so many digits.
            return "id"
    return None
