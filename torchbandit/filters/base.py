"""The protocol of a filter, and the calls that every filter gets from it."""

from abc import abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar, TypedDict

import torch
from torch import Tensor

from torchbandit import checks
from torchbandit.checks import TensorLike
from torchbandit.compiling import Runner, full_precision
from torchbandit.decisions import Decisions, Inputs
from torchbandit.dynamics import Dynamics, Static
from torchbandit.filters import scanning, smoothing, stepping
from torchbandit.filters.posterior import Posterior, shared_deviation
from torchbandit.filters.prior import Prior
from torchbandit.filters.stepping import Observation
from torchbandit.filters.storage import Belief, State, Storage, overwrite
from torchbandit.functional.linalg import symmetrise
from torchbandit.functional.noise import Noise
from torchbandit.likelihoods import Likelihood, Logistic
from torchbandit.modules import exclusive
from torchbandit.settings import Number, Values, check_settings


class FilterSettings(TypedDict, total=False):
    """The keyword arguments of `Filter`, for a subclass to pass on."""

    dynamics: Dynamics | None
    likelihood: Likelihood | None
    prior_mean: Values
    prior_variance: Values
    prior_covariance: Values | None
    learn_prior: bool
    arm_dim: int
    batch_shape: Sequence[int]
    device: torch.device | str | None
    dtype: torch.dtype | None
    validate_args: bool | None


class Filter(Storage):
    """A Bayesian filter over the weights of `num_arms` arms and `dim` features, for independent replicas.

    A subclass writes `init`, `predict`, `project` and `condition`: pure functions of a belief, which is a named tuple
    of tensors with the arms first and the replicas last. With gradients off, they may overwrite that belief.

    Users call the rest. One round is `context [*batch, d]`, `action [*batch]` and `reward [*batch]`, and one more axis
    in front means many. The state is always the belief for the coming round.

    Args:
        num_arms: The number of arms.
        dim: The number of features in a context.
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
    learns_noise: bool = False  # Whether it takes `Normal(None)`.
    validate_args: bool = True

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
        if self.likelihood.unknown_noise and not self.learns_noise:
            raise ValueError(f"{type(self).__name__} can't learn the noise of Normal(None): use AdaptiveFilter")
        if validate_args is not None:
            self.validate_args = validate_args
        dtype = dtype or self.default_dtype
        checks.check_placement(device, dtype)
        self.register_buffer("arms", torch.empty(num_arms, 0, dtype=dtype, device=device))

        self.categories = self.likelihood.num_categories
        self.features = self.dim * (self.arm_dim or 1)
        self.size = self.features * (self.categories or 1)
        self.dynamics.check(self.weight_sets, self.categories or 1, self.features)
        self.weights_shape = (self.categories, self.features) if self.categories else (self.features,)
        shapes = (self.weight_sets, *self.weights_shape), self.batch_shape
        self.prior = Prior(prior_mean, prior_variance, prior_covariance, *shapes, learn_prior)
        check_settings(self, self.batch_shape)
        self._run = Runner()

    # The protocol.

    @abstractmethod
    def init(self, num_arms: int) -> Belief:
        """Return the prior belief about this many arms."""

    @abstractmethod
    def predict(self, belief: Belief, dt: Number, clock: Tensor) -> Belief:
        """The predict step: move the belief from the time `clock [*batch]` to `clock + dt`."""

    @abstractmethod
    def project(self, belief: Belief, context: Tensor) -> Posterior:
        """Return the posterior over each arm's activation, at `context [*batch, d]` or `[R, *batch, d]`."""

    @abstractmethod
    def condition(self, belief: Belief, seen: Observation) -> tuple[Tensor, Belief]:
        """The update step: return the reward's log probability `[*batch]` beforehand, and the belief after it."""

    # Its optional parts.

    def moments(self, belief: Belief) -> tuple[Tensor, Tensor]:
        """Return the weights' mean `[A, D, *batch]` and covariance `[A, D, D, *batch]`."""
        raise NotImplementedError(f"{type(self).__name__} must define moments(belief) to give a mean or a covariance")

    def scan_log(self, state: State, log: Decisions, run: Runner) -> tuple[Tensor, Belief] | None:
        """Filter many rounds in a faster way than one at a time, or return `None`. `log.dt` is a tensor."""
        return None

    def retrodict(self, filtered: State, predicted: State, later: Belief | None) -> Belief:
        """A smoother's step back, from the state after a round's update and after its predict step.

        `later` is the next round's smoothed belief, or `None` at the end of the log.
        """
        raise NotImplementedError(f"{type(self).__name__} has no smoother: use a Gaussian filter, or define retrodict")

    def pair(self, context: Tensor, arm_features: Tensor) -> Tensor:
        """With `arm_dim`, return the features of a context and an arm together, along the last axis."""
        return (context.unsqueeze(-1) * arm_features.unsqueeze(-2)).flatten(-2)

    def draw(self, belief: Belief, features: Tensor, noise: Noise) -> Tensor:
        """With `arm_dim`, draw all arms' activations less their means, `[A, (C), ...]`, at `features [..., A, d]`."""
        return shared_deviation(self.moments(belief)[1], features, self.categories, noise)

    def new_arms(self, belief: Belief, count: int) -> Belief:
        """Return the belief about `count` arms that are to join those of `belief`."""
        return self.init(count)

    def where(self, replicas: Tensor, chosen: Belief, otherwise: Belief) -> Belief:
        """Take `chosen` for the `replicas [*batch]` that are true. Override it if the replicas don't come last."""
        return type(chosen)(*(torch.where(replicas, x, y) for x, y in zip(chosen, otherwise, strict=True)))

    # What a subclass may use.

    def zeros(self, *shape: int) -> Tensor:
        """Return `[*shape, *batch]`, of the filter's dtype and on its device."""
        return self.arms.new_zeros((*shape, *self.batch_shape))

    def check_room(self, values: int) -> None:
        """Refuse a belief of this many numbers for each arm of each replica, if it and a copy would not fit."""
        needed = 3 * values * self.weight_sets * self.batch_shape.numel() * self.arms.element_size()
        checks.check_memory("this filter", needed, self.arms.device)

    def prior_state(self) -> State:
        clock = torch.ones_like(self.zeros(), dtype=torch.float64)
        return State(self.init(self.weight_sets), clock, torch.zeros_like(clock, dtype=torch.bool))

    @property
    def num_arms(self) -> int:
        return self.arms.shape[0]

    @property
    def weight_sets(self) -> int:
        return 1 if self.arm_dim else self.num_arms

    @property
    def lock(self) -> AbstractContextManager[Any]:
        """Every call holds this, so threads may share a filter."""
        return self._run.lock

    @property
    def inputs(self) -> Inputs:
        """What this filter accepts."""
        arms, likelihood, dynamics = self.arms, self.likelihood, self.dynamics
        sizes = arms.shape[0], self.batch_shape, (self.dim,)
        rules = likelihood.supports, likelihood.support, type(dynamics).__name__ * dynamics.whole_rounds
        return Inputs(*sizes, arms.device, arms.dtype, True, self.arm_dim, self.validate_args, *rules)

    # What users call.

    @exclusive
    def update(
        self,
        context: TensorLike,
        action: TensorLike,
        reward: TensorLike,
        dt: TensorLike = 1.0,
        *,
        arm_features: TensorLike | None = None,
    ) -> Tensor:
        """Condition on the reward, then let `dt` pass for every arm. Return the reward's log probability beforehand.

        A NaN reward means "not observed": time passes, and its log probability is 0.
        """
        log = self.inputs.check(Decisions(context, action, reward, dt=dt, arm_features=arm_features))
        if stepping.is_one_step(self, log):
            return self._run.infer(stepping.update, self, *stepping.columns(log))
        return scanning.update(self, log, self._run)

    @exclusive
    def forward(
        self,
        context: TensorLike,
        action: TensorLike,
        reward: TensorLike,
        dt: TensorLike = 1.0,
        *,
        arm_features: TensorLike | None = None,
    ) -> Tensor:
        """Return what `update` would, differentiably, and leave the state as it is.

        A filter that has seen nothing is at its prior, and the gradient then reaches the prior's parameters too.
        """
        now = self.live_state
        untouched = ((now.clock == 1) & ~now.seen).all()
        pairs = zip(now.tensors(), self.prior_state().tensors(), strict=True)
        state = now.holding([torch.where(~untouched, own, prior) for own, prior in pairs])
        return self.scan(context, action, reward, dt, state, arm_features=arm_features)[0]

    @exclusive
    def scan(
        self,
        context: TensorLike,
        action: TensorLike,
        reward: TensorLike,
        dt: TensorLike = 1.0,
        state: State | None = None,
        *,
        arm_features: TensorLike | None = None,
    ) -> tuple[Tensor, State]:
        """Return `(log_prob, state)` after these rounds, differentiably. With no `state`, start from the prior."""
        log = self.inputs.check(Decisions(context, action, reward, dt=dt, arm_features=arm_features))
        with full_precision(log.rewards.device):
            state = self.prior_state() if state is None else self.check_state(state)
        return scanning.scan(self, state.copy(), log, self._run)

    def smooth(
        self,
        context: TensorLike,
        action: TensorLike,
        reward: TensorLike,
        dt: TensorLike = 1.0,
        *,
        arm_features: TensorLike | None = None,
    ) -> smoothing.Smoothed:
        """Return each round's weights given the whole log, starting from the prior. The state stays as it is."""
        log = self.inputs.check(Decisions(context, action, reward, dt=dt, arm_features=arm_features))
        with torch.no_grad():
            return smoothing.smooth(self, log)

    @exclusive
    def posterior(self, context: TensorLike, *, arm_features: TensorLike | None = None) -> Posterior:
        """Return the belief about each arm's expected reward, for one context or for several requests."""
        context, leading = self.inputs.context(context)
        arm_features = self.inputs.arm_features(arm_features, leading)
        with full_precision(context.device):
            posterior = stepping.project(self, self.live_state.belief, context, arm_features)
            if posterior.reads_belief:
                return stepping.project(self, self.state.belief, context, arm_features)
            return posterior

    @exclusive
    def advance(self, dt: TensorLike = 1.0) -> None:
        """Let `dt` pass with no data."""
        with torch.no_grad(), full_precision(self.arms.device):
            self.store(stepping.predict(self, self.live_state, self.inputs.dt(dt, self.batch_shape)))

    @property
    @exclusive
    def state(self) -> State:
        """A copy of the present state, to `scan` from or to `store` later."""
        return self.live_state.copy()

    @exclusive
    def store(self, state: State) -> None:
        """Make `state` the present state."""
        overwrite(self.live_state.tensors(), self.check_state(state).tensors())

    @torch.no_grad()
    def reset(self) -> None:
        """Go back to the prior, and to round 1."""
        self.store(self.prior_state())

    @property
    @exclusive
    def mean(self) -> Tensor:
        """`[*batch, A, d]`, or `[*batch, A, C, d]` for categorical rewards."""
        loc = self.moments(self.live_state.belief)[0].movedim((0, 1), (-2, -1))
        return loc.clone(memory_format=torch.contiguous_format).unflatten(-1, self.weights_shape)

    @property
    @exclusive
    def covariance(self) -> Tensor:
        """`[*batch, A, d, d]`, or `[*batch, A, C·d, C·d]` for categorical rewards."""
        cov = symmetrise(self.moments(self.live_state.belief)[1])  # A matrix product may round its two triangles apart.
        return cov.movedim((0, 1, 2), (-3, -2, -1)).contiguous()

    def compile(self) -> None:  # type: ignore[override]
        """Put `update`, `forward` and `scan` on the compiled path. If that fails, they warn and run eagerly."""
        self._run.enable()

    @property
    def compiled(self) -> bool:
        return self._run.enabled

    @staticmethod
    def set_default_validate_args(value: bool) -> None:
        """Turn the checks on input values on or off, for every filter and agent that has no setting of its own."""
        Filter.validate_args = value

    def extra_repr(self) -> str:
        shared = f", arm_dim={self.arm_dim}" * bool(self.arm_dim)
        placed = f"batch_shape={tuple(self.batch_shape)}, dtype={self.arms.dtype}"
        return f"num_arms={self.num_arms}, dim={self.dim}{shared}, {placed}"
