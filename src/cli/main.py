"""Parses the command line and runs one subcommand."""

import argparse
import sys
from collections.abc import Sequence

from ..core.diagnosis.software import own_version
from ..core.errors import CompileOnceError
from . import cache, doctor, report, run, shm
from ._common import CANNOT_RUN, OK


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="compile-once",
        description="Compile and tune each Triton kernel once per PyTorch job.",
        epilog="Exit codes: 0 for success, 1 if a check found trouble, 2 if the command could not be carried out.",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {own_version()}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for subcommand in (doctor, run, cache, report, shm):
        subcommand.register(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = make_parser().parse_args(argv)
    try:
        outcome = arguments.handler(arguments)
    except CompileOnceError as error:
        print(f"compile-once: {error}", file=sys.stderr)
        return CANNOT_RUN
    if not callable(outcome):
        return int(outcome)
    outcome()  # `run` returns the user's program. It is called outside the `try`, so its errors keep their traceback.
    return OK
