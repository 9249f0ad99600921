"""A posterior over a filter's learnable settings, by Pyro. The filter integrates the weights out."""

import copy
import warnings
from collections.abc import Callable, Mapping
from typing import Any, Literal

import pyro
import torch
from pyro import distributions
from pyro.distributions.torch_distribution import TorchDistributionMixin
from pyro.infer import MCMC, NUTS, SVI, Trace_ELBO, autoguide
from pyro.optim import ClippedAdam
from torch import Tensor
from torch.distributions import Distribution
from torch.func import functional_call

from torchbandit import checks
from torchbandit.checks import TensorLike
from torchbandit.decisions import Decisions
from torchbandit.encoders import seeded
from torchbandit.filters import Filter
from torchbandit.functional.noise import derive_seed
from torchbandit.learning.fitting import Learnable, check_log, learnable_settings


def settings_model(
    filter: Filter,
    context: TensorLike,
    action: TensorLike,
    reward: TensorLike,
    dt: TensorLike = 1.0,
    *,
    arm_features: TensorLike | None = None,
    priors: Mapping[str, Distribution] | None = None,
) -> Callable[[], None]:
    """Return a Pyro model with a sample site for each learnable setting. `infer_settings` has the arguments."""
    settings, priors = learnable_settings(filter), priors or {}
    if unknown := [name for name in priors if name not in settings]:
        raise ValueError(f"priors names {unknown[0]!r}, but the learnable settings are {list(settings)}")
    sites = {name: _prior(name, setting, priors.get(name)) for name, setting in settings.items()}
    *log, arm_features = check_log(filter, Decisions(context, action, reward, dt=dt, arm_features=arm_features))
    fresh = copy.deepcopy(filter)
    fresh.reset()
    fresh.validate_args = False

    def model() -> None:
        drawn = {}
        for name, (key, parameter, positive) in settings.items():
            value = pyro.sample(name, sites[name]).to(parameter)
            drawn[key] = value.log() if positive else value
        pyro.factor("log", functional_call(fresh, drawn, tuple(log), {"arm_features": arm_features}).sum())

    return model


def _prior(name: str, setting: Learnable, given: Any) -> Any:
    start = setting.parameter.detach().clone()
    if given is None:
        given = distributions.LogNormal(start, 3.0) if setting.positive else distributions.Normal(start, 1.0)
    if not (isinstance(given, Distribution) and isinstance(given, TorchDistributionMixin)):
        raise TypeError(f"the prior of {name} must come from pyro.distributions, got {given!r}")
    support: Any = given.support
    if setting.positive and support.check(start.new_tensor(-1e-9)).any():
        raise ValueError(f"the prior of {name} must allow only positive values, got {given}")
    if not support.check(setting.value).all():
        raise ValueError(f"the prior of {name} must allow the filter's present value, from which inference starts")
    return given.expand(start.shape).to_event(start.ndim)


def infer_settings(
    filter: Filter,
    context: TensorLike,
    action: TensorLike,
    reward: TensorLike,
    dt: TensorLike = 1.0,
    *,
    arm_features: TensorLike | None = None,
    method: Literal["svi", "nuts"] = "svi",
    priors: Mapping[str, Distribution] | None = None,
    samples: int = 500,
    steps: int = 200,
    seed: int | None = None,
) -> dict[str, Tensor]:
    """Return posterior draws `[samples, *setting.shape]` of each learnable setting, named and scaled as `fit` does.

    The log is as for `fit`. The filter, Pyro's parameter store and torch's random state are left as they were.

    Args:
        method: "svi" fits a Gaussian to the settings, or to their logarithms if they are positive. "nuts" makes no
            such approximation, and takes several passes over the log for each draw.
        priors: Pyro distributions by name. By default, a positive setting is log-normal about its present value with
            a scale of 3, and any other is normal about it with a scale of 1.
        samples: How many draws to return.
        steps: The gradient steps of SVI, or the warm-up steps of NUTS.
        seed: Seeds the inference. `None` takes fresh entropy.
    """
    if method not in ("svi", "nuts"):
        raise ValueError(f"method must be 'svi' or 'nuts', got {method!r}")
    samples, steps = checks.check_count("samples", samples), checks.check_count("steps", steps)
    model = settings_model(filter, context, action, reward, dt, arm_features=arm_features, priors=priors)
    values = {name: setting.value for name, setting in learnable_settings(filter).items()}
    start = autoguide.init_to_value(values=values)
    with (
        seeded(derive_seed(seed, "inference"), filter.arms.device),
        pyro.get_param_store().scope(),
        pyro.validation_enabled(False),  # NUTS probes values that overflow, and then rejects them by itself.
        torch.enable_grad(),
    ):
        if method == "nuts":
            return _nuts(model, start, samples, steps)
        # A full covariance across independent replicas would be all noise.
        apart = filter.batch_shape.numel() > 1 and any(x.shape == filter.batch_shape for x in values.values())
        family = autoguide.AutoNormal if apart else autoguide.AutoMultivariateNormal
        guide = family(model, init_loc_fn=start, init_scale=0.3)
        optimiser = ClippedAdam({"lr": 0.2, "lrd": 0.025 ** (1 / steps), "betas": (0.8, 0.95), "clip_norm": torch.inf})
        inference = SVI(model, guide, optimiser, Trace_ELBO())
        for _ in range(steps):
            inference.step()
        with torch.no_grad():
            draws = [guide() for _ in range(samples)]
    stacked = {name: torch.stack([x[name] for x in draws]) for name in values}
    if not all(x.isfinite().all() for x in stacked.values()):
        raise FloatingPointError("SVI diverged: start from the settings that `fit` finds, or narrow the priors")
    return stacked


def _nuts(model: Callable[[], None], start: Callable[..., Any], samples: int, warmup: int) -> dict[str, Tensor]:
    chain = MCMC(NUTS(model, init_strategy=start, max_tree_depth=6), samples, warmup, disable_progbar=True)
    chain.run()
    if divergent := len(chain._diagnostics[0]["divergences"]):
        warnings.warn(f"{divergent} of {samples} NUTS draws diverged, so they may be biased: raise steps", stacklevel=3)
    return {name: x.detach() for name, x in chain.get_samples().items()}
