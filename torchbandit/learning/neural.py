"""The recommended agent with a learned encoder. docs/real-data.md says what its settings were chosen on."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchbandit import checks
from torchbandit.agent import Agent
from torchbandit.encoders import MLP, PerReplica
from torchbandit.filters import AdaptiveFilter
from torchbandit.likelihoods import Likelihood, Normal
from torchbandit.policies import Policy

_CLICK_VARIANCE = 0.1
_LOGIT_VARIANCE = 4.0
_DRIFT_RATES = (0.0, 0.02, 0.3)  # Slower rates win by explaining noise, and then keep unplayed arms too uncertain.


class UnitNormal(Normal):
    """A `Normal` that refuses rewards on another scale than the one its variance was chosen for."""

    support = "from 0 to 1 (for others, pass a likelihood such as Normal(variance))"

    def supports(self, reward: Tensor) -> Tensor:
        return (reward >= 0) & (reward <= 1)


def neural_agent(
    num_arms: int,
    dim: int,
    *,
    likelihood: Likelihood | None = None,
    policy: Policy | None = None,
    batch_shape: Sequence[int] = (),
    seed: int | None = None,
    **filter_settings: Any,
) -> Agent:
    """Return an `AdaptiveFilter` over an `MLP` for contexts of `dim` standardised features, for an `OnlineLearner`.

    Each replica has its own encoder. The default likelihood is `Normal(0.1)`, for rewards between 0 and 1: even on
    clicks it earns more than `Logistic()` over learned features. The prior variance follows a `Normal`'s variance.
    `filter_settings`, such as `device`, go to the filter.
    """
    encoder = PerReplica(lambda own: MLP(dim, seed=own), batch_shape, seed)
    settings: dict[str, Any] = {"drift_rates": _DRIFT_RATES, "batch_shape": batch_shape}
    if likelihood is None and not filter_settings.get("arm_dim"):
        # With a mean of 0, an arm that has never been played would seem as bad as one that has never paid.
        settings["prior_mean"] = torch.zeros(1, encoder.stacked.dim)
        settings["prior_mean"][0, -1] = 1 / checks.check_count("num_arms", num_arms)
    likelihood = UnitNormal(_CLICK_VARIANCE) if likelihood is None else likelihood
    settings["prior_variance"] = likelihood.variance.detach() if isinstance(likelihood, Normal) else _LOGIT_VARIANCE
    belief = AdaptiveFilter(num_arms, encoder.stacked.dim, likelihood=likelihood, **settings | filter_settings)
    return Agent(belief, policy, encoder, context_shape=(dim,), seed=seed)
