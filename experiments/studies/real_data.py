"""Labelled tables played as bandits, with one set of defaults for all of them.

`linear` and `mlp` are the default agent of `torchbandit run --data FILE`, without and with `--encoder mlp`. Each
replica has its own seeds for its encoder and its decisions, and all see the same rows. docs/real-data.md has the files.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import torchbandit as tb
from experiments.reporting import make_parser, print_table
from torchbandit.training.config import read_yaml
from torchbandit.training.experiment import Experiment


def named(folder: str, names: str) -> dict[str, dict[str, Any]]:
    return {name: {"data": f"{folder}/{name}.csv.gz", "label": "target"} for name in names.split()}


REPORTED = named("reported", "magic shuttle adult letter mnist") | {
    "statlog": {"data": "ekf5000/statlog.csv.gz", "label": "-1"},
    "covertype": {"data": "ekf5000/covertype.csv.gz", "label": "-1"},
    "mushroom": {"data": "mushroom.csv.gz", "label": "0"}
    | read_yaml(Path(__file__).parents[2] / "configs/mushroom.yaml"),
    "elec": {"data": "elec.csv.gz", "label": "class"},
    "weather": {"data": "weather.csv.gz", "label": "target"},
}
TUNING = named("tuning", "ann_thyroid churn dna krkopt mfeat_pixel nursery page_blocks ring segmentation texture")
TUNING |= named("tuning", "waveform_21 wine_quality_white")
TABLES = REPORTED | TUNING
AGENTS = {"linear": {}, "mlp": {"encoder": "mlp"}}
EARLY = 500  # The first rounds of a table are a small table.


def play(settings: Mapping[str, Any], names: Sequence[str]) -> dict[str, dict[str, Tensor]]:
    """Return the curves of the agents called `names`, and of the baselines. `settings` are a config's keys."""
    common = settings.get("agents", {}).get("default", {})
    experiment = Experiment({**settings, "agents": {name: common | AGENTS[name] for name in names}})
    agents, env, learners = experiment.shard(0, torch.device("cpu"))
    options = {"learners": learners, "baselines": experiment.baselines(), "compile": False, "progress": False}
    return tb.compare(agents, env, experiment.rounds, **options).curves


def describe(curves: Mapping[str, Tensor]) -> dict[str, str]:
    reward, regret, error = (curves[f"cumulative_{key}"] for key in ("reward", "regret", "regret_se"))

    def until(rounds: int | None) -> str:
        mean, spread = regret[:rounds][-1], error[:rounds][-1]
        return f"{mean:,.0f}" if spread.isnan() else f"{mean:,.0f} ± {spread:,.0f}"

    return {
        "reward": f"{reward[-1]:,.0f}",
        "regret": until(None),
        "reward a round": f"{reward[-1] / len(reward):.4f}",
        f"regret in {EARLY} rounds": until(EARLY),
    }


def main(argv: Sequence[str] | None = None) -> None:
    parser = make_parser(__doc__, replicas=2)
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds the tables")
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(REPORTED))
    parser.add_argument("--agents", nargs="+", choices=AGENTS, default=list(AGENTS))
    options = parser.parse_args(argv)
    for name in options.tables:
        settings = TABLES[name] | {"replicas": options.replicas, "seed": options.seed}
        settings |= {"data": options.data / settings["data"], "rounds": 20 if options.quick else None}
        print_table(name, {agent: describe(curves) for agent, curves in play(settings, options.agents).items()})


if __name__ == "__main__":
    main()
