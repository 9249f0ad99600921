"""What rules that ignore the features earn on a labelled table."""

import torch
from torch import Tensor


def label_baselines(labels: Tensor, num_arms: int, delay: int = 0) -> dict[str, dict[str, Tensor]]:
    """Return the curves of uniform play, of the commonest label so far, and of repeating the last label.

    The last two are told each true label, `delay` rounds late, which is more than a bandit learns with three
    classes or more. Every choice among equals counts as its expected reward, so the curves have no sampling error.
    """
    uniform = torch.full((len(labels),), 1 / num_arms, dtype=torch.float64)
    commonest, repeat = uniform.clone(), uniform.clone()
    told, asked = labels[: max(len(labels) - delay - 1, 0)], labels[delay + 1 :]
    repeat[delay + 1 :] = told == asked

    counts, most, leaders, earned = [0] * num_arms, 0, 0, []
    for known, label in zip(told.tolist(), asked.tolist(), strict=True):
        counts[known] += 1
        most, leaders = (counts[known], 1) if counts[known] > most else (most, leaders + (counts[known] == most))
        earned.append((counts[label] == most) / leaders)
    commonest[delay + 1 :] = torch.tensor(earned, dtype=torch.float64)
    return {"uniform": _curves(uniform), "commonest": _curves(commonest), "repeat-last": _curves(repeat)}


def _curves(reward: Tensor) -> dict[str, Tensor]:
    return {
        "cumulative_regret": (1 - reward).cumsum(0),
        "cumulative_regret_se": torch.zeros_like(reward),
        "cumulative_reward": reward.cumsum(0),
        "reward_ratio": reward.cumsum(0) / torch.arange(1, len(reward) + 1),
        "regret": 1 - reward,
        "reward": reward,
    }
