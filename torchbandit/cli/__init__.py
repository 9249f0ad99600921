"""The `torchbandit` command. Nothing heavy is imported until a command runs, so that help is instant."""

import argparse
import io
import sys
from collections.abc import Sequence
from importlib import import_module

from torchbandit.cli.run import gather_overrides

_COMMANDS = {
    "run": "Compare agents on a simulated bandit, or on a labelled table played as one.",
    "evaluate": "Estimate from a log of past decisions what other agents would have earned.",
}


def main(argv: Sequence[str] | None = None) -> None:
    """Run a command. A user's mistake ends it with one line and a non-zero status."""
    parser = argparse.ArgumentParser(prog="torchbandit", description="Contextual bandits whose rewards drift.")
    commands = parser.add_subparsers(dest="command", required=True)
    argv = gather_overrides(sys.argv[1:] if argv is None else argv)
    for name, purpose in _COMMANDS.items():
        command = commands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)
        if name in argv[:1]:
            module = import_module(f"{__name__}.{name}")
            module.add_arguments(command)
        command.add_argument("--traceback", action="store_true", help="on an error, show where it was raised")
    args = parser.parse_args(argv)
    name, show_traceback = vars(args).pop("command"), vars(args).pop("traceback")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Users' names may not fit the terminal's encoding.
    try:
        module.main(args)
    except (ValueError, TypeError, OSError, MemoryError, NotImplementedError) as error:
        if show_traceback:
            raise
        parser.exit(1, f"torchbandit {name}: error: {' '.join(str(error).splitlines())}\n")
    except KeyboardInterrupt:
        parser.exit(130)
