"""One agent of a comparison."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn

from torchbandit.agent import Agent
from torchbandit.base_agent import BaseAgent
from torchbandit.envs import Environment, TableBandit
from torchbandit.learning import OnlineLearner
from torchbandit.simulation import Result, Rollout
from torchbandit.training.curves import Curves
from torchbandit.training.metrics import learned_values

_LEARNING_COST = 8  # An eager round with its share of the retraining costs about this many without.


def needs_learner(agent: BaseAgent) -> bool:
    """Say whether `agent` has parameters for an `OnlineLearner` to train. Any but an `Agent` trains its own."""
    return isinstance(agent, Agent) and any(x.requires_grad for x in agent.parameters())


def copy_of(env: Environment) -> Environment:
    """Return a copy that will make the same draws. A table's rows never change, so it shares them."""
    rows = (env.contexts, env.labels) if isinstance(env, TableBandit) else ()
    return copy.deepcopy(env, {id(x): x for x in rows})


class Player(nn.Module):
    """One agent, with its own copy of the environment, its curves, and its learner if it has one."""

    def __init__(self, rollout: Rollout, learner: OnlineLearner | None, curves: Curves) -> None:
        super().__init__()
        self.rollout, self.learner, self.curves = rollout, learner, curves

    def shared_parameters(self) -> list[nn.Parameter]:
        """Return what is trained and is common to all replicas, and so must be the same in every process."""
        return [] if self.learner is None else self.learner.optimising.shared

    def choose_path(self, rounds: int, asked: bool | None, before: bool | None) -> bool:
        """Compile as the user `asked`, or else as the run did `before`, or else if that pays. Say whether it was."""
        rollout = self.rollout
        if asked is None and before is None:
            cost = 1 if self.learner is None else 0 if rollout.is_wide else _LEARNING_COST
            rollout.compile_if_it_pays(rounds * cost)
        elif asked or (before and asked is None):
            rollout.compile(required=bool(asked))
            try:
                rollout(0)
            except Exception as error:
                cause = f"{type(error).__name__}: {error}".splitlines()[0]
                raise ValueError(f"this run can't be compiled, so set compile to auto ({cause})") from error
        if self.learner is not None and rollout.compiled:
            self.learner.agent.filter.compile()
        return rollout.compiled

    def play_until(self, end: int, processes: int, average: Callable[[Tensor], Tensor]) -> None:
        """Play up to round `end`, and retrain whenever that is due. `average` takes a mean over the `processes`.

        Each process's learner falls due at its own rounds, so results are pooled only once they have all got there.
        """
        learner, count, played, results = self.learner, end - self.curves.done, 0, []
        unread = self.rollout.env.key.new_full((count,), torch.nan, dtype=torch.float64)
        measured = {} if learner is None else {tag: unread.clone() for tag in ("learner/loss", "learner/gradient_norm")}

        def average_gradients(_: list[nn.Parameter]) -> None:
            for parameter in self.shared_parameters():
                parameter.grad = average(parameter.grad)  # type: ignore[arg-type]

        while played < count:
            result = self.rollout(min(count - played, count if learner is None else learner.rounds_until_due()))
            results.append(result._replace(context=None, arm_features=None))
            played += len(result.action)
            if learner is not None:
                learner.observe(result)
                if not learner.rounds_until_due():
                    steps, loss = int(learner.steps_taken), learner.learn(average_gradients)
                    if learner.steps_taken > steps:
                        measured["learner/loss"][played - 1] = loss.mean()
                        measured["learner/gradient_norm"][played - 1] = learner.gradient_norm.mean()
        for tag, values in learned_values(self.rollout.agent).items():
            measured[tag] = torch.cat([unread[1:], values.detach().mean().view(1)])
        whole = (x[0] if len(x) == 1 or x[0] is None else torch.cat(x) for x in zip(*results, strict=True))
        self.curves.add(Result._make(whole), measured, processes, average)
