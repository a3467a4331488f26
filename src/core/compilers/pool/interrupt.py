"""Lets a process that Ctrl-C has ended die of SIGINT, as it does without our threads.

Python notes that the program ended with `KeyboardInterrupt`, and forgets it at the next `eval` or `exec` on any thread.
Triton's `namedtuple` of a kernel's metadata runs one, and so do most imports. The process would then exit with 1, and
a shell's loop or a sweep would start its next job.
"""

import atexit
import contextlib
import functools
import sys


@functools.cache
def keep_exit_status() -> None:
    """Call this before registering the exit handler that ends the threads, so that ours runs after it."""
    atexit.register(_note_again)


def _note_again() -> None:
    is_interactive = hasattr(sys, "ps1") or sys.flags.inspect  # There the program goes on after an interrupt.
    if getattr(sys, "last_type", None) is KeyboardInterrupt and not is_interactive:
        with contextlib.suppress(KeyboardInterrupt):
            exec("raise KeyboardInterrupt")
