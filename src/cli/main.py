"""Parses the command line and runs one subcommand."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from ..core import auto
from ..core.diagnosis.software import own_version
from ..core.errors import CompileOnceError
from ..core.utils.urls import without_passwords
from . import cache, doctor, report, run, shm
from ._common import CANNOT_RUN, OK


class _Parser(argparse.ArgumentParser):
    """Its errors quote the words that it did not expect, and one may be an archive's URL."""

    def error(self, message: str) -> NoReturn:
        super().error(without_passwords(message))


class _KeepAsTyped(argparse.Action):
    """Stores an option with its own spelling, so that `run` can pass it on."""

    def __call__(self, _: object, namespace: argparse.Namespace, value: object, option: str | None = None) -> None:
        setattr(namespace, self.dest, f"{option}={value}")


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="compile-once",
        description="Compile and tune each Triton kernel once per PyTorch job.",
        epilog="Exit codes: 0 for success, 1 if a check found trouble, 2 if the command could not be carried out.",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {own_version()}")
    # DeepSpeed and torch.distributed.launch put this before the program's own arguments.
    parser.add_argument("--local_rank", "--local-rank", action=_KeepAsTyped, metavar="N", help=argparse.SUPPRESS)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for subcommand in (doctor, run, cache, report, shm):
        subcommand.register(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = make_parser().parse_args(argv)
    auto.hand_over()  # The doctor's trial kernel does not make it a training process.
    try:
        outcome = arguments.handler(arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # As in `compile-once report report.json | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes it again as it exits.
        return 128 + signal.SIGPIPE
    except CompileOnceError as error:
        print(f"compile-once: {without_passwords(str(error))}", file=sys.stderr)
        return CANNOT_RUN
    if not callable(outcome):
        return int(outcome)
    outcome()  # `run` returns the user's program. It is called outside the `try`, so its errors keep their traceback.
    return OK
