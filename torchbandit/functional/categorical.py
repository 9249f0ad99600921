"""The softmax link under Gaussian activations.

Only differences matter, so each activation is taken relative to the last category's. That leaves `K = C - 1` of them,
with mean `m [1, K, *lanes]` and covariance `V [1, K, K, *lanes]`, and no error can pile up in the shift that they have
in common. `chosen [1, C, *lanes]` is the one-hot reward. The first axis stands where `linalg` expects the arms.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad, softplus

from torchbandit.functional.linalg import cholesky, diagonal, identity_like, matmul, matvec
from torchbandit.functional.quadrature import attached_steps


def standard_points(categories: int, count: int = 256) -> Tensor:
    """Return `[count, C]` quasi-random normal points whose first three moments are exact."""
    with torch.device("cpu"):
        engine = torch.quasirandom.SobolEngine(categories, scramble=True, seed=0)
        uniform = engine.draw(count // 2, dtype=torch.float64)
    points = torch.special.ndtri(torch.cat([uniform, 1 - uniform]))
    return points @ torch.linalg.inv(torch.linalg.cholesky(points.T @ points / count)).T


def _with_last(x: Tensor) -> Tensor:
    return pad(x, (0, 0) * (x.ndim - 2) + (0, 1))


def derivatives(activation: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
    """Return the log likelihood's gradient `[1, K, *lanes]` and minus its Hessian `[1, K, K, *lanes]`."""
    every = _with_last(activation).softmax(1)
    eye = identity_like(every.unsqueeze(2))[:-1]
    # Each 1 - p is found as the sum of the others, which a p near 1 would round to 0.
    p, others = every[:, :-1], every.unsqueeze(1) * (1 - eye)
    rest = others.sum(2)
    curvature = p.unsqueeze(2) * (eye[:, :-1] * rest.unsqueeze(2) - others[:, :, :-1])
    return torch.lerp(-p, rest, chosen[:, :-1]), curvature


def _solve(matrix: Tensor, right: Tensor) -> Tensor:
    """Return `matrix⁻¹ right`, for a `matrix` whose eigenvalues are positive."""
    if matrix.shape[1] != 2:
        last = (x.movedim((1, 2), (-2, -1)) for x in (matrix, right))
        return torch.linalg.solve_ex(*last).result.movedim((-2, -1), (1, 2))
    # Three categories are common. At this size Cramer's rule is stable, and it fuses where a solver can't.
    scaled = matrix / (matrix[:, :1, :1] + matrix[:, 1:, 1:])
    adjugate = scaled.flip((1, 2)).transpose(1, 2) * (2 * identity_like(matrix) - 1)
    return matmul(adjugate, right) / matmul(adjugate[:, :1], matrix[:, :, :1])


def _damped(curvature: Tensor, V: Tensor, right: Tensor) -> Tensor:
    """Return `(I + curvature V)⁻¹ right`."""
    return _solve(identity_like(V) + matmul(curvature, V), right)


def shrink_at(activation: Tensor, V: Tensor, chosen: Tensor) -> Tensor:
    """Return the covariance's gain `(W⁻¹ + V)⁻¹`, with the curvature `W` taken at `activation`."""
    curvature = derivatives(activation, chosen)[1]
    return _damped(curvature, V, curvature)


def _newton(activation: Tensor, m: Tensor, V: Tensor, chosen: Tensor) -> Tensor:
    """Return the mode's step for the softmax made linear at `activation`."""
    slope, curvature = derivatives(activation, chosen)
    right = slope + matvec(curvature, activation - m)
    return _damped(curvature, V, right.unsqueeze(2)).squeeze(2)


def _log_omega(z: Tensor) -> Tensor:
    """Solve `u + exp(u) = z`, by two Newton steps from a start within 2%."""
    soft = softplus(z)
    u = torch.where(z < -20, z, (soft - soft * soft.log1p() / (2 + soft)).log())
    for _ in range(2):
        u = u - (u + u.exp() - z) / (1 + u.exp())
    return u


def mode_step(m: Tensor, V: Tensor, chosen: Tensor) -> Tensor:
    """Return the `g [1, K, *lanes]` for which `m + V g` is the posterior mode.

    Newton's method takes each probability `p` to `p (1 + δ)` and its logarithm to `log p + δ`. Far from the mode
    these disagree: the second overshoots upward, and crawls downward. So each category takes the point on the true
    exponential where `log p + r p` has Newton's value, with `r` its prior variance. That needs no line search.
    """
    fixed_m, fixed_V = m.detach(), V.detach()
    variances = _with_last(diagonal(fixed_V))
    activation = fixed_m * (1 + variances.abs().mean(1, keepdim=True)).rsqrt()
    for _ in range(4 + chosen.shape[1].bit_length()):
        log_p = _with_last(activation).log_softmax(1)
        delta = _with_last(fixed_m + matvec(fixed_V, _newton(activation, fixed_m, fixed_V, chosen)) - activation)
        p = log_p.exp()
        delta, shared = delta - (p * delta).sum(1, keepdim=True), _with_last(matvec(fixed_V, p[:, :-1]))
        r = (variances - 2 * shared + (p * shared).sum(1, keepdim=True)).clamp(min=1e-12)
        log_p = _log_omega(r.log() + log_p + delta + r * p * (1 + delta)) - r.log()
        activation = log_p[:, :-1] - log_p[:, -1:]
    for _ in range(attached_steps() - 1):
        activation = m + matvec(V, _newton(activation, m, V, chosen))
    return _newton(activation, m, V, chosen)


def tilted_moments(m: Tensor, V: Tensor, chosen: Tensor, step: Tensor, points: Tensor) -> tuple[Tensor, ...]:
    """Return the log evidence and the matched `step` and `shrink`, given the mode's `step`.

    The prior's `points` are moved to the mode, narrowed by the curvature there and reweighted. So a surprising reward
    is still covered, and for a narrow prior the points only have to find what Laplace's method misses.
    """
    eye, count = identity_like(V), len(points)
    root = cholesky(V + torch.finfo(V.dtype).eps * eye)
    curvature = _congruent(root, derivatives(m + matvec(V, step), chosen)[1])
    # They keep three quarters of their variance at least: a wide prior leaves a posterior with one long side.
    narrowing = cholesky(eye - curvature / (1 + 4 * diagonal(curvature).sum(1)))
    points = points[:, :-1].T.reshape(*m.shape[:2], *[1] * (m.ndim - 2), count)  # The points are one more lane.
    spread = _each_point(narrowing, points)
    z = matvec(root.transpose(1, 2), step).unsqueeze(-1) + spread
    activations = _with_last(m.unsqueeze(-1) + _each_point(root, z))
    activations = activations - activations.amax(1, keepdim=True).detach()
    # The softmax's denominator is now between 1 and C, so it needs no logarithm.
    terms = (chosen.unsqueeze(-1) * activations).sum(1) + 0.5 * (points * points - z * z).sum(1)
    top = terms.amax(-1).detach()
    weights = (terms - top.unsqueeze(-1)).exp() / activations.exp().sum(1)
    total = weights.sum(-1)
    shares = (weights / total.unsqueeze(-1)).unsqueeze(1)
    centre = (shares * spread).sum(-1)
    centred = spread - centre.unsqueeze(-1)
    covariance = matmul((shares * centred).movedim(-1, 2), centred.movedim(-1, 1))
    whiten = _solve(root, eye.expand_as(root))
    log_evidence = top + total.log() + diagonal(narrowing).log().sum(1) - math.log(count)
    return log_evidence, step + matvec(whiten.transpose(1, 2), centre), _congruent(whiten, eye - covariance)


def _congruent(factor: Tensor, matrix: Tensor) -> Tensor:
    return matmul(factor.transpose(1, 2), matmul(matrix, factor))


def _each_point(matrix: Tensor, points: Tensor) -> Tensor:
    return matmul(matrix.unsqueeze(-1), points.unsqueeze(2)).squeeze(2)
