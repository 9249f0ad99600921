"""The recommended agent with a learned encoder."""

from collections.abc import Sequence
from typing import Any

import torch

from torchbandit import checks
from torchbandit.agent import Agent
from torchbandit.encoders import MLP, PerReplica
from torchbandit.filters import AdaptiveFilter
from torchbandit.policies import Policy

_MOST_INPUTS_KEPT = 32


def neural_agent(
    num_arms: int,
    dim: int,
    *,
    policy: Policy | None = None,
    batch_shape: Sequence[int] = (),
    seed: int | None = None,
    device: torch.device | str | None = None,
    **filter_settings: Any,
) -> Agent:
    """Return an `AdaptiveFilter` over an `MLP` for contexts of `dim` standardised features, for an `OnlineLearner`.

    Each replica has its own encoder. `filter_settings`, such as `likelihood`, go to the filter.
    """
    dim = checks.check_count("dim", dim)

    def build(seed: int) -> MLP:
        return MLP(dim, keep_inputs=dim <= _MOST_INPUTS_KEPT, seed=seed)

    encoder = PerReplica(build, batch_shape, seed)
    filter_settings = {"drift_rates": (0.0, 1e-3, 3e-2, 1.0), **filter_settings}
    belief = AdaptiveFilter(num_arms, encoder.stacked.dim, batch_shape=batch_shape, device=device, **filter_settings)
    return Agent(belief, policy, encoder, context_shape=(dim,), seed=seed)
