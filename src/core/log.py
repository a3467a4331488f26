"""The `compile_once` logger, which is heard even in a program that has not configured logging."""

import logging
import sys

log = logging.getLogger("compile_once")

GIST = "_compile_once_gist"  # The attribute in which an explained error has the gist of its note.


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
    gist = getattr(error, GIST, None)
    return f"{printable(text, 160)} ({printable(gist)})" if gist else printable(text)


log.addHandler(_DefaultHandler())
if log.level == logging.NOTSET:
    log.setLevel(logging.INFO)
