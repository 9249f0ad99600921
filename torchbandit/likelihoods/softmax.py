"""Categorical rewards."""

import torch
from torch import Tensor

from torchbandit.checks import check_count
from torchbandit.functional import categorical
from torchbandit.functional.linalg import matvec, one_hot, spread_over
from torchbandit.functional.noise import Noise
from torchbandit.likelihoods.base import Likelihood
from torchbandit.settings import Values, as_setting


class Softmax(Likelihood):
    """One of `num_categories`, each with its own weights. The reward is its index, and `values` are the payoffs.

    Activations and `m` carry the categories on their first axis, and `v` on its first two.
    """

    num_categories: int

    def __init__(self, num_categories: int, values: Values | None = None) -> None:
        super().__init__()
        self.num_categories = check_count("num_categories", num_categories, minimum=2)
        self.support = f"a category's index, 0 to {num_categories - 1}"
        payoffs = as_setting("values", list(range(num_categories)) if values is None else values)
        if payoffs.shape != (num_categories,):
            raise ValueError(f"values must hold {num_categories} payoffs, got shape {tuple(payoffs.shape)}")
        self.register_buffer("values", payoffs)
        self.register_buffer("points", categorical.standard_points(num_categories), persistent=False)

    def log_prob(self, activation: Tensor, reward: Tensor) -> Tensor:
        chosen = one_hot(reward[(None,) * (activation.ndim - 1 - reward.ndim)], self.num_categories)
        return torch.where(chosen, activation, 0).sum(0) - activation.logsumexp(0)

    def mean(self, activation: Tensor) -> Tensor:
        return (spread_over(self.values.to(activation.dtype), activation.ndim - 1) * activation.softmax(0)).sum(0)

    def mean_slope(self, activation: Tensor) -> Tensor:
        """Return the slope of `mean` in each category's activation."""
        values = spread_over(self.values.to(activation.dtype), activation.ndim - 1)
        return activation.softmax(0) * (values - self.mean(activation))

    def sample(self, activation: Tensor, noise: Noise) -> Tensor:
        return (activation - (-noise.uniform(activation.shape).log()).log()).argmax(0).to(activation.dtype)

    def supports(self, reward: Tensor) -> Tensor:
        return (reward >= 0) & (reward < self.num_categories) & (reward == reward.floor())

    def payoff(self, reward: Tensor) -> Tensor:
        values = spread_over(self.values.to(reward.dtype), reward.ndim)
        return torch.where(reward.isnan(), reward, (values * one_hot(reward, self.num_categories)).sum(0))

    def explicit_update(self, m: Tensor, v: Tensor, reward: Tensor) -> tuple[Tensor, Tensor]:
        m, v, chosen = self._differences(m, v, reward)
        return _for_each_category(categorical.derivatives(m, chosen)[0], categorical.shrink_at(m, v, chosen))

    def laplace_update(self, m: Tensor, v: Tensor, reward: Tensor) -> tuple[Tensor, Tensor]:
        m, v, chosen = self._differences(m, v, reward)
        step = categorical.mode_step(m, v, chosen)
        return _for_each_category(step, categorical.shrink_at(m + matvec(v, step), v, chosen))

    def _integrate(self, m: Tensor, v: Tensor, reward: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        m, v, chosen = self._differences(m, v, reward)
        log_evidence, step, shrink = categorical.tilted_moments(
            m, v, chosen, categorical.mode_step(m, v, chosen), self.points.to(m.dtype)
        )
        return log_evidence[0], *_for_each_category(step, shrink)

    def _differences(self, m: Tensor, v: Tensor, reward: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the arguments that `categorical` takes."""
        chosen, rows = one_hot(reward, self.num_categories).to(m.dtype), v[:-1] - v[-1]
        m, v = m[:-1] - m[-1], rows[:, :-1] - rows[:, -1:]
        return m.unsqueeze(0), v.unsqueeze(0), chosen.unsqueeze(0)


def _for_each_category(step: Tensor, shrink: Tensor) -> tuple[Tensor, Tensor]:
    """Turn the gains of the differences into those of the activations themselves."""

    def with_last(x: Tensor) -> Tensor:
        return torch.cat([x, -x.sum(0, keepdim=True)])

    return with_last(step[0]), with_last(with_last(shrink[0]).transpose(0, 1)).transpose(0, 1)
