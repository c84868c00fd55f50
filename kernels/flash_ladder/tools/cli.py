"""The `flash-ladder` command. Exit status: 0 for success, 1 for a failed check, 2 for bad usage."""

import argparse
import re
import sys
from collections.abc import Sequence

import torch

from flash_ladder.errors import KernelUnavailableError
from flash_ladder.tools import bench, break_suite, bundling, parity, prove, report, run

_COMMANDS = {
    "run": run,
    "parity": parity,
    "prove": prove,
    "breaks": break_suite,
    "bench": bench,
    "report": report,
    "bundle": bundling,
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="flash-ladder", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        summary = " ".join((module.__doc__ or "").split("\n\n")[0].partition(": ")[2].split())
        module.add_arguments(commands.add_parser(name, help=summary, description=summary))
    args = parser.parse_args(argv)
    try:
        return _COMMANDS[args.command].main(args)
    except (ValueError, OSError, re.error, KernelUnavailableError, torch.OutOfMemoryError) as error:
        print(f"flash-ladder {args.command}: {error}", file=sys.stderr)
        return 2
