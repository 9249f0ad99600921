"""Turn what users pass to a filter into tensors of the right kind, or say what is wrong with it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchbandit import checks
from torchbandit.dynamics import Dynamics
from torchbandit.likelihoods import Likelihood
from torchbandit.settings import Number


class Rounds(NamedTuple):
    """One round, or several on a first axis. `dt` is the number 1, or a float64 tensor shaped like `reward`."""

    context: Tensor
    action: Tensor
    reward: Tensor
    dt: Number
    arm_features: Tensor | None


class Inputs(NamedTuple):
    """What one filter accepts. Values are read only if `validate` is set; shapes and devices always are."""

    num_arms: int
    dim: int
    arm_dim: int
    batch_shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    validate: bool

    def context(self, context: Any) -> tuple[Tensor, tuple[int, ...]]:
        """Return the context, and `()` or `(n,)` for its axis of rounds or requests."""
        context = checks.as_tensor("context", context, self.device, self.dtype)
        leading = checks.leading_axis("context", context, (*self.batch_shape, self.dim))
        if self.validate:
            checks.check_finite("context", context)
        return context, leading

    def accepts(self, supports: Callable[[Tensor], Tensor], context: Any, *outcome: Any) -> bool:
        """Say whether one replica's context, and its action and reward if given, are valid and in plain Python."""
        if outcome:
            action, reward = outcome
            valid = type(action) is int and 0 <= action < self.num_arms and isinstance(reward, int | float)
            if not (valid and checks.is_reward(supports, reward)):
                return False
        return type(context) is list and len(context) == self.dim and checks.are_finite(context)

    def arm_features(self, features: Any, leading: tuple[int, ...]) -> Tensor | None:
        """Return `[*leading, *batch, A, k]`. One table `[*batch, A, k]` may serve all rounds or requests."""
        if (features is None) != (self.arm_dim == 0):
            raise ValueError(
                f"arm_features must be given, with {self.arm_dim} for each arm"
                if features is None
                else "arm_features needs a filter built with arm_dim, the number of features of an arm"
            )
        if features is None:
            return None
        features = checks.as_tensor("arm_features", features, self.device, self.dtype)
        shape = (*self.batch_shape, self.num_arms, self.arm_dim)
        if features.shape != shape:
            checks.check_shape("arm_features", features, (*leading, *shape))
        if self.validate:
            checks.check_finite("arm_features", features)
        return features.expand(*leading, *shape)

    def dt(self, dt: Any, shape: tuple[int, ...], dynamics: Dynamics) -> Number:
        if isinstance(dt, int | float) and dt == 1:
            return 1.0
        dt = checks.as_tensor("dt", dt, self.device, torch.float64)
        if dt.ndim:
            checks.check_shape("dt", dt, shape)
        if self.validate:
            checks.check_range("dt", dt, 0, checks.LARGEST_INPUT, "finite and not negative")
            if dynamics.whole_rounds:
                checks.check_values("dt", dt, dt == dt.floor(), f"a whole number for this {type(dynamics).__name__}")
        return dt.expand(shape)

    def rounds(self, given: tuple[Any, ...], likelihood: Likelihood, dynamics: Dynamics) -> Rounds:
        """Check `given`, which holds the fields of `Rounds`."""
        context, action, reward, dt, arm_features = given
        context, leading = self.context(context)
        shape = (*leading, *self.batch_shape)
        action = checks.as_tensor("action", action, self.device)
        if action.dtype != torch.int64:
            if (action.is_floating_point() and action.numel()) or action.dtype == torch.bool:
                raise TypeError(f"action must hold integers, got {action.dtype}")
            action = action.long()
        reward = checks.as_tensor("reward", reward, self.device, self.dtype)
        checks.check_shape("action", action, shape)
        checks.check_shape("reward", reward, shape)
        if self.validate:
            checks.check_range("action", action, 0, self.num_arms - 1, f"an arm from 0 to {self.num_arms - 1}")
            checks.check_rewards(reward, likelihood.supports, likelihood.support)
        return Rounds(context, action, reward, self.dt(dt, shape, dynamics), self.arm_features(arm_features, leading))
