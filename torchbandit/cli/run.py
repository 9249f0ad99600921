"""`torchbandit run`."""

import argparse
import atexit
import gc
import os
import re
import sys
from collections.abc import Sequence
from importlib import import_module

_SWITCH = {"true": True, "false": False, "auto": "auto"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Any nested key of the config is an option too: --env.num_arms 5 --agents.default.policy BayesUCB"
    parser.add_argument("config", nargs="?", help="a YAML file; by default, a comparison on a drifting bandit")
    add = parser.add_argument
    add("--rounds", type=int, metavar="N", help="rounds to play; with --data, every row by default")
    add("--replicas", type=int, metavar="N", help="independent runs to average over, across all processes")
    add("--seed", type=int, metavar="N", help="seeds everything (default: 0)")
    add("--delay", type=int, metavar="N", help="each reward arrives this many rounds late")
    add("--encoder", choices=["mlp"], help="give the agent named default a neural encoder, trained as it acts")
    add("--out", metavar="DIR", help="the folder for the results (default: a new runs/run-N)")
    add("--resume", metavar="DIR", help="go on with the run in this folder; a larger --rounds extends it")
    add("--set", action="append", default=[], help=argparse.SUPPRESS)

    add = parser.add_argument_group("a labelled table as a bandit").add_argument
    add("--data", metavar="FILE", help="a CSV, JSON lines or Parquet file; with --resume, where it now is")
    add("--label", metavar="COLUMN", help="the class column's name, or its position: 0 is the first and -1 the last")
    add("--features", nargs="+", metavar="COLUMN", help="the columns to use (default: all but ids and timestamps)")
    add("--categorical", nargs="+", metavar="COLUMN", help="read these columns as categories, even if they are numbers")
    add("--shuffle", action=argparse.BooleanOptionalAction, help="shuffle the rows (default: keep the file's order)")

    add = parser.add_argument_group("hardware").add_argument
    add("--device", help="cpu (the default), cuda or cuda:N")
    add("--devices", type=int, metavar="N", help="processes on each node, which share out the replicas")
    add("--num-nodes", type=int, metavar="N", help="nodes, under torchrun or SLURM")
    add("--precision", help="32-true (the default), or bf16-mixed to train encoders in mixed precision")
    add("--compile", nargs="?", const="true", choices=_SWITCH, help="by default, each agent compiles if that pays")


def gather_overrides(argv: Sequence[str]) -> list[str]:
    """Rewrite `--a.b VALUE` and `--a.b=VALUE` as `--set=a.b=VALUE`, since argparse must know every option."""
    words, gathered = iter(argv), []
    for word in words:
        if argv[0] == "run" and re.match(r"--[^=]*\.|--(env|agents)(=|$)", word):
            word = f"--set={word[2:]}" if "=" in word else f"--set={word[2:]}={next(words, '')}"
        gathered.append(word)
    return gathered


def _load(module: str) -> None:
    """Import a large module, and keep the garbage collector off its objects. Scanning them is a third of the time."""
    if module not in sys.modules:
        gc.collect()
        gc.disable()
        try:
            import_module(module)
            gc.freeze()
            # Triton, which an optimiser imports, reports whatever is left at exit as a leak.
            atexit.register(lambda: gc.unfreeze() if "triton" in sys.modules else None)
        finally:
            gc.enable()


def main(args: argparse.Namespace) -> None:
    _load("torchbandit.training.resuming")
    from torchbandit.training.config import read_yaml
    from torchbandit.training.experiment import Experiment
    from torchbandit.training.resuming import SavedRun

    flags = {name: value for name, value in vars(args).items() if value is not None}
    path, out, resume, overrides = (flags.pop(name, None) for name in ("config", "out", "resume", "set"))
    if "compile" in flags:
        flags["compile"] = _SWITCH[flags["compile"]]
    sys.path.append(os.getcwd())  # A config may name a class in the current folder.
    if resume is None:
        saved, experiment = None, Experiment({**(read_yaml(path) if path else {}), **flags}, overrides)
    elif path or overrides or os.path.realpath(out or resume) != os.path.realpath(resume):
        raise ValueError(f"--resume takes the config and the folder from {resume}: give only --resume and --rounds")
    else:
        saved = SavedRun(resume)
        experiment = saved.experiment(flags)

    _load("torchbandit.training.running")  # Lightning takes seconds to load, so mistakes come first.
    from torchbandit.training.running import run_experiment

    run_experiment(experiment, out, saved)
