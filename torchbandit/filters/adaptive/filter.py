"""A filter that finds the rewards' level, the prior's scale and the drift rate by itself."""

from collections.abc import Sequence
from typing import Any, Unpack

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchbandit.compiling import Runner
from torchbandit.decisions import Decisions
from torchbandit.dynamics import Dynamics
from torchbandit.filters.adaptive import pooling, weighting
from torchbandit.filters.adaptive.belief import SHARED_FIELDS, AdaptiveBelief, before_any_reward
from torchbandit.filters.adaptive.members import choose_members
from torchbandit.filters.base import FilterSettings
from torchbandit.filters.chunked import scan_in_chunks
from torchbandit.filters.gaussian import GaussianFilter
from torchbandit.filters.posterior import Posterior, shared_deviation
from torchbandit.filters.stepping import Observation
from torchbandit.filters.storage import Belief, State
from torchbandit.functional import intercepts, running
from torchbandit.functional.linalg import diagonal, lay_out, spread_over
from torchbandit.functional.noise import Noise
from torchbandit.likelihoods import Likelihood, Normal
from torchbandit.settings import Number

_MEMORY, _FORMAT_1_MEMORY = 20_000.0, 1000.0
_MEMBER_SETTINGS = "drift_rates", "prior_scales", "intercept_variances"


class LearnedDrift(Dynamics):
    """A random walk whose variance the filter learns."""

    additive = True


class AdaptiveFilter(GaussianFilter):
    """Dynamic model averaging (Raftery et al., 2010) over moment filters with different priors and random walks.

    It acts on the Gaussian whose quantiles are the weighted averages of the members'. Each arm also has an intercept,
    whose prior is centred on what all arms have paid. Given `prior_mean`, `prior_variance`, `prior_covariance` or
    `learn_prior`, it keeps that prior, adds no intercept, and learns only the drift. With `Normal(None)` it learns the
    noise too, and every variance is a multiple of the noise's. The other arguments are those of `Filter`, without
    `dynamics`.

    Args:
        drift_rates: The random walks' variances for each unit of time, as multiples of `prior_variance`. There is then
            one member for each, and their priors are alike.
        memory: The number of rewards over which a prediction's credit fades by a factor of e. By default it fades
            over 20,000, but a member that has lately predicted much better takes over at once.
    """

    shared_fields = SHARED_FIELDS
    rule = "moment_update"
    learns_noise = True
    drift_rates: Tensor
    prior_scales: Tensor
    intercept_variances: Tensor
    memory: Tensor

    def __init__(
        self,
        num_arms: int,
        dim: int,
        *,
        drift_rates: Sequence[float] | None = None,
        memory: float | None = None,
        **settings: Unpack[FilterSettings],
    ) -> None:
        if settings.get("dynamics") is not None:
            raise TypeError("AdaptiveFilter takes no dynamics: it learns the drift")
        if memory is not None and not memory >= 1:
            raise ValueError(f"memory must be at least 1, got {memory}")
        parts = settings.get("prior_mean"), settings.get("prior_variance"), settings.get("prior_covariance")
        given_prior = any(part is not None for part in parts) or settings.get("learn_prior", False)
        likelihood, settings["dynamics"] = settings.get("likelihood"), LearnedDrift()
        if isinstance(likelihood, Normal) and not (given_prior or likelihood.unknown_noise):
            settings["prior_variance"] = likelihood.variance
        super().__init__(num_arms, dim, **settings)
        self._given_memory, self._switches = memory, memory is None
        # Buffers, so that a saved filter goes on as it was, whatever the arguments of the one that opens it.
        self.register_buffer("memory", self.arms.new_tensor(memory or _MEMORY, dtype=torch.float64))
        self.register_buffer("switches", self.arms.new_tensor(self._switches, dtype=torch.bool))
        real = isinstance(likelihood, Normal)
        members = choose_members(drift_rates, self.features, given_prior=given_prior, real=real)
        self._set_members(spread_over(members, len(self.batch_shape)))

    @property
    def drift_weights(self) -> Tensor:
        """`[*batch, M]`: the weight that each member, with its one of `drift_rates`, has now."""
        return self._weights(self.live_state.belief).movedim(0, -1)

    @property
    def drift_rate(self) -> Tensor:
        """`[*batch]`: the average of `drift_rates` under `drift_weights`."""
        return (self._weights(self.live_state.belief) * self.drift_rates).sum(0)

    @property
    def intercept(self) -> Tensor:
        """`[*batch, A, (C)]`: what is added to `mean · context`. It is 0 while some feature has been constant."""
        belief = self.live_state.belief
        by_category = self._mixed(belief)[0].unflatten(1, (self.categories or 1, -1))
        own = by_category[:, :, 0] * (self._has_intercept & (belief.constant == 0).all(0))
        return own.movedim((0, 1), (-2, -1)).reshape(*self.batch_shape, -1, *self.weights_shape[:-1])

    @property
    def noise_variance(self) -> Tensor | None:
        """`[*batch, A]`: what has been learned of each arm's noise, if the likelihood is `Normal(None)`."""
        if not self.likelihood.unknown_noise:
            return None
        belief = self.live_state.belief
        return (self._weights(belief) * pooling.noise(belief)).sum(1).movedim(0, -1)

    def init(self, num_arms: int) -> AdaptiveBelief:
        members, arms, size = self.members, num_arms if self.prior.per_arm else 1, self.size
        loc, cov = self.zeros(arms, size), self.zeros(arms, size, size)
        loc, cov = loc + self.prior.loc(loc), cov + self.prior.cov(cov)
        loc, cov = loc.unsqueeze(2), cov.unsqueeze(3) * self.prior_scales.to(cov.dtype)
        if self._has_intercept:
            loc, cov = intercepts.prepend(loc, cov, self._intercept_variance(), self.categories or 1)
        # Views, since a wide covariance leaves no room for a spare copy.
        loc = loc.expand(num_arms, -1, members, *self.batch_shape)
        return before_any_reward(loc, lay_out(cov).expand(num_arms, *cov.shape[1:]), self.features, self.zeros)

    def design(self, context: Tensor) -> Tensor:
        context = super().design(context).unsqueeze(self._member_axis)
        if not self._has_intercept:
            return context
        context = context.expand(*context.shape[: self._member_axis], self.members, *self.batch_shape)
        return torch.cat([(self.intercept_variances > 0).to(context.dtype).expand_as(context[:1]), context])

    def drift(self, dt: Number, clock: Tensor) -> Tensor:
        return self.drift_rates * self.prior.prior_variance * dt

    def summarise(self, belief: Belief, mean: Tensor, variance: Tensor) -> Posterior:
        by_arm = (slice(None), *[None] * (mean.ndim - belief.anchor.ndim))
        if self._pools_level:
            mean = mean + pooling.offsets(self._site, belief, self._intercept_variance())[by_arm]
        if self.likelihood.unknown_noise:
            variance = variance * pooling.noise(belief)[by_arm]
        weights, axis = self._weights(belief), self._member_axis
        if self.categories:
            shares = weighting.shares(weights, variance.diagonal(0, 1, 2).sum(-1), axis)
            variance = (shares[:, None, None] * variance).sum(axis)
        else:
            variance = (weights * variance.clamp(min=torch.finfo(mean.dtype).tiny).sqrt()).sum(axis) ** 2
        # Taken about one member's mean, so that means that agree are not rounded by the weights.
        first = mean.narrow(axis, 0, 1)
        return super().summarise(belief, first.squeeze(axis) + (weights * (mean - first)).sum(axis), variance)

    def gains(self, belief: Belief, m: Tensor, v: Tensor, seen: Observation) -> tuple[Tensor, Tensor, Tensor, Belief]:
        rounds, count, offset, belief = self._open(belief, Observation(*(x.unsqueeze(0) for x in seen)))
        m, reward = m if offset is None else m + offset[0], seen.reward.expand_as(belief.log_weights)
        found, step, shrink = self._site.scored_update(self.rule, m, v, reward)
        found = self._site.innovation(m, v, reward) if self.likelihood.unknown_noise else found
        log_prob, belief = self._close(belief, rounds, count, found.unsqueeze(0))
        return log_prob[0], step, shrink, belief

    def scan_drifting(self, state: State, log: Decisions, run: Runner) -> tuple[Tensor, Belief]:
        rounds, count, offset, belief = self._open(state.belief, Observation.of(*log[:3]))
        each = log.map(lambda x: x.unsqueeze(1).expand(-1, self.members, *x.shape[1:]))
        design = self.design(log.contexts).movedim(0, -1).expand(*each.rewards.shape, -1)
        parts = belief[:2], each._replace(contexts=design), self.drift(each.dt, state.clock)
        readout = "innovation" if self.likelihood.unknown_noise else "log_predictive"
        found, loc, cov = scan_in_chunks(run, self._site, self.rule, *parts, offset=offset, readout=readout)
        return self._close(belief._replace(loc=loc, cov=cov), rounds, count, found)

    def moments(self, belief: Belief) -> tuple[Tensor, Tensor]:
        loc, cov = self._mixed(belief)
        return intercepts.fold(loc, cov, belief.constant) if self._has_intercept else (loc, cov)

    def draw(self, belief: Belief, features: Tensor, noise: Noise) -> Tensor:
        features = pad(features, (int(self._has_intercept), 0), value=1.0)
        return shared_deviation(self._mixed(belief)[1], features, self.categories, noise)

    @property
    def _member_axis(self) -> int:
        return -1 - len(self.batch_shape)

    @property
    def _pools_level(self) -> bool:
        return self._has_intercept and not self.categories

    @property
    def _site(self) -> Likelihood:
        """The likelihood that gives the gains. In units of the noise, those don't depend on the noise."""
        return self.likelihood.standard if self.likelihood.unknown_noise else self.likelihood

    def _weights(self, belief: Belief) -> Tensor:
        return weighting.log_weights(belief.log_weights, belief.recent, self._switches).exp()

    def _intercept_variance(self) -> Tensor:
        return (self.intercept_variances * self.prior.prior_variance).to(self.arms.dtype)

    def _open(self, belief: Belief, seen: Observation) -> tuple[pooling.Rounds, Tensor, Tensor | None, Belief]:
        """Take from `T` rounds all that needs no prediction: the `count` and the `offset` before each."""
        observed = seen.observed.unsqueeze(1).to(seen.reward.dtype)
        by_arm = running.ByArm(seen.action.unsqueeze(1), len(belief.anchor))
        rounds = pooling.Rounds(seen.reward.unsqueeze(1), observed, by_arm)
        count, last_count = running.shared(belief.rewards, rounds.fading, observed)
        belief, offset = belief._replace(rewards=last_count), None
        if self._has_intercept:
            context = seen.context.detach().movedim(-1, 1)
            belief = belief._replace(constant=intercepts.still_constant(belief.constant, context, observed, count))
        if self._pools_level:
            offset, belief = pooling.pool_level(self._site, belief, rounds, count, self._intercept_variance())
        return rounds, count, offset, belief

    def _close(self, belief: Belief, rounds: pooling.Rounds, count: Tensor, found: Tensor) -> tuple[Tensor, Belief]:
        """Credit the members with their predictions, `found [T, M, *batch]`, and return the log probabilities."""
        scored = rounds.observed
        if self.likelihood.unknown_noise:
            found, defined, belief = pooling.pool_noise(belief, rounds, count, *found.unbind(-1))
            scored = scored * defined
        elif self._pools_level and self.likelihood.unbounded:
            scored = scored * (count > 0)
        return weighting.credit(belief, found, scored, self.memory, self._switches)

    def _mixed(self, belief: Belief) -> tuple[Tensor, Tensor]:
        """Return the members' average `loc [A, D, *batch]` and `cov`, with the level and the noise put in."""
        loc, weights, size = belief.loc, self._weights(belief), diagonal(belief.cov)
        used = self.design(torch.ones_like(belief.constant).movedim(0, -1))
        used = torch.cat([used] * (self.categories or 1))
        if self._pools_level:
            offsets = pooling.offsets(self._site, belief, self._intercept_variance())
            loc = torch.cat([loc[:, :1] + offsets.unsqueeze(1), loc[:, 1:]], 1)
        noise = pooling.noise(belief) if self.likelihood.unknown_noise else 1.0
        shares = (noise * weighting.shares(weights, noise * (used * size).sum(1), 1)).unsqueeze(1) * used
        cov = torch.zeros_like(belief.cov[:, :, :, 0])
        for share, own in zip(shares.unbind(2), belief.cov.unbind(3), strict=True):  # With no copy of them all.
            cov = torch.addcmul(cov, share.unsqueeze(1), own)
        return (weights * loc).sum(2), cov

    def _set_members(self, members: Tensor) -> None:
        """Take `[3, M, *ones]`, with a row for each of `_MEMBER_SETTINGS`."""
        for name, values in zip(_MEMBER_SETTINGS, members, strict=True):
            self.register_buffer(name, values.to(self.arms.device, copy=True))
        self.members, self._has_intercept = members.shape[1], bool(members[2].any())
        self.check_room(self.members * self.size * (self.size + 1))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """Take the saved filter's members, however many. Those of format 1 had a given prior and a fading memory."""
        rates, loc = state_dict.get(prefix + "drift_rates"), state_dict.get(prefix + "state_loc")
        if rates is None or loc is None or loc.shape[3:] != self.batch_shape:
            return super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        if format_1 := prefix + "prior_scales" not in state_dict:
            lacking = {"prior_scales": torch.ones_like(rates), "intercept_variances": torch.zeros_like(rates)}
            lacking |= {"memory": rates.new_tensor(self._given_memory or _FORMAT_1_MEMORY)}
            lacking |= {"switches": rates.new_zeros((), dtype=torch.bool)}
            for name, value in lacking.items():
                state_dict.setdefault(prefix + name, value)
        members = torch.stack([state_dict[prefix + name] for name in _MEMBER_SETTINGS])
        if loc.shape[1] == self.size + bool(members[2].any()) * (self.categories or 1):
            self._switches = bool(state_dict[prefix + "switches"])
            self.prior.make_room_for(state_dict.get(prefix + "prior.factor"))
            if loc.shape[1:] != self.live_state.belief.loc.shape[1:]:
                self._set_members(members)
                with torch.no_grad():
                    self._register(self.prior_state())
            for name, value in self.init(len(loc))._asdict().items() if format_1 else ():
                state_dict.setdefault(f"{prefix}state_{name}", value)
        return super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
