"""What training a network through the filter is worth, on images and under drift.

`neural_agent` plays with its network trained through the filter, trained under a plain head, and frozen. All else is
the same: the kernel, whose settings are still learned, the filter, the policy and the retrainings.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

import torchbandit as tb
from experiments.reporting import make_parser, print_table
from experiments.studies.real_data import describe
from torchbandit.learning.kernel_trainer import KernelTrainer
from torchbandit.learning.windows import Window

PROBLEMS = {"mnist": 10_000, "relabelled": 3000, "square": 2000, "cosine": 2000}
VARIANTS = "filter", "head", "frozen"


def small_cnn(seed: int) -> nn.Module:
    convolutions = nn.Conv2d(1, 16, 5, stride=2), nn.ReLU(), nn.Conv2d(16, 32, 5, stride=2), nn.ReLU()
    return nn.Sequential(*convolutions, nn.Flatten(), nn.Dropout(0.5), nn.Linear(512, 32))


class PlainHead(KernelTrainer):
    """Trains the network under a linear head, on the rounds and targets that the filter has, and by the same loss."""

    def network_loss(self, outputs: Tensor, window: Window) -> Tensor:
        predicted = nn.functional.pad(outputs, (0, 1), value=1.0) @ self.kernel.networks.head
        if self.completed is not None:  # The loss doubles its inputs, and the head's outputs are already logits.
            return self.ranking_loss(predicted / 2, self.every_reward(window), window)
        targets = (window.rewards.nan_to_num() - self.model.mean) / self.kernel.unit
        return ((predicted.squeeze(-1) - targets.T).square() * window.observed.T).mean(1)


def new_problem(name: str, images: Path, settings: dict) -> tuple[tb.envs.Environment, dict]:
    """Return an environment, and the arguments of `neural_agent` that fit it."""
    if name in ("square", "cosine"):
        return tb.envs.TurningBandit(name, **settings), {"dim": 1, "arm_dim": 10}
    rows = torch.from_numpy(np.loadtxt(images, np.float32, delimiter=",", skiprows=1, max_rows=PROBLEMS[name]))
    kind = tb.envs.RelabelledBandit if name == "relabelled" else tb.envs.TableBandit
    env = kind(rows[:, :-1].view(-1, 1, 28, 28) / 255, rows[:, -1].long(), **settings)
    return env, {"context_shape": (1, 28, 28), "network": small_cnn}


def new_learner(variant: str, agent: tb.Agent, outputs: int, seed: int) -> tb.OnlineLearner:
    networks = agent.encoder.networks.requires_grad_(variant != "frozen")
    if variant == "head":
        shape = agent.batch_shape.numel(), outputs + 1, agent.filter.weight_sets
        networks.head = nn.Parameter(tb.Noise.seeded(seed, torch.float32).normal(shape) / outputs**0.5)
    return tb.OnlineLearner(agent, seed=seed, trainer=PlainHead if variant == "head" else None)


def main(argv: Sequence[str] | None = None) -> None:
    parser = make_parser(__doc__, replicas=2)
    parser.add_argument("--images", type=Path, help="a CSV file with a header, 784 pixels and then the digit")
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=list(PROBLEMS))
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS)
    options = parser.parse_args(argv)
    if options.images is None and {"mnist", "relabelled"} & set(options.problems):
        parser.error("mnist and relabelled need --images")
    settings = {"batch_shape": (options.replicas,), "seed": options.seed}
    for name in options.problems:
        env, model = new_problem(name, options.images, settings)
        agents = {variant: tb.neural_agent(env.num_arms, **model, **settings) for variant in options.variants}
        learners = {
            x: new_learner(x, agent, 32 if "network" in model else 16, options.seed) for x, agent in agents.items()
        }
        rounds = 17 if options.quick else min(PROBLEMS[name], env.rounds_left or PROBLEMS[name])
        curves = tb.compare(agents, env, rounds, learners=learners, compile=False, progress=False).curves
        print_table(name, {variant: describe(x) for variant, x in curves.items()})


if __name__ == "__main__":
    main()
