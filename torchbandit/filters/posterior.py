"""What a filter believes about each arm's expected reward at a context. This is all that a policy sees."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Self

import torch
from torch import Tensor

from torchbandit.functional import particles, quadrature
from torchbandit.functional.linalg import WIDE, cholesky, matvec, pick, square_root
from torchbandit.functional.noise import Noise
from torchbandit.likelihoods import Likelihood
from torchbandit.settings import Number


class Posterior:
    """Results are `[..., A]`, where `...` is `batch_shape`, behind an axis of requests if there are several.

    Inside, the arms come first: the activations have the mean `centre [A, (C), ...]` and the covariance
    `variance [A, (C, C), ...]`, with `C` only for categorical rewards. A setting may be one number for each replica.
    A subclass writes `points` and `deviation`.
    """

    reads_belief = False  # If true, it reads the belief when it is asked, so `Filter.posterior` gives it a copy.

    def __init__(self, likelihood: Likelihood, centre: Tensor, variance: Tensor) -> None:
        self.likelihood, self.centre, self.variance = likelihood, centre, variance
        self.categorical, self.linked = likelihood.num_categories is not None, True

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.centre.shape[1 + self.categorical :], self.centre.shape[0])

    @property
    def mean(self) -> Tensor:
        values, weights = self.points()
        return (values * weights).sum(-1).movedim(0, -1)

    @property
    def stddev(self) -> Tensor:
        values, weights = self.points()
        centred = values - (values * weights).sum(-1, keepdim=True)
        return (centred * centred * weights).sum(-1).sqrt().movedim(0, -1)

    @property
    def estimate(self) -> Tensor:
        """The expected reward at the mean weights, which ignores uncertainty. Xu et al. call it θ̂."""
        return self._link(self.centre).movedim(0, -1)

    @property
    def ordinal(self) -> Self:
        """A posterior whose samples and quantiles rank the arms as this one's do, but that never rounds into a tie.

        It leaves out the link, which would map every large activation to the same reward.
        """
        ordinal = copy.copy(self)
        ordinal.linked = self.categorical
        return ordinal

    def upper(self, deviations: Number) -> Tensor:
        """The expected reward with the activation raised by this many of its standard deviations.

        Categorical activations move in the direction that raises the reward fastest.
        """
        if self.categorical:
            slope = self.likelihood.mean_slope(self.centre.movedim(1, 0)).movedim(0, 1)
            direction = matvec(self.variance, slope)
            rise = direction * (direction * slope).sum(1, keepdim=True).clamp(min=1e-30).rsqrt()
        else:
            rise = self.variance.sqrt()
        deviations = torch.as_tensor(deviations, dtype=rise.dtype, device=rise.device)
        return self._link(torch.addcmul(self.centre, deviations, rise)).movedim(0, -1)

    def quantile(self, p: Number) -> Tensor:
        if not isinstance(p, Tensor):
            if not 0 < p < 1:
                raise ValueError(f"p must be between 0 and 1, got {p}")
            p = torch.full((), p, dtype=torch.float64, device=self.centre.device)
        return self._quantile(p).movedim(0, -1)

    def sample(self, sample_shape: Sequence[int] = (), *, noise: Noise | None = None, scale: Number = 1.0) -> Tensor:
        """Draw `[*sample_shape, ..., A]`, with the activation's deviation from its mean multiplied by `scale`.

        Pass `Noise.seeded(seed)` for draws that repeat.
        """
        noise = noise or Noise.seeded(None, self.centre.dtype, self.centre.device)
        if sample_shape:
            draws = noise.repeat(math.prod(sample_shape), lambda each: self.sample(noise=each, scale=scale))
            return draws.unflatten(0, tuple(sample_shape))
        scale = scale.to(self.centre.dtype) if isinstance(scale, Tensor) else scale
        return self._link(self.centre + scale * self.deviation(noise).to(self.centre.dtype)).movedim(0, -1)

    def summary(self, action: Tensor) -> tuple[Tensor, Tensor]:
        """Return the `estimate` of each replica's `action`, and the standard deviation of its activation."""
        variance = pick(self.variance, action)
        variance = variance.diagonal().mean(-1).clamp(min=0) if self.categorical else variance
        return self._link(pick(self.centre, action).unsqueeze(0))[0], variance.sqrt()

    def _link(self, activation: Tensor) -> Tensor:
        """Map `[A, (C), ...]` to expected rewards `[A, ...]`."""
        if not self.linked:
            return activation
        return self.likelihood.mean(activation.movedim(1, 0) if self.categorical else activation)

    def link_points(self, activations: Tensor) -> Tensor:
        """Map `[A, (C), ..., N]` to `[A, ..., N]`."""
        if not self.linked:
            return activations
        return self.likelihood.at_points(self.likelihood.mean, activations.movedim(int(self.categorical), 0))

    def _quantile(self, p: Tensor) -> Tensor:
        return particles.weighted_quantile(*self.points(), p.to(self.centre.dtype))

    def points(self) -> tuple[Tensor, Tensor]:
        """Return expected rewards `[A, ..., N]` and weights that stand for the distribution."""
        raise NotImplementedError

    def deviation(self, noise: Noise) -> Tensor:
        """Draw the activations less their mean."""
        raise NotImplementedError


def activation_root(variance: Tensor) -> Tensor:
    """Return the square root of `[A, C, C, ...]`."""
    if variance.shape[1] == 1:
        return variance.clamp(min=0).sqrt()
    return cholesky(variance)


def gaussian_draw(cov: Tensor, requests: torch.Size, noise: Noise) -> Tensor:
    """Draw `[A, D, *requests, *batch]` from `N(0, cov)`."""
    normal = noise.normal((*cov.shape[:2], requests.numel(), *cov.shape[3:])).to(cov.dtype)
    draws = torch.einsum("aij...,ajr...->air...", activation_root(cov), normal)
    return draws if requests else draws.squeeze(2)


def joint_deviation(weights: Tensor, features: Tensor, categories: int | None) -> Tensor:
    """Return the activations `[A, (C), ...]` that one set of `weights [1, D, ...]` gives `features [..., A, d]`."""
    features = features.movedim((-1, -2), (0, 1))
    deviation = (weights[0].unflatten(0, (-1, len(features), 1)) * features).sum(1).movedim(0, 1)
    return deviation if categories else deviation.squeeze(1)


def shared_deviation(cov: Tensor, features: Tensor, categories: int | None, noise: Noise) -> Tensor:
    """Draw the activations `[A, (C), ...]` at `features [..., A, d]` of weights from `N(0, cov [1, D, D, *batch])`."""
    requests, (arms, dim) = features.shape[: features.ndim + 1 - cov.ndim], features.shape[-2:]
    if categories or dim < WIDE or 2 * arms * requests.numel() > dim:
        return joint_deviation(gaussian_draw(cov, requests, noise), features, categories)
    # The few arms' own covariance is far cheaper to factorise than the weights'. Its rounding grows with `dim`.
    among = features @ cov[0].movedim((0, 1), (-2, -1)) @ features.mT
    among = among + (dim * torch.finfo(cov.dtype).eps * among.diagonal(0, -2, -1)).diag_embed()
    return (square_root(among) * noise.normal(among.shape[:-1]).to(cov.dtype).unsqueeze(-2)).sum(-1).movedim(-1, 0)


class GaussianPosterior(Posterior):
    """Each arm has one Gaussian activation, independent of the others'. `centre` and `variance` are `[A, ...]`."""

    @property
    def mean(self) -> Tensor:
        mean = self.likelihood.expected_mean(self.centre, self.variance) if self.linked else self.centre
        return mean.movedim(0, -1)

    @property
    def stddev(self) -> Tensor:
        stddev = self.likelihood.expected_stddev(self.centre, self.variance) if self.linked else self.variance.sqrt()
        return stddev.movedim(0, -1)

    def _quantile(self, p: Tensor) -> Tensor:
        return self._link(self.centre + torch.special.ndtri(p).to(self.centre.dtype) * self.variance.sqrt())

    def points(self) -> tuple[Tensor, Tensor]:
        nodes, weights = (x.movedim(0, -1) for x in quadrature.normal_nodes(self.centre))
        return self.link_points(self.centre.unsqueeze(-1) + self.variance.sqrt().unsqueeze(-1) * nodes), weights

    def deviation(self, noise: Noise) -> Tensor:
        return self.variance.sqrt() * noise.normal(self.centre.shape)


class CategoricalPosterior(Posterior):
    """Each arm has jointly Gaussian activations, one for each category."""

    def points(self) -> tuple[Tensor, Tensor]:
        points = self.likelihood.points.to(self.centre.dtype)
        deviations = particles.transform(activation_root(self.variance).movedim(2, -1), points.T)
        return self.link_points(self.centre.unsqueeze(-1) + deviations), torch.full_like(points[:, 0], 1 / len(points))

    def deviation(self, noise: Noise) -> Tensor:
        return matvec(activation_root(self.variance), noise.normal(self.centre.shape))


class SharedPosterior(Posterior):
    """Arms that share their weights. One draw of those weights serves all the arms of a decision.

    `marginal` is the posterior of the single set of weights, asked about each arm as if it were a request.
    `by_arm` is the shape `(A, ...)`, and `draw` is `Filter.draw`.
    """

    reads_belief = True

    def __init__(self, marginal: Posterior, by_arm: tuple[int, ...], draw: Callable[[Noise], Tensor]) -> None:
        self.marginal, self.by_arm, self.draw = marginal, by_arm, draw
        categories = int(marginal.categorical)
        centre, variance = self._by_arm(marginal.centre, categories), self._by_arm(marginal.variance, 2 * categories)
        super().__init__(marginal.likelihood, centre, variance)

    def _by_arm(self, x: Tensor, skipped: int = 0) -> Tensor:
        """Turn `[1, *skipped, A·R, *batch]` into `[A, *skipped, (R), *batch]`."""
        return x.reshape(*x.shape[1 : 1 + skipped], *self.by_arm).movedim(skipped, 0)

    def _marginal(self) -> Posterior:
        return self.marginal if self.linked else self.marginal.ordinal

    @property
    def mean(self) -> Tensor:
        return self._by_arm(self._marginal().mean.movedim(-1, 0)).movedim(0, -1)

    @property
    def stddev(self) -> Tensor:
        return self._by_arm(self._marginal().stddev.movedim(-1, 0)).movedim(0, -1)

    def _quantile(self, p: Tensor) -> Tensor:
        return self._by_arm(self._marginal()._quantile(p))

    def deviation(self, noise: Noise) -> Tensor:
        return self.draw(noise)
