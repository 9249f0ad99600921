"""What the baselines share: checking their inputs, choosing from their scores, and forgetting."""

import math
from collections.abc import Sequence
from typing import TypedDict

import torch
from torch import Tensor

from torchbandit import checks
from torchbandit.base_agent import BaseAgent
from torchbandit.baselines.replay import Rows
from torchbandit.checks import TensorLike
from torchbandit.compiling import full_precision
from torchbandit.decisions import Decisions, Inputs
from torchbandit.functional import ranking
from torchbandit.functional.noise import Noise, derive_seed
from torchbandit.modules import Snapshotting
from torchbandit.settings import Configurable, Values, check_settings


class BaselineSettings(TypedDict, total=False):
    """The keyword arguments of `Baseline`, for a subclass to pass on."""

    context_shape: Sequence[int] | None
    arm_dim: int
    window: int | None
    discount: Values
    batch_shape: Sequence[int]
    device: torch.device | str | None
    seed: int | None


class Baseline(BaseAgent, Configurable, Snapshotting):
    """An agent that scores the arms by a regression on past rewards. Its `state_dict()` is all that is needed to go on.

    Inside, the replicas come first. The regression has an output for each arm, and a request is one row of inputs.
    With `arm_dim` it has one output, and a request is a row for each arm. Either way a request gives `A` values.

    Args:
        num_arms: The number of arms.
        dim: The number of features in a context.
        context_shape: The shape of one context, if it isn't `(dim,)`.
        arm_dim: If not 0, the arms share one model, and every call takes `arm_features [*batch, A, arm_dim]`.
        window: Only this many of the latest updates count.
        discount: Each unit of time multiplies the weight of every earlier reward by this.
        batch_shape: The shape of the independent replicas.
        device: Where the state lives.
        seed: Seeds the decisions, and any network and its training. `None` takes fresh entropy.
    """

    key: Tensor
    like: Tensor

    def __init__(
        self,
        num_arms: int,
        dim: int | None = None,
        *,
        context_shape: Sequence[int] | None = None,
        arm_dim: int = 0,
        window: int | None = None,
        discount: Values = 1.0,
        batch_shape: Sequence[int] = (),
        device: torch.device | str | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(num_arms, batch_shape)
        if context_shape is None:
            context_shape = (checks.check_count("dim", dim),)
        self.context_shape = tuple(checks.check_count("context_shape", size) for size in context_shape)
        self.dim, self.arm_dim = math.prod(self.context_shape), checks.check_count("arm_dim", arm_dim, minimum=0)
        if dim not in (None, self.dim):
            raise ValueError(f"dim is {dim}, but context_shape {self.context_shape} holds {self.dim} values")
        self.num_outputs = 1 if arm_dim else self.num_arms
        self.window = None if window is None else checks.check_count("window", window)
        self.register_setting("discount", discount, above=0, at_most=1)
        checks.check_placement(device, torch.float32)
        self.register_buffer("key", torch.tensor(derive_seed(seed, "agent"), device=device))
        self.register_buffer("like", torch.empty(0, dtype=torch.float32, device=device), persistent=False)

    # What a subclass writes.

    def encode(self, context: Tensor, arm_features: Tensor | None) -> Tensor:
        """Return the regression's input, for a context `[..., dim]` and an arm `[..., arm_dim]` that broadcast."""
        raise NotImplementedError

    def scores(self, inputs: Tensor, noise: Noise) -> Tensor:
        """Return `[*batch, N, A]` for `N` requests. The available arm with the highest score is played."""
        raise NotImplementedError

    def chances(self, inputs: Tensor, mask: Tensor, noise: Noise) -> Tensor:
        """Return the chance `[*batch, N, A]` that each arm is played. This default is for scores that use no noise."""
        return ranking.even_split(ranking.leaders(self.scores(inputs, noise), mask), torch.float64)

    def learn(self, row: Rows) -> None:
        """Take in one round."""
        raise NotImplementedError

    def fade(self, factor: Tensor) -> None:
        """Multiply the weight of every reward so far by `factor [*batch]`."""
        raise NotImplementedError

    # What a subclass may use.

    def place(self) -> None:
        """End a constructor: check the settings' shapes, and move everything to the device."""
        check_settings(self, self.batch_shape)
        self.to(self.key.device)

    def by_arm(self, values: Tensor) -> Tensor:
        """Turn `[*batch, rows, outputs]` into `[*batch, N, A]`."""
        return values.flatten(-2).unflatten(-1, (-1, self.num_arms))

    # What users call.

    @property
    def inputs(self) -> Inputs:
        like = self.like
        return Inputs(self.num_arms, self.batch_shape, self.context_shape, like.device, like.dtype, True, self.arm_dim)

    @torch.no_grad()
    def select(  # type: ignore[override]
        self, context: TensorLike, mask: TensorLike | None = None, *, arm_features: TensorLike | None = None
    ) -> Tensor:
        """Choose an arm `[...]` for a context, or for each of several requests, among those that `mask` marks."""
        inputs, mask, many = self._check_requests(context, mask, arm_features)
        noise = Noise(self.key, self.like.dtype)
        with full_precision(self.key.device):
            action = ranking.best(self.scores(inputs, noise), mask, noise)
        self.key.add_(1)
        return action.movedim(-1, 0) if many else action.squeeze(-1)

    @torch.no_grad()
    def probabilities(  # type: ignore[override]
        self, context: TensorLike, mask: TensorLike | None = None, *, arm_features: TensorLike | None = None
    ) -> Tensor:
        """Return the chance `[..., A]`, in float64, that `select` would now choose each arm. Nothing changes."""
        inputs, mask, many = self._check_requests(context, mask, arm_features)
        with full_precision(self.key.device):
            chances = self.chances(inputs, mask, Noise(self.key, self.like.dtype))
        return chances.movedim(-2, 0) if many else chances.squeeze(-2)

    @torch.no_grad()
    def update(  # type: ignore[override]
        self,
        context: TensorLike,
        action: TensorLike,
        reward: TensorLike,
        dt: TensorLike = 1.0,
        *,
        arm_features: TensorLike | None = None,
    ) -> None:
        """Learn from one round or from many, and let `dt` pass after each. A NaN reward means "not observed"."""
        log = self.inputs.check(Decisions(context, action, reward, dt=dt, arm_features=arm_features))
        many = log.rewards.ndim > len(self.batch_shape)
        with full_precision(self.key.device):
            for one in map(log.take, range(len(log.rewards))) if many else [log]:
                played = None if one.arm_features is None else one.played_features()
                output = torch.zeros_like(one.actions) if self.arm_dim else one.actions
                inputs = self.encode(one.contexts.reshape(*self.batch_shape, self.dim), played)
                self.learn(Rows(inputs, output, one.rewards.nan_to_num(), (~one.rewards.isnan()).to(self.like)))
                self._pass(one.dt)

    @torch.no_grad()
    def advance(self, dt: TensorLike = 1.0) -> None:
        with full_precision(self.key.device):
            self._pass(self.inputs.dt(dt, self.batch_shape))

    def _pass(self, dt: float | Tensor) -> None:
        if ((factor := self.discount**dt) < 1).any():
            self.fade(factor.expand(self.batch_shape))

    def _check_requests(
        self, context: TensorLike, mask: TensorLike | None, arm_features: TensorLike | None
    ) -> tuple[Tensor, Tensor, bool]:
        """Return inputs `[*batch, rows, ...]`, a mask `[*batch, N, A]`, and whether an axis of requests was given."""
        context, leading = self.inputs.context(context)
        arm_features, mask = self.inputs.arm_features(arm_features, leading), self.inputs.mask(mask, leading)
        shape, axis = (math.prod(leading), *self.batch_shape), len(self.batch_shape)
        if mask is None:
            mask = self.key.new_ones((*shape, self.num_arms), dtype=torch.bool)
        else:
            checks.check_values("the number of arms that mask leaves", mask.sum(-1), mask.any(-1), "at least 1")
        inputs = self.encode(context.reshape(*shape, 1, self.dim), arm_features)
        mask = mask.expand(*shape, self.num_arms)
        return inputs.movedim(0, axis).flatten(axis, axis + 1), mask.movedim(0, axis), bool(leading)

    def extra_repr(self) -> str:
        sizes = f"num_arms={self.num_arms}, context_shape={self.context_shape}, arm_dim={self.arm_dim}"
        return f"{sizes}, batch_shape={tuple(self.batch_shape)}, window={self.window}, {super().extra_repr()}"
