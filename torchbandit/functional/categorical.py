"""The softmax link under Gaussian activations: mean `m [..., C]` and covariance `V [..., C, C]`.

Unlike the other modules, this one keeps its matrices on the last axes, where torch's solvers want them.
`chosen [..., C]` is the one-hot reward.
"""

import torch
from torch import Tensor

from torchbandit.functional.linalg import square_root
from torchbandit.functional.quadrature import best_of, grid


def standard_points(categories: int, count: int = 256) -> Tensor:
    """Return `[count, C]` quasi-random normal points whose first three moments are exact."""
    uniform = torch.quasirandom.SobolEngine(categories, scramble=True, seed=0).draw(count // 2, dtype=torch.float64)
    points = torch.special.ndtri(torch.cat([uniform, 1 - uniform]))
    return points @ torch.linalg.inv(torch.linalg.cholesky(points.T @ points / count)).T


def _apply(matrix: Tensor, vector: Tensor) -> Tensor:
    return (matrix * vector.unsqueeze(-2)).sum(-1)


def derivatives(activation: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
    """Return the log likelihood's gradient `[..., C]` and minus its Hessian `[..., C, C]`."""
    p = activation.softmax(-1)
    return chosen - p, torch.diag_embed(p) - p.unsqueeze(-1) * p.unsqueeze(-2)


def _solve(curvature: Tensor, V: Tensor, right: Tensor) -> Tensor:
    """Return `(I + curvature V)⁻¹ right`."""
    eye = torch.eye(V.shape[-1], dtype=V.dtype, device=V.device)
    return torch.linalg.solve_ex(eye + (curvature.unsqueeze(-1) * V.unsqueeze(-3)).sum(-2), right).result


def shrink_at(activation: Tensor, V: Tensor, chosen: Tensor) -> Tensor:
    """Return the covariance's gain `(W⁻¹ + V)⁻¹`, with the curvature `W` taken at `activation`."""
    curvature = derivatives(activation, chosen)[1]
    return _solve(curvature, V, curvature)


def _newton(step: Tensor, m: Tensor, V: Tensor, chosen: Tensor, activation: Tensor) -> Tensor:
    slope, curvature = derivatives(activation, chosen)
    return _solve(curvature, V, (slope + _apply(curvature, activation - m)).unsqueeze(-1)).squeeze(-1) - step


def mode_step(m: Tensor, V: Tensor, chosen: Tensor) -> Tensor:
    """Return the `g [..., C]` for which `m + V g` is the posterior mode, by Newton's method with a line search."""
    fixed_m, fixed_V = m.detach(), V.detach()
    # Long steps cross the flat tail, where Newton's method gains only 1 a step. Full steps come first to win ties.
    lengths = torch.cat([grid(0.0, 3.0, 4, m), grid(-1.0, -23.0, 12, m)]).exp2()
    step = torch.zeros_like(fixed_m)
    for _ in range(8):
        candidates = step + lengths * _newton(step, fixed_m, fixed_V, chosen, fixed_m + _apply(fixed_V, step))
        moves = _apply(fixed_V, candidates)
        objective = (chosen * (fixed_m + moves).log_softmax(-1) - 0.5 * candidates * moves).sum(-1)
        step = best_of(candidates.movedim(-1, 1), objective).movedim(0, -1)
    # One more step, from a fixed point, carries the gradient that the implicit function theorem gives.
    return step + _newton(step, m, V, chosen, fixed_m + _apply(fixed_V, step))


def tilted_moments(m: Tensor, V: Tensor, chosen: Tensor, step: Tensor, points: Tensor) -> tuple[Tensor, ...]:
    """Return the log evidence and the matched `step` and `shrink`, given the mode's `step`.

    The prior's `points` are moved to the mode and reweighted, so that a surprising reward is still covered.
    """
    root = square_root(V + torch.finfo(V.dtype).eps * torch.eye(V.shape[-1], dtype=V.dtype, device=V.device))
    offset = _apply(root.mT, step).unsqueeze(-1)
    activations = m.unsqueeze(-1) + root @ (offset + points.T)
    terms = (chosen.unsqueeze(-1) * activations.log_softmax(-2) - offset * (points.T + 0.5 * offset)).sum(-2)
    shares = terms.softmax(-1)
    centre = shares @ points
    centred = points - centre.unsqueeze(-2)
    eye = torch.eye(V.shape[-1], dtype=V.dtype, device=V.device)
    whiten = torch.linalg.solve_triangular(root, eye, upper=False)
    shrink = whiten.mT @ (eye - centred.mT @ (shares.unsqueeze(-1) * centred)) @ whiten
    log_evidence = terms.logsumexp(-1) - torch.full_like(terms[..., 0], len(points)).log()
    return log_evidence, step + _apply(whiten.mT, centre), shrink
