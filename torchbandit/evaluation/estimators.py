"""Off-policy estimates of a policy's mean reward, from tensors `[N]` with one entry for each logged row.

`weight` is the policy's probability of the logged action over the logger's. A row whose `reward` is NaN is left out.
`reward_range` holds the least and the most that a reward can be. By default it is (0, 1) if every reward is 0 or 1,
and otherwise the extremes seen.
"""

import math
from typing import Any

import torch
from torch import Tensor

from torchbandit import checks
from torchbandit.checks import TensorLike
from torchbandit.evaluation.intervals import Curve, Estimate, excess_weight, running_mean, uncovered_share

Range = tuple[float, float]


def effective_sample_size(weight: TensorLike) -> float:
    """Return Kish's `(Σw)² / Σw²`: how many rows of the policy's own would be as informative."""
    weight = torch.as_tensor(weight, dtype=torch.float64)
    if not weight.any():
        return 0.0
    weight = weight / weight.max()
    return float(weight.sum().square() / weight.square().sum())


def ips(weight: TensorLike, reward: TensorLike, *, reward_range: Range | None = None, level: float = 0.95) -> Estimate:
    """Inverse propensity scoring: the mean of `weight · reward`. It is unbiased."""
    nothing = torch.zeros_like(torch.as_tensor(reward))
    return doubly_robust(weight, reward, nothing, nothing, reward_range=reward_range, level=level)


def snips(
    weight: TensorLike, reward: TensorLike, *, reward_range: Range | None = None, level: float = 0.95
) -> Estimate:
    """Self-normalised IPS: `Σ weight · reward / Σ weight`. It trades a bias of order `1 / N` for variance."""
    reward, weight = observed_rows(reward, weight=weight)
    bounds = reward_bounds(reward, reward_range)
    curve = weighted_mean(weight, reward, bounds, level).widened(ignorance(weight, bounds, level))
    return curve.last.within(*bounds)


def doubly_robust(
    weight: TensorLike,
    reward: TensorLike,
    expected: TensorLike,
    predicted: TensorLike,
    *,
    reward_range: Range | None = None,
    level: float = 0.95,
) -> Estimate:
    """The mean of `expected + weight · (reward - predicted)` (Dudík, Langford and Li, 2011).

    `predicted` is a model's reward for the logged action, and `expected` is its mean over the policy's actions. The
    estimate is unbiased however poor the model is, provided that it had not seen the row's reward.
    """
    reward, weight, expected, predicted = observed_rows(reward, weight=weight, expected=expected, predicted=predicted)
    bounds = reward_bounds(reward, reward_range)
    curve = linear_mean(expected - weight * predicted, weight, reward, bounds, level)
    return curve.widened(ignorance(weight, bounds, level, predicted)).last.within(*bounds)


# What follows takes the rows that `observed_rows` returned.


def linear_mean(offset: Tensor, slope: Tensor, reward: Tensor, bounds: Range, level: float) -> Curve:
    """Return the running mean of `offset + slope · reward`."""
    return running_mean(offset + slope * reward, torch.stack([offset + slope * bound for bound in bounds]), level)


def weighted_mean(weight: Tensor, reward: Tensor, bounds: Range, level: float) -> Curve:
    """Linearise `Σ weight · reward / Σ weight` about its value. Only the curve's last point is that ratio."""
    share = weight / weight.mean()
    return linear_mean((1 - share) * (share * reward).mean(), share, reward, bounds, level)


def ignorance(weight: Tensor, bounds: Range, level: float, predicted: Tensor | None = None) -> Tensor:
    """Return how far `[N]` an estimate could be off because the weights don't average 1.

    Where weight is lacking, the estimate counts on `predicted` (0 for `ips`) or else on the rewards that were seen.
    """
    low, high = bounds
    if predicted is not None:
        low, high = min(low, float(predicted.min())), max(high, float(predicted.max()))
    return (uncovered_share(weight, level) + excess_weight(weight, level)) * (high - low)


def reward_bounds(reward: Tensor, reward_range: Range | None) -> Range:
    """Check `reward_range`, or find its default."""
    if reward_range is not None:
        low, high = reward_range
        if not -math.inf < low <= high < math.inf:
            raise ValueError(f"reward_range must be two finite numbers, the lower first, got {reward_range}")
        checks.check_values("reward", reward, ~((reward < low) | (reward > high)), f"from {low} to {high}")
        return low, high
    seen = reward[~reward.isnan()]
    return (0.0, 1.0) if ((seen == 0) | (seen == 1)).all() else (float(seen.min()), float(seen.max()))


def observed_rows(reward: TensorLike, **columns: Any) -> list[Tensor]:
    """Check `reward` and `columns`, and return them in float64, without the rows that have no reward."""
    reward = torch.as_tensor(reward, dtype=torch.float64)
    checks.check_shape("reward", reward, (reward.numel(),))
    checks.check_values("reward", reward, ~reward.isinf(), "finite, or NaN if not observed")
    observed = ~reward.isnan()
    if observed.sum() < 2:
        raise ValueError(f"an estimate needs at least 2 rows with a reward, got {int(observed.sum())}")
    kept = [reward[observed]]
    for name, given in columns.items():
        column = checks.as_tensor(name, given, reward.device, torch.float64)
        checks.check_shape(name, column, tuple(reward.shape))
        checks.check_values(name, column, column.isfinite(), "finite")
        if name == "weight":
            checks.check_values(name, column, column >= 0, "at least 0")
        kept.append(column[observed])
    return kept
