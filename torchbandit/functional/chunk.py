"""Filtering `K` rows of one arm at once, exactly, for dynamics that only add variance.

The rows' activations have a joint Gaussian prior. The ordinary update runs on that small state, and one triangular
solve then brings the weights up to date, so their covariance is touched once a chunk rather than once a row.

`*lanes` are the independent filters. They come first for the matrix products, and last inside the row loop.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchbandit.functional.linalg import read

Site = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


class RowLoop(NamedTuple):
    """The row loop's variables, or their gradients. Each is `[K, *lanes]` but for `columns [K, K, *lanes]`."""

    columns: Tensor  # [s, j]: the covariance of activations s and j ≥ s, just before row s is seen
    mean: Tensor  # each activation's mean just before its own row is seen
    step: Tensor
    shrink: Tensor


def joint_prior(product: Tensor, context: Tensor, drift: Tensor) -> tuple[Tensor, Tensor]:
    """Return the rows' prior gains `[*lanes, K, d]`, and their activations' prior `columns [K, K, *lanes]`.

    `context` is `[*lanes, K, d]`, and `product` is `context @ cov`. `drift [*lanes, K]` is the variance added before
    each row.
    """
    gains = product + drift.unsqueeze(-1) * context
    # Through one flat axis, so that the gradient comes back contiguous. Otherwise its products are 20 times as slow.
    return gains, (gains @ context.mT).view(-1).view(*gains.shape[:-1], -1).movedim((-2, -1), (0, 1))


def conditioned_gains(gains: Tensor, columns: Tensor, shrink: Tensor) -> Tensor:
    """Turn the prior `gains` into each row's gain just before it was seen."""
    coupling = (columns * shrink.unsqueeze(1)).movedim((0, 1), (-1, -2))
    return torch.linalg.solve_triangular(coupling, gains, upper=False, unitriangular=True)


def open_chunk(loc: Tensor, product: Tensor, context: Tensor, drift: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return `joint_prior`, and the activations' prior `mean` under `loc [*lanes, d]`."""
    gains, columns = joint_prior(product, context, drift)
    return gains, columns.contiguous(), (context * loc.unsqueeze(-2)).sum(-1).movedim(-1, 0).contiguous()


def close_chunk(loc: Tensor, gains: Tensor, rows: RowLoop) -> tuple[Tensor, Tensor]:
    """Return `loc` just after the chunk's last row, and the `conditioned_gains`."""
    gains = conditioned_gains(gains, rows.columns, rows.shrink)
    return loc + (gains * rows.step.movedim(0, -1).unsqueeze(-1)).sum(-2), gains


def shrunk(cov: Tensor, gains: Tensor, drift: Tensor, shrink: Tensor) -> Tensor:
    """Return `cov [*lanes, d, d]` just after the chunk's last row, given the gains of `close_chunk`."""
    loss = (gains * shrink.movedim(0, -1).unsqueeze(-1)).mT @ gains
    eye = torch.eye(cov.shape[-1], dtype=cov.dtype, device=cov.device)
    return cov - 0.5 * (loss + loss.mT) + drift[..., -1:, None] * eye


class InPlace:
    """`context @ cov` and `shrunk` for the `lanes [n]` of `cov [L, d, d]`, which is too large to copy."""

    def __init__(self, cov: Tensor, lanes: Tensor) -> None:
        # Gathering a lane and putting it back costs about as much as working on two more.
        self.whole, self.lanes, self.gathered = cov, lanes, 3 * len(lanes) < len(cov)
        self.cov = cov[lanes] if self.gathered else cov

    def product(self, context: Tensor) -> Tensor:
        found = self._spread(context) @ self.cov
        return (found if self.gathered else found[self.lanes]).view(context.shape)

    def shrink(self, gains: Tensor, drift: Tensor, shrink: Tensor) -> None:
        shrink = shrink.movedim(0, -1).unsqueeze(-1)
        root = gains * shrink.abs().sqrt()  # The same factor on both sides keeps the loss symmetric.
        self.cov.baddbmm_(self._spread(root * shrink.sign()).mT, self._spread(root), alpha=-1)
        self.cov.diagonal(0, 1, 2).add_(self._spread(drift[..., -1:, None])[:, 0])
        if self.gathered:
            self.whole.index_copy_(0, self.lanes, self.cov)

    def _spread(self, rows: Tensor) -> Tensor:
        rows = rows.flatten(0, -3)
        if self.gathered:
            return rows
        return rows.new_zeros(len(self.cov), *rows.shape[1:]).index_copy_(0, self.lanes, rows)


def variances(columns: Tensor) -> Tensor:
    """Return each activation's variance `[K, *lanes]` just before its own row is seen."""
    return columns.diagonal().movedim(-1, 0).clamp(min=0)


def _write(row: Tensor, rows: RowLoop, values: RowLoop) -> None:
    for held, value in zip(rows, values, strict=True):
        held.index_put_((row,), value.unsqueeze(0))


def _places(row: Tensor, like: Tensor) -> Tensor:
    """Return each row's distance after `row`, shaped to broadcast against `[K, *lanes]`."""
    return (torch.arange(len(like), device=row.device) - row).view(-1, *[1] * (like.ndim - 1))


def observe_row(site: Site, row: Tensor, rows: RowLoop, reward: Tensor) -> None:
    """Condition on `row [1]` in place, and step it forward. `step` and `shrink` start at 0, which masks later rows."""
    earlier = read(rows.columns, row, 1)
    column = read(rows.columns, row) - ((rows.shrink * earlier).unsqueeze(1) * rows.columns).sum(0)
    column = torch.where(_places(row, column) >= 0, column, 0)
    mean = read(rows.mean, row) + (rows.step * earlier).sum(0)
    _write(row, rows, RowLoop(column, mean, *site(mean, read(column, row).clamp(min=0), read(reward, row))))
    row.add_(1)


def site_slopes(site: Site, rows: RowLoop, reward: Tensor) -> Tensor:
    """Return `[K, 4, *lanes]`: the slopes of `step` in the mean and the variance, then those of `shrink`."""
    pull_back = torch.func.vjp(lambda m, v: site(m, v, reward), rows.mean, variances(rows.columns))[1]
    one, zero = torch.ones_like(rows.mean), torch.zeros_like(rows.mean)
    return torch.stack([*pull_back((one, zero)), *pull_back((zero, one))], 1)


def unobserve_row(row: Tensor, rows: RowLoop, slopes: Tensor, gradients: RowLoop) -> None:
    """Pull `gradients` back through `observe_row` in place, and step `row` back.

    Rows after `row` already hold their whole gradient. The others hold only what came from outside the loop.
    """
    column, places = read(rows.columns, row), _places(row, rows.mean)
    later = torch.where(places > 0, column, 0)
    coupled = (gradients.columns * later).sum(1) + (gradients.columns * later.unsqueeze(1)).sum(0)
    step = read(gradients.step, row) + (gradients.mean * later).sum(0)
    shrink = read(gradients.shrink, row) - 0.5 * (coupled * later).sum(0)
    step_by_mean, step_by_variance, shrink_by_mean, shrink_by_variance = read(slopes, row)
    mean = read(gradients.mean, row) + step * step_by_mean + shrink * shrink_by_mean
    from_later = read(rows.step, row) * gradients.mean - read(rows.shrink, row) * coupled
    own = torch.where(places > 0, from_later, step * step_by_variance + shrink * shrink_by_variance)
    column = torch.where(places >= 0, read(gradients.columns, row) + own, 0)
    _write(row, gradients, RowLoop(column, mean, step, shrink))
    row.sub_(1)
