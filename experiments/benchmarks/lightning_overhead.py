"""Time `simulate` against the same rounds under Lightning, with TensorBoard and checkpoints."""

import statistics
import tempfile
import time
from unittest import mock

import torch

import torchbandit as tb
from torchbandit.training import running


def workload(replicas: int, device: str) -> tuple[tb.Agent, tb.envs.Environment]:
    shared = {"dynamics": tb.RandomWalk(9e-4), "batch_shape": (replicas,), "device": device}
    agent = tb.Agent(tb.LaplaceFilter(10, 10, dtype=torch.float32, **shared), tb.ThompsonSampling(), seed=0)
    return agent, tb.envs.DriftingBandit(10, 10, seed=0, **shared)


def time_simulate(replicas: int, rounds: int, compile: bool, device: str) -> float:
    agent, env = workload(replicas, device)
    started = time.perf_counter()
    tb.simulate(agent, env, rounds, compile).regret[-1].sum().item()
    return time.perf_counter() - started


def time_lightning(replicas: int, rounds: int, compile: bool, device: str) -> tuple[float, float]:
    """Return the seconds for the loop, and those for the CSV and the plot that follow it."""
    agent, env = workload(replicas, device)
    write_results, marks = running.write_results, [time.perf_counter()]

    def marked(*args: object) -> None:
        marks.append(time.perf_counter())
        write_results(*args)
        marks.append(time.perf_counter())

    with tempfile.TemporaryDirectory() as folder, mock.patch.object(running, "write_results", marked):
        tb.compare({"agent": agent}, env, rounds, out=folder, compile=compile, progress=False)
    return marks[1] - marks[0], marks[2] - marks[1]


def tables(bench):
    replicas, rounds, repeats = (4, 10, 1) if bench.quick else (1024, 5000, 15)
    time_lightning(replicas, 2, not bench.quick, bench.device)  # Compiles, and loads the plotting library.
    size = replicas, rounds, not bench.quick, bench.device
    timings = [(time_simulate(*size), *time_lightning(*size)) for _ in range(repeats)]
    names = "simulate", "Lightning and TensorBoard", "then the CSV and the plot"
    cells = {name: f"{statistics.median(x):.2f}" for name, x in zip(names, zip(*timings, strict=True), strict=True)}
    yield f"seconds, median of {repeats}", {f"{replicas:,} replicas, {rounds:,} rounds": cells}
