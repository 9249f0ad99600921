"""Linear dynamics whose matrix and noise are integrated out (Urteaga and Wiggins, appendix A), in recursive form.

Vectors are `[..., d, N]` and matrices `[..., d, d, N]`. `V` and `B` are held as square roots, so that they stay
positive definite in float32 and a draw needs no factorisation.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchbandit.functional.noise import Noise


class Statistics(NamedTuple):
    """One particle's posterior over the dynamics, given its own path."""

    matrix: Tensor  # L, the expected transition
    noise_root: Tensor  # V = noise_root noise_rootᵀ, the inverse Wishart's scale
    column_root: Tensor  # B = column_root column_rootᵀ, the transition's column covariance


def _apply(matrix: Tensor, vector: Tensor) -> Tensor:
    return (matrix * vector.unsqueeze(-3)).sum(-2)


def _outer(left: Tensor, right: Tensor) -> Tensor:
    return left.unsqueeze(-2) * right.unsqueeze(-3)


def standard_draw(shape: torch.Size, freedom: Tensor, noise: Noise) -> Tensor:
    """Draw `t / √ν` for a standard multivariate Student-t with `ν = freedom [..., 1, 1]`, exactly.

    Each coordinate is a Student-t given those before it, and Bailey's polar method draws one from two uniforms.
    """
    dim = shape[-2]
    freedom = freedom + torch.arange(dim, dtype=freedom.dtype, device=freedom.device).unsqueeze(-1)
    radius = torch.expm1(noise.uniform(shape).log() * (-2 / freedom)).sqrt()
    draws = radius * torch.cos(math.pi * noise.uniform(shape))
    earlier = torch.ones(dim, dim, dtype=torch.bool, device=draws.device).tril(-1).unsqueeze(-1)
    return draws * torch.where(earlier, 1 + draws.unsqueeze(-3) ** 2, 1).prod(-2).sqrt()


def step(weights: Tensor, statistics: Statistics, draw: Tensor) -> tuple[Tensor, Statistics]:
    """Move `weights` by a `standard_draw`, and add that move to the statistics."""
    matrix, noise_root, column_root = statistics
    whitened = _apply(column_root.transpose(-2, -3), weights)
    inflation = (1 + (whitened * whitened).sum(-2, keepdim=True)).sqrt()
    gain, error = _apply(column_root, whitened) / inflation, _apply(noise_root, draw)
    growth = (1 + (draw * draw).sum(-2, keepdim=True)).sqrt()
    return _apply(matrix, weights) + inflation * error, Statistics(
        matrix + _outer(error, gain),
        noise_root + _outer(error, draw / (1 + growth)),
        column_root - _outer(gain, whitened / (1 + inflation)),
    )
