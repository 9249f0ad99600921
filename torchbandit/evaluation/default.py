"""The agent for a log about which nothing is known."""

import math

import torch

from torchbandit.agent import Agent
from torchbandit.data import FeatureEncoding
from torchbandit.filters import AdaptiveFilter
from torchbandit.likelihoods import Logistic, Normal

_BASE_LOGIT_STDDEV = 3.0  # Click rates from 0.2% to 99.8% lie within two deviations.
_BASE_REWARD_STDDEVS = 100.0


def default_agent(
    num_arms: int, encoding: FeatureEncoding, *, reward_stddev: float | None = None, seed: int | None = 0
) -> Agent:
    """Return an `AdaptiveFilter` under the default policy, with a prior that reads no reward.

    Each column adds about 1 to a context's squared length, so the prior variance is shared out among the columns:
    together they move an activation by about 1, however many they are. The constant's prior is wide. A click rate
    under 1% is then learned as an arm's base rate, and not blamed on whichever features were there.

    Args:
        reward_stddev: For real rewards, roughly how far one strays from its mean. By default, rewards are 0 or 1.
    """
    if reward_stddev is not None and not 0 < reward_stddev < math.inf:
        raise ValueError(f"reward_stddev must be a positive number, got {reward_stddev}")
    scale, base = (1.0, _BASE_LOGIT_STDDEV) if reward_stddev is None else (reward_stddev, _BASE_REWARD_STDDEVS)
    columns = max(1, len(encoding.columns))
    shape = torch.ones(len(encoding.names), dtype=torch.float64)
    shape[-1] = base**2 * columns
    belief = AdaptiveFilter(
        num_arms,
        len(shape),
        likelihood=Logistic() if reward_stddev is None else Normal(scale**2),
        prior_variance=scale**2 / columns,
        prior_covariance=shape.diag(),
    )
    return Agent(belief, seed=seed)
