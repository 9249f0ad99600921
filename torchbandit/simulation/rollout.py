"""The loop that plays an agent against an environment."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from torchbandit import checks
from torchbandit.agent import Agent
from torchbandit.base_agent import BaseAgent, arm_options
from torchbandit.compiling import Runner, compiler_available, full_precision
from torchbandit.envs import Environment, Round
from torchbandit.filters import stepping
from torchbandit.modules import rename_keys
from torchbandit.simulation.block_kinds import WideBlocks, blocks_for
from torchbandit.simulation.blocks import Blocks, DrawsAhead
from torchbandit.simulation.delay import Delay
from torchbandit.simulation.records import Records
from torchbandit.simulation.result import TOLD, Result

_STRETCH = 128  # Rounds recorded between two copies into the result. It is fixed, so the rounds never shape a graph.
_SECONDS_TO_COMPILE = 15.0
_in_transit: WeakKeyDictionary[Environment, Delay] = WeakKeyDictionary()  # What one rollout leaves for the next.
# Working space, which no copy or checkpoint needs.
_blocks: WeakKeyDictionary[nn.Module, tuple[Blocks, DrawsAhead]] = WeakKeyDictionary()


class Rollout(nn.Module):
    """An agent and an environment, checked against each other once and then played in stretches.

    Its `state_dict()` holds both of them, and any feedback in transit. The arguments are those of `simulate`.
    """

    def __init__(
        self, agent: BaseAgent, env: Environment, *, compile: bool = False, delay: int = 0, keep_contexts: bool = False
    ) -> None:
        super().__init__()
        checks.check_instance("agent", agent, BaseAgent)
        checks.check_instance("env", env, Environment)
        self.agent, self.env, self._run = agent, env, Runner()
        drawn, delay = _check_pair(agent, env), checks.check_count("delay", delay, minimum=0)
        self.in_transit = _in_transit.get(env)
        if self.in_transit is not None and self.in_transit.rounds != delay:
            raise ValueError(
                f"delay must stay {self.in_transit.rounds} for this environment, which has feedback in transit"
            )
        dtype = agent.filter.arms.dtype if isinstance(agent, Agent) else env.like.dtype
        if self.in_transit is None and delay:
            self.in_transit = _in_transit[env] = Delay(delay, drawn, dtype)
        number = env.like.new_zeros(env.batch_shape, dtype=dtype)
        kinds = dict.fromkeys(Result._fields[:8], number) | {"action": number.long(), "ess": _sample_size(agent)}
        kept = {"context": drawn.context, "arm_features": drawn.arm_features} if keep_contexts else {}
        self.records = Records(_STRETCH, kinds | kept)
        self.recorded = self.records.names
        if compile:
            self.compile(required=True)

    @property
    def compiled(self) -> bool:
        return self._run.enabled

    @property
    def plain_agent(self) -> Agent | None:
        """The agent, if its round is made of parts that can be traced. Any other is called through its own methods."""
        return self.agent if isinstance(self.agent, Agent) and self.agent.is_plain else None

    @property
    def block(self) -> int:
        """The rounds that are played together. Calls that are multiples of this round alike, however a run is cut."""
        kind = self._block_kind
        return 1 if kind is None else kind.size_for(self.agent.filter)  # type: ignore[arg-type]

    @property
    def is_wide(self) -> bool:
        """Whether most of the work is large matrix products, which compiling doesn't speed up."""
        return self._block_kind is WideBlocks

    @property
    def _block_kind(self) -> type[Blocks] | None:
        agent = self.plain_agent
        return None if agent is None or self.in_transit is not None else blocks_for(agent)

    def compile(self, required: bool = False) -> None:  # type: ignore[override]
        """Compile the round when it is next played. Unless that is `required`, a failure warns and play goes on."""
        if self.plain_agent is not None:
            self._run.enable(required)
        elif required:
            warnings.warn(
                f"running eagerly, since {type(self.agent).__name__} has its own select or update", stacklevel=3
            )

    def compile_if_it_pays(self, rounds: int) -> bool:
        """Compile if the agent was compiled or `rounds` rounds would repay it, and say whether that happened."""
        agent = self.plain_agent
        if agent is not None and (agent.filter.compiled or _compiling_pays(agent, rounds, self.is_wide)):
            self.compile()
            self(0)
        return self.compiled

    @torch.no_grad()
    def forward(self, rounds: int) -> Result:
        """Play `rounds` more rounds."""
        rounds, left = checks.check_count("rounds", rounds, minimum=0), self.env.rounds_left
        if left is not None and rounds > left:
            raise ValueError(f"rounds is {rounds}, but the environment has only {left} left")
        agent, device, examples = self.plain_agent, self.env.key.device, self.records.first(1)
        checks.check_memory("the result", rounds * sum(x.nbytes for x in examples.values()), device)
        curves = {name: x.new_empty(rounds, *x.shape[1:]) for name, x in examples.items()}
        with (
            self._run.lock,
            nullcontext() if agent is None else agent.lock,
            full_precision(device),
            self._way_to_play(agent, rounds) as (size, play),
        ):
            for first in range(0, max(rounds, 1), size):
                with nullcontext() if agent is None else torch.inference_mode():
                    played = play(min(size, rounds - first))
                for name, curve in curves.items():
                    curve[first : first + size] = played[name]
        if self.in_transit is not None:
            curves["delay"] = torch.full((), self.in_transit.rounds, device=device).expand_as(curves["action"])
        return Result._make(map(curves.get, Result._fields))

    @contextmanager
    def _way_to_play(self, agent: Agent | None, rounds: int) -> Iterator[tuple[int, Callable[[int], dict[str, Any]]]]:
        """Give the most rounds to play at once, and the call that plays them."""
        run, kind = Runner() if agent is None else self._run, self._block_kind
        if agent is None or kind is None or 0 < rounds < kind.fewest_rounds:
            yield _STRETCH, lambda count: self.records.fill(count, run, Rollout._play, self)
            return
        if self not in _blocks or not _blocks[self][0].fits(agent):
            with torch.inference_mode(False), torch.no_grad():  # They will be written to in any mode.
                _blocks[self] = kind(agent), DrawsAhead(self.env, self.block)
        blocks, ahead = _blocks[self]
        with blocks.playing():
            yield blocks.size, lambda count: _outcome(*blocks(ahead(count, run), run))

    def _play(self) -> tuple[()]:
        """Play one round in place. With a plain agent, nothing here reads a value back from the device."""
        drawn, agent = self.env(), self.plain_agent
        offer = drawn.mask
        if isinstance(self.agent, Agent):
            offer = self.agent.available if offer is None else offer & self.agent.available
            drawn = drawn if drawn.mask is None else drawn._replace(mask=offer)
        told = self._call_agent(drawn) if agent is None else self._step_agent(agent, drawn)
        outcome = _outcome(drawn._replace(mask=offer), dict(zip(TOLD, told, strict=True)))
        return self.records.append({**outcome, "ess": _sample_size(self.agent) if "ess" in self.recorded else None})

    def _step_agent(self, agent: Agent, drawn: Round) -> tuple[Tensor, ...]:
        """Return the action, the reward, and the agent's estimate, spread and log probability."""
        features, arm_features = agent.acting_inputs(drawn.context, drawn.arm_features)
        action = learned = agent.decide(posterior := agent.posterior_at(features, arm_features), drawn.mask)
        reward = arrived = _at(drawn.rewards, action).to(features.dtype)
        summary = posterior.summary(action)
        if self.in_transit is not None:
            context, learned, arrived, arm_features = self.in_transit.exchange(self.env.round, drawn, action, reward)
            features, arm_features = agent.acting_inputs(context, arm_features)
        log_prob = stepping.update(agent.filter, features, learned, arrived, 1.0, arm_features)
        agent.count(action)
        return action, reward, *summary, *log_prob

    def _call_agent(self, drawn: Round) -> tuple[Tensor, ...]:
        """The same through the agent's own `select` and `update`, which may need gradients."""
        agent, context, arm_features = self.agent, drawn.context, drawn.arm_features
        with torch.enable_grad():
            action = learned = agent.checked_select(context, drawn.mask, arm_options(arm_features))
        reward = arrived = _at(drawn.rewards, action)
        unknown = torch.full_like(reward, torch.nan, dtype=self.records.get_buffer("reward").dtype)
        summary = unknown.expand(2, *reward.shape)
        if isinstance(agent, Agent):
            summary = torch.stack(agent.posterior_at(*agent.acting_inputs(context, arm_features)).summary(action))
        if self.in_transit is not None:
            context, learned, arrived, arm_features = self.in_transit.exchange(self.env.round, drawn, action, reward)
            if arrived.isnan().all():
                agent.advance(1.0)
                return action, reward, *summary, torch.zeros_like(unknown)
        with torch.enable_grad():
            log_prob = agent.update(context, learned, arrived, **arm_options(arm_features))
        told = isinstance(log_prob, Tensor) and log_prob.shape == reward.shape
        return action, reward, *summary, log_prob.detach() if told else unknown  # type: ignore[union-attr]

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        rename_keys(state_dict, f"{prefix}env.delay.field_", f"{prefix}in_transit.field_")
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _outcome(drawn: Round, told: dict[str, Tensor]) -> dict[str, Any]:
    """Return the fields of a `Result`, for one round or for many."""
    action, reward = told["action"], told["reward"]
    best = (drawn.means if drawn.mask is None else torch.where(drawn.mask, drawn.means, -torch.inf)).amax(-1)
    payoff = reward if drawn.payoffs is None else _at(drawn.payoffs, action)
    regret = best.to(told["log_prob"].dtype) - _at(drawn.means, action)
    return {**drawn._asdict(), **told, "payoff": payoff, "regret": regret, "best_reward": best}


def _at(values: Tensor, action: Tensor) -> Tensor:
    return values.gather(-1, action.unsqueeze(-1)).squeeze(-1)


def _sample_size(agent: BaseAgent) -> Tensor | None:
    return getattr(agent.filter.live_state.belief, "ess", None) if isinstance(agent, Agent) else None


def _check_pair(agent: BaseAgent, env: Environment) -> Round:
    """Refuse an agent that doesn't fit `env`. Returns the coming round."""
    inputs, placed = agent.inputs, any(True for _ in (*agent.buffers(), *agent.parameters()))
    for name, ours, theirs in (
        ("num_arms", agent.num_arms, env.num_arms),
        ("batch_shape", tuple(agent.batch_shape), tuple(env.batch_shape)),
        ("device", inputs.device if placed else env.key.device, env.key.device),
    ):
        if ours != theirs:
            raise ValueError(f"the agent's {name} is {ours}, but the environment's is {theirs}")
    if env.rounds_left == 0:
        raise ValueError("the environment has no rounds left")
    drawn = env.peek()
    for name in "means", "rewards":
        checks.check_shape(f"the environment's {name}", getattr(drawn, name), (*env.batch_shape, env.num_arms))
    if isinstance(agent, Agent) and agent.is_plain:
        belief, (features, arm_features) = agent.filter, agent.acting_inputs(drawn.context, drawn.arm_features)
        checks.check_shape(
            "the environment's context", belief.inputs.context(features)[0], (*env.batch_shape, belief.dim)
        )
        belief.inputs.arm_features(arm_features, ())
        likelihood = belief.likelihood
        drawn_from = getattr(env, "likelihood", None) or likelihood
        if (categories := drawn_from.num_categories or 2) > (likelihood.num_categories or 2):
            raise ValueError(f"the environment has {categories} categories, more than the agent's likelihood")
        if inputs.validate:
            checks.check_rewards(drawn.rewards, inputs.supports, f"{inputs.support} for {type(likelihood).__name__}")
    return drawn


def _compiling_pays(agent: Agent, rounds: int, wide: bool) -> bool:
    """Guess whether `rounds` eager rounds would take longer than compiling does. The guess uses no clock."""
    belief = agent.filter.live_state.belief
    calls = 2e-3 if agent.filter.categories or len(belief) > 2 else 6e-4  # A richer belief takes more calls.
    # A GPU has little to do, but an eager round launches hundreds of kernels.
    seconds = 8 * calls if agent.key.is_cuda else calls + 4e-9 * sum(x.numel() for x in belief) * (not wide)
    return compiler_available() and rounds * seconds > _SECONDS_TO_COMPILE


def simulate(
    agent: BaseAgent,
    env: Environment,
    rounds: int,
    compile: bool | None = None,
    *,
    delay: int = 0,
    keep_contexts: bool = False,
) -> Result:
    """Play `rounds` rounds, going on from where the agent and the environment stand.

    Args:
        compile: By default, compile if the agent was compiled, or if that pays, and go on eagerly if it fails.
        delay: Each reward reaches the agent this many rounds late. Those in transit arrive in the next call.
        keep_contexts: Whether the result holds the contexts too, and any arm features.
    """
    rounds = checks.check_count("rounds", rounds, minimum=0)
    rollout = Rollout(agent, env, compile=bool(compile), delay=delay, keep_contexts=keep_contexts)
    if compile is None:
        rollout.compile_if_it_pays(rounds)
    return rollout(rounds)
