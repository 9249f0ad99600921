"""Put a service's requests to an agent. One row for a plain `Agent` is one function, which compiles to one graph."""

import copy
import math
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from torchbandit import checks
from torchbandit.agent import Agent
from torchbandit.base_agent import BaseAgent
from torchbandit.compiling import Runner
from torchbandit.decisions import Decisions
from torchbandit.evaluation import calling
from torchbandit.filters import Filter, stepping
from torchbandit.filters.storage import overwrite
from torchbandit.modules import overrides

_SAMPLES = 1 << 18  # The decisions that are counted for a propensity that has no formula


class Requests:
    """Calls `agent`, whose `lock` the caller holds. `dt` passes first, and bad input is refused before it does.

    If the agent is not `timed`, `dt` is 0, and one unit passes after each row that it learns.
    """

    def __init__(self, agent: BaseAgent, timed: bool) -> None:
        self.agent, self.timed, self._run, self._asked_to_compile = agent, timed, Runner(), False

    @property
    def lock(self) -> AbstractContextManager[Any]:
        return self.agent.lock if isinstance(self.agent, Agent) else self._run.lock

    def choose_one(self, context: list[float], mask: list[bool], dt: float) -> tuple[int, float]:
        """Return an arm and its propensity."""
        found = self._runner().shortcut(_choose, context, mask, dt)
        if found is None:
            if not self._is_one_function():
                return self.choose(torch.tensor([context], dtype=torch.float32), mask, dt)[0]
            offer = torch.tensor(mask, device=self.agent.inputs.device)
            found = self._infer(_choose, context, offer, dt=dt, accepts=lambda _, __, dt: dt <= checks.LARGEST_INPUT)
        action, chance = found.tolist()
        return int(action), chance

    def learn_one(self, context: list[float], action: int, reward: float, dt: float) -> None:
        if self._runner().shortcut(_learn, context, action, reward, dt) is not None:
            return
        if not self._is_one_function():
            self.learn(torch.tensor([context], dtype=torch.float32), [action], [reward], [dt])
            return
        inputs = self.agent.inputs

        def accepts(_: Any, __: Any, reward: float, dt: float) -> bool:
            return checks.is_reward(inputs.supports, reward) and dt <= checks.LARGEST_INPUT

        outcome = checks.as_tensor("reward", reward, inputs.device, inputs.dtype)
        if inputs.validate and not checks.is_reward(inputs.supports, reward):
            checks.check_rewards(outcome, inputs.supports, inputs.support)
        self._infer(_learn, context, torch.tensor(action, device=inputs.device), outcome, dt=dt, accepts=accepts)

    def choose(self, contexts: Tensor, mask: list[bool], dt: float) -> list[tuple[int, float]]:
        if dt:
            self.agent.advance(dt)
        chances = self.chances(contexts, mask)
        with torch.no_grad():
            actions = calling.select(self.agent, self._rows(contexts, mask))
        return list(zip(actions.tolist(), chances.gather(1, actions[:, None])[:, 0].tolist(), strict=True))

    def chances(self, contexts: Tensor, mask: list[bool]) -> Tensor:
        """Return `[R, A]`."""
        agent, rows = self.agent, self._rows(contexts, mask)
        if not isinstance(agent, Agent) or overrides(agent, Agent, "probabilities"):
            return calling.probabilities(agent, rows, _SAMPLES)
        if agent.only_selects:
            return torch.stack([agent.probabilities(context, rows.masks[0]) for context in rows.contexts])
        return agent.probabilities(rows.contexts, rows.masks, samples=_SAMPLES)

    def learn(self, contexts: Tensor, actions: Any, rewards: Any, steps: Any) -> None:
        """`steps [R]` pass before each row."""
        inputs = self.agent.inputs._replace(context_shape=contexts.shape[1:])
        rows = inputs.check(Decisions(contexts.to(inputs.device), actions, rewards, dt=steps if self.timed else 1.0))
        rows = rows.with_dt()
        if self.timed:
            self.agent.advance(float(rows.dt[0]))
            rows = rows._replace(dt=torch.cat([rows.dt[1:], rows.dt.new_zeros(1)]))
        calling.update(self.agent, rows)

    def compile(self, context: list[float]) -> None:
        """Build both graphs on a copy of the agent, and only then use them, so that no request waits."""
        if not self._is_one_function():
            cause = "it is not a plain Agent, or its dynamics cross a gap one round at a time"
            warnings.warn(f"this agent's requests stay eager, since {cause}", stacklevel=3)
            return
        with self.lock:
            rehearsal = Requests(copy.deepcopy(self.agent), self.timed)
        rehearsal._enable()
        rehearsal.choose_one(context, [True] * rehearsal.agent.num_arms, 0.0)
        rehearsal.learn_one(context, 0, math.nan, 0.0)
        if rehearsal._run.enabled:
            with self.lock:
                self._enable()

    def _enable(self) -> None:
        self._run, self._asked_to_compile = Runner(), True
        self._run.enable()

    def _runner(self) -> Runner:
        """Follow the agent, if it has been compiled since."""
        if not self._asked_to_compile and isinstance(self.agent, Agent) and self.agent.filter.compiled:
            self._enable()
        return self._run

    def _rows(self, contexts: Tensor, mask: list[bool]) -> Decisions:
        contexts = contexts.to(self.agent.inputs.device)
        masks = torch.tensor(mask, device=contexts.device).expand(len(contexts), -1)
        return Decisions(contexts, contexts.new_zeros(len(contexts), dtype=torch.int64), None, masks=masks)

    def _is_one_function(self) -> bool:
        agent = self.agent
        if not (isinstance(agent, Agent) and agent.is_plain):
            return False
        own = overrides(agent, Agent, "probabilities", "advance") or overrides(agent.filter, Filter, "advance")
        return not (own or (self.timed and agent.filter.dynamics.whole_rounds))

    def _infer(
        self, function: Any, context: list[float], *rest: Tensor, dt: float, accepts: Callable[..., bool]
    ) -> Tensor:
        device = rest[0].device
        if dt > checks.LARGEST_INPUT:
            self.agent.inputs.dt(dt, ())
        gap = torch.scalar_tensor(dt, dtype=torch.float64, device=device)
        tensors = torch.tensor(context, dtype=torch.float32, device=device), *rest, gap
        return self._run.infer(function, self.agent, *tensors, self.timed, accepts=accepts)


def _choose(agent: Agent, context: Tensor, mask: Tensor, dt: Tensor, timed: bool) -> tuple[Tensor]:
    """Return the arm and its propensity, in one float64 tensor."""
    posterior = agent.posterior_at(_features_at(agent, context, dt if timed else None), None)
    chances = agent.chances(posterior, mask, _SAMPLES)
    action = agent.decide(posterior, mask).unsqueeze(0)
    return (torch.cat([action.double(), chances.gather(0, action).double()]),)


def _learn(agent: Agent, context: Tensor, action: Tensor, reward: Tensor, dt: Tensor, timed: bool) -> tuple[Tensor]:
    return agent.learn(_features_at(agent, context, dt if timed else None), action, reward, float(not timed), None)


def _features_at(agent: Agent, context: Tensor, dt: Tensor | None) -> Tensor:
    """Encode the context, and let `dt` pass."""
    features, belief = agent.acting_inputs(context, None)[0], agent.filter
    checks.check_shape("the encoder's output", features, (belief.dim,))
    if dt is not None:
        now = belief.live_state
        overwrite(now.tensors(), stepping.predict(belief, now, dt).tensors())
    return features
