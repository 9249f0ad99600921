"""Forgetting by discounting old evidence (Xu et al., section 4)."""

import torch
from torch import Tensor

from torchbandit.dynamics.base import GaussianPrior
from torchbandit.dynamics.schedules import Schedule, Scheduled
from torchbandit.functional.linalg import identity_like, matmul, symmetrise
from torchbandit.settings import Number, Values


class Discount(Scheduled):
    """Each round, evidence keeps the weight `1 / (1 + rate)`. For Gaussian filters.

    `bounded=False` is the paper's `Σ ← (1 + rate) Σ`, which grows without limit wherever no data arrives.
    By default the prior is not forgotten, so the covariance stays below the prior's.
    """

    def __init__(self, rate: Values | Schedule, bounded: bool = True, *, learnable: bool = False) -> None:
        super().__init__("rate", rate, learnable)
        self.bounded = bounded

    def predict(
        self, loc: Tensor, cov: Tensor, dt: Number, clock: Tensor, prior: GaussianPrior
    ) -> tuple[Tensor, Tensor]:
        log_growth = (dt * self.value_after(clock).log1p()).to(cov.dtype)
        if not self.bounded:
            return loc, log_growth.exp() * cov
        # Mixing in the prior's precision, to first order. That needs no solve, and is safe up to a doubling.
        relative = prior.solve(cov)
        grown = cov + log_growth.clamp(max=1).expm1().clamp(max=1) * (cov - symmetrise(matmul(cov, relative)))
        if not isinstance(dt, Tensor):
            return loc, grown
        # Over a gap the first order falls short, so mix exactly.
        mixed = torch.lerp(relative, identity_like(cov), torch.exp(-log_growth.clamp(max=40)))
        matrices_last = (x.movedim((1, 2), (-2, -1)) for x in (mixed, cov))
        exact = torch.linalg.solve_ex(*matrices_last, left=False).result.movedim((-2, -1), (1, 2))
        return loc, torch.where(dt > 1, symmetrise(exact), grown)
