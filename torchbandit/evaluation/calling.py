"""Put rows of a log to any agent: all at once to a plain `Agent`, and otherwise one at a time, as its protocol says."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torchbandit import checks
from torchbandit.agent import Agent
from torchbandit.base_agent import BaseAgent, arm_options
from torchbandit.compiling import full_precision
from torchbandit.decisions import Decisions
from torchbandit.filters import Posterior
from torchbandit.functional.linalg import one_hot
from torchbandit.modules import overrides


def checked(agent: BaseAgent, log: Decisions) -> Decisions:
    """Return `log` on the agent's device, with `N` rows in every field. A bad row is found before any is learned."""
    if agent.batch_shape:
        raise ValueError(f"a log evaluates one agent, but this one has batch_shape {tuple(agent.batch_shape)}")
    if log.propensities is None:
        raise ValueError("the log needs propensities: the logger's probability of each action")
    inputs = agent.inputs._replace(validate=True, casts_context=False, dtype=torch.float64)
    log = log.map(lambda x: x.to(inputs.device))
    if not isinstance(agent, Agent):
        inputs = inputs._replace(context_shape=checks.as_tensor("context", log.contexts, inputs.device).shape[1:])
    rows = inputs.check(log).with_dt()
    checks.check_shape("reward", rows.rewards, (rows.rewards.numel(),))
    left = on_offer(agent, rows).sum(1)
    checks.check_values("the number of arms that masks leaves", left, left > 0, "at least 1")
    return rows


def on_offer(agent: BaseAgent, rows: Decisions) -> Tensor:
    """Return `[R, A]`."""
    if (offer := rows.masks) is None:
        offer = rows.actions.new_ones(len(rows.actions), agent.num_arms, dtype=torch.bool)
    return offer & agent.available if isinstance(agent, Agent) else offer


def _takes_many(agent: BaseAgent) -> bool:
    return isinstance(agent, Agent) and not overrides(agent, Agent, "select", "update", "probabilities")


def _each(rows: Decisions) -> Iterator[tuple[Decisions, dict[str, Any]]]:
    for row in map(rows.take, range(len(rows.actions))):
        yield row, arm_options(row.arm_features)


def posterior(agent: Agent, rows: Decisions) -> Posterior:
    with full_precision(rows.actions.device):
        return agent.posterior_at(*agent.acting_inputs(rows.contexts, rows.arm_features))


def select(agent: BaseAgent, rows: Decisions) -> Tensor:
    if isinstance(agent, Agent) and _takes_many(agent):  # Not `select`, which would compile for each number of rows.
        return agent.decide(posterior(agent, rows), on_offer(agent, rows))
    with torch.enable_grad():
        return torch.stack([agent.checked_select(row.contexts, row.masks, options) for row, options in _each(rows)])


def probabilities(agent: BaseAgent, rows: Decisions, samples: int, known: Posterior | None = None) -> Tensor:
    """Return `[R, A]`, in float64. `known` is the agent's posterior for these rows, if it is at hand."""
    if isinstance(agent, Agent) and _takes_many(agent):
        return agent.chances(posterior(agent, rows) if known is None else known, on_offer(agent, rows), samples)
    if isinstance(agent, Agent) and agent.only_selects:  # One choice is an unbiased estimate of its probabilities.
        return one_hot(select(agent, rows), agent.num_arms).T.double()
    name = f"{type(agent).__name__}.probabilities"
    with torch.enable_grad():
        found = [agent.probabilities(row.contexts, row.masks, **options) for row, options in _each(rows)]
    chances = torch.stack([checks.as_tensor(name, x, rows.actions.device, torch.float64).detach() for x in found])
    checks.check_shape(name, chances[0], (agent.num_arms,))
    checks.check_values(name, chances, chances >= 0, "at least 0")
    total = (chances * on_offer(agent, rows)).sum(1)
    checks.check_values(f"the sum of {name} over the arms on offer", total, (total - 1).abs() < 1e-3, "1")
    return chances


def update(agent: BaseAgent, rows: Decisions) -> None:
    if _takes_many(agent):
        agent.update(rows.contexts, rows.actions, rows.rewards, rows.dt, arm_features=rows.arm_features)
        return
    for row, options in _each(rows):
        with torch.enable_grad():
            if row.rewards.isnan():
                agent.advance(float(row.dt))
            else:
                reward = row.rewards.to(row.contexts.dtype) if row.contexts.is_floating_point() else row.rewards
                agent.update(row.contexts, row.actions, reward, float(row.dt), **options)
