"""The rounds that a learner keeps."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torchbandit import checks
from torchbandit.agent import Agent
from torchbandit.decisions import Decisions
from torchbandit.modules import Snapshotting


def check_rows(agent: Agent, given: Decisions) -> Decisions:
    """Check one round or many as `Agent.update` does, and return many, with their contexts not yet encoded."""
    log = agent.inputs.check(given).with_dt()
    many = log.rewards.ndim > len(agent.batch_shape)
    log = log.map(lambda x: (x if many else x.unsqueeze(0)).detach())
    first = log.take(slice(1))
    features, arm_features = agent.acting_inputs(first.contexts, first.arm_features)
    agent.filter.inputs.check(Decisions(features, first.actions, first.rewards, arm_features=arm_features))
    return log


def by_replica(log: Decisions) -> Decisions:
    """Return checked rounds `[T, *batch, ...]` as `[T, B, ...]`."""
    axes, replicas = log.rewards.ndim, log.rewards.shape[1:].numel()
    return log.map(lambda x: x.reshape(len(x), replicas, *x.shape[axes:]))


def pick_rows(values: Tensor, rows: Tensor) -> Tensor:
    """Return each replica's own `rows [n, B]` of `values [T, B, ...]`."""
    return values[rows, torch.arange(rows.shape[1], device=rows.device)]


def parts(log: Decisions, size: int) -> Iterator[Decisions]:
    return (log.take(slice(first, first + size)) for first in range(0, len(log.rewards), size))


def spaced(total: int, most: int) -> slice:
    """Return at most `most` of `total` rows, evenly spaced."""
    return slice(0, total, -(-total // most))


class Growing(Snapshotting):
    """A module with buffers, named in `growing`, that take their shape and dtype from the data."""

    growing: tuple[str, ...] = ()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        for name in self.growing:
            if (saved := state_dict.get(prefix + name)) is not None:
                own = self.get_buffer(name)
                dtype = own.dtype if own.numel() and own.is_floating_point() == saved.is_floating_point() else None
                self._buffers[name] = torch.empty_like(saved, device=own.device, dtype=dtype)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class History(Growing):
    """A ring of the latest `size` rounds, which are numbered from 0. It takes its shapes from the first of them."""

    growing = ("context", "action", "reward", "time", "arm_features")
    count: Tensor
    context: Tensor
    action: Tensor
    reward: Tensor
    time: Tensor  # The filter's clock when it was given the reward.
    arm_features: Tensor

    def __init__(self, size: int, device: torch.device) -> None:
        super().__init__()
        self.size = size
        self.register_buffer("count", torch.tensor(0, device=device))
        for name in self.growing:
            self.register_buffer(name, torch.empty(0, device=device))

    @property
    def oldest(self) -> int:
        return max(0, int(self.count) - self.size)

    def make_room(self, log: Decisions, time: Tensor) -> dict[str, Tensor]:
        """Check that `log` is like the rounds so far, and return its columns by name."""
        given = log.contexts, log.actions, log.rewards, time, log.arm_features
        fields = {name: x for name, x in zip(self.growing, given, strict=True) if x is not None}
        if not self.count:
            needed = self.size * sum(x[0].nbytes for x in fields.values())
            checks.check_memory("the learner's buffer", needed, self.count.device)
            self._buffers.update({name: x.new_zeros(self.size, *x.shape[1:]) for name, x in fields.items()})
        if log.arm_features is not None and (added := log.arm_features.shape[-2] - self.arm_features.shape[-2]) > 0:
            self.arm_features = torch.nn.functional.pad(self.arm_features, (0, 0, 0, added))
        for name, x in fields.items():
            ring = self.get_buffer(name)
            checks.check_shape(name, x, (len(time), *ring.shape[1:]))
            if x.is_floating_point() and not ring.is_floating_point():  # The first contexts were whole numbers.
                self._buffers[name] = ring.to(x.dtype)
        return fields

    def append(self, log: Decisions, time: Tensor) -> None:
        """Add at most `size` rounds."""
        slots = self.slots(int(self.count), int(self.count) + len(time))
        for name, x in self.make_room(log, time).items():
            ring = self.get_buffer(name)
            ring[slots] = x.to(ring.dtype)
        self.count += len(time)

    def rows(self, first: int, end: int, until: Tensor) -> tuple[Decisions, Tensor]:
        """Return the rounds from `first` to before `end`, and when they start. The last `dt` reaches to `until`."""
        slots = self.slots(first, end)
        held: list[Any] = [x[slots] if len(x := self.get_buffer(name)) else None for name in self.growing]
        context, action, reward, time, arm_features = held
        time = torch.cat([time, until.unsqueeze(0)])
        return Decisions(context, action, reward, dt=time.diff(dim=0).clamp(min=0), arm_features=arm_features), time[0]

    def renumber(self, kept: Tensor) -> None:
        """Keep only the arms `kept`. The rounds of the others become unobserved."""
        if len(self.action):
            matches = self.action.unsqueeze(-1) == kept
            self.action.copy_(matches.int().argmax(-1))
            self.reward.masked_fill_(~matches.any(-1), torch.nan)
        if len(self.arm_features):
            self.arm_features = self.arm_features[..., kept.clamp(max=self.arm_features.shape[-2] - 1), :]

    def slots(self, first: int, end: int) -> Tensor:
        return torch.arange(first, end, device=self.count.device) % self.size

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        if sizes := {len(state_dict.get(prefix + name, ())) for name in self.growing} - {0, self.size}:
            raise ValueError(f"the saved buffer holds {sizes.pop()} rounds, but this one holds {self.size}")
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class Reservoir(History):
    """A uniform sample of all the rounds that it has been given, in no order (Vitter's reservoir sampling)."""

    def append_from(self, history: History, first: int, end: int) -> None:
        if first >= end:
            return
        log, time = history.rows(first, end, history.time[0])[0], history.time[history.slots(first, end)]
        fields, count = self.make_room(log, time), int(self.count)
        numbers = torch.arange(count, count + len(time), device=time.device)
        # Multiples of the golden ratio are evenly spread, and the same however the rounds are cut.
        drawn = (numbers.double() * 0.6180339887498949).frac()
        slots = torch.where(numbers < self.size, numbers, (drawn * (numbers + 1)).long()).clamp(max=self.size)
        latest = slots.new_full((self.size + 1,), -1).scatter_reduce(0, slots, numbers - count, "amax")[:-1]
        for name, x in fields.items():
            ring = self.get_buffer(name)
            ring[latest >= 0] = x[latest[latest >= 0]].to(ring.dtype)
        self.count += len(time)

    def sample(self) -> Decisions:
        return self.rows(0, min(int(self.count), self.size), self.time[0])[0]
