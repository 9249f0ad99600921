"""Small-matrix helpers for tensors whose replicas lie on the last axes."""

import torch
from torch import Tensor

SMALL = 16  # Products this narrow are written as sums, which fuse when compiled. Wider ones go to the BLAS.
_TINY = 4
WIDE = 64  # From this many weights, a covariance is read with matrix products.


def spread_over(x: Tensor, axes: int) -> Tensor:
    """Append `axes` axes of size 1, so that `x` broadcasts over the replicas."""
    return x[(..., *[None] * axes)] if axes else x


def identity_like(matrices: Tensor) -> Tensor:
    """Return the identity that broadcasts against `[A, D, D, *batch]`."""
    return spread_over(torch.eye(matrices.shape[1], dtype=matrices.dtype, device=matrices.device), matrices.ndim - 3)


def lay_out(cov: Tensor) -> Tensor:
    """Store `[A, D, D, *batch]` with its rows innermost if it is wide, or if the replicas don't fill a vector."""
    replicas = cov.shape[3:].numel()
    if cov.shape[1] < WIDE and (replicas * cov.element_size() % 64 == 0 or not 1 < replicas < cov.shape[1]):
        return cov.contiguous()
    return cov.movedim((1, 2), (-2, -1)).contiguous().movedim((-2, -1), (1, 2))


def is_eager_inference(x: Tensor) -> bool:
    """Say whether `x` may be overwritten in part. A compiler would rather rewrite it whole, in one fused pass."""
    return type(x) is Tensor and not (torch.is_grad_enabled() or torch.compiler.is_dynamo_compiling())


def add_to_diagonal(matrices: Tensor, values: float | Tensor) -> Tensor:
    """Add `values`, a number or `[*batch]`, to the diagonals of `[A, D, D, *batch]`, which may be overwritten."""
    if not is_eager_inference(matrices):
        return matrices + values * identity_like(matrices)
    matrices.diagonal(0, 1, 2).add_(values.unsqueeze(-1) if isinstance(values, Tensor) else values)
    return matrices


def matvec(matrices: Tensor, vectors: Tensor) -> Tensor:
    """Multiply `[A, D, E, *batch]` by `[A, E, *batch]`."""
    return (matrices * vectors.unsqueeze(1)).sum(2)


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """Multiply `[A, D, E, *batch]` by `[A, E, F, *batch]`."""
    if left.shape[2] <= SMALL:
        return (left.unsqueeze(3) * right.unsqueeze(1)).sum(2)
    return torch.einsum("aij...,ajk...->aik...", left, right)


def diagonal(matrices: Tensor) -> Tensor:
    """Return the diagonals `[A, D, *batch]` of `[A, D, D, *batch]`."""
    return matrices.diagonal(0, 1, 2).movedim(-1, 1)


def symmetrise(matrices: Tensor) -> Tensor:
    """Make `[A, D, D, *batch]` symmetric to the bit."""
    return 0.5 * (matrices + matrices.transpose(1, 2))


def square_root(covariance: Tensor) -> Tensor:
    """Return the Cholesky factor of `[..., D, D]`, which may be singular, without waiting on a GPU."""
    variances = covariance.diagonal(dim1=-2, dim2=-1).abs()
    jitter = _jitter(variances, covariance.shape[-1])
    factor, failed = torch.linalg.cholesky_ex(covariance + torch.diag_embed(jitter))
    return torch.where(spread_over(failed != 0, 2), torch.diag_embed((variances + jitter).sqrt()), factor)


def cholesky(matrices: Tensor) -> Tensor:
    """Return the `square_root` of `[A, D, D, *batch]`. A tiny one is written out, so that it fuses when compiled."""
    size, eye = matrices.shape[1], identity_like(matrices)
    if size > _TINY or is_eager_inference(matrices):
        return square_root(matrices.movedim((1, 2), (-2, -1))).movedim((-2, -1), (1, 2))
    variances = diagonal(matrices).abs().unsqueeze(2)
    jitter = _jitter(variances, size)
    rest, factor, positive = matrices + eye * jitter, torch.zeros_like(matrices), torch.ones_like(jitter[:, :1]).bool()
    for index in range(size):
        pivot = rest[:, index, None, index, None]
        positive = positive & (pivot > 0)
        column = rest[:, :, index, None] * pivot.where(positive, 1).rsqrt() * eye[:, index:].sum(1, keepdim=True)
        rest, factor = rest - column * column.transpose(1, 2), factor + column * eye[index]
    return factor.where(positive, eye * (variances + jitter).sqrt())


def _jitter(variances: Tensor, size: int) -> Tensor:
    info = torch.finfo(variances.dtype)
    return variances * (8 * info.eps * size) + info.tiny**0.5


def one_hot(index: Tensor, size: int) -> Tensor:
    """Return the boolean `[size, *index.shape]`."""
    return spread_over(torch.arange(size, device=index.device), index.ndim) == index


def pick(values: Tensor, index: Tensor) -> Tensor:
    """Return `[..., *batch]` from `values [A, ..., *batch]`, at each replica's `index [*batch]`."""
    if values.shape[0] == 1:
        return values.squeeze(0)
    if not index.ndim:
        return values.index_select(0, index.unsqueeze(0)).squeeze(0)  # `vmap` misreads an index with no axis.
    return values.gather(0, index.expand(1, *values.shape[1:]))[0]


def put(values: Tensor, index: Tensor, value: Tensor) -> Tensor:
    """Write `value [1, ..., *batch]` into `values [A, ..., *batch]` where `pick` reads, and return `values`."""
    if not index.ndim:
        return values.index_copy_(0, index, value)
    return values.scatter_(0, index.expand(value.shape), value)


def read(values: Tensor, row: Tensor, axis: int = 0) -> Tensor:
    """Return the entry `row [1]` along `axis`. A loop that is replayed keeps its place in such a tensor."""
    return values.index_select(axis, row).squeeze(axis)


def write(values: Tensor, row: Tensor, value: Tensor) -> None:
    """Overwrite the entry `row [1]` along the first axis."""
    value = value.unsqueeze(0).to(values.dtype)
    values.index_copy_(0, row, value) if is_eager_inference(values) else values.index_put_((row,), value)
