"""Weighted particles `[..., D, N]`, with the particles on the last axis and normalised log weights `[..., N]`."""

import math

import torch
from torch import Tensor

from torchbandit.functional.linalg import SMALL, square_root
from torchbandit.functional.noise import Noise

LIMIT = 1e15  # Particles are held within this, so that their squares are finite in float32.


def transform(matrix: Tensor, particles: Tensor) -> Tensor:
    """Multiply `[..., E, D]` by `[..., D, N]`."""
    if particles.shape[-2] > SMALL:
        return matrix @ particles
    return (matrix.unsqueeze(-1) * particles.unsqueeze(-3)).sum(-2)


def move(particles: Tensor, matrix: Tensor, loc: Tensor, cov: Tensor, *, noise: Noise) -> Tensor:
    """Draw each particle from `N(matrix θ + loc, cov)`.

    The second half of an even number takes the first half's noise, negated. Each draw keeps its distribution, the
    noise can't shift their mean, and half as many random numbers are needed.
    """
    halves = 2 - particles.shape[-1] % 2
    jitter = transform(square_root(cov), noise.normal((*particles.shape[:-1], particles.shape[-1] // halves)))
    signs = 1 - 2 * torch.arange(halves, dtype=particles.dtype, device=particles.device).unsqueeze(-1)
    means = (transform(matrix, particles) + loc.unsqueeze(-1)).unflatten(-1, (halves, -1))
    return keep_finite(means + signs * jitter.unsqueeze(-2)).flatten(-2)


def keep_finite(particles: Tensor) -> Tensor:
    """Send an exploded particle back to the origin. Merely bounded, it would still swamp every weighted sum."""
    return torch.where(particles.abs() < LIMIT, particles, 0)


def reweight(log_weights: Tensor, log_likelihood: Tensor) -> tuple[Tensor, Tensor]:
    """Return the new log weights and the log evidence. What no particle can explain leaves the weights alone."""
    joint = log_weights + torch.where(log_likelihood < math.inf, log_likelihood, -math.inf)
    top = joint.detach().amax(-1, keepdim=True)
    possible = top > -math.inf
    # The peak is taken off first, or a huge log likelihood would round away the sum that normalises the weights.
    joint = torch.where(possible, joint - top, log_weights)
    log_total = joint.exp().sum(-1, keepdim=True).log()
    return joint - log_total, (log_total + top).squeeze(-1)


def weighted_mean(particles: Tensor, weights: Tensor) -> Tensor:
    return (particles * weights.unsqueeze(-2)).sum(-1)


def weighted_covariance(particles: Tensor, weights: Tensor, mean: Tensor) -> Tensor:
    """Return the second moments `[..., D, D]` about `mean [..., D]`."""
    centred = particles - mean.unsqueeze(-1)
    weighted = centred * weights.unsqueeze(-2)
    if particles.shape[-2] <= 8:  # Compiled, these sums share a loop, where each hides the others' waiting.
        moments = torch.stack([(weighted * row).sum(-1) for row in centred.split(1, -2)], -1)
    else:
        moments = weighted @ centred.mT
    return 0.5 * (moments + moments.mT)


def weighted_quantile(values: Tensor, weights: Tensor, p: Tensor) -> Tensor:
    """Return the least of `values [..., N]` that has a share `p [...]` of the weight at or below it.

    Bisection streams through the values, and is several times as fast as sorting them. Values that lie within
    a millionth of the range of each other may be taken for one another.
    """
    held = weights > 0
    low, high = torch.where(held, values, math.inf).amin(-1), torch.where(held, values, -math.inf).amax(-1)
    target, width = p * weights.sum(-1), high - low
    for _ in range(20):
        width = 0.5 * width
        below = torch.where(values < (low + width).unsqueeze(-1), weights, 0).sum(-1)
        low = torch.where(below < target, low + width, low)
    return torch.where(held & (values >= low.unsqueeze(-1)), values, high.unsqueeze(-1)).amin(-1)


def kernel_variance(num_particles: int, size: int) -> float:
    """Return Silverman's squared bandwidth for `size` dimensions, as a share of the particles' own covariance."""
    return min(1.0, (4 / (num_particles * (size + 2))) ** (2 / (size + 4)))
