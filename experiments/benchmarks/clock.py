"""Timing, and the least time that this machine could take."""

import statistics
import time
from functools import cache
from itertools import accumulate

import torch


def once(call):
    start = time.perf_counter()
    call()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def seconds(*variants):
    """Return the fastest variant's median over five calls (three if they are slow), after one that compiles."""

    def median(call):
        once(call)
        times = [once(call) for _ in range(3)]
        return statistics.median(times + [once(call) for _ in range(2 * (sum(times) < 1))])

    return min(map(median, variants))


def peak_bytes(call):
    """Return the most that torch held at once of what `call` allocated."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    changes = sorted((x.start_ns(), x.nbytes()) for x in profile.kineto_results.events() if x.name() == "[memory]")
    return max(accumulate(size for _, size in changes))


@cache
def _seconds_a_byte(power, device):
    """Time reading and rewriting `2^power` bytes, which may fit in a cache."""
    values, passes = torch.zeros(2**power // 4, device=device), max(1, 2**26 >> power)
    return seconds(lambda: [values.neg_() for _ in range(passes)]) / passes / 2**power


@cache
def _seconds_an_operation(dtype, device):
    matrix = torch.ones(1024, 1024, dtype=dtype, device=device)
    return seconds(lambda: matrix @ matrix) / (2 * 1024**3)


def floor(held, passes, operations, dtype, device):
    """Return the time to rewrite `held` values this many times, or that of the arithmetic at a matmul's rate."""
    size = held * dtype.itemsize
    moving = passes * size * _seconds_a_byte(min(max(size.bit_length() - 1, 19), 29), device)
    return max(moving, operations * _seconds_an_operation(dtype, device))
