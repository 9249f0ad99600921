"""The two kinds of block: for wide features, and for a bank of filters that has outgrown the CPU's cache."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from torchbandit.agent import Agent
from torchbandit.compiling import Runner
from torchbandit.filters.gaussian import GaussianFilter
from torchbandit.filters.stepping import Observation
from torchbandit.filters.storage import overwrite
from torchbandit.functional import block, packed
from torchbandit.functional.linalg import WIDE, add_to_diagonal, read
from torchbandit.simulation.blocks import Blocks

# Packing pays once the covariances outgrow the cache, if they are most of a round's work, and members fill a vector.
_FEWEST_BYTES, _FEWEST_VALUES_A_MEMBER, _FEWEST_MEMBERS = 1 << 23, 500, 4


def blocks_for(agent: Agent) -> type[Blocks] | None:
    """Return the kind of block that suits `agent`, if any does."""
    belief = agent.filter
    if not (isinstance(belief, GaussianFilter) and belief.is_additive and not belief.arm_dim):
        return None
    return next((kind for kind in (WideBlocks, PackedBlocks) if kind.size_for(belief) > 1), None)


class WideBlocks(Blocks):
    """Plays on the joint prior of the activations, which matrix products give."""

    def __init__(self, agent: Agent) -> None:
        super().__init__(agent)
        belief = self.filter.live_state.belief
        self.hold(block.allocate(belief.loc, belief.cov, self.size))

    @staticmethod
    def size_for(filter: GaussianFilter) -> int:
        cov = filter.live_state.belief.cov
        if cov.shape[1] < WIDE or not cov.movedim((1, 2), (-2, -1)).is_contiguous():
            return 1
        return 64 if cov.shape[1] >= 3 * WIDE else 32

    def run_block(self, count: int, run: Runner, drift: Tensor, added: Tensor) -> dict[str, Tensor]:
        belief = self.filter.live_state.belief
        loc, cov = belief.loc.movedim(1, -1), belief.cov.movedim((1, 2), (-2, -1))
        context = self.filter.design(self.given.first(count)["features"]).movedim((0, 1), (-1, -2)).contiguous()
        gains = block.open_block(self.held, loc, cov, context, drift.movedim(0, -1))
        told = self.play(count, run)
        block.close_block(self.held, loc, cov, gains, told["action"])
        overwrite([belief.cov], [add_to_diagonal(belief.cov, added)])
        return told

    def activations(self, row: Tensor) -> tuple[Tensor, Tensor]:
        return read(self.held.mean, row), read(self.held.variance, row)

    def observe(self, row: Tensor, seen: Observation, step: Tensor, shrink: Tensor) -> None:
        played = seen.played(self.filter.num_arms)[:, *[None] * (step.ndim - seen.action.ndim)]
        block.observe_round(self.held, row, seen.action, *(torch.where(played, x, 0.0) for x in (step, shrink)))


class PackedBlocks(Blocks):
    """Plays on a packed copy of the weights, of which a round rewrites only the played arm."""

    fewest_rounds = 8

    def __init__(self, agent: Agent) -> None:
        super().__init__(agent)
        self.hold(packed.allocate(self._weights[0], self.size))

    @staticmethod
    def size_for(filter: GaussianFilter) -> int:
        cov = filter.live_state.belief.cov
        members = cov.shape[3:].numel() // filter.batch_shape.numel()
        large = cov.nbytes >= _FEWEST_BYTES and cov.shape[:3].numel() >= _FEWEST_VALUES_A_MEMBER
        return 8 if large and members >= _FEWEST_MEMBERS and cov.is_cpu else 1

    @contextmanager
    def playing(self) -> Iterator[None]:
        packed.pack(self.held, *self._weights)
        try:
            yield
        finally:
            packed.unpack(self.held, *self._weights)

    def run_block(self, count: int, run: Runner, drift: Tensor, added: Tensor) -> dict[str, Tensor]:
        self.held.drift[:, :count] = self._flat(drift, 1).movedim(-1, 0)
        run.replayable(PackedBlocks._open, self)(1)
        told = self.play(count, run)
        packed.close_block(self.held, self._flat(added, 0))
        return told

    def activations(self, row: Tensor) -> tuple[Tensor, Tensor]:
        mean, variance = packed.activations(self.held, row)
        shape = self.filter.live_state.belief.loc[:, 0].shape
        return mean.view(shape), variance.view(shape)

    def observe(self, row: Tensor, seen: Observation, step: Tensor, shrink: Tensor) -> None:
        gains = (self._flat(torch.where(seen.observed, x, 0.0).contiguous(), 0) for x in (step, shrink))
        packed.observe_round(self.held, row, seen.action.flatten(), *gains)

    def _open(self) -> tuple[()]:
        context = self.filter.design(self.given.get_buffer("features"))
        lanes = self.filter.live_state.belief.loc.shape[2:]
        packed.open_block(self.held, self._flat(context.expand(*context.shape[:2], *lanes).contiguous(), 2))
        return ()

    def _flat(self, values: Tensor, leading: int) -> Tensor:
        """Turn `[..., *lanes]` into `[..., M, B]`."""
        return values.view(*values.shape[:leading], -1, self.filter.batch_shape.numel())

    @property
    def _weights(self) -> tuple[Tensor, Tensor]:
        belief = self.filter.live_state.belief
        return self._flat(belief.loc, 2), self._flat(belief.cov, 3)
