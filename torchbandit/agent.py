"""The agent that is made of a filter, a policy and an optional encoder."""

import copy
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from torchbandit import checks
from torchbandit.base_agent import BaseAgent, arm_options
from torchbandit.checks import TensorLike
from torchbandit.compiling import Runner, full_precision
from torchbandit.decisions import Decisions, Inputs
from torchbandit.filters import Filter, Posterior, arms, scanning, stepping
from torchbandit.functional import ranking
from torchbandit.functional.linalg import one_hot
from torchbandit.functional.noise import Noise, derive_seed
from torchbandit.modules import Snapshotting, evaluation_mode, exclusive, overrides
from torchbandit.policies import Policy, default_policy
from torchbandit.settings import check_settings

_PROBABILITY_DRAWS = 1 << 21  # Keeps the noise of `probabilities` apart from that of the next decision.
_MOST_OWN_SELECTS = 1000


class Agent(BaseAgent, Snapshotting):
    """Chooses arms and learns from their rewards. Its `state_dict()` is all that is needed to go on.

    Threads may share it: they take turns.

    Args:
        filter: The belief about the arms.
        policy: How to act on it. By default, `default_policy()`.
        encoder: Maps contexts `[N, *context_shape]` to the filter's features `[N, d]`. The agent calls it in
            evaluation mode, and never trains it by itself.
        context_shape: The shape of one context, if it isn't the filter's `(d,)`.
        seed: Seeds the agent's decisions. `None` takes fresh entropy.
    """

    arm_buffers = ("plays", "available")
    plays: Tensor
    available: Tensor
    round: Tensor
    key: Tensor

    def __init__(
        self,
        filter: Filter,
        policy: Policy | None = None,
        encoder: nn.Module | None = None,
        context_shape: Sequence[int] | None = None,
        seed: int | None = None,
    ) -> None:
        checks.check_instance("filter", filter, Filter)
        super().__init__(filter.num_arms, filter.batch_shape)
        policy = default_policy() if policy is None else policy
        checks.check_instance("policy", policy, Policy)
        check_settings(policy, filter.batch_shape)
        if encoder is None and context_shape is not None and tuple(context_shape) != (filter.dim,):
            raise ValueError(f"context_shape {tuple(context_shape)} needs an encoder: the filter takes ({filter.dim},)")
        device = filter.arms.device
        self.filter, self.policy = filter, policy.to(device)
        self.encoder = None if encoder is None else encoder.to(device)
        self.context_shape = None if context_shape is None else tuple(context_shape)
        self.register_buffer("plays", filter.zeros(filter.num_arms).long())
        self.register_buffer("available", torch.ones(filter.num_arms, dtype=torch.bool, device=device))
        self.register_buffer("round", torch.tensor(1, device=device))
        self.register_buffer("key", torch.tensor(derive_seed(seed, "agent"), device=device))
        self._run = Runner()

    @property
    def num_arms(self) -> int:  # type: ignore[override]
        return self.filter.num_arms

    @property
    def counts(self) -> Tensor:
        """`[*batch, A]`: how many updates each arm has had."""
        return self.plays.movedim(0, -1).clone(memory_format=torch.contiguous_format)

    @property
    def lock(self) -> AbstractContextManager[Any]:
        return self._modules["filter"].lock  # type: ignore[union-attr, return-value]

    @property
    def is_plain(self) -> bool:
        """Whether no subclass has a `select` or `update` of its own, so that `decide` and `learn` stand for them."""
        return not (overrides(self, Agent, "select", "update") or overrides(self.filter, Filter, "posterior", "update"))

    @property
    def inputs(self) -> Inputs:
        inputs = self.filter.inputs
        if not self._encodes:
            return inputs
        return inputs._replace(context_shape=self.context_shape, casts_context=False, arm_dim=None)

    def encode(self, context: Any) -> Tensor:
        """Return the filter's features for a context, or for several. Gradients flow if they are on."""
        if self.encoder is None:
            return context
        context, leading = self.inputs._replace(validate=False).context(context)
        weight = next((x for x in self.encoder.parameters() if x.is_floating_point()), None)
        if context.is_floating_point() and weight is not None:
            context = context.to(weight.dtype)
        leading = (*leading, *self.batch_shape)
        features = self.encoder(context.reshape(math.prod(leading), *context.shape[len(leading) :]))
        if not isinstance(features, Tensor):
            raise TypeError(f"the encoder must return one tensor, got {type(features).__name__}: wrap it in a module")
        checks.check_shape("the encoder's output", features, (math.prod(leading), features.shape[-1]))
        return features.reshape(*leading, features.shape[-1]).to(self.filter.arms.dtype)

    def filter_inputs(self, context: Tensor, arm_features: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Return the filter's context and arm features. A subclass whose encoder sees each arm overrides this."""
        return self.encode(context), arm_features

    @exclusive
    def select(  # type: ignore[override]
        self,
        context: TensorLike,
        mask: TensorLike | None = None,
        *,
        top_k: int | None = None,
        arm_features: TensorLike | None = None,
    ) -> Tensor:
        """Choose an arm `[...]` for a context, or for each of several requests.

        `mask [..., A]` or `[A]` is `True` for the arms on offer. With `top_k`, return that many different arms
        `[..., top_k]`, best first.
        """
        plain = mask is None and top_k is None and arm_features is None
        if plain and (action := self._run.shortcut(Agent._select, context)) is not None:
            return action
        request = self._check_request(context, mask, arm_features, top_k)
        run = Runner() if overrides(self.filter, Filter, "posterior") else self._run
        return run.infer(Agent._select, self, *request, top_k, accepts=self._accepts(plain, request[0]))

    @exclusive
    def update(  # type: ignore[override]
        self,
        context: TensorLike,
        action: TensorLike,
        reward: TensorLike,
        dt: TensorLike = 1.0,
        *,
        arm_features: TensorLike | None = None,
    ) -> Tensor:
        """Learn from one round or from many, as `Filter.update` does. A late reward takes `dt=0`."""
        plain = isinstance(dt, int | float) and dt == 1 and arm_features is None
        if plain and (log_prob := self._run.shortcut(Agent.learn, context, action, reward)) is not None:
            return log_prob
        belief, (context, arm_features) = self.filter, self._encoded(context, arm_features)
        log = belief.inputs.check(Decisions(context, action, reward, dt=dt, arm_features=arm_features))
        own_update = overrides(belief, Filter, "update")
        if stepping.is_one_step(belief, log) and not own_update:
            accepts = self._accepts(plain, log.contexts)
            return self._run.infer(Agent.learn, self, *stepping.columns(log), accepts=accepts)
        if own_update or not self._run.enabled:
            log_prob = belief.update(log.contexts, log.actions, log.rewards, log.dt, arm_features=log.arm_features)
        else:  # This runner knows whether the agent is in service.
            log_prob = scanning.update(belief, log, self._run)
        actions = log.actions.reshape(-1, *self.batch_shape)
        self.plays.scatter_add_(0, actions, torch.ones_like(actions))
        self.round.add_(len(actions))
        return log_prob

    def advance(self, dt: TensorLike = 1.0) -> None:
        self.filter.advance(dt)

    @exclusive
    @torch.no_grad()
    def probabilities(  # type: ignore[override]
        self,
        context: TensorLike,
        mask: TensorLike | None = None,
        *,
        arm_features: TensorLike | None = None,
        samples: int = 1 << 18,
    ) -> Tensor:
        """Return the chance `[..., A]`, in float64, that `select` would now choose each arm. Nothing changes.

        It is exact, or within 0.001 by quadrature, for every built-in policy but one case: Thompson sampling with
        particles, categorical rewards or shared weights. That case, like a random policy of your own, counts
        `samples` decisions. The standard error is then at most `0.5 / √samples`, and no available arm gets 0.
        A subclass with its own `select`, but not its own `probabilities`, is asked to choose up to 1,000 times.
        """
        samples = checks.check_count("samples", samples)
        if self.only_selects:
            twin, options = copy.deepcopy(self), arm_options(arm_features)
            choices = [twin.select(context, mask, **options) for _ in range(min(samples, _MOST_OWN_SELECTS))]
            return one_hot(torch.stack(choices), self.num_arms).double().mean(1).movedim(0, -1)
        context, mask, arm_features = self._check_request(context, mask, arm_features, None)
        parts = [(context, mask, arm_features)]
        if context.ndim > len(self.batch_shape) + 1 and len(context):
            # Quadrature holds many values for each arm.
            size = max(1, ranking.SCORES_AT_ONCE // (128 * self.plays.numel()))
            columns = [x.split(size) if x is not None else [None] * len(context) for x in parts[0]]
            parts = list(zip(*columns, strict=False))
        with full_precision(context.device):
            return torch.cat([self.chances(self.posterior_at(x, each), offer, samples) for x, offer, each in parts])

    @property
    def only_selects(self) -> bool:
        """Whether a subclass has its own `select`, about which the inherited `probabilities` know nothing."""
        return overrides(self, Agent, "select") and not overrides(self, Agent, "probabilities")

    @exclusive
    def add_arms(self, count: int = 1) -> Tensor:
        """Add arms to a live agent, and return their numbers. What is known of the others is untouched."""
        arms.add_arms(self.filter, count)
        self.plays = torch.cat([self.plays, self.plays.new_zeros(count, *self.batch_shape)])
        self.available = torch.cat([self.available, self.available.new_ones(count)])
        return torch.arange(self.num_arms - count, self.num_arms, device=self.plays.device)

    @exclusive
    def remove_arms(self, arms: TensorLike) -> None:
        """Never choose `arms` again. Every arm keeps its number, and late rewards for removed arms are accepted."""
        arms = checks.as_tensor("arms", arms, self.plays.device).reshape(-1)
        if arms.is_floating_point() or arms.dtype == torch.bool:
            raise TypeError(f"arms must hold integers, got {arms.dtype}")
        checks.check_range("arms", arms, 0, self.num_arms - 1, f"from 0 to {self.num_arms - 1}")
        remaining = self.available.index_fill(0, arms.long(), False)
        if not remaining.any():
            raise ValueError("arms names every remaining arm, but one must stay")
        self.available.copy_(remaining)

    @exclusive
    def compact(self) -> Tensor:
        """Free the memory of removed arms. This renumbers the rest: returns the old number of each new one."""
        kept = self.available.nonzero().squeeze(1)
        arms.keep_arms(self.filter, kept)
        self.plays, self.available = self.plays[kept], self.available[kept]
        return kept

    def compile(self) -> None:  # type: ignore[override]
        """Put `select`, `update` and the filter on the compiled path. If that fails, they warn and run eagerly.

        The next `select` and the next `update` wait for their graphs. Later calls of another shape never wait.
        """
        self._run.enable()
        if self._run.enabled:
            self.filter.compile()

    state_dict = exclusive(nn.Module.state_dict)  # type: ignore[assignment]
    load_state_dict = exclusive(nn.Module.load_state_dict)  # type: ignore[assignment]

    # What follows takes checked tensors and can be traced. Simulators and services build their round from it.

    def features(self, context: Tensor) -> Tensor:
        """Encode for acting: with no gradient, no dropout and no change to the encoder's statistics."""
        with evaluation_mode(self.encoder):
            return self.encode(context)

    def acting_inputs(self, context: Tensor, arm_features: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Return `filter_inputs` for acting, in the filter's dtype."""
        with evaluation_mode(self.encoder):
            context, arm_features = self.filter_inputs(context, arm_features)
        dtype = self.filter.arms.dtype
        return context.to(dtype), None if arm_features is None else arm_features.to(dtype)

    def posterior_at(self, features: Tensor, arm_features: Tensor | None) -> Posterior:
        """Return the posterior, which serves until the next update."""
        if overrides(self.filter, Filter, "posterior"):
            return self.filter.posterior(features, arm_features=arm_features)
        return stepping.project(self.filter, self.filter.live_state.belief, features, arm_features)

    def decide(self, posterior: Posterior, mask: Tensor | None, top_k: int | None = None) -> Tensor:
        """Return the policy's choice. This uses up one key."""
        noise, mask = Noise(self.key, posterior.centre.dtype), self.available if mask is None else mask
        scores = self.policy.score(posterior, self.plays.movedim(0, -1), self.round, noise)
        checks.check_shape("the policy's score", scores, posterior.shape)
        action = ranking.best(scores, mask, noise) if top_k is None else ranking.best_few(scores, mask, top_k, noise)
        self.key.add_(1)
        return action

    def chances(self, posterior: Posterior, mask: Tensor | None, samples: int) -> Tensor:
        """Return the probabilities of `decide`."""
        mask = (self.available if mask is None else mask).expand(posterior.shape)
        seen = posterior, self.plays.movedim(0, -1), self.round
        noise = Noise(self.key, posterior.centre.dtype, draws=_PROBABILITY_DRAWS)
        exact = self.policy.probabilities(*seen, mask, noise)
        if exact is not None:
            return exact
        return ranking.sampled_chances(lambda each: self.policy.score(*seen, each), mask, samples, noise)

    def learn(self, context: Tensor, action: Tensor, *rest: Any) -> tuple[Tensor]:
        """Update the filter on one round, with the arguments of `stepping.update`, and count its plays."""
        log_prob = stepping.update(self.filter, context, action, *rest)
        self.count(action)
        return log_prob

    def count(self, action: Tensor) -> None:
        plays = self.plays
        plays.add_(one_hot(action, plays.shape[0]))
        self.round.add_(1)

    def _select(self, context: Tensor, mask: Tensor | None, arm_features: Tensor | None, top_k: int | None) -> Any:
        return (self.decide(self.posterior_at(context, arm_features), mask, top_k),)

    @property
    def _encodes(self) -> bool:
        return self.encoder is not None or overrides(self, Agent, "encode", "filter_inputs")

    def _accepts(self, plain: bool, features: Tensor) -> Callable[..., bool] | None:
        """Return the test for the runner's shortcut, if this call may open it."""
        if not plain or self._encodes:
            return None
        return self.filter.inputs.accepts if features.ndim == 1 else self.filter.inputs.accepts_arrays

    def _encoded(self, context: TensorLike, arm_features: TensorLike | None) -> tuple[Any, Any]:
        if not self._encodes:
            return context, arm_features
        context, leading = self.inputs.context(context)
        features, arm_features = self.acting_inputs(context, self.inputs.arm_features(arm_features, leading))
        checks.check_shape("the encoder's output", features, (*features.shape[:-1], self.filter.dim))
        return features, arm_features

    def _check_request(
        self, context: TensorLike, mask: TensorLike | None, arm_features: TensorLike | None, top_k: int | None
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        inputs, (context, arm_features) = self.filter.inputs, self._encoded(context, arm_features)
        if inputs.num_arms != self.available.shape[0]:
            raise ValueError("the filter's arm count changed behind the agent: use the agent's add_arms and compact")
        features, leading = inputs.context(context)
        mask = None if mask is None else inputs.mask(mask, leading) & self.available  # type: ignore[operator]
        needed = 1 if top_k is None else checks.check_count("top_k", top_k)
        if needed > inputs.num_arms:
            raise ValueError(f"top_k must be at most the number of arms, {inputs.num_arms}, got {top_k}")
        if inputs.validate and (mask is not None or needed > 1):
            offered = (self.available if mask is None else mask).sum(-1)
            checks.check_values("the number of arms that mask leaves", offered, offered >= needed, f"at least {needed}")
        return features, mask, inputs.arm_features(arm_features, leading)
