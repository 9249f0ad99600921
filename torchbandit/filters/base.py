"""The contract that every filter keeps."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from torchbandit import checks
from torchbandit.compiling import Runner, full_precision
from torchbandit.dynamics import Dynamics, Static
from torchbandit.filters.inputs import Inputs, Rounds
from torchbandit.filters.posterior import Posterior, SharedPosterior
from torchbandit.filters.prior import Prior
from torchbandit.filters.stateful import State, Stateful, copy_state
from torchbandit.filters.stepwise import scan_in_steps
from torchbandit.functional import gaussian
from torchbandit.functional.gaussian import Projection
from torchbandit.functional.noise import Noise
from torchbandit.likelihoods import Likelihood, Logistic
from torchbandit.settings import Number, Values, check_settings


class Filter(Stateful):
    """A belief about the weights of `num_arms` arms over `dim` features, for `batch_shape` independent replicas.

    One round is `context [*batch, d]`, `action [*batch]` and `reward [*batch]`. One more axis in front means many.
    The state is always the belief for the coming round.

    Args:
        num_arms: The number of arms.
        dim: The number of features in a context. No intercept is added.
        dynamics: How the weights move. `Static()` by default.
        likelihood: How a reward follows from the activation. `Logistic()` by default.
        prior_mean: A number, one for each replica, or a vector for the weights, which may differ by arm.
        prior_variance: The prior variance (not the deviation) of each weight.
        prior_covariance: `[d, d]` or `[A, d, d]`. It is multiplied by `prior_variance`.
        learn_prior: Whether the three above are parameters.
        arm_dim: If not 0, all arms share one set of weights over `context ⊗ arm_features`, and every call takes
            `arm_features [*batch, A, arm_dim]`.
        batch_shape: The shape of the independent replicas.
        device: Where the state lives.
        dtype: float64 or float32.
        validate_args: Whether calls check their inputs' values, which waits for a GPU. `None` follows the default.
    """

    default_dtype: ClassVar[torch.dtype] = torch.float64
    validate_args: bool = True
    arms: Tensor

    def __init__(
        self,
        num_arms: int,
        dim: int,
        *,
        dynamics: Dynamics | None = None,
        likelihood: Likelihood | None = None,
        prior_mean: Values = 0.0,
        prior_variance: Values = 1.0,
        prior_covariance: Values | None = None,
        learn_prior: bool = False,
        arm_dim: int = 0,
        batch_shape: Sequence[int] = (),
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        validate_args: bool | None = None,
    ) -> None:
        super().__init__()
        num_arms, self.dim = checks.check_count("num_arms", num_arms), checks.check_count("dim", dim)
        self.arm_dim = checks.check_count("arm_dim", arm_dim, minimum=0)
        self.batch_shape = checks.check_batch_shape(batch_shape)
        self.dynamics = Static() if dynamics is None else dynamics
        self.likelihood = Logistic() if likelihood is None else likelihood
        checks.check_instance("dynamics", self.dynamics, Dynamics)
        checks.check_instance("likelihood", self.likelihood, Likelihood)
        if validate_args is not None:
            self.validate_args = validate_args

        self.categories = self.likelihood.num_categories
        self.features = self.dim * (self.arm_dim or 1)
        self.size = self.features * (self.categories or 1)
        sets = 1 if arm_dim else num_arms
        self.dynamics.check(sets, self.categories or 1, self.features)
        self.weights_shape = (self.categories, self.features) if self.categories else (self.features,)
        self.prior = Prior(
            prior_mean, prior_variance, prior_covariance, (sets, *self.weights_shape), self.batch_shape, learn_prior
        )
        check_settings(self, self.batch_shape)
        dtype = checks.check_dtype(dtype or self.default_dtype)
        # Working space included: an eager round holds about four copies of the state.
        checks.check_memory(
            "this filter", 4 * sets * self.batch_shape.numel() * self._values() * dtype.itemsize, device
        )

        self._run = Runner()
        self.register_buffer("arms", torch.empty(num_arms, 0, dtype=dtype, device=device))  # It saves the arm count.
        for part in self.children():
            part.to(self.arms.device)
        with torch.no_grad():
            self._register_state(self._prior_state(sets))
        per_arm = (name for name in self.state_type._fields if name not in self.shared_fields)
        self.arm_buffers = ("arms", *(f"state_{name}" for name in per_arm))

    @staticmethod
    def set_default_validate_args(value: bool) -> None:
        """Turn the checks on input values on or off, for every filter and agent that has no setting of its own."""
        Filter.validate_args = value

    @property
    def num_arms(self) -> int:
        return self._buffers["arms"].shape[0]  # type: ignore[union-attr]

    @property
    def inputs(self) -> Inputs:
        """What this filter accepts."""
        arms: Any = self._buffers["arms"]
        return Inputs(
            arms.shape[0], self.dim, self.arm_dim, self.batch_shape, arms.dtype, arms.device, self.validate_args
        )

    @property
    def mean(self) -> Tensor:
        """`[*batch, A, d]`, or `[*batch, A, C, d]` for categorical rewards."""
        loc = self._moments(self.live_state)[0].movedim((0, 1), (-2, -1))
        return loc.clone(memory_format=torch.contiguous_format).unflatten(-1, self.weights_shape)

    @property
    def covariance(self) -> Tensor:
        """`[*batch, A, d, d]`, or `[*batch, A, C·d, C·d]` for categorical rewards."""
        cov = self._moments(self.live_state)[1].movedim((0, 1, 2), (-3, -2, -1))
        return cov.clone(memory_format=torch.contiguous_format)

    def posterior(self, context: Any, *, arm_features: Any = None) -> Posterior:
        """Return the belief about each arm's expected reward, for one context or for several requests."""
        context, leading = self.inputs.context(context)
        with full_precision(context.device):
            return self.believe(self._snapshot(), context, self.inputs.arm_features(arm_features, leading))[0]

    def update(self, context: Any, action: Any, reward: Any, dt: Any = 1.0, *, arm_features: Any = None) -> Tensor:
        """Condition on the reward, then let `dt` pass for every arm. Return the reward's log probability beforehand.

        A NaN reward means "not observed": time passes, and its log probability is 0.
        """
        rounds = self.check_rounds(context, action, reward, dt, arm_features)
        if self.is_one_step(rounds):
            return self._run.infer(Filter.absorb, self, *rounds)
        with torch.no_grad(), full_precision(rounds.reward.device):
            log_prob, state = self._scan(self.state, rounds)
            self.store(state)
            return log_prob

    def forward(self, context: Any, action: Any, reward: Any, dt: Any = 1.0, *, arm_features: Any = None) -> Tensor:
        """Return what `update` would, differentiably, and leave the state as it is.

        A filter that has seen nothing is at its prior, and the gradient then reaches the prior's parameters too.
        """
        state = None if self.untouched() else self.state
        return self.scan(context, action, reward, dt, state, arm_features=arm_features)[0]

    def scan(
        self, context: Any, action: Any, reward: Any, dt: Any = 1.0, state: State = None, *, arm_features: Any = None
    ) -> tuple[Tensor, State]:
        """Return `(log_prob, state)` after these rounds, differentiably. With no `state`, start from the prior."""
        rounds = self.check_rounds(context, action, reward, dt, arm_features)
        with full_precision(rounds.reward.device):
            own = self.live_state
            if state is None:
                state = self._prior_state(len(own.loc))
            elif not isinstance(state, self.state_type) or [x.shape for x in state] != [x.shape for x in own]:
                raise ValueError("state must come from this filter's scan, or from one of the same shape")
            return self._scan(copy_state(state), rounds)

    @torch.no_grad()
    def advance(self, dt: Any = 1.0) -> None:
        """Let `dt` pass with no data."""
        with full_precision(self.arms.device):
            self.store(self._pass_time(self.live_state, self.inputs.dt(dt, self.batch_shape, self.dynamics)))

    @torch.no_grad()
    def reset(self) -> None:
        """Go back to the prior, and to round 1."""
        self.store(self._prior_state(len(self.live_state.loc)))

    @torch.no_grad()
    def add_arms(self, count: int = 1) -> None:
        """Append `count` arms that start from the prior, or from the shared weights. The others are untouched."""
        count = checks.check_count("count", count)
        self._refuse_per_arm_settings()
        if not self.arm_dim:
            self._map_arms(lambda old, new: torch.cat([old, new]), self._prior_state(count, self.live_state))
        self.arms = self.arms.new_empty(self.num_arms + count, 0)

    @torch.no_grad()
    def keep_arms(self, arms: Tensor) -> None:
        """Keep only `arms`, which are numbered from 0 again in that order."""
        self._refuse_per_arm_settings()
        kept = self.arms[arms]
        if not self.arm_dim:
            self._map_arms(lambda old: old[arms])
        self.arms = kept

    def compile(self) -> None:  # type: ignore[override]
        """Put `update`, `forward` and `scan` on the compiled path. Each new shape of one round compiles once."""
        self._run.enable()

    def untouched(self) -> bool:
        """Say whether nothing has been stored since the filter was built or reset."""
        return bool((self.live_state.clock == 1).all() and not self.live_state.seen.any())

    # What follows is for agents and simulators. It takes checked tensors, and can be traced.

    def check_rounds(self, *given: Any) -> Rounds:
        return self.inputs.rounds(given, self._modules["likelihood"], self._modules["dynamics"])  # type: ignore[arg-type]

    def is_one_step(self, rounds: Rounds) -> bool:
        """Say whether `rounds` is one round whose `dt` can be crossed in one step."""
        return rounds.reward.ndim == len(self.batch_shape) and not self._steps_through(rounds.dt)

    def believe(
        self, state: State, context: Tensor, arm_features: Tensor | None
    ) -> tuple[Posterior, Projection | None]:
        """Return the posterior, and a projection that `absorb` can reuse for the same state and context."""
        if arm_features is None:
            projection = self._project(state, context.movedim(-1, 0).contiguous())
            return self._posterior(state, projection), projection
        features = _pair(context.unsqueeze(-2), arm_features).movedim((-1, -2), (0, 1))
        marginal = self._posterior(state, self._project(state, features.reshape(self.features, -1, *self.batch_shape)))
        requests = context.shape[: context.ndim - 1 - len(self.batch_shape)]
        return SharedPosterior(marginal, features, lambda noise: self._draw(state, requests, noise)), None

    def absorb(self, *one_round: Any, projection: Projection | None = None) -> tuple[Tensor]:
        """Update the present state with the fields of one checked `Rounds`."""
        log_prob, state = self.step(self.live_state, self._own_features(Rounds(*one_round)), projection)
        self.store(state)
        return (log_prob,)

    def _own_features(self, rounds: Rounds) -> Rounds:
        """Rewrite rounds with shared weights as rounds of a single arm."""
        if rounds.arm_features is None:
            return rounds
        played = rounds.arm_features.take_along_dim(rounds.action[..., None, None], -2).squeeze(-2)
        return Rounds(_pair(rounds.context, played), torch.zeros_like(rounds.action), rounds.reward, rounds.dt, None)

    def step(self, state: State, one: Rounds, projection: Projection | None = None) -> tuple[Tensor, State]:
        """Filter one round with no arm features. With gradients off, `state` may be overwritten."""
        projection = projection or self._project(state, one.context.movedim(-1, 0).contiguous())
        observed = one.reward == one.reward
        # 1 is a reward that every likelihood allows, so nothing that is masked out can be NaN.
        log_prob, state = self._condition(
            state, projection, one.action, torch.where(observed, one.reward, 1.0), observed
        )
        return torch.where(observed, log_prob, 0.0), self._pass_time(state._replace(seen=state.seen | observed), one.dt)

    def _steps_through(self, dt: Number) -> bool:
        return isinstance(dt, Tensor) and self.dynamics.whole_rounds

    def _pass_time(self, state: State, dt: Number) -> State:
        if not (isinstance(dt, Tensor) and self._steps_through(dt)):
            return self._evolve(state, dt)._replace(clock=state.clock + dt)
        for done in range(int(dt.max())):
            state = self._choose(dt > done, self._pass_time(state, 1.0), state)
        return state

    def _scan(self, state: State, rounds: Rounds) -> tuple[Tensor, State]:
        """Filter checked rounds. With gradients off, `state` may be overwritten."""
        rounds = self._own_features(rounds)
        if rounds.reward.ndim == len(self.batch_shape):
            return self.step(state, rounds)
        return self._scan_many(state, rounds) if len(rounds.reward) else (rounds.reward.clone(), state)

    def _scan_many(self, state: State, rounds: Rounds) -> tuple[Tensor, State]:
        return scan_in_steps(self, self._run.enabled and not self._steps_through(rounds.dt), state, rounds)

    def _refuse_per_arm_settings(self) -> None:
        if not self.arm_dim and (self.prior.per_arm or self.dynamics.per_arm):
            raise ValueError("the arms can't change, because the prior or the dynamics has a setting for each arm")

    # Each kind of filter fills in or overrides the rest.

    def _values(self) -> int:
        """Count the numbers in one arm's state, for one replica."""
        return self.size * (self.size + 1)

    def _prior_state(self, arms: int, present: State = None) -> State:
        """Return the prior of `arms` arms. `present` is given when they are to join a filter in that state."""
        raise NotImplementedError

    def _snapshot(self) -> State:
        """Return a state that a posterior may keep."""
        return self.live_state

    def _moments(self, state: State) -> tuple[Tensor, Tensor]:
        return state.loc, state.cov

    def _project(self, state: State, context: Tensor) -> Projection:
        return gaussian.project(state.loc, state.cov, context, self.categories)

    def _posterior(self, state: State, projection: Projection) -> Posterior:
        raise NotImplementedError

    def _draw(self, state: State, requests: torch.Size, noise: Noise) -> Tensor:
        """Draw the weights less their mean, `[A, D, *requests, *batch]`."""
        raise NotImplementedError

    def _condition(
        self, state: State, projection: Projection, action: Tensor, reward: Tensor, observed: Tensor
    ) -> tuple[Tensor, State]:
        raise NotImplementedError

    def _evolve(self, state: State, dt: Number) -> State:
        loc, cov = self.dynamics.predict(state.loc, state.cov, dt, state.clock, self.prior)
        return state._replace(loc=loc, cov=cov)

    def _choose(self, replicas: Tensor, chosen: State, otherwise: State) -> State:
        """Take `chosen` for the `replicas [*batch]` that are true."""
        return self.state_type(*(torch.where(replicas, x, y) for x, y in zip(chosen, otherwise, strict=True)))


def _pair(context: Tensor, arm_features: Tensor) -> Tensor:
    """Return the outer product of the last axes, flattened."""
    return (context.unsqueeze(-1) * arm_features.unsqueeze(-2)).flatten(-2)
