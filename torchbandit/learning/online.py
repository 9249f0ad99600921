"""Train an agent's encoder while it acts, at a bounded cost for each round."""

from typing import Any

import torch
from torch import Tensor

from torchbandit import checks
from torchbandit.agent import Agent
from torchbandit.checks import TensorLike
from torchbandit.decisions import Decisions
from torchbandit.encoders import seeded
from torchbandit.functional.noise import derive_seed
from torchbandit.learning import format1
from torchbandit.learning.history import History, Reservoir, check_rows, spaced
from torchbandit.learning.kernel_trainer import trainer_for
from torchbandit.learning.optimising import Hook, Optimising, OptimizerLike, SchedulerLike, adamw, check_norm
from torchbandit.learning.summary import Summary
from torchbandit.learning.trainer import EncoderTrainer
from torchbandit.modules import Snapshotting
from torchbandit.simulation import Result

_MOMENTUM = 0.5  # A retraining is a few steps, and those of the last one were taken on other data.
_PROBES = 512  # The contexts, from the buffer and again from before it, on which old and new features are compared.


class OnlineLearner(Snapshotting):
    """Keeps an agent's latest rounds, trains its encoder on them, and rebuilds its belief under the new features.

    Older rounds, and any that the learner was not shown, stay in the belief. It trains every parameter of the agent
    that requires a gradient. Its `state_dict()` holds all that it needs to go on, but not the agent. A setting left at
    `None` takes the value that suits the encoder, from its trainer's `plan`.

    Args:
        agent: The agent to train, in place.
        buffer_size: How many rounds each replica keeps to train on.
        interval: The most rounds between two retrainings. Early ones come sooner.
        steps: The gradient steps in one retraining.
        window: The rounds that one step filters.
        learning_rate: AdamW's.
        weight_decay: AdamW's, for the encoder's network alone.
        optimizer: Instead of AdamW: an optimiser of the agent's parameters, or a function from their groups to one.
        scheduler: A scheduler of that optimiser, or a function from it to one. It moves after every gradient step.
        max_gradient_norm: The gradient is clipped to this norm, for each replica apart.
        delay: The `delay` of the rollout whose results are observed. Rewards still in transit are not used.
        seed: Seeds the choice of windows, and dropout. `None` takes fresh entropy.
        trainer: A subclass of `EncoderTrainer`, to train by another loss.
    """

    key: Tensor
    due: Tensor  # The count of rounds at which `learn` is next due,
    retraining_due: Tensor  # and at which it will do more than look for a jump.
    retrained: Tensor  # The rounds that had arrived at the last retraining,
    jumped: Tensor  # and at the last jump.
    agent_round: Tensor  # The agent's own count when it was last looked at, or 0 if that is unknown.
    steps_taken: Tensor
    arms_seen: Tensor
    last_loss: Tensor  # [*batch], the mean over the last retraining's steps. It is 0 until there has been one.
    gradient_norm: Tensor  # The same, before any clipping.

    def __init__(
        self,
        agent: Agent,
        *,
        buffer_size: int = 4096,
        interval: int | None = None,
        steps: int | None = None,
        window: int | None = None,
        learning_rate: float = 3e-3,
        weight_decay: float | None = None,
        optimizer: OptimizerLike | None = None,
        scheduler: SchedulerLike | None = None,
        max_gradient_norm: float | None = None,
        delay: int = 0,
        seed: int | None = None,
        trainer: type[EncoderTrainer] | None = None,
    ) -> None:
        super().__init__()
        checks.check_instance("agent", agent, Agent)
        self.agent: Agent
        vars(self)["agent"] = agent  # Not a submodule, so it is neither saved twice nor moved.
        self.trainer = (trainer or trainer_for(agent))(agent, window)
        plan, device = self.trainer.plan, agent.key.device
        default = adamw(learning_rate, plan.weight_decay if weight_decay is None else weight_decay, _MOMENTUM)
        self.optimising = Optimising(self.trainer, optimizer or default, scheduler)
        self.max_gradient_norm = check_norm(max_gradient_norm)
        self.interval = checks.check_count("interval", plan.interval if interval is None else interval)
        self.steps = checks.check_count("steps", plan.steps if steps is None else steps)
        self.window, self.delay = self.trainer.window, checks.check_count("delay", delay, 0)
        self.history = History(checks.check_count("buffer_size", buffer_size, 2) + delay, device)
        self.summary, self.older = Summary(agent.filter), Reservoir(min(_PROBES, buffer_size), device)
        due = min(plan.first_interval, self.interval) + delay
        counters = {"key": derive_seed(seed, "learner"), "due": due, "retraining_due": due, "agent_round": 1}
        for name, value in (counters | dict.fromkeys(["retrained", "jumped", "steps_taken", "arms_seen"], 0)).items():
            self.register_buffer(name, torch.tensor(value, device=device))
        for name in "last_loss", "gradient_norm":
            self.register_buffer(name, agent.filter.zeros())

    def rounds_until_due(self) -> int:
        """Return how many more rounds to observe before the next `learn`. It is 0 when that is due."""
        return max(0, int(self.due - self.history.count))

    def observe(
        self,
        context: TensorLike | Result,
        action: TensorLike | None = None,
        reward: TensorLike | None = None,
        dt: TensorLike = 1.0,
        *,
        arm_features: TensorLike | None = None,
    ) -> None:
        """Keep what `agent.update` has just been given, or the `Result` of a rollout with `keep_contexts=True`."""
        if isinstance(context, Result):
            if context.context is None:
                raise ValueError("the result has no contexts: play with keep_contexts=True")
            if context.delay is not None and (context.delay != self.delay).any():
                raise ValueError("the rewards in this result reached the agent late: give the learner the same delay")
            arm_features = arm_features if context.arm_features is None else context.arm_features
            action, reward, context = context.action, context.reward, context.context
        self._check_arms()
        rows = check_rows(self.agent, Decisions(context, action, reward, dt=dt, arm_features=arm_features))
        if len(rows.rewards):
            with self.agent.lock:
                self._keep(rows)

    def learn(self, average_gradients: Hook | None = None) -> Tensor:
        """Retrain: take `steps` gradient steps, and rebuild the belief. Return `last_loss`.

        For `neural_agent` this also looks for a jump. That falls due more often, and then it is all that is done.
        `average_gradients` is given the parameters after each backward pass, and may change their `.grad` in place.
        """
        count, plan = int(self.history.count), self.trainer.plan
        if count <= self.delay:
            raise ValueError("there is nothing to learn from: observe some rounds first")
        self._check_arms()
        with self.agent.lock:
            self._keep_unobserved(0)
            can_tell = self.steps_taken > 0 and self._arrived > self.retrained  # Untrained, all would look like a jump.
            jumped = plan.jump_interval is not None and can_tell and self._restart_after_jumps()
            if not self.due <= count < self.retraining_due or (jumped and not self.optimising.shared):
                grown = int((self._arrived - self.jumped) * plan.growth)
                self.retraining_due.fill_(count + min(max(grown, plan.first_interval), self.interval))
                self._retrain(average_gradients)
                self._rebuild()
            elif jumped:
                self._rebuild()
        self.due.fill_(min(int(self.retraining_due), count + (plan.jump_interval or self.interval)))
        return self.last_loss.clone()

    def renumber(self, kept: Tensor) -> None:
        """Follow `kept = agent.compact()`. The rounds of arms that are gone become unobserved."""
        for part in self.history, self.older, self.summary:
            part.renumber(kept)
        self.arms_seen.fill_(len(kept))

    @property
    def _arrived(self) -> int:
        return max(0, int(self.history.count) - self.delay)

    def _check_arms(self) -> None:
        if self.agent.num_arms < self.arms_seen:
            raise ValueError("the agent's arms were renumbered: call learner.renumber(agent.compact())")

    def _rows(self, first: int, end: int) -> tuple[Decisions, Tensor]:
        history, now = self.history, self.agent.filter.live_state.clock
        return history.rows(first, end, now if end >= self._arrived else history.time[end % history.size])

    def _keep(self, rows: Decisions) -> None:
        history, now, count = self.history, self.agent.filter.live_state.clock, int(self.history.count)
        # Counting back from the filter's clock takes in any `advance` since the last call.
        time = now - rows.dt.flip(0).cumsum(0).flip(0) + self.delay
        earliest = history.time[(count - 1) % history.size] if count else 1
        if (time[0] < earliest - 1e-9 * now).any():
            raise ValueError("the agent has not had these rounds: observe them once, just after its update")
        history.make_room(rows, time)
        size = history.size - self.delay
        for first in range(0, len(time), size):
            part = slice(first, first + size)
            # Normally `_rebuild` has left room. If `learn` is overdue, rounds are summarised as they are overwritten.
            if (end := int(history.count) + len(time[part]) - history.size) > self.summary.end:
                self._summarise(end, history.time[end % history.size] if end < history.count else time[first])
            history.append(rows.take(part), time[part])
        self._keep_unobserved(len(time), began_late=not count and bool((time[0] > 1 + self.delay + 1e-9 * now).any()))
        self.arms_seen.fill_(self.agent.num_arms)

    def _keep_unobserved(self, observed: int, began_late: bool = False) -> None:
        """If the agent has had rounds that the learner has not, its own belief is the only summary of them."""
        if began_late or (self.agent_round and self.agent.round != self.agent_round + observed):
            self.older.append_from(self.history, max(int(self.summary.end), self.history.oldest), self._arrived)
            self.summary.keep(self.agent.filter.state, self._arrived)
        self.agent_round.copy_(self.agent.round)

    def _summarise(self, end: int, until: Tensor) -> None:
        """Filter the rounds before `end` into the summary."""
        rows, start = self.history.rows(int(self.summary.end), end, until)
        self.older.append_from(self.history, int(self.summary.end), end)
        self.summary.keep(self.trainer.refilter(rows, self.summary.state_at(start))[1], end)

    def _restart_after_jumps(self) -> bool:
        history, arrived = self.history, self._arrived
        first = max(history.oldest, int(self.summary.end), arrived - self.window)
        if arrived - first < 2 or not (since := self.trainer.find_jumps(self._rows(first, arrived)[0])).any():
            return False
        numbers = torch.arange(history.oldest, arrived, device=since.device).view(-1, *[1] * since.ndim)
        slots = history.slots(history.oldest, arrived)
        history.reward[slots] = history.reward[slots].masked_fill((since > 0) & (numbers < arrived - since), torch.nan)
        self.summary.forget(since > 0)
        if not self.optimising.shared:  # Processes that share parameters must keep to one schedule.
            self.jumped.fill_(arrived - int(since.max()))
        return True

    def _retrain(self, average_gradients: Hook | None) -> None:
        trainer, oldest, arrived = self.trainer, self.history.oldest, self._arrived
        rows, start = self._rows(oldest, arrived)
        probes = [rows.take(spaced(len(rows.rewards), _PROBES)), *trainer.landmarks()]
        probes += [self.older.sample()] if self.older.count else []
        self.optimising.follow_parameters()
        seed = derive_seed(int(self.key), int(self.steps_taken))
        with self.summary.following(lambda: trainer.features(*probes)), seeded(seed, start.device):
            if trainer.prepare(rows, start, int(self.retrained) - oldest):
                measured = self.last_loss.new_zeros(2, *self.last_loss.shape)
                for _ in range(self.steps):
                    measured += self.optimising.step(trainer.loss, average_gradients, self.max_gradient_norm)
                    trainer.constrain()
                self.steps_taken += self.steps
                measured /= self.steps
                self.last_loss.copy_(measured[0])
                self.gradient_norm.copy_(measured[1])
            trainer.finish(keeps_older=not self.summary.is_empty)
        self.retrained.fill_(arrived)

    def _rebuild(self) -> None:
        """Filter the buffer from the summary. On the way, summarise what the next retraining will no longer have."""
        history, arrived, now = self.history, self._arrived, self.agent.filter.live_state.clock.clone()
        if (end := min(int(self.retraining_due) - history.size, arrived)) > self.summary.end:
            self._summarise(end, history.time[end % history.size] if end < arrived else now)
        rows, start = self._rows(int(self.summary.end), arrived)
        self.agent.filter.store(self.trainer.refilter(rows, self.summary.state_at(start))[1]._replace(clock=now))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        if f"{prefix}moments_0" in state_dict:
            format1.upgrade_learner(state_dict, prefix, self.state_dict(), self.history.size)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
