"""How to act on a posterior."""

from typing import Any

import torch
from torch import Tensor

from torchbandit.dynamics import Schedule
from torchbandit.filters import Posterior
from torchbandit.filters.posterior import GaussianPosterior
from torchbandit.functional import ranking
from torchbandit.functional.noise import Noise
from torchbandit.settings import Configurable, Values


class Policy(Configurable):
    """Subclasses write `score`. The agent plays the available arm with the highest score, and breaks ties at random."""

    deterministic = False  # If true, `score` ignores its noise, and its probabilities need no sampling.

    def score(self, posterior: Posterior, counts: Tensor, round: Tensor, noise: Noise) -> Tensor:
        """Return `[..., A]`. `counts [*batch, A]` are the plays so far, and `round` counts from 1."""
        raise NotImplementedError(f"{type(self).__name__} must define score(posterior, counts, round, noise)")

    def probabilities(
        self, posterior: Posterior, counts: Tensor, round: Tensor, mask: Tensor, noise: Noise
    ) -> Tensor | None:
        """Return each arm's chance of being chosen, `[..., A]`, or `None` if it can only be found by sampling."""
        if not self.deterministic:
            return None
        return ranking.even_split(ranking.leaders(self.score(posterior, counts, round, noise), mask), torch.float64)


class ThompsonSampling(Policy):
    """Thompson sampling: play the arm that is best under one draw from the posterior.

    A `floor`, `warmup` or `epsilon` that is 0 when the policy is built or loaded stays off: replace the policy instead.

    Args:
        scale: Multiplies the drawn activation's deviation from its mean. Below 1 explores less.
        optimistic: Never score an arm below its estimate (May et al., 2012).
        floor: Raises that lower limit by this many of the activation's standard deviations, and implies `optimistic`.
        warmup: An arm starts with a scale of 1 and no floor, and is halfway to those above after this many plays.
        epsilon: The share of decisions that are uniform, so that no propensity is below `epsilon / arms`.
    """

    def __init__(
        self,
        scale: Values = 1.0,
        optimistic: bool = False,
        *,
        floor: Values = 0.0,
        warmup: Values = 0.0,
        epsilon: Values = 0.0,
    ) -> None:
        super().__init__()
        self.register_setting("scale", scale, at_least=0)
        self.register_setting("floor", floor, at_least=0)
        self.register_setting("warmup", warmup, at_least=0)
        self.register_setting("epsilon", epsilon, at_least=0, at_most=1)
        self.optimistic = bool(optimistic or self.floor.any())
        self._note_parts_in_use()

    def score(self, posterior: Posterior, counts: Tensor, round: Tensor, noise: Noise) -> Tensor:
        posterior, (scale, floor) = posterior.ordinal, self._for_each_arm(posterior, counts)
        score = posterior.sample(noise=noise, scale=scale)
        score = torch.maximum(score, posterior.upper(floor)) if self.optimistic else score
        return ranking.sometimes_level(score, self.epsilon, noise) if self._explores else score

    def probabilities(
        self, posterior: Posterior, counts: Tensor, round: Tensor, mask: Tensor, noise: Noise
    ) -> Tensor | None:
        if not isinstance(posterior, GaussianPosterior) or type(self).score is not ThompsonSampling.score:
            return None
        scale, floor = self._for_each_arm(posterior, counts)
        mean, deviation = posterior.centre.movedim(0, -1), (scale * posterior.variance.sqrt()).movedim(0, -1)
        least = posterior.ordinal.upper(floor) if self.optimistic else None
        chances = ranking.gaussian_chances(mean, deviation, mask, least)
        return ranking.with_uniform(chances, self.epsilon, mask) if self._explores else chances

    def _for_each_arm(self, posterior: Posterior, counts: Tensor) -> tuple[Tensor, Tensor]:
        """Return the scale and the floor, to broadcast against `posterior.centre`."""
        if not self._warms_up:
            return self.scale, self.floor
        dtype, plays = posterior.centre.dtype, counts.movedim(-1, 0)
        plays, warmup = plays[:, *[None] * (posterior.centre.ndim - plays.ndim)].to(dtype), self.warmup.to(dtype)
        young = warmup / (warmup + plays).clamp(min=1e-30)
        scale, floor = self.scale.to(dtype), self.floor.to(dtype)
        return scale + young * (1 - scale), floor - young * floor

    def _note_parts_in_use(self) -> None:
        """A part that is off then costs nothing, and takes no random number."""
        self._warms_up, self._explores = bool(self.warmup.any()), bool(self.epsilon.any())

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        if prefix + "scale" in state_dict:  # Format 1 had neither.
            for name in "warmup", "epsilon":
                state_dict.setdefault(prefix + name, torch.zeros_like(getattr(self, name)))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        self._note_parts_in_use()


class BayesUCB(Policy):
    """Play the arm with the highest posterior quantile.

    Args:
        quantile: A constant level. The default, 0.84, is one standard deviation above the mean.
        tail: Instead, a schedule `αₜ` for the level `max(½, 1 - αₜ)`. The papers use `PowerSchedule(1, 1)`.
    """

    deterministic = True

    def __init__(self, quantile: Values | None = None, *, tail: Schedule | None = None) -> None:
        super().__init__()
        if tail is not None and (quantile is not None or not isinstance(tail, Schedule)):
            raise ValueError("tail must be a schedule such as PowerSchedule(1, 1), given instead of quantile")
        self.tail = tail
        if tail is None:
            self.register_setting("quantile", 0.84 if quantile is None else quantile, above=0, below=1)

    def score(self, posterior: Posterior, counts: Tensor, round: Tensor, noise: Noise) -> Tensor:
        level = self.quantile if self.tail is None else 1 - self.tail(round.double()).clamp(1e-15, 0.5)
        return posterior.ordinal.quantile(level)


class MomentUCB(Policy):
    """Play the arm whose expected reward has the highest mean plus this many standard `deviations`.

    Unlike a quantile, that notices a small chance of a much better reward.
    """

    deterministic = True

    def __init__(self, deviations: Values = 1.25) -> None:
        super().__init__()
        self.register_setting("deviations", deviations, at_least=0)

    def score(self, posterior: Posterior, counts: Tensor, round: Tensor, noise: Noise) -> Tensor:
        return posterior.mean + self.deviations.unsqueeze(-1) * posterior.stddev


class UCB1(Policy):
    """The posterior mean plus `√(2 log t / plays)` (Auer et al., 2002). It plays every arm once first."""

    deterministic = True

    def score(self, posterior: Posterior, counts: Tensor, round: Tensor, noise: Noise) -> Tensor:
        mean = posterior.mean
        return torch.where(counts > 0, mean + (2 * round.to(mean.dtype).log() / counts).sqrt(), torch.inf)


class EpsilonGreedy(Policy):
    """Play a uniformly random arm with probability `epsilon`, and otherwise the one with the best posterior mean."""

    def __init__(self, epsilon: Values = 0.1) -> None:
        super().__init__()
        self.register_setting("epsilon", epsilon, at_least=0, at_most=1)

    def score(self, posterior: Posterior, counts: Tensor, round: Tensor, noise: Noise) -> Tensor:
        return ranking.sometimes_level(posterior.mean, self.epsilon, noise)

    def probabilities(
        self, posterior: Posterior, counts: Tensor, round: Tensor, mask: Tensor, noise: Noise
    ) -> Tensor | None:
        if type(self).score is not EpsilonGreedy.score:
            return None
        greedy = ranking.even_split(ranking.leaders(posterior.mean, mask), torch.float64)
        return ranking.with_uniform(greedy, self.epsilon, mask)


class Uniform(Policy):
    """Play every available arm with the same probability."""

    deterministic = True

    def score(self, posterior: Posterior, counts: Tensor, round: Tensor, noise: Noise) -> Tensor:
        return torch.zeros_like(posterior.ordinal.estimate)


def default_policy() -> Policy:
    """Return the policy of an agent that is given none. docs/choosing.md has the evidence for it.

    The floor makes most rounds those of an upper confidence bound, which wastes little under drift. The warm-up spreads
    a batch over the arms that are still unknown. `epsilon` keeps the log fit for off-policy evaluation.
    """
    return ThompsonSampling(scale=0.58, floor=0.9, warmup=2.0, epsilon=0.003)
