"""A filter's likelihood of a few hundred rounds, from the prior. It needs only their kernel, and no features."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributions import Normal as Gaussian

from torchbandit.filters import Filter, LaplaceFilter, MomentFilter
from torchbandit.learning import nystrom
from torchbandit.learning.history import pick_rows
from torchbandit.likelihoods import Normal


class Window(NamedTuple):
    """Some rounds of each replica in time order, `[n, B]`. With shared weights, every action is 0."""

    rows: Tensor
    actions: Tensor
    rewards: Tensor
    times: Tensor

    @property
    def observed(self) -> Tensor:
        return ~self.rewards.isnan()

    def take(self, rows: slice) -> "Window":
        return Window(*(x[rows] for x in self))

    def varying(self, num_arms: int) -> Tensor:
        """Return `[n, B]`, true for observed rounds of an arm whose rewards differ. A constant fits ever less noise."""
        blank = self.rewards.new_full((num_arms, self.rewards.shape[1]), -torch.inf)
        signed = (x.nan_to_num(-torch.inf) for x in (self.rewards, -self.rewards))
        highest, minus_lowest = (blank.scatter_reduce(0, self.actions, x, "amax") for x in signed)
        return (highest > -minus_lowest).gather(0, self.actions) & self.observed

    def of_some_arms(self, valid: Tensor, length: int) -> "Window":
        """Return a stretch of the `valid` rounds sorted by arm. Arms are independent, and few make long histories."""
        keys = torch.rand(int(self.actions.max()) + 1, valid.shape[1], device=valid.device).gather(0, self.actions)
        order, count = keys.where(valid, 2).argsort(dim=0, stable=True), valid.sum(0)
        places = torch.arange(min(length, len(valid)), device=valid.device).unsqueeze(1)
        first = (torch.rand_like(keys[0]) * count).long()
        return self.pick(order.gather(0, (first + places) % count.clamp(min=1)), places < count)

    def at_random(self, length: int) -> "Window":
        """Return some rounds, the observed ones for choice."""
        keys = torch.rand(self.rows.shape, device=self.rows.device) + self.observed
        return self.pick(keys.topk(min(length, len(keys)), 0).indices)

    def pick(self, rows: Tensor, valid: Tensor | None = None) -> "Window":
        """Return `rows [n, B]` in time order. Those that are not `valid` become unobserved."""
        rows, order = rows.sort(0)
        picked = Window(*(pick_rows(x, rows) for x in self))
        if valid is None:
            return picked
        return picked._replace(rewards=picked.rewards.where(valid.gather(0, order), torch.nan))

    def reversed(self) -> "Window":
        rows, actions, rewards, times = (x.flip(0) for x in self)
        return Window(rows, actions, rewards, times[0] + times[-1] - times)


def is_kalman(filter: Filter) -> bool:
    """Say whether the rewards are jointly Gaussian, so that one Cholesky factor does the work of the filter."""
    plain = type(filter) in (MomentFilter, LaplaceFilter) and type(filter.likelihood) is Normal
    return plain and filter.dynamics.additive and not filter.prior.correlated


def gaussian_log_probs(cov: Tensor, values: Tensor) -> Tensor:
    """Return the log density of each row of `values [B, n, k]` given those before it. Each column is `N(0, cov)`."""
    factor = torch.linalg.cholesky(cov)
    scores = torch.linalg.solve_triangular(factor, values, upper=False)
    return Gaussian(0.0, 1.0, validate_args=False).log_prob(scores) - factor.diagonal(0, 1, 2).log().unsqueeze(-1)


def leave_one_out(cov: Tensor, values: Tensor) -> Tensor:
    """Return the mean of each row of `values [B, n, k]` given all the others. Each column is `N(0, cov)`."""
    precision = torch.linalg.inv_ex(cov).inverse
    return values - precision @ values / precision.diagonal(0, 1, 2).unsqueeze(-1)


def joint(filter: Filter, gram: Tensor, window: Window) -> tuple[Tensor, Tensor]:
    """Return the covariance `[B, n, n]` of a Kalman filter's rewards, and those rewards `[B, n, 1]`."""
    times, observed = window.times.view(len(window.times), *filter.batch_shape), window.observed.T
    drift = torch.zeros_like(times) + filter.drift(times.diff(dim=0, append=times[-1:]), times)  # type: ignore[operator]
    variances = (filter.prior.prior_variance + drift.cumsum(0) - drift).view(len(times), -1).T.to(gram.dtype)
    # An unobserved round gets an arm of its own. In the lower triangle, the column is the earlier round.
    arms = window.actions.T.where(observed, -1 - torch.arange(len(times), device=gram.device))
    cov = (gram * variances.unsqueeze(1)).where(arms.unsqueeze(1) == arms.unsqueeze(2), 0).tril()
    noise = filter.likelihood.variance.reshape(-1, 1).to(gram.dtype) + 1e-5 * cov.diagonal(0, 1, 2)
    return cov + cov.tril(-1).mT + noise.diag_embed(), window.rewards.T.where(observed, 0).to(gram.dtype).unsqueeze(-1)


def errors(filter: Filter, gram: Tensor, window: Window) -> Tensor:
    """Return `[n, B]`: each reward less a Kalman filter's prediction of it. The arguments are those of `log_probs`."""
    cov, rewards = joint(filter, gram, window)
    factor = torch.linalg.cholesky(cov)
    return (torch.linalg.solve_triangular(factor, rewards, upper=False).squeeze(-1) * factor.diagonal(0, 1, 2)).T


def log_probs(filter: Filter, gram: Tensor, window: Window) -> Tensor:
    """Return `Filter.scan`'s `[n, B]` for any features whose inner products are `gram [B, n, n]`, with a mean of 0."""
    if is_kalman(filter):
        return gaussian_log_probs(*joint(filter, gram, window)).squeeze(-1).T.where(window.observed, 0)
    length, batch = len(window.times), filter.batch_shape
    dt = window.times.diff(dim=0, append=window.times[-1:]).view(length, *batch)
    features = torch.nn.functional.pad(nystrom.root(gram.double()), (0, filter.features - length))
    features = features.transpose(0, 1).reshape(length, *batch, -1).to(filter.arms.dtype)
    arms: Tensor | None = None
    if filter.arm_dim:
        arms = features.unsqueeze(-2).expand(length, *batch, filter.num_arms, -1)
        features = features.new_ones(length, *batch, 1)
    state = filter.prior_state()._replace(clock=window.times[0].view(batch))
    outcome = window.actions.view_as(dt), window.rewards.view_as(dt)
    return filter.scan(features, *outcome, dt, state, arm_features=arms)[0].view(length, -1)
