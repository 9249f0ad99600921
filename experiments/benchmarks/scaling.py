"""What ten times the work costs, in time and in the peak of torch's allocations."""

from functools import partial

from experiments.benchmarks.clock import peak_bytes, seconds

CASES = {  # The workload, its size, and the axis that grows.
    "loop, rounds": ("loop", (256, 256, 10, 10), 0),
    "loop, replicas": ("loop", (256, 256, 10, 10), 1),
    "loop, arms": ("loop", (256, 256, 10, 10), 2),
    "gradient, rows": ("gradient", (512, 64, 32), 0),
    "particles, rounds": ("particles", (64, 64, 2000), 0),
    "particles, particles": ("particles", (64, 64, 2000), 2),
}


def _cost(bench, workload, size):
    build = partial(getattr(bench, workload), *bench.shrink(size))
    return seconds(build()), peak_bytes(lambda: build()())


def tables(bench):
    rows = {}
    for name, (workload, size, axis) in CASES.items():
        larger = tuple(each * (10 if index == axis else 1) for index, each in enumerate(size))
        (time, peak), (more_time, more_peak) = (_cost(bench, workload, each) for each in (size, larger))
        rows[name] = {"from": str(size), "time": f"{more_time / time:.1f}×", "memory": f"{more_peak / peak:.1f}×"}
    yield "ten times the", rows
    time, peak = _cost(bench, "gradient", (4096, 64, 128))
    yield "gradient", {"64 logs of 4,096 rows, d = 128": {"s": f"{time:.2f}", "peak, GB": f"{peak / 1e9:.2f}"}}
