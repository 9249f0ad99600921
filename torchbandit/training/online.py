"""The online Lightning loop: several agents play the same bandit, and those with a learner train as they act."""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from lightning import LightningModule
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor, distributed, nn

from torchbandit import checks
from torchbandit.base_agent import BaseAgent
from torchbandit.envs import Environment
from torchbandit.learning import OnlineLearner
from torchbandit.simulation import Rollout
from torchbandit.training import metrics, outputs, results
from torchbandit.training.curves import Curves
from torchbandit.training.player import Player, copy_of, needs_learner
from torchbandit.training.trainers import ShardedReplicas as ShardedReplicas
from torchbandit.training.trainers import check_trainer

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_ROUNDS_A_STEP = 512
_BLOCK = 64  # Wide filters play this many rounds at once. As many eager rounds hide the cost of a step.
_VALUES_A_STEP = 1 << 30  # Numbers of state swept in one step, so that progress and checkpoints stay prompt.
_DECISIONS_A_STEP = 1 << 18  # So that a step's results are still in the cache when they are reduced.
_POINTS = 250


class Comparison(LightningModule):
    """Plays each agent against the same draws of `env`. One training step is a stretch of rounds for all of them.

    An epoch is one step, or as many as let the trainer's `max_epochs` cover the rounds. The curves go to the trainer's
    loggers with the round as their step, and to its callbacks, under keys such as `regret/cumulative/NAME`.

    With several processes, each builds its own share of the replicas, from its own seeds, and the trainer takes
    `strategy=ShardedReplicas()`. The curves then pool all the shares.

    Args:
        agents: By name. They learn in place.
        env: Each agent gets a copy, so it stays as it is.
        rounds: How many rounds to play.
        compile: For all agents or by name. `None` compiles an agent if that pays and its classes can be traced.
        delay: Each reward reaches its agent this many rounds late.
        learners: By name. An `Agent` with parameters to train and no learner here gets one with default settings.
        arms: The arms' names.
        baselines: Curves that are known already, by name, to stand beside the agents'.
        hparams: More for the loggers, beside the settings of the agents and `env`. A key `KEY/NAME` is one agent's.
        rounds_per_step: By default 64 if an agent is eager, and otherwise up to 512. A very large run takes fewer.
    """

    def __init__(
        self,
        agents: Mapping[str, BaseAgent],
        env: Environment,
        rounds: int,
        *,
        compile: bool | Mapping[str, bool | None] | None = None,
        delay: int = 0,
        learners: Mapping[str, OnlineLearner] | None = None,
        arms: Sequence[str] | None = None,
        baselines: Mapping[str, Mapping[str, Tensor]] | None = None,
        hparams: Mapping[str, float | str] | None = None,
        rounds_per_step: int | None = None,
    ) -> None:
        super().__init__()
        checks.check_instance("agents", agents, Mapping)
        checks.check_instance("env", env, Environment)
        self.rounds, self.names = checks.check_count("rounds", rounds), list(map(str, agents))
        if not agents or len({id(getattr(x, "filter", x)) for x in agents.values()}) < len(agents):
            raise ValueError("agents must hold at least one agent, and each must have a filter of its own")
        if env.rounds_left is not None and rounds > env.rounds_left:
            raise ValueError(f"rounds is {rounds}, but the environment has only {env.rounds_left} left")
        if strangers := [name for name, x in (learners or {}).items() if x.agent is not agents.get(name)]:
            raise ValueError(f"learners[{strangers[0]!r}] must train the agent of that name")
        self.compiled = {name: compile.get(name) if isinstance(compile, Mapping) else compile for name in self.names}
        self.rounds_per_step = 0 if rounds_per_step is None else checks.check_count("rounds_per_step", rounds_per_step)
        self.baselines, self.local_replicas = dict(baselines or {}), env.batch_shape.numel()
        self.players: Any = nn.ModuleList()  # Not by name, which may be any text.
        self._described = {"rounds": rounds, "delay": delay, **dict(metrics.describe(env, "env"))}
        arms = list(map(str, range(env.num_arms) if arms is None else arms))
        for name, agent in agents.items():
            checks.check_instance(f"agents[{name!r}]", agent, BaseAgent)
            learner = (learners or {}).get(name)
            if learner is None and needs_learner(agent):
                learner = OnlineLearner(agent, delay=delay, seed=int(agent.key))  # type: ignore[arg-type]
            rollout = Rollout(agent, copy_of(env), delay=delay, keep_contexts=learner is not None)
            self.players.append(Player(rollout, learner, Curves(rounds, arms, "ess" in rollout.recorded)))
            own = *metrics.describe(agent, "agent"), *(() if learner is None else metrics.describe(learner, "learner"))
            self._described |= {f"{path}/{outputs.safe_name(str(name))}": value for path, value in own}
        self._described |= {f"agent/{outputs.safe_name(name)}": "baseline" for name in self.baselines}
        self._described |= hparams or {}
        self._asked, self._logged = dict(self.compiled), 0
        self._compiled_before: dict[str, bool] = {}
        self._host_group: Any = None
        self._shard_totals: list[Any] = []

    @property
    def done(self) -> int:
        """The rounds played so far."""
        return self.players[-1].curves.done

    @property
    def replicas(self) -> int:
        """The replicas of all processes together."""
        return self.local_replicas * (1 if self._trainer is None else self.trainer.world_size)

    @property
    def curves(self) -> dict[str, dict[str, Tensor]]:
        """`curves[name][column]` is `[done]`: a mean over all replicas, or its standard error."""
        played = {name: player.curves.columns() for name, player in zip(self.names, self.players, strict=True)}
        known = {name: {key: x[: self.done] for key, x in each.items()} for name, each in self.baselines.items()}
        return played | known

    @property
    def replica_totals(self) -> dict[str, dict[str, Tensor]]:
        """`replica_totals[name]["regret"]` and `["reward"]` are `[replicas]`. A replica is the same for all agents."""
        shards = self._shard_totals or [[player.curves.totals.cpu() for player in self.players]]
        totals = {name: torch.cat(each, 1) for name, *each in zip(self.names, *shards, strict=True)}
        for name in self.baselines:  # Only a curve with no spread tells each replica's total.
            last = {key: self.curves[name][f"cumulative_{key}"][-1] for key in ("regret", "reward", "regret_se")}
            known = torch.stack([last["regret"], last["reward"]]).where(last["regret_se"] == 0, math.nan)
            totals[name] = known[:, None].repeat(1, self.replicas)
        return {name: {"regret": regret, "reward": reward} for name, (regret, reward) in totals.items()}

    def summary(self) -> dict[str, Any]:
        """Return each agent's totals so far, averaged over replicas. With one replica the standard error is NaN."""
        keys = "regret", "regret_se", "reward"
        totals = {name: {key: x[f"cumulative_{key}"][-1].item() for key in keys} for name, x in self.curves.items()}
        return {"rounds": self.done, "replicas": self.replicas, "agents": totals}

    def table(self) -> str:
        """Return the totals as `torchbandit run` prints them, with each agent's paired difference from the first."""
        return results.format_results(self)

    def plot(self) -> "Figure":
        """Return a matplotlib figure of each agent's cumulative regret, ± 2 standard errors."""
        return results.plot_regret(self)

    def setup(self, stage: str) -> None:
        learners = [player.learner for player in self.players if player.learner is not None]
        check_trainer(self.trainer, bool(learners))
        for learner in learners if self.trainer.gradient_clip_val else ():
            learner.max_gradient_norm = self.trainer.gradient_clip_val
        if self.trainer.world_size > 1:  # NCCL would stage every process's objects on the first GPU.
            self._host_group = distributed.new_group(backend="gloo")
        warnings.filterwarnings("ignore", ".*configure_optimizers` returned `None`|.*smaller than the logging interval")

    def configure_optimizers(self) -> None:
        """Each learner steps its own optimiser. Lightning's stand-in keeps `global_step` moving."""

    def on_fit_start(self) -> None:
        for name, player in zip(self.names, self.players, strict=True):
            for parameter in player.shared_parameters() if self.trainer.world_size > 1 else ():
                distributed.broadcast(parameter.data, 0)
            self.compiled[name] = player.choose_path(self.rounds, self._asked[name], self._compiled_before.get(name))
        self.rounds_per_step, self._logged = self.rounds_per_step or self._default_step(), 0
        # Lightning's TensorBoard logger sorts a sweep only by the metrics that come with the hyperparameters.
        start = {f"regret/cumulative/{outputs.safe_name(name)}": 0.0 for name in self.names}
        for logger in self.loggers if self.trainer.is_global_zero else ():
            extra = {"metrics": start} if isinstance(logger, TensorBoardLogger) else {}
            logger.log_hyperparams({"replicas": self.replicas, **self._described}, **extra)

    def _default_step(self) -> int:
        values = 1 + sum(x.numel() // each.rollout.block for each in self.players for x in each.rollout.agent.buffers())
        most = min(_MOST_ROUNDS_A_STEP, _VALUES_A_STEP // values, _DECISIONS_A_STEP // self.local_replicas)
        most = most if all(self.compiled.values()) else min(most, _BLOCK)
        # A shorter step is a power of two, so that one ends on every multiple of `_BLOCK`.
        return most // _BLOCK * _BLOCK or 2 ** (max(most, 1).bit_length() - 1)

    def train_dataloader(self) -> range:
        """Return a ticket for each step of an epoch. The rounds are counted here, so a loader may restart."""
        epochs, steps = self.trainer.max_epochs or -1, math.ceil(self.rounds / self.rounds_per_step)
        if (self.trainer.min_steps or 0) > steps:
            raise ValueError(f"min_steps can't apply to this Comparison, whose rounds end after {steps} steps")
        return range(1 if epochs < 0 else math.ceil(steps / epochs))

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> int | None:
        if self.done < self.rounds:
            return None
        self.trainer.should_stop = True
        return -1

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        # Steps end on fixed rounds, so that a run which is resumed or extended is cut as an unbroken one is.
        first, size = self.done, self.rounds_per_step
        end = min(first - first % size + size, self.rounds)
        for player in self.players:
            if first % size:  # An unbroken run would not have looked here.
                player.curves.forget_learned()
            player.play_until(end, self.trainer.world_size, self._average)
        (monitored,) = metrics.points(self._logged_curves(), first, [end])
        values = torch.tensor(list(monitored.values()), dtype=torch.float64)
        self.trainer.callback_metrics.update(zip(monitored, values, strict=True))  # `self.log` is far slower.
        self._log_points()
        self.trainer.should_stop |= end == self.rounds
        return torch.zeros((), requires_grad=True)  # DDP refuses `None`.

    def on_train_end(self) -> None:
        self._log_points(last=True)
        if self.trainer.world_size > 1:
            self._shard_totals, own = [None] * self.trainer.world_size, [x.curves.totals.cpu() for x in self.players]
            distributed.all_gather_object(self._shard_totals, own, self._host_group)

    def _average(self, values: Tensor) -> Tensor:
        return self.trainer.strategy.reduce(values, reduce_op="mean")

    def _logged_curves(self) -> dict[str, dict[str, Tensor]]:
        measured = {name: player.curves.measured for name, player in zip(self.names, self.players, strict=True)}
        return {name: columns | measured.get(name, {}) for name, columns in self.curves.items()}

    def _log_points(self, last: bool = False) -> None:
        """Send the points that the loggers lack, which after a resume are all of them."""
        every = self.trainer.log_every_n_steps  # type: ignore[attr-defined]
        if not (every and self.loggers and self.trainer.is_global_zero):
            return
        every = math.ceil(self.rounds / _POINTS) if every == 50 else every  # 50 is Lightning's default.
        ends = list(range(self._logged + every, self.done + 1, every))
        if last and max(ends, default=self._logged) < self.done:
            ends.append(self.done)
        if ends:
            points = metrics.points(self._logged_curves(), self._logged, ends)
            for logger in self.loggers:
                for end, point in zip(ends, points, strict=True):
                    logger.log_metrics(point, end)
                logger.save()
            self._logged = ends[-1]

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Gather every process's state, since Lightning would keep only the first one's."""
        own, shards = checkpoint["state_dict"], [None] * self.trainer.world_size
        if self.trainer.world_size > 1:
            gathered = shards if self.trainer.is_global_zero else None
            distributed.gather_object(move_data_to_device(own, "cpu"), gathered, group=self._host_group)
        checkpoint["shards"] = [own, *shards[1:]]
        # A compiler that is broken today must not keep the run eager for good.
        checkpoint["compiled"] = {name: x or self._compiled_before.get(name, x) for name, x in self.compiled.items()}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if len(shards := checkpoint["shards"]) != self.trainer.world_size:
            raise ValueError(f"the checkpoint is for {len(shards)} processes, but there are {self.trainer.world_size}")
        checkpoint["state_dict"], self._compiled_before = shards[self.global_rank], checkpoint.get("compiled", {})
