"""Time torchbandit beside JAX, other libraries and the machine's floor.

    python -m experiments.benchmarks [SECTION ...] [--cores N] [--device cuda]

It needs the `benchmark` extra, and a machine with nothing else to do.
"""

import argparse
import os
from importlib import import_module

SECTIONS = ("headlines", "sizes", "wide", "calls", "serving", "start", "surface", "scaling")
SECTIONS += ("lightning_overhead", "evaluation")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"of {', '.join(SECTIONS)} (default: all)")
    parser.add_argument("--cores", type=int, help="use only this many (default: all)")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--quick", action="store_true", help="tiny eager sizes, which only show that it runs")
    args = parser.parse_args(argv)
    if unknown := set(args.sections) - set(SECTIONS):
        parser.error(f"there is no section {unknown.pop()!r}")
    if args.cores:  # Both libraries size their thread pools as they are imported.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: args.cores])
        os.environ["OMP_NUM_THREADS"] = str(args.cores)
    os.environ.update(JAX_PLATFORMS=args.device.partition(":")[0], XLA_PYTHON_CLIENT_PREALLOCATE="false")

    from experiments.benchmarks.workloads import Bench
    from experiments.reporting import print_table

    for section in args.sections or SECTIONS:
        for title, rows in import_module(f"experiments.benchmarks.{section}").tables(Bench(args.device, args.quick)):
            print_table(title, rows)


if __name__ == "__main__":
    main()
