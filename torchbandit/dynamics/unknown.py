"""Linear dynamics that a particle filter learns as it goes."""

import torch
from torch import Tensor

from torchbandit.dynamics.base import Dynamics
from torchbandit.functional import student
from torchbandit.functional.linalg import spread_over
from torchbandit.functional.noise import Noise
from torchbandit.settings import Values


class UnknownLinearDynamics(Dynamics):
    """`β ← Lβ + ε` with `L` and the covariance of `ε` unknown, for each arm and category. For `ParticleFilter`.

    Both are integrated out under the conjugate prior of Urteaga and Wiggins, with `L₀ = prior_transition · I`,
    `B₀ = transition_variance · I`, `ν₀ = d - 1 + degrees_of_freedom` and `V₀ = degrees_of_freedom · noise_variance · I`.
    So the first step is a Student-t with `degrees_of_freedom` and a squared scale of `noise_variance`, whatever `d`.
    """

    whole_rounds = True

    def __init__(
        self,
        prior_transition: Values = 1.0,
        transition_variance: Values = 0.1,
        noise_variance: Values = 0.01,
        degrees_of_freedom: Values = 3.0,
        *,
        learnable: bool = False,
    ) -> None:
        super().__init__()
        self.register_setting("prior_transition", prior_transition, at_least=-1, at_most=1)
        self.register_setting("transition_variance", transition_variance, at_least=0, learnable=learnable)
        self.register_setting("noise_variance", noise_variance, above=0, learnable=learnable)
        self.register_setting("degrees_of_freedom", degrees_of_freedom, at_least=1)

    def prior_statistics(self, weights: Tensor) -> student.Statistics:
        """Return the statistics for particles `weights [A, *batch, C, d, N]` that have not moved yet."""
        dim = weights.shape[-2]
        eye = torch.eye(dim, dtype=weights.dtype, device=weights.device).unsqueeze(-1)
        eyes = eye.expand(*weights.shape[:-1], *weights.shape[-2:])
        noise_scale = (self.degrees_of_freedom * self.noise_variance).sqrt()
        scales = self.prior_transition, noise_scale, self.transition_variance.sqrt()
        return student.Statistics(*(spread_over(scale.to(eye.dtype), 4) * eyes for scale in scales))

    def move(
        self, weights: Tensor, statistics: student.Statistics, moves: Tensor, start_size: Tensor, noise: Noise
    ) -> tuple[Tensor, student.Statistics]:
        """Move `weights [A, *batch, C, d, N]` one round, after `moves [A, *batch]` earlier ones.

        Many sampled transitions are unstable, and an arm that isn't played has no data to weed them out. So a
        particle is held within four times the size that a random walk with its own noise would have reached from
        a start of mean squared size `start_size [A, *batch]`. Stable dynamics and random walks seldom meet that bound.
        """
        freedom = spread_over(self.degrees_of_freedom.to(weights.dtype) + moves, 3)
        moved, statistics = student.step(weights, statistics, student.standard_draw(weights.shape, freedom, noise))
        step_size = (statistics.noise_root**2).sum((-2, -3)).unsqueeze(-2) / (freedom + 1)
        bound = 16 * (spread_over(start_size, 3) + spread_over(moves + 1, 3) * step_size)
        return moved * (bound / (moved * moved).sum(-2, keepdim=True).clamp(min=bound)).sqrt(), statistics
