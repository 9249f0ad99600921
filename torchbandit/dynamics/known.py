"""Dynamics with a known linear-Gaussian rule."""

import torch
from torch import Tensor

from torchbandit.dynamics.base import Dynamics, Transition
from torchbandit.dynamics.schedules import Schedule, Scheduled
from torchbandit.settings import Number, Values, as_setting, covariance_root


class Static(Dynamics):
    """The weights never move."""

    additive = True

    def transition(self, dt: Number, clock: Tensor) -> Transition:
        return Transition()


class RandomWalk(Scheduled):
    """Each weight takes an independent Gaussian step, of this `variance` for each unit of time."""

    def __init__(self, variance: Values | Schedule, *, learnable: bool = False) -> None:
        super().__init__("variance", variance, learnable)
        self.additive = not self.whole_rounds

    def transition(self, dt: Number, clock: Tensor) -> Transition:
        return Transition(variance=self.value_after(clock) * dt)


class MeanReverting(Dynamics):
    """An Ornstein–Uhlenbeck process that returns to the prior: old evidence fades by `exp(-dt / timescale)`."""

    def __init__(self, timescale: Values, *, learnable: bool = False) -> None:
        super().__init__()
        self.register_setting("timescale", timescale, above=0, learnable=learnable)

    def transition(self, dt: Number, clock: Tensor) -> Transition:
        return Transition(decay=torch.exp(-dt / self.timescale), to_prior=True)


class LinearDynamics(Dynamics):
    """`β ← transition β + ε` with `ε ~ N(0, covariance)`, once a round.

    Each matrix is `[d, d]`, `[A, d, d]` or, with a `Softmax` likelihood, `[A, C, d, d]`.
    """

    whole_rounds = True

    def __init__(self, transition: Values, covariance: Values, *, learnable: bool = False) -> None:
        super().__init__()
        matrix = as_setting("transition", transition)
        root = covariance_root("covariance", as_setting("covariance", covariance), definite=learnable)
        for name, value in ("transition", matrix), ("covariance", root):
            if not 2 <= value.ndim <= 4 or value.shape[-2:] != root.shape[-2:]:
                raise ValueError(
                    f"{name} must be [d, d], [A, d, d] or [A, C, d, d] with d = {root.shape[-1]}, "
                    f"got shape {tuple(value.shape)}"
                )
        self.register_tensor("matrix", matrix, learnable)
        self.register_tensor("root", root, learnable)
        self.per_arm = max(matrix.ndim, root.ndim) > 2

    @property
    def covariance(self) -> Tensor:
        return self.root @ self.root.mT

    def transition(self, dt: Number, clock: Tensor) -> Transition:
        return Transition(matrix=self.matrix, root=self.root)

    def check(self, num_arms: int, categories: int, dim: int) -> None:
        for name, value in ("transition", self.matrix), ("covariance", self.root):
            expected = (*(num_arms, categories)[: value.ndim - 2], dim, dim)
            if value.shape != expected:
                raise ValueError(f"{name} must have shape {expected} for this problem, got {tuple(value.shape)}")
