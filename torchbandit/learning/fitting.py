"""Fit a filter's drift, discount, noise and prior to a log, by maximum likelihood."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchbandit import checks
from torchbandit.checks import TensorLike
from torchbandit.decisions import Decisions
from torchbandit.filters import Filter, stepping
from torchbandit.settings import Configurable


class Fit(NamedTuple):
    settings: dict[str, Tensor]  # In natural units, by names such as "dynamics.variance".
    log_likelihood: Tensor  # [*batch], summed over the log
    steps: int
    converged: bool


class Learnable(NamedTuple):
    """One of a filter's parameters. A `positive` setting is held as its logarithm."""

    key: str
    parameter: nn.Parameter
    positive: bool

    @property
    def value(self) -> Tensor:
        return self.parameter.detach().exp() if self.positive else self.parameter.detach().clone()


def learnable_settings(filter: Filter) -> dict[str, Learnable]:
    """Return what can be learned, by the name of the attribute that gives its value. There must be something."""
    checks.check_instance("filter", filter, Filter)
    found = {}
    for key, parameter in filter.named_parameters():
        path, _, name = key.rpartition(".")
        owner, setting = filter.get_submodule(path), name.removeprefix("log_")
        positive = name != setting and isinstance(owner, Configurable) and setting in owner.setting_names
        if parameter.requires_grad:
            found[key.removesuffix(name) + setting if positive else key] = Learnable(key, parameter, positive)
    if not found:
        raise ValueError(
            "the filter has nothing to learn: give its dynamics or likelihood learnable=True, or it learn_prior=True"
        )
    return found


def check_log(filter: Filter, given: Decisions) -> tuple[Any, ...]:
    """Check the arguments of `Filter.scan`, which must be many rounds with some reward, and cut their graphs."""
    rounds = filter.inputs.check(given)
    if rounds.rewards.ndim == len(filter.batch_shape) or rounds.rewards.isnan().all():
        raise ValueError("the log must have an axis of rounds in front, and at least one observed reward")
    return stepping.columns(rounds.map(Tensor.detach))


def fit(
    filter: Filter,
    context: TensorLike,
    action: TensorLike,
    reward: TensorLike,
    dt: TensorLike = 1.0,
    *,
    arm_features: TensorLike | None = None,
    max_steps: int = 200,
    tolerance: float = 1e-3,
) -> Fit:
    """Move the learnable settings to where the log is most likely, and leave the filter just after that log.

    The log is `[T, *batch, ...]` as for `Filter.scan`, and starts from the prior. A setting that is one number is
    fitted to all replicas together, and one of `batch_shape` to each replica alone.

    Args:
        max_steps: The most passes over the log.
        tolerance: Stop once no further step would change the log likelihood by this much.
    """
    settings, max_steps = learnable_settings(filter), checks.check_count("max_steps", max_steps)
    *log, arm_features = check_log(filter, Decisions(context, action, reward, dt=dt, arm_features=arm_features))
    parameters = [x.parameter for x in settings.values()]
    start = [x.detach().clone() for x in parameters]
    try:
        steps, converged = _climb(
            lambda: filter.scan(*log, arm_features=arm_features)[0].sum(), parameters, max_steps, tolerance
        )
    except BaseException:
        for parameter, value in zip(parameters, start, strict=True):
            parameter.detach().copy_(value)
        raise
    finally:
        filter.zero_grad()
    if not converged:
        warnings.warn(f"the fit had not converged after {max_steps} steps: raise max_steps", stacklevel=2)
    filter.reset()
    log_likelihood = filter.update(*log, arm_features=arm_features).sum(0)
    return Fit({name: x.value for name, x in settings.items()}, log_likelihood, steps, converged)


@torch.enable_grad()
def _climb(
    objective: Callable[[], Tensor], parameters: list[nn.Parameter], max_steps: int, tolerance: float
) -> tuple[int, bool]:
    # Rprop reads only the gradient's signs. So it crosses the plateau on which a far too small variance lies, and
    # replicas with their own settings move independently, which a shared line search would not allow.
    optimiser = torch.optim.Rprop(parameters, lr=0.1, etas=(0.5, 1.3), step_sizes=(1e-6, 1.0), maximize=True)
    before = None
    for step in range(1, max_steps + 1):
        value = objective()
        if not value.requires_grad:
            raise ValueError("the log likelihood does not depend on any learnable setting")
        gradients = torch.autograd.grad(value, parameters, materialize_grads=True)
        slopes = torch.cat([x.flatten() for x in gradients]).abs()
        if not (value.isfinite() and slopes.isfinite().all()):
            raise FloatingPointError(f"the log likelihood overflowed in step {step}: start from other settings")
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient
        optimiser.step()
        sizes = torch.cat([optimiser.state[x]["step_size"].flatten() for x in parameters])
        # A small gain proves nothing while a long stride is still finding steeper ground.
        if before is not None and ((slopes * sizes < tolerance) & ((slopes <= before) | (sizes < 0.05))).all():
            return step, True
        before = slopes
    return max_steps, False
