"""Sizes from one end of the range to the other."""

import torch

from experiments.benchmarks.against_jax import gradient, loop, particles

SINGLE, DOUBLE = torch.float32, torch.float64
LOOPS = {
    (4096, 1, 2, 2): SINGLE,
    (2048, 1, 12, 9): DOUBLE,
    (128, 1, 10_000, 6): SINGLE,
    (128, 2, 4, 256): SINGLE,
    (1024, 9, 25, 5): DOUBLE,
    (128, 80, 15, 33): SINGLE,
    (512, 300, 4, 3): DOUBLE,
    (64, 10_000, 6, 7): SINGLE,
}
GRADIENTS = {(4096, 1, 2): SINGLE, (2048, 1, 70): DOUBLE, (256, 1000, 6): SINGLE, (512, 5, 24): DOUBLE}
GRADIENTS[256, 12, 256] = SINGLE
PARTICLES = {(2048, 1, 100): SINGLE, (32, 1, 100_000): SINGLE, (128, 11, 5000): DOUBLE, (16, 3000, 150): SINGLE}


def tables(bench):
    for workload, axes, cases in (
        (loop, "rounds, replicas, arms, d", LOOPS),
        (gradient, "rows, logs, d", GRADIENTS),
        (particles, "rounds, replicas, particles", PARTICLES),
    ):
        rows = {f"{size} {dtype}": workload(bench, size, dtype) for size, dtype in cases.items()}
        yield f"{workload.__name__}: {axes}", rows
