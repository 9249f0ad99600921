"""The one record of logged rounds, and the one validator of what users pass to filters and agents."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchbandit import checks


class Decisions(NamedTuple):
    """`N` logged rounds in time order, as tensors, arrays or lists. With replicas, `*batch` follows `N`.

    `Inputs.check` returns one that holds tensors. That one may also be a single round, with no axis `N`.
    """

    contexts: Any  # [N, d], or [N, *context_shape] for an agent with an encoder
    actions: Any  # [N]
    rewards: Any  # [N], NaN where not observed
    propensities: Any = None  # [N]: the logger's probability of each action
    dt: Any = 1.0  # A number or [N]: the time to the next row
    masks: Any = None  # [N, A]: True for the arms that were on offer
    arm_features: Any = None  # [A, k] or [N, A, k]

    def map(self, function: Callable[[Tensor], Tensor]) -> "Decisions":
        """Apply `function` to each field that is a tensor."""
        return Decisions(*(function(x) if isinstance(x, Tensor) else x for x in self))

    def take(self, rows: int | slice | Tensor) -> "Decisions":
        """Return some of the rounds of a checked record."""
        return self.map(lambda column: column[rows])

    def played_features(self) -> Tensor:
        """Return the played arm's `arm_features [..., k]`, of a checked record that has them."""
        return self.arm_features.take_along_dim(self.actions[..., None, None], -2).squeeze(-2)

    def with_dt(self) -> "Decisions":
        """Return a checked record whose `dt` is a tensor, even if every gap is 1."""
        return self._replace(dt=self.dt * torch.ones_like(self.rewards, dtype=torch.float64))


class Inputs(NamedTuple):
    """What one filter or agent accepts. Values are read only if `validate` is set; shapes and devices always are."""

    num_arms: int
    batch_shape: tuple[int, ...]
    context_shape: tuple[int, ...] | None  # `None` is a vector of any length.
    device: torch.device
    dtype: torch.dtype = torch.float64
    casts_context: bool = False  # An encoder's context keeps its own dtype, since it may hold token ids.
    arm_dim: int | None = None  # `None` takes any arm features, or none.
    validate: bool = True
    supports: Callable[[Tensor], Tensor] = torch.isfinite
    support: str = "a finite number"
    whole_rounds_for: str = ""  # The name of dynamics that refuse a fractional `dt`.

    def check(self, given: Decisions) -> Decisions:
        """Return one round, or many, as tensors. Its `dt` is the number 1, or float64 and shaped like the rewards."""
        context, leading = self.context(given.contexts)
        shape = (*leading, *self.batch_shape)
        action = self.action(given.actions, shape)
        reward = checks.as_tensor("reward", given.rewards, self.device, self.dtype)
        checks.check_shape("reward", reward, shape)
        if self.validate:
            checks.check_rewards(reward, self.supports, self.support)
        propensities, masks = given.propensities, self.mask(given.masks, leading)
        if propensities is not None:
            propensities = checks.as_tensor("propensities", propensities, self.device, torch.float64)
            checks.check_shape("propensities", propensities, shape)
            checks.check_values("propensities", propensities, (propensities > 0) & (propensities <= 1), "in (0, 1]")
        if masks is not None:
            offered = masks.gather(-1, action.unsqueeze(-1)).squeeze(-1)
            checks.check_values("action", action, offered, "an arm that its mask has on offer")
        dt, arm_features = self.dt(given.dt, shape), self.arm_features(given.arm_features, leading)
        return Decisions(context, action, reward, propensities, dt, masks, arm_features)

    def accepts(self, context: Any, *outcome: Any) -> bool:
        """Say whether one replica's context, and its action and reward if given, are valid and in plain Python."""
        if outcome:
            action, reward = outcome
            valid = type(action) is int and 0 <= action < self.num_arms and isinstance(reward, int | float)
            if not (valid and checks.is_reward(self.supports, reward)):
                return False
        return type(context) is list and (len(context),) == self.context_shape and checks.are_finite(context)

    def accepts_arrays(self, context: np.ndarray, *outcome: np.ndarray) -> bool:
        """Say the same of many contexts, and of any actions and rewards, that have the right shapes and dtypes."""
        if outcome:
            action, reward = outcome
            valid = action.view(np.uint64).max() < self.num_arms  # Unsigned, a negative number is the largest.
            if not (valid and abs(reward).max() <= checks.LARGEST_INPUT):
                return False
            if not self.supports(torch.from_numpy(reward)).all():
                return False
        return abs(context).max(initial=0) <= checks.LARGEST_INPUT

    def context(self, context: Any) -> tuple[Tensor, tuple[int, ...]]:
        """Return the context, and `()` or `(n,)` for its axis of rounds or requests."""
        context = checks.as_tensor("context", context, self.device, self.dtype if self.casts_context else None)
        shape = context.shape[-1:] if self.context_shape is None else self.context_shape
        leading = checks.leading_axis("context", context, (*self.batch_shape, *shape))
        if self.validate and context.is_floating_point():
            checks.check_finite("context", context)
        return context, leading

    def action(self, action: Any, shape: tuple[int, ...]) -> Tensor:
        action = checks.as_tensor("action", action, self.device)
        if action.dtype != torch.int64:
            if (action.is_floating_point() and action.numel()) or action.dtype == torch.bool:
                raise TypeError(f"action must hold integers, got {action.dtype}")
            action = action.long()
        checks.check_shape("action", action, shape)
        if self.validate:
            checks.check_range("action", action, 0, self.num_arms - 1, f"an arm from 0 to {self.num_arms - 1}")
        return action

    def mask(self, mask: Any, leading: tuple[int, ...]) -> Tensor | None:
        """Return `[*leading, *batch, A]`. One mask `[A]` or `[*batch, A]` may serve all."""
        if mask is None:
            return None
        mask, shape = checks.as_tensor("mask", mask, self.device), (*self.batch_shape, self.num_arms)
        if mask.dtype != torch.bool:
            raise TypeError(f"mask must be boolean, with True for an available arm, got {mask.dtype}")
        if mask.shape not in (shape[-1:], shape):
            checks.check_shape("mask", mask, (*leading, *shape))
        return mask.expand(*leading, *shape)

    def arm_features(self, features: Any, leading: tuple[int, ...]) -> Tensor | None:
        """Return `[*leading, *batch, A, k]`. One table `[*batch, A, k]` may serve all rounds or requests."""
        if features is None and self.arm_dim:
            raise ValueError(f"arm_features must be given, with {self.arm_dim} for each arm")
        if features is None:
            return None
        if self.arm_dim == 0:
            raise ValueError("arm_features needs a filter built with arm_dim, the number of features of an arm")
        features = checks.as_tensor("arm_features", features, self.device, self.dtype)
        shape = (*self.batch_shape, self.num_arms, *((self.arm_dim,) if self.arm_dim else features.shape[-1:]))
        if features.shape != shape:
            checks.check_shape("arm_features", features, (*leading, *shape))
        if self.validate:
            checks.check_finite("arm_features", features)
        return features.expand(*leading, *shape)

    def dt(self, dt: Any, shape: tuple[int, ...]) -> float | Tensor:
        if isinstance(dt, int | float) and dt == 1:
            return 1.0
        dt = checks.as_tensor("dt", dt, self.device, torch.float64)
        if dt.ndim:
            checks.check_shape("dt", dt, shape)
        if self.validate:
            checks.check_range("dt", dt, 0, checks.LARGEST_INPUT, "finite and not negative")
            if self.whole_rounds_for:
                checks.check_values("dt", dt, dt == dt.floor(), f"a whole number for this {self.whole_rounds_for}")
        return dt.expand(shape)
