"""Helpers for the tests of `torchbandit run`."""

import json
from pathlib import Path

import pandas as pd
import yaml
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from torchbandit.cli import main

ROOT = Path(__file__).parents[1]
SMALL_ENV = {"class_path": "DriftingBandit", "init_args": {"num_arms": 3, "dim": 2}}


def write_config(path, **settings):
    defaults = {"rounds": 12, "replicas": 2, "compile": False, "env": SMALL_ENV, "agents": {"a": {}}}
    Path(path).write_text(yaml.safe_dump(defaults | settings, sort_keys=False))
    return path


def run(*words):
    main(["run", *map(str, words)])


def summary(folder):
    return json.loads(Path(folder, "summary.json").read_text())


def curves(folder):
    return pd.read_csv(Path(folder, "curves.csv"))


def scalars(folder, agent):
    """Return every point on disk, by tag, with nothing purged or sampled."""
    points = {}
    for path in sorted(Path(folder, "tensorboard", agent).glob("events.*")):
        for event in LegacyEventFileLoader(str(path)).Load():
            for value in event.summary.value:
                if value.HasField("simple_value"):
                    points.setdefault(value.tag, []).append((event.step, value.simple_value))
    return points
