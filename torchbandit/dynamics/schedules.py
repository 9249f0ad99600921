"""Settings that change with the round, and what they imply for forgetting (Xu et al., section 4)."""

import math

import torch
from torch import Tensor

from torchbandit.checks import check_count
from torchbandit.dynamics.base import Dynamics
from torchbandit.functional.linalg import spread_over
from torchbandit.settings import Configurable, Values

_TERMS_AT_ONCE = 1 << 16


class Schedule(Configurable):
    """A value `qₜ ≥ 0` for each round `t = 1, 2, …`. Subclasses write `forward(t)`, which broadcasts over replicas."""

    def forward(self, t: Tensor) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} must define forward(t)")

    def cumulative_discount(self, rounds: int, start: int = 1) -> Tensor:
        """Return `λ_{start:rounds} = ∏ 1 / (1 + qₜ)` over `start < t ≤ rounds`: the weight left on round `start`."""
        check_count("rounds", rounds, minimum=check_count("start", start))
        device = next((x.device for x in (*self.parameters(), *self.buffers())), None)
        total = torch.zeros_like(self(torch.ones((), dtype=torch.float64, device=device)))
        for first in range(start + 1, rounds + 1, _TERMS_AT_ONCE):
            t = torch.arange(first, min(first + _TERMS_AT_ONCE, rounds + 1), dtype=torch.float64, device=device)
            total = total + self(spread_over(t, total.ndim)).log1p().sum(0)
        return torch.exp(-total)


class PowerSchedule(Schedule):
    """`qₜ = eta · t^-p`."""

    def __init__(self, eta: Values, p: Values, *, learnable: bool = False) -> None:
        super().__init__()
        self.register_setting("eta", eta, above=0, learnable=learnable)
        self.register_setting("p", p)

    def forward(self, t: Tensor) -> Tensor:
        return self.eta * t**-self.p

    def limit(self) -> Tensor:
        """Return the limit of `cumulative_discount`, which is 0 unless `p > 1`."""
        p, first_left = torch.where(self.p > 1, self.p, 2.0), _TERMS_AT_ONCE + 1.0
        # What is left of Σ log(1 + q) is Σ q - q²/2 + q³/3 - …, and each power sums to a Hurwitz zeta value.
        rest = sum(-((-self.eta) ** k) / k * torch.special.zeta(k * p, first_left) for k in range(1, 5))
        return torch.where(self.p > 1, self.cumulative_discount(_TERMS_AT_ONCE) * torch.exp(-torch.as_tensor(rest)), 0)

    def decay_class(self) -> str:
        """Name how `cumulative_discount` falls (Proposition 1). "bounded" means that its limit is above 0."""
        p = float(self.p)
        if p <= 0:
            return "exponential" if p == 0 else "super-exponential"
        return "sub-exponential" if p < 1 else "power-law" if p == 1 else "bounded"


class ExponentialSchedule(Schedule):
    """`qₜ = eta · gamma^t`."""

    def __init__(self, eta: Values, gamma: Values, *, learnable: bool = False) -> None:
        super().__init__()
        self.register_setting("eta", eta, above=0, learnable=learnable)
        self.register_setting("gamma", gamma, above=0, learnable=learnable)

    def forward(self, t: Tensor) -> Tensor:
        return self.eta * self.gamma**t

    def limit(self) -> Tensor:
        """Return the limit of `cumulative_discount`, which is 0 unless `gamma < 1`."""
        fades = self.gamma < 1
        gamma = torch.where(fades, self.gamma, 0.5)
        # Multiply out until q is small. What is left of Σ log(1 + q) is a few geometric series.
        rounds = max(1, math.ceil(min((torch.log(1e-3 / self.eta) / gamma.log()).max().item(), 1e7)))
        q = (self.eta * gamma ** (rounds + 1)).clamp(max=1e-3)
        rest = sum(-((-q) ** k) / (k * (1 - gamma**k)) for k in range(1, 6))
        return torch.where(fades, self.cumulative_discount(rounds) * torch.exp(-torch.as_tensor(rest)), 0)

    def decay_class(self) -> str:
        """Name how `cumulative_discount` falls, in the words of `PowerSchedule.decay_class`."""
        gamma = float(self.gamma)
        return "bounded" if gamma < 1 else "exponential" if gamma == 1 else "super-exponential"


class Scheduled(Dynamics):
    """Dynamics with one setting, which may be a schedule. A schedule has values for whole rounds only."""

    def __init__(self, name: str, value: Values | Schedule, learnable: bool) -> None:
        super().__init__()
        self.scheduled_name, self.whole_rounds = name, isinstance(value, Schedule)
        if not isinstance(value, Schedule):
            self.register_setting(name, value, at_least=0, learnable=learnable)
        elif learnable and not list(value.parameters()):
            raise ValueError(f"to learn a scheduled {name}, pass learnable=True to the schedule")
        else:
            self.add_module(name, value)

    def value_after(self, clock: Tensor) -> Tensor:
        """Return the setting for the step out of round `clock`."""
        value = getattr(self, self.scheduled_name)
        return value(clock + 1) if self.whole_rounds else value
