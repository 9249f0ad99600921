"""Run the CUDA tests, time the headlines beside JAX, and print a Markdown table for docs/benchmarks.md.

    python -m experiments.benchmarks.gpu

It needs JAX for CUDA and the `test` extra, but not Pyro. It starts no new row once most of eight minutes has gone.
"""

import argparse
import os
import subprocess
import sys
import time

TEST_SECONDS, LAST_START = 200, 400


def _test():
    try:
        words = [sys.executable, "-m", "pytest", "-q", "-n", "auto", "-m", "cuda", "tests/test_cuda.py"]
        return "no failure" if subprocess.run(words, timeout=TEST_SECONDS).returncode == 0 else "FAILED"
    except subprocess.TimeoutExpired:
        return f"not finished in {TEST_SECONDS} s"


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--quick", action="store_true", help="tiny eager sizes, which only show that it runs")
    args, start = parser.parse_args(argv), time.monotonic()
    os.environ.update(JAX_PLATFORMS=args.device.partition(":")[0], XLA_PYTHON_CLIENT_PREALLOCATE="false")

    import torch

    if args.device != "cpu" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device")
    tested = _test()

    from experiments.benchmarks.against_jax import gradient, loop, particles
    from experiments.benchmarks.workloads import Bench

    name = "CPU" if args.device == "cpu" else torch.cuda.get_device_name(args.device)
    print(f"\n{name}, torch {torch.__version__}, float32, in millions a second. CUDA tests: {tested}.\n")
    print("| Workload | torchbandit | JAX | Ratio |\n| --- | --- | --- | --- |")
    for title, workload, size in (
        ("The loop, 1,024 replicas", loop, (512, 1024, 10, 10)),
        ("The gradient, `d` = 32", gradient, (512, 64, 32)),
        ("Particles, 64 replicas", particles, (256, 64, 2000)),
        ("The loop, 65,536 replicas", loop, (256, 65_536, 10, 10)),
        ("The loop, `d` = 384, 16 replicas", loop, (128, 16, 10, 384)),
    ):
        if time.monotonic() - start < LAST_START:
            row = workload(Bench(args.device, args.quick), size)
            print(f"| {title} | {row['ours']} | {row['JAX']} | {row['× JAX']}× |", flush=True)
    return tested != "no failure"


if __name__ == "__main__":
    sys.exit(main())
