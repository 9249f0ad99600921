"""The offline Lightning loop: train an agent's encoder on a log, and judge it on that log's later rows."""

import math
from typing import Any, NamedTuple

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import Tensor

from torchbandit import checks
from torchbandit.agent import Agent
from torchbandit.checks import TensorLike
from torchbandit.decisions import Decisions
from torchbandit.encoders import seeded
from torchbandit.functional.noise import derive_seed
from torchbandit.learning.history import check_rows
from torchbandit.learning.kernel_trainer import trainer_for
from torchbandit.learning.optimising import Optimising, OptimizerLike, SchedulerLike, adamw, check_norm
from torchbandit.learning.trainer import EncoderTrainer
from torchbandit.training.trainers import quiet

_FEWEST_STEPS_AN_EPOCH = 10
_MOMENTUM = 0.9


class Training(NamedTuple):
    validation_loss: list[float]  # Minus the mean log probability of a later reward: at the start, and by epoch.
    best_epoch: int  # The place in that list of the weights that the agent now has.


class OfflineTraining(LightningModule):
    """Trains on the first `split` rounds. Validation filters all of `rows`, and scores the rest."""

    def __init__(
        self,
        encoder_trainer: EncoderTrainer,
        optimising: Optimising,
        rows: Decisions,
        split: int,
        max_gradient_norm: float | None,
    ) -> None:
        super().__init__()
        self.agent, self.encoder_trainer, self.optimising = encoder_trainer.agent, encoder_trainer, optimising
        self.rows, self.split, self.max_gradient_norm = rows, split, check_norm(max_gradient_norm)
        self.losses: list[float] = []
        self.best_epoch, self.best = 0, dict[str, Tensor]()

    def judge(self) -> float:
        """Record the validation loss, and keep the weights if it is the lowest so far."""
        earlier, later, belief = (
            self.rows.take(slice(self.split)),
            self.rows.take(slice(self.split, None)),
            self.agent.filter,
        )
        belief.store(self.encoder_trainer.refilter(earlier, belief.prior_state())[1])
        log_prob = self.encoder_trainer.refilter(later, belief.state)[0]
        loss = -float(log_prob.sum() / (~later.rewards.isnan()).sum())
        if not self.losses or loss < self.losses[self.best_epoch]:
            self.best_epoch, self.best = len(self.losses), {k: x.clone() for k, x in self.agent.state_dict().items()}
        self.losses.append(loss)
        return loss

    def setup(self, stage: str) -> None:
        if self.trainer.world_size > 1 or self.trainer.precision not in ("32-true", "bf16-mixed", "16-mixed"):
            raise ValueError("train_offline runs on one device, with precision 32-true, bf16-mixed or 16-mixed")

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.optimising.optimizer

    def train_dataloader(self) -> range:
        """Return a ticket for each step. The log is on the device already."""
        trainer = self.encoder_trainer
        return range(max(math.ceil(self.split / trainer.window), trainer.plan.steps, _FEWEST_STEPS_AN_EPOCH))

    def val_dataloader(self) -> range:
        return range(1)

    def on_train_epoch_start(self) -> None:
        start = torch.ones_like(self.rows.dt[0])
        self.encoder_trainer.prepare(self.rows, start, self.split, held_out=len(self.rows.rewards) - self.split)

    def training_step(self, batch: int, batch_idx: int) -> Tensor:
        loss = self.encoder_trainer.loss()
        self.log("train_loss", loss.mean(), on_step=False, on_epoch=True, batch_size=1)
        return loss.sum()

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        norm = self.optimising.clip(self.max_gradient_norm)
        self.log("gradient_norm", norm.mean().float(), on_step=False, on_epoch=True, batch_size=1)

    def on_train_batch_end(self, outputs: Any, batch: int, batch_idx: int) -> None:
        self.optimising.schedule(outputs["loss"])
        self.encoder_trainer.constrain()

    def validation_step(self, batch: int, batch_idx: int) -> None:
        self.encoder_trainer.finish(keeps_older=False)
        self.log("validation_loss", self.judge(), batch_size=1, prog_bar=True)


def train_offline(
    agent: Agent,
    context: TensorLike,
    action: TensorLike,
    reward: TensorLike,
    dt: TensorLike = 1.0,
    *,
    arm_features: TensorLike | None = None,
    validation_share: float = 0.2,
    max_epochs: int = 100,
    patience: int = 5,
    window: int | None = None,
    learning_rate: float = 3e-3,
    weight_decay: float = 0.1,
    optimizer: OptimizerLike | None = None,
    scheduler: SchedulerLike | None = None,
    max_gradient_norm: float | None = None,
    seed: int | None = None,
    **trainer_settings: Any,
) -> Training:
    """Train the agent's parameters on a log `[T, *batch, ...]` in time order, and leave it just after that log.

    The agent ends with the weights that best predicted the later rows, which may be those that it came with. Its belief
    and counts are then rebuilt from the whole log, and whatever else it had seen is forgotten.

    Args:
        validation_share: The share of rounds, at the end, that no gradient comes from.
        max_epochs: An epoch takes as many windows as would cover the training rounds, and at least 10.
        patience: Stop after this many epochs with no better validation loss.
        window: As for `OnlineLearner`, like the five arguments after it.
        seed: Seeds the choice of windows, and dropout. `None` takes fresh entropy.
        trainer_settings: For `lightning.Trainer`, such as `precision="bf16-mixed"` or `logger`.
    """
    checks.check_instance("agent", agent, Agent)
    trainer = trainer_for(agent)(agent, window)
    optimising = Optimising(trainer, optimizer or adamw(learning_rate, weight_decay, _MOMENTUM), scheduler)
    rows = check_rows(agent, Decisions(context, action, reward, dt=dt, arm_features=arm_features))
    device = agent.key.device
    if not 0 < validation_share < 1:
        raise ValueError(f"validation_share must be between 0 and 1, got {validation_share}")
    split = round(len(rows.rewards) * (1 - validation_share))
    if rows.rewards[:split].isnan().all() or rows.rewards[split:].isnan().all():
        raise ValueError("the log needs observed rewards in both its earlier rounds and its validation_share")
    settings = {
        "accelerator": device.type,
        "devices": 1 if device.index is None else [device.index],
        "max_epochs": checks.check_count("max_epochs", max_epochs),
        "plugins": LightningEnvironment(),  # One process is on its own, inside a cluster's job too.
        "num_sanity_val_steps": 0,
        **dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False),
        **trainer_settings,
        "inference_mode": False,
    }
    stopping = EarlyStopping("validation_loss", patience=checks.check_count("patience", patience))
    settings["callbacks"] = [stopping, *settings.get("callbacks", ())]
    module = OfflineTraining(trainer, optimising, rows, split, max_gradient_norm)
    original = {name: x.clone() for name, x in agent.state_dict().items()}
    try:
        with seeded(derive_seed(seed, "offline"), device), torch.enable_grad(), quiet():
            module.judge()
            Trainer(**settings).fit(module)
    except BaseException:
        agent.load_state_dict(original)
        raise
    finally:
        agent.to(device).zero_grad()  # Lightning leaves its module on the CPU.
    agent.load_state_dict(module.best)
    agent.filter.store(trainer.refilter(rows, agent.filter.prior_state())[1])
    agent.plays.zero_().scatter_add_(0, rows.actions, torch.ones_like(rows.actions))
    agent.round.fill_(1 + len(rows.actions))
    return Training(module.losses, module.best_epoch)
