"""The `compile_once` logger, which prints even if the program has not configured logging."""

import logging
import sys

log = logging.getLogger("compile_once")

SUMMARY = "_compile_once_gist"  # The attribute of an error that holds its note in one line.


class _DefaultHandler(logging.Handler):
    """Writes to stderr for as long as no other handler would receive the record."""

    def emit(self, record: logging.LogRecord) -> None:
        if len(log.handlers) > 1 or (log.propagate and logging.getLogger().handlers):
            return
        try:
            level = "" if record.levelno < logging.WARNING else "warning: "
            # One write, so that the lines of ranks that share a terminal do not interleave.
            sys.stderr.write(f"[compile-once] {level}{record.getMessage()}\n")
        except (OSError, ValueError):
            self.handleError(record)


def printable(text: str, limit: int = 300) -> str:
    """Make text from a peer or a user safe for one line of a log."""
    clean = "".join(c if c.isprintable() else " " for c in text)
    return clean if len(clean) <= limit else clean[: limit - 3] + "..."


def describe(error: BaseException) -> str:
    """The type of an error and the last line of its message, which is where Triton puts the cause."""
    lines = str(error).strip().splitlines()
    text = f"{type(error).__name__}: {lines[-1]}" if lines else type(error).__name__
    summary = getattr(error, SUMMARY, None)
    return f"{printable(text, 160)} ({printable(summary)})" if summary else printable(text)


log.addHandler(_DefaultHandler())
if log.level == logging.NOTSET:
    log.setLevel(logging.INFO)
