"""How a `NeuralAgent` is trained. docs/learning.md gives the reasons, and docs/real-data.md the evidence."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar

import torch
from torch import Tensor, nn

from torchbandit.agent import Agent
from torchbandit.compiling import full_precision
from torchbandit.decisions import Decisions
from torchbandit.learning import nystrom, windows
from torchbandit.learning.history import parts, pick_rows, spaced
from torchbandit.learning.kernel import START, DeepKernel, standardised
from torchbandit.learning.kernel_model import KernelModel, played_arm
from torchbandit.learning.neural import NeuralAgent
from torchbandit.learning.trainer import EncoderTrainer, Plan, evaluating
from torchbandit.learning.windows import Window

_SETTINGS_RATE, _DRIFT_RATE = 0.05, 0.3  # Adam's rates. These are logarithms, and the drift has the furthest to go.
_STEPS_FOR_EACH_OF_THE_SETTINGS = 4  # The network has further to go, and its steps cost less.
_SHARES = (0.0, 0.3, 0.8)
_RANKING_SCALE, _RANKING_NOISE, _SHARPNESS = 0.5, 0.2, 2.0  # Of the network's outputs, and of standardised rewards.
_FEWEST_ROUNDS, _MOST_CANDIDATES, _ROWS_AT_ONCE = 16, 4096, 1024
_JUMP_WINDOW, _JUMP_EVIDENCE, _MOST_EVIDENCE_A_ROUND = 256, 30.0, 3.0  # The last two are log Bayes factors.


def trainer_for(agent: Agent) -> type[EncoderTrainer]:
    return KernelTrainer if isinstance(agent, NeuralAgent) else EncoderTrainer


@contextmanager
def _frozen(module: nn.Module) -> Iterator[None]:
    trained = [x.requires_grad_(False) for x in module.parameters() if x.requires_grad]
    try:
        yield
    finally:
        for x in trained:
            x.requires_grad_(True)


class KernelTrainer(EncoderTrainer):
    """Trains a `DeepKernel`, the noise and the drift on windows of a log, under the exact kernel."""

    plan: ClassVar = Plan(1024, steps=40, window=384, weight_decay=1.0, growth=0.3, first_interval=2, jump_interval=64)
    gains: Tensor  # [B, shares]: how much better than none each share of the network has predicted new rounds
    gain_variances: Tensor
    restarted: Tensor  # [B]

    def __init__(self, agent: Agent, window: int | None = None) -> None:
        super().__init__(agent, window)
        self.model = KernelModel(agent)
        if not windows.is_kalman(agent.filter):  # The filter itself runs, row by row, with a feature for each row.
            self.window = min(window or self.window // 3, self.kernel.dim - 1)
        for name in "gains", "gain_variances":
            self.register_buffer(name, self.kernel.unit.new_zeros(len(self.kernel.unit), len(_SHARES)))
        self.register_buffer("restarted", torch.zeros_like(self.kernel.unit, dtype=torch.bool))

    @property
    def kernel(self) -> DeepKernel:
        return self.model.kernel

    def options(self, name: str) -> dict[str, float]:
        if name.startswith("encoder.networks."):
            return {}
        return {"lr": _DRIFT_RATE if name.startswith("filter.dynamics.") else _SETTINGS_RATE, "weight_decay": 0.0}

    def own_parameters(self) -> set[nn.Parameter]:
        return super().own_parameters() | set(self.kernel.parameters())

    def prepare(self, log: Decisions, start: Tensor, first_new: int, held_out: int = 0) -> bool:
        inputs, rounds = self.model.rounds(log, start)
        count = len(inputs) - held_out
        self.inputs, self.rounds = inputs[:count], rounds.take(slice(count))
        self.first_new = 0 if held_out or first_new >= count else first_new
        self.steps = 0
        self.varying = self.rounds.varying(self.agent.filter.weight_sets)
        # Just after a jump there are too few rounds to judge the network by, or to train it on.
        self.settled = ~self.restarted | (self.rounds.observed.sum(0) >= _JUMP_WINDOW)
        with evaluating(self.agent):
            self.completed = self._complete(log.take(slice(count)))
            self.model.measure(self.rounds)
            self.kernel.measure(self.inputs)
            self.learned = standardised(self.kernel.all_outputs(inputs)).transpose(0, 1)
            if count > _FEWEST_ROUNDS and first_new < len(inputs):
                self._choose_share(inputs, rounds, first_new)
        return count >= _FEWEST_ROUNDS

    def loss(self) -> Tensor:
        """Return the settings' latest loss. Its gradient is the network's, and at some steps the settings' too."""
        trains_network = any(x.requires_grad for x in self.kernel.networks.parameters())
        window = self.rounds.of_some_arms(self.varying, self.window)
        if self.steps % _STEPS_FOR_EACH_OF_THE_SETTINGS == 0 or not trains_network:
            with full_precision(self.inputs.device):
                self.latest_loss = self._settings_loss(window)
        loss, self.latest_loss, self.steps = self.latest_loss, self.latest_loss.detach(), self.steps + 1
        if trains_network:
            batch = window if self.completed is None else self.rounds.at_random(self.window // 2)
            outputs = self.kernel.outputs(pick_rows(self.inputs, batch.rows))
            with full_precision(self.inputs.device):
                own = self.network_loss(outputs, batch)
            loss = loss + (own - own.detach()) * self.settled
        return loss.view(self.agent.batch_shape)

    def network_loss(self, outputs: Tensor, window: Window) -> Tensor:
        """Return `[B]`: the loss of a filter on the network's `outputs [B, n, k]` alone, with settings that are fixed.

        The settings must not follow it, since a network can fit the rounds that it is trained on too well.
        """
        points = standardised(outputs) * (1.0 if self.completed is None else _RANKING_SCALE)
        amplitudes = outputs.new_tensor([START]).exp()
        gram = nystrom.kernel(points, points, amplitudes) + amplitudes[0, 2].square()
        if self.completed is None:
            filter, level, unit = self.agent.filter, self.model.level.detach(), self.kernel.unit[:, None, None]
            with _frozen(filter):
                centred = window._replace(rewards=window.rewards - level)
                return -windows.log_probs(filter, unit.square() * gram, centred).mean(0)
        observed, identity = window.observed.T.unsqueeze(-1), torch.eye(gram.shape[-1]).to(gram)
        rewards = self.every_reward(window)
        predicted = windows.leave_one_out(gram * (observed & observed.mT) + _RANKING_NOISE * identity, rewards)
        return self.ranking_loss(predicted, rewards, window)

    def every_reward(self, window: Window) -> Tensor:
        """Return every arm's seen or estimated reward `[B, n, A]`, with a mean square of 1."""
        # Early estimates hardly vary. At their own scale, they would be fitted best by a network that is constant.
        assert self.completed is not None
        return standardised(pick_rows(self.completed, window.rows).transpose(0, 1)) * self.agent.num_arms**0.5

    def ranking_loss(self, predicted: Tensor, rewards: Tensor, window: Window) -> Tensor:
        """Return `[B]`: ListNet's cross-entropy (Cao et al., 2007) between softmaxes over the arms of `[B, n, A]`."""
        each = (_SHARPNESS * rewards).softmax(-1) * (_SHARPNESS * predicted).log_softmax(-1)
        return -(each.sum(-1) * window.observed.T).mean(1)

    def constrain(self) -> None:
        self.model.constrain()

    def finish(self, keeps_older: bool) -> None:
        with evaluating(self.agent):
            missed = self.kernel.choose_landmarks(self.inputs[spaced(len(self.inputs), _MOST_CANDIDATES)], keeps_older)
        self.model.fit_filter(missed)

    def find_jumps(self, log: Decisions) -> Tensor:
        """Compare each run of the last rounds given those before it with the same run given nothing.

        The second comes for every run at once, by filtering backwards. No one round can count for much, because
        rewards have heavier tails than their likelihood.
        """
        inputs, window = self.model.rounds(log.take(slice(-_JUMP_WINDOW, None)), 1.0)
        with evaluating(self.agent):
            points, log_probs = self.kernel.points(inputs), self.model.log_probs
            gains = log_probs(points.flip(1), window.reversed()) - log_probs(points, window).flip(0)
        evidence, last = gains.clamp(max=_MOST_EVIDENCE_A_ROUND).cumsum(0)[: (len(inputs) + 1) // 2].max(0)
        self.restarted |= evidence > _JUMP_EVIDENCE
        return torch.where(evidence > _JUMP_EVIDENCE, last + 1, 0).view(self.agent.batch_shape)

    def encode(self, log: Decisions) -> Decisions:
        if log.arm_features is None:
            return super().encode(log)
        one = super().encode(played_arm(log))
        return one._replace(actions=log.actions, arm_features=one.arm_features.expand(*log.arm_features.shape[:-1], -1))

    def landmarks(self) -> list[Decisions]:
        inputs, agent = self.kernel.landmarks, self.model.agent
        if not len(inputs):
            return []
        inputs = inputs.view(len(inputs), *agent.batch_shape, *inputs.shape[2:])
        actions = agent.plays.new_zeros(len(inputs), *agent.batch_shape)
        context, arms = agent.apart(inputs) if agent.arm_dim else (inputs, None)
        return [Decisions(context, actions, actions, arm_features=arms)]

    def _settings_loss(self, window: Window) -> Tensor:
        """Return `[B]`: minus the log posterior of the settings, for each round of a window of a few arms."""
        log_probs = self.model.log_probs(self._points(self.inputs, window, self.kernel.share), window)
        # Where the network counts, the rounds that it has fitted would show too little noise.
        scored = window.observed & ((window.rows >= self.first_new) | (self.kernel.share == 0))
        prior = self.model.penalty() / self.varying.sum(0).clamp(min=1)
        return prior - (log_probs * scored).sum(0) / scored.sum(0).clamp(min=1)

    def _points(self, inputs: Tensor, window: Window, share: Tensor) -> Tensor:
        """Embed a window's inputs, by the network as it was before this retraining."""
        learned = pick_rows(self.learned, window.rows).transpose(0, 1)
        return self.kernel.embed(pick_rows(inputs, window.rows), learned, share)

    def _complete(self, log: Decisions) -> Tensor | None:
        """Return every arm's reward `[T, B, A]`: the one that was seen, and the belief's estimates of the others.

        A good agent's log holds little but successes. On those alone, a network would merge the contexts of all arms.
        """
        filter, rounds = self.agent.filter, self.rounds
        if filter.weight_sets == 1 or not windows.is_kalman(filter):
            return None
        weights = filter.mean.reshape(-1, filter.num_arms, filter.dim)
        means = [torch.einsum("tbd,bad->tba", self.features(x), weights) for x in parts(log, _ROWS_AT_ONCE)]
        seen = nn.functional.one_hot(rounds.actions, filter.num_arms).bool() & rounds.observed.unsqueeze(-1)
        return torch.where(seen, rounds.rewards.unsqueeze(-1), torch.cat(means)).to(self.gains.dtype)

    def _choose_share(self, inputs: Tensor, rounds: Window, first_new: int) -> None:
        """Give the network the share that best predicts the rounds that it has not been trained on."""
        kernel, rounds = self.kernel, rounds.take(spaced(len(inputs), _MOST_CANDIDATES))
        shares = kernel.share.new_tensor(_SHARES)
        size = self.window * (3 if windows.is_kalman(self.agent.filter) else 1)
        order = (rounds.actions + torch.rand_like(rounds.times)).argsort(0)  # An arm's rounds stay together.
        self.gains /= 2
        self.gain_variances /= 4
        for rows in order.chunk(-(-len(order) // size)):
            window = rounds.pick(rows)
            each = [self.model.scores(self._points(inputs, window, x.expand_as(kernel.share)), window) for x in shares]
            gains = (torch.stack(each) - each[0]) * (window.rows >= first_new)
            self.gains += gains.sum(1).T
            self.gain_variances += gains.square().sum(1).T
        best = (self.gains - 2 * self.gain_variances.sqrt()).argmax(1)  # A gain must exceed two standard errors.
        kernel.share.copy_(shares[best].where(self.settled, kernel.share))
