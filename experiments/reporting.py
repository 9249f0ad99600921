"""The options, tables and figures that the papers' experiments share."""

import argparse
import io
from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor

from torchbandit.training.outputs import format_table


def make_parser(description: str, replicas: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--quick", action="store_true", help="a few eager rounds, which only show that it runs")
    parser.add_argument("--replicas", type=int, default=replicas, help="independent runs (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0)
    return parser


def parse(description: str, argv: Sequence[str] | None, replicas: int, out: Path | None = None) -> argparse.Namespace:
    parser = make_parser(description, replicas)
    if out is not None:
        parser.add_argument("--out", type=Path, default=out, help="the folder to write to (default: %(default)s)")
    return parser.parse_args(argv)


def with_error(values: Tensor) -> str:
    """Give the mean and its standard error."""
    return f"{values.mean():.1f} ± {values.std() / len(values) ** 0.5:.1f}"


def print_table(title: str, rows: Mapping[str, Mapping[str, str]]) -> None:
    """Print `rows[name][column]`."""
    header = [title, *next(iter(rows.values()))]
    print(format_table(header, [[name, *row.values()] for name, row in rows.items()]), end="\n\n", flush=True)


def save(figure: Figure, path: Path) -> None:
    """Write a PNG with a palette, which takes a third of the space."""
    figure.savefig(file := io.BytesIO(), dpi=85)
    Image.open(file).convert("RGB").quantize(128, Image.Quantize.FASTOCTREE).save(path, optimize=True)
