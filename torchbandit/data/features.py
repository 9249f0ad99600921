"""Decides whether a column holds numbers, dates or categories, and encodes a whole frame at once."""

import re
from collections.abc import Collection, Mapping

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from torchbandit.data.cells import MISSING, as_text, is_number, looks_like_number
from torchbandit.data.columns import read_numbers, read_seconds, read_texts, sample_texts
from torchbandit.data.dates import is_date
from torchbandit.data.encoding import FeatureEncoding, Source, category_key, find_key
from torchbandit.data.scaling import fixed_moments, running_moments, standardise

MAX_FEATURES = 2048
MAX_CATEGORIES = 100
MAX_CONTEXT_VALUES = 500_000_000

_FEW_LEVELS = 20
_SPOILT_NUMBER = re.compile(r"#[A-Z/0]+[!?]|#{3,}|[-(]?[$€£¥] ?[-\d.,]+\)?|[-\d., ]+[%$€£¥]|\([\d.,]+\)|[\d.,]+-")
_VERSION = re.compile(r"v?\d+(\.\d+){2,}(?![\d.]*,)")
_LEVEL = re.compile(rf"[<>≤≥]|\d+ ?(\+|(or )?more)|{_VERSION.pattern}")  # Such as "5+" or the version "2.0.1"


def kind_of(column: pd.Series) -> str:
    """One of "number", "date" and "category": what the column is meant to hold, though some cells may be spoilt."""
    if is_numeric_dtype(column):
        return "number"
    sample = sample_texts(column)
    if sum(map(is_date, sample)) > len(sample) / 2:
        return "date"
    commonest = column.value_counts().head(1000)
    counts = commonest.groupby(commonest.index.map(as_text)).sum().drop(list(MISSING), errors="ignore")
    # A unit that touches its number, as in "12kg", shows by ending every cell. A few such texts are codes, like "4G".
    endings = {re.sub(r".*\d", "", text) for text in counts.index}
    unit = endings.pop() if len(endings) == 1 and len(counts) > 10 else ""
    numbers = [text for text in counts.index if looks_like_number(text.removesuffix(unit))]
    if counts[[bool(_VERSION.match(text)) and not is_number(text, ",") for text in counts.index]].sum() > 1:
        return "category"
    if len(numbers) > min(_FEW_LEVELS, max(10, counts.sum() / 2)):
        return "number" if len(numbers) > 0.8 * len(counts) else "category"
    # Few values can be categories at little cost. They are numbers only if every other cell is plainly a mistake.
    others = [text for text in counts.index if not (is_number(text) or is_number(text, ".") or is_number(text, ","))]
    is_slip = len(others) == 1 and counts[others[0]] == 1 and counts.sum() > 2 and not _LEVEL.match(others[0])
    return "number" if numbers and (is_slip or all(map(_SPOILT_NUMBER.fullmatch, others))) else "category"


def read_values(column: pd.Series, kind: str) -> np.ndarray:
    """A feature's numbers or seconds, float64 `[rows]`."""
    return read_seconds(column) if kind == "date" else read_numbers(column)


def fit_sources(
    frame: pd.DataFrame, categorical: Collection[str], running: bool
) -> tuple[list[Source], dict[str, np.ndarray]]:
    """Each column's `Source`, and the standard scores `[rows]` of those that are not categories."""
    sources, scaled = [], {}
    for name, column in frame.rename(columns=str).items():
        kind = "category" if name in categorical else kind_of(column)
        if kind == "category":
            sources.append(_category_source(column))
            continue
        try:
            values = read_values(column, kind)
        except ValueError as error:
            raise ValueError(f"{error}. If the column holds categories, name it in --categorical") from None
        mean, stddev = (running_moments if running else fixed_moments)(values)
        scaled[str(name)] = standardise(values, mean, stddev).astype(np.float32)
        sources.append(Source(str(name), kind, bool(np.isnan(values).any()), [], float(mean[-1]), float(stddev[-1])))
    _check_size(sources, len(frame))
    return sources, scaled


def encode_frame(encoding: FeatureEncoding, frame: pd.DataFrame, scaled: Mapping[str, np.ndarray]) -> np.ndarray:
    """float32 contexts `[rows, d]`. `scaled` has the standard scores of the columns that are already read."""
    frame, rows = frame.rename(columns=str), np.arange(len(frame))
    contexts = np.zeros((len(frame), len(encoding.names)), dtype=np.float32)
    contexts[:, -1] = 1
    for source, start, slots in encoding.layout:
        scores = scaled.get(source.column)
        if scores is None:
            column = frame[find_key(frame.columns, source.column)]
            if source.kind == "category":
                codes, texts = read_texts(column)
                contexts[rows, np.array([slots[text] for text in texts], dtype=np.int64)[codes]] = 1
                continue
            scores = standardise(read_values(column, source.kind), source.mean, source.stddev)
        missing = np.isnan(scores)
        contexts[:, start] = np.where(missing, 0, scores)
        contexts[missing, slots[""]] = 1
    return contexts


def _category_source(column: pd.Series) -> Source:
    codes, texts = read_texts(column)
    commonest_spellings: dict[str, int] = {}
    for code in np.argsort(-np.bincount(codes), kind="stable").tolist():
        commonest_spellings.setdefault(category_key(texts[code]), code)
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
