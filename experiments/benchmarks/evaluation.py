"""The time and memory of `torchbandit evaluate`, from a CSV file to its results, on a narrow log and a wide one."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

ARMS, COLUMNS = 10, 9  # The constant is the tenth feature.
ROLES = ["--action", "item", "--reward", "click", "--propensity", "propensity", "--time", "when"]


def write_log(path: Path, rows: int) -> None:
    random = np.random.default_rng(0)
    weights, features = 0.3 * random.normal(size=(ARMS, COLUMNS)), random.normal(size=(rows, COLUMNS))
    logger = np.linspace(1, 3, ARMS) / (2 * ARMS)
    item = random.choice(ARMS, rows, p=logger)
    click = random.logistic(size=rows) < (features * weights[item]).sum(1) - 2
    when = pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(rows), "s")
    frame = pd.DataFrame(features.round(4)).add_prefix("x")
    frame.assign(when=when, item=item, click=click.astype(int), propensity=logger[item]).to_csv(path, index=False)


def write_wide_log(path: Path, rows: int) -> None:
    """A uniform logger of 80 arms, and 10 columns of 21 categories: 210 one-hot features."""
    random = np.random.default_rng(0)
    frame = "v" + pd.DataFrame(random.integers(21, size=(rows, 10))).astype(str).add_prefix("x")
    item, click = random.integers(80, size=rows), (random.random(rows) < 0.05).astype(int)
    frame.assign(when=np.arange(rows), item=item, click=click, propensity=1 / 80).to_csv(path, index=False)


def row(write, rows):
    """Run the command once, in a process of its own with an empty compile cache."""
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder, "log.csv"), rows)
        command = [sys.executable, "-m", "torchbandit", "evaluate", f"{folder}/log.csv", *ROLES]
        start, environment = time.perf_counter(), os.environ | {"TORCHINDUCTOR_CACHE_DIR": f"{folder}/cache"}
        with subprocess.Popen([*command, "--out", f"{folder}/out"], env=environment, stdout=subprocess.DEVNULL) as run:
            _, status, usage = os.wait4(run.pid, 0)
        if status:
            raise SystemExit("torchbandit evaluate failed")
        return {"s": f"{time.perf_counter() - start:.0f}", "peak, GB": f"{usage.ru_maxrss / 1e6:.2f}"}


def tables(bench):
    rows, logs = 200 if bench.quick else 100_000, {"10 actions, 10 features": write_log}
    if not bench.quick:
        logs["80 actions, 210 one-hot features"] = write_wide_log
    yield f"{rows:,} rows", {name: row(write, rows) for name, write in logs.items()}
