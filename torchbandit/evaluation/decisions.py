"""A log as tensors, checked against the agent that is to be evaluated on it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchbandit import checks
from torchbandit.agent import Agent
from torchbandit.data import Log


class Decisions(NamedTuple):
    """`N` logged decisions in time order, as tensors, arrays or lists."""

    contexts: Any  # [N, d], or [N, *context_shape] for an agent with an encoder
    actions: Any  # [N]
    rewards: Any  # [N], NaN where not observed
    propensities: Any  # [N]: the logger's probability of each action
    dt: Any = 1.0  # A number or [N]: the time to the next row
    masks: Any = None  # [N, A]: True for the arms that were on offer
    arm_features: Any = None  # [A, k] or [N, A, k], for shared weights

    def take(self, rows: slice | Tensor) -> "Decisions":
        return Decisions(*(None if column is None else column[rows] for column in self))


def checked_decisions(log: Log | Decisions, agent: Agent) -> Decisions:
    """Return `log` on the agent's device, with `N` rows in every field. A bad row is found before any is learned."""
    if isinstance(log, Log):
        log = Decisions(log.contexts, log.actions, log.rewards, log.propensities, log.dt)
    checks.check_instance("log", log, Decisions)
    belief = agent.filter
    if belief.batch_shape:
        raise ValueError(f"a log evaluates one agent, but this one has batch_shape {tuple(belief.batch_shape)}")
    inputs = belief.inputs._replace(validate=True)
    log = Decisions(*(x.to(inputs.device) if isinstance(x, Tensor) else x for x in log))

    propensities = checks.as_tensor("propensities", log.propensities, inputs.device, torch.float64)
    rows = propensities.numel()
    checks.check_shape("propensities", propensities, (rows,))
    checks.check_values("propensities", propensities, (propensities > 0) & (propensities <= 1), "in (0, 1]")

    contexts = checks.as_tensor("contexts", log.contexts, inputs.device)
    shape = (belief.dim,) if agent.encoder is None else agent.context_shape or contexts.shape[-1:]
    checks.check_shape("contexts", contexts, (rows, *shape))
    checks.check_finite("contexts", contexts)

    # The filter checks the rest. Its contexts have no width here, so that the real ones are not copied.
    given = propensities.new_empty(rows, 0), log.actions, log.rewards, log.dt, log.arm_features
    rounds = inputs._replace(dim=0, dtype=torch.float64).rounds(given, belief.likelihood, belief.dynamics)

    masks = None if log.masks is None else checks.as_tensor("masks", log.masks, inputs.device)
    if masks is not None:
        if masks.dtype != torch.bool:
            raise TypeError(f"masks must be boolean, with True for an available arm, got {masks.dtype}")
        checks.check_shape("masks", masks, (rows, inputs.num_arms))
        offered = (masks & agent.available).sum(1)
        checks.check_values("the number of arms that masks leaves", offered, offered > 0, "at least 1")
        was_offered = masks.gather(1, rounds.action[:, None])[:, 0]
        checks.check_values("actions", rounds.action, was_offered, "an arm that masks has on offer")
    dt = torch.ones_like(propensities) * rounds.dt
    return Decisions(contexts, rounds.action, rounds.reward, propensities, dt, masks, rounds.arm_features)
