"""Turns feature columns into contexts, and remembers how, so that new rows can be encoded alike."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import torch

from torchbandit.data.cells import MISSING, as_number, as_text, spelling_key
from torchbandit.data.columns import LARGEST_NUMBER, holds_numbers, match_name, read_numbers, read_texts
from torchbandit.data.dates import holds_dates, read_seconds
from torchbandit.data.scaling import CLIP, running_moments, standardise

MAX_FEATURES = 2048
MAX_CATEGORIES = 100
MAX_CONTEXT_VALUES = 500_000_000

_NAMES_SHOWN = 30

Row = Mapping[str, Any]
_READERS = {"number": read_numbers, "date": read_seconds}


class Source(NamedTuple):
    """How one column becomes features: its value or one for each category, then a flag if it had missing cells."""

    column: str
    kind: str  # "number", "date" or "category"
    flags_missing: bool
    categories: list[str]
    mean: float = 0.0
    stddev: float = 0.0

    @property
    def names(self) -> list[str]:
        names = [f"{self.column}={text}" for text in self.categories] if self.kind == "category" else [self.column]
        return [*names, f"{self.column} is missing"] if self.flags_missing else names


class FeatureEncoding:
    """Standardised numbers and one-hot categories, in column order, then a constant 1.

    Attributes:
        columns: The source columns used.
        dropped: The reason for each column that was left out.
        names: A name for each of the `d` features.
    """

    def __init__(self, sources: Sequence[Source], dropped: Mapping[str, str] | None = None) -> None:
        self._sources = list(sources)
        self.columns = [source.column for source in sources]
        self.dropped = dict(dropped or {})
        self.names: list[str] = []
        self._starts = []
        self._slots: list[dict[str, int]] = []  # For each source, the feature that a cell's text switches on.
        for source in sources:
            start = len(self.names)
            self.names += source.names
            self._starts.append(start)
            self._slots.append({_category_key(text): slot for slot, text in enumerate(source.categories, start)})
            if source.flags_missing:
                self._slots[-1][""] = len(self.names) - 1
        self.names.append("constant")

    @classmethod
    def fit(cls, frame: pd.DataFrame, dropped: Mapping[str, str] | None = None) -> tuple[Self, torch.Tensor]:
        """The encoding of `frame`'s columns, and its float32 contexts `[rows, d]`, none scaled by a later row."""
        sources, scaled = [], {}
        for name, column in frame.items():
            kind = "date" if holds_dates(column) else "number" if holds_numbers(column) else "category"
            if kind == "category":
                sources.append(_category_source(column))
                continue
            values = _READERS[kind](column)
            mean, stddev = running_moments(values)
            scaled[str(name)] = standardise(values, mean, stddev).astype(np.float32)
            sources.append(
                Source(str(name), kind, bool(np.isnan(values).any()), [], float(mean[-1]), float(stddev[-1]))
            )
        _check_size(sources, len(frame))
        encoding = cls(sources, dropped)
        return encoding, encoding._encode_frame(frame.rename(columns=str), scaled)

    def encode(self, rows: pd.DataFrame | Row | Sequence[Row]) -> torch.Tensor:
        """float32 contexts for new rows, by the final statistics: `[d]` for one dict, otherwise `[rows, d]`."""
        if isinstance(rows, pd.DataFrame):
            return self._encode_frame(rows.rename(columns=str), {})
        if isinstance(rows, Mapping):
            return torch.from_numpy(self._encode_row(rows, 0))
        contexts = np.array([self._encode_row(row, number) for number, row in enumerate(rows)], dtype=np.float32)
        return torch.from_numpy(contexts.reshape(len(rows), len(self.names)))

    def describe(self) -> str:
        """Lines that say how each column was read, and why the others were left out."""
        groups = {
            heading: [repr(source.column) for source in self._sources if source.kind == kind]
            for kind, heading in (("number", "Numbers"), ("date", "Dates"), ("category", "Categories"))
        }
        groups["Left out"] = [f"{name!r} ({reason})" for name, reason in self.dropped.items()]
        lines = []
        for heading, names in groups.items():
            more = f" and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else ""
            lines += [f"{heading}: {', '.join(names[:_NAMES_SHOWN])}{more}"] if names else []
        return "\n".join(lines) or "No feature columns"

    def state_dict(self) -> dict[str, Any]:
        """Plain Python values, which load under `torch.load(weights_only=True)`."""
        return {"sources": [source._asdict() for source in self._sources], "dropped": dict(self.dropped)}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> Self:
        return cls([Source(**source) for source in state["sources"]], state["dropped"])

    def _encode_frame(self, frame: pd.DataFrame, scaled: Mapping[str, np.ndarray]) -> torch.Tensor:
        contexts = np.zeros((len(frame), len(self.names)), dtype=np.float32)
        contexts[:, -1] = 1
        for source, start, slots in zip(self._sources, self._starts, self._slots, strict=True):
            column = frame[_key(frame.columns, source.column)]
            if source.kind == "category":
                codes, texts = read_texts(column)
                slot = np.array([slots.get(_category_key(text), -1) for text in texts], dtype=np.int64)[codes]
                contexts[np.arange(len(frame)), slot] = 1  # An unseen category lands on the constant.
                continue
            values = scaled.get(source.column)
            if values is None:
                values = standardise(_READERS[source.kind](column), source.mean, source.stddev)
            contexts[:, start] = np.nan_to_num(values)
            if source.flags_missing:
                contexts[:, start + 1] = np.isnan(values)
        return torch.from_numpy(contexts)

    def _encode_row(self, row: Row, number: int) -> np.ndarray:
        """As `_encode_frame`, without building a frame, which would cost more than a decision does."""
        context = [0.0] * len(self.names)
        context[-1] = 1.0
        for source, start, slots in zip(self._sources, self._starts, self._slots, strict=True):
            cell = row[_key(row, source.column)]
            if source.kind == "category":
                context[slots.get(_category_key(as_text(cell)), -1)] = 1.0
                continue
            value = _cell_value(cell, source, number)
            if value != value:
                context[slots.get("", -1)] = 1.0
            elif source.stddev > 0:
                context[start] = max(-CLIP, min(CLIP, (value - source.mean) / source.stddev))
        return np.array(context, dtype=np.float32)


def _key(names: Any, column: str) -> Any:
    if column in names:
        return column
    key = match_name(names, column)
    if key is None:
        raise ValueError(f"the feature column {column!r} is missing; give it in every row, as None if it is unknown")
    return key


def _cell_value(cell: object, source: Source, number: int) -> float:
    if source.kind == "number":
        with suppress(ValueError):
            value = as_number(cell)
            if not abs(value) > LARGEST_NUMBER:
                return value
    return float(_READERS[source.kind](pd.Series([cell], [number], dtype=object, name=source.column))[0])


def _category_key(text: str) -> str:
    return "" if text in MISSING else spelling_key(text)


def _category_source(column: pd.Series) -> Source:
    codes, texts = read_texts(column)
    commonest_spellings: dict[str, int] = {}
    for code in np.argsort(-np.bincount(codes), kind="stable"):
        commonest_spellings.setdefault(_category_key(texts[code]), code)
    has_missing = commonest_spellings.pop("", None) is not None
    kept = sorted(list(commonest_spellings.values())[:MAX_CATEGORIES])
    return Source(str(column.name), "category", has_missing, [texts[code] for code in kept])


def _check_size(sources: list[Source], rows: int) -> None:
    dim = 1 + sum(len(source.names) for source in sources)
    if dim > MAX_FEATURES:
        raise ValueError(f"the columns make {dim:,} features, over the limit of {MAX_FEATURES:,}; name fewer features")
    if rows * dim > MAX_CONTEXT_VALUES:
        raise ValueError(
            f"{rows:,} rows of {dim:,} features are over the limit of {MAX_CONTEXT_VALUES:,} values; "
            "keep fewer rows or name fewer features"
        )
