"""Writes the notes that are added to errors. An error's type, message and traceback are never changed."""

import socket
import sys
from collections import defaultdict
from collections.abc import Sequence

from ..utils.log import SUMMARY, log, printable
from ..utils.text import format_size
from . import software
from .causes import Cause
from .failure import Failure, Resources

MARK = "[compile-once]"
PYTHON_PRINTS_NOTES = sys.version_info >= (3, 11)
_CONFIGS_PER_CAUSE = 4
_SHOWN = "_compile_once_shown"


def on_failure(failure: Failure, cause: Cause, rank: int) -> str:
    subject = f"Kernel {failure.kernel}" if failure.kernel else "Triton"
    versions = software.versions() | ({"ptxas": failure.ptxas} if failure.ptxas else {})
    rows = {
        "Likely cause": f"{cause.text}.",
        "Cure": cause.cure,
        "Config": failure.config,
        "Grid": " x ".join(map(str, failure.grid)),
        "Needs": _amounts(failure.needs),
        "GPU has": _amounts(failure.has) + (f" ({failure.gpu})" if failure.gpu else ""),
        "Versions": ", ".join(f"{name} {version}" for name, version in versions.items()),
    }
    title = f"{subject} failed to {failure.stage.value} on rank {rank}, host {socket.gethostname()}."
    return block(title, [f"{label + ':':<14}{text}" for label, text in rows.items() if text])


def on_candidates(kernel: str, reasons: Sequence[tuple[str, str]]) -> str:
    """`reasons` pairs each config with its error. Hundreds of candidates often fail alike, so those share a line."""
    alike = defaultdict(list)
    for config, reason in reasons:
        alike[reason].append(config)
    lines = []
    for reason, configs in alike.items():
        more = len(configs) - _CONFIGS_PER_CAUSE
        lines.append(" | ".join(configs[:_CONFIGS_PER_CAUSE]) + f" and {more} more" * (more > 0))
        lines.append(f"  {reason}")
    return block(f"None of the {len(reasons)} autotune candidates of {kernel} works:", lines)


def block(title: str, lines: Sequence[str]) -> str:
    return "\n  ".join(printable(line, limit=1000) for line in [f"{MARK} {title}", *lines])


def add(error: BaseException, note: str) -> None:
    """The same as `BaseException.add_note`, which Python 3.10 lacks."""
    vars(error).setdefault("__notes__", []).append(note)


def ours(error: BaseException) -> list[str]:
    return [note for note in getattr(error, "__notes__", ()) if str(note).startswith(MARK)]


def show(error: BaseException) -> None:
    """Log an error's notes once on Python 3.10, which does not print them."""
    if not PYTHON_PRINTS_NOTES:
        shown = vars(error).setdefault(_SHOWN, [])
        for note in ours(error):
            if note not in shown:
                shown.append(note)
                log.warning("%s", note.removeprefix(MARK).lstrip())


def copy_notes(inner: BaseException, outer: BaseException) -> None:
    """For an error that replaces another and hides it."""
    for note in ours(inner):
        add(outer, note)
    vars(outer).update({name: value for name, value in vars(inner).items() if name in (SUMMARY, _SHOWN)})


def _amounts(resources: Resources) -> str:
    shared = None if resources.shared_bytes is None else f"{format_size(resources.shared_bytes)} of shared memory"
    threads = f"{resources.threads} threads a block" if resources.threads else None
    return ", ".join(filter(None, [shared, threads, resources.arch]))
