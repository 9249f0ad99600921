"""An optimiser, its scheduler and gradient clipping, for replicas that are to stay independent."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from torchbandit import checks
from torchbandit.compiling import full_precision
from torchbandit.learning.trainer import EncoderTrainer

Hook = Callable[[list[nn.Parameter]], None]
OptimizerLike = Optimizer | Callable[[list[dict[str, Any]]], Optimizer]
SchedulerLike = LRScheduler | Callable[[Optimizer], LRScheduler]


def check_norm(most: float | None) -> float | None:
    if most is not None and not most > 0:
        raise ValueError(f"max_gradient_norm must be positive, got {most}")
    return most


def adamw(learning_rate: float, weight_decay: float, momentum: float) -> OptimizerLike:
    if not 0 < learning_rate < torch.inf:
        raise ValueError(f"learning_rate must be positive and finite, got {learning_rate}")
    if not 0 <= weight_decay * learning_rate < 1:
        raise ValueError(f"weight_decay must be at least 0 and below 1 / learning_rate, got {weight_decay}")
    return lambda groups: torch.optim.AdamW(groups, learning_rate, (momentum, 0.99), weight_decay=weight_decay)


class Optimising(nn.Module):
    """Holds an optimiser and its scheduler, so that `state_dict()` has them. `OnlineLearner` has the arguments."""

    def __init__(
        self,
        trainer: EncoderTrainer,
        optimizer: OptimizerLike,
        scheduler: SchedulerLike | None,
    ) -> None:
        super().__init__()
        self.optimizer = optimizer if isinstance(optimizer, Optimizer) else optimizer(trainer.groups())
        checks.check_instance("optimizer", self.optimizer, Optimizer)
        if not (scheduler is None or isinstance(scheduler, LRScheduler)):
            scheduler = scheduler(self.optimizer)
        self.scheduler = scheduler
        if self.scheduler is not None and getattr(self.scheduler, "optimizer", None) is not self.optimizer:
            raise ValueError("scheduler must be a learning-rate scheduler of this optimizer")
        held = [x for group in self.optimizer.param_groups for x in group["params"]]
        if not set(held) <= set(trainer.agent.parameters()):
            raise ValueError("optimizer holds parameters that are not the agent's")
        self.trained, own = [x for x in held if x.requires_grad], trainer.own_parameters()
        self.own, self.shared = [x for x in self.trained if x in own], [x for x in self.trained if x not in own]
        self.batch_shape = trainer.agent.batch_shape

    def follow_parameters(self) -> None:
        """Move the optimiser's state to the parameters' device and dtype, which `.to()` may have changed."""
        self.optimizer.load_state_dict(self.optimizer.state_dict())

    @torch.no_grad()
    def clip(self, most: float | None) -> Tensor:
        """Clip each replica's own gradients, and the shared ones. Return the norm `[*batch]` that they had."""
        replicas, total = self.batch_shape.numel(), self.trained[0].new_zeros(())
        for parameters, rows in (self.own, replicas), (self.shared, 1):
            # One overflow must not ruin the weights for good.
            gradients = [x.grad.nan_to_num_(0.0, 0.0, 0.0) for x in parameters if x.grad is not None]
            square = sum((x.reshape(rows, -1).double().square().sum(1) for x in gradients), total.new_zeros(rows))
            if most is not None:
                factor = (most / square.sqrt()).clamp(max=1).unsqueeze(1)
                for x in gradients:
                    x.copy_((x.reshape(rows, -1) * factor).view(x.shape))
            total = total + square
        return total.sqrt().expand(replicas).reshape(self.batch_shape)

    def step(self, loss: Callable[[], Tensor], average_gradients: Hook | None, most: float | None) -> Tensor:
        """Take one step down `loss() [*batch]`. Return its value and its gradient's norm, `[2, *batch]`."""
        torch.clear_autocast_cache()  # It may hold copies of the weights that were cast with gradients off.
        with torch.enable_grad():
            value = loss()
            with full_precision(value.device):
                gradients = torch.autograd.grad(value.sum(), self.trained, materialize_grads=True)
        for parameter, gradient in zip(self.trained, gradients, strict=True):
            parameter.grad = gradient.nan_to_num(0.0, 0.0, 0.0)
        if average_gradients is not None:
            average_gradients(self.trained)
        norm = self.clip(most)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.schedule(value.detach())
        torch.clear_autocast_cache()  # Its copies are now out of date.
        return torch.stack([value.detach().double(), norm.double()])

    def schedule(self, loss: Tensor) -> None:
        if isinstance(self.scheduler, ReduceLROnPlateau):
            self.scheduler.step(float(loss.mean()))
        elif self.scheduler is not None:
            self.scheduler.step()

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        saved = copy.deepcopy(self.optimizer.state_dict())
        for index, state in saved["state"].items():
            destination.update({f"{prefix}{index}.{name}": value for name, value in state.items()})
        if self.scheduler is not None:
            schedule = copy.deepcopy(self.scheduler.state_dict())
            destination[f"{prefix}schedule"] = {"scheduler": schedule, "groups": saved["param_groups"]}

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        saved = copy.deepcopy({key.removeprefix(prefix): x for key, x in state_dict.items() if key.startswith(prefix)})
        groups, state = self.optimizer.state_dict()["param_groups"], dict[int, dict[str, Any]]()
        if ((schedule := saved.pop("schedule", None)) is None) != (self.scheduler is None):
            raise ValueError("the learner must have a scheduler if the saved one did, and not otherwise")
        if self.scheduler is not None:
            self.scheduler.load_state_dict(schedule["scheduler"])
            groups = schedule["groups"]
        for key, value in saved.items():
            index, name = key.split(".", 1)
            state.setdefault(int(index), {})[name] = value
        self.optimizer.load_state_dict({"state": state, "param_groups": groups})
