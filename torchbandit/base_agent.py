"""The protocol of an agent."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from torchbandit import checks
from torchbandit.checks import TensorLike
from torchbandit.decisions import Inputs
from torchbandit.recording import Recorded


def arm_options(arm_features: TensorLike | None) -> dict[str, Any]:
    """Return the `options` of a call. An agent for a problem with no arm features need not take that keyword."""
    return {} if arm_features is None else {"arm_features": arm_features}


class BaseAgent(Recorded):
    """Anything that chooses arms and learns. `simulate`, `compare`, `evaluate` and configs take any subclass.

    They call it one round at a time, with `context [*batch, ...]`, `mask [*batch, A]` or `None`, and `action` and
    `reward [*batch]`. `options` holds `arm_features [*batch, A, k]` if the problem has them. Keep whatever changes in
    buffers or parameters, so that checkpoints and `.to()` reach it.
    """

    num_arms: int
    batch_shape: torch.Size

    def __init__(self, num_arms: int, batch_shape: Sequence[int] = ()) -> None:
        super().__init__()
        num_arms, batch_shape = checks.check_count("num_arms", num_arms), checks.check_batch_shape(batch_shape)
        vars(self).update(num_arms=num_arms, batch_shape=batch_shape)  # A subclass may make either a property.

    def select(self, context: Tensor, mask: Tensor | None = None, **options: Any) -> Tensor:
        """Return the chosen arms `[*batch]`, among those that `mask` marks `True`."""
        raise NotImplementedError(f"{type(self).__name__} must define select(context, mask=None, **options)")

    def update(
        self, context: Tensor, action: Tensor, reward: Tensor, dt: TensorLike = 1.0, **options: Any
    ) -> Tensor | None:
        """Learn from a reward, and then let `dt` pass. It may return the reward's log probability beforehand."""
        raise NotImplementedError(f"{type(self).__name__} must define update(context, action, reward, dt, **options)")

    def probabilities(self, context: Tensor, mask: Tensor | None = None, **options: Any) -> Tensor:
        """Return the chance `[*batch, A]` that `select` would now choose each arm. Only `evaluate` needs it."""
        raise NotImplementedError(f"{type(self).__name__} must define probabilities(context, mask) to be evaluated")

    def advance(self, dt: TensorLike = 1.0) -> None:
        """Let `dt` pass with no data."""

    @property
    def inputs(self) -> Inputs:
        """What this agent accepts."""
        device = next((x.device for x in chain(self.buffers(), self.parameters())), torch.get_default_device())
        return Inputs(self.num_arms, self.batch_shape, None, device)

    def checked_select(self, context: Tensor, mask: Tensor | None, options: dict[str, Tensor]) -> Tensor:
        """Call `select`, and refuse a choice that isn't an arm on offer."""
        inputs = self.inputs._replace(device=context.device)
        try:
            action = inputs.action(self.select(context, mask, **options), tuple(self.batch_shape))
            if mask is not None and inputs.validate:
                checks.check_values("action", action, mask.gather(-1, action[..., None])[..., 0], "an arm on offer")
        except (TypeError, ValueError) as error:
            raise type(error)(f"{type(self).__name__}.select: {error}") from error
        return action
