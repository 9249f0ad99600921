"""The recommended agent with a learned encoder. docs/real-data.md says what its settings were chosen on."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torchbandit.agent import Agent
from torchbandit.encoders import MLP, PerReplica
from torchbandit.filters import AdaptiveFilter
from torchbandit.likelihoods import Likelihood, Normal
from torchbandit.policies import Policy

_CLICK_VARIANCE = 0.15
_LOGIT_VARIANCE = 4.0
_DRIFT_RATES = (0.0, 5e-3, 0.2)  # Slower rates win by explaining noise, and then keep unplayed arms too uncertain.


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

    Each replica has its own encoder. The default likelihood is `Normal(0.15)`, for rewards between 0 and 1: even on
    clicks it earns more than `Logistic()` over learned features. The prior variance follows a `Normal`'s variance.
    `filter_settings`, such as `device`, go to the filter.
    """
    likelihood = UnitNormal(_CLICK_VARIANCE) if likelihood is None else likelihood
    prior_variance = likelihood.variance.detach() if isinstance(likelihood, Normal) else _LOGIT_VARIANCE
    settings = {"drift_rates": _DRIFT_RATES, "prior_variance": prior_variance, **filter_settings}
    encoder = PerReplica(lambda own: MLP(dim, seed=own), batch_shape, seed)
    belief = AdaptiveFilter(num_arms, encoder.stacked.dim, likelihood=likelihood, batch_shape=batch_shape, **settings)
    return Agent(belief, policy, encoder, context_shape=(dim,), seed=seed)
