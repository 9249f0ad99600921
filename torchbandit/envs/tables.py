"""Labelled rows played as a bandit."""

from typing import Unpack

import torch
from torch import Tensor

from torchbandit import checks
from torchbandit.envs.base import Environment, EnvironmentSettings, Round
from torchbandit.functional.linalg import one_hot
from torchbandit.functional.noise import Noise


class TableBandit(Environment):
    """Each row is a round. The arms are the classes, and the right class pays 1. Every replica sees the same rows.

    The other arguments are those of `Environment`. The rows are not part of the `state_dict()`.

    Args:
        contexts: `[N, *context_shape]`, in the order of play.
        labels: `[N]`, each row's class.
        num_arms: The number of classes, if more than the labels show.
    """

    contexts: Tensor
    labels: Tensor

    def __init__(
        self, contexts: Tensor, labels: Tensor, num_arms: int | None = None, **settings: Unpack[EnvironmentSettings]
    ) -> None:
        contexts, labels = checks.as_tensor("contexts", contexts, None), checks.as_tensor("labels", labels, None)
        if contexts.ndim < 2 or not len(contexts):
            raise ValueError(f"contexts must have shape [rows, ...] with at least one row, got {tuple(contexts.shape)}")
        if labels.is_floating_point():
            raise TypeError(f"labels must hold integers, got {labels.dtype}")
        labels = labels.long()
        checks.check_shape("labels", labels, (len(contexts),))
        super().__init__(max(int(labels.max()), 0) + 1 if num_arms is None else num_arms, **settings)
        checks.check_range("labels", labels, 0, self.num_arms - 1, f"from 0 to {self.num_arms - 1}")
        checks.check_finite("contexts", contexts)
        self.register_buffer("contexts", contexts.to(self.like.device), persistent=False)
        self.register_buffer("labels", labels.to(self.like.device), persistent=False)

    @property
    def rounds_left(self) -> int:
        return len(self.labels) - int(self.round)

    def draw(self, noise: Noise) -> Round:
        row = self.round.view(1)
        context = self.contexts.index_select(0, row)[0]
        label = self.labels.index_select(0, row)[0]
        right = one_hot(label, self.num_arms).to(noise.dtype).expand(*self.batch_shape, -1)
        return Round(context.expand(*self.batch_shape, *context.shape), right, right)


class MushroomBandit(TableBandit):
    """Arm 0 passes and pays 0. Arm 1 eats: it pays +5 or, if the mushroom is poisonous, +5 or -35 at even odds.

    `labels` is 1 for a poisonous mushroom and 0 for an edible one.
    """

    def __init__(self, contexts: Tensor, labels: Tensor, **settings: Unpack[EnvironmentSettings]) -> None:
        super().__init__(contexts, labels, num_arms=2, **settings)

    def draw(self, noise: Noise) -> Round:
        drawn = super().draw(noise)
        poisonous, eats = drawn.means[..., 1:], torch.arange(2, device=self.like.device)
        sick = poisonous * (noise.uniform(poisonous.shape) < 0.5)
        return Round(drawn.context, eats * (5 - 20 * poisonous), eats * (5 - 40 * sick))
