"""The one trainer of encoders, which `OnlineLearner` and `train_offline` both drive."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from torchbandit import checks
from torchbandit.agent import Agent
from torchbandit.compiling import full_precision
from torchbandit.decisions import Decisions
from torchbandit.encoders import PerReplica
from torchbandit.filters import stepping
from torchbandit.filters.storage import State
from torchbandit.learning.history import by_replica, parts, pick_rows
from torchbandit.modules import evaluation_mode

_ROWS_AT_ONCE = 1 << 14


class Plan(NamedTuple):
    """How much training suits a kind of encoder. `OnlineLearner` explains the first four."""

    interval: int
    steps: int
    window: int
    weight_decay: float
    growth: float  # While the log is short, retrain each time it has grown by this share,
    first_interval: int  # or by this many rounds if that is more.
    jump_interval: int | None = None  # The rounds between two calls of `find_jumps`.


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Turn off gradients, dropout and autocast for a block."""
    with evaluation_mode(module), full_precision(next(module.buffers()).device):
        yield


class EncoderTrainer(nn.Module):
    """Climbs the filter's likelihood of windows of a log, in every parameter of `agent` that requires a gradient.

    One retraining is `prepare`, then `loss` and `constrain` about each optimiser step, then `finish` and `refilter`.
    Random choices come from torch's own generator. A log is checked, `[T, *batch, ...]`, with its `dt` a tensor.
    """

    plan: ClassVar = Plan(interval=256, steps=4, window=256, weight_decay=1.0, growth=1 / 8, first_interval=16)

    def __init__(self, agent: Agent, window: int | None = None) -> None:
        super().__init__()
        self.agent: Agent
        vars(self)["agent"] = agent  # Not a submodule, so it is neither saved twice nor moved.
        self.window = checks.check_count("window", self.plan.window if window is None else window, 2)
        for part in agent.modules():
            if isinstance(part, PerReplica) and part.batch_shape != agent.batch_shape:
                theirs, ours = tuple(part.batch_shape), tuple(agent.batch_shape)
                raise ValueError(f"the encoder's batch_shape is {theirs}, but the filter's is {ours}")
        if not self.groups():
            raise ValueError(
                "the agent has nothing to learn: give it an encoder with parameters, or learnable settings"
            )

    def groups(self) -> list[dict[str, Any]]:
        """Return an optimiser's groups of the parameters to train, in the agent's order."""
        named = [(name, x) for name, x in self.agent.named_parameters() if x.requires_grad]
        alike = groupby(named, lambda pair: self.options(pair[0]))
        return [{"params": [x for _, x in pairs], **options} for options, pairs in alike]

    def options(self, name: str) -> dict[str, float]:
        """Return how the optimiser is to treat this parameter, where that differs from the network's weights."""
        return {} if name.startswith("encoder.") else {"weight_decay": 0.0}

    def own_parameters(self) -> set[nn.Parameter]:
        """Return the parameters that have the replicas on their first axes. All replicas share the others."""
        agent = self.agent
        own = {x for part in agent.modules() if isinstance(part, PerReplica) for x in part.parameters()}
        return own | {x for x in agent.filter.parameters() if x.ndim and x.shape == agent.batch_shape}

    def prepare(self, log: Decisions, start: Tensor, first_new: int, held_out: int = 0) -> bool:
        """Take a log that begins at the time `start [*batch]`, and say whether it is worth training on.

        No gradient has yet come from the rounds from `first_new` on, and none is to come from the last `held_out`.
        """
        log = log.take(slice(len(log.rewards) - held_out))
        self.log, self.times = by_replica(log), (start + log.dt.cumsum(0) - log.dt).reshape(len(log.dt), -1)
        return True

    def loss(self) -> Tensor:
        """Return `[*batch]`: minus the mean log probability of a window's rewards, each given those before it."""
        (total, replicas), device, filter = self.times.shape, self.times.device, self.agent.filter
        length = min(self.window, total)
        # A window may overhang either end and is then pulled in, so the newest rounds get their full share.
        first = torch.randint(1 - length, total, (replicas,), device=device).clamp(0, total - length)
        rows = first + torch.arange(length, device=device).unsqueeze(1)
        log = self.log.map(lambda x: pick_rows(x, rows).view(length, *filter.batch_shape, *x.shape[2:]))
        state = filter.prior_state()._replace(clock=pick_rows(self.times, rows[:1]).view(filter.batch_shape))
        features, arms = self.agent.filter_inputs(log.contexts, log.arm_features)
        return -filter.scan(features, log.actions, log.rewards, log.dt, state, arm_features=arms)[0].mean(0)

    def constrain(self) -> None:
        """Bring the parameters back within their limits."""

    def finish(self, keeps_older: bool) -> None:
        """Make the encoder ready to act. `keeps_older` says whether the belief also rests on rounds before the log."""

    def find_jumps(self, log: Decisions) -> Tensor:
        """Return `[*batch]`: how many of the last rounds of `log` follow an abrupt change, or 0 if there is none."""
        return torch.zeros_like(log.actions[0])

    def encode(self, log: Decisions) -> Decisions:
        """Return `log` as the acting agent's filter gets it. The encoder sees no more at once than in training."""
        with evaluating(self.agent):
            encoded = [self.agent.acting_inputs(x.contexts, x.arm_features) for x in parts(log, self.window)]
        features, arms = zip(*encoded, strict=True)
        return log._replace(contexts=torch.cat(features), arm_features=None if arms[0] is None else torch.cat(arms))

    def features(self, *logs: Decisions) -> Tensor:
        """Return `[n, B, d]`: what multiplies the played arm's weights, in each round of `logs`."""
        own = (stepping.own_features(self.agent.filter, self.encode(log)) for log in logs)
        return torch.cat([by_replica(log).contexts for log in own])

    def landmarks(self) -> list[Decisions]:
        """Return any contexts that define the features, as logs."""
        return []

    @torch.no_grad()
    def refilter(self, log: Decisions, state: State) -> tuple[Tensor, State]:
        """Return `Filter.scan` of `log` from `state`, under the present features, in parts of a bounded size."""
        size, log_probs = max(1, _ROWS_AT_ONCE // self.agent.batch_shape.numel()), [log.rewards[:0]]
        for part in parts(log, size):
            features, action, reward, dt, arms = stepping.columns(self.encode(part))
            log_prob, state = self.agent.filter.scan(features, action, reward, dt, state, arm_features=arms)
            log_probs.append(log_prob)
        return torch.cat(log_probs), state
