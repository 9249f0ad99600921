"""What replaces, in a traced graph, the operators that the compiler handles badly."""

from collections.abc import Callable
from typing import Any

import torch
from numpy.polynomial import chebyshev
from torch import Tensor


def _tail_coefficients(degree: int) -> list[float]:
    """Fit `Φ(-x) exp(x²/2) / t` as a polynomial in `2t - 1`, where `t = 4 / (4 + x)`. The highest power comes first."""

    def scaled_tail(u: Any) -> Any:
        t = torch.from_numpy((u + 1) / 2)
        return (0.5 * torch.special.erfcx((4 / t - 4) * 0.5**0.5) / t).numpy()

    return chebyshev.cheb2poly(chebyshev.chebinterpolate(scaled_tail, degree))[::-1].tolist()


_TAIL = {torch.float32: _tail_coefficients(9), torch.float64: _tail_coefficients(20)}


def log_ndtr(z: Tensor) -> Tensor:
    """Return `log Φ(z)` to the dtype's precision, with one exponential and one logarithm."""
    right, exponent = z > 0, -0.5 * z * z
    t = 4 / (4 + torch.where(right, z, -z))
    u, tail = 2 * t - 1, torch.zeros_like(z)
    for coefficient in _TAIL[z.dtype]:
        tail = tail * u + coefficient
    tail = tail * t
    # The clamp keeps the exponential out of the subnormal numbers, which are slow.
    return torch.where(right, 1 - tail * exponent.clamp(min=-50).exp(), tail).log() + torch.where(right, 0, exponent)


def gather(values: Tensor, axis: int, index: Tensor, **_: Any) -> Any:
    """Keep a long gather in a scalar loop. The vectorised one stalls on every store, and takes thrice the time."""
    if not values.is_cpu or axis != -1 or index.shape[-1] < 32:
        return NotImplemented
    return torch.gather(values, values.ndim - 1, index.to(torch.uint32).long())  # No vector holds this type.


STAND_INS: dict[Any, Callable[..., Tensor]] = {
    torch.ops.aten.special_log_ndtr.default: log_ndtr,
    torch.ops.aten.gather.default: gather,
}
