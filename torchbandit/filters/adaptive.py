"""A filter that finds the drift rate by itself."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from torchbandit.dynamics import Transition
from torchbandit.filters.gaussian import GaussianFilter, gaussian_prior
from torchbandit.filters.inputs import Rounds
from torchbandit.filters.posterior import Posterior
from torchbandit.filters.stateful import State
from torchbandit.functional.gaussian import Projection
from torchbandit.functional.linalg import spread_over
from torchbandit.settings import Number, as_setting

DRIFT_RATES = (0.0, 1e-4, 1e-3, 1e-2, 1e-1, 1.0)


class AdaptiveState(NamedTuple):
    """`GaussianState` for each of `M` drift rates, and how well each rate has predicted."""

    loc: Tensor  # [A, D, M, *batch]
    cov: Tensor  # [A, D, D, M, *batch]
    clock: Tensor
    seen: Tensor
    log_weights: Tensor  # [M, *batch], normalised


class AdaptiveFilter(GaussianFilter):
    """A bank of moment filters with different random walks, each weighted by how well it has lately predicted.

    It acts on the Gaussian whose quantiles are the weighted averages of the members'. The other arguments are those of
    `Filter`, without `dynamics`.

    Args:
        drift_rates: The random walks' variances for each unit of time, as multiples of `prior_variance`.
        memory: The number of rewards over which a prediction's credit fades by a factor of e.
    """

    state_type: ClassVar[Any] = AdaptiveState
    shared_fields = ("clock", "seen", "log_weights")
    rule = "moment_update"

    def __init__(
        self,
        num_arms: int,
        dim: int,
        *,
        drift_rates: Sequence[float] = DRIFT_RATES,
        memory: float = 1000.0,
        **kwargs: Any,
    ) -> None:
        if kwargs.get("dynamics") is not None:
            raise TypeError("AdaptiveFilter takes no dynamics: it learns the drift")
        rates = as_setting("drift_rates", list(drift_rates))
        if rates.ndim != 1 or not len(rates) or (rates < 0).any():
            raise ValueError(f"drift_rates must be a list of variances, none negative, got {drift_rates}")
        if not memory >= 1:
            raise ValueError(f"memory must be at least 1, got {memory}")
        self.members, self.memory = len(rates), float(memory)
        super().__init__(num_arms, dim, **kwargs)
        self.register_buffer("drift_rates", spread_over(rates, len(self.batch_shape)).to(self.arms.device))

    @property
    def drift_weights(self) -> Tensor:
        """`[*batch, M]`: the weight that each of `drift_rates` has now."""
        return self.live_state.log_weights.exp().movedim(0, -1)

    @property
    def _member_axis(self) -> int:
        return -1 - len(self.batch_shape)

    def _values(self) -> int:
        return self.members * super()._values()

    def _prior_state(self, arms: int, present: State = None) -> State:
        loc, cov, clock, seen = gaussian_prior(self, arms)
        loc, cov = (torch.stack([x] * self.members, self._member_axis) for x in (loc, cov))
        return AdaptiveState(loc, cov, clock, seen, loc.new_zeros(self.members, *self.batch_shape).log_softmax(0))

    def _mix(self, state: State, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        """Average the members' means and deviations. `variance` is shaped like `mean`, or has its second axis twice.

        The mixture's own variance would not do. Members that agree on a reward can differ a hundredfold in scale,
        and the spread of their means would then pass for doubt, so that an arm known to lose is played for ever.
        """
        weights, axis = state.log_weights.exp(), self._member_axis
        size = variance if variance.ndim == mean.ndim else variance.diagonal(0, 1, 2).sum(-1)[:, None, None]
        deviation = size.clamp(min=1e-30).sqrt()
        return (weights * mean).sum(axis), (weights * deviation).sum(axis) * (weights / deviation * variance).sum(axis)

    def _moments(self, state: State) -> tuple[Tensor, Tensor]:
        return self._mix(state, state.loc, state.cov)

    def _project(self, state: State, context: Tensor) -> Projection:
        return super()._project(state, context.unsqueeze(self._member_axis))

    def _posterior(self, state: State, projection: Projection) -> Posterior:
        mean, variance = self._mix(state, projection.mean, projection.variance)
        return super()._posterior(state, projection._replace(mean=mean, variance=variance))

    def _condition(
        self, state: State, projection: Projection, action: Tensor, reward: Tensor, observed: Tensor
    ) -> tuple[Tensor, State]:
        reward = reward.expand_as(state.log_weights)
        log_probs, state = super()._condition(state, projection, action.unsqueeze(0), reward, observed)
        credited = (self._retention * state.log_weights + log_probs).log_softmax(0)
        log_prob = (state.log_weights + log_probs).logsumexp(0)
        return log_prob, state._replace(log_weights=torch.where(observed, credited, state.log_weights))

    @property
    def _retention(self) -> float:
        return 1 - 1 / (self.memory + 0.5)

    def _drift(self, dt: Number) -> Tensor:
        return self.drift_rates * self.prior.prior_variance * dt

    def _evolve(self, state: State, dt: Number) -> State:
        return state._replace(cov=Transition(variance=self._drift(dt)).predict(state.loc, state.cov, self.prior)[1])

    def _scan_chunks(self, state: State, rounds: Rounds, clocks: Tensor) -> tuple[Tensor, State]:
        each = Rounds(*(x.unsqueeze(1).expand(-1, self.members, *x.shape[1:]) for x in rounds[:4]), None)  # type: ignore
        log_probs, state = self._scan_drifting(state, each, self._drift(each.dt))
        # The weights follow a linear recurrence, which a scaled cumulative sum solves. Blocks keep the scale finite.
        block, log_weights, mixed = int(min(20 * self.memory, 1e6)), state.log_weights.double(), []
        for credits, observed in zip(log_probs.split(block), (~each.reward.isnan()).split(block), strict=True):
            fading = self._retention ** observed.cumsum(0).double()
            after = (fading * (log_weights + (credits / fading).cumsum(0))).log_softmax(1)
            before = torch.cat([log_weights.unsqueeze(0), after[:-1]])
            mixed.append(torch.where(observed[:, 0], (before + credits).logsumexp(1), 0))
            log_weights = after[-1]
        return torch.cat(mixed).to(log_probs.dtype), state._replace(log_weights=log_weights.to(log_probs.dtype))
