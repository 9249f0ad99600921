"""Logged rounds with the time of each, and filtering them again under an encoder that has moved."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchbandit import checks
from torchbandit.agent import Agent
from torchbandit.compiling import full_precision
from torchbandit.filters import Filter
from torchbandit.filters.stateful import Snapshotting, State

_ROWS_AT_ONCE = 1 << 14


class Rows(NamedTuple):
    """Rounds in time order, `[T, *batch, ...]`, with their contexts not yet encoded."""

    context: Tensor
    action: Tensor
    reward: Tensor
    time: Tensor  # The filter's clock when it was given the reward.
    dt: Tensor
    arm_features: Tensor | None

    def take(self, rows: slice) -> "Rows":
        return Rows(*(None if x is None else x[rows] for x in self))  # type: ignore[arg-type]

    def random_window(self, length: int) -> "Rows":
        """Return up to `length` consecutive rounds. Each replica's place is drawn from torch's own generator."""
        total, device = len(self.reward), self.reward.device
        length, replica = min(length, total), torch.arange(self.reward[0].numel(), device=device)
        # A window may overhang either end and is then pulled in, so the newest rounds get their full share.
        first = torch.randint(1 - length, total, replica.shape, device=device).clamp(0, total - length)
        rows = first + torch.arange(length, device=device).unsqueeze(1)

        def cut(x: Tensor) -> Tensor:
            return x.reshape(len(x), len(replica), -1)[rows, replica].view(length, *x.shape[1:])

        return Rows(*(None if x is None else cut(x) for x in self))  # type: ignore[arg-type]


def check_rows(agent: Agent, context: Any, action: Any, reward: Any, dt: Any, arm_features: Any) -> Rows:
    """Check one round or many as `Agent.update` does. Their time starts at 1."""
    belief = agent.filter
    context = checks.as_tensor("context", context, belief.arms.device).detach()
    if belief.validate_args and context.is_floating_point():
        checks.check_finite("context", context)
    shape = context.shape[-1:] if agent.context_shape is None else agent.context_shape
    leading = checks.leading_axis("context", context, (*belief.batch_shape, *shape))
    context = context if leading else context.unsqueeze(0)
    belief.inputs.context(agent.features(context[:1]))
    unencoded = belief.arms.new_zeros(()).expand(*leading, *belief.batch_shape, belief.dim)
    _, action, reward, dt, arm_features = belief.check_rounds(unencoded, action, reward, dt, arm_features)
    dt = dt * torch.ones_like(reward, dtype=torch.float64)
    action, reward, dt, arm_features = (
        x if x is None else (x if leading else x.unsqueeze(0)).detach() for x in (action, reward, dt, arm_features)
    )
    return Rows(context, action, reward, 1 + dt.cumsum(0) - dt, dt, arm_features)


def scan_rows(belief: Filter, features: Tensor, rows: Rows, state: State = None) -> tuple[Tensor, State]:
    """Return `Filter.scan` of `rows` under `features`. With no `state`, start from the prior at the first row."""
    if state is None:
        none = rows.take(slice(0))
        prior = belief.scan(features[:0], none.action, none.reward, arm_features=none.arm_features)[1]
        state = prior._replace(clock=rows.time[0])
    return belief.scan(features, rows.action, rows.reward, rows.dt, state, arm_features=rows.arm_features)


@torch.no_grad()
def refilter(agent: Agent, rows: Rows, window: int) -> tuple[Tensor, State]:
    """Filter `rows` from the prior with the features that the agent would act on, a bounded number at a time.

    The encoder gets `window` rounds at once, so a large one needs no more memory here than in a training step.
    """
    size, log_probs, state = max(1, _ROWS_AT_ONCE // agent.filter.batch_shape.numel()), [], None
    with full_precision(rows.reward.device):
        for first in range(0, len(rows.reward), size):
            part = rows.take(slice(first, first + size))
            features = torch.cat([agent.features(x) for x in part.context.split(window)])
            log_prob, state = scan_rows(agent.filter, features, part, state)
            log_probs.append(log_prob)
    return torch.cat(log_probs), state


class History(Snapshotting):
    """A ring of the latest `size` rounds. It takes its shapes from the first rounds that it is given."""

    count: Tensor
    action: Tensor
    reward: Tensor
    time: Tensor
    arm_features: Tensor
    _fields = ("context", "action", "reward", "time", "arm_features")

    def __init__(self, size: int, device: torch.device) -> None:
        super().__init__()
        self.size = size
        self.register_buffer("count", torch.tensor(0, device=device))
        for name in self._fields:
            self.register_buffer(name, torch.empty(0, device=device))

    def append(self, rows: Rows) -> None:
        fields = {name: x for name in self._fields if (x := getattr(rows, name)) is not None}
        count, length = int(self.count), len(rows.reward)
        if not count:
            needed = self.size * sum(x[0].nbytes for x in fields.values())
            checks.check_memory("the learner's buffer", needed, self.count.device)
            self._buffers.update({name: x.new_zeros(self.size, *x.shape[1:]) for name, x in fields.items()})
        for name, x in fields.items():
            checks.check_shape(name, x, (length, *self.get_buffer(name).shape[1:]))
        slots = self._slots(max(count, count + length - self.size), count + length)
        for name, x in fields.items():
            ring = self.get_buffer(name)
            if x.is_floating_point() and not ring.is_floating_point():  # The first contexts were whole numbers.
                ring = self._buffers[name] = ring.to(x.dtype)
            ring[slots] = x[-self.size :].to(ring.dtype)
        self.count += length

    def rows(self, now: Tensor, without_last: int = 0) -> Rows:
        """Return what is held, oldest first. The last round's `dt` reaches to the time `now [*batch]`."""
        slots = self._slots(max(0, int(self.count) - self.size), int(self.count) - without_last)
        held: dict[str, Any] = {name: x[slots] if len(x := self.get_buffer(name)) else None for name in self._fields}
        return Rows(**held, dt=held["time"].diff(dim=0, append=now.unsqueeze(0)).clamp(min=0))

    def _slots(self, first: int, end: int) -> Tensor:
        return torch.arange(first, end, device=self.count.device) % self.size

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        saved = {name: state_dict[prefix + name] for name in self._fields if prefix + name in state_dict}
        if sizes := {len(x) for x in saved.values()} - {0, self.size}:
            raise ValueError(f"the saved buffer holds {sizes.pop()} rounds, but this one holds {self.size}")
        self._buffers.update({name: torch.empty_like(x, device=self.count.device) for name, x in saved.items()})
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
