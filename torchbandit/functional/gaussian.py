"""Conditioning a Gaussian belief `loc [A, D, *batch]`, `cov [A, D, D, *batch]` on one round.

Every rule has the same form. With `k = Σx`, the mean gains `step·k` and the covariance loses `shrink·k kᵀ`.
Only those two numbers (a vector and a matrix for categorical rewards) depend on the likelihood.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from torchbandit.functional.linalg import WIDE, is_eager_inference, matmul, matvec, symmetrise

_SPARSE = 5  # With under one feature in this many in use, picking entries out beats a matrix product.
_VALUES_AT_ONCE = 1 << 18


class Projection(NamedTuple):
    """What every arm believes about its activations at one context.

    With categorical rewards, each shape gains the `C` shown in brackets. With several requests, `R` stands
    before `*batch` and the gain is empty.
    """

    mean: Tensor  # [A, (C), *batch]
    variance: Tensor  # [A, (C, C), *batch]
    gain: Tensor  # [A, D, (C), *batch], the covariance of the weights with the activations


def project(loc: Tensor, cov: Tensor, context: Tensor, categories: int | None) -> Projection:
    """Project the belief on `context [d, *batch]` or `[d, R, *batch]`."""
    if context.ndim == loc.ndim:
        return _project_requests(loc, cov, context, categories)
    if categories is None:
        if len(context) >= WIDE and is_eager_inference(cov):
            column = context if context.ndim == 1 else context.movedim(0, -1).unsqueeze(-1)
            gain = (cov.movedim((1, 2), (-2, -1)) @ column).reshape(loc.movedim(1, -1).shape).movedim(-1, 1)
        elif cov.is_contiguous():
            gain = torch.linalg.vecdot(cov, context, dim=2)
        else:  # The same, in the order that `lay_out` stores.
            row = context.movedim(0, -1).contiguous().unsqueeze(-2)
            gain = torch.linalg.vecdot(cov.movedim((1, 2), (-2, -1)), row).movedim(-1, 1)
        variance = torch.linalg.vecdot(gain, context, dim=1).relu()
        return Projection(torch.linalg.vecdot(loc, context, dim=1), variance, gain)
    blocks = (categories, -1)
    gain = (cov.unflatten(2, blocks) * context).sum(3)
    variance = symmetrise((gain.unflatten(1, blocks) * context.unsqueeze(1)).sum(2))
    return Projection((loc.unflatten(1, blocks) * context).sum(2), variance, gain)


def _project_requests(loc: Tensor, cov: Tensor, context: Tensor, categories: int | None) -> Projection:
    blocks = (categories or 1, -1)
    mean = torch.einsum("aci...,ir...->acr...", loc.unflatten(1, blocks), context)
    if categories is None and len(context) >= WIDE and context.numel() and cov.is_cpu and is_eager_inference(cov):
        variance = _wide_variances(cov.movedim((1, 2), (-2, -1)), context.movedim((0, 1), (-2, -1)))
        return Projection(mean[:, 0], variance.movedim(-1, 1).clamp(min=0), mean[:0])
    cov = cov.unflatten(2, blocks).unflatten(1, blocks)
    if len(cov) > len(context):  # Either order gives the same; take the one with the smaller intermediate.
        variance = torch.einsum("aciej...,ijr...->acer...", cov, context.unsqueeze(1) * context)
    else:
        variance = (torch.einsum("aciej...,jr...->aceir...", cov, context) * context).sum(3)
    if categories is None:
        return Projection(mean[:, 0], variance[:, 0, 0].clamp(min=0), mean[:0])
    return Projection(mean, variance, mean[:0])


def _wide_variances(cov: Tensor, context: Tensor) -> Tensor:
    """Return `xᵀ Σ x`, `[A, *lanes, R]`, for `cov [A, *lanes, d, d]` and `context [*lanes, d, R]`.

    Arms are taken a few at a time, so that the products stay in the cache. One-hot contexts are mostly zeros, and only
    the entries of `Σ` that the others pick out are read.
    """
    dim, requests = context.shape[-2:]
    used = (context != 0).reshape(-1, dim, requests).any(0)
    count, lanes = int(used.sum(0).max()), cov.shape[1:-2].numel()
    if count * _SPARSE > dim:
        context, arms = context.contiguous(), max(1, _VALUES_AT_ONCE // (lanes * dim * requests))
        return torch.cat([torch.linalg.vecdot(some @ context, context, dim=-2) for some in cov.split(arms)])
    ordered = used.byte().topk(count, 0).indices.sort(0).values  # In order, so only the upper triangle is read.
    first, second = ordered[torch.triu_indices(count, count, device=cov.device)]
    x, y = (context.gather(-2, each.expand(*context.shape[:-2], -1, -1)) for each in (first, second))
    weights, places = x * y * (1 + (first != second)), (first * dim + second).flatten()

    def variances(some: Tensor) -> Tensor:
        entries = some.flatten(-2).gather(-1, places.expand(*some.shape[:-2], -1))
        return torch.linalg.vecdot(entries.unflatten(-1, first.shape), weights, dim=-2)

    return torch.cat([variances(some) for some in cov.split(max(1, _VALUES_AT_ONCE // (lanes * len(places) + 1)))])


def condition(loc: Tensor, cov: Tensor, gain: Tensor, step: Tensor, shrink: Tensor) -> tuple[Tensor, Tensor]:
    """Apply `step [A, (C), *batch]` and `shrink [A, (C, C), *batch]`, which are 0 for arms that weren't played."""
    if gain.ndim > loc.ndim:
        gain = gain - gain[:, :, -1:]  # The part that all categories share would cancel, but leave its rounding.
        return loc + matvec(gain, step), cov - symmetrise(matmul(matmul(gain, shrink), gain.transpose(1, 2)))
    # The outer product comes first so that the covariance stays symmetric to the bit. Otherwise it drifts to NaN.
    outer = gain.unsqueeze(2) * gain.unsqueeze(1)
    return torch.addcmul(loc, step.unsqueeze(1), gain), torch.addcmul(cov, shrink[:, None, None], outer, value=-1)
