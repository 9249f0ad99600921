"""A filter, a policy and an optional encoder, with the counts and random state that go with them."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchbandit import checks
from torchbandit.compiling import Runner, full_precision
from torchbandit.filters import Filter, Posterior
from torchbandit.filters.inputs import Rounds
from torchbandit.filters.stateful import Snapshotting
from torchbandit.functional import ranking
from torchbandit.functional.gaussian import Projection
from torchbandit.functional.linalg import one_hot
from torchbandit.functional.noise import Noise, derive_seed
from torchbandit.policies import Policy, default_policy
from torchbandit.settings import check_settings

_SCORES_AT_ONCE = 1 << 20
_PROBABILITY_DRAWS = 1 << 21  # Keeps the noise of `probabilities` apart from that of the next decision.


class Agent(Snapshotting):
    """Chooses arms and learns from their rewards. Its `state_dict()` is all that is needed to go on.

    Args:
        filter: The belief about the arms.
        policy: How to act on it. By default, `ThompsonSampling(scale=0.6, floor=0.8)`.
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
        super().__init__()
        checks.check_instance("filter", filter, Filter)
        policy = default_policy() if policy is None else policy
        checks.check_instance("policy", policy, Policy)
        check_settings(policy, filter.batch_shape)
        if encoder is None and context_shape is not None and tuple(context_shape) != (filter.dim,):
            raise ValueError(f"context_shape {tuple(context_shape)} needs an encoder: the filter takes ({filter.dim},)")
        device = filter.arms.device
        self.filter, self.policy = filter, policy.to(device)
        self.encoder = None if encoder is None else encoder.to(device)
        self.context_shape = None if context_shape is None else tuple(context_shape)
        self.register_buffer(
            "plays", torch.zeros(filter.num_arms, *filter.batch_shape, dtype=torch.int64, device=device)
        )
        self.register_buffer("available", torch.ones(filter.num_arms, dtype=torch.bool, device=device))
        self.register_buffer("round", torch.tensor(1, device=device))
        self.register_buffer("key", torch.tensor(derive_seed(seed, "agent"), device=device))
        self._run = Runner()

    @property
    def counts(self) -> Tensor:
        """`[*batch, A]`: how many updates each arm has had."""
        return self.plays.movedim(0, -1).clone(memory_format=torch.contiguous_format)

    def encode(self, context: Any) -> Tensor:
        """Return the filter's features for a context, or for several. Gradients flow if they are on."""
        if self.encoder is None:
            return context
        belief, weight = self.filter, next((x for x in self.encoder.parameters() if x.is_floating_point()), None)
        context = checks.as_tensor("context", context, belief.arms.device)
        if context.is_floating_point() and weight is not None:
            context = context.to(weight.dtype)
        shape = context.shape[-1:] if self.context_shape is None else self.context_shape
        leading = (*checks.leading_axis("context", context, (*belief.batch_shape, *shape)), *belief.batch_shape)
        features = self.encoder(context.reshape(math.prod(leading), *shape))
        if not isinstance(features, Tensor):
            raise TypeError(f"the encoder must return one tensor, got {type(features).__name__}: wrap it in a module")
        checks.check_shape("the encoder's output", features, (math.prod(leading), belief.dim))
        return features.reshape(*leading, belief.dim).to(belief.arms.dtype)

    def select(self, context: Any, mask: Any = None, *, top_k: int | None = None, arm_features: Any = None) -> Tensor:
        """Choose an arm `[...]` for a context, or for each of several requests.

        `mask [..., A]` or `[A]` is `True` for the arms on offer. With `top_k`, return that many different arms
        `[..., top_k]`, best first.
        """
        plain = mask is None and top_k is None and arm_features is None
        if plain and (action := self._run.shortcut(Agent._select, context)) is not None:
            return action
        request = self._check_request(context, mask, arm_features, top_k)
        return self._run.infer(Agent._select, self, *request, top_k, accepts=self._accepts(plain, request[0]))

    def update(self, context: Any, action: Any, reward: Any, dt: Any = 1.0, *, arm_features: Any = None) -> Tensor:
        """Learn from one round or from many, as `Filter.update` does. A late reward takes `dt=0`."""
        plain = type(dt) in (int, float) and dt == 1 and arm_features is None
        if plain and (log_prob := self._run.shortcut(Agent._update, context, action, reward)) is not None:
            return log_prob
        belief = self.filter
        rounds = belief.check_rounds(self._checked_features(context), action, reward, dt, arm_features)
        if belief.is_one_step(rounds):
            return self._run.infer(Agent._update, self, *rounds, accepts=self._accepts(plain, rounds.context))
        log_prob = belief.update(*rounds[:4], arm_features=rounds.arm_features)
        actions = rounds.action.reshape(-1, *belief.batch_shape)
        self.plays.scatter_add_(0, actions, torch.ones_like(actions))
        self.round.add_(len(actions))
        return log_prob

    def advance(self, dt: Any = 1.0) -> None:
        """Let `dt` pass with no data."""
        self.filter.advance(dt)

    @torch.no_grad()
    def probabilities(
        self, context: Any, mask: Any = None, *, arm_features: Any = None, samples: int = 1 << 18
    ) -> Tensor:
        """Return the chance `[..., A]`, in float64, that `select` would now choose each arm. Nothing changes.

        It is exact, or within 0.001 by quadrature, for every built-in policy but one case: Thompson sampling with
        particles, categorical rewards or shared weights. That case, like a random policy of your own, counts
        `samples` decisions. The standard error is then at most `0.5 / √samples`, and no available arm gets 0.
        """
        samples = checks.check_count("samples", samples)
        context, mask, arm_features = self._check_request(context, mask, arm_features, None)
        parts = [(context, mask, arm_features)]
        if context.ndim > len(self.filter.batch_shape) + 1 and len(context):
            size = max(1, _SCORES_AT_ONCE // (128 * self.plays.numel()))  # Quadrature holds many values for each arm.
            columns = [x.split(size) if x is not None else [None] * len(context) for x in parts[0]]
            parts = list(zip(*columns, strict=False))
        with full_precision(context.device):
            return torch.cat([self._probabilities(*part, samples) for part in parts])

    def add_arms(self, count: int = 1) -> Tensor:
        """Add arms to a live agent, and return their numbers. What is known of the others is untouched."""
        first = self.filter.num_arms
        self.filter.add_arms(count)
        self.plays = torch.cat([self.plays, self.plays.new_zeros(count, *self.filter.batch_shape)])
        self.available = torch.cat([self.available, self.available.new_ones(count)])
        return torch.arange(first, first + count, device=self.plays.device)

    def remove_arms(self, arms: Any) -> None:
        """Never choose `arms` again. Every arm keeps its number, and late rewards for removed arms are accepted."""
        arms = checks.as_tensor("arms", arms, self.plays.device).reshape(-1)
        if arms.is_floating_point() or arms.dtype == torch.bool:
            raise TypeError(f"arms must hold integers, got {arms.dtype}")
        checks.check_range("arms", arms, 0, len(self.available) - 1, f"from 0 to {len(self.available) - 1}")
        remaining = self.available.index_fill(0, arms.long(), False)
        if not remaining.any():
            raise ValueError("arms names every remaining arm, but one must stay")
        self.available.copy_(remaining)

    def compact(self) -> Tensor:
        """Free the memory of removed arms. This renumbers the rest: returns the old number of each new one."""
        kept = self.available.nonzero().squeeze(1)
        self.filter.keep_arms(kept)
        self.plays, self.available = self.plays[kept], self.available[kept]
        return kept

    def compile(self) -> None:  # type: ignore[override]
        """Put `select`, `update` and the filter's own calls on the compiled path. Each new shape compiles once."""
        self._run.enable()
        self.filter._run.enabled = self._run.enabled

    # What follows takes checked tensors and can be traced. Simulators build their round from it.

    def features(self, context: Tensor) -> Tensor:
        """Encode for acting: with no gradient, no dropout and no change to the encoder's statistics."""
        if self.encoder is None:
            return context
        training = [part for part in self.encoder.modules() if part.training]
        try:
            self.encoder.eval()
            with torch.no_grad():
                return self.encode(context)
        finally:
            for part in training:
                part.training = True

    def decide(
        self, features: Tensor, mask: Tensor | None, arm_features: Tensor | None, top_k: int | None = None
    ) -> tuple[Tensor, Posterior, Projection | None]:
        """Return the action, and what `Filter.believe` gave. This uses up one key."""
        belief, key = self.filter, self.key
        posterior, projection = belief.believe(belief.live_state, features, arm_features)
        noise, mask = Noise(key, features.dtype), self.available if mask is None else mask
        scores = self.policy.score(posterior, self.plays.movedim(0, -1), self.round, noise)
        checks.check_shape("the policy's score", scores, (*features.shape[:-1], mask.shape[-1]))
        action = ranking.best(scores, mask, noise) if top_k is None else ranking.best_few(scores, mask, top_k, noise)
        key.add_(1)
        return action, posterior, projection

    def count(self, action: Tensor) -> None:
        """Record one round's plays."""
        plays = self.plays
        plays.add_(one_hot(action, plays.shape[0]))
        self.round.add_(1)

    def _select(self, *request: Any) -> tuple[Tensor]:
        return (self.decide(*request)[0],)

    def _update(self, *one_round: Any) -> tuple[Tensor]:
        log_prob = self.filter.absorb(*one_round)
        self.count(Rounds(*one_round).action)
        return log_prob

    def _probabilities(
        self, features: Tensor, mask: Tensor | None, arm_features: Tensor | None, samples: int
    ) -> Tensor:
        posterior = self.filter.believe(self.filter.live_state, features, arm_features)[0]
        mask = (self.available if mask is None else mask).expand(*features.shape[:-1], -1)
        seen = posterior, self.plays.movedim(0, -1), self.round
        noise = Noise(self.key, features.dtype, draws=_PROBABILITY_DRAWS)
        exact = self.policy.probabilities(*seen, mask, noise)
        if exact is not None:
            return exact
        wins, at_once = mask / (2.0 * mask.sum(-1, keepdim=True).double()), max(1, _SCORES_AT_ONCE // mask.numel())
        for done in range(0, samples, at_once):
            scores = noise.repeat(min(at_once, samples - done), lambda each: self.policy.score(*seen, each))
            wins += ranking.even_split(ranking.leaders(scores, mask), torch.float64).sum(0)
        return wins / (samples + 0.5)

    def _accepts(self, plain: bool, features: Tensor) -> Callable[..., bool] | None:
        """Return the test for the runner's shortcut, which serves one request of an agent with no replicas."""
        if not (plain and features.ndim == 1 and self._run.enabled and self.encoder is None):
            return None
        return partial(self.filter.inputs.accepts, self.filter.likelihood.supports)

    def _checked_features(self, context: Any) -> Any:
        if self.encoder is None:
            return context
        context = checks.as_tensor("context", context, self.plays.device)
        if self.filter.validate_args and context.is_floating_point():
            checks.check_finite("context", context)
        return self.features(context)

    def _check_request(
        self, context: Any, mask: Any, arm_features: Any, top_k: int | None
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        inputs = self.filter.inputs
        if inputs.num_arms != self.available.shape[0]:
            raise ValueError("the filter's arm count changed behind the agent: use the agent's add_arms and compact")
        features, leading = inputs.context(self._checked_features(context))
        if mask is not None:
            mask, shape = checks.as_tensor("mask", mask, inputs.device), (*features.shape[:-1], inputs.num_arms)
            if mask.dtype != torch.bool:
                raise TypeError(f"mask must be boolean, with True for an available arm, got {mask.dtype}")
            if mask.shape not in (shape[-1:], shape[len(leading) :]):
                checks.check_shape("mask", mask, shape)
            mask = (mask & self.available).expand(shape)
        needed = 1 if top_k is None else checks.check_count("top_k", top_k)
        if needed > inputs.num_arms:
            raise ValueError(f"top_k must be at most the number of arms, {inputs.num_arms}, got {top_k}")
        if inputs.validate and (mask is not None or needed > 1):
            offered = (self.available if mask is None else mask).sum(-1)
            checks.check_values("the number of arms that mask leaves", offered, offered >= needed, f"at least {needed}")
        return features, mask, inputs.arm_features(arm_features, leading)
