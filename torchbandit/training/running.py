"""Put a comparison under a Lightning trainer, and keep what it produces."""

import logging
import math
import os
import shlex
import shutil
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment, SLURMEnvironment, TorchElasticEnvironment

from torchbandit.agent import Agent
from torchbandit.envs import Environment
from torchbandit.training import outputs
from torchbandit.training.board import Board
from torchbandit.training.callbacks import Checkpoints, Progress, write_results
from torchbandit.training.config import Config
from torchbandit.training.experiment import Experiment
from torchbandit.training.online import Comparison, ShardedReplicas
from torchbandit.training.resuming import SavedRun


def compare(
    agents: Mapping[str, Agent],
    env: Environment,
    rounds: int,
    *,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    precision: str = "32-true",
    progress: bool = True,
    **options: Any,
) -> Comparison:
    """Play every agent against the same draws of `env`, where it is, and return the finished `Comparison`.

    With `out`, leave the files of `torchbandit run` in that folder. With `resume` too, go on from its checkpoint,
    for which the agents and `env` must be built as they were before. `options` go to `Comparison`.
    """
    comparison = Comparison(agents, env, rounds, **options)
    config = Config(device=str(env.key.device), precision=precision)
    if resume and out is None:
        raise ValueError("resume needs out, the folder of the run to go on with")
    restore = SavedRun(out).checkpoint if resume and out is not None else None
    folder = None if out is None else Path(out) if resume else outputs.claim_folder(out, "run")
    callbacks: list[Callback] = [Progress()] * progress
    if folder is not None:
        described = {"rounds": rounds, "replicas": comparison.replicas, "precision": precision}
        saving = Checkpoints(folder, config.checkpoint_seconds, {"config": {"script": described}}, restore)
        callbacks += [Board(folder / outputs.TENSORBOARD), saving]
    with quiet():
        _trainer(config, callbacks).fit(comparison)
    comparison.to(env.key.device)  # Lightning leaves it on the CPU.
    if folder is not None:
        write_results(folder, comparison)
    return comparison


def run_experiment(experiment: Experiment, out: str | None, saved: SavedRun | None = None) -> None:
    """Do the work of `torchbandit run`. With several devices, each process runs all of this."""
    config, restore = experiment.config, saved.checkpoint if saved else None
    if restore is not None and restore.get("checksum") != experiment.checksum:
        raise ValueError(f"{config.data} has changed since the run began, so the run can't go on")
    if (launched := int(os.environ.get("WORLD_SIZE", config.processes))) != config.processes:
        raise ValueError(f"{launched} processes were launched, but --devices × --num-nodes is {config.processes}")
    with quiet():
        trainer = _trainer(config, [])
        agents, env, learners = experiment.shard(trainer.global_rank, trainer.strategy.root_device)
        asked = config.compile if isinstance(config.compile, dict) else dict.fromkeys(agents, config.compile)
        comparison = Comparison(
            agents,
            env,
            experiment.rounds,
            compile={name: x if isinstance(x, bool) else None for name, x in asked.items()},
            delay=config.delay,
            learners=learners,
            arms=experiment.arms,
            baselines=experiment.baselines(),
        )
        folder, extras = None, {"config": asdict(config), "checksum": experiment.checksum}
        if trainer.is_global_zero:
            folder = saved.folder if saved else outputs.claim_folder(out, "run")
            if saved is None:
                outputs.write_config(folder, asdict(config))
            for leftover in folder.glob(".saving-*"):
                shutil.rmtree(leftover)
            _announce(experiment, folder)
            trainer.callbacks += [Progress(), Board(folder / outputs.TENSORBOARD)]  # type: ignore[attr-defined]
        trainer.callbacks.append(Checkpoints(folder, config.checkpoint_seconds, extras, restore))  # type: ignore[attr-defined]
        try:
            trainer.fit(comparison)
        except SystemExit:  # This is how Lightning leaves after Ctrl-C or SIGTERM.
            if folder is not None:
                print(f"Stopped. To go on: torchbandit run --resume {shlex.quote(str(folder))}", file=sys.stderr)
            raise KeyboardInterrupt from None
    if folder is not None:
        write_results(folder, comparison)
        print(_table(comparison))
        events = shlex.quote(str(folder / outputs.TENSORBOARD))
        print(f"\nResults are in {folder}. To see the curves: tensorboard --logdir {events}")


def _trainer(config: Config, callbacks: list[Callback]) -> Trainer:
    device, several = torch.device(config.device), config.processes > 1
    first = device.index or 0
    # Lightning's own requeueing saves from a signal handler, in the middle of a step.
    cluster = (
        SLURMEnvironment(auto_requeue=False)
        if SLURMEnvironment.detect() and not TorchElasticEnvironment.detect()
        else None
    )
    return Trainer(
        accelerator=device.type,
        devices=config.devices if device.type == "cpu" else list(range(first, first + config.devices)),
        num_nodes=config.num_nodes,
        strategy=ShardedReplicas() if several else "auto",
        plugins=cluster if several else LightningEnvironment(),  # One process is on its own, inside a job too.
        default_root_dir=os.devnull,  # Under SLURM, Lightning would resume from any of its own checkpoints there.
        precision=config.precision,  # type: ignore[arg-type]
        max_epochs=1,
        callbacks=callbacks,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        inference_mode=False,
    )


@contextmanager
def quiet() -> Iterator[None]:
    """Hide Lightning's banners and tips, which are about settings that a run doesn't have."""
    loggers = [logging.getLogger(name) for name in ("lightning.pytorch", "lightning.fabric")]
    levels = [logger.level for logger in loggers]
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="lightning")
            for logger in loggers:
                logger.setLevel(logging.WARNING)
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)


def _announce(experiment: Experiment, folder: Path) -> None:
    if (table := experiment.table) is not None:
        rows, dim = table.contexts.shape
        print(f"{rows:,} rows, {len(table.arms)} classes, {dim:,} features with the constant", file=sys.stderr)
        print(table.encoding.describe(), file=sys.stderr)
    print(f"Writing to {folder} (rounds: {experiment.rounds:,}, replicas: {experiment.replicas:,})", file=sys.stderr)


def _table(comparison: Comparison) -> str:
    summary, paths = comparison.summary(), {True: "compiled", False: "eager", None: "baseline"}
    rows = [
        [
            name,
            f"{totals['regret']:,.1f}",
            "-" if math.isnan(totals["regret_se"]) else f"{totals['regret_se']:,.1f}",
            f"{totals['reward']:,.1f}",
            f"{totals['reward'] / summary['rounds']:.4f}",
            paths[comparison.compiled.get(name)],
        ]
        for name, totals in summary["agents"].items()
    ]
    return outputs.format_table(["agent", "regret", "± se", "reward", "a round", "path"], rows)
