"""Linear dynamics whose matrix and noise are integrated out (Urteaga and Wiggins, appendix A), in recursive form.

Vectors are `[..., d, N]` and matrices `[..., d, d, N]`. `V` and `B` are held as square roots, so that they stay
positive definite in float32 and a draw needs no factorisation.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchbandit.functional.noise import Noise

_SHORTEST = 1e-12  # Added to a squared length, so that a particle at the origin divides nothing by 0.


class Statistics(NamedTuple):
    """One particle's posterior over the dynamics, given its own path."""

    matrix: Tensor  # L, the expected transition
    noise_root: Tensor  # V = noise_root noise_rootᵀ, the inverse Wishart's scale
    column_root: Tensor  # B = column_root column_rootᵀ, the transition's column covariance
    freedom: Tensor  # ν, the next step's degrees of freedom, `[..., 1, N]`


def _apply(matrix: Tensor, vector: Tensor) -> Tensor:
    return (matrix * vector.unsqueeze(-3)).sum(-2)


def _outer(left: Tensor, right: Tensor) -> Tensor:
    return left.unsqueeze(-2) * right.unsqueeze(-3)


def _squared_length(vector: Tensor) -> Tensor:
    return (vector * vector).sum(-2, keepdim=True)


def standard_draw(shape: torch.Size, freedom: Tensor, noise: Noise) -> Tensor:
    """Draw `t / √ν` for a standard multivariate Student-t with `ν = freedom [..., 1, N]`, exactly.

    Each coordinate is a Student-t given those before it, and Bailey's polar method draws one from two uniforms.
    """
    dim = shape[-2]
    coordinate = torch.arange(dim, dtype=freedom.dtype, device=freedom.device).unsqueeze(-1)
    power = noise.uniform(shape).log() * (-2 / (freedom + coordinate))
    # The CPU compiler writes `expm1` as `exp - 1`, which would round the steps of a long run to nothing.
    radius = torch.where(power < 1e-3, power * (1 + power / 2), power.expm1()).sqrt()
    draws = radius * torch.cos(math.pi * noise.uniform(shape))
    stretch = (1 + draws * draws).sqrt()
    for earlier in range(dim - 1):  # A product over an axis would stop the compiler from fusing.
        draws = torch.where(coordinate > earlier, draws * stretch[..., earlier : earlier + 1, :], draws)
    return draws


def step(weights: Tensor, statistics: Statistics, draw: Tensor) -> tuple[Tensor, Statistics]:
    """Move `weights` by a `standard_draw`, and add that move to the statistics.

    One thing is added to the appendix: where `Lθ` would be longer than `θ`, it is cut back to that length. Only noise
    then lengthens a particle, so none outruns a random walk. `L` learns from the cut; `V` doesn't count it as noise.
    """
    matrix, noise_root, column_root, freedom = statistics
    whitened = _apply(column_root.transpose(-2, -3), weights)
    inflation, growth = (1 + _squared_length(whitened)).sqrt(), (1 + _squared_length(draw)).sqrt()
    gain, error = _apply(column_root, whitened) / inflation, _apply(noise_root, draw)
    expected, allowed = _apply(matrix, weights), _squared_length(weights) + _SHORTEST
    cut = expected * (1 - (allowed / _squared_length(expected).clamp(min=allowed)).sqrt())
    return expected - cut + inflation * error, Statistics(
        matrix + _outer(error - cut / inflation, gain),
        noise_root + _outer(error, draw / (1 + growth)),
        column_root - _outer(gain, whitened / (1 + inflation)),
        freedom + 1,
    )


def noise_covariance(statistics: Statistics) -> Tensor:
    """Return `V / ν`, the squared scale of a step from the origin. It tends to the noise's covariance."""
    root = statistics.noise_root
    return (root.unsqueeze(-3) * root.unsqueeze(-4)).sum(-2) / statistics.freedom.unsqueeze(-2)
