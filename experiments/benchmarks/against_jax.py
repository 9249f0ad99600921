"""One row of a table: a workload beside JAX, in the same precision, and beside its floor. Rates are in millions."""

import jax
import torch

from experiments.benchmarks import baselines
from experiments.benchmarks.clock import floor, once, seconds


def _row(work, ours, theirs, least, dtype, **others):
    with jax.enable_x64(dtype == torch.float64):
        rates = {name: work / seconds(*variants()) for name, variants in {"JAX": theirs, **others}.items()}
    first, own = once(ours), seconds(ours)
    rates = {"ours": work / own, **rates, "floor": work / least}
    cells = {name: f"{rate / 1e6:.3g}" for name, rate in rates.items()}
    return {**cells, "× JAX": f"{rates['ours'] / rates['JAX']:.1f}", "first call, s": f"{first:.1f}"}


def loop(bench, size, dtype=torch.float32):
    rounds, replicas, arms, dim = size = bench.shrink(size)
    held = replicas * arms * dim * (dim + 2)
    least = floor(held, rounds, 5 * held * rounds, dtype, bench.device)
    return _row(rounds * replicas, bench.loop(*size, dtype), lambda: baselines.loop(*size), least, dtype)


def gradient(bench, size, dtype=torch.float32, solver="explicit", dynamax=False):
    rounds, replicas, dim = size = bench.shrink(size)
    least = floor(rounds * replicas * dim, 2, 12 * rounds * replicas * dim * dim, dtype, bench.device)
    others = {"dynamax": lambda: baselines.dynamax_gradient(*size)} if dynamax else {}
    ours = bench.gradient(*size, dtype, solver)
    return _row(rounds * replicas, ours, lambda: baselines.gradient(*size), least, dtype, **others)


def particles(bench, size, dtype=torch.float32, arms=1):
    rounds, replicas, count = size = bench.shrink(size)
    least = floor(8 * replicas * count, 2 * rounds, 60 * rounds * replicas * count, dtype, bench.device)
    ours = bench.particles(*size, dtype, arms)
    return _row(rounds * replicas * count, ours, lambda: baselines.particles(*size), least, dtype)
