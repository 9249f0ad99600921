"""Playing `K` rounds on a packed copy of a bank of Gaussians, which is read once for them all.

A filter stores its replicas last, so a round rewrites every arm. Here the `M` members of one arm of one replica lie
together, and a round rewrites only the arm that it plays. Of each covariance, the diagonal is kept, and then the rows
below it: `P = D (D + 1) / 2` values. `B` is the number of replicas. The dynamics may only add variance.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from torchbandit.functional.linalg import diagonal, read


class Packed(NamedTuple):
    """The weights, and what they imply for the activations of a block. `cov` leaves out the block's `drift`."""

    loc: Tensor  # [B, A, D, M]
    cov: Tensor  # [B, A, P, M]
    context: Tensor  # [B, K, D, M]
    drift: Tensor  # [B, K, M]: the variance added between the block's start and each round
    mean: Tensor  # [B, A, K, M]
    variance: Tensor  # [B, A, K, M]
    entries: Tensor  # [2, P]: the row and the column of each value
    places: Tensor  # [D, D]: the value in each row and column


def allocate(loc: Tensor, size: int) -> Packed:
    """Make room for `size` rounds of a belief with the mean `loc [A, D, M, B]`."""
    arms, dim, members, replicas = loc.shape
    entries = torch.tril_indices(dim, dim, -1, device=loc.device)
    entries = torch.cat([torch.arange(dim, device=loc.device).expand(2, -1), entries], 1)
    places, order = entries.new_empty(dim, dim), torch.arange(entries.shape[1], device=loc.device)
    places[entries[0], entries[1]] = places[entries[1], entries[0]] = order
    return Packed(
        loc=loc.new_empty(replicas, arms, dim, members),
        cov=loc.new_empty(replicas, arms, len(order), members),
        context=loc.new_zeros(replicas, size, dim, members),
        drift=loc.new_zeros(replicas, size, members),
        mean=loc.new_zeros(replicas, arms, size, members),
        variance=loc.new_zeros(replicas, arms, size, members),
        entries=entries,
        places=places,
    )


def pack(block: Packed, loc: Tensor, cov: Tensor) -> None:
    """Copy in `loc [A, D, M, B]` and `cov [A, D, D, M, B]`."""
    for own, theirs in _pairs(block, loc, cov):
        own.copy_(theirs.movedim(-1, 0))


def unpack(block: Packed, loc: Tensor, cov: Tensor) -> None:
    for own, theirs in _pairs(block, loc, cov):
        theirs.copy_(own.movedim(0, -1))
    for i in range(len(block.places)):
        cov[:, :i, i] = cov[:, i, :i]


def open_block(block: Packed, context: Tensor) -> None:
    """Find every arm's activations at `context [D, K, M, B]`, given `block.drift`."""
    x, (diagonals, *rows) = context.permute(3, 1, 0, 2).contiguous().unsqueeze(1), _parts(block)
    variance = torch.zeros_like(block.variance)
    for i, row in enumerate(rows):
        own = (diagonals[:, :, i, None] + block.drift.unsqueeze(1)) * x[..., i, :]
        variance = variance + x[..., i, :] * (own + 2 * (row.unsqueeze(2) * x[..., :i, :]).sum(-2))
    block.context.copy_(x[:, 0])
    block.variance.copy_(variance)
    block.mean.copy_((block.loc.unsqueeze(2) * x).sum(-2))


def activations(block: Packed, row: Tensor) -> tuple[Tensor, ...]:
    """Return the mean and the variance `[A, M, B]` of round `row [1]`."""
    return tuple(_gather(x, 2, row).movedim(0, -1).contiguous() for x in (block.mean, block.variance))


def observe_round(block: Packed, row: Tensor, action: Tensor, step: Tensor, shrink: Tensor) -> None:
    """Condition each replica's `action [B]` on round `row [1]`, in place. The gains are `[M, B]`."""
    played, x = (torch.arange(len(action), device=action.device), action), read(block.context, row, 1)
    step, shrink = (each.T.contiguous().unsqueeze(1) for each in (step, shrink))
    cov = _gather(block.cov, 1, action.view(-1, 1, 1, 1))
    whole = cov.index_select(1, block.places.flatten()).unflatten(1, block.places.shape)
    gain = (whole * x.unsqueeze(1)).sum(2) + read(block.drift, row, 1).unsqueeze(1) * x
    column = (block.context * gain.unsqueeze(1)).sum(2)
    left, right = (gain.index_select(1, each) for each in block.entries)
    block.cov[played] = cov - shrink * (left * right)
    block.loc[played] += step * gain
    block.variance[played] -= shrink * column * column
    block.mean[played] += step * column


def close_block(block: Packed, added: Tensor) -> None:
    """Give every weight the variance `added [M, B]` during the block."""
    _parts(block)[0].add_(added.T.contiguous()[:, None, None])


def _gather(values: Tensor, axis: int, index: Tensor) -> Tensor:
    """Index one axis away. Compiled, a gather is copied out in order, which is faster than reading it in place."""
    return values.gather(axis, index.expand_as(values.narrow(axis, 0, 1))).squeeze(axis)


def _parts(block: Packed) -> tuple[Tensor, ...]:
    """Return the diagonals `[B, A, D, M]`, and then each row `i` as far as its diagonal, `[B, A, i, M]`."""
    return block.cov.split([len(block.places), *range(len(block.places))], 2)


def _pairs(block: Packed, loc: Tensor, cov: Tensor) -> list[tuple[Tensor, Tensor]]:
    rows = (cov[:, i, :i] for i in range(len(block.places)))
    return list(zip((block.loc, *_parts(block)), (loc, diagonal(cov), *rows), strict=True))
