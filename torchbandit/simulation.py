"""Play an agent against an environment."""

import warnings
from typing import NamedTuple

import torch
from torch import Tensor, nn

from torchbandit import checks
from torchbandit.agent import Agent
from torchbandit.compiling import Runner, compiler_available, full_precision
from torchbandit.envs import Environment, Round
from torchbandit.filters import AdaptiveFilter, ParticleFilter
from torchbandit.filters.stateful import Snapshotting

_BLOCK = 128  # Rounds recorded between two copies into the result. It is fixed, so the rounds never shape a graph.
_SECONDS_TO_COMPILE = 15.0


class Result(NamedTuple):
    """Each round's outcome, `[rounds, *batch]`, on the agent's device."""

    action: Tensor
    reward: Tensor  # What the agent observed. For categorical rewards, the category.
    payoff: Tensor  # What that reward was worth.
    regret: Tensor  # The best arm's true mean, less the played arm's.
    best_reward: Tensor  # The best arm's true mean.
    estimated_reward: Tensor  # The played arm's `Posterior.estimate`, which Eq. 18 and 19 of Xu et al. use.
    spread: Tensor  # The posterior standard deviation of the played arm's activation.
    log_prob: Tensor  # The log probability that the belief gave the reward which arrived in this round.
    ess: Tensor | None  # A particle filter's effective sample size after that reward, before resampling.
    context: Tensor | None  # `[rounds, *batch, *context_shape]`, if it was asked for.

    @property
    def reward_ratio(self) -> Tensor:
        """The true expected reward so far, as a share of the best possible."""
        return 1 - self.regret.cumsum(0) / self.best_reward.cumsum(0)

    @property
    def estimated_reward_ratio(self) -> Tensor:
        """Eq. 18 of Xu et al. It trusts the agent's own estimates, so over-confidence raises it."""
        return self.estimated_reward.cumsum(0) / self.best_reward.cumsum(0)

    @property
    def estimated_regret(self) -> Tensor:
        """Each round's term in Eq. 19 of Xu et al., which has the same flaw."""
        return self.best_reward - self.estimated_reward


class Delay(Snapshotting):
    """Feedback in transit: a ring of the last few rounds."""

    def __init__(self, rounds: int, *fields: Tensor) -> None:
        super().__init__()
        self.rounds = rounds
        for index, field in enumerate(fields):
            self.register_buffer(f"field_{index}", field.expand(rounds, *field.shape).clone())

    def exchange(self, round: Tensor, *fields: Tensor) -> list[Tensor]:
        """Send this round's feedback, and return what was sent `rounds` rounds ago."""
        slot = (round % self.rounds).view(1)
        arrived = [ring.index_select(0, slot)[0] for ring in self.buffers()]
        for ring, field in zip(self.buffers(), fields, strict=True):
            ring.index_put_((slot,), field.unsqueeze(0))
        return arrived


class Rollout(nn.Module):
    """An agent and an environment, checked against each other once and then played in stretches.

    Its `state_dict()` holds both of them, and any feedback in transit. The arguments are those of `simulate`.
    """

    cursor: Tensor

    def __init__(
        self, agent: Agent, env: Environment, *, compile: bool = False, delay: int = 0, keep_contexts: bool = False
    ) -> None:
        super().__init__()
        checks.check_instance("agent", agent, Agent)
        checks.check_instance("env", env, Environment)
        self.agent, self.env, self._run = agent, env, Runner()
        drawn, features = _check_pair(agent, env)
        like, batch = agent.filter.arms, agent.filter.batch_shape
        self._set_delay(checks.check_count("delay", delay, minimum=0), drawn)
        absent = {"ess": not isinstance(agent.filter, ParticleFilter), "context": not keep_contexts}
        self.recorded = tuple(name for name in Result._fields if not absent.get(name))
        kinds = {"action": like.new_zeros(batch, dtype=torch.int64), "context": drawn.context}
        for name in self.recorded:
            kind = kinds.get(name, features[..., 0])
            self.register_buffer(name, kind.new_empty(_BLOCK, *kind.shape), persistent=False)
        self.register_buffer("cursor", like.new_zeros(1, dtype=torch.int64), persistent=False)
        if compile:
            self._run.enable()

    @property
    def compiled(self) -> bool:
        return self._run.enabled

    def compile_if_it_pays(self, rounds: int) -> bool:
        """Compile if the agent was compiled or `rounds` rounds would repay it, and say whether that happened."""
        self._run.enabled = self.agent.filter._run.enabled or compiling_pays(self.agent, rounds)
        try:
            self(0)
        except Exception as error:  # A user's class may be fine eagerly and still not be traceable.
            warnings.warn(f"running eagerly, since compiling failed: {type(error).__name__}: {error}", stacklevel=3)
            self._run.enabled = False
        return self.compiled

    def _set_delay(self, rounds: int, drawn: Round) -> None:
        """Keep the feedback in transit on the environment, so that it outlives one call to `simulate`."""
        present = getattr(self.env, "delay", None)
        if present is not None and present.rounds != rounds:
            raise ValueError(f"delay must stay {present.rounds} for this environment, which has feedback in transit")
        if present is None and rounds:
            like, batch = self.agent.filter.arms, self.env.batch_shape
            nothing = like.new_zeros(batch, dtype=torch.int64), like.new_full(batch, torch.nan)
            inputs = (torch.zeros_like(x) for x in (drawn.context, drawn.arm_features) if x is not None)
            self.env.delay = Delay(rounds, *nothing, *inputs)

    @torch.no_grad()
    def forward(self, rounds: int) -> Result:
        """Play `rounds` more rounds."""
        rounds, left = checks.check_count("rounds", rounds, minimum=0), self.env.rounds_left
        if left is not None and rounds > left:
            raise ValueError(f"rounds is {rounds}, but the environment has only {left} left")
        blocks = {name: self.get_buffer(name) for name in self.recorded}
        checks.check_memory("the result", rounds * sum(x[0].nbytes for x in blocks.values()), self.cursor.device)
        curves = {name: block.new_empty(rounds, *block.shape[1:]) for name, block in blocks.items()}
        with full_precision(self.cursor.device):
            play = self._run.replayable(Rollout._play, self)
            for first in range(0, rounds, _BLOCK):
                count = min(_BLOCK, rounds - first)
                self.cursor.zero_()
                play(count)
                for name, block in blocks.items():
                    curves[name][first : first + count] = block[:count]
        return Result._make(map(curves.get, Result._fields))

    def _play(self) -> tuple[()]:
        """Play one round in place. Nothing here reads a value back from the device."""
        agent, belief, drawn = self.agent, self.agent.filter, self.env()
        dtype = belief.arms.dtype
        features = agent.features(drawn.context).to(dtype)
        arm_features = None if drawn.arm_features is None else drawn.arm_features.to(dtype)
        mask = None if drawn.mask is None else drawn.mask & agent.available
        action, posterior, projection = agent.decide(features, mask, arm_features)
        estimate, spread = posterior.summary(action)

        def played(values: Tensor) -> Tensor:
            return values.gather(-1, action.unsqueeze(-1)).squeeze(-1).to(dtype)

        reward = played(drawn.rewards)
        best = torch.where(agent.available if mask is None else mask, drawn.means, -torch.inf).amax(-1).to(dtype)
        feedback = features, action, reward, 1.0, arm_features
        if (delay := getattr(self.env, "delay", None)) is not None:
            inputs = (x for x in (drawn.context, drawn.arm_features) if x is not None)
            late_action, late_reward, context, *rest = delay.exchange(self.env.round, action, reward, *inputs)
            late_arms = rest[0].to(dtype) if rest else None
            feedback, projection = (agent.features(context).to(dtype), late_action, late_reward, 1.0, late_arms), None
        (log_prob,) = belief.absorb(*feedback, projection=projection)
        agent.count(action)

        payoff = reward if drawn.payoffs is None else played(drawn.payoffs)
        ess = getattr(belief.live_state, "ess", None)
        outcome = Result(
            action, reward, payoff, best - played(drawn.means), best, estimate, spread, log_prob, ess, drawn.context
        )
        for name in self.recorded:
            block = self.get_buffer(name)
            block.index_put_((self.cursor,), getattr(outcome, name).unsqueeze(0).to(block.dtype))
        self.cursor.add_(1)
        return ()


def _check_pair(agent: Agent, env: Environment) -> tuple[Round, Tensor]:
    """Refuse an agent that doesn't fit `env`. Returns a trial round, which is then undone, and its features."""
    belief = agent.filter
    for name, ours, theirs in (
        ("num_arms", belief.num_arms, env.num_arms),
        ("batch_shape", tuple(belief.batch_shape), tuple(env.batch_shape)),
        ("device", belief.arms.device, env.key.device),
    ):
        if ours != theirs:
            raise ValueError(f"the agent's {name} is {ours}, but the environment's is {theirs}")
    if env.rounds_left == 0:
        raise ValueError("the environment has no rounds left")
    saved = env.state_dict()
    try:
        drawn = env()
    finally:
        env.load_state_dict(saved)
    for name in "means", "rewards":
        checks.check_shape(f"the environment's {name}", getattr(drawn, name), (*env.batch_shape, env.num_arms))
    features = belief.inputs.context(agent.features(drawn.context))[0]
    checks.check_shape("the environment's context", features, (*env.batch_shape, belief.dim))
    belief.inputs.arm_features(drawn.arm_features, ())
    likelihood = belief.likelihood
    drawn_from = getattr(env, "likelihood", None) or likelihood
    if (categories := drawn_from.num_categories or 2) > (likelihood.num_categories or 2):
        raise ValueError(f"the environment has {categories} categories, more than the agent's likelihood")
    if belief.validate_args:
        checks.check_rewards(
            drawn.rewards, likelihood.supports, f"{likelihood.support} for {type(likelihood).__name__}"
        )
    return drawn, features


def compiling_pays(agent: Agent, rounds: int) -> bool:
    """Guess whether `rounds` eager rounds would take longer than compiling does. The guess uses no clock."""
    belief = agent.filter
    values = sum(x.numel() for x in belief.live_state)
    calls = 2e-3 if belief.categories or isinstance(belief, AdaptiveFilter | ParticleFilter) else 6e-4
    return compiler_available() and rounds * (calls + 4e-9 * values) > _SECONDS_TO_COMPILE


def simulate(
    agent: Agent,
    env: Environment,
    rounds: int,
    compile: bool | None = None,
    *,
    delay: int = 0,
    keep_contexts: bool = False,
) -> Result:
    """Play `rounds` rounds, going on from where the agent and the environment stand.

    Args:
        compile: By default, compile if the agent was compiled, or if that pays and there is a compiler.
        delay: Each reward reaches the agent this many rounds late.
        keep_contexts: Whether the result holds the contexts too.
    """
    rounds = checks.check_count("rounds", rounds, minimum=0)
    rollout = Rollout(agent, env, compile=bool(compile), delay=delay, keep_contexts=keep_contexts)
    if compile is None:
        rollout.compile_if_it_pays(rounds)
    return rollout(rounds)
