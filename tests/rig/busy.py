"""Keeps the compile queue of this process busy, as a long compile would."""

from compile_once.core.compilers.context import current_context
from compile_once.core.compilers.pool.queue import Batch, Priority


def run_as_a_compile(action):
    current_context().queue.add(Batch("", Priority.CANDIDATE, 1, lambda _: action() and None, lambda _: True))
