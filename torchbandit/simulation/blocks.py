"""Play a Gaussian filter over wide features in blocks of rounds, which read and write its covariance once each."""

import torch
from torch import Tensor, nn

from torchbandit.agent import Agent
from torchbandit.compiling import Runner
from torchbandit.envs import Environment, Round
from torchbandit.filters.gaussian import GaussianFilter
from torchbandit.filters.stepping import Observation
from torchbandit.filters.storage import overwrite
from torchbandit.functional import block
from torchbandit.functional.block import Activations
from torchbandit.functional.linalg import WIDE, add_to_diagonal, read, spread_over
from torchbandit.simulation.records import Records
from torchbandit.simulation.result import TOLD


def block_size(agent: Agent) -> int:
    """Return how many rounds to play together. It is 1 for an agent that blocks don't suit."""
    belief = agent.filter
    if not (isinstance(belief, GaussianFilter) and belief.is_additive and not belief.arm_dim):
        return 1
    cov = belief.live_state.belief.cov
    if cov.shape[1] < WIDE or not cov.movedim((1, 2), (-2, -1)).is_contiguous():
        return 1
    return 64 if cov.shape[1] >= 3 * WIDE else 32


class DrawsAhead(nn.Module):
    """The coming rounds of an environment. It never sees an action, so they can be drawn before they are played."""

    def __init__(self, env: Environment, size: int) -> None:
        super().__init__()
        self.env, self.rounds = env, Records(size, env.peek()._asdict())

    def draw(self) -> tuple[()]:
        return self.rounds.append(self.env()._asdict())


class Blocks(nn.Module):
    """Plays up to `size` rounds at a call. Its memory is that of one block."""

    def __init__(self, agent: Agent, env: Environment) -> None:
        super().__init__()
        self.size = block_size(agent)
        self.ahead, self.player = DrawsAhead(env, self.size), _Player(agent, self.size)

    def fits(self, agent: Agent) -> bool:
        """Say whether the agent still has the shape, dtype and device that this was made for."""
        held, own = self.player.activations.mean[0], agent.filter.live_state.belief.loc[:, 0]
        return agent is self.player.agent and (held.shape, held.dtype, held.device) == (
            own.shape,
            own.dtype,
            own.device,
        )

    def forward(self, count: int, run: Runner) -> tuple[Round, dict[str, Tensor]]:
        """Return the rounds that were drawn, with the arms on offer, and what the agent has `TOLD`."""
        drawn = Round(**self.ahead.rounds.fill(count, run, DrawsAhead.draw, self.ahead))
        player, agent, given = self.player, self.player.agent, self.player.given.first(count)
        filter: GaussianFilter = agent.filter  # type: ignore[assignment]
        belief, clock, seen = filter.live_state
        if not count:  # This only compiles.
            return drawn, player.told.fill(0, run, _Player.play, player)
        loc, cov = belief.loc.movedim(1, -1), belief.cov.movedim((1, 2), (-2, -1))

        given["features"].copy_(agent.acting_inputs(drawn.context, None)[0])
        given["rewards"].copy_(drawn.rewards)
        given["offer"].copy_(agent.available if drawn.mask is None else drawn.mask & agent.available)
        context = filter.design(given["features"]).movedim((0, 1), (-1, -2)).contiguous()
        clocks = clock + spread_over(torch.arange(count, device=clock.device), cov.ndim - 3)
        added = cov.new_zeros(count, *cov.shape[1:-2], dtype=torch.float64)
        added = added + filter.drift(torch.ones_like(clocks), clocks)
        drift = (added.cumsum(0) - added).movedim(0, -1).to(cov.dtype)

        gains = block.open_block(player.activations, loc, cov, context, drift)
        told = player.told.fill(count, run, _Player.play, player)
        block.close_block(player.activations, loc, cov, gains, told["action"])
        overwrite([belief.cov], [add_to_diagonal(belief.cov, added.sum(0).to(cov.dtype))])
        clock += count
        seen |= ~told["reward"].isnan().all(0)
        return drawn._replace(mask=given["offer"]), told


class _Player(nn.Module):
    def __init__(self, agent: Agent, size: int) -> None:
        super().__init__()
        belief, self.agent = agent.filter, agent
        held = belief.live_state.belief
        for name, values in block.allocate(held.loc, held.cov, size)._asdict().items():
            self.register_buffer(name, values, persistent=False)
        by_arm, features = (belief.zeros(count).movedim(0, -1) for count in (belief.num_arms, belief.dim))
        self.given = Records(size, {"features": features, "rewards": by_arm, "offer": by_arm.bool()})
        self.told = Records(size, dict.fromkeys(TOLD, belief.zeros()) | {"action": belief.zeros().long()})

    @property
    def activations(self) -> Activations:
        return Activations(*map(self._buffers.get, Activations._fields))  # type: ignore[arg-type]

    def play(self) -> tuple[()]:
        agent, activations = self.agent, self.activations
        filter: GaussianFilter = agent.filter  # type: ignore[assignment]
        at, belief = self.told.row, filter.live_state.belief
        mean, variance = read(activations.mean, at), read(activations.variance, at).relu()
        features, rewards, offer = (read(self.given.get_buffer(name), at) for name in self.given.names)
        action = agent.decide(posterior := filter.summarise(belief, mean, variance), offer)
        reward = rewards.gather(-1, action.unsqueeze(-1)).squeeze(-1)
        seen, summary = Observation.of(features, action, reward), posterior.summary(action)
        log_prob, *gains, after = filter.gains(belief, seen.pick(mean), seen.pick(variance), seen)
        played = seen.played(len(mean))[:, *[None] * (mean.ndim - 1 - action.ndim)]
        block.observe_round(activations, at, action, *(torch.where(played, x, 0.0) for x in gains))
        overwrite(belief, after)
        agent.count(action)
        told = action, reward, *summary, torch.where(seen.observed, log_prob, 0.0)
        return self.told.append(dict(zip(TOLD, told, strict=True)))
