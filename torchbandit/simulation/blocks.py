"""Play a Gaussian filter in blocks of rounds, each of which passes over all the covariances only once."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from torchbandit.agent import Agent
from torchbandit.compiling import Runner
from torchbandit.envs import Environment, Round
from torchbandit.filters.gaussian import GaussianFilter
from torchbandit.filters.stepping import Observation
from torchbandit.filters.storage import overwrite
from torchbandit.functional.linalg import read, spread_over
from torchbandit.simulation.records import Records
from torchbandit.simulation.result import TOLD


class DrawsAhead(nn.Module):
    """The coming rounds of an environment. It never sees an action, so they can be drawn before they are played."""

    def __init__(self, env: Environment, size: int) -> None:
        super().__init__()
        self.env, self.rounds = env, Records(size, env.peek()._asdict())

    def forward(self, count: int, run: Runner) -> Round:
        return Round(**self.rounds.fill(count, run, DrawsAhead.draw, self))

    def draw(self) -> tuple[()]:
        return self.rounds.append(self.env()._asdict())


class Blocks(nn.Module):
    """Plays up to `size` rounds that have been drawn. A subclass keeps what the arms believe about their activations.

    `lanes` is the filter's: its replicas, behind any axes of its own.
    """

    fewest_rounds = 0  # A shorter run is faster a round at a time.

    def __init__(self, agent: Agent) -> None:
        super().__init__()
        self.agent, belief = agent, agent.filter
        self.size, self.made_for = self.size_for(self.filter), _placement(agent)
        by_arm, features = (belief.zeros(count).movedim(0, -1) for count in (belief.num_arms, belief.dim))
        self.given = Records(self.size, {"features": features, "rewards": by_arm, "offer": by_arm.bool()})
        self.told = Records(self.size, dict.fromkeys(TOLD, belief.zeros()) | {"action": belief.zeros().long()})

    @staticmethod
    def size_for(filter: GaussianFilter) -> int:
        """Return how many rounds to play together. It is 1 for a filter that these blocks don't suit."""
        raise NotImplementedError

    @contextmanager
    def playing(self) -> Iterator[None]:
        """Surround a series of blocks. Within it, the filter's own weights may be out of date."""
        yield

    def run_block(self, count: int, run: Runner, drift: Tensor, added: Tensor) -> dict[str, Tensor]:
        """Open a block, `play` its rounds, and close it.

        `drift [count, *lanes]` is the variance that a weight gains before each round, and `added [*lanes]` in all.
        """
        raise NotImplementedError

    def activations(self, row: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and the variance `[A, *lanes]` in round `row [1]`."""
        raise NotImplementedError

    def observe(self, row: Tensor, seen: Observation, step: Tensor, shrink: Tensor) -> None:
        """Condition on round `row [1]`, given its gains `[*lanes]`."""
        raise NotImplementedError

    def hold(self, space: Any) -> None:
        """Keep a named tuple of working tensors as buffers, so that a compiled round can write to them."""
        self.held_type = type(space)
        for name, values in space._asdict().items():
            self.register_buffer(name, values, persistent=False)

    @property
    def held(self) -> Any:
        return self.held_type(*map(self._buffers.get, self.held_type._fields))

    @property
    def filter(self) -> GaussianFilter:
        return self.agent.filter  # type: ignore[return-value]

    def fits(self, agent: Agent) -> bool:
        """Say whether the agent still has the shape, dtype and device that this was made for."""
        return agent is self.agent and self.made_for == _placement(agent)

    def forward(self, drawn: Round, run: Runner) -> tuple[Round, dict[str, Tensor]]:
        """Return the rounds with the arms that were on offer, and what the agent has `TOLD`."""
        agent, count, (belief, clock, seen) = self.agent, len(drawn.means), self.filter.live_state
        if not count:  # This only compiles.
            return drawn, self.play(0, run)
        given, lanes = self.given.first(count), belief.cov.shape[3:]
        given["features"].copy_(agent.acting_inputs(drawn.context, None)[0])
        given["rewards"].copy_(drawn.rewards)
        given["offer"].copy_(agent.available if drawn.mask is None else drawn.mask & agent.available)
        clocks = clock + spread_over(torch.arange(count, device=clock.device), len(lanes))
        added = clock.new_zeros(count, *lanes) + self.filter.drift(torch.ones_like(clocks), clocks)
        drift = (x.to(belief.cov.dtype) for x in (added.cumsum(0) - added, added.sum(0)))
        told = self.run_block(count, run, *drift)
        clock += count
        seen |= ~told["reward"].isnan().all(0)
        return drawn._replace(mask=given["offer"]), told

    def play(self, count: int, run: Runner) -> dict[str, Tensor]:
        return self.told.fill(count, run, Blocks._play_round, self)

    def _play_round(self) -> tuple[()]:
        agent, filter, row, belief = self.agent, self.filter, self.told.row, self.filter.live_state.belief
        mean, variance = self.activations(row)
        variance = variance.relu()
        features, rewards, offer = (read(self.given.get_buffer(name), row) for name in self.given.names)
        action = agent.decide(posterior := filter.summarise(belief, mean, variance), offer)
        reward = rewards.gather(-1, action.unsqueeze(-1)).squeeze(-1)
        seen, summary = Observation.of(features, action, reward), posterior.summary(action)
        log_prob, *gains, after = filter.gains(belief, seen.pick(mean), seen.pick(variance), seen)
        self.observe(row, seen, *gains)
        overwrite(belief, after)
        agent.count(action)
        told = action, reward, *summary, torch.where(seen.observed, log_prob, 0.0)
        return self.told.append(dict(zip(TOLD, told, strict=True)))


def _placement(agent: Agent) -> tuple[object, ...]:
    loc = agent.filter.live_state.belief.loc
    return loc.shape, loc.dtype, loc.device
