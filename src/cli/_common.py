"""What all subcommands share: how they are declared, how they print, and their exit codes."""

import argparse
import json
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from ..core.utils.log import printable

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"

OK, CHECK_FAILED, CANNOT_RUN = 0, 1, 2


def command(
    commands: Commands, name: str, handler: Callable[[argparse.Namespace], int], summary: str, details: str = ""
) -> argparse.ArgumentParser:
    """Add a subcommand that takes `--json`. Its handler returns the exit code."""
    parser = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}. {details}")
    parser.add_argument("--json", action="store_true", help="print one JSON object instead of text")
    parser.set_defaults(handler=handler)
    return parser


def emit(arguments: argparse.Namespace, data: dict[str, Any], lines: Iterable[str]) -> None:
    """Print `data` as JSON, or `lines` without control characters, since names and paths come from files."""
    text = "\n".join(printable(line, limit=2000) for line in lines)
    print(json.dumps(data, indent=2, default=str) if arguments.json else text)
