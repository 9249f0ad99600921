"""Filters that hold one Gaussian for each arm."""

from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor

from torchbandit.dynamics import Dynamics, UnknownLinearDynamics
from torchbandit.filters.base import Filter
from torchbandit.filters.chunked import scan_in_chunks
from torchbandit.filters.inputs import Rounds
from torchbandit.filters.posterior import CategoricalPosterior, Posterior, ScalarPosterior, activation_root
from torchbandit.filters.stateful import State
from torchbandit.functional import gaussian
from torchbandit.functional.gaussian import Projection
from torchbandit.functional.linalg import one_hot, pick
from torchbandit.functional.noise import Noise

_FEWEST_ROUNDS_TO_CHUNK = 8
_MOST_VALUES_TO_STEP = 2000  # Compiled, a belief this small is updated faster than a chunk is set up.


class GaussianState(NamedTuple):
    """A Gaussian belief for the coming round, with the replicas on the last axes."""

    loc: Tensor  # [A, D, *batch]
    cov: Tensor  # [A, D, D, *batch]
    clock: Tensor  # [*batch], the coming round's time, which starts at 1
    seen: Tensor  # [*batch], whether any reward has been observed


def gaussian_prior(belief: Filter, arms: int) -> GaussianState:
    """Return the prior of `belief` for this many arms."""
    batch, like = belief.batch_shape, belief.arms
    loc, cov = like.new_zeros(arms, belief.size, *batch), like.new_zeros(arms, belief.size, belief.size, *batch)
    clock, seen = like.new_ones(batch, dtype=torch.float64), like.new_zeros(batch, dtype=torch.bool)
    return GaussianState(loc + belief.prior.loc(loc), cov + belief.prior.cov(cov), clock, seen)


def gaussian_draw(cov: Tensor, requests: torch.Size, noise: Noise) -> Tensor:
    """Draw `[A, D, *requests, *batch]` from `N(0, cov)`."""
    normal = noise.normal((*cov.shape[:2], requests.numel(), *cov.shape[3:])).to(cov.dtype)
    draws = torch.einsum("aij...,ajr...->air...", activation_root(cov), normal)
    return draws if requests else draws.squeeze(2)


class GaussianFilter(Filter):
    """Subclasses name the likelihood's method that gives the update's two gains."""

    state_type: ClassVar[Any] = GaussianState
    rule: str

    def __init__(self, num_arms: int, dim: int, *, dynamics: Dynamics | None = None, **kwargs: Any) -> None:
        if isinstance(dynamics, UnknownLinearDynamics):
            raise ValueError(f"{type(self).__name__} can't use UnknownLinearDynamics, which needs a ParticleFilter")
        super().__init__(num_arms, dim, dynamics=dynamics, **kwargs)

    def _prior_state(self, arms: int, present: State = None) -> State:
        return gaussian_prior(self, arms)

    def _posterior(self, state: State, projection: Projection) -> Posterior:
        kind = CategoricalPosterior if self.categories else ScalarPosterior
        return kind(self.likelihood, projection.mean, projection.variance)

    def _draw(self, state: State, requests: torch.Size, noise: Noise) -> Tensor:
        return gaussian_draw(self._moments(state)[1], requests, noise)

    def _condition(
        self, state: State, projection: Projection, action: Tensor, reward: Tensor, observed: Tensor
    ) -> tuple[Tensor, State]:
        assert projection.gain is not None
        likelihood, m, v = self.likelihood, pick(projection.mean, action), pick(projection.variance, action)
        step, shrink = getattr(likelihood, self.rule)(m, v, reward)
        played = one_hot(action, state.loc.shape[0]) & observed
        by_category = (played[:, None], played[:, None, None]) if self.categories else (played, played)
        step, shrink = torch.where(by_category[0], step, 0.0), torch.where(by_category[1], shrink, 0.0)
        loc, cov = gaussian.condition(state.loc, state.cov, projection.gain, step, shrink)
        return likelihood.log_predictive(m, v, reward), state._replace(loc=loc, cov=cov)

    def _scan_many(self, state: State, rounds: Rounds) -> tuple[Tensor, State]:
        small = self._run.enabled and len(state.loc) * self.size**2 <= _MOST_VALUES_TO_STEP
        if small or self.categories or not self.dynamics.additive or len(rounds.reward) < _FEWEST_ROUNDS_TO_CHUNK:
            return super()._scan_many(state, rounds)
        dt = torch.ones_like(rounds.reward, dtype=torch.float64) * rounds.dt
        log_prob, state = self._scan_chunks(state, rounds._replace(dt=dt), state.clock + dt.cumsum(0) - dt)
        seen = state.seen | ~rounds.reward.isnan().all(0)
        return log_prob, state._replace(clock=state.clock + dt.sum(0), seen=seen)

    def _scan_chunks(self, state: State, rounds: Rounds, clocks: Tensor) -> tuple[Tensor, State]:
        variance = self.dynamics.transition(rounds.dt, clocks).variance
        return self._scan_drifting(state, rounds, torch.zeros_like(clocks) + (0.0 if variance is None else variance))

    def _scan_drifting(self, state: State, rounds: Rounds, drift: Tensor) -> tuple[Tensor, State]:
        log = rounds.context, rounds.action, rounds.reward
        log_prob, loc, cov = scan_in_chunks(self._run, self.likelihood, self.rule, (state.loc, state.cov), log, drift)
        return log_prob, state._replace(loc=loc, cov=cov)


class LaplaceFilter(GaussianFilter):
    """The filter of Xu et al.: a Gaussian at the posterior's mode, with the curvature there.

    `solver="explicit"` is their Eq. 9 and 11 to the letter, which overshoot under a wide prior.
    The other arguments are those of `Filter`.
    """

    def __init__(
        self, num_arms: int, dim: int, *, solver: Literal["newton", "explicit"] = "newton", **kwargs: Any
    ) -> None:
        if solver not in ("newton", "explicit"):
            raise ValueError(f"solver must be 'newton' or 'explicit', got {solver!r}")
        super().__init__(num_arms, dim, **kwargs)
        self.rule = "laplace_update" if solver == "newton" else "explicit_update"


class MomentFilter(GaussianFilter):
    """Assumed-density filtering: the Gaussian with the exact posterior's mean and covariance.

    Its arguments are those of `Filter`.
    """

    rule = "moment_update"
