"""Kalman filters, and their approximations for other rewards: one Gaussian for each arm."""

from typing import Literal, NamedTuple, Unpack

import torch
from torch import Tensor

from torchbandit.compiling import Runner
from torchbandit.decisions import Decisions
from torchbandit.dynamics import ParticleDynamics, Transition
from torchbandit.filters.base import Filter, FilterSettings
from torchbandit.filters.chunked import scan_in_chunks
from torchbandit.filters.posterior import CategoricalPosterior, GaussianPosterior, Posterior
from torchbandit.filters.smoothing import rauch_tung_striebel
from torchbandit.filters.stepping import Observation
from torchbandit.filters.storage import Belief, State
from torchbandit.functional import gaussian
from torchbandit.functional.linalg import is_eager_inference, lay_out, put
from torchbandit.modules import overrides
from torchbandit.settings import Number

_FEWEST_ROUNDS_TO_CHUNK = 8
_MOST_VALUES_TO_STEP = 2000  # Compiled, a belief this small is updated faster than a chunk is set up.


class GaussianBelief(NamedTuple):
    loc: Tensor  # [A, D, *batch]
    cov: Tensor  # [A, D, D, *batch]


def gaussian_prior(filter: Filter, num_arms: int) -> GaussianBelief:
    loc, cov = filter.zeros(num_arms, filter.size), filter.zeros(num_arms, filter.size, filter.size)
    return GaussianBelief(loc + filter.prior.loc(loc), cov + filter.prior.cov(cov))


class GaussianFilter(Filter):
    """The linear algebra of a belief with the fields `loc [A, D, *lanes]` and `cov [A, D, D, *lanes]`.

    `lanes` is `batch_shape`, behind any axes of a subclass's own. A subclass names its `rule`, and may override the
    small steps: `design`, `drift`, `summarise`, `gains` and `scan_drifting`. Single rounds, logs and blocks share them.
    """

    rule: str  # The likelihood's method that gives the update's two gains.
    retrodict = rauch_tung_striebel

    def __init__(self, num_arms: int, dim: int, **settings: Unpack[FilterSettings]) -> None:
        super().__init__(num_arms, dim, **settings)
        if isinstance(self.dynamics, ParticleDynamics):
            kinds = type(self).__name__, type(self.dynamics).__name__
            raise ValueError("{} can't use {}, which needs a ParticleFilter".format(*kinds))
        self.check_room(self.size * (self.size + 1))

    def design(self, context: Tensor) -> Tensor:
        """Return what multiplies the weights, `[d, (R), *lanes]` or broadcasting to it, for `[(R), *batch, d]`."""
        return context.movedim(-1, 0).contiguous()

    def drift(self, dt: Number, clock: Tensor) -> Number:
        """Return the variance that additive dynamics give each weight over `dt`, broadcasting to `lanes`."""
        variance = self.dynamics.transition(dt, clock).variance
        return 0.0 if variance is None else variance

    def summarise(self, belief: Belief, mean: Tensor, variance: Tensor) -> Posterior:
        """Return the posterior, given the activations' `mean` and `variance`, `[A, (R), *lanes]`."""
        return (CategoricalPosterior if self.categories else GaussianPosterior)(self.likelihood, mean, variance)

    def gains(self, belief: Belief, m: Tensor, v: Tensor, seen: Observation) -> tuple[Tensor, Tensor, Tensor, Belief]:
        """Return `log_prob`, `step`, `shrink` and the belief's other fields, given the played arm's activation."""
        return *self.likelihood.scored_update(self.rule, m, v, seen.reward), belief

    def scan_drifting(self, state: State, log: Decisions, run: Runner) -> tuple[Tensor, Belief]:
        """Filter a log in chunks, under additive dynamics."""
        drift = torch.zeros_like(log.dt) + self.drift(log.dt, state.clock + log.dt.cumsum(0) - log.dt)
        log_prob, loc, cov = scan_in_chunks(run, self.likelihood, self.rule, state.belief[:2], log, drift)
        return log_prob, state.belief._replace(loc=loc, cov=cov)

    @property
    def is_additive(self) -> bool:
        """Whether many rounds can be taken together, on the joint prior of their activations."""
        own_steps = overrides(self, GaussianFilter, "predict", "project", "condition")
        return self.dynamics.additive and not (self.categories or own_steps)

    def init(self, num_arms: int) -> Belief:
        loc, cov = gaussian_prior(self, num_arms)
        return GaussianBelief(loc, lay_out(cov))

    def predict(self, belief: Belief, dt: Number, clock: Tensor) -> Belief:
        if overrides(self, GaussianFilter, "drift"):
            move = Transition(variance=self.drift(dt, clock))
            return belief._replace(cov=move.predict(belief.loc, belief.cov, self.prior)[1])
        loc, cov = self.dynamics.predict(belief.loc, belief.cov, dt, clock, self.prior)
        return belief._replace(loc=loc, cov=cov)

    def project(self, belief: Belief, context: Tensor) -> Posterior:
        mean, variance, _ = gaussian.project(belief.loc, belief.cov, self.design(context), self.categories)
        return self.summarise(belief, mean, variance)

    def condition(self, belief: Belief, seen: Observation) -> tuple[Tensor, Belief]:
        loc, cov = belief.loc, belief.cov
        # Compiled, a pass over every arm shares its work with `project`. Eagerly, only the played arm is touched.
        if alone := len(loc) > 1 and is_eager_inference(cov):
            loc, cov = seen.pick(loc).unsqueeze(0), seen.pick(cov).unsqueeze(0)
        mean, variance, gain = gaussian.project(loc, cov, self.design(seen.context), self.categories)
        log_prob, step, shrink, belief = self.gains(belief, seen.pick(mean), seen.pick(variance), seen)
        played = seen.observed.unsqueeze(0) if len(loc) == 1 else seen.played(len(loc))
        step, shrink = (torch.where(played[:, *[None] * (x.ndim - seen.action.ndim)], x, 0.0) for x in (step, shrink))
        loc, cov = gaussian.condition(loc, cov, gain, step, shrink)
        if alone:
            loc, cov = put(belief.loc, seen.action, loc), put(belief.cov, seen.action, cov)
        return log_prob, belief._replace(loc=loc, cov=cov)

    def moments(self, belief: Belief) -> tuple[Tensor, Tensor]:
        return belief.loc, belief.cov

    def scan_log(self, state: State, log: Decisions, run: Runner) -> tuple[Tensor, Belief] | None:
        small = run.enabled and self.weight_sets * self.size**2 <= _MOST_VALUES_TO_STEP
        # Chunks take their gains from the likelihood, so other gains need a `scan_drifting` to match.
        own_gains = overrides(self, GaussianFilter, "gains", "design")
        matched = not own_gains or overrides(self, GaussianFilter, "scan_drifting")
        if small or not (self.is_additive and matched) or len(log.rewards) < _FEWEST_ROUNDS_TO_CHUNK:
            return None
        return self.scan_drifting(state, log, run)


class LaplaceFilter(GaussianFilter):
    """Online Laplace approximation (Xu et al.): a Gaussian at the posterior's mode, with the curvature there.

    `solver="explicit"` is their Eq. 9 and 11 to the letter, which overshoot under a wide prior. For `Normal` rewards
    both are the Kalman filter. The other arguments are those of `Filter`.
    """

    def __init__(
        self,
        num_arms: int,
        dim: int,
        *,
        solver: Literal["newton", "explicit"] = "newton",
        **settings: Unpack[FilterSettings],
    ) -> None:
        if solver not in ("newton", "explicit"):
            raise ValueError(f"solver must be 'newton' or 'explicit', got {solver!r}")
        super().__init__(num_arms, dim, **settings)
        self.rule = "laplace_update" if solver == "newton" else "explicit_update"


class MomentFilter(GaussianFilter):
    """Assumed-density filtering (Opper, 1998): the Gaussian with the exact posterior's mean and covariance.

    For `Normal` rewards it is the Kalman filter. Its arguments are those of `Filter`.
    """

    rule = "moment_update"
