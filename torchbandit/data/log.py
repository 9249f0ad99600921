"""A log of past decisions: what was seen, what was chosen, how likely that was, and what it paid."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch

from torchbandit.data.columns import find_column, holds_numbers, is_position, read_numbers, read_texts, refuse_cells
from torchbandit.data.dates import holds_dates, read_seconds
from torchbandit.data.encoding import FeatureEncoding
from torchbandit.data.selection import choose_features
from torchbandit.data.table import read_table

_FILL_IN = "fill it in or remove the row"


class UnexpectedReward(ValueError):
    """A reward is a number, but not one of `reward_values`."""


@dataclass(frozen=True)
class Log:
    contexts: torch.Tensor  # [N, d] float32
    actions: torch.Tensor  # [N] int64, indices into `arms`
    rewards: torch.Tensor  # [N] float64, NaN where not observed
    propensities: torch.Tensor  # [N] float64
    dt: torch.Tensor  # [N] float64: the time to the next row in `time_unit`s, and 0 at the end; ones if untimed
    time_column: str | None
    has_dates: bool  # Whether that column holds dates, and not numbers
    time_unit: float | None  # The mean gap between rows: in seconds for dates, else in the column's own unit
    last_time: float | None  # In seconds since 1970 for dates, else in the column's own unit
    arms: list[str]
    encoding: FeatureEncoding


def load_log(
    path: str | os.PathLike[str],
    *,
    action: str,
    reward: str,
    propensity: str,
    time: str | None = None,
    features: list[str] | None = None,
    reward_values: Sequence[float] | None = None,
    reward_range: tuple[float, float] | None = None,
) -> Log:
    """Reads a table with one decision in each row.

    Args:
        path: A CSV or Parquet file.
        action: The column of chosen actions, which may be any text.
        reward: The column of rewards: numbers, true or false, or empty if not observed.
        propensity: The column of the logging policy's probabilities for the chosen actions.
        time: A column of dates or numbers, by which the rows are stably sorted before they are scaled.
        features: The columns to use. By default, all the others but row numbers, ids and timestamps.
        reward_values: The only rewards allowed, such as `(0, 1)` for clicks.
        reward_range: The lowest and highest rewards allowed.
    """
    header = None if all(map(is_position, (action, reward, propensity))) else True
    frame = read_table(path, header=header, text=[action])
    action = find_column(frame, action, "action")
    reward = find_column(frame, reward, "reward")
    propensity = find_column(frame, propensity, "propensity")
    time = None if time is None else find_column(frame, time, "time")
    roles = {action: "action", reward: "reward", propensity: "propensity"}
    if len(roles) < 3 or time in roles:
        raise ValueError("the action, reward, propensity and time must be different columns; name each one's own")

    actions, arms = read_texts(frame[action])
    refuse_cells(frame[action], (np.array(arms, dtype=object) == "")[actions], f"is not an action; {_FILL_IN}")
    rewards = _read_rewards(frame[reward], reward_values, reward_range)
    propensities = read_numbers(frame[propensity])
    refuse_cells(
        frame[propensity],
        ~((propensities > 0) & (propensities <= 1)),
        "is not a propensity in (0, 1]; give the probability with which the action was chosen",
    )

    order, dt, time_unit, last_time = np.arange(len(frame)), np.ones(len(frame)), None, None
    has_dates = time is not None and (holds_dates(frame[time]) or not holds_numbers(frame[time]))
    if time is not None:
        times = _read_times(frame[time], has_dates)
        order = times.argsort(kind="stable")
        last_time = float(times.max())
        time_unit = float(np.ptp(times)) / (len(times) - 1)
        dt = np.diff(times[order], append=last_time) / time_unit

    columns, dropped = choose_features(frame, features, roles, time)
    encoding, contexts = FeatureEncoding.fit(frame[columns].iloc[order], dropped)
    return Log(
        contexts=contexts,
        actions=torch.from_numpy(actions[order]),
        rewards=torch.from_numpy(rewards[order]),
        propensities=torch.from_numpy(propensities[order]),
        dt=torch.from_numpy(dt),
        time_column=time,
        has_dates=has_dates,
        time_unit=time_unit,
        last_time=last_time,
        arms=arms,
        encoding=encoding,
    )


def _read_rewards(column: pd.Series, values: Sequence[float] | None, allowed: tuple[float, float] | None) -> np.ndarray:
    rewards = read_numbers(column)
    if values is not None:
        problem = f"is not a reward of {' or '.join(f'{value:g}' for value in values)}"
        refuse_cells(column, ~(np.isin(rewards, values) | np.isnan(rewards)), problem, UnexpectedReward)
    if allowed is not None:
        low, high = allowed
        problem = f"is outside the reward range [{low:g}, {high:g}]; correct it or choose a likelihood that allows it"
        refuse_cells(column, (rewards < low) | (rewards > high), problem)
    return rewards


def _read_times(column: pd.Series, has_dates: bool) -> np.ndarray:
    times = read_seconds(column) if has_dates else read_numbers(column)
    refuse_cells(column, np.isnan(times), f"is not a time; {_FILL_IN}")
    if np.ptp(times) == 0:
        raise ValueError(f"column {column.name!r} has the same time in every row; leave the time column out")
    return times
