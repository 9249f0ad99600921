"""Sequential importance resampling, after Urteaga and Wiggins."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor

from torchbandit.checks import check_count
from torchbandit.dynamics import Dynamics, UnknownLinearDynamics
from torchbandit.dynamics.unknown import LearnedDynamics
from torchbandit.filters.base import Filter
from torchbandit.filters.cloud import ParticlePosterior, ParticleState, behind_requests, draw_moved
from torchbandit.filters.gaussian import gaussian_draw, gaussian_prior
from torchbandit.filters.posterior import Posterior
from torchbandit.filters.stateful import State
from torchbandit.functional import particles, resampling, student
from torchbandit.functional.gaussian import Projection
from torchbandit.functional.linalg import identity_like, one_hot, pick, spread_over
from torchbandit.functional.noise import Noise, derive_seed
from torchbandit.settings import Number

_PER_PARTICLE = ("cloud", "log_weights", "cumulative", *student.Statistics._fields)


class ParticleFilter(Filter):
    """Weighted particles for each arm. It needs nothing of a likelihood but `log_prob`, and suits a few features.

    The state is float32 unless `dtype` says otherwise, since sampling error dwarfs rounding. The other arguments
    are those of `Filter`.

    Args:
        num_particles: The particles of each arm of each replica.
        seed: Seeds the filter's own random numbers. `None` takes fresh entropy.
        resampler: `systematic`, `stratified` or `multinomial` from `torchbandit.resampling`, or your own.
        resample_below: Resample when the effective sample size falls to this share. 1 is the paper's every round.
        rejuvenate: Whether to spread copies apart after resampling, by a kernel that keeps the mean and covariance.
            Without it, slow dynamics leave every particle at one point.
    """

    state_type: ClassVar[Any] = ParticleState
    shared_fields = ("clock", "seen", "key", "ess")
    default_dtype = torch.float32

    def __init__(
        self,
        num_arms: int,
        dim: int,
        *,
        num_particles: int = 2000,
        seed: int | None = None,
        resampler: resampling.Resampler = resampling.systematic,
        resample_below: float = 0.5,
        rejuvenate: bool = True,
        dynamics: Dynamics | None = None,
        **kwargs: Any,
    ) -> None:
        if not 0 <= resample_below <= 1:
            raise ValueError(f"resample_below must be a share from 0 to 1, got {resample_below}")
        if not callable(resampler):
            raise TypeError(
                f"resampler must be a function such as torchbandit.resampling.systematic, got {resampler!r}"
            )
        self.learns_dynamics = isinstance(dynamics, UnknownLinearDynamics)
        if isinstance(dynamics, Dynamics) and not self.learns_dynamics:
            dynamics.check_moves_weights("ParticleFilter")
        self.num_particles = check_count("num_particles", num_particles, minimum=2)
        self.resampler, self.resample_below = resampler, resample_below
        self.rejuvenate = rejuvenate and not self.learns_dynamics  # Learned dynamics always have noise of their own.
        self.first_key = torch.tensor(derive_seed(seed, "particles"))
        super().__init__(num_arms, dim, dynamics=dynamics, **kwargs)
        self.register_buffer("first_key", vars(self).pop("first_key").to(self.arms.device))

    @property
    def effective_sample_size(self) -> Tensor:
        """`[*batch, A]`, for the weights as they are now."""
        return (-(2 * self.live_state.log_weights).logsumexp(-1)).exp().movedim(0, -1)

    @property
    def learned_dynamics(self) -> LearnedDynamics:
        """The transition and noise covariance that `UnknownLinearDynamics` has learned so far."""
        if not isinstance(self.dynamics, UnknownLinearDynamics):
            raise ValueError(f"only UnknownLinearDynamics is learned by the filter, not {type(self.dynamics).__name__}")
        state = self.live_state
        return self.dynamics.estimate(state.statistics, state.log_weights, self.categories is not None)

    def _values(self) -> int:
        per_particle = self.size + 2 + (3 * self.size * self.features + 1) * self.learns_dynamics
        return 3 * super()._values() + self.num_particles * per_particle

    def _prior_state(self, arms: int, present: State = None) -> State:
        loc, cov, clock, seen = gaussian_prior(self, arms)
        lanes, count = (arms, *self.batch_shape), self.num_particles
        key = self.first_key.to(loc.device).clone() if present is None else present.key + derive_seed(self.num_arms)
        cloud, log_weights = loc.new_zeros(*lanes, self.size, count), loc.new_full((*lanes, count), -math.log(count))
        # The prior is itself a pending move, so no particle is drawn until its arm is played.
        pending, statistics = (torch.zeros_like(cov), loc, cov), [loc.new_zeros(*lanes, 0)] * 4
        if isinstance(self.dynamics, UnknownLinearDynamics):
            moved = (
                x.movedim(tuple(range(1, n + 1)), tuple(range(-n, 0))) for x, n in zip(pending, (2, 1, 2), strict=True)
            )
            noise = Noise(key - 1, loc.dtype)
            cloud = particles.move(cloud, *moved, noise=noise)
            pending = identity_like(cov).expand_as(cov), torch.zeros_like(loc), torch.zeros_like(cov)
            statistics = list(self.dynamics.prior_statistics(cloud.unflatten(-2, (-1, self.features)), noise))
        ess, cumulative = loc.new_full(self.batch_shape, count), _even_cumulative(log_weights).expand_as(log_weights)
        return ParticleState(
            loc, cov, clock, seen, key, ess, *pending, loc.new_zeros(lanes), cloud, log_weights, cumulative, *statistics
        )

    def _snapshot(self) -> State:
        return self.state

    def _posterior(self, state: State, projection: Projection) -> Posterior:
        return ParticlePosterior(self.likelihood, projection, state)

    def _draw(self, state: State, requests: torch.Size, noise: Noise) -> Tensor:
        offset = behind_requests(state.pending_loc - state.loc, 2, requests)
        return draw_moved(state, requests, noise) + offset + gaussian_draw(state.pending_cov, requests, noise)

    def _condition(
        self, state: State, projection: Projection, action: Tensor, reward: Tensor, observed: Tensor
    ) -> tuple[Tensor, State]:
        noise, count, replicas = Noise(state.key, state.loc.dtype), self.num_particles, action.ndim
        grid = (
            spread_over(torch.arange(n, device=action.device), replicas - 1 - i) for i, n in enumerate(action.shape)
        )
        place = (action.unsqueeze(0), *grid)
        cloud, before = state.cloud[place][0], state.log_weights[place][0]
        if not self.learns_dynamics:
            pending = (pick(x, action) for x in (state.pending_matrix, state.pending_loc, state.pending_cov))
            cloud = particles.move(cloud, *(_replicas_first(x, replicas) for x in pending), noise=noise)

        context = projection.context.movedim(0, -1)[..., None, :, None]
        activation = (cloud.unflatten(-2, (-1, self.features)) * context).sum(-2).movedim(-2, 0)
        activation = activation if self.categories else activation[0]
        log_likelihood = self.likelihood.at_points(self.likelihood.log_prob, activation, reward)
        log_weights, log_prob = particles.reweight(before, torch.where(observed.unsqueeze(-1), log_likelihood, 0))
        weights, observed = log_weights.exp(), observed & (log_prob > -math.inf)
        ess = (1 / (weights * weights).sum(-1)).clamp(max=count).detach()
        loc = particles.weighted_mean(cloud, weights)
        # When a few particles hold all the weight, their covariance says nothing. Then the earlier spread stands in.
        degenerate = ess**-3
        spread = torch.lerp(weights, before.exp(), spread_over(degenerate, 1)) if self.rejuvenate else weights
        cov = particles.weighted_covariance(cloud, spread, loc)

        resample = (ess <= self.resample_below * count) & observed
        cumulative = weights.detach().cumsum(-1)
        cumulative = cumulative / cumulative[..., -1:]
        chosen = spread_over(resample, 1)
        themselves = torch.arange(count, dtype=torch.int32, device=action.device)
        ancestors = torch.where(chosen, self.resampler(cumulative, noise).int(), themselves)
        even: Number = -math.log(count)
        if log_weights.requires_grad:  # Zero in value, but it keeps the gradient consistent (Ścibior and Wood, 2021).
            inherited = log_weights.gather(-1, ancestors).clamp(min=-particles.LIMIT)
            even = inherited - inherited.detach() + even
        rows = {
            "cloud": _descend(cloud, ancestors),
            "log_weights": torch.where(chosen, even, log_weights),
            "cumulative": torch.where(chosen, _even_cumulative(weights), cumulative),
        }
        played = one_hot(action, len(state.loc))
        if isinstance(self.dynamics, UnknownLinearDynamics):
            statistics = student.Statistics(*(_descend(x[place][0], ancestors) for x in state.statistics))
            by_category, plays = cloud.unflatten(-2, (-1, self.features)), pick(state.plays, action)
            rows |= self.dynamics.renew(by_category, statistics, plays, observed, noise)._asdict()
            state = state._replace(plays=state.plays + (played & observed))

        # A degenerate cloud takes a wider kernel, so that it grows toward a truth that lies outside it.
        kernel = (resample & self.rejuvenate) * (degenerate / 2).clamp(min=particles.kernel_variance(count, self.size))
        loc, cov = loc.movedim(-1, 0).contiguous(), cov.movedim((-2, -1), (0, 1)).contiguous()
        shrinkage = (1 - kernel).sqrt()
        moments = {
            "loc": loc,
            "cov": cov,
            "pending_matrix": shrinkage * identity_like(state.cov),
            "pending_loc": (1 - shrinkage) * loc,
            "pending_cov": kernel * cov,
        }
        changed = {name: _for_played(played, value, getattr(state, name)) for name, value in moments.items()}
        # Copying every arm's particles to change one arm's would make the cost grow with the arms.
        put = Tensor.index_put if torch.is_grad_enabled() else Tensor.index_put_
        changed |= {name: put(getattr(state, name), place, value.unsqueeze(0)) for name, value in rows.items()}
        return log_prob, state._replace(key=state.key + 1, ess=ess, **changed)

    def _evolve(self, state: State, dt: Number) -> State:
        if isinstance(self.dynamics, UnknownLinearDynamics):
            return self._move_every_particle(state, self.dynamics)
        move = self.dynamics.transition(dt, state.clock)
        loc, cov = move.predict(state.loc, state.cov, self.prior)
        pending_loc, pending_cov = move.predict(state.pending_loc, state.pending_cov, self.prior)
        matrix = move.linear(state.pending_matrix)
        return state._replace(loc=loc, cov=cov, pending_matrix=matrix, pending_loc=pending_loc, pending_cov=pending_cov)

    def _move_every_particle(self, state: State, dynamics: UnknownLinearDynamics) -> State:
        by_category = state.cloud.unflatten(-2, (-1, self.features))
        cloud, statistics = dynamics.move(by_category, state.statistics, Noise(state.key, state.loc.dtype))
        cloud, weights = cloud.flatten(-3, -2), state.log_weights.exp()
        loc = particles.weighted_mean(cloud, weights)
        cov = particles.weighted_covariance(cloud, weights, loc).movedim((-2, -1), (1, 2))
        changed = {"key": state.key + 1, "cloud": cloud, **statistics._asdict()}
        return state._replace(loc=loc.movedim(-1, 1), cov=cov, **changed)

    def _choose(self, replicas: Tensor, chosen: State, otherwise: State) -> State:
        fields = {"key": chosen.key}
        for name, x, y in zip(chosen._fields, chosen, otherwise, strict=True):
            mask = spread_over(replicas, x.ndim - 1 - replicas.ndim) if name in _PER_PARTICLE else replicas
            fields.setdefault(name, x if x is y else torch.where(mask, x, y))
        return ParticleState(**fields)


def _replicas_first(x: Tensor, replicas: int) -> Tensor:
    return x.movedim(tuple(range(-replicas, 0)), tuple(range(replicas))).contiguous()


def _even_cumulative(like: Tensor) -> Tensor:
    return torch.arange(1, like.shape[-1] + 1, dtype=like.dtype, device=like.device) / like.shape[-1]


def _descend(values: Tensor, ancestors: Tensor) -> Tensor:
    """Copy `values [*batch, ..., N]` from `ancestors [*batch, N]`."""
    index = ancestors.view(*ancestors.shape[:-1], *[1] * (values.ndim - ancestors.ndim), -1).expand_as(values)
    return values.gather(-1, index)


def _for_played(played: Tensor, value: Tensor, others: Tensor) -> Tensor:
    """Put `value [..., *batch]` in `others [A, ..., *batch]` where `played [A, *batch]`."""
    return torch.where(played.view(-1, *[1] * (others.ndim - played.ndim), *played.shape[1:]), value, others)
